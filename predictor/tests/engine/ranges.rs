//! Jobs that read records inside large files.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use foreread_predictor::*;

use crate::loader::Random;

const MIB: u64 = 1 << 20;
const RECORD: u64 = 40_000;
const TRIP: Duration = Duration::from_millis(5);
const USER: UserId = UserId(0);
const BATCH: usize = 24;

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    reads: u64,
    misses: u64,
    fetches: u64,
    source_bytes: u64,
}

/// A mount that holds pages. It carries out the plan in virtual time, and checks that it keeps to the budgets.
struct Mount {
    driver: Driver,
    settings: Settings,
    now: Time,
    in_ram: HashSet<(FileId, u64)>,
    on_disk: HashSet<(FileId, u64)>,
    vouched: HashSet<FileId>,
    in_flight: VecDeque<(Time, Action)>,
    counts: Counts,
    logged_epochs: Vec<(String, EpochReport)>,
}

fn pages(extent: Extent) -> impl Iterator<Item = (FileId, u64)> {
    extent.blocks(PAGE).map(move |page| (extent.file, page))
}

/// Each record of `files` files, in their order on disk.
fn records(files: u32, each: u64, len: u64) -> Vec<Extent> {
    let of_file = |file| (0..each).map(move |i| Extent { file: FileId(file), offset: i * len, len });
    (1..=files).flat_map(of_file).collect()
}

impl Mount {
    fn new(files: u32, size: u64, disk_bytes: u64) -> Mount {
        let metadata_ttl = Some(Duration::from_secs(60));
        let settings =
            Settings { disk_bytes, memory_bytes: 32 * MIB, metadata_ttl, tuning: Tuning::default() };
        let mut mount = Mount {
            driver: Driver::new(&settings, 0),
            settings,
            now: Time::ZERO,
            in_ram: HashSet::new(),
            on_disk: HashSet::new(),
            vouched: HashSet::new(),
            in_flight: VecDeque::new(),
            counts: Counts::default(),
            logged_epochs: Vec::new(),
        };
        for id in (1..=files).map(FileId) {
            let name = format!("{}.bin", id.0).into_bytes().into();
            mount.tell(Event::Named { id, parent: FileId::ROOT, name, kind: Kind::File });
            mount.tell(Event::Size { file: id, bytes: size });
        }
        mount
    }

    fn tell(&mut self, event: Event) {
        self.driver.engine_mut().observe(self.now, &event);
        self.step();
    }

    fn evict(&mut self, files: impl IntoIterator<Item = FileId>) {
        for file in files {
            self.on_disk.retain(|page| page.0 != file);
        }
    }

    fn step(&mut self) {
        let step = self.driver.step(self.now);
        self.evict(step.evictions);
        self.logged_epochs.extend(step.finished_epochs);
        step.released.into_iter().flat_map(pages).for_each(|page| _ = self.in_ram.remove(&page));
        self.in_flight.extend(step.actions.into_iter().map(|action| (self.now + TRIP, action)));
        assert!(self.in_ram.len() as u64 * PAGE <= self.settings.memory_bytes);
        assert!(self.on_disk.len() as u64 * PAGE <= self.settings.disk_bytes);
    }

    fn carry_out(&mut self, action: Action) -> Outcome {
        let mut bytes = 0;
        match action {
            Action::FetchRange { extent, tier, ahead, .. } => {
                assert_eq!(extent.blocks(PIECE).count(), 1);
                bytes = pages(extent).filter(|page| !self.on_disk.contains(page)).count() as u64 * PAGE;
                self.on_disk.extend(pages(extent).filter(|_| tier == Tier::Disk));
                self.in_ram.extend(pages(extent).filter(|_| ahead));
                self.counts.fetches += 1;
            }
            Action::Fetch { file, .. } => {
                bytes = self.driver.engine().tree().size(file).unwrap();
                let placement = self.driver.engine_mut().place(self.now, file, bytes);
                self.evict(placement.evict);
                let whole = pages(Extent { file, offset: 0, len: bytes });
                self.on_disk.extend(whole.filter(|_| placement.tier == Some(Tier::Disk)));
            }
            Action::Revalidate { file, vouched: true, .. } => _ = self.vouched.insert(file),
            _ => return Outcome::Refused,
        }
        self.counts.source_bytes += bytes;
        Outcome::Done { bytes, took: TRIP }
    }

    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(&(at, action)) = self.in_flight.front().filter(|&&(at, _)| at <= end) {
            self.in_flight.pop_front();
            self.now = at;
            let outcome = self.carry_out(action);
            self.driver.engine_mut().finished(at, action, outcome);
            self.step();
        }
        self.now = end;
    }

    fn holds(&self, extent: Extent) -> bool {
        pages(extent).all(|page| self.in_ram.contains(&page) || self.on_disk.contains(&page))
    }

    fn read(&mut self, thread: u32, extent: Extent) {
        self.counts.reads += 1;
        if !self.holds(extent) {
            self.counts.misses += 1;
            self.counts.source_bytes += extent.len;
            self.wait(TRIP);
            self.tell(Event::Missed { extent, reader: Reader { thread, user: USER }, waited: TRIP });
            let placement = self.driver.engine_mut().place_range(self.now, extent);
            self.evict(placement.evict);
            self.on_disk.extend(pages(extent).filter(|_| placement.tier.is_some()));
        }
        self.wait(Duration::from_millis(1));
    }

    /// Opens the file for these reads alone.
    fn visit(&mut self, thread: u32, reads: &[Extent]) {
        let (file, reader, waited) = (reads[0].file, Reader { thread, user: USER }, Duration::ZERO);
        self.tell(Event::Open { file, reader, served: Served::Miss, waited });
        reads.iter().for_each(|&extent| self.read(thread, extent));
        let bytes_read = Some(reads.iter().map(|extent| extent.len).sum());
        self.tell(Event::Close { file, reader, waited, bytes_read });
    }

    fn forecast(&mut self, id: u64, reads: Vec<Read>, done: usize, length: usize) {
        let (done, length) = (Some(done as u64), length as u32);
        let forecast = Forecast { reads, spread: 6 * BATCH as u32, length, done, ..Forecast::new(id) };
        self.tell(Event::Forecast { user: USER, forecast: Box::new(forecast) });
    }

    /// An epoch with a scout that runs 1,000 samples ahead, and reports after each batch.
    fn scouted_epoch(&mut self, id: u64, order: &[Extent]) -> Counts {
        let mut named = 0;
        for (start, batch) in (0..).step_by(BATCH).zip(order.chunks(BATCH)) {
            let lead = named..order.len().min(start + 1000);
            named = lead.end;
            let read = |i: usize| Read { sample: Some(i as u64), extent: order[i], is_urgent: false };
            self.forecast(id, lead.map(read).collect(), start, order.len());
            if start == 0 {
                self.wait(4 * TRIP);
            }
            batch.iter().for_each(|&extent| self.read(7, extent));
        }
        let last =
            Forecast { done: Some(order.len() as u64), end: Some(Ending::Complete), ..Forecast::new(id) };
        self.tell(Event::Forecast { user: USER, forecast: Box::new(last) });
        self.take_counts()
    }

    fn take_counts(&mut self) -> Counts {
        std::mem::take(&mut self.counts)
    }

    fn report(&self) -> PlanReport {
        self.driver.engine().report(self.now)
    }
}

#[test]
fn misses_as_an_epoch_begins_are_no_bottleneck() {
    for (misses, bottleneck) in [(6 * BATCH, None), (500, Some(Bottleneck::OrderUnknown))] {
        let (mut mount, all) = (Mount::new(1, 1000 * RECORD, 16 * MIB), records(1, 1000, RECORD));
        let read = |i: usize| Read { sample: Some(i as u64), extent: all[i], is_urgent: false };
        mount.forecast(1, (0..1000).map(read).collect(), 0, 1000);
        for &extent in &all[..misses] {
            mount.tell(Event::Missed { extent, reader: Reader { thread: 7, user: USER }, waited: TRIP });
        }
        mount.forecast(1, Vec::new(), 1000, 1000);
        assert_eq!(mount.report().streams[0].bottleneck, bottleneck);
    }
}

#[test]
fn a_record_that_misses_page_by_page_is_one_miss() {
    let (mut mount, all) = (Mount::new(1, 1000 * RECORD, 16 * MIB), records(1, 1000, RECORD));
    let read = |i: usize| Read { sample: Some(i as u64), extent: all[i], is_urgent: false };
    mount.forecast(1, (0..1000).map(read).collect(), 0, 1000);
    for (file, page) in all.iter().step_by(20).copied().flat_map(pages) {
        let extent = Extent { file, offset: page * PAGE, len: PAGE };
        mount.tell(Event::Missed { extent, reader: Reader { thread: 7, user: USER }, waited: TRIP });
    }
    mount.forecast(1, Vec::new(), 1000, 1000);
    assert_eq!(mount.report().streams[0].epoch.hits, 950);
}

#[test]
fn a_miss_that_the_sources_page_cache_answers_is_a_hit() {
    let (mut mount, all) = (Mount::new(1, 1000 * RECORD, 16 * MIB), records(1, 1000, RECORD));
    let read = |i: usize| Read { sample: Some(i as u64), extent: all[i], is_urgent: false };
    mount.forecast(1, (0..1000).map(read).collect(), 0, 1000);
    for (&extent, waited) in all.iter().step_by(10).zip([TRIP, TRIP / 100].into_iter().cycle()) {
        mount.tell(Event::Missed { extent, reader: Reader { thread: 7, user: USER }, waited });
    }
    mount.forecast(1, Vec::new(), 1000, 1000);
    assert_eq!(mount.report().streams[0].epoch.hits, 950);
}

#[test]
fn a_record_with_an_open_of_its_own_is_one_miss_however_many_places_it_reads() {
    let (mut mount, all) = (Mount::new(1, 1000 * RECORD, 16 * MIB), records(1, 1000, RECORD));
    let read = |i: usize| Read { sample: Some(i as u64), extent: all[i], is_urgent: false };
    mount.forecast(1, (0..1000).map(read).collect(), 0, 1000);
    let (file, reader) = (FileId(1), Reader { thread: 7, user: USER });
    for i in 0..1000 {
        let places: &[usize] = if i % 20 == 0 { &[i, i + 5, i + 10] } else { &[] };
        mount.tell(Event::Open { file, reader, served: Served::Miss, waited: Duration::ZERO });
        for &place in places {
            mount.tell(Event::Missed { extent: all[place], reader, waited: TRIP });
        }
        mount.tell(Event::Close {
            file,
            reader,
            waited: TRIP * places.len() as u32,
            bytes_read: Some(RECORD),
        });
    }
    mount.forecast(1, Vec::new(), 1000, 1000);
    assert_eq!(mount.report().streams[0].epoch.hits, 950);
}

#[test]
fn scouted_records_arrive_in_time_and_are_counted() {
    let (mut mount, all) = (Mount::new(4, 1000 * RECORD, 16 * MIB), records(4, 1000, RECORD));
    for epoch in 0..2 {
        let counts = mount.scouted_epoch(epoch, &Random(epoch).shuffled(&all));
        assert!(counts.misses == 0 && counts.source_bytes <= 4000 * (RECORD + PAGE), "{counts:?}");
    }
    let report = mount.report();
    assert_eq!((report.records, report.record_hits), (8000, 8000));
    let sentence = "4,000 records an epoch; order from the scout; epoch 2, 100%; 100.0% predicted";
    assert!(report.streams[0].sentence.starts_with(sentence), "{report:?}");
    assert_eq!(mount.vouched.len(), 4);
}

#[test]
fn misses_before_the_scout_has_named_a_range_count_for_its_epoch() {
    let (mut mount, all) = (Mount::new(1, 1000 * RECORD, 0), records(1, 1000, RECORD));
    for (id, half) in (0..).zip(all.chunks(500)) {
        half[..10].iter().for_each(|&extent| mount.read(7, extent));
        mount.scouted_epoch(id, half);
        let epoch = &mount.report().streams[0].epoch;
        assert_eq!((epoch.number, epoch.opens, epoch.hits), (id as u32 + 1, 500, 490));
    }
}

#[test]
fn a_file_larger_than_the_cache_keeps_a_part_on_disk() {
    let (size, all) = (5000 * RECORD, records(1, 5000, RECORD));
    for is_scouted in [true, false] {
        let mut mount = Mount::new(1, size, size * 6 / 10);
        let mut epoch = |seed| {
            let order = Random(seed).shuffled(&all);
            if is_scouted {
                return mount.scouted_epoch(seed, &order);
            }
            mount.visit(7, &order);
            mount.take_counts()
        };
        epoch(0);
        let counts = epoch(1);
        assert!(counts.source_bytes <= size / 2, "{counts:?}");
    }
}

#[test]
fn ranges_that_lie_close_are_fetched_together() {
    let every_other: Vec<_> = records(1, 8000, PAGE).into_iter().step_by(2).collect();
    let counts = Mount::new(1, 8000 * PAGE, 0).scouted_epoch(1, &every_other);
    assert!(counts.misses == 0 && counts.fetches <= 200 && counts.source_bytes <= 8000 * PAGE, "{counts:?}");
}

#[test]
fn a_scout_learns_when_its_ranges_have_arrived_or_must_wait() {
    let (mut mount, all) = (Mount::new(1, 1 << 40, 0), records(1, 4000, 2 * MIB));
    let urgent =
        |i: usize| Read { sample: Some(i as u64), extent: Extent { len: RECORD, ..all[i] }, is_urgent: true };
    let arrival = |mount: &Mount| mount.driver.engine().arrival(USER, 1);
    let mut named = 0;
    while arrival(&mount) == Arrival::Arrived {
        assert!((0..named).all(|i| mount.holds(urgent(i).extent)));
        mount.forecast(1, (named..named + 50).map(urgent).collect(), 0, 4000);
        named += 50;
        assert_ne!(arrival(&mount), Arrival::Arrived);
        mount.wait(TRIP);
    }
    assert!(arrival(&mount) == Arrival::NoRoom && named > 400, "{named}");
    mount.forecast(1, Vec::new(), 100, 4000);
    mount.wait(TRIP);
    assert_eq!(arrival(&mount), Arrival::Arrived);
    assert!((100..named).all(|i| mount.holds(urgent(i).extent)));
}

#[test]
fn an_index_page_that_all_samples_share_is_fetched_once() {
    let (mut mount, all) = (Mount::new(1, 1 << 40, 0), records(1, 3000, 2 * MIB));
    for (i, record) in (0..).zip(&all).skip(1) {
        let extents = [Extent { len: 1, ..all[0] }, Extent { len: 10 * PAGE, ..*record }];
        let reads = extents.map(|extent| Read { sample: Some(i), extent, is_urgent: false });
        mount.forecast(1, reads.to_vec(), i.saturating_sub(100) as usize, 3000);
        mount.wait(Duration::from_millis(1));
    }
    mount.wait(TRIP);
    assert_eq!(mount.counts.source_bytes, (1 + 2999 * 10) * PAGE);
}

#[test]
fn an_index_page_that_the_scout_names_once_outlasts_the_records() {
    let (mut mount, all) = (Mount::new(1, 1 << 40, 0), records(1, 3000, RECORD));
    let extent = Extent { file: FileId(1), offset: 1 << 30, len: 100 };
    mount.forecast(1, vec![Read { sample: Some(0), extent, is_urgent: true }], 0, 3000);
    mount.scouted_epoch(1, &all);
    assert!(mount.holds(extent) && !mount.holds(all[0]));
}

#[test]
fn a_hint_of_ranges_is_followed_by_a_few_misses() {
    for (len, count) in [(RECORD, 5000), (PAGE, 80_000)] {
        let mut mount = Mount::new(1, count * len, 0);
        let order = Random(1).shuffled(&records(1, count, len));
        mount.tell(Event::Hint { user: USER, hint: Hint::Ranges(order.clone()) });
        mount.wait(Duration::from_secs(100));
        mount.step();
        mount.visit(7, &order);
        let counts = mount.take_counts();
        assert!(counts.misses <= count / 30 && counts.source_bytes <= count * (len + PAGE), "{counts:?}");
    }
}

#[test]
fn a_file_that_fits_is_fetched_whole_once_its_misses_cost_more() {
    let (mut mount, all) = (Mount::new(1, 400 * MIB, 480 * MIB), records(1, 102_400, PAGE));
    let order = Random(1).shuffled(&all);
    mount.visit(7, &order[..24]);
    assert_eq!(mount.take_counts().fetches, 0);
    order[24..3000].chunks(12).for_each(|batch| mount.visit(7, batch));
    let counts = mount.take_counts();
    assert!(counts.misses <= 240 && counts.source_bytes <= 402 * MIB, "{counts:?}");
    assert_eq!(mount.vouched.len(), 1);
}

#[test]
fn a_shuffled_file_is_vouched_for_as_it_is_bought_and_not_only_at_its_next_open() {
    let mut mount = Mount::new(1, 2000 * RECORD, 400 * MIB);
    mount.visit(7, &Random(1).shuffled(&records(1, 2000, RECORD)));
    assert_eq!(mount.vouched.len(), 1);
}

#[test]
fn clips_from_a_few_videos_make_no_epochs() {
    let (mut mount, all) = (Mount::new(20, 250 * RECORD, 0), records(20, 250, RECORD));
    for &clip in &Random(1).shuffled(&all)[..1000] {
        mount.visit(7, &[clip]);
    }
    let (logged, stream) = (&mount.logged_epochs, &mount.report().streams[0]);
    assert!(logged.is_empty() && !stream.sentence.contains("; epoch"), "{logged:?} {stream:?}");
    assert_eq!((stream.epoch.number, stream.progress), (0, None));
}

#[test]
fn a_few_long_waits_on_a_busy_machine_buy_nothing() {
    let mut mount = Mount::new(1, 1024 * MIB, 2048 * MIB);
    for (i, &extent) in Random(1).shuffled(&records(1, 16_000, 60_000))[..150].iter().enumerate() {
        let waited = Duration::from_millis(if i % 10 == 9 { 500 } else { 1 });
        mount.tell(Event::Missed { extent, reader: Reader { thread: 7, user: USER }, waited });
    }
    assert!(mount.in_flight.is_empty());
}

#[test]
fn a_file_that_is_read_through_is_neither_bought_nor_vouched_for() {
    let mut mount = Mount::new(1, 64 * MIB, 480 * MIB);
    let every_third: Vec<_> = records(1, 512, 128 << 10).into_iter().step_by(3).collect();
    mount.visit(7, &every_third);
    assert!(mount.counts.fetches == 0 && mount.vouched.is_empty());
}

#[test]
fn shards_that_are_read_a_few_at_a_time_replace_one_another() {
    let (mut mount, all) = (Mount::new(100, 400 * RECORD, 160 * MIB), records(100, 400, RECORD));
    let shards = Random(1).shuffled(&all.chunks(400).collect::<Vec<_>>());
    for three in shards[..30].chunks(3) {
        let orders: Vec<_> = (0..).zip(three).map(|(seed, shard)| Random(seed).shuffled(shard)).collect();
        for i in 0..400 {
            (7..).zip(&orders).for_each(|(thread, order)| mount.visit(thread, &order[i..=i]));
        }
    }
    let counts = mount.take_counts();
    assert!(counts.misses <= counts.reads / 20, "{counts:?}");
    assert!(counts.source_bytes <= counts.reads * RECORD * 11 / 10, "{counts:?}");
    assert!(mount.vouched.len() >= 25, "{:?}", mount.vouched);
}

#[test]
fn shards_that_are_opened_long_before_they_are_read_take_no_room() {
    let (mut mount, all) = (Mount::new(40, 400 * RECORD, 100 * MIB), records(40, 400, RECORD));
    let (shards, reader) = (all.chunks(400).collect::<Vec<_>>(), Reader { thread: 7, user: USER });
    let (served, waited) = (Served::Miss, Duration::ZERO);
    for shard in &shards {
        mount.tell(Event::Open { file: shard[0].file, reader, served, waited });
    }
    for (seed, shard) in (0..).zip(Random(1).shuffled(&shards)) {
        Random(seed).shuffled(shard).into_iter().for_each(|record| mount.read(7, record));
        mount.tell(Event::Close { file: shard[0].file, reader, waited, bytes_read: Some(400 * RECORD) });
    }
    let counts = mount.take_counts();
    assert!(counts.misses <= counts.reads / 20, "{counts:?}");
}

#[test]
fn a_shard_is_bought_at_its_first_miss_for_as_long_as_shards_are_read_in_full() {
    let (mut mount, all) = (Mount::new(100, 400 * RECORD, 400 * MIB), records(100, 400, RECORD));
    let mut shards = (0..).zip(Random(1).shuffled(&all.chunks(400).collect::<Vec<_>>()));
    let mut read = |count: usize, records_of_each: usize| {
        for (seed, shard) in shards.by_ref().take(count) {
            mount.visit(7, &Random(seed).shuffled(shard)[..records_of_each]);
            mount.wait(Duration::from_millis(400));
        }
        mount.take_counts()
    };
    read(10, 400);
    let in_full = read(20, 400);
    assert!(in_full.misses <= 20 * 3, "{in_full:?}");
    read(40, 2);
    let glances = read(30, 2);
    assert!(glances.source_bytes <= 30 * 2 * RECORD, "{glances:?}");
}

#[test]
fn a_shard_whose_header_was_read_before_any_had_paid_is_bought_at_its_next_miss() {
    let (mut mount, all) = (Mount::new(11, 400 * RECORD, 400 * MIB), records(11, 400, RECORD));
    let shards: Vec<_> = all.chunks(400).collect();
    mount.visit(7, &shards[10][..1]);
    for (seed, shard) in (0..).zip(shards) {
        mount.take_counts();
        mount.visit(7, &Random(seed).shuffled(shard));
    }
    assert!(mount.counts.misses <= 3, "{:?}", mount.counts);
}

#[test]
fn a_model_that_lies_among_shuffled_shards_is_not_vouched_for() {
    let (mut mount, all) = (Mount::new(11, 400 * RECORD, 400 * MIB), records(11, 400, RECORD));
    let (shards, model) = all.split_at(10 * 400);
    for (seed, shard) in (0..).zip(shards.chunks(400)) {
        mount.visit(7, &Random(seed).shuffled(shard));
    }
    // A load looks at the header, and then opens the file again to read it through.
    mount.visit(7, &model[..1]);
    mount.visit(7, model);
    assert!(!mount.vouched.is_empty() && !mount.vouched.contains(&model[0].file));
}

#[test]
fn shards_that_have_just_been_read_make_room_for_the_next() {
    let (mut mount, all) = (Mount::new(40, 400 * RECORD, 100 * MIB), records(40, 400, RECORD));
    for (seed, shard) in (0..).zip(all.chunks(400)) {
        mount.take_counts();
        mount.visit(7, &Random(seed).shuffled(shard));
        assert!(seed < 10 || mount.counts.misses <= 3, "shard {seed}: {:?}", mount.counts);
    }
}

#[test]
fn shards_that_are_drawn_from_in_turn_are_vouched_for() {
    let (mut mount, all) = (Mount::new(3, 400 * RECORD, 400 * MIB), records(3, 400, RECORD));
    let shards: Vec<_> =
        (0..).zip(all.chunks(400)).map(|(seed, shard)| Random(seed).shuffled(shard)).collect();
    for turn in 0..100 {
        shards.iter().for_each(|shard| mount.visit(7, &[shard[turn]]));
    }
    assert_eq!(mount.vouched.len(), 3);
}

#[test]
fn frames_from_many_videos_draw_little_more_than_they_use() {
    let (mut mount, mut random) = (Mount::new(200, 6 * MIB, 120 * MIB), Random(1));
    let mut used = 0;
    for sample in 0..2000 {
        let file = FileId(1 + random.below(200) as u32);
        let offsets = [0, 95, 1, random.below(95) as u64].map(|block| block << 16);
        mount.visit(7 + sample % 3, &offsets.map(|offset| Extent { file, offset, len: 1 << 16 }));
        used += 4 << 16;
    }
    assert!(mount.counts.source_bytes <= used * 5 / 4, "{:?} for {used}", mount.counts);
}

#[test]
fn purchases_stop_while_they_go_unread() {
    let (mut mount, all) = (Mount::new(100, 400 * RECORD, 4000 * MIB), records(100, 400, RECORD));
    let shards = Random(1).shuffled(&all.chunks(400).collect::<Vec<_>>());
    for (seed, shard) in (0..).zip(shards) {
        mount.visit(7, &Random(seed).shuffled(shard)[..30]);
    }
    let counts = mount.take_counts();
    assert!(counts.source_bytes <= 3 * counts.reads * RECORD + 6 * 400 * RECORD, "{counts:?}");
}
