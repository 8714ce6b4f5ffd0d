//! Jobs of any shape lock on, random orders do not, and no events at all make the engine fail.

use std::time::Duration;

use foreread_predictor::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::loader::{Loader, Pids, Random, torch};
use crate::mount::Mount;

/// `PROPTEST_CASES` runs more.
fn config(cases: u32) -> ProptestConfig {
    let cases =
        if std::env::var_os("PROPTEST_CASES").is_some() { ProptestConfig::default().cases } else { cases };
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(1), None);
    ProptestConfig { cases, rng_seed, failure_persistence, max_shrink_iters: 0, ..ProptestConfig::default() }
}

fn loaders() -> impl Strategy<Value = Loader> {
    let pids = prop::sample::select(&[Pids::NewEachEpoch, Pids::Persistent, Pids::Hidden][..]);
    let ranks = (1..=8usize).prop_flat_map(|world| {
        (Just(world), prop::sample::subsequence((0..world).collect::<Vec<_>>(), 1..=world.min(4)))
    });
    (1..=48usize, 1..=6usize, ranks, prop::bool::weighted(0.25), pids, 1..=16usize, any::<u64>()).prop_map(
        |(batch_size, workers, (world, ranks), by_batch, pids, burst, seed)| Loader {
            batch_size,
            workers,
            world,
            ranks,
            by_batch,
            pids,
            burst,
            seed,
            first_pid: 100,
        },
    )
}

/// The files that the loader has in hand at once.
fn depth(loader: &Loader) -> u64 {
    (2 * loader.batch_size * loader.workers * loader.ranks.len()) as u64
}

fn events() -> impl Strategy<Value = Event> {
    let id = || (0..48u32).prop_map(FileId);
    let kind = || prop::sample::select(&[Kind::File, Kind::File, Kind::File, Kind::Dir][..]);
    let name = || "[ab][0-9]?(\\.jpg|\\.txt)?".prop_map(|name| Box::from(name.as_bytes()));
    let reader = || (0..3u32, 0..2u32).prop_map(|(thread, user)| Reader { thread, user: UserId(user) });
    let entry = (id(), name(), kind()).prop_map(|(id, name, kind)| ListedEntry { id, name, kind });
    let ids = || prop::collection::vec(id(), 0..30);
    let amount = || prop_oneof![4 => 0..20_000u64, 2 => 0..30_000_000u64, 1 => Just(0), 1 => Just(u64::MAX)];
    let extent = move || {
        (0..8u32, amount(), 0..20_000u64).prop_map(|(file, offset, len)| Extent {
            file: FileId(file),
            offset,
            len: len / 2000 * 2000,
        })
    };
    let sample = || prop::option::of(prop_oneof![9 => 0..40u64, 1 => Just(u64::MAX)]);
    let read = (sample(), extent(), any::<bool>()).prop_map(|(sample, extent, is_urgent)| Read {
        sample,
        extent,
        is_urgent,
    });
    let end = (0..30u8).prop_map(Ending::from_code);
    let forecast = (0..3u64, prop::collection::vec(read, 0..20), 0..8u32, sample(), end).prop_map(
        |(id, reads, spread, done, end)| Forecast {
            reads,
            spread,
            length: spread,
            done,
            end,
            ..Forecast::new(id)
        },
    );
    let hint = prop_oneof![
        prop::collection::vec(extent(), 0..30).prop_map(Hint::Ranges),
        any::<u64>().prop_map(Hint::Seed),
        ids().prop_map(Hint::List),
        ids().prop_map(Hint::Order),
        prop::collection::vec(0..12u32, 0..30).prop_map(|indices| Hint::Indices { len: None, indices }),
    ];
    let (served, waited) = (Served::Miss, Duration::MAX);
    prop_oneof![
        2 => (id(), id(), name(), kind()).prop_map(|(id, parent, name, kind)| Event::Named { id, parent, name, kind }),
        2 => (0..3u32, prop::collection::vec(entry, 0..30))
            .prop_map(|(dir, entries)| Event::Listing { dir: FileId(dir), entries }),
        1 => id().prop_map(|id| Event::Removed { id }),
        1 => (id(), any::<u64>()).prop_map(|(file, bytes)| Event::Size { file, bytes }),
        2 => (0..3u32, reader()).prop_map(|(dir, reader)| Event::Listed { dir: FileId(dir), reader }),
        30 => (id(), reader()).prop_map(move |(file, reader)| Event::Open { file, reader, served, waited }),
        5 => (id(), reader()).prop_map(move |(file, reader)| Event::Close { file, reader, waited, bytes_read: None }),
        8 => forecast.prop_map(|forecast| Event::Forecast { user: UserId(0), forecast: Box::new(forecast) }),
        8 => (extent(), reader()).prop_map(move |(extent, reader)| Event::Missed { extent, reader, waited }),
        2 => (0..8u32, amount()).prop_map(|(file, bytes)| Event::Size { file: FileId(file), bytes }),
        1 => hint.prop_map(|hint| Event::Hint { user: UserId(0), hint }),
    ]
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn a_distributed_shuffle_is_followed_from_its_first_epoch(
        mut loader in loaders(),
        n in 6000..12_000u32,
        classes in 1..30u32,
        seed in prop_oneof![Just(0u64), Just(42), 0..200u64],
    ) {
        let mut mount = Mount::new(u64::from(n) / 10, 200 + 2 * depth(&loader));
        let files = mount.image_folder("train", n, classes);
        for epoch in 0..3 {
            let counts = mount.read(&loader.epoch(&torch(&files, seed + epoch)));
            let allowed = if epoch == 0 { 150 + depth(&loader) / 2 } else { 10 + depth(&loader) / 4 };
            let context = format!("epoch {epoch}: {counts:?}\n{}", mount.sentences());
            prop_assert!(counts.misses <= allowed + counts.opens / 100, "{}", context);
            let spare = if epoch == 0 { 600 + 4 * depth(&loader) } else { 100 + depth(&loader) };
            prop_assert!(counts.fetches <= counts.opens + spare, "{}", context);
            mount.wait(Duration::from_millis(200));
        }
        let report = mount.report();
        prop_assert_eq!(report.streams.len(), 1);
        prop_assert_eq!(report.streams[0].epoch.number, 3);
        let order = format!("torch shuffle, seed {seed} + epoch");
        prop_assert!(report.streams[0].sentence.contains(&order), "{}", mount.sentences());
    }

    #[test]
    fn an_order_that_repeats_is_followed_from_its_second_epoch(mut loader in loaders(), n in 6000..12_000u32) {
        let mut mount = Mount::new(u64::from(n) / 50, 200 + 2 * depth(&loader)).without_searches();
        let files = mount.image_folder("train", n, 7);
        let order = Random(loader.seed).shuffled(&files);
        mount.read(&loader.epoch(&order));
        for epoch in 1..3 {
            mount.wait(Duration::from_millis(200));
            let counts = mount.read(&loader.epoch(&order));
            let allowed = 50 + depth(&loader) / 2 + counts.opens / 100;
            prop_assert!(counts.misses <= allowed, "epoch {}: {:?}\n{}", epoch, counts, mount.sentences());
        }
    }

    #[test]
    fn a_scan_is_followed(mut loader in loaders(), n in 6000..12_000u32, classes in 1..30u32) {
        let mut mount = Mount::new(u64::from(n) / 50, 200 + 2 * depth(&loader)).without_searches();
        let files = mount.image_folder("train", n, classes);
        for epoch in 0..2 {
            let counts = mount.read(&loader.epoch(&files));
            let allowed = 100 + depth(&loader) / 2 + counts.opens / 100;
            prop_assert!(counts.misses <= allowed, "epoch {}: {:?}\n{}", epoch, counts, mount.sentences());
        }
    }
}

proptest! {
    #![proptest_config(config(6))]

    #[test]
    fn nothing_locks_on_to_a_random_order(mut loader in loaders(), n in 200..3000u32) {
        let mut mount = Mount::new(u64::from(n) / 10, 50);
        mount.pace = Duration::from_micros(20);
        let files = mount.image_folder("train", n, 5);
        let mut random = Random(loader.seed);
        for _ in 0..3 {
            for part in loader.epoch(&random.shuffled(&files)).chunks(20) {
                mount.read(part);
                let is_locked = mount.report().streams.iter().any(|stream| stream.locked_at.is_some());
                prop_assert!(!is_locked, "{}", mount.sentences());
            }
        }
    }
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn any_events_keep_to_the_budgets(events in prop::collection::vec(events(), 0..300), seed in any::<u64>()) {
        let mut random = Random(seed);
        let (disk_bytes, memory_bytes) = (random.below([200_000, 60_000_000][seed as usize % 2]) as u64, random.below(100_000) as u64);
        let metadata_ttl = [None, Some(Duration::ZERO), Some(Duration::from_secs(1)), Some(Duration::MAX)][random.below(4)];
        let mut engine = Engine::new(Settings { disk_bytes, memory_bytes, metadata_ttl, tuning: Tuning::default() });
        let (mut now, mut in_flight) = (Time::ZERO, Vec::new());
        for event in &events {
            now += Duration::from_millis([0, 1, 1, 50, 50, 40_000][random.below(6)]);
            engine.observe(now, event);
            if let Event::Missed { extent, .. } = *event {
                engine.place_range(now, extent);
            }
            in_flight.extend(std::iter::from_fn(|| engine.next_action(now)));
            drop((random.below(8) == 0).then(|| engine.next_task(now)));
            for action in in_flight.split_off(random.below(in_flight.len() + 1)) {
                let bytes = [0, 5000, 30_000, u64::MAX][random.below(4)];
                if let Action::Fetch { file, .. } = action {
                    engine.place(now, file, bytes);
                }
                let done = Outcome::Done { bytes, took: Duration::from_millis(3) };
                engine.finished(now, action, [done, done, Outcome::Refused, Outcome::Failed][random.below(4)]);
            }
            let report = engine.report(now);
            prop_assert!(report.disk_bytes <= disk_bytes && report.memory_bytes <= memory_bytes);
            prop_assert_eq!(report.fetches_in_flight as usize, in_flight.len());
        }
        engine.take_learned(true);
    }
}
