//! What a group has learned about its fastest methods. The search that learns it is in [`crate::coll::tune`].

mod cache;
mod choice;
mod profile;

pub(crate) use self::cache::{Entry, TuningCache};
pub(crate) use self::choice::{Case, Choice, Kind};
pub(crate) use self::profile::{open, write};
