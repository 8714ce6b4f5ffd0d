//! The shared cache's running totals.

use foreread_host::counter::Counter;

/// In chunks unless they say bytes.
pub struct SharedCounters {
    pub hits: Counter,
    pub misses: Counter,
    pub bytes_read: Counter,
    pub bytes_written: Counter,
    pub dropped: Counter,
    pub rejected: Counter,
    pub errors: Counter,
}

impl Default for SharedCounters {
    fn default() -> Self {
        let counter = Counter::exported;
        SharedCounters {
            hits: counter("shared_cache_hits", "Chunks that came from the shared cache."),
            misses: counter("shared_cache_misses", "Chunks that the shared cache did not give."),
            bytes_read: counter("shared_cache_read_bytes", "Bytes read from the shared cache."),
            bytes_written: counter("shared_cache_written_bytes", "Bytes stored in the shared cache."),
            dropped: counter("shared_cache_dropped", "Chunks that there was room for, but were not stored."),
            rejected: counter("shared_cache_rejected", "Values that failed their check."),
            errors: counter("shared_cache_errors", "Commands to the shared cache that failed."),
        }
    }
}
