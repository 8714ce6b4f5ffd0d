//! Knows every open from the start, fetches ahead of them, and evicts as Belady does: what foreread would
//! do if it never had to guess. It has the room of foreread's disk and RAM together.

use foreread_predictor::budget::{self, Available};
use foreread_predictor::{Action, FileId, Outcome, Placement, Step, Time};

use super::Cache;
use super::belady::Belady;
use crate::Setup;
use crate::job::Job;
use crate::nas::TRIPS_FOR_A_FILE;

/// As foreread starts with. It covers the bursts of a job whose mean rate is low.
const MIN_FETCHES: u32 = 128;

/// Twice what one node reads during a fetch, at the job's own pace or the link's, whichever is slower.
fn useful_fetches(job: &Job, setup: &Setup) -> u32 {
    let bytes: f64 = job.opens.iter().map(|open| job.size(open.file) as f64).sum();
    let link_seconds = bytes / setup.nas.bandwidth as f64 * f64::from(job.all_nodes) / f64::from(job.nodes);
    let rate =
        job.opens.len() as f64 / f64::from(job.nodes) / job.ideal_seconds().max(link_seconds).max(1e-6);
    let latency = setup.nas.round_trip.as_secs_f64() * TRIPS_FOR_A_FILE as f64;
    ((2.0 * rate * latency) as u32).max(MIN_FETCHES).min(setup.settings.tuning.max_fetches)
}

pub struct Oracle<'a> {
    job: &'a Job,
    kept: Belady<'a>,
    /// The node's opens, and how many of them have been considered and have begun.
    positions: Vec<u32>,
    planned: usize,
    begun: usize,
    is_begun: Vec<bool>,
    lookahead: usize,
    free_fetches: u32,
}

impl<'a> Oracle<'a> {
    pub fn new(job: &'a Job, node: u32, setup: &Setup) -> Oracle<'a> {
        let settings = budget::for_plan(&setup.settings, Available::UNLIMITED);
        let fetches = useful_fetches(job, setup);
        let batch = job.opens.len().div_ceil(job.batches.len().max(1));
        let workers_lead =
            job.phases.iter().map(|phase| phase.ahead * batch).max().unwrap_or(0) / job.nodes as usize;
        Oracle {
            job,
            kept: Belady::new(job, node, settings.disk_bytes.saturating_add(settings.memory_bytes)),
            positions: job.positions_on(node).collect(),
            planned: 0,
            begun: 0,
            is_begun: vec![false; job.opens.len()],
            // Any further would take room from files that are kept for the next epoch.
            lookahead: workers_lead + 2 * fetches as usize,
            free_fetches: fetches,
        }
    }

    fn next_action(&mut self, evictions: &mut Vec<FileId>) -> Option<Action> {
        while self.free_fetches > 0 && self.planned < self.begun + self.lookahead {
            let position = *self.positions.get(self.planned)? as usize;
            let open = self.job.opens[position];
            if self.is_begun[position] || self.kept.holds(open.file) {
                self.planned += 1;
                continue;
            }
            let placement = self.kept.admit(open.file);
            placement.tier?;
            evictions.extend(placement.evict);
            self.planned += 1;
            self.free_fetches -= 1;
            return Some(Action::Fetch { file: open.file, user: open.reader.user, vouched: true });
        }
        None
    }
}

impl Cache for Oracle<'_> {
    fn opened(&mut self, position: u32, file: FileId) {
        self.begun += 1;
        self.is_begun[position as usize] = true;
        self.kept.opened(position, file);
    }

    /// A prefetch's room was set aside when it was asked for.
    fn place(&mut self, _: Time, file: FileId, _: u64) -> Placement {
        if self.kept.holds(file) { super::on_disk(Default::default()) } else { self.kept.admit(file) }
    }

    fn step(&mut self, _: Time) -> Step {
        let mut step = Step::default();
        step.actions = std::iter::from_fn(|| self.next_action(&mut step.evictions)).collect();
        step
    }

    fn finished(&mut self, _: Time, _: Action, _: Outcome) {
        self.free_fetches += 1;
    }
}
