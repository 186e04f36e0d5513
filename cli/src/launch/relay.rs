//! Forwards the ranks' output, with a thread for each stream.

use std::io::{self, Read, Write};
use std::process::Child;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::lines::{Labeller, OpenLine};

/// A process that escaped the job may keep a pipe open for ever. The wait for it ends after this long with no output.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the threads share. It is locked during a write, which may take long if whoever reads the launcher's output is
/// slow.
#[derive(Default)]
struct Merged {
    captured: Option<Vec<u8>>,
    /// The unfinished lines of standard output and standard error.
    open: [OpenLine; 2],
    /// How many reads have been dealt with.
    reads: u64,
}

impl Merged {
    fn write(&mut self, stream: usize, bytes: &[u8]) -> io::Result<()> {
        let to: &mut dyn Write = match &mut self.captured {
            Some(captured) => captured,
            None if stream == 0 => &mut io::stdout(),
            None => &mut io::stderr(),
        };
        to.write_all(bytes).and_then(|()| to.flush())
    }
}

pub(super) struct Relay {
    merged: Arc<Mutex<Merged>>,
    /// Nothing is ever sent: the channel closes when the last thread ends.
    alive: (Sender<()>, Receiver<()>),
}

impl Relay {
    pub fn new(capture: bool) -> Self {
        let merged = Merged { captured: capture.then(Vec::new), ..Merged::default() };
        Self { merged: Arc::new(Mutex::new(merged)), alive: mpsc::channel() }
    }

    pub fn attach(&mut self, rank: usize, child: &mut Child) -> io::Result<()> {
        child.stdout.take().map_or(Ok(()), |pipe| self.relay(rank, pipe, 0))?;
        child.stderr.take().map_or(Ok(()), |pipe| self.relay(rank, pipe, 1))
    }

    fn relay(&self, rank: usize, mut from: impl Read + Send + 'static, stream: usize) -> io::Result<()> {
        let (merged, alive) = (self.merged.clone(), self.alive.0.clone());
        let body = move || {
            let (_alive, mut labeller, mut input) = (alive, Labeller::new(rank), [0; 8192]);
            loop {
                let length = match from.read(&mut input) {
                    Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                    read => read.unwrap_or(0),
                };
                let Ok(mut merged) = merged.lock() else { return };
                let labelled = labeller.push(&input[..length], &mut merged.open[stream]);
                merged.reads += 1;
                // The two streams usually share a terminal, where this text would run on from a progress bar.
                if !labelled.is_empty() && merged.open[1 - stream].take().is_some() {
                    let _ = merged.write(1 - stream, b"\n");
                }
                let written = merged.write(stream, &labelled);
                // If nobody reads our output any more, closing the rank's pipe passes the broken pipe on to it.
                if length == 0 || written.is_err() {
                    return;
                }
            }
        };
        thread::Builder::new().spawn(body).map(drop)
    }

    /// Waits for the last of the output, and returns what was captured.
    pub fn finish(self) -> String {
        let Self { merged, alive: (own, others) } = self;
        drop(own);
        let reads = || merged.lock().map_or(0, |merged| merged.reads);
        let mut seen = reads();
        while others.recv_timeout(IDLE_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout) {
            if std::mem::replace(&mut seen, reads()) == seen {
                break;
            }
        }
        let bytes = merged.lock().ok().and_then(|mut merged| merged.captured.take());
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }
}
