//! Numbered sets of samplers, for the strategies that spend too much on each to sweep many.

use std::ops::Range;

use super::seeds::Seeds;
use crate::order::Shuffle;
use crate::order::classic::{Classic, Library};
use crate::order::mt::Mt;
use crate::order::torch::{DRAW, Origin, Torch};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Samplers {
    /// Torch's, with a seed of their own: a `DistributedSampler`, and a loader's `generator=`.
    Own(Seeds),
    /// A plain `shuffle=True` whose seed is one of the global generator's outputs `from..to`.
    Global {
        seeds: Seeds,
        from: u64,
        to: u64,
    },
    Classic(Seeds),
}

impl Samplers {
    fn seeds_and_each(self) -> (Seeds, u64) {
        match self {
            Samplers::Own(seeds) => (seeds, 2),
            Samplers::Global { seeds, from, to } => (seeds, to.saturating_sub(from)),
            Samplers::Classic(seeds) => (seeds, Library::ALL.len() as u64),
        }
    }

    pub fn count(self) -> u64 {
        let (seeds, each) = self.seeds_and_each();
        seeds.count() * each
    }

    pub fn list(self, numbers: Range<u64>) -> impl Iterator<Item = Shuffle> {
        let (seeds, each) = self.seeds_and_each();
        numbers.map(move |number| {
            let (seed, variant) = (seeds.list(number / each..number / each + 1)[0], number % each);
            match self {
                Samplers::Own(_) => Shuffle::Torch(Torch::chosen(seed, variant * DRAW)),
                Samplers::Global { from, .. } => {
                    let at = from + variant;
                    let drawn = Torch::chosen(Mt::at(seed, at).next_u32(), 0);
                    Shuffle::Torch(Torch { origin: Origin::Global { seed, at }, ..drawn })
                }
                Samplers::Classic(_) => {
                    Shuffle::Classic(Classic::first(Library::ALL[variant as usize], seed.into()))
                }
            }
        })
    }
}
