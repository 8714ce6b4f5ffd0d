//! The cache directory: one file for each copy, and the hard limit on their size.
//!
//! A copy counts until its file is unlinked, which is when its last user lets go. So a copy that was evicted
//! while it is open still counts. The disk may stall at any time, so unlinks and looks at its free space
//! have threads of their own, and a disk that is stuck is left alone.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::ops::{AddAssign, Range};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use foreread_fuse_shim::{Call, Kernel, Pool};
use foreread_predictor::{budget, disk_cost};
use parking_lot::{Condvar, Mutex};

use super::index::Index;
use crate::counters::Counters;
use crate::lock_times::timed;
use crate::lru::{LruCache, bounded};
use crate::source::descriptor_share;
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
const MAX_DESCRIPTORS: usize = 24;
/// In all copies, beyond the first of each. They take about 200 MB of memory.
const MAX_EXTENTS: u64 = 1 << 22;
/// From asm-generic/fcntl.h.
const F_SETSIG: i32 = 10;

/// What a copy counts for.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub bytes: u64,
    extents: u64,
}

impl Room {
    /// An empty file's entry, and its row in the index.
    pub const FILE: Room = Room { bytes: disk_cost(0), extents: 0 };

    pub fn extent(range: Range<u64>) -> Room {
        Room { bytes: disk_cost(range.end - range.start) - disk_cost(0), extents: (range.start > 0).into() }
    }
}

impl AddAssign for Room {
    fn add_assign(&mut self, other: Room) {
        self.bytes += other.bytes;
        self.extents += other.extents;
    }
}

pub struct Directory {
    objects: PathBuf,
    index: Index,
    counters: Arc<Counters>,
    size: AtomicU64,
    min_free: u64,
    used: AtomicU64,
    extents: AtomicU64,
    /// The copies that were used last.
    descriptors: Mutex<LruCache<u64, Arc<File>>>,
    next_key: AtomicU64,
    failure: Mutex<Option<(Instant, String)>>,
    /// At unmount, letting go of a copy must not delete it.
    closed: AtomicBool,
    /// The disk's free bytes above the floor, which is negative below it.
    spare: AtomicI64,
    max_quick_reads: usize,
    reads: Watchdog,
    writes: Watchdog,
    trash: Mutex<Trash>,
    unlinked: Condvar,
    housekeeping: Pool,
}

#[derive(Default)]
struct Trash {
    /// The key and the room of each copy that is yet to be unlinked. The cache's own size bounds them.
    copies: Vec<(u64, Room)>,
    unlinkers: usize,
}

impl Directory {
    pub fn new(
        dir: &Path,
        size: u64,
        min_free: u64,
        index: Index,
        counters: Arc<Counters>,
    ) -> Arc<Directory> {
        // Keys from the clock are new even where the index that knew the old ones is lost.
        let first_key = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |now| now.as_micros() as u64);
        let directory = Directory {
            objects: dir.join("objects"),
            index,
            counters,
            size: size.into(),
            min_free,
            used: 0.into(),
            extents: 0.into(),
            descriptors: Mutex::new(bounded(MAX_DESCRIPTORS.min(descriptor_share() / 2))),
            next_key: first_key.into(),
            failure: Mutex::new(None),
            closed: false.into(),
            spare: 0.into(),
            max_quick_reads: Kernel::readers(),
            reads: Watchdog::default(),
            writes: Watchdog::default(),
            trash: Mutex::default(),
            unlinked: Condvar::new(),
            housekeeping: Pool::new("cache", MAX_UNLINKERS + 1),
        };
        directory.measure_free_space();
        Arc::new(directory)
    }

    pub fn index(&self) -> &Index {
        &self.index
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

    /// The disk may hang, so it never gets all the threads that take requests.
    pub fn may_read(&self, call: &Call) -> foreread_fuse_shim::Result<()> {
        if (self.reads.in_flight() as usize) < self.max_quick_reads { Ok(()) } else { call.may_wait() }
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
        let directory = self.clone();
        if !self.is_stuck() {
            self.housekeeping.spawn(move || {
                if let Some(_watched) = directory.begin_read() {
                    directory.measure_free_space();
                }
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

    /// A copy was found damaged or missing.
    pub fn note_fault(&self) {
        self.counters.cache_faults.add(1);
    }

    pub fn note_write(&self, written: Result<usize, &io::Error>) {
        let error = match written {
            Ok(len) => return self.counters.cache_bytes_written.add(len as u64),
            Err(error) => error,
        };
        self.note_fault();
        if self.recent_failure().is_none() {
            tracing::warn!("cannot write to the cache disk: {error}; reads go on from the source");
            *self.failure.lock() = Some((Instant::now(), error.to_string()));
        }
    }

    /// Counts a copy of an earlier run.
    pub fn adopt(&self, key: u64, room: Room) {
        self.used.fetch_add(room.bytes, Relaxed);
        self.extents.fetch_add(room.extents, Relaxed);
        self.next_key.fetch_max(key.saturating_add(1), Relaxed);
    }

    /// A copy now takes this many bytes, whether or not they fit.
    pub fn recount(&self, room: &mut Room, bytes: u64) {
        self.used.fetch_add(bytes.wrapping_sub(room.bytes), Relaxed);
        room.bytes = bytes;
    }

    /// Counts what a copy is about to add. False where there is no room.
    pub fn reserve(&self, room: Room) -> bool {
        let grow = |used: u64| used.checked_add(room.bytes).filter(|&used| used <= self.limit());
        let take = || {
            self.spare.load(Relaxed) >= room.bytes as i64
                && self.used.fetch_update(Relaxed, Relaxed, grow).is_ok()
        };
        if self.extents.load(Relaxed) + room.extents > MAX_EXTENTS {
            return false;
        }
        if !take() {
            // The copies that were evicted to make this room may not be unlinked yet.
            let mut trash = self.trash.lock();
            while !take() {
                if trash.unlinkers == 0 || self.unlinked.wait_for(&mut trash, STALL).timed_out() {
                    return false;
                }
            }
        }
        self.spare.fetch_sub(room.bytes as i64, Relaxed);
        self.extents.fetch_add(room.extents, Relaxed);
        true
    }

    /// Whether a file would fit with nothing evicted for it.
    pub fn has_room_for(&self, bytes: u64) -> bool {
        self.used.load(Relaxed) + disk_cost(bytes) <= self.available().min(self.limit()) / 64 * 63
    }

    pub fn create(&self, key: u64) -> io::Result<Arc<File>> {
        let path = self.path(key);
        let create = || OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&path);
        let file = create().or_else(|error| match (error.kind(), path.parent()) {
            (io::ErrorKind::NotFound, Some(shard)) => {
                DirBuilder::new().recursive(true).mode(0o700).create(shard).and_then(|()| create())
            }
            _ => Err(error),
        })?;
        Ok(self.keep_descriptor(key, file))
    }

    pub fn open(&self, key: u64) -> io::Result<Arc<File>> {
        let kept = timed("descriptors", self.descriptors.lock()).get(&key).cloned();
        match kept {
            Some(file) => Ok(file),
            None => {
                Ok(self.keep_descriptor(key, OpenOptions::new().read(true).write(true).open(self.path(key))?))
            }
        }
    }

    fn keep_descriptor(&self, key: u64, file: File) -> Arc<File> {
        let file = Arc::new(file);
        // The one that it displaces is closed once the lock is free.
        let _displaced = timed("descriptors", self.descriptors.lock()).push(key, file.clone());
        file
    }

    pub fn close_descriptors(&self) {
        let mut descriptors = self.descriptors.lock();
        let closed_unlocked: Vec<_> = std::iter::from_fn(|| descriptors.pop_lru()).collect();
        drop(descriptors);
        drop(closed_unlocked);
    }

    fn close_descriptor(&self, key: u64) {
        let _closed_unlocked = self.descriptors.lock().pop(&key);
    }

    /// Whether the copy's file is open, other than in this module. The kernel grants a write lease only if it is not.
    pub fn is_open_elsewhere(&self, key: u64) -> bool {
        let Some(_watched) = self.begin_read() else { return false };
        self.close_descriptor(key);
        let Ok(file) = File::open(self.path(key)) else { return false };
        // SAFETY: these calls take no pointers. The lease ends with the descriptor, and until then its breaking sends
        // a signal that does nothing.
        let leased = unsafe {
            libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGWINCH);
            libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK)
        };
        leased == -1 && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
    }

    /// It never waits for the disk.
    pub fn delete(self: &Arc<Self>, key: u64, room: Room) {
        if self.closed.load(Relaxed) {
            return;
        }
        let mut trash = timed("trash", self.trash.lock());
        trash.copies.push((key, room));
        if trash.unlinkers < MAX_UNLINKERS.min(trash.copies.len()) {
            trash.unlinkers += 1;
            drop(trash);
            let directory = self.clone();
            self.housekeeping.spawn(move || directory.empty_trash());
        }
    }

    fn empty_trash(&self) {
        loop {
            let mut trash = timed("trash", self.trash.lock());
            let next = trash.copies.pop();
            trash.unlinkers -= usize::from(next.is_none());
            drop(trash);
            self.unlinked.notify_all();
            let Some((key, room)) = next else { return };
            let _watched = self.writes.watch();
            self.close_descriptor(key);
            let _ = std::fs::remove_file(self.path(key));
            self.used.fetch_sub(room.bytes, Relaxed);
            self.extents.fetch_sub(room.extents, Relaxed);
            self.spare.fetch_add(room.bytes as i64, Relaxed);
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
