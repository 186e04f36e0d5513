//! Wrong arguments are refused with what was expected, and leave the communicator usable.

use std::ptr;

use anyccl::ReduceOp::{BitAnd, Sum};
use anyccl::{Buf, BufMut, Communicator, Config, DType, ErrorKind, Io, Layout, Place, Result, Transfer};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::scenario::{Placement, Scenario};
use crate::support::{assert_error, builder, on_threads, outside};

type Attempt = fn(&mut dyn Communicator) -> Result<()>;

/// An input and an output in one buffer, each given as its offset in bytes and its length in elements.
fn raw_io(memory: &mut [u32], input: (usize, usize), output: (usize, usize)) -> Io<'_> {
    let base = memory.as_mut_ptr().cast::<u8>();
    let at = |offset| base.wrapping_add(offset).cast();
    // SAFETY: both are inside `memory`. If they are misaligned or overlap wrongly, the call is refused unread.
    unsafe {
        let output = BufMut::from_raw(at(output.0), output.1, DType::U32, Place::host());
        Io::from_bufs(Buf::from_raw(at(input.0), input.1, DType::U32, Place::host()), output)
    }
}

/// Makes a buffer of `f32` at an address where there is no memory.
fn nowhere(address: usize, len: usize, place: Place) -> BufMut<'static> {
    // SAFETY: this is used only in calls that are refused without touching the memory.
    unsafe { BufMut::from_raw(ptr::without_provenance_mut(address), len, DType::F32, place) }
}

/// Each entry has the words that the error must contain, and a wrong call for two ranks.
const ATTEMPTS: &[(&str, Attempt)] = &[
    ("all_reduce: the output has 3 elements; expected 4", |c| c.all_reduce(Io::new(&[0; 4], &mut [0; 3]), Sum)),
    ("the output has 5 elements; expected 4", |c| c.all_gather(Io::new(&[0; 2], &mut [0; 5]))),
    ("the input has 5 elements; expected 4", |c| c.reduce_scatter(Io::new(&[0; 5], &mut [0; 2]), Sum)),
    ("expected a multiple of the 2 ranks", |c| c.all_gather(Io::in_place(&mut [0; 3]))),
    ("expected a multiple of the 2 ranks", |c| c.all_to_all(Io::new(&[0; 3], &mut [0; 3]))),
    ("the output has 0 elements; expected 4", |c| c.gather(Io::new(&[0; 2], &mut []), c.rank())),
    ("the input has 1 elements; expected 4", |c| c.scatter(Io::new(&[0], &mut [0; 2]), c.rank())),
    ("root is 2; expected a rank below 2", |c| c.broadcast(BufMut::new(&mut [0]), 2)),
    ("expected a rank below 2", |c| c.reduce(Io::in_place(&mut [0]), Sum, usize::MAX)),
    ("send: the peer is 2; expected a rank below 2", |c| c.send(Buf::new(&[0]), 2)),
    ("recv: the peer is 7", |c| c.recv(BufMut::new(&mut [0]), 7)),
    ("expected its receive in the same batch", |c| c.send(Buf::new(&[0]), c.rank())),
    ("expected 1 x i32, like its receive", |c| {
        c.batch(&mut [Transfer::send(Buf::new(&[0; 2]), c.rank()), Transfer::recv(BufMut::new(&mut [0]), c.rank())])
    }),
    ("expected at most 65536", |c| {
        c.batch(&mut (0..65_537).map(|_| Transfer::send(Buf::new(&[0]), 0)).collect::<Vec<_>>())
    }),
    ("bit_and cannot reduce f32; expected an integer", |c| c.all_reduce(Io::in_place(&mut [0f32]), BitAnd)),
    ("the output is i32; expected f32", |c| {
        c.all_reduce(Io::from_bufs(Buf::new(&[0f32]), BufMut::new(&mut [0i32])), Sum)
    }),
    ("has 3 counts; expected 2", |c| c.all_gather_v(Io::in_place(&mut [0; 3]), Layout::counts(&[1, 1, 1]))),
    ("has 1 offsets; expected 2", |c| c.all_gather_v(Io::in_place(&mut [0; 2]), Layout::counts(&[1, 1]).offsets(&[0]))),
    ("has 3 elements; expected 4, the sum", |c| {
        c.reduce_scatter_v(Io::in_place(&mut [0; 3]), Layout::counts(&[2, 2]), Sum)
    }),
    ("the input has 1 elements; expected 2", |c| c.all_gather_v(Io::new(&[0], &mut [0; 4]), Layout::counts(&[2, 2]))),
    ("overflow", |c| c.all_gather_v(Io::in_place(&mut [0]), Layout::counts(&[usize::MAX, 2]))),
    ("expected it within the 4", |c| {
        c.scatter_v(Io::in_place(&mut [0; 4]), Layout::counts(&[2, 2]).offsets(&[0, 3]), 0)
    }),
    ("expected it within", |c| {
        c.all_gather_v(Io::in_place(&mut [0; 4]), Layout::counts(&[2, 2]).offsets(&[0, usize::MAX]))
    }),
    ("blocks 0 and 1 of the output overlap", |c| {
        c.gather_v(Io::in_place(&mut [0; 4]), Layout::counts(&[2, 2]).offsets(&[1, 0]), 0)
    }),
    ("blocks 0 and 1 of the input overlap", |c| {
        c.reduce_scatter_v(Io::in_place(&mut [0; 4]), Layout::counts(&[2, 2]).offsets(&[0, 1]), Sum)
    }),
    ("from itself; expected 1", |c| {
        c.all_to_all_v(Io::new(&[0; 2], &mut [0; 4]), Layout::counts(&[1, 1]), Layout::counts(&[2, 2]))
    }),
    ("expected them to be equal in place", |c| {
        c.all_to_all_v(Io::in_place(&mut [0; 2]), Layout::counts(&[1, 1]), Layout::counts(&[1, 1]).offsets(&[1, 0]))
    }),
    ("the input and the output overlap", |c| c.all_reduce(raw_io(&mut [0; 8], (0, 4), (4, 4)), Sum)),
    ("the input and the output overlap", |c| c.all_gather(raw_io(&mut [0; 8], (4, 2), (0, 4)))),
    ("expected an address aligned for u32", |c| c.all_reduce(raw_io(&mut [0; 8], (1, 2), (16, 2)), Sum)),
    ("null pointer", |c| c.broadcast(nowhere(0, 1, Place::host()), 0)),
    ("more than memory can hold", |c| c.broadcast(nowhere(64, usize::MAX / 2, Place::host()), 0)),
    ("expected host memory, like the input", |c| {
        c.all_reduce(Io::from_bufs(Buf::new(&[0f32]), nowhere(64, 1, Place::cuda(ptr::null_mut()))), Sum)
    }),
];

#[apply(host_backends)]
#[case::outside("outside")]
fn wrong_arguments_say_what_was_expected(#[case] setup: &str) {
    on_threads(setup, 2, |comm| {
        for (expected, attempt) in ATTEMPTS {
            assert_error(&attempt(comm).expect_err(expected), ErrorKind::InvalidArgument, &[expected]);
            Scenario::new(anyccl::Operation::AllReduce, 9, Placement::Apart, 1).check(comm, false);
        }
    });
}

#[apply(host_backends)]
#[case::outside("outside")]
fn device_memory_without_a_device_is_unsupported(#[case] setup: &str) {
    on_threads(setup, 2, |comm| {
        let error = comm.broadcast(nowhere(64, 1, Place::rocm(ptr::null_mut())), 0).unwrap_err();
        assert_error(&error, ErrorKind::Unsupported, &["ROCm memory"]);
        comm.barrier().unwrap();
    });
}

#[apply(host_backends)]
fn raw_buffers_that_overlap_as_in_place_are_in_place(#[case] setup: &str) {
    on_threads(setup, 2, |comm| {
        let (rank, mut memory) = (comm.rank(), [comm.rank() as u32 + 1; 4]);
        comm.all_gather(raw_io(&mut memory, (8 * rank, 2), (0, 4))).unwrap();
        comm.all_to_all(raw_io(&mut memory, (0, 4), (0, 4))).unwrap();
        assert_eq!(memory, [rank as u32 + 1; 4]);
    });
}

#[test]
fn an_unknown_backend_lists_the_choices() {
    let error = anyccl::connect(&builder("mpi").build().unwrap()).unwrap_err();
    assert_error(&error, ErrorKind::InvalidArgument, &["backend", "\"mpi\"", "auto, shm, hybrid, tcp", "outside"]);
}

#[test]
fn a_backend_cannot_be_registered_twice() {
    outside::register();
    assert_error(&anyccl::register(outside::Outside).unwrap_err(), ErrorKind::InvalidArgument, &["taken"]);
}

#[test]
fn a_job_needs_a_port_and_a_sane_size() {
    let error = anyccl::connect(&Config::builder().rank(1).world_size(2).build().unwrap()).unwrap_err();
    assert_error(&error, ErrorKind::InvalidArgument, &["MASTER_PORT"]);
    assert_error(
        &anyccl::connect_local(&Config::default(), 0).unwrap_err(),
        ErrorKind::InvalidArgument,
        &["1 to 8192"],
    );
}

#[apply(host_backends)]
fn an_empty_block_may_have_any_offset(#[case] setup: &str) {
    on_threads(setup, 2, |comm| {
        let mut data = [comm.rank() as f32 + 1.0];
        comm.all_gather_v(Io::in_place(&mut data), Layout::counts(&[1, 0]).offsets(&[0, usize::MAX])).unwrap();
        assert_eq!(data, [1.0]);
    });
}

#[rstest]
fn a_batch_may_not_fill_what_it_also_uses(#[values(0, 20)] unrelated: usize) {
    on_threads("auto", 2, |comm| {
        let (mut memory, peer) = ([7u32; 8], 1 - comm.rank());
        let base = memory.as_mut_ptr();
        // Each transfer has two elements, and is given as whether it is a send and where it starts.
        let mut batch = |transfers: &[(bool, usize)]| {
            // SAFETY: all are inside `memory`, and a batch in which they overlap wrongly is refused unread.
            let make = |&(is_send, start): &(bool, usize)| unsafe {
                let (at, place) = (base.add(start).cast(), Place::host());
                match is_send {
                    true => Transfer::send(Buf::from_raw(at, 2, DType::U32, place), peer),
                    false => Transfer::recv(BufMut::from_raw(at, 2, DType::U32, place), peer),
                }
            };
            let sends = (0..unrelated).map(|_| Transfer::send(Buf::new(&[0u8; 0]), peer).tag(1));
            let recvs = (0..unrelated).map(|_| Transfer::recv(BufMut::new(&mut [0u8; 0]), peer).tag(1));
            comm.batch(&mut transfers.iter().map(make).chain(sends).chain(recvs).collect::<Vec<_>>())
        };
        for clash in
            [[(true, 0), (false, 0)], [(true, 1), (false, 0)], [(true, 0), (false, 1)], [(false, 3), (false, 2)]]
        {
            assert_error(&batch(&clash).unwrap_err(), ErrorKind::InvalidArgument, &["is filled overlaps another"]);
        }
        batch(&[(true, 0), (true, 1), (false, 3), (false, 5)]).unwrap();
    });
}

/// A backend that panics in every call. The flag records whether `abandon` was called.
struct Panicking(Box<dyn Communicator>, bool);

impl Communicator for Panicking {
    fn group(&self) -> &anyccl::Group {
        self.0.group()
    }

    unsafe fn execute(&mut self, _: anyccl::Call<'_, '_>) -> Result<()> {
        panic!("on purpose")
    }

    fn abandon(&mut self, cause: &anyccl::Error) {
        self.0.abandon(cause);
        self.1 = true;
    }
}

#[apply(host_backends)]
fn a_panic_in_a_backend_fails_the_call_on_every_rank(#[case] setup: &str) {
    let [first, mut second] = crate::support::connect_all(setup, 2).try_into().unwrap();
    let mut first = Panicking(first, false);
    assert_error(
        &first.barrier().unwrap_err(),
        ErrorKind::Backend,
        &["barrier #1", "has panicked on rank 0: on purpose"],
    );
    assert!(first.1);
    assert_error(&first.barrier().unwrap_err(), ErrorKind::Backend, &["the communicator has failed"]);
    let error = second.barrier().unwrap_err();
    assert!(error.peer() == Some(0) && error.to_string().contains("on purpose"), "{error:?}");
}

#[test]
fn a_panic_in_a_backends_connect_names_its_rank() {
    struct PanicsOnRank1;
    impl anyccl::Backend for PanicsOnRank1 {
        fn name(&self) -> &str {
            "panics"
        }

        fn connect(&self, group: anyccl::Group, config: &Config) -> Result<Box<dyn Communicator>> {
            assert!(group.rank() != 1, "on purpose");
            outside::Outside.connect(group, config)
        }
    }
    anyccl::register(PanicsOnRank1).unwrap();
    let error = anyccl::connect_local(&builder("panics").build().unwrap(), 2).unwrap_err();
    assert_error(&error, ErrorKind::Backend, &["the backend panics has panicked on rank 1: on purpose"]);
    assert_eq!(error.peer(), Some(1));
}
