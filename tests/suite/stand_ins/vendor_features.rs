//! NCCL's and RCCL's own ways to split, group and scale, and the monitor with which a framework follows calls.

use std::sync::mpsc;
use std::thread::sleep;

use anyccl::{Buf, Communicator, DeviceBuffer, F8E4M3, Io, Worker};

use super::*;
use crate::support::processes::Signal;

fn sum(comm: &mut dyn Communicator, values: &mut DeviceBuffer<f32>) -> anyccl::Result<()> {
    comm.all_reduce(values.buf_mut(..)?.into(), Sum)
}

#[rstest]
#[ignore = "needs the stand-ins"]
fn a_split_is_the_vendors_unless_a_transfer_is_pending(#[values("nccl", "rccl")] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let (rank, mut values) = (comm.rank(), gpu.buffer(&[1f32]));
        sum(&mut *comm, &mut values).unwrap();
        let child = comm.split([Some(u32::MAX), None, Some(u32::MAX)][rank], -(rank as i64) << 40).unwrap();
        assert_eq!((gpu.count(Count::Splits), child.is_some()), (1, rank != 1));
        if let Some(mut child) = child {
            let mut ranks = gpu.buffer(&[rank as u8; 2]);
            child.all_gather(ranks.buf_mut(..).unwrap().into()).and_then(|()| child.synchronize()).unwrap();
            assert_eq!(ranks.to_vec().unwrap(), [2, 0]);
        }

        let mut pass = |comm: &mut dyn Communicator, ranks: &[usize]| match rank {
            0 if ranks.contains(&0) => comm.recv(values.buf_mut(..).unwrap(), 1).unwrap(),
            1 if ranks.contains(&1) => comm.send(values.buf(..).unwrap(), 0).unwrap(),
            _ => {}
        };
        pass(&mut *comm, &[0, 1]);
        pass(&mut *comm, &[0]);
        let mut child = comm.split(Some(0), 0).unwrap().unwrap();
        pass(&mut *comm, &[1]);
        sum(&mut *child, &mut values).and_then(|()| child.synchronize()).unwrap();
        assert_eq!((gpu.count(Count::Splits), values.to_vec().unwrap()), (1, vec![9.0]));
    });
    gpu::job(setup, 3).join_all();
}

#[rstest]
#[ignore = "needs the stand-ins"]
fn calls_made_together_are_one_launch(#[values(false, true)] in_worker: bool) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let calls = |comm: &mut dyn Communicator| {
            let own = comm.rank() as u8 + 1;
            let (mut floats, mut bytes, mut words) =
                (gpu.buffer(&[1f32; 3]), gpu.buffer(&[own; 2]), gpu.buffer(&[1i16]));
            let gather = Call::all_gather(bytes.buf_mut(..)?.into());
            comm.run_together(vec![Call::all_reduce(floats.buf_mut(..)?.into(), Sum), gather])?;
            assert_eq!((floats.to_vec()?, bytes.to_vec()?, gpu.count(Count::Launches)), (vec![2.0; 3], vec![1, 2], 1));

            let buffers = [floats.buf_mut(..)?, words.buf_mut(..)?, bytes.buf_mut(..)?];
            let refusal = comm.run_together(buffers.map(|buffer| Call::all_reduce(buffer.into(), Sum)).into());
            assert_error(&refusal.unwrap_err(), ErrorKind::Unsupported, &["i16"]);
            comm.synchronize()?;
            assert_eq!((floats.to_vec()?, bytes.to_vec()?), (vec![4.0; 3], vec![1, 2]));
            Ok(())
        };
        if in_worker { Worker::new(comm).unwrap().blocking(calls) } else { calls(&mut *comm) }.unwrap();
    });
    gpu::job("nccl", 2).join_all();
}

#[rstest]
#[ignore = "needs the stand-ins"]
fn a_factor_is_applied_by_the_vendor(#[values("nccl", "rccl")] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let (factor, input, mut output) =
            ([0.5 + comm.rank() as f32], gpu.buffer(&[2f32, 4.0]), gpu.buffer(&[0f32; 2]));
        let on_device = gpu.buffer(&factor);
        for factor in [Buf::new(&factor), on_device.buf(..).unwrap()].into_iter().cycle().take(120) {
            let io = Io::from_bufs(input.buf(..).unwrap(), output.buf_mut(..).unwrap());
            comm.run(Call::all_reduce(io, Sum).premultiplied(factor)).unwrap();
            assert_eq!(output.to_vec().unwrap(), [4.0, 8.0]);
        }
        assert_eq!((gpu.count(Count::Premultiplied), input.to_vec().unwrap()), (120, vec![2.0, 4.0]));

        let (own, wide, mut on_host) = (Buf::new(&factor), Buf::new(&[2f64]), [0f32]);
        let mut refusal = |call: Call<'_, '_>| comm.run(call).unwrap_err();
        let error = refusal(Call::all_reduce(output.buf_mut(..).unwrap().into(), Sum).premultiplied(wide));
        assert_error(&error, ErrorKind::InvalidArgument, &["expected one f32"]);
        let error = refusal(Call::broadcast(output.buf_mut(..).unwrap(), 0).premultiplied(own));
        assert_error(&error, ErrorKind::InvalidArgument, &["a sum of floats"]);
        let error = refusal(Call::all_reduce(Io::in_place(&mut on_host), Sum).premultiplied(own));
        assert_error(&error, ErrorKind::Unsupported, &["only for device memory"]);

        let plain = Call::all_reduce(output.buf_mut(..).unwrap().into(), Sum);
        let call = if comm.rank() == 0 { plain.premultiplied(own) } else { plain };
        say_error(&comm.run(call).and_then(|()| comm.synchronize()).unwrap_err());
    });
    gpu::job(setup, 2).expect(0..2, &["Mismatch", "with a factor", "without a factor"]);
}

#[test]
#[ignore = "needs the stand-ins"]
fn a_monitor_hears_of_a_failure_before_the_stream_goes_on() {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect("nccl");
        let (monitor, mut values) = (comm.group().device_monitor().unwrap(), gpu.buffer(&[1f32]));
        sum(&mut *comm, &mut values).unwrap();
        let first = monitor.mark().unwrap();
        while !monitor.has_finished(first).unwrap() {
            sleep(Duration::from_millis(1));
        }
        if comm.rank() == 1 {
            say("ready");
            return processes::wait_to_be_killed();
        }
        let (sender, heard) = mpsc::channel();
        monitor.on_failure(move |error| {
            sleep(Duration::from_millis(500));
            sender.send(error.clone()).unwrap();
        });
        sum(&mut *comm, &mut values).unwrap();
        assert!(monitor.has_finished(first).unwrap() && !monitor.has_finished(monitor.mark().unwrap()).unwrap());
        monitor.check().unwrap();
        say("ready");
        values.to_vec().unwrap();
        say_error(&heard.try_recv().unwrap());
        say_error(&monitor.check().unwrap_err());
        say_error(&monitor.has_finished(monitor.mark().unwrap()).unwrap_err());
    });
    let mut job = gpu::job("nccl", 2);
    job.expect(0..2, &["ready"]);
    job.signal(1, Signal::KILL);
    job.expect([0; 3], &["PeerLost by Some(1)"]);
}

#[rstest]
#[case::nvidia("nccl", None, true)]
#[case::older_devices("nccl", Some(("STAND_IN_CAPABILITY", "8".into())), false)]
#[case::older_release("nccl", Some(("ANYCCL_NCCL_LIBRARY", gpu::in_repository("target/stand_ins/nccl-22304").display().to_string())), false)]
#[case::amd("rccl", None, false)]
#[ignore = "needs the stand-ins"]
fn eight_bit_floats_are_reduced_by_the_vendor_where_it_can(
    #[case] setup: &str,
    #[case] variable: Option<(&str, String)>,
    #[case] is_the_vendors: bool,
) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let mut reduce = |op| {
            let mut values = gpu.buffer(&[F8E4M3::from_f32([16.0, 1.0, 1.0][comm.rank()])]);
            comm.all_reduce(values.buf_mut(..).unwrap().into(), op).and_then(|()| comm.synchronize()).unwrap();
            values.to_vec().unwrap()[0].to_f32()
        };
        assert_eq!([reduce(Sum), reduce(anyccl::ReduceOp::Avg)], [18.0, 6.0]);
        assert_eq!(gpu.count(Count::Launches), i32::from(is_the_vendors));
    });
    let mut job = crate::support::processes::Job::new(setup, 3);
    if let Some((name, value)) = variable {
        job.set(name, value);
    }
    gpu::start(job, setup, 3).join_all();
}
