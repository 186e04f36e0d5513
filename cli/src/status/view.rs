//! The ranks' answers, arranged by job and group. `docs/cli.md` describes these as JSON.

use std::net::IpAddr;

use anyccl::status::{Answer, CallReport, GroupReport, JobAnswers, Survey, Waiting};
use serde::Serialize;

use super::verdict::verdict;

#[derive(Serialize)]
pub struct View<'a> {
    pub jobs: Vec<JobView<'a>>,
    pub waiting: &'a [Waiting],
    pub ranks_of_other_releases: usize,
}

#[derive(Serialize)]
pub struct JobView<'a> {
    pub id: &'a str,
    /// Why no rank could be asked.
    pub error: Option<String>,
    pub ranks: Vec<RankView>,
    pub groups: Vec<GroupView<'a>>,
}

#[derive(Serialize)]
pub struct RankView {
    pub rank: usize,
    pub host: IpAddr,
    pub pid: Option<u32>,
    pub state: &'static str,
}

#[derive(Serialize)]
pub struct GroupView<'a> {
    pub name: &'a str,
    pub backend: Option<&'a str>,
    pub verdict: String,
    pub members: Vec<MemberView<'a>>,
}

/// A rank's part in one group. All but `rank` is `None` if the rank has not answered, or has left the group.
#[derive(Serialize)]
pub struct MemberView<'a> {
    pub rank: usize,
    pub collectives: Option<u64>,
    pub bytes: Option<u64>,
    pub call: Option<&'a CallReport>,
    pub failure: Option<&'a str>,
}

impl<'a> View<'a> {
    pub fn new(survey: &'a Survey) -> Self {
        let jobs = survey.jobs.iter().map(JobView::new).collect();
        Self { jobs, waiting: &survey.waiting, ranks_of_other_releases: survey.foreign_ranks }
    }
}

impl<'a> JobView<'a> {
    fn new(job: &'a JobAnswers) -> Self {
        let answers: Vec<_> = job.ranks.iter().flatten().map(|(_, answer)| answer).collect();
        let ranks = job.ranks.iter().flatten().enumerate().map(|(rank, &(host, ref answer))| {
            let (state, pid) = match answer {
                Answer::Report(report) => ("running", Some(report.pid)),
                Answer::Stopped => ("stopped", job.local_pids.get(&rank).copied()),
                Answer::Unreachable => ("unreachable", None),
                Answer::Gone => ("gone", None),
                Answer::NotAsked => ("not asked", None),
            };
            RankView { rank, host, pid, state }
        });
        let (mut groups, mut names) = (Vec::new(), std::collections::HashSet::new());
        for first in answers.iter().flat_map(|answer| groups_of(answer)).filter(|group| names.insert(&group.name)) {
            let report_of = |rank: usize| groups_of(answers.get(rank)?).iter().find(|group| group.name == first.name);
            let members: Vec<_> = first.members.iter().map(|&rank| (rank, report_of(rank))).collect();
            groups.push(GroupView {
                name: &first.name,
                backend: first.backend.as_deref(),
                verdict: verdict(&members, &answers),
                members: members.into_iter().map(MemberView::new).collect(),
            });
        }
        Self {
            id: &job.label,
            error: job.ranks.as_ref().err().map(ToString::to_string),
            ranks: ranks.collect(),
            groups,
        }
    }
}

impl<'a> MemberView<'a> {
    fn new((rank, report): (usize, Option<&'a GroupReport>)) -> Self {
        Self {
            rank,
            collectives: report.map(|report| report.collectives),
            bytes: report.map(|report| report.bytes),
            call: report.and_then(|report| report.call.as_ref()),
            failure: report.and_then(|report| report.failure.as_deref()),
        }
    }
}

fn groups_of(answer: &Answer) -> &[GroupReport] {
    if let Answer::Report(report) = answer { &report.groups } else { &[] }
}
