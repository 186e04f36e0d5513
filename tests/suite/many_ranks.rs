//! The methods that `shm` has for many ranks. With 19, the tree has a full subtree below rank 8 and a short one below
//! rank 16, and it is the first choice.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyccl::{BufMut, Call, DType, ErrorKind, Io, Operation, ReduceOp};
use rstest::rstest;

use crate::support::processes::{Job, Signal, connect, in_each_rank, say, say_error};
use crate::support::scenario::Placement::Mixed;
use crate::support::scenario::Scenario;
use crate::support::{PATIENCE, assert_error, on_threads};

const RANKS: usize = 19;

#[test]
fn the_tree_folds_every_type_in_rank_order() {
    on_threads("shm tune=off", RANKS, |comm| {
        for &dtype in DType::ALL {
            for &op in ReduceOp::ALL.iter().filter(|op| op.accepts(dtype)) {
                // Parents pack their children's inputs at the first count, and do not at the second.
                for count in [3, 35] {
                    let scenario = Scenario::new(Operation::AllReduce, count, Mixed, op as u64);
                    Scenario { dtype, op, ..scenario }.check(comm, true);
                }
            }
        }
    });
}

/// The root of a broadcast runs ahead, so it would overwrite a slot if the tree took a reader to have finished too soon.
#[rstest]
fn results_hold_while_the_method_changes_with_every_call(#[values(5, RANKS)] ranks: usize) {
    on_threads("shm tune=restless", ranks, |comm| {
        for seed in 0..8 {
            for count in [0, 1, 8, 9, 100, 1023] {
                Scenario::new(Operation::AllReduce, count, Mixed, seed).check(comm, true);
            }
            comm.barrier().unwrap();
            (0..9).for_each(|count| Scenario::new(Operation::Broadcast, count, Mixed, seed).check(comm, true));
        }
    });
}

#[rstest]
fn a_barrier_holds_every_rank_until_the_last(#[values("off", "restless")] tune: &str) {
    let arrived = [const { AtomicUsize::new(0) }; RANKS];
    on_threads(&format!("shm tune={tune}"), RANKS, |comm| {
        for (late, arrived) in arrived.iter().enumerate() {
            if comm.rank() == late {
                let start = Instant::now();
                while arrived.load(Ordering::SeqCst) < RANKS - 1 && start.elapsed() < PATIENCE {
                    thread::sleep(Duration::from_millis(1));
                }
                thread::sleep(Duration::from_millis(20));
            }
            arrived.fetch_add(1, Ordering::SeqCst);
            comm.barrier().unwrap();
            assert_eq!(arrived.load(Ordering::SeqCst), RANKS);
        }
    });
}

/// The odd rank's call uses the tree too, or has every rank read every other, or publishes nothing.
#[rstest]
fn a_rank_in_another_call_fails_all(
    #[values(0, 8, 11)] odd: usize,
    #[values("barrier", "all_gather", "broadcast")] what: &str,
) {
    on_threads("shm", RANKS, |comm| {
        let call = match what {
            _ if comm.rank() != odd => comm.all_reduce(Io::in_place(&mut [1]), ReduceOp::Sum),
            "barrier" => comm.barrier(),
            "all_gather" => comm.all_gather(Io::in_place(&mut [1; RANKS])),
            _ => comm.broadcast(BufMut::new(&mut [1]), 16),
        };
        assert_error(&call.unwrap_err(), ErrorKind::Mismatch, &["all_reduce #1", what, &format!("rank {odd} made")]);
    });
}

#[rstest]
fn a_rank_that_never_makes_the_call_is_named(#[values(0, 8, 11)] absent: usize) {
    let done = Barrier::new(RANKS);
    on_threads("shm", RANKS, |comm| {
        comm.barrier().unwrap();
        let outcome = (comm.rank() != absent).then(|| comm.run(Call::barrier().timeout(Duration::from_secs(1))));
        done.wait();
        if let Some(error) = outcome.map(Result::unwrap_err) {
            assert_error(&error, ErrorKind::Timeout, &["barrier #2", &format!("rank {absent} has not made")]);
            assert_eq!(error.peer(), Some(absent));
        }
    });
}

#[rstest]
fn a_rank_that_has_left_is_named(#[values(0, 8, 11)] gone: usize) {
    on_threads("shm", RANKS, |comm| {
        if comm.rank() != gone {
            let error = comm.barrier().unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(gone)), "{error}");
        }
    });
}

#[test]
fn every_survivor_names_a_killed_leaf() {
    in_each_rank(|| {
        let mut comm = connect();
        comm.barrier().unwrap();
        say("ready");
        say_error(&std::iter::repeat_with(|| comm.barrier()).find_map(Result::err).unwrap());
    });
    let mut job = Job::start("shm tune=off", 16);
    job.expect(0..16, &["ready"]);
    job.signal(11, Signal::KILL);
    job.expect((0..16).filter(|&rank| rank != 11), &["PeerLost by Some(11)"]);
}
