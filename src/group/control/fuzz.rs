//! Gives a live job's control thread damaged frames, as if from one of its ranks, and then makes the job act on them.

use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::group::Control;
use super::handshake::{Hello, HelloReply, Purpose};
use super::node::Node;
use crate::bootstrap::net::{self, Authenticator, FramedStream, fuzz::damaged};
use crate::group::consensus::{AcceptorState, Decision, PaxosMessage, Promise, Reachability, ShrinkInput};
use crate::group::failure::{
    Frame, LinkHeader, Member, Message, Notice, Packet, Payload, Scope, Status, VoteMessage, WaitState,
};
use crate::types::error::error;
use crate::types::operation::Operation;
use crate::types::signature::Signature;
use crate::{Call, Config, DType};

fn frames() -> Vec<Vec<u8>> {
    let call = Signature::new(Operation::Reduce, DType::F32, None, 3, 1).after(Signature::default());
    let (member, error) = (Member { node: 1, context_id: 0 }, error!(Timeout by 1, "x"));
    let decision = Decision { members: vec![(0, 1), (1, 1), (2, 1)], is_settled: false };
    let input = ShrinkInput { exclude: vec![1], blamed: vec![2], context_id: 1, is_ready: true };
    let state = AcceptorState { round: 1, accepted: Some((0, decision.clone())) };
    let reachability = Reachability {
        reachable: [0].into(),
        unreachable: [1].into(),
        lost: [1].into(),
        gone: [(1, state.clone())].into(),
    };
    let paxos = [
        PaxosMessage::Prepare { round: 1, suspected: [1].into() },
        PaxosMessage::Promise { round: 3, promise: Promise { input, reachability, accepted: state.accepted.clone() } },
        PaxosMessage::Accept { round: 2, decision: decision.clone() },
        PaxosMessage::Accepted { round: 0 },
    ];
    let votes =
        paxos.map(VoteMessage::Paxos).into_iter().chain([VoteMessage::State(state), VoteMessage::Commit(decision)]);
    let wait_states =
        [WaitState::WaitingFor(member), WaitState::WaitingForPosted(member), WaitState::GaveUp(error.clone())];
    let statuses = wait_states
        .map(|wait_state| Payload::Status(Status { last_collective: Some(call), wait_state, is_flowing: true }));
    let payloads =
        [Payload::Exchange { serial: 4, items: vec![vec![1, 2]] }, Payload::StatusRequest { calls: vec![call] }];
    let notices = [Scope::Everyone, Scope::Dependants { first_missed: 1 }].map(|scope| Notice {
        origin: 2,
        error: error.clone(),
        scope,
        suspect: Some(1),
    });
    (payloads.into_iter().chain(statuses).map(Message::Payload))
        .chain(votes.map(|vote| Message::Shrink(0, vote)))
        .chain(notices.map(Message::Notice))
        .chain([Message::Leave { calls: Some(vec![call]) }])
        .map(|message| Packet::Message { from: 0, to: 0, message: Box::new(message) })
        .chain([Packet::Ping, Packet::Goodbye, Packet::Forgotten { context_id: 1 }])
        .map(|packet| Frame::Packet(0, packet))
        .chain([Frame::Ready, Frame::Ack(3)])
        .map(|frame| net::encode(&frame))
        .collect()
}

const SECRET: &str = "0123456789abcdef";

/// Dials rank 0 as rank 2, and returns the link with the reply.
fn dial(node: &Node<Control>, to: usize, purpose: Purpose) -> (FramedStream, Option<HelloReply>) {
    let guard = Authenticator::new(Some(SECRET), None).unwrap().for_job(node.roster.job);
    let mut framed = FramedStream::dial(node.roster.addresses[0], &guard).unwrap();
    framed.send(&Hello { job: node.roster.job, from: 2, to, purpose });
    let answer = framed.receive_by(FramedStream::MEMBER_LIMIT, Instant::now() + Duration::from_secs(20));
    (framed, answer.ok().flatten())
}

/// Whether the control thread replies to a new connection. It reads its links first, so by then it has read what was
/// sent before.
fn is_answering(node: &Node<Control>) -> bool {
    dial(node, 1, Purpose::Control(LinkHeader { serial: 0, packets: 0 })).1 == Some(HelloReply::WrongRank)
}

proptest! {
    #[test]
    fn fuzz_frames_are_decoded_or_refused(bytes in damaged(frames())) {
        if let Some(frame) = net::decode::<Frame>(&bytes) {
            let again = net::encode(&frame);
            prop_assert_eq!(net::decode::<Frame>(&again).map(|frame| net::encode(&frame)), Some(again));
        }
    }

    #[test]
    fn fuzz_any_signature_can_be_shown(words in any::<[u64; 3]>()) {
        let signature = Signature(words);
        prop_assert!(signature.to_string().contains(&signature.sequence().to_string()));
    }
}

proptest! {
    // Each of these cases starts a job, so there are few.
    #![proptest_config(ProptestConfig { cases: 8, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn fuzz_no_thread_of_a_job_panics(
        bodies in prop::collection::vec(damaged(frames()), 1..8),
        lane in (0..2u64, 0..2u64, 0..3u8, 0..10u8),
    ) {
        let settings = Config::builder().ignore_launcher().set("backend", "tcp").set("secret", SECRET);
        let config = settings.set("timeout", "300ms").build().unwrap();
        let Ok(comms) = crate::connect_local(&config, 3) else { return Err(TestCaseError::reject("connecting was slow")) };
        let node = comms[0].group().context.control().node.clone();
        // The serial number outdates the real rank's link.
        let (mut link, answer) = dial(&node, 0, Purpose::Control(LinkHeader { serial: 1000, packets: 0 }));
        prop_assert!(answer == Some(HelloReply::Accepted));
        let _lane = dial(&node, 0, Purpose::Lane { from_context_id: lane.0, to_context_id: lane.1, id: super::LinkId { lane: lane.2, index: lane.3 } });
        for frame in bodies.iter().filter_map(|body| net::decode::<Frame>(body)) {
            // Only the packet with the next number is taken, and the real rank has used up some.
            let numbered = |number| match frame.clone() {
                Frame::Packet(_, packet) => Frame::Packet(number, packet),
                other => other,
            };
            (0..24).rev().for_each(|number| link.send(&numbered(number)));
        }
        prop_assert!(is_answering(&node) && is_answering(&node));
        let _comms: Vec<_> = thread::scope(|scope| {
            let act = |mut comm: Box<dyn crate::Communicator>| scope.spawn(move || {
                let _ = comm.run(Call::barrier().timeout(Duration::from_millis(20)));
                let _ = comm.split(Some(0), 0);
                let _ = comm.shrink(&[]);
                comm
            });
            let (threads, start) = (comms.into_iter().map(|comm| (comm.abort_handle(), act(comm))).collect::<Vec<_>>(), Instant::now());
            // Forged frames can keep a shrink going for a minute.
            while !threads.iter().all(|(_, thread)| thread.is_finished()) {
                thread::sleep(Duration::from_millis(2));
                threads.iter().filter(|_| start.elapsed() > Duration::from_millis(100)).for_each(|(handle, _)| handle.abort());
            }
            threads.into_iter().map(|(_, thread)| thread.join()).collect::<Result<_, _>>()
        }).map_err(|_| TestCaseError::fail("a call panicked"))?;
        prop_assert!(is_answering(&node), "the control thread has died");
    }
}
