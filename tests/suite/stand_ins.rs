//! What only the stand-ins can show: injected faults, old releases, and that they are as strict as they claim.

use std::time::Duration;

use anyccl::ReduceOp::Sum;
use anyccl::{BufMut, Call, DType, ErrorKind, Stream};
use rstest::rstest;

use crate::devices;
use crate::support::gpu::{self, Count, Gpu, in_repository};
use crate::support::processes::{self, Job, in_each_rank, say, say_error};
use crate::support::{PATIENCE, assert_error, builder, each_on_a_thread};

mod vendor_features;
mod vendor_rules;

const OLD_NCCL: &str = "target/stand_ins/nccl-21205";
const CUDA_AWARE_UCX: &str = "target/stand_ins/cuda-aware/libucp_with_cuda.so";

fn job_with(setup: &str, ranks: usize, variable: &str, value: impl ToString) -> Job {
    let mut job = Job::new(setup, ranks);
    job.set(variable, value);
    gpu::start(job, setup, ranks)
}

/// Release 2.12 has no gather, scatter, all-to-all or split.
#[test]
#[ignore = "needs the stand-ins"]
fn an_old_release_works() {
    in_each_rank(|| {
        let (mut comm, mut gpu) = gpu::connect("nccl");
        devices::every_collective(&mut *comm, &mut gpu, "nccl", &[0, 1, 5000]);
        devices::transfers(&mut *comm.split(Some(0), 0).unwrap().unwrap(), &gpu);
    });
    job_with("nccl", 3, "ANYCCL_NCCL_LIBRARY", in_repository(OLD_NCCL).display()).join_all();
}

#[rstest]
#[case("hang_in_init", "Timeout")]
#[case("fail_init", "Backend by Some(1)")]
#[ignore = "needs the stand-ins"]
fn connect_ends_when_the_vendor_does_not(
    #[case] fault: &str,
    #[case] kind: &str,
    #[values(OLD_NCCL, "target/stand_ins")] library: &str,
) {
    in_each_rank(|| say_error(&anyccl::connect(&processes::config()).unwrap_err()));
    let mut job = Job::new("nccl timeout=3", 2);
    job.set("ANYCCL_NCCL_LIBRARY", in_repository(library).display());
    job.set("STAND_IN_FAULT", fault);
    job.start_all();
    job.expect(0..2, &[kind, "connect"]);
    job.join_all();
}

#[rstest]
#[case("fail_enqueue", "code 3")]
#[case("fail_later", "code 6")]
#[ignore = "needs the stand-ins"]
fn a_vendor_error_reaches_all_ranks(#[case] fault: &str, #[case] code: &str, #[values("nccl", "rccl")] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        say_error(&devices::sum_until_failure(&mut *comm, &gpu, PATIENCE).unwrap_err());
    });
    let mut job = job_with(setup, 3, "STAND_IN_FAULT", fault);
    job.expect(0..3, &["ready"]);
    job.expect(0..3, &["Backend by Some(1)", code, "the stand-in's detail"]);
    job.join_all();
}

#[test]
#[ignore = "needs the stand-ins"]
fn ungrouped_sends_block_and_time_out_naming_the_peer() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (mut values, peer) = (gpu.buffer(&[0f32; 8]), 1 - comm.rank());
        let mut send = [anyccl::Transfer::send(values.buf(..).unwrap(), peer)];
        let sent = comm.run(Call::batch(&mut send).timeout(Duration::from_secs(1)));
        let received = sent.and_then(|()| comm.recv(values.buf_mut(..).unwrap(), peer));
        say_error(&received.and_then(|()| comm.synchronize()).unwrap_err());
    });
    gpu::job("nccl", 2).expect(0..2, &["Timeout by Some(", "send timed out"]);
}

#[rstest]
#[case::kernels("ucx", true)]
#[case::kernels_in_exact_order("ucx exact_order=true", true)]
#[case::no_nvrtc("ucx nvrtc_library=/missing", false)]
#[ignore = "needs the stand-ins"]
fn a_cuda_aware_library_moves_device_memory_itself(
    #[case] setup: &str,
    #[case] has_kernels: bool,
    #[values(2, 3)] ranks: usize,
) {
    in_each_rank(|| {
        let (mut comm, mut gpu) = gpu::connect(setup);
        assert_eq!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("libnvrtc"), has_kernels);
        devices::every_collective(&mut *comm, &mut gpu, setup, &[0, 1, 70_001]);
        devices::every_reduction(&mut *comm, &mut gpu, setup);
        devices::transfers(&mut *comm, &gpu);
        if ranks == 2 {
            devices::ordered_with_the_stream(&mut *comm, &gpu);
        }
    });
    job_with(setup, ranks, "ANYCCL_UCX_LIBRARY", in_repository(CUDA_AWARE_UCX).display()).join_all();
}

#[rstest]
#[case::all_have_it("device=cuda", "", "nccl", "")]
#[case::amd("device=rocm", "", "rccl", "")]
#[case::asked_for("shm device=cuda", "", "shm", "")]
#[case::one_lacks_it("device=cuda", "/missing", "shm", "on rank 2: NCCL cannot be used")]
#[case::one_device_for_all("device=cuda:3", "", "shm", "share a device")]
#[case::exact_order("device=cuda exact_order=true", "", "shm", "exact_order")]
#[ignore = "needs the stand-ins"]
fn auto_prefers_the_vendor_if_all_ranks_can_and_else_says_why_once(
    #[case] setup: &str,
    #[case] last_ranks_library: &str,
    #[case] backend: &str,
    #[case] reason: &str,
) {
    in_each_rank(|| {
        tracing_subscriber::fmt().with_max_level(tracing_subscriber::filter::LevelFilter::WARN).init();
        let (mut comm, gpu) = gpu::connect(setup);
        let (mut child, mut values) =
            (comm.split(Some(0), -(comm.rank() as i64)).unwrap().unwrap(), gpu.buffer(&[1u32]));
        child.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
        assert_eq!((comm.group().backend(), values.to_vec().unwrap()), (backend, vec![3]));
    });
    let mut job = Job::new(setup, 3);
    (0..2).for_each(|rank| job.start_rank(rank));
    if !last_ranks_library.is_empty() {
        job.set("ANYCCL_NCCL_LIBRARY", last_ranks_library);
    }
    job.start_rank(2);
    let warnings: Vec<_> = (0..3).flat_map(|rank| job.join(rank)).filter(|line| line.contains("WARN")).collect();
    assert_eq!(warnings.len(), usize::from(!reason.is_empty()), "{warnings:?}");
    assert!(
        warnings.iter().all(|line| line.contains("staged through the host") && line.contains(reason)),
        "{warnings:?}"
    );
}

#[rstest]
#[ignore = "needs the stand-ins"]
fn threads_get_a_device_each_keep_their_own_and_give_all_back(#[values("nccl", "tcp device=cuda")] setup: &str) {
    in_each_rank(|| {
        let on = |index: usize| builder(setup).set("device", format!("cuda:{index}")).build().unwrap();
        let other = Gpu::new(setup, &on(9));
        let live = || other.call("stand_in_live_objects", [0; 4]);
        let before = live();
        each_on_a_thread(anyccl::connect_local(&builder(setup).build().unwrap(), 3).unwrap(), |mut comm| {
            let (gpu, theirs, mut current) = (Gpu::new(setup, &on(comm.rank())), Gpu::new(setup, &on(9)), 0usize);
            let (mut values, context) = (gpu.buffer(&[1u32]), theirs.make_current());
            comm.all_reduce(values.buf_mut(..).unwrap().into(), Sum).unwrap();
            comm.synchronize().unwrap();
            assert_eq!(values.to_vec().unwrap(), [3]);
            gpu.call("cuCtxGetCurrent", [(&raw mut current).expose_provenance(), 0, 0, 0]);
            assert_eq!(current, context);
            assert_error(&values.set_stream(&theirs.stream).unwrap_err(), ErrorKind::InvalidArgument, &["device 9"]);
        });
        assert_eq!(live(), before);
        assert_error(&Stream::new(&on(16)).unwrap_err(), ErrorKind::Unavailable, &["no device cuda:16, only 16"]);
    });
    Job::start("auto", 1).join_all();
}

#[test]
#[ignore = "needs the stand-ins"]
fn the_stand_in_is_strict() {
    in_each_rank(|| {
        let on =
            |index: usize| Gpu::new("cuda", &builder("auto").set("device", format!("cuda:{index}")).build().unwrap());
        let (gpu, other) = (on(0), on(1));
        let (mut values, stream) = (gpu.buffer(&[1u8; 8]), gpu.stream.place().stream().addr());
        let (address, mut seen) = (values.buf_mut(..).unwrap().as_mut_ptr(), [0u8; 8]);

        // The host cannot read device memory. Writing it to a pipe shows that with an error, where a plain read would
        // crash.
        let (_reader, writer) = std::io::pipe().unwrap();
        // SAFETY: only the operating system touches the address.
        assert_eq!(unsafe { libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), address, 8) }, -1);

        other.make_current();
        assert_ne!(gpu.call("cuMemsetD8Async", [address.addr(), 0, 8, stream]), 0, "the wrong device is current");

        gpu.fill_late(&mut values, 2);
        assert_eq!(gpu.call("cuMemcpyDtoHAsync_v2", [seen.as_mut_ptr().expose_provenance(), address.addr(), 8, 0]), 0);
        assert_eq!((seen, values.to_vec().unwrap()), ([1; 8], vec![2; 8]), "another stream sees the old bytes");
    });
    Job::start("auto", 1).join_all();
}
