//! Inputs whose results are exact in every type, in whatever order the ranks are combined.

use std::ops::Range;

use anyccl::{Element, ReduceOp, bf16, f16};

/// The values repeat after this many elements. It is prime, so that misplaced blocks and segments show.
const PERIOD: usize = 1021;

pub trait Number: Element + PartialEq {
    /// Converts a value. For integers it is truncated, as the library's average is.
    fn from_f64(value: f64) -> Self;
}

macro_rules! numbers {
    ($($type:ty),+; $($half:ty),+) => {
        $(impl Number for $type {
            fn from_f64(value: f64) -> Self {
                value as Self
            }
        })+
        $(impl Number for $half {
            fn from_f64(value: f64) -> Self {
                <$half>::from_f64(value)
            }
        })+
    };
}
numbers!(i8, u8, i16, u16, i32, u32, i64, u64, f32, f64; f16, bf16);

/// A value that no input or result has. Outputs are filled with it, so that an element which is never written shows.
pub const POISON: f64 = 127.0;

/// Generates every rank's input, and the results to expect.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub ranks: usize,
    pub reduction: Option<ReduceOp>,
    /// This differs between checks, so that an earlier result left in a buffer does not pass.
    pub salt: usize,
}

impl Pattern {
    fn value(self, rank: usize, index: usize) -> u64 {
        let hash = ((rank * PERIOD + index + self.salt * 7919 + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = (hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40;
        // At most four ranks count towards a sum or a product, which keeps it within what bf16 and i8 hold.
        let counts = (rank + index) % self.ranks < 4;
        match self.reduction {
            Some(ReduceOp::Sum | ReduceOp::Avg) => u64::from(counts) * (1 + hash % 16),
            Some(ReduceOp::Prod) => 1 + u64::from(counts) * (hash % 3),
            _ => hash % 64,
        }
    }

    /// One period of a rank's input.
    pub fn input<T: Number>(self, rank: usize) -> Vec<T> {
        (0..PERIOD).map(|index| T::from_f64(self.value(rank, index) as f64)).collect()
    }

    /// One period of the reduction of the inputs of the ranks in `sources`.
    pub fn reduced<T: Number>(self, op: ReduceOp, sources: Range<usize>) -> Vec<T> {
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
        let total = |index| sources.clone().map(|rank| self.value(rank, index)).reduce(combine).unwrap_or(0);
        (0..PERIOD).map(|index| T::from_f64(total(index) as f64 / divisor)).collect()
    }
}

pub fn fill<T: Copy>(buffer: &mut [T], period: &[T]) {
    buffer.chunks_mut(period.len()).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
}

/// Counts the elements that differ from the pattern taken from index `start` on.
pub fn count_wrong<T: Number>(buffer: &[T], mut period: Vec<T>, start: usize) -> u64 {
    let length = period.len();
    period.rotate_left(start % length);
    buffer.chunks(length).map(|chunk| chunk.iter().zip(&period).filter(|(got, want)| got != want).count() as u64).sum()
}
