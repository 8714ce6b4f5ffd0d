//! The mount's running totals.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use foreread_host::counter::Counter;
use foreread_shared_cache::SharedCounters;

use crate::steer::Totals;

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
    pub source_bytes_written: Counter,
    pub cache_bytes_written: Counter,
    pub evictions: Counter,
    pub cache_faults: Counter,
    pub trace_events_dropped: Counter,
    pub shared: Arc<SharedCounters>,
    /// Whether the latest open came with no pid.
    pub pids_hidden: AtomicBool,
}

impl Default for Counters {
    #[rustfmt::skip]
    fn default() -> Self {
        let counter = Counter::exported;
        let for_status = Counter::for_status;
        Counters {
            opens: counter("opens", "Files opened for reading."),
            hits: counter("hits", "Opens that found the file in the cache."),
            late: counter("late_opens", "Opens that joined a fetch in flight."),
            passthrough_opens: counter("passthrough_opens", "Opens whose reads the kernel served."),
            stalled: counter("stalled_microseconds", "Time that readers waited for the source."),
            write_wait: for_status(),
            metadata_wait: for_status(),
            open_lookup_wait: for_status(),
            throttled: counter("throttled_microseconds", "Time that traffic waited for a limit."),
            source_operations: counter("source_operations", "Operations on the source."),
            source_errors: counter("source_errors", "Operations on the source that failed."),
            source_bytes_read: counter("source_read_bytes", "Bytes read from the source."),
            source_bytes_written: counter("source_written_bytes", "Bytes written to the source."),
            cache_bytes_written: counter("cache_written_bytes", "Bytes written to the cache disk."),
            evictions: counter("evictions", "Files evicted."),
            cache_faults: counter("cache_faults", "Cached copies found damaged or missing, and failed fills."),
            trace_events_dropped: counter("trace_dropped_events", "Events missing from the trace."),
            shared: Arc::default(),
            pids_hidden: false.into(),
        }
    }
}

impl Counters {
    pub fn totals(&self) -> Totals {
        Totals {
            opens: self.opens.get(),
            hits: self.hits.get(),
            late: self.late.get(),
            passthrough_opens: self.passthrough_opens.get(),
            stalled: Duration::from_micros(self.stalled.get()),
            write_wait: Duration::from_micros(self.write_wait.get()),
            metadata_wait: Duration::from_micros(
                self.metadata_wait.get().saturating_sub(self.open_lookup_wait.get()),
            ),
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
