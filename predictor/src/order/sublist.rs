//! A job's list as some of the rows of a known one, in that list's order: a filter, a slice, or repeated rows.
//!
//! A larger index then means a later row. So an index between two whose rows are known has only a few to choose from.

use std::ops::RangeInclusive;

/// The share of guesses for which the rows are dropped in blocks rather than evenly.
const UNEVEN: f64 = 0.15;
/// Rows further from the mean have no chance worth counting, unless the variance is large.
const NEAR_ROWS: i64 = 6;

/// An index of the job's list, and the row of the known list that it stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tie {
    pub index: u32,
    pub row: u32,
}

/// A sublist either drops rows or repeats them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lengths {
    pub indices: u32,
    pub rows: u32,
}

/// The ties that bear on one index.
#[derive(Clone, Copy, Default)]
pub struct Nearest {
    pub below: Option<Tie>,
    pub above: Option<Tie>,
    /// The lowest and the highest of all.
    pub ends: Option<(Tie, Tie)>,
}

/// Which row an index stands for.
pub struct Guess {
    rows: RangeInclusive<i64>,
    mean: f64,
    variance: f64,
    /// The sum of the bell curve over the rows.
    total: f64,
}

impl Lengths {
    pub fn repeats_rows(self) -> bool {
        self.indices > self.rows
    }

    /// Whether a sublist can have this tie at all.
    #[inline]
    pub fn allows(self, tie: Tie) -> bool {
        self.repeats_rows() || tie.row.wrapping_sub(tie.index) <= self.rows - self.indices
    }

    /// Whether a sublist can have both ties.
    #[inline]
    pub fn agree(self, one: Tie, other: Tie) -> bool {
        let (low, high) = if one.index < other.index { (one, other) } else { (other, one) };
        let least = if self.repeats_rows() { 0 } else { high.index - low.index };
        low.index < high.index && high.row >= low.row + least
    }

    /// The ties on either side as (index, row). The list's two ends stand in for those that are missing.
    fn bounds(self, nearest: &Nearest) -> [(i64, i64); 2] {
        let pair = |tie: Tie| (tie.index.into(), tie.row.into());
        [
            nearest.below.map_or((-1, -1), pair),
            nearest.above.map_or((self.indices.into(), self.rows.into()), pair),
        ]
    }

    /// The indices that may stand for `row`, given the ties nearest to that row.
    pub fn indices_of(self, row: u32, nearest: &Nearest) -> std::ops::Range<u32> {
        let ([(low, low_row), (high, high_row)], row) = (self.bounds(nearest), i64::from(row));
        let (from, to) = match self.repeats_rows() {
            true => (low + 1, high),
            false => ((low + 1).max(high - (high_row - row)), high.min(low + (row - low_row) + 1)),
        };
        from.max(0) as u32..to.max(0) as u32
    }

    pub fn guess(self, index: u32, nearest: &Nearest) -> Guess {
        let ([(low, low_row), (high, high_row)], at) = (self.bounds(nearest), i64::from(index));
        let rows = match self.repeats_rows() {
            true => low_row.max(0)..=high_row.min(i64::from(self.rows) - 1),
            false => low_row + (at - low)..=high_row - (high - at),
        };
        // A slice does not reach the list's ends, so beyond the last tie the slope so far is the better guide.
        let is_between = nearest.below.is_some() && nearest.above.is_some();
        let [(low, low_row), (high, high_row)] = match nearest.ends {
            Some((first, last)) if !is_between && first != last => {
                self.bounds(&Nearest { below: Some(first), above: Some(last), ends: None })
            }
            _ => [(low, low_row), (high, high_row)],
        };
        let (span, rise) = ((high - low) as f64, (high_row - low_row) as f64);
        let part = (at - low) as f64 / span;
        let variance = (rise - span).abs() * (part * (1.0 - part)).abs() * rise / (span + 1.0);
        let times = self.indices / self.rows.max(1);
        let is_even = |tie: Tie| tie.index / times == tie.row;
        let ties = [nearest.below, nearest.above].into_iter().flatten();
        if times > 1 && self.indices == times * self.rows && ties.into_iter().all(is_even) {
            return Guess::new(rows, (index / times).into(), 0.0);
        }
        Guess::new(rows, low_row as f64 + part * rise, variance)
    }
}

impl Guess {
    pub fn exactly(row: u32) -> Guess {
        Guess::new(row.into()..=row.into(), row.into(), 0.0)
    }

    fn new(rows: RangeInclusive<i64>, mean: f64, variance: f64) -> Guess {
        let mean = mean.min(*rows.end() as f64).max(*rows.start() as f64);
        let mut guess = Guess { rows, mean, variance: variance.max(0.02), total: 1.0 };
        guess.total = match guess.variance < 4.0 {
            true => guess.near().map(|row| guess.bell(row)).sum(),
            false => (std::f64::consts::TAU * guess.variance).sqrt(),
        };
        guess
    }

    fn near(&self) -> RangeInclusive<i64> {
        let middle = self.mean.round() as i64;
        (middle - NEAR_ROWS).max(*self.rows.start())..=(middle + NEAR_ROWS).min(*self.rows.end())
    }

    fn bell(&self, row: i64) -> f64 {
        (-(row as f64 - self.mean).powi(2) / (2.0 * self.variance)).exp()
    }

    pub fn chance(&self, row: u32) -> f64 {
        if !self.rows.contains(&row.into()) {
            return 0.0;
        }
        let count = (self.rows.end() - self.rows.start() + 1) as f64;
        (1.0 - UNEVEN) * self.bell(row.into()) / self.total + UNEVEN / count
    }

    /// The rows with at least this chance, which must be a tenth or so.
    pub fn likely(&self, least: f64) -> impl Iterator<Item = u32> {
        self.near().map(|row| row as u32).filter(move |&row| self.chance(row) >= least)
    }
}
