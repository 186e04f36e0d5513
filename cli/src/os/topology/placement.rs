//! Chooses the CPUs of each pinned rank.
//!
//! Ranks are spread over cores and NUMA nodes, since each core adds arithmetic and each node adds memory bandwidth.
//! Within a node they are kept under few last-level caches, since data moves between ranks fastest through a shared one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Cpu;

/// The allowed hardware threads of a physical core.
struct Core {
    /// The position of its node in the result of [`group_by_node`].
    node: usize,
    threads: Vec<usize>,
    ranks: usize,
}

/// Returns the CPUs of each rank, or `None` if there are fewer CPUs than ranks.
///
/// A rank gets all the threads of one core. Only when every core has a rank do ranks share cores, and divide their
/// threads. Within that rule the nodes get even shares, each a run of consecutive ranks.
pub fn place(cpus: &[Cpu], ranks: usize) -> Option<Vec<Vec<usize>>> {
    let nodes = group_by_node(cpus);
    let mut cores: Vec<_> = nodes.iter().enumerate().flat_map(|(node, cpus)| group_by_core(node, cpus)).collect();
    let mut ranks_on_node = vec![0; nodes.len()];
    for _ in 0..ranks {
        let with_room = cores.iter_mut().filter(|core| core.ranks < core.threads.len());
        let core = with_room.min_by_key(|core| (core.ranks, ranks_on_node[core.node]))?;
        core.ranks += 1;
        ranks_on_node[core.node] += 1;
    }
    // The ranks are numbered last, in the order of the cores, so that neighbours in rank are neighbours in the machine.
    let shares = cores.iter().flat_map(|Core { threads, ranks, .. }| {
        let start = move |share| share * threads.len() / ranks;
        (0..*ranks).map(move |share| threads[start(share)..start(share + 1)].to_vec())
    });
    Some(shares.collect())
}

/// Returns the CPUs of each node, with the nodes of a package together. Where the node is unknown, a package counts as one.
fn group_by_node(cpus: &[Cpu]) -> Vec<Vec<Cpu>> {
    let mut nodes = group_by(cpus, |cpu| cpu.node.ok_or(cpu.package));
    nodes.sort_by_key(|node| node[0].package);
    nodes
}

/// Returns a node's cores in the order in which they are filled: cache by cache, starting with the one that has most cores.
fn group_by_core(node: usize, cpus: &[Cpu]) -> impl Iterator<Item = Core> + use<> {
    let caches = group_by(cpus, |cpu| (cpu.package, cpu.last_level_cache));
    let mut caches: Vec<_> = caches.iter().map(|cache| group_by(cache, |cpu| cpu.core)).collect();
    caches.sort_by_key(|cores| Reverse(cores.len()));
    let cores = caches.into_iter().flatten();
    cores.map(move |core| Core { node, threads: core.iter().map(|cpu| cpu.number).collect(), ranks: 0 })
}

/// Returns the groups of CPUs that have the same key, in the order of the keys.
fn group_by<Key: Ord>(cpus: &[Cpu], key: impl Fn(&Cpu) -> Key) -> Vec<Vec<Cpu>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for cpu in cpus {
        groups.entry(key(cpu)).or_default().push(*cpu);
    }
    groups.into_values().collect()
}
