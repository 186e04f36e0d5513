//! Tests with the real cudarc on two ranks, each a thread with a GPU of its own, real or stand-in.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{mem, ptr, thread};

use anyccl::ReduceOp::Sum;
use anyccl::{Communicator, Config, Element, Error, ErrorKind, Io, bf16, f16};
use anyccl_cudarc::on_stream;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr, DriverError, result, sys};
use rstest::rstest;

const TIMEOUT: Duration = Duration::from_secs(60);

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn on_two_ranks(backend: &str, body: fn(&mut dyn Communicator, &Arc<CudaContext>) -> Outcome) {
    let config = Config::builder().backend(backend).set("device", "cuda").timeout(TIMEOUT / 2).build().unwrap();
    let (running, ended) = mpsc::channel::<()>();
    // Connecting loads the driver that the settings name, which cudarc then finds loaded.
    let ranks = anyccl::connect_local(&config, 2).unwrap().into_iter().map(move |mut comm| {
        let running = running.clone();
        thread::spawn(move || {
            let _running = running;
            let context = CudaContext::new(comm.rank()).unwrap();
            body(&mut *comm, &context).unwrap();
            context.check_err().unwrap();
            comm.barrier().unwrap();
        })
    });
    let ranks: Vec<_> = ranks.collect();
    assert_eq!(ended.recv_timeout(TIMEOUT), Err(RecvTimeoutError::Disconnected), "a rank hangs");
    ranks.into_iter().for_each(|rank| rank.join().unwrap());
}

/// Blocks the stream for long enough that any work which wrongly does not wait for it runs first.
fn pause(stream: &CudaStream) -> Result<(), DriverError> {
    extern "C" fn sleep(_: *mut c_void) {
        thread::sleep(Duration::from_millis(300));
    }
    // SAFETY: the stream is alive, and the function uses neither its argument nor the driver.
    unsafe { result::stream::launch_host_function(stream.cu_stream(), sleep, ptr::null_mut()) }
}

/// Returns this rank's input. The inputs of both ranks add up to `SUMS`.
fn parts(comm: &dyn Communicator, stream: &Arc<CudaStream>) -> Result<CudaSlice<i32>, DriverError> {
    stream.clone_htod(&[[1, 2, 3, 4], [10, 20, 30, 40]][comm.rank()])
}
const SUMS: [i32; 4] = [11, 22, 33, 44];

#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn cudarc_slices_of_each_width(#[values("nccl", "shm")] backend: &str) {
    fn check<T>(comm: &mut dyn Communicator, stream: &Arc<CudaStream>, number: fn(u8) -> T) -> Outcome
    where
        T: Element + DeviceRepr + PartialEq + std::fmt::Debug,
    {
        let own = [[1, 2, 3], [10, 20, 30]][comm.rank()].map(number);
        let (input, mut output) = (stream.clone_htod(&own)?, stream.clone_htod(&[number(99); 3])?);
        on_stream(stream, |scope| {
            comm.all_reduce(Io::from_bufs(scope.buf(&input)?, scope.buf_mut(&mut output)?), Sum)
        })?;
        comm.synchronize()?;
        assert_eq!(stream.clone_dtoh(&input)?, own);
        assert_eq!(stream.clone_dtoh(&output)?, [11, 22, 33].map(number));
        Ok(())
    }
    on_two_ranks(backend, |comm, context| {
        let stream = context.new_stream()?;
        check(comm, &stream, u8::from)?;
        check(comm, &stream, f16::from)?;
        check(comm, &stream, bf16::from)?;
        check(comm, &stream, f32::from)?;
        check(comm, &stream, i64::from)
    });
}

#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn cudarc_views_cover_only_their_elements(#[values("nccl", "shm")] backend: &str) {
    on_two_ranks(backend, |comm, context| {
        let stream = context.new_stream()?;
        let (mut input, mut output) = (parts(comm, &stream)?, stream.clone_htod(&[-1; 6])?);
        let (from, mut to) = (input.slice(1..3), output.slice_mut(1..5));
        on_stream(&stream, |scope| comm.all_gather(Io::from_bufs(scope.buf(&from)?, scope.buf_mut(&mut to)?)))?;
        let (front, mut back) = input.split_at_mut(2);
        on_stream(&stream, |scope| comm.all_reduce(Io::from_bufs(scope.buf(&front)?, scope.buf_mut(&mut back)?), Sum))?;
        let mut none = input.slice_mut(4..);
        on_stream(&stream, |scope| comm.all_reduce(scope.buf_mut(&mut none)?.into(), Sum))?;
        comm.synchronize()?;
        assert_eq!(stream.clone_dtoh(&output)?, [-1, 2, 3, 20, 30, -1]);
        assert_eq!(stream.clone_dtoh(&input)?, [[1, 2, 11, 22], [10, 20, 11, 22]][comm.rank()]);
        Ok(())
    });
}

#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn cudarc_work_on_other_streams_comes_first(#[values("nccl", "shm")] backend: &str) {
    on_two_ranks(backend, |comm, context| {
        let (stream, other) = (context.new_stream()?, context.new_stream()?);
        let source = parts(comm, &stream)?;
        let (mut input, mut output) = (stream.alloc_zeros::<i32>(4)?, stream.alloc_zeros::<i32>(4)?);
        pause(&other)?;
        other.memcpy_dtod(&source, &mut input)?;
        on_stream(&stream, |scope| {
            comm.all_reduce(Io::from_bufs(scope.buf(&input)?, scope.buf_mut(&mut output)?), Sum)
        })?;

        pause(&other)?;
        let earlier = other.clone_dtod(&output)?;
        on_stream(&stream, |scope| comm.all_reduce(scope.buf_mut(&mut output)?.into(), Sum))?;
        comm.synchronize()?;
        assert_eq!(stream.clone_dtoh(&earlier)?, SUMS);
        assert_eq!(stream.clone_dtoh(&output)?, SUMS.map(|sum| 2 * sum));
        Ok(())
    });
}

#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn cudarc_work_on_other_streams_waits_for_the_call(#[values("nccl", "shm")] backend: &str) {
    on_two_ranks(backend, |comm, context| {
        let (stream, other) = (context.new_stream()?, context.new_stream()?);
        for ending in ["forget", "fail", "panic"] {
            let mut values = parts(comm, &stream)?;
            pause(&stream)?;
            let ended = catch_unwind(AssertUnwindSafe(|| {
                on_stream(&stream, |scope| {
                    comm.all_reduce(scope.buf_mut(&mut values)?.into(), Sum)?;
                    match ending {
                        "fail" => Err(Error::new(ErrorKind::Aborted, "on purpose")),
                        "panic" => panic!("on purpose"),
                        // The closure gets only a reference, so forgetting it cannot skip the scope's drop.
                        #[expect(forgetting_references)]
                        _ => {
                            mem::forget(scope);
                            Ok(())
                        }
                    }
                })
            }));
            assert_eq!(ended.map_or("panic", |result| result.map_or("fail", |()| "forget")), ending);
            assert_eq!(other.clone_dtoh(&values)?, SUMS, "{ending}");
        }
        Ok(comm.synchronize()?)
    });
}

#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn cudarc_slice_is_dropped_right_after_the_call(#[values("nccl", "shm")] backend: &str) {
    on_two_ranks(backend, |comm, context| {
        let (stream, owner) = (context.new_stream()?, context.new_stream()?);
        let (input, mut output) = (parts(comm, &owner)?, stream.alloc_zeros::<i32>(4)?);
        pause(&stream)?;
        on_stream(&stream, |scope| {
            comm.all_reduce(Io::from_bufs(scope.buf(&input)?, scope.buf_mut(&mut output)?), Sum)
        })?;
        // A second reader takes the call's place in cudarc's records.
        let _copy = owner.clone_dtod(&input)?;
        drop(input);
        comm.synchronize()?;
        assert_eq!(stream.clone_dtoh(&output)?, SUMS);
        Ok(())
    });
}

#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn cudarc_stream_is_dropped_right_after_the_call(#[values("nccl", "shm")] backend: &str) {
    on_two_ranks(backend, |comm, context| {
        let mut values = parts(comm, &context.default_stream())?;
        let stream = context.new_stream()?;
        pause(&stream)?;
        on_stream(&stream, |scope| comm.all_reduce(scope.buf_mut(&mut values)?.into(), Sum))?;
        drop(stream);
        assert_eq!(context.default_stream().clone_dtoh(&values)?, SUMS);
        Ok(comm.synchronize()?)
    });
}

#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn cudarc_default_stream_keeps_its_order_and_its_device(#[values("nccl", "shm")] backend: &str) {
    on_two_ranks(backend, |comm, context| {
        let stream = context.default_stream();
        pause(&stream)?;
        let mut values = parts(comm, &stream)?;
        on_stream(&stream, |scope| comm.all_reduce(scope.buf_mut(&mut values)?.into(), Sum))?;
        assert_eq!(stream.clone_dtoh(&values)?, SUMS);
        comm.synchronize()?;
        comm.barrier()?;

        // The communicator would take a null handle for its own device's stream.
        let stream = CudaContext::new(1 - comm.rank())?.default_stream();
        let mut values = parts(comm, &stream)?;
        let mut apart = comm.split(Some(comm.rank() as u32), 0)?.unwrap();
        let refused = on_stream(&stream, |scope| apart.all_reduce(scope.buf_mut(&mut values)?.into(), Sum));
        assert!(refused.unwrap_err().to_string().contains("stream"));
        Ok(())
    });
}

#[rstest]
#[ignore = "needs GPUs or the stand-ins"]
fn cudarc_slice_of_another_context_is_refused(#[values("nccl", "shm")] backend: &str) {
    on_two_ranks(backend, |comm, context| {
        let stream = context.new_stream()?;
        for device in [0, 1] {
            let mut foreign = parts(comm, &CudaContext::new(device)?.default_stream())?;
            let reading = on_stream(&stream, |scope| scope.buf(&foreign).map(drop));
            let writing = on_stream(&stream, |scope| scope.buf_mut(&mut foreign).map(drop));
            for error in [reading.unwrap_err(), writing.unwrap_err()] {
                assert_eq!(error.kind(), ErrorKind::InvalidArgument);
                assert!(error.to_string().contains(&format!("another CudaContext, on device {device}")), "{error}");
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs GPUs or the stand-ins"]
fn cudarc_errors_of_ordering_are_reported() {
    on_two_ranks("nccl", |comm, context| {
        // While an error is left in its context, cudarc skips the next wait.
        let inject_error = || context.record_err::<()>(Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)));
        let (stream, owner) = (context.new_stream()?, context.new_stream()?);
        let mut values = parts(comm, &owner)?;
        inject_error();
        let before = on_stream(&stream, |scope| Ok(scope.buf(&values).map(drop)))?;

        pause(&stream)?;
        let after = on_stream(&stream, |scope| {
            comm.all_reduce(scope.buf_mut(&mut values)?.into(), Sum).map(|()| inject_error())
        });
        for error in [before.unwrap_err(), after.unwrap_err()] {
            assert!(error.kind() == ErrorKind::Backend && error.to_string().contains("OUT_OF_MEMORY"), "{error}");
        }
        assert_eq!(owner.clone_dtoh(&values)?, SUMS);
        Ok(comm.synchronize()?)
    });
}
