//! Open files. They are journaled, so that they outlive the server.
//!
//! All handles of an inode read one version, or else are *live*: once a writer has joined them, they read
//! whatever the source holds.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foreread_fuse_shim::{Attr, BackingId, Errno, HandleId, Ino, Lock, Result};
use foreread_predictor::{FileId, Reader};
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::counters::Counter;
use super::data::Reading;
use super::journal::Journal;
use super::locker::{ALL_READERS, Key};
use super::namespace::id_of;
use super::source::{Credentials, SourceFile, User};
use super::version::Version;

pub struct Handle {
    pub id: HandleId,
    pub ino: Ino,
    pub user: Arc<User>,
    pub flags: OFlags,
    /// Set where the predictor was told of the open, and so must hear of the close.
    pub reader: Option<Reader>,
    /// Only a live handle has one, and after a restart only once it is used.
    pub source: Mutex<Option<Arc<SourceFile>>>,
    pub waited: Counter,
    pub progress: Progress,
}

/// How a handle has been read.
#[derive(Default)]
pub struct Progress {
    pub bytes: Counter,
    /// Reads that began past all that had been read.
    pub skips: Counter,
    furthest: AtomicU64,
}

impl Progress {
    pub fn note(&self, offset: u64, bytes: u64) {
        let before = self.furthest.fetch_max(offset.saturating_add(bytes), Relaxed);
        self.bytes.add(bytes);
        self.skips.add((bytes > 0 && offset > before).into());
    }
}

pub struct Inode {
    /// What `fstat` shows once the name has gone to another version.
    pub attr: Attr,
    /// `None` where it is live.
    pub reading: Option<Arc<Reading>>,
    pub backing: Option<BackingId>,
    pub first_handle: HandleId,
    pub writers: usize,
    pub handles: SmallVec<[Arc<Handle>; 1]>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedHandle {
    pub id: HandleId,
    pub ino: Ino,
    pub flags: u32,
    pub credentials: Credentials,
    pub version: Version,
    pub mode_uid_gid: [u32; 3],
    pub backing: Option<u32>,
    pub is_live: bool,
    pub is_settled: bool,
    /// Whether its `flock` lock is exclusive, if it has one.
    pub lock: Option<bool>,
}

#[derive(Serialize, Deserialize)]
enum HandleRecord {
    Open(SavedHandle),
    Closed(HandleId),
}

pub struct Handles {
    files: HashMap<HandleId, Arc<Handle>>,
    inodes: HashMap<Ino, Inode>,
    /// Each open directory, and its listing as it was when its reader began.
    pub listings: HashMap<HandleId, (FileId, Arc<[FileId]>)>,
    /// By name rather than by inode, so that they hold across versions.
    locks: HashMap<FileId, Vec<(HandleId, Lock)>>,
    journal: Journal<HandleRecord>,
}

impl Handle {
    pub fn new(id: HandleId, ino: Ino, user: Arc<User>, flags: OFlags) -> Handle {
        let (waited, progress) = Default::default();
        Handle { id, ino, user, flags, reader: None, source: Mutex::new(None), waited, progress }
    }

    pub fn file(&self) -> FileId {
        id_of(self.ino)
    }

    pub fn writes(&self) -> bool {
        self.flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
    }
}

impl Inode {
    /// Whether these attributes describe the bytes that the handles read.
    pub fn can_show(&self, attr: &Attr) -> bool {
        match &self.reading {
            Some(reading) if self.writers == 0 => reading.object.version.has_same_content(&Version::of(attr)),
            _ => self.attr.ino == attr.ino,
        }
    }
}

impl Handles {
    /// Also returns the files that were open when the last server died.
    pub fn new(journal: File) -> std::io::Result<(Handles, Vec<SavedHandle>)> {
        let (journal, records) = Journal::open(journal)?;
        let mut open = std::collections::BTreeMap::new();
        let mut live_inodes = HashMap::new();
        for record in records {
            match record {
                HandleRecord::Open(saved) => {
                    live_inodes.insert(saved.ino, saved.is_live);
                    open.insert(saved.id, saved);
                }
                HandleRecord::Closed(id) => drop(open.remove(&id)),
            }
        }
        let open = open.into_values().map(|saved| SavedHandle { is_live: live_inodes[&saved.ino], ..saved });
        let (files, inodes, listings, locks) = Default::default();
        Ok((Handles { files, inodes, listings, locks, journal }, open.collect()))
    }

    pub fn count(&self) -> usize {
        self.files.len()
    }

    pub fn get(&self, id: HandleId) -> Result<(&Arc<Handle>, &Inode)> {
        let found = self.files.get(&id).and_then(|handle| Some((handle, self.inodes.get(&handle.ino)?)));
        Ok(found.ok_or(Errno::BADF)?)
    }

    pub fn is_open(&self, (ino, id): Key) -> bool {
        self.inodes.contains_key(&ino) && (id == ALL_READERS || self.files.contains_key(&id))
    }

    pub fn inode(&self, ino: Ino) -> Option<&Inode> {
        self.inodes.get(&ino)
    }

    pub fn inode_mut(&mut self, ino: Ino) -> Option<&mut Inode> {
        self.inodes.get_mut(&ino)
    }

    /// Opens an inode for its first handle, which is to be added next.
    pub fn add_inode(
        &mut self,
        first: &Handle,
        attr: Attr,
        reading: Option<Arc<Reading>>,
        backing: Option<BackingId>,
    ) {
        let inode =
            Inode { attr, reading, backing, first_handle: first.id, writers: 0, handles: SmallVec::new() };
        self.inodes.entry(first.ino).or_insert(inode);
    }

    /// Returns the file that the handle passes through to.
    pub fn add(&mut self, handle: Arc<Handle>) -> Option<BackingId> {
        let inode = self.inodes.get_mut(&handle.ino)?;
        inode.writers += usize::from(handle.writes());
        inode.handles.push(handle.clone());
        let (id, backing) = (handle.id, inode.backing);
        self.files.insert(id, handle);
        self.save(id);
        backing
    }

    /// Also returns the inode, if that was its last handle.
    pub fn remove(&mut self, id: HandleId) -> Option<(Arc<Handle>, Option<Inode>)> {
        let handle = self.files.remove(&id)?;
        self.unlock(handle.file(), id);
        self.journal.push(&HandleRecord::Closed(id));
        let inode = self.inodes.get_mut(&handle.ino)?;
        inode.writers -= usize::from(handle.writes());
        inode.handles.retain(|other| other.id != id);
        let closed = if inode.handles.is_empty() { self.inodes.remove(&handle.ino) } else { None };
        Some((handle, closed))
    }

    fn unlock(&mut self, file: FileId, id: HandleId) {
        if let Some(holders) = self.locks.get_mut(&file) {
            holders.retain(|&(holder, _)| holder != id);
            if holders.is_empty() {
                self.locks.remove(&file);
            }
        }
    }

    /// False if another handle's lock is in the way. As on Linux, the old lock is given up even then.
    pub fn lock(&mut self, id: HandleId, lock: Lock) -> Result<bool> {
        let file = self.get(id)?.0.file();
        let had_lock = self.lock_of(file, id).is_some();
        self.unlock(file, id);
        let conflicts = |&(_, held): &(HandleId, Lock)| held == Lock::Exclusive || lock == Lock::Exclusive;
        let is_free =
            lock == Lock::None || !self.locks.get(&file).is_some_and(|held| held.iter().any(conflicts));
        if is_free && lock != Lock::None {
            self.locks.entry(file).or_default().push((id, lock));
        }
        if is_free || had_lock {
            self.save(id);
        }
        Ok(is_free)
    }

    fn lock_of(&self, file: FileId, id: HandleId) -> Option<Lock> {
        self.locks.get(&file)?.iter().find(|(holder, _)| *holder == id).map(|&(_, lock)| lock)
    }

    fn record_of(&self, id: HandleId) -> Option<HandleRecord> {
        let (handle, inode) = self.get(id).ok()?;
        Some(HandleRecord::Open(SavedHandle {
            id,
            ino: handle.ino,
            flags: handle.flags.bits(),
            credentials: handle.user.credentials.clone(),
            version: inode
                .reading
                .as_ref()
                .map_or(Version::of(&inode.attr), |reading| reading.object.version),
            mode_uid_gid: [inode.attr.mode, inode.attr.uid, inode.attr.gid],
            backing: inode.backing.map(|BackingId(id)| id),
            is_live: inode.reading.is_none(),
            is_settled: inode.reading.as_ref().is_some_and(|reading| reading.object.is_settled),
            lock: self.lock_of(handle.file(), id).map(|lock| lock == Lock::Exclusive),
        }))
    }

    /// Journals the handle and its inode as they are now.
    pub fn save(&mut self, id: HandleId) {
        if let Some(record) = self.record_of(id) {
            self.journal.push(&record);
        }
    }

    pub fn flush_journal(&mut self) {
        self.journal.flush();
        if self.journal.is_bloated() {
            let records: Vec<_> = self.files.keys().filter_map(|&id| self.record_of(id)).collect();
            self.journal.rewrite(records.into_iter());
        }
    }
}
