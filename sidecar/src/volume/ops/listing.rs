//! Lists directories. A listing gives names at once, and attributes only where they are known already.

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Call, DirEntry, DirPosition, Entry, Errno, Error, FileType, Ino, Result};
use foreread_predictor::{Event, FileId, Kind, ListedEntry, Reader};

use super::lookup::uncached;
use crate::volume::Volume;
use crate::volume::clock::Tick;
use crate::volume::namespace::{Subject, kind_of};
use crate::volume::source::{Actor, Lane};
use crate::volume::state::State;
use crate::volume::sweeps::Chore;

const DOTS: [&[u8]; 2] = [b".", b".."];
/// A directory is listed once this many missing names have been asked of it, and one more for each round
/// trip that its last listing took.
const MISSES_WORTH_A_LISTING: usize = 16;
const ENTRIES_PER_ROUND_TRIP: usize = 200;

impl State {
    /// The kernel takes the type from this, and with a TTL of zero asks for the rest before it uses it.
    fn listed_entry(&mut self, id: FileId, with_attrs: bool) -> Entry {
        let (ino, fresh) = (self.names.ino(id), self.names.fresh_attr(id).filter(|_| with_attrs));
        if let Some((attr, ttl)) = fresh {
            return self.entry(id, attr, ttl);
        }
        if with_attrs {
            self.names.show(id);
        }
        let file_type = match self.names.kind(id) {
            Some(Kind::Dir) => FileType::Directory,
            Some(Kind::Symlink) => FileType::Symlink,
            _ => FileType::RegularFile,
        };
        let unknown = Attr { mode: file_type.as_raw_mode(), nlink: 1, ..Attr::default() };
        let open = self.handles.inode(ino).map(|inode| inode.attr);
        uncached(ino, open.or(self.names.attr(id)).unwrap_or(unknown))
    }
}

impl Volume {
    /// The directory's names, in the source's order.
    pub(in crate::volume) fn listing(
        &self,
        call: &Call,
        actor: &Actor,
        dir: FileId,
    ) -> Result<Arc<[FileId]>> {
        let fresh = self.state().names.fresh_listing(dir);
        fresh.map_or_else(|| call.may_wait().and_then(|()| self.list(actor, dir)), Ok)
    }

    /// Asks the source, unless a listing in flight gives the answer.
    pub(in crate::volume) fn list(&self, actor: &Actor, dir: FileId) -> Result<Arc<[FileId]>> {
        let _turn = self.listings.take_turn(dir);
        let state = self.state();
        if let Some(ids) = state.names.fresh_listing(dir).filter(|_| !state.names.is_listing_ageing(dir)) {
            return Ok(ids);
        }
        drop(state);
        self.watch(actor, dir);
        let ((attr, mut entries), asked) = self.on_node(actor, dir, |path| {
            let mut entries = Vec::new();
            let attr = self.source.tree.list(path, |name, file_type| {
                entries.push(ListedEntry { id: FileId::ROOT, name: name.into(), kind: kind_of(file_type) });
                if entries.len() > self.config.max_files as usize { Err(Errno::NOMEM) } else { Ok(()) }
            })?;
            Ok((attr, entries))
        })?;

        let mut state = self.state();
        state.record(dir, &attr, &asked)?;
        let is_raced = !state.still_holds(dir, &asked);
        let changed =
            |state: &State, name: &[u8]| state.names.changes.since(Subject::name(dir, name), asked.moment);
        if is_raced {
            entries.retain(|entry| {
                !changed(&state, &entry.name) || state.names.child(dir, &entry.name).is_some()
            });
        }
        for id in state.names.outdated_by(dir, &mut entries) {
            if !changed(&state, state.names.name(id)) {
                state.expire_name(id);
                state.forget(id);
            }
        }
        let ids = state.names.set_listing(dir, entries, if is_raced { Tick::NEVER } else { asked.tick })?;
        self.trim_if_crowded(&mut state);
        let untyped =
            |&&id: &&FileId| state.names.kind(id) == Some(Kind::Other) && state.names.attr(id).is_none();
        let special: Vec<FileId> = ids.iter().filter(untyped).copied().collect();
        drop(state);
        // The table does not tell a FIFO from a socket, but a reader must be told.
        special.into_iter().for_each(|id| _ = self.stat(actor, id));
        Ok(ids)
    }

    /// A loader may ask for a missing companion of each sample. A listing answers for them all.
    pub(super) fn list_if_misses_add_up(&self, state: &mut State, actor: &Actor, dir: FileId) {
        if !state.names.is_listing_ageing(dir) || self.clock.ttl == Some(Duration::ZERO) {
            return;
        }
        let round_trips = state.names.latest_listing(dir).map_or(0, |ids| ids.len() / ENTRIES_PER_ROUND_TRIP);
        let misses = &mut state.names.dir_mut(dir).misses;
        *misses += 1;
        if *misses >= MISSES_WORTH_A_LISTING + round_trips && !self.listings.contains(dir) {
            *misses = 0;
            let actor = Actor { lane: Lane::Ahead, ..actor.clone() };
            self.defer(&self.chores, move |volume| drop(volume.list(&actor, dir)));
        }
    }

    /// It lists nothing yet, as a directory is often opened only to be synced or to name others.
    pub(super) fn open_directory(&self, call: &Call, ino: Ino) -> Result<()> {
        let state = self.state();
        let dir = state.names.resolve(ino)?;
        // This saves a walker a round trip. If the source forbids it after all, the first read says so.
        let is_open_to_all = state.names.fresh_attr(dir).is_some_and(|(attr, _)| attr.mode & 0o444 == 0o444);
        let is_listed = state.names.fresh_listing(dir).is_some();
        drop(state);
        match (is_open_to_all || is_listed) && !self.source.users.acts_as_callers {
            true => Ok(()),
            false => self.check_access(call, &self.actor(call)?, dir, rustix::fs::Access::READ_OK),
        }
    }

    pub(super) fn entries(
        &self,
        call: &Call,
        ino: Ino,
        at: DirPosition,
        with_attrs: bool,
    ) -> Result<Vec<DirEntry>> {
        let state = self.state();
        // To its reader, a directory that was removed is empty.
        let dir = state.names.resolve(ino).map_err(|_| Errno::NOENT)?;
        let begun =
            state.handles.listings.get(&at.handle).filter(|_| at.offset > 0).map(|(_, ids)| ids.clone());
        drop(state);
        let ids = begun.map_or_else(|| self.begin_listing(call, dir, at.handle), Ok)?;

        let mut state = self.state();
        let mut entries = Vec::new();
        for position in (at.offset as usize..).take_while(|&position| position < DOTS.len() + ids.len()) {
            let (name, entry) = match position.checked_sub(DOTS.len()).map(|index| ids[index]) {
                _ if entries.len() == at.most => break,
                Some(id) if state.names.parent(id) != Some(dir) => continue,
                Some(id) => {
                    (state.names.name(id).into(), self.for_kernel(state.listed_entry(id, with_attrs)))
                }
                None => {
                    let id = state.names.ancestry(dir).nth(position).unwrap_or(dir);
                    (DOTS[position].into(), state.listed_entry(id, false))
                }
            };
            entries.push(DirEntry { name, next_offset: position as u64 + 1, entry });
        }
        Ok(entries)
    }

    fn begin_listing(&self, call: &Call, dir: FileId, handle: u64) -> Result<Arc<[FileId]>> {
        let actor = self.actor(call)?;
        let fresh = self.state().names.fresh_listing(dir);
        if fresh.is_none() {
            call.may_wait()?;
        }
        self.note_step(&mut self.state(), call, &actor, Chore::List, dir);
        let ids = fresh.map_or_else(|| self.list(&actor, dir), Ok)?;
        let mut state = self.state();
        if state.names.is_dir(dir) && state.names.latest_listing(dir).is_none() {
            // A trim came in between.
            return Err(Error::WouldWait);
        }
        state.handles.listings.insert(handle, (dir, ids.clone()));
        state.names.dir_mut(dir).used = self.clock.tick();
        self.mailbox.tell(Event::Listed { dir, reader: Reader { thread: call.thread, user: actor.user.id } });
        Ok(ids)
    }
}
