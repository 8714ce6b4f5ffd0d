//! The seeds that people and libraries choose.

use crate::order::torch::ULTRALYTICS_BASE;

/// What people type, the commonest first.
pub const FAVOURITES: [u32; 28] = [
    42, 0, 1, 123, 1234, 3407, 1337, 7, 2, 10, 100, 666, 777, 12345, 2023, 2024, 2025, 2026, 2022, 2021,
    2020, 3, 1000, 999, 123_456, 111, 1024, 114_514,
];
/// The low half of the seed of a `torch.Generator()` that nobody seeded.
const UNSEEDED_GENERATOR: u32 = 67_280_421_310_721_u64 as u32;
const FIRST_YEAR: u32 = 1970;
const YEARS: u32 = 70;

/// A numbered set of seeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Seeds {
    /// The first few favourites.
    Favourites(usize),
    /// Those that libraries build in, and Ultralytics' for each favourite.
    BuiltIn,
    /// Each favourite plus an epoch from 1 up to this.
    Resumed(u32),
    /// As in 20240131.
    Dates,
    Range {
        start: u32,
        count: u64,
    },
}

impl Seeds {
    pub const ALL: Seeds = Seeds::Range { start: 0, count: 1 << 32 };

    pub fn count(self) -> u64 {
        match self {
            Seeds::Favourites(count) => count.min(FAVOURITES.len()) as u64,
            Seeds::BuiltIn => FAVOURITES.len() as u64 + 1,
            Seeds::Resumed(epochs) => FAVOURITES.len() as u64 * u64::from(epochs),
            Seeds::Dates => (YEARS * 12 * 31).into(),
            Seeds::Range { count, .. } => count,
        }
    }

    #[inline(always)]
    pub fn get(self, i: u64) -> u32 {
        let (i, favourites) = (i as u32, FAVOURITES.len() as u32);
        let favourite = || FAVOURITES[(i % favourites) as usize];
        match self {
            Seeds::Favourites(_) => favourite(),
            Seeds::BuiltIn if i == favourites => UNSEEDED_GENERATOR,
            Seeds::BuiltIn => ULTRALYTICS_BASE + favourite(),
            Seeds::Resumed(_) => favourite() + 1 + i / favourites,
            Seeds::Dates => (FIRST_YEAR + i / (12 * 31)) * 10_000 + (i / 31 % 12 + 1) * 100 + i % 31 + 1,
            Seeds::Range { start, .. } => start.wrapping_add(i),
        }
    }
}

/// The share of seeded jobs that use the favourite of this rank. Like words, they roughly follow Zipf's law.
pub fn share_of_favourite(rank: usize) -> f64 {
    0.4 / (rank as f64 + 1.0).powf(1.4)
}
