//! Runs the predictor on a thread of its own, and has its plan carried out. No request waits for its lock.

mod actions;
mod load;
mod planner;
mod recorder;

use std::time::Duration;

use foreread_fuse_shim::Pool;
use foreread_predictor::budget::Available;
use foreread_predictor::{Settings, StreamReport, Time};
use parking_lot::{Mutex, MutexGuard};

use super::events::Message;
use super::fetch::Fetcher;
use super::handles::descriptor_share;
use super::source::Job;
use crate::config::Config;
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
    fetch: Fetcher,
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
    pub fn new(fetch: Fetcher, config: &Config, restarts: u32) -> anyhow::Result<Prefetcher> {
        let settings = Settings {
            disk_bytes: config.cache_size,
            memory_bytes: config.memory,
            metadata_ttl: config.metadata_ttl,
            tuning: config.tuning.clone(),
        };
        let recorder =
            config.trace.as_ref().map(|path| Recorder::start(path, config, restarts, fetch.counters.clone()));
        let cores = config.searchers();
        Ok(Prefetcher {
            fetch,
            planner: Mutex::new(Planner::new(fetch, settings, cores, recorder.transpose()?)),
            actions: Actions::new(fetch),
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
        self.fetch.cache.store.resize(config.cache_size);
        let mut planner = self.planner();
        (planner.settings.disk_bytes, planner.settings.tuning) = (config.cache_size, config.tuning.clone());
        drop(planner);
        self.update_budgets();
        self.fetch.events.send(Message::Wake);
    }

    /// Fits the plan to the cache disk's free space, and tells the throttle and the shared cache of the jobs.
    fn update_budgets(&self) {
        let (fetch, mut planner) = (self.fetch, self.planner());
        planner.set_budgets(Available {
            disk_bytes: fetch.cache.store.available(),
            fetches: descriptor_share().min(MAX_ACTIONS) as u32,
        });
        let streams = planner.engine().report(planner.now()).streams;
        drop(planner);
        if let Some(shared) = fetch.shared.cache {
            shared.set_epoch_time(streams.iter().map(epoch_time).max().unwrap_or_default());
        }
        let jobs = streams.iter().filter_map(|stream| {
            let uid = fetch.client.users.by_id(stream.user)?.credentials.uid;
            Some(Job {
                stream: stream.id,
                uid,
                root: fetch.names.path_of(stream.root),
                is_waiting: stream.bottleneck.is_some(),
            })
        });
        fetch.client.throttle.set_jobs(jobs.collect());
    }

    /// Draws up the plan whenever there is news, and sleeps for good while there is none.
    pub fn run(&'static self) {
        let (events, clock, mut budgets_due) = (&self.fetch.events, self.fetch.clock, BUDGET_INTERVAL);
        let mut load = Load::default();
        self.update_budgets();
        loop {
            if clock.now() >= budgets_due {
                budgets_due = clock.now() + BUDGET_INTERVAL;
                self.fetch.files.set_cores_saturated(load.is_saturated());
                self.update_budgets();
                self.fetch.cache.store.refresh(move || {
                    self.update_budgets();
                    events.send(Message::Wake);
                });
            }
            let wake = self.carry_out_plan();
            events.gather();
            let tidy_at = clock.now() + TIDY_DELAY;
            if !events.await_news(Some(wake.map_or(tidy_at, |wake| wake.min(tidy_at))))
                && wake.is_none_or(|wake| wake > tidy_at)
            {
                give_back_freed_memory();
                events.await_news(wake);
            }
        }
    }

    /// Returns when to do so again if nothing happens.
    fn carry_out_plan(&'static self) -> Option<Time> {
        let (step, events) = (self.planner().step(), &self.fetch.events);
        for action in step.actions {
            self.fetchers
                .spawn(move || events.send(Message::Finished(action, self.actions.carry_out(action))));
        }
        for task in step.tasks {
            self.searchers.spawn(move || {
                yield_to_everything();
                events.send(Message::Answer(Box::new(task.run())));
            });
        }
        step.wake_at
    }
}
