//! The two 8-bit floats of the Open Compute Project, which Rust lacks.
//!
//! The conversions have no branches that depend on the value, so that the loops of the reductions are vectorised.

use std::cmp::Ordering;
use std::fmt;

const SIGN: u32 = 0x80;
const NAN: u32 = 0x7f;
const F32_MANTISSA: u32 = f32::MANTISSA_DIGITS - 1;
const F32_BIAS: u32 = 127;

/// How the seven bits after the sign are used.
struct Encoding {
    mantissa: u32,
    bias: u32,
    /// The bits of the largest finite value.
    largest: u32,
    /// Whether the bits after `largest` are an infinity. All later ones are NaN.
    has_infinity: bool,
}

impl Encoding {
    /// The value of the last bit of a subnormal, multiplied by 2 to the power `shift`.
    #[inline(always)]
    fn step(&self, shift: u32) -> f32 {
        f32::from_bits((F32_BIAS + 1 + shift - self.bias - self.mantissa) << F32_MANTISSA)
    }

    /// What has to be added to our exponent, in its place, to give that of an `f32`.
    #[inline(always)]
    fn bias_gap(&self) -> u32 {
        (F32_BIAS - self.bias) << self.mantissa
    }

    #[inline(always)]
    fn widen(&self, bits: u32) -> f32 {
        let magnitude = bits & !SIGN;
        let normal = f32::from_bits((magnitude + self.bias_gap()) << (F32_MANTISSA - self.mantissa));
        let finite = if magnitude >> self.mantissa == 0 { magnitude as i32 as f32 * self.step(0) } else { normal };
        let special = if self.has_infinity && magnitude == self.largest + 1 { f32::INFINITY } else { f32::NAN };
        f32::from_bits(if magnitude > self.largest { special } else { finite }.to_bits() | (bits & SIGN) << 24)
    }

    #[inline(always)]
    fn narrow(&self, value: f32) -> u32 {
        let (magnitude, dropped) = (value.abs(), F32_MANTISSA - self.mantissa);
        let to_nearest_even = (1 << (dropped - 1)) - 1 + (magnitude.to_bits() >> dropped & 1);
        let normal = ((magnitude.to_bits() + to_nearest_even) >> dropped).wrapping_sub(self.bias_gap());
        // The last bit of this number is worth one step, so the addition does the rounding.
        let anchor = self.step(F32_MANTISSA);
        let subnormal = (magnitude + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let rounded = if magnitude < self.step(self.mantissa) { subnormal } else { normal };
        let limited = rounded.min(self.largest + u32::from(self.has_infinity));
        (if value.is_nan() { NAN } else { limited }) | value.to_bits() >> 24 & SIGN
    }
}

macro_rules! float8 {
    ($(#[$doc:meta])+ $name:ident = $encoding:expr) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            const ENCODING: Encoding = $encoding;

            /// The number with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The number's bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to the nearest number, or in a tie to the even one.
            #[inline(always)]
            pub fn from_f32(value: f32) -> Self {
                Self(Self::ENCODING.narrow(value) as u8)
            }

            /// The same number, exactly.
            #[inline(always)]
            pub fn to_f32(self) -> f32 {
                Self::ENCODING.widen(self.0.into())
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

float8! {
    /// A float with 4 bits of exponent and 3 of mantissa, which torch calls `float8_e4m3fn`. It has no infinity, so
    /// anything beyond ±448 rounds to ±448.
    F8E4M3 = Encoding { mantissa: 3, bias: 7, largest: 0x7e, has_infinity: false }
}

float8! {
    /// A float with 5 bits of exponent and 2 of mantissa, which torch calls `float8_e5m2`. Its largest finite value is
    /// 57,344.
    F8E5M2 = Encoding { mantissa: 2, bias: 15, largest: 0x7b, has_infinity: true }
}
