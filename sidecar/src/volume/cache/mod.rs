//! Where the bytes of each version of a file are kept. The predictor decides what is kept; this module
//! keeps it safely, and within the limits whatever the predictor says.

mod disk_copy;
mod index;
mod memory;
mod store;

use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;
use parking_lot::Mutex;
use smallvec::SmallVec;

pub use disk_copy::DiskCopy;
pub use index::{Database, Index, Row};
pub use memory::Memory;
pub use store::{Store, overhead};

use super::source::User;
use super::version::Version;

/// The unit of fetching and of checksums: one READ of NFS at its usual size. It is part of the cache's format.
pub const CHUNK: u64 = 1 << 20;
const MAX_REMEMBERED_READERS: usize = 32;

/// An empty file has one empty chunk.
pub fn chunk_count(size: u64) -> usize {
    size.div_ceil(CHUNK).max(1) as usize
}

pub fn chunk_range(size: u64, index: usize) -> Range<u64> {
    let start = (index as u64 * CHUNK).min(size);
    start..size.min(start + CHUNK)
}

/// One version of one file. Its bytes never change.
pub struct Object {
    pub key: u64,
    pub version: Version,
    /// See [`Version::is_settled`].
    pub is_settled: bool,
    /// Those whom the source let open this version. A change of mode or ACL makes a new version.
    readers: Mutex<SmallVec<[u64; 1]>>,
    pub body: Body,
}

pub enum Body {
    Disk(DiskCopy),
    Memory(Box<[OnceLock<Bytes>]>),
    /// Kept nowhere: its pieces only pass through memory.
    Passing,
}

impl Body {
    pub fn in_memory(size: u64) -> Body {
        Body::Memory((0..chunk_count(size)).map(|_| OnceLock::new()).collect())
    }
}

impl Object {
    pub fn new(key: u64, version: Version, is_settled: bool, reader: u64, body: Body) -> Object {
        Object { key, version, is_settled, readers: Mutex::new([reader].into()), body }
    }

    pub fn is_small(&self) -> bool {
        self.version.size <= CHUNK
    }

    pub fn allows(&self, user: &User) -> bool {
        self.readers.lock().contains(&user.fingerprint)
    }

    pub fn allow(&self, user: &User) {
        let mut readers = self.readers.lock();
        if !readers.contains(&user.fingerprint) {
            readers.truncate(MAX_REMEMBERED_READERS - 1);
            readers.insert(0, user.fingerprint);
        }
    }

    pub fn disk_copy(&self) -> Option<&DiskCopy> {
        if let Body::Disk(copy) = &self.body { Some(copy) } else { None }
    }

    pub fn in_memory(&self, index: usize) -> Option<Bytes> {
        if let Body::Memory(chunks) = &self.body { chunks.get(index)?.get().cloned() } else { None }
    }

    /// Whether chunks that are fetched stay.
    pub fn is_kept(&self) -> bool {
        match &self.body {
            Body::Disk(copy) => !copy.is_lost(),
            Body::Memory(_) => true,
            Body::Passing => false,
        }
    }

    pub fn has(&self, index: usize) -> bool {
        match &self.body {
            Body::Disk(copy) => copy.has(index),
            Body::Memory(chunks) => chunks.get(index).is_some_and(|chunk| chunk.get().is_some()),
            Body::Passing => false,
        }
    }

    pub fn is_whole(&self) -> bool {
        match &self.body {
            Body::Disk(copy) => copy.is_whole(),
            Body::Memory(chunks) => chunks.iter().all(|chunk| chunk.get().is_some()),
            Body::Passing => false,
        }
    }

    /// Whether an open can take it as it is. A small file is fetched whole by its open.
    pub fn is_readable(&self) -> bool {
        if self.is_small() { self.is_whole() } else { self.is_kept() }
    }

    /// Stores a chunk. False if it only passes through.
    pub fn put(&self, memory: &Memory, index: usize, bytes: &Bytes) -> bool {
        let is_kept = match &self.body {
            Body::Disk(copy) => copy.put(index, bytes),
            Body::Memory(chunks) => memory.hold(bytes).map(|held| chunks[index].set(held)).is_some(),
            Body::Passing => false,
        };
        if !is_kept {
            memory.keep_passing(self.key, index as u64 * CHUNK, bytes);
        }
        is_kept
    }

    /// Its row in the index, if a later run may use it.
    pub fn row(&self, path: Vec<u8>, pinned: bool) -> Option<Row> {
        let sums = self.disk_copy().filter(|_| self.is_settled)?.sums()?;
        let reader = *self.readers.lock().first()?;
        Some(Row { key: self.key, path, version: self.version, reader, pinned, sums })
    }
}
