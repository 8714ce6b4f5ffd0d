//! The NAS. Every request to it runs as its reader, within the limits, and under watch.

mod health;
mod throttle;
mod tree;
mod users;

use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_fuse_shim::{Errno, NewMode};
use rustix::fs::{Advice, Mode};
use rustix::io::Result;

pub use health::is_failure;
pub use throttle::{Job, Lane, Traffic};
pub use tree::{Freshness, SourceTree, join, path_to};
pub use users::{Credentials, User, Users};

use super::counters::Counters;
use crate::config::Config;
use health::{Health, Vitals};
use throttle::Throttle;

/// The kernel reads ahead no more than a mount's own window for one piece of advice, and this is the default.
pub const ONE_REQUEST: u64 = 128 << 10;
/// A wait for a limit that is shorter than this is only the limit's own bookkeeping.
const NOTICEABLE_DELAY: Duration = Duration::from_millis(1);
/// Other requests hold descriptors only briefly, so a shortage of them is waited out, for this long.
const DESCRIPTOR_PATIENCE: Duration = Duration::from_secs(2);

/// On whose behalf the source is asked.
#[derive(Clone)]
pub struct Actor {
    pub user: Arc<User>,
    pub lane: Lane,
}

/// A file that is open on the source.
pub struct SourceFile {
    pub fd: OwnedFd,
    /// Where it was opened, for the limits on directories.
    pub path: Vec<u8>,
}

pub struct Source {
    pub tree: SourceTree,
    pub users: Users,
    pub throttle: Throttle,
    health: Health,
    counters: Arc<Counters>,
}

impl Source {
    pub fn new(config: &Config, counters: Arc<Counters>) -> Result<Source> {
        Ok(Source {
            tree: SourceTree::new(&config.source)?,
            users: Users::new(config.allow_other && rustix::process::geteuid().is_root()),
            throttle: Throttle::new(&config.limits),
            health: Health::default(),
            counters,
        })
    }

    pub fn vitals(&self) -> Vitals {
        self.health.vitals()
    }

    /// Waits for the limits. Call it before `run`, with no lock held.
    pub fn admit(&self, actor: &Actor, path: &[u8], traffic: Traffic) {
        if self.throttle.is_limited() {
            let start = Instant::now();
            self.throttle.admit(actor, path, traffic);
            if start.elapsed() > NOTICEABLE_DELAY {
                self.counters.throttled.add_time(start.elapsed());
                self.health.note_limited();
            }
        }
    }

    /// Runs a request that was admitted.
    pub fn run<T>(
        &self,
        actor: &Actor,
        traffic: Traffic,
        mut request: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let (ticket, start) = (self.health.begin(), Instant::now());
        let result = loop {
            match self.users.acting_as(&actor.user, &mut request) {
                Err(Errno::MFILE) if start.elapsed() < DESCRIPTOR_PATIENCE => {
                    std::thread::sleep(NOTICEABLE_DELAY)
                }
                result => break result,
            }
        };
        let failure = result.as_ref().err().copied().filter(|&errno| is_failure(errno));
        let (read, written) = match traffic {
            Traffic::Read(bytes) if result.is_ok() => (bytes, 0),
            Traffic::Write(bytes) if result.is_ok() => (0, bytes),
            _ => (0, 0),
        };
        self.health.end(ticket, read + written, failure);
        self.counters.source_operations.add(1);
        self.counters.source_errors.add(failure.is_some().into());
        self.counters.source_bytes_read.add(read);
        self.counters.source_bytes_written.add(written);
        result
    }

    /// Admits and runs a request on an open file.
    pub fn on_file<T>(
        &self,
        actor: &Actor,
        file: &SourceFile,
        traffic: Traffic,
        mut request: impl FnMut(&OwnedFd) -> Result<T>,
    ) -> Result<T> {
        self.admit(actor, &file.path, traffic);
        let _place = match traffic {
            Traffic::Read(bytes) => Some(self.throttle.begin_read(actor, &file.path, bytes)),
            _ => None,
        };
        self.run(actor, traffic, || request(&file.fd))
    }
}

/// Sends for a whole range at once. A plain read would ask for one window after another.
pub fn ask_for(fd: &OwnedFd, offset: u64, len: u64) {
    for start in (0..len).step_by(ONE_REQUEST as usize) {
        let piece = NonZeroU64::new(ONE_REQUEST.min(len - start));
        let _ = rustix::fs::fadvise(fd, offset + start, piece, Advice::WillNeed);
    }
}

/// Frees the source's own copy of a range in RAM.
pub fn drop_pages(fd: &OwnedFd, offset: u64, len: u64) {
    let _ = rustix::fs::fadvise(fd, offset, NonZeroU64::new(len), Advice::DontNeed);
}

/// Reads `len` bytes, or up to the end of the file.
pub fn read_at(fd: impl AsFd, offset: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let at = offset + bytes.len() as u64;
        match rustix::io::pread(&fd, rustix::buffer::spare_capacity(&mut bytes), at) {
            Ok(0) => break,
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
    bytes.truncate(len);
    Ok(bytes)
}

/// The mode to create a file with. The caller's umask becomes this thread's where it can, so that the source
/// applies it only where no default ACL overrides it.
pub fn creation_mode(new: NewMode) -> Mode {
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
