//! The ring protocol with what a real call adds to it: waiting, waking, and a signature on every slot.

use std::sync::atomic::Ordering;

use super::map::{Map, SLOT_BYTES, Slot};
use super::pair_buffers::PairBuffers;
use super::ring::SlotRing;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::platform::kernels;
use crate::types::error::Result;
use crate::types::signature::Signature;

const WORDS: usize = SLOT_BYTES / size_of::<u64>();

/// One rank's access to the slots, for the length of one collective.
pub(super) struct Rounds<'a> {
    ring: &'a mut SlotRing,
    map: &'a Map,
    rank: usize,
    signature: Signature,
    waiter: Waiter<'a>,
}

impl<'a> Rounds<'a> {
    #[inline]
    pub fn new(ring: &'a mut SlotRing, map: &'a Map, context: &'a Context) -> Self {
        Self { ring, map, rank: context.rank(), signature: context.signature(), waiter: context.waiter() }
    }

    pub fn map(&self) -> &'a Map {
        self.map
    }

    /// The number of the current round.
    pub fn round(&self) -> u64 {
        self.ring.round()
    }

    pub fn context(&self) -> &'a Context {
        self.waiter.context()
    }

    /// Prefetches, for writing, the start of the slot that we will write two rounds from now. That takes it out of its
    /// last readers' caches at a time when we would be waiting anyway.
    #[inline]
    pub fn prefetch_slot(&self, bytes: usize) {
        let slot = self.slot(self.rank, 2);
        kernels::prefetch_for_write(std::ptr::from_ref(slot).cast(), slot.data(bytes).wrapping_add(bytes));
    }

    /// Waits for as long as `awaited` names a rank.
    #[inline(always)]
    fn wait(&mut self, mut awaited: impl FnMut(&mut SlotRing, &Map) -> Option<usize>) -> Result<()> {
        while let Some(peer) = awaited(self.ring, self.map) {
            if let Some(limit) = self.waiter.pause(|| Awaited::Rank(peer), 1)? {
                self.map.of(peer).progress.0.sleep(limit, || awaited(self.ring, self.map) != Some(peer));
            }
        }
        self.waiter.progressed();
        Ok(())
    }

    #[inline]
    fn slot(&self, rank: usize, ahead: u64) -> &'a Slot {
        &self.map.of(rank).slots[self.ring.slot::<Map>(ahead)]
    }

    /// Waits until our slot for the round `ahead` after this one may be written, and returns it.
    #[inline]
    pub fn claim(&mut self, ahead: u64) -> Result<&'a Slot> {
        self.wait(|ring, map| ring.blocking_reader(map, ahead))?;
        Ok(self.slot(self.rank, ahead))
    }

    /// Waits until the pair buffer for a chunk that `reader` receives in the round `ahead` may be written. Returns its
    /// address, and whether we were the last to read it, in which case it is likely to be in our cache.
    #[inline]
    pub fn claim_pair_buffer(
        &mut self,
        pair_buffers: &mut PairBuffers,
        reader: usize,
        chunk: u64,
        ahead: u64,
    ) -> Result<(*mut u8, bool)> {
        let (buffer, rounds) = pair_buffers.for_send(reader, chunk, self.ring.round() + ahead);
        self.wait(|ring, map| (!ring.has_finished(map, reader, rounds)).then_some(reader))?;
        Ok((self.map.pair_buffer(self.rank, reader, buffer), rounds == 0))
    }

    /// Publishes a slot that has been claimed.
    #[inline]
    pub fn publish(&mut self, ahead: u64) {
        for (word, value) in self.slot(self.rank, ahead).signature.iter().zip(self.signature.0) {
            word.store(value, Ordering::Relaxed);
        }
        self.ring.publish(self.map, ahead);
        self.map.of(self.rank).progress.0.notify();
    }

    pub fn has_arrived(&mut self, peer: usize) -> bool {
        self.ring.has_arrived(self.map, peer)
    }

    /// Waits until `peer` has published its slot for this round, and returns that. Fails if the peer is in a different
    /// call.
    #[inline(always)]
    pub fn receive(&mut self, peer: usize) -> Result<&'a Slot> {
        self.wait(|ring, map| (!ring.has_arrived(map, peer)).then_some(peer))?;
        let slot = self.slot(peer, 0);
        let theirs = Signature(slot.signature.each_ref().map(|word| word.load(Ordering::Relaxed)));
        if theirs != self.signature {
            return Err(self.waiter.context().blame_header(peer, theirs));
        }
        Ok(slot)
    }

    /// Claims our slot, writes `words` to it and publishes it. A slot has room for more words than a job has ranks.
    pub fn publish_words(&mut self, words: impl Iterator<Item = u64>) -> Result<()> {
        let data = self.claim(0)?.data(0).cast::<u64>();
        // SAFETY: the slot is ours, its data is aligned, and the words are cut to fit.
        words.take(WORDS).enumerate().for_each(|(at, word)| unsafe { data.add(at).write(word) });
        self.publish(0);
        Ok(())
    }

    /// Word number `at` of those that `peer` publishes in this round.
    pub fn receive_word(&mut self, peer: usize, at: usize) -> Result<u64> {
        let data = self.receive(peer)?.data(0).cast::<u64>();
        // SAFETY: the slot has arrived, its data is aligned, and the word is inside it.
        Ok(unsafe { data.add(at.min(WORDS - 1)).read() })
    }

    #[inline]
    pub fn finish(&mut self) {
        self.ring.finish(self.map);
        self.map.of(self.rank).progress.0.notify();
    }

    /// Finishes a round that every rank is known to have entered. See [`SlotRing::note_all_entered`].
    #[inline]
    pub fn finish_after_all_entered(&mut self) {
        self.ring.note_all_entered();
        self.finish();
    }

    /// Waits until every rank has finished the rounds that we have.
    pub fn wait_for_all(&mut self) -> Result<()> {
        self.wait(|ring, map| ring.straggler(map))
    }
}
