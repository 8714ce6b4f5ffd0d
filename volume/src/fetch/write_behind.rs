//! Stores fetched chunks. A reader has its bytes before that, so a cache disk that is stuck does not hold it up.

use std::sync::Arc;

use foreread_fuse_shim::Pool;
use foreread_predictor::FileId;
use parking_lot::{Condvar, Mutex};

use super::Resolver;
use crate::cache::{Object, Place, Row, STALL, chunk_range};
use crate::source::{Actor, Lane};

const MAX_BACKLOG: u64 = 8 << 20;
/// Counts a chunk's bookkeeping, and so bounds the number of tiny ones.
const MIN_COST: u64 = 16 << 10;
const WRITERS: usize = 8;

pub struct WriteBehind {
    resolver: &'static Resolver,
    writers: Pool,
    backlog: Mutex<u64>,
    stored: Condvar,
}

impl WriteBehind {
    pub fn new(resolver: &'static Resolver) -> WriteBehind {
        WriteBehind {
            resolver,
            writers: Pool::new("store", WRITERS),
            backlog: Mutex::new(0),
            stored: Condvar::new(),
        }
    }

    /// Takes a chunk that is staged in its object. A prefetch stores it on its own thread.
    pub fn keep(&'static self, actor: &Actor, file: FileId, object: &Arc<Object>, index: usize) {
        if actor.lane == Lane::Ahead || matches!(object.place(), Some(Place::Memory | Place::Nowhere)) {
            return self.store(file, object, index, object.await_place());
        }
        let range = chunk_range(object.size, index);
        let (cost, mut backlog) = (MIN_COST.max(range.end - range.start), self.backlog.lock());
        while *backlog > MAX_BACKLOG {
            if self.resolver.cache.store.is_stuck() || self.stored.wait_for(&mut backlog, STALL).timed_out() {
                drop(backlog);
                return self.store(file, object, index, &Place::Nowhere);
            }
        }
        *backlog += cost;
        drop(backlog);
        let object = object.clone();
        self.writers.spawn(move || {
            self.store(file, &object, index, object.await_place());
            drop(object);
            *self.backlog.lock() -= cost;
            self.stored.notify_all();
        });
    }

    fn store(&self, file: FileId, object: &Object, index: usize, place: &Place) {
        if !object.store(&self.resolver.cache.memory, index, place) {
            self.resolver.cache.discard(file, object);
        } else if object.is_whole_on_disk() {
            object.drop_evidence();
            self.save_row(file, object);
        }
    }

    /// Waits until what was read so far is stored, unless the disk is stuck or readers keep adding more.
    pub fn flush(&self) {
        self.stored.wait_while_for(&mut self.backlog.lock(), |backlog| *backlog > 0, STALL);
    }

    /// Tells the index of a copy on disk, for the next mount.
    pub fn save_row(&self, file: FileId, object: &Object) {
        self.row(file, object).into_iter().for_each(|row| self.resolver.cache.store.index.put(row));
    }

    pub fn row(&self, file: FileId, object: &Object) -> Option<Row> {
        let path = self.resolver.names.read().path(file)?;
        let row = self.resolver.cache.row(file, object, path)?;
        let frozen = self.resolver.frozen(file).filter(|name| name.has_version(row.version));
        let version = frozen.map_or(row.version, |name| name.source_version());
        Some(Row { version: version.for_next_mount(self.resolver.client.source.stand_in_ino()), ..row })
    }
}
