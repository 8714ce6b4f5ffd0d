//! Runs each request to the source as its user, within the limits, and under watch.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Call, Errno, Result};
use foreread_proto::text::printable;
use parking_lot::{Condvar, Mutex};

use super::health::{Health, is_failure};
use super::throttle::Throttle;
use super::transfers::Gauge;
use super::users::Users;
use super::{Actor, Change, Freshness, ReadMode, Source, SourceFile, Traffic};
use crate::config::Config;
use crate::counters::Counters;
use crate::version::Version;

/// A wait for a limit that is shorter than this is only the limit's own bookkeeping.
const NOTICEABLE_DELAY: Duration = Duration::from_millis(1);
/// Other requests hold descriptors only briefly, so a shortage of them is waited out, for this long.
const DESCRIPTOR_PATIENCE: Duration = Duration::from_secs(2);

pub struct Client {
    source: Arc<dyn Source>,
    users: Users,
    throttle: Throttle,
    health: Health,
    counters: Arc<Counters>,
    request_ended: (Mutex<()>, Condvar),
}

impl Client {
    pub fn new(source: Arc<dyn Source>, config: &Config, counters: Arc<Counters>) -> Client {
        Client {
            source,
            users: Users::new(config.allow_other && rustix::process::geteuid().is_root()),
            throttle: Throttle::new(&config.limits),
            health: Health::default(),
            counters,
            request_ended: Default::default(),
        }
    }

    pub fn users(&self) -> &Users {
        &self.users
    }

    pub fn throttle(&self) -> &Throttle {
        &self.throttle
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn actor(&self, call: &Call) -> Result<Actor> {
        self.users.of(call).map(Actor::waiting)
    }

    pub fn lasting_version(&self, version: Version) -> Option<Version> {
        self.source.lasting_version(version)
    }

    pub fn stat(&self, actor: &Actor, file: &SourceFile, freshness: Freshness) -> Result<Attr> {
        self.ask(actor, file, |source| source.stat(file, freshness))
    }

    pub fn read(&self, actor: &Actor, file: &SourceFile, range: Range<u64>, mode: ReadMode) -> Result<Bytes> {
        self.read_of_size(actor, file, range.end, range, mode)
    }

    /// Only what lies within the file's `size` counts against a limit.
    pub fn read_of_size(
        &self,
        actor: &Actor,
        file: &SourceFile,
        size: u64,
        range: Range<u64>,
        mode: ReadMode,
    ) -> Result<Bytes> {
        let traffic = Traffic::Read(size.clamp(range.start, range.end) - range.start);
        let read = |source: &dyn Source| {
            let gauge = Gauge::before(&file.fd, range.clone(), mode);
            let bytes = source.read(file, range.clone(), mode)?;
            self.counters.source_bytes_fetched.add(gauge.sent(bytes.len() as u64));
            Ok(bytes)
        };
        Ok(self.run(actor, &file.path, traffic, read)?)
    }

    pub fn change(&self, actor: &Actor, file: &SourceFile, change: Change) -> Result<usize> {
        let traffic = match change {
            Change::Write { data, .. } => Traffic::Write(data.len() as u64),
            _ => Traffic::Operation,
        };
        Ok(self.run(actor, &file.path, traffic, |source| source.change(file, change))?)
    }

    /// A request about an open file that moves none of its bytes.
    pub fn ask<T>(
        &self,
        actor: &Actor,
        file: &SourceFile,
        request: impl FnMut(&dyn Source) -> rustix::io::Result<T>,
    ) -> Result<T> {
        Ok(self.run(actor, &file.path, Traffic::Operation, request)?)
    }

    /// `path` selects the limits that apply. Call it with no lock held.
    pub fn run<T>(
        &self,
        actor: &Actor,
        path: &[u8],
        traffic: Traffic,
        mut request: impl FnMut(&dyn Source) -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        self.await_limits(actor, path, traffic);
        let _turn = match traffic {
            Traffic::Read(bytes) => Some(self.throttle.begin_read(actor, path, bytes)),
            _ => None,
        };
        let start = Instant::now();
        let (waiters, ended) = &self.request_ended;
        let result = loop {
            let watched = self.health.watch();
            let result = self.users.acting_as(&actor.user, || request(&*self.source));
            drop(watched);
            if !matches!(result, Err(Errno::MFILE)) || start.elapsed() > DESCRIPTOR_PATIENCE {
                break result;
            }
            ended.wait_until(&mut waiters.lock(), start + DESCRIPTOR_PATIENCE);
        };
        ended.notify_all();
        self.count(start, path, traffic, result.as_ref().err().copied());
        result
    }

    fn count(&self, start: Instant, path: &[u8], traffic: Traffic, error: Option<Errno>) {
        let (read, written) = match (traffic, error) {
            (Traffic::Read(bytes), None) => (bytes, 0),
            (Traffic::Write(bytes), None) => (0, bytes),
            _ => (0, 0),
        };
        let failure = error.filter(|&errno| is_failure(errno));
        self.health.note_answer(start, read + written, failure);
        self.counters.source_operations.add(1);
        self.counters.source_errors.add(failure.is_some().into());
        self.counters.source_bytes_read.add(read);
        self.counters.source_bytes_written.add(written);
        match error {
            Some(errno) => tracing::debug!(path = printable(path), %errno, "the source refused"),
            None => {
                tracing::trace!(path = printable(path), ?traffic, took = ?start.elapsed(), "the source answered")
            }
        }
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
