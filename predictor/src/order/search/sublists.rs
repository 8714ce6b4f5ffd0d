//! Finds a torch shuffle of an unknown sublist, from the first worker's first opens.
//!
//! For each length that the sublist may have, a few remainders give the indices that the shuffle begins with.
//! At the right length the opened rows rise with those indices.

use super::clues::Clues;
use crate::order::mt::Mt;
use crate::order::sublist::{Lengths, Nearest, Tie};
use crate::order::torch::Torch;

/// The first worker's opens that are used.
pub const OPENS: usize = 16;
/// The smallest batch that is looked for. So many opens in a row sift the lengths.
const LEAST_BATCH: usize = 4;
/// A sublist keeps at least one row in this many, and repeats rows at most this many times on average.
const MOST_THINNED: u32 = 32;
const MOST_REPEATED: u32 = 8;
/// The chance that an open is not at the position that it should be.
const STRAY: f64 = 0.05;

/// What is tried for each sampler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shapes {
    /// The number of ranks. The first worker may be any one's.
    pub world: u32,
    pub repeats_rows: bool,
}

impl Shapes {
    fn lengths(self, n: u32) -> std::ops::Range<u32> {
        let shortest = (n / MOST_THINNED).max(4 * OPENS as u32 * self.world);
        if self.repeats_rows {
            (n + 1).max(shortest)..n.saturating_mul(MOST_REPEATED) + 1
        } else {
            shortest..n
        }
    }

    pub fn count(self, n: u32) -> f64 {
        self.lengths(n).len() as f64 * f64::from(self.world)
    }
}

pub struct Sublist {
    pub bits: f64,
    pub len: u32,
    pub ties: Vec<Tie>,
}

/// The sublist that best explains the opens, if it scores over `bits`.
pub fn find(clues: &Clues, torch: Torch, shapes: Shapes, mut bits: f64) -> Option<Sublist> {
    let rows = clues.readers.first()?.indices.get(..OPENS)?;
    let (readers, world) = (clues.readers.len(), shapes.world as usize);
    let outputs = Mt::at(torch.seed, torch.skip).take((OPENS * readers + 1) * world);
    // The node runs one rank, or all of them.
    let worker_counts = [readers, (readers / world).max(1)];
    let mut best = None;
    for rank in 0..world {
        for len in shapes.lengths(clues.n) {
            let lengths = Lengths { indices: len, rows: clues.n };
            // This ignores the shuffle's earlier swaps, which seldom matter so near its start.
            let tie = |open: usize, step: usize| {
                let position = rank + step * world;
                let left = len.saturating_sub(position as u32).max(1);
                Tie { index: (position as u32 + outputs[position] % left).min(len - 1), row: rows[open] }
            };
            let run = agreeing(lengths, (0..OPENS).map(|open| tie(open, open)));
            if run < LEAST_BATCH {
                continue;
            }
            for (batch, workers) in (LEAST_BATCH..=run).flat_map(|b| worker_counts.map(|count| (b, count))) {
                let step = move |open: usize| open / batch * batch * workers + open % batch;
                let ties = (0..OPENS).map(|open| tie(open, step(open)));
                if agreeing(lengths, ties.clone()) < OPENS.min(batch + 2) {
                    continue;
                }
                let (own, ties) = score(lengths, ties);
                if own > bits {
                    bits = own;
                    best = Some((len, ties, (0..OPENS).map(|open| rank + step(open) * world).collect()));
                }
            }
        }
    }
    let (len, mut ties, positions): (_, _, Vec<usize>) = best?;
    let order = torch.indices(len);
    ties.retain(|tie| positions.iter().any(|&position| order.get(position) == Some(&tie.index)));
    Some(Sublist { bits, len, ties })
}

/// How many of the ties, from the first on, a sublist can have together.
#[inline(always)]
fn agreeing(lengths: Lengths, ties: impl Iterator<Item = Tie>) -> usize {
    let mut earlier = [Tie { index: 0, row: 0 }; OPENS];
    for (count, tie) in ties.enumerate() {
        if !lengths.allows(tie) || !earlier[..count].iter().all(|&other| lengths.agree(other, tie)) {
            return count;
        }
        earlier[count] = tie;
    }
    OPENS
}

/// How much likelier the rows are under these ties than by chance, in bits, and the ties that agree.
fn score(lengths: Lengths, ties: impl Iterator<Item = Tie>) -> (f64, Vec<Tie>) {
    let (mut bits, mut kept) = (0.0, Vec::<Tie>::new());
    for tie in ties {
        let at = kept.partition_point(|other| other.index < tie.index);
        let (below, above) = (kept[..at].last().copied(), kept.get(at).copied());
        let nearest = Nearest { below, above, ends: kept.first().copied().zip(kept.last().copied()) };
        let is_new = above.is_none_or(|above| above.index != tie.index);
        let chance = if is_new { lengths.guess(tie.index, &nearest).chance(tie.row) } else { 0.0 };
        bits += ((1.0 - STRAY) * chance * f64::from(lengths.rows) + STRAY).log2();
        if chance > 0.0 {
            kept.insert(at, tie);
        }
    }
    (bits, kept)
}
