//! Fallible allocation, for buffers so large that they may not fit. Rust's usual allocation would then abort the
//! process.

use crate::types::error::{Error, Result, error};

/// The memory that has to be left after a large allocation, so that the small infallible ones after it succeed.
const HEADROOM: usize = 1 << 20;

#[cold]
fn shortage(bytes: usize, purpose: &str) -> Error {
    error!(Backend, "out of memory or address space: cannot allocate {bytes} bytes for {purpose}; see `ulimit -v`")
}

/// Fails unless `bytes` could be allocated now, with room to spare.
pub(crate) fn check_room(bytes: usize, purpose: &str) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    let has_room = trial.try_reserve_exact(bytes.saturating_add(HEADROOM)).is_ok();
    // Without this, the optimiser may remove the unused allocation and assume that it succeeded.
    drop(std::hint::black_box(trial));
    if has_room { Ok(()) } else { Err(shortage(bytes, purpose)) }
}

/// An empty vector with room for `count` items.
pub(crate) fn with_capacity<T>(count: usize, purpose: &str) -> Result<Vec<T>> {
    let mut items = Vec::new();
    if items.try_reserve_exact(count).is_ok() && check_room(0, purpose).is_ok() {
        return Ok(items);
    }
    drop(items);
    Err(shortage(count.saturating_mul(size_of::<T>()), purpose))
}
