//! The file system's operations. Each is first tried from memory, on a thread that must not wait.

mod attributes;
mod hints;
mod listing;
mod locks;
mod lookup;
mod names;
mod open;
mod recent;
mod retries;
mod write;

use std::path::Path;

use bytes::Bytes;
use foreread_fuse_shim::{
    BackingId, Call, DirEntry, DirPosition, Entry, FileSystem, HandleId, Ino, LockOwner, LockRequest, Name,
    NewMode, NewNode, RangeLock, Result, SetAttr, StatVfs,
};
use foreread_predictor::FileId;
use rustix::fs::{Access, FallocateFlags, OFlags, RenameFlags, XattrFlags};

use super::fetch::{Fetcher, leak};
use super::source::{Change, Traffic};
use attributes::Attributes;
use hints::Hints;
use listing::Listings;
use locks::FileLocks;
use lookup::Lookups;
use names::Names;
use open::Opens;
use write::Writes;

/// Hands each operation to the part that carries it out, and counts the time that callers wait.
pub struct Fs {
    fetch: Fetcher,
    lookups: &'static Lookups,
    locks: &'static FileLocks,
    writes: Writes,
    opens: Opens,
    names: Names,
    attributes: Attributes,
    listings: Listings,
    hints: Hints,
}

impl Fs {
    pub fn new(fetch: Fetcher, mountpoint: &Path, passes_through: bool) -> Fs {
        let (lookups, locks, writes) =
            (leak(Lookups::new(fetch)), leak(FileLocks::new(fetch)), Writes(fetch));
        Fs {
            fetch,
            lookups,
            locks,
            writes,
            opens: Opens { fetch, lookups, locks, writes, passes_through },
            names: Names { fetch, lookups, writes },
            attributes: Attributes { fetch, lookups, writes },
            listings: Listings::new(fetch, lookups),
            hints: Hints { fetch, lookups, mountpoint: mountpoint.into() },
        }
    }

    fn query<T>(&self, call: &Call, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _timer = self.fetch.counters.metadata_wait.time(call);
        work()
    }

    fn change<T>(&self, call: &Call, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _timer = self.fetch.counters.write_wait.time(call);
        call.may_wait().and_then(|()| work())
    }
}

impl FileSystem for Fs {
    fn lookup(&self, call: &Call, name: &Name) -> Result<Entry> {
        self.fetch.events.await_room(call)?;
        self.query(call, || self.lookups.look_up(call, name))
    }

    fn get_attr(&self, call: &Call, ino: Ino) -> Result<Entry> {
        self.query(call, || self.lookups.attributes(call, ino))
    }

    fn set_attr(&self, call: &Call, ino: Ino, change: &SetAttr) -> Result<Entry> {
        self.change(call, || self.attributes.set(call, ino, change))
    }

    fn access(&self, call: &Call, ino: Ino, mask: u32) -> Result<()> {
        let id = self.fetch.names.read().resolve(ino)?;
        self.query(call, || {
            self.fetch.rights.check(call, &self.fetch.actor(call)?, id, Access::from_bits_truncate(mask))
        })
    }

    fn read_link(&self, call: &Call, ino: Ino) -> Result<Bytes> {
        self.query(call, || self.lookups.link_target(call, ino))
    }

    fn stat_fs(&self, call: &Call) -> Result<StatVfs> {
        call.may_wait()?;
        let actor = self.fetch.actor(call)?;
        let (root, _) = self.fetch.locate(&actor, FileId::ROOT)?;
        self.query(call, || {
            self.fetch.on_file(&actor, &root, Traffic::Operation, |_, root| rustix::fs::fstatvfs(root))
        })
    }

    fn make(&self, call: &Call, name: &Name, node: &NewNode) -> Result<Entry> {
        self.change(call, || self.names.make(call, name, node))
    }

    fn remove(&self, call: &Call, name: &Name, is_dir: bool) -> Result<()> {
        self.change(call, || self.names.remove(call, name, is_dir))
    }

    fn rename(&self, call: &Call, from: &Name, to: &Name, flags: u32) -> Result<()> {
        self.change(call, || self.names.rename(call, from, to, RenameFlags::from_bits_retain(flags)))
    }

    fn open(&self, call: &Call, ino: Ino, flags: u32) -> Result<Option<BackingId>> {
        self.fetch.events.await_room(call)?;
        self.opens.open(call, ino, OFlags::from_bits_retain(flags) - OFlags::CREATE)
    }

    fn create(&self, call: &Call, name: &Name, flags: u32, mode: NewMode) -> Result<Entry> {
        self.change(call, || {
            call.resent.then(|| self.opens.close(call.id));
            self.names.create(call, name, OFlags::from_bits_retain(flags), mode)
        })
    }

    fn read(&self, call: &Call, handle: HandleId, offset: u64, len: u32) -> Result<Bytes> {
        self.fetch.reads.read(call, handle, offset..offset.saturating_add(len.into()))
    }

    fn write(&self, call: &Call, handle: HandleId, offset: u64, data: &[u8], append: bool) -> Result<u32> {
        self.change(call, || self.writes.write(call, handle, offset, data, append))
    }

    fn allocate(&self, call: &Call, handle: HandleId, offset: u64, len: u64, mode: u32) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        self.change(call, || self.writes.change(handle, Change::Allocate { offset, len, mode }).map(drop))
    }

    fn flush(&self, call: &Call, handle: HandleId) -> Result<()> {
        let _timer = self.fetch.counters.write_wait.time(call);
        self.writes.flush(call, handle)
    }

    fn sync(&self, call: &Call, ino: Ino, handle: HandleId, data_only: bool) -> Result<()> {
        self.change(call, || self.writes.sync(call, ino, handle, data_only))
    }

    fn set_lock(&self, call: &Call, request: &LockRequest) -> Result<()> {
        self.locks.set(call, request)
    }

    fn get_lock(&self, call: &Call, request: &LockRequest) -> Result<RangeLock> {
        self.locks.conflict(call, request)
    }

    fn end_locks(&self, call: &Call, handle: HandleId, owner: LockOwner) -> Result<()> {
        self.locks.end(call, handle, Some(owner))
    }

    fn wants_end_locks(&self, handle: HandleId) -> bool {
        self.locks.has_record_locks(handle)
    }

    fn release(&self, call: &Call, handle: HandleId) -> Result<()> {
        self.locks.end(call, handle, None)?;
        self.opens.close(handle);
        self.listings.close(handle);
        Ok(())
    }

    fn open_dir(&self, call: &Call, ino: Ino) -> Result<()> {
        self.query(call, || self.listings.open(call, ino))
    }

    fn read_dir(&self, call: &Call, ino: Ino, at: DirPosition, with_attrs: bool) -> Result<Vec<DirEntry>> {
        self.fetch.events.await_room(call)?;
        self.query(call, || self.listings.entries(call, ino, at, with_attrs))
    }

    fn get_xattr(&self, call: &Call, ino: Ino, name: Option<&[u8]>) -> Result<Vec<u8>> {
        call.may_wait()?;
        self.query(call, || self.attributes.xattr(call, ino, name))
    }

    fn set_xattr(&self, call: &Call, ino: Ino, name: &[u8], value: Option<&[u8]>, flags: u32) -> Result<()> {
        self.change(call, || {
            self.attributes.set_xattr(call, ino, name, value, XattrFlags::from_bits_retain(flags))
        })
    }

    fn control(&self, call: &Call, ino: Ino, request: u32, data: &[u8]) -> Result<()> {
        self.hints.take(call, ino, request, data)
    }
}
