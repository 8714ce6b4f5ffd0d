//! Waiting for a condition, so that no test depends on the machine's speed.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// The longest wait for any one step. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(within(PATIENCE, condition), "waited {PATIENCE:?} in vain until {what}");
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
