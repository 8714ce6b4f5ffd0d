//! File data in RAM, within `--memory`. The window's files come first. What they leave holds pieces of files
//! that are kept nowhere else, the oldest leaving first.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::lru::LruCache;

/// What a piece costs beyond its bytes. It also bounds their number.
const PIECE_OVERHEAD: u64 = 256;

pub struct Memory {
    pub limit: u64,
    used: Arc<AtomicU64>,
    /// By the object's key and the piece's offset.
    passing: Mutex<LruCache<(u64, u64), Bytes>>,
}

/// Counts for as long as anyone holds a part of it.
struct Counted {
    bytes: Bytes,
    used: Arc<AtomicU64>,
}

fn cost(bytes: &Bytes) -> u64 {
    bytes.len() as u64 + PIECE_OVERHEAD
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.used.fetch_sub(cost(&self.bytes), Relaxed);
    }
}

impl Memory {
    pub fn new(limit: u64) -> Memory {
        Memory { limit, used: Arc::default(), passing: Mutex::new(LruCache::unbounded()) }
    }

    /// Counts the bytes against the limit. `None` if no room can be made.
    pub fn hold(&self, bytes: &Bytes) -> Option<Bytes> {
        let grow = |used: u64| Some(used + cost(bytes)).filter(|&used| used <= self.limit);
        while self.used.fetch_update(Relaxed, Relaxed, grow).is_err() {
            self.passing.lock().pop_lru()?;
        }
        Some(Bytes::from_owner(Counted { bytes: bytes.clone(), used: self.used.clone() }))
    }

    pub fn keep_passing(&self, key: u64, offset: u64, bytes: &Bytes) {
        if let Some(held) = self.hold(bytes) {
            self.passing.lock().put((key, offset), held);
        }
    }

    pub fn passing(&self, key: u64, offset: u64) -> Option<Bytes> {
        self.passing.lock().peek(&(key, offset)).cloned()
    }

    /// A reader has gone past this piece, so it leaves before any that is still ahead of a reader.
    pub fn mark_read(&self, key: u64, offset: u64) {
        self.passing.lock().demote(&(key, offset));
    }
}
