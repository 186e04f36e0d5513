//! Runs the call logs of a whole job against each other, with reports delivered in any order that links allow.

use std::collections::{BTreeMap, VecDeque};

use proptest::prelude::*;

use super::call_log::{CallLog, Report};
use super::entry::{Collective, Entry, LaunchOptions, Message};
use crate::types::error::ErrorKind;
use crate::types::signature::Signature;

/// A call log for each rank, and links between them that keep their reports in order.
struct Job {
    logs: Vec<CallLog>,
    links: BTreeMap<(usize, usize), VecDeque<Report>>,
    has_mismatch: bool,
    reports: usize,
}

impl Job {
    fn new(ranks: usize) -> Self {
        let logs = (0..ranks).map(|rank| CallLog::new(rank, ranks)).collect();
        Self { logs, links: BTreeMap::new(), has_mismatch: false, reports: 0 }
    }

    fn step(&mut self, rank: usize, received: Option<(usize, Report)>) {
        let reports = self.logs[rank].step(received);
        self.has_mismatch |= reports.as_ref().is_err_and(|error| error.kind() == ErrorKind::Mismatch);
        for (peer, report) in reports.into_iter().flatten() {
            self.links.entry((rank, peer)).or_default().push_back(report);
            self.reports += 1;
        }
    }

    /// Delivers the oldest report on the link that `choice` picks. Returns whether any report was under way.
    fn deliver(&mut self, choice: usize) -> bool {
        self.links.retain(|_, reports| !reports.is_empty());
        let index = choice % self.links.len().max(1);
        let Some((&(from, to), reports)) = self.links.iter_mut().nth(index) else { return false };
        let report = reports.pop_front().unwrap();
        self.step(to, Some((from, report)));
        true
    }

    fn deliver_all(&mut self) {
        while self.deliver(0) {}
    }

    /// Records a call that passes a message round the ring and then makes a collective. If `odd` is true the collective
    /// differs from the other ranks', and if it is false the message does.
    fn call(&mut self, rank: usize, call: u64, odd: Option<bool>) {
        let (ranks, log) = (self.logs.len(), &mut self.logs[rank]);
        let signature = Signature([call, (odd == Some(true)).into(), 0]);
        let sent = Message { elements: (odd == Some(false)).into(), ..Message::default() };
        log.record(call, Entry::Send((rank + 1) % ranks, sent));
        log.record(call, Entry::Receive((rank + ranks - 1) % ranks, Message::default()));
        log.record(call, Entry::Collective(Collective { signature, options: LaunchOptions::default() }));
        if log.request_step_if_urgent() {
            self.step(rank, None);
        }
    }

    fn request_verification(&mut self, rank: usize) {
        if self.logs[rank].request_verification() {
            self.step(rank, None);
        }
    }
}

proptest! {
    #[test]
    fn a_call_is_verified_once_all_have_made_it_alike_and_never_before(
        ranks in 2..24usize,
        odd in prop::option::of((any::<prop::sample::Index>(), 1..=4u64, any::<bool>())),
        events in prop::collection::vec((0..6, any::<usize>()), 0..600),
    ) {
        let (mut job, mut made) = (Job::new(ranks), vec![0; ranks]);
        let first_wrong = odd.map_or(5, |(_, call, _)| call);
        let last_calls = (0..4 * ranks).map(|rank| (0, rank));
        // One waiting caller has to be enough to finish the comparison, with no periodic step on any rank.
        for (event, choice) in events.into_iter().chain(last_calls).chain([(2, ranks - 1)]) {
            let rank = choice % ranks;
            match event {
                0 if made[rank] < 4 => {
                    made[rank] += 1;
                    let own = odd.filter(|(who, call, _)| (who.index(ranks), *call) == (rank, made[rank]));
                    job.call(rank, made[rank], own.map(|(.., is_collective)| is_collective));
                }
                1 => job.step(rank, None),
                2 => job.request_verification(rank),
                _ => drop(job.deliver(choice)),
            }
            let first_unsafe = first_wrong.min(made.iter().min().unwrap() + 1);
            for (log, &made) in job.logs.iter().zip(&made) {
                prop_assert!(made < first_unsafe || !log.has_verified(first_unsafe));
            }
        }
        job.deliver_all();
        prop_assert_eq!(job.has_mismatch, odd.is_some());
        prop_assert!(odd.is_some() || job.logs[ranks - 1].has_verified(4));
    }
}

#[test]
fn a_rank_learns_when_all_have_finished_with_a_few_reports_for_each() {
    let mut job = Job::new(1000);
    for rank in 0..1000 {
        job.call(rank, 1, None);
        job.logs[rank].record_finished((rank != 999).into());
        job.step(rank, None);
    }
    job.deliver_all();
    assert!(job.logs.iter().all(|log| log.has_verified(1) && log.late_neighbour().is_some()));
    assert!(job.logs[998].receivers().eq([999]));
    job.logs[999].record_finished(1);
    job.step(999, None);
    job.deliver_all();
    assert!(job.logs.iter().all(|log| log.late_neighbour().is_none() && log.receivers().count() == 0));
    assert!(job.reports < 10_000, "{}", job.reports);
}
