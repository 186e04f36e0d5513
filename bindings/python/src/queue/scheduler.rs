//! Runs a communicator's work items one at a time, in the order in which they were made.
//!
//! A thread of the queue's own runs the items that nobody waits for. A caller that waits runs them itself, which saves
//! two wake-ups. Nothing here holds the GIL while it waits, and no lock is held while a signal handler runs.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use anyccl::{Communicator, Error, ErrorKind, Result};
use pyo3::prelude::*;

use super::work_item::WorkItem;
use crate::errors::invalid;
use crate::handle::{CLOSED, Handle};
use crate::signals;

#[derive(Default)]
struct State {
    waiting: VecDeque<Arc<WorkItem>>,
    /// The thread that is using the communicator.
    runner: Option<usize>,
    /// How many callers are asleep on `runner_finished`. Waking none would still cost a system call.
    sleepers: usize,
    /// The callbacks of items that have ended while nobody was waiting for them.
    callbacks: VecDeque<Py<PyAny>>,
    has_thread: bool,
    is_closed: bool,
}

pub struct Scheduler {
    pub handle: Py<Handle>,
    state: Mutex<State>,
    /// Wakes the callers when the runner has finished.
    runner_finished: Condvar,
    /// Wakes the queue's thread when there may be an item for it.
    item_ready: Condvar,
    /// Wakes [`next_ended`](Self::next_ended) when a callback is due or the queue is closed.
    callback_ready: Condvar,
    /// The value of [`signals::forks`] in the process that made the queue.
    forks: usize,
}

/// A number that no other living thread has.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}

/// Held by the thread that is using the communicator. Dropping it lets the next one in.
struct RunnerGuard<'a>(&'a Scheduler);

impl Drop for RunnerGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.runner = None;
        if state.sleepers > 0 {
            self.0.runner_finished.notify_all();
        }
        if !state.waiting.is_empty() {
            self.0.item_ready.notify_one();
        }
    }
}

impl Scheduler {
    pub fn new(handle: Py<Handle>) -> Self {
        let [runner_finished, item_ready, callback_ready] = Default::default();
        Self { handle, state: Mutex::default(), runner_finished, item_ready, callback_ready, forks: signals::forks() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails in a forked child, which has none of the threads that may have been holding the lock or the communicator.
    pub fn check_process(&self) -> Result<()> {
        let forked = || invalid("this is a forked child, and the group belongs to its parent; make a new one here");
        (self.forks == signals::forks()).then_some(()).ok_or_else(forked)
    }

    fn become_runner(&self, mut state: MutexGuard<'_, State>) -> RunnerGuard<'_> {
        state.runner = Some(this_thread());
        RunnerGuard(self)
    }

    fn run_first(&self, mut state: MutexGuard<'_, State>) {
        let Some(item) = state.waiting.pop_front() else { return };
        let _runner = self.become_runner(state);
        if let Some(callback) = item.run(self.handle.get()) {
            self.schedule_callback(callback);
        }
    }

    pub fn schedule_callback(&self, callback: Py<PyAny>) {
        self.state().callbacks.push_back(callback);
        self.callback_ready.notify_one();
    }

    /// Returns with the lock once `is_met` holds, or `None` at the deadline or when a signal handler has raised.
    ///
    /// With no deadline it runs items meanwhile, but none with steps in Python. A handler could interrupt those, and
    /// its own calls would then land in the middle of the item.
    fn wait_until(&self, deadline: Option<Instant>, is_met: impl Fn(&State) -> bool) -> Option<MutexGuard<'_, State>> {
        let mut next_check = None;
        loop {
            let mut state = self.state();
            if is_met(&state) {
                return Some(state);
            }
            let now = Instant::now();
            if now >= *next_check.get_or_insert(now + signals::CHECK_EVERY) {
                drop(state);
                next_check = None;
                (!signals::has_raised()).then_some(())?;
            } else if deadline.is_none()
                && state.runner.is_none()
                && state.waiting.front().is_some_and(|item| !item.needs_python)
            {
                self.run_first(state);
            } else {
                let left = deadline.map_or(Some(Duration::MAX), |deadline| deadline.checked_duration_since(now))?;
                state.sleepers += 1;
                let waited = self.runner_finished.wait_timeout(state, left.min(signals::CHECK_EVERY));
                waited.unwrap_or_else(PoisonError::into_inner).0.sleepers -= 1;
            }
        }
    }

    fn wait_until_idle(&self, deadline: Option<Instant>) -> Option<MutexGuard<'_, State>> {
        self.wait_until(deadline, |state| state.runner.is_none() && state.waiting.is_empty())
    }

    /// Makes blocking calls once every earlier item has ended. An item's own steps in Python make theirs at once.
    pub fn run_now<T>(&self, calls: impl FnOnce(&mut dyn Communicator) -> Result<T>) -> Result<T> {
        self.check_process()?;
        let (handle, me) = (self.handle.get(), this_thread());
        let may_run = |state: &State| state.runner.map_or(state.waiting.is_empty(), |runner| runner == me);
        let Some(state) = self.wait_until(None, may_run) else {
            // Otherwise the other ranks would take this rank's next call for this one.
            handle.abort();
            return Err(Error::new(ErrorKind::Aborted, "the call was interrupted"));
        };
        let _runner = Some(state).filter(|state| state.runner.is_none()).map(|state| self.become_runner(state));
        handle.with_communicator(calls)
    }

    /// Queues an item. With `limit` items waiting, the caller first does some of their work, as a waiting caller would.
    pub fn push(self: &Arc<Self>, item: Arc<WorkItem>, limit: usize) -> Result<()> {
        self.check_process()?;
        let has_room = |state: &State| state.waiting.len() < limit || state.runner == Some(this_thread());
        let mut state = self.wait_until(None, has_room).unwrap_or_else(|| self.state());
        if state.is_closed {
            return Err(invalid(CLOSED));
        }
        if !state.has_thread {
            let scheduler = Arc::clone(self);
            let started = thread::Builder::new().name("anyccl-queue".into()).spawn(move || scheduler.serve());
            started.map_err(|cause| Error::new(ErrorKind::Backend, format!("cannot start a thread: {cause}")))?;
            state.has_thread = true;
        }
        state.waiting.push_back(item);
        drop(state);
        self.item_ready.notify_one();
        Ok(())
    }

    fn serve(&self) {
        loop {
            let must_wait = |state: &mut State| match state.waiting.is_empty() {
                true => !state.is_closed,
                false => state.runner.is_some(),
            };
            let state = self.item_ready.wait_while(self.state(), must_wait).unwrap_or_else(PoisonError::into_inner);
            if state.waiting.is_empty() {
                return;
            }
            self.run_first(state);
        }
    }

    /// Waits for an item, and returns whether it has ended.
    pub fn wait_for(&self, item: &WorkItem, deadline: Option<Instant>) -> bool {
        self.wait_until(deadline, |_| item.has_ended()).is_some()
    }

    /// Waits for the next callback whose item has ended. Returns `None` once the queue is closed.
    pub fn next_ended(&self) -> Option<Py<PyAny>> {
        let must_wait = |state: &mut State| state.callbacks.is_empty() && !state.is_closed;
        self.callback_ready
            .wait_while(self.state(), must_wait)
            .unwrap_or_else(PoisonError::into_inner)
            .callbacks
            .pop_front()
    }

    /// Lets the items finish, and aborts those that have not by the deadline.
    pub fn drain(&self, deadline: Option<Instant>) {
        // The garbage collector may close a group from inside one of its items.
        let is_in_item = self.state().runner == Some(this_thread());
        if !is_in_item && self.wait_until_idle(deadline).is_none() {
            self.handle.get().abort();
            drop(self.wait_until_idle(None));
        }
    }

    /// Refuses later items, and lets the threads end.
    pub fn close(&self) {
        self.state().is_closed = true;
        self.item_ready.notify_one();
        self.callback_ready.notify_all();
    }
}
