// Sends and receives.

package anyccl

// #include <anyccl.h>
import "C"

import "unsafe"

// AnyRank, as the peer of a receive, means whichever other rank sends first.
const AnyRank = C.ANYCCL_ANY_RANK

// Transfer is one send or receive in a Batch. A receive matches the earliest message from its peer that has the same
// tag. Their lengths and types must be equal.
type Transfer struct {
	buffer    Buffer
	direction C.anyccl_direction
	peer      int
	tag       uint32
}

// Sending describes a send to rank to.
func Sending(buffer Buffer, to int, tag uint32) Transfer {
	return Transfer{buffer, C.ANYCCL_SEND, to, tag}
}

// Receiving describes a receive from rank from, which may be AnyRank.
func Receiving(buffer Buffer, from int, tag uint32) Transfer {
	return Transfer{buffer, C.ANYCCL_RECV, from, tag}
}

// Batch makes up to 65,536 sends and receives progress together, so their order cannot cause a deadlock. It returns the
// source of each receive, and NoRank for each send. A batch in which a receive's buffer overlaps any other buffer is
// refused with ErrInvalidArgument.
func (c *Communicator) Batch(transfers ...Transfer) (sources []int, err error) {
	err = c.call(func(a *arena) C.anyccl_status {
		batch := allocate[C.anyccl_transfer](a, len(transfers))
		for index, t := range transfers {
			batch[index] = C.anyccl_transfer{
				size: C.sizeof_anyccl_transfer, buffer: a.buffer(t.buffer),
				direction: t.direction, peer: cRank(t.peer), tag: C.uint32_t(t.tag),
			}
		}
		status := C.anyccl_batch(c.handle, unsafe.SliceData(batch), C.size_t(len(batch)))
		for index := 0; status == C.ANYCCL_OK && index < len(batch); index++ {
			sources = append(sources, int(batch[index].source))
		}
		return status
	})
	return sources, err
}

// Send sends a buffer to rank to. It may block until that rank receives it.
func (c *Communicator) Send(buffer Buffer, to int, tag uint32) error {
	_, err := c.Batch(Sending(buffer, to, tag))
	return err
}

// Recv fills a buffer from rank from, which may be AnyRank, and returns the sender.
func (c *Communicator) Recv(buffer Buffer, from int, tag uint32) (int, error) {
	sources, err := c.Batch(Receiving(buffer, from, tag))
	if err != nil {
		return NoRank, err
	}
	return sources[0], nil
}

// RecvUpTo is Recv for a message that may be shorter than the buffer. It also returns the number of elements.
func (c *Communicator) RecvUpTo(buffer Buffer, from int, tag uint32) (source, count int, err error) {
	sender, elements := C.int(NoRank), C.size_t(0)
	err = c.call(func(a *arena) C.anyccl_status {
		return C.anyccl_recv_up_to(c.handle, a.buffer(buffer), cRank(from), C.uint32_t(tag), &sender, &elements)
	})
	return int(sender), int(elements), err
}
