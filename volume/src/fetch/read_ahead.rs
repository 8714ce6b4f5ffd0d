//! Fetches ahead of a reader that goes through a file in order. That must pay for itself: where the files of a directory
//! have used less than half of what was fetched ahead for them, it backs off.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foreread_fuse_shim::{Pool, Result};
use foreread_predictor::{FileId, Tier};
use parking_lot::Mutex;

use super::{Destination, Ranges, Span, Transfer};
use crate::handles::{Payoff, Streams, Terms};
use crate::lru::{LruCache, bounded};
use crate::namespace::Namespace;
use crate::source::{Actor, ONE_REQUEST, ReadMode, SourceFile, descriptor_share};
use crate::store::{CHUNK, Content, Place, Store, chunk_range};

/// Chunks in flight ahead of readers. 32 fill a 10 Gb/s link that is 12 ms away.
const SLOTS: (u64, u64) = (32, 128);
/// How many chunks may wait for each slot before read-ahead is left out.
const QUEUED_PER_SLOT: usize = 4;
const MAX_DIRECTORIES: usize = 4096;
/// A directory's record is halved once it counts this much, so that it follows the job.
const PAYOFF_MEMORY: u64 = 64 * CHUNK;

pub struct ReadAhead {
    names: Arc<Namespace>,
    store: Arc<Store>,
    ranges: Arc<Ranges>,
    slots: usize,
    workers: Pool,
    queued: Arc<AtomicUsize>,
    payoffs: Mutex<LruCache<FileId, Payoff>>,
}

/// How many chunks may be in flight for one kind of work.
pub fn slots_for(store: &Store) -> usize {
    let slots = (store.memory().limit() / 2 / CHUNK).clamp(SLOTS.0, SLOTS.1) as usize;
    slots.min(descriptor_share() / 2)
}

impl ReadAhead {
    pub fn new(names: Arc<Namespace>, store: Arc<Store>, ranges: Arc<Ranges>) -> ReadAhead {
        let slots = slots_for(&store);
        let workers = Pool::new("readahead", slots);
        ReadAhead {
            names,
            store,
            ranges,
            slots,
            workers,
            queued: Arc::default(),
            payoffs: Mutex::new(bounded(MAX_DIRECTORIES)),
        }
    }

    fn dir_of(&self, file: FileId) -> FileId {
        self.names.read().parent(file).unwrap_or(FileId::ROOT)
    }

    fn terms(&self, content: &Content) -> Terms {
        let dir = self.dir_of(content.file);
        let has_paid = self.payoffs.lock().get(&dir).is_none_or(|payoff| 2 * payoff.used >= payoff.fetched);
        let fits_memory = (self.store.memory().limit() / 2 / CHUNK).max(1);
        let is_for_disk = content.place() == Place::Whole(Tier::Disk);
        Terms {
            size: content.size,
            max_window: if is_for_disk { self.slots as u64 } else { fits_memory.min(self.slots as u64) },
            has_paid,
            // Only whole chunks are shared.
            takes_first_chunk: has_paid && (content.is_small() || self.store.shared().is_some()),
        }
    }

    /// Takes a read, and sends for the chunks that its reader is about to need. `source` fails once that has closed.
    pub fn note_read(
        &self,
        actor: &Actor,
        content: &Arc<Content>,
        streams: &Mutex<Streams>,
        read: Range<u64>,
        source: impl Fn() -> Result<Arc<SourceFile>> + Clone + Send + 'static,
    ) {
        if content.size <= ONE_REQUEST || content.held_bytes() == content.size {
            return;
        }
        let terms = self.terms(content);
        let chunks = streams.lock().note(read.clone(), terms);
        self.settle(content.file, streams, false);
        for index in read.start / CHUNK..read.end / CHUNK {
            self.store.memory().mark_read(content, index * CHUNK);
        }
        for index in chunks.take_while(|_| self.queued.load(Relaxed) < QUEUED_PER_SLOT * self.slots) {
            let range = chunk_range(content.size, index);
            if !content.gaps(range.clone()).is_empty() {
                self.send_for(actor.clone(), content.clone(), range, source.clone());
            }
        }
    }

    fn send_for(
        &self,
        actor: Actor,
        content: Arc<Content>,
        range: Range<u64>,
        source: impl Fn() -> Result<Arc<SourceFile>> + Send + 'static,
    ) {
        // The source's pages of a file that the disk does not take may spare its next reader a transfer.
        let fits_disk = self.store.directory().has_room_for(content.size - content.disk.bytes());
        let mode = if fits_disk { ReadMode::Transient } else { ReadMode::Exact };
        let (ranges, queued) = (self.ranges.clone(), self.queued.clone());
        queued.fetch_add(1, Relaxed);
        self.workers.spawn(move || {
            queued.fetch_sub(1, Relaxed);
            let transfer = Transfer {
                actor: &actor,
                content: &content,
                source: &source,
                mode,
                span: Span::Pages,
                destination: Destination::AsPlaced,
            };
            if !content.is_outdated() {
                let _ = ranges.fill(transfer, range);
            }
        });
    }

    /// How much to fetch for a read that was noted, and has missed.
    pub fn span_for(&self, content: &Content, streams: &Mutex<Streams>, offset: u64) -> Span {
        match streams.lock().is_read_ahead(offset) {
            _ if content.size <= ONE_REQUEST => Span::Chunk,
            true if content.is_small() || self.store.shared().is_some() => Span::Chunk,
            true => Span::RestOfChunk,
            false => Span::Pages,
        }
    }

    /// Books what the handle's ended streams have used of what was fetched for them.
    pub fn settle(&self, file: FileId, streams: &Mutex<Streams>, closing: bool) {
        let ended = streams.lock().take_payoff(closing);
        if ended.fetched == 0 {
            return;
        }
        let dir = self.dir_of(file);
        let mut payoffs = self.payoffs.lock();
        let payoff = payoffs.get_or_insert_mut(dir, Payoff::default);
        payoff.add(ended);
        while payoff.fetched > PAYOFF_MEMORY {
            *payoff = Payoff { fetched: payoff.fetched / 2, used: payoff.used / 2 };
        }
    }
}
