// anyccl: collective communication over NCCL, RCCL, UCX, shared memory and TCP.
//
// All ranks make the same collectives in the same order, each communicator from one thread at a time. A call on host
// memory is complete when it returns. A call on device memory is ordered on its buffers' stream, and its result counts
// once anyccl_synchronize has succeeded.
//
// A pointer may be NULL only where that is said. Set the `size` of each struct to its sizeof, so that a program and a
// library of different releases understand each other. The functions at the end of this file do that.

#ifndef ANYCCL_H
#define ANYCCL_H

// Generated from bindings/c/src. Rewrite it with `UPDATE_HEADER=1 cargo test -p anyccl-c`.

#include <stddef.h>
#include <stdint.h>

// Returned in place of a rank where there is none to report.
#define ANYCCL_NO_RANK -1

// As the peer of a receive: whichever other rank sends first.
#define ANYCCL_ANY_RANK -2

// As the color in anyccl_split: this rank joins no group.
#define ANYCCL_NO_COLOR -1

// One rank's end of a job.
typedef struct anyccl_comm anyccl_comm;

// Settings that take precedence over those of the launcher, the environment and the config file.
typedef struct anyccl_config anyccl_config;

// Memory that the other ranks on the host can read without a copy.
typedef struct anyccl_shared_buffer anyccl_shared_buffer;

// How a call ended. After any failure but ANYCCL_ERR_INVALID_ARGUMENT and ANYCCL_ERR_UNSUPPORTED, the communicator's
// later calls fail too, except anyccl_shrink. Later releases may add codes.
typedef int32_t anyccl_status;

// The type of a buffer's elements.
typedef int32_t anyccl_dtype;

// Where a buffer is: ANYCCL_HOST, ANYCCL_CUDA or ANYCCL_ROCM.
typedef int32_t anyccl_memory;

// Elements in memory. A call's input and output agree in type, memory and stream. They are apart, or in place: the
// same, or the smaller is this rank's own block of the larger. A buffer that only the root needs may be NULL
// elsewhere.
typedef struct anyccl_buffer {
  // sizeof(anyccl_buffer)
  size_t size;
  // The first element, aligned for its type. It may be NULL if there are none.
  void *data;
  // The number of elements.
  size_t count;
  // The type of the elements.
  anyccl_dtype dtype;
  // The kind of memory that holds the elements.
  anyccl_memory memory;
  // For device memory, the cudaStream_t or hipStream_t that the call is ordered on. NULL is the default stream.
  void *stream;
} anyccl_buffer;

// How a reduction combines the ranks' elements. Sums and products of integers wrap.
typedef int32_t anyccl_reduce_op;

// How a call may shorten the floats that it sends between hosts.
typedef int32_t anyccl_compression;

// Copies rank 0's `length` bytes at `data` to all other ranks, as MPI_Bcast does. Returns 0 on success.
typedef int (*anyccl_broadcast_fn)(void *context, void *data, size_t length);

// How a buffer divides into one block for each rank, in elements.
typedef struct anyccl_layout {
  // sizeof(anyccl_layout)
  size_t size;
  // The length of each block.
  const size_t *counts;
  // Where each block starts. If this is NULL, they lie back to back and fill the buffer.
  const size_t *offsets;
  // The length of both arrays, which has to be the communicator's size.
  size_t ranks;
} anyccl_layout;

// Whether a transfer is a send or a receive.
typedef int32_t anyccl_direction;

// One send or receive in anyccl_batch. A receive matches the earliest message from its peer that has the same tag.
typedef struct anyccl_transfer {
  // sizeof(anyccl_transfer)
  size_t size;
  // The buffer to send or fill. Its count and type must equal those of the peer's buffer.
  const struct anyccl_buffer *buffer;
  // ANYCCL_SEND or ANYCCL_RECV.
  anyccl_direction direction;
  // The other rank, or for a receive ANYCCL_ANY_RANK.
  int peer;
  // Any number, by which a receive is matched with a send. NCCL and RCCL take only 0.
  uint32_t tag;
  // Set on success: the rank that a receive came from, and ANYCCL_NO_RANK for a send.
  int source;
} anyccl_transfer;

// The call succeeded.
#define ANYCCL_OK 0

// A pointer, length, rank, layout, type or setting is wrong. Nothing was sent.
#define ANYCCL_ERR_INVALID_ARGUMENT 1

// The request is valid, but this backend cannot carry it out. Nothing was sent.
#define ANYCCL_ERR_UNSUPPORTED 2

// Something that the backend needs is missing here: a library, a device, a port or a permission.
#define ANYCCL_ERR_UNAVAILABLE 3

// Ranks disagree on a call or on a setting.
#define ANYCCL_ERR_MISMATCH 4

// The deadline passed.
#define ANYCCL_ERR_TIMEOUT 5

// A rank died, left while it was needed, or can no longer be reached.
#define ANYCCL_ERR_PEER_LOST 6

// A rank called anyccl_abort.
#define ANYCCL_ERR_ABORTED 7

// The operating system, a vendor's library or anyccl itself failed.
#define ANYCCL_ERR_BACKEND 8

// int8_t
#define ANYCCL_I8 1

// uint8_t
#define ANYCCL_U8 2

// int16_t
#define ANYCCL_I16 3

// uint16_t
#define ANYCCL_U16 4

// int32_t
#define ANYCCL_I32 5

// uint32_t
#define ANYCCL_U32 6

// int64_t
#define ANYCCL_I64 7

// uint64_t
#define ANYCCL_U64 8

// IEEE half precision
#define ANYCCL_F16 9

// bfloat16
#define ANYCCL_BF16 10

// float
#define ANYCCL_F32 11

// double
#define ANYCCL_F64 12

// An 8-bit float with 3 bits of mantissa and no infinity, like CUDA's __nv_fp8_e4m3
#define ANYCCL_F8E4M3 13

// An 8-bit float with 2 bits of mantissa, like CUDA's __nv_fp8_e5m2
#define ANYCCL_F8E5M2 14

// The sum.
#define ANYCCL_SUM 101

// The product.
#define ANYCCL_PROD 102

// The least value.
#define ANYCCL_MIN 103

// The greatest value.
#define ANYCCL_MAX 104

// The mean. For integers it never wraps and is truncated towards zero, and NCCL and RCCL refuse it.
#define ANYCCL_AVG 105

// Bitwise and, for integers.
#define ANYCCL_BIT_AND 106

// Bitwise or, for integers.
#define ANYCCL_BIT_OR 107

// Bitwise exclusive or, for integers.
#define ANYCCL_BIT_XOR 108

// Each value is rounded to the 8 significant bits of a bfloat16.
#define ANYCCL_COMPRESS_BF16 201

// Each value becomes one byte, and each 128 values share a scale.
#define ANYCCL_COMPRESS_INT8 202

// Ordinary memory.
#define ANYCCL_HOST 0

// Memory of the CUDA device that the setting `device` names.
#define ANYCCL_CUDA 1

// Memory of the ROCm device that the setting `device` names.
#define ANYCCL_ROCM 2

// The transfer reads its buffer.
#define ANYCCL_SEND 1

// The transfer fills its buffer.
#define ANYCCL_RECV 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The message of this thread's last failure, or "". It lasts until the thread's next failure, or its end.
const char *anyccl_error_message(void);

// The rank at fault in this thread's last failure, in the communicator whose call failed, or ANYCCL_NO_RANK.
int anyccl_error_peer(void);

// As anyccl_error_peer, but as that rank was numbered when the job formed.
int anyccl_error_job_peer(void);

// The library's release, such as "0.1.0".
const char *anyccl_version(void);

// This rank, from 0, or ANYCCL_NO_RANK for NULL.
int anyccl_rank(const struct anyccl_comm *comm);

// The number of ranks, or 0 for NULL.
int anyccl_size(const struct anyccl_comm *comm);

// The name of the backend in use, or "" for NULL. It lasts as long as the communicator.
const char *anyccl_backend(const struct anyccl_comm *comm);

// What `rank` was in the communicator that this one was split, shrunk or grown from. It is ANYCCL_NO_RANK for a
// newcomer, or if it is out of range.
int anyccl_former_rank(const struct anyccl_comm *comm, int rank);

// Sets the timeout of this communicator's later collectives and transfers. The timeout in its settings still
// holds for anyccl_split, anyccl_shrink and anyccl_grow, and for the communicators that they make.
anyccl_status anyccl_set_timeout(struct anyccl_comm *comm, double seconds);

// Makes a new communicator for each `color`, from 0 to UINT32_MAX, of the ranks that give it, ordered by `key` and
// then by rank. All ranks call it. One that gives ANYCCL_NO_COLOR gets NULL. The new communicator may outlive this
// one.
anyccl_status anyccl_split(struct anyccl_comm *comm, int64_t color, int64_t key, struct anyccl_comm **group);

// Makes a communicator of the ranks that are left, after a failure or without one, less the `count` ranks in
// `exclude`, which may be NULL if there are none. All survivors call it. `comm` is then of no more use, but must still
// be closed.
anyccl_status anyccl_shrink(struct anyccl_comm *comm, const int *exclude, size_t count, struct anyccl_comm **survivors);

// Makes a communicator of these ranks and of the processes that are waiting in anyccl_connect with the setting `join`.
// If none is, it waits up to `wait` seconds for one, and then gives NULL. All ranks call it. They keep their numbers,
// and the newcomers come last. `comm` stays usable, and must still be closed.
anyccl_status anyccl_grow(struct anyccl_comm *comm, double wait, struct anyccl_comm **grown);

// Fails the blocked call, if any, and all later ones with ANYCCL_ERR_ABORTED, on the other ranks too. Any thread may
// call it at any time before anyccl_close, but no signal handler. It returns at once.
anyccl_status anyccl_abort(const struct anyccl_comm *comm);

// Leaves the job and frees the communicator, once what this rank has sent is delivered. It does nothing for NULL. No
// other thread may be using the communicator.
void anyccl_close(struct anyccl_comm *comm);

// As anyccl_all_reduce, but the floats may be compressed between hosts, which loses precision. `op` is ANYCCL_SUM or
// ANYCCL_AVG. All ranks give the same compression, and still get the same bits.
//
// `residual` may be NULL. Otherwise it keeps what this rank's compression loses, which the next call with it then sends.
// It starts as zeros, has the type and the count of the input, and is always in host memory.
anyccl_status anyccl_all_reduce_compressed(struct anyccl_comm *comm,
                                           const struct anyccl_buffer *input,
                                           const struct anyccl_buffer *output,
                                           anyccl_reduce_op op,
                                           anyccl_compression compression,
                                           const struct anyccl_buffer *residual);

// As anyccl_reduce, with the compression of anyccl_all_reduce_compressed.
anyccl_status anyccl_reduce_compressed(struct anyccl_comm *comm,
                                       const struct anyccl_buffer *input,
                                       const struct anyccl_buffer *output,
                                       anyccl_reduce_op op,
                                       int root,
                                       anyccl_compression compression,
                                       const struct anyccl_buffer *residual);

// As anyccl_reduce_scatter, with the compression of anyccl_all_reduce_compressed.
anyccl_status anyccl_reduce_scatter_compressed(struct anyccl_comm *comm,
                                               const struct anyccl_buffer *input,
                                               const struct anyccl_buffer *output,
                                               anyccl_reduce_op op,
                                               anyccl_compression compression,
                                               const struct anyccl_buffer *residual);

// As anyccl_all_gather, with the compression of anyccl_all_reduce_compressed.
anyccl_status anyccl_all_gather_compressed(struct anyccl_comm *comm,
                                           const struct anyccl_buffer *input,
                                           const struct anyccl_buffer *output,
                                           anyccl_compression compression,
                                           const struct anyccl_buffer *residual);

// Makes a config with no settings.
anyccl_status anyccl_config_new(struct anyccl_config **config);

// Sets any setting by its key, such as "backend" to "tcp" or "timeout" to "30s". Connecting checks key and value.
anyccl_status anyccl_config_set(struct anyccl_config *config, const char *key, const char *value);

// Makes the ranks meet through a broadcast that the program already has. anyccl_connect calls it once, on the calling
// thread, with `context`, which may be NULL. Both have to stay valid for as long as the config is used. The function
// must not throw.
anyccl_status anyccl_config_set_broadcast(struct anyccl_config *config, anyccl_broadcast_fn broadcast, void *context);

// Frees a config, which communicators made from it do not need. It does nothing for NULL.
void anyccl_config_free(struct anyccl_config *config);

// Joins a job, and returns once all its ranks have. `config` may be NULL. With no setting from anywhere, the job is
// one rank.
anyccl_status anyccl_connect(const struct anyccl_config *config, struct anyccl_comm **comm);

// Makes a whole job inside this process, and on success fills `comms` with a communicator for each of `ranks` threads.
// `config` may be NULL.
anyccl_status anyccl_connect_local(const struct anyccl_config *config, size_t ranks, struct anyccl_comm **comms);

// Copies the root's buffer to every other rank's.
anyccl_status anyccl_broadcast(struct anyccl_comm *comm, const struct anyccl_buffer *buffer, int root);

// Combines all ranks' inputs, element by element, and gives every rank the same result.
anyccl_status anyccl_all_reduce(struct anyccl_comm *comm,
                                const struct anyccl_buffer *input,
                                const struct anyccl_buffer *output,
                                anyccl_reduce_op op);

// As anyccl_all_reduce, but only the root gets the result.
anyccl_status anyccl_reduce(struct anyccl_comm *comm,
                            const struct anyccl_buffer *input,
                            const struct anyccl_buffer *output,
                            anyccl_reduce_op op,
                            int root);

// Gives rank r the inputs of ranks 0 to r combined, element by element, like MPI_Scan. ANYCCL_AVG divides by r + 1.
anyccl_status anyccl_scan(struct anyccl_comm *comm,
                          const struct anyccl_buffer *input,
                          const struct anyccl_buffer *output,
                          anyccl_reduce_op op);

// As anyccl_scan, but without the rank's own input, like MPI_Exscan. Rank 0 has no result: its output is left as it
// is, and may be NULL.
anyccl_status anyccl_exclusive_scan(struct anyccl_comm *comm,
                                    const struct anyccl_buffer *input,
                                    const struct anyccl_buffer *output,
                                    anyccl_reduce_op op);

// Combines all ranks' inputs and gives rank r block r of the result.
anyccl_status anyccl_reduce_scatter(struct anyccl_comm *comm,
                                    const struct anyccl_buffer *input,
                                    const struct anyccl_buffer *output,
                                    anyccl_reduce_op op);

// As anyccl_reduce_scatter, with the input cut by `layout`. All ranks give the same counts.
anyccl_status anyccl_reduce_scatter_v(struct anyccl_comm *comm,
                                      const struct anyccl_buffer *input,
                                      const struct anyccl_buffer *output,
                                      const struct anyccl_layout *layout,
                                      anyccl_reduce_op op);

// Puts rank r's input in block r of every rank's output.
anyccl_status anyccl_all_gather(struct anyccl_comm *comm,
                                const struct anyccl_buffer *input,
                                const struct anyccl_buffer *output);

// As anyccl_all_gather, with the output cut by `layout`. All ranks give the same counts.
anyccl_status anyccl_all_gather_v(struct anyccl_comm *comm,
                                  const struct anyccl_buffer *input,
                                  const struct anyccl_buffer *output,
                                  const struct anyccl_layout *layout);

// Puts rank r's input in block r of the root's output.
anyccl_status anyccl_gather(struct anyccl_comm *comm,
                            const struct anyccl_buffer *input,
                            const struct anyccl_buffer *output,
                            int root);

// As anyccl_gather, with the output cut by `layout`, which may be NULL on any rank but the root.
anyccl_status anyccl_gather_v(struct anyccl_comm *comm,
                              const struct anyccl_buffer *input,
                              const struct anyccl_buffer *output,
                              const struct anyccl_layout *layout,
                              int root);

// Gives rank r block r of the root's input.
anyccl_status anyccl_scatter(struct anyccl_comm *comm,
                             const struct anyccl_buffer *input,
                             const struct anyccl_buffer *output,
                             int root);

// As anyccl_scatter, with the input cut by `layout`, which may be NULL on any rank but the root.
anyccl_status anyccl_scatter_v(struct anyccl_comm *comm,
                               const struct anyccl_buffer *input,
                               const struct anyccl_buffer *output,
                               const struct anyccl_layout *layout,
                               int root);

// Puts block j of rank i's input in block i of rank j's output.
anyccl_status anyccl_all_to_all(struct anyccl_comm *comm,
                                const struct anyccl_buffer *input,
                                const struct anyccl_buffer *output);

// As anyccl_all_to_all, with the input cut by `send` and the output by `recv`.
anyccl_status anyccl_all_to_all_v(struct anyccl_comm *comm,
                                  const struct anyccl_buffer *input,
                                  const struct anyccl_buffer *output,
                                  const struct anyccl_layout *send,
                                  const struct anyccl_layout *recv);

// Returns once every rank has called it.
anyccl_status anyccl_barrier(struct anyccl_comm *comm);

// Waits for this communicator's device work, and reports any failure of the job that is known by then.
anyccl_status anyccl_synchronize(struct anyccl_comm *comm);

// Allocates `bytes` bytes, zeroed and aligned for any type. All ranks call it, as they would a collective. A
// collective on `comm` makes no staging copy when every rank's input is in such memory. On any backend but shm it is
// ordinary memory.
anyccl_status anyccl_shared_buffer_new(struct anyccl_comm *comm, size_t bytes, struct anyccl_shared_buffer **shared);

// The address of the memory, or NULL for NULL. What a forked child writes there is seen by no other process.
void *anyccl_shared_buffer_data(const struct anyccl_shared_buffer *shared);

// Frees the memory, before or after its communicator is closed, and needs no other rank. It does nothing for NULL.
void anyccl_shared_buffer_free(struct anyccl_shared_buffer *shared);

// Makes up to 65,536 sends and receives progress together, so their order cannot cause a deadlock. A batch in which a
// receive's buffer overlaps any other buffer is refused with ANYCCL_ERR_INVALID_ARGUMENT.
anyccl_status anyccl_batch(struct anyccl_comm *comm, struct anyccl_transfer *transfers, size_t count);

// Sends a buffer to rank `to`. It may block until that rank receives it.
anyccl_status anyccl_send(struct anyccl_comm *comm, const struct anyccl_buffer *buffer, int to, uint32_t tag);

// Fills a buffer from rank `from`, which may be ANYCCL_ANY_RANK. On success `source`, unless it is NULL, gets the
// sender.
anyccl_status anyccl_recv(struct anyccl_comm *comm,
                          const struct anyccl_buffer *buffer,
                          int from,
                          uint32_t tag,
                          int *source);

// As anyccl_recv, but the message may be shorter than the buffer. On success `count` gets its number of elements.
anyccl_status anyccl_recv_up_to(struct anyccl_comm *comm,
                                const struct anyccl_buffer *buffer,
                                int from,
                                uint32_t tag,
                                int *source,
                                size_t *count);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ANYCCL_H */

#ifndef ANYCCL_H_HELPERS
#define ANYCCL_H_HELPERS

// `count` elements in ordinary memory.
static inline anyccl_buffer anyccl_host(const void *data, size_t count, anyccl_dtype dtype) {
  anyccl_buffer buffer = {sizeof(anyccl_buffer), (void *)(uintptr_t)data, count, dtype, ANYCCL_HOST, NULL};
  return buffer;
}

// `count` elements in CUDA memory, used on a cudaStream_t.
static inline anyccl_buffer anyccl_cuda(const void *data, size_t count, anyccl_dtype dtype, void *stream) {
  anyccl_buffer buffer = {sizeof(anyccl_buffer), (void *)(uintptr_t)data, count, dtype, ANYCCL_CUDA, stream};
  return buffer;
}

// `count` elements in ROCm memory, used on a hipStream_t.
static inline anyccl_buffer anyccl_rocm(const void *data, size_t count, anyccl_dtype dtype, void *stream) {
  anyccl_buffer buffer = {sizeof(anyccl_buffer), (void *)(uintptr_t)data, count, dtype, ANYCCL_ROCM, stream};
  return buffer;
}

// One block for each of `ranks` ranks. `offsets` may be NULL.
static inline anyccl_layout anyccl_blocks(const size_t *counts, const size_t *offsets, size_t ranks) {
  anyccl_layout layout = {sizeof(anyccl_layout), counts, offsets, ranks};
  return layout;
}

// A send, for anyccl_batch.
static inline anyccl_transfer anyccl_sending(const anyccl_buffer *buffer, int to, uint32_t tag) {
  anyccl_transfer transfer = {sizeof(anyccl_transfer), buffer, ANYCCL_SEND, to, tag, ANYCCL_NO_RANK};
  return transfer;
}

// A receive, for anyccl_batch. `from` may be ANYCCL_ANY_RANK.
static inline anyccl_transfer anyccl_receiving(const anyccl_buffer *buffer, int from, uint32_t tag) {
  anyccl_transfer transfer = {sizeof(anyccl_transfer), buffer, ANYCCL_RECV, from, tag, ANYCCL_NO_RANK};
  return transfer;
}

#endif  // ANYCCL_H_HELPERS
