//! Sends each FUSE request over the link to the server, and the answer back.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;
use std::{fs, io};

use fuser::{
    AccessFlags, BsdFileFlags, CopyFileRangeFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo,
    InitFlags, KernelConfig, LockOwner, Notifier, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs,
    ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;
use rustix::fs::{Access, AtFlags, CWD, SeekFrom, XattrFlags};

use crate::caller::Caller;
use crate::link::{Link, Trip};
use crate::nodes::Nodes;
use crate::server::{self, Changes, Entry, Server};

/// About what one NFS READDIR reply holds.
const ENTRIES_PER_TRIP: usize = 200;
/// Linux's limit on an attribute's value, and on the list of names.
const XATTR_MAX: usize = 1 << 16;
/// The server copies no more for one request, so that others get their turn.
const MAX_COPY_BYTES: u64 = 64 << 20;

pub struct SlowFs {
    nodes: Arc<Mutex<Nodes>>,
    link: Arc<Link>,
    silly_renames: Arc<AtomicBool>,
    kernel: Arc<OnceLock<Notifier>>,
}

impl SlowFs {
    pub fn new(backing: PathBuf, link: Arc<Link>, silly_renames: Arc<AtomicBool>) -> SlowFs {
        SlowFs {
            nodes: Arc::new(Mutex::new(Nodes::new(backing))),
            link,
            silly_renames,
            kernel: Arc::default(),
        }
    }

    /// The place for the session's notifier, which exists only after the mount.
    pub fn kernel(&self) -> Arc<OnceLock<Notifier>> {
        self.kernel.clone()
    }

    /// How many of `wanted` bytes the file has from `offset` on.
    fn bytes_there(&self, handle: FileHandle, offset: u64, wanted: u64) -> u64 {
        let length = self.nodes.lock().file(handle).and_then(|file| file.metadata()).map_or(0, |m| m.len());
        length.saturating_sub(offset).min(wanted)
    }

    fn server(&self, request: &Request) -> Server {
        let behaviour = self.link.behaviour();
        Server {
            nodes: self.nodes.clone(),
            caller: Caller::of(request, behaviour.root_squash),
            behaviour,
            thread: request.pid(),
            kernel: self.kernel(),
        }
    }

    fn remote<R: Answer>(
        &self,
        request: &Request,
        trip: Trip,
        reply: R,
        work: impl FnOnce(&Server) -> io::Result<R::Value> + Send + 'static,
    ) {
        let server = self.server(request);
        self.link.send(trip, move |arrival| reply.answer(arrival.and_then(|()| work(&server))));
    }
}

trait Answer: Send + 'static {
    type Value;
    fn answer(self, result: io::Result<Self::Value>);
}

macro_rules! answers {
    ($($reply:ty: $value:ty = $send:expr;)*) => {$(
        impl Answer for $reply {
            type Value = $value;
            fn answer(self, result: io::Result<$value>) {
                let send: fn(Self, $value) = $send;
                match result {
                    Ok(value) => send(self, value),
                    Err(error) => self.error(error.into()),
                }
            }
        }
    )*};
}

answers! {
    ReplyEmpty: () = |reply, ()| reply.ok();
    ReplyData: Vec<u8> = |reply, data| reply.data(&data);
    ReplyWrite: usize = |reply, size| reply.written(size as u32);
    ReplyLseek: u64 = |reply, offset| reply.offset(offset as i64);
    ReplyLock: Infallible = |_, never| match never {};
    ReplyEntry: Entry = |reply, e| reply.entry(&e.ttl, &e.attributes, e.generation);
    ReplyAttr: Entry = |reply, e| reply.attr(&e.ttl, &e.attributes);
    ReplyOpen: (FileHandle, FopenFlags) = |reply, (handle, flags)| reply.opened(handle, flags);
    ReplyCreate: (Entry, FileHandle) =
        |reply, (e, handle)| reply.created(&e.ttl, &e.attributes, e.generation, handle, FopenFlags::empty());
    ReplyStatfs: rustix::fs::StatVfs = |reply, s| reply.statfs(
        s.f_blocks, s.f_bfree, s.f_bavail, s.f_files, s.f_ffree,
        s.f_bsize as u32, s.f_namemax as u32, s.f_frsize as u32,
    );
    ReplyXattr: (Vec<u8>, u32) = |reply, (data, room)| match room as usize {
        0 => reply.size(data.len() as u32),
        room if room < data.len() => reply.error(Errno::ERANGE),
        _ => reply.data(&data),
    };
}

fn filled(size: usize, fill: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; size];
    let length = fill(&mut buffer)?;
    buffer.truncate(length);
    Ok(buffer)
}

impl Filesystem for SlowFs {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without these, lookups in one directory, and all but 16 reads, would wait for one another.
        let _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_AUTO_INVAL_DATA);
        // As on NFS, the pieces of a direct read go out together.
        let _ = config.add_capabilities(InitFlags::FUSE_ASYNC_DIO);
        if self.link.behaviour().fail_locks.is_some() {
            let _ = config.add_capabilities(InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_FLOCK_LOCKS);
        }
        let _ = config.set_max_background(1024);
        let _ = config.set_congestion_threshold(1024);
        Ok(())
    }

    fn destroy(&self) {
        self.nodes.lock().release_all();
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        self.remote(request, Trip::Lookup, reply, move |nas| nas.entry(parent, &name, |_| Ok(())));
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.nodes.lock().forget(inode, lookups);
    }

    fn getattr(&self, request: &Request, inode: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        // The kernel asks this around reads, and after an open that found a change. NFS has the attributes in
        // the reply to the read or the open.
        let is_free = handle.is_some() || self.nodes.lock().is_outdated(inode);
        if is_free {
            reply.answer(self.server(request).stat(inode));
        } else {
            self.remote(request, Trip::Metadata, reply, move |nas| nas.stat(inode));
        }
    }

    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let changes = Changes { mode, owner: (uid, gid), size, times: (atime, mtime), handle };
        self.remote(request, Trip::Metadata, reply, move |nas| nas.change(inode, changes));
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        self.remote(request, Trip::Metadata, reply, move |nas| {
            Ok(fs::read_link(nas.path(inode)?)?.as_os_str().as_bytes().to_vec())
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.remote(request, Trip::Create, reply, move |nas| {
            nas.entry(parent, &name, |path| fs::DirBuilder::new().mode(mode).create(path))
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (name, silly_renames) = (name.to_owned(), self.silly_renames.load(Relaxed));
        self.remote(request, Trip::Metadata, reply, move |nas| {
            let path = nas.child(parent, &name)?;
            if silly_renames && nas.nodes.lock().hide_if_open(&path)? {
                return Ok(());
            }
            nas.caller.act(|| fs::remove_file(path))
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.remote(request, Trip::Metadata, reply, move |nas| {
            let path = nas.child(parent, &name)?;
            nas.caller.act(|| fs::remove_dir(path))
        });
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let (name, target) = (name.to_owned(), target.to_owned());
        self.remote(request, Trip::Create, reply, move |nas| {
            nas.entry(parent, &name, |path| std::os::unix::fs::symlink(target, path))
        });
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !flags.is_empty() {
            return reply.error(Errno::EINVAL);
        }
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        let silly_renames = self.silly_renames.load(Relaxed);
        self.remote(request, Trip::Metadata, reply, move |nas| {
            if silly_renames {
                let replaced = nas.child(new_parent, &new_name)?;
                if replaced != nas.child(parent, &name)? && replaced.is_file() {
                    nas.nodes.lock().hide_if_open(&replaced)?;
                }
            }
            nas.rename((parent, &name), (new_parent, &new_name))
        });
    }

    fn link(&self, request: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        self.remote(request, Trip::Create, reply, move |nas| {
            let original = nas.path(inode)?;
            nas.entry(parent, &name, |path| fs::hard_link(original, path))
        });
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        self.remote(request, Trip::Open, reply, move |nas| {
            nas.revalidate(inode)?;
            let file = nas.on_allowed(inode, |path| server::open(path, flags.0, 0))?;
            let reads_only = flags.0 & libc::O_ACCMODE == libc::O_RDONLY;
            let keeps_pages = nas.nodes.lock().keeps_pages_at_open(inode, &file.metadata()?);
            let mut flags = FopenFlags::empty();
            flags.set(FopenFlags::FOPEN_NOFLUSH, reads_only);
            flags.set(FopenFlags::FOPEN_KEEP_CACHE, keeps_pages);
            Ok((nas.nodes.lock().open(inode, file), flags))
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let name = name.to_owned();
        self.remote(request, Trip::Create, reply, move |nas| {
            let path = nas.child(parent, &name)?;
            let file = nas.caller.act(|| server::open(&path, flags, mode))?;
            let entry = nas.entry(parent, &name, |_| Ok(()))?;
            let handle = nas.nodes.lock().open(entry.attributes.ino, file);
            Ok((entry, handle))
        });
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let bytes = self.bytes_there(handle, offset, size.into());
        let on_its_way = self.nodes.lock().begin_read(inode);
        self.remote(request, Trip::Read { offset, bytes }, reply, move |nas| {
            drop(on_its_way);
            let file = nas.nodes.lock().file(handle)?;
            filled(size as usize, |buffer| file.read_at(buffer, offset))
        });
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let data = data.to_vec();
        self.remote(request, Trip::Write { bytes: data.len() as u64 }, reply, move |nas| {
            let file = nas.nodes.lock().file(handle)?;
            file.write_at(&data, offset)
        });
    }

    fn copy_file_range(
        &self,
        request: &Request,
        _: INodeNo,
        from: FileHandle,
        mut from_offset: u64,
        _: INodeNo,
        to: FileHandle,
        mut to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let bytes = self.bytes_there(from, from_offset, length.min(MAX_COPY_BYTES));
        self.remote(request, Trip::Copy { bytes }, reply, move |nas| {
            let from = nas.nodes.lock().file(from)?;
            let to = nas.nodes.lock().file(to)?;
            Ok(rustix::fs::copy_file_range(
                from,
                Some(&mut from_offset),
                to,
                Some(&mut to_offset),
                bytes as usize,
            )?)
        });
    }

    fn lseek(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let target = match whence {
            libc::SEEK_DATA => SeekFrom::Data(offset as u64),
            libc::SEEK_HOLE => SeekFrom::Hole(offset as u64),
            _ => return reply.error(Errno::EINVAL),
        };
        self.remote(request, Trip::Metadata, reply, move |nas| {
            let file = nas.nodes.lock().file(handle)?;
            Ok(rustix::fs::seek(file, target)?)
        });
    }

    // Locks come here, those of `flock` too, only on a mount that is to fail them.
    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        _: FileHandle,
        _: LockOwner,
        _: u64,
        _: u64,
        _: i32,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.remote(request, Trip::Lock, reply, |_| Err(rustix::io::Errno::NOLCK.into()));
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        _: FileHandle,
        _: LockOwner,
        _: u64,
        _: u64,
        _: i32,
        _: u32,
        reply: ReplyLock,
    ) {
        self.remote(request, Trip::Lock, reply, |_| Err(rustix::io::Errno::NOLCK.into()));
    }

    fn flush(&self, request: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        self.remote(request, Trip::Sync, reply, |_| Ok(()));
    }

    fn fsync(&self, request: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.remote(request, Trip::Sync, reply, |_| Ok(()));
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.nodes.lock().release(handle);
        reply.ok();
    }

    fn opendir(&self, request: &Request, inode: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.remote(request, Trip::Metadata, reply, move |nas| {
            nas.revalidate(inode)?;
            let listing = nas.list(inode)?;
            let mut nodes = nas.nodes.lock();
            let handle = nodes.new_handle();
            nodes.listings.insert(handle, Arc::new(listing));
            Ok((handle, FopenFlags::empty()))
        });
    }

    fn readdir(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let Some(listing) = self.nodes.lock().listings.get(&handle).cloned() else {
            return reply.error(Errno::EBADF);
        };
        let start = offset as usize;
        let end = listing.len().min((start / ENTRIES_PER_TRIP + 1) * ENTRIES_PER_TRIP);
        let answer = move |arrival: io::Result<()>| {
            if let Err(error) = arrival {
                return reply.error(error.into());
            }
            for (position, (inode, kind, name)) in listing.iter().enumerate().take(end).skip(start) {
                if reply.add(*inode, position as u64 + 1, *kind, name) {
                    break;
                }
            }
            reply.ok();
        };
        // Opening the directory paid for the first entries.
        if start > 0 && start < end && start.is_multiple_of(ENTRIES_PER_TRIP) {
            self.link.send(Trip::Listing, answer);
        } else {
            answer(Ok(()));
        }
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.nodes.lock().listings.remove(&handle);
        reply.ok();
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.remote(request, Trip::Metadata, reply, |nas| Ok(rustix::fs::statvfs(nas.path(INodeNo::ROOT)?)?));
    }

    fn access(&self, request: &Request, inode: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let access = Access::from_bits_retain(mask.bits() as _);
        self.remote(request, Trip::Metadata, reply, move |nas| {
            nas.on_allowed(inode, |path| Ok(rustix::fs::accessat(CWD, path, access, AtFlags::EACCESS)?))
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        inode: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let (name, value, flags) =
            (name.to_owned(), value.to_vec(), XattrFlags::from_bits_retain(flags as _));
        self.remote(request, Trip::Metadata, reply, move |nas| {
            nas.on(inode, |path| Ok(rustix::fs::lsetxattr(path, name, &value, flags)?))
        });
    }

    fn getxattr(&self, request: &Request, inode: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        // The kernel asks this before each write. NFS does not send it.
        if name == "security.capability" {
            return reply.error(Errno::ENODATA);
        }
        let name = name.to_owned();
        self.remote(request, Trip::Metadata, reply, move |nas| {
            let get =
                |path: &Path| filled(XATTR_MAX, |buffer| Ok(rustix::fs::lgetxattr(path, name, buffer)?));
            Ok((nas.on(inode, get)?, room))
        });
    }

    fn listxattr(&self, request: &Request, inode: INodeNo, room: u32, reply: ReplyXattr) {
        self.remote(request, Trip::Metadata, reply, move |nas| {
            let list = |path: &Path| filled(XATTR_MAX, |buffer| Ok(rustix::fs::llistxattr(path, buffer)?));
            Ok((nas.on(inode, list)?, room))
        });
    }

    fn removexattr(&self, request: &Request, inode: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.remote(request, Trip::Metadata, reply, move |nas| {
            nas.on(inode, |path| Ok(rustix::fs::lremovexattr(path, name)?))
        });
    }
}
