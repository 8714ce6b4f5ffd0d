//! A fixed shuffle beneath the sampler: `random_split`, `datasets.shuffle` or a shuffled data frame.

use serde::{Deserialize, Serialize};

use super::Shuffle;

/// The first `len` items of a shuffled list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subset {
    pub shuffle: Shuffle,
    pub len: u32,
}

impl Subset {
    pub fn members(&self, n: u32) -> Vec<u32> {
        let mut members = self.shuffle.indices(n);
        members.truncate(self.len as usize);
        members
    }

    pub fn len_within(&self, n: u32) -> u32 {
        self.len.min(n)
    }

    pub fn describe(&self) -> String {
        match &self.shuffle {
            Shuffle::Torch(torch) => format!("a random_split of {} with seed {}", self.len, torch.seed),
            Shuffle::Classic(classic) => format!("a {}", classic.describe(None)),
            Shuffle::Shards(shards) => format!("a {}", shards.describe(None)),
        }
    }
}
