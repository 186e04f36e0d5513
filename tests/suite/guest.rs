//! The library is a guest in someone's process: what it takes, it bounds and gives back.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, thread};

use anyccl::ReduceOp::Sum;
use anyccl::{Buf, BufMut, Communicator, Io, Layout, Transfer};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::process_state::{Holdings, kib, limit_descriptors, status};
use crate::support::processes::{Job, connect, in_each_rank};
use crate::support::{allocations, on_threads};

/// Every operation once. The buffers are equally long, and `counts` cuts them evenly.
fn every_operation(comm: &mut dyn Communicator, input: &[f32], output: &mut [f32], counts: &[usize]) {
    let (rank, ranks, block, layout) = (comm.rank(), comm.size(), counts[0], Layout::counts(counts));
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    comm.batch(&mut [Transfer::send(Buf::new(input), next), Transfer::recv(BufMut::new(output), previous)]).unwrap();
    comm.broadcast(BufMut::new(output), 0).unwrap();
    comm.reduce(Io::new(input, output), Sum, 1).unwrap();
    comm.reduce_scatter(Io::new(input, &mut output[..block]), Sum).unwrap();
    comm.reduce_scatter_v(Io::new(input, &mut output[..block]), layout, Sum).unwrap();
    comm.all_gather(Io::new(&input[..block], output)).unwrap();
    comm.all_gather_v(Io::new(&input[..block], output), layout).unwrap();
    comm.gather(Io::new(&input[..block], output), 0).unwrap();
    comm.gather_v(Io::new(&input[..block], output), layout, 1).unwrap();
    comm.scatter(Io::new(input, &mut output[..block]), 0).unwrap();
    comm.scatter_v(Io::new(input, &mut output[..block]), layout, 1).unwrap();
    comm.all_to_all(Io::in_place(output)).unwrap();
    comm.all_to_all_v(Io::new(input, output), layout, layout).unwrap();
    comm.barrier().unwrap();
    comm.all_reduce(Io::new(input, output), Sum).unwrap();
    assert!(output.iter().all(|&sum| sum == input[0] * ranks as f32));
}

fn repeat_every_operation(comm: &mut dyn Communicator, block: usize, times: usize) {
    let len = block * comm.size();
    let (input, mut output, counts) = (vec![1.0; len], vec![0.0; len], vec![block; comm.size()]);
    (0..times).for_each(|_| every_operation(comm, &input, &mut output, &counts));
}

#[apply(host_backends)]
#[case::tcp_exact_order("tcp exact_order=true")]
fn a_warm_call_allocates_nothing(#[case] setup: &str, #[values(2, 5)] ranks: usize) {
    // An algorithm's first call opens its links. A restless tuner has been through all of them within ten.
    // On the other backends, timing decides which call first fills a new algorithm's queues.
    let (mode, warm_up) = match ranks {
        2 => ("safe", 2),
        _ if setup.starts_with("shm") || setup.starts_with("tcp") => ("restless", 10),
        _ => ("off", 2),
    };
    on_threads(&format!("{setup} tune={mode}"), ranks, |comm| {
        for block in [2, 5_000, 100_000] {
            let (input, mut output, counts) = (vec![1.0; block * ranks], vec![0.0; block * ranks], vec![block; ranks]);
            let mut calls = |times| (0..times).for_each(|_| every_operation(comm, &input, &mut output, &counts));
            calls(warm_up);
            assert_eq!(allocations::during(|| calls(32 - warm_up)), 0, "with blocks of {block}");
        }
        // A rank that has left makes the others prepare an error, in case they still need it.
        comm.barrier().unwrap();
        assert_eq!(allocations::during(|| drop(std::hint::black_box(vec![0u8; 1]))), 1, "the counter has to count");
    });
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
fn drop_gives_everything_back_and_no_handler_is_installed(#[case] setup: &str) {
    in_each_rank(|| {
        let signals = || ["SigCgt", "SigIgn"].map(status);
        let (before, handlers) = (Holdings::now(), signals());
        for fails in [false, true] {
            let mut comm = connect();
            repeat_every_operation(&mut *comm, 10_000, 1);
            let (during, handle) = (Holdings::now(), comm.abort_handle());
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

#[test]
fn a_program_at_its_descriptor_limit_keeps_its_job() {
    in_each_rank(|| {
        let mut comm = connect();
        if comm.rank() == 0 {
            limit_descriptors(64);
            let _all: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
            // Long enough for rank 1 to ask what we are doing.
            thread::sleep(Duration::from_millis(500));
        }
        comm.barrier().unwrap();
    });
    Job::start("shm", 2).join_all();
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
