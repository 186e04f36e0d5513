//! The control links' sockets. What it means when one of them ends is for the failure machine to say.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use super::message::Answer;
use crate::bootstrap::net::FramedStream;
use crate::group::failure::{Frame, Machine, Progress};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket;

/// Something that has happened on a link with some node.
pub(super) enum Event {
    Progress { serial: u64, progress: Progress },
    Frame(Frame),
    HangUp,
}

impl Event {
    pub fn tell(self, node: usize, machine: &mut Machine) {
        match self {
            Self::Progress { serial, progress } => machine.progress(node, serial, progress),
            Self::Frame(frame) => machine.receive(node, frame),
            Self::HangUp => machine.hang_up(node),
        }
    }
}

/// What it means that a call has failed with `cause`.
pub(super) fn setback(cause: &io::Error) -> Progress {
    use ErrorKind::*;
    match cause.kind() {
        ConnectionRefused | PermissionDenied | InvalidData => Progress::Refused,
        UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe => Progress::Reset,
        _ => Progress::Silence,
    }
}

/// A link that this rank has dialled, and writes on.
struct Outgoing {
    channel: FramedStream,
    serial: u64,
    reached: Option<Progress>,
    position: usize,
    /// Whether the kernel would reset the link if this process died now. A FIN tells the other side that it has heard
    /// all that we ever did, so there must be none while we hold back frames.
    would_reset: bool,
}

impl Outgoing {
    fn set_ending(&mut self, resets: bool) {
        if std::mem::replace(&mut self.would_reset, resets) != resets {
            socket::reset_on_close(self.channel.stream(), resets);
        }
    }

    fn reach(&mut self, progress: Progress, report: &mut impl FnMut(Event)) {
        self.reached = Some(progress);
        report(Event::Progress { serial: self.serial, progress });
    }

    /// Returns whether the link still stands.
    fn read(&mut self, mut report: impl FnMut(Event)) -> bool {
        let answer = self.channel.receive::<Answer>(FramedStream::STRANGER_LIMIT);
        self.set_ending(self.channel.has_unsent());
        if self.reached.is_none() && socket::is_connected(self.channel.stream()) {
            self.reach(Progress::Connected, &mut report);
        }
        let progress = match answer {
            Ok(None) => return true,
            Ok(Some(Answer::Welcome)) => Progress::Welcomed,
            Ok(Some(_)) => Progress::Refused,
            Err(cause) => setback(&cause),
        };
        self.reach(progress, &mut report);
        self.set_ending(self.channel.has_unsent() || progress != Progress::Welcomed);
        progress == Progress::Welcomed
    }
}

#[derive(Default)]
pub(super) struct Links {
    outgoing: BTreeMap<usize, Outgoing>,
    /// With their positions in the poll set.
    incoming: BTreeMap<usize, (FramedStream, usize)>,
    /// What the machine has yet to be told, by node.
    pub events: Vec<(usize, Event)>,
}

impl Links {
    pub fn add_outgoing(&mut self, node: usize, serial: u64, channel: FramedStream) {
        let mut link = Outgoing { channel, serial, reached: None, position: usize::MAX, would_reset: false };
        if link.read(|event| self.events.push((node, event))) {
            self.outgoing.insert(node, link);
        }
    }

    pub fn add_incoming(&mut self, node: usize, mut channel: FramedStream) {
        channel.send(&Answer::Welcome);
        self.incoming.insert(node, (channel, usize::MAX));
    }

    pub fn write(&mut self, node: usize, frame: &Frame) {
        if let Some(link) = self.outgoing.get_mut(&node) {
            link.channel.send(frame);
            link.set_ending(link.channel.has_unsent());
        }
    }

    pub fn reset_outgoing(&mut self, node: usize) {
        if let Some(mut link) = self.outgoing.remove(&node) {
            link.set_ending(true);
        }
    }

    pub fn close_incoming(&mut self, node: usize) {
        self.incoming.remove(&node);
    }

    /// The link to `node`, if that has been welcomed and the kernel has taken all that was written on it.
    pub fn flushed(&self, node: usize) -> Option<&FramedStream> {
        let link = self.outgoing.get(&node).filter(|link| link.reached == Some(Progress::Welcomed))?;
        Some(&link.channel).filter(|channel| !channel.has_unsent())
    }

    pub fn watch(&mut self, poll: &mut PollSet) {
        self.outgoing.values_mut().for_each(|link| link.position = link.channel.watch(poll));
        self.incoming.values_mut().for_each(|(channel, position)| *position = channel.watch(poll));
    }

    pub fn read(&mut self, poll: &PollSet) {
        // These first, since a rank's goodbye explains why the link to it has ended.
        self.incoming.retain(|&node, (channel, position)| {
            while poll.is_ready(*position) {
                match channel.receive(FramedStream::MEMBER_LIMIT) {
                    Ok(None) => break,
                    Ok(Some(frame)) => self.events.push((node, Event::Frame(frame))),
                    Err(cause) => {
                        let has_hung_up = socket::was_closed_by_owner(channel.stream(), &cause);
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
