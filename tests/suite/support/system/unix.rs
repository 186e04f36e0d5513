//! Signals and processor time on Unix.

use std::process::Child;
use std::time::Duration;

use rustix::process::Pid;
pub use rustix::process::Signal;

pub fn signal(child: &Child, signal: Signal) {
    rustix::process::kill_process(Pid::from_child(child), signal).unwrap();
}

pub fn signal_self(signal: Signal) {
    // `raise` signals this thread. After a signal to the process, the thread could run on for a moment.
    // SAFETY: `raise` takes no pointer.
    unsafe { libc::raise(signal.as_raw()) };
}

pub fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}
