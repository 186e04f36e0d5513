//! Threads, exit hooks, and what can be learnt about the processes that launched this one.

use std::ffi::OsString;
use std::io;
use std::os::windows::io::AsRawHandle;
use std::sync::OnceLock;
use std::thread::{Builder, JoinHandle};

use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, PROCESSENTRY32W, Process32FirstW, Process32NextW, TH32CS_SNAPPROCESS,
};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleA, GetModuleHandleExW,
    GetProcAddress,
};

use super::win32::own_handle;

/// Starts a thread. Windows delivers Ctrl-C on a thread of its own, so there are no signals to block.
pub(crate) fn spawn_without_signals<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(body))
}

/// Always succeeds, since Windows has no limit on a process's address space.
pub(crate) fn check_room_for_thread(_: usize) -> io::Result<()> {
    Ok(())
}

pub(crate) fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    start()
}

/// Runs `hook` when the program calls the C library's `exit`, as Python does and as a return from `main` does. There
/// can be one hook.
///
/// A DLL's own `atexit` would run it after all other threads have been killed, so this goes to the process's list.
pub(crate) fn at_exit(hook: extern "C" fn()) {
    static HOOK: OnceLock<extern "C" fn()> = OnceLock::new();
    #[link(name = "ntdll")]
    unsafe extern "system" {
        safe fn RtlDllShutdownInProgress() -> u8;
    }
    extern "C" fn unless_too_late() {
        if let Some(hook) = HOOK.get().filter(|_| RtlDllShutdownInProgress() == 0) {
            hook();
            super::fork::shut_down_sockets();
        }
    }
    HOOK.get_or_init(|| hook);
    let pin = GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS;
    // SAFETY: the names end in zeros, both functions take one such callback, and pinning this module keeps it valid.
    unsafe {
        GetModuleHandleExW(pin, unless_too_late as *const u16, &mut std::ptr::null_mut());
        for (library, name) in [(c"ucrtbase.dll", c"_crt_atexit"), (c"msvcrt.dll", c"atexit")] {
            let library = Some(GetModuleHandleA(library.as_ptr().cast())).filter(|library| !library.is_null());
            if let Some(register) = library.and_then(|library| GetProcAddress(library, name.as_ptr().cast())) {
                std::mem::transmute::<unsafe extern "system" fn() -> isize, Register>(register)(unless_too_late);
            }
        }
    }
}

type Register = unsafe extern "C" fn(extern "C" fn()) -> i32;

/// The process id of the launcher, which is the same for the ranks that one `mpiexec` has started on this host. It is
/// the nearest ancestor that is not a wrapper, such as a batch file or a virtual environment's Python, which starts the
/// real one.
pub(crate) fn launcher_id() -> u32 {
    let processes = list_processes();
    let parent = |child: &PROCESSENTRY32W| processes.iter().find(|it| it.th32ProcessID == child.th32ParentProcessID);
    let is_wrapper = |process: &&PROCESSENTRY32W| {
        let name = String::from_utf16_lossy(&process.szExeFile).to_ascii_lowercase();
        ["python", "py.exe", "cmd.exe"].iter().any(|wrapper| name.starts_with(wrapper))
    };
    let own = processes.iter().find(|process| process.th32ProcessID == std::process::id());
    // The walk is bounded, since a dead parent's id may have passed to a descendant and made a cycle.
    let line = std::iter::successors(own, |child| parent(child).filter(is_wrapper)).take(8);
    line.last().map_or(0, |outermost| outermost.th32ParentProcessID)
}

/// Always `None`, since Windows has no documented way to read another process's arguments.
pub(crate) fn launcher_address() -> Option<String> {
    None
}

/// Always empty, since Windows has no documented way to read another process's environment.
pub(crate) fn inherited_environments() -> Vec<Vec<String>> {
    Vec::new()
}

fn list_processes() -> Vec<PROCESSENTRY32W> {
    let (mut all, mut entry) = (Vec::new(), PROCESSENTRY32W::default());
    entry.dwSize = size_of_val(&entry) as u32;
    // SAFETY: the handle is new, and the entry has its size filled in.
    unsafe {
        let Ok(snapshot) = own_handle(CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0)) else { return all };
        let mut is_filled = Process32FirstW(snapshot.as_raw_handle(), &mut entry) != 0;
        while is_filled {
            all.push(entry);
            is_filled = Process32NextW(snapshot.as_raw_handle(), &mut entry) != 0;
        }
    }
    all
}

/// The environment, with the names in upper case, since Windows ignores their case.
pub(crate) fn environment() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os().map(|(name, value)| (name.to_ascii_uppercase(), value))
}
