//! The cache directory: one file for each copy, and the hard limit on their size.
//!
//! A copy counts until its file is unlinked, which is when its last user lets go. So a copy that was evicted
//! while it is open still counts. The disk may stall at any time, so unlinks and looks at its free space
//! have threads of their own, and a disk that is stuck is left alone.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use foreread_fuse_shim::Pool;
use foreread_predictor::{budget, disk_cost};
use parking_lot::{Condvar, Mutex};

use super::index::Index;
use crate::counters::Counters;
use crate::lock_times::timed;
use crate::watchdog::{Watchdog, Watched};

/// Spreads creations and unlinks over several directory locks.
const SHARDS: u64 = 16;
/// After a failed write the cache does not grow for this long.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Inodes left to others on the cache's disk.
const MIN_FREE_INODES: u64 = 16;
/// A disk that finishes nothing for this long is stuck.
pub const STALL: Duration = Duration::from_secs(1);
const MAX_UNLINKERS: usize = 4;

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
    /// The disk's free bytes above the floor, which is negative below it.
    spare: AtomicI64,
    reads: Watchdog,
    writes: Watchdog,
    trash: Mutex<Trash>,
    unlinked: Condvar,
    housekeeping: Pool,
}

#[derive(Default)]
struct Trash {
    /// The key and the size of each copy that is yet to be unlinked. The cache's own size bounds them.
    copies: Vec<(u64, u64)>,
    unlinkers: usize,
}

impl Store {
    pub fn new(dir: &Path, size: u64, min_free: u64, index: Index, counters: Arc<Counters>) -> Arc<Store> {
        // Keys from the clock are new even where the index that knew the old ones is lost.
        let first_key = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |now| now.as_micros() as u64);
        let store = Store {
            objects: dir.join("objects"),
            index,
            counters,
            size: size.into(),
            min_free,
            used: 0.into(),
            next_key: first_key.into(),
            failure: Mutex::new(None),
            closed: false.into(),
            spare: 0.into(),
            reads: Watchdog::default(),
            writes: Watchdog::default(),
            trash: Mutex::default(),
            unlinked: Condvar::new(),
            housekeeping: Pool::new("cache", MAX_UNLINKERS + 1),
        };
        store.measure_free_space();
        Arc::new(store)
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
        budget::copies_limit(self.size())
    }

    fn path(&self, key: u64) -> PathBuf {
        self.objects.join(format!("{:x}/{key:x}", key % SHARDS))
    }

    /// `None` while reads of the disk are stuck.
    pub fn begin_read(&self) -> Option<Watched<'_>> {
        (self.reads.silence() < STALL).then(|| self.reads.watch())
    }

    pub fn begin_write(&self) -> Option<Watched<'_>> {
        (!self.is_stuck()).then(|| self.writes.watch())
    }

    pub fn reads_in_flight(&self) -> u32 {
        self.reads.in_flight()
    }

    pub fn is_stuck(&self) -> bool {
        self.reads.silence().max(self.writes.silence()) >= STALL
    }

    fn measure_free_space(&self) {
        let spare = rustix::fs::statvfs(self.objects.parent().unwrap_or(&self.objects)).map(|disk| {
            let spare = i128::from(disk.f_bavail) * i128::from(disk.f_frsize) - i128::from(self.min_free);
            if disk.f_files > 0 && disk.f_favail < MIN_FREE_INODES { spare.min(0) } else { spare }
        });
        let most = i128::from(i64::MAX / 2);
        self.spare.store(spare.unwrap_or(most).clamp(-most, most) as i64, Relaxed);
    }

    /// Looks at the disk's free space on another thread, and then calls `measured`.
    pub fn refresh(self: &Arc<Self>, measured: impl FnOnce() + Send + 'static) {
        let store = self.clone();
        if !self.is_stuck() {
            self.housekeeping.spawn(move || {
                store.begin_read().inspect(|_| store.measure_free_space());
                measured();
            });
        }
    }

    fn recent_failure(&self) -> Option<String> {
        let failure = self.failure.lock();
        failure.as_ref().filter(|(at, _)| at.elapsed() < REST_AFTER_FAILURE).map(|(_, cause)| cause.clone())
    }

    /// What the copies take now, and what they may add on this disk.
    pub fn available(&self) -> u64 {
        let may_grow = self.recent_failure().is_none() && !self.is_stuck();
        let spare = self.spare.load(Relaxed).min(if may_grow { i64::MAX } else { 0 });
        self.used.load(Relaxed).saturating_add_signed(spare)
    }

    pub fn problem(&self) -> Option<String> {
        let failing = self.recent_failure().map(|cause| format!("the cache disk is failing: {cause}"));
        let stuck = self.is_stuck().then(|| "the cache disk does not answer".to_string());
        let full = (self.spare.load(Relaxed) <= 0)
            .then(|| "the cache disk is full, or down to --min-free".to_string());
        let advice = "; reads go on from the source: free or repair that disk, or choose another --cache-dir";
        stuck.or(failing).or(full).map(|trouble| trouble + advice)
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

    /// A file that was counted at `before` bytes now has `after`.
    pub fn recount(&self, before: u64, after: u64) {
        self.used.fetch_add(disk_cost(after).wrapping_sub(disk_cost(before)), Relaxed);
    }

    fn reserve(&self, cost: u64) -> bool {
        let grow = |used: u64| used.checked_add(cost).filter(|&used| used <= self.limit());
        self.spare.load(Relaxed) >= cost as i64 && self.used.fetch_update(Relaxed, Relaxed, grow).is_ok()
    }

    /// Whether a file would fit with nothing evicted for it.
    pub fn has_room_for(&self, bytes: u64) -> bool {
        self.used.load(Relaxed) + disk_cost(bytes) <= self.available().min(self.limit()) / 64 * 63
    }

    /// Makes a copy's file and counts it. `None` where there is no room, or the disk fails.
    pub fn create(&self, key: u64, bytes: u64) -> Option<File> {
        let cost = disk_cost(bytes);
        if !self.reserve(cost) {
            // The copies that were evicted to make this room may not be unlinked yet.
            let mut trash = self.trash.lock();
            while !self.reserve(cost) {
                if trash.unlinkers == 0 || self.unlinked.wait_for(&mut trash, STALL).timed_out() {
                    return None;
                }
            }
        }
        self.spare.fetch_sub(cost as i64, Relaxed);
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

    /// It never waits for the disk.
    pub fn delete(self: &Arc<Self>, key: u64, bytes: u64) {
        if self.closed.load(Relaxed) {
            return;
        }
        let mut trash = timed("trash", self.trash.lock());
        trash.copies.push((key, bytes));
        if trash.unlinkers < MAX_UNLINKERS.min(trash.copies.len()) {
            trash.unlinkers += 1;
            drop(trash);
            let store = self.clone();
            self.housekeeping.spawn(move || store.empty_trash());
        }
    }

    fn empty_trash(&self) {
        loop {
            let mut trash = timed("trash", self.trash.lock());
            let next = trash.copies.pop();
            trash.unlinkers -= usize::from(next.is_none());
            drop(trash);
            self.unlinked.notify_all();
            let Some((key, bytes)) = next else { return };
            let _watched = self.writes.watch();
            let _ = std::fs::remove_file(self.path(key));
            self.used.fetch_sub(disk_cost(bytes), Relaxed);
            self.spare.fetch_add(disk_cost(bytes) as i64, Relaxed);
            self.index.delete(key);
        }
    }

    /// Waits until every deleted copy is off the disk, unless that is stuck.
    pub fn await_deletions(&self) {
        let mut trash = self.trash.lock();
        while trash.unlinkers > 0 && !self.unlinked.wait_for(&mut trash, STALL).timed_out() {}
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
        self.await_deletions();
        self.index.flush();
    }
}
