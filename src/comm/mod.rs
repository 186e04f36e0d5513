//! The interface between programs and backends.
//!
//! A program gives a [`Call`](call::Call) to a [`Communicator`](communicator::Communicator), whose `run` validates and
//! numbers it. A [`Backend`](backend::Backend) makes a communicator from a [`Group`](group::Group), which holds what
//! all of that communicator's calls share. `split` and `shrink` are in [`regroup`].

#[cfg(feature = "shm")]
pub(crate) mod allocations;
pub(crate) mod backend;
pub(crate) mod blocks;
pub(crate) mod call;
pub(crate) mod channel;
pub(crate) mod communicator;
#[cfg_attr(not(nccl_common), expect(dead_code))]
pub(crate) mod device_calls;
pub(crate) mod group;
pub(crate) mod pattern;
pub(crate) mod regroup;
pub(crate) mod shared;
pub(crate) mod tuning;
pub(crate) mod validate;
