//! The cache that all nodes share: Valkey, between each node's own cache and the NAS.

use std::time::Duration;

use fixedbitset::FixedBitSet;
use foreread_proto::units::{format_duration, format_rate};

use crate::Job;

/// Ten-gigabit Ethernet, with a shard on each node.
const BANDWIDTH_FOR_A_NODE: u64 = 1_250_000_000;
/// Mounts offer nothing more once this share of `maxmemory` is used.
const FILL: f64 = 0.97;
/// A file is stored in chunks of at most this size.
const CHUNK: u64 = 1 << 20;
/// A smaller chunk is always one value.
const MIN_SPLIT: u64 = 32 << 10;
/// About what a value's header, its key and Valkey's own entry take.
const OVERHEAD: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedCache {
    /// Valkey's `maxmemory`, over all shards. With 0 there is no shared cache.
    pub bytes: u64,
    pub round_trip: Duration,
    /// Bytes a second, over all nodes. `None`: 10 Gbit/s for each node.
    pub bandwidth: Option<u64>,
}

impl Default for SharedCache {
    fn default() -> Self {
        SharedCache { bytes: 0, round_trip: Duration::from_micros(500), bandwidth: None }
    }
}

impl SharedCache {
    pub(crate) fn bandwidth_for(&self, nodes: u32) -> u64 {
        self.bandwidth.unwrap_or(BANDWIDTH_FOR_A_NODE * u64::from(nodes))
    }

    pub(crate) fn room(&self) -> u64 {
        (self.bytes as f64 * FILL) as u64
    }

    /// The least size that holds every file that the job reads.
    pub(crate) fn size_for(job: &Job) -> u64 {
        let mut seen = FixedBitSet::with_capacity(job.sizes.len());
        let files = job.opens.iter().map(|open| open.file).chain(job.read_elsewhere.iter().copied());
        let costs =
            files.filter(|file| !seen.put(file.index())).map(|file| SharedCache::cost(job.size(file)));
        (costs.fold(0, u64::saturating_add) as f64 / FILL + 1.0).ceil() as u64
    }

    /// The memory that a file takes.
    pub(crate) fn cost(bytes: u64) -> u64 {
        let rest = bytes % CHUNK;
        (bytes / CHUNK).saturating_mul(allocated(CHUNK)).saturating_add(if rest > 0 {
            allocated(rest)
        } else {
            0
        })
    }
}

/// jemalloc has four sizes in each doubling. A mount fills one of them exactly, and stores the rest as a second value.
fn allocated(chunk: u64) -> u64 {
    let rounded = |bytes: u64| bytes.next_multiple_of(bytes.next_power_of_two() / 8);
    let bytes = chunk + OVERHEAD;
    if bytes < MIN_SPLIT {
        return rounded(bytes);
    }
    let rest = bytes % (1 << (bytes.ilog2() - 2));
    bytes - rest + rounded(rest + OVERHEAD)
}

impl std::fmt::Display for SharedCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} a round trip, {}",
            format_duration(self.round_trip),
            format_rate(self.bandwidth_for(1))
        )?;
        if self.bandwidth.is_none() { write!(f, " for each node") } else { Ok(()) }
    }
}
