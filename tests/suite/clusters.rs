//! Jobs on several hosts, which are network namespaces: cases S1, S2 and F4.

use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyccl::{BufMut, DType, Io, Operation, ReduceOp, Worker};
use rstest::rstest;

use crate::conformance::every_collective;
use crate::connecting::total;
use crate::groups::{exercise, members};
use crate::listening::listeners;
use crate::support::network::Network;
use crate::support::processes::{self, Job, connect, in_each_rank, say, say_error};
use crate::support::scenario::{Placement, Scenario};

fn job(setup: &str, ranks: usize, master: &str) -> Job {
    let mut job = Job::new(setup, ranks);
    job.set("MASTER_ADDR", master);
    job.set("UCX_NET_DEVICES", "eth0");
    job.set("UCX_TLS", "self,tcp");
    job
}

#[rstest]
#[ignore = "needs root"]
fn conformance(
    #[values("auto", "auto exact_order=true", "auto network=ucx", "tcp")] setup: &str,
    #[values(&[0, 0, 1, 1], &[0, 0, 0, 1, 2, 2], &[0, 2, 1, 0, 2, 0])] hosts: &[usize],
) {
    in_each_rank(|| {
        let mut comm = connect();
        assert_eq!(comm.group().backend(), if setup == "tcp" { "tcp" } else { "hybrid" });
        assert!(
            (0..hosts.len())
                .all(|rank| comm.group().host_of(rank) == hosts.iter().position(|&host| host == hosts[rank]))
        );
        every_collective(&mut *comm, setup, DType::F32, &[0, 1, 2, 7, 255, 2049]);
        crate::conformance::every_reduction(&mut *comm, setup);
        exercise(&mut *comm, 150_001, 3);
    });
    let (network, mut job) = (Network::new(3), job(setup, hosts.len(), "10.77.0.1"));
    network.start_all(&mut job, hosts);
    job.join_all();
}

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

/// Ranks 2 and 3 are on the host that is cut off. The last rank only waits for a rank that is well.
#[rstest]
#[ignore = "needs root"]
fn f4_a_silent_host_is_named_whatever_the_timeout_and_left_behind(#[values("auto", "tcp")] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        let (rank, busy) = (comm.rank(), comm.split((comm.rank() < 5).then_some(0), 0).unwrap());
        comm.barrier().unwrap();
        say("ready");
        let error = match busy.map(|busy| Worker::new(busy).unwrap()) {
            Some(worker) => {
                let endless = worker.submit(vec![0u8; 1 << 20], |comm, data| {
                    (0..).try_for_each(|_| comm.all_reduce(Io::in_place(data), ReduceOp::Max))
                });
                let queued =
                    [worker.barrier(), worker.barrier()].map(|request| request.wait().unwrap_err().to_string());
                let error = anyccl::Error::from(endless.wait().unwrap_err());
                assert!(queued.iter().all(|text| text.contains("has failed")));
                error
            }
            None => comm.recv(BufMut::new(&mut [0]), 4).unwrap_err(),
        };
        say(format_args!("{:?} on host {:?}: {error}", error.kind(), comm.group().host_of(error.job_peer().unwrap())));
        if !(2..4).contains(&rank) {
            say(format_args!("{:?}", members(&mut *comm.shrink(&[2, 3]).unwrap())));
        }
    });
    let (network, mut job) = (Network::new(3), job(setup, 6, "10.77.0.1"));
    job.set("ANYCCL_TIMEOUT", "1h");
    network.start_all(&mut job, &[0, 0, 1, 1, 2, 2]);
    job.expect(0..6, &["ready"]);
    network.run("ip link set port1 nomaster");
    let start = Instant::now();
    job.expect([0, 1, 4, 5], &["PeerLost on host Some(2)"]);
    println!("named after {:?}", start.elapsed());
    assert!(start.elapsed() < Duration::from_secs(30));
    job.expect([0, 1, 4, 5], &["[0, 1, 4, 5]"]);
    job.expect([2, 3], &["PeerLost"]);
}

/// One computes and one is stopped, both for longer than a silent host gets, with their peers' data waiting for them.
#[test]
#[ignore = "needs root"]
fn a_rank_that_is_only_busy_is_never_declared_dead() {
    in_each_rank(|| {
        let mut comm = connect();
        total(&mut *comm, 1);
        say("ready");
        sleep(Duration::from_secs(if comm.rank() == 1 { 35 } else { 1 }));
        Scenario::new(Operation::Broadcast, 4 << 20, Placement::InPlace, 0).check(&mut *comm, false);
        Scenario::new(Operation::AllToAll, 1 << 20, Placement::Apart, 0).check(&mut *comm, false);
    });
    let (network, mut job) = (Network::new(3), job("auto", 4, "10.77.0.1"));
    network.start_all(&mut job, &[0, 1, 2, 0]);
    job.expect(0..4, &["ready"]);
    job.signal(2, crate::support::processes::Signal::STOP);
    sleep(Duration::from_secs(35));
    job.signal(2, crate::support::processes::Signal::CONT);
    job.join_all();
}

#[test]
#[ignore = "needs root"]
fn another_user_who_joins_a_job_gets_none_of_its_memory() {
    in_each_rank(|| {
        if processes::config().rank() == 1 {
            // SAFETY: it takes a plain number.
            assert_eq!(unsafe { libc::setuid(54_321) }, 0);
        }
        say_error(&anyccl::connect(&processes::config()).unwrap_err());
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:anyccl"));
    });
    Job::start("shm", 2).expect(0..2, &["Unavailable", "another user"]);
}

/// `SCALE_RANKS` replaces the size. With `--nocapture`, this prints the figures.
#[rstest]
#[ignore = "starts 256 processes"]
fn a_large_job_fits_the_descriptor_limit(#[values("tcp", "shm")] setup: &str) {
    use crate::support::process_state::{Holdings, kib, limit_descriptors};
    in_each_rank(|| {
        limit_descriptors(1024);
        say("started");
        while !fs::exists(env::var("GO").unwrap()).unwrap() {
            sleep(Duration::from_millis(50));
        }
        let (memory, start) = (|| kib("RssAnon") + kib("RssShmem"), Instant::now());
        let (before, mut comm) = (memory(), connect());
        let (connecting, own) = (start.elapsed(), memory() - before);
        for count in [1, 1 << 16] {
            let mut data = vec![comm.rank() as u32; count];
            comm.all_reduce(Io::in_place(&mut data), ReduceOp::Sum).unwrap();
            assert_eq!(data, vec![(0..comm.size() as u32).sum::<u32>(); count]);
        }
        let mut most = [connecting.as_millis() as u64, own as u64, Holdings::now().descriptors as u64];
        comm.all_reduce(Io::in_place(&mut most), ReduceOp::Max).unwrap();
        // On one host all ranks ask the slowest what it is doing.
        assert!(setup == "shm" || most[2] < 128, "{} descriptors", most[2]);
        say(format_args!(
            "{setup}, {} ranks: at most {} ms to connect, {} KiB, {} descriptors",
            comm.size(),
            most[0],
            most[1],
            most[2]
        ));
    });
    let (ranks, folder) =
        (env::var("SCALE_RANKS").map_or(256, |ranks| ranks.parse().unwrap()), tempfile::tempdir().unwrap());
    let mut job = Job::new(&format!("{setup} secret=0123456789abcdef"), ranks);
    job.set("GO", folder.path().join("go").display());
    job.start_all();
    job.expect(0..ranks, &["started"]);
    fs::write(folder.path().join("go"), "").unwrap();
    println!("{}", job.hear(0));
    job.join_all();
}
