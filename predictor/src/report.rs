//! What the predictor says about itself, and what it keeps between runs.

use std::time::Duration;

use crate::{FileId, Time, UserId};

/// Why a job still waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bottleneck {
    OrderUnknown,
    /// The plan is right and fetches run flat out, but the source delivers less than the job reads.
    Bandwidth,
    CacheTooSmall,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EpochReport {
    /// Counted from 1, as this mount saw them.
    pub number: u32,
    pub elapsed: Duration,
    /// Of a stream that reads records, its samples.
    pub opens: u64,
    pub hits: u64,
    pub predicted: u64,
    /// Summed over readers.
    pub stalled: Duration,
}

/// One dataset that one job is reading.
#[derive(Clone, Debug, PartialEq)]
pub struct StreamReport {
    pub id: u64,
    pub user: UserId,
    /// The deepest directory that holds the whole dataset.
    pub root: FileId,
    /// What was recognised, what is being searched, or why nothing fits and what the user can do.
    pub sentence: String,
    /// When the present order was first trusted. `None` while the order is unknown.
    pub locked_at: Option<Time>,
    /// How many opens the stream had made by then, a scan that came before aside.
    pub locked_after_opens: Option<u64>,
    /// Its samples are ranges inside files, and the counts here are of those.
    pub reads_records: bool,
    pub files: u64,
    pub epoch: EpochReport,
    /// Of this epoch, from 0 to 1.
    pub progress: Option<f64>,
    /// Files and ranges held or in flight ahead of the readers.
    pub lookahead: u32,
    pub bottleneck: Option<Bottleneck>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlanReport {
    pub streams: Vec<StreamReport>,
    /// Remarks that belong to no stream, such as a file that was passed over as a manifest.
    pub notes: Vec<String>,
    pub disk_bytes: u64,
    pub memory_bytes: u64,
    pub pinned_bytes: u64,
    pub fetches_in_flight: u32,
    pub prefetched: u64,
    /// Prefetched, and evicted unread.
    pub wasted: u64,
    /// Samples that were read as ranges since the engine began, and those of them that no read waited for.
    pub records: u64,
    pub record_hits: u64,
}

/// An order or a seed worth keeping for a later run. `value` begins with its format version, and holds no
/// [`FileId`]. A record replaces an earlier one with the same key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Learned {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}
