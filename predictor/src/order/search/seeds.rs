//! The seeds that people and libraries choose.

use std::ops::Range;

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

    /// The seeds with these numbers.
    pub fn list(self, numbers: Range<u64>) -> Vec<u32> {
        let numbers = (0..(numbers.end - numbers.start) as u32).map(|i| numbers.start as u32 + i);
        let favourites = FAVOURITES.len() as u32;
        let favourite = |i: u32| FAVOURITES[(i % favourites) as usize];
        let built_in =
            |i: u32| if i < favourites { ULTRALYTICS_BASE + favourite(i) } else { UNSEEDED_GENERATOR };
        let date = |i: u32| (FIRST_YEAR + i / (12 * 31)) * 10_000 + (i / 31 % 12 + 1) * 100 + i % 31 + 1;
        match self {
            Seeds::Favourites(_) => numbers.map(favourite).collect(),
            Seeds::BuiltIn => numbers.map(built_in).collect(),
            Seeds::Resumed(_) => numbers.map(|i| favourite(i) + 1 + i / favourites).collect(),
            Seeds::Dates => numbers.map(date).collect(),
            Seeds::Range { start, .. } => numbers.map(|i| start.wrapping_add(i)).collect(),
        }
    }
}

/// The share of seeded jobs that use the favourite of this rank. Like words, they roughly follow Zipf's law.
pub fn share_of_favourite(rank: usize) -> f64 {
    0.4 / (rank as f64 + 1.0).powf(1.4)
}
