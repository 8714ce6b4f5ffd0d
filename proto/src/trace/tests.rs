use std::time::Duration;

use foreread_predictor::index::{Column, Manifest, PassedOver};
use foreread_predictor::{
    Ending, Event, Extent, FileId, Forecast, Hint, Kind, Learned, ListedEntry, Read, Served, Time, UserId,
};

use super::*;

/// Written from [`header`] and each version's records. They must stay readable, so never rewrite them.
const VERSION_1: &[u8] = include_bytes!("version-1.trace");
const VERSION_2: &[u8] = include_bytes!("version-2.trace");
const PREAMBLE: usize = MAGIC.len() + 2;

fn header() -> Header {
    Header {
        started_unix_ns: 1_700_000_000_000_000_000,
        source: "/mnt/nas".into(),
        cache_bytes: 200 << 30,
        memory_bytes: 256 << 20,
        metadata_ttl: Some(Duration::from_secs(60)),
        ttl_covers_all_files: true,
    }
}

fn first_records() -> Vec<(Time, Record)> {
    let (dir, file, user) = (FileId(1), FileId(300), UserId(2));
    let reader = foreread_predictor::Reader { thread: 4242, user };
    let waited = Duration::from_micros(5100);
    let entry = |id, kind| ListedEntry { id: FileId(id), name: [b'f', 0xff, id as u8].into(), kind };
    let column = Column { label: "column filename".into(), cells: b"a.jpg\0b.jpg\0".into() };
    let events = [
        Event::Named { id: dir, parent: FileId::ROOT, name: b"train"[..].into(), kind: Kind::Dir },
        Event::Listing {
            dir,
            entries: vec![entry(300, Kind::File), entry(3, Kind::Symlink), entry(4, Kind::Other)],
        },
        Event::Removed { id: FileId(4) },
        Event::Size { file, bytes: 1 << 40 },
        Event::Listed { dir, reader },
        Event::Open { file, reader, served: Served::Hit, waited },
        Event::Open { file, reader, served: Served::Late, waited },
        Event::Open { file, reader, served: Served::Miss, waited },
        Event::Close { file, reader, waited, bytes_read: Some(7) },
        Event::Close { file, reader, waited, bytes_read: None },
        Event::Manifest { file, content: Ok(Manifest { columns: vec![column] }) },
        Event::Manifest { file, content: Err(PassedOver("it lists no files".into())) },
        Event::Hint { user, hint: Hint::Seed(u64::MAX) },
        Event::Hint { user, hint: Hint::List(vec![file, dir]) },
        Event::Hint { user, hint: Hint::Order(vec![dir, file]) },
        Event::Hint { user, hint: Hint::Indices { len: Some(9), indices: vec![8, 0] } },
    ];
    let others = [
        Record::Fetched { file, bytes: 110_000, took: waited, demand: true },
        Record::Restored { file, bytes: 110_000, pinned: true },
        Record::Learned(Learned { key: vec![1], value: vec![2, 3] }),
        Record::Dropped(12),
        Record::Imported { timed: true },
        Record::Missing { thread: 4242 },
    ];
    let times = (0..).map(|i| Time::from_micros(i * i * 77));
    times.zip(events.into_iter().map(Record::Event).chain(others)).collect()
}

/// Those of version 1, and then those that version 2 added.
fn records() -> Vec<(Time, Record)> {
    let (file, user, waited) = (FileId(300), UserId(2), Duration::from_micros(5100));
    let extent = Extent { file, offset: 1 << 40, len: 8192 };
    let forecast = Forecast {
        id: 1 << 50,
        sender: 77,
        reads: vec![Read::whole(file), Read { sample: Some(9), extent, is_urgent: true }],
        spread: 48,
        length: 256,
        done: Some(3),
        is_resumed: true,
        end: Some(Ending::Hung),
    };
    let added = [
        Record::Event(Event::Forecast { user, forecast: Box::new(forecast) }),
        Record::Event(Event::Forecast { user, forecast: Box::new(Forecast::new(1)) }),
        Record::Event(Event::Missed {
            extent,
            reader: foreread_predictor::Reader { thread: 4242, user },
            waited,
        }),
        Record::Event(Event::Hint { user, hint: Hint::Ranges(vec![extent]) }),
        Record::FetchedRange { extent, took: waited },
        Record::RestoredRanges { file, ranges: vec![0..4096, 1 << 33..1 << 34] },
    ];
    first_records().into_iter().chain((1..).map(Time::from_secs).zip(added)).collect()
}

/// The trace, with a frame for each record, and where each of those frames ends.
fn written() -> (Vec<u8>, Vec<usize>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = Writer::new(file.as_file(), &header()).unwrap();
    let mut ends = Vec::new();
    for (at, record) in records() {
        writer.write(at, &record).unwrap();
        writer.flush().unwrap();
        ends.push(file.as_file().metadata().unwrap().len() as usize);
    }
    writer.finish().unwrap();
    (std::fs::read(file.path()).unwrap(), ends)
}

fn read(bytes: &[u8]) -> Result<(Vec<(Time, Record)>, bool), Error> {
    let mut reader = Reader::new(bytes)?;
    Ok((reader.by_ref().collect::<Result<_, _>>()?, reader.cut_off()))
}

fn unpacked(trace: &[u8]) -> Vec<u8> {
    zstd::decode_all(trace).unwrap()
}

fn packed(records: &[u8]) -> Vec<u8> {
    [&VERSION_1[..PREAMBLE], &zstd::encode_all(records, 1).unwrap()].concat()
}

#[test]
fn version_1_reads_as_it_always_did() {
    assert_eq!(Reader::new(VERSION_1).unwrap().header(), &Header { ttl_covers_all_files: false, ..header() });
    assert_eq!(read(VERSION_1).unwrap(), (first_records(), false));
}

#[test]
fn version_2_reads_and_writes_as_it_always_did() {
    assert_eq!(Reader::new(VERSION_2).unwrap().header(), &header());
    assert_eq!(read(VERSION_2).unwrap(), (records(), false));
    let trace = written().0;
    assert_eq!(trace[..PREAMBLE], VERSION_2[..PREAMBLE]);
    assert_eq!(unpacked(&trace), unpacked(VERSION_2));
}

#[test]
fn a_cut_anywhere_keeps_what_was_flushed() {
    let (trace, ends) = written();
    for cut in ends[0]..=ends[ends.len() - 1] {
        let (got, cut_off) = read(&trace[..cut]).unwrap();
        assert!(cut_off && records().starts_with(&got));
        assert!(got.len() >= ends.iter().filter(|&&end| end <= cut).count());
    }
    let zero_filled = [&trace[..ends[3]], &[0; 4096]].concat();
    assert_eq!(read(&zero_filled).unwrap(), (records()[..4].to_vec(), true));
}

#[test]
fn a_flipped_bit_never_passes_for_a_whole_trace() {
    for bit in PREAMBLE * 8..VERSION_2.len() * 8 {
        let mut trace = VERSION_2.to_vec();
        trace[bit / 8] ^= 1 << (bit % 8);
        if let Ok((got, false)) = read(&trace) {
            assert_eq!(got, records(), "bit {bit}");
        }
    }
}

#[test]
fn other_files_and_newer_versions_are_refused_by_name() {
    assert!(matches!(read(b""), Err(Error::NotATrace)));
    assert!(matches!(read(b"time,pid,path\n0.1,7,images/cat.jpg\n"), Err(Error::NotATrace)));
    let mut newer = VERSION_1.to_vec();
    newer[MAGIC.len()] = 9;
    assert!(read(&newer).unwrap_err().to_string().contains("format version 9"));
}

#[test]
fn a_record_past_the_limit_is_refused_unread() {
    assert!(matches!(read(&packed(&[0xff, 0xff, 0xff, 0xff, 0x0f])), Err(Error::RecordTooLarge(1))));
}

#[test]
fn records_and_fields_added_later_are_skipped() {
    let header = [5, 0, 0, 0, 0, 0];
    let (unknown, longer, end) = ([3, 5, 99, 1], [4, 2, 17, 12, 1], [2, 0, 0]);
    let trace = packed(&[&header[..], &unknown, &longer, &end].concat());
    assert_eq!(read(&trace).unwrap(), (vec![(Time::from_micros(7), Record::Dropped(12))], false));
}

#[test]
fn high_ids_are_numbered_anew() {
    let removed = |id| (Time::ZERO, Record::Event(Event::Removed { id: FileId(id) }));
    let mut writer = Writer::new(Vec::new(), &header()).unwrap();
    for (at, record) in [67_108_863, 5, 65_536, 67_108_863].map(removed) {
        writer.write(at, &record).unwrap();
    }
    assert_eq!(read(&writer.finish().unwrap()).unwrap().0, [65_536, 5, 65_537, 65_536].map(removed));
}

#[test]
fn time_never_goes_back() {
    let mut writer = Writer::new(Vec::new(), &header()).unwrap();
    for millis in [5, 3, 6] {
        writer.write(Time::from_millis(millis), &Record::Dropped(1)).unwrap();
    }
    let (got, _) = read(&writer.finish().unwrap()).unwrap();
    assert_eq!(got.iter().map(|(at, _)| at.as_millis()).collect::<Vec<_>>(), [5, 5, 6]);
}

#[test]
fn mutated_records_are_refused_or_survive_a_rewrite() {
    let clean = unpacked(VERSION_2);
    let mut accepted = 0;
    for (at, byte) in (0..clean.len()).flat_map(|at| [0, 1, 9, 0x7f, 0x80, 0xff].map(|byte| (at, byte))) {
        let mut mutated = clean.clone();
        mutated[at] = byte;
        let Ok((got, _)) = read(&packed(&mutated)) else { continue };
        let mut writer = Writer::new(Vec::new(), &header()).unwrap();
        got.iter().for_each(|(at, record)| writer.write(*at, record).unwrap());
        assert_eq!(read(&writer.finish().unwrap()).unwrap().0, got);
        accepted += 1;
    }
    assert!(accepted > clean.len());
}
