//! A training job, with its waits for the source taken out, so that it can be run against any cache.
//!
//! Workers read batches, a bounded number ahead of an accelerator that takes them in order. The ranks of a
//! job move in step, so they count as one accelerator that is as fast as all of them together.

pub mod epochs;
mod generate;
mod infer;
mod pace;
mod records;

use std::ops::Range;
use std::time::Duration;

use foreread_predictor::{Event, Extent, FileId, Reader};
use hashbrown::HashMap;

pub use generate::{Description, Loader};

use crate::Micros;
use crate::recording::WarmStart;

/// PyTorch's default: each worker keeps this many batches ahead of the accelerator.
const PREFETCH_FACTOR: u32 = 2;
/// A typical image job, for whatever neither a trace nor a flag says.
const WORKERS: u32 = 4;
const BATCH_SIZE: u32 = 32;
const STEP_FOR_EACH_SAMPLE: Duration = Duration::from_millis(1);
const SAMPLE_TIME: Duration = Duration::from_micros(300);
pub const FILE_SIZE: u64 = 110_000;

/// The job's timings and shape, where the user knows better than the trace or the defaults.
#[derive(Clone, Debug, Default)]
pub struct Timing {
    /// For each rank.
    pub workers: Option<u32>,
    /// On one node.
    pub ranks: Option<u32>,
    pub batch_size: Option<u32>,
    pub prefetch_factor: Option<u32>,
    /// One accelerator's time for one batch.
    pub step: Option<Duration>,
    /// A worker's own time for one file.
    pub sample_time: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub struct Open {
    pub file: FileId,
    pub reader: Reader,
    /// Microseconds that the worker spends on the file, waits aside.
    pub work: u32,
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub opens: Range<u32>,
    /// `None`: whichever is free, since the trace does not tell its readers apart.
    pub worker: Option<u32>,
    /// Counted from 1. What comes before training is epoch 0.
    pub epoch: u32,
    pub step: Micros,
    /// How much of the script the predictor must have heard before this batch.
    pub told: u32,
}

/// A stretch of the job that starts only once all before it is done, such as an epoch with its own workers.
#[derive(Clone, Debug)]
pub struct Phase {
    /// How long the job is busy elsewhere first.
    pub gap: Micros,
    pub batches: Range<usize>,
    /// Worker `w` runs on node `w % nodes`.
    pub workers: u32,
    /// How many batches may be begun and not yet taken by the accelerator.
    pub ahead: usize,
    /// The loader has no workers: each of this many readers runs its own step, and reads nothing meanwhile.
    pub own_steps: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Scripted {
    /// How long before the next open it happened.
    pub lead: Micros,
    pub before_phase: bool,
    /// How long after the event before it comes by itself. `None`: not until a batch needs it.
    pub delay: Option<Micros>,
    pub event: Event,
}

#[derive(Default)]
pub struct Job {
    /// Batch after batch.
    pub opens: Vec<Open>,
    pub batches: Vec<Batch>,
    pub phases: Vec<Phase>,
    pub epochs: u32,
    /// Names, listings and hints, in order.
    pub script: Vec<Scripted>,
    /// Where in the script each directory is first listed.
    pub listings: HashMap<FileId, usize>,
    pub manifests: HashMap<FileId, Event>,
    /// A record inside a file has an id, as a file does, so that any cache can hold it. These are the ranges that each
    /// reads. They have the last ids.
    pub records: Vec<Vec<Extent>>,
    /// By id. It covers every id that the job mentions.
    pub sizes: Vec<u64>,
    /// The round trips that a reader with no cache adds for a file, by its failed lookups and its skips.
    pub extra_trips: HashMap<FileId, u8>,
    pub warm_start: WarmStart,
    pub dataset_files: u64,
    /// The room that the dataset takes on a cache disk.
    pub dataset_bytes: u64,
    /// The nodes that are simulated, and all that they stand for.
    pub nodes: u32,
    pub all_nodes: u32,
    /// What the nodes that are not simulated read in the first epoch, in order. It fills a shared cache.
    pub read_elsewhere: Vec<FileId>,
    /// The job's shape and pace, in words.
    pub summary: String,
    pub warnings: Vec<String>,
}

impl Job {
    pub fn size(&self, file: FileId) -> u64 {
        self.sizes.get(file.index()).copied().unwrap_or(0)
    }

    /// What a record reads. `None` for a file.
    pub fn record(&self, id: FileId) -> Option<&[Extent]> {
        let first = self.sizes.len() - self.records.len();
        self.records.get(id.index().checked_sub(first)?).map(Vec::as_slice)
    }

    /// Where in `opens` each of the node's opens is, in order.
    pub fn positions_on(&self, node: u32) -> impl DoubleEndedIterator<Item = u32> {
        let here = move |batch: &&Batch| batch.worker.unwrap_or(0) % self.nodes == node;
        self.batches.iter().filter(here).flat_map(|batch| batch.opens.clone())
    }

    /// The bytes a second that one node reads when it never waits.
    pub fn appetite(&self) -> u64 {
        let bytes: f64 = self.opens.iter().map(|open| self.size(open.file) as f64).sum();
        (bytes / self.ideal_seconds().max(1e-6) / f64::from(self.nodes)) as u64
    }

    /// How long the epochs take when every file is at hand, as on a local disk.
    pub fn ideal_seconds(&self) -> f64 {
        crate::replay::unhindered(self).seconds()
    }

    fn push_batch(&mut self, opens: impl Iterator<Item = Open>, batch: Batch) {
        let first = self.opens.len() as u32;
        self.opens.extend(opens);
        self.batches.push(Batch { opens: first..self.opens.len() as u32, ..batch });
    }
}

/// The deal of a job whose timings come from flags and defaults alone.
struct Deal {
    /// For each rank; 0 for a loader with no workers.
    workers: u32,
    batch_size: usize,
    prefetch_factor: u32,
    step: Duration,
    sample_time: Duration,
}

impl Deal {
    /// About what PyTorch takes to start an epoch's workers.
    const EPOCH_GAP: Micros = 50_000;

    fn new(timing: &Timing) -> Deal {
        let batch_size = timing.batch_size.unwrap_or(BATCH_SIZE).max(1);
        Deal {
            workers: timing.workers.unwrap_or(WORKERS),
            batch_size: batch_size as usize,
            prefetch_factor: timing.prefetch_factor.unwrap_or(PREFETCH_FACTOR).max(1),
            step: timing.step.unwrap_or(STEP_FOR_EACH_SAMPLE * batch_size),
            sample_time: timing.sample_time.unwrap_or(SAMPLE_TIME),
        }
    }

    /// Adds an epoch in which each rank reads its list, with new workers. Rank `r` is on node `r % nodes`.
    fn add_epoch(&self, job: &mut Job, ranks: &[Vec<FileId>]) {
        job.epochs += 1;
        let (rank_count, each) = (ranks.len() as u32, self.workers.max(1));
        let workers = rank_count * each;
        let synchronous = self.workers == 0;
        let work = u32::try_from(self.sample_time.as_micros()).unwrap_or(u32::MAX);
        let step = crate::micros(self.step) / if synchronous { 1 } else { Micros::from(rank_count) };
        let first_thread =
            if synchronous { 1000 } else { job.epochs.wrapping_mul(workers).wrapping_add(1000) };
        let first = job.batches.len();
        let steps = ranks.iter().map(|files| files.len().div_ceil(self.batch_size)).max().unwrap_or(0);
        for (turn, rank) in (0..steps).flat_map(|turn| (0..rank_count).map(move |rank| (turn, rank))) {
            let Some(files) = ranks[rank as usize].chunks(self.batch_size).nth(turn) else { continue };
            let within = turn as u32 % each;
            let reader =
                Reader { thread: first_thread.wrapping_add(rank * each + within), user: Default::default() };
            let (worker, told) = (Some(within * rank_count + rank), job.script.len() as u32);
            let opens = files.iter().map(|&file| Open { file, reader, work });
            job.push_batch(opens, Batch { opens: 0..0, worker, epoch: job.epochs, step, told });
        }
        let ahead = workers as usize * self.prefetch_factor as usize;
        let batches = first..job.batches.len();
        job.phases.push(Phase {
            gap: Deal::EPOCH_GAP,
            batches,
            workers,
            ahead,
            own_steps: synchronous.then_some(workers),
        });
    }

    fn summary(&self) -> String {
        let step = foreread_proto::units::format_duration(self.step);
        format!(
            "{}, batches of {}, {step} a step",
            crate::counted(self.workers.into(), "worker"),
            self.batch_size
        )
    }
}
