//! A mount's settings.

use std::path::PathBuf;
use std::time::Duration;

use foreread_host::paths::as_bytes;
use foreread_predictor::Tuning;
use foreread_shared_cache as shared_cache;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// Absolute, with links resolved, as are the other two directories.
    #[serde(with = "as_bytes")]
    pub source: PathBuf,
    #[serde(with = "as_bytes")]
    pub mountpoint: PathBuf,
    #[serde(with = "as_bytes")]
    pub cache_dir: PathBuf,
    pub cache_size: u64,
    pub memory: u64,
    /// How long a check against the source holds. `None`: indefinite.
    pub metadata_ttl: Option<Duration>,
    /// The user set the TTL. Otherwise it holds only for planned files at rest.
    pub ttl_covers_all_files: bool,
    pub read_only: bool,
    pub allow_other: bool,
    pub passthrough: bool,
    #[serde(with = "as_bytes::optional")]
    pub trace: Option<PathBuf>,
    /// A file made by `foreread freeze`, whose view of the source is served.
    #[serde(with = "as_bytes::optional")]
    pub frozen: Option<PathBuf>,
    /// The cache shrinks to leave this much free on its disk.
    pub min_free: u64,
    /// Past this many known names, idle directories are dropped.
    pub max_files: u32,
    pub search_cores: Option<u32>,
    pub shared_cache: Option<shared_cache::Settings>,
    pub limits: Limits,
    pub tuning: Tuning,
}

impl Config {
    /// How many seed searches may run at once. Idle priority does not shield a job in another cgroup, so by
    /// default half of the cores are left alone.
    pub fn searchers(&self) -> usize {
        // This count keeps to the cgroup's CPU quota and its cpuset.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.search_cores.map_or((cores / 2).max(2), |count| count as usize).min(cores)
    }
}

/// Rates are for each second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub source_bytes: Option<u64>,
    pub source_operations: Option<u64>,
    pub rules: Vec<LimitRule>,
}

/// Limits the traffic to the source of one user, one directory, or one user in one directory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LimitRule {
    pub uid: Option<u32>,
    /// Relative to the mount point.
    pub directory: Option<PathBuf>,
    pub read_bytes: Option<u64>,
    pub write_bytes: Option<u64>,
}
