//! Compares matching with a model that searches plain lists, and counts its steps on long queues.

use std::collections::VecDeque;
use std::io;
use std::task::Waker;
use std::time::Duration;

use proptest::prelude::*;
use rstest::rstest;

use super::frame::{Frame, kind};
use super::queue::STEPS;
use super::{HostAccess, Mailbox, Peers, ProgressEngine, Wire};
use crate::group::context::Context;
use crate::group::control::Awaited;
use crate::types::error::Result;
use crate::{Buf, BufMut, Config, Transfer};

const RANKS: usize = 4;

/// A wire on which the test plays the other ranks. It answers a clear to send with the message's number.
#[derive(Default)]
struct Senders {
    unread: [VecDeque<u8>; RANKS],
}

impl Senders {
    /// Adds a frame of `kind` for the message `number`, whose body is that number.
    fn add(&mut self, peer: usize, kind: u8, tag: u32, number: u32, recv: u32) {
        let mut frame = Frame::describing(kind, &Transfer::send(Buf::new(&[number]), 0).tag(tag));
        (frame.send, frame.recv) = (number, recv);
        self.unread[peer].extend(&bytemuck::bytes_of(&frame)[..frame.len()]);
        self.unread[peer].extend(&number.to_ne_bytes()[..frame.body_len()]);
    }
}

impl Wire for Senders {
    const EAGER_LIMIT: usize = 0;
    const POLL_COST: u32 = 1;

    fn write(&mut self, _: &Context, peer: usize, head: &[u8], _: &[u8], _: usize) -> Result<usize> {
        let reply = Frame::padded(head);
        assert_eq!(reply.kind, kind::CTS);
        self.add(peer, kind::DATA, reply.key() as u32, reply.send, reply.recv);
        Ok(head.len())
    }

    fn senders(&mut self, _: &Context, _: impl Peers, found: &mut Vec<usize>) -> Result<()> {
        found.extend((0..RANKS).filter(|&peer| !self.unread[peer].is_empty()));
        Ok(())
    }

    fn read(&mut self, peer: usize, into: &mut [u8], _: usize) -> io::Result<usize> {
        io::Read::read(&mut self.unread[peer], into)
    }

    fn peek(&self, peer: usize) -> &[u8] {
        self.unread[peer].as_slices().0
    }

    fn skip(&mut self, peer: usize, count: usize) {
        self.unread[peer].drain(..count);
    }

    fn awaited(&self, _: Option<usize>) -> Awaited {
        Awaited::Any
    }

    fn sleep(&mut self, _: impl Peers, _: impl Peers, _: Duration) {}

    fn waker(&mut self) -> Waker {
        Waker::noop().clone()
    }
}

/// One thing that happens to rank 0's mailbox. A step's position in its list is the id of its transfer, and the number
/// of its message.
#[derive(Clone, Copy, Debug)]
enum Step {
    /// A message from a rank, with a tag. It comes as a request to send if the flag is set.
    Message(usize, u32, bool),
    Recv(Option<usize>, u32),
    Cancel(usize),
}

/// The rank and the number of the message that each step has received.
type Received = Vec<Option<(usize, u32)>>;

fn run(steps: &[Step]) -> Received {
    thread_local!(static CONTEXT: Context = {
        crate::connect(&Config { backend: "tcp".into(), ..Config::default() }).unwrap().group().context.clone_view()
    });
    let context = CONTEXT.with(Context::clone_view);
    // A mailbox with nothing to do reads nothing, so a last receive, which nothing matches, is posted first.
    let all = steps.iter().copied().chain([Step::Recv(Some(1), u32::MAX)]);
    let mut memory: Vec<_> = (0..=steps.len() as u32).map(|number| [number]).collect();
    let transfers = all.zip(&mut memory).map(|(step, buffer)| match step {
        Step::Message(_, tag, _) => Transfer::send(Buf::new(buffer), 0).tag(tag),
        Step::Recv(Some(peer), tag) => Transfer::recv(BufMut::new(buffer), peer).tag(tag),
        Step::Recv(None, tag) => Transfer::recv_any(BufMut::new(buffer)).tag(tag),
        Step::Cancel(_) => Transfer::send(Buf::new(buffer), 0),
    });
    let transfers = &mut transfers.collect::<Vec<_>>()[..];
    let (mailbox, waiter) = (&mut Mailbox::new(Senders::default(), RANKS), &mut context.waiter());
    let mut engine = ProgressEngine { mailbox, access: &mut HostAccess, waiter, transfers };
    // SAFETY: the transfers are valid, and their buffers outlive the last use of the mailbox.
    let post = |engine: &mut ProgressEngine<'_, '_, '_, _, _>, index| unsafe { engine.post(index) }.unwrap();
    post(&mut engine, steps.len());
    for (index, &step) in steps.iter().enumerate() {
        match step {
            Step::Message(0, ..) | Step::Recv(..) => post(&mut engine, index),
            Step::Message(peer, tag, is_large) => {
                engine.mailbox.wire.add(peer, if is_large { kind::RTS } else { kind::EAGER }, tag, index as u32, 0)
            }
            Step::Cancel(other) => _ = engine.mailbox.cancel(other, &engine.transfers[other], 0),
        }
        while engine.advance().unwrap() {}
    }
    let sources: Vec<_> = engine.transfers[..steps.len()].iter().map(Transfer::source).collect();
    sources.into_iter().zip(memory).map(|(source, [number])| source.map(|source| (source, number))).collect()
}

fn model(steps: &[Step]) -> Received {
    let (mut received, mut messages, mut recvs) = (vec![None; steps.len()], Vec::new(), Vec::new());
    for (index, &step) in steps.iter().enumerate() {
        match step {
            Step::Message(from, tag, _) => messages.push((index as u32, from, tag)),
            Step::Recv(peer, tag) => recvs.push((index, peer, tag)),
            Step::Cancel(other) => recvs.retain(|recv| recv.0 != other),
        }
        recvs.retain(|&(index, peer, wanted)| {
            let matches = |&(_, from, tag): &(_, _, _)| tag == wanted && peer.map_or(from != 0, |peer| peer == from);
            let message = messages.iter().position(matches).map(|position| messages.remove(position));
            received[index] = message.map(|(number, from, _)| (from, number));
            message.is_none()
        });
    }
    received
}

fn random_steps() -> impl Strategy<Value = Vec<Step>> {
    (1..40u32, 0..20u32, 1..400usize).prop_flat_map(|(tags, shift, len)| {
        let tag = move || (0..tags).prop_map(move |tag| tag << shift);
        let step = prop_oneof![
            4 => (0..RANKS, tag(), any::<bool>()).prop_map(|(from, tag, is_large)| Step::Message(from, tag, is_large)),
            4 => (prop::option::weighted(0.8, 0..RANKS), tag()).prop_map(|(peer, tag)| Step::Recv(peer, tag)),
            1 => (0..len).prop_map(Step::Cancel),
        ];
        prop::collection::vec(step, len)
    })
}

proptest! {
    #[test]
    fn matching_agrees_with_a_model(steps in random_steps()) {
        prop_assert_eq!(run(&steps), model(&steps));
    }
}

fn steps_taken(steps: &[Step]) -> (Received, usize) {
    let before = STEPS.get();
    (run(steps), STEPS.get() - before)
}

const MANY: u32 = 8_000;
/// A message is looked up, indexed and removed in two queues at most, and their trees are about 13 deep here. Searching
/// a list would take thousands of steps.
const STEPS_PER_MESSAGE: usize = 120;

#[rstest]
#[case::eager(1, Some(1), false)]
#[case::requests_to_send(1, Some(1), true)]
#[case::any_rank(2, None, false)]
#[case::on_self(0, Some(0), false)]
fn matching_in_reverse_is_linear(
    #[case] from: usize,
    #[case] peer: Option<usize>,
    #[case] is_large: bool,
    #[values(1, 4_096, 65_537, 1 << 19)] stride: u32,
) {
    let messages = || (0..MANY).map(|number| Step::Message(from, number * stride, is_large));
    let recvs = || (0..MANY).rev().map(|number| Step::Recv(peer, number * stride));
    for steps in [messages().chain(recvs()).collect::<Vec<_>>(), recvs().chain(messages()).collect()] {
        let (received, taken) = steps_taken(&steps);
        let last = steps.len() - 1;
        let is_mirrored = |(index, got): (usize, &Option<_>)| *got == Some((from, (last - index) as u32));
        assert_eq!(received.iter().enumerate().filter(|&entry| is_mirrored(entry)).count(), MANY as usize);
        assert!(taken < STEPS_PER_MESSAGE * MANY as usize, "{taken} steps");
    }
}

#[rstest]
fn cancelling_in_reverse_is_linear(
    #[values(None, Some(0), Some(1))] peer: Option<usize>,
    #[values(1, MANY)] tags: u32,
) {
    let recvs = (0..MANY).map(|number| Step::Recv(peer, number % tags));
    // The first message matches nothing, and so has all the receives indexed. The second finds none of them left.
    let message = |tag| [Step::Message(peer.unwrap_or(1), tag, false)];
    let cancels = (0..MANY as usize).rev().map(Step::Cancel);
    let (received, taken) =
        steps_taken(&recvs.chain(message(MANY)).chain(cancels).chain(message(0)).collect::<Vec<_>>());
    assert!(received.iter().all(Option::is_none));
    assert!(taken < STEPS_PER_MESSAGE * MANY as usize, "{taken} steps");
}

#[test]
fn messages_that_stay_unexpected_do_not_slow_others() {
    let staying = (0..MANY).map(|tag| Step::Message(1, tag, false));
    let passing = (0..3 * MANY).flat_map(|_| [Step::Message(1, MANY, false), Step::Recv(Some(1), MANY)]);
    let steps: Vec<_> = staying.chain(passing).chain((0..MANY).map(|tag| Step::Recv(None, tag))).collect();
    let (received, taken) = steps_taken(&steps);
    assert!(received[7 * MANY as usize..].iter().zip(0..).all(|(got, number)| *got == Some((1, number))));
    assert!(taken < STEPS_PER_MESSAGE * 4 * MANY as usize, "{taken} steps");
}

#[test]
fn matching_in_order_uses_no_index() {
    let recvs = (0..MANY).map(|tag| Step::Recv(Some(2), tag));
    let (received, taken) =
        steps_taken(&recvs.chain((0..MANY).map(|tag| Step::Message(2, tag, false))).collect::<Vec<_>>());
    assert_eq!(received.iter().flatten().count(), MANY as usize);
    assert!(taken < 4 * MANY as usize, "{taken} steps");
}
