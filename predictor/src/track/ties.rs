//! What the opens have shown of a sublist so far: the row of each index that was opened.

use crate::order::sublist::{Guess, Lengths, Nearest, Tie};

const UNKNOWN: u32 = u32::MAX;

pub struct Ties {
    pub lengths: Lengths,
    rows: Vec<u32>,
    /// By row, one of its indices.
    indices: Vec<u32>,
    ends: Option<(Tie, Tie)>,
}

/// The nearest known entries before `at` and from it on, among those of `first..=last`.
fn known_around(table: &[u32], at: u32, first: u32, last: u32) -> [Option<u32>; 2] {
    let is_known = |&i: &u32| table[i as usize] != UNKNOWN;
    [(first..at.min(last + 1)).rfind(is_known), (at.max(first)..=last).find(is_known)]
}

impl Ties {
    pub fn new(lengths: Lengths) -> Ties {
        let unknown = |len: u32| vec![UNKNOWN; len as usize];
        Ties { lengths, rows: unknown(lengths.indices), indices: unknown(lengths.rows), ends: None }
    }

    /// A tie that contradicts the others is ignored.
    pub fn add(&mut self, tie: Tie) {
        let Nearest { below, above, .. } = self.nearest(tie.index);
        if self.lengths.allows(tie)
            && below.into_iter().chain(above).all(|other| self.lengths.agree(other, tie))
        {
            (self.rows[tie.index as usize], self.indices[tie.row as usize]) = (tie.row, tie.index);
            self.ends = Some(self.ends.map_or((tie, tie), |(first, last)| (first.min(tie), last.max(tie))));
        }
    }

    pub fn index_of(&self, row: u32) -> Option<u32> {
        Some(self.indices[row as usize]).filter(|&index| index != UNKNOWN)
    }

    fn tie_at(&self, index: u32) -> Tie {
        Tie { index, row: self.rows[index as usize] }
    }

    fn nearest(&self, index: u32) -> Nearest {
        let Some((first, last)) = self.ends else { return Nearest::default() };
        let [below, above] =
            known_around(&self.rows, index, first.index, last.index).map(|i| Some(self.tie_at(i?)));
        Nearest { below, above, ends: self.ends }
    }

    pub fn guess(&self, index: u32) -> Guess {
        self.guess_between(index, &self.nearest(index))
    }

    fn guess_between(&self, index: u32, nearest: &Nearest) -> Guess {
        match self.rows[index as usize] {
            UNKNOWN => self.lengths.guess(index, nearest),
            row => Guess::exactly(row),
        }
    }

    /// Each index that may stand for `row` and is `wanted`, with the chance that it does.
    pub fn indices_of(&self, row: u32, wanted: impl Fn(u32) -> bool) -> Vec<(u32, f64)> {
        if let Some(own) = self.index_of(row).filter(|_| !self.lengths.repeats_rows()) {
            return wanted(own).then_some((own, 1.0)).into_iter().collect();
        }
        let mut nearest = Nearest { ends: self.ends, ..Nearest::default() };
        if let Some((first, last)) = self.ends {
            let tie = |row: Option<u32>| Some(self.tie_at(self.indices[row? as usize]));
            nearest.below = tie(known_around(&self.indices, row, first.row, last.row)[0]);
            nearest.above = tie(known_around(&self.indices, row + 1, first.row, last.row)[1]);
        }
        let guess = |index| self.guess_between(index, &nearest);
        let indices = self.lengths.indices_of(row, &nearest).filter(|&index| wanted(index));
        indices.map(|index| (index, guess(index).chance(row))).filter(|&(_, chance)| chance > 0.0).collect()
    }

    /// For each index its row, or `u32::MAX` where no row has the chance `least`.
    pub fn rows(&self, least: f64) -> Vec<u32> {
        let mut nearest = self.nearest(0);
        let row = |index: u32| {
            if nearest.above.is_some_and(|above| above.index < index) {
                nearest = self.nearest(index);
            }
            self.guess_between(index, &nearest).likely(least).next().unwrap_or(UNKNOWN)
        };
        (0..self.lengths.indices).map(row).collect()
    }
}
