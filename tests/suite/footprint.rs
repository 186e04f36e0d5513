//! What the library takes from the process that it runs in: allocations, memory, descriptors, threads and signals.
//! Each has to be bounded, and released when the communicator is dropped.

#[cfg(target_os = "linux")]
mod linux;

use anyccl::ReduceOp::Sum;
use anyccl::{Buf, BufMut, Communicator, Io, Layout, Transfer};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::{allocations, on_threads};

/// Runs every operation once. The two buffers have the same length, and `counts` divides them evenly.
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

#[apply(host_backends)]
#[case::tcp_exact_order("tcp exact_order=true")]
fn a_warm_call_allocates_nothing(#[case] setup: &str, #[values(2, 5)] ranks: usize) {
    // An algorithm's first call opens its links. With `tune=restless`, ten calls use every algorithm.
    // On the other backends, timing decides which call first fills a new algorithm's queues.
    // Between hosts, timing also decides when the window first widens, until the link has been measured a third time.
    let (mode, warm_up) = match ranks {
        _ if setup.contains("hosts=") => ("off", 12),
        2 => ("safe", 2),
        _ if setup.starts_with("shm") || setup.starts_with("tcp") => ("restless", 10),
        _ => ("off", 2),
    };
    on_threads(&format!("{setup} tune={mode}"), ranks, |comm| {
        for block in [2, 5_000, 100_000] {
            let (input, mut output, counts) = (vec![1.0; block * ranks], vec![0.0; block * ranks], vec![block; ranks]);
            let mut calls = |times| (0..times).for_each(|_| every_operation(comm, &input, &mut output, &counts));
            calls(warm_up);
            allocations::assert_none(|| calls(32 - warm_up));
        }
        // A rank that has left makes the others prepare an error, in case they still need it.
        comm.barrier().unwrap();
    });
}

#[test]
#[should_panic(expected = "this allocated")]
fn the_check_for_allocations_sees_one() {
    allocations::assert_none(|| drop(std::hint::black_box(vec![0u8; 1])));
}
