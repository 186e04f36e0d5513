// Failures and recovery from C++, against the static library.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "check.h"

static void on_threads(int ranks, const std::function<void(anyccl_comm *, int)> &body) {
  std::vector<anyccl_comm *> comms(ranks);
  OK(anyccl_connect_local(nullptr, ranks, comms.data()));
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; rank++) threads.emplace_back(body, comms[rank], rank);
  for (auto &thread : threads) thread.join();
  for (auto *comm : comms) anyccl_close(comm);
}

// A broadcast in place of MPI_Bcast. The context has the pipe's two ends, and then this process's rank.
static int through_pipe(void *context, void *data, size_t length) {
  auto *ends = static_cast<int *>(context);
  if (ends[2] != 0) return read(ends[0], data, length) != ssize_t(length);
  return write(ends[1], data, length) != ssize_t(length) || write(ends[1], data, length) != ssize_t(length);
}

static void survivors_name_a_killed_rank_and_go_on() {
  int ends[3] = {}, &rank = ends[2];
  CHECK(pipe(ends) == 0);
  pid_t children[2];
  for (int child = 0; child < 2 && rank == 0; child++)
    if ((children[child] = fork()) == 0) rank = child + 1;

  anyccl_config *config;
  anyccl_comm *comm, *rest;
  OK(anyccl_config_new(&config));
  OK(anyccl_config_set(config, "rank", std::to_string(rank).c_str()));
  OK(anyccl_config_set(config, "world_size", "3"));
  OK(anyccl_config_set(config, "master_addr", "127.0.0.1"));
  OK(anyccl_config_set_broadcast(config, through_pipe, ends));
  OK(anyccl_connect(config, &comm));
  anyccl_config_free(config);
  if (rank == 1) raise(SIGKILL);

  FAILS(anyccl_barrier(comm), ANYCCL_ERR_PEER_LOST, "rank 1");
  CHECK(anyccl_error_peer() == 1 && anyccl_error_job_peer() == 1);
  OK(anyccl_shrink(comm, nullptr, 0, &rest));
  anyccl_close(comm);
  int32_t value = rank + 1;
  auto buffer = anyccl_host(&value, 1, ANYCCL_I32);
  OK(anyccl_all_reduce(rest, &buffer, &buffer, ANYCCL_SUM));
  CHECK(value == 4 && anyccl_former_rank(rest, 1) == 2);
  anyccl_close(rest);
  if (rank != 0) exit(0);
  int status;
  CHECK(waitpid(children[0], &status, 0) > 0 && waitpid(children[1], &status, 0) > 0 && status == 0);
}

int main() {
  survivors_name_a_killed_rank_and_go_on();

  anyccl_comm *pair[2];
  OK(anyccl_connect_local(nullptr, 2, pair));
  std::thread blocked([&] {
    while (anyccl_barrier(pair[0]) == ANYCCL_ERR_INVALID_ARGUMENT) continue;
    FAILS(anyccl_barrier(pair[0]), ANYCCL_ERR_ABORTED, "rank 0 aborted");
  });
  while (anyccl_set_timeout(pair[0], 60) == ANYCCL_OK) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  CHECK(strstr(anyccl_error_message(), "in another call"));
  OK(anyccl_abort(pair[0]));
  blocked.join();
  CHECK(strstr(anyccl_error_message(), "in another call"));
  anyccl_close(pair[0]), anyccl_close(pair[1]);

  on_threads(2, [](anyccl_comm *comm, int rank) {
    OK(anyccl_set_timeout(comm, 0.2));
    if (rank == 0) FAILS(anyccl_barrier(comm), ANYCCL_ERR_TIMEOUT, "rank 1");
  });

  // A refusal on one rank alone must not let its next call pass for the one that the others are in.
  on_threads(2, [](anyccl_comm *comm, int rank) {
    float value = 1;
    auto buffer = anyccl_host(&value, 1, ANYCCL_F32);
    if (rank == 0) REFUSED(anyccl_all_reduce(comm, &buffer, &buffer, 0), "op is 0");
    FAILS(anyccl_all_reduce(comm, &buffer, &buffer, ANYCCL_SUM), ANYCCL_ERR_MISMATCH, "refused");
  });

  on_threads(3, [](anyccl_comm *comm, int rank) {
    anyccl_comm *rest;
    int unwanted = 0;
    CHECK(anyccl_shrink(comm, &unwanted, 1, &rest) == (rank == 0 ? ANYCCL_ERR_ABORTED : ANYCCL_OK));
    CHECK(anyccl_size(rest) == (rank == 0 ? 0 : 2));
    anyccl_close(rest);
  });
}
