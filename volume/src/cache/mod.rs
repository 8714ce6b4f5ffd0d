//! Where the bytes of each version of a file are kept. The predictor decides what is kept; this module
//! keeps it safely, and within the limits whatever the predictor says.
//!
//! A new object can be read at once, from RAM. The predictor gives it a place a moment later, and only then
//! are its chunks stored. No lock that another file needs is held while the cache disk is used.

mod disk_copy;
mod index;
mod memory;
mod object;
mod store;

use std::ops::Range;
use std::sync::Arc;

use dashmap::{DashMap, DashSet};
use foreread_predictor::{FileId, Tier};

pub use disk_copy::DiskCopy;
pub use index::{Database, Index, Row};
pub use memory::Memory;
pub use object::{Object, Place, Verdict};
pub use store::{STALL, Store};

use super::events::{Events, Message, Purpose};

/// The unit of fetching and of checksums: one READ of NFS at its usual size. It is part of the cache's format.
pub const CHUNK: u64 = 1 << 20;

/// An empty file has one empty chunk.
pub fn chunk_count(size: u64) -> usize {
    size.div_ceil(CHUNK).max(1) as usize
}

pub fn chunk_range(size: u64, index: usize) -> Range<u64> {
    let start = (index as u64 * CHUNK).min(size);
    start..size.min(start + CHUNK)
}

pub struct Cache {
    pub store: Arc<Store>,
    pub memory: Memory,
    /// The predictor counts those that have a place.
    objects: DashMap<FileId, Arc<Object>>,
    /// A pin belongs to the name, so it holds for the file's next version too.
    pins: DashSet<FileId>,
    events: Arc<Events>,
}

impl Cache {
    pub fn new(store: Arc<Store>, memory: u64, events: Arc<Events>) -> Cache {
        Cache { store, memory: Memory::new(memory), objects: DashMap::new(), pins: DashSet::new(), events }
    }

    pub fn get(&self, file: FileId) -> Option<Arc<Object>> {
        self.objects.get(&file).map(|object| object.clone())
    }

    pub fn holds(&self, file: FileId, object: &Object) -> bool {
        self.objects.get(&file).is_some_and(|held| held.key == object.key)
    }

    pub fn count(&self) -> usize {
        self.objects.len()
    }

    pub fn select(&self, wanted: impl Fn(&Object) -> bool) -> Vec<(FileId, Arc<Object>)> {
        self.objects.iter().filter(|held| wanted(held)).map(|held| (*held.key(), held.clone())).collect()
    }

    /// Takes an object in place of the file's last one, and asks the predictor for room.
    pub fn admit(&self, file: FileId, object: &Arc<Object>, purpose: Purpose) {
        self.objects.insert(file, object.clone()).inspect(|old| old.set_place(Place::Nowhere));
        self.events.send(Message::Admit(file, object.key, purpose));
    }

    /// Takes a copy of an earlier run, which the caller tells the predictor of.
    pub fn restore(&self, file: FileId, object: Object, pinned: bool) {
        self.set_pinned(file, pinned);
        self.objects.insert(file, Arc::new(object));
    }

    /// The predictor's answer to `admit`.
    pub fn place(&self, file: FileId, object: &Object, tier: Option<Tier>) {
        object.set_place(match tier {
            Some(Tier::Disk) => Place::Disk(DiskCopy::new(self.store.clone(), object.key, object.size)),
            Some(Tier::Memory) => Place::Memory,
            None => {
                self.objects.remove_if(&file, |_, held| held.key == object.key);
                Place::Nowhere
            }
        });
    }

    /// Lets go of a copy that the predictor no longer counts. A newer one that awaits its place stays.
    pub fn evict(&self, file: FileId) -> bool {
        self.objects.remove_if(&file, |_, held| held.place().is_some()).is_some()
    }

    /// Lets go of the file's object if it `is_outdated`, and tells the predictor. Its readers read on.
    pub fn discard_if(&self, file: FileId, is_outdated: impl Fn(&Object) -> bool) {
        if let Some((_, object)) = self.objects.remove_if(&file, |_, held| is_outdated(held)) {
            object.set_place(Place::Nowhere);
            self.events.send(Message::Dropped(file));
        }
    }

    pub fn discard(&self, file: FileId, object: &Object) {
        self.discard_if(file, |held| held.key == object.key);
    }

    /// The name is gone.
    pub fn forget(&self, file: FileId) {
        self.set_pinned(file, false);
        self.discard_if(file, |_| true);
    }

    pub fn is_pinned(&self, file: FileId) -> bool {
        self.pins.contains(&file)
    }

    pub fn set_pinned(&self, file: FileId, pinned: bool) {
        _ = if pinned { self.pins.insert(file) } else { self.pins.remove(&file).is_some() };
    }

    /// The object's row in the index, if a later run may use it.
    pub fn row(&self, file: FileId, object: &Object, path: Vec<u8>) -> Option<Row> {
        let sums = object.disk_copy().filter(|_| object.is_settled && self.holds(file, object))?.sums()?;
        let (version, reader, pinned) = (object.version(), object.latest_reader(), self.is_pinned(file));
        Some(Row { key: object.key, path, version, reader, pinned, sums })
    }
}
