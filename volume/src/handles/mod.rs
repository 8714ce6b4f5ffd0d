//! Open files and their locks, sharded by file. They are journaled, so that they outlive the server.
//!
//! One file on the source can be several inodes in the kernel: one for each hard link, and one for each epoch.
//! They are *siblings*. While any of them has a writer, all that had the same content are uncached, so every
//! handle sees one size and one content.

mod descriptors;
mod fd_store;
mod gates;
mod inode;
mod locks;
mod streams;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dashmap::DashMap;
use foreread_fuse_shim::{Attr, BackingId, Errno, HandleId, Ino, Result};
use foreread_predictor::FileId;
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use descriptors::{Descriptors, Origin, SourceFile, Use, descriptor_share};
pub use gates::Pass;
pub use inode::{Backing, Handle, Inode, Reading, TO_EXECUTE};
pub use locks::{LockFile, Locks};

use super::cache::Object;
use super::journal::{Encoded, Journal};
use super::namespace::id_of;
use super::source::Credentials;
use super::version::Version;
use crate::lock_times::timed;
use fd_store::FdStore;
use inode::InodeState;

const SHARDS: usize = 64;
/// The kernel sends a release a moment after `close` has returned.
const RELEASE_DELAY: Duration = Duration::from_millis(10);
/// Where a flush has told of the close, busy cores are allowed for.
const FLUSHED_RELEASE_DELAY: Duration = Duration::from_millis(100);

pub type Inodes = SmallVec<[Arc<Inode>; 1]>;

pub struct Handles {
    pub descriptors: Arc<Descriptors>,
    pub locks: Locks,
    /// Locks are taken in this order: a shard, `siblings`, an inode's state, the journal.
    shards: [Shard; SHARDS],
    /// By the source's inode number, with how many handles write.
    siblings: DashMap<u64, (Inodes, u32)>,
    handles: DashMap<HandleId, (Arc<Handle>, Arc<Inode>)>,
    journal: Mutex<Journal<SavedHandle>>,
}

#[derive(Default)]
struct Shard {
    inodes: Mutex<HashMap<FileId, Inodes>>,
    released: Condvar,
}

/// What an open has found, to attach its handle to an inode.
pub struct Opened {
    pub attr: Attr,
    /// The version that a reader is to get. With none, the handle is uncached.
    pub object: Option<Arc<Object>>,
    /// Only an inode's first handle can use it.
    pub backing: Option<Backing>,
    /// The kernel will not try again, so a reader takes whatever the inode reads.
    pub is_last_try: bool,
}

/// The inode's handles read something that this one cannot share.
pub struct Conflict;

#[derive(Serialize, Deserialize)]
pub struct SavedHandle {
    pub ino: Ino,
    pub flags: u32,
    pub credentials: Credentials,
    pub version: Version,
    pub mode_uid_gid: [u32; 3],
    /// The backing id, and the key of its copy.
    pub backing: Option<(u32, u64)>,
    /// Whether its version is settled. `None` if it is uncached.
    pub is_settled: Option<bool>,
}

impl Handles {
    /// Also returns the handles that were open when the last server died.
    pub fn new(
        journal: File,
        store: [OwnedFd; 2],
    ) -> std::io::Result<(Handles, Vec<(HandleId, SavedHandle)>)> {
        let (journal, saved) = Journal::open(journal)?;
        let descriptors = Arc::new(Descriptors::new(FdStore::new(store)));
        let (locks, shards) = (Locks::new(descriptors.clone()), std::array::from_fn(|_| Shard::default()));
        let (siblings, handles) = Default::default();
        Ok((Handles { descriptors, locks, shards, siblings, handles, journal: Mutex::new(journal) }, saved))
    }

    fn shard(&self, file: FileId) -> &Shard {
        &self.shards[file.index() % SHARDS]
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    pub fn get(&self, id: HandleId) -> Result<(Arc<Handle>, Arc<Inode>)> {
        Ok(self.handles.get(&id).ok_or(Errno::BADF)?.clone())
    }

    /// The open inodes of a name, of any generation.
    pub fn inodes_of(&self, file: FileId) -> Inodes {
        self.shard(file).inodes.lock().get(&file).cloned().unwrap_or_default()
    }

    pub fn inode(&self, ino: Ino) -> Option<Arc<Inode>> {
        self.inodes_of(id_of(ino)).into_iter().find(|inode| inode.ino == ino)
    }

    /// Whether the file is open or being opened. It waits for no lock under which the namespace is read.
    pub fn may_be_open(&self, file: FileId) -> bool {
        self.descriptors.gates.is_held(file)
            || self.shard(file).inodes.try_lock().is_none_or(|inodes| inodes.contains_key(&file))
    }

    pub fn siblings(&self, source_ino: u64) -> Inodes {
        self.siblings.get(&source_ino).map(|file| file.0.clone()).unwrap_or_default()
    }

    pub fn has_writer(&self, source_ino: u64) -> bool {
        self.siblings.get(&source_ino).is_some_and(|file| file.1 > 0)
    }

    /// Gives the handles of `file` for which `matters` holds the time to be released, if they have been closed.
    pub fn await_release(&self, file: FileId, matters: impl Fn(&Handle) -> bool) {
        let shard = self.shard(file);
        let mut inodes = shard.inodes.lock();
        let awaited = |inodes: &HashMap<FileId, Inodes>| -> Vec<Arc<Handle>> {
            inodes
                .get(&file)
                .into_iter()
                .flatten()
                .flat_map(|inode| inode.handles())
                .filter(|handle| matters(handle))
                .collect()
        };
        shard.released.wait_while_for(&mut inodes, |inodes| !awaited(inodes).is_empty(), RELEASE_DELAY);
        let is_flushed =
            |inodes: &mut _| awaited(inodes).iter().any(|handle| handle.is_flushed.load(Relaxed));
        shard.released.wait_while_for(&mut inodes, is_flushed, FLUSHED_RELEASE_DELAY);
        // Those that are left have another descriptor, and are not waited for so long again.
        awaited(&inodes).iter().for_each(|handle| handle.is_flushed.store(false, Relaxed));
    }

    /// Adds a handle to the inode `ino`. `is_unchanged` says whether the mount has left the file alone since the
    /// open began, and is asked where no writer can come in between.
    pub fn attach(
        &self,
        ino: Ino,
        handle: &Arc<Handle>,
        opened: &mut Opened,
        is_unchanged: impl FnOnce() -> bool,
    ) -> std::result::Result<Arc<Inode>, Conflict> {
        let mut inodes = self.shard(id_of(ino)).inodes.lock();
        let open =
            inodes.get(&id_of(ino)).and_then(|inodes| inodes.iter().find(|inode| inode.ino == ino)).cloned();
        let is_other_file = open.as_ref().is_some_and(|inode| inode.origin.source_ino != opened.attr.ino);
        let source_ino = open.as_ref().map_or(opened.attr.ino, |inode| inode.origin.source_ino);
        let mut siblings = self.siblings.entry(source_ino).or_default();
        let object = opened.object.clone().filter(|_| siblings.1 == 0 && is_unchanged());
        let was_cached = open.as_ref().map(|inode| inode.reading().is_some());
        let inode = match open {
            Some(_) if is_other_file => return Err(Conflict),
            Some(inode) if inode.admit(opened.attr, object.as_ref()) => inode,
            Some(inode)
                if opened.is_last_try && !handle.writes() && inode.may_show(&handle.user, &opened.attr) =>
            {
                inode
            }
            Some(_) => return Err(Conflict),
            None => {
                let origin = self.descriptors.origin(id_of(ino), ino, source_ino);
                let backing = opened.backing.take_if(|_| object.is_some());
                let reading = object.map(|object| Reading::new(object, origin.clone()));
                let state = InodeState {
                    attr: opened.attr,
                    reading,
                    is_volatile: false,
                    has_expired: false,
                    handles: SmallVec::new(),
                };
                let (has_stale_pages, pages_dropped_at) = Default::default();
                let inode = Arc::new(Inode {
                    ino,
                    origin,
                    backing,
                    has_stale_pages,
                    pages_dropped_at,
                    state: Mutex::new(state),
                });
                inodes.entry(id_of(ino)).or_default().push(inode.clone());
                siblings.0.push(inode.clone());
                inode
            }
        };
        siblings.1 += u32::from(handle.writes());
        inode.state.lock().handles.push(handle.clone());
        drop((siblings, inodes));
        self.handles.insert(handle.id, (handle.clone(), inode.clone()));
        self.save_handles(&inode, Some(handle.id));
        if was_cached.is_some_and(|was_cached| was_cached != inode.reading().is_some()) {
            self.save(&inode);
        }
        Ok(inode)
    }

    /// Also says whether that was the inode's last handle.
    pub fn detach(&self, id: HandleId) -> Option<(Arc<Handle>, Arc<Inode>, bool)> {
        let (_, (handle, inode)) = self.handles.remove(&id)?;
        let (file, source_ino) = (inode.origin.file, inode.origin.source_ino);
        self.descriptors.close(handle.source.lock().take());
        if handle.is_stashed.load(Relaxed) {
            self.descriptors.unstash(file, [id, Use::Writer as u64, 0]);
        }
        let shard = self.shard(file);
        let mut inodes = shard.inodes.lock();
        let mut state = inode.state.lock();
        state.handles.retain(|other| other.id != id);
        let is_last = state.handles.is_empty();
        drop(state);
        let stays = |other: &mut Arc<Inode>| !is_last || other.ino != inode.ino;
        self.siblings.remove_if_mut(&source_ino, |_, (siblings, writers)| {
            *writers -= u32::from(handle.writes());
            siblings.retain(stays);
            siblings.is_empty()
        });
        if inodes.get_mut(&file).is_some_and(|inodes| {
            inodes.retain(stays);
            inodes.is_empty()
        }) {
            inodes.remove(&file);
        }
        drop(inodes);
        shard.released.notify_all();
        is_last.then(|| inode.origin.close());
        timed("handle journal", self.journal.lock()).remove(id);
        Some((handle, inode, is_last))
    }

    /// From now on the inode's handles read what the source holds. False if they did already.
    pub fn uncache(&self, inode: &Inode, is_volatile: bool) -> bool {
        let mut state = inode.state.lock();
        state.is_volatile |= is_volatile;
        let reading = state.reading.take();
        drop(state);
        reading.inspect(|_| self.save(inode)).is_some()
    }

    /// Journals the inode as it is now.
    pub fn save(&self, inode: &Inode) {
        self.save_handles(inode, None);
    }

    /// Journals every handle, or only the `new` one.
    fn save_handles(&self, inode: &Inode, new: Option<HandleId>) {
        let state = inode.state.lock();
        let object = state.reading.as_ref().map(|reading| &reading.object);
        for handle in state.handles.iter().filter(|handle| new.is_none_or(|new| handle.id == new)) {
            let saved = SavedHandle {
                ino: inode.ino,
                flags: handle.flags.bits(),
                credentials: handle.user.credentials.clone(),
                version: object.map_or(Version::of(&state.attr), |object| object.version()),
                mode_uid_gid: [state.attr.mode, state.attr.uid, state.attr.gid],
                backing: inode
                    .backing
                    .as_ref()
                    .map(|Backing { id: BackingId(id), object, .. }| (*id, object.key)),
                is_settled: object.map(|object| object.is_settled),
            };
            let encoded = Encoded::new(handle.id, &saved);
            timed("handle journal", self.journal.lock()).put(&encoded, new.is_none());
        }
    }
}
