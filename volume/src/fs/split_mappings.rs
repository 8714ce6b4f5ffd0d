//! Refuses what would corrupt a database that a process also uses without the mount.
//!
//! SQLite's WAL and LMDB keep their state in a shared mapping of a file that each user locks. Without passthrough, a
//! process outside the mount has other pages of that file.

use std::sync::Arc;

use foreread_fuse_shim::{Errno, HandleId, Ino, Result};
use foreread_host::paths::shown;
use parking_lot::Mutex;

use crate::handles::{Handles, Inode, Locks};
use crate::namespace::Namespace;
use crate::parts::Parts;

pub struct SplitMappings {
    names: Arc<Namespace>,
    handles: Arc<Handles>,
    locks: Arc<Locks>,
    /// SQLite tries again hundreds of times.
    last_logged: Mutex<Option<(Ino, u32)>>,
}

/// Whether stores to a mapping may be in the mount's own pages.
pub fn may_hold_stores(inode: &Inode) -> bool {
    inode.is_mapped() && inode.has_writer() && inode.backing_id().is_none()
}

impl SplitMappings {
    pub fn new(parts: &Parts) -> SplitMappings {
        SplitMappings {
            names: parts.names.clone(),
            handles: parts.handles.clone(),
            locks: parts.locks.clone(),
            last_logged: Mutex::default(),
        }
    }

    /// SQLite takes an exclusive lock on the mapped file for each commit.
    pub fn check_lock(&self, inode: &Inode) -> Result<()> {
        let holder = may_hold_stores(inode).then(|| self.locks.outside_mapper(inode)).flatten();
        let Some(holder) = holder else { return Ok(()) };
        let news = Some((inode.ino, holder));
        if std::mem::replace(&mut *self.last_logged.lock(), news) != news {
            tracing::warn!(
                "refused a commit, as {} is mapped here and by process {holder} without the mount; start both \
                 through the mount, or neither",
                shown(&self.names.path_of(inode.file))
            );
        }
        Err(Errno::NOLCK.into())
    }

    /// LMDB takes no lock for a commit, so it is stopped at the write. Nor may old pages overwrite the other's.
    pub fn check_write(&self, handle: HandleId) -> Result<()> {
        let inode = &self.handles.get(handle)?.inode;
        if !inode.is_mapped() {
            return Ok(());
        }
        self.check_lock(inode)?;
        let names = self.names.read();
        let lock_name = lmdb_lock_name(names.name(inode.file));
        let lock_file = names.parent(inode.file).and_then(|dir| names.child(dir, &lock_name));
        drop(names);
        let inodes = lock_file.map(|file| self.handles.inodes_of(file)).unwrap_or_default();
        inodes.iter().try_for_each(|inode| self.check_lock(inode))
    }
}

fn lmdb_lock_name(data_name: &[u8]) -> Vec<u8> {
    if data_name == b"data.mdb" { b"lock.mdb".to_vec() } else { [data_name, b"-lock"].concat() }
}
