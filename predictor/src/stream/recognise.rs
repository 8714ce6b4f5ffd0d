//! From opens that nothing explains to a pass: by a hint, a scan, an epoch seen before, or a seed search.

use std::sync::{Arc, Weak};

use super::dataset::{HINTED, List};
use super::journal::{Epoch, Tick};
use super::onsets::Onsets;
use super::passes::{Followed, Verdict};
use super::{Lock, Stream};
use crate::FileId;
use crate::archive::EPOCHS_KEPT;
use crate::catalog::{IndicesHint, keep_latest};
use crate::index::FileList;
use crate::order::SliceResult;
use crate::track::{Pass, Sequence, Source, State, Trial};
use crate::world::World;

/// Known sequences are tried on this many of the latest unexplained opens.
const TRIAL_OPENS: usize = 256;
/// Trials thin out as they fail, down to one in this many opens.
const MAX_TRIAL_GAP: u64 = 1024;
/// A shorter epoch is a look at a few samples.
const MIN_EPOCH: u64 = 8;
/// Training and validation, and one to spare.
const MAX_REPLAYS: usize = 3;
/// A confirmed list that explains none of this many opens is no longer the only one tried.
const DOUBT_LIST_AFTER: u64 = 8192;

/// What a stream keeps from epoch to epoch.
#[derive(Default)]
pub struct Memory {
    /// Epochs that no order explained, the latest last.
    replays: Vec<Arc<Sequence>>,
    /// The same from an earlier run, in order.
    archived: Vec<Arc<Sequence>>,
    /// The root, and the size of the list, for which the archive was read.
    recalled: Option<(FileId, u32)>,
    recorded: u32,
    /// Hints that were tried, each with the list that it was applied to.
    applied: Vec<(Weak<IndicesHint>, Weak<Sequence>)>,
    /// Unexplained opens since the last change.
    strays: u64,
    next_trial: u64,
    /// Epochs in a row that no order explained.
    pub unexplained_epochs: u32,
}

impl Memory {
    pub fn next_replay(&self, sequence: &Arc<Sequence>) -> Arc<Sequence> {
        let later = self.archived.iter().skip_while(|other| !Arc::ptr_eq(other, sequence)).nth(1);
        Arc::clone(later.unwrap_or(sequence))
    }
}

impl Stream {
    pub(super) fn recognise(&mut self, world: &mut World, verdict: &Verdict) {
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
            self.onsets = Onsets::default();
            self.journal.since(start).for_each(|seen| self.onsets.record(seen));
            self.hunt.cancel();
        } else if let Some(start) = self.journal.start_by_new_crew().or_else(|| self.nominal_start()) {
            self.begin_epoch(world, start);
        }
        self.memory.strays += 1;
        if self.memory.strays >= self.memory.next_trial {
            let strays = self.memory.strays;
            self.memory.next_trial = strays + (strays / 3).clamp(1, MAX_TRIAL_GAP);
            self.dataset.is_stale |= (DOUBT_LIST_AFTER..DOUBT_LIST_AFTER + MAX_TRIAL_GAP).contains(&strays);
            if self.dataset.wants_build(&self.strays(), self.samples()) {
                self.build_lists(world);
            }
            self.try_known(world);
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

    pub(super) fn build_lists(&mut self, world: &mut World) {
        self.dataset.build(world, self.user, &self.strays(), self.samples());
        self.hunt.outdate();
        self.reviewed = None;
        let (root, lists) = (self.root(), &self.dataset.lists);
        let key = lists.iter().map(|list| (root, list.files.len())).max();
        if key.is_some() && key != self.memory.recalled && self.journal.epochs_ended == 0 {
            self.memory.recalled = key;
            let lists: Vec<&Sequence> = lists.iter().map(|list| &*list.files).collect();
            self.memory.archived =
                world.archive.epochs(&world.tree, root, &lists).into_iter().map(Arc::new).collect();
        }
        if self.hunt.earlier.is_empty() {
            self.hunt.earlier = world.archive.orders(&world.tree, root);
        }
    }

    pub(super) fn try_known(&mut self, world: &mut World) {
        self.apply_hints(world);
        let opens = self.trial_opens();
        let scans =
            self.dataset.lists.iter().map(|list| (Arc::clone(&list.files), Source::Scan, Some(list.clone())));
        let replays = self.memory.replays.iter().rev().chain(&self.memory.archived);
        let replays = replays.map(|replay| (Arc::clone(replay), Source::Replay, None));
        let unbegun = self.passes.all.iter().filter(|followed| followed.explained == 0);
        let unbegun = unbegun.filter(|followed| followed.pass.state != State::Live);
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
        let Some((list, order)) = self.hunt.finish(search, result) else { return };
        let sequence = Arc::new(list.files.pick(&order.indices(list.files.len())));
        let mut pass = Pass::new(sequence, Source::Shuffle(order), State::Live);
        // The last epoch's strays may still be among the opens, and the crew's first open says where it ended.
        let since = self.onsets.extent(self.samples()).map_or(0, |(first, _)| first);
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
        let start = self.onsets.extent(tick).map_or(first, |(start, _)| start.min(first));
        let theirs =
            opens.iter().filter(|(.., tick)| linked.is_empty() || linked.binary_search(tick).is_ok());
        theirs.for_each(|&(_, thread, _)| self.onsets.forget(thread));
        linked.iter().for_each(|&tick| self.journal.own(tick));
        self.hunt.cancel();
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
            self.hunt.remember(order);
            world.archive.put_orders(&world.tree, self.root(), &self.hunt.earlier);
        }
        self.hunt.cancel();
        let is_scan = matches!(source, Source::Scan);
        let was_scan = self.locked.take_if(|lock| lock.is_scan && !is_scan).is_some();
        if was_scan && self.journal.epochs_ended == 1 {
            // That was the loader checking its files, and training begins only now.
            self.journal.epochs_ended = 0;
        }
        let opens = self.samples() - if was_scan { start } else { 0 };
        self.locked.get_or_insert(Lock { at: world.now, opens, is_scan });
        (self.memory.strays, self.memory.next_trial, self.reviewed) = (0, 4, None);
    }

    fn begin_epoch(&mut self, world: &mut World, start: Tick) {
        let oldest = self.journal.recent.front().map_or(0, |seen| seen.tick);
        let shortest = (u64::from(self.dataset.len().unwrap_or(0)) / 4).clamp(MIN_EPOCH, 64);
        if start < oldest || start < self.journal.epoch.start + shortest {
            return;
        }
        let sentence = self.describe_order(world, start);
        let (epoch, report) = self.journal.begin_epoch(start);
        keep_latest(&mut world.finished_epochs, (sentence, report));
        self.stop_warming(&mut world.store);
        (self.memory.strays, self.memory.next_trial, self.reviewed) = (0, 0, None);
        // A scan is often a check, after which the loader has dropped some files or saved a list.
        self.dataset.is_stale |= self.passes.all.iter().any(|f| matches!(f.pass.source, Source::Scan));
        if !self.record(world, &epoch) {
            self.memory.unexplained_epochs = 0;
            return;
        }
        self.memory.recorded += 1;
        self.memory.unexplained_epochs += 1;
        if let Some(list) = self.dataset.lists.first().filter(|_| self.memory.unexplained_epochs == 1) {
            let whole = FileList {
                label: list.label.to_string(),
                root: self.root(),
                files: list.files.files().into(),
            };
            if let Some(shorter) = whole.without_unread(|file| epoch.has_read(file)) {
                self.dataset.add(shorter, false);
            }
        }
        if self.memory.replays.len() == MAX_REPLAYS {
            self.memory.replays.remove(0);
        }
        self.memory.replays.push(Arc::new(Sequence::new(epoch.files)));
    }

    /// Saves an epoch for a rerun if no order explains it, and says whether none does.
    fn record(&self, world: &mut World, epoch: &Epoch) -> bool {
        let by_seed = self.passes.all.iter().any(|followed| {
            matches!(followed.pass.source, Source::Shuffle(_))
                && followed.last_tick > epoch.start
                && followed.explained > 0
        });
        let is_unexplained = epoch.owned * 2 < epoch.opens() && !by_seed;
        if is_unexplained && self.memory.recorded < EPOCHS_KEPT && epoch.opens() >= MIN_EPOCH {
            world.archive.put_epoch(&world.tree, self.root(), self.memory.recorded, &epoch.files);
        }
        is_unexplained
    }

    pub fn record_unfinished(&self, world: &mut World) {
        self.record(world, &self.journal.epoch);
    }

    pub fn hint_order(&mut self, world: &mut World, files: Vec<FileId>) {
        files.iter().for_each(|&file| self.dataset.widen(world, file));
        self.await_hint(world, Sequence::new(files), None, State::Awaited);
    }

    pub fn hint_list(&mut self, world: &mut World, files: Vec<FileId>) {
        files.iter().for_each(|&file| self.dataset.widen(world, file));
        self.dataset.add(FileList { label: HINTED.into(), root: self.root(), files }, true);
        self.touch(world.now);
        self.hinted(world);
    }

    /// The catalog has a new hint.
    pub fn hinted(&mut self, world: &mut World) {
        self.hunt.outdate();
        self.apply_hints(world);
    }

    /// Makes a pass of each hint of indices, for each list that it may refer to.
    fn apply_hints(&mut self, world: &mut World) {
        self.memory.applied.retain(|(hint, list)| hint.strong_count() > 0 && list.strong_count() > 0);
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
                    .memory
                    .applied
                    .iter()
                    .any(|(hint, list)| hint.ptr_eq(&pair.0) && list.ptr_eq(&pair.1))
                {
                    self.memory.applied.push(pair);
                    let state = if rank == 0 { State::Awaited } else { State::Dormant };
                    self.await_hint(world, list.files.pick(&hint.indices), Some(list.clone()), state);
                }
            }
        }
    }

    fn await_hint(&mut self, world: &mut World, sequence: Sequence, list: Option<List>, state: State) {
        let pass = Pass::new(Arc::new(sequence), Source::Hint, state);
        self.passes.add(pass, list, self.journal.tick(), &mut world.store);
        self.touch(world.now);
        self.reviewed = None;
    }
}
