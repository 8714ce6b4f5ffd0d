//! A cheap test of a torch generator's first outputs, which spares nearly all seeds a whole shuffle.
//!
//! Output i picks slot i + output mod (n − i), and that slot's own index is always among the shuffle's first
//! i + 1 items. So the right seed picks many of the earliest opens, however they were dealt to readers.

use super::clues::{Clues, IndexSet};
use super::lanes::{Anchored, Marks, remainder};
use crate::order::Simd;

/// How many of the earliest opens it looks for. More would blunt it, fewer would miss a late first worker.
const EARLY_OPENS: usize = 96;
/// The outputs that an anchored test reads.
pub const ANCHORED_DEPTH: usize = 8;
/// What shuffling the wrong seeds that pass may add to each output tested.
const SECONDS_FOR_SURVIVORS: f64 = 0.3e-9;

pub struct Sieve {
    n: u32,
    early: IndexSet,
    marks: Box<Marks>,
    reciprocal: u64,
    depth: usize,
    needed: usize,
}

/// How a sieve is set for some clues.
struct Mesh {
    depth: usize,
    needed: usize,
    /// The share of wrong seeds that pass.
    passing: f64,
}

impl Mesh {
    fn new(clues: &Clues, n: u32, depth: usize, seconds_each: f64) -> Mesh {
        let share = early_opens(clues, n).map(<[u32]>::len).sum::<usize>() as f64 / f64::from(n.max(1));
        // In a small list, a long prefix holds the early opens by chance.
        let depth = depth.min((n as usize / 8).max(ANCHORED_DEPTH)).min(n as usize);
        let tolerated = (SECONDS_FOR_SURVIVORS * depth as f64 / seconds_each).min(0.01);
        let (needed, passing) = rare_count(depth, share.min(0.999), tolerated);
        Mesh { depth, needed, passing }
    }
}

fn early_opens(clues: &Clues, n: u32) -> impl Iterator<Item = &[u32]> {
    let each = EARLY_OPENS.min(n as usize / 8) / clues.readers.len().max(1);
    clues.readers.iter().enumerate().map(move |(turn, reader)| {
        // Whatever the batch size, a worker has no more than this of the first positions.
        let anchored = ANCHORED_DEPTH.div_ceil(turn.max(1));
        &reader.indices[..each.max(anchored).min(reader.indices.len())]
    })
}

impl Sieve {
    /// A test of at most `depth` outputs, as sharp as survivors that take `seconds_each` call for.
    pub fn new(clues: &Clues, depth: usize, seconds_each: f64) -> Sieve {
        let n = clues.n.max(1);
        let Mesh { depth, needed, .. } = Mesh::new(clues, n, depth, seconds_each);
        let mut marks = Box::new([0; size_of::<Marks>()]);
        for &index in early_opens(clues, n).flatten() {
            marks[index as usize % size_of::<Marks>()] = 1;
        }
        Sieve {
            n,
            marks,
            early: IndexSet::new(n, early_opens(clues, n).flatten().copied()),
            reciprocal: (u64::MAX / u64::from(n)).wrapping_add(1),
            depth,
            needed,
        }
    }

    /// The share of wrong seeds that such a sieve would pass in a list of `n`. It is large only for tiny lists.
    pub fn passing(clues: &Clues, n: u32, depth: usize, seconds_each: f64) -> f64 {
        Mesh::new(clues, n, depth, seconds_each).passing
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The places of all the seeds for which output 0 or 2 [`Sieve::anchors`], and of a few others.
    pub fn anchored(&self, seeds: &[u32], simd: Simd) -> Vec<usize> {
        simd.run(Anchored { seeds, n: self.n, marks: &self.marks })
    }

    /// Whether an epoch that begins with this output begins with an early open. It does on the first rank's node.
    #[inline(always)]
    pub fn anchors(&self, output: u32) -> bool {
        self.early.contains(remainder(output, self.n, self.reciprocal))
    }

    #[inline(always)]
    pub fn passes(&self, replacement: bool, output: impl Fn(usize) -> u32) -> bool {
        let slot = |i: u32| match replacement {
            true => output(i as usize) % self.n,
            false => i + output(i as usize) % (self.n - i),
        };
        (0..self.depth as u32).filter(|&i| self.early.contains(slot(i))).count() >= self.needed
    }
}

/// The least count that `trials` at `chance` each reach no more often than `tolerated`, or else `trials`; and
/// how often they reach it.
fn rare_count(trials: usize, chance: f64, tolerated: f64) -> (usize, f64) {
    let (mut count, mut at_least, mut exactly) = (0, 1.0_f64, (1.0 - chance).powi(trials as i32));
    while count < trials && at_least > tolerated {
        at_least -= exactly;
        exactly *= (trials - count) as f64 / (count + 1) as f64 * chance / (1.0 - chance);
        count += 1;
    }
    (count, at_least.max(0.0))
}
