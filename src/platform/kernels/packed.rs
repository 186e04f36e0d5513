//! The formats of a compressed tile. Each keeps an infinity or a NaN at its place, and its finite values finite.

use half::bf16;

use super::isa::Isa;
use super::number::{Stored, each};
use crate::types::compression::TILE;

/// A compressed tile of values of the type `W`, in which they are added up. Any bits are a valid tile.
pub(super) trait Packed<W>: Copy {
    /// A magnitude of `overflow` or more becomes an infinity.
    ///
    /// # Safety
    /// `I` must have been detected.
    unsafe fn pack<I: Isa>(values: [W; TILE], overflow: W) -> Self;

    /// # Safety
    /// `I` must have been detected.
    unsafe fn unpack<I: Isa>(&self) -> [W; TILE];
}

/// The largest magnitude below `overflow`. Floats without a sign are ordered as their bits are, and only integers have
/// a maximum that the compiler vectorises.
macro_rules! largest_below {
    ($float:ty, $values:expr, $overflow:expr) => {{
        let mut largest = 0;
        for lane in 0..TILE {
            let bits = $values[lane].abs().to_bits();
            largest = largest.max(if bits < $overflow.to_bits() { bits } else { 0 });
        }
        <$float>::from_bits(largest)
    }};
}

/// A code from -126 to 126 counts steps of `largest / 126`. The codes ±127 are the infinities, and -128 is NaN.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Int8Tile<W> {
    largest: W,
    codes: [i8; TILE],
}

macro_rules! int8_tile {
    ($($float:ty),+) => {$(
        impl Packed<$float> for Int8Tile<$float> {
            #[inline(always)]
            unsafe fn pack<I: Isa>(values: [$float; TILE], overflow: $float) -> Self {
                // Adding this rounds to an integer, and leaves that in the lowest bits.
                const ROUNDER: $float = 1.5 / <$float>::EPSILON;
                let largest = largest_below!($float, values, overflow);
                // The reciprocal of a tiny number would overflow, so a tile of those is first scaled up, exactly.
                let boost = if largest < 1e-20 { (1u128 << 64) as $float } else { 1.0 };
                let steps_in_one = if largest == 0.0 { 0.0 } else { 126.0 / (largest * boost) };
                let codes = each(values, |value| {
                    let special = if value > 0.0 { 127.0 } else if value < 0.0 { -127.0 } else { -128.0 };
                    let steps = if value.abs() < overflow { value * boost * steps_in_one } else { special };
                    (steps + ROUNDER).to_bits() as i8
                });
                Self { largest, codes }
            }

            #[inline(always)]
            unsafe fn unpack<I: Isa>(&self) -> [$float; TILE] {
                // The product with 126 is then exactly 1, so the largest value comes back as it was.
                const STEP: $float = 1.0 / 126.0;
                const _: () = assert!(126.0 * STEP == 1.0);
                let largest = self.largest;
                each(self.codes, |code| {
                    let steps = <$float>::from(code);
                    let special = if steps < -127.0 { <$float>::NAN } else { <$float>::INFINITY };
                    steps * STEP * if steps.abs() < 127.0 { largest } else { special }
                })
            }
        }
    )+};
}

int8_tile!(f32, f64);

/// Rounding a float just below its type's largest would give an infinity, so its magnitude is first cut to `limit`.
macro_rules! limited {
    ($value:expr, $limit:expr, $overflow:expr) => {
        if $value.abs() > $limit && $value.abs() < $overflow { $limit.copysign($value) } else { $value }
    };
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Bf16Tile([bf16; TILE]);

impl Packed<f32> for Bf16Tile {
    #[inline(always)]
    unsafe fn pack<I: Isa>(values: [f32; TILE], overflow: f32) -> Self {
        const LIMIT: f32 = bf16::MAX.to_f32_const();
        // SAFETY: the caller's promise.
        Self(unsafe { bf16::narrow::<I, TILE>(each(values, |value| limited!(value, LIMIT, overflow))) })
    }

    #[inline(always)]
    unsafe fn unpack<I: Isa>(&self) -> [f32; TILE] {
        // SAFETY: the caller's promise.
        unsafe { bf16::widen::<I, TILE>(self.0) }
    }
}

/// An `f64` may lie far outside the range of a `bf16`, so the values are divided by a power of two near the largest.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ScaledBf16Tile {
    scale: f64,
    scaled: Bf16Tile,
}

impl Packed<f64> for ScaledBf16Tile {
    #[inline(always)]
    unsafe fn pack<I: Isa>(values: [f64; TILE], overflow: f64) -> Self {
        /// The largest `f64` that has only the 8 significant bits of a `bf16`.
        const LIMIT: f64 = f64::from_bits(f64::MAX.to_bits() >> 45 << 45);
        let exponent = largest_below!(f64, values, overflow).to_bits() & f64::INFINITY.to_bits();
        let scale = f64::from_bits(exponent).max(f64::MIN_POSITIVE);
        let reciprocal = 1.0 / scale;
        let scaled = each(values, |value| (limited!(value, LIMIT, overflow) * reciprocal) as f32);
        // SAFETY: the caller's promise.
        Self { scale, scaled: unsafe { Bf16Tile::pack::<I>(scaled, f32::INFINITY) } }
    }

    #[inline(always)]
    unsafe fn unpack<I: Isa>(&self) -> [f64; TILE] {
        let scale = self.scale;
        // SAFETY: the caller's promise.
        each(unsafe { self.scaled.unpack::<I>() }, |scaled| f64::from(scaled) * scale)
    }
}
