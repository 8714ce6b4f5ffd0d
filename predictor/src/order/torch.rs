//! Torch's samplers, and so those of Ultralytics, transformers, accelerate, Lightning, mmengine and timm.
//!
//! All of them call `randperm`, which costs n − 1 outputs. They differ in where the seed comes from, and in
//! how many outputs pass between epochs: a new iterator draws a worker seed (two outputs), and a
//! `RandomSampler` that runs to its end shuffles a second time and discards the result.

use serde::{Deserialize, Serialize};

use super::mt::Mt;
use super::{Shuffle, Step, describe_seed, rule_first};

/// Ultralytics seeds its loader with this plus the user's seed.
pub const ULTRALYTICS_BASE: u32 = 0x5555_5554;
/// A user's seed is taken to be below this.
pub const SMALL_SEEDS: u32 = 100_000;
/// The outputs of one 64-bit draw, such as the seed that each new iterator draws for its workers.
pub const DRAW: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Torch {
    pub seed: u32,
    pub skip: u64,
    pub origin: Origin,
    pub replacement: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Origin {
    /// By a person or a library.
    Chosen,
    /// Output `at` of the global generator, after `torch.manual_seed(seed)`.
    Global { seed: u32, at: u64 },
    /// Found among all seeds, so presumably drawn at random.
    Recovered,
}

impl Torch {
    pub fn chosen(seed: u32, skip: u64) -> Torch {
        Torch { seed, skip, origin: Origin::Chosen, replacement: false }
    }

    pub fn indices(&self, n: u32) -> Vec<u32> {
        self.indices_from(Mt::at(self.seed, self.skip), n)
    }

    /// As `indices`, for a caller that has the generator in place already.
    pub fn indices_from(&self, mut mt: Mt, n: u32) -> Vec<u32> {
        if self.replacement {
            return (0..n).map(|_| mt.next_u32() % n).collect();
        }
        let mut order: Vec<u32> = (0..n).collect();
        for i in 0..n.saturating_sub(1) {
            order.swap(i as usize, (i + mt.next_u32() % (n - i)) as usize);
        }
        order
    }

    pub fn successors(&self, n: u32, rule: Option<Step>) -> Vec<(Step, Shuffle)> {
        // The steps of Ultralytics' `close_mosaic` happen once, and are no rule.
        let rule = rule.filter(|_| self.ultralytics_seed().is_none());
        let global = match self.origin {
            Origin::Global { seed, at } => Some((seed, at, Mt::at(seed, at))),
            _ => None,
        };
        let take = |step| match step {
            Step::Repeat => Some(*self),
            Step::NextSeed => Some(Torch { seed: self.seed.wrapping_add(1), ..*self }),
            Step::Advance(outputs) => Some(Torch { skip: self.skip.checked_add(outputs)?, ..*self }),
            Step::Redraw(outputs) => {
                let (seed, at, mut mt) = global.clone()?;
                let origin = Origin::Global { seed, at: at.checked_add(outputs)? };
                mt.skip(outputs);
                Some(Torch { seed: mt.next_u32(), skip: 0, origin, ..*self })
            }
            Step::Again { .. } => None,
        };
        rule_first(rule, &self.habits(n))
            .filter_map(|step| Some((step, Shuffle::Torch(take(step)?))))
            .collect()
    }

    /// The steps that loaders take from such a shuffle, the commonest first.
    fn habits(&self, n: u32) -> Vec<Step> {
        use Step::{Advance, NextSeed, Redraw, Repeat};
        let shuffle = u64::from(n.saturating_sub(1));
        let epoch = if self.replacement { n.into() } else { 2 * shuffle };
        let (persistent, fresh_workers, cut_short) =
            (Advance(epoch), Advance(epoch + DRAW), Advance(shuffle + DRAW));
        match self.origin {
            Origin::Recovered => Vec::new(),
            // Fresh workers; with a validation pass; persistent workers; accelerate over several ranks.
            Origin::Global { .. } => vec![Redraw(2 * DRAW), Redraw(3 * DRAW), Redraw(DRAW), persistent],
            // `close_mosaic` replaces the workers, which may have begun the next shuffle.
            Origin::Chosen if self.ultralytics_seed().is_some() => {
                vec![persistent, fresh_workers, Advance(epoch + shuffle + DRAW), cut_short]
            }
            Origin::Chosen if self.replacement => vec![persistent, fresh_workers],
            // Distributed samplers, with `set_epoch` and without; a sampler's own generator; endless samplers.
            Origin::Chosen if self.skip == 0 => vec![NextSeed, Repeat, persistent, Advance(shuffle)],
            Origin::Chosen => vec![fresh_workers, persistent, cut_short, Advance(shuffle), Repeat],
        }
    }

    pub fn step_to(&self, next: &Torch) -> Option<Step> {
        match (self.origin, next.origin) {
            _ if self.replacement != next.replacement => None,
            _ if self.seed == next.seed && self.skip < next.skip => {
                Some(Step::Advance(next.skip - self.skip))
            }
            (Origin::Global { seed, at }, Origin::Global { seed: next_seed, at: next_at }) => {
                (seed == next_seed && at < next_at).then(|| Step::Redraw(next_at - at))
            }
            _ if self.skip != next.skip => None,
            _ if self.seed.wrapping_add(1) == next.seed => Some(Step::NextSeed),
            // The same shuffle again is more often a rerun than a rule.
            _ => None,
        }
    }

    fn ultralytics_seed(&self) -> Option<u32> {
        let seed = self.seed.wrapping_sub(ULTRALYTICS_BASE);
        (self.origin == Origin::Chosen && self.skip > 0 && seed < SMALL_SEEDS).then_some(seed)
    }

    pub fn describe(&self, rule: Option<(Step, u32)>) -> String {
        if let Some(seed) = self.ultralytics_seed() {
            return format!("Ultralytics shuffle, seed {seed}");
        }
        let seed = match self.origin {
            Origin::Global { seed, .. } => format!("global seed {seed}"),
            Origin::Recovered => format!("recovered {}", describe_seed(self.seed.into(), rule)),
            Origin::Chosen if self.skip > 0 || self.replacement => format!("generator seed {}", self.seed),
            Origin::Chosen => describe_seed(self.seed.into(), rule.or(Some((Step::NextSeed, 0)))),
        };
        format!("torch {}, {seed}", if self.replacement { "sampling with replacement" } else { "shuffle" })
    }
}
