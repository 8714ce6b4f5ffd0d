//! How fast a stream reads, how long its fetches take, and so how far ahead to plan.

use std::time::Duration;

use crate::store::{MAX_WINDOW_FILE, Owner};
use crate::stream::journal::Journal;
use crate::world::World;
use crate::{Served, disk_cost};

/// The rate is taken over this many opens: several batches, so that their bursts even out.
const RATE_OPENS: usize = 512;
/// Until the first fetch has been timed.
const ASSUMED_LATENCY: f64 = 0.02;
/// Until the first file has been sized.
const ASSUMED_SIZE: u64 = 128 << 10;
/// A loader's workers begin an epoch by reading two batches each, at once. RAM that lies idle is used for that.
const BURST_FILES: u64 = 512;
/// Late fetches stretch the lookahead by this much at most.
const MAX_STRETCH: f64 = 8.0;
/// The share of opens that overtake their prefetch, when the source cannot keep up.
const OUTRUNS_THE_SOURCE: f64 = 0.2;
/// Large files are fetched in parallel chunks, so a few at a time fill the link.
const MAX_BYTES_IN_FLIGHT: u64 = 128 << 20;

#[derive(Default)]
pub struct Pace {
    /// Opens a second.
    pub rate: f64,
    /// In seconds.
    latency: Option<f64>,
    /// Its lowest value, which the plan's own queue has not inflated.
    best_latency: Option<f64>,
    /// Of the files that were opened, for a stream that has fetched none.
    last_size: Option<u64>,
    /// What is added to the lookahead's multiple of 1.
    stretch: f64,
    /// The share of recent opens that waited.
    pub stalls: f64,
    /// The share that waited though the plan had claimed them.
    pub late: f64,
}

/// In samples, each with its companions.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub lookahead: u32,
    /// The longest lookahead that there is room for.
    pub most: u32,
    /// For all claims, those between the slowest reader and the fastest included.
    pub claims: u32,
    /// The lookahead would be longer in a larger cache.
    pub is_cramped: bool,
    pub on_disk: u32,
    pub max_in_flight: u32,
}

/// It ends at zero, since arithmetic on the tiniest numbers is slow.
fn faded(value: f64, factor: f64) -> f64 {
    if value < 1e-9 { 0.0 } else { value * factor }
}

impl Pace {
    pub fn latency(&self) -> f64 {
        self.latency.unwrap_or(ASSUMED_LATENCY)
    }

    pub fn fetched(&mut self, took: Duration) {
        let took = took.as_secs_f64();
        self.latency = Some(self.latency.map_or(took, |mean| mean + (took - mean) / 16.0));
        self.best_latency = Some(self.best_latency.map_or(took, |best| best.min(self.latency())));
    }

    pub fn sized(&mut self, bytes: Option<u64>) {
        self.last_size = bytes.or(self.last_size);
    }

    pub fn opened(&mut self, served: Served, foreseen: bool, could_fetch_more: bool) {
        let is_late = foreseen && served != Served::Hit;
        for (share, counts) in [(&mut self.late, is_late), (&mut self.stalls, served != Served::Hit)] {
            *share = faded(*share, 127.0 / 128.0) + if counts { 1.0 / 128.0 } else { 0.0 };
        }
        self.stretch = if is_late && could_fetch_more {
            (self.stretch + 0.02).min(MAX_STRETCH)
        } else {
            faded(self.stretch, 0.9995)
        };
    }

    pub fn measure(&mut self, journal: &Journal) {
        let recent = &journal.recent;
        let count = recent.len().min(RATE_OPENS);
        if let (Some(first), Some(last)) = (recent.get(recent.len() - count), recent.back()) {
            let rate = (count - 1) as f64 / (last.at - first.at).as_secs_f64().max(1e-3);
            // A pause between epochs must not shorten the lookahead just when the burst comes.
            self.rate = rate.max(self.rate * 0.97);
        }
    }

    pub fn file_size(&self, world: &World, owner: Owner) -> u64 {
        world.store.mean_size(owner).or(self.last_size).unwrap_or(ASSUMED_SIZE).max(1)
    }

    /// `window` is the stream's share of RAM, and `files` how many make a sample.
    pub fn room(&self, world: &World, owner: Owner, window: u64, files: u32) -> Room {
        let size = self.file_size(world, owner);
        let in_window = if size <= MAX_WINDOW_FILE { window / size.max(256) / u64::from(files) } else { 0 };
        let on_disk = world.store.disk_share(owner) / disk_cost(size) / u64::from(files);
        let factor = world.settings.tuning.lookahead_factor * (1.0 + self.stretch);
        let needed = ((factor * self.rate * self.latency()) as u64).max(2);
        // What spills to disk takes the place of files that the next epoch would have found there.
        let most = (in_window * 3 / 4 + on_disk / 4).max(on_disk.min(1));
        let is_cramped = (most as f64) < 2.0 * self.rate * self.best_latency.unwrap_or(0.0) || most == 0;
        // A job that outruns its source gains nothing by that trade, so its plan only keeps the fetches busy.
        let busy = (2 * u64::from(world.fetches.limit())).div_ceil(files.into()).max(in_window * 3 / 4);
        let most = if self.late > OUTRUNS_THE_SOURCE { most.min(busy) } else { most };
        let narrow = |count: u64| count.min(1 << 24) as u32;
        Room {
            lookahead: narrow(needed.max((in_window / 2).min(BURST_FILES)).min(most)),
            most: narrow(most),
            claims: narrow(in_window + on_disk - on_disk / 4),
            is_cramped,
            on_disk: on_disk.min(u32::MAX.into()) as u32,
            max_in_flight: narrow((MAX_BYTES_IN_FLIGHT / size).max(2)),
        }
    }
}
