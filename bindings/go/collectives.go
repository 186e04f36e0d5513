// The collectives and their reductions.

package anyccl

// #include <anyccl.h>
import "C"

// ReduceOp is how a reduction combines the ranks' elements. Integers wrap.
type ReduceOp int32

// These are the reductions. Avg of integers is the true mean, truncated. The bitwise ones are for integers only.
const (
	Sum    ReduceOp = C.ANYCCL_SUM
	Prod   ReduceOp = C.ANYCCL_PROD
	Min    ReduceOp = C.ANYCCL_MIN
	Max    ReduceOp = C.ANYCCL_MAX
	Avg    ReduceOp = C.ANYCCL_AVG
	BitAnd ReduceOp = C.ANYCCL_BIT_AND
	BitOr  ReduceOp = C.ANYCCL_BIT_OR
	BitXor ReduceOp = C.ANYCCL_BIT_XOR
)

// Broadcast copies the root's buffer to every other rank's.
func (c *Communicator) Broadcast(buffer Buffer, root int) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_broadcast(c.handle, a.buffer(buffer), cRank(root))
	})
}

// AllReduce combines all ranks' inputs, element by element, and gives every rank the same result.
func (c *Communicator) AllReduce(input, output Buffer, op ReduceOp) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_all_reduce(c.handle, a.buffer(input), a.buffer(output), C.anyccl_reduce_op(op))
	})
}

// Reduce is as AllReduce, but only the root gets the result.
func (c *Communicator) Reduce(input, output Buffer, op ReduceOp, root int) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_reduce(c.handle, a.buffer(input), a.buffer(output), C.anyccl_reduce_op(op), cRank(root))
	})
}

// Scan gives rank r the inputs of ranks 0 to r combined, element by element, like MPI_Scan. Avg divides by r + 1.
func (c *Communicator) Scan(input, output Buffer, op ReduceOp) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_scan(c.handle, a.buffer(input), a.buffer(output), C.anyccl_reduce_op(op))
	})
}

// ExclusiveScan is as Scan, but without the rank's own input, like MPI_Exscan. Rank 0 has no result: its output is left
// as it is, and may be the zero Buffer.
func (c *Communicator) ExclusiveScan(input, output Buffer, op ReduceOp) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_exclusive_scan(c.handle, a.buffer(input), a.buffer(output), C.anyccl_reduce_op(op))
	})
}

// ReduceScatter combines all ranks' inputs and gives rank r block r of the result.
func (c *Communicator) ReduceScatter(input, output Buffer, op ReduceOp) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_reduce_scatter(c.handle, a.buffer(input), a.buffer(output), C.anyccl_reduce_op(op))
	})
}

// ReduceScatterV is as ReduceScatter, with the input cut by layout. All ranks give the same counts.
func (c *Communicator) ReduceScatterV(input, output Buffer, layout Layout, op ReduceOp) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_reduce_scatter_v(c.handle, a.buffer(input), a.buffer(output), a.layout(layout), C.anyccl_reduce_op(op))
	})
}

// AllGather puts rank r's input in block r of every rank's output.
func (c *Communicator) AllGather(input, output Buffer) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_all_gather(c.handle, a.buffer(input), a.buffer(output))
	})
}

// AllGatherV is as AllGather, with the output cut by layout. All ranks give the same counts.
func (c *Communicator) AllGatherV(input, output Buffer, layout Layout) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_all_gather_v(c.handle, a.buffer(input), a.buffer(output), a.layout(layout))
	})
}

// Gather puts rank r's input in block r of the root's output.
func (c *Communicator) Gather(input, output Buffer, root int) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_gather(c.handle, a.buffer(input), a.buffer(output), cRank(root))
	})
}

// GatherV is as Gather, with the output cut by layout, which only the root needs.
func (c *Communicator) GatherV(input, output Buffer, layout Layout, root int) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_gather_v(c.handle, a.buffer(input), a.buffer(output), a.layout(layout), cRank(root))
	})
}

// Scatter gives rank r block r of the root's input.
func (c *Communicator) Scatter(input, output Buffer, root int) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_scatter(c.handle, a.buffer(input), a.buffer(output), cRank(root))
	})
}

// ScatterV is as Scatter, with the input cut by layout, which only the root needs.
func (c *Communicator) ScatterV(input, output Buffer, layout Layout, root int) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_scatter_v(c.handle, a.buffer(input), a.buffer(output), a.layout(layout), cRank(root))
	})
}

// AllToAll puts block j of rank i's input in block i of rank j's output.
func (c *Communicator) AllToAll(input, output Buffer) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_all_to_all(c.handle, a.buffer(input), a.buffer(output))
	})
}

// AllToAllV is as AllToAll, with the input cut by send and the output by recv.
func (c *Communicator) AllToAllV(input, output Buffer, send, recv Layout) error {
	return c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_all_to_all_v(c.handle, a.buffer(input), a.buffer(output), a.layout(send), a.layout(recv))
	})
}

// Barrier returns once every rank has called it.
func (c *Communicator) Barrier() error {
	return c.call(func(*arena) C.anyccl_status {
		return C.anyccl_barrier(c.handle)
	})
}

// Synchronize waits for this communicator's device work, and reports any failure of the job that is known by then.
func (c *Communicator) Synchronize() error {
	return c.call(func(*arena) C.anyccl_status {
		return C.anyccl_synchronize(c.handle)
	})
}
