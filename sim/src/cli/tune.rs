//! `foreread tune`.

use std::io::{self, Write};
use std::path::PathBuf;

use foreread_predictor::{Settings, Tuning};
use foreread_proto::units::{format_rate, format_size, parse_size};

use super::model::ModelArgs;
use super::output::{Output, print};
use crate::table::{self, percent};
use crate::tune::{Advice, Limit, tune};
use crate::{Scenario, shown};

const FIRST_LINE: &str = "# Written by `foreread tune`, for `foreread mount --config`.\n";

/// Find the smallest cache, and the settings, with which traced jobs reach a target speed
#[derive(Debug, clap::Args)]
pub struct TuneArgs {
    /// From `mount --trace` or `trace import`. Each job must reach the target, running alone
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// The share of local-disk speed to reach, over all epochs
    #[arg(long, value_name = "SPEED", default_value = "95%", value_parser = speed)]
    target: f64,
    /// Try no larger cache than this [default: the dataset's size]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_cache_size: Option<u64>,
    /// The config file to write
    #[arg(short, long, value_name = "FILE", default_value = "foreread-tuned.toml")]
    output: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let speed = number.trim().parse::<f64>().map(|number| number / whole).ok();
    speed.filter(|&speed| speed > 0.0 && speed <= 1.0).ok_or("it is not a speed; write it like 95% or 0.95")
}

#[derive(serde::Serialize)]
#[serde(rename_all = "kebab-case")]
struct Config<'a> {
    version: u32,
    cache_size: String,
    memory: String,
    tuning: &'a Tuning,
}

fn config_text(settings: &Settings) -> anyhow::Result<String> {
    let exact = |bytes: u64| match bytes.trailing_zeros() {
        20.. => format!("{}MiB", bytes >> 20),
        _ => format!("{bytes}B"),
    };
    let config = Config {
        version: 1,
        cache_size: exact(settings.disk_bytes),
        memory: exact(settings.memory_bytes),
        tuning: &settings.tuning,
    };
    Ok(format!("{FIRST_LINE}{}", toml::to_string(&config)?))
}

impl TuneArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let output = Output::create(&self.output, "a file that tune wrote", |start| {
            start.starts_with(FIRST_LINE.as_bytes())
        })?;
        let scenarios: Vec<Scenario> =
            self.traces.iter().map(|trace| self.model.load(trace)).collect::<Result<_, _>>()?;
        let advice = tune(&scenarios, self.target, self.max_cache_size);
        output.write(&config_text(&advice.settings)?)?;
        print(|out| self.write_advice(out, &scenarios, &advice))
    }

    fn write_advice(&self, out: &mut dyn Write, scenarios: &[Scenario], advice: &Advice) -> io::Result<()> {
        let (target, size) = (percent(self.target), format_size(advice.settings.disk_bytes));
        for ((trace, scenario), outcome) in self.traces.iter().zip(scenarios).zip(&advice.outcomes) {
            let share = percent(advice.settings.disk_bytes as f64 / scenario.job.dataset_bytes.max(1) as f64);
            let result = format!(
                "{} of local speed with {size}, which is {share} of the dataset",
                percent(outcome.speed)
            );
            let mut facts =
                [vec![("Trace", shown(trace))], scenario.describe(), vec![("Result", result)]].concat();
            facts.extend(
                outcome
                    .limit
                    .map(|limit| ("Limit", format!("{target} is unreachable: {}", explain(limit, scenario)))),
            );
            table::write_facts(out, &facts)?;
            writeln!(out)?;
        }
        let rows = advice.tried.iter().map(|&(size, speed)| vec![format_size(size), percent(speed)]);
        table::write_rows(
            out,
            &[vec!["cache".into(), "speed".into()]].into_iter().chain(rows).collect::<Vec<_>>(),
        )?;
        if advice.outcomes.iter().all(|outcome| outcome.speed >= self.target) {
            writeln!(out, "\nThe smallest cache tried that reaches {target} of local speed is {size}.")?;
        } else {
            writeln!(
                out,
                "\nNo cache tried reaches {target} of local speed. Past {size}, a larger one gains under 1%."
            )?;
        }
        writeln!(
            out,
            "Wrote {0}; use it with: foreread mount SOURCE MOUNTPOINT --config {0}",
            shown(&self.output)
        )
    }
}

fn explain(limit: Limit, scenario: &Scenario) -> String {
    match limit {
        Limit::Bandwidth { needed } => format!(
            "the NAS's bandwidth is the limit. It gives {}, and the files that are not cached need about {}; \
             prefetching adds no bandwidth",
            format_rate(scenario.setup.nas.bandwidth),
            format_rate(needed)
        ),
        Limit::OrderUnknown => "the job waits for the NAS while its order is unknown; \
            give the order with `foreread hint`, or fill the cache first with `foreread warm`"
            .into(),
        Limit::Latency => "the NAS answers too few requests in time, even with the order known; \
            fill the cache first with `foreread warm`"
            .into(),
    }
}
