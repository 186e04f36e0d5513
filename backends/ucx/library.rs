//! Loads UCX, and undoes the changes that loading makes to the process's signal handling and output.

use std::ffi::c_uint;
use std::sync::Mutex;

use super::log;
use crate::backends::sys::ucp::{Ucp, Version};
use crate::bootstrap::config::Config;
use crate::platform::library::{Library, LibrarySpec};
use crate::platform::os::process;
use crate::platform::sync::lock;
use crate::types::error::{OrFail, Result, error};

const UCX: LibrarySpec = LibrarySpec {
    title: "UCX",
    setting: "ucx_library",
    files: &["libucp.so.0", "libucp.so"],
    pip_folders: &["libucx/lib"],
    homes: (&["UCX_HOME", "HPCX_UCX_DIR"], ""),
    remedy: "pip install libucx-cu12, or install your system's UCX",
};
/// Earlier releases ignore the settings by which UCX survives a peer's death and an outage. Before 1.16, a failed
/// receive also ends without taking its buffer away from the sender's network card.
pub(super) const OLDEST: [c_uint; 2] = [1, 17];

fn accept(library: &Library) -> std::result::Result<(Ucp, String), String> {
    let mut version = [0; 3];
    let [major, minor, patch] = &mut version;
    // SAFETY: `ucp_get_version` writes three integers.
    unsafe { (Version::load(library)?.get)(major, minor, patch) };
    let name = version.map(|part| part.to_string()).join(".");
    let api = Ucp::load(library).map_err(|lack| format!("is version {name} and {lack}"))?;
    // If the program loaded UCX itself, its handlers and its logs are the program's choice.
    if !library.was_loaded {
        // SAFETY: the first call only puts back the handlers that loading replaced. The log handler lives as long as
        // the process.
        unsafe {
            (api.restore_signals)();
            (api.push_log_handler)(log::handle);
        }
    }
    if version[..2] < OLDEST[..] {
        let [major, minor] = OLDEST;
        return Err(format!(
            "is version {name}, older than {major}.{minor}, and may abort the process when a peer fails"
        ));
    }
    Ok((api, format!("UCX {name} at {}", library.path.display())))
}

/// Returns UCX's functions, and a description with the library's version and path.
pub(super) fn load(config: &Config) -> Result<(Ucp, String)> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = lock(&ONE_AT_A_TIME);
    // UCX is loaded on a thread of its own, because loading also replaces the thread's signal stack.
    let config = config.clone();
    let loader = process::spawn_without_signals("anyccl-load", move || {
        UCX.load(&config.libraries, accept).map(|(_, loaded)| loaded)
    });
    loader.or_fail("start a thread")?.join().map_err(|_| error!(Backend, "loading UCX panicked"))?
}
