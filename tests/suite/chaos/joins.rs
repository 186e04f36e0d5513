//! Random processes are killed while a job admits newcomers.

use std::thread;
use std::time::Duration;

use anyccl::{Communicator, Io, Operation, Result};
use rstest::rstest;
use rstest_reuse::apply;

use super::plan::Random;
use super::{read_report, seeds};
use crate::grow::newcomers;
use crate::support::host_backends;
use crate::support::process_state::Resources;
use crate::support::processes::{Job, Signal, connect, in_each_rank, say};
use crate::support::scenario::{Placement, Scenario};

/// The processes are numbered with the members first.
struct Plan {
    members: usize,
    processes: usize,
    /// Each victim is killed this long after the last, or after the job has opened its wait list.
    kills: Vec<(usize, Duration)>,
}

impl Plan {
    fn new(seed: u64) -> Self {
        let mut random = Random(seed, 0);
        let (members, newcomers) = (3 + random.below(3), 1 + random.below(3));
        let processes = members + newcomers;
        let victims = [random.pick(&[0, 1, members, processes - 1]), random.below(processes)];
        let delays = [0; 2].map(|_| Duration::from_micros(random.below(15_000 * newcomers) as u64));
        Self { members, processes, kills: victims.into_iter().zip(delays).take(1 + random.below(2)).collect() }
    }

    fn survivors(&self) -> Vec<usize> {
        (0..self.processes).filter(|&process| self.kills.iter().all(|kill| kill.0 != process)).collect()
    }
}

/// Whether the communicator has exactly the processes that will survive.
fn is_complete(comm: &mut dyn Communicator, plan: &Plan, process: usize) -> Result<bool> {
    Scenario::new(Operation::AllReduce, 1000, Placement::Apart, 0).try_check(None, comm, false)?;
    let mut all = vec![0; comm.size()];
    comm.all_gather(Io::new(&[process as u64], &mut all))?;
    all.sort_unstable();
    Ok(all.into_iter().eq(plan.survivors().into_iter().map(|process| process as u64)))
}

/// Says the size of each communicator that this process gets.
fn run(plan: &Plan, process: usize) {
    let (before, mut comm) = (Resources::now(), connect());
    if process < plan.members {
        assert!(comm.grow(Duration::ZERO).unwrap().is_none());
        say("open");
    } else {
        say(comm.size());
    }
    loop {
        let step = is_complete(&mut *comm, plan, process)
            .and_then(|is_done| (!is_done).then(|| comm.grow(Duration::from_millis(50))).transpose());
        comm = match step {
            Ok(None) => break,
            Ok(Some(None)) => continue,
            Ok(Some(Some(grown))) => grown,
            Err(_) => comm.shrink(&[]).unwrap(),
        };
        say(comm.size());
    }
    drop(comm);
    before.assert_restored();
    say("ends");
}

#[apply(host_backends)]
fn all_survivors_get_the_same_communicators(#[case] setup: &str) {
    in_each_rank(|| run(&Plan::new(seeds().start), std::env::var("PROCESS").unwrap().parse().unwrap()));
    for seed in seeds() {
        let plan = Plan::new(seed);
        println!("seed {seed}: {} members of {}, with {:?} killed", plan.members, plan.processes, plan.kills);
        let job = Job::new(setup, plan.members);
        let mut jobs = [newcomers(&job, setup, plan.processes - plan.members), job];
        let place = |process: usize| process.checked_sub(plan.members).map_or((1, process), |index| (0, index));
        for (process, (job, index)) in (0..plan.processes).map(place).enumerate() {
            if process == plan.members {
                jobs[1].expect(0..plan.members, &["open"]);
            }
            jobs[job].set("CHAOS_SEEDS", format!("{seed}..{}", seed + 1));
            jobs[job].set("PROCESS", process);
            jobs[job].start_rank(index);
        }
        for &(victim, delay) in &plan.kills {
            thread::sleep(delay);
            jobs[place(victim).0].signal(place(victim).1, Signal::KILL);
        }
        let survivors = plan.survivors().into_iter().map(place);
        let sizes: Vec<_> = survivors.clone().map(|(job, index)| read_report(&mut jobs[job], index)).collect();
        let is_same =
            |(theirs, (job, _)): (&Vec<_>, _)| if job == 1 { sizes[0] == *theirs } else { sizes[0].ends_with(theirs) };
        assert!(sizes.iter().zip(survivors.clone()).all(is_same), "seed {seed}: {sizes:?}");
        survivors.for_each(|(job, index)| drop(jobs[job].join(index)));
    }
}
