//! How ranks on several hosts find each other.

use std::thread::sleep;
use std::time::Duration;

use rstest::rstest;

use super::job;
use crate::groups::exercise;
use crate::listening::listeners;
use crate::support::network::Network;
use crate::support::processes::{connect, in_each_rank, say};

/// Each rank says where it listens, once the job works.
fn work_and_tell() {
    let mut comm = connect();
    exercise(&mut *comm, 1000, 0);
    say(format_args!("{:?}", listeners(std::process::id())));
    comm.barrier().unwrap();
}

#[rstest]
#[case::by_address("10.77.0.1")]
#[case::by_name("node0")]
#[ignore = "needs root"]
fn s1_hosts_that_take_their_own_names_for_loopback(#[case] master: &str) {
    in_each_rank(work_and_tell);
    let (network, mut job) = (Network::new(2), job("auto", 4, master));
    network.run("echo 127.0.1.1 node0 >/run/0; printf '10.77.0.1 node0\\n127.0.1.1 node1\\n' >/run/1");
    (0..4).for_each(|rank| network.start(&mut job, rank, rank % 2, Some(&format!("/run/{}", rank % 2))));
    job.expect([0, 2], &["01004D0A"]);
    job.expect([1, 3], &["02004D0A"]);
    job.join_all();
}

#[rstest]
#[case::address("fd77::1")]
#[case::name_whose_first_address_is_not_listening("both")]
#[ignore = "needs root"]
fn s2_over_ipv6(#[case] master: &str) {
    in_each_rank(work_and_tell);
    let (network, mut job) = (Network::new(2), job("auto", 3, master));
    network.run("echo fd77::1 both >/run/0; printf '10.77.0.1 both\\nfd77::1 both\\n' >/run/1");
    (0..3).for_each(|rank| network.start(&mut job, rank, rank.min(1), Some(&format!("/run/{}", rank.min(1)))));
    job.expect(0..3, &["000077FD"]);
    job.join_all();
}

#[rstest]
#[ignore = "needs root"]
fn only_the_chosen_interface_and_ports_are_used(#[values("fast", "10.88.0.0/16")] interface: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        exercise(&mut *comm, 1000, 0);
        let (doors, ours) = (listeners(std::process::id()), format!("0{}00580A", 1 + comm.rank() / 2));
        assert!(matches!(&doors[..], [(ip, 50_000..=50_003)] if *ip == ours), "{doors:?}");
        comm.barrier().unwrap();
    });
    let (network, mut job) =
        (Network::new(2), job(&format!("auto interface={interface} port_range=50000-50003"), 4, "10.77.0.1"));
    network.run(
        "ip -n host0 link add fast type veth peer name fast netns host1
         for n in 0 1; do ip -n host$n address add 10.88.0.$((n + 1))/24 dev fast; ip -n host$n link set fast up; done",
    );
    network.start_all(&mut job, &[0, 0, 1, 1]);
    job.join_all();
}

/// As with a sub-group of PyTorch's.
#[test]
#[ignore = "needs root"]
fn with_another_store_rank_0_need_not_be_on_the_masters_host() {
    in_each_rank(work_and_tell);
    let (network, mut job) = (Network::new(3), job("auto rendezvous=file:///run/shared", 2, "10.77.0.1"));
    network.start_all(&mut job, &[2, 1]);
    job.expect([0], &["03004D0A"]);
    job.join_all();
}

#[test]
#[ignore = "needs root"]
fn a_shared_folder_is_all_that_hosts_need() {
    in_each_rank(work_and_tell);
    let (network, mut job) = (Network::new(2), job("auto rendezvous=file:///run/shared", 3, ""));
    network.start_all(&mut job, &[1, 0, 1]);
    job.join_all();
}

/// As in Kubernetes, for the master itself too.
#[test]
#[ignore = "needs root"]
fn ranks_may_start_far_apart_and_before_the_masters_name_resolves() {
    in_each_rank(work_and_tell);
    let (network, mut job) = (Network::new(2), job("auto", 3, "pod-0"));
    network.run("touch /run/names");
    (0..2).for_each(|rank| network.start(&mut job, rank, rank, Some("/run/names")));
    sleep(Duration::from_secs(2));
    network.run("echo 10.77.0.1 pod-0 >>/run/names");
    // Longer than any limit on the way but the timeout.
    sleep(Duration::from_secs(25));
    network.start(&mut job, 2, 1, Some("/run/names"));
    job.join_all();
}

#[test]
#[ignore = "needs root"]
fn listening_beyond_loopback_without_a_secret_is_warned_of() {
    in_each_rank(|| {
        let log = crate::security::capture_log(|| drop(connect()));
        say(log.contains("with no secret"));
    });
    let network = Network::new(2);
    for (setup, master, hosts, is_warned) in [
        ("auto", "10.77.0.1", [0, 1], "true"),
        ("auto secret=0123456789abcdef", "10.77.0.1", [0, 1], "false"),
        ("auto", "127.0.0.1", [0, 0], "false"),
    ] {
        let mut job = job(setup, 2, master);
        network.start_all(&mut job, &hosts);
        job.expect(0..2, &[is_warned]);
    }
}
