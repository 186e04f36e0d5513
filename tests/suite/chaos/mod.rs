//! Random programs with random faults, as real processes. A seed gives a `Plan`, which every rank runs. The test then checks
//! the ranks' reports against the plan's fault. `CHAOS_SEEDS=A..B` replaces the default seeds.

#[cfg(target_os = "linux")]
mod clusters;
mod joins;
mod plan;
mod rank;

use std::env;
use std::ops::Range;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rstest::rstest;
use rstest_reuse::apply;

use self::plan::{Fault, Plan};
use crate::support::processes::{Job, in_each_rank};
use crate::support::{host_backends, on_threads};

fn seeds() -> Range<u64> {
    let text = env::var("CHAOS_SEEDS").unwrap_or("0..10".into());
    text.split_once("..").map(|(start, end)| start.parse().unwrap()..end.parse().unwrap()).unwrap()
}

fn read_report(job: &mut Job, rank: usize) -> Vec<String> {
    std::iter::repeat_with(|| job.hear(rank)).take_while(|line| line != "ends").collect()
}

#[apply(host_backends)]
fn no_fault_gives_a_hang_a_wrong_result_a_leak_or_false_blame(#[case] setup: &str) {
    in_each_rank(|| rank::run(&Plan::new(seeds().start)));
    for seed in seeds() {
        let plan = Plan::new(seed);
        println!("seed {seed}: {:?} on rank {} of {}", plan.fault, plan.victim, plan.ranks);
        if matches!(plan.fault, Fault::BreakLink(_)) && !cfg!(target_os = "linux") {
            println!("NOT RUN: cutting a link needs Linux");
            continue;
        }
        let mut job = Job::new(setup, plan.ranks);
        job.set("CHAOS_SEEDS", format!("{seed}..{}", seed + 1));
        // With any other fault, reaching the timeout would be a hang.
        if plan.fault == Fault::Stop {
            job.set("ANYCCL_TIMEOUT", 5);
        }
        if seed % 2 == 1 {
            job.set("ANYCCL_SECRET", "0123456789abcdef");
        }
        if seed % 3 == 2 {
            job.set("ANYCCL_TUNE", "restless");
        }
        job.start_all();
        let is_lost = |rank| {
            Some(rank) == plan.second_victim || (rank == plan.victim && matches!(plan.fault, Fault::Kill | Fault::Stop))
        };
        let survivors: Vec<_> = (0..plan.ranks).filter(|&rank| !is_lost(rank)).collect();
        let reports: Vec<_> = survivors.iter().map(|&rank| read_report(&mut job, rank)).collect();
        if let Err(problem) = check_reports(&plan, &survivors, &reports) {
            panic!("seed {seed}: {problem}\n{reports:#?}");
        }
        survivors.into_iter().for_each(|rank| drop(job.join(rank)));
    }
}

/// Each job is aborted a little later than the last, so that some groups are caught half connected.
#[apply(host_backends)]
fn an_abort_at_any_moment_of_a_split_is_an_error(#[case] setup: &str) {
    for delay in (0..40).map(|step| Duration::from_micros(200 * step)) {
        on_threads(setup, 4, |comm| {
            comm.barrier().ok();
            let handle = (comm.rank() == 0).then(|| comm.abort_handle());
            let injector = handle.map(|handle| thread::spawn(move || (thread::sleep(delay), handle.abort())));
            let error = std::iter::repeat_with(|| comm.split(Some(0), 0)).find_map(Result::err).unwrap();
            assert_eq!(error.job_peer(), Some(0), "{error}");
            injector.map(JoinHandle::join).transpose().unwrap();
        });
    }
}

/// Checks that only ranks at fault are blamed, and that all survivors go on as one job.
fn check_reports(plan: &Plan, survivors: &[usize], reports: &[Vec<String>]) -> Result<(), String> {
    let lines = |prefix: &'static str| reports.iter().flatten().filter_map(move |line| line.strip_prefix(prefix));
    // An error that has come from another group is a `PeerLost`.
    let (kind, mut at_fault) = match plan.fault {
        Fault::Kill => ("PeerLost", plan.second_victim.into_iter().collect()),
        Fault::Stop => ("Timeout", Vec::new()),
        Fault::Mismatch => ("Mismatch", plan.victims_group.clone()),
        Fault::Abort => ("Aborted", Vec::new()),
        Fault::BreakLink(_) => ("PeerLost", lines("cut ").map(|rank| rank.parse().unwrap()).collect()),
        Fault::Outage(..) => unreachable!(),
    };
    at_fault.push(plan.victim);
    let is_right = |blame: &str| {
        at_fault
            .iter()
            .any(|rank| [kind, "PeerLost"].iter().any(|kind| blame.starts_with(&format!("Some({rank}) {kind} "))))
    };
    if let Some(blame) = lines("blames ").find(|blame| !is_right(blame)) {
        return Err(format!("only {at_fault:?} may be blamed, with {kind}, but a rank blames {blame}"));
    }
    // A link that is never used again does no harm, and ranks that have finished take no part in the shrink.
    let has_failed =
        |rank: &usize| reports[survivors.binary_search(rank).unwrap()].iter().any(|line| line.starts_with("blames"));
    let expected: Vec<_> = survivors
        .iter()
        .copied()
        .filter(|rank| !matches!(plan.fault, Fault::BreakLink(_)) || has_failed(rank))
        .collect();
    let has_majority = plan.fault != Fault::Stop || survivors != [1] || plan.ranks > 2;
    let agreeing = lines("goes on with ").filter(|members| *members == format!("{expected:?}")).count();
    if agreeing != if has_majority { expected.len() } else { 0 } {
        return Err(format!("{agreeing} ranks go on as {expected:?}"));
    }
    Ok(())
}
