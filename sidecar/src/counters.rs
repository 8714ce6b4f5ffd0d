//! The mount's running totals. Each is recorded where it happens, for `status` and for Prometheus alike.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foreread_fuse_shim::Call;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use crate::steer::Totals;

pub static RECORDER: LazyLock<PrometheusRecorder> =
    LazyLock::new(|| PrometheusBuilder::new().build_recorder());

/// A `metrics` counter cannot be read back, so the total is kept beside it.
pub struct Counter(AtomicU64, metrics::Counter);

/// The counter that Prometheus knows as `foreread_NAME_total`.
pub fn exported(name: &str, help: &'static str) -> metrics::Counter {
    let name = format!("foreread_{name}_total");
    metrics::with_local_recorder(&*RECORDER, || {
        metrics::describe_counter!(name.clone(), help);
        metrics::counter!(name)
    })
}

impl Counter {
    pub fn add(&self, amount: u64) {
        if amount > 0 {
            self.0.fetch_add(amount, Relaxed);
            self.1.increment(amount);
        }
    }

    pub fn add_time(&self, time: Duration) {
        self.add(time.as_micros() as u64);
    }

    /// Adds the time until the result is dropped. A call that may not wait is answered from memory.
    pub fn time(&self, call: &Call) -> Option<Timer<'_>> {
        call.can_wait.then(|| Timer(self, Instant::now()))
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
    pub shared: SharedCounters,
    /// Whether the latest open came with no pid.
    pub pids_hidden: AtomicBool,
}

/// Of the shared cache, in chunks unless they say bytes.
pub struct SharedCounters {
    pub hits: Counter,
    pub misses: Counter,
    pub bytes_read: Counter,
    pub bytes_written: Counter,
    pub dropped: Counter,
    pub rejected: Counter,
    pub errors: Counter,
}

impl Default for Counters {
    #[rustfmt::skip]
    fn default() -> Self {
        let counter = |name, help| Counter(0.into(), exported(name, help));
        let for_status = || Counter(0.into(), metrics::Counter::noop());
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
            shared: SharedCounters {
                hits: counter("shared_cache_hits", "Chunks that came from the shared cache."),
                misses: counter("shared_cache_misses", "Chunks that the shared cache did not give."),
                bytes_read: counter("shared_cache_read_bytes", "Bytes read from the shared cache."),
                bytes_written: counter("shared_cache_written_bytes", "Bytes stored in the shared cache."),
                dropped: counter("shared_cache_dropped", "Chunks that there was room for, but were not stored."),
                rejected: counter("shared_cache_rejected", "Values that failed their check."),
                errors: counter("shared_cache_errors", "Commands to the shared cache that failed."),
            },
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
