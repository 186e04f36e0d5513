//! Adds up plain and compressed floats in one pass, and writes the sum in either form. With a single term, that is
//! compressing or decompressing.

use std::ops::{Add, Div, Mul, Neg, Sub};

use half::{bf16, f16};

use super::isa::{self, Isa, IsaLevel, compiled_for};
use super::number::{Stored, each};
use super::packed::{Bf16Tile, Int8Tile, Packed, ScaledBf16Tile};
use crate::types::compression::{Compression, TILE, TileBytes};
use crate::types::dtype::DType;

/// The kernel for one type and one kind of compression.
#[derive(Clone, Copy)]
pub(crate) struct Codec {
    kernel: unsafe fn(&Sum),
    pub tile: TileBytes,
}

/// `count` buffers that lie `stride` bytes apart.
#[derive(Clone, Copy)]
pub(crate) struct Strided {
    pub first: *const u8,
    pub stride: usize,
    pub count: usize,
}

impl Strided {
    #[inline(always)]
    fn get(self, term: usize) -> *const u8 {
        self.first.wrapping_add(term * self.stride)
    }
}

/// Where a sum goes, and in which form.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Plain(*mut u8),
    /// If there is a `residual`, it is added to the sum first, and then replaced by what the compression has lost.
    Packed {
        to: *mut u8,
        residual: Option<*mut u8>,
    },
}

/// The arguments of [`Codec::add_up`]. The terms are added in the order of the fields.
#[derive(Clone, Copy)]
pub(crate) struct Sum {
    pub to: Target,
    pub own: Option<*const u8>,
    pub plain: Strided,
    pub packed: Strided,
    /// The length of a plain term.
    pub bytes: usize,
    /// The number of ranks, if the result is their average. An average of finite values is finite.
    pub divisor: Option<usize>,
    /// Whether this sum has every rank in it.
    pub is_final: bool,
}

impl Sum {
    /// The sum of one packed term, written to `bytes` plain bytes.
    pub fn decompressing(from: *const u8, to: *mut u8, bytes: usize) -> Self {
        let packed = Strided { first: from, stride: 0, count: 1 };
        let plain = Strided { count: 0, ..packed };
        Self { to: Target::Plain(to), own: None, plain, packed, bytes, divisor: None, is_final: true }
    }
}

impl Codec {
    /// Returns `None` if the compression would not make this type shorter.
    pub fn new(dtype: DType, compression: Compression) -> Option<Self> {
        Self::at_level(dtype, compression, IsaLevel::best())
    }

    /// `level` must be at most [`IsaLevel::best`].
    pub(super) fn at_level(dtype: DType, compression: Compression, level: IsaLevel) -> Option<Self> {
        Some(match (dtype, compression) {
            (DType::F16, Compression::Int8) => Self::of::<f16, Int8Tile<f32>>(level),
            (DType::BF16, Compression::Int8) => Self::of::<bf16, Int8Tile<f32>>(level),
            (DType::F32, Compression::Int8) => Self::of::<f32, Int8Tile<f32>>(level),
            (DType::F64, Compression::Int8) => Self::of::<f64, Int8Tile<f64>>(level),
            (DType::F32, Compression::Bf16) => Self::of::<f32, Bf16Tile>(level),
            (DType::F64, Compression::Bf16) => Self::of::<f64, ScaledBf16Tile>(level),
            _ => return None,
        })
    }

    fn of<T: Float, P: Packed<T::Wide>>(level: IsaLevel) -> Self {
        let kernel = compiled_for!(level, run[T: Float, P: Packed<T::Wide>][T, P](&Sum));
        Self { kernel, tile: TileBytes { plain: size_of::<[T; TILE]>(), packed: size_of::<P>() } }
    }

    /// # Safety
    /// Each plain range must have `sum.bytes` valid bytes, and each packed one as many as those are compressed to. All
    /// must be aligned for the type in which the sum is made, or if plain for their own. A range that is written must be
    /// disjoint from the others, except that a plain target may be `own`.
    #[inline]
    pub unsafe fn add_up(self, sum: &Sum) {
        // SAFETY: the caller's promise, and the kernel's instruction set was detected.
        unsafe { (self.kernel)(sum) }
    }
}

/// The arithmetic of `f32` and `f64`.
trait Real:
    Copy
    + PartialOrd
    + From<f32>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
}
impl Real for f32 {}
impl Real for f64 {}

/// A type of element that can be compressed.
trait Float: Stored<Wide: Real> + Default {
    const LARGEST: Self::Wide;
    /// The least magnitude that becomes an infinity when it is stored.
    const OVERFLOW: f32 = f32::INFINITY;
}

impl Float for f16 {
    const LARGEST: f32 = Self::MAX.to_f32_const();
    const OVERFLOW: f32 = 65520.0;
}

impl Float for bf16 {
    const LARGEST: f32 = Self::MAX.to_f32_const();
    const OVERFLOW: f32 = f32::from_bits(0x7f7f_8000);
}

impl Float for f32 {
    const LARGEST: f32 = Self::MAX;
}

impl Float for f64 {
    const LARGEST: f64 = Self::MAX;
}

#[inline(always)]
unsafe fn run<I: Isa, T: Float, P: Packed<T::Wide>>(sum: &Sum) {
    // The terms of an average are scaled down by a power of two, which is exact. That keeps every partial sum finite,
    // even if compression has rounded all its terms up.
    let weight = sum.divisor.map_or(1.0, |ranks| 0.5 / ranks.next_power_of_two() as f32);
    let divisor = sum.divisor.filter(|_| sum.is_final).map(|ranks| T::Wide::from(ranks as f32 * weight));
    // A result that is too large for its type has to become an infinity before it can spoil the scale of its tile.
    let overflow = T::Wide::from(if sum.is_final { T::OVERFLOW } else { f32::INFINITY });
    let (count, weight, zero) = (sum.bytes / size_of::<T>(), T::Wide::from(weight), T::Wide::from(0.0));
    // A residual is kept at the scale of the inputs, where a 16-bit float has the most room for it.
    let to_residual = divisor.unwrap_or(1.0.into()) / weight;
    for tile in 0..count.div_ceil(TILE) {
        let (at, len) = (tile * TILE, (count - tile * TILE).min(TILE));
        // SAFETY: the elements from `at` to `at + len`, and the packed tile `tile`, are inside the caller's ranges. All
        // terms of a tile are read before it is written. `I` was detected.
        unsafe {
            // Only -0 changes no number that it is added to.
            let mut total = [-zero; TILE];
            if let Some(own) = sum.own {
                isa::prefetch(own.wrapping_add(at * size_of::<T>() + isa::PREFETCH_DISTANCE), size_of::<[T; TILE]>());
                total = each(load::<I, T>(own, at, len), |value| value * weight);
            }
            for term in 0..sum.plain.count {
                add(&mut total, each(load::<I, T>(sum.plain.get(term), at, len), |value| value * weight));
            }
            for term in 0..sum.packed.count {
                add(&mut total, (*sum.packed.get(term).cast::<P>().add(tile)).unpack::<I>());
            }
            if let Target::Packed { residual: Some(residual), .. } = sum.to {
                add(&mut total, each(load::<I, T>(residual, at, len), |value| value * weight));
            }
            if let Some(divisor) = divisor {
                total = each(total, |value| finite_quotient::<T>(value, divisor));
            }
            match sum.to {
                Target::Plain(to) => store::<I, T>(to, at, len, total),
                Target::Packed { to, residual } => {
                    let packed = P::pack::<I>(total, overflow);
                    to.cast::<P>().add(tile).write(packed);
                    if let Some(residual) = residual {
                        add(&mut total, each(packed.unpack::<I>(), |kept| -kept));
                        // An infinity or a NaN has been sent in full, and must not come back in the next call.
                        let lost = each(total, |lost| lost * to_residual);
                        store::<I, T>(
                            residual,
                            at,
                            len,
                            each(lost, |lost| if is_below(lost, T::LARGEST) { lost } else { zero }),
                        );
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn is_below<W: Real>(value: W, magnitude: W) -> bool {
    (value < magnitude) & (-value < magnitude)
}

/// Divides the sum of an average. The true average of finite values fits their type, though the compressed one may not.
#[inline(always)]
fn finite_quotient<T: Float>(sum: T::Wide, divisor: T::Wide) -> T::Wide {
    let limit = if is_below(sum, f32::INFINITY.into()) { T::LARGEST } else { f32::INFINITY.into() };
    let mean = sum / divisor;
    let mean = if mean > limit { limit } else { mean };
    if mean < -limit { -limit } else { mean }
}

#[inline(always)]
fn add<W: Real>(total: &mut [W; TILE], term: [W; TILE]) {
    for lane in 0..TILE {
        total[lane] = total[lane] + term[lane];
    }
}

/// Reads `len` elements from the index `at` on, and fills the rest of the tile with zeros.
#[inline(always)]
unsafe fn load<I: Isa, T: Float>(from: *const u8, at: usize, len: usize) -> [T::Wide; TILE] {
    let (mut from, mut padded) = (from.cast::<T>().wrapping_add(at), std::mem::MaybeUninit::uninit());
    // SAFETY: the caller keeps these elements inside the range, and `I` was detected.
    unsafe {
        if len < TILE {
            let padded = padded.write([T::default(); TILE]).as_mut_ptr();
            padded.copy_from_nonoverlapping(from, len);
            from = padded;
        }
        T::widen::<I, TILE>(from.cast::<[T; TILE]>().read())
    }
}

/// Writes the first `len` elements of a tile, from the index `at` on.
#[inline(always)]
unsafe fn store<I: Isa, T: Float>(to: *mut u8, at: usize, len: usize, values: [T::Wide; TILE]) {
    // SAFETY: the caller keeps these elements inside the range, and `I` was detected.
    unsafe {
        let (to, values) = (to.cast::<T>().add(at), T::narrow::<I, TILE>(values));
        match len {
            TILE => to.cast::<[T; TILE]>().write(values),
            _ => to.copy_from_nonoverlapping(values.as_ptr(), len),
        }
    }
}
