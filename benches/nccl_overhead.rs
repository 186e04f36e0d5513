//! The host time that anyccl adds to an NCCL call: the same all_reduce, enqueued directly and through the library.
//!
//! Start it with `anyccl run`, or alone as one rank. `tests/gpu.sh` does both.

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::time::{Duration, Instant};

use anyccl::{BufMut, Config, DeviceBuffer, Io, ReduceOp, Stream};
use libloading::Library;

type Handle = *mut c_void;
type AllReduce = unsafe extern "C" fn(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> c_int;

#[repr(C)]
struct UniqueId([u8; 128]);

const COUNT: usize = 256;
/// Few enough that the stream's queue never fills, which would time the device instead.
const CALLS: usize = 100;
const BATCHES: usize = 200;
/// Ranks that share a GPU take turns on it, and then get through far fewer batches.
const AT_MOST: Duration = Duration::from_secs(20);

fn main() -> Result<(), Box<dyn Error>> {
    let config = Config::builder().backend("nccl").build()?;
    let (mut comm, stream) = (anyccl::connect(&config)?, Stream::new(&config)?);
    let mut values = DeviceBuffer::<f32>::zeroed(&stream, COUNT)?;
    let (address, raw_stream) = (values.buf_mut(..)?.as_mut_ptr(), stream.place().stream());
    let (mut context, mut direct, mut id) = (ptr::null_mut(), ptr::null_mut(), UniqueId([0; 128]));

    // SAFETY: both libraries are loaded already, and each function is called as its header declares it.
    let (all_reduce, wait, _libraries) = unsafe {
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
        (*nccl.get::<AllReduce>("ncclAllReduce")?, wait, (cuda, nccl))
    };

    let (mut times, began) = ([Vec::new(), Vec::new()], Instant::now());
    for batch in 0..2 * BATCHES {
        let mut is_over = [u8::from(batch >= 10 && began.elapsed() > AT_MOST)];
        comm.all_reduce(Io::in_place(&mut is_over), ReduceOp::Max)?;
        if is_over == [1] {
            break;
        }
        let start = Instant::now();
        for _ in 0..CALLS {
            match batch % 2 {
                // SAFETY: the buffer outlives the wait below. 7 and 0 are ncclFloat32 and ncclSum.
                0 => assert_eq!(unsafe { all_reduce(address, address, COUNT, 7, 0, direct, raw_stream) }, 0),
                _ => comm.all_reduce(values.buf_mut(..)?.into(), ReduceOp::Sum)?,
            }
        }
        times[batch % 2].push(start.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
        comm.synchronize()?;
        // SAFETY: the stream is alive.
        assert_eq!(unsafe { wait(raw_stream) }, 0);
    }
    let [direct, ours] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    if comm.rank() == 0 {
        println!("{} ranks: direct {direct:.2} us, anyccl {ours:.2} us, added {:.2} us", comm.size(), ours - direct);
    }
    Ok(comm.barrier()?)
}
