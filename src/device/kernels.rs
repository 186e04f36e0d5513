//! The reduction kernels of `fold.cu`, compiled for the device in use.

use std::ffi::{CString, c_uint};
use std::ptr;
use std::sync::{Arc, Mutex};

use super::runtime::VendorApi;
use super::sys::{CudaOnly, Function, Module};
use super::{Current, Device, StreamHandle, nvrtc};
use crate::bootstrap::config::Config;
use crate::comm::blocks::Span;
use crate::platform::kernels::Terms;
use crate::platform::sync::lock;
use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::{OrFail, Result, error};

const SOURCE: &str = include_str!("fold.cu");
const THREADS: usize = 256;
const MAX_BLOCKS: usize = 4096;

/// Mirrors `Arguments` in `fold.cu`.
#[repr(C)]
struct Arguments {
    to: *mut u8,
    own: *const u8,
    others: *const u8,
    stride: u64,
    count: u64,
    own_position: c_uint,
    terms: c_uint,
    divisor: c_uint,
    op: c_uint,
}

impl Arguments {
    fn new(to: Span, terms: Terms, dtype: DType, op: ReduceOp, divisor: usize) -> Self {
        Self {
            to: to.ptr,
            own: terms.own,
            others: terms.others,
            stride: terms.stride as u64,
            count: (to.len / dtype.size()) as u64,
            own_position: terms.own_position as c_uint,
            terms: terms.count as c_uint,
            divisor: divisor as c_uint,
            // These are the numbers of `Op` in `fold.cu`.
            op: match op {
                ReduceOp::Sum => 0,
                ReduceOp::Prod => 1,
                ReduceOp::Min => 2,
                ReduceOp::Max => 3,
                ReduceOp::Avg => 4,
                ReduceOp::BitAnd => 5,
                ReduceOp::BitOr => 6,
                ReduceOp::BitXor => 7,
            },
        }
    }
}

pub(crate) struct Kernels {
    device: Arc<Device>,
    api: CudaOnly,
    module: Module,
    /// The kernel for each element type, in the order of `DType`.
    functions: Vec<Function>,
}

/// Compiles the kernels, once for each architecture, since that takes a second or so. The result is machine code,
/// because PTX from a new NVRTC does not load on an old driver.
fn machine_code(config: &Config, architecture: String) -> Result<Vec<u8>> {
    static COMPILED: Mutex<Vec<(String, Vec<u8>)>> = Mutex::new(Vec::new());
    let mut compiled = lock(&COMPILED);
    if let Some((_, code)) = compiled.iter().find(|(known, _)| *known == architecture) {
        return Ok(code.clone());
    }
    let code = nvrtc::compile(config, SOURCE, &architecture)?;
    compiled.push((architecture, code.clone()));
    Ok(code)
}

impl Kernels {
    pub fn load(device: &Arc<Device>, config: &Config) -> Result<Self> {
        let (&VendorApi::Cuda(api), Some([major, minor])) = (&device.runtime.vendor_api, device.compute_capability()?)
        else {
            return Err(error!(Unavailable, "the kernels are for CUDA only"));
        };
        let (current, mut module) = (device.enter()?, Module::default());
        let code = machine_code(config, format!("sm_{major}{minor}"))?;
        // SAFETY: the image is whole, and is copied by the call.
        current.call("load the kernels", |_| unsafe { (api.load_module)(&mut module, code.as_ptr().cast()) })?;
        let mut kernels =
            Self { device: Arc::clone(device), api, module, functions: vec![Function::default(); DType::ALL.len()] };
        for (function, dtype) in kernels.functions.iter_mut().zip(DType::ALL) {
            let name = CString::new(format!("fold_{dtype}")).or_fail("name a kernel")?;
            // SAFETY: the module is loaded, and the name is terminated.
            current.call("find a kernel", |_| unsafe { (api.function)(function, module, name.as_ptr()) })?;
        }
        Ok(kernels)
    }

    /// Enqueues a fold of the terms into `to`.
    ///
    /// # Safety
    /// As for [`Reduction::fold`](crate::platform::kernels::Reduction::fold), in this device's memory, until the stream has run it.
    pub unsafe fn fold(
        &self,
        (current, stream): (&Current<'_>, StreamHandle),
        to: Span,
        terms: Terms,
        (dtype, op): (DType, ReduceOp),
        divisor: usize,
    ) -> Result<()> {
        let mut arguments = Arguments::new(to, terms, dtype, op, divisor);
        let blocks = (arguments.count as usize).div_ceil(THREADS).min(MAX_BLOCKS) as c_uint;
        let (function, mut parameters) = (self.functions[dtype as usize], [(&raw mut arguments).cast()]);
        // SAFETY: the kernel takes one `Arguments`, which the launch copies. The caller promises that the memory is
        // valid.
        current.call_unless_empty(to, "launch a kernel", |_| unsafe {
            (self.api.launch)(
                function,
                blocks,
                1,
                1,
                THREADS as c_uint,
                1,
                1,
                0,
                stream,
                parameters.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and its owner has waited for its launches.
        let _ = self.device.enter().map(|_current| unsafe { (self.api.unload_module)(self.module) });
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::process::Command;

    use super::*;
    use crate::device::{DeviceBuffer, Stream};
    use crate::platform::kernels::{Reduction, Stores};
    use crate::platform::os::dynamic::LibraryHandle;

    fn succeed(command: &mut Command) {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    /// Returns pseudo-random bits, which as floats include NaNs, infinities and subnormals.
    fn noise(words: usize) -> Vec<u64> {
        let half = |at: u64, which| u64::from(crate::types::signature::checksum([at, which]));
        (0..words as u64).map(|at| half(at, 1) << 32 | half(at, 2)).collect()
    }

    #[test]
    #[ignore = "needs prepare_third_party.sh"]
    fn nvrtc_compiles_them_and_ptxas_assembles_them() {
        let (cuda, folder) =
            (Path::new(env!("CARGO_MANIFEST_DIR")).join("third_party/cuda/nvidia"), tempfile::tempdir().unwrap());
        let config = Config::builder().set("nvrtc_library", cuda.join("cuda_nvrtc/lib").display()).build().unwrap();
        for architecture in [70, 90] {
            let ptx = nvrtc::compile(&config, SOURCE, &format!("compute_{architecture}")).unwrap();
            let ptx = String::from_utf8(ptx).unwrap().replace('\0', "");
            assert!(DType::ALL.iter().all(|dtype| ptx.contains(&format!(".entry fold_{dtype}("))));
            assert!(
                !ptx.contains("fma.") && !ptx.contains(".ftz") && !ptx.contains(".approx"),
                "rounding would differ"
            );
            assert!(ptx.contains(&format!("fold_f32_param_0[{}]", size_of::<Arguments>())));
            std::fs::write(folder.path().join("fold.ptx"), ptx).unwrap();
            let mut ptxas = Command::new(cuda.join("cuda_nvcc/bin/ptxas"));
            succeed(ptxas.current_dir(&folder).args([&format!("-arch=sm_{architecture}"), "fold.ptx"]));
        }
        assert!(nvrtc::compile(&config, "not C++", "sm_90").unwrap_err().to_string().contains("fold.cu(1)"));
    }

    /// The CUDA 13 wheel has no RUNPATH by which NVRTC could find its builtins. The test runs itself again in a new
    /// process, so that no other NVRTC is loaded.
    #[test]
    #[ignore = "needs prepare_third_party.sh"]
    fn the_nvrtc_wheel_of_cuda_13_compiles_them() {
        const IS_ALONE: &str = "SUITE_IS_ALONE";
        if std::env::var_os(IS_ALONE).is_none() {
            let mut again = Command::new(std::env::current_exe().unwrap());
            again.args(["--ignored", "--nocapture", "--exact", std::thread::current().name().unwrap()]);
            return succeed(again.env(IS_ALONE, "1").env_remove("LD_LIBRARY_PATH"));
        }
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("third_party/nvrtc-13/nvidia/cu13/lib");
        let config = Config::builder().set("nvrtc_library", folder.display()).build().unwrap();
        assert!(nvrtc::compile(&config, SOURCE, "sm_90").unwrap().starts_with(b"\x7fELF"));
    }

    #[test]
    #[ignore = "needs g++"]
    fn on_the_host_they_give_the_bits_of_the_host_kernels() {
        let folder = tempfile::tempdir().unwrap();
        let (library, source) = (folder.path().join("fold.so"), "tests/stand_ins/kernels_on_host.cc");
        succeed(
            Command::new("g++")
                .current_dir(env!("CARGO_MANIFEST_DIR"))
                .args(["-O1", "-shared", "-fPIC", source, "-o"])
                .arg(&library),
        );
        let library = LibraryHandle::open(&library).unwrap();
        const BYTES: usize = 1 << 17;
        let input = noise(3 * BYTES / 8);
        let others = input.as_ptr().cast::<u8>();
        let terms = Terms { own: others, own_position: 2, others: others.wrapping_add(BYTES), stride: BYTES, count: 3 };
        for &dtype in DType::ALL {
            for &op in ReduceOp::ALL.iter().filter(|op| op.accepts(dtype)) {
                let (mut got, mut expected) = (vec![0u64; BYTES / 8], vec![0u64; BYTES / 8]);
                let sources: Vec<_> = (0..3).map(|term| terms.get(term)).collect();
                // SAFETY: the kernel has this type, and all five ranges are `BYTES` long.
                unsafe {
                    let kernel: unsafe extern "C" fn(Arguments) =
                        std::mem::transmute(library.symbol(&format!("fold_{dtype}")).unwrap());
                    kernel(Arguments::new(Span { ptr: got.as_mut_ptr().cast(), len: BYTES }, terms, dtype, op, 3));
                    Reduction::new(dtype, op).fold(expected.as_mut_ptr().cast(), &sources, BYTES, 3, Stores::Cached);
                }
                assert!(got == expected, "{op} of {dtype}");
            }
        }
    }

    #[test]
    #[ignore = "needs a GPU or the stand-ins"]
    fn on_a_device_they_give_the_bits_of_the_host_kernels() {
        let config = Config::builder().set("device", "cuda:0").build().unwrap();
        let (device, stream) = (Device::open(&config).unwrap(), Stream::new(&config).unwrap());
        let (kernels, current) = (Kernels::load(&device, &config).unwrap(), device.enter().unwrap());
        let on = (&current, StreamHandle(stream.place().stream()));
        // Each case has the elements, the terms, the position of the own term, and whether the result replaces that
        // term. The case that is chained on has more elements than the grid has threads.
        let cases = [(0, 2, 0, false), (1, 1, 0, false), (50_001, 2, 1, true), (50_001, 7, 3, false)];
        for (count, ranks, own_position, in_place) in cases.into_iter().chain([(MAX_BLOCKS * THREADS + 9, 2, 0, true)])
        {
            for &dtype in DType::ALL {
                // One allocation has the terms, then the own term, then the result, each with a gap behind it. All of it
                // is compared, which shows a write outside the result.
                let len = count * dtype.size();
                let stride = len.next_multiple_of(8) + 64;
                let before = noise((ranks + 2) * stride / 8);
                let lay_out = |start: *mut u8| {
                    let slot = |index: usize| start.wrapping_add(index * stride);
                    let terms = Terms { own: slot(ranks), own_position, others: start, stride, count: ranks };
                    (Span { ptr: slot(if in_place { ranks } else { ranks + 1 }), len }, terms)
                };
                for &op in ReduceOp::ALL.iter().filter(|op| op.accepts(dtype)) {
                    let mut memory = DeviceBuffer::from_slice(&stream, &before).unwrap();
                    let (to, terms) = lay_out(memory.buf_mut(..).unwrap().as_mut_ptr().cast());
                    // SAFETY: every range is in `memory`, which waits for the stream before it is read or freed.
                    unsafe { kernels.fold(on, to, terms, (dtype, op), ranks) }.unwrap();

                    let mut expected = before.clone();
                    let (to, _) = lay_out(expected.as_mut_ptr().cast());
                    let (_, terms) = lay_out(before.as_ptr().cast_mut().cast());
                    let sources: Vec<_> = (0..ranks).map(|term| terms.get(term)).collect();
                    // SAFETY: the result is in `expected` and the sources are in `before`, all aligned and `len` long.
                    unsafe { Reduction::new(dtype, op).fold(to.ptr, &sources, len, ranks, Stores::Cached) };

                    let got = memory.to_vec().unwrap();
                    if let Some(word) = got.iter().zip(&expected).position(|(got, expected)| got != expected) {
                        let (got, expected) = (got[word], expected[word]);
                        panic!("{op} of {ranks} x {count} {dtype}: word {word} is {got:016x}, not {expected:016x}");
                    }
                }
            }
        }
    }
}
