//! The eager messages and requests to send that arrived before their receive.

use super::frame::Frame;
use super::peer::CREDIT_UNIT;
use super::queue::{Entry, MatchQueue, count_step};

/// Each stored body follows a label of two numbers: its message's id, and its own length.
type Label = [u32; 2];
const LABEL: usize = size_of::<Label>();
/// The id in the label of a body that has been received.
const RECEIVED: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Message {
    frame: [u8; Frame::UNPADDED],
    from: u32,
    /// Where the body's label is in [`Unexpected::bodies`].
    start: u32,
}

/// The unexpected messages of one peer.
struct Sender {
    queue: MatchQueue,
    messages: usize,
    bytes: usize,
}

/// Every message is in two queues: its sender's, and one for receives from any rank. Those take the message that
/// arrived first, so no rank is starved.
pub(super) struct Unexpected {
    senders: Vec<Sender>,
    all: MatchQueue,
    /// These three are indexed by a message's id.
    messages: Vec<Message>,
    sender_entries: Vec<Entry>,
    all_entries: Vec<Entry>,
    /// The ids that can be used again.
    vacant: Vec<u32>,
    /// The bodies in the order of their arrival, with gaps where some have been received.
    bodies: Vec<u8>,
    gap_bytes: usize,
}

impl Unexpected {
    /// Whether a message is unexpected is down to timing, so the room for all that the peers have credits for is
    /// reserved here. Its pages are touched only if they are used.
    pub fn new(ranks: usize, max_credits: usize) -> Self {
        let count = (ranks - 1) * (max_credits + 1);
        Self {
            senders: (0..ranks).map(|_| Sender { queue: MatchQueue::EMPTY, messages: 0, bytes: 0 }).collect(),
            all: MatchQueue::EMPTY,
            messages: Vec::with_capacity(count),
            sender_entries: Vec::with_capacity(count),
            all_entries: Vec::with_capacity(count),
            vacant: Vec::with_capacity(count),
            bodies: Vec::with_capacity(2 * count * CREDIT_UNIT),
            gap_bytes: 0,
        }
    }

    pub fn messages_from(&self, peer: usize) -> usize {
        self.senders[peer].messages
    }

    pub fn bytes_from(&self, peer: usize) -> usize {
        self.senders[peer].bytes
    }

    pub fn push(&mut self, from: usize, frame: &Frame, body: &[u8]) {
        // Waiting until half of the bytes are gaps means that no more are moved than have been received.
        if self.gap_bytes > self.bodies.len() / 2 {
            self.close_gaps();
        }
        let id = self.vacant.pop().map_or(self.messages.len(), |id| id as usize);
        if id == self.messages.len() {
            self.messages.push(Message::default());
            self.sender_entries.push(Entry::default());
            self.all_entries.push(Entry::default());
        }
        self.messages[id] = Message { frame: frame.unpadded(), from: from as u32, start: self.bodies.len() as u32 };
        if !body.is_empty() {
            self.bodies.extend_from_slice(bytemuck::bytes_of::<Label>(&[id as u32, body.len() as u32]));
            self.bodies.extend_from_slice(body);
        }
        let sender = &mut self.senders[from];
        (sender.messages, sender.bytes) = (sender.messages + 1, sender.bytes + body.len());
        sender.queue.push(&mut self.sender_entries, id, frame.key());
        self.all.push(&mut self.all_entries, id, frame.key());
    }

    /// Removes the oldest message with `key` from `peer`, or from any rank if that is `None`. Returns its sender, its
    /// frame and its body.
    #[inline]
    pub fn take(&mut self, peer: Option<usize>, key: u64) -> Option<(usize, Frame, &[u8])> {
        let id = match peer {
            Some(peer) => self.senders[peer].queue.find(&mut self.sender_entries, key),
            None => self.all.find(&mut self.all_entries, key),
        }?;
        Some(self.remove(id))
    }

    fn remove(&mut self, id: usize) -> (usize, Frame, &[u8]) {
        let Message { frame, from, start } = self.messages[id];
        let (frame, from, start) = (Frame::padded(&frame), from as usize, start as usize);
        let (sender, len) = (&mut self.senders[from], frame.body_len());
        (sender.messages, sender.bytes) = (sender.messages - 1, sender.bytes - len);
        sender.queue.remove(&mut self.sender_entries, id);
        self.all.remove(&mut self.all_entries, id);
        self.vacant.push(id as u32);
        if len == 0 {
            return (from, frame, &[]);
        }
        self.gap_bytes += LABEL + len;
        let (label, body) = self.bodies[start..][..LABEL + len].split_at_mut(LABEL);
        label.copy_from_slice(bytemuck::bytes_of::<Label>(&[RECEIVED, len as u32]));
        (from, frame, body)
    }

    fn close_gaps(&mut self) {
        let (mut start, mut kept) = (0, 0);
        while start < self.bodies.len() {
            count_step();
            let [id, len]: Label = bytemuck::pod_read_unaligned(&self.bodies[start..][..LABEL]);
            let end = start + LABEL + len as usize;
            if id != RECEIVED {
                self.bodies.copy_within(start..end, kept);
                self.messages[id as usize].start = kept as u32;
                kept += end - start;
            }
            start = end;
        }
        self.bodies.truncate(kept);
        self.gap_bytes = 0;
    }
}
