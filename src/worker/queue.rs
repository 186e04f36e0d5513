//! A bounded list of work for one thread, which knows how much of it is unfinished.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::error::{Result, require};
use crate::sync::lock;
use crate::validate::MAX_BATCH;

/// The most unfinished calls of one worker, and again the most posted transfers.
const LIMIT: usize = MAX_BATCH;

struct State<T> {
    waiting: VecDeque<T>,
    unfinished: usize,
    is_closed: bool,
}

pub(super) struct Queue<T> {
    state: Mutex<State<T>>,
    filled: Condvar,
    emptied: Condvar,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        let state = Mutex::new(State { waiting: VecDeque::new(), unfinished: 0, is_closed: false });
        Self { state, filled: Condvar::new(), emptied: Condvar::new() }
    }

    /// Counts `count` more as unfinished, if there is room. Each must be ended with [`finish`](Self::finish).
    pub fn admit(&self, count: usize, what: &str) -> Result<()> {
        let mut state = lock(&self.state);
        require!(
            state.unfinished + count <= LIMIT,
            "the worker's limit is {LIMIT} unfinished {what}; wait for some first"
        );
        state.unfinished += count;
        Ok(())
    }

    /// To be called before the program hears of it, which may then count on the room.
    pub fn finish(&self) {
        let mut state = lock(&self.state);
        state.unfinished -= 1;
        if state.unfinished == 0 {
            self.emptied.notify_all();
        }
    }

    pub fn push(&self, items: impl IntoIterator<Item = T>) {
        lock(&self.state).waiting.extend(items);
        self.filled.notify_one();
    }

    /// Waits for an item. `None` once the queue is closed, and all that was admitted has finished.
    pub fn pop(&self) -> Option<T> {
        self.wait_for(&self.filled, |state| !state.waiting.is_empty() || (state.is_closed && state.unfinished == 0))
            .waiting
            .pop_front()
    }

    pub fn try_pop(&self) -> Option<T> {
        lock(&self.state).waiting.pop_front()
    }

    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.filled.notify_one();
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.state).unfinished == 0
    }

    pub fn wait_until_idle(&self) {
        drop(self.wait_for(&self.emptied, |state| state.unfinished == 0));
    }

    fn wait_for(&self, event: &Condvar, is_met: impl Fn(&State<T>) -> bool) -> MutexGuard<'_, State<T>> {
        event.wait_while(lock(&self.state), |state| !is_met(state)).unwrap_or_else(PoisonError::into_inner)
    }
}
