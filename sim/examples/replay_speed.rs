//! Times the simulator on traces of growing size.
//!
//! usage: cargo run --release -p foreread-sim --example replay_speed [FILES...]

use std::time::Instant;

use foreread_proto::trace::{Header, Writer};
use foreread_sim::{Description, Policy, Scenario, Timing, replay};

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
        let start = Instant::now();
        let scenario = Scenario::load(trace.path(), &Timing::default())?;
        let opens = scenario.job.opens.len() as f64;
        let show = |what: &str, start: Instant| {
            let seconds = start.elapsed().as_secs_f64();
            println!("  {what:14}{seconds:7.3} s {:6.2} million opens/s", opens / seconds / 1e6);
        };
        println!("{opens} opens, {:.1} bytes each", trace.as_file().metadata()?.len() as f64 / opens);
        show("load", start);
        for policy in Policy::ALL {
            let start = Instant::now();
            scenario.run(policy);
            show(policy.name(), start);
        }
    }
    Ok(())
}
