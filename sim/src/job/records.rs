//! Turns a recording of a job that reads records inside large files into a job.
//!
//! A read of a range that is in place never reaches the mount. So the scout's orders say what the job read, and its
//! reports of progress say when.

use std::collections::BTreeMap;
use std::time::Duration;

use foreread_predictor::{Event, Extent, FileId, PAGE, Reader, UserId, disk_cost};
use foreread_proto::units::format_duration;
use hashbrown::{HashMap, HashSet};

use super::infer::{MAX_SIZE, NO_STEP, STALLED_SHARE};
use super::{Batch, FILE_SIZE, Job, Open, PREFETCH_FACTOR, Phase, Scripted, Timing};
use crate::recording::{Missed, Recording};
use crate::{Micros, counted, micros, quantile};

/// A longer range is replayed as this long.
const MAX_RANGE: u64 = 64 << 20;
const MAX_WORKERS: u64 = 1024;
/// The job's pace is taken over this many batches at a time, since a report may come late.
const STRETCH: usize = 8;

/// One loader's epoch.
#[derive(Default)]
struct Order {
    user: UserId,
    /// When its scout set out.
    began: Micros,
    spread: u64,
    /// The ranges and whole files of each sample.
    samples: BTreeMap<u64, Vec<Extent>>,
    /// When the job had read how many samples. Both ascend.
    reports: Vec<(Micros, u64)>,
}

impl Order {
    fn done(&self) -> u64 {
        self.reports.last().map_or(0, |&(_, done)| done)
    }

    /// When the job had read this many samples.
    fn time_of(&self, done: u64) -> Micros {
        let report = self.reports.get(self.reports.partition_point(|&(_, reported)| reported < done));
        report.or(self.reports.last()).map_or(self.began, |&(at, _)| at)
    }

    /// The usual step between two reports.
    fn batch_size(&self) -> u64 {
        let mut steps: Vec<u64> = self.reports.windows(2).map(|pair| pair[1].1 - pair[0].1).collect();
        quantile(&mut steps, 0.25).unwrap_or(self.done()).max(1)
    }
}

/// The orders that have ranges and reports, in the order that the job took them up.
fn orders(recording: &Recording) -> Vec<Order> {
    let mut all: BTreeMap<(UserId, u64), Order> = BTreeMap::new();
    for told in &recording.script {
        let Event::Forecast { user, ref forecast } = told.event else { continue };
        let order =
            all.entry((user, forecast.id)).or_insert(Order { user, began: told.at, ..Order::default() });
        order.spread = order.spread.max(forecast.spread.into());
        for read in &forecast.reads {
            let next = order.samples.last_key_value().map_or(0, |(last, _)| last.saturating_add(1));
            let extent = Extent { len: read.extent.len.min(MAX_RANGE), ..read.extent };
            order.samples.entry(read.sample.unwrap_or(next)).or_default().push(extent);
        }
        // Of a job that has gone far past all that was named, nothing is known.
        let known = 2 * order.samples.len() as u64 + 1024;
        if let Some(done) = forecast.done.map(|done| done.min(known)).filter(|&done| done > order.done()) {
            order.reports.push((told.at, done));
        }
    }
    let has_ranges = |order: &Order| order.samples.values().flatten().any(|extent| extent.len > 0);
    let mut orders: Vec<Order> =
        all.into_values().filter(|order| order.done() > 0 && has_ranges(order)).collect();
    orders.sort_by_key(|order| order.time_of(1));
    orders
}

/// A batch, before it has its place in the job.
struct Draft<'a> {
    order: &'a Order,
    samples: std::ops::Range<u64>,
    worker: u32,
    /// When its worker could begin it, and when the job had it.
    allowed: Micros,
    taken: Micros,
}

struct Builder<'a> {
    recording: &'a Recording,
    timing: &'a Timing,
    job: Job,
    /// When each event of the script happened.
    times: Vec<Micros>,
    /// The job's, without the scouts' own.
    misses: Vec<Missed>,
    /// A record is known by its longest range.
    ids: HashMap<Extent, FileId>,
    /// When the job, as recorded, was done with the last phase.
    ended: Micros,
}

impl Job {
    /// `None` unless a scout has named ranges, and reported that the job read them.
    pub(super) fn from_records(recording: &Recording, timing: &Timing) -> Option<Job> {
        let orders = orders(recording);
        if orders.is_empty() {
            return None;
        }
        let mut builder = Builder::new(recording, timing, &orders);
        // Ranks read side by side, and make one epoch together.
        let mut start = 0;
        while let Some(first) = orders.get(start) {
            let middle = first.time_of(first.done().div_ceil(2));
            let ranks = orders[start..].iter().take_while(|order| order.time_of(1) <= middle).count();
            builder.add_epoch(&orders[start..start + ranks]);
            start += ranks;
        }
        let mut job = builder.job;
        if job.batches.iter().all(|batch| batch.step == 0) && timing.step.is_none() {
            job.warnings.push(NO_STEP.into());
        }
        Some(job)
    }
}

impl<'a> Builder<'a> {
    fn new(recording: &'a Recording, timing: &'a Timing, orders: &[Order]) -> Builder<'a> {
        let (warnings, warm_start) = (recording.warnings(), recording.warm_start.clone());
        let mut job = Job { nodes: 1, all_nodes: 1, warnings, warm_start, ..Job::default() };
        let reads = || orders.iter().flat_map(|order| order.samples.values().flatten());
        let files: HashSet<FileId> = reads().map(|extent| extent.file).collect();
        let ids = files.iter().map(|file| file.0 + 1).fold(recording.tree.id_limit(), u32::max);
        let size = |id| recording.tree.size(FileId(id)).unwrap_or(FILE_SIZE).min(MAX_SIZE);
        job.sizes = (0..ids).map(size).collect();
        job.dataset_files = files.len() as u64;
        job.dataset_bytes = files.iter().map(|&file| disk_cost(job.size(file))).sum();
        let others = recording.opens.iter().filter(|open| !files.contains(&open.file)).count();
        if others * 20 > reads().count() {
            let opens = counted(others as u64, "open");
            job.warnings.push(format!("{opens} of files that no scout named are left out of the replay"));
        }

        let (mut times, mut scouts) = (Vec::new(), HashSet::new());
        for told in recording.script.iter().filter(|told| !matches!(told.event, Event::Manifest { .. })) {
            if let Event::Forecast { forecast, .. } = &told.event {
                scouts.extend(Some(forecast.sender).filter(|&thread| thread != 0));
            }
            let delay = Some(told.at - times.last().unwrap_or(&told.at));
            job.script.push(Scripted { lead: 0, before_phase: false, delay, event: told.event.clone() });
            times.push(told.at);
        }
        let misses = recording.misses.iter().filter(|miss| !scouts.contains(&miss.thread)).copied().collect();
        Builder { recording, timing, job, times, misses, ids: HashMap::new(), ended: 0 }
    }

    fn add_epoch(&mut self, ranks: &[Order]) {
        let batch_size = self.timing.batch_size.map_or(ranks[0].batch_size(), |size| size.max(1).into());
        let prefetch_factor = u64::from(self.timing.prefetch_factor.unwrap_or(PREFETCH_FACTOR).max(1));
        let shown = ranks[0].spread / batch_size / prefetch_factor;
        let each = self.timing.workers.map_or(shown, u64::from).min(MAX_WORKERS);
        let (has_workers, each) = (each > 0, each.max(1));
        let ahead = if has_workers { each * prefetch_factor } else { 1 };
        let mut drafts = Vec::new();
        for (rank, order) in (0..).zip(ranks) {
            for number in 0..order.done().div_ceil(batch_size) {
                let samples = number * batch_size..order.done().min((number + 1) * batch_size);
                let allowed = match (number + 1).saturating_sub(ahead) {
                    0 => order.began,
                    earlier => order.time_of(earlier * batch_size),
                };
                let (worker, taken) = ((rank * each + number % each) as u32, order.time_of(samples.end));
                drafts.push(Draft { order, samples, worker, allowed, taken });
            }
        }
        drafts.sort_by_key(|draft| draft.taken);
        let workers = each as u32 * ranks.len() as u32;
        // Ranks without workers each take their own steps. Any others share one accelerator.
        let sharers = if has_workers { ranks.len() as u64 } else { 1 };
        let shown = self.step(&drafts, workers, has_workers) * ranks.len() as u64;
        let step = self.timing.step.map_or(shown, micros) / sharers;

        self.job.epochs += 1;
        let first = self.job.batches.len();
        drafts.iter().for_each(|draft| self.add_batch(draft, step));
        let began = ranks.iter().map(|order| order.began).min().unwrap_or(0);
        self.job.phases.push(Phase {
            gap: began.saturating_sub(self.ended),
            batches: first..self.job.batches.len(),
            workers,
            ahead: ahead as usize * ranks.len(),
            own_steps: (!has_workers).then_some(workers),
        });
        self.ended = drafts.last().map_or(began, |last| last.taken) + step;
        let readers = counted(workers.into(), if has_workers { "worker" } else { "reader" });
        let step = format_duration(Duration::from_micros(step));
        self.job.summary = format!("{readers}, a batch of {} every {step}", counted(batch_size, "record"));
    }

    /// The mean time from one batch to the next, where the accelerator set it.
    fn step(&self, drafts: &[Draft], workers: u32, has_workers: bool) -> Micros {
        let (mut time, mut batches) = (0, 0);
        for start in (0..drafts.len().saturating_sub(1)).step_by(STRETCH) {
            let end = (start + STRETCH).min(drafts.len() - 1);
            let (from, to) = (drafts[start].taken, drafts[end].taken);
            let until = |at: Micros| self.misses.partition_point(|miss| miss.ended <= at);
            let waits = self.misses[until(from)..until(to)].iter().map(|miss| Micros::from(miss.waited));
            let waited = waits.sum::<Micros>() / Micros::from(workers);
            if !has_workers {
                time += (to - from).saturating_sub(waited);
            } else if (waited as f64) < STALLED_SHARE * (to - from) as f64 {
                time += to - from;
            } else {
                continue;
            }
            batches += (end - start) as u64;
        }
        time.checked_div(batches).unwrap_or(0)
    }

    fn add_batch(&mut self, draft: &Draft, step: Micros) {
        let reader = Reader { thread: 1000 + draft.worker, user: draft.order.user };
        let work = self.timing.sample_time.map_or(0, |time| u32::try_from(micros(time)).unwrap_or(u32::MAX));
        let mut files = Vec::new();
        for sample in draft.samples.clone() {
            let reads = self.reads_of(draft.order, sample);
            let (whole, ranges): (Vec<Extent>, _) = reads.into_iter().partition(|extent| extent.len == 0);
            if whole.is_empty() || !ranges.is_empty() {
                files.push(self.id_of(ranges));
            }
            files.extend(whole.iter().map(|extent| extent.file));
        }
        let told = self.times.partition_point(|&at| at <= draft.allowed) as u32;
        let batch = Batch { opens: 0..0, worker: Some(draft.worker), epoch: self.job.epochs, step, told };
        self.job.push_batch(files.into_iter().map(|file| Open { file, reader, work }), batch);
    }

    /// The job read its first samples before the scout could name them. Each is taken to be like the first that
    /// was named, at another place.
    fn reads_of(&self, order: &Order, sample: u64) -> Vec<Extent> {
        match order.samples.first_key_value() {
            Some((&first, reads)) if sample < first => {
                let Some(&like) = reads.iter().max_by_key(|extent| extent.len) else { return Vec::new() };
                let room = self.recording.tree.size(like.file).unwrap_or(0).saturating_sub(like.len).max(1);
                let scattered =
                    (self.job.opens.len() as u64 + sample + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
                vec![Extent { offset: scattered % room, ..like }]
            }
            _ => order.samples.get(&sample).cloned().unwrap_or_default(),
        }
    }

    fn id_of(&mut self, mut ranges: Vec<Extent>) -> FileId {
        let mut seen = HashSet::new();
        ranges.retain(|&range| seen.insert(range));
        let nothing = Extent { file: FileId::ROOT, offset: 0, len: 0 };
        let longest = ranges.iter().copied().max_by_key(|range| range.len).unwrap_or(nothing);
        *self.ids.entry(longest).or_insert_with(|| {
            self.job.sizes.push(longest.blocks(PAGE).count() as u64 * PAGE);
            self.job.records.push(ranges);
            FileId(self.job.sizes.len() as u32 - 1)
        })
    }
}
