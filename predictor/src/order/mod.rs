//! Order: which permutation of a list, and how the next epoch's follows from it.
//!
//! An [`Order`] is a recipe, a few bytes long. Each family of shuffles has one file, which reproduces its
//! library bit for bit and knows that library's habits between epochs. [`Search`] finds the recipe.

mod classic;
mod mt;
mod pcg;
mod search;
mod shards;
mod simd;
pub(crate) mod sublist;
mod subset;
mod torch;
#[cfg(test)]
mod vectors;

use serde::{Deserialize, Serialize};

use classic::Classic;
pub use search::{Evidence, ReaderOpens, Search, Slice, SliceResult};
pub(crate) use search::{Inferred, Recording, Scope};
use shards::Shards;
pub use simd::Simd;
use subset::Subset;
use torch::Torch;

/// One epoch's order, by recipe: a generator, its seed and its place in its stream.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Order {
    shuffle: Shuffle,
    /// The fixed part of the list that `shuffle` draws from, if not the list itself.
    #[serde(with = "subset")]
    subset: Option<Subset>,
    /// What led here from the epoch before, and how many times in a row.
    rule: Option<(Step, u32)>,
}

/// Orders are stored: add variants at the end only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Shuffle {
    Torch(Torch),
    Classic(Classic),
    Shards(Shards),
}

/// How one epoch's shuffle follows from the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Step {
    Repeat,
    NextSeed,
    /// The same generator, this many outputs on.
    Advance(u64),
    /// A new seed from the global generator, this many outputs on.
    Redraw(u64),
    /// The same generator shuffles once more: the last result, or the list afresh.
    Again {
        in_place: bool,
    },
}

impl Order {
    /// `torch.randperm` from a generator seeded with `seed` that has made `skip` outputs.
    pub fn torch(seed: u64, skip: u64) -> Order {
        // Torch's generator ignores the high half of a seed.
        Order::new(Shuffle::Torch(Torch::chosen(seed as u32, skip)), None)
    }

    fn new(shuffle: Shuffle, subset: Option<Subset>) -> Order {
        Order { shuffle, subset, rule: None }
    }

    /// The whole epoch over all ranks, as indices into a list of `n`. It is shorter than `n` beneath a
    /// split, and repeats indices when sampling with replacement.
    pub fn indices(&self, n: u32) -> Vec<u32> {
        let Some(subset) = &self.subset else { return self.shuffle.indices(n) };
        let members = subset.members(n);
        self.shuffle.indices(members.len() as u32).into_iter().map(|i| members[i as usize]).collect()
    }

    /// What the next epoch may be, the likeliest first. The rule that led to this epoch comes first.
    /// Empty where each epoch takes a seed that cannot be foreseen.
    pub fn successors(&self, n: u32) -> Vec<Order> {
        let n = self.subset.map_or(n, |subset| subset.len_within(n));
        let rule = self.rule.map(|(step, _)| step);
        let next = match &self.shuffle {
            Shuffle::Torch(torch) => torch.successors(n, rule),
            Shuffle::Classic(classic) => classic.successors(rule),
            Shuffle::Shards(shards) => shards.successors(rule),
        };
        next.into_iter().map(|(step, shuffle)| self.followed_by(step, shuffle)).collect()
    }

    /// For `status`: "torch shuffle, seed 0 + epoch".
    pub fn describe(&self) -> String {
        let shuffle = match &self.shuffle {
            Shuffle::Torch(torch) => torch.describe(self.rule),
            Shuffle::Classic(classic) => classic.describe(self.rule),
            Shuffle::Shards(shards) => shards.describe(self.rule),
        };
        match &self.subset {
            Some(subset) => format!("{shuffle}, over {}", subset.describe()),
            None => shuffle,
        }
    }

    fn followed_by(&self, step: Step, shuffle: Shuffle) -> Order {
        let times = match self.rule {
            Some((last, times)) if last == step => times.saturating_add(1),
            _ => 1,
        };
        Order { shuffle, subset: self.subset, rule: Some((step, times)) }
    }

    /// This order, knowing the rule that leads to it from `previous` if there is one.
    fn after(self, previous: &Order) -> Order {
        let step = match (&previous.shuffle, &self.shuffle) {
            _ if previous.subset != self.subset => None,
            (Shuffle::Torch(from), Shuffle::Torch(to)) => from.step_to(to),
            (Shuffle::Classic(from), Shuffle::Classic(to)) => from.step_to(to),
            (Shuffle::Shards(from), Shuffle::Shards(to)) => from.step_to(to),
            _ => None,
        };
        step.map_or(self.clone(), |step| previous.followed_by(step, self.shuffle))
    }
}

impl Shuffle {
    fn indices(&self, n: u32) -> Vec<u32> {
        match self {
            Shuffle::Torch(torch) => torch.indices(n),
            Shuffle::Classic(classic) => classic.indices(n),
            Shuffle::Shards(shards) => shards.indices(n),
        }
    }
}

/// `rule`, then the other `habits`.
fn rule_first(rule: Option<Step>, habits: &[Step]) -> impl Iterator<Item = Step> {
    rule.into_iter().chain(habits.iter().copied().filter(move |&step| Some(step) != rule))
}

fn describe_seed(seed: u64, rule: Option<(Step, u32)>) -> String {
    match rule {
        Some((Step::NextSeed, epochs)) => format!("seed {} + epoch", seed.saturating_sub(epochs.into())),
        Some((Step::Repeat, _)) => format!("seed {seed} in every epoch"),
        _ => format!("seed {seed}"),
    }
}
