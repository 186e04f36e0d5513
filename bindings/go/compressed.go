// The collectives that may be compressed.

package anyccl

// #include <anyccl.h>
import "C"

// Compression is how a call may shorten the floats that it sends between hosts.
type Compression int32

// CompressBF16 rounds each value to 8 significant bits. CompressInt8 makes each one byte, with a scale for each 128.
const (
	CompressBF16 Compression = C.ANYCCL_COMPRESS_BF16
	CompressInt8 Compression = C.ANYCCL_COMPRESS_INT8
)

// AllReduceCompressed is as AllReduce, but the floats may be compressed between hosts, which loses precision. The op is
// Sum or Avg. All ranks give the same compression, and still get the same bits.
//
// The residual may be the zero Buffer. Otherwise it keeps what this rank's compression loses, which the next call with
// it then sends. It starts as zeros, has the type and the length of the input, and is always in host memory.
func (c *Communicator) AllReduceCompressed(input, output Buffer, op ReduceOp, how Compression, residual Buffer) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_all_reduce_compressed(c.handle, a.buffer(input), a.buffer(output), C.anyccl_reduce_op(op),
			C.anyccl_compression(how), a.buffer(residual))
	})
}

// ReduceCompressed is as Reduce, with the compression of AllReduceCompressed.
func (c *Communicator) ReduceCompressed(input, output Buffer, op ReduceOp, root int, how Compression, residual Buffer) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_reduce_compressed(c.handle, a.buffer(input), a.buffer(output), C.anyccl_reduce_op(op),
			cRank(root), C.anyccl_compression(how), a.buffer(residual))
	})
}

// ReduceScatterCompressed is as ReduceScatter, with the compression of AllReduceCompressed.
func (c *Communicator) ReduceScatterCompressed(input, output Buffer, op ReduceOp, how Compression, residual Buffer) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_reduce_scatter_compressed(c.handle, a.buffer(input), a.buffer(output), C.anyccl_reduce_op(op),
			C.anyccl_compression(how), a.buffer(residual))
	})
}

// AllGatherCompressed is as AllGather, with the compression of AllReduceCompressed.
func (c *Communicator) AllGatherCompressed(input, output Buffer, how Compression, residual Buffer) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_all_gather_compressed(c.handle, a.buffer(input), a.buffer(output),
			C.anyccl_compression(how), a.buffer(residual))
	})
}
