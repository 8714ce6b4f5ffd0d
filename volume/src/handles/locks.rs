//! Locks are taken on the source, so that they exclude other machines too. Each owner gets a descriptor of its
//! own, and the source's kernel decides between them, wakes waiters and splits ranges.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use dashmap::DashMap;
use foreread_fuse_shim::{Errno, HandleId, Lock, LockOwner as Owner, RangeLock};
use foreread_predictor::FileId;
use rustix::fs::{FlockOperation, MemfdFlags, Mode, OFlags};
use rustix::io::Result;

use super::descriptors::{Descriptors, SourceFile, Use};
use super::fd_store::Key;
use crate::single_flight::SingleFlight;
use crate::source::path_to;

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
    releases: SingleFlight<u64, ()>,
    descriptors: Arc<Descriptors>,
}

const WHOLE_FILE: RangeLock = RangeLock { lock: Lock::None, start: 0, end: i64::MAX as u64, pid: 0 };

impl LockFile {
    fn key(&self) -> Key {
        match self.owner {
            Owner::Flock(_) => [self.handle, Use::Flock as u64, 0],
            Owner::Record(owner) => [self.handle, Use::RecordLock as u64, owner],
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
    pub fn new(descriptors: Arc<Descriptors>) -> Locks {
        Locks { files: DashMap::new(), releases: SingleFlight::default(), descriptors }
    }

    pub fn of(&self, source_ino: u64) -> Vec<LockFile> {
        self.files.get(&source_ino).map(|files| files.clone()).unwrap_or_default()
    }

    pub fn any(&self, source_ino: u64, matches: impl Fn(&LockFile) -> bool) -> bool {
        self.files.get(&source_ino).is_some_and(|files| files.iter().any(matches))
    }

    /// Returns the owner's lock file, which is `new` unless it has one.
    pub fn register(&self, source_ino: u64, new: LockFile) -> LockFile {
        let mut files = self.files.entry(source_ino).or_default();
        let old = files.iter().position(|file| file.owner == new.owner).map(|at| files.swap_remove(at));
        let kept = LockFile { file: old.as_ref().map_or(&new.file, |old| &old.file).clone(), ..new.clone() };
        files.push(kept.clone());
        drop(files);
        self.descriptors.store.stash(kept.key(), &kept.file.fd);
        old.filter(|old| old.key() != kept.key()).inspect(|old| self.descriptors.store.remove(old.key()));
        kept
    }

    /// For a source that has no locks: gives the owner a descriptor of a memory file that stands for the file on
    /// this machine. Each owner's leads to the same one.
    pub fn move_to_stand_in(&self, file: FileId, source_ino: u64, old: &LockFile) -> Result<LockFile> {
        let is_stand_in = |fd: &OwnedFd| rustix::fs::fcntl_get_seals(fd).is_ok();
        let mut files = self.files.entry(source_ino).or_default();
        let fd = match files.iter().find(|other| is_stand_in(&other.file.fd)) {
            Some(other) => {
                rustix::fs::open(path_to(&other.file.fd), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
            }
            None => rustix::fs::memfd_create("lock", MemfdFlags::CLOEXEC),
        }?;
        let new = LockFile { file: self.descriptors.track(file, fd, Vec::new()), ..old.clone() };
        files.iter_mut().filter(|other| other.owner == old.owner).for_each(|own| *own = new.clone());
        drop(files);
        self.descriptors.store.remove(old.key());
        self.descriptors.store.stash(new.key(), &new.file.fd);
        Ok(new)
    }

    pub fn await_releases(&self, source_ino: u64) {
        self.releases.take_turn(source_ino);
    }

    /// Ends the locks of the lock files that match. This waits for the source.
    pub fn release(&self, source_ino: u64, matches: impl Fn(&LockFile) -> bool) {
        let _turn = self.releases.take_turn(source_ino);
        let released: Vec<LockFile> = self.of(source_ino).into_iter().filter(&matches).collect();
        // Another descriptor may share the open file, so closing this one would not be enough.
        released.iter().for_each(|file| _ = file.set(WHOLE_FILE, false));
        self.files.remove_if_mut(&source_ino, |_, files| {
            files.retain(|file| !released.iter().any(|gone| Arc::ptr_eq(&gone.file, &file.file)));
            files.is_empty()
        });
        released.iter().for_each(|file| self.descriptors.store.remove(file.key()));
    }
}
