// Device pointers and a stream, on two processes. usage: devices cuda|rocm LIBRARY
#include <dlfcn.h>

#include "check.h"

static void *library;
static int is_cuda;

// Calls a function of the GPU runtime. All those used here take word-sized arguments, and ignore any extra ones.
static void call(const char *cuda, const char *hip, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) {
  int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t);
  *(void **)&function = dlsym(library, is_cuda ? cuda : hip);
  CHECK(function && function(a, b, c, d) == 0);
}
#define CALL(cuda, hip, a, b, c, d) call(cuda, hip, (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d))

int main(int count, char **arguments) {
  CHECK(count == 3 && (library = dlopen(arguments[2], RTLD_NOW)));
  is_cuda = !strcmp(arguments[1], "cuda");
  anyccl_config *config;
  anyccl_comm *comm;
  OK(anyccl_config_new(&config));
  OK(anyccl_config_set(config, "device", arguments[1]));
  OK(anyccl_connect(config, &comm));
  anyccl_config_free(config);

  int rank = anyccl_rank(comm);
  void *context = NULL, *stream;
  float *memory, values[4] = {rank + 1.0f, 10, 0, 0};
  if (is_cuda) CALL("cuDevicePrimaryCtxRetain", "", &context, rank, 0, 0);
  CALL("cuCtxSetCurrent", "hipSetDevice", is_cuda ? (uintptr_t)context : (uintptr_t)rank, 0, 0, 0);
  CALL("cuStreamCreate", "hipStreamCreateWithFlags", &stream, 1, 0, 0);
  CALL("cuMemAlloc_v2", "hipMalloc", &memory, sizeof values, 0, 0);
  CALL("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", memory, values, sizeof values, stream);

  anyccl_buffer first = (is_cuda ? anyccl_cuda : anyccl_rocm)(memory, 2, ANYCCL_F32, stream), second = first;
  second.data = memory + 2;
  anyccl_transfer swap[2] = {anyccl_sending(&first, 1 - rank, 0), anyccl_receiving(&second, 1 - rank, 0)};
  OK(anyccl_batch(comm, swap, 2));
  OK(anyccl_all_reduce(comm, &first, &first, ANYCCL_SUM));
  CALL("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", values, memory, sizeof values, stream);
  OK(anyccl_synchronize(comm));
  CALL("cuStreamSynchronize", "hipStreamSynchronize", stream, 0, 0, 0);
  CHECK(values[0] == 3 && values[1] == 20 && values[2] == 2 - rank && values[3] == 10);

  OK(anyccl_scan(comm, &first, &first, ANYCCL_SUM));
  OK(anyccl_exclusive_scan(comm, &first, &second, ANYCCL_SUM));
  CALL("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", values, memory, sizeof values, stream);
  OK(anyccl_synchronize(comm));
  CALL("cuStreamSynchronize", "hipStreamSynchronize", stream, 0, 0, 0);
  CHECK(values[0] == 3 * (rank + 1) && values[1] == 20 * (rank + 1));
  CHECK(values[2] == (rank ? 3 : 2) && values[3] == (rank ? 20 : 10));
  anyccl_close(comm);
  return 0;
}
