//! The text form of `anyccl status`.

use std::collections::HashSet;

use indicatif::HumanBytes;

use super::verdict::name_call;
use super::view::{GroupView, JobView, MemberView, View};

/// The most ranks that are shown for one group.
const MOST_ROWS: usize = 32;

fn row(job: &JobView<'_>, member: &MemberView<'_>) -> String {
    let Some(rank) = job.ranks.get(member.rank) else { return String::new() };
    let doing = match (member.call, member.collectives) {
        (Some(call), _) => {
            let arguments = call.arguments.as_ref().map(|arguments| format!(" ({arguments})")).unwrap_or_default();
            let peer = call.waiting_for.map(|peer| format!(", waiting for rank {peer}")).unwrap_or_default();
            format!("{}{arguments} for {:.1} s{peer}", name_call(call), call.seconds)
        }
        (_, Some(_)) => "no call".into(),
        _ if rank.state == "running" => "has left".into(),
        _ => rank.state.into(),
    };
    let [pid, collectives, bytes] = [
        rank.pid.map(|pid| pid.to_string()),
        member.collectives.map(|count| count.to_string()),
        member.bytes.map(|bytes| HumanBytes(bytes).to_string()),
    ]
    .map(|text| text.unwrap_or("-".into()));
    format!("{:>8}  {:<15} {pid:>8} {collectives:>12} {bytes:>12}  {doing}", rank.rank, rank.host)
}

fn group_lines(job: &JobView<'_>, group: &GroupView<'_>) -> Vec<String> {
    let backend = group.backend.map_or("connecting".into(), |backend| format!("on {backend}"));
    let mut lines = vec![
        format!("  group {}, {backend}: {}", group.name, group.verdict),
        format!("{:>8}  {:<15} {:>8} {:>12} {:>12}  Call", "Rank", "Host", "Process", "Collectives", "Moved"),
    ];
    let mut members: Vec<_> = group.members.iter().collect();
    if members.len() > MOST_ROWS {
        // The ranks that are silent or behind are the ones to look at.
        members.sort_by_key(|member| (member.collectives, member.call.is_some()));
    }
    lines.extend(members.iter().take(MOST_ROWS).map(|member| row(job, member)));
    let hidden = members.len().saturating_sub(MOST_ROWS);
    lines.extend((hidden > 0).then(|| format!("    and {hidden} more, which --format json lists")));
    lines
}

pub fn render(view: &View<'_>) -> String {
    let mut lines = Vec::new();
    for job in &view.jobs {
        lines.push(match &job.error {
            Some(error) => format!("job {} cannot be asked: {error}", job.id),
            None => format!("job {}, {} ranks", job.id, job.ranks.len()),
        });
        lines.extend(job.groups.iter().flat_map(|group| group_lines(job, group)));
        let members: HashSet<_> = job.groups.iter().flat_map(|group| &group.members).map(|it| it.rank).collect();
        let outside = job.ranks.iter().filter(|it| !members.contains(&it.rank)).take(MOST_ROWS);
        lines.extend(outside.map(|it| format!("  rank {} on {}: {}", it.rank, it.host, it.state)));
    }
    lines.extend(view.jobs.is_empty().then(|| "no job of this user has a rank on this host".into()));
    lines.extend(view.waiting.iter().map(|process| match process.world_size {
        Some(size) => format!("process {} waits for a job of {size} ranks to form", process.pid),
        None => format!("process {} waits to join a job", process.pid),
    }));
    let others = view.ranks_of_other_releases;
    lines.extend((others > 0).then(|| format!("{others} ranks run another release of anyccl; use its own command")));
    // A rank must not be able to send escape sequences to the terminal.
    lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}
