//! Folds any number of buffers into one, in order, rounding once.

use half::{bf16, f16};

use super::copy::Stores;
use super::isa::{self, Isa, IsaLevel, LINE, compiled_for};
use super::number::{Accumulator, Dividend, Stored, Widened, each};
use crate::types::dtype::{DType, ReduceOp};
use crate::types::float8::{F8E4M3, F8E5M2};

/// The kernel for one type and operation.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    kernel: Kernel,
    element_size: usize,
}

/// Room for the sources of a fold, kept between calls so that none allocates.
pub(crate) struct Sources(Vec<*const u8>);

// SAFETY: the pointers are used only in the call that filled them in.
unsafe impl Send for Sources {}

impl Sources {
    pub fn new(ranks: usize) -> Self {
        Self(vec![std::ptr::null(); ranks])
    }

    /// A list with an entry for each of `ranks` ranks. The caller has to fill in every entry that it uses.
    #[inline]
    pub fn list(&mut self, ranks: usize) -> &mut [*const u8] {
        &mut self.0[..ranks]
    }
}

/// The sources of a fold, when all but one lie `stride` bytes apart. Unlike a list, this can be handed to a GPU.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// The one source that lies elsewhere, which is term number `own_position`.
    pub own: *const u8,
    pub own_position: usize,
    /// Any other term `n` is at `others + n * stride`.
    pub others: *const u8,
    pub stride: usize,
    pub count: usize,
}

impl Terms {
    #[inline]
    pub fn pair(left: *const u8, right: *const u8) -> Self {
        Self { own: left, own_position: 0, others: right, stride: 0, count: 2 }
    }

    #[inline]
    pub fn get(&self, term: usize) -> *const u8 {
        if term == self.own_position { self.own } else { self.others.wrapping_add(term * self.stride) }
    }
}

type Kernel = unsafe fn(&FoldArgs<'_>);

struct FoldArgs<'a> {
    to: *mut u8,
    sources: &'a [*const u8],
    count: usize,
    divisor: u32,
    stores: Stores,
}

impl Reduction {
    /// Picks the kernel for this processor. A bitwise operation on floats, which validation refuses, would act on their
    /// bits.
    #[inline]
    pub fn new(dtype: DType, op: ReduceOp) -> Self {
        Self::at_level(dtype, op, IsaLevel::best())
    }

    /// `level` must be at most [`IsaLevel::best`].
    pub(super) fn at_level(dtype: DType, op: ReduceOp, level: IsaLevel) -> Self {
        // The numbers of elements in a tile are chosen so that the partial results fill four AVX2 registers, except
        // that a tile is at least a cache line.
        macro_rules! by_type {
            ($operator:ty, $i8:ty, $i16:ty, $i32:ty, $i64:ty) => {
                match dtype {
                    DType::I8 => kernel::<$i8, $operator, 128>(level),
                    DType::U8 => kernel::<u8, $operator, 128>(level),
                    DType::I16 => kernel::<$i16, $operator, 64>(level),
                    DType::U16 => kernel::<u16, $operator, 64>(level),
                    DType::I32 => kernel::<$i32, $operator, 32>(level),
                    DType::U32 => kernel::<u32, $operator, 32>(level),
                    DType::I64 => kernel::<$i64, $operator, 16>(level),
                    DType::U64 => kernel::<u64, $operator, 16>(level),
                    DType::F16 => kernel::<f16, $operator, 32>(level),
                    DType::BF16 => kernel::<bf16, $operator, 32>(level),
                    DType::F32 => kernel::<f32, $operator, 32>(level),
                    DType::F64 => kernel::<f64, $operator, 16>(level),
                    DType::F8E4M3 => kernel::<F8E4M3, $operator, 64>(level),
                    DType::F8E5M2 => kernel::<F8E5M2, $operator, 64>(level),
                }
            };
        }
        let (kernel, element_size) = match op {
            // Wrapping sums and products are the same bits with or without a sign.
            ReduceOp::Sum => (by_type!(Sum, u8, u16, u32, u64), dtype.size()),
            ReduceOp::Prod => (by_type!(Product, u8, u16, u32, u64), dtype.size()),
            ReduceOp::Min => (by_type!(Least, i8, i16, i32, i64), dtype.size()),
            ReduceOp::Max => (by_type!(Greatest, i8, i16, i32, i64), dtype.size()),
            ReduceOp::Avg => (average(dtype, level), dtype.size()),
            ReduceOp::BitAnd => (kernel::<u8, And, 128>(level), 1),
            ReduceOp::BitOr => (kernel::<u8, Or, 128>(level), 1),
            ReduceOp::BitXor => (kernel::<u8, Xor, 128>(level), 1),
        };
        Self { kernel, element_size }
    }

    /// Folds `bytes` bytes of each source, first to last, into `to`. An average divides by `divisor`, which is the
    /// number of ranks for a final result and 1 for a partial one. An average of integers cannot be partial, since
    /// their type has no room for the sum.
    ///
    /// # Safety
    /// All ranges must be valid and aligned for the type. Each source must be the same as `to` or disjoint from it.
    #[inline]
    pub unsafe fn fold(self, to: *mut u8, sources: &[*const u8], bytes: usize, divisor: usize, stores: Stores) {
        #[cfg(test)]
        sources.iter().for_each(|&source| super::reads::note(source, bytes));
        let count = bytes >> self.element_size.trailing_zeros();
        // SAFETY: the caller's promise, and the kernel's instruction set was detected.
        unsafe { (self.kernel)(&FoldArgs { to, sources, count, divisor: divisor as u32, stores }) }
    }
}

/// A reduction operator, on partial results of type `A`.
trait Operator<A> {
    const AVERAGES: bool = false;
    fn combine(left: A, right: A) -> A;

    #[inline(always)]
    fn finish(total: A, _divisor: u32) -> A {
        total
    }
}

macro_rules! operators {
    ($($name:ident $(<$generic:ident>)? for $type:ty: $combine:expr;)+) => {$(
        struct $name;

        impl$(<$generic: Accumulator>)? Operator<$type> for $name {
            #[inline(always)]
            fn combine(left: $type, right: $type) -> $type {
                $combine(left, right)
            }
        }
    )+};
}

operators! {
    Sum<A> for A: A::sum;
    Product<A> for A: A::product;
    Least<A> for A: A::least;
    Greatest<A> for A: A::greatest;
    And for u8: std::ops::BitAnd::bitand;
    Or for u8: std::ops::BitOr::bitor;
    Xor for u8: std::ops::BitXor::bitxor;
}

struct Average;

impl<A: Dividend> Operator<A> for Average {
    const AVERAGES: bool = true;

    #[inline(always)]
    fn combine(left: A, right: A) -> A {
        left.sum(right)
    }

    #[inline(always)]
    fn finish(total: A, divisor: u32) -> A {
        total.divided(divisor)
    }
}

/// The kernel for an average. A tile of integers is only one cache line, the least that can be streamed, since their
/// partial results are wider than they are.
fn average(dtype: DType, level: IsaLevel) -> Kernel {
    match dtype {
        DType::I8 => kernel::<Widened<i8>, Average, 64>(level),
        DType::U8 => kernel::<Widened<u8>, Average, 64>(level),
        DType::I16 => kernel::<Widened<i16>, Average, 32>(level),
        DType::U16 => kernel::<Widened<u16>, Average, 32>(level),
        DType::I32 => kernel::<Widened<i32>, Average, 16>(level),
        DType::U32 => kernel::<Widened<u32>, Average, 16>(level),
        DType::I64 => kernel::<Widened<i64>, Average, 8>(level),
        DType::U64 => kernel::<Widened<u64>, Average, 8>(level),
        DType::F16 => kernel::<f16, Average, 32>(level),
        DType::BF16 => kernel::<bf16, Average, 32>(level),
        DType::F32 => kernel::<f32, Average, 32>(level),
        DType::F64 => kernel::<f64, Average, 16>(level),
        DType::F8E4M3 => kernel::<F8E4M3, Average, 64>(level),
        DType::F8E5M2 => kernel::<F8E5M2, Average, 64>(level),
    }
}

/// The kernel that folds tiles of `N` elements, compiled for the instruction set `level`.
fn kernel<T: Stored, R: Operator<T::Wide>, const N: usize>(level: IsaLevel) -> Kernel {
    compiled_for!(level, run[T: Stored, R: Operator<T::Wide>, const N: usize][T, R, N](&FoldArgs<'_>))
}

const SHORT_TILE: usize = 8;
/// From this many bytes, stores that straddle two lines cost more than single elements at the start do.
const ALIGN_FROM: usize = 4096;

/// Folds whole tiles of `N` elements and then short tiles, with single elements at both ends.
#[inline(always)]
unsafe fn run<I: Isa, T: Stored, R: Operator<T::Wide>, const N: usize>(args: &FoldArgs<'_>) {
    let &FoldArgs { to, sources, count, divisor, stores } = args;
    let Some((&first, rest)) = sources.split_first() else { return };
    let (to, streaming) = (to.cast::<T>(), stores == Stores::Streaming);
    let head = if streaming || count * size_of::<T>() >= ALIGN_FROM {
        (to.addr().wrapping_neg() % LINE / size_of::<T>()).min(count)
    } else {
        0
    };
    let tail = head + (count - head) / N * N;
    let prefetch =
        |start: usize, bytes| sources.iter().for_each(|source| isa::prefetch(source.wrapping_add(start), bytes));
    let (bytes, mut ahead) = (count * size_of::<T>(), isa::PREFETCH_DISTANCE);
    if bytes > ahead {
        ahead = isa::fold_prefetch_distance(sources.len());
        prefetch(isa::PREFETCH_DISTANCE, ahead.min(bytes).saturating_sub(isa::PREFETCH_DISTANCE));
    }
    // SAFETY: every index is below `count`. A tile is read in full before it is written, so `to` may be a source.
    // When streaming, tiles start on a line of `to` and are whole lines long.
    unsafe {
        for at in (head..tail).step_by(N) {
            if (tail - at) * size_of::<T>() > ahead {
                prefetch(at * size_of::<T>() + ahead, size_of::<[T; N]>());
            }
            let tile = fold_tile::<I, T, R, N>(first, rest, at, divisor);
            if streaming {
                for offset in (0..size_of::<[T; N]>()).step_by(LINE) {
                    I::stream_line(to.add(at).cast::<u8>().add(offset), tile.as_ptr().cast::<u8>().add(offset));
                }
            } else {
                to.add(at).cast::<[T; N]>().write(tile);
            }
        }
        let singles = tail + (count - tail) / SHORT_TILE * SHORT_TILE;
        for at in (tail..singles).step_by(SHORT_TILE) {
            to.add(at).cast::<[T; SHORT_TILE]>().write(fold_tile::<I, T, R, SHORT_TILE>(first, rest, at, divisor));
        }
        for at in (0..head).chain(singles..count) {
            to.add(at).write(fold_tile::<I, T, R, 1>(first, rest, at, divisor)[0]);
        }
    }
    if streaming {
        isa::finish_streaming();
    }
}

#[inline(always)]
unsafe fn fold_tile<I: Isa, T: Stored, R: Operator<T::Wide>, const N: usize>(
    first: *const u8,
    rest: &[*const u8],
    at: usize,
    divisor: u32,
) -> [T; N] {
    // SAFETY: `run` keeps the tile inside every source.
    let mut total = unsafe { load::<I, T, R, N>(first, at) };
    for &source in rest {
        // SAFETY: `run` keeps the tile inside every source.
        let next = unsafe { load::<I, T, R, N>(source, at) };
        for lane in 0..N {
            total[lane] = R::combine(total[lane], next[lane]);
        }
    }
    if R::AVERAGES {
        total = each(total, |sum| R::finish(sum, divisor));
        if let Some((_, restore)) = T::HEADROOM {
            total = each(total, |mean| mean.product(restore));
        }
    }
    // SAFETY: `I` was detected.
    unsafe { T::narrow::<I, N>(total) }
}

#[inline(always)]
unsafe fn load<I: Isa, T: Stored, R: Operator<T::Wide>, const N: usize>(source: *const u8, at: usize) -> [T::Wide; N] {
    // SAFETY: the caller keeps the tile inside the source, and `I` was detected.
    let values = unsafe { T::widen::<I, N>(source.cast::<T>().add(at).cast::<[T; N]>().read()) };
    match T::HEADROOM {
        Some((shrink, _)) if R::AVERAGES => each(values, |value| value.product(shrink)),
        _ => values,
    }
}
