//! The NAS in motion: requests wait for a slot, readers' first, and their bytes take turns on the link.
//! The shared cache has a link of its own.

use std::collections::VecDeque;
use std::time::Duration;

use foreread_predictor::{Action, Extent, FileId};
use slab::Slab;

use super::{Clock, Timer};
use crate::job::Job;
use crate::{Micros, Setup, micros};

/// The rsize of most NFS mounts. A reader with no read-ahead pays a round trip for each.
pub const READ_SIZE: u64 = 1 << 20;
/// What Linux allows an NFS client by default, about.
const SLOTS_FOR_A_NODE: u32 = 256;

pub struct Request {
    pub node: u32,
    pub file: FileId,
    /// `None` unless it is for a range of the file.
    pub extent: Option<Extent>,
    /// `None` for a reader's own request.
    pub action: Option<Action>,
    /// It brings the file into the cache, rather than checking, listing or parsing it.
    pub is_fetch: bool,
    /// Before the data, which takes one more if there is any.
    pub trips: u64,
    pub bytes: u64,
    /// Workers that wait for it.
    pub waiting: Vec<u32>,
    /// When it was made. As on a real mount, a wait for a slot is part of its time.
    pub started: Micros,
    pub unsent: u64,
    /// Its bytes come from the shared cache.
    pub is_shared: bool,
}

pub struct Wire {
    pub round_trip: Micros,
    /// The simulated nodes' share of the bandwidth.
    pub bytes_per_micro: f64,
    busy_until: f64,
}

pub struct Link {
    pub requests: Slab<Request>,
    pub nas: Wire,
    pub shared: Wire,
    free_slots: u32,
    demands: VecDeque<u32>,
    prefetches: VecDeque<u32>,
}

impl Link {
    pub fn new(setup: &Setup, job: &Job) -> Link {
        let Setup { nas, shared_cache, .. } = setup;
        let share = f64::from(job.nodes) / f64::from(job.all_nodes);
        let slots = nas
            .concurrency
            .map_or(SLOTS_FOR_A_NODE * job.nodes, |all| (f64::from(all) * share).round() as u32);
        let wire = |round_trip: Duration, bandwidth: u64| Wire {
            round_trip: micros(round_trip),
            bytes_per_micro: bandwidth as f64 * share / 1e6,
            busy_until: 0.0,
        };
        Link {
            requests: Slab::new(),
            nas: wire(nas.round_trip, nas.bandwidth),
            shared: wire(shared_cache.round_trip, shared_cache.bandwidth_for(job.all_nodes)),
            free_slots: slots.max(1),
            demands: VecDeque::new(),
            prefetches: VecDeque::new(),
        }
    }

    pub fn submit(&mut self, clock: &mut Clock, request: Request) -> u32 {
        let queue = if request.action.is_none() { &mut self.demands } else { &mut self.prefetches };
        let id = self.requests.insert(request) as u32;
        queue.push_back(id);
        self.fill_slots(clock);
        id
    }

    fn fill_slots(&mut self, clock: &mut Clock) {
        while self.free_slots > 0
            && let Some(id) = self.demands.pop_front().or_else(|| self.prefetches.pop_front())
        {
            self.free_slots -= 1;
            let request = &self.requests[id as usize];
            clock.after(request.trips.saturating_mul(self.nas.round_trip), Timer::Opened { request: id });
        }
    }

    /// Queues the next part of the request's data. A large file goes in parts, so that others get a turn.
    pub fn send_chunk(&mut self, clock: &mut Clock, id: u32) {
        let request = &mut self.requests[id as usize];
        let chunk = request.unsent.min((request.bytes / 64).max(READ_SIZE));
        request.unsent -= chunk;
        let wire = if request.is_shared { &mut self.shared } else { &mut self.nas };
        wire.busy_until = wire.busy_until.max(clock.now as f64) + chunk as f64 / wire.bytes_per_micro;
        let sent = (wire.busy_until as Micros).saturating_sub(clock.now);
        match request.unsent {
            0 => clock.after(sent.saturating_add(wire.round_trip), Timer::Received { request: id }),
            _ => clock.after(sent, Timer::ChunkSent { request: id }),
        }
    }

    pub fn finish(&mut self, clock: &mut Clock, id: u32) -> Request {
        self.free_slots += 1;
        self.fill_slots(clock);
        self.requests.remove(id as usize)
    }
}
