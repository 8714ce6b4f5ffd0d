//! One source for every instruction set.
//!
//! A [`Kernel`] is plain Rust over arrays of lanes, which the compiler vectorises once under each target
//! feature. On arm64 NEON is part of the baseline, so the portable build is the NEON build.

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// AVX-512's blocks without its instructions, so that any processor tests them.
    #[cfg(test)]
    Wide,
}

pub(super) trait Kernel {
    type Output;

    /// Must be `#[inline(always)]`, as must its hot callees, to be compiled with the caller's features.
    fn run<const LANES: usize>(self) -> Self::Output;
}

/// Enough independent vectors to hide the latency of a step. Fewer measured slower.
const VECTORS: usize = 12;
/// AVX-512 has 32 registers.
#[cfg(any(target_arch = "x86_64", test))]
const WIDE_VECTORS: usize = 16;

impl Simd {
    /// All that this processor can run, the fastest last.
    pub fn available() -> impl Iterator<Item = Simd> {
        let levels = [
            #[cfg(test)]
            Some(Level::Wide),
            Some(Level::Portable),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx2").then_some(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx512f").then_some(Level::Avx512),
        ];
        levels.into_iter().flatten().map(Simd)
    }

    pub fn best() -> Simd {
        Simd::available().last().unwrap_or(Simd(Level::Portable))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Portable if cfg!(target_arch = "aarch64") => "NEON",
            Level::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "AVX-512",
            #[cfg(test)]
            Level::Wide => "wide",
        }
    }

    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            Level::Portable => kernel.run::<{ 4 * VECTORS }>(),
            // SAFETY: only `available` makes this level, once it has detected the feature.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { with_avx2(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { with_avx512(kernel) },
            #[cfg(test)]
            Level::Wide => kernel.run::<{ 16 * WIDE_VECTORS }>(),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<{ 8 * VECTORS }>()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn with_avx512<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<{ 16 * WIDE_VECTORS }>()
}
