//! What a reader would wait for one small file on the bare source, judged by the mount's own fetches.

use std::time::Duration;

/// NFS takes this many round trips for a small file, and one for a check.
pub const TRIPS_FOR_A_FILE: f64 = 3.0;
const BLOCK: u32 = 64;

#[derive(Default)]
pub struct FileCost {
    fetches: LowestMean,
    checks: LowestMean,
}

impl FileCost {
    pub fn fetched(&mut self, took: Duration) {
        self.fetches.add(took);
    }

    pub fn checked(&mut self, took: Duration) {
        self.checks.add(took);
    }

    /// In seconds. A run from a warm cache fetches nothing, and only checks.
    pub fn estimate(&self) -> Option<f64> {
        self.fetches.get().or(self.checks.get().map(|check| check * TRIPS_FOR_A_FILE))
    }
}

/// The lowest mean of any block of samples. In the others, prefetches queued behind one another.
#[derive(Default)]
struct LowestMean {
    sum: f64,
    count: u32,
    lowest: Option<f64>,
}

impl LowestMean {
    fn add(&mut self, took: Duration) {
        (self.sum, self.count) = (self.sum + took.as_secs_f64(), self.count + 1);
        if self.count == BLOCK {
            let mean = self.sum / f64::from(BLOCK);
            *self = LowestMean {
                lowest: Some(self.lowest.map_or(mean, |low| low.min(mean))),
                sum: 0.0,
                count: 0,
            };
        }
    }

    fn get(&self) -> Option<f64> {
        self.lowest.or((self.count > 0).then(|| self.sum / f64::from(self.count)))
    }
}
