//! The caches that a replay compares: foreread's own predictor, and the baselines.

mod belady;
mod lru;
mod never_replace;
mod oracle;

use foreread_predictor::{Action, Engine, Event, FileId, Outcome, Placement, Settings, Tier, Time, Victims};
use serde::Serialize;

use crate::job::Job;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// The daemon's own predictor
    Foreread,
    /// No cache
    None,
    /// Evicts the least recently used file
    Lru,
    /// Fills once, and never evicts
    NeverReplace,
    /// Knows the future, and evicts by it, but never fetches ahead
    Belady,
    /// Knows the future, and fetches ahead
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

    pub(crate) fn start<'a>(self, job: &'a Job, node: u32, settings: &Settings) -> Box<dyn Cache + 'a> {
        match self {
            Policy::Foreread => Box::new(Engine::new(settings.clone())),
            Policy::None => Box::new(never_replace::NeverReplace::new(0)),
            Policy::Lru => Box::new(lru::Lru::new(settings.disk_bytes)),
            Policy::NeverReplace => Box::new(never_replace::NeverReplace::new(settings.disk_bytes)),
            Policy::Belady => Box::new(belady::Belady::new(job, node, settings.disk_bytes)),
            Policy::Oracle => Box::new(oracle::Oracle::new(job, node, settings)),
        }
    }
}

/// One node's cache. The replay moves the bytes and knows what is held; the cache only decides. The methods
/// mean what [`Engine`]'s of the same names do.
pub(crate) trait Cache {
    fn observe(&mut self, _now: Time, _event: &Event) {}

    /// The open at `position` in the job has begun. It comes before any `place` that it leads to.
    fn opened(&mut self, _position: u32, _file: FileId) {}

    /// Called only for a file that is not held.
    fn place(&mut self, now: Time, file: FileId, bytes: u64) -> Placement;

    fn next_action(&mut self, _now: Time) -> Option<Action> {
        None
    }

    fn finished(&mut self, _now: Time, _action: Action, _outcome: Outcome) {}

    fn take_evictions(&mut self) -> Vec<FileId> {
        Vec::new()
    }

    /// For what only the real predictor does: searches, timers and reports.
    fn engine(&mut self) -> Option<&mut Engine> {
        None
    }
}

fn on_disk(evict: Victims) -> Placement {
    Placement { tier: Some(Tier::Disk), evict }
}

impl Cache for Engine {
    fn observe(&mut self, now: Time, event: &Event) {
        Engine::observe(self, now, event);
    }

    fn place(&mut self, now: Time, file: FileId, bytes: u64) -> Placement {
        Engine::place(self, now, file, bytes)
    }

    fn next_action(&mut self, now: Time) -> Option<Action> {
        Engine::next_action(self, now)
    }

    fn finished(&mut self, now: Time, action: Action, outcome: Outcome) {
        Engine::finished(self, now, action, outcome);
    }

    fn take_evictions(&mut self) -> Vec<FileId> {
        Engine::take_evictions(self)
    }

    fn engine(&mut self) -> Option<&mut Engine> {
        Some(self)
    }
}
