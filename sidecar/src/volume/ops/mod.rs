//! The file system's operations. Each is first tried from memory, on a thread that must not wait.

mod access;
mod attributes;
mod listing;
mod lookup;
mod names;
mod open;
mod repeats;
mod write;

use std::time::Duration;

use bytes::Bytes;
use foreread_fuse_shim::{
    BackingId, Call, DirEntry, DirPosition, Entry, Errno, FileSystem, HandleId, Ino, Lock, Name, Nanos,
    NewMode, NewNode, Result, SetAttr, StatVfs,
};
use foreread_predictor::{FileId, UserId};
use lru::LruCache;
use rustix::fs::{Access, OFlags};

use super::{Volume, bounded};
use repeats::Refusal;

/// A lock is given up by a release, which the kernel sends a moment after `close` has returned.
const LOCK_POLLS: u32 = 10;
const POLL: Duration = Duration::from_millis(1);

/// Small things worth remembering. Each may be forgotten at any time.
pub struct Memos {
    /// Rights that the source granted, with the ctime that the file had then.
    rights: LruCache<(FileId, UserId, Access), Nanos>,
    link_targets: LruCache<FileId, (super::version::Version, Bytes)>,
    /// The inode number that all hard links of a file show, by the source's.
    link_inos: LruCache<u64, Ino>,
    /// How long a lookup waited, for the open that follows it.
    lookup_waits: LruCache<FileId, Duration>,
    /// Opens that were answered ESTALE, by thread. The kernel repeats an open only once.
    refusals: LruCache<(u32, FileId), Refusal>,
    /// When a writer last found the file passed through.
    contested: LruCache<FileId, std::time::Instant>,
}

impl Default for Memos {
    fn default() -> Self {
        Memos {
            rights: bounded(1 << 16),
            link_targets: bounded(1 << 17),
            link_inos: bounded(1 << 17),
            lookup_waits: bounded(1 << 10),
            refusals: bounded(1 << 10),
            contested: bounded(1 << 10),
        }
    }
}

impl Volume {
    /// Holds back what feeds the predictor while that is far behind.
    fn keep_up(&self, call: &Call) -> Result<()> {
        if self.mailbox.is_overfull() {
            call.may_wait()?;
            drop(self.planner());
        }
        Ok(())
    }

    /// With several users, each step of each path must be checked, so the kernel may keep no name.
    fn for_kernel(&self, entry: Entry) -> Entry {
        if self.source.users.acts_as_callers { Entry { name_ttl: Duration::ZERO, ..entry } } else { entry }
    }
}

impl FileSystem for Volume {
    fn lookup(&self, call: &Call, name: &Name) -> Result<Entry> {
        self.keep_up(call)?;
        self.look_up(call, name).map(|entry| self.for_kernel(entry))
    }

    fn get_attr(&self, call: &Call, ino: Ino) -> Result<Entry> {
        self.attributes(call, ino)
    }

    fn set_attr(&self, call: &Call, ino: Ino, change: &SetAttr) -> Result<Entry> {
        call.may_wait()?;
        self.change_attributes(call, ino, change)
    }

    fn access(&self, call: &Call, ino: Ino, mask: u32) -> Result<()> {
        let id = self.state().names.resolve(ino)?;
        self.check_access(call, &self.actor(call)?, id, Access::from_bits_truncate(mask))
    }

    fn read_link(&self, call: &Call, ino: Ino) -> Result<Bytes> {
        self.link_target(call, ino)
    }

    fn stat_fs(&self, call: &Call) -> Result<StatVfs> {
        call.may_wait()?;
        Ok(self.on_located(&self.actor(call)?, FileId::ROOT, |root| rustix::fs::fstatvfs(root))?.0)
    }

    fn make(&self, call: &Call, name: &Name, node: &NewNode) -> Result<Entry> {
        call.may_wait()?;
        self.make_name(call, name, node).map(|entry| self.for_kernel(entry))
    }

    fn remove(&self, call: &Call, name: &Name, is_dir: bool) -> Result<()> {
        call.may_wait()?;
        self.remove_name(call, name, is_dir)
    }

    fn rename(&self, call: &Call, from: &Name, to: &Name, flags: u32) -> Result<()> {
        call.may_wait()?;
        self.move_name(call, from, to, rustix::fs::RenameFlags::from_bits_retain(flags))
    }

    fn open(&self, call: &Call, ino: Ino, flags: u32) -> Result<Option<BackingId>> {
        self.keep_up(call)?;
        self.open_file(call, ino, OFlags::from_bits_retain(flags))
    }

    fn create(&self, call: &Call, name: &Name, flags: u32, mode: NewMode) -> Result<Entry> {
        call.may_wait()?;
        self.create_file(call, name, OFlags::from_bits_retain(flags), mode)
            .map(|entry| self.for_kernel(entry))
    }

    fn read(&self, call: &Call, handle: HandleId, offset: u64, len: u32) -> Result<Bytes> {
        self.read_handle(call, handle, offset, len.into())
    }

    fn write(&self, call: &Call, handle: HandleId, offset: u64, data: &[u8], append: bool) -> Result<u32> {
        call.may_wait()?;
        self.write_at(call, handle, offset, data, append)
    }

    fn allocate(&self, call: &Call, handle: HandleId, offset: u64, len: u64, mode: u32) -> Result<()> {
        call.may_wait()?;
        let mode = rustix::fs::FallocateFlags::from_bits_retain(mode);
        self.change_content(handle, 0, |fd| rustix::fs::fallocate(fd, mode, offset, len))
    }

    fn flush(&self, call: &Call, handle: HandleId) -> Result<()> {
        self.flush_handle(call, handle)
    }

    fn sync(&self, call: &Call, ino: Ino, handle: HandleId, data_only: bool) -> Result<()> {
        call.may_wait()?;
        self.sync_to_source(call, ino, handle, data_only)
    }

    fn lock(&self, call: &Call, handle: HandleId, lock: Lock) -> Result<()> {
        for _ in 0..LOCK_POLLS {
            if self.state().handles.lock(handle, lock)? {
                return Ok(());
            }
            call.may_wait()?;
            std::thread::sleep(POLL);
        }
        Err(Errno::WOULDBLOCK.into())
    }

    fn release(&self, _: &Call, handle: HandleId) -> Result<()> {
        self.close_handle(handle);
        Ok(())
    }

    fn open_dir(&self, call: &Call, ino: Ino) -> Result<()> {
        self.open_directory(call, ino)
    }

    fn read_dir(&self, call: &Call, ino: Ino, at: DirPosition, with_attrs: bool) -> Result<Vec<DirEntry>> {
        self.keep_up(call)?;
        self.entries(call, ino, at, with_attrs)
    }

    fn get_xattr(&self, call: &Call, ino: Ino, name: Option<&[u8]>) -> Result<Vec<u8>> {
        call.may_wait()?;
        self.extended_attribute(call, ino, name)
    }

    fn set_xattr(&self, call: &Call, ino: Ino, name: &[u8], value: Option<&[u8]>, flags: u32) -> Result<()> {
        call.may_wait()?;
        self.change_extended_attribute(
            call,
            ino,
            name,
            value,
            rustix::fs::XattrFlags::from_bits_retain(flags),
        )
    }
}
