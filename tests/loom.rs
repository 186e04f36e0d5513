//! Explores the interleavings of the shared-memory protocols. Their source is compiled here against loom's atomics, and
//! loom reports any access to a slot, pair buffer or cell that the protocol has not ordered.
#![cfg(unix)]

#[path = "../backends/shm/fifo.rs"]
#[allow(dead_code, reason = "the backend uses the rest")]
mod fifo;
#[path = "../backends/shm/pair_buffers.rs"]
mod pair_buffers;
#[path = "../backends/shm/ring.rs"]
mod ring;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{self, AtomicU64};
use loom::thread;

use self::fifo::{FifoWords, Reader, Writer};
use self::pair_buffers::{PAIR_BUFFERS, PairBuffers};
use self::ring::{RingWords, SlotRing};

#[derive(Default)]
struct Slot {
    stamp: AtomicU64,
    data: UnsafeCell<u64>,
}

// SAFETY: loom checks every access to the data.
unsafe impl Sync for Slot {}

impl Slot {
    fn write(&self, value: u64) {
        // SAFETY: loom fails the test if this races.
        self.data.with_mut(|data| unsafe { *data = value });
    }

    fn read(&self) -> u64 {
        // SAFETY: loom fails the test if this races.
        self.data.with(|data| unsafe { *data })
    }
}

/// Gives up after a few polls, as a real wait does at its deadline. Loom cannot bound two threads that both spin.
fn until<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    (0..3).find_map(|_| {
        poll().or_else(|| {
            thread::yield_now();
            None
        })
    })
}

/// Runs `body` for each of `threads` indices, in every interleaving with a few preemptions.
fn explore<S: Default + Send + Sync + 'static>(threads: usize, body: fn(&S, usize) -> Option<()>) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(if threads == 2 { 3 } else { 2 });
    let completed = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = completed.clone();
    model.check(move || {
        let shared = Arc::new(S::default());
        let spawn = |index| {
            let shared = shared.clone();
            thread::spawn(move || body(&shared, index))
        };
        let others: Vec<_> = (1..threads).map(spawn).collect();
        let own = body(&shared, 0);
        let all = others.into_iter().fold(own, |all, thread| thread.join().unwrap().and(all));
        counter.fetch_add(all.is_some().into(), atomic::Ordering::Relaxed);
    });
    assert!(completed.load(atomic::Ordering::Relaxed) > 0, "no interleaving ran to its end");
}

#[derive(Default)]
struct Rings {
    slots: [[Slot; 2]; 3],
    finished: [AtomicU64; 3],
    /// Stands for rank 0's own buffer, which a peer reads by single copy.
    exposed: Slot,
}

impl RingWords for Rings {
    const SLOTS: u64 = 2;
    const MAX_AHEAD: u64 = 1;

    fn stamp(&self, rank: usize, slot: usize) -> &AtomicU64 {
        &self.slots[rank][slot].stamp
    }

    fn finished(&self, rank: usize) -> &AtomicU64 {
        &self.finished[rank]
    }
}

impl Rings {
    fn write(&self, ring: &mut SlotRing, rank: usize, ahead: u64, value: u64) -> Option<()> {
        until(|| ring.blocking_reader(self, ahead).is_none().then_some(()))?;
        self.slots[rank][ring.slot::<Self>(ahead)].write(value);
        Some(())
    }

    fn read(&self, ring: &mut SlotRing, peer: usize) -> Option<u64> {
        until(|| ring.has_arrived(self, peer).then_some(()))?;
        Some(self.slots[peer][ring.slot::<Self>(0)].read())
    }

    fn broadcasts(&self, rank: usize, ranks: usize, roots: &[usize]) -> Option<()> {
        let mut ring = SlotRing::new(rank, ranks);
        for (round, &root) in (1..).zip(roots) {
            if rank == root {
                self.write(&mut ring, rank, 0, round)?;
                ring.publish(self, 0);
            } else {
                assert_eq!(self.read(&mut ring, root)?, round);
            }
            ring.finish(self);
        }
        Some(())
    }
}

#[test]
fn a_root_never_laps_its_reader() {
    explore(2, |rings: &Rings, rank| rings.broadcasts(rank, 2, &[0, 0, 0, 1, 0]));
}

#[test]
fn a_rank_that_publishes_ahead_is_not_taken_to_have_finished() {
    explore(2, |rings: &Rings, rank| {
        let (mut ring, mut sent) = (SlotRing::new(rank, 2), 0);
        for round in 0..3 {
            while sent < 3 && sent <= round + Rings::MAX_AHEAD * rank as u64 {
                rings.write(&mut ring, rank, sent - round, sent + 1)?;
                ring.publish(rings, sent - round);
                sent += 1;
            }
            assert_eq!(rings.read(&mut ring, 1 - rank)?, round + 1);
            ring.finish(rings);
        }
        Some(())
    });
}

#[test]
fn a_root_waits_for_all_its_readers() {
    explore(3, |rings: &Rings, rank| rings.broadcasts(rank, 3, &[0, 0, 0]));
}

/// Rank 2 is a child of rank 1, which is a child of rank 0. Rank 2 first broadcasts, and after the tree's round
/// it reuses that slot without waiting. Rank 0 reuses the slot with the result only once the others have read it.
#[test]
fn a_round_of_the_tree_frees_the_slots_of_earlier_rounds_only() {
    explore(3, |rings: &Rings, rank| {
        let mut ring = SlotRing::new(rank, 3);
        match rank {
            2 => rings.write(&mut ring, rank, 0, 7).map(|()| ring.publish(rings, 0))?,
            _ => assert_eq!(rings.read(&mut ring, 2)?, 7),
        }
        ring.finish(rings);
        let below = if rank < 2 { rings.read(&mut ring, rank + 1)? } else { 0 };
        rings.write(&mut ring, rank, 0, below + 1)?;
        ring.publish(rings, 0);
        if rank > 0 {
            assert_eq!(rings.read(&mut ring, 0)?, 3);
        }
        ring.note_all_entered();
        ring.finish(rings);
        assert_eq!(ring.blocking_reader(rings, 0), None);
        rings.write(&mut ring, rank, 0, 8)?;
        if rank == 0 && ring.blocking_reader(rings, 1).is_none() {
            rings.write(&mut ring, rank, 1, 9)?;
        }
        Some(())
    });
}

/// As a split reduction does, each rank writes the next round's slot while it reads this round's.
#[test]
fn exchanges_may_write_a_round_ahead() {
    explore(2, |rings: &Rings, rank| {
        let mut ring = SlotRing::new(rank, 2);
        for pass in [10, 20] {
            rings.write(&mut ring, rank, 0, pass)?;
            ring.publish(rings, 0);
            let theirs = rings.read(&mut ring, 1 - rank)?;
            rings.write(&mut ring, rank, 1, theirs + 1)?;
            ring.finish(rings);
            ring.publish(rings, 0);
            assert_eq!(rings.read(&mut ring, 1 - rank)?, pass + 1);
            ring.finish(rings);
        }
        Some(())
    });
}

#[test]
fn a_lent_buffer_comes_back_only_after_its_reader() {
    explore(2, |rings: &Rings, rank| {
        let mut ring = SlotRing::new(rank, 2);
        if rank == 0 {
            rings.exposed.write(7);
            ring.publish(rings, 0);
            ring.finish(rings);
            until(|| ring.straggler(rings).is_none().then_some(()))?;
            rings.exposed.write(8);
        } else {
            until(|| ring.has_arrived(rings, 0).then_some(()))?;
            assert_eq!(rings.exposed.read(), 7);
            ring.finish(rings);
        }
        Some(())
    });
}

/// Two ranks' shared memory. As in the backend, there are more slots than pair buffers, so waiting for a slot does not
/// also protect a pair buffer.
#[derive(Default)]
struct Pair {
    stamps: [[AtomicU64; 8]; 2],
    finished: [AtomicU64; 2],
    pair_buffers: [Slot; PAIR_BUFFERS],
}

impl RingWords for Pair {
    const SLOTS: u64 = 8;
    const MAX_AHEAD: u64 = 3;

    fn stamp(&self, rank: usize, slot: usize) -> &AtomicU64 {
        &self.stamps[rank][slot]
    }

    fn finished(&self, rank: usize) -> &AtomicU64 {
        &self.finished[rank]
    }
}

const BOTH: &[usize] = &[0, 1];

impl Pair {
    /// Runs `calls`, each given as the ranks that send and the number of chunks. Returns how often this rank wrote a
    /// pair buffer that it had also been the last to write, with no read in between.
    fn swap(&self, rank: usize, calls: &[(&[usize], u64)]) -> Option<usize> {
        let (mut ring, mut pair_buffers, peer, mut refills) =
            (SlotRing::new(rank, 2), PairBuffers::new(rank, 2), 1 - rank, 0);
        for &(senders, chunks) in calls {
            let first = pair_buffers.begin(chunks);
            let mut to_send = (first..first + chunks).filter(|_| senders.contains(&rank)).peekable();
            for chunk in first..first + chunks {
                while let Some(sent) = to_send.next_if(|&sent| sent <= chunk + pair_buffers::MAX_AHEAD) {
                    let (buffer, rounds) = pair_buffers.for_send(peer, sent, ring.round() + sent - chunk);
                    until(|| ring.has_finished(self, peer, rounds).then_some(()))?;
                    self.pair_buffers[buffer].write(sent + 1);
                    ring.publish(self, sent - chunk);
                    refills += usize::from(rounds != 0);
                }
                if senders.contains(&peer) {
                    until(|| ring.has_arrived(self, peer).then_some(()))?;
                    assert_eq!(self.pair_buffers[pair_buffers.for_receive(peer, chunk)].read(), chunk + 1);
                }
                ring.finish(self);
            }
        }
        Some(refills)
    }
}

#[test]
fn a_pair_buffer_is_filled_again_only_after_its_reader() {
    explore(2, |pair: &Pair, rank| pair.swap(rank, &[(BOTH, 1), (&[1], 1), (&[1], 2)]).map(drop));
}

#[test]
#[ignore = "slow"]
fn slowest_a_pair_buffer_is_filled_again_only_after_its_reader_in_a_long_call() {
    explore(2, |pair: &Pair, rank| pair.swap(rank, &[(&[0], 5), (BOTH, 1)]).map(drop));
}

#[test]
fn exchanges_and_replies_fill_the_pair_buffers_that_they_emptied() {
    explore(2, |pair: &Pair, rank| pair.swap(rank, &[(BOTH, 1), (BOTH, 3)]).map(|refills| assert_eq!(refills, 0)));
    explore(2, |pair: &Pair, rank| {
        pair.swap(rank, &[(&[0], 1), (&[1], 1), (&[0], 1), (&[1], 1), (&[0], 1)]).map(|refills| assert_eq!(refills, 0))
    });
}

#[derive(Default)]
struct Fifo {
    claimed: AtomicU64,
    released: AtomicU64,
    cells: [Slot; 2],
}

impl FifoWords for Fifo {
    const CELLS: u64 = 2;

    fn claimed(&self) -> &AtomicU64 {
        &self.claimed
    }

    fn released(&self) -> &AtomicU64 {
        &self.released
    }

    fn stamp(&self, cell: usize) -> &AtomicU64 {
        &self.cells[cell].stamp
    }
}

#[test]
fn an_inbox_keeps_each_writers_order_and_loses_nothing() {
    explore(3, |fifo: &Fifo, index| {
        let mut writer = Writer::default();
        for &value in [&[][..], &[11, 12], &[21]][index] {
            let ticket = until(|| writer.claim(fifo, index))?;
            fifo.cells[ticket.cell::<Fifo>()].write(value);
            Writer::post(fifo, ticket);
        }
        if index == 0 {
            let mut reader = Reader::default();
            let mut got = [0; 3];
            for value in &mut got {
                *value = fifo.cells[until(|| reader.front(fifo))?.cell::<Fifo>()].read();
                reader.release(fifo);
            }
            got.sort_by_key(|value| value / 10);
            assert_eq!(got, [11, 12, 21]);
        }
        Some(())
    });
}

#[test]
fn an_inbox_names_a_writer_that_stops_right_after_its_claim() {
    loom::model(|| {
        let (fifo, mut reader) = (Fifo::default(), Reader::default());
        let claim = |rank| Writer::default().claim(&fifo, rank).unwrap();
        assert_eq!(reader.unposted_writer(&fifo), None);
        let first = claim(7);
        assert_eq!(reader.unposted_writer(&fifo), Some(7));
        Writer::post(&fifo, claim(3));
        assert!(reader.front(&fifo).is_none());
        assert_eq!(reader.unposted_writer(&fifo), Some(7));
        Writer::post(&fifo, first);
        (0..2).for_each(|_| reader.release(&fifo));
        assert_eq!(reader.unposted_writer(&fifo), None);
        claim(65_535);
        assert_eq!(reader.unposted_writer(&fifo), Some(65_535));
    });
}
