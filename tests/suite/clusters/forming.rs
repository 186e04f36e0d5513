//! How ranks on several hosts find each other.

use std::fs::{self, Permissions};
use std::iter::repeat_with;
use std::os::unix::fs::PermissionsExt;
use std::thread::sleep;
use std::time::Duration;

use rstest::rstest;
use tempfile::tempdir;

use super::job;
use crate::groups::exercise;
use crate::listening::listeners;
use crate::support::network::Network;
use crate::support::processes::{Job, config, connect, in_each_rank, say, say_error};

/// Checks that the job works, and reports the addresses that this rank listens on.
fn work_and_report_listeners() {
    let mut comm = connect();
    exercise(&mut *comm, 1000, 0);
    say(format_args!("{:?}", listeners(std::process::id())));
    comm.barrier().unwrap();
}

#[rstest]
#[case::by_address("10.77.0.1")]
#[case::by_name("node0")]
#[ignore = "needs root"]
fn hosts_that_take_their_own_names_for_loopback(#[case] master: &str) {
    in_each_rank(work_and_report_listeners);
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
fn hosts_connect_over_ipv6(#[case] master: &str) {
    in_each_rank(work_and_report_listeners);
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
        let (addresses, ours) = (listeners(std::process::id()), format!("0{}00580A", 1 + comm.rank() / 2));
        assert!(matches!(&addresses[..], [(ip, 50_000..=50_003)] if *ip == ours), "{addresses:?}");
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

#[test]
#[ignore = "needs root"]
fn a_master_on_loopback_says_that_other_hosts_cannot_reach_it() {
    in_each_rank(|| say_error(&anyccl::connect(&config()).unwrap_err()));
    let (network, mut job) = (Network::new(2), job("auto timeout=1", 2, "127.0.0.1"));
    network.start_all(&mut job, &[0, 1]);
    job.expect([0], &["rank 1 did not arrive", "listens on 127.0.0.1, which no other host can reach"]);
}

/// The rank 0 of a PyTorch subgroup may be on any host.
#[test]
#[ignore = "needs root"]
fn with_another_store_rank_0_need_not_be_on_the_masters_host() {
    in_each_rank(work_and_report_listeners);
    let (network, mut job) = (Network::new(3), job("auto rendezvous=file:///run/shared", 2, "10.77.0.1"));
    network.start_all(&mut job, &[2, 1]);
    job.expect([0], &["03004D0A"]);
    job.join_all();
}

#[test]
#[ignore = "needs root"]
fn a_shared_folder_is_all_that_hosts_need() {
    in_each_rank(work_and_report_listeners);
    let (network, mut job) = (Network::new(2), job("auto rendezvous=file:///run/shared", 3, ""));
    network.start_all(&mut job, &[1, 0, 1]);
    job.join_all();
}

#[rstest]
#[ignore = "needs root"]
fn the_masters_host_may_be_told_an_address_that_only_it_can_use(
    #[values("localhost", "0.0.0.0")] master: &str,
    #[values("auto", "auto rendezvous=file:///run/shared", "auto interface=eth0")] setup: &str,
) {
    in_each_rank(work_and_report_listeners);
    let (network, mut job) = (Network::new(2), job(setup, 4, master));
    // The others cannot reach the address of the master's default route.
    network.run(
        "ip -n host0 link add out type veth; ip -n host0 address add 10.99.0.1/24 dev out
         ip -n host0 link set out up; ip -n host0 route add default dev out",
    );
    (0..2).for_each(|rank| network.start(&mut job, rank, 0, None));
    job.set("MASTER_ADDR", "10.77.0.1");
    (2..4).for_each(|rank| network.start(&mut job, rank, 1, None));
    job.expect(0..2, &["01004D0A"]);
    job.join_all();
}

#[test]
#[ignore = "needs root"]
fn rank_0_need_not_be_on_slurms_first_host() {
    in_each_rank(work_and_report_listeners);
    let (network, mut job) = (Network::new(3), job("auto", 4, ""));
    network.run("for n in 0 1 2; do echo 10.77.0.$((n + 1)) node$n; done >/run/names");
    ["RANK", "WORLD_SIZE", "MASTER_PORT"].into_iter().for_each(|name| job.set(name, ""));
    [("SLURM_JOB_ID", "7"), ("SLURM_NTASKS", "4"), ("SLURM_STEP_NODELIST", "node[0-2]")]
        .into_iter()
        .for_each(|(name, value)| job.set(name, value));
    for (rank, host) in [2, 0, 1, 2].into_iter().enumerate() {
        job.set("SLURM_PROCID", rank);
        network.start(&mut job, rank, host, Some("/run/names"));
    }
    job.expect([0], &["03004D0A"]);
    job.join_all();
}

/// In Kubernetes any pod may start late, the master's too, and its name resolves only then. Both jobs are in one test, so
/// that it waits only once for the warning, which comes after 30 s.
#[test]
#[ignore = "needs root"]
fn ranks_may_start_far_apart_and_say_who_is_missing() {
    in_each_rank(|| {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        log.with_writer(std::io::stdout).init();
        work_and_report_listeners();
    });
    let (network, mut late_rank, mut late_master) = (Network::new(2), job("auto", 3, "pod-0"), job("auto", 2, "pod-0"));
    network.run("touch /run/names");
    let start = |job: &mut Job, rank: usize| network.start(job, rank, rank.min(1), Some("/run/names"));
    (0..2).for_each(|rank| start(&mut late_rank, rank));
    start(&mut late_master, 1);
    sleep(Duration::from_secs(2));
    network.run("echo 10.77.0.1 pod-0 >>/run/names");
    let warning =
        |job: &mut Job, rank| repeat_with(|| job.next_line(rank)).find(|line| line.contains("waiting")).unwrap();
    assert!((0..2).all(|rank| warning(&mut late_rank, rank).ends_with("rank 2 did not arrive")));
    assert!(warning(&mut late_master, 1).contains("rank 0 did not appear at pod-0"));
    for (job, rank) in [(&mut late_rank, 2), (&mut late_master, 0)] {
        start(job, rank);
        job.join_all();
    }
}

#[rstest]
#[case::a_shared_home("auto", 0, 0o600, &["joined"])]
#[case::a_secret("auto secret=0123456789abcdef", 1, 0o600, &["joined"])]
#[case::a_trusted_network("auto trust_network=true", 1, 0o600, &["joined"])]
#[case::a_folder("auto rendezvous=file:///run/shared", 1, 0o600, &["joined"])]
#[case::another_home("auto", 1, 0o600, &["Mismatch", "not the same", "`secret`", "`trust_network`"])]
#[case::a_key_that_others_can_read("auto", 0, 0o644, &["Mismatch", "chmod 600", "`secret`", "`trust_network`"])]
#[ignore = "needs root"]
fn another_host_needs_the_users_key_or_a_setting(
    #[case] setup: &str,
    #[case] home_of_rank_1: usize,
    #[case] mode: u32,
    #[case] words: &[&str],
) {
    in_each_rank(|| anyccl::connect(&config()).map_or_else(|error| say_error(&error), |_| say("joined")));
    let (network, mut job, homes) = (Network::new(2), job(setup, 2, "10.77.0.1"), [0; 2].map(|_| tempdir().unwrap()));
    let key = homes[home_of_rank_1].path().join(".anyccl/key");
    fs::create_dir(key.parent().unwrap()).and_then(|()| fs::write(&key, "0123456789abcdef")).unwrap();
    fs::set_permissions(&key, Permissions::from_mode(mode)).unwrap();
    for (rank, home) in [0, home_of_rank_1].into_iter().enumerate() {
        job.set("HOME", homes[home].path().display());
        network.start(&mut job, rank, rank, None);
    }
    job.expect([1], words);
    if words != ["joined"] {
        // The job is still open to a rank that may join.
        network.start(&mut job, 1, 0, None);
    }
    job.expect([0], &["joined"]);
}

#[test]
#[ignore = "needs root"]
fn rank_0_makes_a_private_key_in_a_new_home() {
    in_each_rank(work_and_report_listeners);
    let (network, mut job, home) = (Network::new(2), job("auto", 2, "10.77.0.1"), tempdir().unwrap());
    job.set("HOME", home.path().display());
    network.start_all(&mut job, &[0, 1]);
    job.join_all();
    let mode = |name| fs::metadata(home.path().join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!([".anyccl", ".anyccl/key"].map(mode), [0o700, 0o600]);
}
