//! The budgets that the plan keeps to, and the knobs that `foreread tune` turns.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Room on the cache disk, counted by [`crate::disk_cost`].
    pub disk_bytes: u64,
    /// Room in the RAM window.
    pub memory_bytes: u64,
    /// How long a check against the source holds. `None`: for ever.
    pub metadata_ttl: Option<Duration>,
    pub tuning: Tuning,
}

/// The `[tuning]` table of the config file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Tuning {
    /// The most prefetches in flight, over all streams. Below it, their number follows what the jobs need.
    pub max_fetches: u32,
    /// The lookahead, as a multiple of what a stream reads during one fetch.
    pub lookahead_factor: f64,
}

impl Default for Tuning {
    fn default() -> Self {
        Tuning { max_fetches: 1024, lookahead_factor: 8.0 }
    }
}
