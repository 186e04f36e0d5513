//! The control links' sockets. What it means when one of them ends is for the failure machine to say.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use super::handshake::HelloReply;
use crate::bootstrap::net::FramedStream;
use crate::group::failure::{Frame, LinkUpdate, Machine};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket;

/// Something that has happened on a link with some node.
pub(super) enum Event {
    Update { serial: u64, update: LinkUpdate },
    Frame(Frame),
    HangUp,
}

impl Event {
    pub fn apply(self, node: usize, machine: &mut Machine) {
        match self {
            Self::Update { serial, update } => machine.update_link(node, serial, update),
            Self::Frame(frame) => machine.receive(node, frame),
            Self::HangUp => machine.hang_up(node),
        }
    }
}

/// Classifies the error with which a link that this rank dialled has failed.
pub(super) fn classify_failure(cause: &io::Error) -> LinkUpdate {
    use ErrorKind::*;
    match cause.kind() {
        ConnectionRefused | PermissionDenied | InvalidData => LinkUpdate::Refused,
        UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe => LinkUpdate::Reset,
        _ => LinkUpdate::Silence,
    }
}

/// A link that this rank has dialled, and writes on.
struct Outgoing {
    framed: FramedStream,
    serial: u64,
    last_update: Option<LinkUpdate>,
    /// The link's position in the poll set.
    position: usize,
    /// Whether the kernel would reset the link if this process died now. A FIN tells the other side that it has heard
    /// all that we ever did, so there must be none while we hold back frames.
    would_reset: bool,
}

impl Outgoing {
    fn set_reset_on_close(&mut self, resets: bool) {
        if std::mem::replace(&mut self.would_reset, resets) != resets {
            socket::reset_on_close(self.framed.stream(), resets);
        }
    }

    fn note_update(&mut self, update: LinkUpdate, report: &mut impl FnMut(Event)) {
        self.last_update = Some(update);
        report(Event::Update { serial: self.serial, update });
    }

    /// Reads the peer's reply and reports what has changed. Returns whether the link is still open.
    fn read(&mut self, mut report: impl FnMut(Event)) -> bool {
        let reply = self.framed.receive::<HelloReply>(FramedStream::UNTRUSTED_LIMIT);
        self.set_reset_on_close(self.framed.has_unsent());
        if self.last_update.is_none() && socket::is_connected(self.framed.stream()) {
            self.note_update(LinkUpdate::Connected, &mut report);
        }
        let update = match reply {
            Ok(None) => return true,
            Ok(Some(HelloReply::Accepted)) => LinkUpdate::Accepted,
            Ok(Some(_)) => LinkUpdate::Refused,
            Err(cause) => classify_failure(&cause),
        };
        self.note_update(update, &mut report);
        self.set_reset_on_close(self.framed.has_unsent() || update != LinkUpdate::Accepted);
        update == LinkUpdate::Accepted
    }
}

#[derive(Default)]
pub(super) struct Links {
    outgoing: BTreeMap<usize, Outgoing>,
    /// The links that other nodes have dialled, with their positions in the poll set.
    incoming: BTreeMap<usize, (FramedStream, usize)>,
    /// What the machine has yet to be told, by node.
    pub events: Vec<(usize, Event)>,
}

impl Links {
    pub fn add_outgoing(&mut self, node: usize, serial: u64, framed: FramedStream) {
        let mut link = Outgoing { framed, serial, last_update: None, position: usize::MAX, would_reset: false };
        if link.read(|event| self.events.push((node, event))) {
            self.outgoing.insert(node, link);
        }
    }

    pub fn add_incoming(&mut self, node: usize, mut framed: FramedStream) {
        framed.send(&HelloReply::Accepted);
        self.incoming.insert(node, (framed, usize::MAX));
    }

    pub fn write(&mut self, node: usize, frame: &Frame) {
        if let Some(link) = self.outgoing.get_mut(&node) {
            link.framed.send(frame);
            link.set_reset_on_close(link.framed.has_unsent());
        }
    }

    pub fn reset_outgoing(&mut self, node: usize) {
        if let Some(mut link) = self.outgoing.remove(&node) {
            link.set_reset_on_close(true);
        }
    }

    pub fn close_incoming(&mut self, node: usize) {
        self.incoming.remove(&node);
    }

    /// Returns the link to `node`, if it has been accepted and the kernel has taken all that was written on it.
    pub fn flushed(&self, node: usize) -> Option<&FramedStream> {
        let link = self.outgoing.get(&node).filter(|link| link.last_update == Some(LinkUpdate::Accepted))?;
        Some(&link.framed).filter(|framed| !framed.has_unsent())
    }

    pub fn watch(&mut self, poll: &mut PollSet) {
        self.outgoing.values_mut().for_each(|link| link.position = link.framed.watch(poll));
        self.incoming.values_mut().for_each(|(framed, position)| *position = framed.watch(poll));
    }

    pub fn read(&mut self, poll: &PollSet) {
        // The incoming links are read first, since a rank's goodbye explains why the link to it has ended.
        self.incoming.retain(|&node, (framed, position)| {
            while poll.is_ready(*position) {
                match framed.receive(FramedStream::MEMBER_LIMIT) {
                    Ok(None) => break,
                    Ok(Some(frame)) => self.events.push((node, Event::Frame(frame))),
                    Err(cause) => {
                        let has_hung_up = socket::was_closed_by_owner(framed.stream(), &cause);
                        self.events.extend(has_hung_up.then_some((node, Event::HangUp)));
                        return false;
                    }
                }
            }
            true
        });
        self.outgoing
            .retain(|&node, link| !poll.is_ready(link.position) || link.read(|event| self.events.push((node, event))));
    }
}
