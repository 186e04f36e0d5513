//! Trays are memory that two ranks hand back and forth. A rank that has emptied one has its lines in its own cache, so
//! filling it for the other moves nothing between cores. A line then crosses once for each use, where a slot's crosses twice.
//!
//! Only its own two ranks touch a tray, and a rank reads one only after the writer's slot has shown the same signature.
//! Ranks that disagree on a call therefore spoil nothing that is read.

/// For each pair of ranks.
pub const TRAYS: usize = 4;
/// The most stretches that a rank may give ahead of the one that it takes, since the next needs the tray that this is in.
pub const LEAD: u64 = TRAYS as u64 / 2 - 1;

/// One rank's view. All ranks number the stretches alike, also those in which they have no part.
pub struct Trays {
    rank: usize,
    stretches: u64,
    /// For each peer and tray, the rounds that the peer must have finished before we fill it. 0 if we emptied it last.
    in_use_until: Vec<[u64; TRAYS]>,
}

/// The two directions are half a lap apart, so each rank fills what it emptied two stretches ago.
#[inline]
fn tray(writer: usize, reader: usize, stretch: u64) -> usize {
    (stretch as usize % TRAYS + if writer > reader { TRAYS / 2 } else { 0 }) % TRAYS
}

impl Trays {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, stretches: 0, in_use_until: vec![[0; TRAYS]; ranks] }
    }

    /// Numbers the stretches of a call, and returns the first. After a call of one, the reply then finds the same tray.
    #[inline]
    pub fn begin(&mut self, stretches: u64) -> u64 {
        let first = self.stretches.next_multiple_of(TRAYS as u64 / 2);
        self.stretches = first + stretches;
        first
    }

    /// The tray for what `reader` will take in `round`, and the rounds that it must have finished before that is filled.
    #[inline]
    pub fn fill(&mut self, reader: usize, stretch: u64, round: u64) -> (usize, u64) {
        let tray = tray(self.rank, reader, stretch);
        (tray, std::mem::replace(&mut self.in_use_until[reader][tray], round + 1))
    }

    /// The tray to read, once the writer's slot has arrived.
    #[inline]
    pub fn empty(&mut self, writer: usize, stretch: u64) -> usize {
        let tray = tray(writer, self.rank, stretch);
        self.in_use_until[writer][tray] = 0;
        tray
    }
}
