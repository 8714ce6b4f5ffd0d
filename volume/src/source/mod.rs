//! The NAS. [`Source`] is what can be asked of it, and [`Client`] asks as each user and within the limits.

mod access;
mod change;
mod client;
#[cfg(test)]
pub mod fake;
mod frozen;
mod health;
mod posix;
mod reads;
mod throttle;
mod users;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Errno, FileType};
use rustix::fs::OFlags;
use rustix::io::Result;

pub use access::check_access;
pub use change::{Change, create};
pub use client::Client;
pub use frozen::{Frozen, FrozenName, VERSION_LOST};
pub use health::is_failure;
pub use posix::{Posix, join, path_to};
pub use reads::{ONE_REQUEST, ReadMode, read_at};
pub use throttle::{Job, Lane, Traffic};
pub use users::{Credentials, User};

/// Every call whose timing matters for consistency, so that a test can stall or fail each of them.
pub trait Source: Send + Sync {
    /// Opens a path below the root, which is the empty path.
    fn open(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd>;
    fn stat(&self, fd: &OwnedFd, freshness: Freshness) -> Result<Attr>;
    fn stat_path(&self, path: &[u8], freshness: Freshness) -> Result<Attr> {
        self.stat(&self.open(path, OFlags::PATH)?, freshness)
    }
    /// Reads the range, or up to the end of the file.
    fn read(&self, fd: &OwnedFd, range: Range<u64>, mode: ReadMode) -> Result<Bytes>;
    /// Tells `found` each name but `.` and `..`, in the source's order.
    fn list(&self, dir: &OwnedFd, found: &mut dyn FnMut(&[u8], FileType) -> Result<()>) -> Result<()>;
    /// Returns the bytes written, if any.
    fn change(&self, fd: &OwnedFd, change: Change) -> Result<usize>;
    fn is_local(&self) -> bool;
    /// Moves to whatever mount is at the source's path now, and returns its id.
    fn follow_mount(&self) -> Option<u64>;
    fn is_mounted(&self) -> bool;
    /// `Some` if inode numbers last only as long as this mount of the source. The number is the same at each mount
    /// of the same share or bucket, and stands in for them: see `Version::for_next_mount`.
    fn stand_in_ino(&self) -> Option<u64>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// What the source's mount shows, which may come from its attribute cache.
    AsShown,
    /// As `AsShown`, but only the version. After a read, the atime would cost a round trip.
    AfterRead,
    /// What its server says now.
    FromServer,
}

/// On whose behalf the source is asked.
#[derive(Clone)]
pub struct Actor {
    pub user: Arc<User>,
    pub lane: Lane,
}

impl Actor {
    pub fn waiting(user: Arc<User>) -> Actor {
        Actor { user, lane: Lane::Demand }
    }

    pub fn ahead(&self) -> Actor {
        Actor { user: self.user.clone(), lane: Lane::Ahead }
    }
}

/// Opens without waiting for a peer, should a FIFO have taken the file's place.
pub fn open_regular(open: impl Fn(OFlags) -> Result<OwnedFd>, flags: OFlags) -> Result<OwnedFd> {
    match open(flags | OFlags::NONBLOCK | OFlags::NOCTTY) {
        // Someone holds a lease on it, so it is a regular file.
        Err(Errno::WOULDBLOCK) => open(flags),
        result => result,
    }
}
