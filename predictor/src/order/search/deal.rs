//! Guesses which open is the epoch's position 227, as the pair search needs to know.
//!
//! That follows from the batch size, which shows in the pauses: a worker stops to collate after each batch.

use std::collections::BTreeMap;
use std::time::Duration;

use super::clues::Clues;
use crate::order::mt::LAG;

/// From here on the first batch holds position 227, so larger sizes make the same guess.
const LARGEST_BATCH: usize = 256;
/// The chance that workers do not take batches in the order of their pids, as with several ranks on a node.
const OUT_OF_TURN: f64 = 0.1;
/// The share of pauses between batches that are no longer than any other.
const UNREMARKABLE: f64 = 0.3;

/// The `offset`th open of the `reader`th reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Open {
    pub reader: usize,
    pub offset: usize,
}

impl Open {
    pub fn index(self, clues: &Clues) -> Option<u32> {
        clues.readers.get(self.reader)?.indices.get(self.offset).copied()
    }
}

/// The opens that may be the first and the 228th of the epoch, with the chance of each pair.
pub fn guesses(clues: &Clues, known_batch_size: Option<u32>) -> Vec<(Open, Open, f64)> {
    // A process that only looked at a sample or two is no worker.
    let busiest = clues.readers.iter().map(|reader| reader.indices.len()).max().unwrap_or(0);
    let workers: Vec<usize> =
        (0..clues.readers.len()).filter(|&r| 4 * clues.readers[r].indices.len() >= busiest).collect();
    let Some(&first) = workers.first() else { return Vec::new() };
    let mut chances = BTreeMap::new();
    for (size, chance) in batch_sizes(clues, known_batch_size) {
        let batch = LAG / size;
        let offset = batch / workers.len() * size + LAG % size;
        for (turn, &reader) in workers.iter().enumerate() {
            let in_turn = if turn == batch % workers.len() { 1.0 - OUT_OF_TURN } else { 0.0 };
            *chances.entry(Open { reader, offset }).or_insert(0.0) +=
                chance * (in_turn + OUT_OF_TURN / workers.len() as f64);
        }
    }
    let first = Open { reader: first, offset: 0 };
    chances
        .into_iter()
        .filter(|(open, _)| open.index(clues).is_some())
        .map(|(open, chance)| (first, open, chance))
        .collect()
}

/// Each batch size with its probability, given the pauses.
fn batch_sizes(clues: &Clues, known: Option<u32>) -> Vec<(usize, f64)> {
    let signs: Vec<Vec<f64>> =
        clues.readers.iter().map(|reader| signs_of_a_new_batch(&reader.pauses)).collect();
    let weigh = |size: usize| {
        let usual: f64 = match size {
            _ if known.is_some_and(|known| (known as usize).min(LARGEST_BATCH) == size) => 1e5,
            32 | 64 => 300.0,
            16 | 128 | LARGEST_BATCH => 200.0,
            _ if size.is_power_of_two() => 60.0,
            _ if size.is_multiple_of(8) || size.is_multiple_of(10) || size < 16 => 5.0,
            _ => 0.2,
        };
        usual.ln() + signs.iter().flat_map(|signs| signs.iter().step_by(size).skip(1)).sum::<f64>()
    };
    let weights: Vec<f64> = (1..=LARGEST_BATCH).map(weigh).collect();
    let heaviest = weights.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = weights.iter().map(|weight| (weight - heaviest).exp()).sum();
    (1..).zip(weights).map(|(size, weight)| (size, (weight - heaviest).exp() / total)).collect()
}

/// For each pause, the log odds that it came between batches. Only ranks are used, as decoding times vary widely.
fn signs_of_a_new_batch(pauses: &[Duration]) -> Vec<f64> {
    let mut sorted = pauses.to_vec();
    sorted.sort_unstable();
    let share = |count: usize| count as f64 / sorted.len() as f64;
    // The share of pauses between batches that rank below this share of all pauses.
    let below = |rank: f64| UNREMARKABLE * rank + (1.0 - UNREMARKABLE) * rank.powi(12);
    let sign = |pause: &Duration| {
        let low = share(sorted.partition_point(|other| other < pause));
        let high = share(sorted.partition_point(|other| other <= pause));
        ((below(high) - below(low)) / (high - low)).ln()
    };
    pauses.iter().map(sign).collect()
}
