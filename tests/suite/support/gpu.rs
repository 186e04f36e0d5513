//! Starts ranks with a GPU each, real or stand-in, and calls the driver as a framework would.

use std::ffi::{c_int, c_void};
use std::{env, ptr};

use anyccl::{Communicator, Config, DeviceBuffer, Element, Place, Stream};

use super::processes::{self, Job};
use super::scenario::Home;

#[cfg(target_os = "linux")]
pub fn in_repository(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Starts the ranks, and sets the device of each. Its index differs from the rank, to catch code that confuses the two.
/// Ranks share devices if there are too few.
pub fn start(mut job: Job, setup: &str, ranks: usize) -> Job {
    (0..ranks).for_each(|rank| start_rank(&mut job, setup, (rank, ranks)));
    job
}

pub fn start_rank(job: &mut Job, setup: &str, (rank, ranks): (usize, usize)) {
    let gpus = env::var("SUITE_GPUS").map_or(16, |count| count.parse().unwrap());
    let vendor = if is_cuda(setup) { "cuda" } else { "rocm" };
    job.set("ANYCCL_DEVICE", format!("{vendor}:{}", (rank + 1) % gpus));
    if ranks > gpus {
        job.set("NCCL_HOSTID", format!("rank-{rank}"));
    }
    job.start_rank(rank);
}

pub fn job(setup: &str, ranks: usize) -> Job {
    start(Job::new(setup, ranks), setup, ranks)
}

fn is_cuda(setup: &str) -> bool {
    !setup.contains("rocm") && !setup.contains("rccl")
}

/// Calls a function of a library that is loaded already. All the functions that the tests call take word-sized
/// arguments, and ignore any extra.
fn call_in(library: &str, name: &str, [a, b, c, d]: [usize; 4]) -> c_int {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> c_int;
    // SAFETY: the library is loaded already, and each caller passes what its function takes.
    unsafe { libloading::Library::new(library).unwrap().get::<Function>(name).unwrap()(a, b, c, d) }
}

/// What the stand-in NCCL and RCCL count, in the order of their `stand_in_count`.
#[cfg(target_os = "linux")]
pub enum Count {
    Launches,
    Threads,
    Splits,
    Premultiplied,
}

pub struct Gpu {
    pub stream: Stream,
    is_cuda: bool,
    held: Vec<DeviceBuffer<u64>>,
}

pub fn connect(setup: &str) -> (Box<dyn Communicator>, Gpu) {
    (processes::connect(), Gpu::new(setup, &processes::config()))
}

impl Gpu {
    pub fn new(setup: &str, config: &Config) -> Self {
        Self { stream: Stream::new(config).unwrap(), is_cuda: is_cuda(setup), held: Vec::new() }
    }

    pub fn buffer<T: Element>(&self, elements: &[T]) -> DeviceBuffer<T> {
        DeviceBuffer::from_slice(&self.stream, elements).unwrap()
    }

    fn raw_stream(&self) -> usize {
        self.stream.place().stream().addr()
    }

    /// The place of this kind of device memory on the stream whose raw handle is `stream`.
    #[cfg(target_os = "linux")]
    pub fn place_on(&self, stream: usize) -> Place {
        [Place::rocm, Place::cuda][usize::from(self.is_cuda)](ptr::without_provenance_mut(stream))
    }

    /// Calls a function of the CUDA driver, or its namesake in HIP, as a framework would.
    pub fn call(&self, name: &str, arguments: [usize; 4]) -> c_int {
        match self.is_cuda {
            true => call_in(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }, name, arguments),
            false => call_in(
                "libamdhip64.so",
                &format!("hip{}", name.trim_end_matches("_v2").trim_start_matches("cu")),
                arguments,
            ),
        }
    }

    /// How often the stand-in NCCL or RCCL has done `what` in this process.
    #[cfg(target_os = "linux")]
    pub fn count(&self, what: Count) -> c_int {
        call_in(if self.is_cuda { "libnccl.so.2" } else { "librccl.so.1" }, "stand_in_count", [what as usize, 0, 0, 0])
    }

    /// Leaves the stream's device current on this thread.
    pub fn make_current(&self) -> usize {
        if !self.is_cuda {
            let index = processes::config().device_index(0).unwrap();
            assert_eq!(self.call("SetDevice", [index, 0, 0, 0]), 0);
            return index;
        }
        let mut context = 0usize;
        assert_eq!(self.call("cuStreamGetCtx", [self.raw_stream(), (&raw mut context).expose_provenance(), 0, 0]), 0);
        assert_eq!(self.call("cuCtxSetCurrent", [context, 0, 0, 0]), 0);
        context
    }

    /// Enqueues a write of `byte` over the whole buffer.
    pub fn fill(&self, buffer: &mut DeviceBuffer<u8>, byte: u8) {
        self.make_current();
        let address = buffer.buf_mut(..).unwrap().as_mut_ptr().addr();
        assert_eq!(self.call("cuMemsetD8Async", [address, byte.into(), buffer.len(), self.raw_stream()]), 0);
    }

    /// As [`fill`](Self::fill), but after a pause of 300 ms on the stream.
    pub fn fill_late(&self, buffer: &mut DeviceBuffer<u8>, byte: u8) {
        extern "C" fn pause(_: *mut c_void) {
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
        self.make_current();
        assert_eq!(self.call("cuLaunchHostFunc", [self.raw_stream(), pause as extern "C" fn(_) as usize, 0, 0]), 0);
        self.fill(buffer, byte);
    }

    /// Captures what `body` enqueues, in the strictest mode, and returns a function that replays it.
    pub fn capture(&self, body: impl FnOnce()) -> Box<dyn Fn() + '_> {
        let (mut graph, mut instance) = (0usize, 0usize);
        self.make_current();
        assert_eq!(self.call("cuStreamBeginCapture_v2", [self.raw_stream(), 0, 0, 0]), 0);
        body();
        assert_eq!(
            self.call("cuStreamEndCapture", [self.raw_stream(), ptr::from_mut(&mut graph).expose_provenance(), 0, 0]),
            0
        );
        assert_eq!(
            self.call("cuGraphInstantiateWithFlags", [ptr::from_mut(&mut instance).expose_provenance(), graph, 0, 0]),
            0
        );
        assert_eq!(self.call("cuGraphDestroy", [graph, 0, 0, 0]), 0);
        let instance = Graph(self, instance);
        Box::new(move || instance.launch())
    }
}

struct Graph<'a>(&'a Gpu, usize);

impl Graph<'_> {
    fn launch(&self) {
        assert_eq!(self.0.call("cuGraphLaunch", [self.1, self.0.raw_stream(), 0, 0]), 0);
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        self.0.call("cuGraphExecDestroy", [self.1, 0, 0, 0]);
    }
}

impl Home for Gpu {
    fn upload(&mut self, words: &[u64]) -> (*mut u8, Place) {
        self.held.push(self.buffer(words));
        (self.held.last_mut().unwrap().buf_mut(..).unwrap().as_mut_ptr().cast(), self.stream.place())
    }

    fn download(&mut self) -> Vec<Vec<u64>> {
        self.held.drain(..).map(|buffer| buffer.to_vec().unwrap()).collect()
    }
}
