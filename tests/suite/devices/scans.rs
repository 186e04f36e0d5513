//! Scans on NCCL and RCCL, which go through the host.

use anyccl::ReduceOp::Sum;
use anyccl::{Buf, Call, ErrorKind};
use rstest::rstest;

use crate::support::processes::in_each_rank;
use crate::support::{assert_error, gpu};

#[rstest]
#[case::nccl("nccl")]
#[case::rccl("rccl")]
#[ignore = "needs GPUs or the stand-ins"]
fn a_staged_scan_keeps_its_place_among_the_vendors_calls(#[case] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let [mut bytes, mut other] = [0; 2].map(|_| gpu.buffer(&[1u8; 1000]));
        gpu.fill_late(&mut bytes, 3);
        comm.all_reduce(bytes.buf_mut(..).unwrap().into(), Sum).unwrap();
        let calls =
            [bytes.buf_mut(..).unwrap(), other.buf_mut(..).unwrap()].map(|buffer| Call::scan(buffer.into(), Sum));
        comm.run_together(calls.into()).unwrap();
        comm.all_reduce(bytes.buf_mut(..).unwrap().into(), Sum).unwrap();
        let mut floats = gpu.buffer(&[1f32]);
        let refused = comm.run(Call::scan(floats.buf_mut(..).unwrap().into(), Sum).premultiplied(Buf::new(&[2f32])));
        assert_error(&refused.unwrap_err(), ErrorKind::Unsupported, &["has no scan"]);
        comm.synchronize().unwrap();
        assert_eq!(
            (bytes.to_vec().unwrap(), other.to_vec().unwrap()),
            (vec![18; 1000], vec![1 + comm.rank() as u8; 1000])
        );
        let _ = gpu.capture(|| {
            let refused = comm.scan(floats.buf_mut(..).unwrap().into(), Sum);
            assert_error(&refused.unwrap_err(), ErrorKind::Unsupported, &["graph"]);
        });

        let io = floats.buf_mut(..).unwrap().into();
        let call = if comm.rank() == 0 { Call::all_reduce(io, Sum) } else { Call::scan(io, Sum) };
        let error = comm.run(call).and_then(|()| comm.synchronize()).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["all_reduce", "scan"]);
    });
    gpu::job(setup, 2).join_all();
}

#[rstest]
#[case::nccl("nccl")]
#[case::rccl("rccl")]
#[ignore = "needs GPUs or the stand-ins"]
fn a_staged_scan_does_not_pass_on_what_a_mismatched_receive_gave(#[case] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let (right, wrong, mut integers) = (gpu.buffer(&[1i32; 4]), gpu.buffer(&[1f32; 4]), gpu.buffer(&[1i32; 4]));
        // The first transfer is compared before it starts, and later ones only afterwards.
        let moved =
            [right.buf(..).unwrap(), wrong.buf(..).unwrap()].into_iter().try_for_each(|sent| match comm.rank() {
                0 => comm.recv(integers.buf_mut(..).unwrap(), 1),
                _ => comm.send(sent, 0),
            });
        let error = moved.and_then(|()| comm.scan(integers.buf_mut(..).unwrap().into(), Sum)).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["f32", "i32"]);
    });
    gpu::job(setup, 2).join_all();
}
