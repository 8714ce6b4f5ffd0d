//! Locks are taken on the source, so that they exclude other machines too. Each owner gets a descriptor of its
//! own, and the source's kernel decides between them, wakes waiters and splits ranges.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use dashmap::DashMap;
use foreread_fuse_shim::{Errno, HandleId, Lock, LockOwner as Owner, RangeLock};
use rustix::fs::FlockOperation;
use rustix::io::Result;

use super::Inode;
use super::fd_store::{FdStore, Key};
use crate::gates::Gates;
use crate::single_flight::SingleFlight;
use crate::source::SourceFile;

#[derive(Clone)]
pub struct LockFile {
    pub owner: Owner,
    /// The handle that it was last used through. Its locks end with that handle at the latest.
    pub handle: HandleId,
    pub pid: u32,
    pub file: Arc<SourceFile>,
}

pub struct Locks {
    /// By the source's inode number. The limit on descriptors bounds them.
    files: DashMap<u64, Vec<LockFile>>,
    releases: SingleFlight<u64>,
    store: Arc<FdStore>,
    gates: Arc<Gates>,
}

const WHOLE_FILE: RangeLock = RangeLock { lock: Lock::None, start: 0, end: i64::MAX as u64, pid: 0 };

impl LockFile {
    fn key(&self) -> Key {
        match self.owner {
            Owner::Flock(_) => Key::Flock(self.handle),
            Owner::Record(owner) => Key::RecordLock(self.handle, owner),
        }
    }

    /// A wait ends with EINTR if the thread gets a signal.
    pub fn set(&self, lock: RangeLock, waits: bool) -> Result<()> {
        let operation = match (self.owner, lock.lock, waits) {
            (Owner::Record(_), _, true) => return self.fcntl(libc::F_OFD_SETLKW, lock).map(drop),
            (Owner::Record(_), _, false) => return self.fcntl(libc::F_OFD_SETLK, lock).map(drop),
            (_, Lock::None, _) => FlockOperation::Unlock,
            (_, Lock::Shared, true) => FlockOperation::LockShared,
            (_, Lock::Shared, false) => FlockOperation::NonBlockingLockShared,
            (_, Lock::Exclusive, true) => FlockOperation::LockExclusive,
            (_, Lock::Exclusive, false) => FlockOperation::NonBlockingLockExclusive,
        };
        rustix::fs::flock(&self.file.fd, operation)
    }

    /// Another owner's lock that is in the way of this one, or else `Lock::None`.
    pub fn conflict(&self, lock: RangeLock) -> Result<RangeLock> {
        self.fcntl(libc::F_OFD_GETLK, lock)
    }

    fn fcntl(&self, command: i32, RangeLock { lock, start, end, .. }: RangeLock) -> Result<RangeLock> {
        let l_len = if end >= WHOLE_FILE.end { 0 } else { (end - start + 1) as i64 };
        let mut raw =
            libc::flock { l_type: lock.to_raw() as _, l_whence: 0, l_start: start as i64, l_len, l_pid: 0 };
        // SAFETY: these commands read and write one `flock`, which outlives the call.
        let result = unsafe { libc::fcntl(self.file.fd.as_raw_fd(), command, &mut raw) };
        nix::errno::Errno::result(result).map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
        let end = if raw.l_len == 0 { WHOLE_FILE.end } else { (raw.l_start + (raw.l_len - 1)) as u64 };
        Ok(RangeLock {
            lock: Lock::from_raw(raw.l_type.into()),
            start: raw.l_start as u64,
            end,
            pid: raw.l_pid.max(0) as u32,
        })
    }
}

impl Locks {
    pub fn new(store: Arc<FdStore>, gates: Arc<Gates>) -> Locks {
        Locks { files: DashMap::new(), releases: SingleFlight::default(), store, gates }
    }

    pub fn of(&self, inode: &Inode) -> Vec<LockFile> {
        self.files.get(&inode.source_ino).map(|files| files.clone()).unwrap_or_default()
    }

    pub fn any(&self, inode: &Inode, matches: impl Fn(&LockFile) -> bool) -> bool {
        self.files.get(&inode.source_ino).is_some_and(|files| files.iter().any(matches))
    }

    /// Returns the owner's lock file, which is `new` unless it has one.
    pub fn register(&self, inode: &Inode, new: LockFile) -> LockFile {
        let mut files = self.files.entry(inode.source_ino).or_default();
        let old = files.iter().position(|file| file.owner == new.owner).map(|at| files.swap_remove(at));
        let kept = LockFile { file: old.as_ref().map_or(&new.file, |old| &old.file).clone(), ..new.clone() };
        files.push(kept.clone());
        drop(files);
        self.store.stash(kept.key(), &kept.file.fd);
        if let Some(old) = old.filter(|old| old.key() != kept.key()) {
            self.unstash(inode, &old);
        }
        kept
    }

    /// Takes a lock file of a server that died. It replaces an earlier one of its owner, whose locks had ended.
    pub fn inherit(&self, inode: &Inode, new: LockFile) {
        let mut files = self.files.entry(inode.source_ino).or_default();
        let ended: Vec<LockFile> = files.extract_if(.., |file| file.owner == new.owner).collect();
        files.push(new.clone());
        drop(files);
        ended.iter().filter(|old| old.key() != new.key()).for_each(|old| self.unstash(inode, old));
    }

    fn unstash(&self, inode: &Inode, file: &LockFile) {
        self.store.remove(file.key(), self.gates.descriptor(inode.file));
    }

    pub fn await_releases(&self, inode: &Inode) {
        self.releases.await_turn(inode.source_ino);
    }

    /// Ends the locks of the lock files that match. This waits for the source.
    pub fn release(&self, inode: &Inode, matches: impl Fn(&LockFile) -> bool) {
        let _turn = self.releases.take_turn(inode.source_ino);
        let released: Vec<LockFile> = self.of(inode).into_iter().filter(&matches).collect();
        // Another descriptor may share the open file, so closing this one would not be enough.
        released.iter().for_each(|file| _ = file.set(WHOLE_FILE, false));
        self.files.remove_if_mut(&inode.source_ino, |_, files| {
            files.retain(|file| !released.iter().any(|gone| Arc::ptr_eq(&gone.file, &file.file)));
            files.is_empty()
        });
        released.iter().for_each(|file| self.unstash(inode, file));
    }

    /// A process on this machine that locks and maps the file without going through the mount. The mount's own
    /// locks belong to descriptors, and name no process.
    pub fn outside_mapper(&self, inode: &Inode) -> Option<u32> {
        let own = self.of(inode).into_iter().find(|file| matches!(file.owner, Owner::Record(_)))?;
        let held = own.conflict(RangeLock { lock: Lock::Exclusive, ..WHOLE_FILE }).ok()?;
        let holder = Some(held.pid).filter(|&pid| held.lock != Lock::None && pid != 0)?;
        let ino = rustix::fs::fstat(&own.file.fd).ok()?.st_ino;
        foreread_host::processes::may_store_to(holder, ino).then_some(holder)
    }
}
