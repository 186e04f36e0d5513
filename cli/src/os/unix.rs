//! Process groups, signals and core pinning on Linux and macOS.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};

use anyhow::{Context, Result};
pub use rustix::process::Signal;
use rustix::process::{self, Pid, WaitId, WaitIdOptions};
use signal_hook::iterator::{Handle, Signals};

const FORWARDED: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

/// The process group that the ranks and their own children are in.
///
/// Its leader is a guard process that waits on a pipe from us. However we end, even by SIGKILL, the pipe closes and
/// the guard kills the group. Until we reap the guard, the group's id cannot be reused by another process.
pub struct RankProcesses {
    guard: Child,
    killed: Cell<bool>,
}

impl RankProcesses {
    /// `guard` is the command that runs [`guard`].
    pub fn new(guard: &[OsString]) -> Result<Self> {
        let mut command = Command::new(&guard[0]);
        command.args(&guard[1..]).stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0);
        // SAFETY: `signal` is safe to call between fork and exec. An ignored signal stays ignored after exec.
        unsafe {
            command.pre_exec(|| {
                FORWARDED.iter().for_each(|&signal| _ = libc::signal(signal, libc::SIG_IGN));
                Ok(())
            })
        };
        Ok(Self { guard: command.spawn().context("cannot start the guard process")?, killed: Cell::new(false) })
    }

    /// Starts a rank in the process group, pinned to `cpus` if they are given. They come from [`place_ranks`].
    pub fn spawn(&self, command: &mut Command, cpus: Option<&[usize]>) -> io::Result<Child> {
        pin_and_tie_to_launcher(command.process_group(self.guard.id() as i32), cpus).spawn()
    }

    pub fn signal(&self, signal: Signal) {
        self.killed.set(self.killed.get() || signal == Signal::KILL);
        // A stopped rank acts on nothing until it is continued.
        for signal in [signal, Signal::CONT] {
            let _ = process::kill_process_group(Pid::from_child(&self.guard), signal);
        }
    }

    pub fn was_killed(&self) -> bool {
        self.killed.get()
    }
}

impl Drop for RankProcesses {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.guard.wait();
    }
}

/// Runs as the guard process: waits for the launcher's pipe to close, and kills the group. See [`RankProcesses`].
pub fn guard() -> Result<ExitCode> {
    anyhow::ensure!(
        process::getpgrp() == process::getpid() && is_ignored(libc::SIGTERM),
        "`guard` is for `anyccl run` only"
    );
    let _ = io::stdin().read(&mut [0]);
    process::kill_current_process_group(Signal::KILL)?;
    Ok(ExitCode::FAILURE)
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only reads the present one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Signals are reported until this is dropped.
pub struct SignalWatch(Handle);

impl Drop for SignalWatch {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub fn watch_signals(mut report: impl FnMut(Signal) + Send + 'static) -> Result<SignalWatch> {
    // Under `nohup`, a hang-up is to stay ignored.
    let wanted = FORWARDED.into_iter().filter(|&signal| signal != libc::SIGHUP || !is_ignored(signal));
    let mut signals = Signals::new(wanted).context("cannot watch for signals")?;
    let watch = SignalWatch(signals.handle());
    std::thread::Builder::new()
        .spawn(move || signals.forever().filter_map(Signal::from_named_raw).for_each(&mut report))?;
    Ok(watch)
}

/// Returns the signal's name, and the exit code that stands for it.
pub fn describe_signal(signal: Signal) -> (String, u8) {
    (name(signal.as_raw()), code(signal.as_raw()))
}

fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), String::from)
}

/// The exit code with which a shell reports a signal.
fn code(signal: i32) -> u8 {
    (128 + signal) as u8
}

/// Whether a signal has stopped this child of the launcher.
pub fn is_stopped(child: u32) -> bool {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let status = Pid::from_raw(child as i32).and_then(|pid| process::waitid(WaitId::Pid(pid), options).ok()?);
    status.is_some_and(|status| status.stopped())
}

/// Returns how a rank failed and the exit code that stands for that, or `None` if the rank succeeded.
pub fn describe_failure(status: io::Result<ExitStatus>) -> Option<(String, u8)> {
    match status.map(|status| (status.code(), status.signal())) {
        Ok((Some(0), _)) => None,
        Ok((_, Some(signal))) => Some((format!("was killed by {}", name(signal)), code(signal))),
        Ok((code, _)) => Some((format!("exited with code {}", code.unwrap_or(1)), code.unwrap_or(1) as u8)),
        Err(error) => Some((format!("cannot be waited for: {error}"), 1)),
    }
}

/// Returns the CPUs of each rank, among those that this process may use, or `None` if there are fewer CPUs than ranks.
#[cfg(target_os = "linux")]
pub fn place_ranks(ranks: usize) -> Option<Vec<Vec<usize>>> {
    use rustix::thread::{CpuSet, sched_getaffinity};

    use super::topology;
    // The kernel leaves offline CPUs out of this set.
    let allowed = sched_getaffinity(None).ok()?;
    let allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    topology::place(&topology::read("/sys/devices/system".as_ref(), allowed), ranks)
}

/// Returns `None`, because macOS cannot pin a process.
#[cfg(target_os = "macos")]
pub fn place_ranks(_: usize) -> Option<Vec<Vec<usize>>> {
    None
}

/// Pins the child to its CPUs, and has the kernel kill it when the launcher dies, even if it has left the process group.
#[cfg(target_os = "linux")]
fn pin_and_tie_to_launcher<'a>(command: &'a mut Command, cpus: Option<&[usize]>) -> &'a mut Command {
    use rustix::thread::{CpuSet, sched_setaffinity};
    let affinity = cpus.map(|cpus| {
        let mut affinity = CpuSet::new();
        cpus.iter().for_each(|&cpu| affinity.set(cpu));
        affinity
    });
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            Ok(affinity.as_ref().map_or(Ok(()), |affinity| sched_setaffinity(None, affinity))?)
        })
    }
}

/// Does nothing, because macOS can neither pin a process nor kill it when its parent dies.
#[cfg(target_os = "macos")]
fn pin_and_tie_to_launcher<'a>(command: &'a mut Command, _: Option<&[usize]>) -> &'a mut Command {
    command
}

/// The size of the machine's physical memory.
pub fn memory_bytes() -> u64 {
    // SAFETY: `sysconf` takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as u64 * libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}
