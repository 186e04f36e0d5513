//! Networks that drop, reject and heal.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyccl::{BufMut, ErrorKind, Io, Operation, ReduceOp, Worker};
use rstest::rstest;

use super::job;
use crate::connecting::total;
use crate::groups::members;
use crate::support::firewall::{Direction, Verdict};
use crate::support::network::Network;
use crate::support::processes::{connect, in_each_rank, say};
use crate::support::scenario::{Placement, Scenario};

/// Ranks 2 and 3 are on the host that is cut off. The last rank only waits for a healthy rank.
#[rstest]
#[ignore = "needs root"]
fn a_silent_host_is_named_whatever_the_timeout_and_left_behind(#[values("auto", "tcp")] setup: &str) {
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
    job.set("ANYCCL_HOST_TIMEOUT", 6);
    network.start_all(&mut job, &[0, 0, 1, 1, 2, 2]);
    job.expect(0..6, &["ready"]);
    network.run("ip link set port1 nomaster");
    let start = Instant::now();
    job.expect([0, 1, 4, 5], &["PeerLost on host Some(2)"]);
    println!("named after {:?}", start.elapsed());
    assert!(start.elapsed() < Duration::from_secs(15));
    job.expect([0, 1, 4, 5], &["[0, 1, 4, 5]"]);
    job.expect([2, 3], &["PeerLost"]);
}

/// Jobs that compute and jobs that are in mid-call share one outage, under default settings.
#[test]
#[ignore = "needs root"]
fn a_job_survives_90_seconds_of_silence() {
    const OUTAGE: Duration = Duration::from_secs(90);
    in_each_rank(|| {
        let (mut comm, start) = (connect(), Instant::now());
        total(&mut *comm, 1);
        say("ready");
        if std::env::var("DOING").unwrap() == "nothing" {
            sleep(OUTAGE + Duration::from_secs(5));
        }
        for seed in 0.. {
            Scenario::new(Operation::AllReduce, 100_000, Placement::InPlace, seed).check(&mut *comm, false);
            if total(&mut *comm, (start.elapsed() > OUTAGE).into()) > 0 {
                return say("survived");
            }
            sleep(Duration::from_millis(100));
        }
    });
    let network = Network::new(3);
    let kinds = ["auto", "tcp", "ucx"].into_iter().flat_map(|setup| [(setup, "nothing"), (setup, "calls")]);
    let start = |(setup, doing)| {
        let mut job = job(setup, 4, "10.77.0.1");
        job.set("ANYCCL_TIMEOUT", "10m");
        job.set("DOING", doing);
        network.start_all(&mut job, &[0, 1, 2, 2]);
        job
    };
    let mut jobs: Vec<_> = kinds.map(start).collect();
    jobs.iter_mut().for_each(|job| job.expect(0..4, &["ready"]));
    network.cut_off(2, Direction::Both, Verdict::Drop);
    sleep(OUTAGE);
    network.heal(2);
    for job in &mut jobs {
        job.expect(0..4, &["survived"]);
        job.join_all();
    }
}

/// The posted transfer with the earliest deadline is not the one that waits for the silent host, and others keep finishing.
#[test]
#[ignore = "needs root"]
fn a_posted_transfer_gives_up_on_a_silent_host_while_others_flow() {
    in_each_rank(|| {
        let mut comm = connect();
        comm.barrier().unwrap();
        let worker = Worker::new(comm).unwrap();
        say("ready");
        let held_up = (worker.rank() == 0).then(|| [1, 2].map(|peer| worker.recv(vec![0u8], peer, 1)));
        let error = match worker.rank() {
            0 => std::iter::repeat_with(|| worker.recv(vec![0u8], 1, 0).wait()).find_map(Result::err),
            1 => std::iter::repeat_with(|| (sleep(Duration::from_millis(5)), worker.send(vec![0u8], 0, 0).wait()).1)
                .find_map(Result::err),
            _ => return crate::support::processes::wait_to_be_killed(),
        };
        let error = anyccl::Error::from(error.unwrap());
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(2)), "{error}");
        drop(held_up);
        say(error);
    });
    let (network, mut job) = (Network::new(3), job("tcp host_timeout=4", 3, "10.77.0.1"));
    job.set("ANYCCL_TIMEOUT", "1h");
    network.start_all(&mut job, &[0, 1, 2]);
    job.expect(0..3, &["ready"]);
    network.cut_off(2, Direction::Both, Verdict::Drop);
    job.expect(0..2, &["10.77.0.3", "host_timeout"]);
}

/// One rank computes and another is stopped, both for longer than `host_timeout`, while their peers' data waits for them.
#[test]
#[ignore = "needs root"]
fn a_rank_that_is_only_busy_is_never_declared_dead() {
    in_each_rank(|| {
        let mut comm = connect();
        total(&mut *comm, 1);
        say("ready");
        sleep(Duration::from_secs(if comm.rank() == 1 { 14 } else { 1 }));
        Scenario::new(Operation::Broadcast, 4 << 20, Placement::InPlace, 0).check(&mut *comm, false);
        Scenario::new(Operation::AllToAll, 1 << 20, Placement::Apart, 0).check(&mut *comm, false);
    });
    let (network, mut job) = (Network::new(3), job("auto", 4, "10.77.0.1"));
    job.set("ANYCCL_HOST_TIMEOUT", 4);
    network.start_all(&mut job, &[0, 1, 2, 0]);
    job.expect(0..4, &["ready"]);
    job.signal(2, crate::support::processes::Signal::STOP);
    sleep(Duration::from_secs(14));
    job.signal(2, crate::support::processes::Signal::CONT);
    job.join_all();
}
