//! Turns a recording into a job.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::ensure;
use foreread_predictor::tree::Tree;
use foreread_predictor::{Event, FileId, Kind, disk_cost};
use foreread_proto::units::{format_count, format_duration};
use hashbrown::{HashMap, HashSet};

use super::pace::{Course, Pace, Stint};
use super::{
    BATCH_SIZE, Batch, Deal, FILE_SIZE, Job, Open, PREFETCH_FACTOR, Phase, Scripted, Timing, epochs,
};
use crate::nas::SMALL_FILE;
use crate::recording::{Opened, Recording};
use crate::{Micros, counted, micros, quantile};

/// When no reader opens anything for this long, and for several usual pauses, the job is busy elsewhere.
const IDLE: Micros = 500_000;
/// With readers that waited more than this share of the time, the accelerator did not set the pace.
pub(super) const STALLED_SHARE: f64 = 0.2;
/// Larger sizes are taken as this, so that sums of them cannot overflow.
pub(super) const MAX_SIZE: u64 = 1 << 37;

impl Job {
    pub fn from_recording(recording: Recording, timing: &Timing) -> anyhow::Result<Job> {
        if let Some(job) = Job::from_records(&recording, timing) {
            return Ok(job);
        }
        ensure!(
            !recording.opens.is_empty(),
            "the trace has no opens; record it while the job reads its data"
        );
        let epochs = epochs::find(&recording);
        let mut job = Job { nodes: 1, all_nodes: 1, warnings: recording.warnings(), ..Job::default() };
        job.measure_dataset(&recording, &recording.opens[epochs[0].start..]);
        let Recording { opens, script, timed, probes, skips, warm_start, .. } = recording;
        (job.extra_trips, job.warm_start) = (probes, warm_start);
        // Each part of a large file costs a round trip in any case.
        for (file, skips) in skips {
            if job.size(file) <= SMALL_FILE {
                let trips = job.extra_trips.entry(file).or_default();
                *trips = trips.saturating_add(skips);
            }
        }
        let mut positions = Vec::new();
        for told in script {
            match told.event {
                Event::Manifest { file, .. } => {
                    job.manifests.entry(file).or_insert(told.event);
                    continue;
                }
                // The replay finds these sizes by its own fetches.
                Event::Size { .. } if told.after_opens > epochs[0].start => continue,
                Event::Listing { dir, .. } => _ = job.listings.entry(dir).or_insert(job.script.len()),
                _ => {}
            }
            let lead = opens.get(told.after_opens).map_or(0, |open| open.at.saturating_sub(told.at));
            positions.push(told.after_opens);
            job.script.push(Scripted { lead, before_phase: false, delay: None, event: told.event });
        }
        if timed || opens.iter().any(|open| open.reader.thread != opens[0].reader.thread) {
            Inference { opens: &opens, epochs: &epochs, positions: &positions, timing, timed }
                .add_phases(&mut job)?;
        } else {
            job.deal_in_order(&opens, &epochs, timing);
        }
        Ok(job)
    }

    /// For a plain list, which gives the sampler's order and nothing else.
    fn deal_in_order(&mut self, opens: &[Opened], epochs: &[Range<usize>], timing: &Timing) {
        let deal = Deal::new(timing);
        let ranks = timing.ranks.unwrap_or(1) as usize;
        for epoch in epochs::pieces(epochs.iter().map(|epoch| epoch.start), opens.len()) {
            let share =
                |rank| opens[epoch.clone()].iter().skip(rank).step_by(ranks).map(|open| open.file).collect();
            deal.add_epoch(self, &(0..ranks).map(share).collect::<Vec<_>>());
        }
        self.summary = deal.summary();
        if timing.step.is_none() {
            self.warnings.push(UNTIMED.into());
        }
    }

    /// The dataset is what the epochs opened, and the files of the same type that are listed beside those.
    fn measure_dataset(&mut self, recording: &Recording, training: &[Opened]) {
        let tree = &recording.tree;
        let ids = recording.opens.iter().map(|open| open.file.0 + 1).fold(tree.id_limit(), u32::max);
        let mut in_dataset = vec![false; ids as usize];
        let mut types: HashSet<(FileId, &[u8])> = HashSet::new();
        let (mut known, mut known_bytes) = (0, 0);
        for open in
            training.iter().filter(|open| !std::mem::replace(&mut in_dataset[open.file.index()], true))
        {
            types.extend(tree.parent(open.file).map(|dir| (dir, extension(tree, open.file))));
            if let Some(size) = tree.size(open.file) {
                (known, known_bytes) = (known + 1, known_bytes + size.min(MAX_SIZE));
            }
        }
        if known == 0 {
            self.warnings.push("the trace gives no file sizes, so each is taken as 110 kB".into());
        }
        let mean = known_bytes.checked_div(known).unwrap_or(FILE_SIZE);
        self.sizes =
            (0..ids).map(|id| tree.size(FileId(id)).map_or(mean, |size| size.min(MAX_SIZE))).collect();
        let is_alike = |file: FileId| {
            tree.kind(file) != Some(Kind::Dir)
                && tree.parent(file).is_some_and(|dir| types.contains(&(dir, extension(tree, file))))
        };
        for file in (0..ids).map(FileId).filter(|&file| in_dataset[file.index()] || is_alike(file)) {
            self.dataset_files += 1;
            self.dataset_bytes += disk_cost(self.size(file));
        }
    }
}

pub(super) const NO_STEP: &str = "the readers never waited for the accelerator, so the trace does not show its step \
    and the replay has none; give it with --step and --batch-size";
const UNTIMED: &str =
    "the trace has no times, so the job's pace is assumed; give it with --step and --batch-size";

fn extension(tree: &Tree, file: FileId) -> &[u8] {
    let name = tree.name(file);
    name.iter().rposition(|&byte| byte == b'.').map_or(&[], |dot| &name[dot..])
}

/// The opens of a phase, by worker.
struct WorkerGroup {
    span: Range<usize>,
    stints: Vec<Stint>,
    /// The opens of threads that are not workers.
    others: Vec<u32>,
    /// The most workers alive at once.
    size: usize,
}

struct Inference<'a> {
    opens: &'a [Opened],
    epochs: &'a [Range<usize>],
    /// How many opens came before each event of the script.
    positions: &'a [usize],
    timing: &'a Timing,
    timed: bool,
}

/// A batch, as positions in the recording.
struct Draft<'a> {
    opens: &'a [u32],
    worker: Option<u32>,
    /// Until the worker's next open, if it has one.
    gap_after: Option<Micros>,
}

impl Inference<'_> {
    fn add_phases(&self, job: &mut Job) -> anyhow::Result<()> {
        let mut workers = epochs::workers(self.opens);
        let by_workers: usize =
            self.opens.iter().filter(|open| workers.contains_key(&open.reader.thread)).count();
        let at_once = self.most_waiting_at_once();
        let asked = self.timing.workers.map(|each| (each.max(1) * self.timing.ranks.unwrap_or(1)) as usize);
        let is_pool =
            (workers.contains_key(&0) && asked.unwrap_or(at_once) > 1) || by_workers * 2 < self.opens.len();
        ensure!(
            is_pool || asked.is_none() || workers.contains_key(&0),
            "the trace shows which worker read what, so --workers cannot change it; \
             leave the flag out, or describe the job with --loader and no trace"
        );
        let pool = is_pool.then(|| asked.unwrap_or(at_once));
        if is_pool {
            workers.clear();
        }
        let mut cuts = epochs::handovers(&workers);
        cuts.push(self.epochs[0].start);
        cuts.sort_unstable();
        let groups: Vec<WorkerGroup> = epochs::pieces(cuts, self.opens.len())
            .into_iter()
            .map(|span| self.worker_group(span, &workers))
            .collect();
        let paces = self.paces(&groups);
        let pool_step = pool.map_or(0.0, |_| self.quickest_unstalled_step());
        let mut previous_end = 0;
        let mut longest = 0;
        for group in &groups {
            let pace = match paces.get(&group.size) {
                Some(&pace) if group.span.start >= self.epochs[0].start => pace,
                _ => Pace::unpaused(self.usual_gap(group.span.clone())),
            };
            for span in self.split_where_idle(group.span.clone(), &pace) {
                let part = self.worker_group(span, &workers);
                let (size, step) = match pool {
                    Some(size) => (size, pool_step),
                    None => {
                        (group.size.max(1), pace.round as f64 / (group.size.max(1) * pace.batch_size) as f64)
                    }
                };
                let step = self.add_phase(job, &part, &pace, (size, is_pool), step, &mut previous_end);
                if part.span.len() >= longest && part.span.start >= self.epochs[0].start {
                    longest = part.span.len();
                    job.summary = describe(size, is_pool, &pace, step);
                }
            }
        }
        job.epochs = self.epochs.len() as u32;
        if job.batches.iter().all(|batch| batch.step == 0) && self.timing.step.is_none() {
            job.warnings.push(NO_STEP.into());
        } else if !self.timed && self.timing.step.is_none() {
            job.warnings.push(UNTIMED.into());
        }
        Ok(())
    }

    fn worker_group(&self, span: Range<usize>, workers: &HashMap<u32, Range<usize>>) -> WorkerGroup {
        let mut stints: Vec<Stint> = Vec::new();
        let mut stint_of: HashMap<u32, usize> = HashMap::new();
        let mut others = Vec::new();
        for i in span.clone() {
            let thread = self.opens[i].reader.thread;
            let Some(life) = workers.get(&thread) else {
                others.push(i as u32);
                continue;
            };
            let stint = *stint_of.entry(thread).or_insert_with(|| {
                stints.push(Stint { opens: Vec::new(), is_first: life.start == i });
                stints.len() - 1
            });
            stints[stint].opens.push(i as u32);
        }
        let lives = stints
            .iter()
            .map(|stint| (stint.opens[0].into(), u64::from(stint.opens[stint.opens.len() - 1]) + 1));
        WorkerGroup { size: most_at_once(lives), span, stints, others }
    }

    /// Groups of one size are taken to be one loader, so that an epoch that never got ahead of the
    /// accelerator can borrow the pace of one that did.
    fn paces(&self, groups: &[WorkerGroup]) -> BTreeMap<usize, Pace> {
        let mut loaders: BTreeMap<usize, Vec<&Stint>> = BTreeMap::new();
        for group in groups.iter().filter(|group| group.span.start >= self.epochs[0].start && group.size > 0)
        {
            loaders.entry(group.size).or_default().extend(&group.stints);
        }
        let measure = |stints: &[&Stint]| {
            let pace = Pace::measure(self.opens, stints);
            Pace { batch_size: self.timing.batch_size.map_or(pace.batch_size, |size| size as usize), ..pace }
        };
        loaders.into_iter().map(|(size, stints)| (size, measure(&stints))).collect()
    }

    fn most_waiting_at_once(&self) -> usize {
        most_at_once(self.opens.iter().filter(|open| open.waited > 0).map(|open| (open.at, open.done())))
            .max(1)
    }

    fn usual_gap(&self, span: Range<usize>) -> Micros {
        let gaps = self.opens[span].windows(2).map(|pair| pair[1].at.saturating_sub(pair[0].done()));
        quantile(&mut gaps.collect::<Vec<_>>(), 0.5).unwrap_or(0)
    }

    /// For readers that cannot be told apart: the time for each open while hardly any waited.
    fn quickest_unstalled_step(&self) -> f64 {
        let training = &self.opens[self.epochs[0].start..];
        let stretches = training.chunks_exact((training.len() / 50).max(256));
        let unstalled = stretches.filter(|stretch| stalled_share(stretch, 1) < STALLED_SHARE);
        let mut steps: Vec<u64> =
            unstalled.map(|stretch| span_of(stretch) * 1000 / stretch.len() as u64).collect();
        quantile(&mut steps, 0.25).unwrap_or(0) as f64 / 1000.0
    }

    fn split_where_idle(&self, span: Range<usize>, pace: &Pace) -> Vec<Range<usize>> {
        let idle = IDLE.max(4 * pace.usual_pause).max(8 * pace.work);
        let mut busy_until = self.opens[span.start].at;
        let is_after_idle = |&i: &usize| {
            let was_idle = self.opens[i].at > busy_until + idle;
            busy_until = busy_until.max(self.opens[i].done());
            was_idle
        };
        let mut parts =
            epochs::pieces([span.start].into_iter().chain(span.clone().filter(is_after_idle)), span.end);
        parts.retain(|part| part.start >= span.start);
        parts
    }

    fn epoch_of(&self, open: u32) -> u32 {
        self.epochs.partition_point(|epoch| epoch.start <= open as usize) as u32
    }

    fn drafts<'a>(&self, group: &'a WorkerGroup, pace: &Pace, is_pool: bool) -> Vec<Draft<'a>> {
        let other = (!is_pool).then_some(group.stints.len() as u32);
        let mut drafts: Vec<Draft> =
            group.others.chunks(1).map(|opens| Draft { opens, worker: other, gap_after: None }).collect();
        for (worker, stint) in group.stints.iter().enumerate() {
            let mut end = 0;
            for run in stint.whole_runs(self.opens, pace) {
                for run in stint.opens[run].chunk_by(|&a, &b| self.epoch_of(a) == self.epoch_of(b)) {
                    let batches = ((run.len() + pace.batch_size / 2) / pace.batch_size).max(1);
                    for opens in run.chunks(run.len().div_ceil(batches)) {
                        end += opens.len();
                        let done = self.opens[stint.opens[end - 1] as usize].done();
                        let gap_after = stint
                            .opens
                            .get(end)
                            .map(|&next| self.opens[next as usize].at.saturating_sub(done));
                        drafts.push(Draft { opens, worker: Some(worker as u32), gap_after });
                    }
                }
            }
        }
        drafts.sort_unstable_by_key(|draft| draft.opens[0]);
        drafts
    }

    /// The worker's own time after each open of the batch.
    fn works(&self, draft: &Draft, pace: &Pace) -> impl Iterator<Item = u32> {
        let open = |i: u32| &self.opens[i as usize];
        let within =
            draft.opens.windows(2).map(move |pair| open(pair[1]).at.saturating_sub(open(pair[0]).done()));
        let last = draft.gap_after.filter(|&gap| gap < pace.pause).unwrap_or(pace.work);
        let given = self.timing.sample_time.or((!self.timed).then_some(super::SAMPLE_TIME)).map(micros);
        within.chain([last]).map(move |work| u32::try_from(given.unwrap_or(work)).unwrap_or(u32::MAX))
    }

    /// Returns the accelerator's time for each open. `previous_end` is when the job, as recorded, was done
    /// with the phase before.
    fn add_phase(
        &self,
        job: &mut Job,
        group: &WorkerGroup,
        pace: &Pace,
        (size, is_pool): (usize, bool),
        estimate: f64,
        previous_end: &mut Micros,
    ) -> f64 {
        let recorded = &self.opens[group.span.clone()];
        let drafts = self.drafts(group, pace, is_pool);
        let workers = if is_pool { size } else { group.stints.len() + 1 } as u32;
        let batches_ahead = size * self.timing.prefetch_factor.unwrap_or(PREFETCH_FACTOR) as usize;
        let ahead =
            batches_ahead * if is_pool { self.timing.batch_size.unwrap_or(BATCH_SIZE) as usize } else { 1 };
        let with_waits = |draft: &Draft| {
            let waits = draft.opens.iter().map(|&i| self.opens[i as usize].waited);
            (draft.worker, draft.opens.len(), waits.chain(self.works(draft, pace)).map(Micros::from).sum())
        };
        let course = Course { batches: drafts.iter().map(with_waits).collect(), workers, ahead };
        let is_long = drafts.len() > 4 * ahead;
        let shown = match estimate {
            _ if pace.synchronous || group.span.start < self.epochs[0].start => 0.0,
            step if step > 0.0 && is_long && stalled_share(recorded, size) < STALLED_SHARE => {
                course.fit(step, span_of(recorded))
            }
            step => step,
        };
        let (read, done) = course.ends(shown);
        let gap = recorded[0].at.saturating_sub(*previous_end);
        let last_step = if pace.synchronous { pace.usual_pause } else { (done - read) as Micros };
        *previous_end = recorded[0].at + span_of(recorded) + last_step;

        let assumed = (!self.timed).then(|| super::STEP_FOR_EACH_SAMPLE * pace.batch_size as u32);
        let ranks = if pace.synchronous { 1 } else { self.timing.ranks.unwrap_or(1) };
        let batch_size = self.timing.batch_size.map_or(pace.batch_size, |size| size as usize);
        let given = self.timing.step.or(assumed).filter(|_| group.span.start >= self.epochs[0].start);
        let given = given.map(|step| micros(step) as f64 / (batch_size as f64 * f64::from(ranks)));
        let first = job.batches.len();
        for draft in &drafts {
            let step = match (given, draft.gap_after) {
                (None, Some(gap)) if pace.synchronous => {
                    if gap < pace.pause {
                        0
                    } else {
                        gap.saturating_sub(pace.work)
                    }
                }
                (None, None) if pace.synchronous && draft.worker < Some(group.stints.len() as u32) => {
                    pace.usual_pause
                }
                _ => (given.unwrap_or(shown) * draft.opens.len() as f64).round() as Micros,
            };
            let last = draft.opens[draft.opens.len() - 1] as usize;
            let told = self.positions.partition_point(|&after| after <= last) as u32;
            let opens = draft.opens.iter().map(|&i| &self.opens[i as usize]).zip(self.works(draft, pace));
            job.push_batch(
                opens.map(|(open, work)| Open { file: open.file, reader: open.reader, work }),
                Batch { opens: 0..0, worker: draft.worker, epoch: self.epoch_of(draft.opens[0]), step, told },
            );
        }
        let before = |open: usize| self.positions.partition_point(|&after| after < open);
        for scripted in &mut job.script[before(group.span.start)..before(group.span.start + 1)] {
            scripted.before_phase = true;
        }
        let batches = first..job.batches.len();
        job.phases.push(Phase {
            gap,
            batches,
            workers,
            ahead,
            own_steps: pace.synchronous.then_some(size as u32),
        });
        given.unwrap_or(if pace.synchronous {
            pace.usual_pause as f64 / pace.batch_size as f64
        } else {
            shown
        })
    }
}

fn describe(size: usize, is_pool: bool, pace: &Pace, step: f64) -> String {
    let readers = match (is_pool, pace.synchronous) {
        (true, _) => format!("{} not told apart", counted(size as u64, "reader")),
        (_, true) => format!("{} without workers", counted(size as u64, "reader")),
        _ => counted(size as u64, "worker"),
    };
    let batch_time =
        format_duration(std::time::Duration::from_micros((step * pace.batch_size as f64) as u64));
    match (step > 0.0, is_pool) {
        (false, _) => format!("{readers}, no step"),
        (true, true) => format!("{readers}, {} opens a second", format_count((1e6 / step) as u64)),
        (true, false) => format!("{readers}, a batch of {} every {batch_time}", pace.batch_size),
    }
}

fn span_of(opens: &[Opened]) -> Micros {
    opens.iter().map(Opened::done).max().unwrap_or(0).saturating_sub(opens[0].at)
}

fn stalled_share(opens: &[Opened], readers: usize) -> f64 {
    opens.iter().map(|open| f64::from(open.waited)).sum::<f64>()
        / (span_of(opens).max(1) as f64 * readers as f64)
}

/// The most of these half-open ranges that share a point.
fn most_at_once(ranges: impl Iterator<Item = (u64, u64)>) -> usize {
    let (mut starts, mut ends): (Vec<u64>, Vec<u64>) = ranges.unzip();
    starts.sort_unstable();
    ends.sort_unstable();
    let at_once =
        |(i, start): (usize, &u64)| (i + 1).saturating_sub(ends.partition_point(|end| end <= start));
    starts.iter().enumerate().map(at_once).max().unwrap_or(0)
}
