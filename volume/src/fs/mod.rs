//! The file system's operations. Each is first tried from memory, on a thread that must not wait.

mod attributes;
mod entries;
mod hints;
mod listing;
mod locks;
mod lookup;
mod names;
mod open;
mod read;
mod readers;
mod retries;
mod routes;
mod split_mappings;
mod write;
mod writers;

use std::sync::Arc;

use bytes::Bytes;
use foreread_fuse_shim::{
    Call, CopyRequest, DirEntry, DirPosition, Entry, FileSystem, HandleId, Ino, LockOwner, LockRequest, Name,
    NewMode, NewNode, Opened, RangeLock, ReadRequest, Result, SeekFrom, SetAttr, StatVfs,
};
use rustix::fs::{Access, FallocateFlags, OFlags, RenameFlags, XattrFlags};

use crate::config::Config;
use crate::counters::Counters;
use crate::events::Events;
use crate::fetch::ReadAhead;
use crate::metadata::StatAhead;
use crate::parts::Parts;
use crate::source::Change;
use attributes::Attributes;
use entries::Entries;
use hints::Hints;
use listing::Listings;
use locks::FileLocks;
use lookup::Lookups;
use names::Names;
use open::Opens;
use read::Reads;
use readers::Readers;
use retries::Retries;
use routes::Routes;
use write::Writes;
use writers::Writers;

/// Hands each operation to the part that carries it out, and counts the time that callers wait.
pub struct Fs {
    events: Arc<Events>,
    counters: Arc<Counters>,
    lookups: Arc<Lookups>,
    attributes: Arc<Attributes>,
    writes: Arc<Writes>,
    locks: FileLocks,
    opens: Opens,
    reads: Reads,
    names: Names,
    listings: Listings,
    hints: Hints,
}

impl Fs {
    pub(crate) fn new(parts: &Parts, config: &Config, passes_through: bool) -> Fs {
        let passthrough = passes_through.then(|| parts.kernel.clone());
        let stat_ahead = Arc::new(StatAhead::new(parts.names.clone(), parts.metadata.clone()));
        let read_ahead =
            Arc::new(ReadAhead::new(parts.names.clone(), parts.store.clone(), parts.ranges.clone()));
        let entries = Arc::new(Entries::new(parts));
        let retries = Arc::new(Retries::new(parts));
        let routes = Arc::new(Routes::new(parts));
        let writes = Arc::new(Writes::new(parts));
        let writers = Arc::new(Writers::new(parts, writes.clone(), passthrough.clone()));
        let attributes = Arc::new(Attributes::new(parts, entries.clone(), writes.clone()));
        let lookups = Arc::new(Lookups::new(
            parts,
            entries.clone(),
            retries.clone(),
            stat_ahead.clone(),
            config.mountpoint.clone(),
        ));
        let readers = Readers {
            names: parts.names.clone(),
            metadata: parts.metadata.clone(),
            client: parts.client.clone(),
            store: parts.store.clone(),
            files: parts.files.clone(),
            ranges: parts.ranges.clone(),
            prefetch: parts.prefetch.clone(),
            kept_open: parts.kept_open.clone(),
            read_ahead: read_ahead.clone(),
            access_times: parts.access_times.clone(),
            handles: parts.handles.clone(),
            descriptors: parts.descriptors.clone(),
            coherence: parts.coherence.clone(),
            events: parts.events.clone(),
            counters: parts.counters.clone(),
            lookups: lookups.clone(),
            retries: retries.clone(),
            stat_ahead: stat_ahead.clone(),
            start_up: parts.start_up.clone(),
            passthrough,
            may_preload: config.passthrough && parts.kernel.offers_preloading(),
        };
        let opens = Opens {
            names: parts.names.clone(),
            client: parts.client.clone(),
            gates: parts.gates.clone(),
            handles: parts.handles.clone(),
            descriptors: parts.descriptors.clone(),
            counters: parts.counters.clone(),
            retries,
            routes: routes.clone(),
            writers: writers.clone(),
            readers,
        };
        let names = Names {
            names: parts.names.clone(),
            metadata: parts.metadata.clone(),
            locator: parts.locator.clone(),
            client: parts.client.clone(),
            gates: parts.gates.clone(),
            directory: parts.store.directory().clone(),
            handles: parts.handles.clone(),
            descriptors: parts.descriptors.clone(),
            renames: parts.renames.clone(),
            entries: entries.clone(),
            lookups: lookups.clone(),
            attributes: attributes.clone(),
            routes,
            writers,
        };
        Fs {
            events: parts.events.clone(),
            counters: parts.counters.clone(),
            lookups,
            attributes,
            writes,
            locks: FileLocks::new(parts),
            opens,
            reads: Reads::new(parts, read_ahead),
            names,
            listings: Listings::new(parts, entries, stat_ahead),
            hints: Hints::new(parts, config.mountpoint.clone()),
        }
    }

    fn query<T>(&self, call: &Call, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _timer = self.counters.metadata_wait.time(call);
        work()
    }

    fn change<T>(&self, call: &Call, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _timer = self.counters.write_wait.time(call);
        call.may_wait().and_then(|()| work())
    }

    fn create_with<T>(&self, call: &Call, create: impl FnOnce() -> Result<T>) -> Result<T> {
        if call.resent {
            self.opens.close(call.id);
        }
        self.change(call, create)
    }
}

impl FileSystem for Fs {
    fn lookup(&self, call: &Call, name: &Name) -> Result<Entry> {
        self.events.await_room(call)?;
        self.query(call, || self.lookups.look_up(call, name))
    }

    fn get_attr(&self, call: &Call, ino: Ino) -> Result<Entry> {
        self.query(call, || self.lookups.attributes(call, ino))
    }

    fn set_attr(&self, call: &Call, ino: Ino, change: &SetAttr) -> Result<Entry> {
        self.change(call, || self.attributes.set(call, ino, change))
    }

    fn access(&self, call: &Call, ino: Ino, mask: u32) -> Result<()> {
        self.query(call, || self.lookups.check_access(call, ino, Access::from_bits_truncate(mask)))
    }

    fn read_link(&self, call: &Call, ino: Ino) -> Result<Bytes> {
        self.query(call, || self.lookups.link_target(call, ino))
    }

    fn stat_fs(&self, call: &Call) -> Result<StatVfs> {
        self.query(call, || self.attributes.of_file_system(call))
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

    fn open(&self, call: &Call, ino: Ino, flags: u32) -> Result<Opened> {
        self.events.await_room(call)?;
        self.opens.open(call, ino, OFlags::from_bits_retain(flags) - OFlags::CREATE)
    }

    fn create(&self, call: &Call, name: &Name, flags: u32, mode: NewMode) -> Result<(Entry, Opened)> {
        self.create_with(call, || self.names.create(call, name, OFlags::from_bits_retain(flags), mode))
    }

    fn create_unnamed(&self, call: &Call, dir: Ino, flags: u32, mode: NewMode) -> Result<(Entry, Opened)> {
        self.create_with(call, || self.names.create_unnamed(call, dir, OFlags::from_bits_retain(flags), mode))
    }

    fn read(&self, call: &Call, request: &ReadRequest) -> Result<Bytes> {
        self.reads.read(call, request)
    }

    fn seek(&self, call: &Call, handle: HandleId, to: SeekFrom) -> Result<u64> {
        self.query(call, || self.reads.seek(call, handle, to))
    }

    fn copy_range(&self, call: &Call, request: &CopyRequest) -> Result<u32> {
        self.change(call, || self.writes.copy(*request))
    }

    fn write(&self, call: &Call, handle: HandleId, offset: u64, data: &[u8], append: bool) -> Result<u32> {
        self.change(call, || {
            self.locks.split_mappings.check_write(handle)?;
            self.writes.write(call, handle, offset, data, append)
        })
    }

    fn allocate(&self, call: &Call, handle: HandleId, offset: u64, len: u64, mode: u32) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        self.change(call, || {
            self.writes.change_by_id(handle, Change::Allocate { offset, len, mode }).map(drop)
        })
    }

    fn flush(&self, call: &Call, handle: HandleId) -> Result<()> {
        let _timer = self.counters.write_wait.time(call);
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
        self.events.await_room(call)?;
        self.query(call, || self.listings.entries(call, ino, at, with_attrs))
    }

    fn get_xattr(&self, call: &Call, ino: Ino, name: Option<&[u8]>) -> Result<Vec<u8>> {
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
