//! The program's side of posted transfers. The thread that carries them out starts with the first.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use super::commands::{Desk, Order, Posting, Ticket};
use super::postman::Postman;
use super::queue::Queue;
use super::threads::{is_current, join};
use crate::comm::channel::Channel;
use crate::group::context::Context;
use crate::platform::os::process;
use crate::platform::sync::lock;
use crate::types::buffer::{Memory, Place};
use crate::types::error::{OrFail, Result, error};

const GIVE_UP_WITHIN: Duration = Duration::from_secs(1);

enum Stage {
    Unstarted(Box<dyn Channel>, Box<Context>),
    Running(JoinHandle<()>),
    Unable(crate::types::error::Error),
}

pub(super) struct Poster {
    desk: Arc<Desk>,
    stage: Mutex<Stage>,
    tickets: AtomicU64,
    /// The kinds of memory whose transfers go through the communicator instead.
    uncarried: Vec<Memory>,
    pub has_channel: bool,
}

impl Poster {
    pub fn new(channel: Result<Box<dyn Channel>>, context: Context) -> Self {
        let is_uncarried = |&memory: &Memory| {
            channel.as_ref().is_ok_and(|channel| !channel.carries(Place::new(memory, std::ptr::null_mut())))
        };
        Self {
            desk: Arc::new(Desk { orders: Queue::new(), has_news: AtomicBool::new(false), waker: OnceLock::new() }),
            tickets: AtomicU64::new(0),
            uncarried: [Memory::Host, Memory::Cuda, Memory::Rocm].into_iter().filter(is_uncarried).collect(),
            has_channel: channel.is_ok(),
            stage: Mutex::new(
                channel.map_or_else(Stage::Unable, |channel| Stage::Unstarted(channel, Box::new(context))),
            ),
        }
    }

    pub fn leaves_to_communicator(&self, place: Place) -> bool {
        self.uncarried.contains(&place.memory())
    }

    /// Makes room for `count` transfers, which must then be posted.
    pub fn admit(&self, count: usize) -> Result<()> {
        let mut stage = lock(&self.stage);
        *stage = match std::mem::replace(&mut *stage, Self::stopped()) {
            Stage::Unstarted(channel, context) => {
                let desk = Arc::clone(&self.desk);
                let thread = process::spawn_quiet("anyccl-post", move || Postman::new(channel, &context, &desk).run());
                thread.or_fail("start a thread").map_or_else(Stage::Unable, Stage::Running)
            }
            other => other,
        };
        match &*stage {
            Stage::Unable(reason) => Err(reason.clone()),
            _ => self.desk.orders.admit(count, "transfers"),
        }
    }

    fn stopped() -> Stage {
        Stage::Unable(error!(Aborted, "the worker has been dropped"))
    }

    /// Returns the ticket of the first.
    ///
    /// # Safety
    /// Each transfer must have been validated and admitted, and its buffer be left alone until its `finish` is called.
    pub unsafe fn post(&self, postings: impl ExactSizeIterator<Item = Posting>) -> Ticket {
        let first = self.tickets.fetch_add(postings.len() as u64, Ordering::Relaxed);
        self.desk.give((first..).zip(postings).map(|(ticket, posting)| Order::Post(ticket, posting)));
        Ticket(Arc::downgrade(&self.desk), first)
    }

    pub fn is_own_thread(&self) -> bool {
        matches!(&*lock(&self.stage), Stage::Running(thread) if is_current(thread))
    }

    pub fn wait_until_idle(&self) {
        self.desk.orders.wait_until_idle(Duration::MAX);
    }

    /// Ends the thread, and gives the channel back to the communicator. Returns false on that thread itself.
    pub fn stop(&self, abort: impl FnOnce()) -> bool {
        let is_another = !self.is_own_thread();
        let stage = std::mem::replace(&mut *lock(&self.stage), Self::stopped());
        self.desk.give([Order::GiveUp]);
        self.desk.orders.close();
        // In the middle of a message the thread may be waiting for a peer, and reads no orders.
        if is_another && !self.desk.orders.wait_until_idle(GIVE_UP_WITHIN) {
            abort();
        }
        if let Stage::Running(thread) = stage {
            join(thread);
        }
        is_another
    }
}
