// Package anyccl is collective communication over NCCL, RCCL, UCX, shared memory and TCP.
//
// It calls the C library, which it finds with pkg-config. All ranks make the same collectives in the same order. A call
// on host memory is complete when it returns. A call on device memory is ordered on its buffers' stream, and its result
// counts once Synchronize has succeeded.
package anyccl

// #cgo pkg-config: anyccl
// #include <anyccl.h>
import "C"

import (
	"math"
	"strings"
	"sync"
	"time"
	"unsafe"
)

// Settings has values by their keys, such as "backend": "tcp". They take precedence over the launcher, the environment
// and the config file. It may be nil.
type Settings map[string]string

// Communicator is one rank's end of a job. Any goroutine may use it, and its calls run one at a time.
type Communicator struct {
	// Holding either lock keeps the handle open. Abort has its own lock, since it must not wait for a call.
	callLock, abortLock sync.Mutex
	handle              *C.anyccl_comm
	rank                int
	backend             string
	formerRanks         []int
}

func wrap(handle *C.anyccl_comm) *Communicator {
	if handle == nil {
		return nil
	}
	c := &Communicator{handle: handle, rank: int(C.anyccl_rank(handle)), backend: C.GoString(C.anyccl_backend(handle))}
	for rank := C.int(0); rank < C.anyccl_size(handle); rank++ {
		c.formerRanks = append(c.formerRanks, int(C.anyccl_former_rank(handle, rank)))
	}
	return c
}

// withConfig calls connect with a C config that holds the settings.
func (s Settings) withConfig(connect func(*C.anyccl_config) C.anyccl_status) error {
	for key, value := range s {
		if strings.ContainsRune(key+value, 0) {
			return invalid("a setting has a zero byte")
		}
	}
	return callC(func(a *arena) C.anyccl_status {
		var config *C.anyccl_config
		status := C.anyccl_config_new(&config)
		defer C.anyccl_config_free(config)
		for key, value := range s {
			if status == C.ANYCCL_OK {
				status = C.anyccl_config_set(config, a.text(key), a.text(value))
			}
		}
		if status != C.ANYCCL_OK {
			return status
		}
		return connect(config)
	})
}

// Connect joins a job, and returns once all its ranks have. With no setting from anywhere, the job is one rank.
func Connect(settings Settings) (*Communicator, error) {
	var handle *C.anyccl_comm
	err := settings.withConfig(func(config *C.anyccl_config) C.anyccl_status { return C.anyccl_connect(config, &handle) })
	return wrap(handle), err
}

// ConnectLocal makes a whole job inside this process: one communicator for each of ranks goroutines, in rank order.
func ConnectLocal(settings Settings, ranks int) ([]*Communicator, error) {
	// The library's limit on ranks is far below this cap, and it refuses more before it writes any handle.
	handles := make([]*C.anyccl_comm, min(max(ranks, 1), math.MaxUint16))
	err := settings.withConfig(func(config *C.anyccl_config) C.anyccl_status {
		return C.anyccl_connect_local(config, C.size_t(ranks), &handles[0])
	})
	if err != nil {
		return nil, err
	}
	communicators := make([]*Communicator, ranks)
	for rank, handle := range handles {
		communicators[rank] = wrap(handle)
	}
	return communicators, nil
}

func (c *Communicator) call(call func(*arena) C.anyccl_status) error {
	c.callLock.Lock()
	defer c.callLock.Unlock()
	if c.handle == nil {
		return invalid("the communicator is closed")
	}
	return callC(call)
}

// cRank clamps a rank to C's range, so that one which is too large cannot wrap around to a valid rank.
func cRank(rank int) C.int { return C.int(min(max(rank, math.MinInt32), math.MaxInt32)) }

// Rank is this rank, from 0.
func (c *Communicator) Rank() int { return c.rank }

// Size is the number of ranks.
func (c *Communicator) Size() int { return len(c.formerRanks) }

// Backend is the name of the backend in use.
func (c *Communicator) Backend() string { return c.backend }

// FormerRank is what rank was in the communicator that this one was split, shrunk or grown from, or NoRank.
func (c *Communicator) FormerRank(rank int) int {
	if rank < 0 || rank >= c.Size() {
		return NoRank
	}
	return c.formerRanks[rank]
}

// SetTimeout sets the timeout of later collectives and transfers. The timeout in the settings still holds
// for Split, Shrink and Grow, and for the communicators that they make.
func (c *Communicator) SetTimeout(timeout time.Duration) error {
	return c.call(func(*arena) C.anyccl_status { return C.anyccl_set_timeout(c.handle, C.double(timeout.Seconds())) })
}

// NoColor, in Split, means that this rank joins no group.
const NoColor = C.ANYCCL_NO_COLOR

// Split makes a new communicator for each color, of the ranks that give it, ordered by key and then by rank. All ranks
// call it. One that gives NoColor gets nil.
func (c *Communicator) Split(color, key int) (*Communicator, error) {
	var group *C.anyccl_comm
	err := c.call(func(*arena) C.anyccl_status {
		return C.anyccl_split(c.handle, C.int64_t(color), C.int64_t(key), &group)
	})
	return wrap(group), err
}

// Shrink makes a communicator of the ranks that are left, after a failure or without one, less those in exclude. All
// survivors call it. This communicator is then of no more use, but must still be closed.
func (c *Communicator) Shrink(exclude ...int) (*Communicator, error) {
	var survivors *C.anyccl_comm
	ranks := make([]C.int, len(exclude))
	for index, rank := range exclude {
		ranks[index] = cRank(rank)
	}
	err := c.call(func(*arena) C.anyccl_status {
		return C.anyccl_shrink(c.handle, unsafe.SliceData(ranks), C.size_t(len(ranks)), &survivors)
	})
	return wrap(survivors), err
}

// Grow makes a communicator of these ranks and of the processes that are waiting in Connect with the setting join. If
// none is, it waits up to wait for one, and then gives nil. All ranks call it. They keep their numbers, and the
// newcomers come last. This communicator stays usable, and must still be closed.
func (c *Communicator) Grow(wait time.Duration) (*Communicator, error) {
	var grown *C.anyccl_comm
	err := c.call(func(*arena) C.anyccl_status { return C.anyccl_grow(c.handle, C.double(wait.Seconds()), &grown) })
	return wrap(grown), err
}

// Abort fails the blocked call, if any, and all later ones with ErrAborted, on the other ranks too. It returns at once.
// To tie a communicator to a context, use context.AfterFunc(ctx, c.Abort).
func (c *Communicator) Abort() {
	c.abortLock.Lock()
	defer c.abortLock.Unlock()
	if c.handle != nil {
		C.anyccl_abort(c.handle)
	}
}

// Close leaves the job. It waits for this communicator's own call, if one is under way, and until what was sent is
// delivered. Go runs no exit handlers, so if a program ends without Close, the other ranks see it as having died. The
// error is always nil.
func (c *Communicator) Close() error {
	c.callLock.Lock()
	defer c.callLock.Unlock()
	c.abortLock.Lock()
	handle := c.handle
	c.handle = nil
	c.abortLock.Unlock()
	C.anyccl_close(handle)
	return nil
}
