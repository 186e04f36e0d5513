//! The tuner makes the choices of the stand-in NCCL, through the plugin. The stand-in charges a fixed time for each choice
//! to a simulated clock, so nothing here depends on the machine. Its ranks hang if their choices differ.

use std::path::PathBuf;

use anyccl::ReduceOp::Sum;
use anyccl::{Communicator, Element};
use rstest::rstest;

use crate::devices;
use crate::support::gpu::{self, Gpu};
use crate::support::processes::{Job, in_each_rank, say};
use crate::support::{builder, each_on_a_thread};

/// A call's time in microseconds with the best choice, and with NCCL's own, from `tests/stand_ins/tuner.h`.
const OPTIMUM: usize = 100;
const UNTUNED: usize = 210;

fn plugin() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libanyccl_nccl_tuner.so")
}

fn job(setup: &str, ranks: usize, version: u32) -> Job {
    let mut job = Job::new(setup, ranks);
    job.set("NCCL_TUNER_PLUGIN", plugin().display());
    job.set("STAND_IN_TUNER_VERSION", version);
    gpu::start(job, setup, ranks)
}

/// Adds to the stream's clock, and reads it.
fn clock(gpu: &Gpu, micros: usize) -> usize {
    gpu.make_current();
    gpu.call("stand_in_pass_time", [gpu.stream.place().stream().addr(), micros, 0, 0]) as usize
}

/// Makes calls, and returns the time of each. Rank 1 comes to call `n` late by `delay(n)` microseconds.
fn times<T: Element>(
    comm: &mut dyn Communicator,
    gpu: &Gpu,
    zero: T,
    calls: usize,
    delay: fn(usize) -> usize,
) -> Vec<usize> {
    let mut values = gpu.buffer(&[zero; 1000]);
    let call = |number| {
        let start = clock(gpu, if comm.rank() == 1 { delay(number) } else { 0 });
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        clock(gpu, 0) - start
    };
    (0..calls).map(call).collect()
}

/// Makes enough calls for the tuner to settle, and returns the median time of later calls.
fn settled(comm: &mut dyn Communicator, gpu: &Gpu, zero: impl Element, delay: fn(usize) -> usize) -> usize {
    times(comm, gpu, zero, 200, delay);
    let mut later = times(comm, gpu, zero, 41, |_| 0);
    later.sort_unstable();
    later[20]
}

/// Before version 6 a plugin cannot set the chunk size, which saves 30 microseconds.
#[rstest]
#[ignore = "needs the stand-ins"]
fn the_optimum_is_found_although_a_rank_comes_late(#[values(3, 4, 5, 6)] version: u32) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let time = settled(&mut *comm, &gpu, 0u32, |call| call * 7919 % 13 * 100);
        assert_eq!(time, OPTIMUM + if version < 6 { 30 } else { 0 });

        let mut values = gpu.buffer(&[0u32; 1000]);
        let replay = gpu.capture(|| comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap());
        let start = clock(&gpu, 0);
        replay();
        assert_eq!(clock(&gpu, 0) - start, OPTIMUM + 30, "a graph keeps NCCL's chunks");
    });
    job("nccl", 3, version).join_all();
}

#[rstest]
#[case("off", UNTUNED, UNTUNED)]
#[case("safe", OPTIMUM, UNTUNED)]
#[case("full", OPTIMUM, OPTIMUM)]
#[ignore = "needs the stand-ins"]
fn floats_are_tuned_only_under_full(#[case] mode: &str, #[case] of_integers: usize, #[case] of_floats: usize) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        assert_eq!(settled(&mut *comm, &gpu, 0u32, |_| 0), of_integers);
        let floats = times(&mut *comm, &gpu, 0f32, 50, |_| 0);
        assert_eq!(floats.iter().all(|&time| time == UNTUNED), mode != "full");
        assert_eq!(settled(&mut *comm, &gpu, 0f32, |_| 0), of_floats);
    });
    job(&format!("nccl tune={mode}"), 2, 6).join_all();
}

#[test]
#[ignore = "needs the stand-ins"]
fn all_ranks_change_together_while_the_device_lags() {
    in_each_rank(|| {
        let (mut comm, mut gpu) = gpu::connect("nccl");
        devices::every_collective(&mut *comm, &mut gpu, "nccl", &[5000; 8]);
        let (mut values, mut bytes) = (gpu.buffer(&[1u64; 100]), gpu.buffer(&[0u8]));
        if comm.rank() == 0 {
            gpu.fill_late(&mut bytes, 1);
        }
        (0..200).for_each(|_| comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap());
        let replay = gpu.capture(|| comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap());
        replay();
        comm.synchronize().unwrap();
        assert_eq!(values.to_vec().unwrap(), [3u64.wrapping_pow(201); 100]);
    });
    job("nccl tune=restless", 3, 6).join_all();
}

#[test]
#[ignore = "needs the stand-ins"]
fn each_communicator_of_a_process_is_tuned_by_itself_and_releases_everything() {
    in_each_rank(|| {
        let on =
            |index: usize| Gpu::new("nccl", &builder("nccl").set("device", format!("cuda:{index}")).build().unwrap());
        let other = on(9);
        let live = || other.call("stand_in_live_objects", [0; 4]);
        let before = live();
        let group = |mode| anyccl::connect_local(&builder(mode).set("device", "cuda").build().unwrap(), 2).unwrap();
        let times =
            each_on_a_thread(["nccl", "nccl tune=off"].into_iter().flat_map(group).collect::<Vec<_>>(), |mut comm| {
                let gpu = on(comm.rank());
                settled(&mut *comm, &gpu, 0u32, |_| 0)
            });
        assert_eq!((times, live()), (vec![OPTIMUM, OPTIMUM, UNTUNED, UNTUNED], before));
    });
    job("auto", 1, 6).join_all();
}

#[test]
#[ignore = "needs the stand-ins"]
fn no_rank_is_tuned_if_one_lacks_the_plugin() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        assert_eq!(times(&mut *comm, &gpu, 0u32, 30, |_| 0), [UNTUNED; 30]);
    });
    let mut job = Job::new("nccl", 2);
    job.start_rank(0);
    job.set("NCCL_TUNER_PLUGIN", plugin().display());
    job.start_rank(1);
    job.join_all();
}

#[test]
#[ignore = "needs the stand-ins"]
fn a_profile_replaces_the_search() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        say(format_args!("{:?}", times(&mut *comm, &gpu, 0u32, 200, |_| 0)));
        (comm.rank() == 0).then(|| comm.group().write_profile().unwrap());
    });
    let folder = tempfile::tempdir().unwrap();
    // The first call of a kind shows what NCCL offers.
    for start in [[UNTUNED; 3], [UNTUNED, OPTIMUM, OPTIMUM]] {
        let mut job = job(&format!("nccl profile_dir={}", folder.path().display()), 2, 6);
        job.expect(0..2, &[format!("{start:?}").trim_end_matches(']')]);
        job.join_all();
    }
}
