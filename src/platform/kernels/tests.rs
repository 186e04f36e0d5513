//! Every instruction set that this machine has must give the same bits, whatever the length, offset and kind of store.

use super::copy::by_own_loop;
use super::isa::{self, IsaLevel, rep_movsb};
use super::*;
use crate::types::compression::Compression;
use crate::types::dtype::{DType, ReduceOp};

fn levels() -> impl Iterator<Item = IsaLevel> {
    #[cfg(target_arch = "x86_64")]
    let all = [IsaLevel::Baseline, IsaLevel::Avx2, IsaLevel::Avx512];
    #[cfg(not(target_arch = "x86_64"))]
    let all = [IsaLevel::Baseline];
    all.into_iter().filter(|&level| level <= IsaLevel::best())
}

/// Pseudo-random words. Any bits can occur, so read as floats they include NaNs, infinities and subnormals.
fn noise(seed: u64, words: usize) -> Vec<u64> {
    let step = |x: &u64| Some((x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1));
    std::iter::successors(Some(seed), step).skip(3).take(words).collect()
}

#[test]
fn tiles_agree_with_single_elements() {
    let inputs = [1, 2, 3].map(|seed| noise(seed, 400));
    for (&dtype, &op) in DType::ALL.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(move |op| (dtype, op))) {
        let fold = |reduction: Reduction, output: &mut [u64], at: usize, count: usize, stores| {
            let (start, bytes) = (at * dtype.size(), count * dtype.size());
            let sources = inputs.each_ref().map(|input| input.as_ptr().cast::<u8>().wrapping_add(start));
            // SAFETY: at most 400 elements of at most 8 bytes, in buffers of 400 words.
            unsafe { reduction.fold(output.as_mut_ptr().cast::<u8>().add(start), &sources, bytes, 3, stores) };
        };
        for (start, count) in [(0, 0), (0, 7), (1, 128), (5, 391)] {
            let (mut expected, plain) = (vec![0; 400], Reduction::at_level(dtype, op, IsaLevel::Baseline));
            (start..start + count).for_each(|at| fold(plain, &mut expected, at, 1, Stores::Cached));
            for (level, stores) in levels().flat_map(|level| [(level, Stores::Cached), (level, Stores::Streaming)]) {
                let mut got = vec![0; 400];
                fold(Reduction::at_level(dtype, op, level), &mut got, start, count, stores);
                assert!(got == expected, "{op} of {count} x {dtype} at {start}, {level:?}, {stores:?}");
            }
        }
    }
}

#[test]
fn a_codec_gives_the_same_bits_on_every_instruction_set() {
    let kinds =
        DType::ALL.iter().flat_map(|&dtype| Compression::ALL.iter().map(move |&compression| (dtype, compression)));
    let kinds: Vec<_> = kinds.filter(|&(dtype, compression)| Codec::new(dtype, compression).is_some()).collect();
    assert_eq!(kinds.len(), 6);
    for (dtype, compression) in kinds {
        let results = |level| {
            let (codec, bytes) = (Codec::at_level(dtype, compression, level).unwrap(), 391 * dtype.size());
            let [own, other, mut residual, mut first, mut second, mut result] =
                [1, 2, 3, 4, 5, 6].map(|seed| noise(seed, 400));
            let (first_ptr, second_ptr) = (first.as_mut_ptr().cast(), second.as_mut_ptr().cast());
            let one = |first, count| Strided { first, stride: 0, count };
            let to = Target::Packed { to: first_ptr, residual: Some(residual.as_mut_ptr().cast()) };
            let (own, plain, packed) = (Some(own.as_ptr().cast()), one(other.as_ptr().cast(), 1), one(first_ptr, 0));
            let partial = Sum { to, own, plain, packed, bytes, divisor: Some(3), is_final: false };
            let to = Target::Packed { to: second_ptr, residual: None };
            let total = Sum { to, packed: one(first_ptr, 1), is_final: true, ..partial };
            for sum in [partial, total, Sum::decompressing(second_ptr, result.as_mut_ptr().cast(), bytes)] {
                // SAFETY: at most 391 elements of at most 8 bytes, or their four tiles, in separate buffers of 400 words.
                unsafe { codec.add_up(&sum) };
            }
            let is_untouched = |words: &[u64], seed, from| {
                bytemuck::cast_slice::<_, u8>(words)[from..] == bytemuck::cast_slice::<_, u8>(&noise(seed, 400))[from..]
            };
            assert!(is_untouched(&residual, 3, bytes) && is_untouched(&result, 6, bytes));
            assert!(is_untouched(&first, 4, codec.tile.packed_len(bytes)));
            [residual, second, result]
        };
        assert!(levels().all(|level| results(level) == results(IsaLevel::Baseline)), "{dtype} as {compression}");
    }
}

#[test]
fn what_a_fold_prefetches_fits_the_first_level_cache() {
    for sources in 1..=crate::bootstrap::config::MAX_RANKS {
        let distance = isa::fold_prefetch_distance(sources);
        assert!(sources * distance <= 16 << 10, "{sources} sources");
        assert!(distance >= 1024 || sources > 16, "{sources} sources");
        // The longest tile has 128 bytes.
        assert!(distance >= 128 || sources > 128, "{sources} sources");
    }
}

#[test]
fn an_integer_average_is_exact_for_the_largest_job() {
    let ranks = crate::bootstrap::config::MAX_RANKS;
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_float()) {
        // One rank is just below the greatest value, which a sum that rounds would lose.
        let greatest = u64::MAX >> (64 - 8 * dtype.size() + usize::from(dtype.name().starts_with('i')));
        let (values, mut mean) = ([greatest - 1, greatest], 0u64);
        let sources: Vec<_> = (0..ranks).map(|rank| (&raw const values[rank.min(1)]).cast()).collect();
        let reduction = Reduction::new(dtype, ReduceOp::Avg);
        // SAFETY: one element, at the start of each word.
        unsafe { reduction.fold((&raw mut mean).cast(), &sources, dtype.size(), ranks, Stores::Cached) };
        assert_eq!(mean, greatest - 1, "{dtype}");
    }
}

#[test]
fn every_16_bit_float_rounds_as_the_half_crate_does() {
    let (left, right): (Vec<u16>, Vec<u16>) =
        ((0..=u16::MAX).collect(), bytemuck::cast_slice(&noise(4, 1 << 14)).to_vec());
    let f16_sum = |a, b| half::f16::from_f32(half::f16::from_bits(a).to_f32() + half::f16::from_bits(b).to_f32());
    let bf16_sum = |a, b| half::bf16::from_f32(half::bf16::from_bits(a).to_f32() + half::bf16::from_bits(b).to_f32());
    for (level, dtype) in levels().flat_map(|level| [(level, DType::F16), (level, DType::BF16)]) {
        let (mut got, sources) = (vec![0u16; left.len()], [left.as_ptr().cast(), right.as_ptr().cast()]);
        let reduction = Reduction::at_level(dtype, ReduceOp::Sum, level);
        // SAFETY: three separate buffers of equal length.
        unsafe { reduction.fold(got.as_mut_ptr().cast(), &sources, 2 * left.len(), 1, Stores::Cached) };
        for ((&a, &b), &got) in left.iter().zip(&right).zip(&got) {
            let expected = match dtype {
                DType::F16 => Some(f16_sum(a, b)).filter(|sum| !sum.is_nan()).map_or(0x7e00, |sum| sum.to_bits()),
                _ => Some(bf16_sum(a, b)).filter(|sum| !sum.is_nan()).map_or(0x7fc0, |sum| sum.to_bits()),
            };
            assert_eq!(got, expected, "{dtype} {a:04x} + {b:04x}, {level:?}");
        }
    }
}

unsafe fn by_rep_movsb(to: *mut u8, from: *const u8, bytes: usize, _: Stores) {
    // SAFETY: the caller promises what `copy` asks, for two different buffers.
    unsafe { rep_movsb(to, from, bytes) }
}

#[test]
fn copies_are_exact_at_any_alignment() {
    let source: Vec<u8> = bytemuck::cast_slice(&noise(5, 700)).to_vec();
    let ways = [
        Stores::Cached,
        Stores::Streaming,
        #[cfg(feature = "shm")]
        Stores::PrefetchingTarget,
    ];
    for (len, stores) in [0, 1, 63, 64, 200, 2048, 5001].into_iter().flat_map(|len| ways.map(|stores| (len, stores))) {
        // `copy` picks its routine by the processor, so the other two routines are also called directly.
        let copies = [copy, by_own_loop, by_rep_movsb];
        for (to, from, copy) in (0..70).flat_map(|to| copies.map(|copy| (to, to * 7 % 64, copy))) {
            let (mut got, mut expected) = (vec![0; 5200], vec![0; 5200]);
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
            // SAFETY: both ranges were just sliced, so they are inside their buffers.
            unsafe { copy(got.as_mut_ptr().add(to), source.as_ptr().add(from), len, stores) };
            assert!(got == expected, "{len} bytes to {to}, {stores:?}");
        }
    }
}
