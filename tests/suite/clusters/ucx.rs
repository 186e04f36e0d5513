//! UCX between hosts.

use std::thread::sleep;
use std::time::Duration;

use super::job;
use crate::connecting::total;
use crate::support::network::Network;
use crate::support::processes::{connect, in_each_rank, say};

/// With its default keepalive, UCX ends an idle connection after 28 s of silence.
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
