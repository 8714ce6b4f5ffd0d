//! How much of a mount's `--cache-size` and `--memory` the plan may fill. The mount and the simulator both ask here.

use crate::{Settings, Tuning};

/// What the machine can give, which may be less than the mount is configured to take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Available {
    /// What the copies take now, plus what the cache disk has free above `--min-free`.
    pub disk_bytes: u64,
    /// The fetches that there are threads and descriptors for.
    pub fetches: u32,
}

impl Available {
    pub const UNLIMITED: Available = Available { disk_bytes: u64::MAX, fetches: u32::MAX };
}

/// What is set aside of the cache's size for the database, its log and the directories.
pub fn overhead(cache_size: u64) -> u64 {
    (cache_size / 128).clamp(512 << 10, 256 << 20).min(cache_size / 4)
}

/// The hard limit on the copies on disk, counted by [`crate::disk_cost`].
pub fn copies_limit(cache_size: u64) -> u64 {
    cache_size - overhead(cache_size)
}

/// The engine's settings for a mount whose cache size and memory are those of `configured`.
pub fn for_plan(configured: &Settings, available: Available) -> Settings {
    let on_disk = copies_limit(configured.disk_bytes).min(available.disk_bytes);
    let max_fetches = configured.tuning.max_fetches.min(available.fetches);
    Settings {
        // An evicted copy keeps its room until its last reader closes it.
        disk_bytes: on_disk - on_disk / 256,
        // The rest of the memory holds the pieces of large files that are read ahead.
        memory_bytes: configured.memory_bytes / 4 * 3,
        metadata_ttl: configured.metadata_ttl,
        tuning: Tuning { max_fetches, ..configured.tuning },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn plan(disk_bytes: u64, available: Available) -> (u64, u64, u32) {
        let tuning = Tuning { max_fetches: 100, ..Tuning::default() };
        let configured = Settings { disk_bytes, memory_bytes: 256 * MIB, metadata_ttl: None, tuning };
        let settings = for_plan(&configured, available);
        (settings.disk_bytes, settings.memory_bytes, settings.tuning.max_fetches)
    }

    #[test]
    fn the_plan_gets_the_lesser_of_what_is_configured_and_what_is_available() {
        assert_eq!(plan(32_768 * MIB, Available::UNLIMITED), (32_385 * MIB, 192 * MIB, 100));
        let scarce = Available { disk_bytes: 256 * MIB, fetches: 50 };
        assert_eq!(plan(32_768 * MIB, scarce), (255 * MIB, 192 * MIB, 50));
        assert_eq!(plan(0, Available::UNLIMITED).0, 0);
    }
}
