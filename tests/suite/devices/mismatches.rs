//! Ranks that disagree on a call with device buffers.

use super::*;

/// Rank `odd` makes a call that differs from the other ranks' in `what`. In a gather or a transfer, rank 0 receives
/// from it.
fn disagree(comm: &mut dyn Communicator, gpu: &Gpu, what: &str, odd: usize) -> Result<()> {
    let (mut floats, mut integers, is_odd) = (gpu.buffer(&[0f32; 8]), gpu.buffer(&[0i32; 8]), comm.rank() == odd);
    match what {
        "type" if is_odd => comm.all_reduce(integers.buf_mut(..)?.into(), Sum),
        "op" if is_odd => comm.all_reduce(floats.buf_mut(..)?.into(), ReduceOp::Max),
        "count" if is_odd => comm.all_reduce(floats.buf_mut(..5)?.into(), Sum),
        "place" if is_odd => comm.all_reduce(Io::in_place(&mut [0f32; 8]), Sum),
        "length" if is_odd => {
            comm.gather_v(Io::from_bufs(floats.buf(..5)?, BufMut::new(&mut [0u8; 0])), Layout::counts(&[]), 0)
        }
        "length" => comm.gather_v(floats.buf_mut(..)?.into(), Layout::counts(&[4, 4]), 0),
        "transfer" if is_odd => comm.send(integers.buf(..)?, 0),
        "transfer" => comm.recv(floats.buf_mut(..)?, odd),
        _ => comm.all_reduce(floats.buf_mut(..)?.into(), Sum),
    }
}

/// The words that the error for a difference in `what` must contain.
fn both_sides(what: &str) -> [&str; 3] {
    match what {
        "op" => ["Mismatch", "sum)", "max)"],
        "count" => ["Mismatch", "count 5", "count 8"],
        "place" => ["Mismatch", "f32 on a device", "(f32, "],
        "length" => ["Mismatch", "sends 5", "expects 4"],
        _ => ["Mismatch", "(f32", "(i32"],
    }
}

#[rstest]
#[case::nccl("nccl")]
#[case::nccl_before_the_call("nccl compare_calls=on")]
#[case::shm_cuda("shm")]
#[ignore = "needs GPUs or the stand-ins"]
fn mismatches_show_both_sides(
    #[case] setup: &str,
    #[values("type", "op", "count", "place", "length", "transfer")] what: &str,
) {
    in_each_rank(|| {
        let (mut comm, mut gpu) = gpu::connect(setup);
        every_collective(&mut *comm, &mut gpu, setup, &[3]);
        let mut warm = gpu.buffer(&[0u8]);
        if comm.rank() == 0 { comm.recv(warm.buf_mut(..).unwrap(), 1) } else { comm.send(warm.buf(..).unwrap(), 0) }
            .unwrap();
        let made = disagree(&mut *comm, &gpu, what, 1);
        let checked = if setup == "nccl" { made.and_then(|()| comm.synchronize()) } else { made };
        // A rank that only sends has no result that could be wrong.
        let only_sends = comm.rank() == 1 && matches!(what, "length" | "transfer");
        say_error(&checked.and_then(|()| if only_sends { comm.barrier() } else { Ok(()) }).unwrap_err());
    });
    gpu::job(setup, 2).expect(0..2, &both_sides(what));
}

/// The job has more ranks than compare with rank 0 directly, and makes more calls than a rank's history holds.
#[test]
#[ignore = "needs GPUs or the stand-ins"]
fn nccl_synchronize_succeeds_on_no_rank_after_a_mismatch() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let mut values = gpu.buffer(&[0u8]);
        let mut sums = |comm: &mut dyn Communicator, times| {
            (0..times).try_for_each(|_| comm.all_reduce(values.buf_mut(..)?.into(), Sum))
        };
        sums(&mut *comm, 2).and_then(|()| comm.synchronize()).and_then(|()| comm.barrier()).unwrap();
        let made = disagree(&mut *comm, &gpu, "type", 5).and_then(|()| sums(&mut *comm, 70));
        say_error(&made.and_then(|()| comm.synchronize()).unwrap_err());
    });
    gpu::job("nccl", 6).expect(0..6, &["Mismatch", "#4 (f32", "#4 (i32"]);
}

/// NCCL makes a gather out of sends and receives, so the two messages would each land in the other's buffer.
#[test]
#[ignore = "needs GPUs or the stand-ins"]
fn nccl_finds_a_message_that_would_pass_for_part_of_a_collective() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (mut message, mut blocks) = (gpu.buffer(&[0u8; 4]), gpu.buffer(&[0u8; 8]));
        let rank = comm.rank();
        let mut step = |is_gather: bool| match (is_gather, rank) {
            (true, _) => comm.gather(blocks.buf_mut(..)?.into(), 0),
            (_, 0) => comm.recv(message.buf_mut(..)?, 1),
            _ => comm.send(message.buf(..)?, 0),
        };
        let made = [true, false, rank == 0, rank != 0].into_iter().try_for_each(&mut step);
        say_error(&made.and_then(|()| comm.synchronize()).unwrap_err());
    });
    gpu::job("nccl", 2).expect([0], &["Mismatch", "order"]);
}
