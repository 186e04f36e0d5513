//! The instruction sets of x86-64 above its baseline.

use std::arch::x86_64::*;

use super::*;

/// AVX2 with F16C.
pub(in crate::platform::kernels) struct Avx;

impl Isa for Avx {
    #[inline(always)]
    unsafe fn widen<const N: usize>(halves: [f16; N]) -> [f32; N] {
        // SAFETY: the caller detected F16C.
        by_lanes(
            halves,
            #[inline(always)]
            |lanes: [f16; 8]| bytemuck::cast(unsafe { _mm256_cvtph_ps(bytemuck::cast(lanes)) }),
        )
    }

    #[inline(always)]
    unsafe fn narrow<const N: usize>(floats: [f32; N]) -> [f16; N] {
        by_lanes(
            floats,
            #[inline(always)]
            |lanes: [f32; 8]| {
                // SAFETY: the caller detected F16C.
                bytemuck::cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(lanes)) })
            },
        )
    }

    #[inline(always)]
    unsafe fn stream_line(to: *mut u8, from: *const u8) {
        for at in [0, 32] {
            // SAFETY: both lines are valid, `to` is aligned, and the caller detected AVX2.
            unsafe { _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast())) };
        }
    }

    #[inline(always)]
    unsafe fn copy_lines(to: *mut u8, from: *const u8, bytes: usize) {
        for at in (0..bytes).step_by(LINE) {
            // SAFETY: both ranges are valid, `to` is aligned, and the caller detected AVX2. The stores are volatile
            // only so that the compiler does not turn the loop back into `memcpy`.
            unsafe {
                let halves = [_mm256_loadu_si256(from.add(at).cast()), _mm256_loadu_si256(from.add(at + 32).cast())];
                to.add(at).cast::<__m256i>().write_volatile(halves[0]);
                to.add(at + 32).cast::<__m256i>().write_volatile(halves[1]);
            }
        }
    }
}

/// AVX-512. Of these operations, only the conversions gain by its wider registers.
pub(in crate::platform::kernels) struct Avx512;

impl Isa for Avx512 {
    #[inline(always)]
    unsafe fn widen<const N: usize>(halves: [f16; N]) -> [f32; N] {
        // SAFETY: the caller detected AVX-512.
        by_lanes(
            halves,
            #[inline(always)]
            |lanes: [f16; 16]| bytemuck::cast(unsafe { _mm512_cvtph_ps(bytemuck::cast(lanes)) }),
        )
    }

    #[inline(always)]
    unsafe fn narrow<const N: usize>(floats: [f32; N]) -> [f16; N] {
        by_lanes(
            floats,
            #[inline(always)]
            |lanes: [f32; 16]| {
                // SAFETY: the caller detected AVX-512.
                bytemuck::cast(unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(lanes)) })
            },
        )
    }

    #[inline(always)]
    unsafe fn stream_line(to: *mut u8, from: *const u8) {
        // SAFETY: the caller's promise, and AVX-512 comes with AVX2.
        unsafe { Avx::stream_line(to, from) }
    }
}
