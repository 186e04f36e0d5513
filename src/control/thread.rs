//! The control thread's event loop. It never blocks on any one peer.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::links::Link;
use super::message::{Member, Message};
use super::node::{Command, Node};
use crate::error::error;
use crate::net::{Door, Guard};
use crate::os::poll::PollSet;
use crate::sync::lock;

/// How long last words may take to go out, on a link that is still being opened.
pub(super) const LINGER: Duration = Duration::from_millis(200);

pub(super) struct Thread<'a> {
    pub node: &'a Node,
    pub guard: Guard,
    pub links: Vec<Link>,
    /// Nodes that have said goodbye, or whose doors are shut.
    pub gone: HashSet<usize>,
    /// Nodes whose links ended without a goodbye, and that have not been heard from since.
    pub lost: HashSet<usize>,
    /// Our seats, and who owes them an answer. Asking a stopped rank again and again would fill its socket.
    pub asked: HashSet<(u64, Member)>,
    /// Letters for seats that are only reserved so far.
    pub early: HashMap<u64, Vec<(Member, Message)>>,
    pub is_trace_due: bool,
}

pub(super) fn run(node: &Node, mut door: Door) {
    let Some(waker) = &node.waker else { return };
    let (links, gone, lost, asked, early) = Default::default();
    let mut thread = Thread { node, guard: door.guard.clone(), links, gone, lost, asked, early, is_trace_due: false };
    let (mut poll, mut commands) = (PollSet::default(), Vec::with_capacity(64));
    let mut stop_by: Option<Instant> = None;
    loop {
        poll.clear();
        for link in &thread.links {
            link.channel.watch(&mut poll);
        }
        waker.watch(&mut poll);
        let due = door.watch(&mut poll);
        poll.wait(due.into_iter().chain(stop_by.map(|end| end.saturating_duration_since(Instant::now()))).min());

        thread.read_links(&poll);
        match door.admit() {
            Ok(callers) => callers.into_iter().for_each(|(hello, channel)| thread.greet(&hello, channel)),
            Err(cause) => {
                for control in node.live_groups() {
                    thread.raise(&control, error!(Backend, "cannot accept a connection: {cause}"));
                }
                // The caller is still there, so without a pause this loop would spin.
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        waker.reset();
        std::mem::swap(&mut commands, &mut *lock(&node.commands));
        let goes_on = commands.drain(..).all(|command| thread.obey(command));
        if std::mem::take(&mut thread.is_trace_due) {
            node.write_trace_after_failure();
        }
        stop_by = stop_by.or_else(|| (!goes_on).then(|| Instant::now() + LINGER));
        if stop_by
            .is_some_and(|end| Instant::now() >= end || !thread.links.iter().any(|link| link.channel.has_unsent()))
        {
            return thread.say_goodbye();
        }
    }
}

impl Thread<'_> {
    /// Returns whether to go on.
    fn obey(&mut self, command: Command) -> bool {
        match command {
            Command::Send(control, to, message) => {
                let parcels = u64::from(matches!(message, Message::Parcel { .. }));
                self.write(control.seat(), to, message);
                control.mailroom.posted.fetch_add(parcels, Ordering::Release);
            }
            Command::Ask(control, peer) => self.ask(&control, peer),
            Command::Spread(control, notice) => self.tell_neighbours(&control, &[Message::Notice(notice)]),
            Command::OpenLane(control, peer, lane) => self.open_lane(&control, peer, lane),
            Command::Seated(seat) => self.catch_up(seat),
            Command::Leave(control) => self.leave(&control),
            Command::WriteTrace => self.is_trace_due = true,
            Command::Stop => return false,
        }
        true
    }
}
