//! The control thread's event loop. It never blocks on any one peer.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::lanes::Lanes;
use super::links::{Event, Links, setback};
use super::message::{Answer, Hello, Purpose};
use super::node::{Command, ContextLookup, Node};
use super::stopping::Stopping;
use crate::bootstrap::net::{FramedStream, Guard, Listener};
use crate::group::failure::{Action, Greeting, Member, Notice, Reach, link_timeout};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket::{self, Watch};
use crate::platform::sync::lock;
use crate::types::error::error;

pub(super) struct Thread<'a> {
    pub node: &'a Node,
    guard: Guard,
    pub links: Links,
    pub lanes: Lanes,
    /// Our context ids, and who owes them an answer. Asking a stopped rank again and again would fill its socket.
    pub asked: HashSet<(u64, Member)>,
    /// The nodes that are out of reach, by the address of their host, which one warning is enough for.
    silent: HashMap<IpAddr, HashSet<usize>>,
    actions: Vec<Action>,
    is_trace_due: bool,
    pub stopping: Option<Stopping>,
}

pub(super) fn run(node: &Node, mut listener: Listener) {
    let Some(waker) = &node.monitor.waker else { return };
    let (links, lanes, asked, silent, actions, is_trace_due, stopping) = Default::default();
    let guard = listener.guard.clone();
    let mut thread = Thread { node, guard, links, lanes, asked, silent, actions, is_trace_due, stopping };
    let (mut poll, mut commands) = (PollSet::default(), Vec::with_capacity(64));
    loop {
        poll.clear();
        thread.links.watch(&mut poll);
        waker.watch(&mut poll);
        let lanes_due = thread.lanes.watch(&mut poll).map(|due| due.saturating_duration_since(Instant::now()));
        let stopping_due = thread.stopping.as_ref().map(Stopping::due_in);
        let dues = [listener.watch(&mut poll), lanes_due, stopping_due, node.monitor.due_in()];
        poll.wait(dues.into_iter().flatten().min());
        waker.reset();

        thread.links.read(&poll);
        // Before any new link is greeted, or the end of the old one would be taken for that of the new.
        thread.run_machine();
        match listener.admit() {
            Ok(callers) => callers.into_iter().for_each(|(hello, channel)| thread.greet(&hello, channel)),
            Err(cause) => {
                for control in node.live_groups() {
                    control.health.raise(error!(Backend by control.health.rank, "cannot accept a connection: {cause}"));
                }
                // The caller is still there, so without a pause this loop would spin.
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        std::mem::swap(&mut commands, &mut *lock(&node.commands));
        commands.drain(..).for_each(|command| thread.obey(command));
        thread.tend_lanes(&poll);
        thread.carry_out_actions();
        if std::mem::take(&mut thread.is_trace_due) {
            node.write_trace_after_failure();
        }
        if thread.may_stop() {
            return;
        }
    }
}

impl Thread<'_> {
    fn obey(&mut self, command: Command) {
        match command {
            Command::Send(control, to, post) => {
                self.post(control.context_id(), to, post);
                self.carry_out_actions();
                control.mailroom.posted.fetch_add(1, Ordering::Release);
            }
            Command::Ask(control, peer) => self.ask(&control, peer),
            Command::OpenLane(control, peer, lane) => self.lanes.open(control, peer, lane),
            Command::StepProtocol(control) => self.step_protocol(&control, None),
            Command::Leave(control) => {
                control.health.leave();
                self.asked.retain(|&(context_id, _)| context_id != control.context_id());
                self.carry_out_actions();
                self.lanes.close_all(&control);
            }
            Command::WriteTrace => self.is_trace_due = true,
            Command::Stop => drop(self.stopping.get_or_insert_with(Stopping::new)),
        }
    }

    fn run_machine(&mut self) {
        let events = self.links.events.drain(..);
        self.node.monitor.run(|machine| events.for_each(|(node, event)| event.tell(node, machine)));
    }

    pub fn carry_out_actions(&mut self) {
        let mut actions = std::mem::take(&mut self.actions);
        loop {
            self.node.monitor.take_actions(&mut actions);
            if actions.is_empty() {
                break;
            }
            actions.drain(..).for_each(|action| self.carry_out(action));
            if !self.links.events.is_empty() {
                self.run_machine();
            }
        }
        self.actions = actions;
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Dial { node, greeting } => self.open_link(node, greeting),
            Action::Write { node, frame } => self.links.write(node, &frame),
            Action::Close { node } => self.links.reset_outgoing(node),
            Action::Deliver { from, context_id, post } => self.deliver(from, context_id, post),
            Action::ReportFailure { context_id, notice } => self.report_failure(context_id, &notice),
            Action::ReportDeparture { from, context_id } => {
                if let ContextLookup::Live(control) = self.node.context_id(context_id) {
                    control.rank_of(from).inspect(|&peer| control.stop_writing_to(peer));
                }
            }
            Action::ReportSilence { node, is_refusing } => self.report_silence(node, is_refusing),
            Action::ReportReturn { node } => {
                if let Some(host) = self.end_silence(node) {
                    tracing::warn!("rank {} reaches host {host} again", self.node.rank);
                }
            }
            Action::ReportGone { node } => {
                self.end_silence(node);
                self.links.close_incoming(node);
                self.asked.retain(|(_, member)| member.node != node);
            }
        }
    }

    fn report_failure(&mut self, context_id: u64, notice: &Notice) {
        self.is_trace_due |= notice.reach == Reach::Everyone;
        if let ContextLookup::Live(control) = self.node.context_id(context_id) {
            let (rank, group) = (control.health.rank, &control.membership.name);
            tracing::debug!(rank, group, origin = notice.origin, "learned of a failure: {}", notice.error);
        }
    }

    fn report_silence(&mut self, node: usize, is_refusing: bool) {
        let (rank, host, limit) = (self.node.rank, self.node.roster.addresses[node].ip(), self.node.host_timeout);
        let nodes = self.silent.entry(host).or_default();
        if nodes.insert(node) && nodes.len() == 1 {
            let symptom = if is_refusing { "refuses connections" } else { "does not answer" };
            tracing::warn!(
                "rank {rank} cannot reach rank {node}: its host {host} {symptom}. It is tried again and again, and \
                 calls wait for it for {limit:?} (host_timeout)"
            );
        }
    }

    /// Returns the node's host, if no other node there is out of reach.
    fn end_silence(&mut self, node: usize) -> Option<IpAddr> {
        let host = self.node.roster.addresses[node].ip();
        let nodes = self.silent.get_mut(&host)?;
        (nodes.remove(&node) && nodes.is_empty()).then_some(host)
    }

    fn control_watch(&self) -> Watch {
        Watch::Control(link_timeout(self.node.host_timeout))
    }

    fn open_link(&mut self, node: usize, greeting: Greeting) {
        self.links.reset_outgoing(node);
        let serial = greeting.serial;
        match self.dial(node, Purpose::Control(greeting)) {
            Ok(channel) => self.links.add_outgoing(node, serial, channel),
            Err(cause) => self.links.events.push((node, Event::Progress { serial, progress: setback(&cause) })),
        }
    }

    /// If this process is short of descriptors or memory, that fails the groups which it shares with `node`.
    pub fn dial(&self, node: usize, purpose: Purpose) -> io::Result<FramedStream> {
        let watch = match purpose {
            Purpose::Control(_) => self.control_watch(),
            Purpose::Lane { .. } => Watch::Data(self.node.host_timeout),
        };
        let roster = &self.node.roster;
        let mut channel =
            FramedStream::dial_watched(roster.addresses[node], &self.guard, watch).inspect_err(|cause| {
                let groups = if socket::is_exhaustion(cause) { self.node.live_groups() } else { Vec::new() };
                let member = |control: &Arc<super::Control>| {
                    control.rank_of_node(node).filter(|&peer| !control.health.has_left(peer))
                };
                for (control, peer) in groups.iter().filter_map(|control| Some((control, member(control)?))) {
                    let rank = control.health.rank;
                    control.health.raise(error!(Backend by rank, "cannot open a connection to rank {peer}: {cause}"));
                }
            })?;
        channel.send(&Hello { job: roster.job, from: self.node.rank, to: node, purpose });
        Ok(channel)
    }

    fn greet(&mut self, hello: &Hello, mut channel: FramedStream) {
        let &Hello { job, from: node, to, purpose } = hello;
        if job != self.node.roster.job || to != self.node.rank {
            return channel.send(&Answer::Stranger);
        }
        match purpose {
            Purpose::Control(greeting) => {
                if self.node.monitor.run(|machine| machine.greet(node, greeting)) {
                    let _ = socket::watch(channel.stream(), self.control_watch());
                    self.links.add_incoming(node, channel);
                }
            }
            Purpose::Lane { from_context_id, to_context_id, id } => {
                self.answer_lane(Member { node, context_id: from_context_id }, to_context_id, id, channel);
            }
        }
    }
}
