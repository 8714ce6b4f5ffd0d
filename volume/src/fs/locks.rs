//! `flock` and `fcntl` locks. Each is the source's own, and whoever gets one sees what was written under the last.

use std::sync::Arc;

use foreread_fuse_shim::{Call, Errno, Error, HandleId, Lock, LockOwner, LockRequest, RangeLock, Result};
use rustix::fs::OFlags;

use super::split_mappings::{SplitMappings, may_hold_stores};
use crate::coherence::{Coherence, Pages};
use crate::handles::{Descriptors, Handle, Handles, Inode, LockFile, Locks};
use crate::parts::Parts;
use crate::source::{Client, Freshness, SourceFile};
use crate::version::Version;

pub struct FileLocks {
    pub split_mappings: SplitMappings,
    client: Arc<Client>,
    handles: Arc<Handles>,
    descriptors: Arc<Descriptors>,
    locks: Arc<Locks>,
    coherence: Arc<Coherence>,
    pages: Arc<Pages>,
}

fn is_taken<T>(result: &Result<T>) -> bool {
    matches!(result, Err(Error::Os(Errno::WOULDBLOCK | Errno::ACCESS)))
}

impl FileLocks {
    pub fn new(parts: &Parts) -> FileLocks {
        FileLocks {
            split_mappings: SplitMappings::new(parts),
            client: parts.client.clone(),
            handles: parts.handles.clone(),
            descriptors: parts.descriptors.clone(),
            locks: parts.locks.clone(),
            coherence: parts.coherence.clone(),
            pages: parts.pages.clone(),
        }
    }

    pub fn set(&self, call: &Call, request: &LockRequest) -> Result<()> {
        let (handle, range) = (self.handles.get(request.handle)?, request.range);
        let inode = &handle.inode;
        if range.lock == Lock::None && !self.locks.any(inode, |file| file.owner == request.owner) {
            return Ok(());
        }
        call.may_wait()?;
        let (rivals, file) = (self.rivals(inode, request), self.lock_file(&handle, request)?);
        match range.lock {
            Lock::Exclusive => self.split_mappings.check_lock(inode)?,
            // The next holder may be outside the mount, and reads the source.
            Lock::None if may_hold_stores(inode) => self.pages.drop_now(inode),
            _ => {}
        }
        let try_once = || self.client.ask(&handle.actor(), &file.file, |_| file.set(range, false));
        let mut result = try_once();
        if is_taken(&result) && !request.waits && self.await_closed(inode, &rivals) {
            result = try_once();
        }
        if is_taken(&result) && request.waits {
            result = self.await_lock(inode, &file, range);
        }
        if handle.is_closed() {
            // The caller was killed meanwhile, and its release has come and gone.
            self.locks.release(inode, |file| file.handle == handle.id);
        } else if result.is_ok() && range.lock != Lock::None {
            self.revalidate(&handle, &file);
        }
        result
    }

    /// This may take any time, and is no sign of a source that hangs.
    fn await_lock(&self, inode: &Inode, file: &LockFile, range: RangeLock) -> Result<()> {
        let result = file.set(range, true);
        self.locks.await_releases(inode);
        result?;
        // Another of the owner's threads may have closed the file meanwhile, which retired this descriptor.
        let is_current = Arc::ptr_eq(&self.locks.register(inode, file.clone()).file, &file.file);
        if is_current { Ok(()) } else { Err(Error::WouldWait) }
    }

    pub fn conflict(&self, call: &Call, request: &LockRequest) -> Result<RangeLock> {
        call.may_wait()?;
        let handle = self.handles.get(request.handle)?;
        let (rivals, file) = (self.rivals(&handle.inode, request), self.lock_file(&handle, request)?);
        let ask = || self.client.ask(&handle.actor(), &file.file, |_| file.conflict(request.range));
        let mut held = ask()?;
        if held.lock != Lock::None && self.await_closed(&handle.inode, &rivals) {
            held = ask()?;
        }
        if held.lock == Lock::None || held.pid != 0 {
            return Ok(held);
        }
        // The source names no process for a lock that the mount holds. The holder is the owner to whom it is no obstacle.
        let holds = |other: &&LockFile| {
            other.conflict(RangeLock { lock: Lock::Exclusive, ..held }).is_ok_and(|found| found != held)
        };
        let mut others = self.locks.of(&handle.inode);
        others.retain(|other| other.owner != request.owner);
        let holder = others.iter().find(holds).or(others.first());
        Ok(RangeLock { pid: holder.map_or(0, |holder| holder.pid), ..held })
    }

    /// The owner's own descriptor of the file.
    fn lock_file(&self, handle: &Handle, request: &LockRequest) -> Result<LockFile> {
        let inode = &handle.inode;
        let known = self.locks.of(inode).into_iter().find(|file| file.owner == request.owner);
        let pid =
            known.as_ref().filter(|_| request.range.pid == 0).map_or(request.range.pid, |known| known.pid);
        let reopen = |flags| self.descriptors.reopen(&handle.actor(), inode, flags);
        let file = match known {
            Some(known) => known.file,
            // A shared lock needs a descriptor that reads, and an exclusive one a descriptor that writes.
            None => {
                reopen(OFlags::RDWR).or_else(|_| reopen(handle.flags & OFlags::ACCMODE)).or_else(|error| {
                    self.descriptors.at_hand(handle).ok_or(error).and_then(|own| self.unshared(inode, own))
                })?
            }
        };
        Ok(self.locks.register(inode, LockFile { owner: request.owner, handle: handle.id, pid, file }))
    }

    /// The source cannot tell apart two owners who lock through one descriptor.
    fn unshared(&self, inode: &Inode, source: Arc<SourceFile>) -> Result<Arc<SourceFile>> {
        match self.locks.any(inode, |other| Arc::ptr_eq(&other.file, &source)) {
            true => Err(Error::because(
                Errno::NOLCK,
                "the file cannot be opened again for a second holder of locks",
            )),
            false => Ok(source),
        }
    }

    /// The other handles through which the file may be locked.
    fn rivals(&self, inode: &Inode, request: &LockRequest) -> Vec<HandleId> {
        let others = self.locks.of(inode).into_iter();
        others
            .filter(|other| other.owner != request.owner && other.handle != request.handle)
            .map(|other| other.handle)
            .collect()
    }

    /// A rival may have been closed, with its release still on the way. False if there are none.
    fn await_closed(&self, inode: &Inode, rivals: &[HandleId]) -> bool {
        for sibling in self.handles.siblings(inode.source_ino).iter().filter(|_| !rivals.is_empty()) {
            self.handles.await_release(sibling.file, |handle| rivals.contains(&handle.id));
        }
        self.locks.await_releases(inode);
        !rivals.is_empty()
    }

    fn revalidate(&self, handle: &Handle, lock: &LockFile) {
        let (inode, actor) = (&handle.inode, handle.actor());
        if inode.is_passed_to_source() {
            return;
        }
        let Ok(attr) = self.client.stat(&actor, &lock.file, Freshness::FromServer) else { return };
        self.coherence.observe(&actor, inode, &attr);
        if !inode.reads_version_of(&attr) {
            self.coherence.notices.forget_attrs(inode.ino);
            self.pages.drop_unless_of(inode, Some(Version::of(&attr)));
        }
    }

    /// Ends the locks of an owner that closes one of its descriptors, or with none those taken through the handle.
    pub fn end(&self, call: &Call, id: HandleId, owner: Option<LockOwner>) -> Result<()> {
        let Ok(handle) = self.handles.get(id) else { return Ok(()) };
        let ends = |file: &LockFile| owner.map_or(file.handle == id, |owner| file.owner == owner);
        if self.locks.any(&handle.inode, ends) {
            call.may_wait()?;
            self.locks.release(&handle.inode, ends);
        }
        Ok(())
    }
}
