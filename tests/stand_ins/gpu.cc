// A stand-in for the CUDA driver or, with -DHIP, for HIP. It enforces their documented rules:
// - device addresses fault when the host touches them, and new memory holds garbage;
// - a stream runs on its own thread, late, and only copies to or from pinned memory are asynchronous;
// - a stream or event can be used only while its device is current;
// - a stream holds 1,024 tasks, and whoever adds another waits;
// - queries, waits and allocations invalidate a capture, on any thread that has not relaxed its capture mode;
// - in HIP, whatever the mode, so do a wait for the device and a query of an event whose last stream is capturing.
// With STAND_IN_PARTITIONS, all devices are partitions of one card, and so have the same PCI id.
#include "gpu.h"

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "memory.h"

#ifdef HIP
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define EITHER(cuda, hip) hip
#else
#include <cuda.h>
#define EITHER(cuda, hip) cuda
#include "kernels_on_host.cc"
#endif

using Status = EITHER(CUresult, hipError_t);
using Address = EITHER(CUdeviceptr, hipDeviceptr_t);
using StreamHandle = EITHER(CUstream, hipStream_t);
using EventHandle = EITHER(CUevent, hipEvent_t);
using CaptureMode = EITHER(CUstreamCaptureMode, hipStreamCaptureMode);
using CaptureStatus = EITHER(CUstreamCaptureStatus, hipStreamCaptureStatus);
using Task = std::function<void()>;

namespace {

// The two vendors give these errors the same numbers.
constexpr Status OK{}, INVALID_VALUE = Status(1), OUT_OF_MEMORY = Status(2), NOT_INITIALISED = Status(3),
                       INVALID_DEVICE = Status(101), INVALID_CONTEXT = Status(201), INVALID_HANDLE = Status(400),
                       NOT_READY = Status(600), CAPTURE_UNSUPPORTED = Status(900), CAPTURE_INVALIDATED = Status(901),
                       CAPTURED_EVENT = Status(907);
constexpr int DEVICES = 16;
constexpr size_t LAUNCH_QUEUE = 1024;
constexpr std::align_val_t ALIGNMENT{256};

struct Stream {
  int device;
  std::mutex lock;
  std::condition_variable changed;
  std::deque<Task> tasks;
  std::unique_ptr<std::vector<Task>> capture;
  bool invalidated = false, closed = false;

  void work() {
    for (std::unique_lock held(lock);;) {
      changed.wait(held, [&] { return closed || !tasks.empty(); });
      if (tasks.empty()) return;
      held.unlock();
      // The delay is long enough that code which does not wait for the stream sees stale data.
      std::this_thread::sleep_for(std::chrono::microseconds(150));
      for (held.lock(); !tasks.empty(); tasks.pop_front()) {
        Task& task = tasks.front();
        held.unlock();
        task();
        held.lock();
        if (tasks.size() == LAUNCH_QUEUE) changed.notify_all();
      }
      changed.notify_all();
    }
  }

  void push(Task task) {
    std::unique_lock held(lock);
    if (capture) return capture->push_back(std::move(task));
    changed.wait(held, [&] { return tasks.size() < LAUNCH_QUEUE; });
    tasks.push_back(std::move(task));
    if (tasks.size() == 1) changed.notify_all();
  }

  void drain() {
    std::unique_lock held(lock);
    changed.wait(held, [&] { return tasks.empty(); });
  }
};

struct Event {
  int device;
  std::atomic<long> recorded{0}, passed{0};
  std::atomic<long> time{0};
  bool captured = false, timed = false;
  std::atomic<void*> stream{nullptr};
};

struct Allocation {
  size_t bytes;
  char* backing;
};

// The state is never destroyed, since streams' threads may outlive `main`.
struct State {
  std::recursive_mutex lock;
  std::map<const char*, Allocation> device_memory, pinned;
  std::unordered_map<void*, std::shared_ptr<Stream>> streams;
  std::unordered_map<void*, std::shared_ptr<Event>> events;
  std::shared_ptr<Stream> default_streams[DEVICES];
  std::set<Stream*> capturing;
  int retained[DEVICES] = {}, modules = 0;
  std::atomic<bool> initialised{false};
}& state = *new State;

thread_local int current_device = EITHER(-1, 0);
thread_local CaptureMode capture_mode{};

std::shared_ptr<Stream> new_stream(int device) {
  auto stream = std::make_shared<Stream>();
  stream->device = device;
  std::thread([stream] { stream->work(); }).detach();
  return stream;
}

template <class T>
std::shared_ptr<T> find(const std::unordered_map<void*, std::shared_ptr<T>>& all, void* handle, int device) {
  std::lock_guard held(state.lock);
  auto found = all.find(handle);
  return found != all.end() && found->second->device == device ? found->second : nullptr;
}

std::shared_ptr<Stream> find_stream(void* handle, int device) {
  if (handle) return find(state.streams, handle, device);
  std::lock_guard held(state.lock);
  auto& stream = state.default_streams[device];
  return stream ? stream : stream = new_stream(device);
}

char* locate(const std::map<const char*, Allocation>& all, const void* address, size_t bytes) {
  std::lock_guard held(state.lock);
  auto after = all.upper_bound((const char*)address);
  if (after == all.begin()) return nullptr;
  auto& [start, allocation] = *--after;
  size_t offset = (const char*)address - start;
  return offset <= allocation.bytes && bytes <= allocation.bytes - offset ? allocation.backing + offset : nullptr;
}

// Returns the backing of memory that a task is about to use, and aborts if it has been freed since the task was
// enqueued.
char* still(const std::map<const char*, Allocation>& all, const void* address, size_t bytes) {
  char* memory = locate(all, address, bytes);
  if (!memory) gpu::violation("memory was freed, or never allocated, when the stream came to use it");
  return memory;
}

bool breaks_a_capture(bool in_any_mode = false) {
  std::lock_guard held(state.lock);
  if (!in_any_mode && capture_mode == EITHER(CU_STREAM_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed)) return false;
  for (Stream* stream : state.capturing) stream->invalidated = true;
  return !state.capturing.empty();
}

}  // namespace

#define NEEDS_DEVICE \
  if (!state.initialised) return NOT_INITIALISED; \
  if (current_device < 0) return INVALID_CONTEXT
#define NOT_DURING_CAPTURE \
  NEEDS_DEVICE; \
  if (breaks_a_capture()) return CAPTURE_UNSUPPORTED
#define NEEDS_STREAM(handle) \
  NEEDS_DEVICE; \
  auto stream = find_stream(handle, current_device); \
  if (!stream) return INVALID_HANDLE

int gpu::current() { return current_device; }
int gpu::card_of(int device) { return getenv("STAND_IN_PARTITIONS") ? 0 : device; }
char* gpu::backing(const void* address, size_t bytes) { return locate(state.device_memory, address, bytes); }
bool gpu::stream_is_on(void* stream, int device) { return find_stream(stream, device) != nullptr; }
bool gpu::is_capturing(void* stream, int device) { return find_stream(stream, device)->capture != nullptr; }
void gpu::enqueue(void* stream, int device, Task task) { find_stream(stream, device)->push(std::move(task)); }

long& gpu::clock() {
  thread_local long microseconds;
  return microseconds;
}

void gpu::violation(const char* what) {
  fprintf(stderr, "stand-in: %s\n", what);
  abort();
}

extern "C" {

// Tells the tests how many objects have been made and not yet released.
size_t stand_in_live_objects() {
  std::lock_guard held(state.lock);
  size_t count = state.device_memory.size() + state.pinned.size() + state.streams.size() + state.events.size();
  for (int retained : state.retained) count += retained;
  return count + state.modules;
}

Status EITHER(cuInit, hipInit)(unsigned flags) { return flags ? INVALID_VALUE : (state.initialised = true, OK); }
Status EITHER(cuDriverGetVersion, hipRuntimeGetVersion)(int* version) { return *version = EITHER(12090, 60200000), OK; }

Status EITHER(cuDeviceGetCount, hipGetDeviceCount)(int* count) {
  return state.initialised ? (*count = DEVICES, OK) : NOT_INITIALISED;
}

Status EITHER(cuDeviceGet, hipDeviceGet)(int* device, int index) {
  return index >= 0 && index < DEVICES ? (*device = index, OK) : INVALID_DEVICE;
}

Status EITHER(cuDeviceGetPCIBusId, hipDeviceGetPCIBusId)(char* id, int room, int device) {
  return snprintf(id, room, "0000:%02x:00.0", gpu::card_of(device)), OK;
}

Status EITHER(cuDeviceGetUuid_v2, hipDeviceGetUuid)(EITHER(CUuuid, hipUUID) * id, int device) {
  return memset(id->bytes, device, sizeof id->bytes), OK;
}

Status EITHER(cuCtxSynchronize, hipDeviceSynchronize)() {
  NEEDS_DEVICE;
  if (breaks_a_capture(true)) return CAPTURE_UNSUPPORTED;
  std::vector<std::shared_ptr<Stream>> streams{find_stream(nullptr, current_device)};
  {
    std::lock_guard held(state.lock);
    for (auto& [handle, stream] : state.streams) {
      if (stream->device == current_device) streams.push_back(stream);
    }
  }
  for (auto& stream : streams) stream->drain();
  return OK;
}

static Status allocate(bool on_device, void** address, size_t bytes) {
  NOT_DURING_CAPTURE;
  if (bytes == 0) return INVALID_VALUE;
  if (bytes > size_t(1) << 34) return OUT_OF_MEMORY;
  char* backing = (char*)memset(operator new(bytes, ALIGNMENT), 0xcd, bytes);
  *address = on_device ? reserve_addresses(bytes) : backing;
  std::lock_guard held(state.lock);
  (on_device ? state.device_memory : state.pinned)[(char*)*address] = {bytes, backing};
  return OK;
}

// This does not wait for the device. A real driver may, but does not promise to.
static Status release(bool on_device, void* address) {
  NEEDS_DEVICE;
  std::lock_guard held(state.lock);
  auto allocation = (on_device ? state.device_memory : state.pinned).extract((char*)address);
  if (!allocation) return INVALID_VALUE;
  if (on_device) release_addresses(address, allocation.mapped().bytes);
  return operator delete(allocation.mapped().backing, ALIGNMENT), OK;
}

Status EITHER(cuMemAlloc, hipMalloc)(Address* address, size_t bytes) { return allocate(true, (void**)address, bytes); }
Status EITHER(cuMemFree, hipFree)(Address address) { return release(true, (void*)address); }
Status EITHER(cuMemHostAlloc, hipHostMalloc)(void** address, size_t bytes, unsigned) { return allocate(false, address, bytes); }
Status EITHER(cuMemFreeHost, hipHostFree)(void* address) { return release(false, address); }

Status EITHER(cuMemcpyHtoDAsync, hipMemcpyHtoDAsync)(Address to, EITHER(const void*, void*) from, size_t bytes, StreamHandle on) {
  NEEDS_STREAM(on);
  if (!gpu::backing((void*)to, bytes)) return INVALID_VALUE;
  bool is_pinned = locate(state.pinned, from, bytes);
  stream->push([=, staged = std::string((const char*)from, is_pinned ? 0 : bytes)] {
    memcpy(still(state.device_memory, (void*)to, bytes), is_pinned ? still(state.pinned, from, bytes) : staged.data(), bytes);
  });
  return OK;
}

Status EITHER(cuMemcpyDtoHAsync, hipMemcpyDtoHAsync)(void* to, Address from, size_t bytes, StreamHandle on) {
  NEEDS_STREAM(on);
  if (!gpu::backing((void*)from, bytes)) return INVALID_VALUE;
  bool is_pinned = locate(state.pinned, to, bytes);
  stream->push([=] { memcpy(is_pinned ? still(state.pinned, to, bytes) : to, still(state.device_memory, (void*)from, bytes), bytes); });
  if (!is_pinned) stream->drain();
  return OK;
}

Status EITHER(cuMemcpyDtoDAsync, hipMemcpyDtoDAsync)(Address to, Address from, size_t bytes, StreamHandle on) {
  NEEDS_STREAM(on);
  if (!gpu::backing((void*)to, bytes) || !gpu::backing((void*)from, bytes)) return INVALID_VALUE;
  stream->push([=] { memcpy(still(state.device_memory, (void*)to, bytes), still(state.device_memory, (void*)from, bytes), bytes); });
  return OK;
}

Status EITHER(cuMemsetD8Async, hipMemsetD8Async)(Address to, unsigned char value, size_t bytes, StreamHandle on) {
  NEEDS_STREAM(on);
  if (!gpu::backing((void*)to, bytes)) return INVALID_VALUE;
  return stream->push([=] { memset(still(state.device_memory, (void*)to, bytes), value, bytes); }), OK;
}

Status EITHER(cuStreamCreate, hipStreamCreateWithFlags)(StreamHandle* handle, unsigned) {
  NEEDS_DEVICE;
  auto stream = new_stream(current_device);
  std::lock_guard held(state.lock);
  return state.streams[*handle = (StreamHandle)stream.get()] = stream, OK;
}

Status EITHER(cuStreamDestroy, hipStreamDestroy)(StreamHandle handle) {
  NEEDS_STREAM(handle);
  std::scoped_lock held(state.lock, stream->lock);
  stream->closed = true;
  stream->changed.notify_all();
  return state.streams.erase(handle), OK;
}

Status EITHER(cuStreamSynchronize, hipStreamSynchronize)(StreamHandle handle) {
  NEEDS_STREAM(handle);
  if (stream->capture) return stream->invalidated = true, CAPTURE_UNSUPPORTED;
  return stream->drain(), OK;
}

Status EITHER(cuLaunchHostFunc, hipLaunchHostFunc)(StreamHandle handle, void (*function)(void*), void* argument) {
  NEEDS_STREAM(handle);
  return stream->push([=] { function(argument); }), OK;
}

Status EITHER(cuEventCreate, hipEventCreateWithFlags)(EventHandle* handle, unsigned flags) {
  NEEDS_DEVICE;
  auto event = std::make_shared<Event>();
  event->device = current_device, event->timed = !(flags & 2);
  std::lock_guard held(state.lock);
  return state.events[*handle = (EventHandle)event.get()] = event, OK;
}

Status EITHER(cuEventDestroy, hipEventDestroy)(EventHandle handle) {
  NEEDS_DEVICE;
  std::lock_guard held(state.lock);
  return find(state.events, handle, current_device) && state.events.erase(handle) ? OK : INVALID_HANDLE;
}

Status EITHER(cuEventRecord, hipEventRecord)(EventHandle handle, StreamHandle on) {
  NEEDS_STREAM(on);
  auto event = find(state.events, handle, current_device);
  if (!event) return INVALID_HANDLE;
  event->captured = stream->capture != nullptr, event->stream = on;
  long turn = ++event->recorded;
  return stream->push([=] { event->time = gpu::clock(), event->passed = std::max(turn, event->passed.load()); }), OK;
}

Status EITHER(cuStreamWaitEvent, hipStreamWaitEvent)(StreamHandle on, EventHandle handle, unsigned) {
  NEEDS_STREAM(on);
  auto event = find(state.events, handle, current_device);
  if (!event) return INVALID_HANDLE;
  stream->push([event, turn = event->recorded.load()] {
    while (event->passed < turn) std::this_thread::sleep_for(std::chrono::microseconds(100));
  });
  return OK;
}

Status EITHER(cuEventQuery, hipEventQuery)(EventHandle handle) {
  NOT_DURING_CAPTURE;
  auto event = find(state.events, handle, current_device);
  if (!event) return INVALID_HANDLE;
#ifdef HIP
  if (void* last = event->stream) {
    auto stream = find(state.streams, last, current_device);
    if (!stream) gpu::violation("an event was queried after its stream was destroyed, which HIP reads");
    if (stream->capture) return stream->invalidated = true, CAPTURED_EVENT;
  }
#endif
  return event->captured ? CAPTURED_EVENT : event->passed == event->recorded ? OK : NOT_READY;
}

Status EITHER(cuEventElapsedTime, hipEventElapsedTime)(float* milliseconds, EventHandle from, EventHandle to) {
  NOT_DURING_CAPTURE;
  auto start = find(state.events, from, current_device), end = find(state.events, to, current_device);
  for (auto& event : {start, end}) {
    if (!event || !event->timed || !event->recorded) return INVALID_HANDLE;
    if (event->passed != event->recorded) return NOT_READY;
  }
  return *milliseconds = (end->time - start->time) / 1e3, OK;
}

// Lets the tests wait for a stream and advance its clock. Returns the new time.
int stand_in_pass_time(StreamHandle handle, long microseconds) {
  auto stream = find_stream(handle, current_device);
  long now = 0;
  stream->push([&] { now = gpu::clock() += microseconds; });
  return stream->drain(), now;
}

Status EITHER(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode)(CaptureMode* mode) {
  return std::swap(*mode, capture_mode), OK;
}

Status EITHER(cuStreamIsCapturing, hipStreamIsCapturing)(StreamHandle handle, CaptureStatus* status) {
#ifdef HIP
  if (std::lock_guard held(state.lock); handle && !state.streams.contains(handle)) gpu::violation("HIP 7 read a destroyed stream");
#endif
  NEEDS_STREAM(handle);
  return *status = CaptureStatus(stream->capture ? 1 + stream->invalidated : 0), OK;
}

Status EITHER(cuStreamBeginCapture, hipStreamBeginCapture)(StreamHandle handle, CaptureMode) {
  NEEDS_STREAM(handle);
  std::scoped_lock held(state.lock, stream->lock);
  stream->capture = std::make_unique<std::vector<Task>>();
  return state.capturing.insert(stream.get()), OK;
}

// A graph is its list of tasks, and an instance of it is the same list.
Status EITHER(cuStreamEndCapture, hipStreamEndCapture)(StreamHandle handle, EITHER(CUgraph, hipGraph_t) * graph) {
  NEEDS_STREAM(handle);
  std::scoped_lock held(state.lock, stream->lock);
  state.capturing.erase(stream.get());
  *graph = (EITHER(CUgraph, hipGraph_t))stream->capture.release();
  return std::exchange(stream->invalidated, false) ? CAPTURE_INVALIDATED : OK;
}

Status EITHER(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags)(EITHER(CUgraphExec, hipGraphExec_t) * instance,
                                                                         EITHER(CUgraph, hipGraph_t) graph, unsigned long long) {
  return *(void**)instance = graph, OK;
}

Status EITHER(cuGraphDestroy, hipGraphDestroy)(EITHER(CUgraph, hipGraph_t)) { return OK; }
Status EITHER(cuGraphExecDestroy, hipGraphExecDestroy)(EITHER(CUgraphExec, hipGraphExec_t) instance) { return delete (std::vector<Task>*)instance, OK; }

Status EITHER(cuGraphLaunch, hipGraphLaunch)(EITHER(CUgraphExec, hipGraphExec_t) instance, StreamHandle handle) {
  NEEDS_STREAM(handle);
  for (auto& task : *(std::vector<Task>*)instance) stream->push(task);
  return OK;
}

#ifdef HIP

const char* hipGetErrorName(Status) { return "a stand-in error"; }
Status hipGetDevice(int* device) { return *device = current_device, OK; }
Status hipSetDevice(int device) { return device >= 0 && device < DEVICES ? (current_device = device, OK) : INVALID_DEVICE; }

#else

// NVRTC asks a driver that it finds loaded for its private tables.
Status cuGetExportTable(const void** table, const CUuuid*) { return *table = nullptr, INVALID_VALUE; }
Status cuGetErrorName(Status, const char** name) { return *name = "a stand-in error", OK; }
Status cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)(intptr_t)(current_device + 1), OK; }

Status cuStreamGetCtx(CUstream stream, CUcontext* context) { return *context = (CUcontext)(intptr_t)(((Stream*)stream)->device + 1), OK; }

Status cuCtxSetCurrent(CUcontext context) {
  std::lock_guard held(state.lock);
  int device = (intptr_t)context - 1;
  return device < 0 || (device < DEVICES && state.retained[device] > 0) ? (current_device = device, OK) : INVALID_CONTEXT;
}

Status cuDevicePrimaryCtxRetain(CUcontext* context, int device) {
  std::lock_guard held(state.lock);
  return state.retained[device]++, *context = (CUcontext)(intptr_t)(device + 1), OK;
}

Status cuDevicePrimaryCtxRelease(int device) {
  std::lock_guard held(state.lock);
  return state.retained[device]-- > 0 ? OK : INVALID_CONTEXT;
}

Status cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, int) {
  return *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? gpu::major_capability() : 0, OK;
}

// The image has to be machine code, but what runs is the host's build of the same source.
Status cuModuleLoadData(CUmodule* module, const void* image) {
  NEEDS_DEVICE;
  if (memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  std::lock_guard held(state.lock);
  return state.modules++, *module = (CUmodule)&state, OK;
}

Status cuModuleUnload(CUmodule) {
  NEEDS_DEVICE;
  std::lock_guard held(state.lock);
  return state.modules--, OK;
}

struct CUfunc_st {
  void (*body)(Arguments);
  size_t element;
};

Status cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
#define ENTRY(type, bytes) {"fold_" #type, {fold_##type, bytes}}
  static std::map<std::string, CUfunc_st> kernels = {ENTRY(i8, 1),  ENTRY(u8, 1),   ENTRY(i16, 2), ENTRY(u16, 2),
                                                     ENTRY(i32, 4), ENTRY(u32, 4),  ENTRY(i64, 8), ENTRY(u64, 8),
                                                     ENTRY(f16, 2), ENTRY(bf16, 2), ENTRY(f32, 4), ENTRY(f64, 8),
                                                     ENTRY(f8e4m3, 1), ENTRY(f8e5m2, 1)};
  return kernels.count(name) ? (*function = &kernels.at(name), OK) : CUDA_ERROR_NOT_FOUND;
}

Status cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                      unsigned, CUstream on, void** parameters, void**) {
  NEEDS_STREAM(on);
  if (blocks == 0 || threads == 0 || threads > 1024) return INVALID_VALUE;
  stream->push([function, job = *(Arguments*)parameters[0]] {
    Arguments real = job;
    size_t bytes = job.count * function->element;
    real.to = still(state.device_memory, job.to, bytes);
    real.own = still(state.device_memory, job.own, bytes);
    real.others = still(state.device_memory, job.others, (job.terms - 1) * job.stride + bytes);
    function->body(real);
  });
  return OK;
}

#endif

}  // extern "C"
#include "for_cudarc.cc"
