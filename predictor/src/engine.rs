//! The predictor's face: the caller tells it events, and pulls the plan.
//!
//! Within [`crate::PLAN_INTERVAL`] of any news, and at [`Engine::next_wake`], the caller drains `next_action`,
//! `next_task` (while it has an idle core) and `take_evictions`. [`crate::Driver`] does that.

use std::ops::Range;
use std::sync::Arc;

use crate::catalog::{IndicesHint, keep_latest};
use crate::store::NOBODY;
use crate::stream::Open;
use crate::streams::Streams;
use crate::tree::Tree;
use crate::usage::Meter;
use crate::world::World;
use crate::{
    Action, Answer, Arrival, EpochReport, Event, Extent, FileId, Hint, Learned, Outcome, Placement,
    PlanReport, Served, Settings, Task, Tier, Time, Usage, UserId,
};

pub struct Engine {
    world: World,
    streams: Streams,
    prefetched: u64,
    meter: Meter,
}

impl Engine {
    pub fn new(settings: Settings) -> Engine {
        Engine {
            world: World::new(settings),
            streams: Streams::default(),
            prefetched: 0,
            meter: Meter::default(),
        }
    }

    /// Takes new budgets. What no longer fits appears in [`Engine::take_evictions`].
    pub fn configure(&mut self, settings: Settings) {
        self.world.store.configure(&settings);
        self.world.fetches.set_max(settings.tuning.max_fetches);
        self.world.settings = settings;
    }

    fn set_time(&mut self, now: Time) {
        self.world.now = self.world.now.max(now);
    }

    pub fn observe(&mut self, now: Time, event: &Event) {
        self.set_time(now);
        let Engine { world, streams, meter, .. } = self;
        world.tree.apply(event);
        match *event {
            Event::Open { file, reader, served, waited } => {
                let open = Open { file, thread: reader.thread, served, waited };
                let is_named = world.tree.parent(file).is_some();
                let owner = if is_named { streams.open(world, reader.user, &open) } else { NOBODY };
                if let Some(stream) = streams.by_owner(owner) {
                    stream.opened(world, file);
                }
                world.store.opened(file, owner);
                meter.observe(
                    world.now,
                    event,
                    world.tree.size(file),
                    streams.cause_of(world, owner, waited),
                );
                if served == Served::Miss {
                    world.fetches.note_miss();
                }
            }
            Event::Close { file, waited, bytes_read, .. } => {
                world.store.closed(file);
                let owner = world.store.owner(file);
                if let Some(stream) = streams.by_owner(owner) {
                    stream.close(world, file, waited, bytes_read);
                }
                meter.observe(
                    world.now,
                    event,
                    world.tree.size(file),
                    streams.cause_of(world, owner, waited),
                );
            }
            Event::Missed { extent, reader, waited } => {
                streams.missed(world, extent, reader, waited);
                let cause = streams.cause_of(world, world.store.owner(extent.file), waited);
                meter.observe(world.now, event, None, cause);
                world.fetches.note_miss();
            }
            Event::Forecast { user, ref forecast } => {
                meter.observe(world.now, event, None, None);
                streams.forecast(world, user, forecast);
            }
            Event::Listed { dir, reader } if world.tree.kind(dir).is_some() => {
                world.catalog.walked.insert(dir);
                streams
                    .of_user(reader.user)
                    .for_each(|stream| stream.recogniser.dataset.saw_listed(world, dir));
            }
            Event::Manifest { file, ref content } => {
                world.catalog.parsed(file, content);
                if content.is_ok() {
                    streams.all.iter_mut().for_each(|stream| stream.recogniser.dataset.saw_manifest());
                }
            }
            Event::Removed { id } => {
                meter.observe(world.now, event, None, None);
                world.store.forget(id);
                world.catalog.removed(id);
            }
            Event::Hint { user, ref hint } => self.hint(user, hint),
            _ => {}
        }
    }

    /// What has become of the urgent ranges in a scout's order, as of the last plan.
    pub fn arrival(&self, user: UserId, id: u64) -> Arrival {
        self.streams.arrival(&self.world, user, id)
    }

    fn hint(&mut self, user: UserId, hint: &Hint) {
        let Engine { world, streams, .. } = self;
        match hint {
            Hint::List(files) | Hint::Order(files) => {
                let Some(&first) = files.iter().find(|&&file| world.tree.parent(file).is_some()) else {
                    return;
                };
                let stream = streams.for_file(world, user, first);
                return stream.tell(world, |known, world| match hint {
                    Hint::List(_) => known.hint_list(world, files.clone()),
                    _ => known.hint_order(world, files.clone()),
                });
            }
            Hint::Ranges(ranges) => {
                let Some(first) = ranges.iter().find(|range| world.tree.parent(range.file).is_some()) else {
                    return;
                };
                let stream = streams.for_file(world, user, first.file);
                return stream.tell(world, |known, world| known.hint_ranges(world, ranges));
            }
            Hint::Seed(seed) => keep_latest(&mut world.catalog.seeds, (user, *seed)),
            Hint::Indices { len, indices } => {
                let Some(&highest) = indices.iter().max() else { return };
                let hint = IndicesHint { user, len: *len, indices: indices.clone(), highest };
                keep_latest(&mut world.catalog.indices, Arc::new(hint));
            }
        }
        for stream in streams.of_user(user) {
            // A hint wakes only the streams that it may be about.
            if stream.recogniser.hinted(world) {
                stream.wake(world.now);
            }
        }
    }

    /// The most urgent work on the source, or `None` while the lookahead, the concurrency or the room is
    /// used up. A file that an open missed is the caller's to fetch, and is never asked for here.
    pub fn next_action(&mut self, now: Time) -> Option<Action> {
        self.set_time(now);
        let Engine { world, streams, .. } = self;
        streams.review(world);
        if !world.fetches.has_room(world.now) {
            return None;
        }
        let manifest = world.catalog.next_action(&world.fetches).map(|action| (action, None));
        let (action, stream) =
            manifest.or_else(|| streams.next_action(world).map(|(action, id)| (action, Some(id))))?;
        world.fetches.start(action, stream);
        Some(action)
    }

    pub fn finished(&mut self, now: Time, action: Action, outcome: Outcome) {
        self.set_time(now);
        let Engine { world, streams, .. } = self;
        match (action, outcome) {
            (Action::Fetch { .. }, Outcome::Done { .. }) => self.prefetched += 1,
            (Action::Revalidate { file, vouched, .. }, Outcome::Done { .. }) => {
                world.store.mark_checked(file, now, vouched);
            }
            (Action::FetchRange { extent, tier, ahead, .. }, _) => {
                if ahead {
                    world.store.end_fetch(extent, matches!(outcome, Outcome::Done { .. } | Outcome::Skipped));
                }
                // The copy may have been evicted meanwhile, and this fetch have begun another.
                if tier == Tier::Disk && !world.store.holds(extent.file) {
                    world.store.evict(extent.file);
                }
                self.prefetched += u64::from(matches!(outcome, Outcome::Done { bytes: 1.., .. }));
            }
            (Action::ReadManifest { file, user }, _) => {
                world.catalog.finished(file, user);
            }
            _ => {}
        }
        if let Some(stream) = world.fetches.finish(now, action, outcome).and_then(|id| streams.by_id(id)) {
            stream.finished(world, action, outcome);
        }
    }

    /// Finds room for a file that was just opened on the source, by a fetch or for a reader that missed.
    /// It counts as checked against the source now. Placing a held file again replaces its room.
    pub fn place(&mut self, now: Time, file: FileId, bytes: u64) -> Placement {
        let World { store, fetches, .. } = &mut self.world;
        let placement = store.place(now, file, bytes, fetches.is_fetching(file));
        store.mark_checked(file, now, fetches.is_fetching_vouched(file));
        placement
    }

    /// As `place`, for a file that a user asked for: on disk or nowhere. A pinned file is never evicted.
    pub fn place_on_disk(&mut self, now: Time, file: FileId, bytes: u64, pin: bool) -> Placement {
        self.world.store.place_on_disk(now, file, bytes, pin)
    }

    /// Finds room in a large file's sparse copy for bytes that a reader's miss has brought: on disk or nowhere.
    pub fn place_range(&mut self, now: Time, extent: Extent) -> Placement {
        self.set_time(now);
        self.world.store.place_range(extent, self.world.tree.size(extent.file))
    }

    /// Pins or unpins a file that is on disk.
    pub fn set_pinned(&mut self, file: FileId, pinned: bool) {
        self.world.store.set_pinned(file, pinned);
    }

    /// A file is on disk from an earlier run, unchecked.
    pub fn restore_file(&mut self, file: FileId, bytes: u64, pinned: bool) {
        self.world.store.restore(file, bytes, pinned);
    }

    /// A sparse copy with these ranges of the file is on disk from an earlier run.
    pub fn restore_ranges(&mut self, file: FileId, ranges: &[Range<u64>]) {
        self.world.store.restore_ranges(file, ranges, self.world.tree.size(file));
    }

    /// The caller no longer holds the file: it changed, was damaged, or could not be stored.
    pub fn dropped(&mut self, file: FileId) {
        self.world.store.forget(file);
    }

    /// Files to evict now, such as those of the RAM window that have been read.
    pub fn take_evictions(&mut self) -> Vec<FileId> {
        self.world.store.take_evictions()
    }

    /// Ranges to drop from RAM now.
    pub fn take_released(&mut self) -> Vec<Extent> {
        self.world.store.take_released()
    }

    pub fn next_task(&mut self, now: Time) -> Option<Task> {
        self.set_time(now);
        self.streams.next_task(&self.world)
    }

    pub fn answer(&mut self, now: Time, answer: Answer) {
        self.set_time(now);
        if let Some(stream) = self.streams.by_id(answer.stream) {
            stream.recogniser.answer(&mut self.world, answer.search, answer.result);
        }
    }

    /// When to drain the plan again if nothing happens. `None` once every job is idle.
    pub fn next_wake(&self) -> Option<Time> {
        self.streams.next_wake(&self.world)
    }

    pub fn report(&self, _now: Time) -> PlanReport {
        let (world, records) = (&self.world, self.streams.records());
        PlanReport {
            streams: self.streams.all.iter().filter_map(|stream| stream.status(world).report()).collect(),
            notes: world.catalog.notes(&world.tree, |known| self.streams.might_need(world, known)),
            disk_bytes: world.store.disk_bytes,
            memory_bytes: world.store.memory_bytes(),
            pinned_bytes: world.store.pinned_bytes,
            fetches_in_flight: world.fetches.count(),
            prefetched: self.prefetched,
            wasted: world.store.wasted,
            records: records.opens,
            record_hits: records.hits,
        }
    }

    /// Totals since the engine began.
    pub fn usage(&self) -> Usage {
        let mut usage = self
            .meter
            .usage(self.streams.all.iter().map(|stream| stream.status(&self.world).usage()).collect());
        usage.scout_trouble = self
            .streams
            .all
            .iter()
            .find_map(|stream| stream.recogniser.scouted.trouble)
            .or(usage.scout_trouble);
        usage
    }

    /// Epochs that ended since the last call, each with its stream's sentence.
    pub fn take_finished_epochs(&mut self) -> Vec<(String, EpochReport)> {
        self.world.finished_epochs.drain(..).rev().collect()
    }

    /// What was learned since the last call. With `closing`, that includes epochs still under way.
    pub fn take_learned(&mut self, closing: bool) -> Vec<Learned> {
        if closing {
            self.streams
                .all
                .iter_mut()
                .for_each(|stream| stream.recogniser.record_unfinished(&mut self.world));
        }
        self.world.archive.take_unsaved()
    }

    /// Takes a record from an earlier run. One that is damaged or too new is ignored.
    pub fn restore_learned(&mut self, record: &Learned) {
        self.world.archive.restore(record);
    }

    pub fn tree(&self) -> &Tree {
        &self.world.tree
    }
}
