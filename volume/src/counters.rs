//! The mount's running totals.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use foreread_host::counter::Counter;
use foreread_proto::control::Totals;
use foreread_shared_cache::SharedCounters;

#[derive(Default)]
pub struct Counters {
    pub opens: Counter,
    pub hits: Counter,
    pub late: Counter,
    pub passthrough_opens: Counter,
    pub stalled: Counter,
    pub write_wait: Counter,
    pub metadata_wait: Counter,
    /// The part of `metadata_wait` that led to opens, and so is in `stalled` too.
    pub open_lookup_wait: Counter,
    pub throttled: Counter,
    pub source_operations: Counter,
    pub source_errors: Counter,
    pub source_bytes_read: Counter,
    pub source_bytes_fetched: Counter,
    pub source_bytes_written: Counter,
    pub cache_bytes_written: Counter,
    pub evictions: Counter,
    pub cache_faults: Counter,
    pub trace_events_dropped: Counter,
    pub shared: Arc<SharedCounters>,
    /// Whether the latest open came with no pid.
    pub pids_hidden: AtomicBool,
}

impl Counters {
    /// Without the lookups that led to opens.
    pub fn metadata_wait_alone(&self) -> Duration {
        self.metadata_wait.total_time().saturating_sub(self.open_lookup_wait.total_time())
    }

    pub fn totals(&self) -> Totals {
        Totals {
            opens: self.opens.get(),
            hits: self.hits.get(),
            late: self.late.get(),
            passthrough_opens: self.passthrough_opens.get(),
            stalled_seconds: self.stalled.total_time().as_secs_f64(),
            throttled_seconds: self.throttled.total_time().as_secs_f64(),
            source_operations: self.source_operations.get(),
            source_errors: self.source_errors.get(),
            source_bytes_read: self.source_bytes_read.get(),
            source_bytes_fetched: self.source_bytes_fetched.get(),
            source_bytes_written: self.source_bytes_written.get(),
            cache_bytes_written: self.cache_bytes_written.get(),
            evictions: self.evictions.get(),
            cache_faults: self.cache_faults.get(),
            trace_events_dropped: self.trace_events_dropped.get(),
        }
    }
}
