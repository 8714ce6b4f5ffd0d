//! Knows every open from the start, fetches ahead of them, and evicts as Belady does: what foreread would
//! do if it never had to guess. It has the room of foreread's disk and RAM together.

use foreread_predictor::{Action, FileId, Outcome, Placement, Settings, Time};

use super::Cache;
use super::belady::Belady;
use crate::job::Job;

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
    /// Evictions that the replay has yet to hear of.
    evicted: Vec<FileId>,
}

impl<'a> Oracle<'a> {
    pub fn new(job: &'a Job, node: u32, settings: &Settings) -> Oracle<'a> {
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
            lookahead: workers_lead + 2 * settings.tuning.max_fetches as usize,
            free_fetches: settings.tuning.max_fetches,
            evicted: Vec::new(),
        }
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

    fn take_evictions(&mut self) -> Vec<FileId> {
        std::mem::take(&mut self.evicted)
    }

    fn next_action(&mut self, _: Time) -> Option<Action> {
        while self.free_fetches > 0 && self.planned < self.begun + self.lookahead {
            let position = *self.positions.get(self.planned)? as usize;
            let open = self.job.opens[position];
            if self.is_begun[position] || self.kept.holds(open.file) {
                self.planned += 1;
                continue;
            }
            let placement = self.kept.admit(open.file);
            placement.tier?;
            self.evicted.extend(placement.evict);
            self.planned += 1;
            self.free_fetches -= 1;
            return Some(Action::Fetch { file: open.file, user: open.reader.user });
        }
        None
    }

    fn finished(&mut self, _: Time, _: Action, _: Outcome) {
        self.free_fetches += 1;
    }
}
