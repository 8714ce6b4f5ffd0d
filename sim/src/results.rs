//! What a replay measured. The field names are those of `--json`.

use serde::Serialize;

use crate::Policy;

/// One policy with one cache size. Bytes and counts are those of one node, on average.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Run {
    pub policy: Policy,
    pub cache_bytes: u64,
    pub nodes: u32,
    /// The size of the cache that all nodes share, or 0 with none.
    pub shared_cache_bytes: u64,
    pub frozen: bool,
    /// Opens before training, such as a scan of the labels.
    pub setup: Option<Epoch>,
    pub epochs: Vec<Epoch>,
    /// What the predictor made of each dataset, on the first node. Empty for a baseline.
    pub streams: Vec<Stream>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Epoch {
    pub start_seconds: f64,
    pub seconds: f64,
    /// The share of the time that the accelerator works.
    pub busy: f64,
    pub opens: u64,
    /// The share of opens that found the whole file held.
    pub hit_rate: f64,
    /// Opens that joined a prefetch in flight.
    pub late_prefetches: u64,
    /// Files that were prefetched, and evicted unread.
    pub wasted_prefetches: u64,
    /// Summed over readers.
    pub stalled_seconds: f64,
    pub nas_bytes: u64,
    /// The share of the NAS's bandwidth in use, by all nodes.
    pub nas_busy: f64,
    /// Lookups, opens, reads, checks and listings.
    pub nas_calls: u64,
    /// Read from the shared cache.
    pub shared_bytes: u64,
    pub ssd_bytes: u64,
    /// Core time spent on seed searches.
    pub search_seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Stream {
    /// The dataset's directory.
    pub root: String,
    /// What `foreread status` said when the stream was last read.
    pub sentence: String,
    /// When an order was first trusted, and how many opens the stream had made by then.
    pub locked_at_seconds: Option<f64>,
    pub locked_after_opens: Option<u64>,
    /// The sentence near the end of each epoch of the replay, or more often if asked, with its time.
    pub history: Vec<(f64, String)>,
}

impl Run {
    pub fn seconds(&self) -> f64 {
        self.epochs.iter().map(|epoch| epoch.seconds).sum()
    }
}
