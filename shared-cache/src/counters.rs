//! The shared cache's running totals.

use foreread_host::counter::Counter;

/// In chunks unless they say bytes.
#[derive(Default)]
pub struct SharedCounters {
    pub hits: Counter,
    pub misses: Counter,
    pub bytes_read: Counter,
    pub bytes_written: Counter,
    pub dropped: Counter,
    pub rejected: Counter,
    pub errors: Counter,
}
