//! Says in a sentence who in a group is waiting for whom.

use std::collections::BTreeMap;

use anyccl::status::{Answer, CallReport, GroupReport};

use crate::rank_list::name_ranks;

/// A shorter wait is an ordinary part of a call.
const LONG_WAIT_SECONDS: f64 = 1.0;

/// A rank of a group, and what it has said about that group.
type Member<'a> = (usize, Option<&'a GroupReport>);

/// A call that ranks wait in: its number if it is a collective, its name, and its peer if it is a transfer.
type AwaitedCall = (Option<u64>, String, Option<usize>);

pub fn name_call(call: &CallReport) -> String {
    let number = call.sequence.map(|sequence| format!(" #{sequence}")).unwrap_or_default();
    let (before, after) =
        (if call.is_posted { "a posted " } else { "" }, if call.is_on_device { " on the device" } else { "" });
    format!("{before}{}{number}{after}", call.operation)
}

/// What a rank is doing, as the ends of sentences about one rank and about several.
fn describe(rank: usize, members: &[Member<'_>], answers: &[&Answer]) -> [String; 2] {
    let is = |state: &str| ["is", "are"].map(|verb| format!("{verb} {state}"));
    let has = |state: &str| ["has", "have"].map(|verb| format!("{verb} {state}"));
    let report = match answers.get(rank) {
        Some(Answer::Report(report)) => report,
        Some(Answer::Stopped) => return is("stopped"),
        Some(Answer::Unreachable) => return is("cut off from this host"),
        Some(Answer::Gone) => return has("ended"),
        Some(Answer::NotAsked) | None => return has("not been asked"),
    };
    let Some((_, Some(here))) = members.iter().find(|member| member.0 == rank) else { return has("left the group") };
    let calls = report.groups.iter().filter_map(|group| Some((group, group.call.as_ref()?)));
    match calls.min_by_key(|(group, call)| (call.is_posted, group.name != here.name)) {
        Some((group, call)) if !call.is_posted && group.name == here.name => is(&format!("in {}", name_call(call))),
        Some((group, call)) if !call.is_posted => is(&format!("in {} of the group {}", name_call(call), group.name)),
        Some((_, call)) => is(&format!("in no call but {}", name_call(call))),
        None => is("in no call"),
    }
}

/// Names `ranks` and what they are doing, with `joint` between the two. Ranks that do the same are named together.
fn describe_all(ranks: &[usize], joint: &str, members: &[Member<'_>], answers: &[&Answer]) -> Vec<String> {
    let mut alike: BTreeMap<_, Vec<_>> = BTreeMap::new();
    ranks.iter().for_each(|&rank| alike.entry(describe(rank, members, answers)).or_default().push(rank));
    let sentence = |(ends, mut ranks): ([String; 2], Vec<_>)| {
        ranks.sort_unstable();
        format!("{}{joint} {}", name_ranks(&ranks), ends[usize::from(ranks.len() > 1)])
    };
    alike.into_iter().map(sentence).collect()
}

/// `answers` are those of all the job's ranks.
pub fn verdict(members: &[Member<'_>], answers: &[&Answer]) -> String {
    let reports = members.iter().filter_map(|&(rank, report)| Some((rank, report?)));
    if let Some(failure) = reports.clone().find_map(|(_, report)| report.failure.as_ref()) {
        return format!("the group has failed: {failure}");
    }
    let mut waits: BTreeMap<_, (Vec<_>, f64)> = BTreeMap::new();
    for (rank, call) in reports.filter_map(|(rank, report)| Some((rank, report.call.as_ref()?))) {
        if call.seconds >= LONG_WAIT_SECONDS {
            let key = (call.sequence, name_call(call), call.waiting_for.filter(|_| call.sequence.is_none()));
            let (ranks, shortest) = waits.entry(key).or_insert((Vec::new(), f64::MAX));
            ranks.push(rank);
            *shortest = shortest.min(call.seconds);
        }
    }
    let absent = |is_behind: &dyn Fn(&GroupReport) -> bool| -> Vec<_> {
        members.iter().filter(|(_, report)| report.is_none_or(is_behind)).map(|member| member.0).collect()
    };
    let sentence = |((sequence, call, peer), (mut ranks, seconds)): (AwaitedCall, (Vec<_>, f64))| {
        ranks.sort_unstable();
        let (who, have) = (name_ranks(&ranks), if ranks.len() == 1 { "has" } else { "have" });
        let awaited = sequence.map_or(Vec::from_iter(peer), |sequence| absent(&|report| report.collectives < sequence));
        match describe_all(&awaited, ", which", members, answers).join(", and ") {
            awaited if awaited.is_empty() => format!("{who} {have} been in {call} for {seconds:.0} s"),
            awaited => format!("{who} {have} waited {seconds:.0} s in {call} for {awaited}"),
        }
    };
    let mut sentences: Vec<_> = waits.into_iter().map(sentence).collect();
    if sentences.is_empty() {
        sentences = describe_all(&absent(&|_| false), "", members, answers);
        sentences.push("no call has waited long".into());
    }
    sentences.join("; ")
}
