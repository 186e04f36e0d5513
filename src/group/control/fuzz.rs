//! Gives a live job's control thread damaged frames, as if from one of its ranks, and then makes the job act on them.

use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::message::{Answer, Hello, Purpose};
use super::node::Node;
use crate::bootstrap::net::{self, FramedStream, Guard, fuzz::damaged};
use crate::group::consensus::{Ballot, Decision, Motion, Record, Report, Vote};
use crate::group::failure::{Doing, Frame, Greeting, Member, Message, Notice, Packet, Post, Reach, Status, Voting};
use crate::types::error::error;
use crate::types::operation::Operation;
use crate::types::signature::Signature;
use crate::{Call, Config, DType};

fn frames() -> Vec<Vec<u8>> {
    let call = Signature::new(Operation::Reduce, DType::F32, None, 3, 1).after(Signature::default());
    let (member, error) = (Member { node: 1, context_id: 0 }, error!(Timeout by 1, "x"));
    let decision = Decision { members: vec![(0, 1), (1, 1), (2, 1)], is_settled: false };
    let ballot = Ballot { exclude: vec![1], blamed: vec![2], context_id: 1, is_ready: true };
    let record = Record { round: 1, accepted: Some((0, decision.clone())) };
    let report =
        Report { heard: [0].into(), unheard: [1].into(), lost: [1].into(), gone: [(1, record.clone())].into() };
    let motions = [
        Motion::Summon { round: 1, doubted: [1].into() },
        Motion::Vote { round: 3, vote: Vote { ballot, report, accepted: record.accepted.clone() } },
        Motion::Propose { round: 2, decision: decision.clone() },
        Motion::Accept { round: 0 },
    ];
    let votings = motions.map(Voting::Motion).into_iter().chain([Voting::Record(record), Voting::Commit(decision)]);
    let doings = [Doing::WaitingFor(member), Doing::Expecting(member), Doing::GaveUp(error.clone())];
    let statuses = doings.map(|doing| Post::Status(Status { last_collective: Some(call), doing, is_flowing: true }));
    let posts = [Post::Parcel { serial: 4, items: vec![vec![1, 2]] }, Post::Ask { calls: vec![call] }];
    let notices = [Reach::Everyone, Reach::Dependants { first_missed: 1 }].map(|reach| Notice {
        origin: 2,
        error: error.clone(),
        reach,
        accused: Some(1),
    });
    (posts.into_iter().chain(statuses).map(Message::Post))
        .chain(votings.map(|voting| Message::Shrink(0, voting)))
        .chain(notices.map(Message::Notice))
        .chain([Message::Bye { calls: Some(vec![call]) }])
        .map(|message| Packet::Letter { from: 0, to: 0, message: Box::new(message) })
        .chain([Packet::Ping, Packet::Goodbye, Packet::Forgotten { context_id: 1 }])
        .map(|packet| Frame::Packet(0, packet))
        .chain([Frame::Ready, Frame::Ack(3)])
        .map(|frame| net::encode(&frame))
        .collect()
}

const SECRET: &str = "0123456789abcdef";

/// Calls rank 0 as rank 2, and returns the link with the answer.
fn call(node: &Node, to: usize, purpose: Purpose) -> (FramedStream, Option<Answer>) {
    let guard = Guard::new(Some(SECRET), None).unwrap().for_job(node.roster.job);
    let mut channel = FramedStream::dial(node.roster.addresses[0], &guard).unwrap();
    channel.send(&Hello { job: node.roster.job, from: 2, to, purpose });
    let answer = channel.receive_by(FramedStream::MEMBER_LIMIT, Instant::now() + Duration::from_secs(20));
    (channel, answer.ok().flatten())
}

/// The control thread reads its links before it answers a call, so by then it has read what was sent before.
fn is_answering(node: &Node) -> bool {
    call(node, 1, Purpose::Control(Greeting { serial: 0, packets: 0 })).1 == Some(Answer::Stranger)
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
    // These take a job each.
    #![proptest_config(ProptestConfig { cases: 8, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn fuzz_no_thread_of_a_job_panics(
        bodies in prop::collection::vec(damaged(frames()), 1..8),
        lane in (0..2u64, 0..2u64, 0..3u8),
    ) {
        let settings = Config::builder().ignore_launcher().set("backend", "tcp").set("secret", SECRET);
        let config = settings.set("timeout", "300ms").build().unwrap();
        let Ok(comms) = crate::connect_local(&config, 3) else { return Err(TestCaseError::reject("connecting was slow")) };
        let node = comms[0].group().context.control().node.clone();
        // The serial number outdates the real rank's link.
        let (mut link, answer) = call(&node, 0, Purpose::Control(Greeting { serial: 1000, packets: 0 }));
        prop_assert!(answer == Some(Answer::Welcome));
        let _lane = call(&node, 0, Purpose::Lane { from_context_id: lane.0, to_context_id: lane.1, id: lane.2 });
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
            // A false rank can keep a shrink going for a minute.
            while !threads.iter().all(|(_, thread)| thread.is_finished()) {
                thread::sleep(Duration::from_millis(2));
                threads.iter().filter(|_| start.elapsed() > Duration::from_millis(100)).for_each(|(handle, _)| handle.abort());
            }
            threads.into_iter().map(|(_, thread)| thread.join()).collect::<Result<_, _>>()
        }).map_err(|_| TestCaseError::fail("a call panicked"))?;
        prop_assert!(is_answering(&node), "the control thread has died");
    }
}
