use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Locks without the panic that poisoning would cause. No critical section here leaves its data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `start + limit`, for any limit. Ten years stand in for more.
pub(crate) fn deadline(start: Instant, limit: Duration) -> Instant {
    start + limit.min(Duration::from_secs(10 * 365 * 86_400))
}
