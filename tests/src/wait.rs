//! Waiting for a condition, so that no test depends on the machine's speed.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

/// The longest wait for any one step. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(within(PATIENCE, condition), "waited {PATIENCE:?} in vain until {what}");
}

/// Runs the jobs at once while something is stalled, and names those that did not end before `release` ended
/// the stall.
pub fn unfinished<'a>(jobs: &[(&'a str, &(dyn Fn() + Sync))], release: impl FnOnce()) -> Vec<&'a str> {
    thread::scope(|scope| {
        let running: Vec<_> = jobs.iter().map(|&(name, job)| (name, scope.spawn(job))).collect();
        within(PATIENCE / 2, || running.iter().all(|(_, job)| job.is_finished()));
        let stuck = running.iter().filter(|(_, job)| !job.is_finished()).map(|&(name, _)| name).collect();
        release();
        stuck
    })
}

pub(crate) fn within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(250)));
    }
    true
}
