//! Moves file data: from the source into the cache, and from either to a reader.
//!
//! A file of one chunk or less is fetched whole when it is opened. A larger one is fetched chunk by chunk, as
//! it is read or ahead of that.

mod chunks;
mod descriptors;
mod fetch;
mod moves;
mod read;
mod streams;

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foreread_fuse_shim::Pool;
use foreread_predictor::FileId;
use parking_lot::Mutex;

pub use descriptors::descriptor_share;
pub use fetch::Purpose;
pub use moves::Moving;

use super::cache::{CHUNK, Object};
use super::flights::Flights;
use super::source::SourceFile;
use descriptors::Descriptors;
use streams::Streams;

/// Chunks in flight ahead of readers. 32 fill a 10 Gb/s link that is 12 ms away.
const READAHEAD_SLOTS: std::ops::RangeInclusive<u64> = 32..=128;

pub struct Transfers {
    pub fetches: Flights<FileId, Arc<Object>>,
    /// By the object's key and the chunk's index.
    chunks: Flights<(u64, usize), Bytes>,
    /// Objects that are being fetched whole, by key.
    fills: Flights<u64, ()>,
    pub descriptors: Arc<Descriptors>,
    slots: usize,
    /// Chunks that an open file's reader is about to need never queue behind those of a prefetch.
    readahead: Pool,
    readahead_queued: AtomicUsize,
    filling: Pool,
}

/// One version of a file, while someone reads it.
pub struct Reading {
    file: FileId,
    pub object: Arc<Object>,
    /// Names its descriptors.
    key: u64,
    descriptors: Arc<Descriptors>,
    /// Opened before the mount itself moved the file's name or ctime.
    kept_source: OnceLock<Arc<SourceFile>>,
    /// How many such moves are under way, and the ctime that the last one left.
    moves: AtomicUsize,
    moved_ctime: AtomicI64,
    /// No [`Moving`] will tell it the ctime of a move that came before it.
    has_missed_a_move: AtomicBool,
    streams: Mutex<Streams>,
}

impl Transfers {
    pub fn new(memory: u64) -> Transfers {
        let slots = (memory / 2 / CHUNK).clamp(*READAHEAD_SLOTS.start(), *READAHEAD_SLOTS.end()) as usize;
        let slots = slots.min(descriptor_share() / 2);
        Transfers {
            fetches: Flights::default(),
            chunks: Flights::default(),
            fills: Flights::default(),
            descriptors: Arc::new(Descriptors::new()),
            slots,
            readahead: Pool::new("readahead", slots),
            readahead_queued: 0.into(),
            filling: Pool::new("fill", slots),
        }
    }

    pub fn reading(
        &self,
        file: FileId,
        object: Arc<Object>,
        source: Option<Arc<SourceFile>>,
    ) -> Arc<Reading> {
        let (descriptors, key) = (self.descriptors.clone(), self.descriptors.new_key());
        source.into_iter().for_each(|source| descriptors.keep_source(key, source));
        Arc::new(Reading {
            file,
            moves: 0.into(),
            has_missed_a_move: false.into(),
            moved_ctime: object.version.ctime.into(),
            object,
            key,
            descriptors,
            kept_source: OnceLock::new(),
            streams: Mutex::default(),
        })
    }

    pub fn is_filling(&self, object: &Object) -> bool {
        self.fills.contains(object.key)
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.descriptors.forget(self.key);
        self.kept_source.take().into_iter().for_each(|source| self.descriptors.close(source));
    }
}
