//! Tells the predictor what has happened, and does to the cache what it decides.

use foreread_predictor::budget::Available;
use foreread_predictor::{Arrival, Driver, Engine, Event, FileId, Learned, Settings, Step, Time};
use foreread_proto::text::printable;
use foreread_proto::trace::Record;
use foreread_proto::units::{format_count, format_duration};

use super::recorder::Recorder;
use crate::events::{Message, Purpose, Waiter};
use crate::fetch::Fetcher;
use crate::lru::{LruCache, bounded};
use crate::runs::RunMeters;

/// Opens are counted for this many of the latest files.
const COUNTED_FILES: usize = 4096;

pub struct Planner {
    fetch: Fetcher,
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
        fetch: Fetcher,
        settings: Settings,
        searchers: usize,
        recorder: Option<Recorder>,
    ) -> Planner {
        let (driver, open_counts) = (Driver::new(&settings, searchers), bounded(COUNTED_FILES));
        Planner {
            fetch,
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
        let (now, fetch) = (self.fetch.clock.now(), self.fetch);
        for (at, message) in fetch.events.take() {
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
                // It may have been placed again since.
                Message::Dropped(file)
                    if fetch.cache.get(file).is_some_and(|copy| copy.place().is_some()) => {}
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
        self.runs.observe(self.now, event, self.driver.engine().tree(), &self.fetch.events.lineage);
    }

    fn admit(&mut self, file: FileId, key: u64, purpose: Purpose) {
        let (fetch, engine) = (self.fetch, self.driver.engine_mut());
        let Some(object) = fetch.cache.get(file).filter(|object| object.key == key) else { return };
        let pin = fetch.cache.is_pinned(file) || purpose == Purpose::Keep { pin: true };
        let placement = match pin || matches!(purpose, Purpose::Keep { .. }) {
            true => engine.place_on_disk(self.now, file, object.size, pin),
            false => engine.place(self.now, file, object.size),
        };
        if placement.tier.is_none() {
            engine.dropped(file);
        }
        self.evict(placement.evict);
        fetch.cache.set_pinned(file, pin && placement.tier.is_some());
        fetch.cache.place(file, &object, placement.tier);
    }

    fn evict(&self, files: impl IntoIterator<Item = FileId>) {
        self.fetch
            .counters
            .evictions
            .add(files.into_iter().filter(|&file| self.fetch.cache.evict(file)).count() as u64);
    }

    /// Only a copy on disk can be pinned. False if nothing changed.
    pub fn set_pinned(&mut self, file: FileId, pinned: bool) -> bool {
        let cache = &self.fetch.cache;
        let changes = cache.is_pinned(file) != pinned
            && (!pinned || cache.get(file).is_some_and(|copy| copy.disk_copy().is_some()));
        if changes {
            cache.set_pinned(file, pinned);
            self.driver.engine_mut().set_pinned(file, pinned);
        }
        changes
    }

    pub fn restore_file(&mut self, file: FileId, bytes: u64, pinned: bool) {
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
        step.learned.drain(..).for_each(|learned| self.fetch.cache.store.index.learn(learned));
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

    pub fn close(&mut self) {
        self.is_closed = true;
        let mut last = self.driver.close();
        self.settle(&mut last);
        self.recorder.take().into_iter().for_each(Recorder::finish);
    }
}
