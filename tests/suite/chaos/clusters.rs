//! The random programs on test hosts, one of which is cut off, and may come back.

use rstest::rstest;

use super::plan::{Fault, Plan};
use super::{rank, read_report, seeds};
use crate::support::firewall::Verdict;
use crate::support::network::Network;
use crate::support::processes::in_each_rank;

#[rstest]
#[ignore = "needs root"]
fn no_outage_gives_a_hang_a_wrong_result_a_leak_or_two_jobs(#[values("auto", "tcp")] setup: &str) {
    in_each_rank(|| rank::run(&Plan::with_outage(seeds().start)));
    for seed in seeds() {
        let plan = Plan::with_outage(seed);
        println!("seed {seed}: {:?} on rank {} of {}", plan.fault, plan.victim, plan.ranks);
        let (network, mut job) = (Network::new(3), crate::clusters::job(setup, plan.ranks, "10.77.0.1"));
        job.set("CHAOS_SEEDS", format!("{seed}..{}", seed + 1));
        if !matches!(plan.fault, Fault::Outage(_, Verdict::Drop, Some(_))) {
            job.set("ANYCCL_TIMEOUT", 5);
        }
        let alone = if plan.victim == 0 { 0 } else { 2 };
        let host = |rank| if rank == plan.victim { alone } else { (alone + 1 + rank % 2) % 3 };
        network.start_all(&mut job, &(0..plan.ranks).map(host).collect::<Vec<_>>());
        let reports: Vec<_> = (0..plan.ranks).map(|rank| read_report(&mut job, rank)).collect();
        if let Err(problem) = check_reports(&plan, &reports) {
            panic!("seed {seed}: {problem}\n{reports:#?}");
        }
        job.join_all();
    }
}

fn check_reports(plan: &Plan, reports: &[Vec<String>]) -> Result<(), String> {
    let Fault::Outage(_, verdict, length) = plan.fault else { unreachable!() };
    let reported = |rank: usize, prefix: &str| reports[rank].iter().find_map(|line| line.strip_prefix(prefix));
    let failed: Vec<_> = (0..plan.ranks).filter(|&rank| reported(rank, "blames ").is_some()).collect();
    if verdict == Verdict::Drop && length.is_some() && !failed.is_empty() {
        return Err(format!("a short silence has failed {failed:?}"));
    }
    let going_on: Vec<_> = (0..plan.ranks).filter(|&rank| reported(rank, "goes on with ").is_some()).collect();
    if going_on.iter().any(|&rank| reported(rank, "goes on with ") != Some(&format!("{going_on:?}"))) {
        return Err(format!("{going_on:?} go on, but not as one job"));
    }
    // In a job of two ranks, neither side of the partition is a majority.
    for &rank in failed.iter().filter(|&&rank| rank != plan.victim && plan.ranks > 2) {
        if !going_on.contains(&rank) {
            return Err(format!("rank {rank} is healthy, but does not go on"));
        }
        if length.is_none() && !reported(rank, "blames ").unwrap().starts_with(&format!("Some({}) ", plan.victim)) {
            return Err(format!("rank {rank} blames a rank that is healthy"));
        }
    }
    Ok(())
}
