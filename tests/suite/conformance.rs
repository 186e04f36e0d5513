//! Every collective on every backend, against a serial reference.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyccl::{Communicator, DType, Io, Operation, ReduceOp};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::processes::{self, Job};
use crate::support::scenario::Placement::{self, *};
use crate::support::scenario::{COLLECTIVES, REDUCTIONS, Scenario};
use crate::support::{is_exact, on_threads};

pub fn every_collective(comm: &mut dyn Communicator, setup: &str, dtype: DType, counts: &[usize]) {
    let mut seed = 0;
    for &count in counts {
        for operation in COLLECTIVES {
            for placement in [Apart, InPlace, Mixed] {
                seed += 1;
                Scenario { dtype, ..Scenario::new(operation, count, placement, seed) }.check(comm, is_exact(setup));
            }
        }
    }
}

#[apply(host_backends)]
#[case::tcp_exact_order("tcp exact_order=true")]
#[case::outside("outside")]
fn small_counts(#[case] setup: &str, #[values(1, 2, 3, 4, 5, 8, 13)] ranks: usize) {
    on_threads(setup, ranks, |comm| {
        every_collective(comm, setup, DType::F32, &[0, 1, 2, 7, 24, 25, 255, 1023, 1024, 2049])
    });
}

/// The counts are large enough for several segments and rounds, and for every ring buffer to wrap around.
#[apply(host_backends)]
#[case::shm_copy("shm shm_method=copy")]
#[case::shm_stream("shm shm_method=stream")]
#[case::shm_swap("shm shm_method=swap")]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
#[case::shm_read("shm shm_method=read")]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
#[case::hybrid_read("hybrid hosts=aab shm_method=read")]
#[ignore = "needs UCX"]
#[case::hybrid_ucx("hybrid hosts=aab network=ucx")]
#[case::tcp_exact_order("tcp exact_order=true")]
#[case::outside("outside")]
fn large_counts(#[case] setup: &str, #[values(2, 3)] ranks: usize) {
    on_threads(setup, ranks, |comm| every_collective(comm, setup, DType::F64, &[4_099, 150_001]));
}

#[test]
fn every_operation_with_buffers_has_a_scenario() {
    let others = Operation::ALL.iter().filter(|operation| !COLLECTIVES.contains(operation));
    assert!(others.map(|operation| operation.name()).eq([
        "batch",
        "barrier",
        "synchronize",
        "split",
        "shared_buffer",
        "grow"
    ]));
    assert!(COLLECTIVES.iter().all(|operation| operation.reduces() == REDUCTIONS.contains(operation)));
}

#[apply(host_backends)]
#[case::outside("outside")]
fn an_exclusive_scan_leaves_the_output_of_rank_0_alone(#[case] setup: &str, #[values(1, 3)] ranks: usize) {
    on_threads(setup, ranks, |comm| {
        for count in [1, 50_000] {
            let (input, mut output) = (vec![5; count], vec![-1; count]);
            comm.exclusive_scan(Io::new(&input, &mut output), ReduceOp::Sum).unwrap();
            assert_eq!(output, vec![[-1, 5, 10][comm.rank()]; count]);
        }
    });
}

#[apply(host_backends)]
fn results_beyond_the_cache(#[case] setup: &str) {
    on_threads(setup, 3, |comm| {
        for (operation, count) in [(Operation::AllReduce, 2_200_003), (Operation::AllToAll, 750_001)] {
            Scenario { dtype: DType::U64, ..Scenario::new(operation, count, Mixed, 1) }.check(comm, false);
        }
    });
}

#[rstest]
#[case::tcp("tcp")]
#[case::hybrid("hybrid hosts=abaacbab radix=3")]
#[ignore = "needs UCX"]
#[case::ucx("ucx")]
fn every_algorithm(
    #[case] backend: &str,
    #[values(
        "direct",
        "two_step",
        "recursive_doubling",
        "halving_doubling",
        "bcube",
        "ring",
        "chunked_ring",
        "tree",
        "chain",
        "bruck",
        "pairwise"
    )]
    algorithm: &str,
) {
    let setup = format!("{backend} algorithm={algorithm}");
    for ranks in [2, 3, 6, 8] {
        on_threads(&setup, ranks, |comm| {
            every_collective(comm, &setup, DType::I32, &[0, 1, 333]);
            for operation in REDUCTIONS {
                Scenario { op: ReduceOp::Avg, ..Scenario::new(operation, 50, Mixed, 5) }.check(comm, false);
            }
        });
    }
    on_threads(&setup, 4, |comm| {
        for operation in COLLECTIVES {
            Scenario { dtype: DType::U64, ..Scenario::new(operation, 70_001, Mixed, 9) }.check(comm, false);
        }
    });
}

/// Between hosts, at least two segments are under way at once. Blocks have five, so that the last slots get fewer.
#[rstest]
#[case::tcp("tcp hosts=abc")]
#[case::hybrid("hybrid hosts=aba")]
#[ignore = "needs UCX"]
#[case::ucx("ucx hosts=abc")]
fn every_algorithm_with_several_segments_under_way(#[case] backend: &str) {
    use Operation::*;
    let algorithms: [(_, &[_]); _] = [
        ("direct", &[AllReduce, ReduceScatterV, AllGather, GatherV, ScatterV, ExclusiveScan]),
        ("two_step", &[Reduce]),
        ("recursive_doubling", &[AllReduce, ExclusiveScan]),
        ("halving_doubling", &[AllReduce]),
        ("ring", &[AllReduce, ReduceScatter, AllGatherV]),
        ("chunked_ring", &[AllReduce]),
        ("tree", &[Broadcast, Reduce, Gather, Scatter]),
        ("chain", &[Broadcast, Reduce, Scan]),
        ("bruck", &[ReduceScatter, AllGather, AllToAll]),
        ("pairwise", &[AllToAll, AllToAllV]),
    ];
    for (algorithm, operations) in algorithms {
        let blocks = if matches!(algorithm, "two_step" | "halving_doubling" | "chunked_ring") { 3 } else { 1 };
        on_threads(&format!("{backend} algorithm={algorithm}"), 3, |comm| {
            for &operation in operations {
                Scenario { dtype: DType::U64, ..Scenario::new(operation, blocks * 280_001, Mixed, 4) }
                    .check(comm, false);
            }
        });
    }
}

#[apply(host_backends)]
#[case::tcp_exact_order("tcp exact_order=true")]
#[case::outside("outside")]
fn every_type_and_reduction(#[case] setup: &str, #[values(1, 2, 5)] ranks: usize) {
    on_threads(setup, ranks, |comm| every_reduction(comm, setup));
}

pub fn every_reduction(comm: &mut dyn Communicator, setup: &str) {
    for &dtype in DType::ALL {
        every_collective(comm, setup, dtype, &[37]);
        for &op in ReduceOp::ALL.iter().filter(|op| op.accepts(dtype)) {
            for (operation, (count, placement)) in
                REDUCTIONS.into_iter().flat_map(|o| [(o, (139, InPlace)), (o, (4_200, Apart))])
            {
                Scenario { operation, dtype, op, count, placement, seed: op as u64 }.check(comm, is_exact(setup));
            }
        }
    }
}

#[rstest]
#[case::auto("auto")]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
#[case::shm_read("shm shm_method=read")]
#[case::tcp("tcp")]
#[ignore = "needs UCX"]
#[case::ucx("ucx")]
fn ranks_as_processes(#[case] setup: &str) {
    processes::in_each_rank(|| every_collective(&mut *processes::connect(), setup, DType::F32, &[0, 1, 100, 40_000]));
    Job::start(setup, 3).join_all();
}

/// The tuner changes the method between these calls, and all ranks have to change together.
#[rstest]
fn results_hold_while_shm_tunes_itself(#[values(2, 3)] ranks: usize) {
    on_threads("shm", ranks, |comm| {
        for operation in COLLECTIVES {
            (0..90).for_each(|seed| {
                Scenario { dtype: DType::F64, ..Scenario::new(operation, 4_100, Mixed, seed) }.check(comm, true)
            });
        }
    });
}

fn any_scenario() -> impl Strategy<Value = Scenario> {
    let count = prop_oneof![4 => 0..40usize, 4 => 0..3_000usize, 1 => 0..40_000usize];
    let placement = select(&[Apart, InPlace, Mixed] as &[Placement]);
    (select(&COLLECTIVES as &[_]), select(DType::ALL), select(ReduceOp::ALL), count, placement, any::<u64>())
        .prop_map(|(operation, dtype, op, count, placement, seed)| Scenario {
            operation,
            dtype,
            op,
            count,
            placement,
            seed,
        })
        .prop_filter("the op has to accept the type", |scenario| scenario.op.accepts(scenario.dtype))
}

/// A failure prints the scenario, which is all that is needed to repeat it.
#[apply(host_backends)]
#[case::shm_tune_off("shm tune=off")]
#[case::shm_swap("shm shm_method=swap")]
#[case::tcp_exact_order("tcp exact_order=true")]
#[case::outside("outside")]
fn seeded_random_programs(#[case] setup: &str) {
    let mut runner = TestRunner::deterministic();
    for _ in 0..12 {
        let (ranks, program) =
            (1..=7usize, prop::collection::vec(any_scenario(), 25)).new_tree(&mut runner).unwrap().current();
        on_threads(setup, ranks, |comm| program.iter().for_each(|scenario| scenario.check(comm, is_exact(setup))));
    }
}

#[apply(host_backends)]
#[case::outside("outside")]
fn a_barrier_holds_every_rank_until_the_last(#[case] setup: &str, #[values(1, 2, 5)] ranks: usize) {
    let arrived = AtomicUsize::new(0);
    on_threads(setup, ranks, |comm| {
        for round in 1..=2 * ranks {
            if comm.rank() == round % ranks {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            arrived.fetch_add(1, Ordering::SeqCst);
            comm.barrier().unwrap();
            assert!(arrived.load(Ordering::SeqCst) >= round * ranks);
        }
        comm.synchronize().unwrap();
    });
}
