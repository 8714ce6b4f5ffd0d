//! The shared cache against arithmetic.

use super::*;

const FILES: u32 = 8000;
const BYTES: f64 = FILES as f64 * 110e3;

/// Eight nodes with next to no cache of their own, on a NAS that feeds a third of them.
fn crowded(simulated_nodes: u32, shared_share: f64) -> Scenario {
    let description = Description { nodes: 8, simulated_nodes, ..job(Loader::Distributed, FILES) };
    let mut scenario = scenario(&description, &Timing::default(), 0.0);
    scenario.setup.settings.memory_bytes = 32 << 20;
    scenario.setup.nas.bandwidth = 8 * 110_000_000 / 3;
    scenario.setup.shared_cache.bytes = (BYTES * shared_share) as u64;
    scenario
}

fn nas_share(run: &Run, epoch: usize) -> f64 {
    run.epochs[epoch].nas_bytes as f64 * f64::from(run.nodes) / BYTES
}

#[test]
fn one_that_holds_the_dataset_spares_the_nas_all_later_epochs() {
    let [without, with] = [0.0, 1.3].map(|share| crowded(2, share).run(Policy::Foreread));
    assert_near(nas_share(&without, 1), 1.0, 0.05);
    assert_near(without.epochs[1].seconds, 3.0, 0.2);
    assert_near(nas_share(&with, 0), 1.0, 0.05);
    assert_near(nas_share(&with, 1), 0.0, 0.01);
    assert_near(with.epochs[1].shared_bytes as f64 * 8.0 / BYTES, 1.0, 0.05);
    assert_near(with.epochs[1].seconds, 1.0, 0.15);
}

#[test]
fn a_small_one_keeps_a_stable_share_however_many_nodes_are_simulated() {
    for simulated_nodes in [2, 8] {
        let run = crowded(simulated_nodes, 0.5).run(Policy::Foreread);
        // Eight nodes fill it to 96%, and a file takes 1% more than its size, so it holds 47.7% of the files.
        (1..3).for_each(|epoch| assert_near(nas_share(&run, epoch), 0.523, 0.02));
    }
}

#[test]
fn a_hit_costs_the_nas_two_calls_or_none_if_frozen() {
    let calls = |share, frozen| {
        let mut scenario = crowded(1, share);
        scenario.setup.frozen = frozen;
        let run = scenario.run(Policy::Foreread);
        [0, 1].map(|epoch| (run.epochs[epoch].nas_calls as f64 * 8.0 / f64::from(FILES)).round())
    };
    assert_eq!(
        [calls(0.0, false), calls(1.3, false), calls(1.3, true)],
        [[3.0, 3.0], [3.0, 2.0], [3.0, 0.0]]
    );
}

#[test]
fn its_own_link_can_be_the_limit() {
    let mut scenario = crowded(1, 1.3);
    scenario.setup.shared_cache.bandwidth = Some(8 * 110_000_000 / 2);
    assert_near(scenario.run(Policy::Foreread).epochs[1].seconds, 2.0, 0.2);
}

#[test]
fn baselines_do_not_use_it() {
    let mut scenario = crowded(1, 1.3);
    scenario.setup.frozen = true;
    assert_eq!(scenario.run(Policy::Lru), crowded(1, 0.0).run(Policy::Lru));
}
