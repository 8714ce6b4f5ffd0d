//! Turns each request into a call of the [`FileSystem`], and its result into the reply.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    AccessFlags, BsdFileFlags, CopyFileRangeFlags, FileHandle, FopenFlags, Generation, INodeNo, InitFlags,
    IoctlFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLock, ReplyLseek, ReplyOpen,
    ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};

use crate::operation::Operation;
use crate::replies::{
    Answer, send_attr, send_created, send_data, send_entry, send_ok, send_opened, send_written,
};
use crate::runner::Runner;
use crate::{
    Call, CopyRequest, DirPosition, Errno, Error, FileSystem, Lock, LockRequest, NewMode, NewNode, RangeLock,
    ReadRequest, SeekFrom, SetAttr, convert,
};

/// The sizes of the shortest directory entries, without and with attributes.
const SHORTEST_ENTRY: (usize, usize) = (32, 160);

pub(crate) struct Dispatch<F> {
    runner: Arc<Runner<F>>,
}

impl<F: FileSystem> Dispatch<F> {
    pub fn new(runner: Arc<Runner<F>>) -> Self {
        Dispatch { runner }
    }

    fn make(&self, req: &Request, dir: INodeNo, name: &OsStr, node: NewNode, reply: ReplyEntry) {
        let name = convert::name(dir, name);
        self.runner.run(Operation::Make, req, reply, move |fs, call| fs.make(call, &name, &node), send_entry);
    }

    fn set_lock(&self, req: &Request, request: LockRequest, reply: ReplyEmpty) {
        let may_queue = request.waits && request.range.lock != Lock::None;
        let operation = if may_queue { Operation::AwaitLock } else { Operation::Lock };
        self.runner.run(operation, req, reply, move |fs, call| fs.set_lock(call, &request), send_ok);
    }

    fn xattr(&self, req: &Request, ino: INodeNo, name: Option<Box<[u8]>>, room: u32, reply: ReplyXattr) {
        let send = move |reply: ReplyXattr, _: &Call, value: Vec<u8>| match room as usize {
            0 => reply.size(value.len() as u32),
            room if room < value.len() => reply.fail(Errno::RANGE),
            _ => reply.data(&value),
        };
        self.runner.run(
            Operation::GetXattr,
            req,
            reply,
            move |fs, call| fs.get_xattr(call, ino.0, name.as_deref()),
            send,
        );
    }
}

fn record_lock(fh: FileHandle, owner: LockOwner, range: RangeLock, waits: bool) -> LockRequest {
    LockRequest { handle: fh.0, owner: crate::LockOwner::Record(owner.0), range, waits }
}

impl<F: FileSystem> fuser::Filesystem for Dispatch<F> {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        crate::mount::request(config, crate::mount::wanted_features() | InitFlags::FUSE_PASSTHROUGH);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), fuser::Errno> {
        if self.runner.interrupt(request) { Ok(()) } else { Err(fuser::Errno::EAGAIN) }
    }

    fn lookup(&self, req: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = convert::name(dir, name);
        self.runner.run(Operation::Lookup, req, reply, move |fs, call| fs.lookup(call, &name), send_entry);
    }

    fn getattr(&self, req: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.runner.run(Operation::GetAttr, req, reply, move |fs, call| fs.get_attr(call, ino.0), send_attr);
    }

    fn setattr(
        &self,
        req: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        fh: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let (atime, mtime) = (atime.map(convert::set_time), mtime.map(convert::set_time));
        let change = SetAttr { handle: fh.map(|fh| fh.0), mode, uid, gid, size, atime, mtime };
        self.runner.run(
            Operation::SetAttr,
            req,
            reply,
            move |fs, call| fs.set_attr(call, ino.0, &change),
            send_attr,
        );
    }

    fn access(&self, req: &Request, ino: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        self.runner.run(
            Operation::Access,
            req,
            reply,
            move |fs, call| fs.access(call, ino.0, mask.bits() as u32),
            send_ok,
        );
    }

    fn readlink(&self, req: &Request, ino: INodeNo, reply: ReplyData) {
        self.runner.run(
            Operation::ReadLink,
            req,
            reply,
            move |fs, call| fs.read_link(call, ino.0),
            send_data,
        );
    }

    fn statfs(&self, req: &Request, _: INodeNo, reply: ReplyStatfs) {
        let send = |reply: ReplyStatfs, _: &Call, s: crate::StatVfs| {
            let (block, name_max, fragment) = (s.f_bsize as u32, s.f_namemax as u32, s.f_frsize as u32);
            reply.statfs(s.f_blocks, s.f_bfree, s.f_bavail, s.f_files, s.f_ffree, block, name_max, fragment);
        };
        self.runner.run(Operation::StatFs, req, reply, |fs, call| fs.stat_fs(call), send);
    }

    fn mknod(
        &self,
        req: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        rdev: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(req, dir, name, NewNode::Special { mode: NewMode { mode, umask }, rdev }, reply);
    }

    fn mkdir(
        &self,
        req: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(req, dir, name, NewNode::Dir(NewMode { mode, umask }), reply);
    }

    fn symlink(&self, req: &Request, dir: INodeNo, name: &OsStr, target: &Path, _: Owner, reply: ReplyEntry) {
        self.make(req, dir, name, NewNode::Symlink(target.as_os_str().as_bytes().into()), reply);
    }

    fn link(&self, req: &Request, ino: INodeNo, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.make(req, dir, name, NewNode::Link(ino.0), reply);
    }

    fn unlink(&self, req: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = convert::name(dir, name);
        self.runner.run(
            Operation::Remove,
            req,
            reply,
            move |fs, call| fs.remove(call, &name, false),
            send_ok,
        );
    }

    fn rmdir(&self, req: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = convert::name(dir, name);
        self.runner.run(Operation::Remove, req, reply, move |fs, call| fs.remove(call, &name, true), send_ok);
    }

    fn rename(
        &self,
        req: &Request,
        dir: INodeNo,
        name: &OsStr,
        new_dir: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to) = (convert::name(dir, name), convert::name(new_dir, new_name));
        self.runner.run(
            Operation::Rename,
            req,
            reply,
            move |fs, call| fs.rename(call, &from, &to, flags.bits()),
            send_ok,
        );
    }

    fn open(&self, req: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let operation = if flags.0 & libc::O_TRUNC == 0 { Operation::Open } else { Operation::Create };
        self.runner.run(
            operation,
            req,
            reply,
            move |fs, call| fs.open(call, ino.0, flags.0 as u32),
            send_opened,
        );
    }

    fn create(
        &self,
        req: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let (name, mode) = (convert::name(dir, name), NewMode { mode, umask });
        let create = move |fs: &F, call: &Call| fs.create(call, &name, flags as u32, mode);
        self.runner.run(Operation::Create, req, reply, create, send_created);
    }

    fn tmpfile(
        &self,
        req: &Request,
        dir: INodeNo,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let create =
            move |fs: &F, call: &Call| fs.create_unnamed(call, dir.0, flags as u32, NewMode { mode, umask });
        self.runner.run(Operation::Create, req, reply, create, send_created);
    }

    fn lseek(&self, req: &Request, _: INodeNo, fh: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let offset = offset.cast_unsigned();
        let to = if whence == libc::SEEK_HOLE { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) };
        let send = |reply: ReplyLseek, _: &Call, found: u64| reply.offset(found.cast_signed());
        self.runner.run(Operation::Seek, req, reply, move |fs, call| fs.seek(call, fh.0, to), send);
    }

    fn copy_file_range(
        &self,
        req: &Request,
        _: INodeNo,
        from: FileHandle,
        from_offset: u64,
        _: INodeNo,
        to: FileHandle,
        to_offset: u64,
        len: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let request = CopyRequest { from: (from.0, from_offset), to: (to.0, to_offset), len };
        self.runner.run(
            Operation::Copy,
            req,
            reply,
            move |fs, call| fs.copy_range(call, &request),
            send_written,
        );
    }

    fn read(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // The page cache's reads belong to no process, so they name no owner.
        let request = ReadRequest {
            handle: fh.0,
            range: offset..offset.saturating_add(len.into()),
            fills_pages: owner.is_none(),
        };
        self.runner.run(Operation::Read, req, reply, move |fs, call| fs.read(call, &request), send_data);
    }

    fn write(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        offset: u64,
        data: &[u8],
        kind: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        // A mapping's pages are written through any handle, even one that appends.
        let append = flags.0 & libc::O_APPEND != 0 && !kind.contains(WriteFlags::FUSE_WRITE_CACHE);
        let write = move |fs: &F, call: &Call, data: &[u8]| fs.write(call, fh.0, offset, data, append);
        self.runner.run_on_data(Operation::Write, req, reply, data, write, send_written);
    }

    fn fallocate(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        self.runner.run(
            Operation::Allocate,
            req,
            reply,
            move |fs, call| fs.allocate(call, fh.0, offset, len, mode as u32),
            send_ok,
        );
    }

    fn flush(&self, req: &Request, _: INodeNo, fh: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        let flush = move |fs: &F, call: &Call| match fs.flush(call, fh.0) {
            Err(Error::WouldWait) => Err(Error::WouldWait),
            flushed => fs.end_locks(call, fh.0, crate::LockOwner::Record(owner.0)).and(flushed),
        };
        self.runner.run(Operation::Flush, req, reply, flush, send_ok);
    }

    fn fsync(&self, req: &Request, ino: INodeNo, fh: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.runner.run(
            Operation::Sync,
            req,
            reply,
            move |fs, call| fs.sync(call, ino.0, fh.0, data_only),
            send_ok,
        );
    }

    fn fsyncdir(&self, req: &Request, ino: INodeNo, fh: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.runner.run(
            Operation::Sync,
            req,
            reply,
            move |fs, call| fs.sync(call, ino.0, fh.0, data_only),
            send_ok,
        );
    }

    fn flock(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        _: LockOwner,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let range = RangeLock { lock: Lock::from_raw(kind), start: 0, end: i64::MAX as u64, pid };
        self.set_lock(
            req,
            LockRequest { handle: fh.0, owner: crate::LockOwner::Flock(fh.0), range, waits },
            reply,
        );
    }

    fn setlk(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let range = RangeLock { lock: Lock::from_raw(kind), start, end, pid };
        self.set_lock(req, record_lock(fh, owner, range, waits), reply);
    }

    fn getlk(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        let request =
            record_lock(fh, owner, RangeLock { lock: Lock::from_raw(kind), start, end, pid }, false);
        let send = |reply: ReplyLock, _: &Call, held: RangeLock| {
            reply.locked(held.start, held.end, held.lock.to_raw(), held.pid)
        };
        self.runner.run(Operation::Lock, req, reply, move |fs, call| fs.get_lock(call, &request), send);
    }

    fn release(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.runner.run(Operation::Release, req, reply, move |fs, call| fs.release(call, fh.0), send_ok);
    }

    fn releasedir(&self, req: &Request, _: INodeNo, fh: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.runner.run(Operation::Release, req, reply, move |fs, call| fs.release(call, fh.0), send_ok);
    }

    fn opendir(&self, req: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let send = |reply: ReplyOpen, call: &Call, ()| reply.opened(FileHandle(call.id), FopenFlags::empty());
        self.runner.run(Operation::OpenDir, req, reply, move |fs, call| fs.open_dir(call, ino.0), send);
    }

    fn readdir(&self, req: &Request, ino: INodeNo, fh: FileHandle, offset: u64, reply: ReplyDirectory) {
        let at = DirPosition { handle: fh.0, offset, most: reply.remaining_capacity() / SHORTEST_ENTRY.0 };
        let send = |mut reply: ReplyDirectory, _: &Call, entries: Vec<crate::DirEntry>| {
            for crate::DirEntry { name, next_offset, entry } in entries {
                let name = OsStr::from_bytes(&name);
                if reply.add(INodeNo(entry.attr.ino), next_offset, convert::kind(entry.attr.mode), name) {
                    break;
                }
            }
            reply.ok();
        };
        self.runner.run(
            Operation::ReadDir,
            req,
            reply,
            move |fs, call| fs.read_dir(call, ino.0, at, false),
            send,
        );
    }

    fn readdirplus(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let at = DirPosition { handle: fh.0, offset, most: reply.remaining_capacity() / SHORTEST_ENTRY.1 };
        let send = |mut reply: ReplyDirectoryPlus, _: &Call, entries: Vec<crate::DirEntry>| {
            for crate::DirEntry { name, next_offset, entry } in entries {
                let name = OsStr::from_bytes(&name);
                let (attr, attr_ttl, name_ttl) = (convert::attr(&entry), entry.attr_ttl, entry.name_ttl);
                if reply.add_with_ttls(
                    attr.ino,
                    next_offset,
                    name,
                    &attr_ttl,
                    &name_ttl,
                    &attr,
                    Generation(0),
                ) {
                    break;
                }
            }
            reply.ok();
        };
        self.runner.run(
            Operation::ReadDir,
            req,
            reply,
            move |fs, call| fs.read_dir(call, ino.0, at, true),
            send,
        );
    }

    fn getxattr(&self, req: &Request, ino: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        self.xattr(req, ino, Some(name.as_bytes().into()), room, reply);
    }

    fn listxattr(&self, req: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        self.xattr(req, ino, None, room, reply);
    }

    fn setxattr(
        &self,
        req: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let (name, value, flags) = (name.as_bytes().to_vec(), value.to_vec(), flags as u32);
        self.runner.run(
            Operation::SetXattr,
            req,
            reply,
            move |fs, call| fs.set_xattr(call, ino.0, &name, Some(&value), flags),
            send_ok,
        );
    }

    fn removexattr(&self, req: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.as_bytes().to_vec();
        self.runner.run(
            Operation::SetXattr,
            req,
            reply,
            move |fs, call| fs.set_xattr(call, ino.0, &name, None, 0),
            send_ok,
        );
    }

    fn ioctl(
        &self,
        req: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        request: u32,
        data: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        // Python asks each file that it opens whether it is a terminal.
        if data.is_empty() {
            return self.runner.refuse(req, reply, Errno::NOTTY);
        }
        let (data, send) = (data.to_vec(), |reply: ReplyIoctl, _: &Call, ()| reply.ioctl(0, &[]));
        self.runner.run(
            Operation::Hint,
            req,
            reply,
            move |fs, call| fs.control(call, ino.0, request, &data),
            send,
        );
    }
}
