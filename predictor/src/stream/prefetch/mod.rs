//! A stream's part of the plan: what to fetch and check next, and how much searching is worth while.

mod checks;
mod companions;
mod large_files;
mod pace;
mod ranges;
mod warm;

use std::time::Duration;

use self::checks::Checks;
use self::companions::Companions;
use self::large_files::LargeFiles;
use self::pace::{Pace, Room};
use self::ranges::Ranges;
use self::warm::{SWEEPS_IN_A_TTL, Warm};
use super::Open;
use super::journal::Tick;
use super::recognise::{Origin, Recogniser, Revision};
use crate::store::{Owner, Policy, Store};
use crate::track::{Source, State};
use crate::world::World;
use crate::{Action, FileId, Outcome, Time, UserId, disk_cost};

/// The plan's sizes are worked out again after this many opens, or this long.
const REVIEW_OPENS: Tick = 16;
const REVIEW_EVERY: Duration = Duration::from_millis(100);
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
/// The core time that an epoch's searches may always take.
const FREE_SEARCH: Duration = Duration::from_secs(4);
/// Beyond that, they end when this share of the epoch is over: the rest would hardly pay for them.
const SEARCHED_SHARE: f64 = 1.0 / 6.0;
/// Each epoch in a row with no order found cuts both to this share, up to so many times.
const BACKOFF: f64 = 0.25;
const MAX_BACKOFFS: u32 = 3;
/// Where a position's file is in doubt, the least chance for which one is fetched: while prefetches arrive in
/// time, and once over `CROWDED` of the opens overtake theirs.
const LEAST_CHANCE: f64 = 0.3;
const LEAST_CHANCE_IF_CROWDED: f64 = 0.75;
const CROWDED: f64 = 0.05;

fn ttl_seconds(world: &World) -> f64 {
    world.settings.metadata_ttl.map_or(f64::INFINITY, |ttl| ttl.as_secs_f64())
}

/// The claims of files whose turn is known.
fn ordered_claims(known: &Recogniser) -> u32 {
    known.passes.claims() + known.scouted.claims()
}

/// Each job's part of `total` files ahead.
fn reach_of_a_job(known: &Recogniser, total: u32) -> u32 {
    let jobs = known.passes.all.iter().filter(|followed| match followed.pass.state {
        State::Live => !followed.has_successor,
        State::Awaited => true,
        State::Dormant => false,
    });
    match jobs.count() {
        0 | 1 => total,
        jobs => total.div_ceil(jobs as u32),
    }
}

/// Past its free time, a search takes no more than the readers have waited, and only early in the epoch.
fn has_searched_enough(known: &Recogniser) -> bool {
    let share = BACKOFF.powi(known.history.unexplained_epochs.min(MAX_BACKOFFS) as i32);
    let files = f64::from(known.members().map_or(0, |files| files.len()));
    let is_early = (known.unexplained_opens() as f64) < files * SEARCHED_SHARE * share;
    let earned = if is_early { known.journal.epoch.stalled() } else { Duration::ZERO };
    known.search.spent >= FREE_SEARCH.mul_f64(share).max(earned)
}

/// When the plan was last sized, and on what knowledge.
#[derive(Clone, Copy)]
struct Review {
    at: Time,
    tick: Tick,
    of: Revision,
}

#[derive(Default)]
pub struct Prefetcher {
    owner: Owner,
    user: UserId,
    pub in_flight: u32,
    ranges_in_flight: u32,
    pub companions: Companions,
    pub pace: Pace,
    pub room: Room,
    warm: Option<Warm>,
    ranges: Ranges,
    pub large_files: LargeFiles,
    checks: Checks,
    /// `None` while there is no plan.
    reviewed: Option<Review>,
    /// The plan has nothing more to give before this tick, unless something changes.
    rests_until: Tick,
    /// The same for checks alone.
    checks_rest_until: Tick,
    /// How far ahead held files are checked against the source. `None` where checks would run out too soon.
    check_horizon: Option<u32>,
}

impl Prefetcher {
    pub fn new(owner: Owner, user: UserId) -> Prefetcher {
        Prefetcher { owner, user, ..Prefetcher::default() }
    }

    pub fn is_outdated(&self, now: Time, known: &Recogniser) -> bool {
        self.reviewed.is_none_or(|Review { at, tick, of }| {
            now >= at + REVIEW_EVERY
                || known.journal.tick() >= tick + (tick / 8).clamp(1, REVIEW_OPENS)
                || of != known.revision()
        })
    }

    /// Gives up the plan and all its claims.
    pub fn release_all(&mut self, known: &mut Recogniser, store: &mut Store) {
        known.passes.release_all(store);
        known.scouted.release_all(store);
        self.companions.release_all(store);
        self.ranges.cancel(store);
        self.stop_warming(store);
        self.reviewed = None;
    }

    pub fn is_warming(&self) -> bool {
        self.warm.is_some()
    }

    fn stop_warming(&mut self, store: &mut Store) {
        if let Some(warm) = self.warm.take() {
            warm.release_all(store);
        }
    }

    fn files_in_a_sample(&self) -> u32 {
        1 + self.companions.count()
    }

    /// The room that the whole dataset would take on disk.
    pub fn dataset_cost(&self, world: &World, known: &Recogniser) -> Option<u64> {
        let files = u64::from(known.members()?.len()) * u64::from(self.files_in_a_sample());
        Some(files.saturating_mul(disk_cost(self.pace.file_size(world, self.owner))))
    }

    pub fn fits(&self, known: &Recogniser) -> bool {
        known.members().is_some_and(|files| files.len() <= self.room.on_disk)
    }

    /// Sizes the plan. `window` is the stream's share of RAM.
    pub fn review(&mut self, world: &mut World, known: &mut Recogniser, window: u64) {
        let tick = known.journal.tick();
        if self.reviewed.is_none_or(|review| review.tick < tick) {
            self.pace.measure(&known.journal);
        }
        (self.rests_until, self.checks_rest_until) = (0, 0);
        self.ranges.share = match (known.scouted.has_ranges(), known.scouted.has_files()) {
            (false, _) => 0,
            (true, true) => window / 2,
            (true, false) => window,
        };
        self.room = self.pace.room(world, self.owner, window - self.ranges.share, self.files_in_a_sample());
        self.check_horizon = self.are_checks_useful(world).then(|| {
            // A check that is made too early has run out when its file is opened.
            ((self.pace.rate * ttl_seconds(world) / 4.0) as u32).max(16).min(self.room.lookahead)
        });
        let has_share_shrunk = ordered_claims(known) > self.room.claims + self.room.claims / 8;
        if self.companions.take_new_habit() || has_share_shrunk {
            // What it needs soonest is claimed again at once.
            known.passes.release_all(&mut world.store);
            known.scouted.release_files(&mut world.store);
            self.companions.release_all(&mut world.store);
        }
        let horizon = self.room.lookahead.saturating_mul(2).saturating_add(REVIEW_OPENS as u32);
        known.look_ahead(horizon, &mut world.store);
        self.reviewed = Some(Review { at: world.now, tick, of: known.revision() });
        self.review_warming(world, known);
        let policy = match self.warm {
            Some(_) => Policy::Rotate,
            None if known.follows_order() => Policy::Stable,
            // Between two orders, or before the first, what is on disk is as good as anything that could replace it.
            None if known.members().is_some() && !known.journal.epoch.is_irregular() => Policy::Stable,
            None => Policy::Recency,
        };
        world.store.set_policy(self.owner, policy);
    }

    fn review_warming(&mut self, world: &mut World, known: &Recogniser) {
        let Some(list) = known.members().filter(|_| self.should_warm(world, known)).cloned() else {
            return self.stop_warming(&mut world.store);
        };
        let (root, epoch) = (known.dataset.root, known.journal.epoch.start);
        if !self.warm.as_ref().is_some_and(|warm| warm.is_of(&list, root, epoch)) {
            self.stop_warming(&mut world.store);
            let mut warm = Warm::new(list, root, epoch, self.owner);
            if self.fits(known) {
                warm.earn(WARM_FITTING, 0.0);
            } else {
                warm.keep_unread(&known.journal.epoch, self.warm_capacity(known), &mut world.store);
            }
            self.warm = Some(warm);
        }
    }

    fn should_warm(&self, world: &World, known: &Recogniser) -> bool {
        let Some(members) = known.members() else { return false };
        let is_declared =
            known.dataset.lists.first().is_some_and(|list| matches!(list.origin, Origin::Declared));
        let epoch = &known.journal.epoch;
        let needed = if is_declared && self.fits(known) { 1 } else { SAMPLES_TO_WARM };
        if known.journal.tick() < needed || known.passes.live().next().is_some() {
            return false;
        }
        let is_early = epoch.opens() < SEARCH_FIRST_OPENS.min(u64::from(members.len()) / 4);
        let is_hopeful = (is_early && known.history.unexplained_epochs < 2)
            || (known.dataset.is_confirmed
                && known.search.next_price(self.search_limit(world, known)).is_some());
        let is_in_part = self.large_files.is_shuffled || self.large_files.are_read_in_part();
        self.fits(known) || !(known.scouted.is_believed || is_hopeful || is_in_part || epoch.is_irregular())
    }

    /// Sizes vary, so a little room is left over.
    fn warm_capacity(&self, known: &Recogniser) -> u32 {
        if self.fits(known) { self.room.on_disk } else { self.room.on_disk - self.room.on_disk.div_ceil(32) }
    }

    /// The checks that each open must pay for, to keep the whole list fresh. `None` if that is too many.
    fn checks_for_an_open(&self, world: &World, known: &Recogniser) -> Option<f64> {
        let checks = f64::from(known.members()?.len()) / (self.pace.rate * ttl_seconds(world));
        (checks <= MAX_CHECKS_FOR_AN_OPEN && self.are_checks_useful(world)).then_some(checks)
    }

    fn are_checks_useful(&self, world: &World) -> bool {
        ttl_seconds(world) > 4.0 * self.pace.latency()
    }

    pub fn opened(&mut self, world: &mut World, known: &Recogniser, open: &Open, foreseen: bool) {
        self.companions.sample_opened();
        let could_fetch_more = self.in_flight < self.room.max_in_flight.min(world.fetches.limit() / 2);
        self.pace.opened(open.served, foreseen, could_fetch_more);
        if !world.store.has_placed(self.owner) {
            self.pace.sized(world.tree.size(open.file));
        }
        if !foreseen {
            self.rests_until = 0;
        }
        if self.warm.is_none() {
            return;
        }
        let fetches = if self.fits(known) { WARM_FITTING } else { WARM_ROTATING };
        // Files from an earlier run are unchecked, and so are those that readers fetched. A fast sweep finds them.
        let is_behind =
            known.journal.epochs_ended == 0 || self.warm.as_ref().is_some_and(|warm| !warm.has_swept);
        let least = if is_behind { MAX_CHECKS_FOR_AN_OPEN } else { 0.0 };
        let checks =
            self.checks_for_an_open(world, known).map_or(0.0, |checks| (checks * SWEEPS_IN_A_TTL).max(least));
        if let Some(warm) = &mut self.warm {
            warm.opened(open.file, &mut world.store);
            warm.earn(fetches, checks);
        }
    }

    pub fn next_action(&mut self, world: &mut World, known: &mut Recogniser) -> Option<Action> {
        let action = (known.dataset.next_listing(world, self.user))
            .or_else(|| self.next_on_parts(world, known))
            .or_else(|| self.top_up(world, known))
            .or_else(|| self.large_files.next_action(world, self.user))?;
        self.in_flight += 1;
        self.ranges_in_flight += u32::from(matches!(action, Action::FetchRange { .. }));
        Some(action)
    }

    /// The job has opened a file that it reads in parts.
    pub fn keep_checked(&mut self, world: &World, file: FileId) {
        self.checks.keep_checked(file, world.now, world.settings.metadata_ttl);
    }

    fn next_on_parts(&mut self, world: &mut World, known: &mut Recogniser) -> Option<Action> {
        if self.ranges.share > 0 {
            let (now, ttl) = (world.now, world.settings.metadata_ttl);
            self.ranges
                .top_up(world, &mut known.scouted, |range| self.checks.keep_checked(range.file, now, ttl));
        }
        let check = self.checks.next_action(world, self.user);
        check.or_else(|| self.ranges.next_action(world, self.owner, self.user))
    }

    fn top_up(&mut self, world: &mut World, known: &mut Recogniser) -> Option<Action> {
        let files_in_flight = self.in_flight - self.ranges_in_flight;
        if known.journal.tick() < self.rests_until || files_in_flight >= self.room.max_in_flight {
            return None;
        }
        let action = self.next_on_files(world, known);
        if action.is_none() && self.warm.is_none() {
            self.rests_until = known.journal.tick() + u64::from(self.room.lookahead / TOP_UP_PARTS).max(1);
        }
        action
    }

    fn next_on_files(&mut self, world: &mut World, known: &mut Recogniser) -> Option<Action> {
        let user = self.user;
        loop {
            if let Some(action) = self.companions.next_action(world, user) {
                return Some(action);
            }
            if known.journal.tick() >= self.checks_rest_until {
                match self.next_check(world, known) {
                    Some(file) => {
                        let vouched = known.vouches_for(&world.tree, file);
                        return Some(Action::Revalidate { file, user, vouched });
                    }
                    None => self.checks_rest_until = known.journal.tick() + 1,
                }
            }
            let capacity = self.warm_capacity(known);
            let planned = self.claim_next(world, known);
            let file =
                planned.or_else(|| self.warm.as_mut()?.next_fetch(world, &known.journal.epoch, capacity))?;
            self.claim_companions(world, known, file);
            if world.needs_fetch(file) {
                return Some(Action::Fetch { file, user, vouched: known.vouches_for(&world.tree, file) });
            }
        }
    }

    pub fn claims(&self, known: &Recogniser) -> u32 {
        ordered_claims(known) + self.warm.as_ref().map_or(0, |warm| warm.claims)
    }

    fn claim_companions(&mut self, world: &mut World, known: &Recogniser, sample: FileId) {
        if self.companions.count() > 0 {
            let vouched = known.vouches_for(&world.tree, sample);
            self.companions.claim_for(world, sample, vouched, self.owner, 2 * self.claims(known) + 64);
        }
    }

    /// Passes take turns: the one with the fewest claims goes first.
    fn claim_next(&mut self, world: &mut World, known: &mut Recogniser) -> Option<FileId> {
        if ordered_claims(known) >= self.room.claims {
            return None;
        }
        if let Some(file) = known.scouted.claim_next(world, self.owner, self.room.lookahead, self.room.most) {
            return Some(file);
        }
        let (reach, most) =
            (reach_of_a_job(known, self.room.lookahead), reach_of_a_job(known, self.room.most));
        let least = if self.pace.late > CROWDED { LEAST_CHANCE_IF_CROWDED } else { LEAST_CHANCE };
        let mut asked = 0u64;
        loop {
            let waiting = known.passes.all.iter().enumerate().filter(|(i, _)| asked & 1 << i == 0);
            let (i, followed) = waiting.min_by_key(|(_, f)| (f.pass.state != State::Live, f.pass.claims))?;
            asked |= 1 << i;
            let is_unproven =
                matches!(followed.pass.source, Source::Scan | Source::Replay) && followed.after.is_none();
            let earned =
                if is_unproven { (RAMP * followed.explained).min(reach.into()) as u32 } else { reach };
            let is_wasteful = !matches!(followed.pass.source, Source::Hint)
                && self.large_files.are_read_in_part()
                && !self.fits(known);
            let reach = if is_wasteful { 0 } else { known.passes.reach_of(i, earned, most) };
            let pass = &mut known.passes.all[i].pass;
            if reach > 0
                && let Some((file, soon)) = pass.claim_next(reach, least, self.owner, &mut world.store)
            {
                soon.inspect(|&soon| world.preload(soon));
                return Some(file);
            }
        }
    }

    /// A held file that would be stale by the time it is opened.
    fn next_check(&mut self, world: &World, known: &mut Recogniser) -> Option<FileId> {
        if let Some(file) = known.scouted.next_check(world, self.check_horizon?) {
            return Some(file);
        }
        let horizon = reach_of_a_job(known, self.check_horizon?);
        for i in 0..known.passes.all.len() {
            let reach = known.passes.reach_of(i, horizon, horizon);
            while reach > 0
                && let Some(file) = known.passes.all[i].pass.next_due(reach)
            {
                if world.store.holds(file)
                    && world.needs_check(file, 0.5, known.vouches_for(&world.tree, file))
                {
                    return Some(file);
                }
            }
        }
        self.warm.as_mut()?.next_check(world, |file| known.vouches_for(&world.tree, file))
    }

    pub fn finished(&mut self, world: &mut World, known: &Recogniser, action: Action, outcome: Outcome) {
        self.in_flight = self.in_flight.saturating_sub(1);
        match (action, outcome) {
            (Action::FetchRange { extent, ahead, .. }, _) => {
                self.ranges_in_flight = self.ranges_in_flight.saturating_sub(1);
                if !ahead {
                    self.large_files.finished(extent.file, outcome);
                }
            }
            (Action::Fetch { .. }, Outcome::Done { took, .. }) => self.pace.fetched(took),
            (Action::List { dir, .. }, _) if self.companions.asked_for(dir) && self.reviewed.is_some() => {
                self.companions
                    .take_postponed()
                    .for_each(|sample| self.claim_companions(world, known, sample));
            }
            _ => {}
        }
        if let Action::List { .. } = action {
            self.rests_until = 0;
        }
    }

    /// The dearest stage of a search that could still pay for itself.
    pub fn search_limit(&self, world: &World, known: &Recogniser) -> Duration {
        if has_searched_enough(known) {
            return Duration::ZERO;
        }
        let seconds = match &self.warm {
            // All that an order would add to a dataset that fits is checks ahead of use, and proof that it is one.
            Some(warm)
                if self.fits(known)
                    && known
                        .journal
                        .recent
                        .back()
                        .is_some_and(|seen| known.vouches_for(&world.tree, seen.open.file))
                    && (known.is_young() || self.checks_for_an_open(world, known).is_some()) =>
            {
                let left = if known.journal.epochs_ended == 0 { warm.left() } else { 0 };
                f64::from(left) * self.pace.latency() / f64::from(world.fetches.limit().max(1)) / 4.0
            }
            _ => return Duration::MAX,
        };
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).max(TRIFLING)
    }
}
