//! What a group has learned about its fastest methods. The search that learns it is in [`crate::coll::tune`].
//!
//! Calls are grouped into [`Case`]s, and the [`TuningCache`] holds the best [`Choice`] for each. A *profile* is that
//! cache as a file, which [`open`] loads and [`write()`] saves.

mod cache;
mod choice;
mod profile;

pub(crate) use self::cache::{CacheEntry, TuningCache};
pub(crate) use self::choice::{Case, Choice, Kind};
pub(crate) use self::profile::{open, write};
