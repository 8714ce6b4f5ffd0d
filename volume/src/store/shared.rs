//! The tier that nodes share. Whoever takes bytes from it must have found out first that the source lets the reader in.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foreread_shared_cache::{ChunkId, SharedCache};

use crate::version::Version;

/// A range's place in the shared cache.
pub struct Slot {
    pub(super) cache: Arc<SharedCache>,
    pub(super) path: Vec<u8>,
    /// With the source's own stamps.
    pub(super) version: Version,
    pub(super) range: Range<u64>,
}

impl Slot {
    fn id(&self) -> ChunkId<'_> {
        let Version { size, mtime, ctime, ino } = self.version;
        let (offset, len) = (self.range.start, self.range.end - self.range.start);
        ChunkId { path: &self.path, size, mtime, ctime, ino, offset, len }
    }

    pub fn get(&self) -> Option<Bytes> {
        self.cache.get(self.id())
    }

    /// Only for bytes that the source has shown to be of this version.
    pub fn offer(&self, bytes: &[u8], may_wait: bool) {
        self.cache.offer(self.id(), bytes, may_wait);
    }
}
