//! Damaged messages for the fuzz tests. `PROPTEST_CASES` sets how many each tries.

use proptest::prelude::*;
use proptest::sample::{Index, select};

/// One of `samples`, with up to four bytes changed, added or removed.
pub(crate) fn damaged(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![0..6u8, any::<u8>(), Just(0xff)];
    (select(samples), prop::collection::vec((any::<Index>(), byte, 0..8u8), 0..5)).prop_map(|(mut bytes, edits)| {
        for (place, byte, kind) in edits {
            let at = place.index(bytes.len() + 1);
            match kind {
                0 => bytes.insert(at, byte),
                _ if at == bytes.len() => {}
                1 => drop(bytes.remove(at)),
                // The largest number that a varint can hold.
                2 => drop(bytes.splice(at..=at, [0xff; 9].into_iter().chain([1]))),
                _ => bytes[at] = byte,
            }
        }
        bytes
    })
}
