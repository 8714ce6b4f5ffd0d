//! The cache directory: one file for each copy, and the hard limit on their size.
//!
//! A copy counts until its file is unlinked, which is when its last user lets go. So a copy that was evicted
//! while it is open still counts.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use foreread_predictor::disk_cost;
use parking_lot::Mutex;

use super::index::Index;
use crate::volume::counters::Counters;

/// Spreads creations and unlinks over several directory locks.
const SHARDS: u64 = 16;
/// After a failed write the cache does not grow for this long.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Inodes left to others on the cache's disk.
const MIN_FREE_INODES: u64 = 16;

pub struct Store {
    objects: PathBuf,
    pub index: Index,
    pub counters: Arc<Counters>,
    size: AtomicU64,
    min_free: u64,
    used: AtomicU64,
    next_key: AtomicU64,
    failure: Mutex<Option<(Instant, String)>>,
    /// At unmount, letting go of a copy must not delete it.
    closed: AtomicBool,
}

/// What is set aside of the cache's size for the database, its log and the directories.
pub fn overhead(cache_size: u64) -> u64 {
    (cache_size / 128).clamp(512 << 10, 256 << 20).min(cache_size / 4)
}

impl Store {
    pub fn new(dir: &Path, size: u64, min_free: u64, index: Index, counters: Arc<Counters>) -> Store {
        // Keys from the clock are new even where the index that knew the old ones is lost.
        let first_key = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |now| now.as_micros() as u64);
        Store {
            objects: dir.join("objects"),
            index,
            counters,
            size: size.into(),
            min_free,
            used: 0.into(),
            next_key: first_key.into(),
            failure: Mutex::new(None),
            closed: false.into(),
        }
    }

    pub fn new_key(&self) -> u64 {
        self.next_key.fetch_add(1, Relaxed)
    }

    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    pub fn resize(&self, size: u64) {
        self.size.store(size, Relaxed);
    }

    fn limit(&self) -> u64 {
        self.size() - overhead(self.size())
    }

    fn path(&self, key: u64) -> PathBuf {
        self.objects.join(format!("{:x}/{key:x}", key % SHARDS))
    }

    /// The disk's free bytes above the floor, which is negative below it.
    fn spare(&self) -> i128 {
        let Ok(disk) = rustix::fs::statvfs(self.objects.parent().unwrap_or(&self.objects)) else {
            return i128::from(u64::MAX);
        };
        let spare = i128::from(disk.f_bavail) * i128::from(disk.f_frsize) - i128::from(self.min_free);
        if disk.f_files > 0 && disk.f_favail < MIN_FREE_INODES { spare.min(0) } else { spare }
    }

    fn recent_failure(&self) -> Option<String> {
        let failure = self.failure.lock();
        failure.as_ref().filter(|(at, _)| at.elapsed() < REST_AFTER_FAILURE).map(|(_, cause)| cause.clone())
    }

    /// What the plan may fill now. It is a little under the limit, for copies on their way out.
    pub fn room(&self) -> u64 {
        let spare = if self.recent_failure().is_some() { self.spare().min(0) } else { self.spare() };
        let on_this_disk = (i128::from(self.used.load(Relaxed)) + spare).clamp(0, self.limit().into()) as u64;
        on_this_disk - self.limit().min(on_this_disk) / 256
    }

    pub fn problem(&self) -> Option<String> {
        let failing = self.recent_failure().map(|cause| format!("the cache disk is failing: {cause}"));
        let full = (self.spare() <= 0).then(|| "the cache disk is full, or down to --min-free".to_string());
        let advice = "; reads go on from the source: free or repair that disk, or choose another --cache-dir";
        failing.or(full).map(|trouble| trouble + advice)
    }

    pub fn note_failure(&self, error: &io::Error) {
        self.counters.cache_faults.add(1);
        if self.recent_failure().is_none() {
            tracing::warn!("cannot write to the cache disk: {error}; reads go on from the source");
            *self.failure.lock() = Some((Instant::now(), error.to_string()));
        }
    }

    /// Counts a copy of an earlier run.
    pub fn adopt(&self, key: u64, bytes: u64) {
        self.used.fetch_add(disk_cost(bytes), Relaxed);
        self.next_key.fetch_max(key + 1, Relaxed);
    }

    /// Makes a copy's file and counts it. `None` where there is no room, or the disk fails.
    pub fn create(&self, key: u64, bytes: u64) -> Option<File> {
        let cost = disk_cost(bytes);
        if i128::from(cost) > self.spare() {
            return None;
        }
        let grow = |used: u64| used.checked_add(cost).filter(|&used| used <= self.limit());
        self.used.fetch_update(Relaxed, Relaxed, grow).ok()?;
        let path = self.path(key);
        let create = || OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        let created = create().or_else(|error| match (error.kind(), path.parent()) {
            (io::ErrorKind::NotFound, Some(shard)) => {
                DirBuilder::new().recursive(true).mode(0o700).create(shard).and_then(|()| create())
            }
            _ => Err(error),
        });
        let failed = |error: &io::Error| {
            self.used.fetch_sub(cost, Relaxed);
            self.note_failure(error);
        };
        created.inspect_err(failed).ok()
    }

    pub fn open(&self, key: u64, write: bool) -> io::Result<File> {
        OpenOptions::new().read(!write).write(write).open(self.path(key))
    }

    pub fn delete(&self, key: u64, bytes: u64) {
        if !self.closed.load(Relaxed) {
            let _ = std::fs::remove_file(self.path(key));
            self.used.fetch_sub(disk_cost(bytes), Relaxed);
            self.index.delete(key);
        }
    }

    /// Deletes the files that a crash, or the loss of the index, left unlisted. `indexed` is sorted, and the
    /// keys in `own` belong to this server.
    pub fn sweep(&self, indexed: &[u64], own: impl Fn() -> std::ops::RangeInclusive<u64>) {
        let shards = (0..SHARDS).filter_map(|shard| self.objects.join(format!("{shard:x}")).read_dir().ok());
        for entry in shards.flatten().flatten() {
            let key = entry.file_name().to_str().and_then(|name| u64::from_str_radix(name, 16).ok());
            if key.is_some_and(|key| indexed.binary_search(&key).is_err() && !own().contains(&key)) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }

    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.index.flush();
    }
}
