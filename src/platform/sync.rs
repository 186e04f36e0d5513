//! Locking and deadline helpers that cannot panic.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Locks without the panic that poisoning would cause. No critical section here leaves its data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns `start + limit`. The limit is capped at ten years, so that the sum cannot overflow.
pub(crate) fn deadline(start: Instant, limit: Duration) -> Instant {
    start + limit.min(Duration::from_secs(10 * 365 * 86_400))
}
