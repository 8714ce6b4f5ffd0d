//! The system calls that change the source.

use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::OwnedFd;

use foreread_fuse_shim::{Errno, FileType, NewMode, NewNode, SetAttr, SetTime};
use rustix::fs::{
    self, AtFlags, CWD, FallocateFlags, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::{ReadWriteFlags, Result};

use super::{SourceFile, open_regular};

/// Those with a `name` act on a directory's descriptor, and the others on the file's own.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    /// A hard link comes with a descriptor of its target.
    Make {
        name: &'a [u8],
        node: &'a NewNode,
        target: Option<&'a SourceFile>,
    },
    Remove {
        name: &'a [u8],
        is_dir: bool,
    },
    Rename {
        name: &'a [u8],
        to: (&'a SourceFile, &'a [u8]),
        flags: RenameFlags,
    },
    /// The owner, the mode and the times. The size is for `Resize`.
    Attributes(&'a SetAttr),
    /// No value removes the attribute.
    Xattr {
        key: &'a [u8],
        value: Option<&'a [u8]>,
        flags: XattrFlags,
    },
    Resize(u64),
    Allocate {
        offset: u64,
        len: u64,
        mode: FallocateFlags,
    },
    Write {
        offset: u64,
        data: &'a [u8],
        append: bool,
    },
    /// The source may copy on its server, or share the blocks.
    Copy {
        from: (&'a SourceFile, u64),
        offset: u64,
        len: u64,
    },
    /// NFS sends what it has buffered at each close, and reports its errors there.
    Flush,
    Sync {
        data_only: bool,
    },
}

impl Change<'_> {
    /// The bytes that it may change, apart from the file's length. `None` if it leaves the content alone.
    pub fn range(self) -> Option<Range<u64>> {
        let shifts = FallocateFlags::COLLAPSE_RANGE | FallocateFlags::INSERT_RANGE;
        match self {
            Change::Write { offset, data, append: false } => {
                Some(offset..offset.saturating_add(data.len() as u64))
            }
            Change::Write { offset, .. } => Some(offset..u64::MAX),
            Change::Allocate { offset, mode, .. } if mode.intersects(shifts) => Some(offset..u64::MAX),
            Change::Allocate { offset, len, .. } | Change::Copy { offset, len, .. } => {
                Some(offset..offset.saturating_add(len))
            }
            Change::Resize(_) => Some(0..0),
            _ => None,
        }
    }

    pub(super) fn apply(self, file: &SourceFile) -> Result<usize> {
        let fd = &file.fd;
        match self {
            Change::Write { offset, data, append: false } => return rustix::io::pwrite(fd, data, offset),
            Change::Write { offset, data, append: true } => {
                return rustix::io::pwritev2(fd, &[IoSlice::new(data)], offset, ReadWriteFlags::APPEND);
            }
            Change::Copy { from: (from, mut from_offset), mut offset, len } => {
                return fs::copy_file_range(
                    &from.fd,
                    Some(&mut from_offset),
                    fd,
                    Some(&mut offset),
                    len as usize,
                );
            }
            Change::Make { name, node, target } => make(fd, name, node, target),
            Change::Remove { name, is_dir: true } => fs::unlinkat(fd, name, AtFlags::REMOVEDIR),
            Change::Remove { name, is_dir: false } => fs::unlinkat(fd, name, AtFlags::empty()),
            Change::Rename { name, to, flags } => fs::renameat_with(fd, name, &to.0.fd, to.1, flags),
            Change::Attributes(change) => set_attributes(file, change),
            Change::Xattr { key, value: Some(value), flags } => {
                fs::setxattr(file.proc_path(), key, value, flags)
            }
            Change::Xattr { key, value: None, .. } => fs::removexattr(file.proc_path(), key),
            Change::Resize(size) => fs::ftruncate(fd, size),
            Change::Allocate { offset, len, mode } => fs::fallocate(fd, mode, offset, len),
            Change::Flush => nix::unistd::close(rustix::io::fcntl_dupfd_cloexec(fd, 0)?)
                .map_err(|errno| Errno::from_raw_os_error(errno as i32)),
            Change::Sync { data_only: true } => fs::fdatasync(fd),
            Change::Sync { data_only: false } => fs::fsync(fd),
        }
        .map(|()| 0)
    }
}

/// With no name, it makes a file that has none.
pub fn create(dir: &SourceFile, name: Option<&[u8]>, flags: OFlags, mode: NewMode) -> Result<OwnedFd> {
    let (name, how) = match name {
        Some(name) => (name, OFlags::CREATE | OFlags::NOFOLLOW),
        None => (&b"."[..], OFlags::TMPFILE),
    };
    open_regular(|flags| fs::openat(&dir.fd, name, flags, creation_mode(mode)), flags | how | OFlags::CLOEXEC)
}

fn make(dir: &OwnedFd, name: &[u8], node: &NewNode, target: Option<&SourceFile>) -> Result<()> {
    match *node {
        NewNode::Dir(mode) => fs::mkdirat(dir, name, creation_mode(mode)),
        NewNode::Symlink(ref target) => fs::symlinkat(&**target, dir, name),
        NewNode::Special { mode, rdev } => {
            let device = fs::makedev((rdev >> 8) & 0xfff, (rdev & 0xff) | ((rdev >> 12) & 0xf_ff00));
            fs::mknodat(dir, name, FileType::from_raw_mode(mode.mode), creation_mode(mode), device)
        }
        NewNode::Link(_) => {
            fs::linkat(CWD, target.ok_or(Errno::INVAL)?.proc_path(), dir, name, AtFlags::SYMLINK_FOLLOW)
        }
    }
}

fn set_attributes(file: &SourceFile, change: &SetAttr) -> Result<()> {
    if change.uid.is_some() || change.gid.is_some() {
        let (uid, gid) = (change.uid.map(Uid::from_raw_unchecked), change.gid.map(Gid::from_raw_unchecked));
        fs::chownat(&file.fd, "", uid, gid, AtFlags::EMPTY_PATH)?;
    }
    if let Some(mode) = change.mode {
        fs::chmod(file.proc_path(), Mode::from_raw_mode(mode))?;
    }
    let timespec = |time| match time {
        None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        Some(SetTime::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        Some(SetTime::At { seconds, nanos }) => Timespec { tv_sec: seconds, tv_nsec: nanos.into() },
    };
    // A truncation has set the mtime already, for which it needed no ownership.
    let mtime = change.mtime.filter(|&time| time != SetTime::Now || change.size.is_none());
    if change.atime.is_some() || mtime.is_some() {
        let times = Timestamps { last_access: timespec(change.atime), last_modification: timespec(mtime) };
        fs::utimensat(CWD, file.proc_path(), &times, AtFlags::empty())?;
    }
    Ok(())
}

/// The mode to create a file with. The caller's umask becomes this thread's where it can, so that the source
/// applies it only where no default ACL overrides it.
fn creation_mode(new: NewMode) -> Mode {
    thread_local! {
        static HAS_OWN_UMASK: bool = {
            // SAFETY: only the umask and the working directory stop being shared. Descriptors still are.
            unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }.is_ok()
        };
    }
    let has_own_umask = HAS_OWN_UMASK.with(|has| *has);
    rustix::process::umask(Mode::from_raw_mode(if has_own_umask { new.umask } else { 0 }));
    Mode::from_raw_mode(if has_own_umask { new.mode } else { new.mode & !new.umask })
}
