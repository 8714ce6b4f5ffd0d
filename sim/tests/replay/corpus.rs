//! Traces of real PyTorch jobs, replayed and compared with what the jobs themselves measured.

use std::path::{Path, PathBuf};

use super::*;

fn traces() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/replay/traces")
}

fn load(name: &str) -> Scenario {
    Scenario::load(&traces().join(name), &Timing::default()).unwrap()
}

/// The first 3,220 opens of `ImageFolder` with `shuffle=True`, after `torch.manual_seed(42)`.
#[test]
fn a_job_imported_from_strace_locks_on() {
    let run = load("strace.trace").run(Policy::Foreread);
    let stream = &run.streams[0];
    assert!(stream.sentence.contains("20,000 files") && stream.sentence.contains("seed 42"), "{stream:?}");
    assert!(stream.locked_after_opens.unwrap() <= 32, "{stream:?}");
    assert_eq!(run.epochs[0].opens, 3220);
    assert_near(run.epochs[0].hit_rate, 0.99, 0.01);
}

/// Two ranks of four with batches of 16, on a machine so busy that workers paused within batches too.
#[test]
fn a_noisy_recording_replays_as_it_ran() {
    let scenario = load("distributed.trace");
    assert!(scenario.job.summary.starts_with("4 workers, a batch of 16"), "{}", scenario.job.summary);
    let run = scenario.run(Policy::Foreread);
    assert_eq!(run.epochs.len(), 3);
    for (epoch, seconds) in run.epochs.iter().zip([13.8, 15.5, 14.3]) {
        assert_near(epoch.seconds, seconds, seconds * 0.1);
        assert_near(epoch.hit_rate, 0.995, 0.01);
    }
}

/// `record.py` made each trace, and noted what the live job measured.
fn assert_replays_as_it_ran(kind: &str, sentence: &str) {
    let live = std::fs::read(traces().join(format!("{kind}.json"))).unwrap();
    let live: Vec<serde_json::Value> = serde_json::from_slice(&live).unwrap();
    let scenario = load(&format!("{kind}.trace"));
    let run = scenario.run(Policy::Foreread);
    assert!(run.streams.iter().any(|stream| stream.sentence.contains(sentence)), "{:?}", run.streams);
    assert_eq!(run.epochs.len(), live.len());
    for (epoch, live) in run.epochs.iter().zip(live) {
        let seconds = live["seconds"].as_f64().unwrap();
        assert_near(epoch.seconds, seconds, seconds * 0.1);
        assert_near(epoch.hit_rate, live["hit_rate"].as_f64().unwrap(), 0.03);
    }
    assert!(scenario.run(Policy::None).seconds() > run.seconds());
}

#[test]
fn scouted_files_replay_as_they_ran() {
    assert_replays_as_it_ran("scouted", "3,200 files an epoch; order from the scout");
}

#[test]
fn records_replay_as_they_ran() {
    assert_replays_as_it_ran("records", "3,200 records an epoch; order from the scout");
}

#[test]
fn an_inferred_order_replays_as_it_ran() {
    assert_replays_as_it_ran("inferred", "torch shuffle");
}
