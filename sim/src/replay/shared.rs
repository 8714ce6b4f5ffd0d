//! The shared cache in motion: it keeps the files that are offered first, by any node, until it is full.

use fixedbitset::FixedBitSet;
use foreread_predictor::FileId;
use foreread_proto::valkey_sizing;

use super::{Replay, Timer};
use crate::SharedCache;
use crate::job::Job;
use crate::nas::TRIPS_FOR_A_FILE;

pub struct Content {
    held: FixedBitSet,
    free: u64,
    /// How many files the simulated nodes have offered, and how many of `Job::read_elsewhere` the others have.
    offered_here: usize,
    offered_elsewhere: usize,
}

impl Content {
    pub fn new(cache: &SharedCache, job: &Job) -> Content {
        let held = FixedBitSet::with_capacity(job.sizes.len());
        Content { held, free: cache.room_for(job), offered_here: 0, offered_elsewhere: 0 }
    }

    /// A simulated node has read the file from the NAS. The nodes that it stands for have read as many each.
    pub fn offer(&mut self, job: &Job, file: FileId) {
        self.keep(job, file);
        self.offered_here += 1;
        let due = self.offered_here * (job.all_nodes - job.nodes) as usize / job.nodes as usize;
        let due = due.min(job.read_elsewhere.len());
        job.read_elsewhere[self.offered_elsewhere..due].iter().for_each(|&file| self.keep(job, file));
        self.offered_elsewhere = due;
    }

    fn keep(&mut self, job: &Job, file: FileId) {
        if let Some(free) = self.free.checked_sub(valkey_sizing::cost(job.size(file)))
            && !self.held.put(file.index())
        {
            self.free = free;
        }
    }
}

impl Replay<'_> {
    /// Whether a file is opened on the NAS only once the shared cache has been found to lack it.
    pub(super) fn opens_late(&self) -> bool {
        self.is_frozen && self.shared.is_some()
    }

    /// Brings a fetch's bytes: from the shared cache if it has them, or else from the NAS.
    pub(super) fn transfer(&mut self, id: u32) {
        let trips = if self.opens_late() { TRIPS_FOR_A_FILE - 1 } else { 0 };
        let request = &mut self.link.requests[id as usize];
        request.is_shared =
            self.shared.as_ref().is_some_and(|shared| shared.held.contains(request.file.index()));
        if request.is_shared || self.shared.is_none() {
            return self.link.send_chunk(&mut self.clock, id);
        }
        request.trips += trips;
        let delay =
            self.link.shared.round_trip.saturating_add(trips.saturating_mul(self.link.nas.round_trip));
        self.clock.after(delay, Timer::ChunkSent { request: id });
    }
}
