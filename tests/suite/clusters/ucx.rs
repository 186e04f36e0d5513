//! UCX between hosts.

use std::thread::sleep;
use std::time::Duration;

use rstest::rstest;

use super::job;
use crate::closing::send_and_leave;
use crate::connecting::total;
use crate::support::network::Network;
use crate::support::processes::{connect, in_each_rank, say};

/// The sends return at once, and the link needs seconds for them.
#[rstest]
#[ignore = "needs root"]
fn a_slow_link_loses_nothing_when_the_sender_leaves(
    #[values("ucx", "hybrid network=ucx")] setup: &str,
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

/// By itself UCX ends an idle connection after 28 s of silence.
#[test]
#[ignore = "needs root"]
fn an_idle_job_outlasts_ucxs_own_keepalive() {
    in_each_rank(|| {
        let mut comm = connect();
        assert_eq!(total(&mut *comm, 1), 2);
        say("ready");
        sleep(Duration::from_secs(38));
        assert_eq!(total(&mut *comm, 1), 2);
    });
    let (network, mut job) = (Network::new(2), job("ucx", 2, "10.77.0.1"));
    // UCX's own probes would leave data in flight, and the kernel sends no keepalive then.
    job.set("UCX_KEEPALIVE_INTERVAL", "inf");
    network.start_all(&mut job, &[0, 1]);
    job.expect(0..2, &["ready"]);
    sleep(Duration::from_secs(1));
    network.run("ip link set port1 nomaster");
    sleep(Duration::from_secs(34));
    network.run("ip link set port1 master switch");
    job.join_all();
}
