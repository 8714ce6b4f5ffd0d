//! Tells the predictor what has happened, and does to the cache what it decides.

use std::sync::Arc;

use foreread_predictor::budget::Available;
use foreread_predictor::{Arrival, Driver, Engine, Event, FileId, Learned, Settings, Step, Tier, Time};
use foreread_proto::text::printable;
use foreread_proto::trace::Record;
use foreread_proto::units::{format_count, format_duration};

use super::recorder::Recorder;
use crate::clock::Clock;
use crate::counters::Counters;
use crate::events::{Events, Message, Purpose, Waiter};
use crate::lru::{LruCache, bounded};
use crate::parts::Parts;
use crate::runs::RunMeters;
use crate::store::{Content, Place, Row, Store};

/// Opens are counted for this many of the latest files.
const COUNTED_FILES: usize = 4096;

pub struct Planner {
    store: Arc<Store>,
    events: Arc<Events>,
    counters: Arc<Counters>,
    clock: Clock,
    driver: Driver,
    pub settings: Settings,
    pub open_counts: LruCache<FileId, u64>,
    pub runs: RunMeters,
    now: Time,
    recorder: Option<Recorder>,
    waiters: Vec<Waiter>,
    is_closed: bool,
}

impl Planner {
    pub(super) fn new(
        parts: &Parts,
        settings: Settings,
        searchers: usize,
        recorder: Option<Recorder>,
    ) -> Planner {
        let (driver, open_counts) = (Driver::new(&settings, searchers), bounded(COUNTED_FILES));
        Planner {
            store: parts.store.clone(),
            events: parts.events.clone(),
            counters: parts.counters.clone(),
            clock: parts.clock,
            driver,
            settings,
            open_counts,
            runs: RunMeters::default(),
            now: Time::ZERO,
            recorder,
            waiters: Vec::new(),
            is_closed: false,
        }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn engine(&self) -> &Engine {
        self.driver.engine()
    }

    fn record(&mut self, record: Record) {
        if let Some(recorder) = &mut self.recorder {
            recorder.record(self.now, record);
        }
    }

    pub(super) fn catch_up(&mut self) {
        let now = self.clock.now();
        for (at, message) in self.events.take() {
            self.now = self.now.max(at);
            let engine = self.driver.engine_mut();
            match message {
                Message::Record(record) => {
                    if let Record::Event(event) = &record {
                        self.observe(event);
                    }
                    self.record(record);
                }
                Message::Admit(file, key, purpose) => self.admit(file, key, purpose),
                Message::AdmitRange(extent, answer) => {
                    let placement = engine.place_range(self.now, extent);
                    self.evict(placement.evict);
                    let _ = answer.try_send(placement.tier.is_some());
                }
                // It may have been placed again since.
                Message::Dropped(file)
                    if self
                        .store
                        .get(file)
                        .is_some_and(|content| matches!(content.place(), Place::Whole(_))) => {}
                Message::Dropped(file) => engine.dropped(file),
                Message::Finished(action, outcome) => engine.finished(self.now, action, outcome),
                Message::Answer(answer) => self.driver.answer(self.now, *answer),
                Message::Awaited(waiter) => self.waiters.push(waiter),
                Message::Wake => {}
            }
        }
        self.now = self.now.max(now);
    }

    fn observe(&mut self, event: &Event) {
        match *event {
            Event::Open { file, .. } => *self.open_counts.get_or_insert_mut(file, || 0) += 1,
            Event::Removed { id } => drop(self.open_counts.pop(&id)),
            _ => {}
        }
        self.driver.engine_mut().observe(self.now, event);
        self.runs.observe(self.now, event, self.driver.engine().tree(), &self.events.lineage);
    }

    fn admit(&mut self, file: FileId, key: u64, purpose: Purpose) {
        let engine = self.driver.engine_mut();
        let Some(content) = self.store.get(file).filter(|content| content.key == key) else { return };
        let pin = self.store.is_pinned(file) || purpose == Purpose::Keep { pin: true };
        let placement = match pin || matches!(purpose, Purpose::Keep { .. }) {
            true => engine.place_on_disk(self.now, file, content.size, pin),
            false => engine.place(self.now, file, content.size),
        };
        if placement.tier.is_none() {
            engine.dropped(file);
        }
        self.evict(placement.evict);
        self.store.set_pinned(file, pin && placement.tier.is_some());
        self.store.place(&content, placement.tier);
    }

    fn evict(&self, files: impl IntoIterator<Item = FileId>) {
        let evicted = files.into_iter().filter(|&file| self.store.evict(file)).count();
        self.counters.evictions.add(evicted as u64);
    }

    /// Only a copy on disk can be pinned. False if nothing changed.
    pub fn set_pinned(&mut self, file: FileId, pinned: bool) -> bool {
        let is_on_disk =
            self.store.get(file).is_some_and(|content| content.place() == Place::Whole(Tier::Disk));
        let changes = self.store.is_pinned(file) != pinned && (!pinned || is_on_disk);
        if changes {
            self.store.set_pinned(file, pinned);
            self.driver.engine_mut().set_pinned(file, pinned);
        }
        changes
    }

    pub fn restore(&mut self, content: &Content, row: &Row) {
        let (file, bytes, pinned) = (content.file, content.size, row.pinned);
        if content.place() == Place::ByRange {
            let ranges: Vec<_> = row.checksums.iter().map(|checksum| checksum.start..checksum.end).collect();
            self.driver.engine_mut().restore_ranges(file, &ranges);
            return self.record(Record::RestoredRanges { file, ranges });
        }
        self.driver.engine_mut().restore_file(file, bytes, pinned);
        self.record(Record::Restored { file, bytes, pinned });
    }

    pub fn restore_learned(&mut self, learned: Learned) {
        self.driver.engine_mut().restore_learned(&learned);
        self.record(Record::Learned(learned));
    }

    pub(super) fn set_budgets(&mut self, available: Available) {
        self.driver.configure(&self.settings, available);
    }

    /// What is left of the step is work for other threads.
    pub(super) fn step(&mut self) -> Step {
        let mut step = if self.is_closed { Step::default() } else { self.driver.step(self.now) };
        self.settle(&mut step);
        self.answer_waiters();
        step
    }

    fn answer_waiters(&mut self) {
        let engine = self.driver.engine();
        self.waiters.retain(|waiter| match engine.arrival(waiter.user, waiter.order) {
            Arrival::Pending => self.now < waiter.until,
            arrival => {
                let _ = waiter.answer.try_send(arrival);
                false
            }
        });
    }

    fn settle(&self, step: &mut Step) {
        self.evict(step.evictions.drain(..));
        for extent in step.released.drain(..) {
            if let Some(content) =
                self.store.get(extent.file).filter(|content| content.place() == Place::ByRange)
            {
                content.release(extent.offset..extent.offset.saturating_add(extent.len));
            }
        }
        step.learned.drain(..).for_each(|learned| self.store.directory().index().learn(learned));
        for (sentence, epoch) in &step.finished_epochs {
            tracing::info!(
                "epoch {} took {}: {} opens, {:.1}% hits, stalled {} ({})",
                epoch.number,
                format_duration(epoch.elapsed),
                format_count(epoch.opens),
                100.0 * epoch.hits as f64 / epoch.opens.max(1) as f64,
                format_duration(epoch.stalled),
                printable(sentence.as_bytes()),
            );
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(super) fn close(&mut self) {
        if std::mem::replace(&mut self.is_closed, true) {
            return;
        }
        let mut last = self.driver.close();
        self.settle(&mut last);
        self.recorder.take().into_iter().for_each(Recorder::finish);
    }
}
