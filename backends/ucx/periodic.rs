//! A thread that does the same work at a fixed interval.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::platform::os::process;
use crate::types::error::{OrFail, Result};

/// Dropping this ends the thread, and waits for it.
pub(super) struct PeriodicThread(Option<(Sender<()>, JoinHandle<()>)>);

impl PeriodicThread {
    pub fn spawn(name: &str, interval: Duration, mut work: impl FnMut() + Send + 'static) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = process::spawn_without_signals(name, move || {
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                work();
            }
        });
        Ok(Self(Some((stop, thread.or_fail("start a thread")?))))
    }
}

impl Drop for PeriodicThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
