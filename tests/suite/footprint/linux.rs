//! Memory, descriptors and signals, as Linux counts them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, thread};

use anyccl::{BufMut, Communicator};
use rstest::rstest;
use rstest_reuse::apply;

use super::every_operation;
use crate::support::host_backends;
use crate::support::process_state::{Resources, kib, limit_descriptors, status};
use crate::support::processes::{Job, connect, in_each_rank};

fn repeat_every_operation(comm: &mut dyn Communicator, block: usize, times: usize) {
    let len = block * comm.size();
    let (input, mut output, counts) = (vec![1.0; len], vec![0.0; len], vec![block; comm.size()]);
    (0..times).for_each(|_| every_operation(comm, &input, &mut output, &counts));
}

#[apply(host_backends)]
#[case::tcp_exact_order("tcp exact_order=true")]
fn own_memory_stays_under_64_mib_on_8_ranks(#[case] setup: &str) {
    in_each_rank(|| {
        let (before, buffers) = (kib("VmRSS"), 2 * (96 << 10));
        let mut comm = connect();
        for block in [16, 30_000, (96 << 20) / 4 / 8] {
            repeat_every_operation(&mut *comm, block, 1);
        }
        // This counts every rank's shared memory that this one has touched, so it is more than its share.
        let own = kib("VmHWM") - before - buffers;
        assert!(own < 64 << 10, "{own} KiB");
    });
    Job::start(setup, 8).join_all();
}

#[apply(host_backends)]
fn drop_releases_everything_and_no_handler_is_installed(#[case] setup: &str) {
    in_each_rank(|| {
        let signals = || ["SigCgt", "SigIgn"].map(status);
        let (before, handlers) = (Resources::now(), signals());
        for fails in [false, true] {
            let mut comm = connect();
            repeat_every_operation(&mut *comm, 10_000, 1);
            let (during, handle) = (Resources::now(), comm.abort_handle());
            assert!(during.descriptors > before.descriptors && signals() == handlers);
            if fails {
                assert!(comm.broadcast(BufMut::new(&mut [0]), (comm.rank() + 1) % 3).is_err());
            }
            drop(comm);
            before.assert_restored();
            assert_eq!(signals(), handlers);
            drop(handle);
        }
    });
    Job::start(setup, 3).join_all();
}

#[apply(host_backends)]
fn calls_survive_the_programs_signals(#[case] setup: &str) {
    static CAUGHT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        CAUGHT.fetch_add(1, Ordering::Relaxed);
    }
    in_each_rank(|| {
        // SAFETY: the handler only counts. Without SA_RESTART, every blocking call that it interrupts fails.
        let caller = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = count as extern "C" fn(i32) as usize;
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
            libc::pthread_self()
        };
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    // SAFETY: the caller's thread outlives this scope.
                    unsafe { libc::pthread_kill(caller, libc::SIGUSR1) };
                    thread::sleep(Duration::from_micros(200));
                }
            });
            let outcome = std::panic::catch_unwind(|| {
                let mut comm = connect();
                thread::sleep(Duration::from_millis(100 * comm.rank() as u64));
                repeat_every_operation(&mut *comm, 200_000, 3);
            });
            done.store(true, Ordering::Relaxed);
            outcome.unwrap();
        });
        assert!(CAUGHT.load(Ordering::Relaxed) > 10);
    });
    Job::start(setup, 3).join_all();
}

/// Rust programs ignore SIGPIPE, but C and shell-launched ones may not.
#[test]
fn writing_to_a_dead_peer_raises_no_sigpipe() {
    in_each_rank(|| {
        // SAFETY: this only restores the default action.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let (mut comm, mut data) = (connect(), vec![0u8; 64 << 20]);
        comm.broadcast(BufMut::new(&mut data[..1]), 0).unwrap();
        if comm.rank() == 1 {
            return;
        }
        thread::sleep(Duration::from_millis(300));
        assert_eq!(comm.broadcast(BufMut::new(&mut data), 0).unwrap_err().peer(), Some(1));
    });
    Job::start("tcp", 2).join_all();
}

/// Some of the ranks that ask what rank 0 is doing have no link with it yet. With a spare descriptor it accepts one of
/// them, and then has none left for the link that carries its answer.
#[rstest]
fn a_program_at_its_descriptor_limit_keeps_its_job(#[values(0, 1, 2, 3)] spare: usize) {
    in_each_rank(|| {
        let mut comm = connect();
        if comm.rank() == 0 {
            limit_descriptors(64);
            let mut all: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
            all.truncate(all.len() - spare);
            // This is long enough for the others to ask.
            thread::sleep(Duration::from_millis(500));
        }
        comm.broadcast(BufMut::new(&mut [0]), 0).unwrap();
        comm.barrier().unwrap();
    });
    Job::start("shm", 12).join_all();
}

#[test]
fn running_out_of_descriptors_at_connect_is_a_prompt_error() {
    in_each_rank(|| {
        limit_descriptors(24);
        let error = anyccl::connect_local(&crate::support::builder("tcp").build().unwrap(), 32).unwrap_err();
        assert!(error.to_string().contains("Too many open files"), "{error}");
    });
    let start = std::time::Instant::now();
    Job::start("auto", 1).join_all();
    assert!(start.elapsed() < crate::support::PATIENCE / 2);
}
