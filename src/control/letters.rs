//! What the control thread does with the messages of a group.

use super::Control;
use super::health::{Departure, Notice, Reach};
use super::message::{Doing, Frame, Member, Message, Status};
use super::node::Seat;
use super::thread::Thread;
use crate::error::Error;
use crate::sync::lock;

/// What a rank that has left a group tells its members.
fn last_words(control: &Control) -> Vec<Message> {
    let notices = control.health.standing_notices().into_iter().map(Message::Notice);
    notices.chain(control.decision()).chain([Message::Bye { calls: Some(control.health.history.recent()) }]).collect()
}

impl Thread<'_> {
    pub fn write(&mut self, from: u64, to: Member, message: Message) {
        self.send(to.node, Frame::Letter { from, to: to.seat, message });
    }

    /// What a node that we have only just met must hear before anything else.
    pub fn introduction(&self, node: usize) -> Vec<Frame> {
        let mut frames = Vec::new();
        for control in self.node.known_groups() {
            if let Some(peer) = control.rank_of_node(node) {
                let (from, to) = (control.seat(), control.member(peer).seat);
                let notices = control.health.standing_notices().into_iter();
                frames.extend(notices.map(|notice| Frame::Letter { from, to, message: Message::Notice(notice) }));
            }
        }
        frames
    }

    pub fn ask(&mut self, control: &Control, peer: Member) {
        if self.asked.insert((control.seat(), peer)) {
            let _ = lock(&control.mailroom.mail)
                .statuses
                .extract_if(|&member, status| member == peer && status.is_none())
                .next();
            self.write(control.seat(), peer, Message::Ask { calls: control.health.history.recent() });
        }
    }

    /// Writes to the members that we have a link to.
    pub fn tell_neighbours(&mut self, control: &Control, messages: &[Message]) {
        for link in self.links.iter_mut().filter(|link| link.lane.is_none()) {
            if let Some(peer) = control.rank_of_node(link.node) {
                let (from, to) = (control.seat(), control.member(peer).seat);
                messages.iter().cloned().for_each(|message| link.send(Frame::Letter { from, to, message }));
            }
        }
    }

    pub fn leave(&mut self, control: &Control) {
        self.tell_neighbours(control, &last_words(control));
        self.asked.retain(|&(seat, _)| seat != control.seat());
        self.links.retain(|link| link.lane.is_none_or(|lane| lane.own_seat != control.seat()));
        lock(&control.mailroom.mail).lanes.clear();
    }

    fn learn(&mut self, control: &Control, notice: Notice) {
        if control.health.learn(&notice) {
            let (rank, group) = (control.health.rank, &control.charter.name);
            tracing::debug!(rank, group, origin = notice.origin, "learned of a failure: {}", notice.error);
            self.is_trace_due |= notice.reach == Reach::Everyone;
            self.tell_neighbours(control, &[Message::Notice(notice)]);
        }
    }

    /// Ends a group for everyone.
    pub fn raise(&mut self, control: &Control, error: Error) {
        self.learn(control, Notice { origin: control.health.rank, error, reach: Reach::Everyone });
    }

    /// Tells a new group what happened before it was there.
    pub fn catch_up(&mut self, seat: u64) {
        self.deliver_early(seat);
        if let Seat::Live(control) = self.node.seat(seat) {
            self.gone.clone().into_iter().for_each(|node| self.tell_of_absence(&control, node));
        }
    }

    fn deliver_early(&mut self, seat: u64) {
        self.early.remove(&seat).into_iter().flatten().for_each(|(from, message)| self.deliver(from, seat, message));
    }

    pub fn deliver(&mut self, from: Member, seat: u64, message: Message) {
        let is_question = matches!(message, Message::Ask { .. });
        let mut answers = match self.node.seat(seat) {
            Seat::Live(control) => {
                self.deliver_early(seat);
                return self.read(&control, from, message);
            }
            Seat::Reserved if is_question => {
                vec![Message::Status(Status { last_collective: None, doing: self.node.distraction() })]
            }
            Seat::Reserved => return self.early.entry(seat).or_default().push((from, message)),
            // Answering an answer could go on for ever.
            _ if !message.wants_answer() => return,
            Seat::Departed(control) => {
                last_words(&control).into_iter().chain(is_question.then(|| Message::Status(control.status()))).collect()
            }
            Seat::Empty(decision) => {
                let status = Message::Status(Status { last_collective: None, doing: Doing::Nothing });
                decision
                    .into_iter()
                    .chain([Message::Bye { calls: None }])
                    .chain(is_question.then_some(status))
                    .collect()
            }
        };
        answers.drain(..).for_each(|answer| self.write(seat, from, answer));
    }

    fn read(&mut self, control: &Control, from: Member, message: Message) {
        let mail = || lock(&control.mailroom.mail);
        match (message, control.rank_of(from)) {
            (Message::Ask { calls }, peer) => {
                let compare = |peer| control.health.history.compare(control.health.rank, peer, &calls);
                peer.and_then(compare).into_iter().for_each(|mismatch| self.raise(control, mismatch));
                // A failure of our own may still be waiting its turn to spread, and has to arrive before the answer.
                let (status, notices) = (control.status(), control.health.standing_notices());
                let answers = notices.into_iter().map(Message::Notice).chain([Message::Status(status)]);
                answers.for_each(|answer| self.write(control.seat(), from, answer));
            }
            (Message::Status(status), _) => {
                self.asked.remove(&(control.seat(), from));
                let mut mail = mail();
                if let Some(None) = mail.statuses.get(&from) {
                    drop(mail);
                    return self.ask(control, from);
                }
                mail.statuses.insert(from, Some(status));
            }
            (_, None) => {}
            (Message::Parcel { serial, items }, Some(peer)) => drop(mail().parcels.insert((peer, serial), items)),
            (Message::Notice(notice), _) => self.learn(control, notice),
            (Message::Bye { calls }, Some(peer)) => control.health.mark_left(peer, Departure::Announced(calls)),
            (Message::Motion { attempt, motion }, Some(peer)) => match control.decision() {
                Some(answer @ Message::Motion { attempt: decided, .. }) if decided >= attempt => {
                    if !motion.is_decision() {
                        self.write(control.seat(), from, answer);
                    }
                }
                _ => drop(mail().motions.insert((attempt, motion.kind(), peer), motion)),
            },
        }
    }
}

impl Message {
    fn wants_answer(&self) -> bool {
        match self {
            Self::Parcel { .. } | Self::Ask { .. } => true,
            Self::Motion { motion, .. } => !motion.is_decision(),
            Self::Status(_) | Self::Notice(_) | Self::Bye { .. } => false,
        }
    }
}
