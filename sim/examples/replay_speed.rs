//! Times the simulator on traces of growing size: the median of five runs, and their range.
//!
//! usage: cargo run --release -p foreread-sim --example replay_speed [FILES...]

use std::time::Instant;

use foreread_proto::trace::{Header, Writer};
use foreread_sim::{Description, Policy, Scenario, Timing, replay};

const RUNS: usize = 5;

/// A trace of three epochs of `DistributedSampler`, whose seed is found at once.
fn record(files: u32, out: &std::fs::File) -> anyhow::Result<()> {
    let scenario = Scenario::generate(&Description { files, ..Description::default() }, &Timing::default())?;
    let settings = &scenario.setup.settings;
    let header = Header {
        cache_bytes: settings.disk_bytes,
        memory_bytes: settings.memory_bytes,
        metadata_ttl: settings.metadata_ttl,
        ..Header::default()
    };
    let (mut writer, mut written) = (Writer::new(out, &header)?, Ok(()));
    let mut write = |at, record: &_| {
        if written.is_ok() {
            written = writer.write(at, record);
        }
    };
    replay(&scenario.job, Policy::Oracle, &scenario.setup, Some(&mut write));
    written?;
    writer.finish()?;
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let sizes: Vec<u32> = std::env::args().skip(1).map(|files| files.parse()).collect::<Result<_, _>>()?;
    for files in if sizes.is_empty() { vec![100_000, 1_000_000] } else { sizes } {
        let trace = tempfile::NamedTempFile::new()?;
        record(files, trace.as_file())?;
        let load = || Scenario::load(trace.path(), &Timing::default());
        let scenario = load()?;
        let opens = scenario.job.opens.len() as f64;
        let show = |what: &str, run: &dyn Fn()| {
            let mut seconds = [(); RUNS].map(|()| {
                let start = Instant::now();
                run();
                start.elapsed().as_secs_f64()
            });
            seconds.sort_by(f64::total_cmp);
            let [best, rate, worst] = [0, RUNS / 2, RUNS - 1].map(|run| opens / seconds[run] / 1e6);
            println!(
                "  {what:14}{:7.3} s {rate:6.2} million opens/s ({worst:.2} to {best:.2})",
                seconds[RUNS / 2]
            );
        };
        println!("{opens} opens, {:.1} bytes each", trace.as_file().metadata()?.len() as f64 / opens);
        show("load", &|| drop(load()));
        for policy in Policy::ALL {
            show(policy.name(), &|| drop(scenario.run(policy)));
        }
    }
    Ok(())
}
