//! The mount's running totals.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::steer::Totals;

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn add_time(&self, time: Duration) {
        self.add(time.as_micros() as u64);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub struct Counters {
    pub opens: Counter,
    pub hits: Counter,
    pub late: Counter,
    pub passthrough_opens: Counter,
    pub stalled: Counter,
    pub throttled: Counter,
    pub source_operations: Counter,
    pub source_errors: Counter,
    pub source_bytes_read: Counter,
    pub source_bytes_written: Counter,
    pub cache_bytes_written: Counter,
    pub evictions: Counter,
    pub cache_faults: Counter,
    pub trace_events_dropped: Counter,
    /// Whether the latest open came with no pid.
    pub pids_hidden: AtomicBool,
}

impl Counters {
    pub fn totals(&self) -> Totals {
        Totals {
            opens: self.opens.get(),
            hits: self.hits.get(),
            late: self.late.get(),
            passthrough_opens: self.passthrough_opens.get(),
            stalled: Duration::from_micros(self.stalled.get()),
            throttled: Duration::from_micros(self.throttled.get()),
            source_operations: self.source_operations.get(),
            source_errors: self.source_errors.get(),
            source_bytes_read: self.source_bytes_read.get(),
            source_bytes_written: self.source_bytes_written.get(),
            cache_bytes_written: self.cache_bytes_written.get(),
            evictions: self.evictions.get(),
            cache_faults: self.cache_faults.get(),
            trace_events_dropped: self.trace_events_dropped.get(),
        }
    }
}
