// A stand-in for NCCL, or with -DRCCL for RCCL, in the release -DRELEASE. Ranks talk over sockets, on their
// streams' threads. It does as the vendors' source does:
// - a send on one host finishes only once its receive is running, so ungrouped ones deadlock, as do calls of other
//   kinds or lengths, and calls for which a tuner chose differently on two ranks. Calls that differ only in type or op
//   give garbage;
// - between hosts, which NCCL_HOSTID tells apart, a send is done on its stream before it has left. An abort or the end of
//   the process loses it. ncclCommDestroy does not, and also waits for the other processes of the host;
// - the first send or receive between two ranks blocks until the peer has made its own. From 2.22, so do the first
//   all_reduce and the first other collective, which stand for trees and rings;
// - a dead peer is not noticed: calls and streams wait until the communicator is aborted, and then run on;
// - a non-blocking communicator starts a thread for each call, and has not touched the stream until its state says so.
//   The call returns ncclInProgress, but success in the collectives of 2.23, and in RCCL's all-to-all, gather and scatter;
// - as from 2.19 to 2.25, the call after that one must come from the same thread;
// - ranks need the same release from 2.23, and a card each on their host. From 2.30 a partition will do;
// - a mean of floats is a sum of products with the reciprocal. On one rank and before 2.30, a sum with a factor may leave
//   its last elements out;
// - ending a communicator blocks while a graph has its calls, unless it was revoked: then the graph is left dangling;
// - buffers must be device memory, the device must be current, and only one thread may be inside. One that is blocked may
//   be ended by ncclCommRevoke, or where there is none by ncclCommAbort, as PyTorch does.
// STAND_IN_FAULT is `hang_in_init`, `fail_init`, `fail_enqueue` or `fail_later`, and affects rank 1.
// STAND_IN_NETWORK_MS delays what is sent between hosts.
#include <nccl.h>

#include <algorithm>
#include <random>
#include <utility>

#include "nccl_arithmetic.h"
#include "nccl_transport.h"

namespace {

constexpr bool HAS_REVOKE = RELEASE >= 22807;

thread_local int group_depth;
thread_local struct {
  Kernel kernel;
  ncclComm_t comm;
  cudaStream_t stream;
} group;

// The tests read these counters through `stand_in_count`, in this order.
std::atomic<int> launches, threads, splits, premultiplied, sends;

struct Factor {
  ncclDataType_t type;
  alignas(8) char value[8];
  const void* on_device;
};

}  // namespace

struct ncclComm {
  std::shared_ptr<State> state;
  std::thread job;
  Tuner tuner;
  std::atomic<int> inside{0};
  std::atomic<bool> is_freed{false}, is_revoked{false};
  std::thread::id tied_to;
  std::map<int, Factor> factors;
  // Each captured kernel holds a reference to this, so its use count tells whether any graph is left.
  std::shared_ptr<int> graphs = std::make_shared<int>();

  void await_graphs() {
    if (is_revoked && graphs.use_count() > 1) gpu::violation("a revoked communicator was freed before its graphs");
    while (graphs.use_count() > 1) std::this_thread::sleep_for(1ms);
  }

  void untie() {
    auto former = std::exchange(tied_to, {});
    if (former != std::thread::id() && former != std::this_thread::get_id()) gpu::violation("another thread's storage was used");
  }

  // Runs the work at once, or on a thread if the communicator does not block.
  ncclResult_t carry_out(std::function<ncclResult_t()> work) {
    if (state->blocking) return work();
    if (job.joinable()) job.join();
    state->status = ncclInProgress, tied_to = std::this_thread::get_id(), threads++;
    job = std::thread([state = state, work] {
      std::this_thread::sleep_for(1ms);
      auto expected = ncclInProgress;
      state->status.compare_exchange_strong(expected, work());
    });
    return ncclInProgress;
  }

  // The handle is kept, so that a later use of it is caught.
  void free() {
    if (is_freed.exchange(true)) gpu::violation("a communicator was freed twice");
    state->aborted = true;
    if (job.joinable()) job.join();
    await_graphs();
    // NCCL does not wait for a thread that is inside a call, but takes far longer to start freeing than that thread
    // takes to leave.
    while (inside) std::this_thread::sleep_for(1ms);
    tuner.close();
    for (auto& peer : state->peers) sockets::stop_writing(peer.notes[1]);
    state = std::make_shared<State>();
  }
};

namespace {

struct Inside {
  ncclComm_t comm;
  explicit Inside(ncclComm_t comm) : comm(comm) {
    if (comm->is_freed) gpu::violation("a communicator was used after its end");
    if (comm->inside++) gpu::violation("two threads are using one communicator");
  }
  ~Inside() { comm->inside--; }
};

ncclResult_t launch() {
  ncclComm_t comm = std::exchange(group.comm, nullptr);
  if (!comm) return ncclSuccess;
  Inside inside(comm);
  auto state = comm->state;
  bool fails_later = state->fault == "fail_later" && state->calls == 3;
  auto kernel = std::make_shared<Kernel>(std::exchange(group.kernel, {}));
  auto share = gpu::is_capturing(group.stream, state->device) ? comm->graphs : nullptr;
  auto task = [state, share, fails_later, turn = state->launched++, kernel] {
    // A captured kernel runs any number of times, or never, so this waits only so long for it.
    for (int patience = 1000; state->finished < turn && patience-- && !state->aborted;) std::this_thread::sleep_for(1ms);
    if (fails_later) {
      state->status = ncclRemoteError;
      state->hang();
    }
    run(state, *kernel);
    state->finished = std::max(turn + 1, state->finished.load());
  };
  state->calls++, launches++;
  return comm->carry_out([comm, state, kernel, task, stream = group.stream] {
    if (!state->connect(*kernel)) return ncclInternalError;
    if (kernel->question) kernel->plan = comm->tuner.plan(kernel->question->first, kernel->question->second);
    return gpu::enqueue(stream, state->device, task), ncclSuccess;
  });
}

// NCCL lets the 8-bit floats be moved on older devices too, but anyccl moves only bytes.
size_t size_of(ncclDataType_t type) {
  auto last = RELEASE >= 22400 && gpu::major_capability() >= 9 ? ncclFloat8e5m2 : RELEASE >= 21000 ? ncclBfloat16 : ncclFloat64;
  return type >= 0 && type <= last ? BY_TYPE[type].size : 0;
}

ncclResult_t hiding_progress(bool hides, ncclResult_t result) { return hides && result == ncclInProgress ? ncclSuccess : result; }

// Builds one call's part of the group's kernel. Calls that NCCL makes of sends and receives have `line` 0.
struct Call {
  ncclComm_t comm;
  State& state;
  long kind;
  size_t bytes;
  std::optional<Factor> factor;
  ncclResult_t result = ncclSuccess;

  Call(ncclComm_t comm, cudaStream_t stream, int line, size_t count, ncclDataType_t type, int op = 0, int root = 0)
      : comm(comm), state(*comm->state), kind(line ? line * 65536L + root : 0), bytes(count * size_of(type)) {
    Inside inside(comm);
    comm->untie();
    ncclResult_t status = state.status;
    if (status != ncclSuccess) result = status == ncclInProgress ? ncclInvalidArgument : status;
    if (comm->is_revoked) result = ncclInvalidUsage;
    if (gpu::current() != state.device || !gpu::stream_is_on(stream, state.device)) result = ncclUnhandledCudaError;
    if (comm->factors.contains(op)) factor = comm->factors[op], premultiplied++;
    if (!size_of(type) || (factor ? factor->type != type : op < 0 || op > (RELEASE >= 21000 ? ncclAvg : ncclMin))) result = ncclInvalidArgument;
    if (op == ncclAvg && type >= ncclFloat16 && size_of(type)) BY_TYPE[type].reciprocal(factor.emplace(Factor{type}).value, state.ranks);
    if (root < 0 || root >= state.ranks) result = ncclInvalidArgument;
    if (state.fault == "fail_enqueue" && state.calls == 3) result = ncclInternalError;
    if (group.comm && (group.comm != comm || group.stream != stream)) gpu::violation("the stand-in has groups on one stream only");
    if (result == ncclSuccess) group.comm = comm, group.stream = stream;
  }

  std::function<char*()> device(const void* address, size_t bytes) {
    if (bytes && !gpu::backing(address, bytes)) result = ncclInvalidArgument;
    return [address, bytes] {
      char* memory = gpu::backing(address, bytes);
      if (!memory) gpu::violation("a buffer was freed while a kernel was using it");
      return memory;
    };
  }

  void add(int peer, bool is_send, std::function<char*()> memory) {
    if (peer < 0 || peer >= state.ranks) result = ncclInvalidArgument;
    if (result != ncclSuccess) return;
    group.kernel.messages.push_back({peer, is_send, kind, memory, bytes});
    if (!kind && peer != state.rank) group.kernel.connections.insert({peer, is_send ? Note::SEND : Note::RECEIVE});
  }

  void give(int peer, const void* base, size_t block) {
    auto memory = device((const char*)base + block * bytes, bytes);
    if (!factor || !bytes) return add(peer, true, memory);
    auto copy = std::make_shared<std::vector<char>>(bytes);
    auto on_device = factor->on_device ? device(factor->on_device, size_of(factor->type)) : nullptr;
    group.kernel.before.push_back([=, factor = *factor] {
      memcpy(copy->data(), memory(), copy->size());
      BY_TYPE[factor.type].scale(copy->data(), copy->size(), on_device ? on_device() : factor.value);
    });
    add(peer, true, [copy] { return copy->data(); });
  }

  void take(int peer, void* base, size_t block) { add(peer, false, device((char*)base + block * bytes, bytes)); }

  void take_and_reduce(void* to, ncclDataType_t type, ncclRedOp_t op) {
    auto all = std::make_shared<std::vector<char>>(bytes * state.ranks);
    auto output = device(to, bytes);
    for (int peer = 0; peer < state.ranks; peer++) add(peer, false, [all, at = peer * bytes] { return all->data() + at; });
    if (result != ncclSuccess || !bytes) return;
    size_t blocks = std::min<size_t>(32, (bytes + 16383) / 16384), each = (bytes / size_of(type) / blocks * size_of(type) + 15) / 16 * 16;
    size_t written = factor && state.ranks == 1 && RELEASE < 23000 ? std::min(bytes, blocks * each) : bytes;
    group.kernel.afterwards.push_back([=, bytes = written, ranks = state.ranks] { BY_TYPE[type].reduce(output(), all->data(), bytes, ranks, op); });
  }

  ncclResult_t end(Function function, int blocks = 1) {
    group.kernel.question = {function, bytes * blocks};
    for (int peer = 0; peer < state.ranks && RELEASE >= 22200; peer++)
      group.kernel.connections.insert({peer, function == ALL_REDUCE ? Note::TREE : Note::RING});
    return hiding_progress(RELEASE / 100 == 223, end());
  }

  ncclResult_t end() {
    if (result != ncclSuccess) group.kernel = {}, group.comm = nullptr;
    return result != ncclSuccess || group_depth ? result : launch();
  }
};

ncclComm_t create(int ranks, int rank, int device, bool blocking) {
  auto state = std::make_shared<State>();
  const char *fault = getenv("STAND_IN_FAULT"), *forced = RELEASE >= 21400 ? getenv("NCCL_COMM_BLOCKING") : nullptr;
  state->rank = rank, state->ranks = ranks, state->device = device, state->blocking = forced ? atoi(forced) : blocking;
  state->fault = rank == 1 && fault ? fault : "";
  for (int peer = 0; peer < ranks; peer++) state->peers.emplace_back();
  return new ncclComm{state};
}

ncclResult_t join(ncclComm_t comm, const std::string& id) {
  State& state = *comm->state;
  if (RELEASE >= 22200) comm->tuner.open(state.ranks);
  if (state.fault == "hang_in_init") state.hang();
  if (state.fault == "fail_init" || !state.meet(id, &Peer::data) || !state.meet(id + "n", &Peer::notes)) return ncclSystemError;
  const char *name = getenv("NCCL_HOSTID"), *sharing = RELEASE >= 23000 ? getenv("NCCL_MULTI_RANK_GPU_ENABLE") : nullptr;
  long host = std::hash<std::string>()(name ? name : ""), place = RELEASE >= 23000 ? state.device : gpu::card_of(state.device);
  auto all = state.all_gather({Note::IDENTITY, {RELEASE, host, place, getpid()}});
  if (all.empty()) return ncclSystemError;
  for (int rank = 0; rank < state.ranks; rank++) {
    auto [release, their_host, their_place, process] = all[rank].words;
    if (RELEASE >= 22300 && release != RELEASE) return ncclInvalidUsage;
    if (rank != state.rank && their_host == host && their_place == place && !(sharing && atoi(sharing))) return ncclInvalidUsage;
    state.peers[rank].is_remote = their_host != host, state.peers[rank].is_in_process = process == getpid();
  }
  return ncclSuccess;
}

bool is_valid(int ranks, const ncclUniqueId& id, int rank) { return rank >= 0 && rank < ranks && strnlen(id.internal, 128) == 16; }

}  // namespace

#define EACH_PEER for (int peer = 0; peer < call.state.ranks; peer++)

extern "C" {

// Tells the tests how many kernels were launched, threads started, splits made, calls premultiplied, or sends made.
int stand_in_count(int which) { return *std::data({&launches, &threads, &splits, &premultiplied, &sends})[which]; }

ncclResult_t ncclGetVersion(int* version) { return *version = RELEASE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "a stand-in error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  return snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random()), ncclSuccess;
}

// This blocks whatever NCCL_COMM_BLOCKING says, and leaves no communicator if it fails.
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  if (gpu::current() < 0) return ncclUnhandledCudaError;
  if (!is_valid(ranks, id, rank)) return ncclInvalidArgument;
  ncclResult_t result = join(*comm = create(ranks, rank, gpu::current(), true), id.internal);
  if (result != ncclSuccess) std::exchange(*comm, nullptr)->free();
  return result;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm->inside && ((HAS_REVOKE && comm->graphs.use_count() == 1) || !comm->state->blocking)) gpu::violation("a thread was inside during an abort");
  return comm->free(), ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  State& state = *Inside(comm).comm->state;
  comm->await_graphs();
  state.await([&] { return state.has_sent_all_but(0); });
  for (auto& peer : state.peers) sockets::stop_writing(peer.notes[1]);
  for (auto& peer : state.peers) {
    Note note;
    auto is_open = [&](long got) { return got > 0 || (got < 0 && errno == EAGAIN); };
    state.await([&] { return peer.is_remote || peer.is_in_process || !is_open(sockets::receive(peer.notes[0], &note, sizeof note)); });
  }
  return comm->free(), ncclSuccess;
}

#if RELEASE >= 22807
// Revoking keeps the communicator, and clears the abort flag again once the kernels have ended.
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  if (comm->is_freed) gpu::violation("a communicator was used after its end");
  if (flags || comm->is_revoked.exchange(true)) return ncclInvalidArgument;
  comm->state->aborted = true;
  std::this_thread::sleep_for(200ms);
  return comm->state->aborted = false, ncclSuccess;
}
#endif

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  Inside inside(comm);
  return *status = comm->state->status, ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* ranks) {
  Inside inside(comm);
  return comm->untie(), *ranks = comm->state->ranks, ncclSuccess;
}

#if RELEASE >= 21100
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type, ncclScalarResidence_t where, ncclComm_t comm) {
  Inside inside(comm);
  Factor factor{type, {}, where == ncclScalarDevice ? scalar : nullptr};
  if (!factor.on_device) memcpy(factor.value, scalar, size_of(type));
  if (comm->factors.size() == 100) gpu::violation("ops are made and never destroyed");
  *op = ncclRedOp_t(comm->factors.empty() ? ncclNumOps : comm->factors.rbegin()->first + 1);
  return comm->factors[*op] = factor, ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) { return Inside(comm).comm->factors.erase(op) ? ncclSuccess : ncclInvalidArgument; }
#endif

#if RELEASE >= 21800
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* made, ncclConfig_t* config) {
  Inside inside(comm);
  auto state = comm->state;
  if (config || state->status != ncclSuccess) return ncclInvalidArgument;
  if (state->finished < state->launched) gpu::violation("a communicator with calls outstanding was split");
  if (getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES")) gpu::violation("one communicator's abort would end another's kernels unseen");
  *made = nullptr, splits++;
  return comm->carry_out([=] {
    auto all = state->all_gather({Note::SPLIT, {color, key, long(std::random_device()() >> 1)}});
    if (all.empty() || color == NCCL_SPLIT_NOCOLOR) return all.empty() ? ncclInternalError : ncclSuccess;
    int rank = 0, ranks = 0;
    for (int peer = 0; peer < state->ranks; peer++)
      if (all[peer].words[0] == color) ranks++, rank += std::pair<long, int>(all[peer].words[1], peer) < std::pair<long, int>(key, state->rank);
    ncclComm_t child = create(ranks, rank, state->device, state->blocking);
    // The parent's abort reaches the child while that connects.
    std::atomic<bool> has_joined{false};
    std::thread link([&] { child->state->aborted = !state->await([&] { return has_joined.load(); }); });
    ncclResult_t result = join(child, std::to_string(all[0].words[2]) + "-" + std::to_string(color));
    return has_joined = true, link.join(), *made = child, result;
  });
}
#endif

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
  return sends++, call.give(peer, from, 0), call.end();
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
  if (config.magic != defaults.magic || config.version < 21400 || !is_valid(ranks, id, rank)) return ncclInvalidArgument;
  *comm = create(ranks, rank, gpu::current(), config.blocking != 0);
  return (*comm)->carry_out([made = *comm, id] { return join(made, id.internal); });
}

// NCCL's version only tells the proxy thread to stop once that has sent everything, so this does not wait for sends.
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Inside inside(comm);
  return comm->await_graphs(), ncclSuccess;
}
#endif

#if RELEASE >= 22803 || defined(RCCL)
#ifdef RCCL
#define ncclAlltoAll ncclAllToAll
constexpr bool IS_RCCL = true;
#else
constexpr bool IS_RCCL = false;
#endif
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, 0, count, type);
  if (from == to) call.result = ncclInvalidArgument;
  EACH_PEER call.give(peer, from, peer), call.take(peer, to, peer);
  return hiding_progress(IS_RCCL, call.end());
}

ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, 0, count, type, 0, root);
  call.give(root, from, 0);
  EACH_PEER if (call.state.rank == root) call.take(peer, to, peer);
  return hiding_progress(IS_RCCL, call.end());
}

ncclResult_t ncclScatter(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  Call call(comm, stream, 0, count, type, 0, root);
  EACH_PEER if (call.state.rank == root) call.give(peer, from, peer);
  call.take(root, to, 0);
  return hiding_progress(IS_RCCL, call.end());
}
#endif

}  // extern "C"
