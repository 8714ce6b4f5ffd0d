//! `foreread sim`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::value_parser;
use foreread_proto::units::{format_count, format_rate, parse_rate, parse_size};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::model::{ModelArgs, short_time};
use super::output::{Output, print};
use crate::replay::replay_with_progress;
use crate::{CacheSize, Description, Loader, Policy, Run, Scenario, SharedCache, table};
use crate::{report, shown};

const MADE_UP: &str = "A made-up job, in place of a trace";
const SHARED: &str = "The shared cache";
/// A replay that takes longer shows a bar.
const PATIENCE: Duration = Duration::from_secs(1);
const BAR_STEPS: u64 = 1000;

/// Replay a job against a model of the NAS, with foreread and with other caches
#[derive(Debug, clap::Args)]
pub struct SimArgs {
    /// From `mount --trace` or `trace import`. Without one, a job is made up
    trace: Option<PathBuf>,
    /// Sizes to try, in bytes or percent of the dataset: 50GiB,10% [default: as traced, or 10%]
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    cache_size: Vec<CacheSize>,
    /// Policies to compare [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', ignore_case = true)]
    policy: Vec<Policy>,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
    /// Also write charts to this HTML file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Show how the predictor's view of the job changed over time
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    made_up: MadeUpArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    shared: SharedArgs,
}

#[derive(Debug, clap::Args)]
struct SharedArgs {
    /// Also run foreread with a cache of each size that all nodes share: Valkey's maxmemory, over all shards
    #[arg(long, help_heading = SHARED, value_name = "SIZES", value_delimiter = ',')]
    shared_cache_size: Vec<CacheSize>,
    /// The time of one request [default: 0.5ms]
    #[arg(long, help_heading = SHARED, value_name = "TIME", value_parser = short_time, requires = "shared_cache_size")]
    shared_cache_round_trip: Option<Duration>,
    /// Shared by all nodes [default: 10Gbit/s for each node]
    #[arg(long, help_heading = SHARED, value_name = "RATE", value_parser = parse_rate, requires = "shared_cache_size")]
    shared_cache_bandwidth: Option<u64>,
    /// As for mount --frozen: no listing, no check, and no NAS call for a file that the shared cache has
    #[arg(long, help_heading = SHARED)]
    frozen: bool,
}

#[derive(Debug, clap::Args)]
#[group(conflicts_with = "trace")]
struct MadeUpArgs {
    /// How the job orders its files
    #[arg(long, help_heading = MADE_UP, default_value = "distributed", ignore_case = true)]
    loader: Loader,
    /// Files in the dataset
    #[arg(long, help_heading = MADE_UP, value_name = "N", default_value = "20000", value_parser = count)]
    files: u32,
    /// The mean size of a file
    #[arg(long, help_heading = MADE_UP, value_name = "SIZE", default_value = "110kB", value_parser = parse_size)]
    file_size: u64,
    /// Epochs to run
    #[arg(long, help_heading = MADE_UP, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=10_000))]
    epochs: u32,
    /// The sampler's seed
    #[arg(long, help_heading = MADE_UP, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Counts of nodes to try, each node with its own sidecar: 1,32,1024
    #[arg(long, help_heading = MADE_UP, value_name = "COUNTS", value_delimiter = ',', default_value = "1", value_parser = node_count)]
    nodes: Vec<u32>,
    /// Simulate at most this many of the nodes, with their share of the NAS
    #[arg(long, help_heading = MADE_UP, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=4096))]
    simulated_nodes: u32,
}

/// `1281167`, `1,281,167` or `1.28M`.
fn count(text: &str) -> Result<u32, &'static str> {
    let is_grouped = text.split(',').skip(1).all(|group| group.len() == 3);
    let count = parse_size(&text.replace(',', ""))
        .ok()
        .filter(|_| is_grouped)
        .and_then(|count| count.try_into().ok());
    count.ok_or("it is not a count; write it like 20000 or 1.28M")
}

fn node_count(text: &str) -> Result<u32, &'static str> {
    let count = text.trim().parse().ok().filter(|_| !text.starts_with('0'));
    count.ok_or("it is not a count of nodes; write a list like 1,32,1024, with no thousands separator")
}

impl SimArgs {
    fn scenario(&self, nodes: u32) -> anyhow::Result<Scenario> {
        let MadeUpArgs { loader, files, file_size, epochs, seed, simulated_nodes, .. } = self.made_up;
        let description = Description { loader, files, file_size, epochs, seed, nodes, simulated_nodes };
        let mut scenario = match &self.trace {
            Some(trace) => self.model.load(trace)?,
            None => self.model.apply(Scenario::generate(&description, &self.model.timing())?)?,
        };
        scenario.setup.explain_every = self.explain.then_some(Duration::from_millis(500));
        scenario.setup.frozen = self.shared.frozen;
        let SharedCache { round_trip, bandwidth, .. } = &mut scenario.setup.shared_cache;
        *round_trip = self.shared.shared_cache_round_trip.unwrap_or(*round_trip);
        *bandwidth = self.shared.shared_cache_bandwidth;
        Ok(scenario)
    }

    fn cache_sizes(&self, scenario: &Scenario) -> Vec<u64> {
        match &self.cache_size[..] {
            [] => vec![scenario.setup.settings.disk_bytes],
            sizes => sizes.iter().map(|size| size.bytes(&scenario.job)).collect(),
        }
    }

    /// The first is always 0, so that each can be compared with none.
    fn shared_cache_sizes(&self, scenario: &Scenario) -> Vec<u64> {
        let sizes = self.shared.shared_cache_size.iter().map(|size| size.bytes(&scenario.job));
        [0].into_iter().chain(sizes.filter(|&bytes| bytes > 0)).collect()
    }

    pub fn run(self) -> anyhow::Result<()> {
        let policies = if self.policy.is_empty() { &Policy::ALL[..] } else { &self.policy };
        ensure!(
            policies.contains(&Policy::Foreread)
                || (self.shared.shared_cache_size.is_empty() && !self.shared.frozen),
            "only the policy foreread has a shared cache or a frozen view; add it to --policy"
        );
        let is_report = |start: &[u8]| start.starts_with(report::START.as_bytes());
        let output =
            self.report.as_ref().map(|path| Output::create(path, "a report", is_report)).transpose()?;
        let mut runs = Vec::new();
        let mut last = None;
        for &nodes in &self.made_up.nodes {
            drop(last.take());
            let scenario = last.insert(self.scenario(nodes)?);
            let mut uncached = None;
            for bytes in self.cache_sizes(scenario) {
                scenario.setup.settings.disk_bytes = bytes;
                for &policy in policies {
                    match policy {
                        Policy::None => {
                            let run = uncached.get_or_insert_with(|| run_with_bar(scenario, policy));
                            runs.push(Run { cache_bytes: bytes, ..run.clone() });
                        }
                        Policy::Foreread => {
                            for shared_bytes in self.shared_cache_sizes(scenario) {
                                scenario.setup.shared_cache.bytes = shared_bytes;
                                runs.push(run_with_bar(scenario, policy));
                            }
                        }
                        _ => runs.push(run_with_bar(scenario, policy)),
                    }
                }
            }
        }
        let Some(scenario) = last else { return Ok(()) };
        if let Some(output) = output {
            let title = self
                .trace
                .as_ref()
                .and_then(|trace| trace.file_name())
                .map_or("a made-up job".into(), |name| shown(name.as_ref()));
            output.write(&report::page(&title, &scenario, &runs)?)?;
        }
        print(|out| {
            if self.json {
                write_json(out, &scenario, &runs)
            } else {
                self.write_table(out, &scenario, &runs)
            }
        })
    }

    fn write_table(&self, out: &mut dyn Write, scenario: &Scenario, runs: &[Run]) -> io::Result<()> {
        table::write_facts(out, &scenario.describe())?;
        writeln!(out)?;
        table::write_rows(out, &table::of_runs(runs))?;
        for run in runs.iter().filter(|run| run.policy == Policy::Foreread) {
            table::write_streams(out, run, self.explain)?;
        }
        if self.made_up.nodes.iter().any(|&nodes| nodes > 1) {
            let (appetite, bandwidth) = (scenario.job.appetite(), scenario.setup.nas.bandwidth);
            writeln!(
                out,
                "\nAt full speed a node reads {}, so the NAS's {} feeds {} nodes with nothing cached. \
                 Past that, bandwidth is the limit.",
                format_rate(appetite),
                format_rate(bandwidth),
                format_count(bandwidth / appetite.max(1))
            )?;
        }
        Ok(())
    }
}

fn run_with_bar(scenario: &Scenario, policy: Policy) -> Run {
    let style = ProgressStyle::with_template("replaying {wide_bar} {percent}%, {elapsed}");
    let bar = ProgressBar::new(BAR_STEPS).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let began = Instant::now();
    let run = replay_with_progress(&scenario.job, policy, &scenario.setup, None, |share| {
        if began.elapsed() > PATIENCE {
            bar.set_position((share * BAR_STEPS as f64) as u64);
        }
    });
    bar.finish_and_clear();
    run
}

fn write_json(out: &mut dyn Write, scenario: &Scenario, runs: &[Run]) -> io::Result<()> {
    let Scenario { job, setup, .. } = scenario;
    let document = json!({
        "dataset": { "files": job.dataset_files, "bytes": job.dataset_bytes },
        "job": job.summary,
        "nas": { "round_trip_seconds": setup.nas.round_trip.as_secs_f64(), "bytes_per_second": setup.nas.bandwidth },
        "shared_cache": (setup.shared_cache.bytes > 0).then(|| json!({
            "round_trip_seconds": setup.shared_cache.round_trip.as_secs_f64(),
            "bytes_per_second": setup.shared_cache.bandwidth,
            "bytes_for_dataset": SharedCache::size_for(job),
        })),
        "memory_bytes": setup.settings.memory_bytes,
        "warnings": job.warnings,
        "runs": runs,
    });
    serde_json::to_writer_pretty(&mut *out, &document)?;
    writeln!(out)
}
