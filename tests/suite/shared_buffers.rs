//! Buffers that peers read directly.

use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Call, Communicator, DType, ErrorKind, Place, ReduceOp, SharedBuffer};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::scenario::Placement::*;
use crate::support::scenario::{COLLECTIVES, Home, Scenario};
use crate::support::{assert_error, host_backends, is_exact, on_threads, on_workers};

/// A scenario's input and output, each in a shared buffer or else in an ordinary one.
struct Buffers {
    shared: [SharedBuffer<u64>; 2],
    ordinary: [Vec<u64>; 2],
    uses_shared: [bool; 2],
    lengths: Vec<usize>,
}

impl Buffers {
    fn new(comm: &mut dyn Communicator, words: usize) -> Self {
        let words = words + 1000 * comm.rank();
        let shared = [0; 2].map(|_| SharedBuffer::new(comm, words).unwrap());
        assert!(shared.iter().all(|buffer| buffer.len() == words && buffer.iter().all(|&word| word == 0)));
        Self { shared, ordinary: [0; 2].map(|_| vec![0; words]), uses_shared: [true; 2], lengths: Vec::new() }
    }

    fn words(&mut self, which: usize) -> &mut [u64] {
        if self.uses_shared[which] { &mut self.shared[which][..] } else { &mut self.ordinary[which] }
    }
}

impl Home for Buffers {
    fn upload(&mut self, words: &[u64]) -> (*mut u8, Place) {
        self.lengths.push(words.len());
        let target = &mut self.words(self.lengths.len() - 1)[..words.len()];
        target.copy_from_slice(words);
        (target.as_mut_ptr().cast(), Place::host())
    }

    fn download(&mut self) -> Vec<Vec<u64>> {
        let lengths = std::mem::take(&mut self.lengths).into_iter().enumerate();
        lengths.map(|(which, len)| self.words(which)[..len].to_vec()).collect()
    }
}

#[rstest]
#[case("shm", 1)]
#[case("shm tune=restless", 2)]
#[case("shm tune=restless", 3)]
#[case("shm", 5)]
#[case("tcp", 2)]
#[case("outside", 2)]
fn every_collective_on_all_some_or_only_the_inputs(#[case] setup: &str, #[case] ranks: usize) {
    on_threads(setup, ranks, |comm| {
        let (mut buffers, mut seed) = (Buffers::new(comm, 2 * 20_001 * ranks), 0);
        for uses_shared in [[true, true], [true, false], [comm.rank() != 1; 2]] {
            buffers.uses_shared = uses_shared;
            for (operation, count) in
                COLLECTIVES.into_iter().flat_map(|operation| [(operation, 1_025), (operation, 20_001)])
            {
                for placement in [Apart, InPlace, Mixed, Apart] {
                    seed += 1;
                    let op = [ReduceOp::Sum, ReduceOp::Avg][seed as usize % 2];
                    let scenario =
                        Scenario { op, dtype: DType::F32, ..Scenario::new(operation, count, placement, seed) };
                    scenario.check_in(Some(&mut buffers), comm, is_exact(setup));
                }
            }
        }
    });
}

/// A staging copy would touch the library's own shared pages, and so show in the resident memory.
#[cfg(target_os = "linux")]
#[test]
fn a_collective_makes_no_staging_copy_and_a_drop_gives_the_memory_back() {
    use anyccl::Io;

    use crate::support::process_state::{Resources, kib};
    use crate::support::processes::{Job, connect, in_each_rank};

    in_each_rank(|| {
        let (before, mut comm) = (Resources::now(), connect());
        let start = kib("RssShmem");
        let mut buffer = SharedBuffer::<f32>::new(&mut *comm, 1 << 20).unwrap();
        buffer.fill(1.0);
        (0..10).for_each(|_| comm.all_reduce(Io::in_place(&mut buffer), ReduceOp::Sum).unwrap());
        assert!(buffer.iter().all(|&sum| sum == 1024.0));
        // This rank's buffer and the peer's take 4 MiB each. Staging would add 4 MiB for both ranks' slots.
        assert!(kib("RssShmem") - start < (8 << 10) + 1500, "{} KiB", kib("RssShmem") - start);
        drop(buffer);
        comm.barrier().unwrap();
        assert!(kib("RssShmem").saturating_sub(start) < 1500);

        (0..30).for_each(|_| drop(SharedBuffer::<u8>::new(&mut *comm, 1).unwrap()));
        assert!(Resources::now().shared_mappings <= before.shared_mappings + 3);
        let mut last = SharedBuffer::<u8>::new(&mut *comm, 3).unwrap();
        drop(comm);
        last.fill(7);
        assert_eq!(*last, [7; 3]);
        drop(last);
        before.assert_restored();
    });
    Job::start("shm", 2).join_all();
}

#[test]
fn what_a_rank_writes_after_giving_up_is_never_a_result() {
    let has_given_up = Barrier::new(2);
    on_threads("shm", 2, |comm| {
        let mut buffer = SharedBuffer::<u32>::new(comm, 1 << 16).unwrap();
        if comm.rank() == 0 {
            let call = Call::broadcast(anyccl::BufMut::new(&mut buffer), 0).timeout(Duration::from_millis(50));
            assert_eq!(comm.run(call).unwrap_err().kind(), ErrorKind::Timeout);
            buffer.fill(666);
        }
        has_given_up.wait();
        assert!(comm.broadcast(anyccl::BufMut::new(&mut buffer), 0).is_err());
    });
}

#[apply(host_backends)]
fn bad_requests_are_refused_or_found(#[case] setup: &str) {
    on_threads(setup, 2, |comm| {
        let huge = SharedBuffer::<u64>::new(comm, usize::MAX / 4).unwrap_err();
        assert_error(&huge, ErrorKind::InvalidArgument, &["1 TiB"]);
        assert!(SharedBuffer::<u64>::new(comm, 0).unwrap().is_empty());
        let error = if comm.rank() == 0 { SharedBuffer::<u8>::new(comm, 1).err() } else { comm.split(None, 0).err() };
        assert_error(&error.unwrap(), ErrorKind::Mismatch, &["shared_buffer", "split"]);
    });
}

#[test]
fn the_limit_is_refused_and_leaves_the_communicator_usable() {
    on_threads("shm", 1, |comm| {
        let mut all: Vec<_> = (0..1024).map(|_| SharedBuffer::<u8>::new(comm, 1).unwrap()).collect();
        assert_error(&SharedBuffer::<u8>::new(comm, 1).unwrap_err(), ErrorKind::InvalidArgument, &["1024"]);
        all.pop();
        SharedBuffer::<u8>::new(comm, 1).unwrap();
    });
}

#[test]
fn a_worker_can_own_one() {
    on_workers("shm", 2, |worker| {
        let mut buffer = worker.blocking(|comm| SharedBuffer::<i32>::new(comm, 5000)).unwrap();
        buffer.fill(21);
        assert!(worker.all_reduce(buffer, ReduceOp::Sum).wait().unwrap().iter().all(|&sum| sum == 42));
    });
}
