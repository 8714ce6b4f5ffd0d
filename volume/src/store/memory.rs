//! File data in RAM, within `--memory`. What the plan holds there comes first. What that leaves holds *passing* pieces,
//! which are kept nowhere else and leave the oldest first.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

use super::Content;
use crate::lru::{LruCache, bounded};

/// What a piece costs beyond its bytes. It also bounds their number.
const PIECE_OVERHEAD: u64 = 256;
const MAX_PASSING: usize = 1 << 14;

pub struct Memory {
    limit: u64,
    used: Arc<AtomicU64>,
    /// By the content's key and the piece's offset.
    passing: Mutex<LruCache<(u64, u64), Weak<Content>>>,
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

fn evict(((_, offset), content): ((u64, u64), Weak<Content>)) {
    if let Some(content) = content.upgrade() {
        content.drop_piece(offset);
    }
}

impl Memory {
    pub fn new(limit: u64) -> Memory {
        Memory { limit, used: Arc::default(), passing: Mutex::new(bounded(MAX_PASSING)) }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Counts a staged piece against the limit. If no room can be made, the piece goes, and the result is false.
    pub fn hold(&self, content: &Content, offset: u64, bytes: Bytes) -> bool {
        let grow = |used: u64| Some(used + cost(&bytes)).filter(|&used| used <= self.limit);
        while self.used.fetch_update(Relaxed, Relaxed, grow).is_err() {
            let Some(oldest) = self.passing.lock().pop_lru() else {
                content.drop_piece(offset);
                return false;
            };
            evict(oldest);
        }
        content.replace_piece(offset, Bytes::from_owner(Counted { bytes, used: self.used.clone() }));
        true
    }

    /// As `hold`, until the room is needed.
    pub fn hold_in_passing(&self, content: &Arc<Content>, offset: u64, bytes: Bytes) {
        if self.hold(content, offset, bytes) {
            let key = (content.key, offset);
            let displaced = self.passing.lock().push(key, Arc::downgrade(content));
            displaced.filter(|(other, _)| *other != key).into_iter().for_each(evict);
        }
    }

    /// Its readers have closed it. The pieces would otherwise keep it from being fetched again, to a disk that has room.
    pub fn drop_passing(&self, content: &Content) {
        let mut offsets = content.piece_offsets();
        let mut passing = self.passing.lock();
        offsets.retain(|&offset| passing.pop(&(content.key, offset)).is_some());
        drop(passing);
        offsets.into_iter().for_each(|offset| content.drop_piece(offset));
    }

    /// A reader has gone past this piece, so it leaves before any that is still ahead of a reader.
    pub fn mark_read(&self, content: &Content, offset: u64) {
        self.passing.lock().demote(&(content.key, offset));
    }
}
