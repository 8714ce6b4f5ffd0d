//! Counts the samples of a stream that reads ranges, which make no opens to count.

use std::collections::VecDeque;
use std::time::Duration;

use crate::track::Passed;
use crate::{EpochReport, Extent, PAGE, Read, StreamUsage, Time};

/// So many workers may each be part of the way through a record.
const MAX_RUNS: usize = 64;
/// A miss that is quicker than this was answered by the source's page cache, and held up no one.
const SHORTEST_WAIT: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct Records {
    /// When the present epoch's first record was read, and its latest.
    span: Option<(Time, Time)>,
    read: u64,
    predicted: u64,
    misses: u64,
    stalled: Duration,
    /// The misses since the job last moved on, and their time. They may be the first of a new epoch.
    pending: (u64, Duration),
    /// How many records the job's workers read at once as an epoch begins.
    in_hand: u32,
    /// The most bytes that were named for one record.
    longest: u64,
    /// The latest runs of misses that each began where the last one ended.
    runs: VecDeque<Extent>,
    closes: Closes,
    epochs_ended: u32,
    /// The sums of those epochs.
    ended: StreamUsage,
}

/// Of the present epoch.
#[derive(Default)]
struct Closes {
    /// Of files that an order names ranges in.
    of_ranged_files: u64,
    after_a_wait: u64,
    waited: Duration,
}

impl Records {
    /// `in_hand` is how many more records the job may have been reading.
    pub fn passed(&mut self, now: Time, passed: Passed, in_hand: u32) {
        let (misses, stalled) = std::mem::take(&mut self.pending);
        self.misses = self.misses.saturating_add(misses.min(passed.samples + u64::from(in_hand)));
        self.stalled = self.stalled.saturating_add(stalled);
        self.span = Some((self.span.map_or(now, |(start, _)| start), now));
        self.read = self.read.saturating_add(passed.samples);
        self.predicted += passed.predicted;
        self.in_hand = in_hand;
    }

    pub fn named(&mut self, reads: &[Read]) {
        let records = reads.chunk_by(|a, b| a.sample == b.sample).filter(|reads| reads[0].sample.is_some());
        let bytes = |reads: &[Read]| reads.iter().map(|read| read.extent.len).fold(0, u64::saturating_add);
        self.longest = records.map(bytes).fold(self.longest, u64::max);
    }

    pub fn missed(&mut self, extent: Extent, waited: Duration) {
        self.pending.1 = self.pending.1.saturating_add(waited);
        // A mapping with no read-ahead misses once for each page of a record.
        let most = (self.longest.div_ceil(PAGE) + 1).saturating_mul(PAGE);
        let goes_on = |run: &&mut Extent| {
            run.file == extent.file
                && run.end() == extent.offset
                && run.len.saturating_add(extent.len) <= most
        };
        if let Some(run) = self.runs.iter_mut().find(goes_on) {
            run.len = run.len.saturating_add(extent.len);
            return;
        }
        if waited < SHORTEST_WAIT {
            return;
        }
        self.pending.0 += 1;
        self.runs.truncate(MAX_RUNS - 1);
        self.runs.push_front(extent);
    }

    /// `waited` is for all reads since the open.
    pub fn closed(&mut self, is_ranged: bool, waited: Duration) {
        self.closes.of_ranged_files += u64::from(is_ranged);
        self.closes.after_a_wait += u64::from(waited >= SHORTEST_WAIT);
        self.closes.waited = self.closes.waited.saturating_add(waited);
    }

    /// A record may miss in several places, as a video's frame does. If each has an open of its own, those tell them apart.
    fn missed_records(&self) -> u64 {
        let has_own_opens = self.closes.of_ranged_files >= self.read - self.read / 10;
        let explain_waits = self.closes.waited >= self.stalled - self.stalled / 10;
        if has_own_opens && explain_waits { self.misses.min(self.closes.after_a_wait) } else { self.misses }
    }

    /// The records that missed, but for the epoch's first, which no plan can be ahead of.
    pub fn avoidable_misses(&self) -> u64 {
        self.missed_records().min(self.read).saturating_sub(self.in_hand.into())
    }

    /// Runs of misses may be of one record though they are counted apart, so the hits are a lower bound.
    pub fn epoch(&self) -> EpochReport {
        EpochReport {
            number: self.epochs_ended + 1,
            elapsed: self.span.map_or(Duration::ZERO, |(start, latest)| latest - start),
            opens: self.read,
            hits: self.read.saturating_sub(self.missed_records()),
            predicted: self.predicted,
            stalled: self.stalled,
        }
    }

    /// Returns the epoch that this ends, unless it had no records.
    pub fn begin_epoch(&mut self) -> Option<EpochReport> {
        let report = Some(self.epoch()).filter(|report| report.opens > 0)?;
        *self = Records {
            epochs_ended: report.number,
            ended: self.usage(),
            pending: self.pending,
            longest: self.longest,
            ..Records::default()
        };
        Some(report)
    }

    pub fn usage(&self) -> StreamUsage {
        let mut usage = self.ended.clone();
        usage.add(&self.epoch());
        usage
    }
}
