//! Well-formed traces of records that make no sense together. `PROPTEST_CASES` sets how many.

use std::time::Duration;

use foreread_predictor::index::{Column, Manifest};
use foreread_predictor::{
    Ending, Event, Extent, FileId, Forecast, Hint, Kind, Learned, ListedEntry, Read, Reader, Served, UserId,
};
use foreread_proto::trace::Record;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

fn id() -> impl Strategy<Value = FileId> {
    (0..40u32).prop_map(FileId)
}

fn amount() -> impl Strategy<Value = u64> {
    prop_oneof![30 => 0..3000u64, 6 => 0..3_000_000u64, 1 => select(&[1 << 33, u64::MAX][..])]
}

fn time() -> impl Strategy<Value = Duration> {
    amount().prop_map(Duration::from_micros)
}

fn extent() -> impl Strategy<Value = Extent> {
    (id(), amount(), amount()).prop_map(|(file, offset, len)| Extent { file, offset, len: len / 1000 * 1000 })
}

/// Only one that `reports` makes its trace one of records.
fn forecast(reports: bool) -> impl Strategy<Value = Event> {
    let sample = || proptest::option::of(prop_oneof![30 => 0..40u64, 1 => Just(u64::MAX)]);
    let read = (sample(), extent(), any::<bool>()).prop_map(|(sample, extent, is_urgent)| Read {
        sample,
        extent,
        is_urgent,
    });
    (0..3u64, vec(read, 0..8), amount(), sample(), 0..30u8).prop_map(move |(id, reads, spread, done, end)| {
        let (spread, done, end) = (spread as u32, done.filter(|_| reports), Ending::from_code(end));
        let forecast = Box::new(Forecast { reads, spread, done, end, ..Forecast::new(id) });
        Event::Forecast { user: UserId(0), forecast }
    })
}

fn name_of(id: FileId) -> Box<[u8]> {
    format!("{}.{}", id.0, if id.0.is_multiple_of(9) { "txt" } else { "jpg" }).into_bytes().into()
}

fn event() -> impl Strategy<Value = Event> {
    let kind = || select(&[Kind::File, Kind::File, Kind::File, Kind::Dir, Kind::Symlink][..]);
    let reader = || select(&[0, 1, 2, u32::MAX][..]).prop_map(|thread| Reader { thread, user: UserId(0) });
    let dir = || (0..4u32).prop_map(FileId);
    let entry = (id(), kind()).prop_map(|(id, kind)| ListedEntry { id, name: name_of(id), kind });
    let hint = prop_oneof![
        any::<u64>().prop_map(Hint::Seed),
        vec(extent(), 0..4).prop_map(Hint::Ranges),
        vec(id(), 0..40).prop_map(Hint::List),
        vec(id(), 0..40).prop_map(Hint::Order),
        (proptest::option::of(0..50u32), vec(0..60u32, 0..40))
            .prop_map(|(len, indices)| Hint::Indices { len, indices }),
    ];
    let manifest = vec(id(), 0..30).prop_map(|ids| {
        let cells = ids.into_iter().flat_map(|id| [&name_of(id)[..], b"\0"].concat()).collect();
        Ok(Manifest { columns: vec![Column { label: "row order".into(), cells }] })
    });
    let served = select(&[Served::Hit, Served::Late, Served::Miss][..]);
    prop_oneof![
        30 => (id(), reader(), served, time())
            .prop_map(|(file, reader, served, waited)| Event::Open { file, reader, served, waited }),
        6 => (id(), reader(), time())
            .prop_map(|(file, reader, waited)| Event::Close { file, reader, waited, bytes_read: None }),
        2 => (id(), dir(), kind()).prop_map(|(id, parent, kind)| Event::Named { id, parent, name: name_of(id), kind }),
        2 => (dir(), vec(entry, 0..40)).prop_map(|(dir, entries)| Event::Listing { dir, entries }),
        2 => (dir(), reader()).prop_map(|(dir, reader)| Event::Listed { dir, reader }),
        2 => (id(), amount()).prop_map(|(file, bytes)| Event::Size { file, bytes }),
        1 => id().prop_map(|id| Event::Removed { id }),
        1 => (id(), manifest).prop_map(|(file, content)| Event::Manifest { file, content }),
        1 => forecast(false),
        1 => (extent(), reader(), time()).prop_map(|(extent, reader, waited)| Event::Missed { extent, reader, waited }),
        1 => hint.prop_map(|hint| Event::Hint { user: UserId(0), hint }),
    ]
}

fn any_record() -> impl Strategy<Value = Record> {
    prop_oneof![
        50 => event().prop_map(Record::Event),
        4 => (id(), amount(), time(), any::<bool>())
            .prop_map(|(file, bytes, took, demand)| Record::Fetched { file, bytes, took, demand }),
        1 => (id(), amount(), any::<bool>()).prop_map(|(file, bytes, pinned)| Record::Restored { file, bytes, pinned }),
        1 => (vec(0..3u8, 0..3), vec(0..3u8, 0..30)).prop_map(|(key, value)| Record::Learned(Learned { key, value })),
        1 => (extent(), time()).prop_map(|(extent, took)| Record::FetchedRange { extent, took }),
        1 => (id(), vec((amount(), amount()).prop_map(|(start, end)| start..end), 0..3))
            .prop_map(|(file, ranges)| Record::RestoredRanges { file, ranges }),
        1 => (0..3u32).prop_map(|thread| Record::Missing { thread }),
        1 => (0..40u32, any::<u64>()).prop_map(|(id, skips)| Record::Skipped { file: FileId(id), skips }),
    ]
}

fn load(header: &Header, records: &[(u64, Record)]) -> anyhow::Result<Scenario> {
    let file = NamedTempFile::new().unwrap();
    let (mut writer, mut now) = (Writer::new(file.as_file(), header).unwrap(), Duration::ZERO);
    for (gap, record) in records {
        now += Duration::from_micros(*gap);
        writer.write(now, record).unwrap();
    }
    writer.finish().unwrap();
    let mut scenario = Scenario::load(file.path(), &Timing::default())?;
    // A search for the seed of no shuffle would only take time.
    scenario.setup.search_cores = 0;
    Ok(scenario)
}

fn opens_in(run: &Run) -> usize {
    run.setup.iter().chain(&run.epochs).map(|epoch| epoch.opens as usize).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_policy_replays_every_open(
        records in vec((prop_oneof![8 => 0..300u64, 1 => 0..900_000u64], any_record()), 1..200),
        (cache_bytes, memory_bytes) in (amount(), amount()),
        metadata_ttl in proptest::option::of(time()),
    ) {
        let opens = records.iter().filter(|(_, record)| matches!(record, Record::Event(Event::Open { .. }))).count();
        let loaded = load(&Header { cache_bytes, memory_bytes, metadata_ttl, ..Header::default() }, &records);
        prop_assert_eq!(loaded.is_ok(), opens > 0);
        if let Ok(scenario) = loaded {
            for policy in Policy::ALL {
                prop_assert_eq!(opens_in(&scenario.run(policy)), opens);
            }
        }
    }

    #[test]
    fn every_policy_replays_every_record(
        records in vec((0..9000u64, prop_oneof![any_record(), forecast(true).prop_map(Record::Event)]), 1..40),
        (cache_bytes, memory_bytes) in (0..40_000_000u64, 0..4_000_000u64),
    ) {
        if let Ok(scenario) = load(&Header { cache_bytes, memory_bytes, ..Header::default() }, &records) {
            for policy in Policy::ALL {
                prop_assert_eq!(opens_in(&scenario.run(policy)), scenario.job.opens.len());
            }
        }
    }
}
