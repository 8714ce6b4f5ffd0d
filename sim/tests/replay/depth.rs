//! How many fetches the plan keeps in flight for a node with eight accelerators, which reads 25,000 files a second.

use super::*;

fn fast_node(round_trip_ms: u64) -> Scenario {
    let timing = Timing {
        ranks: Some(8),
        workers: Some(8),
        step: Some(Duration::from_micros(10_240)),
        sample_time: Some(Duration::from_micros(100)),
        ..Timing::default()
    };
    let description = Description { epochs: 1, ..job(Loader::Distributed, 100_000) };
    let mut scenario = Scenario::generate(&description, &timing).unwrap();
    scenario.setup.nas.round_trip = Duration::from_millis(round_trip_ms);
    (scenario.setup.nas.bandwidth, scenario.setup.nas.concurrency) = (12_500_000_000, Some(4096));
    scenario
}

/// The most prefetches in flight at once, and the files a second once the depth has settled.
fn peak_and_rate(scenario: &Scenario) -> (i32, f64) {
    let (mut changes, mut opens) = (Vec::new(), Vec::new());
    let mut note = |at: Duration, record: &Record| match *record {
        Record::Fetched { took, demand: false, .. } => changes.extend([(at - took, 1), (at, -1)]),
        Record::Event(foreread_predictor::Event::Open { .. }) => opens.push(at),
        _ => {}
    };
    replay(&scenario.job, Policy::Foreread, &scenario.setup, Some(&mut note));
    changes.sort_unstable();
    let (peak, _) =
        changes.iter().fold((0, 0), |(peak, now), (_, change)| (peak.max(now + change), now + change));
    let later = &opens[opens.len() / 2..opens.len() * 4 / 5];
    let rate = later.len() as f64 / (later[later.len() - 1] - later[0]).as_secs_f64();
    println!("{}: {peak} in flight at most, {rate:.0} files a second", scenario.setup.nas);
    (peak, rate)
}

#[test]
fn the_depth_grows_until_the_job_no_longer_waits() {
    // A fetch takes three round trips, so these need 375 and 750 in flight.
    for round_trip_ms in [5, 10] {
        assert_near(peak_and_rate(&fast_node(round_trip_ms)).1, 25_000.0, 1000.0);
    }
}

#[test]
fn max_fetches_caps_it() {
    let mut scenario = fast_node(5);
    scenario.setup.settings.tuning.max_fetches = 200;
    assert_eq!(peak_and_rate(&scenario).0, 200);
}

#[test]
fn a_saturated_nas_is_kept_busy_and_not_flooded() {
    // Each of these is full with this many in flight. The depth starts at 128, and tries steps of a quarter.
    for (bandwidth, slots, full) in
        [(440_000_000, 4096, 60), (1_760_000_000, 4096, 240), (12_500_000_000, 240, 240)]
    {
        let mut scenario = fast_node(5);
        (scenario.setup.nas.bandwidth, scenario.setup.nas.concurrency) = (bandwidth, Some(slots));
        let (peak, rate) = peak_and_rate(&scenario);
        assert!(peak <= (full * 5 / 3).max(160), "{peak} in flight, where {full} fill the NAS");
        assert!(rate >= 0.93 * f64::from(full) / 0.015, "{rate} files a second with {full} in flight");
    }
}
