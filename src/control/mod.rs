//! The control thread: one for each rank, asleep unless something is wrong or a link is being opened.
//!
//! Control links open when first used. The exchanges at connect leave each rank linked to the ranks at distances
//! 1, 2, 4, ... from it, which is enough to spread a failure to all, whichever rank it is that died.

mod health;
mod history;
mod message;
mod thread;

use std::collections::HashMap;
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;

pub(crate) use self::health::{Awaited, Health};
pub(crate) use self::history::mismatch;
pub(crate) use self::message::Status;
use self::{health::Notice, message::Message};
use crate::error::{Error, OrFail, Result};
use crate::join::Roster;
use crate::net::Door;
use crate::os::{poll::Waker, process};
use crate::sync::lock;

enum Command {
    Send(usize, Message),
    Ask(usize),
    Spread(Notice),
    OpenLane(usize, u8),
    Stop,
}

enum Lane {
    Dialling,
    Open(TcpStream),
    Taken,
}

/// What the control thread leaves for the caller's.
#[derive(Default)]
struct Mail {
    parcels: HashMap<(usize, u64), Vec<Vec<u8>>>,
    statuses: HashMap<usize, Status>,
    lanes: HashMap<(usize, u8), Lane>,
}

/// The state that the caller's thread and the control thread share.
pub(crate) struct Control {
    pub health: Health,
    pub roster: Roster,
    /// 0 when not waiting, 1 for any rank, 2 for the device, else the rank plus 3.
    awaited: AtomicUsize,
    /// How many data links have opened, so that a backend can look for new ones without the lock.
    lanes_opened: AtomicUsize,
    serial: AtomicU64,
    /// How many parcels the control thread has put on their links.
    posted: AtomicU64,
    commands: Mutex<Vec<Command>>,
    mail: Mutex<Mail>,
    /// A job of one rank has neither of these.
    waker: Option<Waker>,
    thread: Mutex<Option<JoinHandle<()>>>,
    process: u32,
}

/// Keeps the control thread running. Dropping it leaves the job.
pub(crate) struct Membership(pub Arc<Control>);

static RUNNING: Mutex<Vec<Weak<Control>>> = Mutex::new(Vec::new());

/// A program that calls `exit` without dropping its communicator has still left in good order.
extern "C" fn leave_all() {
    // In a forked child the lock may be held for ever, by a thread that is not there.
    let Ok(running) = RUNNING.try_lock() else { return };
    running.iter().filter_map(Weak::upgrade).for_each(|control| control.leave());
}

impl Membership {
    pub fn start(rank: usize, roster: Roster, door: Option<Door>) -> Result<Self> {
        let control = Arc::new(Control {
            health: Health::new(rank, roster.hosts.len()),
            roster,
            awaited: AtomicUsize::new(0),
            lanes_opened: AtomicUsize::new(0),
            serial: AtomicU64::new(0),
            posted: AtomicU64::new(0),
            commands: Mutex::new(Vec::with_capacity(64)),
            mail: Mutex::default(),
            waker: door.as_ref().map(|_| Waker::new()).transpose().or_fail("start the control thread")?,
            thread: Mutex::new(None),
            process: std::process::id(),
        });
        if let Some(door) = door {
            let shared = Arc::clone(&control);
            let thread = process::spawn_quiet("anyccl-control", move || thread::run(&shared, door));
            *lock(&control.thread) = Some(thread.or_fail("start the control thread")?);

            static HOOK: Once = Once::new();
            HOOK.call_once(|| process::at_exit(leave_all));
            let mut running = lock(&RUNNING);
            running.retain(|control| control.strong_count() > 0);
            running.push(Arc::downgrade(&control));
        }
        Ok(Self(control))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.leave();
    }
}

impl Control {
    fn command(&self, command: Command) {
        if let Some(waker) = &self.waker {
            lock(&self.commands).push(command);
            waker.wake();
        }
    }

    /// Says goodbye and ends the control thread.
    pub fn leave(&self) {
        // A forked child has the memory but not the thread.
        if self.process == std::process::id() {
            self.command(Command::Stop);
            drop(lock(&self.thread).take().map(JoinHandle::join));
        }
    }

    /// Poisons this rank and tells the others.
    pub fn fail(&self, error: Error, collective: Option<u64>) {
        if let Some(notice) = self.health.fail(error, collective) {
            self.command(Command::Spread(notice));
        }
    }

    #[inline]
    pub fn set_awaited(&self, awaited: Option<Awaited>) {
        let code =
            |awaited: Awaited| awaited.rank().map_or(1 + usize::from(awaited == Awaited::Device), |rank| rank + 3);
        self.awaited.store(awaited.map_or(0, code), Ordering::Relaxed);
    }

    fn status(&self) -> Status {
        let awaited = match self.awaited.load(Ordering::Relaxed) {
            0 => None,
            1 => Some(Awaited::Any),
            2 => Some(Awaited::Device),
            code => Some(Awaited::Rank(code - 3)),
        };
        Status { last_collective: self.health.history.recent().pop(), awaited }
    }

    /// Has `peer` compare its calls with ours, and finds out if it is gone. Its answer appears in
    /// [`answer_of`](Self::answer_of).
    pub fn ask(&self, peer: usize) {
        lock(&self.mail).statuses.remove(&peer);
        self.command(Command::Ask(peer));
    }

    pub fn answer_of(&self, peer: usize) -> Option<Status> {
        lock(&self.mail).statuses.get(&peer).copied()
    }

    /// Numbers the steps of exchanges, which all ranks make in the same order.
    pub fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn post(&self, peer: usize, serial: u64, items: Vec<Vec<u8>>) {
        self.command(Command::Send(peer, Message::Parcel { serial, items }));
    }

    /// Whether every parcel, one for each serial number, has left the queue.
    pub fn has_posted_all(&self) -> bool {
        self.posted.load(Ordering::Acquire) == self.serial.load(Ordering::Relaxed)
    }

    pub fn collect(&self, peer: usize, serial: u64) -> Option<Vec<Vec<u8>>> {
        lock(&self.mail).parcels.remove(&(peer, serial))
    }
}

/// Data links for backends. Each pair of ranks has at most one connection in each lane.
impl Control {
    #[inline]
    pub fn lanes_opened(&self) -> usize {
        self.lanes_opened.load(Ordering::Acquire)
    }

    /// Starts to open a link, unless it is open or on its way.
    pub fn open_lane(&self, peer: usize, lane: u8) {
        let mut mail = lock(&self.mail);
        if !mail.lanes.contains_key(&(peer, lane)) && !self.health.has_left(peer) {
            mail.lanes.insert((peer, lane), Lane::Dialling);
            self.command(Command::OpenLane(peer, lane));
        }
    }

    /// Hands over the links in `lane` that have opened since the last time, whichever side asked for them.
    pub fn take_lanes(&self, lane: u8, mut adopt: impl FnMut(usize, TcpStream)) {
        for (&(peer, _), state) in lock(&self.mail).lanes.iter_mut().filter(|(key, _)| key.1 == lane) {
            match std::mem::replace(state, Lane::Taken) {
                Lane::Open(stream) => adopt(peer, stream),
                other => *state = other,
            }
        }
    }
}
