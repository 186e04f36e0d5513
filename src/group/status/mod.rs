//! What a running job shows to `anyccl status`.
//!
//! Each rank publishes a [`notice`] that its user's processes can find on its host. With that, an
//! [`Inspector`](super::inspector::Inspector) can call the control thread of every rank, and gets a [`report`] from each.

mod notice;
mod report;

pub(crate) use self::notice::{Notice, RankNotice};
pub use self::notice::{Waiting, waiting_processes};
pub use self::report::{CallReport, GroupReport, RankReport};
