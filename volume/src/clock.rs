//! Time since the server started, and how long a check against the source holds.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use foreread_fuse_shim::Nanos;

/// A `u32` of 50 ms ticks overflows after six years. Rounding is down, so nothing is trusted past the TTL.
const TICK: Duration = Duration::from_millis(50);
/// What the kernel is told for an indefinite TTL.
const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(u32);

impl Tick {
    pub const NEVER: Tick = Tick(0);
}

#[derive(Clone, Copy)]
pub struct Clock {
    start: Instant,
    ttl: Option<Duration>,
}

/// The time of day, as a file's stamps give it.
pub fn wall_time() -> Nanos {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |now| now.as_nanos() as Nanos)
}

impl Clock {
    pub fn new(ttl: Option<Duration>) -> Clock {
        Clock { start: Instant::now(), ttl }
    }

    pub fn ttl(&self) -> Option<Duration> {
        self.ttl
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn tick(&self) -> Tick {
        Tick(u32::try_from(self.now().as_millis() / TICK.as_millis() + 1).unwrap_or(u32::MAX))
    }

    pub fn since(&self, tick: Tick) -> Duration {
        tick.0.checked_sub(1).map_or(Duration::MAX, |ticks| self.now().saturating_sub(TICK * ticks))
    }

    /// How much longer a check made at `checked` holds. `None` once it has lapsed.
    pub fn remaining(&self, checked: Tick) -> Option<Duration> {
        match self.ttl {
            _ if checked == Tick::NEVER => None,
            None => Some(FOR_EVER),
            Some(ttl) => ttl.checked_sub(self.since(checked)).map(|left| left.min(FOR_EVER)),
        }
    }

    /// Whether a check is old enough to be repeated ahead of need.
    pub fn is_ageing(&self, checked: Tick) -> bool {
        checked == Tick::NEVER || self.ttl.is_some_and(|ttl| self.since(checked) > ttl / 2)
    }
}
