//! A running total that many threads add to.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foreread_fuse_shim::Call;

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        if amount > 0 {
            self.0.fetch_add(amount, Relaxed);
        }
    }

    pub fn add_time(&self, time: Duration) {
        self.add(time.as_micros() as u64);
    }

    /// Adds the time until the result is dropped. A call that may not wait is answered from memory.
    pub fn time(&self, call: &Call) -> Option<Timer<'_>> {
        call.can_wait.then(|| Timer(self, Instant::now()))
    }

    pub fn total_time(&self) -> Duration {
        Duration::from_micros(self.get())
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub struct Timer<'a>(&'a Counter, Instant);

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.0.add_time(self.1.elapsed());
    }
}
