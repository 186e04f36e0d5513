// Makes the real UCX behave as a build with CUDA would: it claims device memory, and moves the stand-in's, knowing
// nothing of streams. Every other function comes straight from the real library, which this one depends on.
#include <dlfcn.h>
#include <ucp/api/ucp.h>

#include "gpu.h"

#define REAL(name) ((decltype(&name))dlsym(RTLD_NEXT, #name))

namespace {

// Swaps a buffer that is declared as CUDA memory for its backing. Device memory that is declared as host memory is left
// alone, and so faults.
void* on_host(const void* buffer, size_t bytes, ucp_request_param_t& params) {
  if (!(params.op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) || params.memory_type != UCS_MEMORY_TYPE_CUDA) return (void*)buffer;
  if (gpu::current() < 0) gpu::violation("UCX was given device memory with no context current");
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  void* memory = gpu::backing(buffer, bytes);
  if (!memory) gpu::violation("UCX was told that host memory is the device's");
  return memory;
}

// Copies only the mask and the memory type, since the caller's struct may lack the fields that its mask does not name.
ucp_request_param_t copy(const ucp_request_param_t* params) {
  ucp_request_param_t own{};
  own.op_attr_mask = params->op_attr_mask, own.memory_type = params->memory_type;
  return own;
}

}  // namespace

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t* attributes) {
  ucs_status_t status = REAL(ucp_context_query)(context, attributes);
  attributes->memory_types |= 1 << UCS_MEMORY_TYPE_CUDA;
  return status;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h to, const void* buffer, size_t bytes, ucp_tag_t tag, const ucp_request_param_t* given) {
  auto params = copy(given);
  return REAL(ucp_tag_send_nbx)(to, on_host(buffer, bytes, params), bytes, tag, &params);
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void* buffer, size_t bytes, ucp_tag_t tag, ucp_tag_t mask, const ucp_request_param_t* given) {
  auto params = copy(given);
  return REAL(ucp_tag_recv_nbx)(worker, on_host(buffer, bytes, params), bytes, tag, mask, &params);
}
