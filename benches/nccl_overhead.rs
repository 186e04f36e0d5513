//! Measures the host time that anyccl adds to an NCCL call: the same all_reduce, enqueued directly and through the library.
//! That includes the event by which the watchdog sees the call end, so the time to record an event is given too.
//!
//! Start it with `anyccl run`, or alone as one rank. `tests/gpu.sh` does both.

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyccl::{BufMut, Config, DeviceBuffer, Io, ReduceOp, Stream};
use libloading::Library;

type Handle = *mut c_void;
type AllReduce = unsafe extern "C" fn(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> c_int;
type LaunchHostFunc = unsafe extern "C" fn(Handle, extern "C" fn(Handle), Handle) -> c_int;

#[repr(C)]
struct UniqueId([u8; 128]);

const COUNT: usize = 256;
/// The calls in a batch. They are few enough that the stream's queue never fills, which would time the device instead.
const CALLS: usize = 100;
const BATCHES: usize = 200;
/// The run stops early after this long, because ranks that share a GPU take turns on it and are far slower.
const TIME_LIMIT: Duration = Duration::from_secs(20);

/// Blocks the stream while calls are enqueued, so that running them does not compete with enqueueing for the processor.
static GATE: Mutex<()> = Mutex::new(());

extern "C" fn pass_gate(_: Handle) {
    drop(GATE.lock());
}

fn main() -> Result<(), Box<dyn Error>> {
    let config = Config::builder().backend("nccl").build()?;
    let (mut comm, stream) = (anyccl::connect(&config)?, Stream::new(&config)?);
    let mut values = DeviceBuffer::<f32>::zeroed(&stream, COUNT)?;
    let (address, raw_stream) = (values.buf_mut(..)?.as_mut_ptr(), stream.place().stream());
    let (mut context, mut direct, mut id) = (ptr::null_mut(), ptr::null_mut(), UniqueId([0; 128]));
    let mut events = [ptr::null_mut(); CALLS];

    // SAFETY: both libraries are loaded already, and each function is called as its header declares it.
    let (all_reduce, wait, launch, record, _libraries) = unsafe {
        let (cuda, nccl) = (Library::new("libcuda.so.1")?, Library::new("libnccl.so.2")?);
        // As in any CUDA program, the device stays current.
        assert_eq!(
            cuda.get::<unsafe extern "C" fn(Handle, *mut Handle) -> c_int>("cuStreamGetCtx")?(raw_stream, &mut context),
            0
        );
        assert_eq!(cuda.get::<unsafe extern "C" fn(Handle) -> c_int>("cuCtxSetCurrent")?(context), 0);
        if comm.rank() == 0 {
            assert_eq!(nccl.get::<unsafe extern "C" fn(*mut UniqueId) -> c_int>("ncclGetUniqueId")?(&mut id), 0);
        }
        comm.broadcast(BufMut::new(&mut id.0), 0)?;
        let init =
            nccl.get::<unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int>("ncclCommInitRank")?;
        assert_eq!(init(&mut direct, comm.size() as c_int, id, comm.rank() as c_int), 0);
        let wait = *cuda.get::<unsafe extern "C" fn(Handle) -> c_int>("cuStreamSynchronize")?;
        let launch = *cuda.get::<LaunchHostFunc>("cuLaunchHostFunc")?;
        let create = cuda.get::<unsafe extern "C" fn(*mut Handle, c_int) -> c_int>("cuEventCreate")?;
        // 2 is CU_EVENT_DISABLE_TIMING.
        events.iter_mut().for_each(|event| assert_eq!(create(event, 2), 0));
        let record = *cuda.get::<unsafe extern "C" fn(Handle, Handle) -> c_int>("cuEventRecord")?;
        (*nccl.get::<AllReduce>("ncclAllReduce")?, wait, launch, record, (cuda, nccl))
    };

    let (mut times, began) = ([const { Vec::new() }; 3], Instant::now());
    for batch in 0..3 * BATCHES {
        let mut is_over = [u8::from(batch >= 10 && began.elapsed() > TIME_LIMIT)];
        comm.all_reduce(Io::in_place(&mut is_over), ReduceOp::Max)?;
        if is_over == [1] {
            break;
        }
        // The first calls connect the ranks, which may need the device.
        let gate = (batch >= 3).then(|| GATE.lock());
        // SAFETY: the stream is alive, and the function makes no call of the driver.
        assert_eq!(unsafe { launch(raw_stream, pass_gate, ptr::null_mut()) }, 0);
        let start = Instant::now();
        for event in events {
            // SAFETY: the buffer outlives the wait below. 7 and 0 are ncclFloat32 and ncclSum.
            let call = || unsafe { all_reduce(address, address, COUNT, 7, 0, direct, raw_stream) };
            match batch % 3 {
                0 => assert_eq!(call(), 0),
                // SAFETY: the event and the stream are alive.
                1 => assert_eq!((call(), unsafe { record(event, raw_stream) }), (0, 0)),
                _ => comm.all_reduce(values.buf_mut(..)?.into(), ReduceOp::Sum)?,
            }
        }
        times[batch % 3].push(start.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
        drop(gate);
        comm.synchronize()?;
        // SAFETY: the stream is alive.
        assert_eq!(unsafe { wait(raw_stream) }, 0);
    }
    let [direct, with_event, ours] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    if comm.rank() == 0 {
        let (ranks, added, event) = (comm.size(), ours - direct, with_event - direct);
        println!(
            "{ranks} ranks: direct {direct:.2} us, anyccl {ours:.2} us, added {added:.2} us; an event takes {event:.2} us"
        );
    }
    Ok(comm.barrier()?)
}
