//! Totals over the whole run, where a stream's report speaks of its present epoch.

mod open_waits;
mod readers;
mod slowest;

use std::time::Duration;

use fixedbitset::FixedBitSet;

use self::open_waits::OpenWaits;
use self::readers::Readers;
use self::slowest::Slowest;
use crate::{Bottleneck, Ending, EpochReport, Event, FileId, Served, Time};

const SLOWEST_SHOWN: usize = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub opens: u64,
    /// Opens, less those with which a thread opens a file again at once, as `cv2.imread` does.
    pub reads: u64,
    pub hits: u64,
    pub late: u64,
    /// The part of the run in which readers waited for the source. Waits side by side count once.
    pub read_delay: Duration,
    /// The same, summed over readers.
    pub stalled: Duration,
    /// What readers waited under each bottleneck, summed over them.
    pub stalled_order_unknown: Duration,
    pub stalled_bandwidth: Duration,
    pub stalled_cache_too_small: Duration,
    /// Through handles that have been closed.
    pub bytes_read: u64,
    /// The sizes of the files that the kernel read by itself, however much of them it did read.
    pub bytes_passed_through: u64,
    /// Each file that was read counts once.
    pub distinct_files: u64,
    pub distinct_bytes: u64,
    /// The files that readers waited for longest.
    pub slowest: Vec<(FileId, Duration)>,
    /// How many files and ranges scouts have named. `None` if none was heard from.
    pub scouted_files: Option<u64>,
    /// What last went wrong with one.
    pub scout_trouble: Option<&'static str>,
    pub scout_failures: u64,
    pub streams: Vec<StreamUsage>,
}

/// All of a stream's epochs together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StreamUsage {
    pub id: u64,
    pub opens: u64,
    pub hits: u64,
    pub predicted: u64,
    /// Summed over readers.
    pub stalled: Duration,
}

impl StreamUsage {
    pub(crate) fn add(&mut self, epoch: &EpochReport) {
        let &EpochReport { opens, hits, predicted, stalled, .. } = epoch;
        self.add_up(&StreamUsage { id: self.id, opens, hits, predicted, stalled });
    }

    pub(crate) fn add_up(&mut self, more: &StreamUsage) {
        self.opens = self.opens.saturating_add(more.opens);
        self.hits = self.hits.saturating_add(more.hits);
        self.predicted += more.predicted;
        self.stalled = self.stalled.saturating_add(more.stalled);
    }
}

/// Counts what some readers did.
#[derive(Default)]
pub struct Meter {
    counts: Usage,
    readers: Readers,
    open_waits: OpenWaits,
    /// By id.
    read_before: FixedBitSet,
    slowest: Slowest,
}

impl Meter {
    /// `size` is that of the event's file, and `cause` is why its reader waited.
    pub fn observe(&mut self, now: Time, event: &Event, size: Option<u64>, cause: Option<Bottleneck>) {
        match *event {
            Event::Open { file, reader, served, waited } => {
                self.counts.opens += 1;
                let last_open = &mut self.readers.active(reader.thread, now, waited).first_open;
                // Only every other open can be a second one, so a loop over one file still counts.
                if last_open.take() != Some(file) {
                    *last_open = Some(file);
                    self.counts.reads += 1;
                    self.counts.hits += u64::from(served == Served::Hit);
                    self.counts.late += u64::from(served == Served::Late);
                }
                self.stalled(file, waited, cause);
            }
            Event::Missed { extent, reader, waited } => {
                let has_room = self.open_waits.add(extent.file, reader.thread, waited);
                if has_room {
                    self.readers.missed(reader.thread, now, waited);
                    self.stalled(extent.file, waited, cause);
                }
            }
            Event::Close { file, reader, waited, bytes_read } => {
                let waited = self.open_waits.settle(file, reader.thread, waited);
                self.readers.active(reader.thread, now, waited);
                self.count_bytes(file, size.unwrap_or(0), bytes_read);
                self.stalled(file, waited, cause);
            }
            Event::Forecast { ref forecast, .. } => {
                *self.counts.scouted_files.get_or_insert(0) += forecast.reads.len() as u64;
                if let Some(trouble) = forecast.end.and_then(Ending::trouble) {
                    self.counts.scout_trouble = Some(trouble);
                    self.counts.scout_failures += 1;
                }
            }
            Event::Removed { id } => {
                self.slowest.forget(id);
                if self.read_before.contains(id.index()) {
                    self.read_before.remove(id.index());
                }
            }
            _ => {}
        }
    }

    fn count_bytes(&mut self, file: FileId, size: u64, bytes_read: Option<u64>) {
        let counts = &mut self.counts;
        match bytes_read {
            Some(bytes) => counts.bytes_read = counts.bytes_read.saturating_add(bytes),
            None => counts.bytes_passed_through = counts.bytes_passed_through.saturating_add(size),
        }
        self.read_before.grow(file.index() + 1);
        if !self.read_before.put(file.index()) {
            counts.distinct_files += 1;
            counts.distinct_bytes = counts.distinct_bytes.saturating_add(size);
        }
    }

    fn stalled(&mut self, file: FileId, waited: Duration, cause: Option<Bottleneck>) {
        self.slowest.add(file, waited);
        self.counts.stalled = self.counts.stalled.saturating_add(waited);
        let total = match cause {
            Some(Bottleneck::OrderUnknown) => &mut self.counts.stalled_order_unknown,
            Some(Bottleneck::Bandwidth) => &mut self.counts.stalled_bandwidth,
            Some(Bottleneck::CacheTooSmall) => &mut self.counts.stalled_cache_too_small,
            None => return,
        };
        *total = total.saturating_add(waited);
    }

    pub fn usage(&self, streams: Vec<StreamUsage>) -> Usage {
        let (read_delay, slowest) = (self.readers.delay(), self.slowest.first(SLOWEST_SHOWN));
        Usage { read_delay, slowest, streams, ..self.counts.clone() }
    }
}
