use std::sync::Arc;

use crate::group::failure::{Member, Members};

/// Who is in a group, and where it comes from.
pub(crate) struct Membership {
    /// The group's name, which is the same on all its ranks and different for each group of a job.
    pub name: String,
    pub members: Arc<Members>,
    /// Each rank's rank in the group that this one was made from. Newcomers come last, and have none.
    pub former_ranks: Vec<usize>,
    /// How many shrinks lie between the whole job and this group.
    pub generation: u32,
    /// The number of the first vote of a `shrink`. A grown job has had one vote before that.
    pub first_vote: u32,
}

impl Membership {
    const WHOLE_JOB: &str = "job";

    pub fn is_whole_job(&self) -> bool {
        self.name == Self::WHOLE_JOB
    }

    /// Returns the name of the group that a shrink of this one makes in the given attempt. Only the latest of several
    /// shrinks in a row is named, or the name would grow without end.
    pub fn name_after_shrink(&self, attempt: u32) -> String {
        let is_shrunk = |(_, last): &(&str, &str)| last.starts_with("shrunk:");
        let base = self.name.rsplit_once('/').filter(is_shrunk).map_or(self.name.as_str(), |(base, _)| base);
        format!("{base}/shrunk:{}.{attempt}", self.generation + 1)
    }

    pub fn whole_job(ranks: usize) -> Self {
        let members = Arc::new(Members::new((0..ranks).map(|node| Member { node, context_id: 0 }).collect()));
        Self { name: Self::WHOLE_JOB.into(), members, former_ranks: (0..ranks).collect(), generation: 0, first_vote: 0 }
    }

    /// A whole job whose first `members` ranks come from another.
    pub fn grown(ranks: usize, members: usize) -> Self {
        Self { former_ranks: (0..members).collect(), first_vote: 1, ..Self::whole_job(ranks) }
    }
}
