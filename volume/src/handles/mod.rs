//! Open files and their locks, sharded by file. They are journaled, so that they outlive the server.
//!
//! One file on the source can be several inodes in the kernel: one for each hard link, and one for each incarnation.
//! They are *siblings*. While any of them has a writer, none reads cached content, so every handle sees one size and
//! the same bytes.

mod descriptors;
mod fd_store;
mod handle;
mod inode;
mod locks;
mod streams;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use dashmap::DashMap;
use foreread_fuse_shim::{Attr, Errno, Error, HandleId, Ino, Result};
use foreread_predictor::FileId;
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use descriptors::{Descriptors, only_truncates, source_flags};
pub use fd_store::{FdStore, Key};
pub use handle::{Handle, Opener, TO_EXECUTE};
pub use inode::{Backing, Inode, Offer};
pub use locks::{LockFile, Locks};
pub use streams::{Payoff, Streams, Terms};

use crate::journal::Journal;
use crate::lock_times::timed;
use crate::namespace::id_of;
use crate::source::Credentials;
use crate::store::Content;
use crate::version::Version;

const SHARDS: usize = 64;
const MAX_MAPPABLE: u64 = 1 << 16;
/// The kernel sends a release a moment after `close` has returned.
const RELEASE_DELAY: Duration = Duration::from_millis(10);
/// Where a flush has told of the close, busy cores are allowed for.
const FLUSHED_RELEASE_DELAY: Duration = Duration::from_millis(100);

pub type Inodes = SmallVec<[Arc<Inode>; 1]>;

pub struct Handles {
    /// Locks are taken in this order: a shard, `siblings`, an inode's state, the journal.
    shards: [Shard; SHARDS],
    /// By the source's inode number.
    siblings: DashMap<u64, Siblings>,
    handles: DashMap<HandleId, Arc<Handle>>,
    journal: Mutex<Journal<SavedHandle>>,
    /// The source's inode numbers of files that the kernel may still have mapped for writing, with no handle.
    mappable: moka::sync::Cache<u64, ()>,
}

#[derive(Default)]
struct Shard {
    inodes: Mutex<HashMap<FileId, Inodes>>,
    released: Condvar,
}

#[derive(Default)]
struct Siblings {
    inodes: Inodes,
    writers: u32,
}

#[derive(Serialize, Deserialize)]
pub struct SavedHandle {
    pub ino: Ino,
    pub flags: u32,
    pub credentials: Credentials,
    pub version: Version,
    pub mode_uid_gid: [u32; 3],
    pub backing_id: Option<u32>,
    /// That of the content which it reads, if any.
    pub content_key: Option<u64>,
}

impl Handles {
    pub fn new(journal: File) -> std::io::Result<Handles> {
        let journal = Journal::open(journal)?;
        let shards = std::array::from_fn(|_| Shard::default());
        Ok(Handles {
            shards,
            siblings: DashMap::new(),
            handles: DashMap::new(),
            journal: Mutex::new(journal),
            mappable: moka::sync::Cache::new(MAX_MAPPABLE),
        })
    }

    /// At the start, these are the handles that were open when the last server died.
    pub fn saved(&self) -> Vec<(HandleId, SavedHandle)> {
        self.journal.lock().records()
    }

    fn shard(&self, file: FileId) -> &Shard {
        &self.shards[file.index() % SHARDS]
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    pub fn get(&self, id: HandleId) -> Result<Arc<Handle>> {
        Ok(self.handles.get(&id).ok_or(Errno::BADF)?.clone())
    }

    /// The open inodes of a name, of any generation.
    pub fn inodes_of(&self, file: FileId) -> Inodes {
        self.shard(file).inodes.lock().get(&file).cloned().unwrap_or_default()
    }

    pub fn inode(&self, ino: Ino) -> Option<Arc<Inode>> {
        self.inodes_of(id_of(ino)).into_iter().find(|inode| inode.ino == ino)
    }

    pub fn all_inodes(&self) -> Vec<Arc<Inode>> {
        self.siblings.iter().flat_map(|file| file.inodes.clone()).collect()
    }

    /// Whether the file may be open. It waits for no lock under which the namespace is read.
    pub fn may_be_open(&self, file: FileId) -> bool {
        self.shard(file).inodes.try_lock().is_none_or(|inodes| inodes.contains_key(&file))
    }

    pub fn siblings(&self, source_ino: u64) -> Inodes {
        self.siblings.get(&source_ino).map(|file| file.inodes.clone()).unwrap_or_default()
    }

    pub fn has_writer(&self, source_ino: u64) -> bool {
        self.siblings.get(&source_ino).is_some_and(|file| file.writers > 0)
    }

    pub fn may_have_writable_mapping(&self, source_ino: u64) -> bool {
        self.mappable.contains_key(&source_ino)
    }

    /// Gives the handles of `file` for which `matters` holds the time to be released, if they have been closed.
    pub fn await_release(&self, file: FileId, matters: impl Fn(&Handle) -> bool) {
        let shard = self.shard(file);
        let mut inodes = shard.inodes.lock();
        let awaited = |inodes: &HashMap<FileId, Inodes>| -> Vec<Arc<Handle>> {
            let handles = inodes.get(&file).into_iter().flatten().flat_map(|inode| inode.handles());
            handles.filter(|handle| matters(handle)).collect()
        };
        shard.released.wait_while_for(&mut inodes, |inodes| !awaited(inodes).is_empty(), RELEASE_DELAY);
        let is_flushed = |inodes: &mut _| awaited(inodes).iter().any(|handle| handle.is_flushed());
        shard.released.wait_while_for(&mut inodes, is_flushed, FLUSHED_RELEASE_DELAY);
        // Those that are left have another descriptor, and are not waited for so long again.
        awaited(&inodes).iter().for_each(|handle| handle.is_flushed.store(false, Relaxed));
    }

    /// Adds a handle to the inode `ino`, whose mode the `offer` sets if it is the first. ESTALE if it cannot join.
    ///
    /// `is_unchanged` says whether the mount has left the file alone since the open began, and is asked where no writer
    /// can come in between. On the kernel's last try, a reader takes whatever the inode reads.
    pub fn attach(
        &self,
        ino: Ino,
        opener: Opener,
        attr: Attr,
        mut offer: Offer,
        is_last_try: bool,
        is_unchanged: impl FnOnce() -> bool,
    ) -> Result<Arc<Handle>> {
        let mut inodes = self.shard(id_of(ino)).inodes.lock();
        let open =
            inodes.get(&id_of(ino)).and_then(|inodes| inodes.iter().find(|inode| inode.ino == ino)).cloned();
        if let Some(inode) = &open
            && (inode.source_ino != attr.ino || !inode.admits(&opener, offer.content.as_deref(), is_last_try))
        {
            return Err(Error::because(Errno::STALE, "the inode's other handles read something else"));
        }
        let mut siblings = self.siblings.entry(attr.ino).or_default();
        let inode = open.unwrap_or_else(|| {
            if offer.content.is_some() && (siblings.writers > 0 || !is_unchanged()) {
                offer = Offer::default();
            }
            let inode = Arc::new(Inode::new(ino, attr, offer));
            inodes.entry(id_of(ino)).or_default().push(inode.clone());
            siblings.inodes.push(inode.clone());
            inode
        });
        let handle = Arc::new(Handle::new(opener, inode));
        handle.inode.add_handle(&handle);
        if handle.writes() {
            siblings.writers += 1;
            siblings.inodes.iter().for_each(|sibling| sibling.set_content(None));
        }
        drop((siblings, inodes));
        if handle.flags.contains(OFlags::RDWR) && handle.inode.is_passed_to_source() {
            self.mappable.insert(attr.ino, ());
        }
        self.handles.insert(handle.id, handle.clone());
        self.save(&handle);
        Ok(handle)
    }

    /// Makes an open inode read this content, on the same terms as `attach`, or with none the source.
    pub fn set_content(
        &self,
        inode: &Inode,
        content: Option<Arc<Content>>,
        is_unchanged: impl FnOnce() -> bool,
    ) {
        if let Some(siblings) = self.siblings.get(&inode.source_ino) {
            inode.set_content(content.filter(|_| siblings.writers == 0 && is_unchanged()));
        }
    }

    /// Also says whether that was the inode's last handle.
    pub fn detach(&self, id: HandleId) -> Option<(Arc<Handle>, bool)> {
        let (_, handle) = self.handles.remove(&id)?;
        handle.is_closed.store(true, SeqCst);
        let inode = &handle.inode;
        let shard = self.shard(inode.file);
        let mut inodes = shard.inodes.lock();
        let is_last = inode.remove_handle(&handle);
        let stays = |other: &mut Arc<Inode>| !is_last || other.ino != inode.ino;
        self.siblings.remove_if_mut(&inode.source_ino, |_, siblings| {
            siblings.writers -= u32::from(handle.writes());
            siblings.inodes.retain(stays);
            siblings.inodes.is_empty()
        });
        if let Some(of_name) = inodes.get_mut(&inode.file) {
            of_name.retain(stays);
            if of_name.is_empty() {
                inodes.remove(&inode.file);
            }
        }
        drop(inodes);
        shard.released.notify_all();
        timed("handle journal", self.journal.lock()).remove(id);
        Some((handle, is_last))
    }

    /// The next server asks the source before it trusts what this says of a version.
    fn save(&self, handle: &Handle) {
        let (inode, attr) = (&handle.inode, handle.inode.attr());
        let content = inode.passed_copy().or_else(|| inode.content());
        let saved = SavedHandle {
            ino: inode.ino,
            flags: handle.flags.bits(),
            credentials: handle.user.credentials.clone(),
            version: content.as_ref().map_or(Version::of(&attr), |content| content.version()),
            mode_uid_gid: [attr.mode, attr.uid, attr.gid],
            backing_id: inode.backing_id().map(|id| id.0),
            content_key: content.map(|content| content.key),
        };
        timed("handle journal", self.journal.lock()).put(handle.id, &saved);
    }
}
