//! Loops that only multiply and add, with the widest vector instructions that this CPU has.
//! Timing one gives the CPU's peak rate of operations.

use std::hint::black_box;

/// A loop updates this many independent sums. That is enough to keep the CPU's pipelines full, and
/// few enough to fit in its registers.
const SUMS: usize = 12;
const ITERATIONS: usize = 200_000;

/// A function that runs one of the loops, and returns the number of operations that it did.
pub type PeakLoop = fn() -> u64;

/// The fastest loops that this CPU can run. A field is `None` if there is no loop for this CPU.
pub struct PeakLoops {
    /// The loop on 32-bit floats.
    pub float: Option<PeakLoop>,
    /// The loop on 8-bit integers.
    pub integer: Option<PeakLoop>,
}

/// Expands to the body of a [`PeakLoop`]. Every sum begins as `start`, and is replaced by the result
/// of `step` in each iteration. `operations` is what one step counts for: a multiplication and an
/// addition for each element of the vector.
///
/// This is a macro so that the loop is compiled with the caller's `target_feature`.
macro_rules! peak_loop {
    (
        operations: $operations:expr,
        start: $start:expr,
        factor: $factor_value:expr,
        step: |$sum:ident, $factor:ident| $step:expr,
    ) => {{
        // `black_box` keeps the compiler from computing the result ahead, or from dropping the loop.
        let mut sums = black_box([$start; SUMS]);
        let $factor = black_box($factor_value);
        for _ in 0..ITERATIONS {
            for slot in &mut sums {
                let $sum = *slot;
                *slot = $step;
            }
        }
        black_box(sums);
        (ITERATIONS * SUMS * $operations) as u64
    }};
}

#[cfg(target_arch = "x86_64")]
pub fn loops() -> PeakLoops {
    PeakLoops { float: x86::float_loop(), integer: x86::integer_loop() }
}

/// On other CPUs, the compiler vectorizes a loop on arrays of eight floats.
#[cfg(not(target_arch = "x86_64"))]
pub fn loops() -> PeakLoops {
    fn float_portable() -> u64 {
        peak_loop! {
            operations: 2 * 8,
            start: [1.0f32; 8],
            factor: 0.5f32,
            step: |sum, factor| sum.map(|element| element.mul_add(factor, factor)),
        }
    }
    PeakLoops { float: Some(float_portable), integer: None }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{ITERATIONS, PeakLoop, SUMS, black_box};

    pub fn float_loop() -> Option<PeakLoop> {
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has these instructions.
            return Some(|| unsafe { float_avx512() });
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the CPU has these instructions.
            return Some(|| unsafe { float_avx2() });
        }
        None
    }

    pub fn integer_loop() -> Option<PeakLoop> {
        if is_x86_feature_detected!("avx512vnni") {
            // SAFETY: the CPU has these instructions.
            return Some(|| unsafe { integer_avx512_vnni() });
        }
        if is_x86_feature_detected!("avxvnni") {
            // SAFETY: the CPU has these instructions.
            return Some(|| unsafe { integer_avx_vnni() });
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has these instructions.
            return Some(|| unsafe { integer_avx2() });
        }
        None
    }

    #[target_feature(enable = "avx512f")]
    fn float_avx512() -> u64 {
        peak_loop! {
            operations: 2 * 16,
            start: _mm512_set1_ps(1.0),
            factor: _mm512_set1_ps(0.5),
            step: |sum, factor| _mm512_fmadd_ps(sum, factor, factor),
        }
    }

    #[target_feature(enable = "avx2,fma")]
    fn float_avx2() -> u64 {
        peak_loop! {
            operations: 2 * 8,
            start: _mm256_set1_ps(1.0),
            factor: _mm256_set1_ps(0.5),
            step: |sum, factor| _mm256_fmadd_ps(sum, factor, factor),
        }
    }

    // The integer loops multiply each sum by the factor, and add that to the sum. If both operands
    // of the multiplication were constant, the compiler would move it out of the loop.
    // VNNI is the extension that multiplies bytes and adds them up in one instruction, `dpbusd`.

    #[target_feature(enable = "avx512f,avx512vnni")]
    fn integer_avx512_vnni() -> u64 {
        peak_loop! {
            operations: 2 * 64,
            start: _mm512_set1_epi8(1),
            factor: _mm512_set1_epi8(3),
            step: |sum, factor| _mm512_dpbusd_epi32(sum, sum, factor),
        }
    }

    #[target_feature(enable = "avx2,avxvnni")]
    fn integer_avx_vnni() -> u64 {
        peak_loop! {
            operations: 2 * 32,
            start: _mm256_set1_epi8(1),
            factor: _mm256_set1_epi8(3),
            step: |sum, factor| _mm256_dpbusd_avx_epi32(sum, sum, factor),
        }
    }

    #[target_feature(enable = "avx2")]
    fn integer_avx2() -> u64 {
        peak_loop! {
            operations: 2 * 32,
            start: _mm256_set1_epi8(1),
            factor: _mm256_set1_epi8(3),
            step: |sum, factor| _mm256_add_epi16(sum, _mm256_maddubs_epi16(sum, factor)),
        }
    }
}
