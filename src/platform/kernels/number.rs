//! The arithmetic of reductions, one element at a time.

use half::{bf16, f16};

use super::isa::Isa;
use crate::types::float8::{F8E4M3, F8E5M2};

/// A type that partial results are kept in.
pub(super) trait Accumulator: Copy {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

/// A type that the sum of an average is kept in.
pub(super) trait Dividend: Accumulator {
    fn divided(self, by: u32) -> Self;
}

/// A type that buffers hold.
pub(super) trait Stored: Copy {
    type Wide: Accumulator;

    /// The factor by which an average scales each term to keep the sum finite, and the factor that undoes the scaling.
    const HEADROOM: Option<(Self::Wide, Self::Wide)> = None;

    /// # Safety
    /// `I` must have been detected.
    unsafe fn widen<I: Isa, const N: usize>(values: [Self; N]) -> [Self::Wide; N];

    /// Rounds, and turns every NaN into the same one, so that its bits do not depend on the order of operands.
    ///
    /// # Safety
    /// `I` must have been detected.
    unsafe fn narrow<I: Isa, const N: usize>(values: [Self::Wide; N]) -> [Self; N];
}

/// Works like `array::map`, but is sure to be inlined, and so to be compiled for the caller's instruction set.
#[inline(always)]
pub(super) fn each<T: Copy, U: Copy, const N: usize>(values: [T; N], change: impl Fn(T) -> U) -> [U; N] {
    let mut changed = [change(values[0]); N];
    for lane in 0..N {
        changed[lane] = change(values[lane]);
    }
    changed
}

macro_rules! stored_as_itself {
    ($type:ty, $canonical:expr) => {
        impl Stored for $type {
            type Wide = Self;

            #[inline(always)]
            unsafe fn widen<I: Isa, const N: usize>(values: [Self; N]) -> [Self; N] {
                values
            }

            #[inline(always)]
            unsafe fn narrow<I: Isa, const N: usize>(values: [Self; N]) -> [Self; N] {
                each(values, $canonical)
            }
        }
    };
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        stored_as_itself!($type, |value| value);

        impl Accumulator for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )+};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64, i128);

impl Dividend for i128 {
    #[inline(always)]
    fn divided(self, by: u32) -> Self {
        self / Self::from(by)
    }
}

/// An integer that is added up in a type wide enough for the sum of 65,536 of them, so that their average is exact.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Widened<T>(T);

macro_rules! widened {
    ($($type:ty => $wide:ty),+) => {$(
        impl Stored for Widened<$type> {
            type Wide = $wide;

            #[inline(always)]
            unsafe fn widen<I: Isa, const N: usize>(values: [Self; N]) -> [$wide; N] {
                each(values, |value| value.0.into())
            }

            #[inline(always)]
            unsafe fn narrow<I: Isa, const N: usize>(values: [$wide; N]) -> [Self; N] {
                each(values, |mean| Self(mean as $type))
            }
        }
    )+};
}

// A float that holds the sum exactly also divides it exactly enough to truncate, and unlike an integer it has a vector
// instruction for that.
widened!(i8 => f32, u8 => f32, i16 => f64, u16 => f64, i32 => f64, u32 => f64, i64 => i128, u64 => i128);

macro_rules! floats {
    ($($type:ty => $nan:literal),+) => {$(
        stored_as_itself!($type, |value: Self| if value.is_nan() { Self::from_bits($nan) } else { value });

        impl Accumulator for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }

            // The two picks differ only for a NaN or for zeros of both signs. Or-ing their bits then gives NaN, or -0.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let pick = |a: Self, b: Self| if a < b { a } else { b };
                Self::from_bits(pick(self, other).to_bits() | pick(other, self).to_bits())
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }
        }

        impl Dividend for $type {
            #[inline(always)]
            fn divided(self, by: u32) -> Self {
                self / by as Self
            }
        }
    )+};
}

floats!(f32 => 0x7fc0_0000, f64 => 0x7ff8_0000_0000_0000);

impl Stored for f16 {
    type Wide = f32;

    #[inline(always)]
    unsafe fn widen<I: Isa, const N: usize>(values: [Self; N]) -> [f32; N] {
        // SAFETY: the caller's promise.
        unsafe { I::widen(values) }
    }

    #[inline(always)]
    unsafe fn narrow<I: Isa, const N: usize>(values: [f32; N]) -> [Self; N] {
        // SAFETY: the caller's promise.
        unsafe { I::narrow(f32::narrow::<I, N>(values)) }
    }
}

impl Stored for bf16 {
    type Wide = f32;

    // bf16 has all of f32's range, so even a sum in f32 can overflow. f32's 16 further bits make this scaling exact.
    const HEADROOM: Option<(f32, f32)> = Some((1.0 / 16384.0, 16384.0));

    // Two neighbours are taken as one word, and go to the two halves of the tile. That needs no moves between lanes.
    #[inline(always)]
    unsafe fn widen<I: Isa, const N: usize>(values: [Self; N]) -> [f32; N] {
        let mut wide = [f32::from_bits(u32::from(values[N - 1].to_bits()) << 16); N];
        for lane in 0..N / 2 {
            let word: u32 = bytemuck::cast([values[2 * lane], values[2 * lane + 1]]);
            (wide[lane], wide[N / 2 + lane]) = (f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000));
        }
        wide
    }

    #[inline(always)]
    unsafe fn narrow<I: Isa, const N: usize>(values: [f32; N]) -> [Self; N] {
        // SAFETY: the caller's promise.
        let rounded = each(unsafe { f32::narrow::<I, N>(values) }, |value| {
            let bits = value.to_bits();
            let to_nearest_even = 0x7fff + (bits >> 16 & 1);
            bits.wrapping_add(to_nearest_even)
        });
        let mut narrow = [Self::from_bits((rounded[N - 1] >> 16) as u16); N];
        for lane in 0..N / 2 {
            let word = rounded[lane] >> 16 | rounded[N / 2 + lane] & 0xffff_0000;
            [narrow[2 * lane], narrow[2 * lane + 1]] = bytemuck::cast(word);
        }
        narrow
    }
}

macro_rules! eight_bit_floats {
    ($($type:ty),+) => {$(
        impl Stored for $type {
            type Wide = f32;

            #[inline(always)]
            unsafe fn widen<I: Isa, const N: usize>(values: [Self; N]) -> [f32; N] {
                each(values, Self::to_f32)
            }

            #[inline(always)]
            unsafe fn narrow<I: Isa, const N: usize>(values: [f32; N]) -> [Self; N] {
                // SAFETY: the caller's promise.
                each(unsafe { f32::narrow::<I, N>(values) }, Self::from_f32)
            }
        }
    )+};
}

eight_bit_floats!(F8E4M3, F8E5M2);
