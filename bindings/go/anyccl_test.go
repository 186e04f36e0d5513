// Tests of the package against the installed C library.

package anyccl_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	. "anyccl"
	"anyccl/internal/testgpu"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal(t *testing.T, got, expected any) {
	t.Helper()
	if !reflect.DeepEqual(got, expected) {
		t.Errorf("got %v; expected %v", got, expected)
	}
}

func fails(t *testing.T, err error, kind ErrorKind, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v; expected %v with %q", err, kind, words)
	}
}

// inProcesses runs the calling test again in a process for each rank. Only the victim may fail.
func inProcesses(t *testing.T, ranks, victim int, settings Settings, body func(*Communicator)) {
	if os.Getenv("WORLD_SIZE") != "" {
		comm, err := Connect(settings)
		must(t, err)
		defer comm.Close()
		body(comm)
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	folder, pattern := t.TempDir(), "^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$"
	var all sync.WaitGroup
	for rank := 0; rank < ranks; rank++ {
		command := exec.CommandContext(ctx, os.Args[0], "-test.v", "-test.run", pattern)
		command.Env = append(os.Environ(), fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", ranks),
			"ANYCCL_RENDEZVOUS=file://"+folder, "ANYCCL_INTERFACE=lo")
		all.Add(1)
		go func(rank int) {
			defer all.Done()
			output, _ := command.CombinedOutput()
			if strings.Contains(string(output), "--- PASS: "+t.Name()) == (rank == victim) {
				t.Errorf("rank %d: %s", rank, output)
			}
		}(rank)
	}
	all.Wait()
}

// onNewThread runs the call on a thread that ends with it.
func onNewThread(call func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		result <- call()
	}()
	return <-result
}

func TestEveryOperationFromAnotherThreadEachTime(t *testing.T) {
	for _, backend := range []string{"shm", "tcp"} {
		t.Run(backend, func(t *testing.T) {
			inProcesses(t, 3, NoRank, Settings{"backend": backend}, func(c *Communicator) { everyOperation(t, c, backend) })
		})
	}
}

func TestCompressionBetweenHosts(t *testing.T) {
	inProcesses(t, 2, NoRank, Settings{"host_id": os.Getenv("RANK")}, func(c *Communicator) {
		const count = 10000
		own, residual := make([]float32, count), make([]float32, count)
		for index := range own {
			own[index] = 1 + 1.0/1024
		}
		last := func(count int, call func(output Buffer) error) float32 {
			output := make([]float32, count)
			must(t, call(Host(output)))
			return output[count-1]
		}
		// A bfloat16 is too short for the fraction.
		in, how, none := Host(own), CompressBF16, Buffer{}
		equal(t, []float32{
			last(count, func(out Buffer) error { return c.AllReduceCompressed(in, out, Sum, how, Host(residual)) }),
			last(count, func(out Buffer) error { return c.ReduceCompressed(in, out, Avg, 1, how, none) }),
			last(count/2, func(out Buffer) error { return c.ReduceScatterCompressed(in, out, Sum, how, none) }),
			last(2*count, func(out Buffer) error { return c.AllGatherCompressed(in, out, how, none) }),
			residual[0],
		}, []float32{2, float32(c.Rank()), 1 + own[0], 1, 1.0 / 1024})
		fails(t, c.AllReduceCompressed(in, in, Max, CompressInt8, none), ErrInvalidArgument, "cannot be compressed")

		// These bits are 1, and their sum is 2.
		e4m3, e5m2 := []Float8E4M3{0x38}, []Float8E5M2{0x3c}
		must(t, errors.Join(c.AllReduce(Host(e4m3), Host(e4m3), Sum), c.AllReduce(Host(e5m2), Host(e5m2), Sum)))
		equal(t, []any{e4m3[0], e5m2[0]}, []any{Float8E4M3(0x40), Float8E5M2(0x40)})
	})
}

func everyOperation(t *testing.T, c *Communicator, backend string) {
	r := int32(c.Rank())
	equal(t, []any{c.Size(), c.Backend()}, []any{3, backend})
	gives := func(expected []int32, call func(output Buffer) error) {
		t.Helper()
		output := make([]int32, len(expected))
		must(t, onNewThread(func() error { return call(Host(output)) }))
		equal(t, output, expected)
	}
	onRoot := func(values ...int32) []int32 { return values[:len(values)*(1-min(c.Rank(), 1))] }
	own, each := Host([]int32{r + 1}), Host([]int32{10 * r, 10*r + 1, 10*r + 2})
	uneven, mine := Layout{Counts: []int{2, 0, 1}}, [][]int32{{0, 1}, {}, {2}}[r]

	gives([]int32{6}, func(out Buffer) error { return c.AllReduce(own, out, Sum) })
	gives(onRoot(3), func(out Buffer) error { return c.Reduce(own, out, Max, 0) })
	gives([]int32{(r + 1) * (r + 2) / 2}, func(out Buffer) error { return c.Scan(own, out, Sum) })
	gives([]int32{r * (r + 1) / 2}, func(out Buffer) error { return c.ExclusiveScan(own, out, Sum) })
	gives([]int32{10 + r}, func(out Buffer) error { return c.ReduceScatter(each, out, Avg) })
	gives([]int32{1, 2, 3}, func(out Buffer) error { return c.AllGather(own, out) })
	gives(onRoot(1, 2, 3), func(out Buffer) error { return c.Gather(own, out, 0) })
	gives([]int32{20 + r}, func(out Buffer) error { return c.Scatter(map[int32]Buffer{2: each}[r], out, 2) })
	gives([]int32{r, 10 + r, 20 + r}, func(out Buffer) error { return c.AllToAll(each, out) })
	gives(mine, func(out Buffer) error { return c.ReduceScatterV(each, out, uneven, Min) })
	gives(mine, func(out Buffer) error { return c.ScatterV(each, out, map[int32]Layout{0: uneven}[r], 0) })
	gives(onRoot(0, 1, 2), func(out Buffer) error { return c.GatherV(Host(mine), out, uneven, 0) })
	gives([]int32{2, 0, 0, 1}, func(out Buffer) error {
		return c.AllGatherV(Host(mine), out, Layout{Counts: uneven.Counts, Offsets: []int{2, 0, 0}})
	})
	gives([][]int32{{0, 1, 10, 11, 20, 21}, {}, {2, 12, 22}}[r], func(out Buffer) error {
		return c.AllToAllV(each, out, uneven, Layout{Counts: []int{len(mine), len(mine), len(mine)}})
	})
	gives([]int32{(r+2)%3 + 1}, func(out Buffer) error {
		sources, err := c.Batch(Sending(own, (c.Rank()+1)%3, 5), Receiving(out, AnyRank, 5))
		equal(t, sources, []int{NoRank, (c.Rank() + 2) % 3})
		return err
	})

	// The buffer is large enough for the garbage collector and its signals to run during the call.
	large := make([]float64, 1<<21)
	large[len(large)-1] = float64(r)
	go runtime.GC()
	must(t, c.Broadcast(Host(large), 1))
	equal(t, large[len(large)-1], 1.0)

	pair, err := c.Split([]int{4, NoColor, 4}[r], -c.Rank())
	must(t, err)
	equal(t, pair == nil, r == 1)
	if r == 2 {
		must(t, pair.Send(own, 1, 7))
	} else if r == 0 {
		gives([]int32{3}, func(out Buffer) error { _, err := pair.Recv(out, 0, 7); return err })
		equal(t, []int{pair.FormerRank(0), pair.FormerRank(2)}, []int{2, NoRank})
	}
	must(t, errors.Join(c.Synchronize(), c.Barrier()))
}

func TestANewcomerSendsAMessageOfUnknownLength(t *testing.T) {
	connect := func(join string) (*Communicator, error) {
		return Connect(Settings{"rendezvous": "file://" + filepath.Dir(t.TempDir()), "interface": "lo", "timeout": "60s", "join": join})
	}
	c, err := connect("false")
	must(t, err)
	defer c.Close()
	sent := make(chan error, 1)
	go func() {
		newcomer, err := connect("true")
		if err == nil {
			defer newcomer.Close()
			err = newcomer.Send(Host([]int32{5, 6}), 0, 0)
		}
		sent <- err
	}()
	grown, err := c.Grow(time.Minute)
	must(t, err)
	defer grown.Close()
	room := make([]int32, 3)
	source, count, err := grown.RecvUpTo(Host(room), AnyRank, 0)
	must(t, errors.Join(err, <-sent))
	equal(t, []any{source, count, room, grown.FormerRank(1)}, []any{1, 2, []int32{5, 6, 0}, NoRank})
}

func onGoroutines(t *testing.T, ranks int, body func(*Communicator)) {
	communicators, err := ConnectLocal(Settings{"timeout": "60s"}, ranks)
	must(t, err)
	var all sync.WaitGroup
	for _, c := range communicators {
		defer c.Close()
		all.Add(1)
		go func(c *Communicator) { defer all.Done(); body(c) }(c)
	}
	all.Wait()
}

func reduces[T Element](t *testing.T, c *Communicator, op ReduceOp, first, second, expected T) {
	t.Helper()
	values := []T{[]T{first, second}[c.Rank()], 77}
	equal(t, c.AllReduce(Host(values[:1]), Host(values[:1]), op), nil)
	equal(t, values, []T{expected, 77})
}

func TestEveryType(t *testing.T) {
	onGoroutines(t, 2, func(c *Communicator) {
		reduces[int8](t, c, Min, 1, -1, -1)
		reduces[uint8](t, c, Max, 1, 255, 255)
		reduces[int16](t, c, Min, 1, -300, -300)
		reduces[uint16](t, c, Max, 1, 65000, 65000)
		reduces[int32](t, c, Min, 1, -70000, -70000)
		reduces[uint32](t, c, Max, 1, 1<<31, 1<<31)
		reduces[int64](t, c, Min, 1, -1<<40, -1<<40)
		reduces[uint64](t, c, Max, 1, 1<<63, 1<<63)
		reduces[Float16](t, c, Sum, 0x3c00, 0x4000, 0x4200)
		reduces[BFloat16](t, c, Sum, 0x3f80, 0x4000, 0x4040)
		reduces[float32](t, c, Prod, 0.5, 3, 1.5)
		reduces[float64](t, c, Avg, 1, 2, 1.5)
		reduces[uint8](t, c, BitAnd, 3, 6, 2)
		reduces[uint8](t, c, BitOr, 3, 6, 7)
		reduces[uint8](t, c, BitXor, 3, 6, 5)
	})
}

func TestAnExclusiveScanLeavesRankZerosOutputAsItIs(t *testing.T) {
	onGoroutines(t, 3, func(c *Communicator) {
		r := c.Rank()
		own, output := []float64{float64(r + 2)}, []float64{-1}
		equal(t, c.ExclusiveScan(Host(own), Host(output), Prod), nil)
		equal(t, output[0], []float64{-1, 2, 6}[r])
		equal(t, c.ExclusiveScan(Host(own), []Buffer{{}, Host(output), Host(output)}[r], Avg), nil)
		equal(t, output[0], []float64{-1, 2, 2.5}[r])
		equal(t, c.ExclusiveScan(Host(own), Host(own), Sum), nil)
		equal(t, own[0], []float64{2, 2, 5}[r])
	})
}

func TestAnOverlappingBatchIsRefusedAndTheCommunicatorStaysUsable(t *testing.T) {
	onGoroutines(t, 2, func(c *Communicator) {
		r, peer := int32(c.Rank()), 1-c.Rank()
		values := []int32{r, r + 10, -1, -1}
		for _, first := range []Transfer{Sending(Host(values[:2]), peer, 0), Receiving(Host(values[:2]), peer, 0)} {
			_, err := c.Batch(first, Receiving(Host(values[1:3]), peer, 0))
			fails(t, err, ErrInvalidArgument, "a buffer that is filled overlaps another")
		}
		equal(t, values, []int32{r, r + 10, -1, -1})

		// The refused send must not arrive in place of this one.
		values[0] += 100
		_, err := c.Batch(Sending(Host(values[:2]), peer, 0), Receiving(Host(values[2:]), peer, 0))
		equal(t, errors.Join(err, c.Barrier()), nil)
		equal(t, values[2:], []int32{int32(peer) + 100, int32(peer) + 10})
	})
}

func TestBadInputIsAnErrorWithItsOwnMessage(t *testing.T) {
	_, err := Connect(Settings{"colour": "red"})
	fails(t, err, ErrInvalidArgument, "colour")
	_, err = Connect(Settings{"backend": "tcp\x00"})
	fails(t, err, ErrInvalidArgument, "zero byte")
	_, err = ConnectLocal(nil, -1)
	fails(t, err, ErrInvalidArgument, "ranks")

	two := Host(make([]int32, 2))
	onGoroutines(t, 8, func(c *Communicator) {
		for round := 0; round < 200; round++ {
			fails(t, c.Send(two, 100+c.Rank(), 0), ErrInvalidArgument, fmt.Sprint("peer is ", 100+c.Rank()))
			runtime.Gosched()
		}
	})
	onGoroutines(t, 1, func(c *Communicator) {
		fails(t, c.AllReduce(two, Host(make([]float32, 2)), Sum), ErrInvalidArgument, "f32")
		fails(t, c.AllGather(two, Host(make([]int32, 1))), ErrInvalidArgument, "elements")
		fails(t, c.AllReduce(two, two, 0), ErrInvalidArgument, "op is 0")
		fails(t, c.Broadcast(two, 1<<32), ErrInvalidArgument, "root")
		fails(t, c.Broadcast(Buffer{}, 0), ErrInvalidArgument, "null")
		fails(t, c.AllGatherV(two, two, Layout{Counts: []int{-2}}), ErrInvalidArgument, "sum")
		fails(t, c.AllGatherV(two, two, Layout{Counts: []int{2}, Offsets: []int{}}), ErrInvalidArgument, "layout")
		fails(t, c.Broadcast(CUDA[int32](4096, 1, 2), 0), ErrUnsupported, "device is none")
		equal(t, c.Broadcast(Host[int32](nil), 0), nil)
		c.Close()
		c.Abort()
		fails(t, c.Barrier(), ErrInvalidArgument, "closed")
	})
}

func TestAContextEndsABlockedCall(t *testing.T) {
	onGoroutines(t, 2, func(c *Communicator) {
		if c.Rank() == 0 {
			ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
			defer cancel()
			context.AfterFunc(ctx, c.Abort)
			fails(t, c.Barrier(), ErrAborted, "rank 0 aborted")
		}
	})
}

func TestATimeoutNamesTheMissingRank(t *testing.T) {
	onGoroutines(t, 2, func(c *Communicator) {
		if c.Rank() == 0 {
			equal(t, c.SetTimeout(200*time.Millisecond), nil)
			fails(t, c.Barrier(), ErrTimeout, "rank 1")
		}
	})
}

func TestSurvivorsNameAKilledRankAndGoOn(t *testing.T) {
	inProcesses(t, 3, 1, nil, func(c *Communicator) {
		if self, _ := os.FindProcess(os.Getpid()); c.Rank() == 1 {
			must(t, self.Kill())
		}
		var lost *Error
		if !errors.As(c.Barrier(), &lost) {
			t.Fatal("the barrier has passed")
		}
		equal(t, []any{lost.Kind, lost.Peer, lost.JobPeer}, []any{ErrPeerLost, 1, 1})
		rest, err := c.Shrink()
		must(t, err)
		defer rest.Close()
		reduces[int32](t, rest, Sum, 1, 2, 3)
		equal(t, rest.FormerRank(1), 2)
	})
}

func TestDeviceBuffers(t *testing.T) {
	for _, setup := range [][3]string{
		{"nccl", "cuda", "libcuda.so.1"}, {"shm", "cuda", "libcuda.so.1"}, {"rccl", "rocm", "libamdhip64.so"},
	} {
		t.Run(setup[0], func(t *testing.T) {
			library := filepath.Join(os.Getenv("ANYCCL_CUDA_LIBRARY"), setup[2])
			if _, err := os.Stat(library); err != nil {
				t.Skip("ANYCCL_CUDA_LIBRARY does not lead to the stand-in ", setup[2])
			}
			inProcesses(t, 2, NoRank, Settings{"backend": setup[0], "device": setup[1]}, func(c *Communicator) {
				gpu := testgpu.Open(library, setup[1] == "cuda", c.Rank(), [4]float32{float32(c.Rank() + 1), 10})
				describe := map[string]func(uintptr, int, uintptr) Buffer{"cuda": CUDA[float32], "rocm": ROCm[float32]}[setup[1]]
				first, second := describe(gpu.Memory, 2, gpu.Stream), describe(gpu.Memory+8, 2, gpu.Stream)
				must(t, onNewThread(func() error { return c.AllReduce(first, second, Sum) }))
				must(t, onNewThread(c.Synchronize))
				equal(t, gpu.Read(), [4]float32{float32(c.Rank() + 1), 10, 3, 20})
				must(t, errors.Join(c.Scan(second, second, Sum), c.ExclusiveScan(second, first, Sum), c.Synchronize()))
				equal(t, gpu.Read(), [][4]float32{{1, 10, 3, 20}, {3, 20, 6, 40}}[c.Rank()])
			})
		})
	}
}
