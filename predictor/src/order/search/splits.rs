//! Spots a split beneath the sampler: the opens all keep to the front or the back of one well-known shuffle.

use super::clues::Clues;
use crate::order::classic::{Classic, Library};
use crate::order::torch::Torch;
use crate::order::{Shuffle, Subset};

/// The usual training shares, each with its chance.
const SHARES: [(f64, f64); 8] = [
    (0.8, 0.45),
    (0.9, 0.25),
    (0.7, 0.1),
    (0.75, 0.05),
    (0.85, 0.05),
    (0.95, 0.05),
    (0.6, 0.03),
    (0.5, 0.02),
];
/// The share of opens that may lie outside the training part.
const STRAYS: f64 = 0.01;
/// How many splits are searched beneath at a time.
const KEPT: usize = 6;

/// The shuffles that split a list with `seed`. Each has the chances that training gets its front, and its back.
pub fn shuffles(seed: u32) -> [(Shuffle, [f64; 2]); 4] {
    let classic = |library| Shuffle::Classic(Classic::first(library, seed.into()));
    [
        (Shuffle::Torch(Torch::chosen(seed, 0)), [0.4, 0.01]),
        // pandas' `sample` takes the front, and scikit-learn the back.
        (classic(Library::RandomState), [0.12, 0.3]),
        (classic(Library::Python), [0.08, 0.02]),
        (classic(Library::DefaultRng), [0.02, 0.05]),
    ]
}

/// The usual splits with `seed`, each with its odds against no split. `chance` is that of the seed.
pub fn weigh(clues: &Clues, seed: u32, chance: f64) -> Vec<(Subset, f64)> {
    let n = f64::from(clues.n);
    let mut splits = Vec::new();
    for (shuffle, [front, back]) in shuffles(seed) {
        let positions = clues.positions_in(&shuffle.indices(clues.n));
        let mut weigh = |start: u32, len: u32, chance: f64| {
            let inside = positions
                .iter()
                .flatten()
                .filter(|&position| (start..start + len).contains(position))
                .count();
            let for_inside = inside as f64 * ((1.0 - STRAYS) * n / f64::from(len) + STRAYS).ln();
            let for_outside = (positions.len() - inside) as f64 * STRAYS.ln();
            splits.push((Subset { shuffle, start, len }, chance * (for_inside + for_outside).exp()));
        };
        // Scripts round the training part either way.
        let lengths = SHARES
            .iter()
            .flat_map(|&(share, chance)| [0, 1].map(|up| ((share * n) as u32 + up, chance / 2.0)));
        for (len, share) in lengths.filter(|&(len, _)| 0 < len && len < clues.n) {
            weigh(0, len, chance * share * front);
            weigh(clues.n - len, len, chance * share * back);
        }
    }
    splits
}

/// Takes newer odds, and keeps the likeliest splits.
pub fn merge(splits: &mut Vec<(Subset, f64)>, newer: Vec<(Subset, f64)>) {
    splits.retain(|(old, _)| newer.iter().all(|(new, _)| new != old));
    splits.extend(newer);
    splits.sort_by(|a, b| b.1.total_cmp(&a.1));
    splits.truncate(KEPT);
}
