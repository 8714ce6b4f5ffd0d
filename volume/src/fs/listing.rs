//! Lists directories. A listing gives names at once, and attributes only where they are trusted already.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use foreread_fuse_shim::{
    Attr, Call, DirEntry, DirPosition, Entry, Errno, Error, FileType, HandleId, Ino, Result,
};
use foreread_predictor::{Event, FileId, Kind, Reader};

use super::entries::Entries;
use crate::events::Events;
use crate::handles::Handles;
use crate::metadata::{Metadata, Recency, StatAhead, Step};
use crate::namespace::{Listing, Namespace};
use crate::parts::Parts;
use crate::source::Client;
use crate::start_up::StartUp;

const DOTS: [&[u8]; 2] = [b".", b".."];

pub struct Listings {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    client: Arc<Client>,
    handles: Arc<Handles>,
    events: Arc<Events>,
    entries: Arc<Entries>,
    stat_ahead: Arc<StatAhead>,
    start_up: Arc<StartUp>,
    /// One for each directory handle that has been read.
    begun: DashMap<HandleId, Listing>,
}

impl Listings {
    pub fn new(parts: &Parts, entries: Arc<Entries>, stat_ahead: Arc<StatAhead>) -> Listings {
        Listings {
            names: parts.names.clone(),
            metadata: parts.metadata.clone(),
            client: parts.client.clone(),
            handles: parts.handles.clone(),
            events: parts.events.clone(),
            entries,
            stat_ahead,
            start_up: parts.start_up.clone(),
            begun: DashMap::new(),
        }
    }

    /// It lists nothing yet, as a directory is often opened only to be synced or to name others.
    pub fn open(&self, call: &Call, ino: Ino) -> Result<()> {
        let dir = self.names.read().resolve(ino)?;
        self.metadata.check_listable(call, &self.client.actor(call)?, dir)
    }

    pub fn close(&self, handle: HandleId) {
        self.begun.remove(&handle);
    }

    pub fn entries(&self, call: &Call, ino: Ino, at: DirPosition, with_attrs: bool) -> Result<Vec<DirEntry>> {
        // To its reader, a directory that was removed is empty.
        let dir = self.names.read().resolve(ino).map_err(|_| Error::Os(Errno::NOENT))?;
        let begun = self.begun.get(&at.handle).filter(|_| at.offset > 0).map(|listing| listing.clone());
        let listing = begun.map_or_else(|| self.begin(call, dir, at.handle), Ok)?;
        let entry_at = |position: usize| {
            let (id, name) = self.name_at(dir, &listing, position)?;
            let entry = self.entry(id, with_attrs && position >= DOTS.len())?;
            Some(DirEntry { name, next_offset: position as u64 + 1, entry })
        };
        Ok((at.offset as usize..DOTS.len() + listing.ids.len()).filter_map(entry_at).take(at.most).collect())
    }

    /// `None` if it has left the directory since.
    fn name_at(&self, dir: FileId, listing: &Listing, position: usize) -> Option<(FileId, Box<[u8]>)> {
        let names = self.names.read();
        let Some(index) = position.checked_sub(DOTS.len()) else {
            return Some((names.ancestry(dir).nth(position).unwrap_or(dir), DOTS[position].into()));
        };
        let id = listing.ids[index];
        (names.parent(id) == Some(dir)).then(|| (id, names.name(id).into()))
    }

    /// The kernel takes the type from this, and with a TTL of zero asks for the rest before it uses it.
    fn entry(&self, id: FileId, with_attrs: bool) -> Option<Entry> {
        let names = self.names.read();
        let (ino, kind, known, trusted) =
            (names.ino(id), names.kind(id)?, names.attr(id), names.trusted_attr(id));
        drop(names);
        if let Some((attr, _)) = trusted.filter(|_| with_attrs) {
            return self.entries.named(id, attr, None);
        }
        let file_type = match kind {
            Kind::Dir => FileType::Directory,
            Kind::Symlink => FileType::Symlink,
            _ => FileType::RegularFile,
        };
        let unknown = Attr { mode: file_type.as_raw_mode(), nlink: 1, ..Attr::default() };
        // The kernel cuts an open inode's mappings to this size, so it gets the larger of the two.
        let open = self.handles.inode(ino).map(|inode| inode.attr());
        let attr = known.into_iter().chain(open).max_by_key(|attr| attr.size).unwrap_or(unknown);
        if !with_attrs {
            return Some(self.entries.shown(ino, attr, Duration::ZERO));
        }
        self.names.write(|names| names.mark_kernel_known(id));
        Some(self.entries.expired(ino, attr))
    }

    fn begin(&self, call: &Call, dir: FileId, handle: HandleId) -> Result<Listing> {
        let actor = self.client.actor(call)?;
        self.start_up.note_listing(call, &actor, dir);
        let recency = match call.can_wait && self.start_up.take_listing(call, &actor, dir) {
            true => Recency::Walk,
            false => self.stat_ahead.recency_for(call.thread, dir),
        };
        let note_step = || self.stat_ahead.note_step(call.thread, &actor, Step::List, dir, Duration::ZERO);
        // A walker's next directories are sent for before this one is waited for.
        if call.can_wait {
            note_step();
        }
        let listing = self.metadata.list(call, &actor, dir, recency)?;
        note_step();
        self.begun.insert(handle, listing.clone());
        self.events.tell(Event::Listed { dir, reader: Reader { thread: call.thread, user: actor.user.id } });
        Ok(listing)
    }
}
