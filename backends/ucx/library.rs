//! Loads UCX, and undoes what it does to the process on the way in.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Mutex;
use std::thread;

use crate::backends::sys::ucp::{Choice, Ucp, VaList, Version};
use crate::config::Config;
use crate::error::{OrFail, Result, error};
use crate::library::{Library, Wanted};
use crate::sync::lock;

const UCX: Wanted = Wanted {
    title: "UCX",
    setting: "ucx_library",
    files: &["libucp.so.0", "libucp.so"],
    pip_folders: &["libucx/lib"],
    homes: (&["UCX_HOME", "HPCX_UCX_DIR"], ""),
    remedy: "pip install libucx-cu12, or install your system's UCX",
};
pub(super) type Release = [c_uint; 2];
pub(super) const OLDEST: Release = [1, 13];

unsafe extern "C" {
    fn vsnprintf(text: *mut c_char, room: usize, format: *const c_char, arguments: VaList) -> c_int;
}

/// UCX would print to the program's standard output.
unsafe extern "C" fn log(
    _: *const c_char,
    _: c_uint,
    _: *const c_char,
    level: Choice,
    _: *const c_void,
    format: *const c_char,
    arguments: VaList,
) -> Choice {
    let mut text = [0; 1024];
    // SAFETY: UCX passes a format with its arguments, and the result is cut to fit and terminated.
    let text = unsafe {
        vsnprintf(text.as_mut_ptr(), text.len(), format, arguments);
        CStr::from_ptr(text.as_ptr()).to_string_lossy()
    };
    if level.0 <= Choice::LOG_WARNING.0 {
        tracing::info!("UCX: {text}");
    } else {
        tracing::debug!("UCX: {text}");
    }
    Choice::LOG_HANDLED
}

fn accept(library: &Library) -> std::result::Result<(Ucp, Release, String), String> {
    let mut version = [0; 3];
    let [major, minor, patch] = &mut version;
    // SAFETY: it writes three integers.
    unsafe { (Version::load(library)?.get)(major, minor, patch) };
    let name = version.map(|part| part.to_string()).join(".");
    let api = Ucp::load(library).map_err(|lack| format!("is version {name} and {lack}"))?;
    // If the program loaded UCX itself, its handlers and its logs are the program's choice.
    if !library.was_loaded {
        // SAFETY: the first puts back the handlers that loading replaced, and `log` lives as long as the process.
        unsafe {
            (api.restore_signals)();
            (api.push_log_handler)(log);
        }
    }
    let release = [version[0], version[1]];
    if release < OLDEST {
        return Err(format!("is version {name}, older than {}.{}", OLDEST[0], OLDEST[1]));
    }
    Ok((api, release, format!("UCX {name} at {}", library.path.display())))
}

/// The functions, the release, and the library's version and path.
pub(super) fn load(config: &Config) -> Result<(Ucp, Release, String)> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_AT_A_TIME);
    // On a thread of its own, because loading also replaces the thread's signal stack.
    thread::scope(|scope| {
        let loader =
            thread::Builder::new().spawn_scoped(scope, || UCX.load(config, accept)).or_fail("start a thread")?;
        loader.join().map_err(|_| error!(Backend, "loading UCX panicked"))?.map(|(_, loaded)| loaded)
    })
}
