//! Windows' equivalents of signals, and processor time.

use std::os::windows::io::{AsRawHandle, RawHandle};
use std::process::Child;
use std::time::Duration;

use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessTimes, TerminateProcess};

#[derive(Clone, Copy)]
#[allow(clippy::upper_case_acronyms, reason = "as on Unix")]
pub enum Signal {
    KILL,
    STOP,
    CONT,
}

#[link(name = "ntdll")]
unsafe extern "system" {
    fn NtSuspendProcess(process: RawHandle) -> i32;
    fn NtResumeProcess(process: RawHandle) -> i32;
}

fn send(process: RawHandle, signal: Signal) {
    // Wine 8 may keep a killed process's sockets open, if it was busy with them. So the kill waits until the
    // process's control thread is asleep.
    if matches!(signal, Signal::KILL) && std::env::var_os("WINEPREFIX").is_some() {
        std::thread::sleep(Duration::from_millis(300));
    }
    // SAFETY: each function takes only a handle, which the kernel checks.
    assert!(unsafe {
        match signal {
            Signal::KILL => TerminateProcess(process, 9) != 0,
            Signal::STOP => NtSuspendProcess(process) == 0,
            Signal::CONT => NtResumeProcess(process) == 0,
        }
    });
}

pub fn signal(child: &Child, signal: Signal) {
    send(child.as_raw_handle(), signal);
}

pub fn signal_self(signal: Signal) {
    // SAFETY: `GetCurrentProcess` takes no argument, and returns a constant.
    send(unsafe { GetCurrentProcess() }, signal);
}

pub fn cpu_time() -> Duration {
    let [mut born, mut ended, mut kernel, mut user] = Default::default();
    // SAFETY: the four pointers are to local variables, which the function fills in.
    assert_ne!(unsafe { GetProcessTimes(GetCurrentProcess(), &mut born, &mut ended, &mut kernel, &mut user) }, 0);
    let ticks = [kernel, user].map(|time| u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime));
    Duration::from_nanos(100 * (ticks[0] + ticks[1]))
}
