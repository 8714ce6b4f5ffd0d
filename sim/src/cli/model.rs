//! The flags that `sim` and `tune` share: they override what a trace shows.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use clap::value_parser;
use foreread_predictor::Tuning;
use foreread_proto::text::printable;
use foreread_proto::units::{parse_duration, parse_rate, parse_size, parse_ttl};

use crate::{Scenario, Timing, shown};

/// As for `mount`.
const MAX_CONFIG_BYTES: u64 = 32 << 10;

#[derive(Debug, clap::Args)]
pub struct ModelArgs {
    /// The time of one request [default: as traced, or 5ms]
    #[arg(long, help_heading = "The NAS", value_name = "TIME", value_parser = short_time)]
    nas_round_trip: Option<Duration>,
    /// Shared by all nodes [default: as traced if the link was full, or 10Gbit/s]
    #[arg(long, help_heading = "The NAS", value_name = "RATE", value_parser = parse_rate)]
    nas_bandwidth: Option<u64>,
    /// Files served at once, over all nodes [default: 256 for each node]
    #[arg(long, help_heading = "The NAS", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    nas_concurrency: Option<u32>,

    /// One accelerator's time for a batch [default: as traced, or 1ms a sample]
    #[arg(long, help_heading = "The job", value_name = "TIME", value_parser = short_time)]
    step: Option<Duration>,
    /// Files in a batch [default: as traced, or 32]
    #[arg(long, help_heading = "The job", value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 20))]
    batch_size: Option<u32>,
    /// A worker's own time for a file [default: as traced, or 0.3ms]
    #[arg(long, help_heading = "The job", value_name = "TIME", value_parser = short_time)]
    sample_time: Option<Duration>,
    /// Workers for each rank, unless the trace tells them apart [default: 4]
    #[arg(long, help_heading = "The job", value_name = "N", value_parser = value_parser!(u32).range(0..=1024))]
    workers: Option<u32>,
    /// Ranks on each node [default: 1]
    #[arg(long, help_heading = "The job", value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    ranks: Option<u32>,
    /// Batches that each worker keeps ready [default: 2]
    #[arg(long, help_heading = "The job", value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    prefetch_factor: Option<u32>,

    /// As for mount [default: as traced, or 256MiB]
    #[arg(long, help_heading = "The sidecar", value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// As for mount [default: as traced, or 60s]
    #[arg(long, help_heading = "The sidecar", value_name = "TIME", value_parser = |text: &str| parse_ttl(text).map(Ttl))]
    metadata_ttl: Option<Ttl>,
    /// Idle cores for seed searches [default: 2]
    #[arg(long, help_heading = "The sidecar", value_name = "N", value_parser = value_parser!(u32).range(0..=256))]
    search_cores: Option<u32>,
    /// Start with nothing cached or learned, whatever the traced mount had
    #[arg(long, help_heading = "The sidecar")]
    cold: bool,
    /// Take cache-size, memory and [tuning] from a mount's config file
    #[arg(long, help_heading = "The sidecar", value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug)]
struct Ttl(Option<Duration>);

pub fn short_time(text: &str) -> anyhow::Result<Duration> {
    let time = parse_duration(text)?;
    ensure!(time <= Duration::from_secs(3600), "it is past the limit of 1h");
    Ok(time)
}

/// The keys of a mount's config file that matter to a replay.
#[derive(serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Config {
    cache_size: Option<toml::Spanned<toml::Value>>,
    memory: Option<toml::Spanned<toml::Value>>,
    #[serde(default)]
    tuning: Tuning,
}

fn apply_config(path: &Path, scenario: &mut Scenario) -> anyhow::Result<()> {
    let mut text = String::new();
    foreread_text::decode(File::open(path)?).take(MAX_CONFIG_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_CONFIG_BYTES, "it is over 32 KiB; check --config");
    let fault = |offset: usize, cause: &str| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        anyhow!("line {line}: {}", printable(cause.as_bytes()))
    };
    let config: Config = toml::from_str(&text)
        .map_err(|error| fault(error.span().map_or(0, |span| span.start), error.message()))?;
    let Tuning { max_fetches, lookahead_factor } = config.tuning;
    for (key, value) in [("max-fetches", max_fetches.into()), ("lookahead-factor", lookahead_factor)] {
        if !(f64::is_finite(value) && value > 0.0) {
            return Err(fault(text.rfind(key).unwrap_or(0), "write a number above zero"));
        }
    }
    let settings = &mut scenario.setup.settings;
    for (value, bytes) in
        [(config.cache_size, &mut settings.disk_bytes), (config.memory, &mut settings.memory_bytes)]
    {
        if let Some(value) = value {
            let (start, value) = (value.span().start, value.into_inner());
            let size = parse_size(&value.as_str().map_or_else(|| value.to_string(), String::from));
            *bytes = size.map_err(|error| fault(start, &error.to_string()))?;
        }
    }
    settings.tuning = config.tuning;
    Ok(())
}

impl ModelArgs {
    pub fn timing(&self) -> Timing {
        let ModelArgs { workers, ranks, batch_size, prefetch_factor, step, sample_time, .. } = *self;
        Timing { workers, ranks, batch_size, prefetch_factor, step, sample_time }
    }

    pub fn load(&self, trace: &Path) -> anyhow::Result<Scenario> {
        let scenario = self.apply(Scenario::load(trace, &self.timing())?)?;
        super::output::warn(trace, &scenario.job.warnings);
        Ok(scenario)
    }

    pub fn apply(&self, mut scenario: Scenario) -> anyhow::Result<Scenario> {
        if let Some(path) = &self.config {
            apply_config(path, &mut scenario).with_context(|| format!("cannot use {}", shown(path)))?;
        }
        let setup = &mut scenario.setup;
        setup.nas.round_trip = self.nas_round_trip.unwrap_or(setup.nas.round_trip);
        setup.nas.bandwidth = self.nas_bandwidth.unwrap_or(setup.nas.bandwidth);
        setup.nas.concurrency = self.nas_concurrency;
        setup.settings.memory_bytes = self.memory.unwrap_or(setup.settings.memory_bytes);
        setup.settings.metadata_ttl = self.metadata_ttl.map_or(setup.settings.metadata_ttl, |ttl| ttl.0);
        setup.ttl_covers_all_files |= self.metadata_ttl.is_some();
        setup.search_cores = self.search_cores.unwrap_or(setup.search_cores);
        setup.cold = self.cold;
        Ok(scenario)
    }
}
