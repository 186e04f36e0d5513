//! The atomics that `ring` and `fifo` use. `tests/loom.rs` compiles those two files with loom's atomics instead.

pub(super) use std::sync::atomic::{AtomicU64, Ordering};
