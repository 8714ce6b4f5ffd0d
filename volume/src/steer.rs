//! What the control server may see of a running mount, and do to it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use foreread_predictor::{PlanReport, Usage};
use foreread_proto::control::{SharedCache, Totals};

use crate::config::Config;

#[derive(Clone, Debug, Default)]
pub struct NamedUsage {
    pub counts: Usage,
    /// The path of each of `counts.slowest`.
    pub slowest_paths: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub uptime: Duration,
    /// How often the supervisor has restarted the server.
    pub restarts: u32,
    pub passthrough: bool,
    pub pids_hidden: bool,
    pub cache_size: u64,
    pub memory: u64,
    pub cached_files: u64,
    pub known_files: u64,
    pub open_handles: u64,
    /// A recent average for one operation.
    pub source_latency: Duration,
    pub source_bytes_per_second: u64,
    /// A limit delayed traffic in the last few seconds.
    pub limited: bool,
    /// What is wrong with the source or a cache, each with its remedy.
    pub problems: Vec<String>,
    pub shared_cache: Option<SharedCache>,
    pub totals: Totals,
    /// Time that callers waited for the source in writes, creates, fsyncs, closes and other changes.
    pub write_wait: Duration,
    /// The same in lookups, stats and listings. A lookup that led to an open counts as a reader's stall instead.
    pub metadata_wait: Duration,
    /// Time that callers slept in requests apart from those waits, if it could be sampled.
    pub call_wait: Option<Duration>,
    pub plan: PlanReport,
    pub usage: NamedUsage,
    /// The directory of each of `plan.streams`, relative to the mount point.
    pub stream_roots: Vec<PathBuf>,
    /// The most opened files, with their counts.
    pub hottest: Vec<(PathBuf, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileOperation {
    Warm,
    /// Counts what is cached, and fetches nothing.
    Check,
    Pin,
    Unpin,
    Evict,
    Refresh,
}

#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub files_total: u64,
    pub files_done: u64,
    /// Of `files_done`, those that are whole on the cache disk afterwards.
    pub files_cached: u64,
    pub bytes_done: u64,
    pub bytes_cached: u64,
    pub failures: u64,
    /// The first few of the failures.
    pub errors: Vec<(PathBuf, String)>,
}

#[derive(Clone, Debug)]
pub enum PathHint {
    Seed(u64),
    List(Vec<PathBuf>),
    Order(Vec<PathBuf>),
    Ranges { paths: Vec<PathBuf>, ranges: Vec<PathRange> },
    Indices { len: Option<u32>, indices: Vec<u32> },
}

/// A range of one of a hint's paths. A length of 0 stands for the whole file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathRange {
    /// The path's index.
    pub path: u32,
    pub offset: u64,
    pub length: u64,
}

/// The process at the other end of the control socket. The source is read with its rights.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub uid: u32,
    pub gid: u32,
    pub pid: u32,
}

/// Paths are relative to the mount point. Calls may wait for the source, except `snapshot`.
pub trait Steer: Send + Sync + 'static {
    fn snapshot(&self) -> Snapshot;

    /// What the job of the `foreread run` with this pid has read. It is told once.
    fn end_run(&self, run: u32) -> NamedUsage;

    /// Applies `operation` to the files at and below `paths`. It stops early once `report` returns false.
    fn apply(
        &self,
        peer: Peer,
        operation: FileOperation,
        paths: &[&Path],
        report: &mut dyn FnMut(&Progress) -> bool,
    ) -> Progress;

    /// Returns how many of the hint's paths were not found.
    fn hint(&self, peer: Peer, hint: PathHint) -> io::Result<u64>;

    /// Takes the new limits, cache size and tuning. Other settings need a remount.
    fn reconfigure(&self, config: &Config);
}
