//! A stream's part of the plan: what to fetch and check next, and how much searching is worth while.

use std::sync::Arc;
use std::time::Duration;

use super::Stream;
use super::warm::{SWEEPS_IN_A_TTL, Warm};
use crate::store::Policy;
use crate::track::{Source, State};
use crate::world::World;
use crate::{Action, FileId, Outcome, Task, disk_cost};

/// A scan or a replay may be a chance likeness, so it plans this many files for each that it has explained.
const RAMP: u64 = 8;
/// Files warmed for each open: of a dataset that fits, and of one that does not.
const WARM_FITTING: u32 = 256;
const WARM_ROTATING: u32 = 2;
/// Before this many opens, the reader may only be looking at a few files.
const SAMPLES_TO_WARM: u64 = 8;
/// While a search may yet succeed, rotation waits for this many opens of an epoch.
const SEARCH_FIRST_OPENS: u64 = 1024;
/// Without an order, held files are kept fresh only if that takes at most this many checks for each open.
const MAX_CHECKS_FOR_AN_OPEN: f64 = 8.0;
/// A stage of a search this cheap is always worth running.
const TRIFLING: Duration = Duration::from_millis(50);
/// The plan is topped up once this part of its lookahead is used: in a batch, that takes far less time.
const TOP_UP_PARTS: u32 = 32;
/// Past the files of one top-up.
const PRELOAD_CLAIMS: u32 = 20;
/// After this many epochs with no order found, a job is taken to have none.
const HOPELESS_EPOCHS: u32 = 3;

fn ttl_seconds(world: &World) -> f64 {
    world.settings.metadata_ttl.map_or(f64::INFINITY, |ttl| ttl.as_secs_f64())
}

impl Stream {
    fn files_in_a_sample(&self) -> u32 {
        1 + self.companions.count()
    }

    /// The room that the whole dataset would take on disk.
    pub fn dataset_cost(&self, world: &World) -> Option<u64> {
        let files = u64::from(self.dataset.len()?) * u64::from(self.files_in_a_sample());
        Some(files.saturating_mul(disk_cost(self.pace.file_size(world, self.owner))))
    }

    pub(super) fn fits(&self) -> bool {
        self.dataset.len().is_some_and(|len| len <= self.room.on_disk)
    }

    /// Sizes the plan. `window` is the stream's share of RAM.
    pub fn review(&mut self, world: &mut World, window: u64) {
        if self.dataset.is_ready(world, self.user) {
            self.build_lists(world);
            self.try_known(world);
        }
        let tick = self.samples();
        if self.reviewed.is_none_or(|(_, reviewed)| reviewed < tick) {
            self.pace.measure(&self.journal);
        }
        (self.reviewed, self.rests_until, self.checks_rest_until) = (Some((world.now, tick)), 0, 0);
        self.passes.tidy(tick, &mut world.store);
        self.room = self.pace.room(world, self.owner, window, self.files_in_a_sample());
        self.check_horizon = self.are_checks_useful(world).then(|| {
            // A check that is made too early has run out when its file is opened.
            ((self.pace.rate * ttl_seconds(world) / 4.0) as u32).max(16).min(self.room.lookahead)
        });
        if self.passes.claims() > self.room.claims + self.room.claims / 8 {
            // Its share has shrunk. What it needs soonest is claimed again at once.
            self.passes.all.iter_mut().for_each(|followed| followed.pass.release_all(&mut world.store));
        }
        let horizon = self.room.lookahead.saturating_mul(2).saturating_add(super::REVIEW_OPENS as u32);
        self.passes.add_successors(horizon, |replay| self.memory.next_replay(replay), &mut world.store);
        let batch_size = self.passes.lead().and_then(|lead| lead.pass.batch_size());
        self.hunt.batch_size = batch_size.or(self.hunt.batch_size);
        self.review_warming(world);
        let policy = match self.warm {
            Some(_) => Policy::Rotate,
            None if self.follows_order() => Policy::Stable,
            // Between two orders, or before the first, what is on disk is as good as anything that could replace it.
            None if self.dataset.len().is_some() && !self.journal.epoch.is_irregular() => Policy::Stable,
            None => Policy::Recency,
        };
        world.store.set_policy(self.owner, policy);
    }

    fn review_warming(&mut self, world: &mut World) {
        let Some(list) = self.dataset.lists.first().filter(|_| self.should_warm(world)) else {
            return self.stop_warming(&mut world.store);
        };
        let list = Arc::clone(&list.files);
        if !self.is_warming(&list) {
            self.stop_warming(&mut world.store);
            let mut warm = Warm::new(list, self.root(), self.owner);
            if self.fits() {
                warm.earn(WARM_FITTING, 0.0);
            } else {
                warm.keep_unread(&self.journal.epoch, self.warm_capacity(), &mut world.store);
            }
            self.warm = Some(warm);
        }
    }

    fn should_warm(&self, world: &World) -> bool {
        let Some(list) = self.dataset.lists.first() else { return false };
        let epoch = &self.journal.epoch;
        let needed = if list.is_declared && self.fits() { 1 } else { SAMPLES_TO_WARM };
        if self.samples() < needed || self.passes.live().next().is_some() {
            return false;
        }
        let is_early = epoch.opens() < SEARCH_FIRST_OPENS.min(u64::from(list.files.len()) / 4);
        let is_hopeful = (is_early && self.memory.unexplained_epochs < 2)
            || (self.dataset.is_confirmed && self.hunt.next_price(self.search_limit(world)).is_some());
        self.fits() || !(is_hopeful || epoch.is_irregular())
    }

    /// Sizes vary, so a little room is left over.
    fn warm_capacity(&self) -> u32 {
        if self.fits() { self.room.on_disk } else { self.room.on_disk - self.room.on_disk.div_ceil(32) }
    }

    /// The checks that each open must pay for, to keep the whole list fresh. `None` if that is too many.
    fn checks_for_an_open(&self, world: &World) -> Option<f64> {
        let checks = f64::from(self.dataset.len()?) / (self.pace.rate * ttl_seconds(world));
        (checks <= MAX_CHECKS_FOR_AN_OPEN && self.are_checks_useful(world)).then_some(checks)
    }

    fn are_checks_useful(&self, world: &World) -> bool {
        ttl_seconds(world) > 4.0 * self.pace.latency()
    }

    pub(super) fn warm_for(&mut self, opened: FileId, world: &mut World) {
        if self.warm.is_none() {
            return;
        }
        let fetches = if self.fits() { WARM_FITTING } else { WARM_ROTATING };
        // Files from an earlier run are all unchecked, so the first epoch sweeps faster.
        let least = if self.journal.epochs_ended == 0 { MAX_CHECKS_FOR_AN_OPEN } else { 0.0 };
        let checks =
            self.checks_for_an_open(world).map_or(0.0, |checks| (checks * SWEEPS_IN_A_TTL).max(least));
        if let Some(warm) = &mut self.warm {
            warm.opened(opened, &mut world.store);
            warm.earn(fetches, checks);
        }
    }

    pub fn next_action(&mut self, world: &mut World) -> Option<Action> {
        let user = self.user;
        if let Some(listing) = self.dataset.next_listing(world, user) {
            return Some(listing);
        }
        if self.samples() < self.rests_until || self.in_flight >= self.room.max_in_flight {
            return None;
        }
        let action = self.next_on_files(world);
        if action.is_none() && self.warm.is_none() {
            self.rests_until = self.samples() + u64::from(self.room.lookahead / TOP_UP_PARTS).max(1);
        }
        action
    }

    fn next_on_files(&mut self, world: &mut World) -> Option<Action> {
        let user = self.user;
        loop {
            if let Some(action) = self.companions.next_action(world, user) {
                return Some(action);
            }
            if self.samples() >= self.checks_rest_until {
                match self.next_check(world) {
                    Some(file) => return Some(Action::Revalidate { file, user }),
                    None => self.checks_rest_until = self.samples() + 1,
                }
            }
            let capacity = self.warm_capacity();
            let planned = self.claim_next(world);
            let file =
                planned.or_else(|| self.warm.as_mut()?.next_fetch(world, &self.journal.epoch, capacity))?;
            self.claim_companions(world, file);
            if world.needs_fetch(file) {
                return Some(Action::Fetch { file, user });
            }
        }
    }

    pub(super) fn claims(&self) -> u32 {
        self.passes.claims() + self.warm.as_ref().map_or(0, |warm| warm.claims)
    }

    fn claim_companions(&mut self, world: &mut World, sample: FileId) {
        if self.companions.count() > 0 {
            self.companions.claim_for(world, sample, self.owner, 2 * self.claims() + 64);
        }
    }

    /// Each job's part of `total` files ahead.
    fn reach_of_a_job(&self, total: u32) -> u32 {
        let jobs = self.passes.all.iter().filter(|followed| match followed.pass.state {
            State::Live => !followed.has_successor,
            State::Awaited => true,
            State::Dormant => false,
        });
        match jobs.count() {
            0 | 1 => total,
            jobs => total.div_ceil(jobs as u32),
        }
    }

    /// Passes take turns: the one with the fewest claims goes first.
    fn claim_next(&mut self, world: &mut World) -> Option<FileId> {
        if self.passes.claims() >= self.room.claims {
            return None;
        }
        let (reach, most) = (self.reach_of_a_job(self.room.lookahead), self.reach_of_a_job(self.room.most));
        let mut asked = 0u64;
        loop {
            let waiting = self.passes.all.iter().enumerate().filter(|(i, _)| asked & 1 << i == 0);
            let (i, followed) = waiting.min_by_key(|(_, f)| (f.pass.state != State::Live, f.pass.claims))?;
            asked |= 1 << i;
            let is_unproven =
                matches!(followed.pass.source, Source::Scan | Source::Replay) && followed.after.is_none();
            let earned =
                if is_unproven { (RAMP * followed.explained).min(reach.into()) as u32 } else { reach };
            let reach = self.passes.reach_of(i, earned, most);
            let pass = &mut self.passes.all[i].pass;
            if reach > 0
                && let Some(position) = pass.claim_next(reach, self.owner, &mut world.store)
            {
                pass.later(position, PRELOAD_CLAIMS).inspect(|&later| world.preload(later));
                return pass.later(position, 0);
            }
        }
    }

    /// A held file that would be stale by the time it is opened.
    fn next_check(&mut self, world: &World) -> Option<FileId> {
        let horizon = self.reach_of_a_job(self.check_horizon?);
        for i in 0..self.passes.all.len() {
            let reach = self.passes.reach_of(i, horizon, horizon);
            let mut due =
                std::iter::from_fn(|| (reach > 0).then(|| self.passes.all[i].pass.next_due(reach))?);
            if let Some(file) = due.find(|&file| world.needs_check(file, 0.5)) {
                return Some(file);
            }
        }
        self.warm.as_mut()?.next_check(world)
    }

    pub fn finished(&mut self, world: &mut World, action: Action, outcome: Outcome) {
        self.in_flight = self.in_flight.saturating_sub(1);
        match (action, outcome) {
            (Action::Fetch { .. }, Outcome::Done { took, .. }) => self.pace.fetched(took),
            (Action::List { dir, .. }, _) if self.companions.asked_for(dir) && !self.parked => {
                self.companions.take_postponed().for_each(|sample| self.claim_companions(world, sample));
            }
            _ => {}
        }
        if let Action::List { dir, .. } = action {
            self.dataset.listed(dir);
            self.rests_until = 0;
        }
        self.wake_if_ready(world);
    }

    pub fn wake_if_ready(&mut self, world: &World) {
        if self.dataset.is_ready(world, self.user) {
            self.reviewed = None;
        }
    }

    /// The dearest stage of a search that could still pay for itself.
    pub(super) fn search_limit(&self, world: &World) -> Duration {
        let seconds = match &self.warm {
            _ if self.memory.unexplained_epochs >= HOPELESS_EPOCHS => 0.0,
            // All that an order would add to a dataset that fits is checks ahead of use.
            Some(warm) if self.fits() && (self.is_young() || self.checks_for_an_open(world).is_some()) => {
                let left = if self.journal.epochs_ended == 0 { warm.left() } else { 0 };
                f64::from(left) * self.pace.latency() / f64::from(world.fetches.limit().max(1)) / 4.0
            }
            _ => return Duration::MAX,
        };
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).max(TRIFLING)
    }

    /// Of the streams with a task, the one with the lowest price goes first.
    pub fn next_task_price(&mut self, world: &World) -> Option<Duration> {
        if self.parked || (self.passes.is_on_track(self.samples()) && !self.onsets.has_run()) {
            self.hunt.cancel();
            return None;
        }
        let hinted = world.catalog.seeds.iter().filter(|(user, _)| *user == self.user);
        let seeds = || hinted.clone().map(|&(_, seed)| seed).collect();
        self.hunt.refresh(&self.onsets, self.journal.tick(), &self.dataset, seeds);
        self.hunt.next_price(self.search_limit(world))
    }

    pub fn next_task(&mut self, world: &World) -> Option<Task> {
        let (search, slice) = self.hunt.next_slice(self.search_limit(world))?;
        Some(Task { stream: self.id, search, slice })
    }
}
