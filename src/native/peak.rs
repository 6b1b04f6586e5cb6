//! Loops that do nothing but multiply and add, with the widest instructions that this CPU has.

use std::hint::black_box;

/// Independent sums, enough to fill the pipelines and few enough for the registers.
const SUMS: usize = 12;
const ROUNDS: usize = 200_000;

/// Runs `$step` on each sum, round after round, and gives the operations that that was.
macro_rules! spin {
    ($operations:expr, $start:expr, $factor:expr, |$sum:ident, $by:ident| $step:expr) => {{
        let (mut sums, $by) = (black_box([$start; SUMS]), black_box($factor));
        for _ in 0..ROUNDS {
            for slot in &mut sums {
                let $sum = *slot;
                *slot = $step;
            }
        }
        black_box(sums);
        (ROUNDS * SUMS * $operations) as u64
    }};
}

/// A loop, which returns its number of operations.
pub type Spin = fn() -> u64;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;

    #[target_feature(enable = "avx512f")]
    fn float_512() -> u64 {
        spin!(32, _mm512_set1_ps(1.0), _mm512_set1_ps(0.5), |sum, by| _mm512_fmadd_ps(sum, by, by))
    }

    #[target_feature(enable = "avx2,fma")]
    fn float_256() -> u64 {
        spin!(16, _mm256_set1_ps(1.0), _mm256_set1_ps(0.5), |sum, by| _mm256_fmadd_ps(sum, by, by))
    }

    // Each sum is also a factor, or the compiler would lift the product out of the loop.
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn integer_512() -> u64 {
        spin!(128, _mm512_set1_epi8(1), _mm512_set1_epi8(3), |sum, by| _mm512_dpbusd_epi32(
            sum, sum, by
        ))
    }

    #[target_feature(enable = "avx2,avxvnni")]
    fn integer_vnni() -> u64 {
        spin!(64, _mm256_set1_epi8(1), _mm256_set1_epi8(3), |sum, by| _mm256_dpbusd_avx_epi32(
            sum, sum, by
        ))
    }

    #[target_feature(enable = "avx2")]
    fn integer_256() -> u64 {
        spin!(64, _mm256_set1_epi8(1), _mm256_set1_epi8(3), |sum, by| _mm256_add_epi16(
            sum,
            _mm256_maddubs_epi16(sum, by)
        ))
    }

    pub fn loops() -> (Option<Spin>, Option<Spin>) {
        use is_x86_feature_detected as has;
        macro_rules! checked {
            ($is_there:expr, $spin:ident) => {
                // SAFETY: it is called only if the CPU has its instructions.
                $is_there.then_some::<Spin>(|| unsafe { $spin() })
            };
        }
        let float = checked!(has!("avx512f"), float_512)
            .or(checked!(has!("avx2") && has!("fma"), float_256));
        let integer = checked!(has!("avx512vnni"), integer_512)
            .or(checked!(has!("avxvnni"), integer_vnni))
            .or(checked!(has!("avx2"), integer_256));
        (float, integer)
    }
}

/// For 32-bit floats, and for 8-bit integers.
pub fn loops() -> (Option<Spin>, Option<Spin>) {
    #[cfg(target_arch = "x86_64")]
    return x86::loops();
    #[cfg(not(target_arch = "x86_64"))]
    (Some(|| spin!(16, [1.0f32; 8], 0.5f32, |sum, by| sum.map(|it| it.mul_add(by, by)))), None)
}
