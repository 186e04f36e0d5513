// A stand-in for NCCL, or with -DRCCL for RCCL, in the release -DRELEASE. Ranks talk over sockets, on their
// streams' threads. It keeps to the documented rules:
// - a send finishes only once its receive is running, so ungrouped ones deadlock, as do calls that do not match
//   or that a tuner has steered apart;
// - a dead peer is not noticed: the stream waits until the communicator is aborted, and then runs on;
// - a non-blocking communicator returns ncclInProgress, and has not touched the stream until it says otherwise;
// - as from 2.19 to 2.25, the call after that one must come from the same thread;
// - buffers must be device memory, the device must be current, and no thread may be inside during an abort.
// STAND_IN_FAULT is `hang_in_init`, `fail_init`, `fail_enqueue` or `fail_later`, and hits rank 1.
#include <nccl.h>

#include <atomic>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gpu.h"
#include "sockets.h"
#include "tuner.h"

using namespace std::chrono_literals;

namespace {

struct State {
  int rank, ranks, device;
  bool blocking;
  std::string fault;
  std::vector<int> sockets;
  std::atomic<ncclResult_t> status{ncclInProgress};
  std::atomic<bool> aborted{false};
  // Kernels run in the order of their launch, whichever streams they are on.
  std::atomic<long> launched{0}, finished{0};
  long calls = 0;

  ~State() {
    for (int socket : sockets) sockets::close(socket);
  }

  void hang() {
    while (!aborted) std::this_thread::sleep_for(1ms);
  }
};

struct Message {
  int peer;
  bool is_send;
  // What the two ends have to agree on, besides the length.
  long kind;
  std::function<char*()> memory;
  size_t bytes;
};

// One kernel: messages that progress together, and then local work.
struct Kernel {
  std::vector<Message> messages;
  std::vector<std::function<void()>> afterwards;
  // For the collectives that a tuner is asked about.
  std::optional<std::pair<Function, size_t>> question;
  Plan plan;
};

thread_local int group_depth;
thread_local struct {
  Kernel kernel;
  ncclComm_t comm;
  cudaStream_t stream;
} group;

}  // namespace

struct ncclComm {
  std::shared_ptr<State> state;
  std::thread job;
  Tuner tuner;
  std::atomic<int> inside{0};
  std::thread::id tied_to;

  void untie() {
    auto former = std::exchange(tied_to, {});
    if (former != std::thread::id() && former != std::this_thread::get_id()) gpu::violation("another thread's storage was used");
  }
};

namespace {

struct Inside {
  ncclComm_t comm;
  explicit Inside(ncclComm_t comm) : comm(comm) {
    if (comm->state->aborted) gpu::violation("a communicator was used after its abort");
    if (comm->inside++) gpu::violation("two threads are using one communicator");
  }
  ~Inside() { comm->inside--; }
};

// Each pair has a socket for each direction. Its receiver announces what it is ready for, and only then is it sent.
bool connect_all(State& state, const std::string& id) {
  auto name = [&](int rank) { return "stand-in-" + id + "-" + std::to_string(rank); };
  int listener = sockets::listen(name(state.rank)), accepted = 0, dialled = 0;
  if (listener < 0) gpu::violation("a rank joined twice");
  state.sockets.assign(2 * state.ranks, -1);
  while ((accepted < state.ranks || dialled < state.ranks) && !state.aborted) {
    int peer, link = dialled < state.ranks ? sockets::dial(name(dialled)) : -1;
    if (link >= 0) {
      sockets::send(link, &state.rank, sizeof(int));
      state.sockets[2 * dialled++ + 1] = link;
      continue;
    }
    long got = link = sockets::accept(listener);
    while (link >= 0 && (got = sockets::receive(link, &peer, sizeof peer)) < 0 && errno == EAGAIN) std::this_thread::sleep_for(100us);
    if (link >= 0 && got == sizeof peer) {
      state.sockets[2 * peer] = link;
      accepted++;
    } else {
      std::this_thread::sleep_for(1ms);
    }
  }
  sockets::close(listener);
  return !state.aborted;
}

void run(State& state, const Kernel& kernel) {
  struct Lane {
    std::vector<const Message*> queue;
    size_t next = 0, done = 0;
    bool is_ready = false;
  };
  std::map<int, Lane> lanes;
  for (auto& message : kernel.messages) lanes[2 * message.peer + message.is_send].queue.push_back(&message);
  while (!lanes.empty()) {
    if (state.aborted) return;
    std::vector<pollfd> waiting;
    for (auto entry = lanes.begin(); entry != lanes.end();) {
      auto& lane = entry->second;
      const Message& message = *lane.queue[lane.next];
      int socket = state.sockets[entry->first];
      const Plan& plan = kernel.plan;
      long ours[] = {gpu::clock(), message.kind, (long)message.bytes, plan.method, plan.channels, (long)plan.chunk}, theirs[6];
      ssize_t moved = -1;
      errno = EAGAIN;
      if (!lane.is_ready && !message.is_send) {
        lane.is_ready = (moved = sockets::send(socket, ours, sizeof ours)) > 0;
      } else if (!lane.is_ready) {
        lane.is_ready = (moved = sockets::receive(socket, theirs, sizeof theirs)) > 0;
        if (lane.is_ready && memcmp(ours + 1, theirs + 1, sizeof ours - sizeof(long))) return state.hang();
        if (lane.is_ready) gpu::clock() = std::max(gpu::clock(), theirs[0]);
      } else if (lane.done < message.bytes) {
        char* at = message.memory() + lane.done;
        size_t left = message.bytes - lane.done;
        moved = message.is_send ? sockets::send(socket, at, left) : sockets::receive(socket, at, left);
        lane.done += std::max<ssize_t>(moved, 0);
      }
      if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR)) return state.hang();
      if (lane.is_ready && lane.done == message.bytes) {
        lane.done = lane.is_ready = false;
        if (++lane.next == lane.queue.size()) entry = lanes.erase(entry);
        continue;
      }
      waiting.push_back({decltype(pollfd::fd)(socket), short(message.is_send && lane.is_ready ? POLLOUT : POLLIN), 0});
      entry++;
    }
    if (!waiting.empty()) sockets::poll(waiting.data(), waiting.size(), 2);
  }
  for (auto& work : kernel.afterwards) work();
  if (kernel.question) gpu::clock() += kernel.plan.microseconds(kernel.question->first);
}

ncclResult_t launch() {
  ncclComm_t comm = std::exchange(group.comm, nullptr);
  if (!comm) return ncclSuccess;
  Inside inside(comm);
  auto state = comm->state;
  bool fails_later = state->fault == "fail_later" && state->calls == 3;
  auto kernel = std::make_shared<Kernel>(std::exchange(group.kernel, {}));
  auto tune = [comm, kernel] {
    if (kernel->question) kernel->plan = comm->tuner.plan(kernel->question->first, kernel->question->second);
  };
  auto task = [state, fails_later, turn = state->launched++, kernel] {
    // A captured kernel runs any number of times, or never, so this waits only so long for it.
    for (int patience = 1000; state->finished < turn && patience-- && !state->aborted;) std::this_thread::sleep_for(1ms);
    if (fails_later) {
      state->status = ncclRemoteError;
      state->hang();
    }
    run(*state, *kernel);
    state->finished = std::max(turn + 1, state->finished.load());
  };
  // Connections are set up lazily, so the first calls, and then one now and again, are finished in the background.
  if (state->blocking || (state->calls++ > 2 && state->calls % 1000 != 7)) {
    tune();
    gpu::enqueue(group.stream, state->device, task);
    return ncclSuccess;
  }
  if (comm->job.joinable()) comm->job.join();
  state->status = ncclInProgress, comm->tied_to = std::this_thread::get_id();
  comm->job = std::thread([state, tune, task, stream = group.stream] {
    std::this_thread::sleep_for(3ms);
    tune();
    gpu::enqueue(stream, state->device, task);
    auto expected = ncclInProgress;
    state->status.compare_exchange_strong(expected, ncclSuccess);
  });
  return ncclInProgress;
}

size_t size_of(ncclDataType_t type) {
  static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return type >= 0 && type <= (RELEASE >= 21000 ? ncclBfloat16 : ncclFloat64) ? sizes[type] : 0;
}

// Builds one call's part of the group's kernel.
struct Call {
  ncclComm_t comm;
  State& state;
  long kind;
  size_t bytes;
  ncclResult_t result = ncclSuccess;

  Call(ncclComm_t comm, cudaStream_t stream, int line, size_t count, ncclDataType_t type, int op = 0, int root = 0)
      : comm(comm), state(*comm->state), kind(((line * 16L + type) * 8 + op) * 65536 + root), bytes(count * size_of(type)) {
    Inside inside(comm);
    comm->untie();
    ncclResult_t status = state.status;
    if (status != ncclSuccess) result = status == ncclInProgress ? ncclInvalidArgument : status;
    if (gpu::current() != state.device || !gpu::stream_is_on(stream, state.device)) result = ncclUnhandledCudaError;
    if (!size_of(type) || op < 0 || op > (RELEASE >= 21000 ? ncclAvg : ncclMin)) result = ncclInvalidArgument;
    if (root < 0 || root >= state.ranks) result = ncclInvalidArgument;
    if (state.fault == "fail_enqueue" && state.calls == 3) result = ncclInternalError;
    if (result == ncclSuccess) group.comm = comm, group.stream = stream;
  }

  std::function<char*()> device(const void* base, size_t block) {
    const char* address = (const char*)base + block * bytes;
    if (bytes && !gpu::backing(address, bytes)) result = ncclInvalidArgument;
    return [address, bytes = bytes] {
      char* memory = gpu::backing(address, bytes);
      if (!memory) gpu::violation("a buffer was freed while a kernel was using it");
      return memory;
    };
  }

  void add(int peer, bool is_send, std::function<char*()> memory) {
    if (peer < 0 || peer >= state.ranks) result = ncclInvalidArgument;
    if (result == ncclSuccess) group.kernel.messages.push_back({peer, is_send, kind, memory, bytes});
  }

  void give(int peer, const void* base, size_t block) { add(peer, true, device(base, block)); }
  void take(int peer, void* base, size_t block) { add(peer, false, device(base, block)); }
  void take_and_reduce(void* to, ncclDataType_t type, ncclRedOp_t op);

  ncclResult_t end(Function function, int blocks = 1) {
    group.kernel.question = {function, bytes * blocks};
    return end();
  }

  ncclResult_t end() {
    if (result != ncclSuccess) group.kernel = {}, group.comm = nullptr;
    return result != ncclSuccess || group_depth ? result : launch();
  }
};

struct Bf16 {
  unsigned short bits;
  Bf16(float value = 0) {
    unsigned wide;
    memcpy(&wide, &value, 4);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    unsigned wide = unsigned(bits) << 16;
    float value;
    return memcpy(&value, &wide, 4), value;
  }
};

// From the last rank down, rounding at every step, and skipping NaN in min and max.
template <class T, class Wide>
void reduce(char* to, const char* all, size_t bytes, int ranks, ncclRedOp_t op) {
  for (size_t at = 0; at < bytes / sizeof(T); at++) {
    T total = ((const T*)(all + (ranks - 1) * bytes))[at];
    for (int rank = ranks - 2; rank >= 0; rank--) {
      T next = ((const T*)(all + rank * bytes))[at];
      if (op == ncclMin || op == ncclMax) {
        if (total != total || (op == ncclMin ? next < total : next > total)) total = next;
      } else {
        total = T(op == ncclProd ? Wide(total) * Wide(next) : Wide(total) + Wide(next));
      }
    }
    if (op == ncclAvg) total = total < 0 || !std::is_integral_v<T> ? T(total / (std::conditional_t<std::is_integral_v<T>, long long, Wide>)ranks) : T(Wide(total) / ranks);
    ((T*)to)[at] = total;
  }
}

void Call::take_and_reduce(void* to, ncclDataType_t type, ncclRedOp_t op) {
  static constexpr decltype(&reduce<float, float>) by_type[] = {
      reduce<int8_t, uint64_t>,   reduce<uint8_t, uint64_t>, reduce<int32_t, uint64_t>, reduce<uint32_t, uint64_t>, reduce<int64_t, uint64_t>,
      reduce<uint64_t, uint64_t>, reduce<_Float16, float>,   reduce<float, float>,      reduce<double, double>,     reduce<Bf16, float>};
  auto all = std::make_shared<std::vector<char>>(bytes * state.ranks);
  auto output = device(to, 0);
  for (int peer = 0; peer < state.ranks; peer++) add(peer, false, [all, at = peer * bytes] { return all->data() + at; });
  if (result != ncclSuccess || !bytes) return;
  group.kernel.afterwards.push_back([=, bytes = bytes, ranks = state.ranks] { by_type[type](output(), all->data(), bytes, ranks, op); });
}

ncclResult_t init(ncclComm_t* made, int ranks, ncclUniqueId id, int rank, bool blocking) {
  if (gpu::current() < 0) return ncclUnhandledCudaError;
  if (rank < 0 || rank >= ranks || strnlen(id.internal, 128) != 16) return ncclInvalidArgument;
  auto state = std::make_shared<State>();
  state->rank = rank, state->ranks = ranks, state->device = gpu::current(), state->blocking = blocking;
  state->fault = rank == 1 && getenv("STAND_IN_FAULT") ? getenv("STAND_IN_FAULT") : "";
  ncclComm_t comm = *made = new ncclComm{state};
  auto connect = [comm, state, name = std::string(id.internal)] {
    if (RELEASE >= 22200) comm->tuner.open(state->ranks);
    if (state->fault == "hang_in_init") state->hang();
    state->status = state->fault != "fail_init" && connect_all(*state, name) ? ncclSuccess : ncclSystemError;
  };
  comm->job = std::thread(connect);
  if (!blocking) return comm->tied_to = std::this_thread::get_id(), ncclInProgress;
  comm->job.join();
  return state->status;
}

}  // namespace

#define EACH_PEER for (int peer = 0; peer < call.state.ranks; peer++)

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = RELEASE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "a stand-in error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  return snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random()), ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) { return init(comm, ranks, id, rank, true); }

// The handle is kept, so that a later use of it is caught.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Inside inside(comm);
  auto state = comm->state;
  state->aborted = true;
  if (comm->job.joinable()) comm->job.join();
  comm->tuner.close();
  comm->state = std::make_shared<State>();
  comm->state->aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  Inside inside(comm);
  return *status = comm->state->status, ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* ranks) {
  Inside inside(comm);
  return comm->untie(), *ranks = comm->state->ranks, ncclSuccess;
}

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }
ncclResult_t ncclGroupEnd() { return group_depth == 0 ? ncclInvalidUsage : --group_depth ? ncclSuccess : launch(); }

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, __LINE__, count, type, 0, root);
  EACH_PEER if (call.state.rank == root) call.give(peer, from, 0);
  call.take(root, to, 0);
  return call.end(BROADCAST);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, __LINE__, count, type, op, root);
  call.give(root, from, 0);
  if (call.state.rank == root) call.take_and_reduce(to, type, op);
  return call.end(REDUCE);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, __LINE__, count, type, op);
  EACH_PEER call.give(peer, from, 0);
  call.take_and_reduce(to, type, op);
  return call.end(ALL_REDUCE);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, __LINE__, count, type, op);
  EACH_PEER call.give(peer, from, peer);
  call.take_and_reduce(to, type, op);
  return call.end(REDUCE_SCATTER, call.state.ranks);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, __LINE__, count, type);
  EACH_PEER call.give(peer, from, 0), call.take(peer, to, peer);
  return call.end(ALL_GATHER, call.state.ranks);
}

#if RELEASE >= 2700
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, 0, count, type);
  return call.give(peer, from, 0), call.end();
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, 0, count, type);
  return call.take(peer, to, 0), call.end();
}
#endif

#if RELEASE >= 21400
const char* ncclGetLastError(ncclComm_t) { return "the stand-in's detail"; }

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* given) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER, defaults = config;
  memcpy(&config, given, std::min(given->size, sizeof config));
  if (config.magic != defaults.magic || config.version < 21400 || config.cgaClusterSize != defaults.cgaClusterSize) return ncclInvalidArgument;
  return init(comm, ranks, id, rank, config.blocking != 0 || getenv("NCCL_COMM_BLOCKING"));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Inside inside(comm);
  return ncclSuccess;
}
#endif

#if RELEASE >= 22803 || defined(RCCL)
#ifdef RCCL
#define ncclAlltoAll ncclAllToAll
#endif
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, __LINE__, count, type);
  if (from == to) call.result = ncclInvalidArgument;
  EACH_PEER call.give(peer, from, peer), call.take(peer, to, peer);
  return call.end();
}

ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, __LINE__, count, type, 0, root);
  call.give(root, from, 0);
  EACH_PEER if (call.state.rank == root) call.take(peer, to, peer);
  return call.end();
}

ncclResult_t ncclScatter(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, __LINE__, count, type, 0, root);
  EACH_PEER if (call.state.rank == root) call.give(peer, from, peer);
  call.take(root, to, 0);
  return call.end();
}
#endif

}  // extern "C"
