//! The process that the library is a guest in.

use std::io;
use std::os::windows::io::AsRawHandle;
use std::thread::{Builder, JoinHandle};

use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, PROCESSENTRY32W, Process32FirstW, Process32NextW, TH32CS_SNAPPROCESS,
};

use super::win32::own;

/// Ctrl-C comes on a thread of its own, so no other has signals to keep off.
pub(crate) fn spawn_quiet<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(body))
}

pub(crate) fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    start()
}

/// Never runs the hook. Windows kills all other threads before a DLL hears of the exit, whatever locks they hold.
pub(crate) fn at_exit(_: extern "C" fn()) {}

/// The same for the ranks that one `mpiexec` has started on this host: their parent.
pub(crate) fn launcher_id() -> u32 {
    let mut entry = PROCESSENTRY32W { dwSize: size_of::<PROCESSENTRY32W>() as u32, ..Default::default() };
    // SAFETY: the handle is new, and the entry has its size filled in.
    unsafe {
        let Ok(processes) = own(CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0)) else { return 0 };
        let mut is_filled = Process32FirstW(processes.as_raw_handle(), &mut entry) != 0;
        while is_filled && entry.th32ProcessID != std::process::id() {
            is_filled = Process32NextW(processes.as_raw_handle(), &mut entry) != 0;
        }
        if is_filled { entry.th32ParentProcessID } else { 0 }
    }
}
