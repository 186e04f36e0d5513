//! Job objects, Ctrl-C and core pinning on Windows.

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
    /// The console delivers Ctrl-C to the ranks itself, so the launcher does not forward it.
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

/// A set of processes that are killed when this handle closes, however the launcher ends. Their children are members too.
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
        // SAFETY: the call takes only handles, and refuses one that does not refer to a process.
        check(unsafe { AssignProcessToJobObject(self.0.as_raw_handle(), process) })
    }
}

/// The job object that the ranks and their own children are in.
pub struct RankProcesses {
    job: JobObject,
    killed: Cell<bool>,
}

impl RankProcesses {
    pub fn new(_guard: &[OsString]) -> Result<Self> {
        // A rank runs for a moment before it is added to the job object. An outer job object, which contains the
        // launcher itself, catches any process that the rank starts in that moment.
        static OUTER: Once = Once::new();
        OUTER.call_once(|| {
            // SAFETY: `GetCurrentProcess` takes nothing and returns a constant.
            let own = unsafe { GetCurrentProcess() };
            let _ = JobObject::new().and_then(|job| job.add(own).map(|()| job.0.into_raw_handle()));
        });
        Ok(Self { job: JobObject::new().context("cannot create a job object")?, killed: Cell::new(false) })
    }

    /// Starts a rank in the job object, pinned to `cpus` if they are given. They come from [`place_ranks`].
    pub fn spawn(&self, command: &mut Command, cpus: Option<&[usize]>) -> io::Result<Child> {
        // Setting PATH explicitly makes `spawn` search it before the launcher's own folder, which under pip holds the
        // wrong Python.
        let mut child = command.envs(std::env::var_os("PATH").map(|folders| ("PATH", folders))).spawn()?;
        // A process that has ended already cannot be added.
        if let Err(cause) = self.job.add(child.as_raw_handle())
            && child.try_wait()?.is_none()
        {
            return child.kill().and(Err(cause));
        }
        if let Some(cpus) = cpus {
            let mask: usize = cpus.iter().map(|&cpu| 1_usize << cpu).sum();
            // SAFETY: the call takes no pointers, and `child` keeps its handle open.
            unsafe { SetProcessAffinityMask(child.as_raw_handle(), mask) };
        }
        Ok(child)
    }

    pub fn signal(&self, signal: Signal) {
        if signal == Signal::Kill {
            self.killed.set(true);
            // SAFETY: the call takes no pointers, and `self.job` keeps its handle open.
            unsafe { TerminateJobObject(self.job.0.as_raw_handle(), 1) };
        }
    }

    pub fn was_killed(&self) -> bool {
        self.killed.get()
    }
}

/// Always fails. Windows needs no guard process, since the job object kills the ranks.
pub fn guard() -> Result<ExitCode> {
    anyhow::bail!("`guard` is for `anyccl run` only")
}

type Callback = Box<dyn FnMut(Signal) + Send>;

static CALLBACK: Mutex<Option<Callback>> = Mutex::new(None);

/// Ctrl-C is reported until this is dropped.
pub struct SignalWatch;

impl Drop for SignalWatch {
    fn drop(&mut self) {
        *CALLBACK.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

pub fn watch_signals(report: impl FnMut(Signal) + Send + 'static) -> Result<SignalWatch> {
    /// Returns whether it has dealt with the event. If not, the process ends.
    extern "system" fn handler(event: u32) -> i32 {
        let mut callback = CALLBACK.lock().unwrap_or_else(PoisonError::into_inner);
        let callback = callback.as_mut().filter(|_| matches!(event, CTRL_C_EVENT | CTRL_BREAK_EVENT));
        callback.map(|report| report(Signal::CtrlC)).is_some().into()
    }
    *CALLBACK.lock().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(report));
    // SAFETY: the handler has the right type, and may run on any thread.
    check(unsafe { SetConsoleCtrlHandler(Some(handler), 1) }).context("cannot watch for Ctrl-C")?;
    Ok(SignalWatch)
}

/// Returns the signal's name, and the exit code that stands for it.
pub fn describe_signal(_: Signal) -> (String, u8) {
    ("Ctrl-C".into(), 130)
}

/// Windows has no signal that stops a process.
pub fn is_stopped(_child: u32) -> bool {
    false
}

/// Returns how a rank failed and the exit code that stands for that, or `None` if the rank succeeded.
pub fn describe_failure(status: io::Result<ExitStatus>) -> Option<(String, u8)> {
    match status.map(|status| status.code().unwrap_or(1)) {
        Ok(0) => None,
        Ok(code @ 1..=255) => Some((format!("exited with code {code}"), code as u8)),
        // A larger status, such as 0xc0000005 for a crash, becomes 255, because its low byte alone might be 0.
        Ok(code) => Some((format!("ended with status {code:#x}"), 255)),
        Err(error) => Some((format!("cannot be waited for: {error}"), 1)),
    }
}

/// Returns one CPU for each rank, in order, or `None` if there are fewer CPUs than ranks. Only the CPUs of this process's
/// processor group count, of which there are at most 64.
pub fn place_ranks(ranks: usize) -> Option<Vec<Vec<usize>>> {
    let (mut allowed, mut all) = (0_usize, 0_usize);
    // SAFETY: both pointers are to local integers, which the call fills in.
    check(unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut allowed, &mut all) }).ok()?;
    let cpus = (0..usize::BITS as usize).filter(|&cpu| allowed & (1 << cpu) != 0);
    (allowed.count_ones() as usize >= ranks).then(|| cpus.take(ranks).map(|cpu| vec![cpu]).collect())
}

/// The size of the machine's physical memory.
pub fn memory_bytes() -> u64 {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the struct has its size filled in.
    check(unsafe { GlobalMemoryStatusEx(&mut status) }).map_or(u64::MAX, |()| status.ullTotalPhys)
}
