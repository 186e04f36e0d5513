//! Explores the interleavings of the shared-memory protocols. Their source is compiled here against loom's
//! atomics, and loom reports any access to a slot, tray or cell that the protocol has not ordered.
#![cfg(unix)]

#[path = "../backends/shm/inbox.rs"]
#[allow(dead_code, reason = "the backend uses the rest")]
mod inbox;
#[path = "../backends/shm/ring.rs"]
mod ring;
#[path = "../backends/shm/trays.rs"]
mod trays;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{self, AtomicU64};
use loom::thread;

use self::inbox::{InboxWords, Reader, Writer};
use self::ring::{Ring, RingWords};
use self::trays::{TRAYS, Trays};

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
        // SAFETY: as above.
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
    /// Stands for a buffer that rank 0 lends.
    lent: Slot,
}

impl RingWords for Rings {
    const SLOTS: u64 = 2;
    const LEAD: u64 = 1;

    fn stamp(&self, rank: usize, slot: usize) -> &AtomicU64 {
        &self.slots[rank][slot].stamp
    }

    fn finished(&self, rank: usize) -> &AtomicU64 {
        &self.finished[rank]
    }
}

impl Rings {
    fn write(&self, ring: &mut Ring, rank: usize, ahead: u64, value: u64) -> Option<()> {
        until(|| ring.reader_in_the_way(self, ahead).is_none().then_some(()))?;
        self.slots[rank][ring.slot::<Self>(ahead)].write(value);
        Some(())
    }

    fn read(&self, ring: &mut Ring, peer: usize) -> Option<u64> {
        until(|| ring.has_arrived(self, peer).then_some(()))?;
        Some(self.slots[peer][ring.slot::<Self>(0)].read())
    }

    fn broadcasts(&self, rank: usize, ranks: usize, roots: &[usize]) -> Option<()> {
        let mut ring = Ring::new(rank, ranks);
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
        let (mut ring, mut given) = (Ring::new(rank, 2), 0);
        for round in 0..3 {
            while given < 3 && given <= round + Rings::LEAD * rank as u64 {
                rings.write(&mut ring, rank, given - round, given + 1)?;
                ring.publish(rings, given - round);
                given += 1;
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

/// As a split reduction does, each rank writes the next round's slot while it reads this round's.
#[test]
fn exchanges_may_write_a_round_ahead() {
    explore(2, |rings: &Rings, rank| {
        let mut ring = Ring::new(rank, 2);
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
        let mut ring = Ring::new(rank, 2);
        if rank == 0 {
            rings.lent.write(7);
            ring.publish(rings, 0);
            ring.finish(rings);
            until(|| ring.straggler(rings).is_none().then_some(()))?;
            rings.lent.write(8);
        } else {
            until(|| ring.has_arrived(rings, 0).then_some(()))?;
            assert_eq!(rings.lent.read(), 7);
            ring.finish(rings);
        }
        Some(())
    });
}

/// With more slots than trays, as in the backend, so that waiting for a slot does not guard a tray.
#[derive(Default)]
struct Pair {
    stamps: [[AtomicU64; 8]; 2],
    finished: [AtomicU64; 2],
    trays: [Slot; TRAYS],
}

impl RingWords for Pair {
    const SLOTS: u64 = 8;
    const LEAD: u64 = 3;

    fn stamp(&self, rank: usize, slot: usize) -> &AtomicU64 {
        &self.stamps[rank][slot]
    }

    fn finished(&self, rank: usize) -> &AtomicU64 {
        &self.finished[rank]
    }
}

const BOTH: &[usize] = &[0, 1];

impl Pair {
    /// A call is the ranks that give, and its stretches. Returns how often this rank filled a tray that it had filled last.
    fn swap(&self, rank: usize, calls: &[(&[usize], u64)]) -> Option<usize> {
        let (mut ring, mut trays, peer, mut refills) = (Ring::new(rank, 2), Trays::new(rank, 2), 1 - rank, 0);
        for &(givers, stretches) in calls {
            let first = trays.begin(stretches);
            let mut to_give = (first..first + stretches).filter(|_| givers.contains(&rank)).peekable();
            for stretch in first..first + stretches {
                while let Some(given) = to_give.next_if(|&given| given <= stretch + trays::LEAD) {
                    let (tray, rounds) = trays.fill(peer, given, ring.round() + given - stretch);
                    until(|| ring.has_finished(self, peer, rounds).then_some(()))?;
                    self.trays[tray].write(given + 1);
                    ring.publish(self, given - stretch);
                    refills += usize::from(rounds != 0);
                }
                if givers.contains(&peer) {
                    until(|| ring.has_arrived(self, peer).then_some(()))?;
                    assert_eq!(self.trays[trays.empty(peer, stretch)].read(), stretch + 1);
                }
                ring.finish(self);
            }
        }
        Some(refills)
    }
}

#[test]
fn a_tray_is_filled_again_only_after_its_reader() {
    explore(2, |pair: &Pair, rank| pair.swap(rank, &[(BOTH, 1), (&[1], 1), (&[1], 2)]).map(drop));
}

#[test]
#[ignore = "slow"]
fn slowest_a_tray_is_filled_again_only_after_its_reader_in_a_long_call() {
    explore(2, |pair: &Pair, rank| pair.swap(rank, &[(&[0], 5), (BOTH, 1)]).map(drop));
}

#[test]
fn exchanges_and_replies_fill_the_trays_that_they_emptied() {
    explore(2, |pair: &Pair, rank| pair.swap(rank, &[(BOTH, 1), (BOTH, 3)]).map(|refills| assert_eq!(refills, 0)));
    explore(2, |pair: &Pair, rank| {
        pair.swap(rank, &[(&[0], 1), (&[1], 1), (&[0], 1), (&[1], 1), (&[0], 1)]).map(|refills| assert_eq!(refills, 0))
    });
}

#[derive(Default)]
struct Inbox {
    claimed: AtomicU64,
    released: AtomicU64,
    cells: [Slot; 2],
}

impl InboxWords for Inbox {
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
    explore(3, |inbox: &Inbox, index| {
        let mut writer = Writer::default();
        for &value in [&[][..], &[11, 12], &[21]][index] {
            let ticket = until(|| writer.claim(inbox, index))?;
            inbox.cells[ticket.cell::<Inbox>()].write(value);
            Writer::post(inbox, ticket);
        }
        if index == 0 {
            let mut reader = Reader::default();
            let mut got = [0; 3];
            for value in &mut got {
                *value = inbox.cells[until(|| reader.front(inbox))?.cell::<Inbox>()].read();
                reader.release(inbox);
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
        let (inbox, mut reader) = (Inbox::default(), Reader::default());
        let claim = |rank| Writer::default().claim(&inbox, rank).unwrap();
        assert_eq!(reader.laggard(&inbox), None);
        let first = claim(7);
        assert_eq!(reader.laggard(&inbox), Some(7));
        Writer::post(&inbox, claim(3));
        assert!(reader.front(&inbox).is_none());
        assert_eq!(reader.laggard(&inbox), Some(7));
        Writer::post(&inbox, first);
        (0..2).for_each(|_| reader.release(&inbox));
        assert_eq!(reader.laggard(&inbox), None);
        claim(65_535);
        assert_eq!(reader.laggard(&inbox), Some(65_535));
    });
}
