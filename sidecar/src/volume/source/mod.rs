//! The NAS. Every request to it runs as its reader, within the limits, and under watch.

mod health;
mod reads;
mod throttle;
mod tree;
mod users;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_fuse_shim::{Errno, NewMode};
use rustix::fs::Mode;
use rustix::io::Result;

pub use health::is_failure;
pub use reads::{ONE_REQUEST, ask_for, drop_pages, read_at, read_past_pages};
pub use throttle::{Job, Lane, Traffic};
pub use tree::{Freshness, SourceTree, join, path_to};
pub use users::{Credentials, User, Users};

use super::counters::Counters;
use crate::config::Config;
use health::{Health, Vitals};
use throttle::Throttle;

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
