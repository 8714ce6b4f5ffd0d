//! Each thread's first opens that no order explains: the evidence for a seed search.
//!
//! A thread's log is emptied whenever an order explains it. So a log starts where an epoch does, whether the
//! thread is a new worker or an old one whose order has run out.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::order::ReaderOpens;
use crate::stream::journal::{Seen, Tick};
use crate::track::Sequence;
use crate::{FileId, Time};

const MAX_THREADS: usize = 256;
/// A search uses no more.
const MAX_OPENS: usize = 1024;
/// A thread with fewer opens may only be looking at a sample.
const WORKER_OPENS: usize = 4;
/// The workers of one epoch all begin within this many opens.
const WORKERS_START_WITHIN: Tick = 4096;
/// Once this many opens in a row are explained, whoever made the others has gone.
const GONE_AFTER: Tick = 256;

struct Entry {
    file: FileId,
    at: Time,
    /// For the source, between this open and the next.
    waited: Duration,
}

struct Log {
    first: Tick,
    last: Tick,
    entries: Vec<Entry>,
}

#[derive(Default)]
pub struct FirstOpens {
    logs: BTreeMap<u32, Log>,
}

impl FirstOpens {
    pub fn record(&mut self, seen: &Seen) {
        let thread = seen.open.thread;
        if seen.owned {
            return self.forget(thread);
        }
        if self.logs.len() >= MAX_THREADS && !self.logs.contains_key(&thread) {
            let idlest = self.logs.iter().min_by_key(|(_, log)| log.last).map(|(&thread, _)| thread);
            self.forget(idlest.unwrap_or(0));
        }
        let log = self.logs.entry(thread).or_insert(Log { first: seen.tick, last: 0, entries: Vec::new() });
        log.last = seen.tick;
        if log.entries.len() < MAX_OPENS {
            if let Some(previous) = log.entries.last_mut() {
                previous.waited = previous.waited.saturating_add(seen.open.waited);
            }
            log.entries.push(Entry { file: seen.open.file, at: seen.at, waited: Duration::ZERO });
        }
    }

    pub fn forget(&mut self, thread: u32) {
        self.logs.remove(&thread);
    }

    /// A close may come late, and from another thread than its open.
    pub fn closed(&mut self, file: FileId, waited: Duration) {
        let mut latest = self.logs.values_mut().flat_map(|log| log.entries.iter_mut().rev().take(4));
        if let Some(entry) = latest.find(|entry| entry.file == file) {
            entry.waited = entry.waited.saturating_add(waited);
        }
    }

    /// The threads that began together with the newest worker, and have not ended before it.
    fn workers(&self) -> impl Iterator<Item = (u32, &Log)> {
        let workers = self.logs.values().filter(|log| log.entries.len() >= WORKER_OPENS);
        let newest = workers.map(|log| log.first).max().unwrap_or(0);
        let is_in = move |log: &Log| log.first + WORKERS_START_WITHIN >= newest && log.last >= newest;
        self.logs.iter().map(|(&thread, log)| (thread, log)).filter(move |(_, log)| is_in(log))
    }

    /// Whether some thread has made more unexplained opens in a row than strays account for.
    pub fn has_run(&self) -> bool {
        self.logs.values().any(|log| log.entries.len() >= 2 * WORKER_OPENS)
    }

    /// The workers' first tick, and how many opens they have logged. `None` if there is nothing to explain.
    pub fn extent(&self, now: Tick) -> Option<(Tick, usize)> {
        self.workers().find(|(_, log)| log.last + GONE_AFTER >= now)?;
        let first = self.workers().map(|(_, log)| log.first).min()?;
        Some((first, self.workers().map(|(_, log)| log.entries.len()).sum()))
    }

    /// Each worker's first few files.
    pub fn files(&self) -> Vec<FileId> {
        self.workers()
            .flat_map(|(_, log)| log.entries.iter().take(4 * WORKER_OPENS))
            .map(|entry| entry.file)
            .collect()
    }

    pub fn evidence(&self, list: &Sequence) -> Vec<ReaderOpens> {
        let reader = |(thread, log): (u32, &Log)| {
            let pause = |pair: &[Entry]| (pair[1].at - pair[0].at).saturating_sub(pair[0].waited);
            let pauses = std::iter::once(Duration::ZERO).chain(log.entries.windows(2).map(pause));
            let opens = log.entries.iter().zip(pauses);
            let (indices, pauses) =
                opens.filter_map(|(e, pause)| Some((list.position(e.file)?, pause))).unzip();
            ReaderOpens { thread, indices, pauses }
        };
        self.workers().map(reader).collect()
    }
}
