//! Lets a server end without losing a request, so that the next one finds them all in the kernel's queue.
//!
//! Nothing can call back a thread that is blocked in reading the device. So each stops after its next request,
//! and whoever asked for the drain keeps requests coming.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

const LOOK_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct Drain {
    is_draining: AtomicBool,
    stopped_readers: AtomicUsize,
    /// Each request that waits on another thread has a clone.
    unanswered: Arc<()>,
}

/// Hold it while a thread deals with a request that it has read.
pub(crate) struct Reading<'a>(&'a Drain);

impl Drain {
    pub fn reading(&self) -> Reading<'_> {
        Reading(self)
    }

    /// Hold it until the request is answered.
    pub fn unanswered(&self) -> Arc<()> {
        self.unanswered.clone()
    }

    /// Returns whether all `readers` have stopped, and every request has its answer.
    pub fn run(&self, readers: usize, limit: Duration) -> bool {
        self.is_draining.store(true, SeqCst);
        let deadline = Instant::now() + limit;
        while self.stopped_readers.load(SeqCst) < readers || Arc::strong_count(&self.unanswered) > 1 {
            if Instant::now() > deadline {
                return false;
            }
            std::thread::sleep(LOOK_INTERVAL);
        }
        true
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        if self.0.is_draining.load(SeqCst) {
            self.0.stopped_readers.fetch_add(1, SeqCst);
            loop {
                std::thread::park();
            }
        }
    }
}
