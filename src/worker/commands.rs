//! The commands that the program's threads give to the progress thread, and the queue that carries them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use super::queue::Queue;
use super::withdrawal::{Receipt, Unread};
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(super) struct Posting {
    pub transfer: Transfer<'static>,
    pub timeout: Option<Duration>,
    /// Called exactly once, when nothing uses the buffer any more.
    pub finish: Box<dyn FnOnce(Result<Receipt>) + Send>,
}

pub(super) enum Order {
    /// With a ticket that no other has.
    Post(u64, Posting),
    Cancel(u64),
    /// Cancels a receive, or else puts its message back.
    Withdraw(u64, Unread),
    SetTimeout(u64, Duration),
    /// Cancels what can be, and aborts the communicator if anything is left.
    GiveUp,
}

pub(super) struct Desk {
    pub orders: Queue<Order>,
    /// Spares a busy thread the queue's lock.
    pub has_news: AtomicBool,
    pub waker: OnceLock<Waker>,
}

impl Desk {
    pub fn give(&self, orders: impl IntoIterator<Item = Order>) {
        self.orders.push(orders);
        if !self.has_news.swap(true, Ordering::SeqCst) {
            self.waker.get().inspect(|waker| waker.wake_by_ref());
        }
    }
}

#[derive(Clone)]
pub(super) struct Ticket(pub Weak<Desk>, pub u64);

impl Ticket {
    pub fn cancel(&self) {
        self.0.upgrade().inspect(|desk| desk.give([Order::Cancel(self.1)]));
    }

    pub fn withdraw(&self, unread: Unread) {
        if let Some(desk) = self.0.upgrade() {
            desk.give([Order::Withdraw(self.1, unread)]);
        }
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.0.upgrade().inspect(|desk| desk.give([Order::SetTimeout(self.1, timeout)]));
    }
}
