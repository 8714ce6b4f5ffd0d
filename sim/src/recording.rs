//! A trace, read into memory and sorted by what each record is for.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use foreread_predictor::tree::Tree;
use foreread_predictor::{Event, FileId, Learned, Reader, Served, Time};
use foreread_proto::trace::{self, Header, Record};
use foreread_proto::units::format_count;
use hashbrown::HashMap;

use crate::{Micros, micros, shown};

/// A replay holds about 60 bytes for each open.
pub const MAX_OPENS: usize = 200_000_000;
pub const CUT_OFF: &str =
    "the trace is cut off (its mount crashed or is still running); it is used up to the cut";
/// Ten years. With this bound no sum of a trace's times overflows.
const MAX_TIME: Time = Duration::from_secs(3650 * 86_400);

#[derive(Clone, Copy, Debug)]
pub struct Opened {
    /// When the reader began the lookup.
    pub at: Micros,
    pub file: FileId,
    pub reader: Reader,
    pub served: Served,
    /// Microseconds that the lookup, the open and the reads waited for the source.
    pub waited: u32,
}

impl Opened {
    pub fn done(&self) -> Micros {
        self.at + Micros::from(self.waited)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fetched {
    pub ended: Micros,
    pub bytes: u64,
    pub took: Micros,
    pub demand: bool,
    /// It took one round trip, since its file was open already.
    pub is_range: bool,
}

/// A read of a large file that waited.
#[derive(Clone, Copy, Debug)]
pub struct Missed {
    pub ended: Micros,
    pub thread: u32,
    pub waited: u32,
}

/// An event that does not depend on what the cache held.
#[derive(Clone, Debug)]
pub struct Told {
    pub at: Micros,
    /// How many opens came before it.
    pub after_opens: usize,
    pub event: Event,
}

/// What the sidecar had from an earlier run.
#[derive(Clone, Debug, Default)]
pub struct WarmStart {
    /// Each file with its size, and whether it is pinned.
    pub files: Vec<(FileId, u64, bool)>,
    /// The parts that each sparse copy has.
    pub ranges: Vec<(FileId, Vec<Range<u64>>)>,
    pub learned: Vec<Learned>,
}

#[derive(Default)]
pub struct Recording {
    pub header: Header,
    pub imported: bool,
    pub timed: bool,
    /// Every name that was ever told, removed or not.
    pub tree: Tree,
    pub opens: Vec<Opened>,
    pub misses: Vec<Missed>,
    pub script: Vec<Told>,
    pub fetches: Vec<Fetched>,
    pub warm_start: WarmStart,
    /// How many missing names a reader looked up just before it opened the file.
    pub probes: HashMap<FileId, u8>,
    /// How often the file's last reader to do so skipped ahead in it.
    pub skips: HashMap<FileId, u8>,
    pub dropped: u64,
    pub cut_off: bool,
    pub length: Micros,
}

pub fn open_trace(path: &Path) -> anyhow::Result<trace::Reader<File>> {
    let file = File::open(path).with_context(|| format!("cannot open {}", shown(path)))?;
    trace::Reader::new(file).with_context(|| shown(path))
}

fn short(duration: Duration) -> u32 {
    u32::try_from(duration.as_micros()).unwrap_or(u32::MAX)
}

/// What a thread has begun and a later record will complete.
#[derive(Default)]
struct Pending {
    handles: HashMap<(FileId, u32), usize>,
    probes: HashMap<u32, u8>,
}

impl Recording {
    pub fn load(path: &Path) -> anyhow::Result<Recording> {
        Recording::read(open_trace(path)?).with_context(|| shown(path))
    }

    /// Whether `start` begins a trace that `trace import` wrote.
    pub fn is_imported(start: &[u8]) -> bool {
        let first = trace::Reader::new(start).ok().and_then(|mut reader| reader.next());
        matches!(first, Some(Ok((_, Record::Imported { .. }))))
    }

    pub fn read(mut reader: trace::Reader<impl Read>) -> anyhow::Result<Recording> {
        let mut recording = Recording::from_records(reader.header().clone(), reader.by_ref())?;
        recording.cut_off = reader.cut_off();
        Ok(recording)
    }

    pub fn from_records(
        header: Header,
        records: impl Iterator<Item = Result<(Time, Record), trace::Error>>,
    ) -> anyhow::Result<Recording> {
        let mut recording = Recording { header, timed: true, ..Recording::default() };
        let mut pending = Pending::default();
        for record in records {
            let (at, record) = record?;
            ensure!(at < MAX_TIME, "the trace lasts more than ten years; check the unit of its times");
            recording.length = micros(at);
            recording.add(micros(at), record, &mut pending);
            ensure!(
                recording.opens.len() <= MAX_OPENS,
                "the trace has more than the limit of {} opens; record a shorter run",
                format_count(MAX_OPENS as u64)
            );
        }
        Ok(recording)
    }

    fn add(&mut self, at: Micros, record: Record, pending: &mut Pending) {
        match record {
            Record::Event(Event::Open { file, reader, served, waited }) => {
                pending.handles.insert((file, reader.thread), self.opens.len());
                if let Some(count) = pending.probes.remove(&reader.thread) {
                    self.probes.insert(file, count);
                }
                let waited = short(waited);
                self.opens.push(Opened {
                    at: at.saturating_sub(waited.into()),
                    file,
                    reader,
                    served,
                    waited,
                });
            }
            Record::Event(Event::Close { file, reader, waited, .. }) => {
                if let Some(open) = pending.handles.remove(&(file, reader.thread)) {
                    self.opens[open].waited = self.opens[open].waited.saturating_add(short(waited));
                }
            }
            Record::Event(Event::Missed { reader, waited, .. }) => {
                self.misses.push(Missed { ended: at, thread: reader.thread, waited: short(waited) });
            }
            Record::Event(event) => {
                if !matches!(event, Event::Removed { .. }) {
                    self.tree.apply(&event);
                }
                self.script.push(Told { at, after_opens: self.opens.len(), event });
            }
            Record::Fetched { bytes, took, demand, .. } => {
                self.fetches.push(Fetched {
                    ended: at,
                    bytes,
                    took: short(took).into(),
                    demand,
                    is_range: false,
                });
            }
            Record::Restored { file, bytes, pinned } => {
                self.tree.apply(&Event::Size { file, bytes });
                self.warm_start.files.push((file, bytes, pinned));
            }
            Record::FetchedRange { extent, took } => {
                let took = short(took).into();
                self.fetches.push(Fetched {
                    ended: at,
                    bytes: extent.len,
                    took,
                    demand: false,
                    is_range: true,
                });
            }
            Record::RestoredRanges { file, ranges } => self.warm_start.ranges.push((file, ranges)),
            Record::Learned(learned) => self.warm_start.learned.push(learned),
            Record::Missing { thread } => {
                let count = pending.probes.entry(thread).or_default();
                *count = count.saturating_add(1);
            }
            Record::Skipped { file, skips } => {
                _ = self.skips.insert(file, skips.try_into().unwrap_or(u8::MAX))
            }
            Record::Dropped(count) => self.dropped = self.dropped.saturating_add(count),
            Record::Imported { timed } => (self.imported, self.timed) = (true, timed),
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.cut_off {
            warnings.push(CUT_OFF.into());
        }
        if self.dropped > 0 {
            let count = format_count(self.dropped);
            warnings.push(format!(
                "the recorder dropped {count} records, so the job may look less regular than it is"
            ));
        }
        warnings
    }
}
