//! Admitting processes to a running job.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyccl::{Communicator, ConfigBuilder, ErrorKind, Io, ReduceOp, Worker};
use rstest::rstest;
use rstest_reuse::apply;

use crate::connecting::{join, total};
use crate::groups::{exercise, members};
use crate::support::process_state::Resources;
use crate::support::processes::{self, Job, Port, Signal, connect, in_each_rank, say, say_error};
use crate::support::{PATIENCE, assert_error, builder, each_on_a_thread, host_backends, host_id};

const SECRET: &str = "secret=0123456789abcdef";

/// The settings of process `index`. Those from `size` on are newcomers.
fn process(setup: &str, port: &Port, index: usize, size: usize) -> ConfigBuilder {
    let builder = builder(setup).master("127.0.0.1", port.number());
    let builder = host_id(setup, index).into_iter().fold(builder, |builder, host| builder.set("host_id", host));
    if index < size { builder.rank(index).world_size(size) } else { builder.set("join", true) }
}

pub fn grow_to(mut comm: Box<dyn Communicator>, size: usize) -> Box<dyn Communicator> {
    while comm.size() < size {
        comm = comm.grow(PATIENCE).unwrap().unwrap();
    }
    comm
}

/// Processes that will ask to join `job`.
pub fn newcomers(job: &Job, setup: &str, count: usize) -> Job {
    let mut newcomers = Job::new(setup, count);
    newcomers.set("MASTER_PORT", job.port.number());
    newcomers.set("ANYCCL_JOIN", 1);
    newcomers
}

pub fn is_newcomer(comm: &dyn Communicator) -> bool {
    comm.group().former_rank(comm.rank()).is_none()
}

#[apply(host_backends)]
#[case::outside("outside")]
#[case::with_a_secret("tcp secret=0123456789abcdef")]
fn members_keep_their_ranks_and_newcomers_come_last(#[case] setup: &str, #[values(1, 3)] size: usize) {
    let port = Port::reserve();
    each_on_a_thread(0..size + 2, |index| {
        let mut first = join(process(setup, &port, index, size)).unwrap();
        assert_eq!(is_newcomer(&*first), index >= size);
        let mut grown = if index < size {
            let grown = first.grow(PATIENCE).unwrap().unwrap();
            let former: Vec<_> = (0..size + 1).map(|rank| grown.group().former_rank(rank)).collect();
            assert!(former.into_iter().eq((0..size).map(Some).chain([None])));
            assert_eq!(total(&mut *first, 1), size);
            drop(first);
            grow_to(grown, size + 2)
        } else {
            grow_to(first, size + 2)
        };
        assert!(if index < size { grown.rank() == index } else { grown.rank() >= size });
        exercise(&mut *grown, 5000, 0);
        assert_eq!(members(&mut *grown.shrink(&[]).unwrap()), Vec::from_iter(0..size + 2));
    });
}

#[test]
fn it_gives_none_if_nobody_comes() {
    let (port, wait) = (Port::reserve(), Duration::from_millis(700));
    let waited = each_on_a_thread(0..3, |index| {
        let (worker, start) = (Worker::new(join(process("auto", &port, index, 3)).unwrap()).unwrap(), Instant::now());
        assert!(worker.grow(wait).wait().unwrap().is_none());
        let waited = start.elapsed();
        assert!(worker.grow(Duration::ZERO).wait().unwrap().is_none());
        worker.barrier().wait().map(|()| waited).unwrap()
    });
    assert!(waited[0] >= wait, "{waited:?}");
}

#[test]
fn a_sub_group_that_never_waits_admits_between_its_steps() {
    let (port, is_open) = (Port::reserve(), Barrier::new(4));
    each_on_a_thread(0..4, |index| {
        (index == 3).then(|| is_open.wait());
        let mut comm = join(process("auto", &port, index, 3)).unwrap();
        if index < 3 {
            assert!(comm.grow(Duration::ZERO).unwrap().is_none());
            is_open.wait();
            // The list's keeper is then not the first rank of the group that grows.
            let mut reversed = comm.split(Some(0), -(index as i64)).unwrap().unwrap();
            comm = std::iter::repeat_with(|| reversed.grow(Duration::ZERO).unwrap()).flatten().next().unwrap();
        }
        assert_eq!((comm.rank(), total(&mut *comm, 1)), ([2, 1, 0, 3][index], 4));
    });
}

#[rstest]
#[case::another_secret(SECRET, "secret=fedcba9876543210", ErrorKind::Mismatch, "ANYCCL_SECRET")]
#[case::no_secret(SECRET, "", ErrorKind::Mismatch, "ANYCCL_SECRET")]
#[case::a_secret("", SECRET, ErrorKind::Mismatch, "ANYCCL_SECRET")]
#[case::another_backend("tcp", "shm", ErrorKind::Mismatch, "backend is tcp in the job, but shm on the newcomer")]
#[case::another_order("", "exact_order=true", ErrorKind::Mismatch, "exact_order is false in the job")]
#[case::another_host_on_shm("shm", "shm hosts=x", ErrorKind::Unavailable, "host")]
fn a_newcomer_that_does_not_fit_is_turned_away(
    #[case] setup: &str,
    #[case] theirs: &str,
    #[case] kind: ErrorKind,
    #[case] words: &str,
) {
    let (port, is_refused) = (Port::reserve(), AtomicBool::new(false));
    each_on_a_thread(0..3, |index| {
        if index == 2 {
            let outcome = join(process(theirs, &port, index, 2));
            is_refused.store(true, Ordering::SeqCst);
            assert_error(&outcome.unwrap_err(), kind, &[words]);
        } else {
            let mut comm = join(process(setup, &port, index, 2)).unwrap();
            while total(&mut *comm, is_refused.load(Ordering::SeqCst).into()) < 2 {
                assert!(comm.grow(Duration::from_millis(20)).unwrap().is_none());
            }
        }
    });
}

#[test]
fn a_newcomer_says_why_nobody_has_admitted_it() {
    let (port, limit) = (Port::reserve(), Duration::from_secs(2));
    let ask = |builder: ConfigBuilder| join(builder.timeout(limit)).unwrap_err();
    let newcomer = || process("auto", &port, 1, 1);
    assert_error(&ask(newcomer()), ErrorKind::Timeout, &["there is no job to join at 127.0.0.1 port"]);
    let mut job = join(process("auto", &port, 0, 1)).unwrap();
    assert!(job.grow(Duration::ZERO).unwrap().is_none());
    assert_error(&ask(newcomer()), ErrorKind::Timeout, &["has not called grow since"]);
    let named = newcomer().set("rendezvous", format!("tcp://127.0.0.1:{}?job=other", port.number()));
    assert_error(&ask(named), ErrorKind::Mismatch, &["the newcomer is of job other"]);
    assert!(job.grow(Duration::ZERO).unwrap().is_none());
    assert_error(&ask(builder("auto join=true")), ErrorKind::InvalidArgument, &["MASTER_PORT is not set"]);
}

/// Loading takes long, and the whole job would wait for a newcomer that left it until it is admitted.
#[cfg(target_os = "linux")]
#[rstest]
#[ignore = "needs UCX"]
#[case::ucx("ucx", "/libucp")]
#[ignore = "needs UCX"]
#[case::hybrid_ucx("hybrid network=ucx", "/libucp")]
#[ignore = "needs the stand-ins"]
#[case::nccl("nccl", "/libnccl")]
fn a_newcomer_loads_its_library_before_it_has_found_the_job(#[case] setup: &str, #[case] file: &str) {
    in_each_rank(|| {
        let is_loaded = || std::fs::read_to_string("/proc/self/maps").unwrap().contains(file);
        let was_loaded = is_loaded();
        say_error(&anyccl::connect(&processes::config()).unwrap_err());
        say(format_args!("before: {was_loaded}, after: {}", is_loaded()));
    });
    let mut newcomer = Job::start(&format!("{setup} join=true timeout=1"), 1);
    newcomer.expect([0], &["there is no job to join"]);
    newcomer.expect([0], &["before: false, after: true"]);
}

#[test]
fn a_job_with_no_rendezvous_refuses_to_grow() {
    let through_a_broadcast = builder("auto").broadcast(|_| Ok(()));
    for (builder, cause) in [(builder("auto"), "MASTER_PORT"), (through_a_broadcast.clone(), "broadcast")] {
        let mut comm = join(builder).unwrap();
        assert_error(&comm.grow(PATIENCE).unwrap_err(), ErrorKind::Unsupported, &["grow: no rank can open", cause]);
        comm.barrier().unwrap();
    }
    assert_error(&join(through_a_broadcast.set("join", true)).unwrap_err(), ErrorKind::InvalidArgument, &["broadcast"]);
}

/// Rank 0 keeps the list at first. It stays alive when it is left out, so it has to give up the master port.
#[rstest]
fn it_works_after_rank_0_is_lost(#[values("tcp", "file")] scheme: &str) {
    let (port, folder, is_out) = (Port::reserve(), tempfile::tempdir().unwrap(), Barrier::new(4));
    let url = match scheme {
        "tcp" => format!("tcp://127.0.0.1:{}", port.number()),
        _ => format!("file://{}", folder.path().display()),
    };
    let kept = each_on_a_thread(0..4, |index| {
        let builder = process("auto interface=127.0.0.1", &port, index, 3).set("rendezvous", &url);
        let mut old = (index < 3).then(|| join(builder.clone()).unwrap());
        let shrunk = old.as_mut().map(|old| old.grow(Duration::ZERO).and_then(|_| old.shrink(&[0])));
        is_out.wait();
        if index > 0 {
            let mut comm = grow_to(shrunk.unwrap_or_else(|| join(builder)).unwrap(), 3);
            assert_eq!((comm.rank(), total(&mut *comm, 1)), (index - 1, 3));
        }
        old
    });
    drop(kept);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn an_abort_ends_the_wait_on_all_ranks() {
    let port = Port::reserve();
    each_on_a_thread(0..3, |index| {
        let mut comm = join(process("auto", &port, index, 3)).unwrap();
        comm.barrier().unwrap();
        let handle = comm.abort_handle();
        let aborter =
            thread::spawn(move || (thread::sleep(Duration::from_millis(500)), (index == 1).then(|| handle.abort())));
        let error = comm.grow(Duration::MAX).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Aborted, Some(1)), "{error}");
        aborter.join().unwrap();
    });
}

#[test]
fn a_stopped_newcomer_costs_only_time() {
    in_each_rank(|| {
        let mut comm = anyccl::connect(&processes::config()).inspect_err(say_error).unwrap();
        assert!(comm.grow(Duration::ZERO).unwrap().is_none());
        say("open");
        while total(&mut *comm, std::fs::exists(std::env::var("GO").unwrap()).unwrap().into()) == 0 {
            thread::sleep(Duration::from_millis(10));
        }
        let start = Instant::now();
        assert!(comm.grow(Duration::ZERO).unwrap().is_none());
        say(format_args!("{} ranks; it was admitted: {}", total(&mut *comm, 1), start.elapsed().as_secs() >= 3));
    });
    // Nothing shows when the newcomer is on the list, so it gets ever more time for that.
    let was_admitted = [500, 2000, 5000].into_iter().any(|millis| {
        let (mut job, folder) = (Job::new("auto timeout=8", 2), tempfile::tempdir().unwrap());
        job.set("GO", folder.path().join("go").display());
        job.start_all();
        job.expect(0..2, &["open"]);
        let mut newcomer = newcomers(&job, "auto", 1);
        newcomer.start_all();
        thread::sleep(Duration::from_millis(millis));
        newcomer.signal(0, Signal::STOP);
        std::fs::write(folder.path().join("go"), "").unwrap();
        job.expect([1], &["2 ranks"]);
        job.hear(0).ends_with("true")
    });
    assert!(was_admitted);
}

/// Each newcomer is killed once it has been admitted, and the next one takes its place.
#[rstest]
#[case::a_few("auto", 60)]
#[ignore = "slow"]
#[case::shm("shm", 1000)]
#[ignore = "slow"]
#[case::tcp("tcp", 1000)]
fn killing_shrinking_and_growing_again_and_again_keeps_nothing(#[case] setup: &str, #[case] cycles: usize) {
    in_each_rank(|| {
        let (before, mut comm) = (Resources::now(), connect());
        if is_newcomer(&*comm) {
            comm.barrier().unwrap();
            say("admitted");
            return processes::wait_to_be_killed();
        }
        let mut held = Vec::new();
        for cycle in 1..=cycles {
            comm = grow_to(comm, 3);
            let failure = comm.barrier().and_then(|()| comm.all_reduce(Io::in_place(&mut [1]), ReduceOp::Sum));
            assert_eq!(failure.unwrap_err().peer(), Some(2));
            comm = comm.shrink(&[]).unwrap();
            if cycle == cycles / 3 || cycle == cycles {
                comm.barrier().unwrap();
                thread::sleep(Duration::from_millis(300));
                held.push((Resources::now(), crate::support::allocations::bytes_held()));
                comm.barrier().unwrap();
            }
        }
        // The next newcomer may or may not be calling at that moment.
        let is_flat = |(early, late): (usize, usize), slack| late <= early + slack;
        assert!(is_flat((held[0].1, held[1].1), 8000), "{held:?}");
        #[cfg(target_os = "linux")]
        {
            let (early, late) = (&held[0].0, &held[1].0);
            assert!(is_flat((early.descriptors, late.descriptors), 2), "{held:?}");
            assert_eq!((early.threads, early.shared_mappings), (late.threads, late.shared_mappings));
        }
        say(format_args!("{held:?}"));
        drop(comm);
        before.assert_restored();
    });
    let mut job = Job::start(setup, 2);
    let mut newcomer = newcomers(&job, setup, 1);
    for _ in 0..cycles {
        newcomer.start_all();
        newcomer.expect([0], &["admitted"]);
        newcomer.kill_all();
    }
    println!("{}", job.hear(0));
    job.join_all();
}
