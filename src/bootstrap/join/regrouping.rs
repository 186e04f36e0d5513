//! Forms a grown job. Its ranks learn the root's handle from each other, so they need no store.

use std::net::IpAddr;
use std::time::Instant;

use super::rendezvous::Rendezvous;
use super::{BootstrapHandle, Roster, client, into_listed, root};
use crate::bootstrap::config::Config;
use crate::bootstrap::net::Listener;
use crate::types::error::Result;

/// Rank 0 of a grown job, from when it listens until the others have arrived.
pub(crate) struct NewRoot {
    pub handle: BootstrapHandle,
    listener: Listener,
}

impl NewRoot {
    pub fn listen(config: &Config, ip: IpAddr) -> Result<Self> {
        let (handle, listener) = root::listen(&Rendezvous::without_store(config, Instant::now())?, ip)?;
        Ok(Self { handle, listener })
    }

    pub fn join(self, config: &Config, deadline: Instant) -> Result<(Roster, Listener)> {
        let rendezvous = Rendezvous::without_store(config, deadline)?;
        into_listed(config, root::form_job(&rendezvous, &self.handle, self.listener)?)
    }
}

/// Joins the grown job of the root that listens at `handle`, as any rank but 0.
pub(crate) fn join_new_root(
    config: &Config,
    handle: &BootstrapHandle,
    deadline: Instant,
) -> Result<(Roster, Listener)> {
    into_listed(config, client::run_with(&Rendezvous::without_store(config, deadline)?, handle)?)
}
