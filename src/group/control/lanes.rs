//! Opens the data links of backends, and closes them without losing what is still on its way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Control;
use super::message::{Answer, Purpose};
use super::node::ContextLookup;
use super::thread::Thread;
use crate::bootstrap::net::{Closer, FramedStream};
use crate::group::failure::{DIAL_TIMEOUT, Member};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket;
use crate::platform::sync;

/// A call that is turned away waits a quarter of its age before it tries again, within these bounds. So does a look at a
/// closing link, since no event tells that the kernel has delivered everything.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

fn after_pause(since: Instant) -> Instant {
    Instant::now() + (since.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

/// A data link that this rank has asked for.
struct Opening {
    control: Arc<Control>,
    peer: usize,
    id: u8,
    since: Instant,
    /// The current try, and its position in the poll set.
    call: Option<(FramedStream, usize)>,
    /// When to try again, unless the current try has connected by then.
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
    pub fn open(&mut self, control: Arc<Control>, peer: usize, id: u8) {
        let now = Instant::now();
        self.opening.push(Opening { control, peer, id, since: now, call: None, due: now });
    }

    pub fn close_all(&mut self, control: &Arc<Control>) {
        self.opening.retain(|opening| !Arc::ptr_eq(&opening.control, control));
        for (peer, link) in control.surrender_lanes() {
            let now = Instant::now();
            if !link.close() && control.health.may_receive(peer) {
                // Over a control link we hear if it fails, leaves or cannot be reached.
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
        for (channel, position) in self.opening.iter_mut().filter_map(|opening| opening.call.as_mut()) {
            *position = channel.watch(poll);
        }
        self.opening.iter().map(|opening| opening.due).chain(self.closing.iter().map(|closing| closing.due)).min()
    }
}

impl Thread<'_> {
    pub fn tend_lanes(&mut self, poll: &PollSet) {
        let (mut opening, now) = (std::mem::take(&mut self.lanes.opening), Instant::now());
        opening.retain_mut(|opening| self.tend(opening, poll, now));
        self.lanes.opening = opening;
        self.lanes.closing.retain_mut(|Closing { control, peer, link, since, due }| {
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

    /// Returns whether to go on.
    fn tend(&mut self, opening: &mut Opening, poll: &PollSet, now: Instant) -> bool {
        let Opening { control, peer, id, since, call, due } = opening;
        // The peer's own call may have come in.
        if !control.is_dialling(*peer, *id) {
            return false;
        }
        if let Some((channel, _)) = call.as_mut().filter(|call| poll.is_ready(call.1)) {
            match channel.receive(FramedStream::STRANGER_LIMIT) {
                Ok(None) => {}
                Ok(Some(answer @ (Answer::Welcome | Answer::Never))) => {
                    let welcomed = call.take().filter(|_| answer == Answer::Welcome);
                    control.settle_lane(*peer, *id, welcomed.map(|(channel, _)| channel.into_connection()));
                    return false;
                }
                Ok(Some(Answer::Later | Answer::Stranger)) | Err(_) => (*call, *due) = (None, after_pause(*since)),
            }
        }
        if now < *due {
            return true;
        }
        *due = now + DIAL_TIMEOUT;
        if call.as_ref().is_none_or(|(channel, _)| !socket::is_connected(channel.stream())) {
            *call = None;
            if control.health.has_left(*peer) {
                control.settle_lane(*peer, *id, None);
                return false;
            }
            let Member { node, context_id } = control.member(*peer);
            match self
                .dial(node, Purpose::Lane { from_context_id: control.context_id(), to_context_id: context_id, id: *id })
            {
                Ok(channel) => *call = Some((channel, usize::MAX)),
                Err(_) => *due = after_pause(*since),
            }
        }
        true
    }

    pub fn answer_lane(&mut self, from: Member, context_id: u64, id: u8, mut channel: FramedStream) {
        // In this order, since a context id stops being reserved only after its group is there.
        let is_reserved = self.node.monitor.read(|machine| machine.is_reserved(context_id));
        let ContextLookup::Live(control) = self.node.context_id(context_id) else {
            return channel.send(if is_reserved { &Answer::Later } else { &Answer::Never });
        };
        let Some(peer) = control.rank_of(from).filter(|&peer| !control.has_had_lane(peer, id)) else {
            return channel.send(&Answer::Never);
        };
        // When both sides dial at once, the lower rank's call stands.
        if control.is_dialling(peer, id) && self.node.rank < from.node {
            return channel.send(&Answer::Later);
        }
        let _ = socket::watch(channel.stream(), socket::Watch::Data(self.node.host_timeout));
        channel.send(&Answer::Welcome);
        control.settle_lane(peer, id, Some(channel.into_connection()));
    }
}
