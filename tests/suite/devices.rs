//! Device buffers on every backend, with ranks as processes. All of this holds for real GPUs and for the stand-ins.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::processes::Signal;
use anyccl::Operation::{AllToAll, AllToAllV, ExclusiveScan, Scan};
use anyccl::ReduceOp::Sum;
use anyccl::{
    Buf, BufMut, Call, Communicator, DType, DeviceBuffer, ErrorKind, Io, Layout, ReduceOp, Result, Stream, Transfer,
};
use rstest::rstest;
use rstest_reuse::{apply, template};

use crate::support::gpu::{self, Gpu};
use crate::support::processes::{self, in_each_rank, say, say_error};
use crate::support::scenario::Placement::*;
use crate::support::scenario::{COLLECTIVES, REDUCTIONS, Scenario};
use crate::support::{PATIENCE, allocations, assert_error, is_exact};

#[template]
#[rstest]
#[case::nccl("nccl")]
#[case::rccl("rccl")]
#[case::shm_cuda("shm")]
#[case::tcp_rocm("tcp device=rocm")]
#[case::hybrid_cuda("hybrid hosts=aba")]
#[case::ucx_cuda("ucx")]
#[ignore = "needs GPUs or the stand-ins"]
fn device_backends(#[case] setup: &str) {}

mod compression;
mod groups;
mod mismatches;
mod scans;

fn is_nccl_or_rccl(comm: &dyn Communicator) -> bool {
    comm.group().backend().ends_with("ccl")
}

pub fn every_collective(comm: &mut dyn Communicator, gpu: &mut Gpu, setup: &str, counts: &[usize]) {
    for (seed, (&count, operation)) in
        (0..).zip(counts.iter().flat_map(|count| COLLECTIVES.map(|operation| (count, operation))))
    {
        let in_place_works = !(is_nccl_or_rccl(comm) && matches!(operation, AllToAll | AllToAllV));
        for placement in [Apart, Mixed].into_iter().filter(|&placement| placement == Apart || in_place_works) {
            Scenario { dtype: DType::F64, ..Scenario::new(operation, count, placement, seed) }.check_in(
                Some(gpu),
                comm,
                is_exact(setup),
            );
        }
    }
}

pub fn every_reduction(comm: &mut dyn Communicator, gpu: &mut Gpu, setup: &str) {
    for (&dtype, &op) in DType::ALL.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(move |op| (dtype, op))) {
        let nccl_lacks = matches!(dtype, DType::I16 | DType::U16)
            || op.name().starts_with("bit")
            || (op.name() == "avg" && !dtype.is_float());
        for operation in REDUCTIONS.into_iter().filter(|_| op.accepts(dtype)) {
            let scenario = Scenario { operation, dtype, op, count: 139, placement: InPlace, seed: 3 };
            if is_nccl_or_rccl(comm) && nccl_lacks && !matches!(operation, Scan | ExclusiveScan) {
                let error = scenario.try_check(Some(gpu), comm, false).unwrap_err();
                assert_error(&error, ErrorKind::Unsupported, &[dtype.name(), op.name()]);
                crate::support::scenario::Home::download(gpu);
            } else {
                scenario.check_in(Some(gpu), comm, is_exact(setup));
            }
        }
    }
}

/// Checks transfers to every rank and to this rank itself in one batch, and then a single send and receive.
pub fn transfers(comm: &mut dyn Communicator, gpu: &Gpu) {
    let (rank, ranks) = (comm.rank(), comm.size());
    let message = |from: usize, count: usize| (0..count).map(|index| (index * 31 + from) as u32).collect::<Vec<_>>();
    for count in [0, 5, 20_000, 3_000_001] {
        let sent = gpu.buffer(&message(rank, count));
        let mut got: Vec<_> = (0..ranks).map(|_| DeviceBuffer::<u32>::zeroed(&gpu.stream, count).unwrap()).collect();
        let recvs = got.iter_mut().enumerate().map(|(peer, buffer)| Transfer::recv(buffer.buf_mut(..).unwrap(), peer));
        comm.batch(
            &mut (0..ranks).map(|peer| Transfer::send(sent.buf(..).unwrap(), peer)).chain(recvs).collect::<Vec<_>>(),
        )
        .unwrap();
        match rank {
            0 => comm.send(got[ranks - 1].buf(..).unwrap(), 1).unwrap(),
            1 => comm.recv(got[0].buf_mut(..).unwrap(), 0).unwrap(),
            _ => {}
        }
        comm.synchronize().unwrap();
        for (peer, buffer) in got.iter().enumerate() {
            assert!(buffer.to_vec().unwrap() == message(if (rank, peer) == (1, 0) { ranks - 1 } else { peer }, count));
        }
    }
}

#[apply(device_backends)]
fn conformance(#[case] setup: &str, #[values(1, 2, 3)] ranks: usize) {
    in_each_rank(|| {
        let (mut comm, mut gpu) = gpu::connect(setup);
        // For two ranks, the last count takes several chunks of the pinned memory.
        every_collective(
            &mut *comm,
            &mut gpu,
            setup,
            if ranks == 2 { &[0, 1, 1000, 400_001] } else { &[0, 1, 7, 20_000] },
        );
        // NCCL's average multiplies by a reciprocal, which is exact only for a power of two.
        if ranks < 3 {
            every_reduction(&mut *comm, &mut gpu, setup);
        }
        if ranks > 1 {
            transfers(&mut *comm, &gpu);
        }
        for operation in COLLECTIVES {
            Scenario::new(operation, 100, Mixed, 1).check(&mut *comm, false);
        }
    });
    gpu::job(setup, ranks).join_all();
}

#[rstest]
#[case::shm_cuda("shm")]
#[case::tcp_rocm("tcp device=rocm")]
#[case::ucx_cuda("ucx")]
#[ignore = "needs GPUs or the stand-ins"]
fn staged_transfers_have_tags_and_may_meet_host_memory(#[case] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let messages = [300_000, 9, 2_000_000].map(|count| (0..count).collect::<Vec<u32>>());
        if comm.rank() == 0 {
            let sends = messages.iter().zip(0..).map(|(message, tag)| Transfer::send(Buf::new(message), 1).tag(tag));
            comm.batch(&mut sends.collect::<Vec<_>>()).unwrap();
        }
        for (tag, message) in messages.iter().enumerate().rev() {
            let (mut on_host, mut on_device) =
                (vec![0u32; message.len()], DeviceBuffer::<u32>::zeroed(&gpu.stream, message.len()).unwrap());
            match comm.rank() {
                1 => {
                    comm.batch(&mut [Transfer::recv_any(on_device.buf_mut(..).unwrap()).tag(tag as u32)]).unwrap();
                    comm.send(on_device.buf(..).unwrap(), 2).unwrap();
                }
                2 => {
                    comm.recv(BufMut::new(&mut on_host), 1).unwrap();
                    assert!(on_host == *message);
                }
                _ => {}
            }
        }
    });
    gpu::job(setup, 3).join_all();
}

pub fn ordered_with_the_stream(comm: &mut dyn Communicator, gpu: &Gpu) {
    let (mut first, mut second) = (gpu.buffer(&vec![0u8; 3 << 20]), gpu.buffer(&vec![0u8; 3 << 20]));
    gpu.fill_late(&mut first, 3);
    comm.all_reduce(Io::from_bufs(first.buf(..).unwrap(), second.buf_mut(..).unwrap()), Sum).unwrap();
    comm.all_reduce(second.buf_mut(..).unwrap().into(), Sum).unwrap();
    // Later work on the stream must not overtake the call, and a buffer has to wait for its work before it changes
    // stream.
    gpu.fill_late(&mut first, 9);
    first.set_stream(&Stream::new(&processes::config()).unwrap()).unwrap();
    comm.all_reduce(first.buf_mut(..).unwrap().into(), Sum).unwrap();
    comm.synchronize().unwrap();
    assert!(
        second.to_vec().unwrap().iter().all(|&sum| sum == 12) && first.to_vec().unwrap().iter().all(|&sum| sum == 18)
    );
    // The buffer is then dropped with this work pending.
    gpu.fill_late(&mut second, 1);
}

#[rstest]
#[case::nccl("nccl")]
#[case::shm_cuda("shm")]
#[case::ucx_cuda("ucx")]
#[ignore = "needs GPUs or the stand-ins"]
fn calls_are_ordered_with_the_stream(#[case] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        ordered_with_the_stream(&mut *comm, &gpu);
        sleep(Duration::from_millis(400));
    });
    gpu::job(setup, 2).join_all();
}

#[apply(device_backends)]
fn a_warm_call_allocates_nothing(#[case] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let (input, mut output, layout) = (gpu.buffer(&[1f32; 64]), gpu.buffer(&[0f32; 64]), Layout::counts(&[32, 32]));
        // The test makes more calls than the watchdog has events.
        let mut calls = |times| {
            for _ in 0..times {
                let peer = 1 - comm.rank();
                comm.all_to_all_v(Io::from_bufs(input.buf(..).unwrap(), output.buf_mut(..).unwrap()), layout, layout)
                    .unwrap();
                comm.batch(&mut [
                    Transfer::send(input.buf(..).unwrap(), peer),
                    Transfer::recv(output.buf_mut(..).unwrap(), peer),
                ])
                .unwrap();
                comm.all_reduce(output.buf_mut(..).unwrap().into(), Sum).unwrap();
            }
            comm.synchronize().unwrap();
        };
        calls(3);
        allocations::assert_none(|| calls(200));
        comm.barrier().unwrap();
        assert_eq!(output.to_vec().unwrap(), [2.0; 64]);
    });
    gpu::job(setup, 2).join_all();
}

#[rstest]
#[case::nccl("nccl")]
#[case::rccl("rccl")]
#[ignore = "needs GPUs or the stand-ins"]
fn calls_can_be_captured_and_a_dead_peer_ends_a_replay(#[case] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let mut values = gpu.buffer(&[1i32; 100]);
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        // This call is still pending during the capture, so the watchdog is making queries.
        sleep(Duration::from_millis(300 * comm.rank() as u64));
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        let replay = gpu.capture(|| {
            comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
            sleep(Duration::from_millis(100));
        });
        (0..3).for_each(|_| replay());
        comm.synchronize().unwrap();
        assert_eq!(values.to_vec().unwrap(), [32; 100]);
        say("ready");
        if comm.rank() == 0 {
            replay();
            // This would never return if nothing aborted the replay.
            values.to_vec().unwrap();
            say_error(&comm.synchronize().unwrap_err());
        }
        processes::wait_to_be_killed();
    });
    let mut job = gpu::job(setup, 2);
    job.expect(0..2, &["ready"]);
    job.signal(1, Signal::KILL);
    job.expect([0], &["PeerLost by Some(1)"]);
}

#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn nccl_synchronize_has_a_deadline(#[values(false, true)] replayed: bool) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let mut values = gpu.buffer(&[1i32; 100]);
        let mut sum = || comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        sum();
        let replay = replayed.then(|| gpu.capture(&mut sum));
        if processes::config().rank() == 0 {
            replay.map_or_else(sum, |replay| replay());
            say_error(&comm.run(Call::synchronize().timeout(Duration::from_secs(1))).unwrap_err());
            say(values.to_vec().unwrap().len());
        }
        processes::wait_to_be_killed();
    });
    let mut job = gpu::job("nccl", 2);
    job.expect([0], if replayed { &["Timeout", "synchronize"] } else { &["Timeout by Some(1)", "all_reduce #2"] });
    job.expect([0], &["100"]);
}

#[test]
#[ignore = "needs GPUs or the stand-ins"]
fn cuda_staging_refuses_capture() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("shm");
        let mut values = gpu.buffer(&[1i32]);
        let _ = gpu.capture(|| {
            assert_error(
                &comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap_err(),
                ErrorKind::Unsupported,
                &["capturing"],
            );
        });
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        assert_eq!(values.to_vec().unwrap(), [2]);
    });
    gpu::job("shm", 2).join_all();
}

#[test]
#[ignore = "needs GPUs or the stand-ins"]
fn nccl_refuses_what_it_cannot_do() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (mut values, peer) = (gpu.buffer(&[1i32; 2]), 1 - comm.rank());
        let refusals = [
            ("in place", comm.all_to_all(values.buf_mut(..).unwrap().into())),
            ("tags", comm.batch(&mut [Transfer::send(values.buf(..).unwrap(), peer).tag(1)])),
            ("any rank", comm.batch(&mut [Transfer::recv_any(values.buf_mut(..).unwrap())])),
        ];
        refusals
            .into_iter()
            .for_each(|(word, call)| assert_error(&call.unwrap_err(), ErrorKind::Unsupported, &["NCCL", word]));
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        comm.synchronize().unwrap();
        assert_eq!(values.to_vec().unwrap(), [2, 2]);
    });
    gpu::job("nccl", 2).join_all();
}

/// Sums until a call fails, and says "ready" after the second sum. Only the buffer waits for the stream, as in a
/// program that never synchronises.
pub fn sum_until_failure(comm: &mut dyn Communicator, gpu: &Gpu, timeout: Duration) -> Result<()> {
    let mut values = gpu.buffer(&[0f32; 5000]);
    for round in 0.. {
        comm.run(Call::all_reduce(values.buf_mut(..)?.into(), Sum).timeout(if round < 2 {
            PATIENCE
        } else {
            timeout
        }))?;
        values.to_vec()?;
        if round == 1 {
            say("ready");
        }
    }
    Ok(())
}

#[apply(device_backends)]
fn a_killed_or_stopped_rank_is_named(#[case] setup: &str, #[values(true, false)] killed: bool) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        say_error(
            &sum_until_failure(&mut *comm, &gpu, if killed { PATIENCE } else { Duration::from_secs(2) }).unwrap_err(),
        );
    });
    let mut job = gpu::job(setup, 3);
    job.expect(0..3, &["ready"]);
    job.signal(1, if killed { Signal::KILL } else { Signal::STOP });
    let start = Instant::now();
    job.expect([0, 2], if killed { &["PeerLost by Some(1)"] } else { &["Timeout by Some(1)", "all_reduce #"] });
    [0, 2].into_iter().for_each(|rank| drop(job.join(rank)));
    assert!(start.elapsed() < PATIENCE / 3);
}

/// Rank 2 times out waiting for rank 0, whose stream is only waiting for rank 1. So rank 1 is to blame.
#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn nccl_blames_no_rank_whose_stream_is_held_up(
    #[values("all_reduce", "recv", "host")] call: &str,
    #[values(true, false)] stopped: bool,
) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (mut values, mut on_host) = (gpu.buffer(&[0f32; 8]), [0f32; 8]);
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).and_then(|()| comm.synchronize()).unwrap();
        say("ready");
        let (values, soon) = (values.buf_mut(..).unwrap(), Duration::from_secs(2));
        let made = match (comm.rank(), call) {
            (0, _) => comm.recv(values, 1),
            (1, _) => return processes::wait_to_be_killed(),
            (_, "all_reduce") => comm.run(Call::all_reduce(values.into(), Sum).timeout(soon)),
            (_, "recv") => comm.run(Call::batch(&mut [Transfer::recv(values, 0)]).timeout(soon)),
            _ => comm.run(Call::batch(&mut [Transfer::recv(BufMut::new(&mut on_host), 0)]).timeout(soon)),
        };
        say_error(&made.and_then(|()| comm.synchronize()).unwrap_err());
    });
    let mut job = gpu::job("nccl", 3);
    job.expect(0..3, &["ready"]);
    if stopped {
        job.signal(1, Signal::STOP);
    }
    job.expect([2, 0], &["Timeout by Some(1)", if stopped { "rank 1 does not answer" } else { "rank 1 has not made" }]);
}

#[apply(device_backends)]
fn a_rank_that_aborts_or_leaves_ends_the_call(#[case] setup: &str, #[values(true, false)] aborts: bool) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let mut values = gpu.buffer(&[0f32; 8]);
        if comm.rank() == 1 {
            sleep(Duration::from_millis(300));
            if aborts {
                comm.abort_handle().abort();
            }
            return;
        }
        say_error(
            &comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).and_then(|()| comm.synchronize()).unwrap_err(),
        );
    });
    let mut job = gpu::job(setup, 2);
    job.expect([0], &[if aborts { "Aborted by Some(1)" } else { "PeerLost by Some(1)" }]);
    job.join_all();
}

/// The peer is late by more than a drop would wait for a failed job.
#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn dropping_nccl_waits_for_pending_calls_until_the_timeout(#[values(true, false)] is_in_time: bool) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let mut values = gpu.buffer(&[1u32; 100]);
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        if comm.rank() == 1 {
            sleep(Duration::from_secs(if is_in_time { 4 } else { 12 }));
        }
        let made = comm.run(Call::all_reduce(values.buf_mut(..).unwrap().into(), Sum).timeout(PATIENCE));
        drop(comm);
        made.map_or_else(|error| say_error(&error), |()| say(format_args!("sum {}", values.to_vec().unwrap()[99])));
    });
    let mut job = gpu::job("nccl timeout=8", 2);
    match is_in_time {
        true => job.expect(0..2, &["sum 4"]),
        false => job.expect([1], &["Aborted by Some(0)", "unfinished"]),
    }
    job.join_all();
}

#[test]
#[ignore = "needs GPUs or the stand-ins"]
fn a_cuda_buffer_refuses_wrong_sizes() {
    in_each_rank(|| {
        let gpu = Gpu::new("cuda", &processes::config());
        let mut buffer = DeviceBuffer::<u16>::zeroed(&gpu.stream, 4).unwrap();
        assert_eq!((buffer.to_vec().unwrap(), buffer.buf(1..=2).unwrap().len()), (vec![0; 4], 2));
        assert_error(&buffer.buf(2..5).unwrap_err(), ErrorKind::InvalidArgument, &["within the 4"]);
        assert_error(&buffer.copy_from_slice(&[1]).unwrap_err(), ErrorKind::InvalidArgument, &["expected 4"]);
        assert_error(
            &DeviceBuffer::<u64>::zeroed(&gpu.stream, usize::MAX).unwrap_err(),
            ErrorKind::InvalidArgument,
            &["more than"],
        );
        assert_error(
            &DeviceBuffer::<u8>::zeroed(&gpu.stream, 1 << 50).unwrap_err(),
            ErrorKind::Backend,
            &["cannot allocate"],
        );
    });
    gpu::job("auto", 1).join_all();
}

#[test]
#[ignore = "needs GPUs or the stand-ins"]
fn nccl_synchronize_waits_for_every_stream() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (mut values, mut empty) = (gpu.buffer(&[1u8]), Gpu::new("nccl", &processes::config()).buffer(&[0u8; 0]));
        let start = Instant::now();
        gpu.fill_late(&mut values, 1);
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        comm.all_reduce(empty.buf_mut(..).unwrap().into(), Sum).unwrap();
        comm.synchronize().unwrap();
        assert!(start.elapsed() >= Duration::from_millis(300));
    });
    gpu::job("nccl", 1).join_all();
}

/// From 2.19 to 2.29.3, NCCL's kernel that scales on one rank leaves out the last of 4,097 elements.
pub fn scale_on_one_rank() {
    let (mut comm, gpu) = gpu::connect("nccl");
    for count in [1, 4096, 4097, 200_001] {
        let (input, mut output) = (gpu.buffer(&vec![3f32; count]), gpu.buffer(&vec![0f32; count]));
        comm.all_reduce(Io::from_bufs(input.buf(..).unwrap(), output.buf_mut(..).unwrap()), ReduceOp::Avg).unwrap();
        let doubled = Call::reduce_scatter(output.buf_mut(..).unwrap().into(), Sum).premultiplied(Buf::new(&[2f32]));
        comm.run(doubled).and_then(|()| comm.synchronize()).unwrap();
        assert!(output.to_vec().unwrap() == vec![6.0; count], "{count}");
    }
}

#[test]
#[ignore = "needs GPUs or the stand-ins"]
fn nccl_scales_every_element_on_one_rank() {
    in_each_rank(scale_on_one_rank);
    gpu::job("nccl", 1).join_all();
}
