//! The operations that differ between instruction sets. The compiler vectorises the rest of the kernels from one
//! source.

#[cfg(target_arch = "aarch64")]
use std::arch::{
    aarch64::{float32x4_t, uint16x4_t},
    asm,
};
use std::sync::LazyLock;

use half::f16;
#[cfg(not(target_arch = "aarch64"))]
use half::slice::HalfFloatSliceExt;

use super::processor::Preferences;

/// Bytes in a cache line, and the unit of streaming stores.
pub(super) const LINE: usize = 64;

/// The instruction sets that the kernels are compiled for, from the oldest to the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum IsaLevel {
    /// SSE2 on x86-64, NEON on AArch64.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl IsaLevel {
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<IsaLevel> = LazyLock::new(IsaLevel::detect);
        *BEST
    }

    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            let wide = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq");
            return if wide && is_x86_feature_detected!("avx512vl") { Self::Avx512 } else { Self::Avx2 };
        }
        Self::Baseline
    }
}

/// Returns the unsafe function `$run`, compiled for the instruction set `$level`. Its first generic parameter is the
/// [`Isa`]. The first brackets declare the others, and the second name them.
macro_rules! compiled_for {
    ($level:expr, $run:ident [$($declared:tt)+] [$($named:tt)+] ($arguments:ty)) => {
        match $level {
            IsaLevel::Baseline => compiled_for!(@ Baseline, $run [$($declared)+] [$($named)+] ($arguments)),
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx2 => compiled_for!(@ Avx "avx2,f16c", $run [$($declared)+] [$($named)+] ($arguments)),
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx512 => compiled_for!(
                @ Avx512 "avx2,f16c,avx512bw,avx512dq,avx512vl", $run [$($declared)+] [$($named)+] ($arguments)
            ),
        }
    };
    (@ $isa:ident $($features:literal)?, $run:ident [$($declared:tt)+] [$($named:tt)+] ($arguments:ty)) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn compiled<$($declared)+>(arguments: $arguments) {
            // SAFETY: the caller promises what `$run` requires, and this instruction set was detected.
            unsafe { $run::<$crate::platform::kernels::isa::$isa, $($named)+>(arguments) }
        }
        compiled::<$($named)+> as unsafe fn($arguments)
    }};
}
pub(super) use compiled_for;

/// The operations of one instruction set. Every method is unsafe because the caller has to have detected that set.
pub(super) trait Isa {
    unsafe fn widen<const N: usize>(halves: [f16; N]) -> [f32; N];
    unsafe fn narrow<const N: usize>(floats: [f32; N]) -> [f16; N];
    /// Copies one line past the cache. `to` must be aligned to a line.
    unsafe fn stream_line(to: *mut u8, from: *const u8);

    /// Copies whole lines. `to` must be aligned to a line.
    #[inline(always)]
    unsafe fn copy_lines(to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: both ranges are valid.
        unsafe { to.copy_from_nonoverlapping(from, bytes) }
    }
}

pub(super) struct Baseline;

/// Converts `LANES` elements at a time. The last vector is padded with zeros.
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
#[inline(always)]
fn by_lanes<From: Copy + Default, To: Copy + Default, const N: usize, const LANES: usize>(
    values: [From; N],
    convert: impl Fn([From; LANES]) -> [To; LANES],
) -> [To; N] {
    let mut converted = [To::default(); N];
    for (to, from) in converted.chunks_mut(LANES).zip(values.chunks(LANES)) {
        let mut lanes = [From::default(); LANES];
        lanes[..from.len()].copy_from_slice(from);
        to.copy_from_slice(&convert(lanes)[..from.len()]);
    }
    converted
}

impl Isa for Baseline {
    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    unsafe fn widen<const N: usize>(halves: [f16; N]) -> [f32; N] {
        by_lanes(halves, |lanes: [f16; 4]| {
            let (narrow, wide): (uint16x4_t, float32x4_t);
            narrow = bytemuck::cast(lanes);
            // SAFETY: every AArch64 has this instruction, and it touches only the two registers.
            unsafe {
                asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack))
            };
            bytemuck::cast(wide)
        })
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    unsafe fn narrow<const N: usize>(floats: [f32; N]) -> [f16; N] {
        by_lanes(floats, |lanes: [f32; 4]| {
            let (narrow, wide): (uint16x4_t, float32x4_t);
            wide = bytemuck::cast(lanes);
            // SAFETY: every AArch64 has this instruction, and it touches only the two registers.
            unsafe {
                asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) wide, options(pure, nomem, nostack))
            };
            bytemuck::cast(narrow)
        })
    }

    #[cfg(not(target_arch = "aarch64"))]
    #[inline(always)]
    unsafe fn widen<const N: usize>(halves: [f16; N]) -> [f32; N] {
        let mut floats = [0.0; N];
        halves.convert_to_f32_slice(&mut floats);
        floats
    }

    #[cfg(not(target_arch = "aarch64"))]
    #[inline(always)]
    unsafe fn narrow<const N: usize>(floats: [f32; N]) -> [f16; N] {
        let mut halves = [f16::ZERO; N];
        halves.convert_from_f32_slice(&floats);
        halves
    }

    #[inline(always)]
    unsafe fn stream_line(to: *mut u8, from: *const u8) {
        #[cfg(target_arch = "x86_64")]
        for at in (0..LINE).step_by(16) {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
            // SAFETY: both lines are valid, `to` is aligned, and every x86-64 has SSE2.
            unsafe { _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast())) };
        }
        #[cfg(not(target_arch = "x86_64"))]
        // SAFETY: both lines are valid. Arm cores bypass the cache by themselves when they see whole lines written.
        unsafe {
            to.copy_from_nonoverlapping(from, LINE)
        };
    }
}

/// Copies with x86's instruction `rep movsb`, or with the C library on other processors.
///
/// # Safety
/// Both ranges must be valid, and disjoint.
#[inline(always)]
pub(super) unsafe fn rep_movsb(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's promise. The direction flag is clear on entry, and later stores are ordered after these.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rep movsb",
            inout("rdi") to => _,
            inout("rsi") from => _,
            inout("rcx") bytes => _,
            options(nostack, preserves_flags)
        );
        #[cfg(not(target_arch = "x86_64"))]
        to.copy_from_nonoverlapping(from, bytes);
    }
}

/// Orders streaming stores before whatever follows, which a release store alone does not.
#[inline(always)]
pub(super) fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// The least distance, in bytes, at which a fold prefetches a few sources, and the distance at which a copy prefetches
/// its target. A copy within one core is faster left to the processor's own prefetcher.
pub(super) const PREFETCH_DISTANCE: usize = 1024;

/// The furthest that any kernel prefetches ahead of its reads. Zen 5 can have this many bytes under way.
pub(super) const FAR_PREFETCH_DISTANCE: usize = 4096;

/// The most bytes that a fold has prefetched and not yet read, from all its sources. That is half of the smallest
/// first-level cache, so that nothing is evicted before it is read.
pub(super) const FOLD_PREFETCH_BYTES: usize = 16 << 10;

/// How far ahead a fold of this many sources prefetches, in whole lines.
#[inline]
pub(super) fn fold_prefetch_distance(sources: usize) -> usize {
    let furthest =
        if Preferences::current().prefetches_far_in_folds { FAR_PREFETCH_DISTANCE } else { PREFETCH_DISTANCE };
    if sources * furthest <= FOLD_PREFETCH_BYTES { furthest } else { FOLD_PREFETCH_BYTES / sources / LINE * LINE }
}

/// Hints that the `bytes` at `from` will soon be read.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn prefetch(from: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for at in (0..bytes).step_by(LINE) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a hint, which cannot fault and changes no state.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at).cast()) };
    }
}

/// Hints that the lines from `start` up to `end` are about to be written.
#[cfg(feature = "shm")]
#[inline(always)]
pub(crate) fn prefetch_for_write(start: *const u8, end: *const u8) {
    let mut line = start;
    while line < end {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a hint, which cannot fault and changes no state.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
        };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a hint, which cannot fault and changes no state.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
        };
        line = line.wrapping_add(LINE);
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx, Avx512};

#[cfg(target_arch = "x86_64")]
mod x86;
