//! The commands that the program's threads give to the progress thread, and the queue that carries them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use super::dropped::{Completion, TakeMessage};
use super::queue::Queue;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

/// A transfer on its way to the progress thread.
pub(super) struct Submission {
    pub transfer: Transfer<'static>,
    pub timeout: Option<Duration>,
    /// Called exactly once, when nothing uses the buffer any more.
    pub finish: Box<dyn FnOnce(Result<Completion>) + Send>,
}

pub(super) enum TransferCommand {
    /// Starts a transfer. Its serial number is unique in the worker, and the other commands name the transfer by it.
    Post(u64, Submission),
    Cancel(u64),
    /// Cancels a receive that the program has dropped, or else puts its message back.
    DropRecv(u64, TakeMessage),
    SetTimeout(u64, Duration),
    /// Cancels every receive that can be cancelled, and aborts the communicator if any transfer is left.
    Stop,
}

pub(super) struct CommandQueue {
    pub queue: Queue<TransferCommand>,
    /// Set when a command is queued, so that a busy progress thread need not take the queue's lock to find out.
    pub has_new: AtomicBool,
    /// Ends the progress thread's wait in the channel.
    pub waker: OnceLock<Waker>,
}

impl CommandQueue {
    pub fn send(&self, commands: impl IntoIterator<Item = TransferCommand>) {
        self.queue.push(commands);
        if !self.has_new.swap(true, Ordering::SeqCst) {
            self.waker.get().inspect(|waker| waker.wake_by_ref());
        }
    }
}

/// Lets a request send commands about its posted transfer, which is known by its serial number.
#[derive(Clone)]
pub(super) struct TransferHandle(pub Weak<CommandQueue>, pub u64);

impl TransferHandle {
    pub fn cancel(&self) {
        self.0.upgrade().inspect(|commands| commands.send([TransferCommand::Cancel(self.1)]));
    }

    pub fn drop_recv(&self, take_message: TakeMessage) {
        if let Some(commands) = self.0.upgrade() {
            commands.send([TransferCommand::DropRecv(self.1, take_message)]);
        }
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.0.upgrade().inspect(|commands| commands.send([TransferCommand::SetTimeout(self.1, timeout)]));
    }
}
