//! Opens the data links of backends, and closes them without losing what is still on its way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dialler::Dialler;
use super::group::Control;
use super::group_table::Lookup;
use super::handshake::{HelloReply, Purpose};
use super::lane_table::LinkId;
use super::node::Node;
use crate::bootstrap::net::{Closer, FramedStream};
use crate::group::failure::{DIAL_TIMEOUT, Member};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket;
use crate::platform::sync;

/// A dial that is turned away waits a quarter of its age before it tries again, within these bounds. A closing link is
/// polled at the same intervals, since no event tells that the kernel has delivered everything.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

fn after_pause(since: Instant) -> Instant {
    Instant::now() + (since.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

/// A data link that this rank has asked for.
struct Opening {
    control: Arc<Control>,
    peer: usize,
    id: LinkId,
    since: Instant,
    /// The connection of the current attempt, and its position in the poll set.
    attempt: Option<(FramedStream, usize)>,
    /// When to try again, unless the current attempt has connected by then.
    due: Instant,
}

/// A data link of a group that this rank has left.
struct Closing {
    control: Arc<Control>,
    peer: usize,
    link: Closer,
    since: Instant,
    due: Instant,
}

#[derive(Default)]
pub(super) struct Lanes {
    opening: Vec<Opening>,
    closing: Vec<Closing>,
}

impl Lanes {
    pub fn open(&mut self, control: Arc<Control>, peer: usize, id: LinkId) {
        let now = Instant::now();
        self.opening.push(Opening { control, peer, id, since: now, attempt: None, due: now });
    }

    pub fn close_all(&mut self, control: &Arc<Control>) {
        self.opening.retain(|opening| !Arc::ptr_eq(&opening.control, control));
        for (peer, link) in control.lanes.drain() {
            let now = Instant::now();
            if !link.close() && control.health.may_receive(peer) {
                // The ping opens a control link, over which we hear if the peer fails, leaves or cannot be reached.
                control.node.monitor.run(|machine| machine.ping(control.member(peer).node));
                self.closing.push(Closing { control: Arc::clone(control), peer, link, since: now, due: now });
            }
        }
    }

    pub fn are_closed(&self) -> bool {
        self.closing.is_empty()
    }

    /// Returns when the lanes are next due even if no socket becomes ready.
    pub fn watch(&mut self, poll: &mut PollSet) -> Option<Instant> {
        for (framed, position) in self.opening.iter_mut().filter_map(|opening| opening.attempt.as_mut()) {
            *position = framed.watch(poll);
        }
        self.opening.iter().map(|opening| opening.due).chain(self.closing.iter().map(|closing| closing.due)).min()
    }

    /// Takes the next step with each link that is being opened or closed.
    pub fn advance(&mut self, dialler: &Dialler<'_>, poll: &PollSet) {
        let now = Instant::now();
        self.opening.retain_mut(|opening| opening.advance(dialler, poll, now));
        self.closing.retain_mut(|Closing { control, peer, link, since, due }| {
            if now < *due {
                return true;
            }
            *due = after_pause(*since);
            if link.close() || !control.health.may_receive(*peer) {
                return false;
            }
            let (rank, timeout) = (control.health.rank, control.node.timeout);
            let is_late = now >= sync::deadline(*since, timeout);
            if is_late {
                tracing::warn!("rank {peer} has not taken what rank {rank} sent before it left, {timeout:?} ago");
            }
            !is_late
        });
    }
}

impl Opening {
    /// Reads the peer's reply, or dials again if that is due. Returns whether the link is still being opened.
    fn advance(&mut self, dialler: &Dialler<'_>, poll: &PollSet, now: Instant) -> bool {
        let Self { control, peer, id, since, attempt, due } = self;
        // The peer may have dialled the same link meanwhile.
        if !control.lanes.is_dialling(*peer, *id) {
            return false;
        }
        if let Some((framed, _)) = attempt.as_mut().filter(|attempt| poll.is_ready(attempt.1)) {
            match framed.receive(FramedStream::UNTRUSTED_LIMIT) {
                Ok(None) => {}
                Ok(Some(reply @ (HelloReply::Accepted | HelloReply::Never))) => {
                    let accepted = attempt.take().filter(|_| reply == HelloReply::Accepted);
                    control.lanes.settle(*peer, *id, accepted.map(|(framed, _)| framed.into_connection()));
                    return false;
                }
                Ok(Some(HelloReply::Later | HelloReply::WrongRank)) | Err(_) => {
                    (*attempt, *due) = (None, after_pause(*since))
                }
            }
        }
        if now < *due {
            return true;
        }
        *due = now + DIAL_TIMEOUT;
        if attempt.as_ref().is_none_or(|(framed, _)| !socket::is_connected(framed.stream())) {
            *attempt = None;
            if control.health.has_left(*peer) || !id.is_affordable() {
                control.lanes.settle(*peer, *id, None);
                return false;
            }
            let Member { node, context_id } = control.member(*peer);
            let purpose = Purpose::Lane { from_context_id: control.context_id(), to_context_id: context_id, id: *id };
            match dialler.dial(node, purpose) {
                Ok(framed) => *attempt = Some((framed, usize::MAX)),
                Err(_) => *due = after_pause(*since),
            }
        }
        true
    }
}

/// Replies to a member that has dialled the data link `id` of the group with `context_id`.
pub(super) fn accept(node: &Node<Control>, from: Member, context_id: u64, id: LinkId, mut framed: FramedStream) {
    // The reservation is checked first, since a context id stops being reserved only after its group is in the table.
    let is_reserved = node.monitor.read(|machine| machine.is_reserved(context_id));
    let Lookup::Live(control) = node.groups.get(context_id) else {
        return framed.send(if is_reserved { &HelloReply::Later } else { &HelloReply::Never });
    };
    let Some(peer) = control.rank_of(from).filter(|&peer| !control.lanes.has_settled(peer, id)) else {
        return framed.send(&HelloReply::Never);
    };
    if !id.is_affordable() {
        return framed.send(&HelloReply::Never);
    }
    // When both sides dial at once, the lower rank's connection is kept.
    if control.lanes.is_dialling(peer, id) && node.rank < from.node {
        return framed.send(&HelloReply::Later);
    }
    let _ = socket::set_keepalive(framed.stream(), socket::Keepalive::Data(node.host_timeout));
    framed.send(&HelloReply::Accepted);
    control.lanes.settle(peer, id, Some(framed.into_connection()));
}
