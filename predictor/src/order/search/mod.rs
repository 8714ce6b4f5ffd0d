//! The search for the order behind some opens.
//!
//! A search is a list of stages, each a [`Strategy`] with a guess at its chance of success, run in order of cost
//! over chance. A strategy puts its candidates through a cheap sieve, and the few that pass are shuffled in full
//! and scored. A candidate is accepted only if its score outweighs the number of candidates by a wide margin,
//! so a poor guess at a chance costs time, and never yields a wrong order.

mod clues;
mod deal;
mod lanes;
mod learning;
mod samplers;
mod score;
mod seeds;
mod sieve;
mod splits;
mod stages;
mod strategy;
mod sublists;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use super::mt::Mt;
use super::sublist::Tie;
use super::{Order, Simd, Subset};
use clues::Clues;
pub use learning::Recording;
use stages::Stage;
use strategy::{Runner, Strategy};

/// Short enough to make way for a likelier stage, long enough to hide the cost of handing it out.
const SLICE: Duration = Duration::from_millis(25);
/// A stage up to this cost starts on the least evidence that could suffice, and is repeated as more arrives.
const CHEAP: Duration = Duration::from_millis(30);
/// A stage that failed on ample evidence gets further tries only up to this cost, and at this share of its chance.
const WORTH_RETRYING: Duration = Duration::from_millis(250);
const CHANCE_ON_RETRY: f64 = 0.03;

/// One reader's first opens of an epoch, as indices into the list, immediate repeats removed.
#[derive(Clone, Debug, Default)]
pub struct ReaderOpens {
    /// 0 where pids are hidden: the opens of all readers are then mixed in one list.
    pub thread: u32,
    pub indices: Vec<u32>,
    /// For each open, how long the reader had been busy elsewhere since its last, waits for the source aside.
    pub pauses: Vec<Duration>,
}

/// The pair search needs each reader's opens up to the epoch's 228th position; past 1,024 in all they are unused.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub n: u32,
    /// In ascending thread order.
    pub readers: Vec<ReaderOpens>,
    /// Known from an earlier epoch or run.
    pub batch_size: Option<u32>,
    /// Orders that this dataset had before, the latest first. They and their neighbours are tried first.
    pub earlier: Vec<Order>,
    pub hinted_seeds: Vec<u64>,
}

/// What the list of the evidence is to the job's own.
#[derive(Clone, Debug)]
pub enum Scope {
    /// The same, but for a usual split.
    List,
    /// That, or a list from which the job took rows, perhaps after shuffling it.
    Sublists,
    /// The same files, as an earlier epoch read them.
    Recording(Arc<Recording>),
}

/// The job's own list, in terms of that of the evidence.
#[derive(Debug)]
pub enum Inferred {
    /// `len` of its rows, after `shuffle` if there is one.
    Sublist { shuffle: Option<Order>, len: u32, ties: Vec<Tie> },
    /// These rows. One past the end stands for an unknown file.
    Learned(Vec<u32>),
}

/// A search for the order behind some evidence, cheapest guesses first, cut into slices.
#[derive(Debug)]
pub struct Search {
    evidence: Evidence,
    clues: Arc<Clues>,
    /// The stages with work left, the next one last.
    queue: Vec<Stage>,
    progress: HashMap<(Strategy, Option<Subset>), Progress>,
    /// The splits that the opens keep within, each with its odds against there being none.
    splits: Vec<(Subset, f64)>,
    /// Each global generator where a slice last left it, so that the next need not run it from its start.
    streams: HashMap<u32, Mt>,
    simd: Simd,
}

/// A stage goes round its units as a ring, so that a fresh start on better evidence takes the untried ones first.
#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    cursor: u64,
    /// Of this round.
    done: u64,
    /// The evidence on which this round began.
    opens: usize,
    ample: bool,
    first_open: Option<u32>,
    /// Whether an earlier round failed on ample evidence.
    retry: bool,
}

/// A few tens of milliseconds of a search. It is `Send`, and shares nothing with other slices.
#[derive(Debug)]
pub struct Slice {
    stage: Stage,
    units: Range<u64>,
    clues: Arc<Clues>,
    stream: Option<Box<(u32, Mt)>>,
    simd: Simd,
}

#[derive(Debug, Default)]
pub struct SliceResult {
    found: Option<Order>,
    /// What that is an order of, if not the list itself.
    list: Option<Inferred>,
    splits: Vec<(Subset, f64)>,
    stream: Option<Box<(u32, Mt)>>,
}

impl Search {
    pub fn new(evidence: Evidence) -> Search {
        Search::within(evidence, Scope::List)
    }

    pub(crate) fn within(evidence: Evidence, scope: Scope) -> Search {
        let mut search = Search {
            clues: Arc::new(Clues::new(&evidence, scope)),
            evidence,
            queue: Vec::new(),
            progress: HashMap::new(),
            splits: Vec::new(),
            streams: HashMap::new(),
            simd: Simd::best(),
        };
        search.plan();
        search
    }

    /// Uses `simd` rather than the fastest instruction set, for benchmarks.
    pub fn with_simd(self, simd: Simd) -> Search {
        Search { simd, ..self }
    }

    /// Takes later evidence of the same epoch. Work already done is repeated only where that can help.
    pub fn update(&mut self, evidence: Evidence) {
        if evidence.n != self.evidence.n {
            self.progress.clear();
            self.splits.clear();
        }
        self.clues = Arc::new(Clues::new(&evidence, self.clues.scope.clone()));
        self.evidence = evidence;
        self.plan();
    }

    /// What the next slice's stage costs in all on one core, so that the caller can put the cheap stages of
    /// every list first and skip those that cannot pay. `None` while there is nothing to try.
    pub fn next_stage_cost(&self) -> Option<Duration> {
        self.queue.last().map(Stage::cost)
    }

    /// That cost over the stage's chance, in seconds: the lower, the sooner it should run.
    pub(crate) fn next_price(&self) -> Option<f64> {
        self.queue.last().map(Stage::seconds_per_success)
    }

    pub fn next_slice(&mut self) -> Option<Slice> {
        let stage = self.queue.last()?.clone();
        let progress = self.progress.entry(stage.key()).or_default();
        if progress.done == 0 {
            progress.opens = self.clues.opens();
            progress.ample = self.clues.is_ample(stage.bits);
            progress.first_open = self.clues.first_open();
        }
        let fitting = (SLICE.as_secs_f64() / stage.unit_seconds).max(1.0) as u64;
        let count = fitting.min(stage.units - progress.done).min(stage.units - progress.cursor);
        let units = progress.cursor..progress.cursor + count;
        progress.cursor = units.end % stage.units;
        progress.done += count;
        if progress.done == stage.units {
            self.queue.pop();
        }
        let stream = match stage.strategy {
            Strategy::Global { seed, .. } => self.streams.get(&seed).map(|mt| Box::new((seed, mt.clone()))),
            _ => None,
        };
        Some(Slice { stage, units, clues: Arc::clone(&self.clues), stream, simd: self.simd })
    }

    /// Takes a slice's result, and returns the order if it explains the evidence far beyond chance.
    pub fn finish(&mut self, result: SliceResult) -> Option<Order> {
        self.finish_with_list(result).map(|(order, _)| order)
    }

    pub(crate) fn finish_with_list(&mut self, result: SliceResult) -> Option<(Order, Option<Inferred>)> {
        self.streams.extend(result.stream.map(|stream| *stream));
        if !result.splits.is_empty() {
            splits::merge(&mut self.splits, result.splits);
            self.plan();
        }
        let found = result.found?;
        let order = match self.evidence.earlier.first() {
            Some(previous) if found.rule.is_none() => found.after(previous),
            _ => found,
        };
        Some((order, result.list))
    }

    /// For `status`: "sweeping all torch seeds, 41%".
    pub fn describe(&self) -> String {
        match self.queue.last() {
            Some(stage) => {
                let done = self.progress.get(&stage.key()).map_or(0, |progress| progress.done);
                format!("{}, {}%", stage.strategy.describe(), done * 100 / stage.units)
            }
            None if self.progress.values().any(|progress| progress.ample) => "no known shuffle fits".into(),
            None => "waiting for more opens".into(),
        }
    }

    fn plan(&mut self) {
        let clues = &self.clues;
        self.queue = stages::plan(&self.evidence, clues, &self.splits);
        self.queue.retain_mut(|stage| {
            let mut untried = Progress::default();
            let progress = self.progress.get_mut(&stage.key()).unwrap_or(&mut untried);
            progress.restart_if_outdated(stage, clues);
            if progress.retry {
                stage.chance *= CHANCE_ON_RETRY;
            }
            let ready = if stage.cost() <= CHEAP {
                clues.could_score(stage.bits)
            } else {
                clues.is_ample(stage.bits)
            };
            ready && progress.done < stage.units
        });
        self.queue.sort_by(|a, b| b.seconds_per_success().total_cmp(&a.seconds_per_success()));
    }
}

impl Progress {
    fn restart_if_outdated(&mut self, stage: &Stage, clues: &Clues) {
        // The first worker may be late, and the costly strategies rely on its opens.
        let missed_start = self.first_open != clues.first_open();
        let was_thin = !self.ample && 4 * clues.opens() >= 5 * self.opens;
        let has_doubled = clues.opens() >= 2 * self.opens && stage.cost() <= WORTH_RETRYING;
        if self.done > 0 && (missed_start || was_thin || has_doubled) {
            self.retry = !missed_start && self.ample && (self.retry || self.done == stage.units);
            self.done = 0;
        }
    }
}

impl Slice {
    /// What it takes on a typical core.
    pub fn cost(&self) -> Duration {
        self.stage.cost_of(self.units.end - self.units.start)
    }

    pub fn run(self) -> SliceResult {
        let Stage { strategy, subset, bits, .. } = self.stage;
        let clues = subset.map_or(Arc::clone(&self.clues), |subset| Arc::new(self.clues.within(&subset)));
        let mut result = Runner::new(&clues, bits, self.simd).run(&strategy, self.units, self.stream);
        let (Some(found), Some(subset)) = (&mut result.found, subset) else { return result };
        let Some(Inferred::Sublist { shuffle, len, ties }) = &mut result.list else {
            found.subset = found.subset.or(Some(subset));
            return result;
        };
        // A split of any size leaves the shuffled list's front or its back, and so needs no learning.
        let is_slice = |&start: &u32| ties.iter().all(|tie| tie.row == tie.index + start);
        match subset.len.checked_sub(*len).and_then(|rest| [0, rest].into_iter().find(is_slice)) {
            Some(start) => (found.subset, result.list) = (Some(Subset { start, len: *len, ..subset }), None),
            None => *shuffle = Some(Order::new(subset.shuffle, None)),
        }
        result
    }
}
