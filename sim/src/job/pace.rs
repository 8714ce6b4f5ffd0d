//! Tells a worker's own time from the time that it waited for the accelerator.
//!
//! A worker that is ahead pauses after each batch until the accelerator takes one. So the runs between
//! pauses give the batch size, and the time from one pause's end to the next gives the accelerator's rate.
//! A job that never got ahead shows neither.

use std::ops::Range;

use hashbrown::HashMap;

use crate::recording::Opened;
use crate::{Micros, quantile};

/// Fewer pauses than this are chance.
const MIN_PAUSES: usize = 4;

/// One worker's opens in one phase, as positions in the recording.
pub struct Stint {
    pub opens: Vec<u32>,
    /// The thread's first open is among them.
    pub is_first: bool,
}

impl Stint {
    /// The time between each open and the next, waits for the source aside.
    pub fn gaps<'a>(&'a self, opens: &'a [Opened]) -> impl Iterator<Item = Micros> + 'a {
        self.opens
            .windows(2)
            .map(|pair| opens[pair[1] as usize].at.saturating_sub(opens[pair[0] as usize].done()))
    }

    /// The stretches between pauses.
    pub fn runs(&self, opens: &[Opened], pause: Micros) -> Vec<Range<usize>> {
        let cuts = self.gaps(opens).enumerate().filter(|&(_, gap)| gap >= pause).map(|(i, _)| i + 1);
        super::epochs::pieces(cuts, self.opens.len())
    }

    /// As `runs`, but a pause within a batch is the worker's own: on a busy machine it waits for a core.
    pub fn whole_runs(&self, opens: &[Opened], pace: &Pace) -> Vec<Range<usize>> {
        let mut runs = self.runs(opens, pace.pause);
        runs.dedup_by(|next, run| {
            let begun = run.len() % pace.batch_size;
            let together = begun + next.len();
            let is_rest =
                begun > 0 && (together < pace.batch_size || together.is_multiple_of(pace.batch_size));
            if is_rest {
                run.end = next.end;
            }
            is_rest
        });
        runs
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// The usual time between two opens of a batch.
    pub work: Micros,
    /// A gap this long is a pause. `Micros::MAX` if the workers never pause.
    pub pause: Micros,
    pub usual_pause: Micros,
    pub batch_size: usize,
    /// The accelerator's time for a batch from each worker. 0 if the trace does not show it.
    pub round: Micros,
    pub synchronous: bool,
}

impl Pace {
    pub fn unpaused(work: Micros) -> Pace {
        let batch_size = super::BATCH_SIZE as usize;
        Pace { work, pause: Micros::MAX, usual_pause: 0, batch_size, round: 0, synchronous: false }
    }

    pub fn measure(opens: &[Opened], stints: &[&Stint]) -> Pace {
        let mut gaps: Vec<Micros> = stints.iter().flat_map(|stint| stint.gaps(opens)).collect();
        let work = quantile(&mut gaps, 0.4).unwrap_or(0);
        let usual_pause = typical_idle_gap(&mut gaps);
        let pause = usual_pause / 3;
        if pause <= 4 * work || gaps.iter().filter(|&&gap| gap >= pause).count() < MIN_PAUSES {
            return Pace::unpaused(work);
        }
        let runs: Vec<_> = stints.iter().map(|stint| stint.runs(opens, pause)).collect();
        let batch_size = commonest(runs.iter().flatten().map(Range::len));
        // Workers start with several batches on end, and a loader without workers with one.
        let first_runs = stints.iter().zip(&runs).filter(|(stint, _)| stint.is_first);
        let first_runs =
            first_runs.filter_map(|(_, runs)| runs.iter().find(|run| run.len() * 2 > batch_size));
        let first_run = quantile(&mut first_runs.map(|run| run.len() as u64).collect::<Vec<_>>(), 0.75);
        let synchronous = first_run.is_some_and(|len| len as usize * 4 <= batch_size * 5);
        let rounds = stints.iter().zip(&runs).flat_map(|(stint, runs)| {
            let open = |i: usize| &opens[stint.opens[i] as usize];
            runs.windows(2).skip(1).filter_map(move |pair| {
                let start = open(pair[0].start).at;
                let round = open(pair[1].start).at.saturating_sub(start);
                let reading = open(pair[0].end - 1).done().saturating_sub(start);
                let is_one_batch = pair[0].len().abs_diff(batch_size) * 4 <= batch_size;
                (is_one_batch && reading * 3 <= round * 2).then_some(round)
            })
        });
        let round = shortest_cluster(rounds.collect());
        Pace { work, pause, usual_pause, batch_size, round, synchronous }
    }
}

/// The gap that a moment between opens most typically falls in. A few huge gaps, such as a checkpoint's,
/// count as no longer than the rest.
fn typical_idle_gap(gaps: &mut [Micros]) -> Micros {
    gaps.sort_unstable();
    let Some(&cap) = gaps.iter().rev().nth((gaps.len() / 2000).max(MIN_PAUSES - 1)) else { return 0 };
    let capped = || gaps.iter().map(|&gap| gap.min(cap));
    let (half, mut sum) = (capped().map(u128::from).sum::<u128>() / 2, 0);
    let reaches_half = |&gap: &Micros| {
        sum += u128::from(gap);
        sum >= half
    };
    capped().find(reaches_half).unwrap_or(0)
}

/// The length that the most opens have for their run. Runs of many batches are too varied to win.
fn commonest(lengths: impl Iterator<Item = usize>) -> usize {
    let mut counts: HashMap<usize, usize> = HashMap::new();
    lengths.for_each(|len| *counts.entry(len).or_default() += 1);
    counts
        .into_iter()
        .max_by_key(|&(len, count)| ((count - 1) * len, usize::MAX - len))
        .map_or(1, |(len, _)| len)
}

/// A round is never shorter than the accelerator needs, and is longer where another worker held it up.
fn shortest_cluster(mut rounds: Vec<Micros>) -> Micros {
    let Some(short) = quantile(&mut rounds, 0.1).filter(|_| rounds.len() >= MIN_PAUSES) else { return 0 };
    rounds.retain(|&round| round <= short + short / 4);
    quantile(&mut rounds, 0.5).unwrap_or(0)
}

/// A phase's batches as they were recorded, which is enough to work out its course without a replay.
pub struct Course {
    /// Each batch's worker, its count of opens, and its time with the recorded waits.
    pub batches: Vec<(Option<u32>, usize, Micros)>,
    pub workers: u32,
    pub ahead: usize,
}

impl Course {
    /// When the last batch is read, and when the accelerator is done, if it takes `step` for each open.
    pub fn ends(&self, step: f64) -> (f64, f64) {
        let mut free = vec![0.0_f64; self.workers as usize];
        let mut taken = Vec::with_capacity(self.batches.len());
        let (mut read, mut done) = (0.0_f64, 0.0_f64);
        for (i, &(worker, opens, time)) in self.batches.iter().enumerate() {
            let worker = worker.map_or(i % free.len(), |worker| worker as usize);
            let allowed = i.checked_sub(self.ahead).map_or(0.0, |earlier| taken[earlier]);
            free[worker] = free[worker].max(allowed) + time as f64;
            read = read.max(free[worker]);
            taken.push(done.max(free[worker]));
            done = taken[i] + step * opens as f64;
        }
        (read, done)
    }

    /// The step near `estimate` with which the reading takes `span`, as it did. This counts the steps that
    /// ran long, which the estimate leaves out.
    pub fn fit(&self, estimate: f64, span: Micros) -> f64 {
        let (mut low, mut high) = (estimate * 0.5, estimate * 2.0);
        for _ in 0..12 {
            let middle = (low + high) / 2.0;
            if self.ends(middle).0 > span as f64 { high = middle } else { low = middle }
        }
        low
    }
}
