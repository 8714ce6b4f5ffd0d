//! The bytes of each record.
//!
//! Every tag and field is spelled out here, and only numbers, booleans, options and byte strings go through
//! postcard, so a change to the predictor's types breaks the build rather than the format.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use foreread_predictor::index::{Column, Manifest, PassedOver};
use foreread_predictor::{
    Ending, Event, Extent, FileId, Forecast, Hint, Kind, Learned, ListedEntry, Read, Reader, Served, UserId,
};
use serde::{Deserialize, Serialize};

use super::ids::Ids;
use super::{Header, Record};

mod tag {
    pub const END: u8 = 0;
    pub const NAMED: u8 = 1;
    pub const LISTING: u8 = 2;
    pub const REMOVED: u8 = 3;
    pub const SIZE: u8 = 4;
    pub const LISTED: u8 = 5;
    pub const OPEN: u8 = 6;
    pub const CLOSE: u8 = 7;
    pub const MANIFEST: u8 = 8;
    pub const PASSED_OVER: u8 = 9;
    pub const HINT_SEED: u8 = 10;
    pub const HINT_LIST: u8 = 11;
    pub const HINT_ORDER: u8 = 12;
    pub const HINT_INDICES: u8 = 13;
    pub const FETCHED: u8 = 14;
    pub const RESTORED: u8 = 15;
    pub const LEARNED: u8 = 16;
    pub const DROPPED: u8 = 17;
    pub const IMPORTED: u8 = 18;
    pub const MISSING: u8 = 19;
    pub const SKIPPED: u8 = 20;
    pub const FORECAST: u8 = 21;
    pub const MISSED: u8 = 22;
    pub const HINT_RANGES: u8 = 23;
    pub const FETCHED_RANGE: u8 = 24;
    pub const RESTORED_RANGES: u8 = 25;
}

/// Ids stay below this, as the predictor's do, and no list in a record is longer.
const MAX_ITEMS: u32 = 1 << 26;

pub(super) enum Decoded {
    Record(Record),
    /// A kind of record added since, which an older reader may do without.
    Unknown,
    End,
}

pub(super) fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}

pub(super) fn put(out: &mut Vec<u8>, fields: impl Serialize) {
    // Plain fields always serialise, and a vector takes any length.
    let _ = postcard::to_io(&fields, out);
}

fn put_list<T, F: Serialize>(out: &mut Vec<u8>, items: impl ExactSizeIterator<Item = T>, fields: fn(T) -> F) {
    put(out, items.len() as u64);
    items.for_each(|item| put(out, fields(item)));
}

fn kind_code(kind: Kind) -> u8 {
    match kind {
        Kind::File => 0,
        Kind::Dir => 1,
        Kind::Symlink => 2,
        Kind::Other => 3,
    }
}

fn served_code(served: Served) -> u8 {
    match served {
        Served::Hit => 0,
        Served::Late => 1,
        Served::Miss => 2,
    }
}

fn extent_fields(extent: &Extent) -> (u32, u64, u64) {
    (extent.file.0, extent.offset, extent.len)
}

pub(super) fn put_header(out: &mut Vec<u8>, header: &Header) {
    let Header { started_unix_ns, source, cache_bytes, memory_bytes, metadata_ttl, ttl_covers_all_files } =
        header;
    let source = source.as_os_str().as_bytes();
    put(
        out,
        (started_unix_ns, source, cache_bytes, memory_bytes, metadata_ttl.map(micros), ttl_covers_all_files),
    );
}

pub(super) fn put_end(out: &mut Vec<u8>) {
    put(out, tag::END);
}

pub(super) fn put_record(out: &mut Vec<u8>, record: &Record) {
    match record {
        Record::Event(event) => put_event(out, event),
        Record::Fetched { file, bytes, took, demand } => {
            put(out, (tag::FETCHED, file.0, bytes, micros(*took), demand));
        }
        Record::FetchedRange { extent, took } => {
            put(out, (tag::FETCHED_RANGE, extent_fields(extent), micros(*took)))
        }
        Record::RestoredRanges { file, ranges } => {
            put(out, (tag::RESTORED_RANGES, file.0));
            put_list(out, ranges.iter(), |range| (range.start, range.end));
        }
        Record::Restored { file, bytes, pinned } => put(out, (tag::RESTORED, file.0, bytes, pinned)),
        Record::Learned(Learned { key, value }) => put(out, (tag::LEARNED, key, value)),
        Record::Dropped(count) => put(out, (tag::DROPPED, count)),
        Record::Missing { thread } => put(out, (tag::MISSING, thread)),
        Record::Skipped { file, skips } => put(out, (tag::SKIPPED, file.0, skips)),
        Record::Imported { timed } => put(out, (tag::IMPORTED, timed)),
    }
}

fn put_event(out: &mut Vec<u8>, event: &Event) {
    let who = |reader: &Reader| (reader.thread, reader.user.0);
    match event {
        Event::Named { id, parent, name, kind } => {
            put(out, (tag::NAMED, id.0, parent.0, name, kind_code(*kind)))
        }
        Event::Listing { dir, entries } => {
            put(out, (tag::LISTING, dir.0));
            put_list(out, entries.iter(), |entry| (entry.id.0, &entry.name, kind_code(entry.kind)));
        }
        Event::Removed { id } => put(out, (tag::REMOVED, id.0)),
        Event::Size { file, bytes } => put(out, (tag::SIZE, file.0, bytes)),
        Event::Listed { dir, reader } => put(out, (tag::LISTED, dir.0, who(reader))),
        Event::Open { file, reader, served, waited } => {
            put(out, (tag::OPEN, file.0, who(reader), served_code(*served), micros(*waited)));
        }
        Event::Close { file, reader, waited, bytes_read } => {
            put(out, (tag::CLOSE, file.0, who(reader), micros(*waited), bytes_read));
        }
        Event::Manifest { file, content: Ok(manifest) } => {
            put(out, (tag::MANIFEST, file.0));
            put_list(out, manifest.columns.iter(), |column| (&column.label, &column.cells));
        }
        Event::Manifest { file, content: Err(PassedOver(why)) } => put(out, (tag::PASSED_OVER, file.0, why)),
        Event::Hint { user, hint } => put_hint(out, *user, hint),
        Event::Missed { extent, reader, waited } => {
            put(out, (tag::MISSED, extent_fields(extent), who(reader), micros(*waited)));
        }
        Event::Forecast { user, forecast } => put_forecast(out, *user, forecast),
    }
}

fn put_forecast(out: &mut Vec<u8>, user: UserId, forecast: &Forecast) {
    let Forecast { id, sender, reads, spread, length, done, is_resumed, end } = forecast;
    put(out, (tag::FORECAST, user.0, id, sender, spread, length, done, is_resumed, end.map(Ending::code)));
    put_list(out, reads.iter(), |read| (read.sample, extent_fields(&read.extent), read.is_urgent));
}

fn put_hint(out: &mut Vec<u8>, user: UserId, hint: &Hint) {
    match hint {
        Hint::Seed(seed) => put(out, (tag::HINT_SEED, user.0, seed)),
        Hint::List(files) | Hint::Order(files) => {
            put(out, (if matches!(hint, Hint::List(_)) { tag::HINT_LIST } else { tag::HINT_ORDER }, user.0));
            put_list(out, files.iter(), |file| file.0);
        }
        Hint::Ranges(ranges) => {
            put(out, (tag::HINT_RANGES, user.0));
            put_list(out, ranges.iter(), extent_fields);
        }
        Hint::Indices { len, indices } => put(out, (tag::HINT_INDICES, user.0, len, indices)),
    }
}

/// What is left of a record. Each method gives `None` if the bytes are not what it expects.
pub(super) struct Fields<'a> {
    pub rest: &'a [u8],
    pub ids: &'a mut Ids,
}

impl<'a> Fields<'a> {
    pub fn take<T: Deserialize<'a>>(&mut self) -> Option<T> {
        let (value, rest) = postcard::take_from_bytes(self.rest).ok()?;
        self.rest = rest;
        Some(value)
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        self.take()
    }

    fn id(&mut self) -> Option<FileId> {
        let id = self.take().filter(|&id| id < MAX_ITEMS)?;
        Some(self.ids.dense(id))
    }

    fn extent(&mut self) -> Option<Extent> {
        Some(Extent { file: self.id()?, offset: self.take()?, len: self.take()? })
    }

    fn duration(&mut self) -> Option<Duration> {
        self.take().map(Duration::from_micros)
    }

    fn reader(&mut self) -> Option<Reader> {
        Some(Reader { thread: self.take()?, user: UserId(self.take()?) })
    }

    fn one_of<T: Copy>(&mut self, values: &[T]) -> Option<T> {
        values.get(usize::from(self.take::<u8>()?)).copied()
    }

    fn kind(&mut self) -> Option<Kind> {
        self.one_of(&[Kind::File, Kind::Dir, Kind::Symlink, Kind::Other])
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let count = self.take::<u32>().filter(|&count| count <= MAX_ITEMS)?;
        (0..count).map(|_| item(self)).collect()
    }

    pub fn header(&mut self) -> Option<Header> {
        Some(Header {
            started_unix_ns: self.take()?,
            source: OsStr::from_bytes(self.bytes()?).into(),
            cache_bytes: self.take()?,
            memory_bytes: self.take()?,
            metadata_ttl: self.take::<Option<u64>>()?.map(Duration::from_micros),
            ttl_covers_all_files: !self.rest.is_empty() && self.take()?,
        })
    }

    pub fn record(&mut self) -> Option<Decoded> {
        Some(Decoded::Record(match self.take()? {
            tag::END => return Some(Decoded::End),
            tag @ (tag::NAMED..=tag::HINT_INDICES | tag::FORECAST..=tag::HINT_RANGES) => {
                Record::Event(self.event(tag)?)
            }
            tag::FETCHED_RANGE => Record::FetchedRange { extent: self.extent()?, took: self.duration()? },
            tag::RESTORED_RANGES => Record::RestoredRanges {
                file: self.id()?,
                ranges: self.list(|f| Some(f.take()?..f.take()?))?,
            },
            tag::FETCHED => Record::Fetched {
                file: self.id()?,
                bytes: self.take()?,
                took: self.duration()?,
                demand: self.take()?,
            },
            tag::RESTORED => Record::Restored { file: self.id()?, bytes: self.take()?, pinned: self.take()? },
            tag::LEARNED => {
                Record::Learned(Learned { key: self.bytes()?.into(), value: self.bytes()?.into() })
            }
            tag::DROPPED => Record::Dropped(self.take()?),
            tag::MISSING => Record::Missing { thread: self.take()? },
            tag::SKIPPED => Record::Skipped { file: self.id()?, skips: self.take()? },
            tag::IMPORTED => Record::Imported { timed: self.take()? },
            _ => return Some(Decoded::Unknown),
        }))
    }

    fn event(&mut self, tag: u8) -> Option<Event> {
        Some(match tag {
            tag::NAMED => Event::Named {
                id: self.id()?,
                parent: self.id()?,
                name: self.bytes()?.into(),
                kind: self.kind()?,
            },
            tag::LISTING => Event::Listing {
                dir: self.id()?,
                entries: self
                    .list(|f| Some(ListedEntry { id: f.id()?, name: f.bytes()?.into(), kind: f.kind()? }))?,
            },
            tag::REMOVED => Event::Removed { id: self.id()? },
            tag::SIZE => Event::Size { file: self.id()?, bytes: self.take()? },
            tag::LISTED => Event::Listed { dir: self.id()?, reader: self.reader()? },
            tag::OPEN => Event::Open {
                file: self.id()?,
                reader: self.reader()?,
                served: self.one_of(&[Served::Hit, Served::Late, Served::Miss])?,
                waited: self.duration()?,
            },
            tag::CLOSE => Event::Close {
                file: self.id()?,
                reader: self.reader()?,
                waited: self.duration()?,
                bytes_read: self.take()?,
            },
            tag::MANIFEST => {
                let file = self.id()?;
                let columns = self.list(|f| Some(Column { label: f.take()?, cells: f.bytes()?.into() }))?;
                Event::Manifest { file, content: Ok(Manifest { columns }) }
            }
            tag::PASSED_OVER => Event::Manifest { file: self.id()?, content: Err(PassedOver(self.take()?)) },
            tag::MISSED => {
                Event::Missed { extent: self.extent()?, reader: self.reader()?, waited: self.duration()? }
            }
            tag::FORECAST => {
                Event::Forecast { user: UserId(self.take()?), forecast: Box::new(self.forecast()?) }
            }
            _ => Event::Hint { user: UserId(self.take()?), hint: self.hint(tag)? },
        })
    }

    fn forecast(&mut self) -> Option<Forecast> {
        Some(Forecast {
            id: self.take()?,
            sender: self.take()?,
            spread: self.take()?,
            length: self.take()?,
            done: self.take()?,
            is_resumed: self.take()?,
            end: match self.take()? {
                Some(code) => Some(Ending::from_code(code)?),
                None => None,
            },
            reads: self
                .list(|f| Some(Read { sample: f.take()?, extent: f.extent()?, is_urgent: f.take()? }))?,
        })
    }

    fn hint(&mut self, tag: u8) -> Option<Hint> {
        Some(match tag {
            tag::HINT_SEED => Hint::Seed(self.take()?),
            tag::HINT_LIST => Hint::List(self.list(Self::id)?),
            tag::HINT_ORDER => Hint::Order(self.list(Self::id)?),
            tag::HINT_RANGES => Hint::Ranges(self.list(Self::extent)?),
            _ => Hint::Indices { len: self.take()?, indices: self.list(Self::take)? },
        })
    }
}
