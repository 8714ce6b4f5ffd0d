//! Descriptors of files that are being read. Any may be closed at any time and is then opened again, so the
//! number of open files is not bound by `ulimit -n`.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foreread_fuse_shim::Pool;
use lru::LruCache;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::volume::bounded;
use crate::volume::source::SourceFile;

const MAX_SHARE: u64 = 4096;
const MAX_CLOSERS: usize = 64;
const CLOSE_POLL: Duration = Duration::from_millis(1);
const CLOSE_POLLS: u32 = 50;

/// What one use may take of the process's descriptors.
pub fn descriptor_share() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 5).clamp(4, MAX_SHARE) as usize
}

pub struct Descriptors {
    next_key: AtomicU64,
    sources: Mutex<LruCache<u64, Arc<SourceFile>>>,
    copies: Mutex<LruCache<u64, Arc<File>>>,
    /// Closing a file on NFS 4 costs a round trip.
    closer: Pool,
    closing: Arc<AtomicUsize>,
}

impl Descriptors {
    pub fn new() -> Descriptors {
        Descriptors {
            next_key: 0.into(),
            sources: Mutex::new(bounded(descriptor_share())),
            copies: Mutex::new(bounded(descriptor_share() / 2)),
            closer: Pool::new("close", MAX_CLOSERS),
            closing: Arc::default(),
        }
    }

    pub fn new_key(&self) -> u64 {
        self.next_key.fetch_add(1, Relaxed)
    }

    pub fn source(&self, key: u64) -> Option<Arc<SourceFile>> {
        self.sources.lock().get(&key).cloned()
    }

    pub fn keep_source(&self, key: u64, source: Arc<SourceFile>) {
        let displaced = self.sources.lock().push(key, source);
        displaced.into_iter().for_each(|(_, source)| self.close(source));
    }

    pub fn copy(&self, key: u64, open: impl FnOnce() -> Option<File>) -> Option<Arc<File>> {
        let kept = self.copies.lock().get(&key).cloned();
        kept.or_else(|| open().map(Arc::new).inspect(|file| drop(self.copies.lock().push(key, file.clone()))))
    }

    pub fn forget(&self, key: u64) {
        let (source, _copy) = (self.sources.lock().pop(&key), self.copies.lock().pop(&key));
        source.into_iter().for_each(|source| self.close(source));
    }

    /// Lets go of the file on another thread.
    pub fn close(&self, source: Arc<SourceFile>) {
        let closing = self.closing.clone();
        closing.fetch_add(1, Relaxed);
        let is_queued = self.closer.spawn(move || {
            drop(source);
            closing.fetch_sub(1, Relaxed);
        });
        self.closing.fetch_sub((!is_queued).into(), Relaxed);
    }

    /// Waits, briefly, for the closes under way.
    pub fn await_closes(&self) {
        (0..CLOSE_POLLS)
            .take_while(|_| self.closing.load(Relaxed) > 0)
            .for_each(|_| std::thread::sleep(CLOSE_POLL));
    }
}
