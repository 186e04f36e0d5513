//! Broadcasts on ranks that are told that they are on several NUMA nodes. A placement has a digit for each rank's node,
//! or `?` if that is unknown.

use std::sync::Barrier;
use std::time::Duration;

use rstest::rstest;

use super::tests::{Rank, on_nodes};
use crate::{BufMut, Call, ErrorKind, SharedBuffer};

/// This many words are enough chunks to go round the ring of slots, and end in a short one.
const WORDS: usize = 40_008;
const LINES: usize = WORDS / 8;

fn nodes(placement: &str) -> Vec<Option<u32>> {
    placement.chars().map(|node| node.to_digit(10)).collect()
}

/// Broadcasts `data` and checks it. Returns the owner of each line that this rank read from another.
fn broadcast(rank: &mut Rank, data: &mut [u64], root: usize, seed: usize) -> Vec<usize> {
    let sent: Vec<_> = (0..data.len()).map(|index| (index * 31 + root * 7 + seed + 1) as u64).collect();
    if rank.comm.rank() == root {
        data.copy_from_slice(&sent);
    }
    let owners = rank.lines_read(|comm| comm.broadcast(BufMut::new(data), root).unwrap());
    assert!(*data == sent);
    owners
}

/// For each root, how many times the data of a broadcast is read by a rank for which `counts(reader, owner, root)`.
fn copies(placement: &str, is_shared: bool, counts: impl Fn(usize, usize, usize) -> bool + Sync) -> Vec<usize> {
    // Lines are told apart by their addresses, so the data has to fit the ring without reusing a slot.
    const WORDS: usize = 24 << 10;
    let lines = on_nodes("off", &nodes(placement), |rank| {
        let mut shared = is_shared.then(|| SharedBuffer::<u64>::new(&mut *rank.comm, WORDS).unwrap());
        let (reader, mut private) = (rank.comm.rank(), vec![0; WORDS]);
        let data = shared.as_deref_mut().unwrap_or(&mut private);
        let of_root =
            |root| broadcast(rank, data, root, 0).into_iter().filter(|&owner| counts(reader, owner, root)).count();
        (0..placement.len()).map(of_root).collect::<Vec<_>>()
    });
    let copies_from = |root: usize| {
        let lines: usize = lines.iter().map(|of_rank| of_rank[root]).sum();
        // The stamps and the counts of finished rounds add a few lines.
        assert!(lines % (WORDS / 8) < WORDS / 8 / 8, "{lines} lines");
        lines / (WORDS / 8)
    };
    (0..placement.len()).map(copies_from).collect()
}

#[rstest]
#[case::two_blocked("00001111", [1; 8])]
#[case::two_interleaved("01010101", [1; 8])]
#[case::four("01230123", [3; 8])]
#[case::uneven("52222272", [2; 8])]
#[case::some_unknown("0?011?10", [3; 8])]
fn a_broadcast_crosses_to_each_node_once(
    #[case] placement: &str,
    #[case] crossings: [usize; 8],
    #[values(false, true)] is_shared: bool,
) {
    let nodes = nodes(placement);
    let crosses = |reader: usize, owner: usize, _| nodes[reader].is_none() || nodes[reader] != nodes[owner];
    assert_eq!(copies(placement, is_shared, crosses), crossings);
}

#[rstest]
fn all_read_from_the_root_unless_several_nodes_are_known(#[values("1111", "????", "?00?", "0123")] placement: &str) {
    assert_eq!(copies(placement, false, |_, owner, root| owner == root), [3; 4]);
}

#[rstest]
fn results_hold_while_the_tuner_tries_the_relay_and_the_other_methods(#[values("01011", "0?1122")] placement: &str) {
    const CALLS: usize = 24;
    let were_relayed = on_nodes("restless", &nodes(placement), |rank| {
        let is_relayed = |seed| {
            let root = seed % placement.len();
            broadcast(rank, &mut vec![0; 513], root, seed);
            let owners = broadcast(rank, &mut vec![0; WORDS], root, seed);
            owners.iter().filter(|&&owner| owner != root).count() > LINES / 16
        };
        (0..CALLS).map(is_relayed).collect::<Vec<_>>()
    });
    let relayed_calls = (0..CALLS).filter(|&call| were_relayed.iter().any(|of_rank| of_rank[call])).count();
    assert!((1..CALLS).contains(&relayed_calls), "{relayed_calls}");
}

#[test]
fn a_relay_that_never_makes_the_call_is_named() {
    let done = Barrier::new(4);
    on_nodes("off", &nodes("0011"), |rank| {
        let (own, mut data) = (rank.comm.rank(), vec![0; 1024]);
        broadcast(rank, &mut data, 0, 0);
        let call = Call::broadcast(BufMut::new(&mut data), 0);
        let call = if own == 3 { call.timeout(Duration::from_secs(1)) } else { call };
        let outcome = (own != 2).then(|| rank.comm.run(call));
        done.wait();
        if own == 3 {
            let error = outcome.unwrap().unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::Timeout, Some(2)), "{error}");
        }
    });
}

#[rstest]
fn a_relay_or_its_neighbour_with_another_root_is_a_mismatch(#[values(2, 3)] odd: usize) {
    on_nodes("off", &nodes("0011"), |rank| {
        let (own, mut data) = (rank.comm.rank(), vec![0u64; 1024]);
        let mut call = |root| rank.comm.broadcast(BufMut::new(&mut data), root);
        let outcome = call(0).and_then(|()| call(usize::from(own == odd)));
        assert!(own != 3 || outcome.is_err());
        assert_eq!(outcome.and_then(|()| rank.comm.barrier()).unwrap_err().kind(), ErrorKind::Mismatch);
    });
}
