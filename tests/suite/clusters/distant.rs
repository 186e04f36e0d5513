//! Hosts whose links have a long round trip, on which the window is wide and a stream has several connections.

use std::thread::sleep;
use std::time::Duration;

use anyccl::{Buf, BufMut, Communicator, Compression, DType, Io, Operation, ReduceOp};
use rstest::rstest;

use super::job;
use crate::compression::Trial;
use crate::support::network::Network;
use crate::support::process_state::{Resources, kib, limit_descriptors};
use crate::support::processes::{self, Signal, connect, in_each_rank, say, say_error};
use crate::support::scenario::{COLLECTIVES, Placement, Scenario};

fn distant_hosts(count: usize) -> Network {
    Network::with_round_trip(count, Some(20))
}

/// Rank 0 sends `messages` of 8 MB to rank 1, which checks them.
fn stream(comm: &mut dyn Communicator, messages: u32) {
    for message in 0..messages {
        let (expected, mut got) = (Vec::from_iter(message..message + 2_000_000), vec![0; 2_000_000]);
        if comm.rank() == 0 {
            comm.send(Buf::new(&expected), 1).unwrap();
        } else {
            comm.recv(BufMut::new(&mut got), 0).unwrap();
            assert!(got == expected);
        }
    }
}

#[rstest]
#[case::tcp("tcp", &[0, 1, 2])]
#[case::hybrid("hybrid", &[0, 1, 0])]
#[case::ucx("ucx", &[0, 1, 2])]
#[ignore = "needs root"]
fn every_collective_is_right(#[case] setup: &str, #[case] hosts: &[usize]) {
    in_each_rank(|| {
        let mut comm = connect();
        for operation in COLLECTIVES {
            Scenario { dtype: DType::U64, ..Scenario::new(operation, 300_001, Placement::Mixed, 2) }
                .check(&mut *comm, false);
        }
        // This has more segments than the window holds.
        Scenario::new(Operation::AllReduce, 10_000_001, Placement::Mixed, 3).check(&mut *comm, false);
        for operation in [Operation::AllReduce, Operation::AllGather] {
            let (op, dtype, compression) = (ReduceOp::Sum, DType::F64, Compression::Bf16);
            Trial { operation, op, dtype, compression, block: 300_001, in_place: true, seed: 4 }.check(&mut *comm);
        }
    });
    let (network, mut job) = (distant_hosts(3), job(setup, 3, "10.77.0.1"));
    network.start_all(&mut job, hosts);
    job.join_all();
}

/// The algorithm decides the bits of a sum of floats, and the measured links must not decide the algorithm.
#[test]
#[ignore = "needs root"]
fn a_sum_has_the_same_bits_as_between_near_hosts() {
    in_each_rank(|| {
        let mut comm = connect();
        let digests = [100, 20_000, 1_000_000].map(|count| {
            let mut data = Vec::from_iter((0..count).map(|index| ((index + 7 * comm.rank()) as f32).sin()));
            (0..4).for_each(|_| comm.all_reduce(Io::in_place(&mut data), ReduceOp::Sum).unwrap());
            data.iter().fold(0u32, |digest, sum| digest.rotate_left(1) ^ sum.to_bits())
        });
        say(format_args!("{digests:?}"));
    });
    let [near, far] = [Network::new(4), distant_hosts(4)].map(|network| {
        let mut job = job("tcp", 4, "10.77.0.1");
        network.start_all(&mut job, &[0, 1, 2, 3]);
        let digests = job.hear(0);
        job.join_all();
        digests
    });
    assert_eq!(near, far);
}

#[test]
#[ignore = "needs root"]
fn the_window_takes_bounded_memory() {
    in_each_rank(|| {
        let mut data = vec![1u32; 40 << 20];
        let (before, mut comm) = (kib("RssAnon"), connect());
        comm.all_reduce(Io::in_place(&mut data), ReduceOp::Sum).unwrap();
        let mebibytes = (kib("RssAnon") - before) >> 10;
        // One segment at a time would touch 1 MiB.
        assert!((8..64).contains(&mebibytes), "{mebibytes} MiB");
        assert!(data.iter().all(|&sum| sum == 2));
    });
    let (network, mut job) = (distant_hosts(2), job("tcp", 2, "10.77.0.1"));
    network.start_all(&mut job, &[0, 1]);
    job.join_all();
}

/// `short` is the rank that has few descriptors to spare.
#[rstest]
#[case::distant(Some(100), None, true)]
#[case::near(None, None, false)]
#[case::short_sender(Some(100), Some(0), false)]
#[case::short_receiver(Some(100), Some(1), false)]
#[ignore = "needs root"]
fn long_sends_get_more_connections_only_on_a_long_path_and_with_descriptors_to_spare(
    #[case] round_trip: Option<u32>,
    #[case] short: Option<usize>,
    #[case] gets_more: bool,
) {
    in_each_rank(|| {
        let mut comm = connect();
        // These open the first connection of each lane.
        if comm.rank() == 0 { comm.send(Buf::new(&[0u8]), 1) } else { comm.recv(BufMut::new(&mut [0u8]), 0) }.unwrap();
        comm.barrier().unwrap();
        if short == Some(comm.rank()) {
            limit_descriptors(2 * Resources::now().descriptors as u64);
        }
        let before = Resources::now().descriptors;
        stream(&mut *comm, 6);
        comm.barrier().unwrap();
        let opened = Resources::now().descriptors.saturating_sub(before);
        assert_eq!(opened > 0, gets_more, "{opened} connections");
        comm.barrier().unwrap();
    });
    let (network, mut job) = (Network::with_round_trip(2, round_trip), job("tcp", 2, "10.77.0.1"));
    network.start_all(&mut job, &[0, 1]);
    job.join_all();
}

#[rstest]
#[ignore = "needs root"]
fn nothing_is_lost_on_any_connection_when_the_sender_leaves(#[values("drop", "exit")] how: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        stream(&mut *comm, 6);
        if how == "exit" {
            processes::exit();
        }
    });
    let (network, mut job) = (Network::with_round_trip(2, Some(100)), job("tcp", 2, "10.77.0.1"));
    network.start_all(&mut job, &[0, 1]);
    job.join_all();
}

#[rstest]
#[ignore = "needs root"]
fn a_death_with_segments_under_way_is_blamed_on_that_rank(#[values("tcp", "hybrid", "ucx")] setup: &str) {
    in_each_rank(|| {
        let (mut comm, mut data) = (connect(), vec![0u32; 4 << 20]);
        comm.all_reduce(Io::in_place(&mut data), ReduceOp::Sum).unwrap();
        say("running");
        let mut calls = std::iter::repeat_with(|| comm.all_reduce(Io::in_place(&mut data), ReduceOp::Sum));
        say_error(&calls.find_map(Result::err).unwrap());
    });
    let (network, mut job) = (distant_hosts(2), job(setup, 3, "10.77.0.1"));
    network.start_all(&mut job, &[0, 0, 1]);
    job.expect(0..3, &["running"]);
    sleep(Duration::from_millis(500));
    job.signal(2, Signal::KILL);
    job.expect(0..2, &["PeerLost by Some(2)"]);
}
