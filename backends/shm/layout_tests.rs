//! The layout of the segment, against the geometry of a cache and the limits on memory.

use std::collections::HashMap;

use rstest::rstest;

use super::geometry::Geometry;
use super::map::{FIXED_PARTS, SLOT_BYTES};
use super::tests::on_ranks;
use crate::bootstrap::config::MAX_RANKS;
use crate::{Io, ReduceOp};

/// The most of these addresses that fall into one set of a first-level cache, which has 64 sets of 64-byte lines.
fn most_in_one_set(addresses: impl Iterator<Item = usize>) -> usize {
    let mut sets = HashMap::new();
    addresses.for_each(|address| *sets.entry(address / 64 % 64).or_default() += 1);
    sets.into_values().max().unwrap()
}

#[test]
fn few_ranks_have_areas_of_whole_pages_and_share_out_a_slot() {
    for ranks in 2..=8 {
        let Geometry { area_stride, row_stride, section_bytes } = Geometry::new(FIXED_PARTS, ranks);
        assert_eq!(area_stride, (FIXED_PARTS.bytes + 2 * SLOT_BYTES).next_multiple_of(4096));
        assert_eq!((row_stride, section_bytes), (SLOT_BYTES, SLOT_BYTES / (ranks - 1) / 64 * 64));
    }
}

#[test]
fn sections_stay_long_and_areas_stay_small() {
    for ranks in 2..=MAX_RANKS {
        let Geometry { area_stride, row_stride, section_bytes } = Geometry::new(FIXED_PARTS, ranks);
        assert!(section_bytes >= if ranks <= 128 { 8 << 10 } else { 128 }, "{ranks} ranks");
        assert!(section_bytes % 64 == 0 && section_bytes * (ranks - 1) <= row_stride, "{ranks} ranks");
        assert!(area_stride % 128 == 0 && area_stride < if ranks <= 32 { 5 << 20 } else { 15 << 20 }, "{ranks} ranks");
    }
}

#[rstest]
fn what_one_rank_reads_is_spread_over_the_cache_and_overlaps_nothing(#[values(9, 17, 33, 128)] ranks: usize) {
    on_ranks("off", ranks, |rank| {
        let (map, reader) = (&rank.map, rank.comm.rank());
        let (section, peers) = (map.section_bytes(), (0..ranks).filter(|&peer| peer != reader));
        let row = |owner: usize, slot: usize| map.slot_data(owner, &map.of(owner).slots[slot], section * (ranks - 1));
        let stamps = peers.clone().map(|peer| std::ptr::from_ref(&map.of(peer).slots[0]).addr());
        let sections = peers.clone().map(|peer| row(peer, 0).addr() + super::map::section_of(peer, reader) * section);
        let pair_buffers = peers.clone().map(|peer| map.pair_buffer(peer, reader, 0).addr());
        // A set has at least 8 ways.
        assert!(most_in_one_set(stamps) <= 4 && most_in_one_set(sections) <= 5 && most_in_one_set(pair_buffers) <= 5);

        let own_rows = (0..FIXED_PARTS.slots).map(|slot| (row(reader, slot).addr(), section * (ranks - 1)));
        let buffers = peers.flat_map(|peer| (0..4).map(move |buffer| map.pair_buffer(peer, reader, buffer).addr()));
        let fifo = (std::ptr::from_ref(&map.of(reader).fifo).addr(), size_of_val(&map.of(reader).fifo));
        let mut parts: Vec<_> = own_rows.chain(buffers.map(|start| (start, section))).chain([fifo]).collect();
        parts.sort_unstable();
        assert!(parts.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
        let is_in_one_area = |&(start, len): &(usize, usize)| map.owner_of(start) == map.owner_of(start + len - 1);
        assert!(parts.iter().all(is_in_one_area));
    });
}

/// With 40 ranks, the sections do not fit a slot.
#[test]
fn results_hold_in_the_rows_that_extend_the_slots() {
    const RANKS: usize = 40;
    const BLOCK: usize = 2_200;
    on_ranks("restless", RANKS, |rank| {
        let (own, comm) = (rank.comm.rank(), &mut rank.comm);
        assert!(rank.map.section_bytes() * (RANKS - 1) > SLOT_BYTES && rank.map.section_bytes() < 8 * BLOCK);
        let value = |from: usize, index: usize| (from * 1_000_003 + index) as u64;
        let input: Vec<_> = (0..RANKS * BLOCK).map(|index| value(own, index)).collect();
        let exchanged: Vec<_> = (0..RANKS * BLOCK).map(|at| value(at / BLOCK, own * BLOCK + at % BLOCK)).collect();
        let base: u64 = (0..RANKS).map(|from| value(from, 0)).sum();
        let sums: Vec<_> = (0..RANKS * BLOCK).map(|index| base + (RANKS * index) as u64).collect();
        for _ in 0..5 {
            let mut output = vec![0; input.len()];
            comm.all_to_all(Io::new(&input, &mut output)).unwrap();
            assert!(output == exchanged);
            comm.all_reduce(Io::new(&input, &mut output), ReduceOp::Sum).unwrap();
            assert!(output == sums);
            comm.reduce_scatter(Io::new(&input, &mut output[..BLOCK]), ReduceOp::Sum).unwrap();
            assert!(output[..BLOCK] == sums[own * BLOCK..][..BLOCK]);
        }
    });
}

#[cfg(target_os = "linux")]
#[test]
fn connecting_touches_no_page_of_the_segment() {
    const RANKS: usize = 40;
    on_ranks("safe", RANKS, |rank| {
        let start = std::ptr::from_ref(rank.map.of(0)).cast_mut();
        let bytes = RANKS * Geometry::new(FIXED_PARTS, RANKS).area_stride;
        let mut pages = vec![0u8; bytes.div_ceil(4096)];
        // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
        assert_eq!(unsafe { libc::mincore(start.cast(), bytes, pages.as_mut_ptr()) }, 0);
        assert!(pages.iter().all(|page| page & 1 == 0));
    });
}
