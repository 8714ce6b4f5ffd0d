//! Runs the predictor on a thread of its own, and has its plan carried out. No request waits for its lock.

mod actions;
mod load;
mod planner;
mod recorder;

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::Pool;
use foreread_predictor::budget::Available;
use foreread_predictor::{Settings, StreamReport, Time};
use parking_lot::{Mutex, MutexGuard};

use crate::clock::Clock;
use crate::config::Config;
use crate::events::{Events, Message};
use crate::fetch::{KeptOpen, Prefetch};
use crate::namespace::Namespace;
use crate::parts::Parts;
use crate::source::{Client, Job, descriptor_share};
use crate::store::Store;
use actions::Actions;
use load::Load;
use planner::Planner;
use recorder::Recorder;

/// How often a busy mount looks at the cache disk's free space.
const BUDGET_INTERVAL: Duration = Duration::from_secs(1);
/// How long after its last work the mount gives freed memory back.
const TIDY_DELAY: Duration = Duration::from_millis(200);
/// A thread each, whatever `max-fetches` says.
const MAX_ACTIONS: usize = 1024;

pub struct Prefetcher {
    names: Arc<Namespace>,
    client: Arc<Client>,
    store: Arc<Store>,
    prefetch: Arc<Prefetch>,
    kept_open: Arc<KeptOpen>,
    events: Arc<Events>,
    clock: Clock,
    planner: Mutex<Planner>,
    actions: Actions,
    fetchers: Pool,
    searchers: Pool,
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

/// How long the stream's present epoch will take, at its pace so far.
fn epoch_time(stream: &StreamReport) -> Duration {
    let (elapsed, progress) = (stream.epoch.elapsed, stream.progress.unwrap_or(1.0));
    Duration::try_from_secs_f64(elapsed.as_secs_f64() / progress).unwrap_or(elapsed)
}

impl Prefetcher {
    pub fn new(parts: &Parts, config: &Config, restarts: u32) -> anyhow::Result<Prefetcher> {
        let settings = Settings {
            disk_bytes: config.cache_size,
            memory_bytes: config.memory,
            metadata_ttl: config.metadata_ttl,
            tuning: config.tuning.clone(),
        };
        let recorder =
            config.trace.as_ref().map(|path| Recorder::start(path, config, restarts, parts.counters.clone()));
        let cores = config.searchers();
        Ok(Prefetcher {
            names: parts.names.clone(),
            client: parts.client.clone(),
            store: parts.store.clone(),
            prefetch: parts.prefetch.clone(),
            kept_open: parts.kept_open.clone(),
            events: parts.events.clone(),
            clock: parts.clock,
            planner: Mutex::new(Planner::new(parts, settings, cores, recorder.transpose()?)),
            actions: Actions::new(parts),
            fetchers: Pool::new("prefetch", MAX_ACTIONS),
            searchers: Pool::new("search", cores),
        })
    }

    /// The planner, told all the news.
    pub fn planner(&self) -> MutexGuard<'_, Planner> {
        let mut planner = self.planner.lock();
        planner.catch_up();
        planner
    }

    /// Takes the new cache size and tuning.
    pub fn reconfigure(&self, config: &Config) {
        self.store.directory().resize(config.cache_size);
        let mut planner = self.planner();
        (planner.settings.disk_bytes, planner.settings.tuning) = (config.cache_size, config.tuning.clone());
        drop(planner);
        self.update_budgets();
        self.events.send(Message::Wake);
    }

    /// Fits the plan to the cache disk's free space, and tells the throttle and the shared cache of the jobs.
    fn update_budgets(&self) {
        let mut planner = self.planner();
        planner.set_budgets(Available {
            disk_bytes: self.store.directory().available(),
            fetches: descriptor_share().min(MAX_ACTIONS) as u32,
        });
        let streams = planner.engine().report(planner.now()).streams;
        drop(planner);
        if let Some(shared) = self.store.shared() {
            shared.set_epoch_time(streams.iter().map(epoch_time).max().unwrap_or_default());
        }
        let jobs = streams.iter().filter_map(|stream| {
            let uid = self.client.users().by_id(stream.user)?.credentials.uid;
            Some(Job {
                stream: stream.id,
                uid,
                root: self.names.path_of(stream.root),
                is_waiting: stream.bottleneck.is_some(),
            })
        });
        self.client.throttle().set_jobs(jobs.collect());
    }

    pub fn close(&self) {
        self.planner().close();
        self.events.send(Message::Wake);
    }

    /// Draws up the plan whenever there is news, and sleeps for good while there is none.
    pub fn run(self: Arc<Self>) {
        let (mut budgets_due, mut load) = (BUDGET_INTERVAL, Load::default());
        self.update_budgets();
        while !self.planner.lock().is_closed() {
            if self.clock.now() >= budgets_due {
                budgets_due = self.clock.now() + BUDGET_INTERVAL;
                self.prefetch.set_cores_saturated(load.is_saturated());
                self.update_budgets();
                let prefetcher = self.clone();
                self.store.directory().refresh(move || {
                    prefetcher.update_budgets();
                    prefetcher.events.send(Message::Wake);
                });
            }
            let wake = self.carry_out_plan();
            self.events.gather();
            self.await_news(wake);
        }
    }

    fn await_news(&self, wake: Option<Time>) {
        let tidy_at = self.clock.now() + TIDY_DELAY;
        let first_wake = wake.map_or(tidy_at, |wake| wake.min(tidy_at));
        if self.events.await_news(Some(first_wake)) || wake == Some(first_wake) {
            return;
        }
        if wake.is_none() {
            // Every job is idle. A close may wait for the source.
            let kept_open = self.kept_open.clone();
            self.fetchers.spawn(move || kept_open.close_all());
        }
        self.store.directory().close_descriptors();
        give_back_freed_memory();
        self.events.await_news(wake);
    }

    /// Returns when to do so again if nothing happens.
    fn carry_out_plan(self: &Arc<Self>) -> Option<Time> {
        let step = self.planner().step();
        for action in step.actions {
            let prefetcher = self.clone();
            self.fetchers.spawn(move || {
                let outcome = prefetcher.actions.carry_out(action);
                prefetcher.events.send(Message::Finished(action, outcome));
            });
        }
        for task in step.tasks {
            let events = self.events.clone();
            self.searchers.spawn(move || {
                yield_to_everything();
                events.send(Message::Answer(Box::new(task.run())));
            });
        }
        step.wake_at
    }
}
