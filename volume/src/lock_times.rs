//! Measures how long each mount-wide lock is held. It costs nothing without the `lock-times` feature.

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use dashmap::DashMap;

static TOTALS: LazyLock<DashMap<&str, (Duration, u64)>> = LazyLock::new(DashMap::new);

/// The fields drop in order, so the lock is free before its time is added up.
pub struct Timed<G> {
    guard: G,
    _timer: Option<Timer>,
}

struct Timer(&'static str, Instant);

pub fn timed<G>(lock: &'static str, guard: G) -> Timed<G> {
    Timed { guard, _timer: cfg!(feature = "lock-times").then(|| Timer(lock, Instant::now())) }
}

pub fn log() {
    for total in TOTALS.iter() {
        let (lock, (held, count)) = total.pair();
        tracing::info!("lock {lock}: held {} ns in {count} acquisitions", held.as_nanos());
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let held = self.1.elapsed();
        let mut total = TOTALS.entry(self.0).or_default();
        *total = (total.0 + held, total.1 + 1);
    }
}

impl<G: Deref> Deref for Timed<G> {
    type Target = G::Target;

    fn deref(&self) -> &G::Target {
        &self.guard
    }
}

impl<G: DerefMut> DerefMut for Timed<G> {
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.guard
    }
}
