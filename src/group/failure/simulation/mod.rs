//! Runs the failure machines of a whole job, with `grow` and `shrink`, through faults that a seed chooses.
//! `ANYCCL_SIMULATE=FIRST..LAST` sets the seeds.
//!
//! A [`Run`] steps a [`Rank`] for each process over a simulated [`Network`], and then checks what they decided.

mod network;
mod rank;

use std::collections::BTreeSet;
use std::time::Duration;

use self::network::{Network, Path, Port};
use self::rank::{Ending, Rank};
use super::link_timeout;
use crate::group::consensus::{Outcome, is_majority};

const TIMEOUT: Duration = Duration::from_secs(3);
const HOST_TIMEOUT: Duration = Duration::from_secs(8);
/// The first fault comes at this time, by when the job has connected.
const START: Duration = Duration::from_secs(1);
/// Every `shrink` has to be over by this time.
const END: Duration = Duration::from_secs(600);

/// SplitMix64, so that a seed means the same run everywhere.
pub struct Rng(u64);

impl Rng {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mix = |value: u64, shift: u32, factor: u64| (value ^ value >> shift).wrapping_mul(factor);
        (mix(mix(mix(self.0, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb), 31, 1) % limit as u64) as usize
    }

    fn within(&mut self, limit: Duration) -> Duration {
        Duration::from_millis(self.below(limit.as_millis() as usize + 1) as u64)
    }

    /// Returns a random delay. Short ones are the most likely, since the steps of a vote follow each other closely.
    fn delay(&mut self, limit: Duration) -> Duration {
        let scale = 1 << self.below(9);
        self.within(limit / scale)
    }
}

#[derive(Clone, Debug)]
enum Event {
    Kill(usize),
    Exit(usize),
    /// Another job takes the port of a rank that has ended.
    Restart(usize),
    Stop(usize),
    Continue(usize),
    Reset(usize, usize),
    Set(Vec<(usize, usize)>, Path),
}

/// Which faults a run has.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mix {
    Kills,
    /// Ranks are killed, or are for good stopped, unable to receive, unable to send or cut off from all others.
    Lasting,
    All,
}

fn choose_fault(rng: &mut Rng, mix: Mix, size: usize) -> Vec<Event> {
    let rank = rng.below(size);
    let other = (rank + 1 + rng.below(size - 1)) % size;
    let side: Vec<_> = (0..size).filter(|&each| each == rank || (mix == Mix::All && rng.below(3) == 0)).collect();
    let outward = || side.iter().flat_map(|&from| (0..size).filter(|to| !side.contains(to)).map(move |to| (from, to)));
    let inward = || outward().map(|(from, to)| (to, from));
    let path = [Path::Dropping, Path::Dropping, Path::Rejecting][rng.below(3)];
    let cut = |pairs: Vec<_>| vec![Event::Set(pairs.clone(), path), Event::Set(pairs, Path::Open)];
    let mut events = match rng.below([1, 5, 10][mix as usize]) {
        0 => vec![Event::Kill(rank), Event::Restart(rank)],
        1 => vec![Event::Stop(rank), Event::Continue(rank)],
        2 => cut(outward().collect()),
        3 => cut(inward().collect()),
        4 | 5 => cut(outward().chain(inward()).collect()),
        6 => cut(vec![(rank, other)]),
        7 => cut(vec![(rank, other), (other, rank)]),
        8 => outward().chain(inward()).map(|(from, to)| Event::Reset(from, to)).collect(),
        _ => vec![Event::Exit(rank), Event::Restart(rank)],
    };
    if mix != Mix::All || rng.below(3) == 0 {
        events.truncate(1);
    }
    events
}

#[derive(Clone, Copy, PartialEq)]
enum Process {
    Running,
    Stopped,
    Ended,
}

struct Run {
    mix: Mix,
    network: Network,
    ranks: Vec<Rank>,
    processes: Vec<Process>,
    /// The events that are still to come, latest first.
    events: Vec<(Duration, Event)>,
    history: Vec<(Duration, Event)>,
    /// The ranks that have been killed or stopped, have exited, or make no call at all.
    absent: BTreeSet<usize>,
    /// Pairs with a path that has ever been cut, both ways round.
    cut: BTreeSet<(usize, usize)>,
    is_exit_planned: Vec<bool>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = Rng(seed);
        let (size, mix) = (2 + rng.below(8), [Mix::Kills, Mix::Lasting, Mix::All, Mix::All, Mix::All][rng.below(5)]);
        let (mut events, mut absent) = (Vec::new(), BTreeSet::new());
        // Calls time out about now, so later faults meet the votes.
        let deadline = START + rng.delay(2 * TIMEOUT);
        for number in 0..1 + rng.below(if mix == Mix::All { 6 } else { size.min(4) }) {
            let mut at = if number == 0 { START } else { [START, deadline][rng.below(2)] + rng.delay(3 * TIMEOUT) };
            for event in choose_fault(&mut rng, mix, size) {
                let is_pair = !matches!(event, Event::Reset(..));
                events.push((at, event));
                at += if is_pair { rng.delay(16 * HOST_TIMEOUT).min(2 * HOST_TIMEOUT) } else { Duration::ZERO };
            }
        }
        events.sort_by_key(|event| std::cmp::Reverse(event.0));
        let mut ranks: Vec<_> = (0..size).map(|rank| Rank::new(rank, size)).collect();
        for (number, rank) in ranks.iter_mut().enumerate() {
            match mix == Mix::All && rng.below(20) == 0 {
                true => drop(absent.insert(number)),
                false => rank.call((number + 1 + rng.below(size - 1)) % size, deadline + rng.delay(TIMEOUT / 4)),
            }
        }
        let (network, processes) = (Network::new(size, link_timeout(HOST_TIMEOUT), rng), vec![Process::Running; size]);
        let (history, cut, is_exit_planned) = (Vec::new(), BTreeSet::new(), vec![false; size]);
        Self { mix, network, ranks, processes, events, history, absent, cut, is_exit_planned }
    }

    /// The same run in a job that has just grown, with the first faults moved into its linking up and its vote.
    fn grown(seed: u64) -> Self {
        let mut run = Self::new(seed);
        let earlier = START - run.network.rng.delay(START / 4);
        run.events.iter_mut().for_each(|event| event.0 -= earlier);
        run.ranks.iter_mut().for_each(Rank::grow_first);
        run
    }

    fn apply(&mut self, event: Event) {
        self.history.push((self.network.now, event.clone()));
        match event {
            Event::Kill(rank) | Event::Exit(rank) | Event::Stop(rank) | Event::Continue(rank)
                if self.processes[rank] == Process::Ended => {}
            Event::Kill(rank) | Event::Exit(rank) => {
                let is_killed = matches!(event, Event::Kill(_));
                if self.processes[rank] == Process::Running {
                    (!is_killed).then(|| self.ranks[rank].exit(self.network.now));
                    self.ranks[rank].run(&mut self.network, is_killed);
                }
                self.network.close_all(rank);
                self.processes[rank] = Process::Ended;
                self.absent.extend(matches!(self.ranks[rank].ending, None | Some(Ending::NotGrown)).then_some(rank));
            }
            Event::Restart(rank) => self.network.ports[rank] = Port::Foreign,
            Event::Stop(rank) => {
                self.processes[rank] = Process::Stopped;
                self.absent.insert(rank);
            }
            Event::Continue(rank) => self.processes[rank] = Process::Running,
            Event::Reset(from, to) => self.network.reset(from, to),
            Event::Set(pairs, path) => {
                for (from, to) in pairs {
                    self.network.set_path(from, to, path);
                    self.cut.extend([(from, to), (to, from)]);
                }
            }
        }
    }

    fn running(&self) -> impl Iterator<Item = usize> + use<> {
        let processes = self.processes.clone().into_iter().enumerate();
        processes.filter(|(_, process)| *process == Process::Running).map(|entry| entry.0)
    }

    fn play(&mut self) {
        let is_over = |rank: &Rank| rank.ending.is_some() || !rank.has_called;
        while !self.events.is_empty() || !self.running().all(|rank| is_over(&self.ranks[rank])) {
            let has_input = self.running().any(|rank| !self.network.inputs[rank].is_empty());
            let dues =
                [self.events.last().map(|event| event.0), self.network.due(), has_input.then_some(self.network.now)];
            let due = self.running().filter_map(|rank| self.ranks[rank].due).chain(dues.into_iter().flatten()).min();
            let now = self.network.now.max(due.unwrap_or(END));
            assert!(now < END, "a shrink hangs");
            self.network.now = now;
            self.network.deliver();
            while let Some((_, event)) = self.events.pop_if(|event| event.0 <= now) {
                self.apply(event);
            }
            for rank in self.running() {
                if !self.network.inputs[rank].is_empty() || self.ranks[rank].due.is_some_and(|due| due <= now) {
                    self.ranks[rank].run(&mut self.network, false);
                    self.absent.extend((self.ranks[rank].ending == Some(Ending::NotGrown)).then_some(rank));
                    self.plan_exit(rank);
                }
            }
        }
    }

    /// Perhaps ends the process of a rank whose `shrink` is over. The closed ports of the side that has gone on must
    /// not make the other side think that it may go on too.
    fn plan_exit(&mut self, rank: usize) {
        if self.mix == Mix::All
            && self.ranks[rank].ending.is_some()
            && !std::mem::replace(&mut self.is_exit_planned[rank], true)
        {
            let at = self.network.now + self.network.rng.delay(2 * TIMEOUT);
            let event = [Some(Event::Exit(rank)), Some(Event::Kill(rank)), None][self.network.rng.below(3)].clone();
            self.events.extend(event.map(|event| (at, event)));
            self.events.sort_by_key(|event| std::cmp::Reverse(event.0));
        }
    }

    /// Whether a majority of `candidates` could reach `rank` in a vote. A rank that gives up in the vote has left, and
    /// reaches nobody.
    fn is_reached_by_most(&self, rank: usize, candidates: &[usize], vote: usize) -> bool {
        let has_left = |rank: &Rank| matches!(rank.ending, Some(Ending::GaveUp(_))) && rank.decisions.len() <= vote;
        let is_there = |rank| !self.absent.contains(&rank) && !has_left(&self.ranks[rank]);
        is_there(rank) && is_majority(candidates, |other| is_there(other) && !self.cut.contains(&(other, rank)))
    }

    fn check(&self) {
        let has_grown: BTreeSet<_> = self.ranks.iter().filter_map(|rank| rank.has_grown).collect();
        assert!(has_grown.len() < 2, "only some ranks have kept the grown job");

        let jobs: Vec<_> = self
            .ranks
            .iter()
            .filter_map(|rank| rank.ending.as_ref().filter(|ending| matches!(ending, Ending::GoesOn(..))))
            .collect();
        assert!(jobs.windows(2).all(|pair| pair[0] == pair[1]), "two jobs");

        for vote in 0..self.ranks.iter().map(|rank| rank.decisions.len()).max().unwrap() {
            // A rank that has missed a whole vote is told only that it is not in the group.
            let known = self.ranks.iter().filter_map(|rank| rank.decisions.get(vote));
            let decisions: Vec<_> = known.filter(|(_, decision)| !decision.members.is_empty()).collect();
            assert!(decisions.windows(2).all(|pair| pair[0] == pair[1]), "two decisions in vote {vote}");
            let Some((candidates, decision)) = decisions.first() else { continue };
            for &rank in candidates.iter().filter(|&&rank| decision.members.iter().all(|member| member.0 != rank)) {
                assert!(!self.is_reached_by_most(rank, candidates, vote), "vote {vote} evicts rank {rank}");
            }
        }

        let all: Vec<_> = (0..self.ranks.len()).collect();
        let is_isolated = |rank: usize| all.iter().all(|&other| other == rank || self.cut.contains(&(rank, other)));
        let is_well = |rank: usize| !self.absent.contains(&rank) && !is_isolated(rank);
        let must_go_on = self.mix == Mix::Kills || (self.mix == Mix::Lasting && is_majority(&all, is_well));
        for rank in all.iter().copied().filter(|&rank| is_well(rank)) {
            let ending = &self.ranks[rank].ending;
            assert!(!must_go_on || matches!(ending, Some(Ending::GoesOn(..))), "rank {rank} does not go on");
            if let Some(Ending::GaveUp(Some(Outcome::CutOff { from }))) = *ending {
                assert!(self.cut.contains(&(rank, from)) || self.absent.contains(&from), "rank {rank} is not cut off");
            }
        }
    }
}

#[rstest::rstest]
#[case::connected(Run::new)]
#[case::grown(Run::grown)]
fn never_two_jobs_and_no_rank_is_evicted_that_a_majority_can_reach(#[case] plan: fn(u64) -> Run) {
    let seeds = std::env::var("ANYCCL_SIMULATE").unwrap_or("0..1000".into());
    let (first, last) = seeds.split_once("..").expect("ANYCCL_SIMULATE is FIRST..LAST");
    let (mut failed, mut survived, mut runs) = (Vec::new(), 0, 0);
    for seed in first.parse().unwrap()..last.parse().unwrap() {
        let mut run = plan(seed);
        let played = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            run.play();
            run.check();
        }));
        let endings: Vec<_> = run.ranks.iter().map(|rank| &rank.ending).collect();
        if played.is_err() {
            eprintln!("seed {seed}, {:?}, until {:?}: {:?}\n{endings:?}", run.mix, run.network.now, run.history);
            failed.push(seed);
        }
        (survived, runs) =
            (survived + u32::from(endings.iter().any(|ending| matches!(ending, Some(Ending::GoesOn(..))))), runs + 1);
    }
    println!("a job went on in {survived} of {runs} runs");
    assert!(failed.is_empty(), "failed for the seeds {failed:?}");
}
