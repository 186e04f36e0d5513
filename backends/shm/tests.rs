//! Counts the cache lines that ranks read from each other's areas, in real calls with a thread for each rank.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use rstest::rstest;

use super::map::Map;
use super::state::ShmState;
use crate::comm::tuning::{CacheEntry, Case, Choice, Kind};
use crate::platform::kernels::reads;
use crate::platform::sync::lock;
use crate::{Communicator, Config, Io, Operation, ReduceOp};

/// A rank of a test's job, with its own mapping of the segment.
pub(super) struct Rank {
    pub comm: Box<dyn Communicator>,
    pub map: Map,
}

impl Rank {
    /// Makes a call, and returns the owner of each line that it read from another rank's area.
    pub fn lines_read(&mut self, call: impl FnOnce(&mut dyn Communicator)) -> Vec<usize> {
        let lines = reads::during(|| call(&mut *self.comm));
        let owners = lines.into_iter().filter_map(|line| self.map.owner_of(line));
        owners.filter(|&owner| owner != self.comm.rank()).collect()
    }

    /// Makes the tuner start from `method` for these calls, as a profile would.
    fn prefer(&self, operation: Operation, bytes: usize, method: &'static str) {
        let (cache, case) = (self.comm.group().tuning_cache(), Case::new(operation, Kind::Plain, bytes));
        cache.reserve(case);
        let choice = Choice { segment: case.class, ..Choice::default() };
        cache.update(case, Some(CacheEntry { method: method.into(), choice }));
    }
}

/// Runs `body` on a thread for each rank.
pub(super) fn on_ranks<T: Send>(tune: &str, ranks: usize, body: impl Fn(&mut Rank) -> T + Sync) -> Vec<T> {
    on_nodes(tune, &vec![None; ranks], body)
}

/// Runs `body` on a thread for each of `nodes`, whose rank takes itself to be on that NUMA node.
pub(super) fn on_nodes<T: Send>(tune: &str, nodes: &[Option<u32>], body: impl Fn(&mut Rank) -> T + Sync) -> Vec<T> {
    // The control links of 128 ranks in one process need a few thousand descriptors, so one job runs at a time.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    #[cfg(unix)]
    {
        use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
        let Rlimit { current, maximum } = getrlimit(Nofile);
        let wanted = current.map(|current| current.max(maximum.unwrap_or(u64::MAX).min(10_000)));
        setrlimit(Nofile, Rlimit { current: wanted, maximum }).unwrap();
    }
    let config = Config::builder().backend("shm").set("tune", tune).timeout(Duration::from_secs(120)).build().unwrap();
    // A communicator does not show its segment, so each rank connects a second one for the same group.
    let run = |first: Box<dyn Communicator>| {
        let group = first.group().clone_view();
        let state = ShmState::connect(&group, &config).unwrap();
        body(&mut Rank {
            map: state.map.clone(),
            comm: super::communicator(state, nodes[group.rank()], group, &config).unwrap(),
        })
    };
    thread::scope(|scope| {
        let comms = crate::connect_local(&config, nodes.len()).unwrap();
        let threads: Vec<_> = comms.into_iter().map(|comm| scope.spawn(|| run(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// This many calls go round the ring of slots twice, so they include the cost of reusing a slot.
const CALLS: usize = 16;

/// The lines that a rank reads from the others in [`CALLS`] barriers, or in as many sums of `count` numbers.
fn lines_in_calls(rank: &mut Rank, count: usize) -> usize {
    let call = |comm: &mut dyn Communicator| {
        let mut values = vec![comm.rank() as u32; count];
        if count == 0 { comm.barrier() } else { comm.all_reduce(Io::in_place(&mut values), ReduceOp::Sum) }.unwrap();
        assert_eq!(values, vec![(0..comm.size() as u32).sum::<u32>(); count]);
    };
    (0..CALLS).map(|_| rank.lines_read(call).len()).sum()
}

#[rstest]
fn the_tree_reads_a_linear_number_of_lines_and_the_flat_method_a_quadratic(#[values(8, 16, 32, 64, 128)] ranks: usize) {
    // The sizes are in different classes, so that each has its own method.
    let cases = [(0, "tree"), (1, "tree"), (2, "flat"), (16, "tree")];
    let lines = on_ranks("safe", ranks, |rank| {
        cases.map(|(count, method)| {
            rank.prefer(if count == 0 { Operation::Barrier } else { Operation::AllReduce }, 4 * count, method);
            // The tuner times some of the first calls, and then leaves the choice alone for hundreds.
            lines_in_calls(rank, count);
            lines_in_calls(rank, count)
        })
    });
    let [barrier, one, flat, sixteen] = [0, 1, 2, 3].map(|case| lines.iter().map(|of| of[case]).sum::<usize>() / CALLS);
    println!("{ranks} ranks: barrier {barrier}, 4 bytes {one}, 64 bytes {sixteen}, flat {flat}");
    assert_eq!(barrier, 2 * (ranks - 1));
    assert!((barrier..barrier + ranks / 8).contains(&one), "{one}");
    assert_eq!(sixteen, 4 * (ranks - 1));
    assert_eq!(flat, ranks * (ranks - 1));
}

#[rstest]
#[case::few_ranks(8, 8 * 7)]
#[case::many_ranks(16, 2 * 15)]
fn without_tuning_only_many_ranks_use_the_tree(#[case] ranks: usize, #[case] lines: usize) {
    for count in [0, 1] {
        assert_eq!(on_ranks("off", ranks, |rank| lines_in_calls(rank, count)).iter().sum::<usize>(), CALLS * lines);
    }
}

#[test]
fn the_tuners_own_rounds_are_linear_too() {
    const RANKS: usize = 32;
    let lines = on_ranks("safe", RANKS, |rank| {
        rank.prefer(Operation::Barrier, 0, "tree");
        lines_in_calls(rank, 0)
    });
    // A timed call takes up to four rounds.
    let (lines, untimed) = (lines.iter().sum::<usize>(), CALLS * 2 * (RANKS - 1));
    assert!(lines > untimed && lines < 4 * untimed, "{lines}");
}
