//! Going on without the ranks that have failed.

use std::thread;
use std::time::{Duration, Instant};

use anyccl::{Call, Communicator, ErrorKind, Io, ReduceOp, Result};
use rstest::rstest;
use rstest_reuse::apply;

use crate::groups::members;
use crate::support::process_state::Resources;
use crate::support::processes::{self, Job, Signal, connect, in_each_rank, say, say_error};
use crate::support::scenario::{Placement, Scenario};
use crate::support::{assert_error, builder, each_on_a_thread, host_backends, on_threads};

fn sum_until_failure(comm: &mut dyn Communicator) -> Result<()> {
    (0..).try_for_each(|seed| {
        Scenario::new(anyccl::Operation::AllReduce, 40_000, Placement::InPlace, seed).try_check(None, comm, false)
    })
}

#[apply(host_backends)]
fn survivors_carry_on_after_each_death(#[case] setup: &str, #[values([0, 1, 4], [3, 0, 2])] victims: [usize; 3]) {
    in_each_rank(|| {
        let (before, mut comm) = (Resources::now(), connect());
        for _ in victims {
            say(format_args!("{:?}", members(&mut *comm)));
            assert_eq!(sum_until_failure(&mut *comm).unwrap_err().kind(), ErrorKind::PeerLost);
            let (former, shrunk) = (comm.rank(), comm.shrink(&[]).unwrap());
            assert_eq!(shrunk.group().former_rank(shrunk.rank()), Some(former));
            comm = shrunk;
        }
        say(format_args!("{:?}", members(&mut *comm)));
        drop(comm);
        before.assert_restored();
    });
    let (mut job, mut alive) = (Job::start(setup, 5), vec![0, 1, 2, 3, 4]);
    for victim in victims {
        job.expect(alive.clone(), &[&format!("{alive:?}")]);
        job.signal(victim, Signal::KILL);
        alive.retain(|&rank| rank != victim);
    }
    job.expect(alive.clone(), &[&format!("{alive:?}")]);
    alive.into_iter().for_each(|rank| drop(job.join(rank)));
}

/// Rank 1 is the leader once rank 0 is dead. The delays span the whole of a shrink.
#[apply(host_backends)]
fn a_second_death_during_the_shrink_is_survived(#[case] setup: &str, #[values(1, 3)] second: usize) {
    in_each_rank(|| {
        let mut comm = connect();
        say("ready");
        sum_until_failure(&mut *comm).unwrap_err();
        if comm.rank() == second {
            let delay = Duration::from_micros(std::env::var("DELAY").unwrap().parse().unwrap());
            thread::spawn(move || processes::signal_self_after(delay, Signal::KILL));
            let _shrunk = comm.shrink(&[]);
            return processes::wait_to_be_killed();
        }
        let mut sizes = Vec::new();
        loop {
            comm = comm.shrink(&[]).unwrap();
            sizes.push(comm.size());
            if comm.barrier().is_ok() {
                return say(format_args!("{:?} after {sizes:?}", members(&mut *comm)));
            }
        }
    });
    for delay in [0, 300, 1000, 2000, 4000, 8000, 16_000, 32_000, 100_000] {
        let (mut job, survivors) = (Job::new(setup, 5), (1..5).filter(|&rank| rank != second).collect::<Vec<_>>());
        job.set("DELAY", delay);
        job.start_all();
        job.expect(0..5, &["ready"]);
        job.signal(0, Signal::KILL);
        let report = job.hear(survivors[0]);
        assert!(report.starts_with(&format!("{survivors:?}")), "{report}");
        job.expect(survivors[1..].to_vec(), &[&report]);
    }
}

#[apply(host_backends)]
fn a_stopped_rank_is_left_behind_and_learns_of_it(#[case] setup: &str, #[values(0, 2)] victim: usize) {
    in_each_rank(|| {
        let mut comm = connect();
        comm.barrier().unwrap();
        if comm.rank() == victim {
            processes::signal_self_after(Duration::ZERO, Signal::STOP);
            return say_error(&comm.shrink(&[]).unwrap_err());
        }
        let error = comm.run(Call::barrier().timeout(Duration::from_secs(2))).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Timeout, Some(victim)));
        let start = Instant::now();
        say(format_args!("{:?}", members(&mut *comm.shrink(&[]).unwrap())));
        assert!(start.elapsed() < crate::support::PATIENCE / 2, "it waited for the stopped rank");
    });
    let (mut job, survivors) = (Job::start(setup, 4), (0..4).filter(|&rank| rank != victim).collect::<Vec<_>>());
    job.expect(survivors.clone(), &[&format!("{survivors:?}")]);
    survivors.into_iter().for_each(|rank| drop(job.join(rank)));
    // Although all the others have ended by now, it must not take itself for the job.
    job.signal(victim, Signal::CONT);
    job.expect([victim], &["Aborted", "the others go on without it"]);
}

#[apply(host_backends)]
#[case::outside("outside")]
fn what_any_survivor_excludes_is_excluded(#[case] setup: &str) {
    on_threads(setup, 5, |comm| {
        assert_error(&comm.shrink(&[5]).unwrap_err(), ErrorKind::InvalidArgument, &["rank 5", "below 5"]);
        comm.barrier().unwrap();
        let (rank, outcome) = (comm.rank(), comm.shrink([&[0][..], &[], &[3], &[], &[]][comm.rank()]));
        match rank {
            0 | 3 => assert_error(&outcome.unwrap_err(), ErrorKind::Aborted, &[&format!("rank {rank} is excluded")]),
            _ => assert_eq!(members(&mut *outcome.unwrap()), [1, 2, 4]),
        }
        assert_error(&comm.barrier().unwrap_err(), ErrorKind::Aborted, &["begun to shrink"]);
        assert_error(&comm.shrink(&[]).unwrap_err(), ErrorKind::InvalidArgument, &["called before"]);
    });
}

#[apply(host_backends)]
fn all_ranks_recover_from_a_mismatch(#[case] setup: &str) {
    on_threads(setup, 3, |comm| {
        let error = comm.all_reduce(Io::in_place(&mut vec![0; 1 + comm.rank() / 2]), ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_eq!(members(&mut *comm.shrink(&[]).unwrap()), [0, 1, 2]);
    });
}

#[rstest]
#[case::a_majority(&[1, 2, 3], true)]
#[case::half_with_the_lowest_rank(&[0, 3], true)]
#[case::half_without_it(&[1, 2], false)]
#[case::a_minority(&[0], false)]
fn only_a_majority_goes_on_without_living_ranks(#[case] callers: &[usize], #[case] goes_on: bool) {
    let mut comms = anyccl::connect_local(&builder("tcp timeout=3").build().unwrap(), 4).unwrap();
    each_on_a_thread(comms.iter_mut().filter(|comm| callers.contains(&comm.rank())), |comm| match comm.shrink(&[]) {
        Ok(mut shrunk) => assert!(goes_on && members(&mut *shrunk) == callers),
        Err(error) => {
            assert_error(&error, ErrorKind::Timeout, &["only a majority"]);
            assert!(!goes_on && !callers.contains(&error.peer().unwrap()), "{error}");
        }
    });
}

#[test]
fn an_abort_ends_a_shrink() {
    let mut comms = anyccl::connect_local(&builder("shm").build().unwrap(), 3).unwrap();
    let handle = comms[1].abort_handle();
    thread::scope(|scope| {
        let shrinking = scope.spawn(|| comms[1].shrink(&[]).unwrap_err());
        while !shrinking.is_finished() {
            thread::sleep(Duration::from_millis(50));
            handle.abort();
        }
        assert_error(&shrinking.join().unwrap(), ErrorKind::Aborted, &["shrink", "rank 1 aborted"]);
    });
}

#[rstest]
fn shrinking_again_and_again_keeps_no_memory(#[values("shm", "tcp")] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        let mut held_after = |shrinks: usize| {
            (0..shrinks).for_each(|_| comm = comm.shrink(&[]).unwrap());
            comm.barrier().unwrap();
            thread::sleep(Duration::from_millis(300));
            crate::support::allocations::bytes_held()
        };
        let (early, late) = (held_after(50), held_after(200));
        assert!(late < early + 200 * 50, "{early} bytes have become {late}");
    });
    Job::start(setup, 3).join_all();
}
