//! A stream's opens, and where one epoch ends and the next begins when no order says so.
//!
//! There are two signs. A loader that starts new workers for each epoch shows a new set of threads. Any loader
//! reads a file once an epoch, so repeats that come all of a sudden mark the next.

use std::collections::VecDeque;
use std::time::Duration;

use fixedbitset::FixedBitSet;
use hashbrown::HashMap;

use super::Open;
use crate::{EpochReport, FileId, Served, StreamUsage, Time, preload};

/// Counts a stream's opens, from 0.
pub type Tick = u64;

const RECENT: usize = 2048;
const MAX_THREADS: usize = 4096;
/// Without pids, a file's second open is looked for this far back.
const HIDDEN_REOPEN_REACH: usize = 32;
/// So many repeats in the last eighth of an epoch, and hardly any before, are no accident of sampling.
const REPEATS: usize = 6;
/// Every rank has begun within this many opens of an epoch.
const FIRST_OPENS: usize = 256;
/// New threads begin an epoch once they alone have made this many opens...
const NEW_WORKERS_OPENS: u64 = 16;
/// ...after at least this many by the old ones. Before that, they are workers that started late.
const OLD_WORKERS_OPENS: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Seen {
    pub open: Open,
    pub tick: Tick,
    pub at: Time,
    /// A pass accounts for it.
    pub owned: bool,
    pub foreseen: bool,
    is_repeat: bool,
}

#[derive(Clone, Copy)]
struct Thread {
    born: Tick,
    last_file: FileId,
}

#[derive(Default)]
pub struct Epoch {
    pub start: Tick,
    started_at: Time,
    /// Each file once, in order of arrival.
    pub files: Vec<FileId>,
    /// Who opened each of those.
    pub threads: Vec<u32>,
    /// By id.
    read: FixedBitSet,
    pub repeats: u64,
    pub owned: u64,
    report: EpochReport,
}

impl Epoch {
    pub fn has_read(&self, file: FileId) -> bool {
        self.read.contains(file.index())
    }

    pub fn preload(&self, file: FileId) {
        preload(self.read.as_slice(), file.index() / usize::BITS as usize);
    }

    pub fn opens(&self) -> u64 {
        self.report.opens
    }

    pub fn stalled(&self) -> Duration {
        self.report.stalled
    }

    /// Whether files come more than once, as with a weighted sampler or two jobs.
    pub fn is_irregular(&self) -> bool {
        self.repeats > 2 * REPEATS as u64 + self.opens() / 50
    }

    pub fn report(&self, until: Time) -> EpochReport {
        EpochReport { elapsed: until.saturating_sub(self.started_at), ..self.report.clone() }
    }

    fn add(&mut self, seen: &mut Seen) {
        if self.opens() == 0 {
            (self.start, self.started_at) = (seen.tick, seen.at);
        }
        self.read.grow(seen.open.file.index() + 1);
        seen.is_repeat = self.read.put(seen.open.file.index());
        if !seen.is_repeat {
            self.files.push(seen.open.file);
            self.threads.push(seen.open.thread);
        }
        self.count(seen, 1);
    }

    fn take_back(&mut self, seen: &Seen) {
        if !seen.is_repeat {
            self.files.pop();
            self.threads.pop();
            self.read.remove(seen.open.file.index());
        }
        self.count(seen, -1);
    }

    fn count(&mut self, seen: &Seen, change: i64) {
        let counters = [
            (&mut self.report.opens, true),
            (&mut self.report.hits, seen.open.served == Served::Hit),
            (&mut self.report.predicted, seen.foreseen),
            (&mut self.repeats, seen.is_repeat),
            (&mut self.owned, seen.owned),
        ];
        for (counter, _) in counters.into_iter().filter(|(_, applies)| *applies) {
            *counter = counter.saturating_add_signed(change);
        }
    }
}

#[derive(Default)]
pub struct Journal {
    pub recent: VecDeque<Seen>,
    pub epoch: Epoch,
    pub epochs_ended: u32,
    was_irregular: bool,
    /// The sums of those epochs.
    ended: StreamUsage,
    tick: Tick,
    threads: HashMap<u32, Thread>,
    last_repeats: VecDeque<Tick>,
    /// Every open since then is by a thread that was not seen before.
    new_workers_since: Option<Tick>,
}

impl Journal {
    /// The tick of the next open.
    pub fn tick(&self) -> Tick {
        self.tick
    }

    pub fn since(&self, tick: Tick) -> impl DoubleEndedIterator<Item = &Seen> {
        self.recent.range(self.recent.partition_point(|seen| seen.tick < tick)..)
    }

    pub fn knows(&self, thread: u32) -> bool {
        self.threads.contains_key(&thread)
    }

    /// The samples that the thread may still be working on, the latest first.
    pub fn in_hand(&self, thread: u32) -> impl Iterator<Item = FileId> {
        let reach = if thread == 0 { (self.epoch.files.len() / 8).clamp(1, HIDDEN_REOPEN_REACH) } else { 0 };
        let own = self.threads.get(&thread).filter(|_| thread != 0).map(|thread| thread.last_file);
        own.into_iter().chain(self.recent.iter().rev().take(reach).map(|seen| seen.open.file))
    }

    pub fn record(&mut self, open: Open, at: Time, owned: bool, foreseen: bool) -> Seen {
        let tick = self.tick;
        self.tick += 1;
        let mut seen = Seen { open, tick, at, owned, foreseen, is_repeat: false };
        self.epoch.add(&mut seen);
        if seen.is_repeat && !owned && !self.is_padding(&open) {
            self.last_repeats.push_front(tick);
            self.last_repeats.truncate(REPEATS);
        }
        if self.threads.len() >= MAX_THREADS {
            self.threads.retain(|_, thread| thread.born + MAX_THREADS as u64 / 2 > tick);
        }
        let thread = self.threads.entry(open.thread).or_insert(Thread { born: tick, last_file: open.file });
        thread.last_file = open.file;
        self.new_workers_since = match self.new_workers_since {
            Some(since) => Some(since).filter(|&since| thread.born >= since),
            None => (thread.born == tick && self.epoch.opens() > OLD_WORKERS_OPENS).then_some(tick),
        };
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(seen);
        seen
    }

    /// Ranks are made equally long by giving some of them, last of all, the files that others began with.
    fn is_padding(&self, open: &Open) -> bool {
        let Epoch { files, threads, .. } = &self.epoch;
        let Some(at) = files.iter().take(FIRST_OPENS).position(|&file| file == open.file) else {
            return false;
        };
        let is_old = self.knows(open.thread) && self.new_workers_since.is_none();
        is_old && threads[at] != open.thread && !threads[..at].contains(&threads[at])
    }

    pub fn add_stall(&mut self, waited: Duration) {
        self.epoch.report.stalled = self.epoch.report.stalled.saturating_add(waited);
    }

    /// A pass that was found late accounts for these opens after all.
    pub fn own(&mut self, tick: Tick) {
        let first = self.recent.front().map_or(0, |seen| seen.tick);
        if let Some(seen) = self.recent.get_mut(tick.wrapping_sub(first) as usize)
            && !std::mem::replace(&mut seen.owned, true)
        {
            self.epoch.owned += u64::from(tick >= self.epoch.start);
        }
    }

    pub fn start_by_new_workers(&self) -> Option<Tick> {
        self.new_workers_since.filter(|since| self.tick() - since == NEW_WORKERS_OPENS)
    }

    pub fn start_by_repeats(&self) -> Option<Tick> {
        let (&last, &first) = (self.last_repeats.front()?, self.last_repeats.get(REPEATS - 1)?);
        let (span, before) = (last - first + 1, first.checked_sub(self.epoch.start)?);
        if last + 1 != self.tick() || span > (before / 8).max(REPEATS as u64 + 2) || self.epoch.is_irregular()
        {
            return None;
        }
        // Where the last epoch read only some files, the first repeat comes a little after the start.
        let reach = 3 * (span - REPEATS as u64);
        let near: Vec<&Seen> = self.since(first.saturating_sub(reach + 1).max(self.epoch.start)).collect();
        if let Some(owned) = near.iter().rfind(|seen| seen.owned) {
            return Some(owned.tick + 1).filter(|&start| start <= first);
        }
        let steps = near.windows(2).filter(|pair| pair[1].tick <= first);
        steps.max_by_key(|pair| pair[1].at - pair[0].at).map(|pair| pair[1].tick)
    }

    /// Moves the opens from `start` on to a new epoch, and returns the old one with its report.
    pub fn begin_epoch(&mut self, start: Tick) -> (Epoch, EpochReport) {
        let mut old = std::mem::take(&mut self.epoch);
        let first = self.recent.partition_point(|seen| seen.tick < start);
        self.recent.range(first..).rev().for_each(|seen| old.take_back(seen));
        self.epoch.start = start;
        self.recent.range_mut(first..).for_each(|seen| self.epoch.add(seen));
        self.last_repeats.clear();
        self.new_workers_since = None;
        self.epochs_ended += 1;
        self.was_irregular = old.is_irregular();
        let end = self.recent.get(first.saturating_sub(1)).map_or(old.started_at, |seen| seen.at);
        let report = EpochReport { number: self.epochs_ended, ..old.report(end) };
        self.ended.add(&report);
        (old, report)
    }

    /// Whether files came more than once in this epoch or the last.
    pub fn repeats_files(&self) -> bool {
        self.was_irregular || self.epoch.is_irregular()
    }

    pub fn usage(&self) -> StreamUsage {
        let mut usage = self.ended.clone();
        usage.add(&self.epoch.report);
        usage
    }
}
