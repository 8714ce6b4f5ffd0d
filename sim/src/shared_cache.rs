//! The cache that all nodes share: Valkey, between each node's own cache and the NAS.

use std::time::Duration;

use fixedbitset::FixedBitSet;
use foreread_proto::units::{format_duration, format_rate};
use foreread_proto::valkey_sizing;

use crate::Job;

/// Ten-gigabit Ethernet, with a shard on each node.
const BANDWIDTH_FOR_A_NODE: u64 = 1_250_000_000;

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

    pub(crate) fn room_for(&self, job: &Job) -> u64 {
        self.bytes - valkey_sizing::headroom(self.bytes, job.all_nodes.into())
    }

    /// The least size that holds every file that the job reads.
    pub(crate) fn size_for(job: &Job) -> u64 {
        let mut seen = FixedBitSet::with_capacity(job.sizes.len());
        let files = job.opens.iter().map(|open| open.file).chain(job.read_elsewhere.iter().copied());
        let costs =
            files.filter(|file| !seen.put(file.index())).map(|file| valkey_sizing::cost(job.size(file)));
        valkey_sizing::max_bytes_for(costs.fold(0, u64::saturating_add), job.all_nodes.into())
    }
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
