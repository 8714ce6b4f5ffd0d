//! Which list a stream reads, and in what order.
//!
//! Each open is offered to the scouts and to the passes. Those that none explains are evidence for a new pass:
//! by a hint, a scan, an epoch seen before, or a seed search.

mod dataset;
mod first_opens;
mod history;
mod list;
mod passes;
mod records;
mod scouted;
mod seed_search;
mod vouch;

use std::sync::{Arc, Weak};
use std::time::Duration;

use self::dataset::{Dataset, HINTED};
use self::first_opens::FirstOpens;
use self::history::{History, MIN_EPOCH};
use self::list::List;
pub use self::list::Origin;
pub use self::passes::Followed;
use self::passes::{Passes, Verdict};
pub use self::scouted::Scouted;
use self::seed_search::SeedSearch;
use super::Open;
use super::journal::{Epoch, Journal, Tick};
use crate::catalog::IndicesHint;
use crate::index::FileList;
use crate::order::SliceResult;
use crate::store::Store;
use crate::track::{Pass, Sequence, Source, State, Trial};
use crate::world::World;
use crate::{EpochReport, Extent, FileId, Forecast, Time, UserId};

/// Until it has this many samples or an order, a stream may still turn out to span more directories.
const YOUNG_SAMPLES: u64 = 64;
/// Known sequences are tried on this many of the latest unexplained opens.
const TRIAL_OPENS: usize = 256;
/// Trials thin out as they fail, down to one in this many opens.
const MAX_TRIAL_GAP: u64 = 1024;
/// Earlier epochs are looked through once in this many unexplained opens.
const MATCH_EVERY: u64 = 16;
/// A confirmed list that explains none of this many opens is no longer the only one tried.
const DOUBT_LIST_AFTER: u64 = 8192;

/// When the known sequences and the hints are tried on the opens.
#[derive(Default)]
struct Trials {
    /// Hints that were tried, each with the list that it was applied to.
    applied: Vec<(Weak<IndicesHint>, Weak<Sequence>)>,
    /// Unexplained opens since the last change.
    strays: u64,
    next_trial: u64,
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
pub struct Lock {
    pub at: Time,
    pub opens: u64,
    is_scan: bool,
}

/// An epoch that has yet to be logged.
pub struct Ended {
    pub report: EpochReport,
    /// The order that it followed, in words.
    pub order: Option<String>,
}

/// A digest of all that a plan rests on. While it stays the same, so may the plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Revision {
    epoch: Tick,
    lists: u64,
    passes: (u64, u64),
    forecasts: u64,
}

pub struct Recogniser {
    user: UserId,
    pub journal: Journal,
    pub dataset: Dataset,
    pub passes: Passes,
    pub scouted: Scouted,
    pub search: SeedSearch,
    pub locked: Option<Lock>,
    first_opens: FirstOpens,
    pub history: History,
    trials: Trials,
    /// The list that was last saved for later runs.
    saved: Weak<Sequence>,
    ended: Vec<Ended>,
}

impl Recogniser {
    pub fn new(world: &World, user: UserId, file: FileId) -> Recogniser {
        Recogniser {
            user,
            journal: Journal::default(),
            dataset: Dataset::new(&world.tree, file),
            passes: Passes::default(),
            scouted: Scouted::default(),
            search: SeedSearch::default(),
            locked: None,
            first_opens: FirstOpens::default(),
            history: History::default(),
            trials: Trials::default(),
            saved: Weak::new(),
            ended: Vec::new(),
        }
    }

    pub fn revision(&self) -> Revision {
        Revision {
            epoch: self.journal.epoch.start,
            lists: self.dataset.builds,
            passes: self.passes.revision(),
            forecasts: self.scouted.forecasts,
        }
    }

    pub fn follows_order(&self) -> bool {
        self.passes.is_planning() || self.scouted.is_believed || self.scouted.has_ranges()
    }

    pub fn is_young(&self) -> bool {
        self.samples() < YOUNG_SAMPLES
            && self.passes.all.is_empty()
            && self.scouted.activity().next().is_none()
    }

    /// The files that the job is taken to read, whatever their order.
    pub fn members(&self) -> Option<&Arc<Sequence>> {
        self.history.members.as_ref().or(self.dataset.lists.first().map(|list| &list.files))
    }

    /// Unexplained opens since an epoch began or an order was found.
    pub fn unexplained_opens(&self) -> u64 {
        self.trials.strays
    }

    pub fn affinity(&self, world: &World, file: FileId) -> Option<Affinity> {
        if self.passes.expects(file)
            || self.scouted.expects(file)
            || self.scouted.expects_ranges_of(file, world.now)
        {
            Some(Affinity::Expected)
        } else if self.dataset.lists.iter().any(|list| list.files.contains(file)) {
            Some(Affinity::Listed)
        } else {
            // A file that a settled stream's lists lack is of another dataset, such as a validation split.
            let is_open_ended = self.is_young() || self.dataset.lists.is_empty();
            let is_within = is_open_ended && world.is_within(file, self.dataset.root);
            (is_within && self.dataset.is_alike(&world.tree, file)).then_some(Affinity::Nearby)
        }
    }

    pub fn widen(&mut self, world: &World, files: impl IntoIterator<Item = FileId>) {
        files.into_iter().for_each(|file| self.dataset.widen(world, file));
    }

    /// Takes a sample's open, and says whether the plan had claimed it.
    pub fn open(&mut self, world: &mut World, open: &Open) -> bool {
        self.dataset.widen(world, open.file);
        let mut verdict = self.passes.open(open, self.journal.tick(), &mut world.store);
        match self.explain_by_scout(world, open, self.samples()) {
            Some(claimed) if self.scouted.is_believed => {
                (verdict.owned, verdict.foreseen) = (true, verdict.foreseen || claimed);
            }
            None if !world.scouts.is_setting_out(self.user, world.now) => {
                self.scouted.doubt(&mut world.store)
            }
            _ => {}
        }
        if let Some(soon) = verdict.soon {
            world.preload(soon);
            self.journal.epoch.preload(soon);
        }
        let seen = self.journal.record(*open, world.now, verdict.owned, verdict.foreseen);
        self.journal.add_stall(open.waited);
        self.first_opens.record(&seen);
        if !self.scouted.is_believed {
            self.infer(world, &verdict);
        }
        verdict.foreseen
    }

    pub fn close(&mut self, file: FileId, waited: Duration) {
        if !waited.is_zero() {
            self.journal.add_stall(waited);
            self.first_opens.closed(file, waited);
        }
    }

    /// Takes over the opens of another young stream.
    pub fn absorb(&mut self, part: &Recogniser) {
        let mut all: Vec<_> = self.journal.recent.iter().chain(&part.journal.recent).copied().collect();
        all.sort_by_key(|seen| seen.at);
        (self.journal, self.first_opens) = Default::default();
        for seen in all {
            self.first_opens.record(&self.journal.record(seen.open, seen.at, false, false));
        }
        self.search.cancel();
    }

    /// Takes the listings and manifests that were waited for, and gives up orders that have lost their readers.
    pub fn review(&mut self, world: &mut World) {
        if self.dataset.is_ready(world, self.user) {
            self.build_lists(world);
            self.try_known(world);
        }
        self.passes.tidy(self.samples(), &mut world.store);
        self.scouted.tidy(world);
        let batch_size = self.passes.lead().and_then(|lead| lead.pass.batch_size());
        self.search.batch_size = batch_size.or(self.search.batch_size);
    }

    /// Works out the next epoch of each order that is within `horizon` files of its end.
    pub fn look_ahead(&mut self, horizon: u32, store: &mut Store) {
        self.passes.add_successors(horizon, |replay| self.history.next_replay(replay), store);
    }

    /// Gives the search the latest opens, or ends it if they need no explaining.
    pub fn refresh_search(&mut self, world: &World) {
        let is_scouted = self.scouted.is_believed || world.scouts.is_setting_out(self.user, world.now);
        if is_scouted || (self.passes.is_on_track(self.samples()) && !self.first_opens.has_run()) {
            return self.search.cancel();
        }
        let hinted = world.catalog.seeds.iter().filter(|(user, _)| *user == self.user);
        let seeds = || hinted.clone().map(|&(_, seed)| seed).collect();
        self.search.refresh(
            &self.first_opens,
            self.journal.tick(),
            &self.dataset,
            &self.history.lists,
            seeds,
        );
    }

    pub fn take_ended(&mut self) -> Vec<Ended> {
        self.ended.append(&mut self.scouted.ended);
        std::mem::take(&mut self.ended)
    }

    /// `since` is when the scout set out: the job may have opened the first files before they were named.
    pub fn forecast(&mut self, world: &mut World, forecast: &Forecast, since: Time) {
        let unexplained_from = self.scouted.take(world, forecast, &self.journal, since);
        self.widen(world, forecast.files());
        if self.scouted.reads_records {
            self.lock_on(world.now, self.samples(), false);
        }
        let early = self.journal.since(unexplained_from).filter(|seen| !seen.owned);
        for (open, tick) in early.map(|seen| (seen.open, seen.tick)).collect::<Vec<_>>() {
            if self.explain_by_scout(world, &open, tick).is_some() {
                self.journal.own(tick);
            }
        }
    }

    /// Whether the file was claimed, if a scout expects it.
    fn explain_by_scout(&mut self, world: &mut World, open: &Open, tick: Tick) -> Option<bool> {
        let explained = self.scouted.explain(world, open, tick, self.journal.epoch.opens())?;
        if self.scouted.is_believed {
            if explained.begins_epoch {
                self.begin_epoch(world, tick);
            }
            self.lock_on(world.now, tick, false);
            self.scouted.length = explained.length;
            self.scouted.repeats_files = self.journal.repeats_files();
        }
        Some(explained.claimed)
    }

    fn samples(&self) -> u64 {
        self.journal.tick()
    }

    fn infer(&mut self, world: &mut World, verdict: &Verdict) {
        if let Some(id) = verdict.woke {
            let strays = self.journal.recent.iter().rev().skip(1).take_while(|seen| !seen.owned).count();
            // It takes a few opens to wake a pass. A longer run of strays was something else.
            let steps = self.passes.get(id).map_or(0, |followed| followed.pass.opens_near());
            return self.went_live(world, id, self.samples() - (strays as u64 + 1).min(steps.into()).max(1));
        }
        if verdict.owned {
            return;
        }
        if let Some(start) = self.journal.start_by_repeats() {
            self.begin_epoch(world, start);
            self.first_opens = FirstOpens::default();
            self.journal.since(start).for_each(|seen| self.first_opens.record(seen));
            self.search.cancel();
        } else if let Some(start) = self.journal.start_by_new_workers().or_else(|| self.nominal_start()) {
            self.begin_epoch(world, start);
        }
        self.trials.strays += 1;
        if self.trials.strays >= self.trials.next_trial {
            let strays = self.trials.strays;
            self.trials.next_trial = strays + (strays / 3).clamp(1, MAX_TRIAL_GAP);
            self.dataset.is_stale |= (DOUBT_LIST_AFTER..DOUBT_LIST_AFTER + MAX_TRIAL_GAP).contains(&strays);
            if self.dataset.wants_build(&self.strays(), self.samples()) {
                self.build_lists(world);
            }
            self.try_known(world);
        }
        if self.trials.strays.is_multiple_of(MATCH_EVERY) {
            if self.history.match_up(&self.first_opens, &self.dataset) {
                // These lists are new, and have had none of the time.
                self.search.outdate();
                self.search.spent = Duration::ZERO;
            }
            self.history.compare_order(&self.journal.epoch);
        }
    }

    /// Where files repeat all the time, an epoch is as many opens as the dataset has files.
    fn nominal_start(&self) -> Option<Tick> {
        let epoch = &self.journal.epoch;
        let len = self.dataset.len().map_or(4 * epoch.files.len() as u64, u64::from);
        (epoch.is_irregular() && epoch.opens() > len && self.passes.lead().is_none())
            .then(|| self.samples() - 1)
    }

    /// The files of the latest unexplained opens.
    fn strays(&self) -> Vec<FileId> {
        self.trial_opens().into_iter().map(|(file, ..)| file).collect()
    }

    fn trial_opens(&self) -> Vec<Trial> {
        let latest = self.journal.since(self.journal.epoch.start).rev().filter(|seen| !seen.owned);
        let mut opens: Vec<_> =
            latest.take(TRIAL_OPENS).map(|s| (s.open.file, s.open.thread, s.tick)).collect();
        opens.reverse();
        opens
    }

    fn build_lists(&mut self, world: &mut World) {
        self.dataset.build(world, self.user, &self.strays(), self.samples());
        self.search.outdate();
        if self.journal.epochs_ended == 0 {
            self.history.recall(world, &self.dataset);
        }
        if self.search.earlier.is_empty() {
            self.search.earlier = world.archive.orders(&world.tree, self.dataset.root);
        }
    }

    fn try_known(&mut self, world: &mut World) {
        self.apply_hints(world);
        let opens = self.trial_opens();
        let scans =
            self.dataset.lists.iter().map(|list| (Arc::clone(&list.files), Source::Scan, Some(list.whole())));
        let replays = self.history.replays();
        let replays = replays.map(|replay| (Arc::clone(replay), Source::Replay, None));
        let unbegun = self.passes.all.iter().filter(|followed| followed.explained == 0);
        let unbegun =
            unbegun.filter(|followed| followed.pass.state != State::Live && !followed.pass.is_partial());
        let unbegun = unbegun.map(|f| (Arc::clone(&f.pass.sequence), f.pass.source.clone(), f.list.clone()));
        let trials =
            unbegun.chain(scans).chain(replays).enumerate().filter_map(|(rank, (sequence, source, list))| {
                let mut pass = Pass::new(sequence, source, State::Dormant);
                let linked = pass.catch_up(&opens, false, &mut world.store);
                (pass.state == State::Live).then_some((rank, pass, list, linked))
            });
        if let Some((_, pass, list, linked)) = trials.min_by_key(|(rank, .., linked)| (!linked.len(), *rank))
        {
            self.follow(world, pass, list, &opens, linked);
        }
    }

    pub fn answer(&mut self, world: &mut World, search: u64, result: SliceResult) {
        let Some((list, order, inferred)) = self.search.finish(search, result) else { return };
        let list = list.narrowed(inferred, &self.dataset.lists);
        let mut pass = list.shuffled(order, State::Live);
        // The last epoch's strays may still be among the opens, and the workers' first open says where it ended.
        let since = self.first_opens.extent(self.samples()).map_or(0, |(first, _)| first);
        let mut opens = self.trial_opens();
        opens.retain(|&(.., tick)| tick >= since);
        let linked = pass.catch_up(&opens, true, &mut world.store);
        self.follow(world, pass, Some(list), &opens, linked);
    }

    /// Takes a pass that has caught up with `opens`, of which it explains those at the ticks `linked`.
    fn follow(
        &mut self,
        world: &mut World,
        pass: Pass,
        list: Option<List>,
        opens: &[Trial],
        mut linked: Vec<Tick>,
    ) {
        let tick = self.samples();
        let latest = opens.iter().rfind(|(.., tick)| linked.last().is_none_or(|last| last == tick));
        let is_twin =
            |other: &Pass| other.is_like(&pass) && latest.is_some_and(|&(file, ..)| other.can_reach(file));
        let mut was_live = false;
        let followed = match self.passes.all.iter().position(|followed| is_twin(&followed.pass)) {
            Some(i) => {
                let twin = &mut self.passes.all[i];
                was_live = twin.pass.state == State::Live;
                linked = twin.pass.catch_up(opens, true, &mut world.store);
                twin
            }
            None => self.passes.add(pass, list, tick, &mut world.store),
        };
        followed.explains(linked.len() as u64, tick.saturating_sub(1));
        let id = followed.id;

        let first = linked.first().copied().unwrap_or(tick);
        let start = self.first_opens.extent(tick).map_or(first, |(start, _)| start.min(first));
        let theirs =
            opens.iter().filter(|(.., tick)| linked.is_empty() || linked.binary_search(tick).is_ok());
        theirs.for_each(|&(_, thread, _)| self.first_opens.forget(thread));
        linked.iter().for_each(|&tick| self.journal.own(tick));
        self.search.cancel();
        if !was_live {
            self.went_live(world, id, start);
        }
    }

    /// The pass explains the opens from `start` on.
    fn went_live(&mut self, world: &mut World, id: u64, start: Tick) {
        let Some(Followed { pass, list, after, .. }) = self.passes.get(id) else { return };
        let (source, list, after) = (pass.source.clone(), list.clone(), *after);
        let is_at_start = pass.progress() < 0.5 && pass.is_near_start(self.samples() - start);
        let is_busy = |other: &Followed| other.last_tick > start && !other.pass.is_at_end();
        if is_at_start {
            let is_alone = !self.passes.live().any(|other| other.id != id && is_busy(other));
            let is_leads_next = after.is_some() && self.passes.all.first().map(|first| first.id) == after;
            if is_alone || is_leads_next {
                self.begin_epoch(world, start);
            }
            self.passes.take_over(id, start);
        }
        if let (Source::Shuffle(order), Some(list)) = (&source, &list) {
            self.dataset.confirm(list);
            self.history.unmatch();
            self.search.remember(order);
            world.archive.put_orders(&world.tree, self.dataset.root, &self.search.earlier);
        }
        if let Some(list) = list.filter(|list| matches!(list.origin, Origin::Declared | Origin::Inferred))
            && !self.saved.ptr_eq(&Arc::downgrade(&list.files))
        {
            self.saved = Arc::downgrade(&list.files);
            world.archive.put_list(&world.tree, &list.label, list.files.files());
        }
        self.search.cancel();
        self.lock_on(world.now, start, matches!(source, Source::Scan));
        (self.trials.strays, self.trials.next_trial, self.search.spent) = (0, 4, Duration::ZERO);
    }

    /// An order explains the opens from `start` on.
    fn lock_on(&mut self, now: Time, start: Tick, is_scan: bool) {
        let was_scan = self.locked.take_if(|lock| lock.is_scan && !is_scan).is_some();
        if was_scan && self.journal.epochs_ended == 1 {
            // That was the loader checking its files, and training begins only now.
            self.journal.epochs_ended = 0;
        }
        let opens = self.samples() - if was_scan { start } else { 0 };
        self.locked.get_or_insert(Lock { at: now, opens, is_scan });
    }

    fn begin_epoch(&mut self, world: &mut World, start: Tick) {
        let oldest = self.journal.recent.front().map_or(0, |seen| seen.tick);
        let shortest = (u64::from(self.dataset.len().unwrap_or(0)) / 4).clamp(MIN_EPOCH, 64);
        if start < oldest || start < self.journal.epoch.start + shortest {
            return;
        }
        let order = match self.scouted.is_believed {
            true => Some(self.scouted.describe()),
            false => self.passes.main_one(self.journal.epoch.start..start).map(Followed::describe),
        };
        let (epoch, report) = self.journal.begin_epoch(start);
        self.ended.push(Ended { report, order });
        (self.trials.strays, self.trials.next_trial, self.search.spent) = (0, 0, Duration::ZERO);
        // A scan is often a check, after which the loader has dropped some files or saved a list.
        self.dataset.is_stale |= self.passes.all.iter().any(|f| matches!(f.pass.source, Source::Scan));
        let is_explained = self.is_explained(&epoch);
        self.history.epoch_ended(world, self.dataset.root, epoch, is_explained);
        self.save_sublist(world);
    }

    fn is_explained(&self, epoch: &Epoch) -> bool {
        let by_seed = self.passes.all.iter().any(|followed| {
            matches!(followed.pass.source, Source::Shuffle(_))
                && followed.last_tick > epoch.start
                && followed.explained > 0
        });
        by_seed || epoch.owned * 2 >= epoch.opens()
    }

    /// A sublist that is all but learned is from then on a list like any other, in this run and the next.
    fn save_sublist(&mut self, world: &mut World) {
        if let Some(list) = self.dataset.lists.first().and_then(List::settled) {
            world.archive.put_list(&world.tree, &list.label, list.files.files());
            self.dataset.lists.truncate(1);
            self.dataset.lists.push(list);
        }
    }

    pub fn record_unfinished(&mut self, world: &mut World) {
        if !self.is_explained(&self.journal.epoch) {
            self.history.save(world, self.dataset.root, &self.journal.epoch);
        }
        self.save_sublist(world);
    }

    pub fn hint_order(&mut self, world: &mut World, files: Vec<FileId>) {
        self.widen(world, files.iter().copied());
        self.await_hint(world, Sequence::new(files), None, State::Awaited);
    }

    pub fn hint_ranges(&mut self, world: &mut World, ranges: &[Extent]) {
        self.widen(world, ranges.iter().map(|range| range.file));
        self.scouted.hint(world, ranges, &self.journal);
    }

    pub fn hint_list(&mut self, world: &mut World, files: Vec<FileId>) {
        self.widen(world, files.iter().copied());
        self.dataset.declare(FileList { label: HINTED.into(), root: self.dataset.root, files });
        self.hinted(world);
    }

    /// The catalog has a new hint. Returns whether an order came of it.
    pub fn hinted(&mut self, world: &mut World) -> bool {
        let before = self.passes.revision();
        self.search.outdate();
        self.apply_hints(world);
        self.passes.revision() != before
    }

    /// Makes a pass of each hint of indices, for each list that it may refer to.
    fn apply_hints(&mut self, world: &mut World) {
        self.trials.applied.retain(|(hint, list)| hint.strong_count() > 0 && list.strong_count() > 0);
        let proven = self
            .passes
            .all
            .iter()
            .rev()
            .filter(|f| f.explained > 0 && !matches!(f.pass.source, Source::Scan));
        let sure = proven.filter_map(|followed| followed.list.clone()).next();
        let lists = sure.map_or_else(|| self.dataset.lists.clone(), |list| vec![list]);
        let user = self.user;
        for hint in world.catalog.indices.clone().iter().rev() {
            for (rank, list) in lists.iter().filter(|list| hint.fits(user, list.files.len())).enumerate() {
                let pair = (Arc::downgrade(hint), Arc::downgrade(&list.files));
                if !self
                    .trials
                    .applied
                    .iter()
                    .any(|(hint, list)| hint.ptr_eq(&pair.0) && list.ptr_eq(&pair.1))
                {
                    self.trials.applied.push(pair);
                    let state = if rank == 0 { State::Awaited } else { State::Dormant };
                    self.await_hint(world, list.files.pick(&hint.indices), Some(list.clone()), state);
                }
            }
        }
    }

    fn await_hint(&mut self, world: &mut World, sequence: Sequence, list: Option<List>, state: State) {
        let pass = Pass::new(Arc::new(sequence), Source::Hint, state);
        self.passes.add(pass, list, self.journal.tick(), &mut world.store);
    }
}
