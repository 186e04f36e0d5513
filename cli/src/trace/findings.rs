//! Works out from the traces what failed, where the ranks diverged, and who kept the others waiting. All ranks are
//! numbered as in the job.

use std::collections::BTreeMap;
use std::time::Duration;

use super::files::{Call, Ranks, Trace};
use crate::rank_list::name_ranks;

/// A shorter wait is the ordinary cost of a call.
const LONG_WAIT_NS: u64 = 1_000_000;
const SLOW_RANKS_SHOWN: usize = 3;

pub fn describe(ranks: &Ranks) -> Vec<String> {
    let mut groups = BTreeMap::<&str, Collectives<'_>>::new();
    for (&rank, trace) in ranks {
        for (group, call) in trace.calls() {
            if let Some(sequence) = call.sequence {
                groups.entry(group).or_default().entry(sequence).or_default().insert(rank, call);
            }
        }
    }
    let mut divergences: Vec<_> = groups
        .iter()
        .filter_map(|(name, calls)| divergence(name, calls).or_else(|| ranks_behind(name, calls, ranks)))
        .collect();
    if divergences.is_empty() {
        divergences.push("the ranks agree on every collective that they remember".into());
    }
    [failures(ranks), divergences, slow_ranks(ranks)].concat()
}

/// One group's collectives, by sequence number and rank.
type Collectives<'a> = BTreeMap<u64, BTreeMap<usize, &'a Call>>;

fn ranks_by<K: Ord>(items: impl Iterator<Item = (usize, K)>) -> BTreeMap<K, Vec<usize>> {
    let mut sets = BTreeMap::<K, Vec<usize>>::new();
    items.for_each(|(rank, key)| sets.entry(key).or_default().push(rank));
    sets
}

fn failures(ranks: &Ranks) -> Vec<String> {
    let groups = || ranks.iter().flat_map(|(&rank, trace)| trace.groups.iter().map(move |group| (rank, group)));
    let mut failed = BTreeMap::<_, (Vec<usize>, &str)>::new();
    for (rank, group, failure) in groups().filter_map(|(rank, group)| Some((rank, group, group.failure.as_ref()?))) {
        failed.entry((&group.name, &failure.kind, failure.peer)).or_insert((Vec::new(), &failure.message)).0.push(rank);
    }
    let failed = failed.into_iter().map(|((group, kind, peer), (ranks, message))| {
        let culprit = peer.map(|peer| format!(", blaming rank {peer}")).unwrap_or_default();
        format!("failed: {} in group {group}, with {kind}{culprit}: {message}", name_ranks(&ranks))
    });
    let waiting = ranks_by(groups().filter_map(|(rank, group)| Some((rank, (&group.name, group.waiting_for?)))));
    let waiting = waiting
        .into_iter()
        .map(|((group, peer), ranks)| format!("waiting: {} in group {group}, for rank {peer}", name_ranks(&ranks)));
    failed.chain(waiting).collect()
}

/// Describes the first collective at which the ranks' calls, or their hashes of the earlier calls, differ.
fn divergence(group: &str, collectives: &Collectives<'_>) -> Option<String> {
    collectives.iter().find_map(|(sequence, calls)| {
        let sides = ranks_by(calls.iter().map(|(&rank, call)| (rank, call.title())));
        if sides.len() > 1 {
            let sides: Vec<_> =
                sides.iter().map(|(call, ranks)| format!("{} made {call}", name_ranks(ranks))).collect();
            return Some(format!("diverged: group {group}, at collective #{sequence}: {}", sides.join("; ")));
        }
        let sides = ranks_by(calls.iter().map(|(&rank, call)| (rank, call.lineage)));
        let names: Vec<_> = sides.values().map(|ranks| name_ranks(ranks)).collect();
        (sides.len() > 1).then(|| {
            format!(
                "diverged: group {group}, before collective #{sequence}, further back than the traces go: {}",
                names.join(" against ")
            )
        })
    })
}

/// Describes the ranks that have not made a collective which others could not finish.
fn ranks_behind(group: &str, collectives: &Collectives<'_>, ranks: &Ranks) -> Option<String> {
    let (_, newest) = collectives.last_key_value()?;
    let stuck = newest.values().find(|call| call.state != "done")?;
    let is_behind = |(rank, trace): &(&usize, &Trace)| {
        !newest.contains_key(rank) && trace.groups.iter().any(|known| known.name == group)
    };
    let last_of = |rank| {
        collectives
            .values()
            .rev()
            .find_map(|calls| calls.get(rank))
            .map_or("none in the trace".into(), |call| call.title())
    };
    let behind = ranks_by(ranks.iter().filter(is_behind).map(|(rank, _)| (*rank, last_of(rank))));
    let behind: Vec<_> =
        behind.iter().map(|(last, ranks)| format!("{} did not (last collective: {last})", name_ranks(ranks))).collect();
    let ahead = name_ranks(&newest.keys().copied().collect::<Vec<_>>());
    (!behind.is_empty())
        .then(|| format!("behind: in group {group}, {ahead} made {}, but {}", stuck.title(), behind.join("; ")))
}

/// Follows the chain of waits from `waiter`'s call to the rank that caused the delay, since a rank that was itself waiting
/// at the time only passed the delay on. Returns `None` if the chain is a cycle.
fn root_cause(ranks: &Ranks, waiter: usize, (group, call): (&str, &Call)) -> Option<usize> {
    let (mut chain, mut suspect, span) = (vec![waiter], call.waited_for?, ranks[&waiter].span(call)?);
    let half = call.waited_ns? / 2;
    while let Some(trace) = ranks.get(&suspect).filter(|_| !chain.contains(&suspect)) {
        // Hosts' clocks differ, so the same collective counts as concurrent whatever its timestamps say.
        let is_concurrent = |(other_group, other): &(&str, &Call)| {
            let overlap = trace.span(other).map(|(start, end)| end.min(span.1).saturating_sub(start.max(span.0)));
            overlap >= Some(half)
                || (call.sequence.is_some() && (*other_group, other.sequence) == (group, call.sequence))
        };
        let mut waits = trace.calls().filter(|(_, other)| other.waited_ns >= Some(half)).filter(is_concurrent);
        let Some(next) = waits.find_map(|(_, other)| other.waited_for) else { break };
        chain.push(std::mem::replace(&mut suspect, next));
    }
    (!chain.contains(&suspect)).then_some(suspect)
}

/// For each call that a rank held up, the longest time that any other rank waited. The key is the group, with a
/// collective's sequence number, or else a transfer's rank and its index in that rank's trace.
type Delays<'a> = BTreeMap<(&'a str, Result<u64, (usize, usize)>), (u64, &'a str, &'a Call)>;

fn slow_ranks(ranks: &Ranks) -> Vec<String> {
    let mut delays = BTreeMap::<usize, Delays<'_>>::new();
    for (&rank, trace) in ranks {
        for (index, (group, call)) in trace.calls().enumerate() {
            let waited = call.waited_ns.filter(|&waited| waited >= LONG_WAIT_NS);
            if let Some((waited, culprit)) =
                waited.and_then(|waited| Some((waited, root_cause(ranks, rank, (group, call))?)))
            {
                let identity = (group, call.sequence.ok_or((rank, index)));
                let longest = delays.entry(culprit).or_default().entry(identity).or_insert((0, group, call));
                longest.0 = longest.0.max(waited);
            }
        }
    }
    let total = |calls: &Delays<'_>| calls.values().map(|delay| delay.0).fold(0, u64::saturating_add);
    let mut delays: Vec<_> = delays.into_iter().collect();
    delays.sort_by_key(|(_, calls)| std::cmp::Reverse(total(calls)));
    let describe = |(culprit, calls): &(usize, Delays<'_>)| {
        let (longest, group, call) = calls.values().max_by_key(|delay| delay.0)?;
        let (total, longest, count) = (Duration::from_nanos(total(calls)), Duration::from_nanos(*longest), calls.len());
        Some(format!(
            "slow: rank {culprit} kept others waiting for {total:.1?} over {count} call{}; the longest was {longest:.1?}, in {} of group {group}",
            if count == 1 { "" } else { "s" },
            call.title()
        ))
    };
    let lines: Vec<_> = delays.iter().take(SLOW_RANKS_SHOWN).filter_map(describe).collect();
    if lines.is_empty() { vec!["no rank kept the others waiting for a millisecond".into()] } else { lines }
}
