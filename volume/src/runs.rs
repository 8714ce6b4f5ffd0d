//! Which `foreread run` a reader belongs to, so that runs which share a mount each get their own figures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_host::processes::{self, SHEPHERD};
use foreread_predictor::tree::Tree;
use foreread_predictor::{Event, Extent, Meter, Time, Usage};
use parking_lot::Mutex;

use crate::lru::{LruCache, bounded};

const MAX_THREADS: usize = 1 << 14;
const MAX_RUNS: usize = 256;
const MAX_ANCESTORS: usize = 64;
/// A thread's id is not used again sooner than this.
const THREAD_ID_LIFE: Duration = Duration::from_secs(5);

/// The pids of the runs that a thread descends from. One run may wrap another.
type Runs = Arc<[u32]>;

pub struct Lineage(Mutex<LruCache<u32, (Instant, Runs)>>);

impl Default for Lineage {
    fn default() -> Lineage {
        Lineage(Mutex::new(bounded(MAX_THREADS)))
    }
}

impl Lineage {
    /// Call it while the thread waits for its open. By the time that the open is counted, it may have ended.
    pub fn note(&self, thread: u32) {
        self.trace(thread, MAX_ANCESTORS);
    }

    fn trace(&self, process: u32, depth: usize) -> Runs {
        if let Some((noted, runs)) = self.0.lock().get(&process)
            && noted.elapsed() < THREAD_ID_LIFE
        {
            return runs.clone();
        }
        let runs = match processes::name_and_parent(process).filter(|_| depth > 0) {
            Some((name, parent)) if name.as_bytes() == SHEPHERD.to_bytes() => {
                self.trace(parent, depth - 1).iter().copied().chain([parent]).collect()
            }
            Some((_, parent)) => self.trace(parent, depth - 1),
            None => Runs::default(),
        };
        self.0.lock().put(process, (Instant::now(), runs.clone()));
        runs
    }

    fn runs_of(&self, thread: u32) -> Runs {
        self.0.lock().get(&thread).map(|(_, runs)| runs.clone()).unwrap_or_default()
    }
}

/// What each run has read, by its pid.
pub struct RunMeters(LruCache<u32, Meter>);

impl Default for RunMeters {
    fn default() -> RunMeters {
        RunMeters(bounded(MAX_RUNS))
    }
}

impl RunMeters {
    pub fn observe(&mut self, now: Time, event: &Event, tree: &Tree, lineage: &Lineage) {
        match *event {
            Event::Open { file, reader, .. }
            | Event::Close { file, reader, .. }
            | Event::Missed { extent: Extent { file, .. }, reader, .. } => {
                for &run in lineage.runs_of(reader.thread).iter() {
                    self.0.get_or_insert_mut(run, Meter::default).observe(now, event, tree.size(file), None);
                }
            }
            Event::Removed { .. } => {
                self.0.iter_mut().for_each(|(_, meter)| meter.observe(now, event, None, None))
            }
            _ => {}
        }
    }

    /// The run is forgotten, as its pid will be used again.
    pub fn end(&mut self, run: u32) -> Usage {
        self.0.pop(&run).unwrap_or_default().usage(Vec::new())
    }
}
