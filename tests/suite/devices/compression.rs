//! Compressed calls on device memory, which the host backends stage and NCCL and RCCL leave as they are.

use anyccl::Compression;

use super::*;
use crate::compression::{normal_floats, relative_error};

#[rstest]
#[case::nccl("nccl hosts=ab")]
#[case::hybrid_cuda("hybrid hosts=ab")]
#[case::ucx_cuda("ucx hosts=ab")]
#[ignore = "needs GPUs or the stand-ins"]
fn a_staged_call_is_compressed_with_error_feedback(#[case] setup: &str) {
    in_each_rank(|| {
        const CALLS: usize = 8;
        // This takes several chunks of the pinned memory.
        let ((mut comm, gpu), count) = (gpu::connect(setup), 600_001);
        let (input, mut output) = (gpu.buffer(&normal_floats(comm.rank(), count)), gpu.buffer(&vec![0f32; count]));
        let (mut residual, mut mean) = (vec![0f32; count], vec![0f32; count]);
        for _ in 0..CALLS {
            let io = Io::from_bufs(input.buf(..).unwrap(), output.buf_mut(..).unwrap());
            let call = Call::all_reduce(io, Sum).compress(Compression::Int8).error_feedback(BufMut::new(&mut residual));
            comm.run(call).and_then(|()| comm.synchronize()).unwrap();
            mean.iter_mut().zip(output.to_vec().unwrap()).for_each(|(mean, sum)| *mean += sum / CALLS as f32);
        }
        let (last, all) = (relative_error(&output.to_vec().unwrap(), 2), relative_error(&mean, 2));
        let is_compressed = (0.005..0.015).contains(&last) && all < last / 5.0;
        assert!(if is_nccl_or_rccl(&*comm) { last < 1e-6 } else { is_compressed }, "{last} and {all}");

        let mut on_device = gpu.buffer(&residual);
        let call = Call::all_reduce(output.buf_mut(..).unwrap().into(), Sum).compress(Compression::Int8);
        let refusal = comm.run(call.error_feedback(on_device.buf_mut(..).unwrap())).unwrap_err();
        assert_error(&refusal, ErrorKind::InvalidArgument, &["the residual", "expected host memory"]);
    });
    gpu::job(setup, 2).join_all();
}
