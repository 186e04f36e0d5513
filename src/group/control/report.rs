//! Gathers what a rank knows about its groups into a trace file.

use std::path::PathBuf;

use super::group::Control;
use super::node::Node;
use crate::bootstrap::config::Key;
use crate::group::trace::{Failure, GroupTrace, render};
use crate::types::error::{Result, error};

impl Control {
    fn trace(&self) -> GroupTrace {
        let own = self.health.own_failure().filter(|_| !self.health.has_only_withdrawn());
        let failure = own.or_else(|| self.health.fatal()).map(|error| self.export(error));
        GroupTrace {
            name: self.membership.name.clone(),
            members: self.membership.members.by_rank.iter().map(|member| member.node).collect(),
            failure: failure.as_ref().map(Failure::from),
            waiting_for: self.awaited_node(),
            calls: self.recorder.recent(),
        }
    }
}

impl Node<Control> {
    /// Returns the name and the contents of this rank's trace file.
    pub(super) fn render_trace(&self) -> (String, String) {
        let groups: Vec<_> = self.groups.all().iter().map(|control| control.trace()).collect();
        render(self.roster.job, (self.rank, self.roster.hosts.len()), &groups)
    }

    pub fn write_trace(&self) -> Result<PathBuf> {
        let unset = || error!(InvalidArgument, "trace_dir (ANYCCL_TRACE_DIR) is not set; expected a folder");
        let written = self.traces.as_ref().ok_or_else(unset)?.write(|| self.render_trace());
        written.map_err(|error| self.origins.name_file(&[Key::TraceDir], error))
    }

    /// Writes the trace, if a folder is set. An error is only logged, since it must not hide the failure that the trace
    /// is about.
    pub fn write_trace_after_failure(&self) {
        if let Some(Err(error)) = self.traces.as_ref().map(|_| self.write_trace()) {
            tracing::warn!("{error}");
        }
    }
}
