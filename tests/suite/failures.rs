//! Ranks that die, stop, leave or abort, as real processes, and the processor time of ranks that wait.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyccl::{Buf, BufMut, Call, Communicator, ErrorKind, Io, ReduceOp, Result};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::process_state::cpu_time;
use crate::support::processes::{self, Job, Signal, connect, in_each_rank, say, say_error};
use crate::support::{PATIENCE, assert_error, on_threads};
use crate::transfers::receive_one;

/// The limit for what should happen at once. It is far below the timeout, but allows for other tests on the same cores.
const AT_ONCE: Duration = Duration::from_secs(5);

/// Sums `count` elements until that fails, and reports "ready" after the second sum. Every sum is checked.
fn sum_until_failure(comm: &mut dyn Communicator, count: usize, timeout: Duration) -> Result<()> {
    let (base, ranks) = (env::var("BASE").map_or(1, |base| base.parse().unwrap()), comm.size() as u32);
    for round in 0u32.. {
        let mut data = vec![base + round; count];
        comm.run(Call::all_reduce(Io::in_place(&mut data), ReduceOp::Sum).timeout(if round < 2 {
            PATIENCE
        } else {
            timeout
        }))?;
        assert!(data.iter().all(|&sum| sum == (base + round) * ranks));
        if round == 1 {
            say("ready");
        }
    }
    Ok(())
}

#[apply(host_backends)]
fn every_survivor_names_the_killed_rank(
    #[case] setup: &str,
    #[values(0, 2)] victim: usize,
    #[values(4, 1 << 20)] count: usize,
) {
    in_each_rank(|| {
        let mut comm = connect();
        say_error(&sum_until_failure(&mut *comm, count, PATIENCE).unwrap_err());
        say_error(&comm.barrier().unwrap_err());
    });
    let mut job = Job::start(setup, 4);
    job.expect(0..4, &["ready"]);
    job.signal(victim, Signal::KILL);
    let (start, survivors) = (Instant::now(), (0..4).filter(|&rank| rank != victim));
    job.expect(survivors.clone(), &[&format!("PeerLost by Some({victim})"), &format!("rank {victim} died")]);
    job.expect(survivors, &[&format!("PeerLost by Some({victim})"), "the communicator has failed"]);
    assert!(start.elapsed() < AT_ONCE);
}

/// Rank 0 has no link of any kind to rank 3, and waits for a rank that is alive.
#[apply(host_backends)]
fn a_death_reaches_ranks_that_never_talk_to_it(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        say("ready");
        match comm.rank() {
            0 => say_error(&comm.recv(BufMut::new(&mut [0]), 1).unwrap_err()),
            _ => processes::wait_to_be_killed(),
        }
    });
    let mut job = Job::start(setup, 8);
    job.expect(0..8, &["ready"]);
    job.signal(3, Signal::KILL);
    job.expect([0], &["PeerLost by Some(3)"]);
}

#[apply(host_backends)]
fn a_stopped_rank_is_named(#[case] setup: &str, #[values(4, 1 << 20)] count: usize) {
    in_each_rank(|| say_error(&sum_until_failure(&mut *connect(), count, Duration::from_secs(2)).unwrap_err()));
    let mut job = Job::start(setup, 4);
    job.expect(0..4, &["ready"]);
    job.signal(2, Signal::STOP);
    job.expect([0, 1, 3], &["Timeout by Some(2)", "all_reduce #", "rank 2 does not answer"]);
}

#[rstest]
#[case::shm("shm")]
#[case::tcp_ring("tcp algorithm=ring")]
#[case::outside("outside")]
#[ignore = "needs UCX"]
#[case::ucx_ring("ucx algorithm=ring")]
fn a_rank_that_never_makes_the_call_is_named(#[case] setup: &str) {
    let done = std::sync::Barrier::new(6);
    on_threads(setup, 6, |comm| {
        comm.barrier().unwrap();
        let mut data = [0; 6];
        let call = Call::all_reduce(Io::in_place(&mut data), ReduceOp::Sum).timeout(Duration::from_secs(1));
        let outcome = (comm.rank() != 4).then(|| comm.run(call));
        done.wait();
        if let Some(error) = outcome.map(Result::unwrap_err) {
            assert_error(&error, ErrorKind::Timeout, &["all_reduce #2", "rank 4 has not made", "barrier #1"]);
            assert_eq!(error.peer(), Some(4));
        }
    });
}

#[rstest]
fn a_rank_that_never_starts_is_named(#[values(0, 2)] missing: usize) {
    in_each_rank(|| say_error(&anyccl::connect(&processes::config()).unwrap_err()));
    let (mut job, present) = (Job::new("timeout=2", 4), (0..4).filter(|&rank| rank != missing));
    present.clone().for_each(|rank| job.start_rank(rank));
    job.expect(
        present,
        &[&format!("Timeout by Some({missing})"), "connect timed out", &format!("rank {missing} did not")],
    );
}

#[apply(host_backends)]
fn abort_and_drop_need_no_peer(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        say("ready");
        if comm.rank() == 1 {
            return processes::wait_to_be_killed();
        }
        let handle = comm.abort_handle();
        let aborter = thread::spawn(move || {
            sleep(Duration::from_secs(1));
            handle.abort();
            (Instant::now(), handle)
        });
        say_error(&comm.recv(BufMut::new(&mut [0]), 1).unwrap_err());
        drop(comm);
        let (aborted_at, handle) = aborter.join().unwrap();
        assert!(aborted_at.elapsed() < AT_ONCE);
        handle.abort();
        on_threads(setup, 2, |comm| comm.barrier().unwrap());
    });
    let mut job = Job::start(setup, 2);
    job.expect(0..2, &["ready"]);
    job.signal(1, Signal::STOP);
    job.expect([0], &["Aborted", "recv"]);
    job.join(0);
}

#[apply(host_backends)]
fn an_abort_reaches_the_others_and_all_can_connect_anew(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        if comm.rank() == 1 {
            sleep(Duration::from_millis(200));
            comm.abort_handle().abort();
        }
        say_error(&comm.barrier().unwrap_err());
        drop(comm);
        connect().barrier().unwrap();
    });
    let mut job = Job::start(setup, 3);
    job.expect(0..3, &["Aborted by Some(1)"]);
    job.join_all();
}

#[apply(host_backends)]
fn a_clean_exit_fails_only_the_calls_that_need_that_rank(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        match comm.rank() {
            3 => processes::exit(),
            2 => return say_error(&comm.recv(BufMut::new(&mut [0]), 3).unwrap_err()),
            0 => {
                sleep(Duration::from_millis(500));
                comm.send(Buf::new(&[7]), 1).unwrap();
            }
            _ => assert_eq!(receive_one(&mut *comm, 0), 7),
        }
        say_error(&comm.barrier().unwrap_err());
    });
    let mut job = Job::start(setup, 4);
    job.expect(0..3, &["PeerLost by Some(3)", "rank 3 has left"]);
    job.join_all();
}

/// The sender's request to send is still in the receiver's queue when the sender gives up and reuses its buffer.
#[rstest]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
#[case::shm_read("shm shm_method=read")]
#[case::tcp("tcp")]
#[ignore = "needs UCX"]
#[case::ucx("ucx")]
fn a_buffer_is_not_delivered_after_its_owner_gave_up(#[case] setup: &str, #[values(true, false)] collective: bool) {
    let gave_up = std::sync::Barrier::new(2);
    on_threads(setup, 2, |comm| {
        let (mut data, limit) = (vec![1u8; 32 << 20], Duration::from_millis(100));
        let (rank, mut outcome) = (comm.rank(), None);
        let mut attempt = |data: &mut [u8], limit| match (collective, rank) {
            (true, _) => comm.run(Call::broadcast(BufMut::new(data), 0).timeout(limit)),
            (false, 0) => comm.run(Call::batch(&mut [anyccl::Transfer::send(Buf::new(data), 1)]).timeout(limit)),
            (false, _) => comm.recv(BufMut::new(data), 0),
        };
        if rank == 0 {
            outcome = Some(attempt(&mut data, limit));
            data.fill(2);
        }
        gave_up.wait();
        let outcome = outcome.unwrap_or_else(|| attempt(&mut data, PATIENCE));
        gave_up.wait();
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Timeout);
    });
}

/// Data that is on its way at the failure arrives while another group keeps the backend busy.
#[apply(host_backends)]
fn nothing_writes_to_a_buffer_after_an_error(#[case] setup: &str, #[values(true, false)] collective: bool) {
    on_threads(setup, 2, |comm| {
        let mut data = vec![1u8; 32 << 20];
        for delay in [3, 5, 8, 13] {
            let mut group = comm.split(Some(0), 0).unwrap().unwrap();
            let (rank, handle) = (group.rank(), group.abort_handle());
            thread::scope(|scope| {
                scope.spawn(|| (sleep(Duration::from_millis(delay)), (rank == 1).then(|| handle.abort())));
                let mut transfer = || match (collective, rank) {
                    (true, _) => group.broadcast(BufMut::new(&mut data), 0),
                    (false, 0) => group.send(Buf::new(&data), 1),
                    (false, _) => group.recv(BufMut::new(&mut data), 0),
                };
                while transfer().is_ok() {}
            });
            data.fill(rank as u8 + 1);
            // UCX may have had to give up its worker, and this group with it.
            let goes_on = (0..20).all(|_| comm.barrier().is_ok());
            assert!(data.iter().all(|&byte| byte == rank as u8 + 1));
            if !goes_on {
                return assert!(setup.starts_with("ucx"));
            }
        }
    });
}

/// The sender gives up with its link full, and the receiver then wakes and closes that link from its side.
#[apply(host_backends)]
fn a_half_sent_message_crashes_no_other_group(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        let (mut group, mut data) = (comm.split(Some(0), 0).unwrap().unwrap(), vec![1u8; 64 << 20]);
        let (rank, handle) = (group.rank(), group.abort_handle());
        thread::scope(|scope| {
            let mut transfer = || match rank {
                0 => group.send(Buf::new(&data), 1),
                _ => group.recv(BufMut::new(&mut data), 0),
            };
            transfer().unwrap();
            scope.spawn(|| match rank {
                0 => (sleep(Duration::from_millis(500)), handle.abort()).0,
                _ => (sleep(Duration::from_millis(50)), say("receiving")).0,
            });
            while transfer().is_ok() {}
        });
        drop((group, data));
        say("failed");
        // The sender sleeps so that it finds both at once: room on the link, and the receiver's notice that it has closed.
        sleep(Duration::from_millis(if rank == 0 { 500 } else { 0 }));
        if let Err(error) = (0..20).try_for_each(|_| comm.barrier()) {
            assert_eq!(setup, "ucx");
            assert_error(&error, ErrorKind::Backend, &["UCX has stopped"]);
        }
    });
    let mut job = Job::start(setup, 2);
    job.expect([1], &["receiving"]);
    job.signal(1, Signal::STOP);
    job.expect([0], &["failed"]);
    job.signal(1, Signal::CONT);
    job.join_all();
}

#[apply(host_backends)]
fn a_killed_job_leaves_nothing_behind(#[case] setup: &str) {
    in_each_rank(|| drop(sum_until_failure(&mut *connect(), 50_000, PATIENCE)));
    let (mut job, folder) = (Job::new(setup, 3), tempfile::tempdir().unwrap());
    ["TMPDIR", "HOME", "XDG_RUNTIME_DIR", "TEMP", "LOCALAPPDATA"]
        .iter()
        .for_each(|name| job.set(name, folder.path().display()));
    for attempt in 0..20 {
        // Old data would give a wrong sum, and then the rank would never be ready.
        job.set("BASE", 1000 * attempt);
        job.start_all();
        if attempt % 2 == 0 {
            sleep(Duration::from_millis(attempt));
        } else {
            job.expect(0..3, &["ready"]);
            #[cfg(target_os = "linux")]
            {
                let maps = fs::read_to_string(format!("/proc/{}/maps", job.pid(1))).unwrap();
                let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
                assert!(setup != "shm" || (shared.len() == 1 && shared[0].contains("/memfd:anyccl")), "{shared:?}");
                assert!(shared.iter().all(|line| line.ends_with(" (deleted)")), "{shared:?}");
            }
        }
        (0..3).for_each(|rank| job.signal(rank, Signal::STOP));
        job.kill_all();
    }
    // The user's key file is meant to stay.
    let left: Vec<_> = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert!(left.iter().all(|name| name == ".anyccl" || (cfg!(windows) && name == "anyccl")), "{left:?}");
}

#[apply(host_backends)]
fn a_long_wait_uses_little_cpu(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        if comm.rank() == 0 {
            sleep(Duration::from_secs(5));
            comm.send(Buf::new(&[1]), 2).unwrap();
        }
        let (start, used_before) = (Instant::now(), cpu_time());
        if comm.rank() == 2 {
            assert_eq!(receive_one(&mut *comm, 0), 1);
        }
        comm.barrier().unwrap();
        let (used, waited) = (cpu_time() - used_before, start.elapsed());
        assert!(comm.rank() == 0 || used < waited / 20, "used {used:?} in {waited:?}");
    });
    Job::start(setup, 3).join_all();
}

/// A rank that spun through its time slice would burn milliseconds of CPU on every step. CPU time shows that whatever
/// else the machine is doing, where wall time would not.
#[cfg(target_os = "linux")]
#[apply(host_backends)]
fn oversubscribed_ranks_do_not_spin_through_their_time_slices(#[case] setup: &str) {
    const STEPS: u32 = 2_000;
    in_each_rank(|| {
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        let mut two = rustix::thread::CpuSet::new();
        (0..rustix::thread::CpuSet::MAX_CPU)
            .filter(|&core| allowed.is_set(core))
            .take(2)
            .for_each(|core| two.set(core));
        rustix::thread::sched_setaffinity(None, &two).unwrap();
        let mut comm = connect();
        let before = cpu_time();
        for step in 0..STEPS {
            let mut data = [step + comm.rank() as u32; 8];
            comm.all_reduce(Io::in_place(&mut data), ReduceOp::Max).unwrap();
            assert_eq!(data, [step + 7; 8]);
        }
        let per_step = (cpu_time() - before) / STEPS;
        assert!(per_step < Duration::from_micros(400), "{per_step:?} of CPU for each step");
    });
    Job::start(setup, 8).join_all();
}
