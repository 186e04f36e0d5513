//! Network partitions. At most one side shrinks and goes on, and it is the side with the majority.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyccl::{Communicator, Operation};
use rstest::rstest;

use super::job;
use crate::groups::members;
use crate::support::firewall::{Direction, Verdict};
use crate::support::network::Network;
use crate::support::processes::{Signal, connect, in_each_rank, say, say_error};
use crate::support::scenario::{Placement, Scenario};

fn work_and_shrink(mut comm: Box<dyn Communicator>, mut before_shrinking: impl FnMut(usize)) {
    comm.barrier().unwrap();
    say("ready");
    let step = |seed| {
        sleep(Duration::from_millis(20));
        Scenario::new(Operation::AllReduce, 1001, Placement::InPlace, seed).try_check(None, &mut *comm, false).err()
    };
    say_error(&(0..).find_map(step).unwrap());
    before_shrinking(comm.rank());
    match comm.shrink(&[]) {
        Ok(mut shrunk) => say(format_args!("goes on with {:?}", members(&mut *shrunk))),
        Err(error) => say(format_args!("stops: {error}")),
    }
}

/// The larger side shrinks and exits. Then the network heals, and the last rank finds their ports closed.
#[rstest]
#[ignore = "needs root"]
fn a_rank_that_was_left_out_never_goes_on_alone(
    #[values(Verdict::Drop, Verdict::Reject)] verdict: Verdict,
    #[values(0, 2)] isolated: usize,
) {
    in_each_rank(|| {
        let go = std::env::var("GO").unwrap();
        work_and_shrink(connect(), |rank| {
            while rank == isolated && !std::fs::exists(&go).unwrap() {
                sleep(Duration::from_millis(20));
            }
        });
    });
    let (network, mut job) = (Network::new(3), job("tcp timeout=4", 3, "10.77.0.1"));
    let (folder, others) = (tempfile::tempdir().unwrap(), (0..3).filter(|&rank| rank != isolated).collect::<Vec<_>>());
    job.set("GO", folder.path().join("go").display());
    network.start_all(&mut job, &[0, 1, 2]);
    job.expect(0..3, &["ready"]);
    network.cut_off(isolated, Direction::Both, verdict);
    job.expect(0..3, &[" by "]);
    job.expect(others.clone(), &[&format!("goes on with {others:?}")]);
    others.into_iter().for_each(|rank| drop(job.join(rank)));
    network.heal(isolated);
    std::fs::write(folder.path().join("go"), "").unwrap();
    job.expect([isolated], &["stops"]);
}

#[rstest]
#[ignore = "needs root"]
fn a_host_that_is_cut_off_one_way_is_the_one_blamed(
    #[values(Direction::In, Direction::Out)] direction: Direction,
    #[values(0, 3)] host: usize,
) {
    in_each_rank(|| work_and_shrink(connect(), |_| ()));
    let (network, mut job) = (Network::new(4), job("tcp timeout=4", 4, "10.77.0.1"));
    let others: Vec<_> = (0..4).filter(|&rank| rank != host).collect();
    network.start_all(&mut job, &[0, 1, 2, 3]);
    job.expect(0..4, &["ready"]);
    network.cut_off(host, direction, Verdict::Drop);
    job.expect(others.clone(), &[&format!("by Some({host})")]);
    job.expect(others.clone(), &[&format!("goes on with {others:?}")]);
    job.expect([host], &[" by "]);
    job.expect([host], &["stops"]);
}

#[rstest]
#[ignore = "needs root"]
fn a_killed_rank_is_left_out_at_once_in_a_job_of_two(#[values(0, 1)] victim: usize) {
    in_each_rank(|| work_and_shrink(connect(), |_| ()));
    let (network, mut job) = (Network::new(2), job("tcp", 2, "10.77.0.1"));
    network.start_all(&mut job, &[0, 1]);
    job.expect(0..2, &["ready"]);
    let start = Instant::now();
    job.signal(victim, Signal::KILL);
    job.expect([1 - victim], &[&format!("rank {victim} died")]);
    job.expect([1 - victim], &[&format!("goes on with [{}]", 1 - victim)]);
    assert!(start.elapsed() < crate::support::PATIENCE / 4);
}

#[test]
#[ignore = "needs root"]
fn the_status_reaches_other_hosts_and_says_which_rank_is_cut_off() {
    use anyccl::status::{Answer, Inspector};
    in_each_rank(|| {
        let comm = connect();
        say("ready");
        let state = |(_, answer): &(_, Answer)| match answer {
            Answer::Report(_) => "answers",
            Answer::Unreachable => "cut off",
            _ => "other",
        };
        while comm.rank() == 0 {
            let (start, survey) = (std::time::Instant::now(), Inspector::default().survey(false));
            let states: Vec<_> = survey.jobs[0].ranks.iter().flatten().map(state).collect();
            say(format_args!("{} job: {states:?}", survey.jobs.len()));
            assert!(start.elapsed().as_secs() < 10);
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        crate::support::processes::wait_to_be_killed();
    });
    let (network, mut job) = (Network::new(3), job("auto", 3, "10.77.0.1"));
    network.start_all(&mut job, &[0, 1, 2]);
    job.expect(0..3, &["ready"]);
    let mut hears = |line: &str| assert!((0..100).any(|_| job.hear(0) == line), "{line}");
    hears(r#"1 job: ["answers", "answers", "answers"]"#);
    network.cut_off(1, Direction::Both, Verdict::Drop);
    hears(r#"1 job: ["answers", "cut off", "answers"]"#);
}
