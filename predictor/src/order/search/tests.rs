//! Seeded jobs of every shape are recognised, and random ones never are.

use std::time::Duration;

use proptest::prelude::*;
use proptest::strategy::Strategy as _;
use proptest::test_runner::RngSeed;

use super::seeds::Seeds;
use super::stages::Stage;
use super::strategy::Strategy;
use super::*;
use crate::order::classic::{Classic, Library};
use crate::order::pcg::Pcg;
use crate::order::torch::{Origin, Torch, ULTRALYTICS_BASE};
use crate::order::{Shards, Shuffle};

/// How a job deals an epoch to the readers on this node, and what else they open.
#[derive(Clone, Debug)]
struct Job {
    batch: usize,
    workers: usize,
    world: usize,
    ranks: Range<usize>,
    by_batch: bool,
    hidden: bool,
    /// One open in this many is skipped, and one in this many is a stray.
    noise: Option<u32>,
    interleaving: u64,
}

const PLAIN: Job = Job {
    batch: 32,
    workers: 4,
    world: 1,
    ranks: 0..1,
    by_batch: false,
    hidden: false,
    noise: None,
    interleaving: 0,
};

impl Job {
    fn evidence(&self, n: u32, order: &[u32], opens: usize) -> Evidence {
        let run = if self.by_batch { self.batch } else { 1 };
        let mut queues = Vec::new();
        for rank in self.ranks.clone() {
            let own: Vec<u32> =
                order.chunks(run).skip(rank).step_by(self.world).flatten().copied().take(4096).collect();
            for worker in 0..self.workers {
                let batches = own.chunks(self.batch).skip(worker).step_by(self.workers);
                queues.push(
                    batches
                        .flat_map(|batch| batch.iter().copied().enumerate())
                        .collect::<Vec<_>>()
                        .into_iter(),
                );
            }
        }
        let mut random = Pcg::new(self.interleaving);
        let mut readers = vec![ReaderOpens::default(); if self.hidden { 1 } else { queues.len() }];
        for _ in 0..opens {
            let turn = random.next_u32() as usize % queues.len();
            let mut happens = || self.noise.is_some_and(|rarity| random.next_u32().is_multiple_of(rarity));
            let (skipped, stray) = (happens(), happens());
            let open =
                if stray { Some((1, random.next_u32() % n)) } else { queues[turn].nth(skipped.into()) };
            let Some((place_in_batch, index)) = open else { continue };
            let reader = &mut readers[if self.hidden { 0 } else { turn }];
            reader.thread = if self.hidden { 0 } else { 100 + turn as u32 };
            reader.indices.push(index);
            let collating = if place_in_batch == 0 { 900 } else { 0 };
            reader.pauses.push(Duration::from_micros((collating + random.next_u32() % 1000).into()));
        }
        Evidence { n, readers, ..Evidence::default() }
    }
}

fn jobs(max_world: usize) -> impl proptest::strategy::Strategy<Value = Job> {
    let noise = prop::option::of(8..20_u32);
    (1..70_usize, 1..7_usize, 1..=max_world, any::<(usize, bool, bool, u64)>(), noise).prop_map(
        |(batch, workers, world, (rank, by_batch, hidden, interleaving), noise)| {
            let ranks = rank % world..world.min(rank % world + 2);
            Job { batch, workers, world, ranks, by_batch, hidden, noise, interleaving }
        },
    )
}

/// Runs slices until they have cost `seconds` on a typical core.
fn run(search: &mut Search, seconds: f64) -> Option<Order> {
    let mut spent = 0.0;
    while spent < seconds {
        let slice = search.next_slice()?;
        spent += slice.cost().as_secs_f64();
        if let Some(order) = search.finish(slice.run()) {
            return Some(order);
        }
    }
    None
}

#[track_caller]
fn assert_found(evidence: Evidence, order: &Order, seconds: f64) -> Order {
    let n = evidence.n;
    let found = run(&mut Search::new(evidence), seconds).unwrap_or_else(|| panic!("missed {order:?}"));
    assert!(found.indices(n) == order.indices(n), "took {found:?} for {order:?}");
    found
}

#[track_caller]
fn assert_recognised(job: &Job, n: u32, order: &Order, seconds: f64) -> Order {
    assert_found(job.evidence(n, &order.indices(n), 96), order, seconds)
}

fn global(seed: u32, at: u64) -> Order {
    let torch =
        Torch { origin: Origin::Global { seed, at }, ..Torch::chosen(Mt::at(seed, at).next_u32(), 0) };
    Order::new(Shuffle::Torch(torch), None)
}

fn recovered(seed: u32) -> Order {
    Order::new(Shuffle::Torch(Torch { origin: Origin::Recovered, ..Torch::chosen(seed, 0) }), None)
}

/// A permutation from a generator that no search knows.
fn random_order(n: u32, seed: u64) -> Vec<u32> {
    let mut order: Vec<u32> = (0..n).collect();
    order.sort_by_cached_key(|index| xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed));
    order
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_common_seed_is_found_under_any_deal(job in jobs(16), n in 2000..40_000_u32, seed in 0..130_u64, own_generator: bool) {
        assert_recognised(&job, n, &Order::torch(seed, if own_generator { 2 } else { 0 }), 1.0);
    }

    #[test]
    fn any_small_seed_is_found(job in jobs(1), n in 200..40_000_u32, seed in 0..100_000_u64) {
        assert_recognised(&job, n, &Order::torch(seed, 0), 3.0);
    }

    #[test]
    fn a_global_seed_is_found_and_followed(job in jobs(1), n in 200..40_000_u32, rank in 0..8_usize, at in 0..30_000_u64) {
        let (seed, job) = (seeds::FAVOURITES[rank], Job { noise: None, ..job });
        let found = assert_recognised(&job, n, &global(seed, at), 1.0);
        prop_assert!(found.successors(n)[0].indices(n) == global(seed, at + 4).indices(n));
    }

    #[test]
    fn python_and_numpy_are_found(job in jobs(4), n in 500..5000_u32, library in 0..3_usize, seed in 0..100_u64) {
        let order = Order::new(Shuffle::Classic(Classic::first(Library::ALL[library], seed)), None);
        assert_recognised(&job, n, &order, 2.0);
    }

    #[test]
    fn a_resume_in_mid_epoch_is_found(job in jobs(4), n in 4000..20_000_u32, epoch in 0..100_u64, start in 0..3000_usize) {
        let order = Order::torch(42 + epoch, 0);
        assert_found(job.evidence(n, &order.indices(n)[start..], 96), &order, 2.0);
    }

    #[test]
    fn the_sweep_finds_any_seed(job in jobs(1), n in 200..100_000_u32, seed: u32, skip in 0..2_u64) {
        let order = Order::torch(seed.into(), 2 * skip);
        let mut search = Search::new(Job { noise: None, ..job }.evidence(n, &order.indices(n), 96));
        search.queue.retain(|stage| matches!(stage.strategy, Strategy::Seeds { seeds: Seeds::ALL, .. }));
        // Joining the ring just before the seed spares the test the rest of it.
        let cursor = seed.saturating_sub(50_000).into();
        search.progress.insert(search.queue[0].key(), Progress { cursor, ..Progress::default() });
        prop_assert!(run(&mut search, 0.001).is_some_and(|found| found.indices(n) == order.indices(n)));
    }

    #[test]
    fn the_likeliest_pair_is_the_right_one(batch in 3..100_usize, workers in 1..8_usize, interleaving: u64) {
        let order = random_order(2000, interleaving);
        let clues = Clues::new(&Job { batch, workers, interleaving, ..PLAIN }.evidence(2000, &order, 1000), Scope::List);
        let (first, lagged, _) = deal::guesses(&clues, None).into_iter().max_by(|a, b| a.2.total_cmp(&b.2)).unwrap();
        prop_assert_eq!((first.index(&clues), lagged.index(&clues)), (Some(order[0]), Some(order[227])));
    }

    #[test]
    fn nothing_is_found_in_a_random_order(job in jobs(4), scale in 3..15_u32, seed: u64) {
        let n = (1 << scale) + seed as u32 % (1 << scale);
        let order = random_order(n, seed);
        let mut search = Search::new(Evidence::default());
        for opens in [3, 10, 40, 300] {
            search.update(job.evidence(n, &order, opens));
            prop_assert_eq!(run(&mut search, 0.05), None);
        }
    }
}

#[test]
fn a_wrong_order_scores_b_bits_less_than_once_in_two_to_the_b() {
    for (n, workers, hidden) in [(24, 1, false), (300, 32, false), (300, 4, true), (3000, 4, false)] {
        let evidence = Job { batch: 2, workers, hidden, ..PLAIN }.evidence(n, &random_order(n, 0), 64);
        let clues = Clues::new(&evidence, Scope::List);
        let scores: Vec<f64> =
            (0..4096).map(|seed| score::bits(&clues, &Order::torch(seed, 0).indices(n))).collect();
        for bits in [3, 6, 9, 15] {
            let reached = scores.iter().filter(|&&score| score >= bits.into()).count();
            assert!(reached <= 4096 >> bits, "{reached} reached {bits} bits with n = {n}");
        }
    }
}

#[test]
fn default_seeds_take_a_few_opens_and_a_millisecond() {
    let ranks = Job { batch: 16, workers: 2, world: 4, ranks: 2..4, ..PLAIN };
    let ultralytics = Order::torch(ULTRALYTICS_BASE.into(), 2);
    for (job, order) in [(ranks, Order::torch(0, 0)), (PLAIN, Order::torch(42, 2)), (PLAIN, ultralytics)] {
        assert_found(job.evidence(20_000, &order.indices(20_000), 8), &order, 0.001);
    }
}

#[test]
fn a_search_that_began_on_too_little_succeeds_as_opens_arrive() {
    let order = Order::torch(777, 0);
    let indices = order.indices(150);
    let job = Job { batch: 4, hidden: true, ..PLAIN };
    let mut search = Search::new(Evidence::default());
    assert_eq!((search.next_stage_cost(), search.describe().as_str()), (None, "waiting for more opens"));
    let found = (1..30).find_map(|opens| {
        search.update(job.evidence(150, &indices, opens));
        run(&mut search, 0.005)
    });
    assert_eq!(found, Some(order));
}

#[test]
fn one_rank_of_a_thousand_is_found() {
    assert_recognised(&Job { world: 1024, ranks: 700..701, ..PLAIN }, 400_000, &Order::torch(17, 0), 2.0);
}

#[test]
fn a_seed_drawn_after_building_resnet_is_found() {
    let found = assert_recognised(&PLAIN, 20_000, &global(42, 22_846_827), 3.0);
    assert_eq!(found.describe(), "torch shuffle, global seed 42");
}

#[test]
fn a_shuffle_by_the_global_generator_itself_is_found() {
    assert_recognised(&PLAIN, 5000, &Order::torch(42, 1_234_567), 1.0);
}

#[test]
fn a_large_unseeded_epoch_is_recovered_without_being_told_the_deal() {
    let (n, order) = (1_281_167, recovered(0xdead_beef));
    let found = assert_found(Job { batch: 24, ..PLAIN }.evidence(n, &order.indices(n), 300), &order, 2.0);
    assert_eq!(found.successors(n), []);
}

#[test]
fn a_rule_is_learned_from_two_epochs() {
    let n = 5000;
    let later = |skip| Order::torch(0xdead_beef, skip);
    let epochs = [
        [recovered(0xdead_beef), later(9998), later(2 * 9998)],
        [recovered(0xdead_beef), recovered(0xdead_bef0), recovered(0xdead_bef1)],
        [global(31_415, 3), global(31_415, 20_007), global(31_415, 40_011)],
    ];
    for [first, second, third] in epochs {
        let evidence = Evidence { earlier: vec![first], ..PLAIN.evidence(n, &second.indices(n), 32) };
        assert!(assert_found(evidence, &second, 0.05).successors(n)[0].indices(n) == third.indices(n));
    }
}

#[test]
fn a_late_epoch_of_ultralytics_is_found_despite_gaps_and_mixup() {
    let job = Job { batch: 16, workers: 2, noise: Some(3), ..PLAIN };
    let order = Order::torch(ULTRALYTICS_BASE.into(), 2 + 2 * 2999 * 57);
    assert_eq!(assert_recognised(&job, 3000, &order, 1.0).describe(), "Ultralytics shuffle, seed 0");
}

#[test]
fn a_hinted_seed_is_tried_in_every_role() {
    let seed = 987_654_321;
    let python = Order::new(Shuffle::Classic(Classic::first(Library::Python, seed)), None);
    for order in [Order::torch(seed + 3, 0), global(seed as u32, 1003), python] {
        assert_found(
            Evidence { hinted_seeds: vec![seed], ..PLAIN.evidence(5000, &order.indices(5000), 32) },
            &order,
            0.05,
        );
    }
}

#[test]
fn a_sampler_is_found_over_a_split_or_a_shuffled_list() {
    let n = 5003;
    let split = |seed, len| Subset { start: 0, shuffle: Shuffle::Torch(Torch::chosen(seed, 0)), len };
    let shuffled =
        Subset { start: 0, shuffle: Shuffle::Classic(Classic::first(Library::DefaultRng, 42)), len: n };
    let samplers = [
        (split(7, 4003), global(42, 3)),
        (split(42, 4502), global(42, 900_000)),
        (shuffled, Order::torch(42, 0)),
    ];
    for (subset, sampler) in samplers {
        assert_recognised(&PLAIN, n, &Order { subset: Some(subset), ..sampler }, 1.0);
    }
}

#[test]
fn sampling_with_replacement_is_found() {
    for order in [Order::torch(42, 0), global(0, 3)] {
        let Shuffle::Torch(torch) = order.shuffle else { unreachable!() };
        assert_recognised(
            &PLAIN,
            5000,
            &Order::new(Shuffle::Torch(Torch { replacement: true, ..torch }), None),
            0.1,
        );
    }
}

#[test]
fn a_few_shards_are_found() {
    let python = Shuffle::Classic(Classic::first(Library::Python, 0));
    let shards = |workers| Shuffle::Shards(Shards { seed: 42, workers, buffer: 100 });
    for (n, workers, shuffle) in [(32, 1, python), (24, 1, shards(1)), (1000, 4, shards(4))] {
        let order = Order::new(shuffle, None);
        assert_found(Job { batch: 1, workers, ..PLAIN }.evidence(n, &order.indices(n), 16), &order, 0.1);
    }
}

#[test]
fn a_scan_is_taken_for_no_shuffle() {
    for (n, workers) in [(12, 4), (40, 8), (200, 1), (3000, 4)] {
        let scan: Vec<u32> = (0..n).collect();
        assert_eq!(
            run(&mut Search::new(Job { batch: 1, workers, ..PLAIN }.evidence(n, &scan, 200)), 0.5),
            None
        );
    }
}

#[test]
fn absurd_evidence_finds_nothing() {
    let reader = ReaderOpens { thread: 1, indices: vec![u32::MAX, 0, 0, 1, 2, 7], pauses: Vec::new() };
    let split = Subset { start: 0, shuffle: Shuffle::Torch(Torch::chosen(1, 0)), len: 0 };
    let earlier = vec![Order::torch(0, 0), Order { subset: Some(split), ..global(1, 3) }];
    for n in 0..10 {
        let evidence =
            Evidence { n, readers: vec![reader.clone(); 3], earlier: earlier.clone(), ..Evidence::default() };
        let mut search = Search::new(evidence);
        search.queue = stages::plan(&search.evidence, &search.clues, &[]);
        search.queue.retain(|stage: &Stage| stage.cost() < Duration::from_micros(500));
        assert_eq!(run(&mut search, 1.0), None);
    }
}
