//! Limits on traffic to the source.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::config::{LimitRule, Limits};

/// Time left unused is saved up to this much, which covers the lateness of a sleeping thread.
const BURST: Duration = Duration::from_millis(20);

/// Readers that wait and prefetch each get half of a limit when both want more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Demand,
    Ahead,
}

#[derive(Clone, Copy, Debug)]
pub enum Traffic {
    Operation,
    Read(u64),
    Write(u64),
}

/// Lets units through at a rate, by start-time fair queueing over the two lanes.
struct Turnstile {
    per_second: u64,
    queue: Mutex<Queue>,
    turn: Condvar,
}

#[derive(Default)]
struct Queue {
    free_at: Option<Instant>,
    /// Units that each lane has been granted, counted from the same origin as `served`.
    granted: [u64; 2],
    served: u64,
    waiting: BTreeSet<(u64, usize)>,
}

impl Turnstile {
    fn new(per_second: u64) -> Turnstile {
        Turnstile { per_second: per_second.max(1), queue: Mutex::default(), turn: Condvar::new() }
    }

    fn pass(&self, lane: Lane, units: u64) {
        let mut queue = self.queue.lock();
        let ticket = (queue.granted[lane as usize].max(queue.served), lane as usize);
        queue.granted[lane as usize] = ticket.0 + units.max(1);
        queue.waiting.insert(ticket);
        loop {
            match queue.free_at {
                _ if queue.waiting.first() != Some(&ticket) => self.turn.wait(&mut queue),
                Some(free_at) if free_at > Instant::now() => _ = self.turn.wait_until(&mut queue, free_at),
                _ => break,
            }
        }
        let earliest = Instant::now().checked_sub(BURST).unwrap_or_else(Instant::now);
        let start = queue.free_at.map_or(earliest, |free_at| free_at.max(earliest));
        queue.free_at = Some(start + Duration::from_secs_f64(units as f64 / self.per_second as f64));
        queue.served = ticket.0;
        queue.waiting.remove(&ticket);
        self.turn.notify_all();
    }
}

struct Rule {
    scope: LimitRule,
    reads: Option<Turnstile>,
    writes: Option<Turnstile>,
}

pub struct Throttle {
    pub limits: Limits,
    bytes: Option<Turnstile>,
    operations: Option<Turnstile>,
    rules: Vec<Rule>,
}

impl Throttle {
    pub fn new(limits: &Limits) -> Throttle {
        let rule = |scope: &LimitRule| Rule {
            scope: scope.clone(),
            reads: scope.read_bytes.map(Turnstile::new),
            writes: scope.write_bytes.map(Turnstile::new),
        };
        Throttle {
            limits: limits.clone(),
            bytes: limits.source_bytes.map(Turnstile::new),
            operations: limits.source_operations.map(Turnstile::new),
            rules: limits.rules.iter().map(rule).collect(),
        }
    }

    /// Waits until every limit that applies lets the traffic through.
    pub fn admit(&self, lane: Lane, uid: u32, path: &[u8], traffic: Traffic) {
        if let Traffic::Read(bytes) | Traffic::Write(bytes) = traffic {
            let path = Path::new(std::ffi::OsStr::from_bytes(path));
            let rules = self.rules.iter().filter(|rule| {
                rule.scope.uid.is_none_or(|only| only == uid)
                    && rule.scope.directory.as_ref().is_none_or(|directory| path.starts_with(directory))
            });
            let is_read = matches!(traffic, Traffic::Read(_));
            let limits = rules.filter_map(|rule| if is_read { &rule.reads } else { &rule.writes }.as_ref());
            limits.chain(&self.bytes).for_each(|limit| limit.pass(lane, bytes));
        }
        self.operations.iter().for_each(|limit| limit.pass(lane, 1));
    }
}
