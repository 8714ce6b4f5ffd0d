//! The caches that a replay compares: foreread's own predictor, and the baselines.

mod belady;
mod lru;
mod never_replace;
mod oracle;

use foreread_predictor::{Action, Driver, FileId, Outcome, Placement, Settings, Step, Tier, Time, Victims};
use serde::Serialize;

use crate::Setup;
use crate::job::Job;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// Predicts the job's order and fetches ahead, as a mount does
    Foreread,
    /// No cache: the bare NAS
    None,
    /// Evicts the least recently used file
    Lru,
    /// Fills once, and never evicts
    NeverReplace,
    /// The best that a cache can do without fetching ahead: it knows the future, and evicts by it
    Belady,
    /// A perfect prediction: it knows the future, and fetches ahead
    Oracle,
}

impl Policy {
    pub const ALL: [Policy; 6] =
        [Policy::Foreread, Policy::None, Policy::Lru, Policy::NeverReplace, Policy::Belady, Policy::Oracle];

    pub fn name(self) -> &'static str {
        match self {
            Policy::Foreread => "foreread",
            Policy::None => "none",
            Policy::Lru => "lru",
            Policy::NeverReplace => "never-replace",
            Policy::Belady => "belady",
            Policy::Oracle => "oracle",
        }
    }

    /// Whether a large file streams in while it is being read, rather than one read after another.
    pub(crate) fn reads_ahead(self) -> bool {
        matches!(self, Policy::Foreread | Policy::Oracle)
    }

    pub(crate) fn start<'a>(self, job: &'a Job, node: u32, setup: &Setup) -> Box<dyn Cache + 'a> {
        let settings = &setup.settings;
        match self {
            Policy::Foreread => {
                let metadata_ttl = settings.metadata_ttl.filter(|_| !setup.frozen);
                Box::new(Driver::new(
                    &Settings { metadata_ttl, ..settings.clone() },
                    setup.search_cores as usize,
                ))
            }
            Policy::None => Box::new(never_replace::NeverReplace::new(0)),
            Policy::Lru => Box::new(lru::Lru::new(settings.disk_bytes)),
            Policy::NeverReplace => Box::new(never_replace::NeverReplace::new(settings.disk_bytes)),
            Policy::Belady => Box::new(belady::Belady::new(job, node, settings.disk_bytes)),
            Policy::Oracle => Box::new(oracle::Oracle::new(job, node, setup)),
        }
    }
}

/// One node's cache. The replay moves the bytes and knows what is held; the cache only decides. The methods
/// mean what those of the same names do in the predictor.
pub(crate) trait Cache {
    /// The open at `position` in the job has begun. It comes before any `place` that it leads to.
    fn opened(&mut self, _position: u32, _file: FileId) {}

    /// Called only for a file that is not held.
    fn place(&mut self, now: Time, file: FileId, bytes: u64) -> Placement;

    fn step(&mut self, _now: Time) -> Step {
        Step::default()
    }

    fn finished(&mut self, _now: Time, _action: Action, _outcome: Outcome) {}

    /// For what only the real predictor does: events, searches, warm starts and reports.
    fn driver(&mut self) -> Option<&mut Driver> {
        None
    }
}

fn on_disk(evict: Victims) -> Placement {
    Placement { tier: Some(Tier::Disk), evict }
}

impl Cache for Driver {
    fn place(&mut self, now: Time, file: FileId, bytes: u64) -> Placement {
        self.engine_mut().place(now, file, bytes)
    }

    fn step(&mut self, now: Time) -> Step {
        Driver::step(self, now)
    }

    fn finished(&mut self, now: Time, action: Action, outcome: Outcome) {
        self.engine_mut().finished(now, action, outcome);
    }

    fn driver(&mut self) -> Option<&mut Driver> {
        Some(self)
    }
}
