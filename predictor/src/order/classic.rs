//! The shuffles of Python and numpy, and so of pandas' `sample` and datasets' `shuffle`.
//!
//! They settle the front of the list last, so testing a seed costs a whole shuffle.

use serde::{Deserialize, Serialize};

use super::mt::Mt;
use super::pcg::Pcg;
use super::{Shuffle, Step, describe_seed, rule_first};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Library {
    Python,
    /// Also pandas.
    RandomState,
    /// Also datasets.
    DefaultRng,
}

impl Library {
    pub const ALL: [Library; 3] = [Library::Python, Library::RandomState, Library::DefaultRng];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Classic {
    pub library: Library,
    pub seed: u64,
    /// How many shuffles the generator made before this one.
    pub round: u16,
    /// Whether each shuffle starts from the result of the last.
    pub in_place: bool,
}

impl Classic {
    pub fn first(library: Library, seed: u64) -> Classic {
        Classic { library, seed, round: 0, in_place: false }
    }

    pub fn indices(&self, n: u32) -> Vec<u32> {
        match self.library {
            Library::Python => {
                let mut mt = Mt::python(self.seed);
                self.shuffle(n, |i| mt.python_below(i + 1))
            }
            Library::RandomState => {
                let mut mt = Mt::new(self.seed as u32);
                self.shuffle(n, |i| numpy_up_to(i, || mt.next_u32()))
            }
            Library::DefaultRng => {
                let mut pcg = Pcg::new(self.seed);
                self.shuffle(n, |i| numpy_up_to(i, || pcg.next_u32()))
            }
        }
    }

    fn shuffle(&self, n: u32, mut up_to: impl FnMut(u32) -> u32) -> Vec<u32> {
        let mut order: Vec<u32> = (0..n).collect();
        for round in 0..=self.round {
            for i in (1..n).rev() {
                let j = up_to(i);
                if self.in_place || round == self.round {
                    order.swap(i as usize, j as usize);
                }
            }
        }
        order
    }

    pub fn successors(&self, rule: Option<Step>) -> Vec<(Step, Shuffle)> {
        let (in_place, afresh) = (Step::Again { in_place: true }, Step::Again { in_place: false });
        let habits = match self.library {
            Library::Python => [Step::NextSeed, in_place, Step::Repeat, afresh],
            // Mostly a data frame or a dataset that was shuffled once.
            Library::RandomState | Library::DefaultRng => [Step::Repeat, afresh, in_place, Step::NextSeed],
        };
        rule_first(rule, &habits)
            .filter_map(|step| Some((step, Shuffle::Classic(self.take(step)?))))
            .collect()
    }

    fn take(&self, step: Step) -> Option<Classic> {
        match step {
            Step::Repeat => Some(*self),
            Step::NextSeed if self.round == 0 => Some(Classic { seed: self.seed.checked_add(1)?, ..*self }),
            Step::Again { in_place } if self.round == 0 || in_place == self.in_place => {
                Some(Classic { round: self.round.checked_add(1)?, in_place, ..*self })
            }
            _ => None,
        }
    }

    pub fn step_to(&self, next: &Classic) -> Option<Step> {
        [Step::NextSeed, Step::Again { in_place: next.in_place }]
            .into_iter()
            .find(|&step| self.take(step) == Some(*next))
    }

    pub fn describe(&self, rule: Option<(Step, u32)>) -> String {
        let library = match self.library {
            Library::Python => "Python",
            Library::RandomState => "numpy or pandas",
            Library::DefaultRng => "numpy default_rng or datasets",
        };
        format!("{library} shuffle, {}", describe_seed(self.seed, rule))
    }
}

/// numpy's `random_interval`. `max` is at least 1.
#[inline]
fn numpy_up_to(max: u32, mut next_u32: impl FnMut() -> u32) -> u32 {
    let mask = u32::MAX >> max.leading_zeros();
    loop {
        let draw = next_u32() & mask;
        if draw <= max {
            return draw;
        }
    }
}
