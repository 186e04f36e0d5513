//! The control thread's event loop. It never blocks on any one peer.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::command::Command;
use super::dialler::{Dialler, stalled_groups, watch_for};
use super::group::Control;
use super::group_table::Lookup;
use super::handshake::{Hello, HelloReply, Purpose};
use super::lanes::{self, Lanes};
use super::links::{Event, Links, classify_failure};
use super::node::Node;
use super::reporter::Reporter;
use super::router::Router;
use super::stopping::Stopping;
use crate::bootstrap::net::{FramedStream, Listener};
use crate::group::failure::{Action, LinkHeader, Machine, Member, Notice, Scope};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket;
use crate::platform::sync::lock;
use crate::types::error::error;

struct Thread<'a> {
    node: &'a Node<Control>,
    dialler: Dialler<'a>,
    router: Router<'a>,
    links: Links,
    lanes: Lanes,
    reporter: Reporter,
    /// The nodes that are out of reach, by the address of their host, so that each host gets only one warning.
    silent: HashMap<IpAddr, HashSet<usize>>,
    /// What this process ran out of, if that made its last dial of a control link fail.
    shortage: Option<io::Error>,
    /// An empty list to exchange for the machine's actions. It is kept to save allocating one each time.
    actions: Vec<Action>,
    is_trace_due: bool,
    stopping: Option<Stopping>,
}

/// Runs the control thread until it has been told to stop and has said goodbye.
pub(super) fn run(node: &Node<Control>, mut listener: Listener) {
    let Some(waker) = &node.monitor.waker else { return };
    let (links, lanes, reporter, silent, shortage, actions, is_trace_due, stopping) = Default::default();
    let (dialler, router) = (Dialler::new(node), Router::new(node));
    let mut thread =
        Thread { node, dialler, router, links, lanes, reporter, silent, shortage, actions, is_trace_due, stopping };
    let (mut poll, mut commands) = (PollSet::default(), Vec::with_capacity(64));
    loop {
        poll.clear();
        thread.links.watch(&mut poll);
        thread.reporter.flush_and_watch(&mut poll);
        waker.watch(&mut poll);
        let lanes_due = thread.lanes.watch(&mut poll).map(|due| due.saturating_duration_since(Instant::now()));
        let stopping_due = thread.stopping.as_ref().map(Stopping::due_in);
        let dues = [listener.watch(&mut poll), lanes_due, stopping_due, node.monitor.due_in()];
        poll.wait(dues.into_iter().flatten().min());
        waker.reset();

        thread.links.read(&poll);
        // The machine runs before any new link is accepted, or the end of the old one would be taken for that of the
        // new.
        thread.run_machine();
        match listener.admit() {
            Ok(incoming) => incoming.into_iter().for_each(|(hello, framed)| thread.accept(&hello, framed)),
            Err(cause) => {
                for control in stalled_groups(node) {
                    control.health.raise(error!(Backend by control.health.rank, "cannot accept a connection: {cause}"));
                }
                // The connection is still waiting to be accepted, so without a pause this loop would spin.
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        std::mem::swap(&mut commands, &mut *lock(&node.commands));
        commands.drain(..).for_each(|command| thread.execute(command));
        thread.lanes.advance(&thread.dialler, &poll);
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
    fn execute(&mut self, command: Command<Control>) {
        match command {
            Command::Send(control, to, payload) => {
                self.router.send(control.context_id(), to, payload);
                self.carry_out_actions();
                control.inbox.note_exchange_sent();
            }
            Command::RequestStatus(control, peer) => self.router.request_status(&control, peer),
            Command::OpenLane(control, peer, id) => self.lanes.open(control, peer, id),
            Command::StepProtocol(control) => self.router.step_protocol(&control, None),
            Command::Leave(control) => {
                control.health.leave();
                self.router.forget_group(control.context_id());
                self.carry_out_actions();
                self.lanes.close_all(&control);
            }
            Command::WriteTrace => self.is_trace_due = true,
            Command::Stop => drop(self.stopping.get_or_insert_with(Stopping::new)),
        }
    }

    /// Takes the next step towards stopping, if that has been requested. Returns whether the thread may end.
    fn may_stop(&mut self) -> bool {
        let Some(mut stopping) = self.stopping.take() else { return false };
        if stopping.is_goodbye_due(self.node, &self.links, &self.lanes) {
            self.node.monitor.run(Machine::say_goodbye);
            self.carry_out_actions();
            stopping.note_goodbye(&self.node.monitor);
        }
        let is_done = stopping.is_done(&self.node.monitor, &self.links);
        self.stopping = Some(stopping);
        is_done
    }

    /// Tells the failure machine what has happened on the control links.
    fn run_machine(&mut self) {
        let events = self.links.events.drain(..);
        self.node.monitor.run(|machine| events.for_each(|(node, event)| event.apply(node, machine)));
    }

    fn carry_out_actions(&mut self) {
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
            Action::Dial { node, header } => self.open_link(node, header),
            Action::Write { node, frame } => self.links.write(node, &frame),
            Action::Close { node } => self.links.reset_outgoing(node),
            Action::Deliver { from, context_id, payload } => self.router.deliver(from, context_id, payload),
            Action::ReportFailure { context_id, notice } => self.report_failure(context_id, &notice),
            Action::ReportDeparture { from, context_id } => {
                if let Lookup::Live(control) = self.node.groups.get(context_id) {
                    control.rank_of(from).inspect(|&peer| control.lanes.stop_writing_to(peer));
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
                self.router.forget_node(node);
            }
        }
    }

    fn report_failure(&mut self, context_id: u64, notice: &Notice) {
        self.is_trace_due |= notice.scope == Scope::Everyone;
        if let Lookup::Live(control) = self.node.groups.get(context_id) {
            let (rank, group) = (control.health.rank, &control.membership.name);
            tracing::debug!(rank, group, origin = notice.origin, "learned of a failure: {}", notice.error);
        }
    }

    fn report_silence(&mut self, node: usize, is_refusing: bool) {
        let (rank, host, limit) = (self.node.rank, self.node.roster.addresses[node].ip(), self.node.host_timeout);
        let nodes = self.silent.entry(host).or_default();
        if nodes.insert(node) && nodes.len() == 1 {
            let reason = match &self.shortage {
                Some(cause) => cause.to_string(),
                None if is_refusing => format!("its host {host} refuses connections"),
                None => format!("its host {host} does not answer"),
            };
            tracing::warn!(
                "rank {rank} cannot reach rank {node}: {reason}. It is tried again and again, and calls wait for it \
                 for {limit:?} (host_timeout)"
            );
        }
    }

    /// Notes that `node` is no longer silent. Returns its host, if it was the last node there that was out of reach.
    fn end_silence(&mut self, node: usize) -> Option<IpAddr> {
        let host = self.node.roster.addresses[node].ip();
        let nodes = self.silent.get_mut(&host)?;
        (nodes.remove(&node) && nodes.is_empty()).then_some(host)
    }

    fn open_link(&mut self, node: usize, header: LinkHeader) {
        self.links.reset_outgoing(node);
        let serial = header.serial;
        self.shortage = None;
        match self.dialler.dial(node, Purpose::Control(header)) {
            Ok(framed) => self.links.add_outgoing(node, serial, framed),
            Err(cause) => {
                self.links.events.push((node, Event::Update { serial, update: classify_failure(&cause) }));
                self.shortage = Some(cause).filter(socket::is_exhaustion);
            }
        }
    }

    fn accept(&mut self, hello: &Hello, mut framed: FramedStream) {
        let &Hello { job, from: node, to, purpose } = hello;
        if job != self.node.roster.job || to != self.node.rank {
            return framed.send(&HelloReply::WrongRank);
        }
        match purpose {
            Purpose::Control(header) => {
                if self.node.monitor.run(|machine| machine.accept_link(node, header)) {
                    let _ = socket::set_keepalive(framed.stream(), watch_for(self.node, purpose));
                    self.links.add_incoming(node, framed);
                }
            }
            Purpose::Lane { from_context_id, to_context_id, id } => {
                lanes::accept(self.node, Member { node, context_id: from_context_id }, to_context_id, id, framed);
            }
            Purpose::Report { with_trace } => self.reporter.answer(self.node, with_trace, framed),
        }
    }
}
