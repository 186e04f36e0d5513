//! Compiles CUDA source at run time.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use super::runtime::CUDA_HOMES;
use crate::bootstrap::config::Config;
use crate::platform::library::table::{codes, function_table, handles};
use crate::platform::library::{self, LibrarySpec};
use crate::types::error::{OrFail, Result, error};

const NVRTC: LibrarySpec = LibrarySpec {
    title: "NVRTC",
    setting: "nvrtc_library",
    files: &[
        "libnvrtc.so.12",
        "libnvrtc.so.13",
        "libnvrtc.so.11.2",
        "libnvrtc.so",
        "nvrtc64_120_0.dll",
        "nvrtc64_130_0.dll",
        "nvrtc64_112_0.dll",
    ],
    pip_folders: &[
        "nvidia/cuda_nvrtc/lib",
        "nvidia/cu13/lib",
        "nvidia/cuda_nvrtc/bin",
        "nvidia/cu13/bin/x86_64",
        "torch/lib",
    ],
    homes: CUDA_HOMES,
    remedy: "pip install nvidia-cuda-nvrtc-cu12",
};

handles!(Program);
codes!(Outcome(c_int) { SUCCESS = 0, ["NVRTC_SUCCESS"]; });

function_table! {
    struct Nvrtc {
        create: ["nvrtcCreateProgram"] fn(*mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> Outcome;
        destroy: ["nvrtcDestroyProgram"] fn(*mut Program) -> Outcome;
        compile: ["nvrtcCompileProgram"] fn(Program, c_int, *const *const c_char) -> Outcome;
        log_size: ["nvrtcGetProgramLogSize"] fn(Program, *mut usize) -> Outcome;
        log: ["nvrtcGetProgramLog"] fn(Program, *mut c_char) -> Outcome;
        ptx_size: ["nvrtcGetPTXSize"] fn(Program, *mut usize) -> Outcome;
        ptx: ["nvrtcGetPTX"] fn(Program, *mut c_char) -> Outcome;
        cubin_size: ["nvrtcGetCUBINSize"] fn(Program, *mut usize) -> Outcome;
        cubin: ["nvrtcGetCUBIN"] fn(Program, *mut c_char) -> Outcome;
        describe: ["nvrtcGetErrorString"] fn(Outcome) -> *const c_char;
    }
}

/// Compiles `source`: to machine code for an architecture like `sm_90`, and to PTX for one like `compute_90`.
pub(super) fn compile(config: &Config, source: &str, architecture: &str) -> Result<Vec<u8>> {
    let (library, api) = NVRTC.load(&config.libraries, Nvrtc::load)?;
    // NVRTC loads its builtins by their bare file name, and neither the DLL nor CUDA 13's wheel looks in its own
    // folder.
    library.load_neighbours(&format!("{}nvrtc-builtins", std::env::consts::DLL_PREFIX));
    let text = |text: String| CString::new(text).or_fail("compile the kernels");
    let (source, target) = (text(source.into())?, text(format!("--gpu-architecture={architecture}"))?);
    // A fused multiply-add would round differently from the host.
    let (options, mut program) = ([target.as_ptr(), c"--fmad=false".as_ptr()], Program::default());
    // SAFETY: all strings are terminated and outlive the calls, and each output is as long as NVRTC said it needs.
    unsafe {
        let mut outcome = (api.create)(&mut program, source.as_ptr(), c"fold.cu".as_ptr(), 0, ptr::null(), ptr::null());
        if outcome == Outcome::SUCCESS {
            outcome = (api.compile)(program, options.len() as c_int, options.as_ptr());
        }
        let (size, get) = match outcome {
            Outcome::SUCCESS if architecture.starts_with("sm") => (api.cubin_size, api.cubin),
            Outcome::SUCCESS => (api.ptx_size, api.ptx),
            _ => (api.log_size, api.log),
        };
        let mut len = 0;
        size(program, &mut len);
        let mut output = vec![0u8; len + 1];
        get(program, output.as_mut_ptr().cast());
        (api.destroy)(&mut program);
        if outcome != Outcome::SUCCESS {
            let (reason, log) = (library::text((api.describe)(outcome)), library::text(output.as_ptr().cast()));
            return Err(error!(Unavailable, "NVRTC cannot compile the kernels for {architecture}: {reason}: {log}"));
        }
        Ok(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::library::header_check::HeaderCheck;

    #[test]
    #[ignore = "needs g++ and prepare_third_party.sh"]
    fn matches_the_nvrtc_header() {
        let mut check = HeaderCheck::new("#include <nvrtc.h>", &["nvrtc", "NVRTC"]);
        check.alias::<Program>("nvrtcProgram");
        check.alias::<Outcome>("nvrtcResult");
        check.values(Outcome::VALUES);
        check.functions(Nvrtc::DECLARATIONS);
        check.run(&["third_party/cuda/nvidia/cuda_nvrtc/include"], &["nvrtcGetErrorString"]);
    }
}
