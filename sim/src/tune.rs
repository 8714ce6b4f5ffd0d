//! Searches for the smallest cache, and the settings, with which some jobs reach a target speed.
//!
//! Speed is a job's time with every file at hand over its time with foreread, all epochs counted. The sizes
//! on a ladder are bisected; then each setting is varied at the size that just fails, in case one saves it.

use foreread_predictor::{Settings, Tuning};

use crate::{Nas, Policy, Run, Scenario, Setup, replay};

/// Shares of the largest dataset. The last leaves room for the files that are read beside it.
const LADDER: [f64; 18] =
    [0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.05];
const MAX_FETCHES: [u32; 3] = [32, 128, 256];
const LOOKAHEAD_FACTORS: [f64; 3] = [4.0, 16.0, 32.0];
/// A setting leaves its default only for this much more speed, and a cache grows only for this much.
const WORTHWHILE: f64 = 1.01;
const MIB: u64 = 1 << 20;

/// Why even a cache that holds the whole dataset misses the target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// The files that must come from the NAS need this many bytes a second at least.
    Bandwidth { needed: u64 },
    /// The job waits for round trips while its order is unknown.
    OrderUnknown,
    /// Even with the order known from the start, the NAS answers too slowly.
    Latency,
}

pub struct Outcome {
    pub speed: f64,
    pub limit: Option<Limit>,
}

pub struct Advice {
    pub settings: Settings,
    /// One for each scenario, with `settings`.
    pub outcomes: Vec<Outcome>,
    /// The slowest job's speed at each cache size that was tried with the final tuning, by size.
    pub tried: Vec<(u64, f64)>,
}

struct Search<'a> {
    scenarios: &'a [Scenario],
    ideal_seconds: Vec<f64>,
    sizes: Vec<u64>,
    memory_bytes: u64,
    tried: Vec<(u64, Tuning, Vec<Run>)>,
}

impl Search<'_> {
    fn setup(&self, job: usize, disk_bytes: u64, tuning: &Tuning) -> Setup {
        let mut setup = self.scenarios[job].setup.clone();
        setup.settings = Settings {
            disk_bytes,
            memory_bytes: self.memory_bytes,
            tuning: tuning.clone(),
            ..setup.settings
        };
        setup
    }

    fn speed_of(&self, job: usize, run: &Run) -> f64 {
        if run.seconds() > 0.0 { (self.ideal_seconds[job] / run.seconds()).min(1.0) } else { 1.0 }
    }

    fn slowest(&self, runs: &[Run]) -> f64 {
        runs.iter().enumerate().map(|(job, run)| self.speed_of(job, run)).fold(1.0, f64::min)
    }

    fn runs(&mut self, rung: usize, tuning: &Tuning) -> Vec<Run> {
        let size = self.sizes[rung];
        if let Some((.., runs)) = self.tried.iter().find(|tried| tried.0 == size && tried.1 == *tuning) {
            return runs.clone();
        }
        let run = |(job, scenario): (usize, &Scenario)| {
            replay(&scenario.job, Policy::Foreread, &self.setup(job, size, tuning), None)
        };
        let runs: Vec<Run> = self.scenarios.iter().enumerate().map(run).collect();
        self.tried.push((size, tuning.clone(), runs.clone()));
        runs
    }

    fn speed(&mut self, rung: usize, tuning: &Tuning) -> f64 {
        let runs = self.runs(rung, tuning);
        self.slowest(&runs)
    }

    /// The lowest rung that reaches the target or, if none does, comes close to the top rung's speed.
    fn smallest(&mut self, target: f64, tuning: &Tuning) -> usize {
        let (mut low, mut high) = (0, self.sizes.len() - 1);
        let best = self.speed(high, tuning);
        let goal = if best >= target { target } else { best / WORTHWHILE };
        while low < high {
            let middle = (low + high) / 2;
            if self.speed(middle, tuning) >= goal { high = middle } else { low = middle + 1 }
        }
        high
    }

    fn best_tuning(&mut self, rung: usize, mut best: Tuning) -> Tuning {
        let fetches = MAX_FETCHES.map(|value| {
            Box::new(move |tuning: &mut Tuning| tuning.max_fetches = value) as Box<dyn Fn(&mut Tuning)>
        });
        let factors = LOOKAHEAD_FACTORS
            .map(|value| Box::new(move |tuning: &mut Tuning| tuning.lookahead_factor = value) as _);
        for change in fetches.into_iter().chain(factors) {
            let (mut other, to_beat) = (best.clone(), self.speed(rung, &best) * WORTHWHILE);
            change(&mut other);
            if to_beat < 1.0 && self.speed(rung, &other) > to_beat {
                best = other;
            }
        }
        best
    }

    fn limit(&self, job: usize, target: f64, tuning: &Tuning) -> Limit {
        let (scenario, setup) =
            (&self.scenarios[job], self.setup(job, self.sizes[self.sizes.len() - 1], tuning));
        let oracle = replay(&scenario.job, Policy::Oracle, &setup, None);
        if self.speed_of(job, &oracle) >= target {
            return Limit::OrderUnknown;
        }
        let wide = Setup { nas: Nas { bandwidth: u64::MAX, ..setup.nas }, ..setup.clone() };
        let unlimited = replay(&scenario.job, Policy::Oracle, &wide, None);
        let rate = |epoch: &crate::Epoch| (epoch.nas_bytes as f64 / epoch.seconds.max(1e-6) * target) as u64;
        match unlimited.epochs.iter().map(rate).max() {
            Some(needed) if needed > setup.nas.bandwidth => Limit::Bandwidth { needed },
            _ => Limit::Latency,
        }
    }
}

/// `scenarios` must not be empty. No size above `largest` is tried.
pub fn tune(scenarios: &[Scenario], target: f64, largest: Option<u64>) -> Advice {
    let dataset = scenarios.iter().map(|scenario| scenario.job.dataset_bytes).max().unwrap_or(0);
    let rung = |share: f64| ((dataset as f64 * share) as u64).div_ceil(MIB).max(1).saturating_mul(MIB);
    let mut sizes: Vec<u64> =
        LADDER.iter().map(|&share| rung(share).min(largest.unwrap_or(u64::MAX))).collect();
    sizes.dedup();
    let mut search = Search {
        scenarios,
        ideal_seconds: scenarios.iter().map(|scenario| scenario.job.ideal_seconds()).collect(),
        sizes,
        memory_bytes: scenarios
            .iter()
            .map(|scenario| scenario.setup.settings.memory_bytes)
            .max()
            .unwrap_or(0),
        tried: Vec::new(),
    };
    let start = scenarios[0].setup.settings.tuning.clone();
    let first = search.smallest(target, &start);
    let was_reached = search.speed(first, &start) >= target;
    let tuned = search.best_tuning(if was_reached { first.saturating_sub(1) } else { first }, start.clone());
    let second = search.smallest(target, &tuned);
    let is_better = !was_reached || (second < first && search.speed(second, &tuned) >= target);
    let (rung, tuning) = if is_better { (second, tuned) } else { (first, start) };

    let (runs, at_most) = (search.runs(rung, &tuning), search.runs(search.sizes.len() - 1, &tuning));
    let outcome = |(job, run): (usize, Run)| {
        let is_out_of_reach = search.speed_of(job, &run).max(search.speed_of(job, &at_most[job])) < target;
        Outcome {
            speed: search.speed_of(job, &run),
            limit: is_out_of_reach.then(|| search.limit(job, target, &tuning)),
        }
    };
    let with_tuning = search.tried.iter().filter(|tried| tried.1 == tuning);
    let mut tried: Vec<(u64, f64)> =
        with_tuning.map(|(size, _, runs)| (*size, search.slowest(runs))).collect();
    tried.sort_by_key(|&(size, _)| size);
    Advice {
        settings: search.setup(0, search.sizes[rung], &tuning).settings,
        outcomes: runs.into_iter().enumerate().map(outcome).collect(),
        tried,
    }
}
