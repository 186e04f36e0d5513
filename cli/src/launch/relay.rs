//! Forwards the ranks' output a line at a time, prefixing each line with its rank.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::Child;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

/// A longer line is broken here, so that a rank cannot make the launcher buffer without limit.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// A process that escaped the job may keep a pipe open for ever. The wait for it ends after this long with no output.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Relay {
    captured: Option<Arc<Mutex<Vec<u8>>>>,
    /// Counts the lines forwarded. It is locked while a line is being written, which may take long if whoever reads the
    /// launcher's output is slow.
    writing: Arc<Mutex<u64>>,
    /// Nothing is ever sent: the channel closes when the last thread ends.
    alive: (Sender<()>, Receiver<()>),
}

impl Relay {
    pub fn new(capture: bool) -> Self {
        Self { captured: capture.then(Arc::default), writing: Arc::default(), alive: mpsc::channel() }
    }

    pub fn attach(&mut self, rank: usize, child: &mut Child) -> io::Result<()> {
        child.stdout.take().map_or(Ok(()), |pipe| self.relay(rank, pipe, io::stdout()))?;
        child.stderr.take().map_or(Ok(()), |pipe| self.relay(rank, pipe, io::stderr()))
    }

    fn relay(
        &self,
        rank: usize,
        from: impl Read + Send + 'static,
        mut to: impl Write + Send + 'static,
    ) -> io::Result<()> {
        let (captured, writing, alive) = (self.captured.clone(), self.writing.clone(), self.alive.0.clone());
        let body = move || {
            let (_alive, mut from) = (alive, BufReader::new(from));
            loop {
                let mut line = format!("[{rank}] ").into_bytes();
                if !matches!(from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line), Ok(1..)) {
                    return;
                }
                line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
                let Ok(mut lines) = writing.lock() else { return };
                *lines += 1;
                match captured.as_ref().and_then(|captured| captured.lock().ok()) {
                    Some(mut captured) => captured.extend(line),
                    // If nobody reads our output any more, closing the rank's pipe passes the broken pipe on to it.
                    None if to.write_all(&line).is_err() => return,
                    None => {}
                }
            }
        };
        thread::Builder::new().spawn(body).map(drop)
    }

    /// Waits for the last of the output, and returns what was captured.
    pub fn finish(self) -> String {
        let Self { captured, writing, alive: (own, others) } = self;
        drop(own);
        let lines = || writing.lock().map_or(0, |lines| *lines);
        let mut seen = lines();
        while others.recv_timeout(IDLE_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout) {
            if std::mem::replace(&mut seen, lines()) == seen {
                break;
            }
        }
        let bytes = captured.and_then(|captured| Some(captured.lock().ok()?.clone()));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }
}
