//! Where the bytes of each version of a file are kept: in RAM, on the cache disk and in the shared cache. The predictor
//! decides what is kept; this module keeps it safely, and within the limits whatever the predictor says.
//!
//! No lock that another file needs is held while the cache disk is used.

mod content;
mod directory;
mod disk_copy;
mod extents;
mod index;
mod memory;
mod shared;

use std::ops::Range;
use std::sync::Arc;

use dashmap::{DashMap, DashSet, Entry};
use foreread_predictor::{FileId, Tier};
use foreread_shared_cache::SharedCache;

pub use content::{Content, Place};
pub use directory::{Directory, STALL};
pub use index::{Database, Index, Row};
pub use shared::Slot;

use crate::events::{Events, Message, Purpose};
use crate::version::Version;
use disk_copy::DiskCopy;
use memory::Memory;

/// The most that is fetched at once: one READ of NFS at its usual size. Nodes share a file in these.
pub const CHUNK: u64 = 1 << 20;

pub fn chunk_range(size: u64, index: u64) -> Range<u64> {
    let start = index.saturating_mul(CHUNK).min(size);
    start..size.min(start.saturating_add(CHUNK))
}

pub struct Store {
    directory: Arc<Directory>,
    memory: Memory,
    shared: Option<Arc<SharedCache>>,
    /// The latest version of each file.
    contents: DashMap<FileId, Arc<Content>>,
    /// A pin belongs to the name, so it holds for the file's next version too.
    pins: DashSet<FileId>,
    events: Arc<Events>,
}

impl Store {
    pub fn new(
        directory: Arc<Directory>,
        memory: u64,
        shared: Option<SharedCache>,
        events: Arc<Events>,
    ) -> Store {
        Store {
            directory,
            memory: Memory::new(memory),
            shared: shared.map(Arc::new),
            contents: DashMap::new(),
            pins: DashSet::new(),
            events,
        }
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn shared(&self) -> Option<&SharedCache> {
        self.shared.as_deref()
    }

    pub fn slot(&self, path: Vec<u8>, version: Version, range: Range<u64>) -> Option<Slot> {
        Some(Slot { cache: self.shared.clone()?, path, version, range })
    }

    pub fn get(&self, file: FileId) -> Option<Arc<Content>> {
        self.contents.get(&file).map(|content| content.clone())
    }

    pub fn holds(&self, content: &Content) -> bool {
        self.contents.get(&content.file).is_some_and(|held| held.key == content.key)
    }

    pub fn count(&self) -> usize {
        self.contents.len()
    }

    pub fn select(&self, wanted: impl Fn(&Content) -> bool) -> Vec<Arc<Content>> {
        self.contents.iter().filter(|held| wanted(held)).map(|held| held.clone()).collect()
    }

    /// Content that the store does not hold, for the handles of a server that died.
    pub fn detached(&self, key: u64, file: FileId, version: Version) -> Arc<Content> {
        Arc::new(Content::new(self.directory.clone(), key, file, version, Place::Nowhere))
    }

    /// The content of this version, which is begun if there is none. `None` if the store has another version.
    ///
    /// A small file gets its room as a whole, and so does a large one that is to be fetched whole.
    pub fn obtain(&self, file: FileId, version: Version, purpose: Purpose) -> Option<Arc<Content>> {
        let is_placed_whole = version.size <= CHUNK || purpose != Purpose::Read || self.is_pinned(file);
        let held = match self.contents.entry(file) {
            Entry::Occupied(held) => held.into_ref(),
            Entry::Vacant(vacant) => {
                let key = self.directory.new_key();
                vacant.insert(Arc::new(Content::new(
                    self.directory.clone(),
                    key,
                    file,
                    version,
                    Place::ByRange,
                )))
            }
        };
        let content = Some(held.clone()).filter(|content| content.version() == version)?;
        if is_placed_whole && content.place() == Place::ByRange {
            content.set_place(Place::Pending);
            drop(held);
            self.events.send(Message::Admit(file, content.key, purpose));
        }
        Some(content)
    }

    /// Takes a copy of an earlier run, which the caller tells the predictor of.
    pub fn restore(&self, file: FileId, row: &Row) -> Arc<Content> {
        let content = self.detached(row.key, file, row.version);
        content.disk.restore(&row.checksums);
        content.carry_over(row.version);
        let is_placed_whole = content.disk.is_whole() || content.is_small() || row.pinned;
        content.set_place(if is_placed_whole { Place::Whole(Tier::Disk) } else { Place::ByRange });
        self.set_pinned(file, row.pinned);
        self.contents.insert(file, content.clone());
        content
    }

    /// The predictor's answer to a request for room for the whole file.
    pub fn place(&self, content: &Content, tier: Option<Tier>) {
        match tier {
            Some(tier) => content.set_place(Place::Whole(tier)),
            None => _ = self.remove_if(content.file, |held| held.key == content.key),
        }
    }

    /// Those who are reading it read on, and it grows no further.
    fn remove_if(&self, file: FileId, goes: impl Fn(&Content) -> bool) -> bool {
        let removed = self.contents.remove_if(&file, |_, held| goes(held));
        removed.inspect(|(_, content)| content.set_place(Place::Nowhere)).is_some()
    }

    /// Lets go of a copy that the predictor no longer counts. One that awaits its place stays.
    pub fn evict(&self, file: FileId) -> bool {
        self.remove_if(file, |held| held.place() != Place::Pending)
    }

    /// Lets go of the file's content if it `goes`, and tells the predictor.
    pub fn discard_if(&self, file: FileId, goes: impl Fn(&Content) -> bool) {
        if self.remove_if(file, goes) {
            self.events.send(Message::Dropped(file));
        }
    }

    /// Lets go of a sparse copy that has nothing on disk, once what is arriving has had its chance. The room that it was
    /// promised stays, as the plan may be about to fill it.
    pub fn drop_if_empty(&self, file: FileId) {
        self.remove_if(file, Content::abandon_if_empty);
    }

    /// What one call of `Content::stage` returned has been stored, held or dropped.
    pub fn end_arrival(&self, content: &Content) {
        if content.end_arrival() {
            self.remove_if(content.file, |held| held.key == content.key && held.abandon_if_empty());
        }
    }

    pub fn discard(&self, content: &Content) {
        self.discard_if(content.file, |held| held.key == content.key);
    }

    /// As `discard`, and those who are reading it go on with the source.
    pub fn outdate(&self, content: &Content) {
        content.mark_outdated();
        self.discard(content);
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
}
