//! Tells when something that is being asked has stopped answering. It needs no lock and no thread.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub struct Watchdog {
    start: Instant,
    /// The low half counts the calls in flight, and the high half the resets.
    calls: AtomicU64,
    /// When a call last ended, or the first of those in flight began, in microseconds since `start`.
    progress: AtomicU64,
}

/// A call in flight.
pub struct Watched<'a>(&'a Watchdog, u64);

impl Default for Watchdog {
    fn default() -> Self {
        Watchdog { start: Instant::now(), calls: 0.into(), progress: 0.into() }
    }
}

impl Watchdog {
    pub fn watch(&self) -> Watched<'_> {
        if self.in_flight() == 0 {
            self.note_progress();
        }
        Watched(self, self.calls.fetch_add(1, Relaxed) >> 32)
    }

    fn note_progress(&self) {
        self.progress.store(self.start.elapsed().as_micros() as u64, Relaxed);
    }

    pub fn in_flight(&self) -> u32 {
        self.calls.load(Relaxed) as u32
    }

    /// How long calls have been in flight with none of them ending.
    pub fn silence(&self) -> Duration {
        match self.in_flight() {
            0 => Duration::ZERO,
            _ => self.start.elapsed().saturating_sub(Duration::from_micros(self.progress.load(Relaxed))),
        }
    }

    /// Stops counting the calls now in flight, as they may never end.
    pub fn reset(&self) {
        let _ =
            self.calls.fetch_update(Relaxed, Relaxed, |calls| (calls | u64::from(u32::MAX)).checked_add(1));
    }
}

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        self.0.note_progress();
        let _ =
            self.0.calls.fetch_update(Relaxed, Relaxed, |calls| (calls >> 32 == self.1).then(|| calls - 1));
    }
}
