//! The program's side of posted transfers. The progress thread that carries them out starts with the first transfer.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use strum::VariantArray;

use super::commands::{CommandQueue, Submission, TransferCommand, TransferHandle};
use super::progress::ProgressThread;
use super::queue::Queue;
use super::threads::{is_current, join};
use crate::comm::channel::Channel;
use crate::group::context::Context;
use crate::platform::os::process;
use crate::platform::sync::lock;
use crate::types::buffer::Place;
use crate::types::device_kind::DeviceKind;
use crate::types::error::{OrFail, Result, error};

/// How long a worker that stops waits for the progress thread to end its transfers, before it aborts the communicator.
const STOP_WITHIN: Duration = Duration::from_secs(1);

/// Where the progress thread is in its life.
enum ThreadState {
    Unstarted(Box<dyn Channel>, Box<Context>),
    Running(JoinHandle<()>),
    /// Nothing can be posted, for this reason.
    Unavailable(crate::types::error::Error),
}

/// Admits transfers, and hands them to the progress thread.
pub(super) struct PostedTransfers {
    commands: Arc<CommandQueue>,
    state: Mutex<ThreadState>,
    next_serial: AtomicU64,
    /// The kinds of memory whose transfers go through the communicator instead.
    uncarried: Vec<Option<DeviceKind>>,
    pub has_channel: bool,
}

impl PostedTransfers {
    pub fn new(channel: Result<Box<dyn Channel>>, context: Context) -> Self {
        let is_uncarried = |&device: &Option<DeviceKind>| {
            channel.as_ref().is_ok_and(|channel| !channel.carries(Place::new(device, std::ptr::null_mut())))
        };
        Self {
            commands: Arc::new(CommandQueue {
                queue: Queue::new(),
                has_new: AtomicBool::new(false),
                waker: OnceLock::new(),
            }),
            next_serial: AtomicU64::new(0),
            uncarried: DeviceKind::VARIANTS.iter().copied().map(Some).chain([None]).filter(is_uncarried).collect(),
            has_channel: channel.is_ok(),
            state: Mutex::new(
                channel.map_or_else(ThreadState::Unavailable, |channel| {
                    ThreadState::Unstarted(channel, Box::new(context))
                }),
            ),
        }
    }

    /// Whether transfers in `place` have to be queued as calls, because the channel does not carry that memory.
    pub fn leaves_to_communicator(&self, place: Place) -> bool {
        self.uncarried.contains(&place.device())
    }

    /// Makes room for `count` transfers, which must then be posted. The first call starts the progress thread.
    pub fn admit(&self, count: usize) -> Result<()> {
        let mut state = lock(&self.state);
        *state = match std::mem::replace(&mut *state, Self::stopped()) {
            ThreadState::Unstarted(channel, context) => {
                let commands = Arc::clone(&self.commands);
                let thread = process::spawn_without_signals("anyccl-post", move || {
                    ProgressThread::new(channel, &context, &commands).run()
                });
                thread.or_fail("start a thread").map_or_else(ThreadState::Unavailable, ThreadState::Running)
            }
            other => other,
        };
        match &*state {
            ThreadState::Unavailable(reason) => Err(reason.clone()),
            _ => self.commands.queue.admit(count, "transfers"),
        }
    }

    fn stopped() -> ThreadState {
        ThreadState::Unavailable(error!(Aborted, "the worker has been dropped"))
    }

    /// Sends the transfers to the progress thread, and returns the handle of the first.
    ///
    /// # Safety
    /// Each transfer must have been validated and admitted, and its buffer be left alone until its `finish` is called.
    pub unsafe fn post(&self, submissions: impl ExactSizeIterator<Item = Submission>) -> TransferHandle {
        let first = self.next_serial.fetch_add(submissions.len() as u64, Ordering::Relaxed);
        self.commands
            .send((first..).zip(submissions).map(|(serial, submission)| TransferCommand::Post(serial, submission)));
        TransferHandle(Arc::downgrade(&self.commands), first)
    }

    pub fn is_own_thread(&self) -> bool {
        matches!(&*lock(&self.state), ThreadState::Running(thread) if is_current(thread))
    }

    pub fn wait_until_idle(&self) {
        self.commands.queue.wait_until_idle(Duration::MAX);
    }

    /// Ends the progress thread, which gives the channel back to the communicator. Returns false if it is called on
    /// that thread.
    pub fn stop(&self, abort: impl FnOnce()) -> bool {
        let is_another = !self.is_own_thread();
        let state = std::mem::replace(&mut *lock(&self.state), Self::stopped());
        self.commands.send([TransferCommand::Stop]);
        self.commands.queue.close();
        // In the middle of a message the thread may be waiting for a peer, and then reads no commands.
        if is_another && !self.commands.queue.wait_until_idle(STOP_WITHIN) {
            abort();
        }
        if let ThreadState::Running(thread) = state {
            join(thread);
        }
        is_another
    }
}
