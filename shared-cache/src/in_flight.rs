//! Bounds the bytes that are on their way to and from Valkey. It holds those in the same memory as its entries, and
//! would evict to make room for them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::capacity::{Capacity, Limit};

/// For each direction. This much carries 4 GB/s over a round trip of 1 ms.
const MAX_BYTES: u32 = 4 << 20;
/// Each direction gets one part in this many of a node's share of Valkey's headroom.
const SHARE_PER_DIRECTION: u64 = 4;

#[derive(Clone, Copy)]
pub enum Direction {
    Read,
    Write,
}

pub struct InFlight {
    /// By direction.
    permits: [Semaphore; 2],
    limit: AtomicU64,
}

impl Default for InFlight {
    fn default() -> Self {
        InFlight {
            permits: [(); 2].map(|()| Semaphore::new(MAX_BYTES as usize)),
            limit: AtomicU64::new(MAX_BYTES.into()),
        }
    }
}

impl InFlight {
    pub fn fit_to(&self, capacity: &Capacity) {
        let limit = match capacity.limit {
            Limit::Unknown => u64::MAX,
            Limit::Set | Limit::Assumed => capacity.headroom_share / SHARE_PER_DIRECTION,
        };
        self.limit.store(limit.clamp(1, MAX_BYTES.into()), Relaxed);
    }

    /// The bytes are in flight until the result is dropped. More than the limit go alone.
    pub async fn admit(&self, direction: Direction, bytes: usize) -> Option<SemaphorePermit<'_>> {
        let share = (bytes as u64).saturating_mul(MAX_BYTES.into()) / self.limit.load(Relaxed);
        self.permits[direction as usize].acquire_many(share.min(MAX_BYTES.into()) as u32).await.ok()
    }

    /// Waits until nothing is in flight, and keeps it so until the result is dropped.
    pub async fn pause(&self) -> [Option<SemaphorePermit<'_>>; 2] {
        tokio::join!(self.admit(Direction::Read, usize::MAX), self.admit(Direction::Write, usize::MAX)).into()
    }
}
