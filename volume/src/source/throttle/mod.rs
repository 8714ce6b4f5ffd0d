//! Limits on traffic to the source, and a fair share of it for each job.
//!
//! Under a limit, jobs take turns at a [`FairRateLimiter`]. On a full link the queue is at the NAS, out of reach, so
//! [`FairLink`] draws it back to this side. Both keep the source busy: what one job leaves, another gets.

mod link;
mod rate_limiter;
#[cfg(test)]
mod tests;
mod wait_queue;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;

pub use wait_queue::Lane;

use super::Actor;
use crate::config::{LimitRule, Limits};
use link::{FairLink, ReadPermit};
use rate_limiter::{Closed, FairRateLimiter};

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

/// Who gets one share: a job, or all else that a user does, such as warming another directory. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Tenant(u64);

/// Stream ids count up from 1, so they stay clear of this.
const FIRST_USER_TENANT: u64 = 1 << 63;

struct Rule {
    scope: LimitRule,
    reads: Option<FairRateLimiter>,
    writes: Option<FairRateLimiter>,
}

#[derive(Default)]
struct Limiters {
    limits: Limits,
    bytes: Option<FairRateLimiter>,
    operations: Option<FairRateLimiter>,
    rules: Vec<Rule>,
}

/// With no limit set and one job reading, a read takes no lock here.
#[derive(Default)]
pub struct Throttle {
    limiters: ArcSwap<Limiters>,
    jobs: ArcSwap<Vec<Job>>,
    link: FairLink,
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
        if self.limiters.load().limits != *limits {
            self.limiters.swap(Arc::new(Limiters::new(limits))).close();
        }
    }

    pub fn set_jobs(&self, jobs: Vec<Job>) {
        self.jobs.store(Arc::new(jobs));
    }

    pub fn is_limited(&self) -> bool {
        self.limiters.load().limits != Limits::default()
    }

    /// Waits until every limit that applies lets the traffic through.
    pub(super) fn admit(&self, actor: &Actor, path: &[u8], traffic: Traffic) {
        let (uid, path) = (actor.user.credentials.uid, as_path(path));
        let (tenant, _) = self.tenant(uid, path);
        loop {
            let limiters = self.limiters.load_full();
            let mut costs = limiters.costs(uid, path, traffic);
            if costs.try_for_each(|(limiter, cost)| limiter.acquire(tenant, actor.lane, cost)) != Err(Closed)
            {
                return;
            }
        }
    }

    /// Waits until the job may have another read in flight. It has, until the permit is dropped.
    pub(super) fn begin_read(&self, actor: &Actor, path: &[u8], bytes: u64) -> ReadPermit<'_> {
        let (tenant, is_waiting) = self.tenant(actor.user.credentials.uid, as_path(path));
        self.link.acquire(tenant, actor.lane, is_waiting || actor.lane == Lane::Demand, bytes)
    }

    /// With whether its readers are known to stall.
    fn tenant(&self, uid: u32, path: &Path) -> (Tenant, bool) {
        let jobs = self.jobs.load();
        let around = jobs.iter().filter(|job| job.uid == uid && path.starts_with(&job.root));
        let nearest = around.max_by_key(|job| (job.root.as_os_str().len(), job.is_waiting));
        nearest.map_or((Tenant(FIRST_USER_TENANT + u64::from(uid)), false), |job| {
            (Tenant(job.stream), job.is_waiting)
        })
    }
}

impl Limiters {
    fn new(limits: &Limits) -> Limiters {
        let rule = |scope: &LimitRule| Rule {
            scope: scope.clone(),
            reads: scope.read_bytes.map(FairRateLimiter::new),
            writes: scope.write_bytes.map(FairRateLimiter::new),
        };
        Limiters {
            limits: limits.clone(),
            bytes: limits.source_bytes.map(FairRateLimiter::new),
            operations: limits.source_operations.map(FairRateLimiter::new),
            rules: limits.rules.iter().map(rule).collect(),
        }
    }

    /// The limiters that the traffic must pass, each with what it costs there.
    fn costs(
        &self,
        uid: u32,
        path: &Path,
        traffic: Traffic,
    ) -> impl Iterator<Item = (&FairRateLimiter, u64)> {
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
        let of_bytes = of_rules.chain(&self.bytes).map(move |limiter| (limiter, bytes));
        of_bytes.filter(|&(_, bytes)| bytes > 0).chain(self.operations.iter().map(|limiter| (limiter, 1)))
    }

    fn close(&self) {
        let of_rules = self.rules.iter().flat_map(|rule| [&rule.reads, &rule.writes]);
        of_rules.chain([&self.bytes, &self.operations]).flatten().for_each(FairRateLimiter::close);
    }
}
