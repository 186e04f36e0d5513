//! Gathers what a rank knows about its groups into a trace file.

use std::path::PathBuf;

use super::Control;
use super::node::Node;
use crate::group::failure::Doing;
use crate::group::trace::{Failure, GroupTrace};
use crate::types::error::{Result, error};

impl Control {
    fn trace(&self) -> GroupTrace {
        let own = self.health.own_failure().filter(|_| !self.health.has_only_withdrawn());
        let failure = own.or_else(|| self.health.fatal()).map(|error| self.export(error));
        let waiting_for = match self.long_wait() {
            Doing::WaitingFor(member) | Doing::Expecting(member) => Some(member.node),
            _ => None,
        };
        GroupTrace {
            name: self.membership.name.clone(),
            members: self.membership.members.by_rank.iter().map(|member| member.node).collect(),
            failure: failure.as_ref().map(Failure::from),
            waiting_for,
            calls: self.recorder.recent(),
        }
    }
}

impl Node {
    pub fn write_trace(&self) -> Result<PathBuf> {
        let unset = || error!(InvalidArgument, "trace_dir (ANYCCL_TRACE_DIR) is not set; expected a folder");
        let groups = || self.known_groups().iter().map(|control| control.trace()).collect();
        self.traces.as_ref().ok_or_else(unset)?.write(self.roster.hosts.len(), groups)
    }

    /// A trace that cannot be written must not hide the failure that it is about.
    pub fn write_trace_after_failure(&self) {
        if let Some(Err(error)) = self.traces.as_ref().map(|_| self.write_trace()) {
            tracing::warn!("{error}");
        }
    }
}
