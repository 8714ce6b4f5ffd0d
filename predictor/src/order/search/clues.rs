//! Evidence made fit to test against: in range, free of repeats, and of bounded size.

use std::time::Duration;

use hashbrown::{HashMap, HashSet};

use super::{Evidence, ReaderOpens, Scope};
use crate::order::Subset;

/// More add nothing to a score's certainty, only to its cost.
const MAX_OPENS: usize = 1024;
const MAX_READERS: usize = 128;
/// The opens of one reader that make a sieve sharp.
const AMPLE_RUN: usize = 6;
/// Among this many opens the first worker's are surely present, whoever made them.
const AMPLE_OPENS: usize = 48;

#[derive(Debug)]
pub struct Clues {
    pub n: u32,
    /// None is empty, and each has a pause for every open.
    pub readers: Vec<ReaderOpens>,
    pub scope: Scope,
}

impl Clues {
    pub fn new(evidence: &Evidence, scope: Scope) -> Clues {
        let clues =
            Clues::mapped(evidence.n, &evidence.readers, |index| (index < evidence.n).then_some(index));
        Clues { scope, ..clues }
    }

    /// The same opens as positions in `subset`. Those outside it are dropped.
    pub fn within(&self, subset: &Subset) -> Clues {
        let members = subset.members(self.n);
        let positions: HashMap<u32, Option<u32>> = self.indices().zip(self.positions_in(&members)).collect();
        Clues::mapped(members.len() as u32, &self.readers, |index| positions[&index])
    }

    fn mapped(n: u32, readers: &[ReaderOpens], map: impl Fn(u32) -> Option<u32>) -> Clues {
        let readers = || readers.iter().filter(|reader| !reader.indices.is_empty()).take(MAX_READERS);
        // A sublist is found from 16 opens of one reader, however many readers there are.
        let each = (MAX_OPENS / readers().count().max(1)).max(16);
        let mut seen = HashSet::new();
        let clean = |reader: &ReaderOpens| {
            let pauses = reader.pauses.iter().copied().chain(std::iter::repeat(Duration::ZERO));
            let opens =
                reader.indices.iter().zip(pauses).filter_map(|(&index, pause)| Some((map(index)?, pause)));
            let (indices, pauses) = opens.filter(|&(index, _)| seen.insert(index)).take(each).unzip();
            ReaderOpens { thread: reader.thread, indices, pauses }
        };
        Clues {
            n,
            readers: readers().map(clean).filter(|reader| !reader.indices.is_empty()).collect(),
            scope: Scope::List,
        }
    }

    pub fn opens(&self) -> usize {
        self.readers.iter().map(|reader| reader.indices.len()).sum()
    }

    /// Reader by reader.
    pub fn indices(&self) -> impl Iterator<Item = u32> {
        self.readers.iter().flat_map(|reader| reader.indices.iter().copied())
    }

    /// How many opens the first worker has made.
    pub fn first_run(&self) -> usize {
        self.readers.first().map_or(0, |reader| reader.indices.len())
    }

    /// Presumably the epoch's first, as workers are started in turn.
    pub fn first_open(&self) -> Option<u32> {
        self.indices().next()
    }

    /// Where each of [`Clues::indices`] first comes in `order`.
    pub fn positions_in(&self, order: &[u32]) -> Vec<Option<u32>> {
        let opened = IndexSet::new(self.n, self.indices());
        let slots: HashMap<u32, usize> = self.indices().zip(0..).collect();
        let mut positions = vec![None; slots.len()];
        for (position, index) in order.iter().enumerate().filter(|&(_, &index)| opened.contains(index)) {
            positions[slots[index]].get_or_insert(position as u32);
        }
        positions
    }

    /// Whether the true order could score `bits` on so few opens.
    pub fn could_score(&self, bits: f64) -> bool {
        let (opens, n) = (self.opens() as f64, f64::from(self.n));
        opens * ((n - opens / 2.0).max(2.0).log2() - 1.0) >= bits
    }

    /// Whether a strategy that needs `bits` would fare no better on more opens.
    pub fn is_ample(&self, bits: f64) -> bool {
        let has_start =
            self.readers.first().is_some_and(|first| first.thread != 0 && first.indices.len() >= AMPLE_RUN);
        self.could_score(2.0 * bits) && (has_start || self.opens() >= AMPLE_OPENS.min(self.n as usize / 2))
    }
}

/// Indices below some n, as bits.
pub struct IndexSet(Vec<u64>);

impl IndexSet {
    pub fn new(n: u32, indices: impl Iterator<Item = u32>) -> IndexSet {
        let mut words = vec![0; n.div_ceil(64) as usize];
        for index in indices {
            words[index as usize / 64] |= 1 << (index % 64);
        }
        IndexSet(words)
    }

    #[inline(always)]
    pub fn contains(&self, index: u32) -> bool {
        self.0.get(index as usize / 64).is_some_and(|word| word >> (index % 64) & 1 == 1)
    }
}
