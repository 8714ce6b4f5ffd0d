//! The simulator, through its library: made-up jobs, their traces, real traces, and traces that are nonsense.

mod baselines;
mod corpus;
mod depth;
mod fuzz;
mod inference;
mod shared_cache;

use std::time::Duration;

use foreread_proto::trace::{Header, Record, Writer};
use foreread_sim::{CacheSize, Description, Loader, Policy, Run, Scenario, Timing, replay};
use tempfile::NamedTempFile;

fn job(loader: Loader, files: u32) -> Description {
    Description { loader, files, ..Description::default() }
}

/// With `share` of the dataset on disk, and too little RAM to matter.
fn scenario(description: &Description, timing: &Timing, share: f64) -> Scenario {
    let mut scenario = Scenario::generate(description, timing).unwrap();
    scenario.setup.settings.disk_bytes = CacheSize::Share(share).bytes(&scenario.job);
    scenario.setup.settings.memory_bytes = 1 << 20;
    scenario
}

/// Runs the job, and records it as a mount would.
fn record(scenario: &Scenario, policy: Policy) -> (Run, NamedTempFile) {
    record_altered(scenario, policy, |_, record| record)
}

fn record_altered(
    scenario: &Scenario,
    policy: Policy,
    alter: impl Fn(Duration, Record) -> Record,
) -> (Run, NamedTempFile) {
    let (file, settings) = (NamedTempFile::new().unwrap(), &scenario.setup.settings);
    let header = Header {
        cache_bytes: settings.disk_bytes,
        memory_bytes: settings.memory_bytes,
        metadata_ttl: settings.metadata_ttl,
        ..Header::default()
    };
    let mut writer = Writer::new(file.as_file(), &header).unwrap();
    let run = replay(
        &scenario.job,
        policy,
        &scenario.setup,
        Some(&mut |at, record| writer.write(at, &alter(at, record.clone())).unwrap()),
    );
    writer.finish().unwrap();
    (run, file)
}

#[track_caller]
fn assert_near(got: f64, expected: f64, tolerance: f64) {
    assert!((got - expected).abs() <= tolerance, "{got} is not within {tolerance} of {expected}");
}
