// What C can get wrong is an error with a message, and leaves the communicator usable.
#include "check.h"

int main(void) {
  anyccl_config *config;
  anyccl_comm *comm, *other = (anyccl_comm *)&comm;
  CHECK(!*anyccl_error_message() && anyccl_error_peer() == ANYCCL_NO_RANK && *anyccl_version());
  REFUSED(anyccl_config_new(NULL), "null");
  OK(anyccl_config_new(&config));
  REFUSED(anyccl_config_set(NULL, "backend", "tcp"), "the config is a null");
  REFUSED(anyccl_config_set(config, NULL, "tcp"), "the key is a null");
  REFUSED(anyccl_config_set(config, "backend", "\xff"), "UTF-8");
  REFUSED(anyccl_config_set_broadcast(config, NULL, NULL), "null");
  OK(anyccl_config_set(config, "colour", "red"));
  REFUSED(anyccl_connect(config, &other), "colour");
  CHECK(other == NULL);
  anyccl_config_free(config), anyccl_config_free(NULL), anyccl_close(NULL);
  REFUSED(anyccl_connect(NULL, NULL), "null");
  REFUSED(anyccl_connect_local(NULL, 2, NULL), "null");
  REFUSED(anyccl_connect_local(NULL, SIZE_MAX, &other), "ranks");
  REFUSED(anyccl_barrier(NULL), "the communicator is a null");
  REFUSED(anyccl_abort(NULL), "null");
  CHECK(anyccl_rank(NULL) == ANYCCL_NO_RANK && anyccl_size(NULL) == 0 && !*anyccl_backend(NULL));

  OK(anyccl_connect(NULL, &comm));
  double values[2] = {1, 2};
  const anyccl_buffer good = anyccl_host(values, 2, ANYCCL_F64);
  anyccl_buffer bad;
#define WITH(change, words) (bad = good, bad.change, REFUSED(anyccl_all_reduce(comm, &bad, &bad, ANYCCL_SUM), words))
  WITH(size = 0, "size 0");
  WITH(size = SIZE_MAX, "sizeof");
  WITH(data = NULL, "null");
  WITH(data = (char *)values + 1, "aligned");
  WITH(count = SIZE_MAX, "more than memory");
  WITH(count = SIZE_MAX / 8 + 2, "more than memory");
  WITH(dtype = 0, "dtype 0");
  WITH(dtype = ANYCCL_SUM, "dtype");
  WITH(memory = 3, "memory 3");
  REFUSED(anyccl_all_reduce(comm, NULL, NULL, ANYCCL_SUM), "null");
  REFUSED(anyccl_all_reduce(comm, &good, NULL, ANYCCL_SUM), "the output has 0");
  REFUSED(anyccl_all_reduce(comm, &good, &good, ANYCCL_F64), "op is");
  REFUSED(anyccl_scan(comm, &good, NULL, ANYCCL_SUM), "the output has 0");
  REFUSED(anyccl_exclusive_scan(comm, &good, NULL, ANYCCL_BIT_OR), "integer");
  REFUSED(anyccl_broadcast(comm, &good, -1), "root is -1");
  REFUSED(anyccl_broadcast(comm, &good, 1), "root is 1");
  bad = anyccl_cuda(values, 2, ANYCCL_F64, NULL);
  FAILS(anyccl_broadcast(comm, &bad, 0), ANYCCL_ERR_UNSUPPORTED, "device is none");

  struct {
    anyccl_buffer known;
    size_t added;
  } later = {good, 1};
  later.known.size = sizeof later;
  REFUSED(anyccl_broadcast(comm, &later.known, 0), "fields");
  later.added = 0;
  OK(anyccl_broadcast(comm, &later.known, 0));

  size_t two = 2;
  anyccl_layout layouts[] = {anyccl_blocks(NULL, NULL, 1), anyccl_blocks(&two, NULL, SIZE_MAX), anyccl_blocks(&two, &two, 1)};
  REFUSED(anyccl_all_gather_v(comm, &good, &good, &layouts[0]), "null");
  REFUSED(anyccl_all_gather_v(comm, &good, &good, &layouts[1]), "impossible");
  REFUSED(anyccl_all_gather_v(comm, &good, &good, &layouts[2]), "block 0");
  REFUSED(anyccl_all_gather_v(comm, &good, &good, NULL), "0 counts");

  anyccl_transfer transfer = anyccl_sending(&good, 0, 0);
  transfer.direction = 0;
  REFUSED(anyccl_batch(comm, &transfer, 1), "direction");
  REFUSED(anyccl_batch(comm, &transfer, SIZE_MAX), "at most");
  REFUSED(anyccl_batch(comm, NULL, 1), "null");
  REFUSED(anyccl_send(comm, NULL, 0, 0), "null");
  REFUSED(anyccl_send(comm, &good, ANYCCL_ANY_RANK, 0), "expected a rank");
  REFUSED(anyccl_split(comm, 0, 0, NULL), "null");
  REFUSED(anyccl_split(comm, (int64_t)1 << 32, 0, &other), "color");
  REFUSED(anyccl_shrink(comm, NULL, 1, &other), "null");
  REFUSED(anyccl_set_timeout(comm, -1), "timeout");

  OK(anyccl_batch(comm, NULL, 0));
  OK(anyccl_all_reduce(comm, &good, &good, ANYCCL_SUM));
  CHECK(values[0] == 1 && values[1] == 2);
  anyccl_close(comm);
  return 0;
}
