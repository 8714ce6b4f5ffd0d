//! WebDataset's shard order.
//!
//! Worker w of W takes shards w, w + W, …, and draws them from a buffer with Python's generator. Every worker
//! has the same seed. The epoch is their sequences dealt in turn, one shard at a time.

use serde::{Deserialize, Serialize};

use super::mt::Mt;
use super::{Shuffle, Step, describe_seed, rule_first};

/// How many shards WebDataset buffers before it yields the first.
const INITIAL_BUFFER: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shards {
    pub seed: u64,
    /// Over all ranks.
    pub workers: u32,
    /// The `shardshuffle` argument.
    pub buffer: u32,
}

impl Shards {
    /// The usual `shardshuffle` arguments. Up to the initial buffer's size, all give the same order.
    pub fn usual_buffers(n: u32, workers: u32) -> &'static [u32] {
        if n <= workers.saturating_mul(INITIAL_BUFFER) { &[100] } else { &[100, 1000, 2000] }
    }

    pub fn indices(&self, n: u32) -> Vec<u32> {
        let workers = self.workers.max(1);
        let seeded = Mt::python(self.seed);
        let mut order = vec![0; n as usize];
        for worker in 0..workers.min(n) {
            let own = (worker..n).step_by(workers as usize);
            for (position, shard) in own.clone().zip(self.draw(seeded.clone(), own)) {
                order[position as usize] = shard;
            }
        }
        order
    }

    fn draw(&self, mut mt: Mt, mut shards: impl Iterator<Item = u32>) -> Vec<u32> {
        let mut pick =
            |buffer: &mut Vec<u32>| buffer.swap_remove(mt.python_below(buffer.len() as u32) as usize);
        let (mut buffer, mut drawn) = (Vec::new(), Vec::new());
        while let Some(shard) = shards.next() {
            buffer.push(shard);
            if buffer.len() < self.buffer as usize {
                buffer.extend(shards.next());
            }
            if buffer.len() >= self.buffer.min(INITIAL_BUFFER) as usize {
                drawn.push(pick(&mut buffer));
            }
        }
        while !buffer.is_empty() {
            drawn.push(pick(&mut buffer));
        }
        drawn
    }

    pub fn successors(&self, rule: Option<Step>) -> Vec<(Step, Shuffle)> {
        // Only `detshuffle` adds the epoch to the seed.
        rule_first(rule, &[Step::Repeat, Step::NextSeed])
            .map(|step| {
                let seed = self.seed.wrapping_add((step == Step::NextSeed).into());
                (step, Shuffle::Shards(Shards { seed, ..*self }))
            })
            .collect()
    }

    pub fn step_to(&self, next: &Shards) -> Option<Step> {
        (Shards { seed: self.seed.wrapping_add(1), ..*self } == *next).then_some(Step::NextSeed)
    }

    pub fn describe(&self, rule: Option<(Step, u32)>) -> String {
        format!("WebDataset shard shuffle, {}", describe_seed(self.seed, rule))
    }
}
