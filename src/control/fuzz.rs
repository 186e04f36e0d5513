//! Gives a live job's control thread damaged frames, as if from one of its ranks, and then makes the job act on them.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::health::{Notice, Reach};
use super::message::{Doing, Frame, Hello, LaneName, Member, Message, Status};
use super::node::Node;
use crate::consensus::{Ballot, Decision, Motion};
use crate::error::error;
use crate::net::{self, Channel, fuzz::damaged};
use crate::operation::Operation;
use crate::signature::Signature;
use crate::{Call, Config, DType};

fn frames() -> Vec<Vec<u8>> {
    let call = Signature::new(Operation::Reduce, DType::F32, None, 3, 1).after(Signature::default());
    let (member, error) = (Member { node: 1, seat: 0 }, error!(Timeout by 1, "x"));
    let decision = Decision { members: vec![(0, 1), (1, 1), (2, 1)], is_settled: false };
    let ballot = Ballot { exclude: vec![1], seat: 1, is_ready: true };
    let motions = [
        Motion::Summon { round: 1 },
        Motion::Vote { round: 3, ballot, accepted: Some((0, decision.clone())) },
        Motion::Propose { round: 2, decision: decision.clone() },
        Motion::Accept { round: 0 },
        Motion::Commit(decision),
    ];
    let statuses = [Doing::WaitingFor(member), Doing::Expecting(member), Doing::GaveUp(error.clone())];
    let notices = [Reach::Everyone, Reach::Dependants { first_missed: 1 }];
    let messages = [
        Message::Parcel { serial: 4, items: vec![vec![1, 2]] },
        Message::Ask { calls: vec![call] },
        Message::Bye { calls: Some(vec![call]) },
    ];
    (messages.into_iter())
        .chain(motions.map(|motion| Message::Motion { attempt: 0, motion }))
        .chain(statuses.map(|doing| Message::Status(Status { last_collective: Some(call), doing })))
        .chain(notices.map(|reach| Message::Notice(Notice { origin: 2, error: error.clone(), reach })))
        .map(|message| Frame::Letter { from: 0, to: 0, message })
        .chain([Frame::Welcome, Frame::Crossed, Frame::Goodbye])
        .map(|frame| net::encode(&frame))
        .collect()
}

fn framed(body: &[u8]) -> Vec<u8> {
    [b"accl", &(body.len() as u32).to_le_bytes(), body].concat()
}

fn hello(node: &Node, lane: Option<LaneName>) -> Hello {
    Hello { job: node.roster.job, from: 2, to: 0, lane }
}

/// The control thread reads its links in order, so by then it has read what was sent before.
fn is_welcoming(node: &Node) -> Option<Channel> {
    let mut channel = Channel::dial(node.roster.addresses[0], &Default::default()).ok()?;
    channel.send(&hello(node, None));
    let answer = channel.receive_by(Channel::MEMBER_LIMIT, Instant::now() + Duration::from_secs(20));
    matches!(answer, Ok(Some(Frame::Welcome))).then_some(channel)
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
        let config = Config { backend: "tcp".into(), timeout: Duration::from_millis(300), ..Config::default() };
        let Ok(comms) = crate::connect_local(&config, 3) else { return Err(TestCaseError::reject("connecting was slow")) };
        let node = comms[0].group().control().node.clone();
        let lane = LaneName { own_seat: lane.0, their_seat: lane.1, id: lane.2 };
        let mut links = [None, Some(lane)].map(|lane| {
            let mut link = TcpStream::connect(node.roster.addresses[0])?;
            link.write_all(&framed(&net::encode(&hello(&node, lane)))).map(|()| link)
        });
        for body in bodies.iter().filter(|body| net::decode::<Frame>(body).is_some()) {
            let _ = links[0].as_mut().map(|link| link.write_all(&framed(body)));
        }
        let _witnesses = [is_welcoming(&node), is_welcoming(&node)];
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
        prop_assert!(is_welcoming(&node).is_some(), "the control thread has died");
    }
}
