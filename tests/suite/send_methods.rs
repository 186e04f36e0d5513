//! Every way in which `shm` can send delivers the same bytes, in any pattern. With `tune=restless`, the way changes
//! with every batch.

use anyccl::{Buf, BufMut, Communicator, Transfer};
use rstest::rstest;
use rstest_reuse::{apply, template};

use crate::support::{on_threads, on_workers};

#[template]
#[rstest]
#[case::restless("shm tune=restless")]
#[case::swap("shm shm_method=swap")]
#[case::hybrid("hybrid hosts=aaab shm_method=swap")]
fn send_methods(#[case] setup: &str) {}

/// These are around the longest inline body, one cell, the longest eager message, and more than a FIFO holds.
const LENGTHS: [usize; 7] = [4_095, 4_096, 16_385, 65_537, 200_001, 262_145, 1_200_003];

/// A different part of one long pattern for each sender and number, so that a stale or misplaced chunk shows.
fn message(from: usize, number: usize, len: usize) -> &'static [u8] {
    static PATTERN: std::sync::LazyLock<Vec<u8>> =
        std::sync::LazyLock::new(|| (0..3_000_000u64).map(|at| ((at * at) % 65_521) as u8).collect());
    &PATTERN[from * 1_009 + number * 7..][..len]
}

/// Sends message `number` to each of `to` and receives it from each of `from`, in one batch.
fn exchange(comm: &mut dyn Communicator, to: &[usize], from: &[usize], number: usize, len: usize) {
    let (rank, mut got) = (comm.rank(), vec![vec![0u8; len]; from.len()]);
    let sends = to.iter().map(|&peer| Transfer::send(Buf::new(message(rank, number, len)), peer));
    let recvs = got.iter_mut().zip(from).map(|(buffer, &peer)| Transfer::recv(BufMut::new(buffer), peer));
    comm.batch(&mut sends.chain(recvs).collect::<Vec<_>>()).unwrap();
    for (got, &peer) in got.iter().zip(from) {
        assert!(got == message(peer, number, len), "message {number} of {len} bytes from rank {peer}");
    }
}

#[apply(send_methods)]
fn a_ring_gets_every_message(#[case] setup: &str, #[values(2, 4)] ranks: usize) {
    on_threads(setup, ranks, |comm| {
        let (next, previous) = ((comm.rank() + 1) % ranks, (comm.rank() + ranks - 1) % ranks);
        for len in LENGTHS.into_iter().chain([2_500_001]) {
            (0..24).for_each(|number| exchange(comm, &[next], &[previous], number, len));
        }
    });
}

#[apply(send_methods)]
fn one_way_streams_and_many_peers_get_every_message(#[case] setup: &str) {
    on_threads(setup, 4, |comm| {
        let rank = comm.rank();
        let others: Vec<_> = (0..4).filter(|&peer| peer != rank).collect();
        for len in LENGTHS {
            let (up, down): (&[_], &[_]) = if rank == 1 { (&[], &others) } else { (&[1], &[]) };
            (0..24).for_each(|number| exchange(comm, up, down, number, len));
            (0..12).for_each(|number| exchange(comm, down, up, number, len));
            (0..12).for_each(|number| exchange(comm, &others, &others, number, len));
        }
    });
}

/// Each post sets the mode for its own length, while earlier messages are still being written.
#[apply(send_methods)]
fn posted_transfers_of_mixed_lengths_get_every_message(#[case] setup: &str) {
    on_workers(setup, 3, |worker| {
        let (rank, plan) = (worker.rank(), || LENGTHS.into_iter().cycle().take(21).enumerate());
        let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
        let sends: Vec<_> =
            plan().map(|(number, len)| worker.send(message(rank, number, len).to_vec(), next, 0)).collect();
        let recvs: Vec<_> = plan().map(|(_, len)| worker.recv(vec![0u8; len], previous, 0)).collect();
        for (recv, (number, len)) in recvs.into_iter().zip(plan()) {
            assert!(recv.wait().unwrap() == message(previous, number, len), "message {number}");
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    });
}
