//! Lists directories. A listing gives names at once, and attributes only where they are known already.

use dashmap::DashMap;
use foreread_fuse_shim::{Attr, Call, DirEntry, DirPosition, Entry, Errno, FileType, HandleId, Ino, Result};
use foreread_predictor::{Event, FileId, Kind, Reader};
use rustix::fs::Access;

use super::lookup::{Lookups, expired};
use crate::fetch::{Fetcher, Step};
use crate::namespace::Listing;

const DOTS: [&[u8]; 2] = [b".", b".."];

pub struct Listings {
    fetch: Fetcher,
    lookups: &'static Lookups,
    /// One for each directory handle that has been read.
    begun: DashMap<HandleId, Listing>,
}

impl Listings {
    pub fn new(fetch: Fetcher, lookups: &'static Lookups) -> Listings {
        Listings { fetch, lookups, begun: DashMap::new() }
    }

    /// It lists nothing yet, as a directory is often opened only to be synced or to name others.
    pub fn open(&self, call: &Call, ino: Ino) -> Result<()> {
        let (fetch, names) = (self.fetch, self.fetch.names.read());
        let dir = names.resolve(ino)?;
        // This saves a walker a round trip. If the source forbids it after all, the first read says so.
        let is_readable = names.fresh_attr(dir).is_some_and(|(attr, _)| attr.mode & 0o444 == 0o444)
            || names.fresh_listing(dir).is_some();
        drop(names);
        if !fetch.client.users.acts_as_callers && (is_readable || fetch.frozen(dir).is_some()) {
            return Ok(());
        }
        let actor = fetch.actor(call)?;
        fetch.rights.check_path(call, &actor, dir)?;
        fetch.rights.check(call, &actor, dir, Access::READ_OK)
    }

    pub fn close(&self, handle: HandleId) {
        self.begun.remove(&handle);
    }

    pub fn entries(&self, call: &Call, ino: Ino, at: DirPosition, with_attrs: bool) -> Result<Vec<DirEntry>> {
        // To its reader, a directory that was removed is empty.
        let dir = self.fetch.names.read().resolve(ino).map_err(|_| Errno::NOENT)?;
        let begun = self.begun.get(&at.handle).filter(|_| at.offset > 0).map(|listing| listing.clone());
        let listing = begun.map_or_else(|| self.begin(call, dir, at.handle), Ok)?;
        let entry_at = |position: usize| {
            let names = self.fetch.names.read();
            let (id, name): (_, Box<[u8]>) = match position
                .checked_sub(DOTS.len())
                .map(|index| listing.ids[index])
            {
                Some(id) => Some((id, names.name(id).into())).filter(|_| names.parent(id) == Some(dir))?,
                None => (names.ancestry(dir).nth(position).unwrap_or(dir), DOTS[position].into()),
            };
            drop(names);
            Some(DirEntry {
                name,
                next_offset: position as u64 + 1,
                entry: self.entry(id, with_attrs && position >= DOTS.len())?,
            })
        };
        Ok((at.offset as usize..DOTS.len() + listing.ids.len()).filter_map(entry_at).take(at.most).collect())
    }

    /// The kernel takes the type from this, and with a TTL of zero asks for the rest before it uses it.
    fn entry(&self, id: FileId, with_attrs: bool) -> Option<Entry> {
        let (fetch, names) = (self.fetch, self.fetch.names.read());
        let (ino, kind, known, fresh) =
            (names.ino(id), names.kind(id)?, names.attr(id), names.fresh_attr(id));
        drop(names);
        if let Some((attr, _)) = fresh.filter(|_| with_attrs) {
            return self.lookups.entry(id, attr, None);
        }
        let file_type = match kind {
            Kind::Dir => FileType::Directory,
            Kind::Symlink => FileType::Symlink,
            _ => FileType::RegularFile,
        };
        let unknown = Attr { mode: file_type.as_raw_mode(), nlink: 1, ..Attr::default() };
        let attr = fetch.handles.inode(ino).map(|inode| inode.state.lock().attr).or(known).unwrap_or(unknown);
        with_attrs.then(|| fetch.write(|names| names.show(id)));
        Some(expired(if with_attrs { ino } else { fetch.names.shown_number(ino, &attr) }, attr))
    }

    fn begin(&self, call: &Call, dir: FileId, handle: HandleId) -> Result<Listing> {
        let (fetch, actor) = (self.fetch, self.fetch.actor(call)?);
        let life = fetch.stat_ahead.listing_life(call.thread, dir);
        // A walker's next directories are sent for before this one is waited for.
        call.can_wait.then(|| fetch.stat_ahead.note_step(call, &actor, Step::List, dir));
        let listing = fetch.dirs.confirmed_listing(call, &actor, dir, life)?;
        fetch.stat_ahead.note_step(call, &actor, Step::List, dir);
        self.begun.insert(handle, listing.clone());
        fetch.write(|names| _ = names.dir_mut(dir));
        fetch.events.tell(Event::Listed { dir, reader: Reader { thread: call.thread, user: actor.user.id } });
        Ok(listing)
    }
}
