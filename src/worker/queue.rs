//! A bounded queue of work for one thread. It also counts the work that has been admitted and is not finished.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::comm::validate::MAX_BATCH;
use crate::platform::sync::lock;
use crate::types::error::{Result, require};

/// The most unfinished calls that one worker takes. The same limit applies separately to its posted transfers.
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

    /// Counts one item as finished. Call this before the program hears of that, since it may then count on the room.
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
        let must_wait = |state: &mut State<T>| state.waiting.is_empty() && (!state.is_closed || state.unfinished > 0);
        self.filled.wait_while(lock(&self.state), must_wait).unwrap_or_else(PoisonError::into_inner).waiting.pop_front()
    }

    pub fn try_pop(&self) -> Option<T> {
        lock(&self.state).waiting.pop_front()
    }

    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.filled.notify_one();
    }

    /// Waits for at most `limit` until nothing is unfinished. Returns whether the queue is idle.
    pub fn wait_until_idle(&self, limit: Duration) -> bool {
        let waited = self.emptied.wait_timeout_while(lock(&self.state), limit, |state| state.unfinished > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0.unfinished == 0
    }
}
