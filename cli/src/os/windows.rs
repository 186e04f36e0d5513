//! Job objects, Ctrl-C and cores.

use std::cell::Cell;
use std::ffi::OsString;
use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, IntoRawHandle, OwnedHandle, RawHandle};
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::sync::{Mutex, Once, PoisonError};

use anyhow::{Context, Result};
use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
    TerminateJobObject,
};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessAffinityMask, SetProcessAffinityMask};

#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    /// The console gives it to the ranks by itself.
    CtrlC,
    Kill,
}

impl Signal {
    /// Windows has no way to ask a process to end.
    pub const TERM: Self = Self::Kill;
    pub const KILL: Self = Self::Kill;
}

fn check(status: i32) -> io::Result<()> {
    if status == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Processes that are killed when its handle closes, however we end. Their children are members too.
struct JobObject(OwnedHandle);

impl JobObject {
    fn new() -> io::Result<Self> {
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
        let (class, bytes) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
        // SAFETY: a handle that is not null is new, and the limits have the type that their class asks for.
        unsafe {
            let handle = CreateJobObjectW(std::ptr::null(), std::ptr::null());
            let job = check((!handle.is_null()).into()).map(|()| Self(OwnedHandle::from_raw_handle(handle)))?;
            check(SetInformationJobObject(handle, class, (&raw const limits).cast(), bytes)).map(|()| job)
        }
    }

    fn add(&self, process: RawHandle) -> io::Result<()> {
        // SAFETY: it touches no memory, and refuses a handle that is no process's.
        check(unsafe { AssignProcessToJobObject(self.0.as_raw_handle(), process) })
    }
}

/// The ranks and their own children.
pub struct Family {
    job: JobObject,
    killed: Cell<bool>,
}

impl Family {
    pub fn new(_guard: &[OsString]) -> Result<Self> {
        // A rank runs for a moment before it is added. A job with this process in it catches what it starts meanwhile.
        static OUTER: Once = Once::new();
        OUTER.call_once(|| {
            // SAFETY: it returns a constant.
            let own = unsafe { GetCurrentProcess() };
            let _ = JobObject::new().and_then(|job| job.add(own).map(|()| job.0.into_raw_handle()));
        });
        Ok(Self { job: JobObject::new().context("cannot create a job object")?, killed: Cell::new(false) })
    }

    /// Starts a member. With `pin`, which is its rank and their number, it gets a core of its own if all can.
    pub fn spawn(&self, command: &mut Command, pin: Option<(usize, usize)>) -> io::Result<Child> {
        // Once it is set, it is searched before our own folder, where under pip there is the wrong Python.
        let mut child = command.envs(std::env::var_os("PATH").map(|folders| ("PATH", folders))).spawn()?;
        // One that has ended already cannot be added.
        if let Err(cause) = self.job.add(child.as_raw_handle())
            && child.try_wait()?.is_none()
        {
            return child.kill().and(Err(cause));
        }
        if let Some(core) = pin.and_then(|(rank, ranks)| core_for(rank, ranks)) {
            // SAFETY: it touches no memory.
            unsafe { SetProcessAffinityMask(child.as_raw_handle(), core) };
        }
        Ok(child)
    }

    pub fn signal(&self, signal: Signal) {
        if signal == Signal::Kill {
            self.killed.set(true);
            // SAFETY: it touches no memory.
            unsafe { TerminateJobObject(self.job.0.as_raw_handle(), 1) };
        }
    }

    pub fn was_killed(&self) -> bool {
        self.killed.get()
    }
}

pub fn guard() -> Result<ExitCode> {
    anyhow::bail!("`guard` is for `anyccl run` only")
}

type Listener = Box<dyn FnMut(Signal) + Send>;

static LISTENER: Mutex<Option<Listener>> = Mutex::new(None);

pub struct SignalWatch;

impl Drop for SignalWatch {
    fn drop(&mut self) {
        *LISTENER.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

pub fn watch_signals(report: impl FnMut(Signal) + Send + 'static) -> Result<SignalWatch> {
    /// Returns whether it has dealt with the event. If not, the process ends.
    extern "system" fn hear(event: u32) -> i32 {
        let mut listener = LISTENER.lock().unwrap_or_else(PoisonError::into_inner);
        let listener = listener.as_mut().filter(|_| matches!(event, CTRL_C_EVENT | CTRL_BREAK_EVENT));
        listener.map(|report| report(Signal::CtrlC)).is_some().into()
    }
    *LISTENER.lock().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(report));
    // SAFETY: the handler has the right type, and may run on any thread.
    check(unsafe { SetConsoleCtrlHandler(Some(hear), 1) }).context("cannot watch for Ctrl-C")?;
    Ok(SignalWatch)
}

/// Its name, and the exit code that stands for it.
pub fn describe_signal(_: Signal) -> (String, u8) {
    ("Ctrl-C".into(), 130)
}

pub fn describe_failure(status: io::Result<ExitStatus>) -> Option<(String, u8)> {
    match status.map(|status| status.code().unwrap_or(1)) {
        Ok(0) => None,
        Ok(code @ 1..=255) => Some((format!("exited with code {code}"), code as u8)),
        // Such as 0xc0000005 for a crash. Its last byte alone might be 0.
        Ok(code) => Some((format!("ended with status {code:#x}"), 255)),
        Err(error) => Some((format!("cannot be waited for: {error}"), 1)),
    }
}

/// As a mask, among the at most 64 of this process's group.
fn core_for(rank: usize, ranks: usize) -> Option<usize> {
    let (mut allowed, mut all) = (0, 0);
    // SAFETY: it writes the two numbers.
    check(unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut allowed, &mut all) }).ok()?;
    let mut cores = (0..usize::BITS).map(|core| 1 << core).filter(|core| allowed & core != 0);
    cores.nth(rank).filter(|_| allowed.count_ones() as usize >= ranks)
}

pub fn memory_bytes() -> u64 {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the struct has its size filled in.
    check(unsafe { GlobalMemoryStatusEx(&mut status) }).map_or(u64::MAX, |()| status.ullTotalPhys)
}
