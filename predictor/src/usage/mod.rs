//! Totals over the whole run, where a stream's report speaks of its present epoch.

mod cost;
mod readers;

use std::time::Duration;

use fixedbitset::FixedBitSet;

use self::cost::FileCost;
use self::readers::{Delays, Readers};
use crate::store::MAX_WINDOW_FILE;
use crate::stream::Open;
use crate::{Action, Bottleneck, Ending, EpochReport, FileId, Forecast, Outcome, Served, Time};

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// Opens, less those with which a thread opens a file again at once, as `cv2.imread` does.
    pub reads: u64,
    pub hits: u64,
    pub late: u64,
    /// The part of the run in which readers waited for the source. Waits side by side count once.
    pub read_delay: Duration,
    /// What readers waited under each bottleneck, summed over them.
    pub stalled_order_unknown: Duration,
    pub stalled_bandwidth: Duration,
    pub stalled_cache_too_small: Duration,
    /// How much longer the reads would have taken on the bare source. `None` where nothing measured says.
    pub saved_at_least: Option<Duration>,
    pub saved_at_most: Option<Duration>,
    /// How many files and ranges scouts have named. `None` if none was heard from.
    pub scouted_files: Option<u64>,
    /// What last went wrong with one.
    pub scout_trouble: Option<&'static str>,
    pub scout_failures: u64,
    pub streams: Vec<StreamUsage>,
}

/// All of a stream's epochs together.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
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

#[derive(Default)]
pub struct Meter {
    counts: Usage,
    readers: Readers,
    /// Of the periods that `readers` has ended.
    delays: Delays,
    cost: FileCost,
    /// By id.
    read_before: FixedBitSet,
    small_bytes: u64,
    large_bytes: u64,
    pids_hidden: bool,
}

impl Meter {
    pub fn opened(&mut self, now: Time, open: &Open, size: Option<u64>, cause: Option<Bottleneck>) {
        if self.readers.is_due(now) {
            self.delays += self.readers.delays(self.cost.estimate().unwrap_or(0.0));
            self.readers.begin_period(now);
        }
        self.pids_hidden |= open.thread == 0;
        self.read_before.grow(open.file.index() + 1);
        let was_read = self.read_before.put(open.file.index());
        let reader = self.readers.active(open.thread, now, open.waited);
        if !is_large(size) {
            reader.add_small_file(was_read, open.waited);
        }
        // Only every other open can be a second one, so a loop over one file still counts.
        if reader.first_open.take() != Some(open.file) {
            reader.first_open = Some(open.file);
            reader.missed = (open.served == Served::Miss).then_some((open.file, open.waited));
            self.counts.reads += 1;
            self.counts.hits += u64::from(open.served == Served::Hit);
            self.counts.late += u64::from(open.served == Served::Late);
        }
        self.stalled(open.waited, cause);
    }

    pub fn closed(&mut self, now: Time, close: &Close, cause: Option<Bottleneck>) {
        let reader = self.readers.active(close.thread, now, close.waited);
        let missed = reader.missed.take_if(|(file, _)| *file == close.file);
        let size = close.size.unwrap_or(0);
        if is_large(close.size) {
            self.large_bytes = self.large_bytes.saturating_add(close.bytes_read.unwrap_or(size));
        } else {
            self.small_bytes = self.small_bytes.saturating_add(size);
            reader.stalled_on_small += close.waited.as_secs_f64();
            if let Some((_, lookup)) = missed {
                self.cost.fetched(lookup.saturating_add(close.waited));
            }
        }
        self.stalled(close.waited, cause);
    }

    fn stalled(&mut self, waited: Duration, cause: Option<Bottleneck>) {
        let total = match cause {
            Some(Bottleneck::OrderUnknown) => &mut self.counts.stalled_order_unknown,
            Some(Bottleneck::Bandwidth) => &mut self.counts.stalled_bandwidth,
            Some(Bottleneck::CacheTooSmall) => &mut self.counts.stalled_cache_too_small,
            None => return,
        };
        *total = total.saturating_add(waited);
    }

    pub fn finished(&mut self, action: Action, outcome: Outcome) {
        match (action, outcome) {
            (Action::Fetch { .. }, Outcome::Done { bytes: 1..=MAX_WINDOW_FILE, took }) => {
                self.cost.fetched(took)
            }
            (Action::Revalidate { .. }, Outcome::Done { bytes: 0, took }) => self.cost.checked(took),
            _ => {}
        }
    }

    pub fn forecast(&mut self, forecast: &Forecast) {
        *self.counts.scouted_files.get_or_insert(0) += forecast.reads.len() as u64;
        if let Some(trouble) = forecast.end.and_then(Ending::trouble) {
            self.counts.scout_trouble = Some(trouble);
            self.counts.scout_failures += 1;
        }
    }

    pub fn usage(&self, streams: Vec<StreamUsage>) -> Usage {
        // Without pids, it is unknown how many readers would have shared the waiting.
        let cost = self.cost.estimate().filter(|_| !self.pids_hidden);
        let mut delays = self.readers.delays(cost.unwrap_or(0.0));
        delays += self.delays;
        let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        Usage {
            read_delay: duration(delays.waited),
            saved_at_least: cost.map(|_| duration(delays.saved_at_least)),
            // What large files would have cost is not measured.
            saved_at_most: cost
                .filter(|_| self.large_bytes <= self.small_bytes)
                .map(|_| duration(delays.saved_at_most)),
            streams,
            ..self.counts.clone()
        }
    }
}

pub struct Close {
    pub file: FileId,
    pub thread: u32,
    pub waited: Duration,
    pub size: Option<u64>,
    pub bytes_read: Option<u64>,
}

fn is_large(size: Option<u64>) -> bool {
    size.is_some_and(|size| size > MAX_WINDOW_FILE)
}
