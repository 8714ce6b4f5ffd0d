//! Limits on traffic to the source, and a fair share of it for each job.
//!
//! Under a limit, jobs take turns at a [`Turnstile`]. On a full link the queue is at the NAS, out of reach, so
//! [`Windows`] draws it back to this side. Both keep the source busy: what one job leaves, another gets.

mod line;
mod turnstile;
mod windows;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;

pub use line::Lane;

use super::Actor;
use crate::config::{LimitRule, Limits};
use turnstile::{Closed, Turnstile};
use windows::{Place, Windows};

#[derive(Clone, Copy, Debug)]
pub enum Traffic {
    Operation,
    Read(u64),
    Write(u64),
}

/// One user's reading of one dataset, as the predictor sees it.
pub struct Job {
    pub stream: u64,
    pub uid: u32,
    pub root: PathBuf,
    /// Its readers stall.
    pub is_waiting: bool,
}

/// Who gets one share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    Stream(u64),
    /// Whatever else a user does, such as warming another directory.
    User(u32),
}

struct Rule {
    scope: LimitRule,
    reads: Option<Turnstile>,
    writes: Option<Turnstile>,
}

#[derive(Default)]
struct Turnstiles {
    limits: Limits,
    bytes: Option<Turnstile>,
    operations: Option<Turnstile>,
    rules: Vec<Rule>,
}

#[derive(Default)]
pub struct Throttle {
    is_limited: AtomicBool,
    turnstiles: RwLock<Arc<Turnstiles>>,
    jobs: RwLock<Vec<Job>>,
    windows: Windows,
}

fn as_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

impl Throttle {
    pub fn new(limits: &Limits) -> Throttle {
        let throttle = Throttle::default();
        throttle.set_limits(limits);
        throttle
    }

    /// Traffic that is waiting starts over under the new limits.
    pub fn set_limits(&self, limits: &Limits) {
        let mut turnstiles = self.turnstiles.write();
        if turnstiles.limits != *limits {
            std::mem::replace(&mut *turnstiles, Arc::new(Turnstiles::new(limits))).close();
            self.is_limited.store(*limits != Limits::default(), Relaxed);
        }
    }

    pub fn set_jobs(&self, jobs: Vec<Job>) {
        *self.jobs.write() = jobs;
    }

    pub fn is_limited(&self) -> bool {
        self.is_limited.load(Relaxed)
    }

    /// Waits until every limit that applies lets the traffic through.
    pub(super) fn admit(&self, actor: &Actor, path: &[u8], traffic: Traffic) {
        let (uid, path) = (actor.user.credentials.uid, as_path(path));
        let (party, _) = self.party(uid, path);
        loop {
            let turnstiles = self.turnstiles.read().clone();
            let mut tolls = turnstiles.tolls(uid, path, traffic);
            if tolls.try_for_each(|(turnstile, units)| turnstile.pass(party, actor.lane, units))
                != Err(Closed)
            {
                return;
            }
        }
    }

    /// Waits until the job may have another read in flight. It has, until the place is dropped.
    pub(super) fn begin_read(&self, actor: &Actor, path: &[u8], bytes: u64) -> Place<'_> {
        let (party, is_waiting) = self.party(actor.user.credentials.uid, as_path(path));
        self.windows.enter(party, actor.lane, is_waiting || actor.lane == Lane::Demand, bytes)
    }

    /// With whether its readers are known to stall.
    fn party(&self, uid: u32, path: &Path) -> (Party, bool) {
        let jobs = self.jobs.read();
        let around = jobs.iter().filter(|job| job.uid == uid && path.starts_with(&job.root));
        let nearest = around.max_by_key(|job| (job.root.as_os_str().len(), job.is_waiting));
        nearest.map_or((Party::User(uid), false), |job| (Party::Stream(job.stream), job.is_waiting))
    }
}

impl Turnstiles {
    fn new(limits: &Limits) -> Turnstiles {
        let rule = |scope: &LimitRule| Rule {
            scope: scope.clone(),
            reads: scope.read_bytes.map(Turnstile::new),
            writes: scope.write_bytes.map(Turnstile::new),
        };
        Turnstiles {
            limits: limits.clone(),
            bytes: limits.source_bytes.map(Turnstile::new),
            operations: limits.source_operations.map(Turnstile::new),
            rules: limits.rules.iter().map(rule).collect(),
        }
    }

    /// The turnstiles that the traffic must pass, each with what it costs there.
    fn tolls(&self, uid: u32, path: &Path, traffic: Traffic) -> impl Iterator<Item = (&Turnstile, u64)> {
        let rules = self.rules.iter().filter(move |rule| {
            rule.scope.uid.is_none_or(|only| only == uid)
                && rule.scope.directory.as_ref().is_none_or(|directory| path.starts_with(directory))
        });
        let (bytes, is_read) = match traffic {
            Traffic::Operation => (0, false),
            Traffic::Read(bytes) => (bytes, true),
            Traffic::Write(bytes) => (bytes, false),
        };
        let of_rules = rules.flat_map(move |rule| if is_read { &rule.reads } else { &rule.writes });
        let of_bytes = of_rules.chain(&self.bytes).map(move |turnstile| (turnstile, bytes));
        of_bytes.filter(|&(_, bytes)| bytes > 0).chain(self.operations.iter().map(|turnstile| (turnstile, 1)))
    }

    fn close(&self) {
        let of_rules = self.rules.iter().flat_map(|rule| [&rule.reads, &rule.writes]);
        of_rules.chain([&self.bytes, &self.operations]).flatten().for_each(Turnstile::close);
    }
}
