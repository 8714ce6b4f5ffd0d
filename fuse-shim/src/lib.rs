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
mod latency;
mod ledger;
mod mount;
mod notices;
mod operation;
mod owners;
mod pool;
mod read_buffer;
mod replay;
mod replies;
mod round_trips;
mod runner;
mod spare;

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
pub use rustix::fs::{FileType, SeekFrom, StatVfs};
pub use rustix::io::Errno;

pub use kernel::{BackingId, Kernel, is_linux_before};
pub use latency::latency_metrics;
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

impl Error {
    /// An error that is foreread's own, and not the source's. Its cause is logged in the request's span.
    pub fn because(errno: Errno, cause: &str) -> Error {
        tracing::debug!(%errno, "{cause}");
        Error::Os(errno)
    }
}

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
    /// Programs size their buffers by this.
    pub block_size: u32,
}

/// How the kernel is to treat a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opened {
    pub route: Route,
    /// Whether each close sends `flush` and `end_locks`, at the cost of a request.
    pub reports_closes: bool,
}

/// The way that a handle's bytes take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Each read and write is a request. Only mappings use the page cache, and making one empties it.
    Direct,
    /// Through the page cache, which this open empties unless it `keeps_pages`.
    PageCache { keeps_pages: bool },
    /// The kernel uses another file by itself. All handles of an inode must then get the same one.
    Passthrough(BackingId),
}

#[derive(Clone, Debug)]
pub struct ReadRequest {
    pub handle: HandleId,
    pub range: Range<u64>,
    /// It fills the kernel's page cache, and so includes the kernel's own read-ahead.
    pub fills_pages: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct CopyRequest {
    /// A handle, and an offset in its file.
    pub from: (HandleId, u64),
    pub to: (HandleId, u64),
    pub len: u64,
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

    fn open(&self, call: &Call, ino: Ino, flags: u32) -> Result<Opened>;
    fn create(&self, call: &Call, name: &Name, flags: u32, mode: NewMode) -> Result<(Entry, Opened)>;
    /// `O_TMPFILE`.
    fn create_unnamed(&self, call: &Call, dir: Ino, flags: u32, mode: NewMode) -> Result<(Entry, Opened)>;
    fn read(&self, call: &Call, request: &ReadRequest) -> Result<Bytes>;
    /// `SEEK_DATA` and `SEEK_HOLE`.
    fn seek(&self, call: &Call, handle: HandleId, to: SeekFrom) -> Result<u64>;
    fn copy_range(&self, call: &Call, request: &CopyRequest) -> Result<u32>;
    fn write(&self, call: &Call, handle: HandleId, offset: u64, data: &[u8], append: bool) -> Result<u32>;
    fn allocate(&self, call: &Call, handle: HandleId, offset: u64, len: u64, mode: u32) -> Result<()>;
    fn flush(&self, call: &Call, handle: HandleId) -> Result<()>;
    fn sync(&self, call: &Call, ino: Ino, handle: HandleId, data_only: bool) -> Result<()>;
    /// Takes or gives up a lock. If the caller gets a signal while it waits, so does this thread, and a system
    /// call that waits for the lock then fails with `EINTR`.
    fn set_lock(&self, call: &Call, request: &LockRequest) -> Result<()>;
    /// A record lock that is in the way of the one asked for, or else `Lock::None`.
    fn get_lock(&self, call: &Call, request: &LockRequest) -> Result<RangeLock>;
    /// The owner is closing a descriptor, which ends its record locks on the file. It follows `flush`.
    fn end_locks(&self, call: &Call, handle: HandleId, owner: LockOwner) -> Result<()>;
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
    fn control(&self, call: &Call, ino: Ino, request: u32, data: &[u8]) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub struct DirPosition {
    pub handle: HandleId,
    pub offset: u64,
    pub most: usize,
}
