//! Answers `anyccl status`. The control thread reads what the calls have recorded anyway, so they pay nothing for it.

use std::collections::VecDeque;

use super::group::Control;
use super::node::Node;
use crate::bootstrap::net::FramedStream;
use crate::group::status::{CallReport, GroupReport, RankReport};
use crate::platform::os::poll::PollSet;
use crate::types::signature::Signature;

/// The most reports that wait for a slow reader. Past this number the oldest is dropped.
const MAX_UNSENT: usize = 4;

/// The connections that have not taken all of their report yet.
#[derive(Default)]
pub(super) struct Reporter(VecDeque<FramedStream>);

impl Reporter {
    pub fn answer(&mut self, node: &Node<Control>, with_trace: bool, mut stream: FramedStream) {
        let mut groups = node.groups.live();
        groups.sort_by_key(|control| control.context_id());
        let (groups, trace) = (groups.iter().map(|it| it.report()).collect(), with_trace.then(|| node.render_trace()));
        stream.send(&RankReport { pid: std::process::id(), groups, trace });
        self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_UNSENT));
        self.0.push_back(stream);
    }

    /// Writes what the sockets will take, closes those that are done, and adds the rest to `poll`.
    pub fn flush_and_watch(&mut self, poll: &mut PollSet) {
        // The reader sends nothing, so input means that it has gone.
        self.0.retain_mut(|stream| matches!(stream.receive::<()>(0), Ok(None)) && stream.has_unsent());
        self.0.iter().for_each(|stream| _ = stream.watch(poll));
    }
}

impl Control {
    fn report(&self) -> GroupReport {
        GroupReport {
            name: self.membership.name.clone(),
            members: self.membership.members.by_rank.iter().map(|member| member.node).collect(),
            backend: self.backend.get().cloned(),
            collectives: self.health.history.recent().pop().map_or(0, Signature::sequence),
            bytes: self.recorder.bytes(),
            call: self.recorder.unfinished().map(|call| CallReport { waiting_for: self.awaited_node(), ..call }),
            failure: self.health.own_failure().or_else(|| self.health.fatal()).map(|it| self.export(it).to_string()),
        }
    }
}
