//! Runs each request to the source as its user, within the limits, and under watch.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_fuse_shim::Errno;
use foreread_host::paths::shown;
use parking_lot::{Condvar, Mutex};
use rustix::io::Result;

use super::frozen::{Frozen, Guarded};
use super::health::{Health, Vitals, is_failure};
use super::throttle::Throttle;
use super::users::Users;
use super::{Actor, Source, Traffic};
use crate::config::Config;
use crate::counters::Counters;

/// A wait for a limit that is shorter than this is only the limit's own bookkeeping.
const NOTICEABLE_DELAY: Duration = Duration::from_millis(1);
/// Other requests hold descriptors only briefly, so a shortage of them is waited out, for this long.
const DESCRIPTOR_PATIENCE: Duration = Duration::from_secs(2);

pub struct Client {
    pub source: Arc<dyn Source>,
    pub frozen: Option<Frozen>,
    pub users: Users,
    pub throttle: Throttle,
    pub health: Health,
    path: PathBuf,
    counters: Arc<Counters>,
    request_ended: (Mutex<()>, Condvar),
}

impl Client {
    pub fn new(
        source: Arc<dyn Source>,
        frozen: Option<Frozen>,
        config: &Config,
        counters: Arc<Counters>,
    ) -> Client {
        Client {
            source,
            frozen,
            users: Users::new(config.allow_other && rustix::process::geteuid().is_root()),
            throttle: Throttle::new(&config.limits),
            health: Health::default(),
            path: config.source.clone(),
            counters,
            request_ended: Default::default(),
        }
    }

    pub fn vitals(&self) -> Vitals {
        let mut vitals = self.health.vitals();
        if !self.source.is_mounted() {
            let path = shown(&self.path);
            vitals.problem = Some(format!("the source is no longer mounted at {path}; mount it there again"));
        }
        vitals
    }

    /// `path` selects the limits that apply, and what is frozen there. Call it with no lock held.
    pub fn run<T>(
        &self,
        actor: &Actor,
        path: &[u8],
        traffic: Traffic,
        mut request: impl FnMut(&dyn Source) -> Result<T>,
    ) -> Result<T> {
        self.await_limits(actor, path, traffic);
        let _turn = match traffic {
            Traffic::Read(bytes) => Some(self.throttle.begin_read(actor, path, bytes)),
            _ => None,
        };
        let frozen = self.frozen.as_ref().and_then(|frozen| frozen.at(path));
        let guarded = frozen.map(|name| Guarded { source: &*self.source, name, path });
        let source = guarded.as_ref().map_or(&*self.source, |guarded| guarded);
        let (start, (waiters, ended)) = (Instant::now(), &self.request_ended);
        let result = loop {
            let watched = self.health.watchdog.watch();
            let result = self.users.acting_as(&actor.user, || request(source));
            drop(watched);
            if !matches!(result, Err(Errno::MFILE)) || start.elapsed() > DESCRIPTOR_PATIENCE {
                break result;
            }
            ended.wait_until(&mut waiters.lock(), start + DESCRIPTOR_PATIENCE);
        };
        ended.notify_all();
        let failure = result.as_ref().err().copied().filter(|&errno| is_failure(errno));
        let (read, written) = match traffic {
            Traffic::Read(bytes) if result.is_ok() => (bytes, 0),
            Traffic::Write(bytes) if result.is_ok() => (0, bytes),
            _ => (0, 0),
        };
        self.health.note_answer(start, read + written, failure);
        self.counters.source_operations.add(1);
        self.counters.source_errors.add(failure.is_some().into());
        self.counters.source_bytes_read.add(read);
        self.counters.source_bytes_written.add(written);
        result
    }

    fn await_limits(&self, actor: &Actor, path: &[u8], traffic: Traffic) {
        if self.throttle.is_limited() {
            let start = Instant::now();
            self.throttle.admit(actor, path, traffic);
            if start.elapsed() > NOTICEABLE_DELAY {
                self.counters.throttled.add_time(start.elapsed());
                self.health.note_limited();
            }
        }
    }
}
