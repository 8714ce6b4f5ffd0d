//! The kernel's FUSE protocol, over the [`FileSystem`] trait.
//!
//! Hits must be answered while the source hangs. So each operation is first tried on the thread that read it,
//! where [`Call::may_wait`] fails, and if it needs the source it is run again on a pool thread. Only one write
//! at a time waits on the thread that read it.

mod convert;
mod dispatch;
mod drain;
mod interrupts;
mod kernel;
mod mount;
mod notices;
mod owners;
mod pool;
mod runner;
mod spare;

use std::time::Duration;

use bytes::Bytes;
pub use rustix::fs::{FileType, StatVfs};
pub use rustix::io::Errno;

pub use kernel::{BackingId, Kernel};
pub use mount::{Connection, MountOptions, mount};
pub use pool::Pool;

/// The kernel's name for an inode. The root is 1.
pub type Ino = u64;
/// An open file or directory. It is the [`Call::id`] of its open, so a resent open leaks nothing.
pub type HandleId = u64;
/// Nanoseconds since 1970, which reach from the year 1678 to 2262.
pub type Nanos = i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Os(Errno),
    /// Run the operation again where it may wait.
    WouldWait,
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Errno> for Error {
    fn from(errno: Errno) -> Error {
        Error::Os(errno)
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> std::io::Error {
        match error {
            Error::Os(errno) => errno.into(),
            Error::WouldWait => Errno::WOULDBLOCK.into(),
        }
    }
}

/// Who asks, and whether the answer may wait.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub id: u64,
    pub uid: u32,
    pub gid: u32,
    /// 0 where the caller is outside our pid namespace.
    pub thread: u32,
    /// A server that died had read this request, and may have carried it out.
    pub resent: bool,
    pub can_wait: bool,
}

impl Call {
    /// Call this before any wait, and before any effect that must not happen twice.
    pub fn may_wait(&self) -> Result<()> {
        if self.can_wait { Ok(()) } else { Err(Error::WouldWait) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    pub ino: u64,
    pub size: u64,
    pub blocks: u64,
    pub atime: Nanos,
    pub mtime: Nanos,
    pub ctime: Nanos,
    /// With the file's type.
    pub mode: u32,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u32,
}

/// Attributes, and how long the kernel may keep them and the name that led to them.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub attr: Attr,
    pub attr_ttl: Duration,
    pub name_ttl: Duration,
}

pub struct DirEntry {
    pub name: Box<[u8]>,
    /// Where the listing goes on after this entry.
    pub next_offset: u64,
    pub entry: Entry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetTime {
    Now,
    At { seconds: i64, nanos: u32 },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SetAttr {
    pub handle: Option<HandleId>,
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<SetTime>,
    pub mtime: Option<SetTime>,
}

/// The mode asked for a new name. The umask is apart, since a default ACL overrides it.
#[derive(Clone, Copy, Debug)]
pub struct NewMode {
    pub mode: u32,
    pub umask: u32,
}

#[derive(Clone, Debug)]
pub enum NewNode {
    Dir(NewMode),
    Special { mode: NewMode, rdev: u32 },
    Symlink(Box<[u8]>),
    Link(Ino),
}

#[derive(Clone, Debug)]
pub struct Name {
    pub dir: Ino,
    pub name: Box<[u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    None,
    Shared,
    Exclusive,
}

impl Lock {
    /// From the `l_type` of `fcntl`.
    pub fn from_raw(kind: i32) -> Lock {
        match kind {
            libc::F_RDLCK => Lock::Shared,
            libc::F_WRLCK => Lock::Exclusive,
            _ => Lock::None,
        }
    }

    pub fn to_raw(self) -> i32 {
        match self {
            Lock::Shared => libc::F_RDLCK,
            Lock::Exclusive => libc::F_WRLCK,
            Lock::None => libc::F_UNLCK,
        }
    }
}

/// A lock on the bytes from `start` to `end`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RangeLock {
    pub lock: Lock,
    pub start: u64,
    pub end: u64,
    pub pid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockOwner {
    /// A `flock` lock belongs to a handle.
    Flock(HandleId),
    /// A record lock belongs to a process or to a handle, as the kernel numbers them.
    Record(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct LockRequest {
    pub handle: HandleId,
    pub owner: LockOwner,
    pub range: RangeLock,
    pub waits: bool,
}

/// Flags, masks and modes are those of the system call of the same name.
pub trait FileSystem: Send + Sync + 'static {
    fn lookup(&self, call: &Call, name: &Name) -> Result<Entry>;
    fn get_attr(&self, call: &Call, ino: Ino) -> Result<Entry>;
    fn set_attr(&self, call: &Call, ino: Ino, change: &SetAttr) -> Result<Entry>;
    fn access(&self, call: &Call, ino: Ino, mask: u32) -> Result<()>;
    fn read_link(&self, call: &Call, ino: Ino) -> Result<Bytes>;
    fn stat_fs(&self, call: &Call) -> Result<StatVfs>;

    fn make(&self, call: &Call, name: &Name, node: &NewNode) -> Result<Entry>;
    fn remove(&self, call: &Call, name: &Name, is_dir: bool) -> Result<()>;
    fn rename(&self, call: &Call, from: &Name, to: &Name, flags: u32) -> Result<()>;

    /// Returns the file that the kernel is to read by itself, if any. All handles of an inode must get the
    /// same answer.
    fn open(&self, call: &Call, ino: Ino, flags: u32) -> Result<Option<BackingId>>;
    fn create(&self, call: &Call, name: &Name, flags: u32, mode: NewMode) -> Result<Entry>;
    fn read(&self, call: &Call, handle: HandleId, offset: u64, len: u32) -> Result<Bytes>;
    fn write(&self, call: &Call, handle: HandleId, offset: u64, data: &[u8], append: bool) -> Result<u32>;
    fn allocate(&self, call: &Call, handle: HandleId, offset: u64, len: u64, mode: u32) -> Result<()>;
    fn flush(&self, call: &Call, handle: HandleId) -> Result<()>;
    fn sync(&self, call: &Call, ino: Ino, handle: HandleId, data_only: bool) -> Result<()>;
    /// Takes a `flock` lock, or gives up with `EWOULDBLOCK` after a moment. Only the default `set_lock` calls it.
    fn lock(&self, _call: &Call, _handle: HandleId, _lock: Lock) -> Result<()> {
        Err(Errno::NOLCK.into())
    }
    /// Takes or gives up a lock. If the caller gets a signal while it waits, so does this thread, and a system
    /// call that waits for the lock then fails with `EINTR`.
    fn set_lock(&self, call: &Call, request: &LockRequest) -> Result<()> {
        match self.lock(call, request.handle, request.range.lock) {
            Err(Error::Os(Errno::WOULDBLOCK)) if request.waits => Err(Error::WouldWait),
            result => result,
        }
    }
    /// A record lock that is in the way of the one asked for, or else `Lock::None`.
    fn get_lock(&self, _call: &Call, _request: &LockRequest) -> Result<RangeLock> {
        Err(Errno::NOLCK.into())
    }
    /// The owner is closing a descriptor, which ends its record locks on the file. It follows `flush`.
    fn end_locks(&self, _call: &Call, _handle: HandleId, _owner: LockOwner) -> Result<()> {
        Ok(())
    }
    /// Whether a handle that was just opened for reading gets `flush` and `end_locks`, at a round trip for each close.
    fn wants_end_locks(&self, _handle: HandleId) -> bool {
        false
    }
    /// Closes a file or a directory. An unknown handle is no error.
    fn release(&self, call: &Call, handle: HandleId) -> Result<()>;

    fn open_dir(&self, call: &Call, ino: Ino) -> Result<()>;
    /// Up to `most` entries. The kernel takes their attributes only if `with_attrs`.
    fn read_dir(&self, call: &Call, ino: Ino, at: DirPosition, with_attrs: bool) -> Result<Vec<DirEntry>>;

    /// An attribute's value, or without a name the list of names.
    fn get_xattr(&self, call: &Call, ino: Ino, name: Option<&[u8]>) -> Result<Vec<u8>>;
    /// Without a value it removes the attribute.
    fn set_xattr(&self, call: &Call, ino: Ino, name: &[u8], value: Option<&[u8]>, flags: u32) -> Result<()>;

    /// An `ioctl` that brings `data` and takes nothing back.
    fn control(&self, _call: &Call, _ino: Ino, _request: u32, _data: &[u8]) -> Result<()> {
        Err(Errno::NOTTY.into())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DirPosition {
    pub handle: HandleId,
    pub offset: u64,
    pub most: usize,
}
