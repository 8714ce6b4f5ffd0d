//! A job whose shape is known is recorded, and its trace must give that shape back.

use std::time::Duration;

use super::*;

#[track_caller]
fn assert_same_times(got: &Run, expected: &Run, tolerance: f64) {
    assert_eq!(got.epochs.len(), expected.epochs.len());
    for (got, expected) in got.epochs.iter().zip(&expected.epochs) {
        assert_eq!(got.opens, expected.opens);
        assert_near(got.seconds, expected.seconds, expected.seconds * tolerance);
    }
}

#[test]
fn a_trace_predicts_the_policies_that_it_was_not_recorded_with() {
    for (workers, ranks, batch_size, step) in
        [(4, 1, 32, 32), (2, 2, 16, 40), (8, 1, 24, 100), (0, 1, 8, 100)]
    {
        let timing = Timing {
            workers: Some(workers),
            ranks: Some(ranks),
            batch_size: Some(batch_size),
            step: Some(Duration::from_millis(step)),
            ..Timing::default()
        };
        let mut truth = scenario(&job(Loader::Distributed, 4800), &timing, 0.2);
        truth.setup.nas.round_trip = Duration::from_millis(8);
        let loaded = Scenario::load(record(&truth, Policy::Oracle).1.path(), &Timing::default()).unwrap();
        assert_eq!(loaded.setup.settings, truth.setup.settings);
        assert_eq!(loaded.job.dataset_bytes, truth.job.dataset_bytes);
        assert_near(loaded.setup.nas.round_trip.as_secs_f64(), 0.008, 0.0002);
        for policy in [Policy::None, Policy::NeverReplace, Policy::Oracle] {
            assert_same_times(&loaded.run(policy), &truth.run(policy), 0.04);
        }
    }
}

#[test]
fn a_job_that_always_waited_needs_to_be_told_its_step() {
    let truth = scenario(&job(Loader::Distributed, 4800), &Timing::default(), 0.2);
    let (run, trace) = record(&truth, Policy::None);
    let untold = Scenario::load(trace.path(), &Timing::default()).unwrap();
    assert!(untold.job.warnings.concat().contains("--step"), "{:?}", untold.job.warnings);
    assert_same_times(&untold.run(Policy::None), &run, 0.04);

    let timing = Timing { step: Some(Duration::from_millis(32)), batch_size: Some(32), ..Timing::default() };
    let told = Scenario::load(trace.path(), &timing).unwrap();
    assert_same_times(&told.run(Policy::Oracle), &truth.run(Policy::Oracle), 0.04);
}

#[test]
fn lookups_that_the_client_answered_after_the_listing_do_not_shorten_the_round_trip() {
    let truth = scenario(&job(Loader::Distributed, 4800), &Timing::default(), 0.2);
    let (_, trace) = record_altered(&truth, Policy::Oracle, |at, mut record| {
        if let Record::Fetched { took, .. } = &mut record
            && at < Duration::from_secs(5)
        {
            *took -= truth.setup.nas.round_trip;
        }
        record
    });
    let loaded = Scenario::load(trace.path(), &Timing::default()).unwrap();
    assert_near(loaded.setup.nas.round_trip.as_secs_f64(), 0.005, 0.0002);
}

#[test]
fn a_full_link_shows_its_bandwidth() {
    let mut truth = scenario(&job(Loader::Distributed, 4800), &Timing::default(), 0.2);
    truth.setup.nas.bandwidth = 40_000_000;
    let loaded = Scenario::load(record(&truth, Policy::Oracle).1.path(), &Timing::default()).unwrap();
    assert_near(loaded.setup.nas.bandwidth as f64, 40e6, 2e6);
}

#[test]
fn a_trace_that_is_cut_off_replays_up_to_the_cut() {
    let truth = scenario(&job(Loader::Distributed, 20_000), &Timing::default(), 0.2);
    let (_, trace) = record(&truth, Policy::Oracle);
    trace.as_file().set_len(trace.as_file().metadata().unwrap().len() * 2 / 3).unwrap();
    let loaded = Scenario::load(trace.path(), &Timing::default()).unwrap();
    assert!(loaded.job.warnings.concat().contains("cut off"));
    let run = loaded.run(Policy::Oracle);
    assert_eq!(run.epochs[0].opens, 20_000);
    assert!(run.epochs.iter().map(|epoch| epoch.opens).sum::<u64>() < 60_000);
}
