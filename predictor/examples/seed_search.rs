//! Times the seed searches on one core: `cargo run --release -p foreread-predictor --example seed_search`.

use std::time::{Duration, Instant};

use foreread_predictor::order::{Evidence, Order, ReaderOpens, Search, Simd};

const RUNS: usize = 9;
const BATCH: usize = 32;
const WORKERS: usize = 4;
/// In no dictionary.
const UNKNOWN_SEED: u64 = 0xffff_fff0;
/// What `shuffle=True` draws after `manual_seed(42)` and building ResNet-18.
const RESNET_SEED: u64 = 1_110_539_109;
const SWEEP: &str = "sweeping all torch seeds";
const PAIR: &str = "solving for a torch seed";

fn main() {
    for simd in Simd::available() {
        let sweep = spread(|| whole_stage(20_000, simd, SWEEP, Duration::from_millis(500)));
        let [best, rate, worst] = sweep.map(|whole| f64::from(u32::MAX) / whole.as_secs_f64() / 1e6);
        println!("{}, the median of {RUNS} runs and their range:", simd.name());
        println!("  sweep: {rate:.1} million seeds/s ({worst:.1} to {best:.1}), {:.0?} in all", sweep[1]);
        let [best, pair, worst] = spread(|| whole_stage(1_281_167, simd, PAIR, Duration::from_millis(500)));
        println!("  pair search of 1,281,167 files: {pair:.0?} ({best:.0?} to {worst:.0?})");
    }
    let simd = Simd::best();
    println!("\nThe whole pair search for one deal, with {}:", simd.name());
    for n in [100_000, 200_000, 500_000, 1_281_167, 5_000_000] {
        println!("{n:>9} files: {:.2?}", whole_stage(n, simd, PAIR, Duration::from_secs(1)));
    }
    println!("\nFrom the start of a search to the order, with all the stages that come first:");
    let jobs = [
        ("DistributedSampler, seed 0", 20_000, Order::torch(0, 0)),
        ("generator seeded 54321", 20_000, Order::torch(54_321, 2)),
        ("global seed 42, ResNet-18", 20_000, Order::torch(RESNET_SEED, 0)),
        ("unseeded", 500_000, Order::torch(UNKNOWN_SEED, 0)),
        ("unseeded", 1_281_167, Order::torch(UNKNOWN_SEED, 0)),
    ];
    for (name, n, order) in jobs {
        let evidence = evidence(n, &order);
        let start = Instant::now();
        let mut search = Search::new(evidence);
        let found = std::iter::from_fn(|| search.next_slice().map(|slice| search.finish(slice.run())))
            .flatten()
            .next();
        let took = start.elapsed();
        assert!(found.is_some_and(|found| found.indices(n) == order.indices(n)), "{name}: not found");
        println!("{n:>9} files, {name}: {took:.2?}");
    }
}

/// The shortest time, the median and the longest.
fn spread(run: impl Fn() -> Duration) -> [Duration; 3] {
    let mut times = [(); RUNS].map(|()| run());
    times.sort();
    [times[0], times[RUNS / 2], times[RUNS - 1]]
}

/// What the stage named `name` takes in all, from running it for at most `limit`.
fn whole_stage(n: u32, simd: Simd, name: &str, limit: Duration) -> Duration {
    let mut search = Search::new(evidence(n, &Order::torch(UNKNOWN_SEED, 0))).with_simd(simd);
    while !search.describe().starts_with(name) {
        search.next_slice().expect("the stage is planned");
    }
    let whole = search.next_stage_cost().expect("the stage is next");
    let (start, mut done) = (Instant::now(), Duration::ZERO);
    while search.next_stage_cost() == Some(whole) && done < whole.mul_f64(0.999) && start.elapsed() < limit {
        let slice = search.next_slice().expect("the stage has a slice");
        done += slice.cost();
        search.finish(slice.run());
    }
    start.elapsed().mul_f64(whole.div_duration_f64(done))
}

/// Each worker's first two batches.
fn evidence(n: u32, order: &Order) -> Evidence {
    let indices = order.indices(n);
    let reader = |worker: usize| ReaderOpens {
        thread: 1 + worker as u32,
        indices: indices.chunks(BATCH).skip(worker).step_by(WORKERS).take(2).flatten().copied().collect(),
        pauses: Vec::new(),
    };
    Evidence {
        n,
        readers: (0..WORKERS).map(reader).collect(),
        batch_size: Some(BATCH as u32),
        ..Evidence::default()
    }
}
