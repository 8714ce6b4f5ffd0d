//! Runs the predictor: tells it what happens, and has its plan carried out.

mod actions;
mod mailbox;
mod recorder;

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::Pool;
use foreread_predictor::{Engine, Event, FileId, Settings, Time, Tuning};
use foreread_proto::text::printable;
use foreread_proto::trace::Record;
use foreread_proto::units::{format_count, format_duration};
use lru::LruCache;
use parking_lot::MutexGuard;

pub use mailbox::{Mailbox, Message};

use super::counters::Counters;
use super::data::descriptor_share;
use super::state::State;
use super::{Volume, bounded};
use crate::config::Config;
use recorder::Recorder;

/// How often a busy mount looks at the cache disk's free space.
const BUDGET_INTERVAL: Duration = Duration::from_secs(1);
/// How long after its last work the mount gives freed memory back.
const TIDY_DELAY: Duration = Duration::from_millis(200);
/// Opens are counted for this many of the latest files.
const COUNTED_FILES: usize = 4096;
/// A thread each. The predictor keeps to `max-fetches`, and this bounds even that.
const MAX_ACTIONS: usize = 1024;

pub struct Planner {
    pub engine: Engine,
    pub tuning: Tuning,
    pub open_counts: LruCache<FileId, u64>,
    now: Time,
    settings: Settings,
    /// When the budgets are next looked at.
    pub budgets_due: Time,
    recorder: Option<Recorder>,
    free_searchers: usize,
    searchers: Pool,
    fetchers: Pool,
    is_closed: bool,
}

impl Planner {
    pub fn new(config: &Config, restarts: u32, counters: Arc<Counters>) -> anyhow::Result<Planner> {
        let tuning = config.tuning.clone();
        let settings = Settings {
            disk_bytes: 0,
            memory_bytes: 0,
            metadata_ttl: config.metadata_ttl,
            tuning: tuning.clone(),
        };
        let recorder = config.trace.as_ref().map(|path| Recorder::start(path, config, restarts, counters));
        // This count keeps to the cgroup's CPU quota.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Planner {
            engine: Engine::new(settings.clone()),
            tuning,
            open_counts: bounded(COUNTED_FILES),
            now: Time::ZERO,
            settings,
            budgets_due: Time::ZERO,
            recorder: recorder.transpose()?,
            free_searchers: cores,
            searchers: Pool::new("search", cores),
            fetchers: Pool::new("prefetch", MAX_ACTIONS),
            is_closed: false,
        })
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn record(&mut self, record: Record) {
        if let Some(recorder) = &mut self.recorder {
            recorder.record(self.now, record);
        }
    }

    fn observe(&mut self, event: &Event) {
        match *event {
            Event::Open { file, .. } => *self.open_counts.get_or_insert_mut(file, || 0) += 1,
            Event::Removed { id } => drop(self.open_counts.pop(&id)),
            _ => {}
        }
        self.engine.observe(self.now, event);
    }

    fn log_epochs(&mut self) {
        for (sentence, epoch) in self.engine.take_finished_epochs() {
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
}

/// Lets this thread run only on a core that nothing else wants.
fn yield_to_everything() {
    // SAFETY: all zeroes is a valid `sched_param`, and the call only reads it.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
}

fn give_back_freed_memory() {
    // SAFETY: the call takes no pointer, and may be made at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

impl Volume {
    /// The planner, told all the news. The state must not be locked.
    pub(super) fn planner(&self) -> MutexGuard<'_, Planner> {
        let mut planner = self.planner.lock();
        let (now, messages) = (self.clock.now(), self.mailbox.take());
        for (at, message) in messages {
            planner.now = planner.now.max(at);
            let now = planner.now;
            match message {
                Message::Record(record) => {
                    if let Record::Event(event) = &record {
                        planner.observe(event);
                    }
                    planner.record(record);
                }
                // It may have been placed again since.
                Message::Dropped(file) if self.state().copies.contains_key(&file) => {}
                Message::Dropped(file) => planner.engine.dropped(file),
                Message::Finished(action, outcome) => planner.engine.finished(now, action, outcome),
                Message::Answer(answer) => {
                    planner.free_searchers += 1;
                    planner.engine.answer(now, *answer);
                }
                Message::Wake => {}
            }
        }
        planner.now = planner.now.max(now);
        planner
    }

    pub(super) fn evict_all(&self, state: &mut State, files: impl IntoIterator<Item = FileId>) {
        self.counters.evictions.add(files.into_iter().filter(|&file| state.evict(file)).count() as u64);
    }

    pub(super) fn set_budgets(&self, planner: &mut Planner, disk_bytes: u64) {
        let max_fetches = planner.tuning.max_fetches.min(descriptor_share() as u32);
        let tuning = Tuning { max_fetches, ..planner.tuning.clone() };
        let settings =
            Settings { disk_bytes, memory_bytes: self.memory.window(), tuning, ..planner.settings };
        if settings != planner.settings {
            planner.settings = settings.clone();
            planner.engine.configure(settings);
        }
    }

    /// Draws up the plan whenever there is news, and sleeps for good while there is none.
    pub(super) fn drive(&self) {
        loop {
            let wake = self.carry_out_plan();
            self.mailbox.rest();
            let tidy_at = self.clock.now() + TIDY_DELAY;
            if !self.mailbox.await_news(Some(wake.map_or(tidy_at, |wake| wake.min(tidy_at))))
                && wake.is_none_or(|wake| wake > tidy_at)
            {
                give_back_freed_memory();
                self.mailbox.await_news(wake);
            }
        }
    }

    /// Returns when to do so again if nothing happens.
    fn carry_out_plan(&self) -> Option<Time> {
        let mut planner = self.planner();
        let now = planner.now;
        if planner.is_closed {
            return None;
        }
        if now >= planner.budgets_due {
            planner.budgets_due = now + BUDGET_INTERVAL;
            self.set_budgets(&mut planner, self.store.room());
            self.announce_jobs(&planner);
        }
        let actions: Vec<_> = std::iter::from_fn(|| planner.engine.next_action(now)).collect();
        let tasks: Vec<_> =
            (0..planner.free_searchers).map_while(|_| planner.engine.next_task(now)).collect();
        planner.free_searchers -= tasks.len();
        planner.log_epochs();
        planner.engine.take_learned(false).into_iter().for_each(|learned| self.store.index.learn(learned));
        let (evictions, wake) = (planner.engine.take_evictions(), planner.engine.next_wake());
        let (fetchers, searchers) = (planner.fetchers.clone(), planner.searchers.clone());
        let mut state = self.state();
        self.evict_all(&mut state, evictions);
        drop(planner);
        drop(state);

        for action in actions {
            self.defer(&fetchers, move |volume| {
                volume.mailbox.send(Message::Finished(action, volume.act(action)))
            });
        }
        for task in tasks {
            self.defer(&searchers, move |volume| {
                yield_to_everything();
                volume.mailbox.send(Message::Answer(Box::new(task.run())));
            });
        }
        wake
    }

    pub(super) fn close_plan(&self) {
        let mut planner = self.planner();
        planner.is_closed = true;
        planner.engine.take_learned(true).into_iter().for_each(|learned| self.store.index.learn(learned));
        planner.log_epochs();
        planner.recorder.take().into_iter().for_each(Recorder::finish);
    }
}
