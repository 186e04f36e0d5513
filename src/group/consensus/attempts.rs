//! The votes of one `shrink`. The survivors agree on who they are, connect, and then agree that all of them did. If one
//! died in between, they go round again without it. So either all of them get the same group, or none does.

use super::Decision;

/// What a rank does after a vote.
#[derive(Debug, PartialEq)]
pub(crate) enum Next {
    /// Connects the group that was decided, and votes again.
    Connect,
    /// Keeps the group that it has connected.
    Keep,
    /// The same ranks have failed to connect [`Attempts::TRIES`] times.
    GiveUp,
    /// This rank is not in the group that was decided.
    LeftOut,
    /// The decision names a rank that was no candidate, or is not in rank order.
    Malformed,
}

/// Tracks one rank's way through the votes of a `shrink`.
pub(crate) struct Attempts {
    rank: usize,
    /// The ranks that take part in the next vote, in rank order.
    pub candidates: Vec<usize>,
    /// The number of the next vote.
    pub number: u32,
    /// How many votes in a row, not counting the very first, have kept all their candidates.
    tries: u32,
}

impl Attempts {
    pub const TRIES: u32 = 3;

    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, candidates: (0..size).collect(), number: 0, tries: 0 }
    }

    /// Takes the decision of the current vote, prepares the next vote, and says what to do.
    pub fn conclude(&mut self, decision: &Decision) -> Next {
        let members: Vec<_> = decision.members.iter().map(|member| member.0).collect();
        if members.iter().any(|rank| self.candidates.binary_search(rank).is_err()) || !members.is_sorted_by(usize::lt) {
            return Next::Malformed;
        }
        self.tries = if self.number > 0 && members.len() == self.candidates.len() { self.tries + 1 } else { 0 };
        (self.candidates, self.number) = (members, self.number + 1);
        match self.tries {
            _ if !self.candidates.contains(&self.rank) => Next::LeftOut,
            _ if decision.is_settled => Next::Keep,
            Self::TRIES => Next::GiveUp,
            _ => Next::Connect,
        }
    }
}
