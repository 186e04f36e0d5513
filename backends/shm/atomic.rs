//! The atomics of the protocols in `ring` and `inbox`. `tests/loom.rs` compiles those files against loom's instead.

pub(super) use std::sync::atomic::{AtomicU64, Ordering};
