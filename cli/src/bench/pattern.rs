//! Inputs whose results are exact in every type, in whatever order the ranks are combined. For a call that may
//! be compressed, inputs that are normally distributed.

use std::ops::Range;

use anyccl::{Element, F8E4M3, F8E5M2, ReduceOp, bf16, f16};

/// The values repeat after this many elements. It is prime, so that misplaced blocks and segments show.
const PERIOD: usize = 1021;

pub trait Number: Element + PartialEq {
    /// Converts a value. For integers it is truncated, as the library's average is.
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty),+; $($narrow:ty),+) => {
        $(impl Number for $type {
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            fn to_f64(self) -> f64 {
                self as f64
            }
        })+
        $(impl Number for $narrow {
            fn from_f64(value: f64) -> Self {
                Self::from_f32(value as f32)
            }

            fn to_f64(self) -> f64 {
                self.to_f32().into()
            }
        })+
    };
}
numbers!(i8, u8, i16, u16, i32, u32, i64, u64, f32, f64; f16, bf16, F8E4M3, F8E5M2);

/// A value that no input or result has. Outputs are filled with it, so that an element which is never written shows.
pub const POISON: f64 = 127.0;

/// Generates every rank's input, and the results to expect.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub ranks: usize,
    pub reduction: Option<ReduceOp>,
    /// This differs between checks, so that an earlier result left in a buffer does not pass.
    pub salt: usize,
    /// Whether the call may be compressed.
    pub is_lossy: bool,
}

impl Pattern {
    /// 24 pseudo-random bits. `draw` tells several apart that are for the same element.
    fn random(self, rank: usize, index: usize, draw: u64) -> u64 {
        let seed = (rank * PERIOD + index + self.salt * 7919 + 1) as u64 + (draw << 32);
        let hash = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40
    }

    /// A normally distributed value, by the Box-Muller transform.
    fn normal(self, rank: usize, index: usize) -> f64 {
        let [radius, angle] = [0, 1].map(|draw| (self.random(rank, index, draw) + 1) as f64 / f64::from(1 << 24));
        (-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * angle).cos()
    }

    fn value<T: Number>(self, rank: usize, index: usize) -> u64 {
        // At most four ranks count towards a sum or a product, which keeps it within what every type holds.
        let (hash, counts) = (self.random(rank, index, 0), (rank + index) % self.ranks < 4);
        let is_float8 = T::DTYPE.is_float() && T::DTYPE.size() == 1;
        let (terms, factors, others) = if is_float8 { (2, 2, 8) } else { (16, 3, 64) };
        match self.reduction {
            Some(ReduceOp::Sum | ReduceOp::Avg) => u64::from(counts) * (1 + hash % terms),
            Some(ReduceOp::Prod) => 1 + u64::from(counts) * (hash % factors),
            _ => hash % others,
        }
    }

    /// One period of a rank's input.
    pub fn input<T: Number>(self, rank: usize) -> Vec<T> {
        let value = |index| if self.is_lossy { self.normal(rank, index) } else { self.value::<T>(rank, index) as f64 };
        (0..PERIOD).map(|index| T::from_f64(value(index))).collect()
    }

    /// Compares a result with what the ranks in `sources` have given, from the index `start` on.
    pub fn compare<T: Number>(self, result: &[T], sources: Range<usize>, start: usize) -> Accuracy {
        match self.reduction {
            _ if self.is_lossy => self.compare_lossy(result, sources, start),
            Some(op) => Accuracy::exact(result, self.reduced(op, sources), start),
            None => Accuracy::exact(result, self.input(sources.start), start),
        }
    }

    fn compare_lossy<T: Number>(self, result: &[T], sources: Range<usize>, start: usize) -> Accuracy {
        let divisor = if self.reduction == Some(ReduceOp::Avg) { sources.len() as f64 } else { 1.0 };
        let (mut expected, mut largest) = (vec![0.0; PERIOD], 0.0);
        for input in sources.map(|rank| self.input::<T>(rank)) {
            expected.iter_mut().zip(&input).for_each(|(total, value)| *total += value.to_f64() / divisor);
            largest += input.iter().map(|value| value.to_f64().abs() / divisor).fold(0.0, f64::max);
        }
        // This is the bound of int8, which is the larger one, with room for rounding the result to a bf16.
        let tolerance = largest * (1.0 / 124.0 + 1.0 / 256.0);
        let compare = |(got, want): (&T, &f64)| {
            let error = (got.to_f64() - want).abs();
            Accuracy { wrong: u64::from(error.is_nan() || error > tolerance), squares: [error * error, want * want] }
        };
        result.iter().zip(expected.iter().cycle().skip(start % PERIOD)).map(compare).sum()
    }

    /// One period of the reduction of the inputs of the ranks in `sources`.
    fn reduced<T: Number>(self, op: ReduceOp, sources: Range<usize>) -> Vec<T> {
        let combine: fn(u64, u64) -> u64 = match op {
            ReduceOp::Sum | ReduceOp::Avg => |a, b| a + b,
            ReduceOp::Prod => |a, b| a * b,
            ReduceOp::Min => u64::min,
            ReduceOp::Max => u64::max,
            ReduceOp::BitAnd => |a, b| a & b,
            ReduceOp::BitOr => |a, b| a | b,
            ReduceOp::BitXor => |a, b| a ^ b,
            other => unreachable!("the benchmark has no expected result for {other}"),
        };
        let divisor = if op == ReduceOp::Avg { sources.len() as f64 } else { 1.0 };
        let total = |index| sources.clone().map(|rank| self.value::<T>(rank, index)).reduce(combine).unwrap_or(0);
        (0..PERIOD).map(|index| T::from_f64(total(index) as f64 / divisor)).collect()
    }
}

pub fn fill<T: Copy>(buffer: &mut [T], period: &[T]) {
    buffer.chunks_mut(period.len()).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
}

/// How near a result is to what was expected.
#[derive(Clone, Copy, Default)]
pub struct Accuracy {
    pub wrong: u64,
    /// For a lossy call, the sums of the squares of the errors and of the expected values.
    pub squares: [f64; 2],
}

impl Accuracy {
    /// Counts the elements that differ from the pattern taken from index `start` on.
    pub fn exact<T: Number>(buffer: &[T], mut period: Vec<T>, start: usize) -> Self {
        let length = period.len();
        period.rotate_left(start % length);
        let wrong = |chunk: &[T]| chunk.iter().zip(&period).filter(|(got, want)| got != want).count() as u64;
        Self { wrong: buffer.chunks(length).map(wrong).sum(), ..Self::default() }
    }
}

impl std::iter::Sum for Accuracy {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |total, part| Self {
            wrong: total.wrong + part.wrong,
            squares: [0, 1].map(|which| total.squares[which] + part.squares[which]),
        })
    }
}
