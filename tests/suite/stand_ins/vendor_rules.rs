//! What NCCL, RCCL and HIP do that their callers have to allow for. The stand-ins' sources list it.

use std::thread::sleep;
use std::time::Instant;

use anyccl::Transfer;

use super::*;
use crate::support::processes::Signal;

/// The collectives of NCCL 2.23, and some of RCCL's, return success while they are still in progress.
#[rstest]
#[case("rccl", "target/stand_ins")]
#[case("nccl", "target/stand_ins")]
#[case("nccl", "target/stand_ins/nccl-22304")]
#[ignore = "needs the stand-ins"]
fn a_call_in_progress_is_seen_through(#[case] setup: &str, #[case] library: &str) {
    in_each_rank(|| {
        let (mut comm, mut gpu) = gpu::connect(setup);
        let mut half = comm.split(Some(0), 0).unwrap().unwrap();
        devices::every_collective(&mut *half, &mut gpu, setup, &[1, 5000]);
        assert!(gpu.count(Count::Threads) > 10);
        // SAFETY: the buffer is empty, and the call is refused.
        let per_thread = unsafe { BufMut::from_raw(std::ptr::null_mut(), 0, DType::U8, gpu.place_on(2)) };
        assert_error(&comm.broadcast(per_thread, 0).unwrap_err(), ErrorKind::Unsupported, &["per-thread"]);
    });
    let mut job = Job::new(setup, 2);
    job.set("NCCL_COMM_BLOCKING", 0);
    job.set("ANYCCL_NCCL_LIBRARY", in_repository(library).display());
    gpu::start(job, setup, 2).join_all();
}

#[rstest]
#[ignore = "needs the stand-ins"]
fn a_call_starts_no_thread(#[values("nccl", "rccl")] setup: &str) {
    in_each_rank(|| {
        let (mut comm, mut gpu) = gpu::connect(setup);
        devices::every_collective(&mut *comm, &mut gpu, setup, &[1]);
        assert_eq!(gpu.count(Count::Threads), 0);
    });
    gpu::job(setup, 2).join_all();
}

#[rstest]
#[ignore = "needs the stand-ins"]
fn what_was_sent_to_another_host_outlives_its_sender(
    #[values("send", "broadcast", "replay")] call: &str,
    #[values("drop", "exit", "shrink")] end: &str,
) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (rank, mut values) = (comm.rank(), gpu.buffer(&[7 - comm.rank() as u32; 100]));
        let mut make = || match (call, rank) {
            ("send", 0) => comm.send(values.buf(..).unwrap(), 1).unwrap(),
            ("send", _) => comm.recv(values.buf_mut(..).unwrap(), 0).unwrap(),
            _ => comm.broadcast(values.buf_mut(..).unwrap(), 0).unwrap(),
        };
        if call == "replay" {
            gpu.capture(make)()
        } else {
            make()
        }
        comm.synchronize().unwrap();
        assert_eq!(values.to_vec().unwrap(), [7; 100]);
        match end {
            "exit" => processes::exit(),
            "shrink" => drop(comm.shrink(&[]).unwrap()),
            _ => drop(comm),
        }
    });
    let mut job = Job::new("nccl timeout=20", 2);
    job.set("STAND_IN_NETWORK_MS", 4000);
    for rank in 0..2 {
        job.set("NCCL_HOSTID", rank);
        job.start_rank(rank);
    }
    job.join_all();
}

/// An NCCL communicator lasts until its peers on the host have ended theirs, which the program must not wait for.
#[test]
#[ignore = "needs the stand-ins"]
fn ranks_may_drop_their_groups_at_different_times() {
    in_each_rank(|| {
        let (mut comm, mut gpu) = gpu::connect("nccl");
        let mut child = comm.split(Some(0), 0).unwrap();
        devices::every_collective(child.as_deref_mut().unwrap(), &mut gpu, "nccl", &[1]);
        child.take_if(|_| comm.rank() == 0);
        comm.run(Call::barrier().timeout(PATIENCE / 3)).unwrap();
    });
    gpu::job("nccl", 2).join_all();
}

/// The caller is blocked by a full stream, in NCCL's launch or in the recording of our own event, or by NCCL while it
/// connects.
#[rstest]
#[ignore = "needs the stand-ins"]
fn a_caller_that_is_blocked_gets_an_error(
    #[values("launch", "event", "connection", "launch beside a graph")] blocked_by: &str,
    #[values("target/stand_ins", "target/stand_ins/nccl-22304")] library: &str,
    #[values(true, false)] killed: bool,
) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (mut values, mut other) = (gpu.buffer(&[0u8; 8]), gpu.buffer(&[0u8]));
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).and_then(|()| comm.synchronize()).unwrap();
        if comm.rank() == 1 {
            say("ready");
            return processes::wait_to_be_killed();
        }
        let graph = || gpu.capture(|| comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap());
        let _graph = blocked_by.ends_with("graph").then(graph);
        let mut make = || {
            let (buffer, timeout) = (values.buf_mut(..)?, if killed { PATIENCE } else { Duration::from_secs(2) });
            let call = if blocked_by == "connection" {
                Call::broadcast(buffer, 0)
            } else {
                Call::all_reduce(buffer.into(), Sum)
            };
            comm.run(call.timeout(timeout))
        };
        if blocked_by != "connection" {
            make().unwrap();
        }
        // A call puts two tasks on the stream, its kernel and its event. One more task decides which of the two finds
        // the queue full.
        if blocked_by == "event" {
            gpu.fill(&mut other, 1);
        }
        say("ready");
        say_error(&std::iter::repeat_with(make).find_map(Result::err).unwrap());
        // The graph has to outlive the abort.
        sleep(Duration::from_millis(500));
    });
    let mut job = job_with("nccl", 2, "ANYCCL_NCCL_LIBRARY", in_repository(library).display());
    job.expect(0..2, &["ready"]);
    sleep(Duration::from_millis(500));
    let start = Instant::now();
    if killed {
        job.signal(1, Signal::KILL);
    }
    job.expect([0], &[if killed { "PeerLost by Some(1)" } else { "Timeout by Some(1)" }]);
    job.join(0);
    assert!(start.elapsed() < PATIENCE / 3);
}

/// NCCL connects two ranks in their first transfer, and blocks until both have made it.
#[rstest]
#[ignore = "needs the stand-ins"]
fn a_first_transfer_blames_the_peer_that_it_waits_for(
    #[values("send", "recv", "batch")] call: &str,
    #[values(true, false)] leaves: bool,
) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (mut values, mut more) = (gpu.buffer(&[0u8; 8]), gpu.buffer(&[0u8; 8]));
        let (values, more) = (values.buf_mut(..).unwrap(), more.buf_mut(..).unwrap());
        let sent = gpu.buffer(&[0u8; 8]);
        let mut transfers = match (comm.rank(), call) {
            (0, "send") => vec![Transfer::send(sent.buf(..).unwrap(), 2)],
            (0, "recv") => vec![Transfer::recv(values, 2)],
            (0, _) => vec![Transfer::recv(values, 1), Transfer::recv(more, 2)],
            (1, "batch") => vec![Transfer::send(sent.buf(..).unwrap(), 0)],
            (2, _) if leaves => return,
            _ => return processes::wait_to_be_killed(),
        };
        let timeout = if leaves || comm.rank() == 1 { 2 * PATIENCE } else { Duration::from_secs(2) };
        say_error(&comm.run(Call::batch(&mut transfers).timeout(timeout)).and_then(|()| comm.barrier()).unwrap_err());
    });
    let words = if leaves { ["PeerLost by Some(2)", "has left"] } else { ["Timeout by Some(2)", "has not made"] };
    gpu::job("nccl", 3).expect([0], &words);
}

#[rstest]
#[case::partitions("nccl", "STAND_IN_PARTITIONS", "target/stand_ins", "cuda", "nccl")]
#[case::partitions_before_2_30("nccl", "STAND_IN_PARTITIONS", OLD_NCCL, "cuda", "share a device")]
#[case::partitions_on_amd("rccl", "STAND_IN_PARTITIONS", OLD_NCCL, "rocm", "share a device")]
#[case::one_device("nccl", "NCCL_MULTI_RANK_GPU_ENABLE", "target/stand_ins", "cuda:3", "nccl")]
#[case::one_device_before_2_30("nccl", "NCCL_MULTI_RANK_GPU_ENABLE", OLD_NCCL, "cuda:3", "share a device")]
#[ignore = "needs the stand-ins"]
fn ranks_share_a_card_where_the_vendor_lets_them(
    #[case] setup: &str,
    #[case] variable: &str,
    #[case] library: &str,
    #[case] device: &str,
    #[case] outcome: &str,
) {
    in_each_rank(|| match anyccl::connect(&processes::config()) {
        Ok(comm) => say(format_args!("connected {}", comm.group().backend())),
        Err(error) => say_error(&error),
    });
    let mut job = Job::new(setup, 2);
    job.set(variable, 1);
    job.set("ANYCCL_DEVICE", device);
    job.set("ANYCCL_NCCL_LIBRARY", in_repository(library).display());
    job.start_all();
    job.expect(0..2, &[if outcome == setup { "connected" } else { "Unavailable" }, outcome]);
}

#[test]
#[ignore = "needs the stand-ins"]
fn ranks_with_different_releases_are_refused() {
    in_each_rank(|| say_error(&anyccl::connect(&processes::config()).unwrap_err()));
    let mut job = Job::new("nccl device=cuda", 2);
    job.start_rank(0);
    job.set("ANYCCL_NCCL_LIBRARY", in_repository(OLD_NCCL).display());
    job.start_rank(1);
    job.expect(0..2, &["Unavailable by Some(1)", "2.32.7", "2.12.5"]);
}

/// HIP reads an event's stream when it is asked about the event.
#[rstest]
#[ignore = "needs the stand-ins"]
fn a_stream_of_ours_may_be_dropped_at_once_and_a_raw_one_after_synchronize(
    #[values("rccl", "tcp device=rocm")] setup: &str,
) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let (mut values, mut streams) = (gpu.buffer(&[1u8; 1 << 19]), [0usize; 3]);
        gpu.make_current();
        for stream in &mut streams {
            assert_eq!(gpu.call("StreamCreateWithFlags", [std::ptr::from_mut(stream).expose_provenance(), 1, 0, 0]), 0);
        }
        for stream in streams {
            let mut brief = Gpu::new(setup, &processes::config()).buffer(&[1u8]);
            comm.all_reduce(brief.buf_mut(..).unwrap().into(), Sum).unwrap();
            assert_eq!(brief.to_vec().unwrap(), [2]);
            drop(brief);

            let address = values.buf_mut(..).unwrap().as_mut_ptr();
            // SAFETY: the buffer and the stream outlive the calls, which are over when `synchronize` returns.
            let raw = || unsafe { BufMut::from_raw(address, 1 << 19, DType::U8, gpu.place_on(stream)) };
            comm.all_reduce(raw().into(), Sum).unwrap();
            let transfer =
                if comm.rank() == 0 { Transfer::recv(raw(), 1) } else { Transfer::send(values.buf(..).unwrap(), 0) };
            comm.synchronize().unwrap();
            comm.batch(&mut [transfer]).and_then(|()| comm.synchronize()).unwrap();
            assert_eq!(gpu.call("cuStreamDestroy", [stream, 0, 0, 0]), 0);
        }
        assert_eq!(values.to_vec().unwrap(), [8; 1 << 19]);
    });
    gpu::job(setup, 2).join_all();
}

#[test]
#[ignore = "needs the stand-ins"]
fn one_rank_scales_every_element_in_a_release_that_would_not() {
    in_each_rank(devices::scale_on_one_rank);
    job_with("nccl", 1, "ANYCCL_NCCL_LIBRARY", in_repository("target/stand_ins/nccl-22304").display()).join_all();
}

#[test]
#[ignore = "needs the stand-ins"]
fn a_split_does_not_share_its_parents_abort_flag() {
    in_each_rank(|| {
        let (mut comm, mut gpu) = gpu::connect("nccl");
        devices::every_collective(&mut *comm.split(Some(0), 0).unwrap().unwrap(), &mut gpu, "nccl", &[1]);
    });
    job_with("nccl", 2, "NCCL_COMM_SPLIT_SHARE_RESOURCES", 1).join_all();
}

#[test]
#[ignore = "needs the stand-ins"]
fn a_call_among_many_keeps_its_own_timeout_and_name() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (mut values, timeout) = (gpu.buffer(&[0u8]), Duration::from_secs(3));
        comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        gpu.fill_late(&mut values, 0);
        for _ in 0..[450, 300][comm.rank()] {
            comm.run(Call::all_reduce(values.buf_mut(..).unwrap().into(), Sum).timeout(timeout)).unwrap();
        }
        if comm.rank() == 0 {
            values.to_vec().unwrap();
            say_error(&comm.synchronize().unwrap_err());
        }
        processes::wait_to_be_killed();
    });
    gpu::job("nccl", 2).expect([0], &["Timeout by Some(1)", "all_reduce #302 "]);
}
