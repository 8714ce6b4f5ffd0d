//! A stream: one user's reading of one dataset.
//!
//! Each open is offered to the passes. Those that none explains are evidence, from which `recognise` makes new
//! passes. `plan` turns the passes into fetches, or warms the dataset while there are none.

mod companions;
mod dataset;
mod hunt;
mod journal;
mod onsets;
mod pace;
mod passes;
mod plan;
mod recognise;
mod sentence;
mod warm;

use std::sync::Arc;
use std::time::Duration;

use self::companions::Companions;
use self::dataset::Dataset;
use self::hunt::Hunt;
use self::journal::{Journal, Tick};
use self::onsets::Onsets;
use self::pace::{Pace, Room};
use self::passes::Passes;
use self::recognise::Memory;
use self::warm::Warm;
use crate::store::{Owner, Store};
use crate::track::Sequence;
use crate::world::World;
use crate::{FileId, Served, Time, UserId};

/// Until it has this many samples or an order, a stream may still turn out to span more directories.
const YOUNG_SAMPLES: u64 = 64;
/// The plan's sizes are worked out again after this many opens, or this long.
const REVIEW_OPENS: Tick = 16;
const REVIEW_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Open {
    pub file: FileId,
    pub thread: u32,
    pub served: Served,
    pub waited: Duration,
}

/// How surely a file is one of a stream's samples.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Affinity {
    Nearby,
    Listed,
    Expected,
}

/// When the present kind of order was first trusted, and how many opens that took.
#[derive(Clone, Copy)]
struct Lock {
    at: Time,
    opens: u64,
    is_scan: bool,
}

pub struct Stream {
    pub id: u64,
    pub owner: Owner,
    pub user: UserId,
    pub last_active: Time,
    /// It is idle, and claims nothing.
    pub parked: bool,
    pub in_flight: u32,
    dataset: Dataset,
    journal: Journal,
    onsets: Onsets,
    passes: Passes,
    hunt: Hunt,
    memory: Memory,
    companions: Companions,
    warm: Option<Warm>,
    pace: Pace,
    room: Room,
    /// When the plan was last sized. `None` once something has changed.
    reviewed: Option<(Time, Tick)>,
    /// The plan has nothing more to give before this tick, unless something changes.
    rests_until: Tick,
    /// The same for checks alone.
    checks_rest_until: Tick,
    /// How far ahead held files are checked against the source. `None` where checks would run out too soon.
    check_horizon: Option<u32>,
    locked: Option<Lock>,
}

impl Stream {
    pub fn new(id: u64, owner: Owner, user: UserId, file: FileId, world: &mut World) -> Stream {
        world.store.open_account(owner);
        Stream {
            id,
            owner,
            user,
            last_active: world.now,
            parked: false,
            in_flight: 0,
            dataset: Dataset::new(&world.tree, file),
            journal: Journal::default(),
            onsets: Onsets::default(),
            passes: Passes::default(),
            hunt: Hunt::default(),
            memory: Memory::default(),
            companions: Companions::default(),
            warm: None,
            pace: Pace::default(),
            room: Room::default(),
            reviewed: None,
            rests_until: 0,
            checks_rest_until: 0,
            check_horizon: None,
            locked: None,
        }
    }

    pub fn root(&self) -> FileId {
        self.dataset.root
    }

    pub fn samples(&self) -> u64 {
        self.journal.tick()
    }

    pub fn follows_order(&self) -> bool {
        self.passes.is_planning()
    }

    pub fn is_young(&self) -> bool {
        self.samples() < YOUNG_SAMPLES && self.passes.all.is_empty()
    }

    pub fn knows(&self, thread: u32) -> bool {
        self.journal.knows(thread)
    }

    pub fn is_alike(&self, world: &World, file: FileId) -> bool {
        self.dataset.is_alike(&world.tree, file)
    }

    pub fn affinity(&self, world: &World, file: FileId) -> Option<Affinity> {
        if self.passes.expects(file) {
            Some(Affinity::Expected)
        } else if self.dataset.lists.iter().any(|list| list.files.contains(file)) {
            Some(Affinity::Listed)
        } else {
            // A file that a settled stream's lists lack is of another dataset, such as a validation split.
            let is_open_ended = self.is_young() || self.dataset.lists.is_empty();
            let is_nearby = is_open_ended && world.is_within(file, self.root()) && self.is_alike(world, file);
            is_nearby.then_some(Affinity::Nearby)
        }
    }

    /// Whether a file from outside the root is one of the dataset's all the same.
    pub fn may_span(&self, world: &World, open: &Open) -> bool {
        (self.is_young() && !self.parked && self.knows(open.thread))
            && self.is_alike(world, open.file)
            && self.dataset.is_within_reach(world, open.file)
    }

    fn touch(&mut self, now: Time) {
        if std::mem::take(&mut self.parked) {
            self.reviewed = None;
        }
        self.last_active = now;
    }

    /// Takes the open if it is a sample's second, or that of its companion.
    pub fn open_again(&mut self, world: &mut World, open: &Open, affinity: Option<Affinity>) -> bool {
        let (is_expected, is_listed) =
            (affinity == Some(Affinity::Expected), affinity >= Some(Affinity::Listed));
        // In a scan of `a_left.png`, `a_right.png`, `b_left.png`, every file is a sample.
        let mut is_companion =
            |sample| !is_expected && self.companions.recognise(&world.tree, sample, open.file, is_listed);
        if !self.journal.in_hand(open.thread).any(|sample| sample == open.file || is_companion(sample)) {
            return false;
        }
        self.companions.opened(open.file, &mut world.store);
        self.journal.add_stall(open.waited);
        self.touch(world.now);
        true
    }

    pub fn open(&mut self, world: &mut World, open: &Open) {
        self.touch(world.now);
        self.dataset.widen(world, open.file);
        self.companions.sample_opened();
        let verdict = self.passes.open(open, self.journal.tick(), &mut world.store);
        if let Some(soon) = verdict.soon {
            world.preload(soon);
            self.journal.epoch.preload(soon);
        }
        let seen = self.journal.record(*open, world.now, verdict.owned, verdict.foreseen);
        self.journal.add_stall(open.waited);
        self.onsets.record(&seen);
        let could_fetch_more = self.in_flight < self.room.max_in_flight.min(world.fetches.limit() / 2);
        self.pace.opened(open.served, verdict.foreseen, could_fetch_more);
        if !world.store.has_placed(self.owner) {
            self.pace.sized(world.tree.size(open.file));
        }
        if !verdict.foreseen {
            self.rests_until = 0;
        }
        self.warm_for(open.file, world);
        self.recognise(world, &verdict);
    }

    pub fn close(&mut self, world: &World, file: FileId, waited: Duration) {
        self.last_active = world.now;
        if !waited.is_zero() {
            self.journal.add_stall(waited);
            self.onsets.closed(file, waited);
        }
    }

    /// Takes over the opens of another young stream.
    pub fn absorb(&mut self, part: &Stream) {
        let mut all: Vec<_> = self.journal.recent.iter().chain(&part.journal.recent).copied().collect();
        all.sort_by_key(|seen| seen.at);
        (self.journal, self.onsets) = Default::default();
        for seen in all {
            self.onsets.record(&self.journal.record(seen.open, seen.at, false, false));
        }
        self.hunt.cancel();
    }

    /// A reader listed `dir`, so it may be about to make a new list.
    pub fn saw_listed(&mut self, world: &World, dir: FileId) {
        self.dataset.is_stale |= world.is_within(dir, self.root());
    }

    pub fn saw_manifest(&mut self) {
        self.dataset.is_stale = true;
    }

    pub fn needs_review(&self, now: Time) -> bool {
        let is_old = |(at, tick): (Time, Tick)| {
            now >= at + REVIEW_EVERY || self.samples() >= tick + (tick / 8).clamp(1, REVIEW_OPENS)
        };
        !self.parked && self.reviewed.is_none_or(is_old)
    }

    pub fn park(&mut self, world: &mut World) {
        self.parked = true;
        self.hunt.cancel();
        self.release_claims(&mut world.store);
    }

    pub fn release_claims(&mut self, store: &mut Store) {
        self.passes.all.iter_mut().for_each(|followed| followed.pass.release_all(store));
        self.companions.release_all(store);
        self.stop_warming(store);
    }

    fn stop_warming(&mut self, store: &mut Store) {
        if let Some(warm) = self.warm.take() {
            warm.release_all(store);
        }
    }

    fn is_warming(&self, list: &Arc<Sequence>) -> bool {
        self.warm.as_ref().is_some_and(|warm| Arc::ptr_eq(&warm.list, list) && warm.root == self.root())
    }
}
