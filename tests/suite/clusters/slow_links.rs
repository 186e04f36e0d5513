//! Links that work, but need seconds for a message.

use std::time::Duration;

use anyccl::{Buf, BufMut, ErrorKind};
use rstest::rstest;

use super::job;
use crate::closing::send_and_leave;
use crate::support::network::Network;
use crate::support::processes::{connect, in_each_rank, say, wait_to_be_killed};

/// The sends return at once, and the link needs seconds for them.
#[rstest]
#[ignore = "needs root"]
fn a_slow_link_loses_nothing_when_the_sender_leaves(
    #[values("tcp", "hybrid", "ucx", "hybrid network=ucx")] setup: &str,
    #[values("drop", "exit")] how: &str,
) {
    in_each_rank(|| {
        let mut comm = connect();
        comm.barrier().unwrap();
        send_and_leave(comm, how, (1, 120_000), Duration::ZERO);
    });
    let (network, mut job) = (Network::new(2), job(setup, 3, "10.77.0.1"));
    network.run("tc -n host0 qdisc add dev eth0 root tbf rate 1mbit burst 16k latency 400ms");
    network.start_all(&mut job, &[0, 1, 0]);
    job.join_all();
}

#[rstest]
#[ignore = "needs root"]
fn a_transfer_that_still_flows_at_its_deadline_says_how_far_it_got(#[values("tcp", "hybrid")] setup: &str) {
    in_each_rank(|| {
        let (mut comm, mut data) = (connect(), vec![0u8; 12_000_000]);
        comm.barrier().unwrap();
        let outcome = match comm.rank() {
            0 => comm.send(Buf::new(&data), 1),
            1 => comm.recv(BufMut::new(&mut data), 0),
            _ => return wait_to_be_killed(),
        };
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        say(error);
        wait_to_be_killed();
    });
    let (network, mut job) = (Network::new(2), job(setup, 3, "10.77.0.1"));
    job.set("ANYCCL_TIMEOUT", 5);
    network.run("tc -n host0 qdisc add dev eth0 root tbf rate 5mbit burst 32k latency 50ms");
    network.start_all(&mut job, &[0, 1, 0]);
    job.expect(0..2, &["data was still moving", " of "]);
}
