//! `flock` and `fcntl` locks. As on NFS, whoever gets a lock sees what was written before it was given up.

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Call, Errno, Error, HandleId, Lock, LockOwner, LockRequest, RangeLock, Result};
use rustix::fs::OFlags;

use super::recent::Recent;
use crate::cache::Object;
use crate::fetch::Fetcher;
use crate::handles::{Handle, Inode, LockFile};
use crate::source::{Freshness, Traffic};
use crate::version::Version;

/// A lock file guards other files, which its holder opens within this time.
const GUARDED_OPENS_TIME: Duration = Duration::from_secs(1);

pub struct FileLocks {
    fetch: Fetcher,
    /// Threads that have just taken an exclusive lock.
    lockers: Recent<u32, ()>,
}

fn has_no_locks(error: &Error) -> bool {
    matches!(*error, Error::Os(Errno::NOLCK | Errno::NOTSUP | Errno::NOSYS))
}

fn is_taken<T>(result: &Result<T>) -> bool {
    matches!(result, Err(Error::Os(Errno::WOULDBLOCK | Errno::ACCESS)))
}

impl FileLocks {
    pub fn new(fetch: Fetcher) -> FileLocks {
        FileLocks { fetch, lockers: Recent::new(GUARDED_OPENS_TIME) }
    }

    pub fn has_just_locked(&self, thread: u32) -> bool {
        self.lockers.with(&thread, |()| ()).is_some()
    }

    pub fn set(&self, call: &Call, request: &LockRequest) -> Result<()> {
        let (fetch, (handle, inode), range) =
            (self.fetch, self.fetch.handles.get(request.handle)?, request.range);
        if range.lock == Lock::None
            && !fetch.handles.locks.any(inode.origin.source_ino, |file| file.owner == request.owner)
        {
            return Ok(());
        }
        call.may_wait()?;
        let set = |file: &LockFile| file.set(range, false);
        let rivals = self.rivals(&inode, request);
        let (file, mut result) = self.with_lock_file(&handle, &inode, request, set)?;
        if is_taken(&result) && !request.waits && self.await_closed(&inode, &rivals) {
            result = self.with_lock_file(&handle, &inode, request, set)?.1;
        }
        if is_taken(&result) && request.waits {
            // This may take any time, and is no sign of a source that hangs.
            result = file.set(range, true).map_err(Error::from);
            // Another of the owner's threads may have closed the file meanwhile, which retired this descriptor.
            fetch.handles.locks.await_releases(inode.origin.source_ino);
            if result.is_ok()
                && !Arc::ptr_eq(
                    &fetch.handles.locks.register(inode.origin.source_ino, file.clone()).file,
                    &file.file,
                )
            {
                return Err(Error::WouldWait);
            }
        }
        if fetch.handles.get(handle.id).is_err() {
            // The caller was killed meanwhile, and its release has come and gone.
            fetch.handles.locks.release(inode.origin.source_ino, |file| file.handle == handle.id);
        } else if result.is_ok() && range.lock != Lock::None {
            (range.lock == Lock::Exclusive).then(|| self.lockers.put(call.thread, ()));
            self.revalidate(&handle, &inode);
        }
        result
    }

    pub fn conflict(&self, call: &Call, request: &LockRequest) -> Result<RangeLock> {
        call.may_wait()?;
        let (handle, inode) = self.fetch.handles.get(request.handle)?;
        let ask = || self.with_lock_file(&handle, &inode, request, |file| file.conflict(request.range))?.1;
        let rivals = self.rivals(&inode, request);
        let mut held = ask()?;
        if held.lock != Lock::None && self.await_closed(&inode, &rivals) {
            held = ask()?;
        }
        // The source names no process for a lock that the mount holds. The holder is the owner to whom it is no obstacle.
        let holds = |other: &LockFile| {
            other.conflict(RangeLock { lock: Lock::Exclusive, ..held }).is_ok_and(|found| found != held)
        };
        let others = self
            .fetch
            .handles
            .locks
            .of(inode.origin.source_ino)
            .into_iter()
            .filter(|other| other.owner != request.owner);
        let mut others =
            others.filter(|_| held.lock != Lock::None && held.pid == 0).collect::<Vec<_>>().into_iter();
        let holder = others.clone().find(holds).or_else(|| others.next());
        Ok(RangeLock { pid: holder.map_or(held.pid, |holder| holder.pid), ..held })
    }

    /// Runs `work` on the owner's descriptor. The outer error is that of getting one.
    fn with_lock_file<T>(
        &self,
        handle: &Handle,
        inode: &Inode,
        request: &LockRequest,
        work: impl Fn(&LockFile) -> rustix::io::Result<T>,
    ) -> Result<(LockFile, Result<T>)> {
        let (fetch, actor, source_ino) = (self.fetch, handle.actor(), inode.origin.source_ino);
        let locks = &fetch.handles.locks;
        let known = locks.of(source_ino).into_iter().find(|file| file.owner == request.owner);
        let pid = Some(request.range.pid)
            .filter(|&pid| pid != 0)
            .or(known.as_ref().map(|known| known.pid))
            .unwrap_or(0);
        let file = match known {
            Some(known) => known.file,
            // A shared lock needs a descriptor that reads, and an exclusive one a descriptor that writes.
            None => (fetch.open_files.reopen(&actor, inode, OFlags::RDWR))
                .or_else(|_| fetch.open_files.reopen(&actor, inode, handle.flags & OFlags::ACCMODE))
                .or_else(|error| handle.source.lock().clone().ok_or(error))?,
        };
        let mut file =
            locks.register(source_ino, LockFile { owner: request.owner, handle: handle.id, pid, file });
        let mut result = fetch.on_file(&actor, &file.file, Traffic::Operation, |_, _| work(&file));
        if result.as_ref().is_err_and(has_no_locks) {
            file = locks.move_to_stand_in(inode.origin.file, source_ino, &file)?;
            result = work(&file).map_err(Error::from);
        }
        Ok((file, result))
    }

    /// The other handles through which the file may be locked.
    fn rivals(&self, inode: &Inode, request: &LockRequest) -> Vec<HandleId> {
        let others = self.fetch.handles.locks.of(inode.origin.source_ino).into_iter();
        others
            .filter(|other| other.owner != request.owner && other.handle != request.handle)
            .map(|other| other.handle)
            .collect()
    }

    /// A rival may have been closed, with its release still on the way. False if there are none.
    fn await_closed(&self, inode: &Inode, rivals: &[HandleId]) -> bool {
        let (handles, source_ino) = (&self.fetch.handles, inode.origin.source_ino);
        for sibling in handles.siblings(source_ino).iter().filter(|_| !rivals.is_empty()) {
            handles.await_release(sibling.origin.file, |handle| rivals.contains(&handle.id));
        }
        handles.locks.await_releases(source_ino);
        !rivals.is_empty()
    }

    pub fn has_record_locks(&self, id: HandleId) -> bool {
        let (handles, is_record) =
            (&self.fetch.handles, |file: &LockFile| matches!(file.owner, LockOwner::Record(_)));
        handles.get(id).is_ok_and(|(_, inode)| handles.locks.any(inode.origin.source_ino, is_record))
    }

    fn revalidate(&self, handle: &Handle, inode: &Inode) {
        let (fetch, actor) = (self.fetch, handle.actor());
        let source = fetch.open_files.inode_source(inode);
        let Ok(attr) = source.and_then(|source| fetch.stat_file(&actor, &source, Freshness::FromServer))
        else {
            return;
        };
        let is_current = |object: &Object| object.is_settled && object.version() == Version::of(&attr);
        if inode.reading().is_some_and(|reading| is_current(&reading.object)) {
            return;
        }
        inode.state.lock().attr = attr;
        fetch.write(|names| names.invalidate(inode.origin.file));
        fetch.open_files.uncache(&actor, inode, &attr, true);
        fetch.open_files.forget_stale_pages(inode, Some(Version::of(&attr)));
        for sibling in fetch.handles.siblings(attr.ino).iter().filter(|sibling| sibling.reading().is_none()) {
            fetch.open_files.mirror_if_outdated(&actor, sibling, &attr);
        }
    }

    /// Ends the locks of an owner that closes one of its descriptors, or with none those taken through the handle.
    pub fn end(&self, call: &Call, id: HandleId, owner: Option<LockOwner>) -> Result<()> {
        let (locks, Ok((_, inode))) = (&self.fetch.handles.locks, self.fetch.handles.get(id)) else {
            return Ok(());
        };
        let ends = |file: &LockFile| owner.map_or(file.handle == id, |owner| file.owner == owner);
        if locks.any(inode.origin.source_ino, ends) {
            call.may_wait()?;
            locks.release(inode.origin.source_ino, ends);
        }
        Ok(())
    }
}
