//! The model against arithmetic.

use std::time::Duration;

use super::*;

#[test]
fn hit_rates_in_a_shuffle_match_their_closed_forms() {
    for c in [0.1_f64, 0.25, 0.5] {
        let scenario = scenario(&job(Loader::Opaque, 20_000), &Timing::default(), c);
        let lru = c + (1.0 - c) * (1.0 - c).ln();
        for (policy, expected) in
            [(Policy::None, 0.0), (Policy::Lru, lru), (Policy::NeverReplace, c), (Policy::Belady, c)]
        {
            let run = scenario.run(policy);
            assert_eq!(run.epochs[0].hit_rate, 0.0);
            run.epochs[1..].iter().for_each(|epoch| assert_near(epoch.hit_rate, expected, 0.01));
        }
    }
}

#[test]
fn with_no_cache_each_file_costs_its_worker_three_round_trips() {
    let scenario = scenario(&job(Loader::Scan, 6400), &Timing::default(), 0.1);
    let epoch = &scenario.run(Policy::None).epochs[0];
    let (trips, transfer, work) = (3.0 * 0.005, 110e3 / 1.25e9, 0.0003);
    assert_near(epoch.seconds, 6400.0 / 4.0 * (trips + transfer + work), 0.3);
    assert_near(epoch.busy, 6.4 / epoch.seconds, 0.001);
    assert_near(epoch.nas_bytes as f64, 6400.0 * 110e3, 7e6);
    assert_eq!(epoch.ssd_bytes, 0);
}

#[test]
fn the_oracle_hides_latency_but_not_bandwidth_or_a_limit_on_concurrency() {
    let mut scenario = scenario(&job(Loader::Opaque, 6400), &Timing::default(), 0.1);
    let first_epoch = |scenario: &Scenario| scenario.run(Policy::Oracle).epochs.remove(0);
    assert_near(first_epoch(&scenario).seconds, 6.4, 0.15);

    scenario.setup.nas.bandwidth = 22_000_000;
    let epoch = first_epoch(&scenario);
    assert_near(epoch.seconds, epoch.nas_bytes as f64 / 22e6, 0.5);
    assert!(epoch.nas_busy > 0.98);

    (scenario.setup.nas.bandwidth, scenario.setup.nas.concurrency) = (u64::MAX, Some(5));
    assert_near(first_epoch(&scenario).seconds, 6400.0 * 0.015 / 5.0, 0.5);
}

#[test]
fn a_job_that_outruns_the_link_fetches_only_what_its_cache_lacks() {
    let timing = Timing { workers: Some(16), ..Timing::default() };
    let mut scenario = scenario(&Description { epochs: 5, ..job(Loader::Generator, 4000) }, &timing, 0.25);
    // The RAM window is three quarters of this: 8 MiB.
    (scenario.setup.nas.bandwidth, scenario.setup.settings.memory_bytes) = (30_000_000, (32 << 20) / 3);
    for epoch in &scenario.run(Policy::Foreread).epochs[1..] {
        assert!(epoch.nas_busy > 0.98, "{epoch:?}");
        assert!(epoch.nas_bytes as f64 <= 0.75 * scenario.job.dataset_bytes as f64, "{epoch:?}");
    }
}

#[test]
fn a_loader_without_workers_reads_nothing_during_its_step() {
    let timing = Timing { workers: Some(0), sample_time: Some(Duration::ZERO), ..Timing::default() };
    let epoch = &scenario(&job(Loader::Scan, 320), &timing, 0.1).run(Policy::None).epochs[0];
    assert_near(epoch.seconds, 320.0 * (0.015 + 0.001), 0.05);
}

#[test]
fn a_few_simulated_nodes_stand_for_all() {
    let first_epoch = |simulated_nodes| {
        let description =
            Description { nodes: 32, simulated_nodes, epochs: 1, ..job(Loader::Distributed, 32_000) };
        scenario(&description, &Timing::default(), 0.1).run(Policy::Oracle).epochs.remove(0)
    };
    let (few, all) = (first_epoch(4), first_epoch(32));
    assert_near(all.seconds, 32_000.0 * 110e3 / 1.25e9, 0.2);
    assert_near(few.seconds, all.seconds, all.seconds * 0.03);
    assert_eq!((few.opens, all.opens), (1000, 1000));
}
