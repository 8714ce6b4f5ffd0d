//! The NAS. [`Source`] is what can be asked of it, and [`Client`] asks as each user and within the limits.

mod access;
mod change;
mod client;
#[cfg(test)]
pub mod fake;
mod health;
mod posix;
mod reads;
mod throttle;
mod transfers;
mod users;

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Errno, FileType};
use rustix::fs::OFlags;
use rustix::io::Result;
use rustix::process::{Resource, getrlimit};

pub use access::check_access;
pub use change::{Change, create};
pub use client::Client;
pub use health::is_failure;
pub use posix::{Posix, join, parent_of};
pub use reads::{ONE_REQUEST, PAGE, ReadMode, read_at};
pub use throttle::{Job, Lane, Traffic};
pub use users::{Credentials, User};

use crate::gates::Pass;
use crate::version::Version;

/// The source no longer has the one version that may be served. ESTALE would make the kernel retry, and EIO would
/// count against the source's health.
pub const VERSION_LOST: Errno = Errno::NODATA;
const MAX_DESCRIPTOR_SHARE: u64 = 4096;

/// Every call whose timing matters for consistency, so that a test can stall or fail each of them.
pub trait Source: Send + Sync {
    /// Opens a path below the root, which is the empty path.
    fn open(&self, path: &[u8], flags: OFlags) -> Result<SourceFile>;
    fn stat(&self, file: &SourceFile, freshness: Freshness) -> Result<Attr>;
    /// Reads the range, or up to the end of the file.
    fn read(&self, file: &SourceFile, range: Range<u64>, mode: ReadMode) -> Result<Bytes>;
    /// Tells `found` each name but `.` and `..`, in the source's order.
    fn list(&self, dir: &SourceFile, found: &mut dyn FnMut(&[u8], FileType) -> Result<()>) -> Result<()>;
    /// Returns the bytes written, if any.
    fn change(&self, file: &SourceFile, change: Change) -> Result<usize>;
    /// The version as a later mount will know it. `None` if its stamps could then stand for other bytes.
    fn lasting_version(&self, version: Version) -> Option<Version>;
}

impl dyn Source + '_ {
    pub fn stat_path(&self, path: &[u8], freshness: Freshness) -> Result<Attr> {
        let stat = || self.stat(&self.open(path, OFlags::PATH)?, freshness);
        match stat() {
            // The source's client has kept a name that is gone. NFS forgets a directory's only once its parent shows a change.
            Err(Errno::STALE) if !path.is_empty() => {
                let _ = self.stat_path(parent_of(path), Freshness::FromServer);
                stat()
            }
            result => result,
        }
    }
}

/// A descriptor on the source.
pub struct SourceFile {
    pub fd: OwnedFd,
    /// Where it was opened, for the limits on directories.
    pub path: Vec<u8>,
    /// It lets an unlink wait until the descriptor is closed.
    _pass: Option<Pass>,
}

impl SourceFile {
    pub fn new(fd: OwnedFd, path: &[u8]) -> SourceFile {
        SourceFile { fd, path: path.into(), _pass: None }
    }

    pub fn holding(self, pass: Pass) -> Arc<SourceFile> {
        Arc::new(SourceFile { _pass: Some(pass), ..self })
    }

    /// A path to exactly this file, for the calls that take no descriptor.
    pub fn proc_path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// What the source's mount shows, which may come from its attribute cache.
    AsShown,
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

/// What one use may take of the process's descriptors.
pub fn descriptor_share() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 5).clamp(4, MAX_DESCRIPTOR_SHARE) as usize
}

/// What the source says where a path no longer leads to what it did.
pub fn is_gone(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// Opens without waiting for a peer, should a FIFO have taken the file's place.
pub fn open_regular<T>(open: impl Fn(OFlags) -> Result<T>, flags: OFlags) -> Result<T> {
    match open(flags | OFlags::NONBLOCK | OFlags::NOCTTY) {
        // Someone holds a lease on it, so it is a regular file.
        Err(Errno::WOULDBLOCK) => open(flags),
        result => result,
    }
}
