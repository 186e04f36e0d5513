//! Forms a job out of processes that know only their settings.
//!
//! [`Config`](config::Config) gathers the settings. Rank 0, the root, publishes its address in a
//! [`Store`](store::Store), and the other ranks, its clients, [`join`] it over [`net`]. Each comes away with a
//! [`Roster`](join::Roster) of all the ranks' addresses.

pub(crate) mod config;
pub(crate) mod join;
pub(crate) mod net;
pub(crate) mod store;
