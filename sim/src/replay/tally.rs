//! Counts what happens in each epoch, and notes what the predictor says of itself.
//!
//! An open counts towards the epoch of its batch. Traffic counts towards the epoch that the accelerator is in.

use std::collections::BTreeMap;

use foreread_proto::text::printable;

use super::Replay;
use crate::job::Job;
use crate::{Epoch, Micros, Run, Stream, micros};

/// Starting workers is part of an epoch. A longer wait before one is the job doing something else.
const LONGEST_START: Micros = 2_000_000;

#[derive(Clone, Default)]
pub struct Counts {
    start: Option<Micros>,
    end: Micros,
    pub opens: u64,
    pub hits: u64,
    pub late: u64,
    pub wasted: u64,
    pub nas_calls: u64,
    /// In microseconds.
    pub busy: f64,
    pub stalled: f64,
    pub searched: f64,
    pub nas_bytes: f64,
    pub shared_bytes: f64,
    pub ssd_bytes: f64,
}

pub struct Tally {
    epochs: Vec<Counts>,
    current: usize,
    streams: BTreeMap<u64, Stream>,
    notes: Vec<String>,
    explained_at: Micros,
}

impl Tally {
    pub fn new(job: &Job) -> Tally {
        let epochs = vec![Counts::default(); job.epochs as usize + 1];
        let current = job.batches.first().map_or(0, |batch| batch.epoch as usize);
        Tally { epochs, current, streams: BTreeMap::new(), notes: Vec::new(), explained_at: 0 }
    }

    pub fn of(&mut self, epoch: u32) -> &mut Counts {
        &mut self.epochs[epoch as usize]
    }

    pub fn now(&mut self) -> &mut Counts {
        &mut self.epochs[self.current]
    }

    pub fn phase_starts(&mut self, now: Micros, gap: Micros, epoch: u32) {
        let counted = if epoch > 1 && gap <= LONGEST_START { gap } else { 0 };
        self.of(epoch).start.get_or_insert(now.saturating_sub(counted));
    }
}

/// A sentence without its figures, which change all the time.
fn words(sentence: &str) -> impl Iterator<Item = char> {
    sentence.chars().filter(|c| c.is_alphabetic())
}

impl Replay<'_> {
    pub(super) fn batch_finished(&mut self, batch: usize) {
        let (job, now) = (self.job, self.clock.now);
        let epoch = job.batches[batch].epoch;
        self.tally.of(epoch).end = now;
        let next_epoch = job.batches.get(batch + 1).map(|next| next.epoch);
        let phase = &job.phases[self.loader.phase];
        if let Some(next) = next_epoch.filter(|&next| next != epoch) {
            self.tally.current = next as usize;
            if batch + 1 < phase.batches.end {
                self.tally.now().start = Some(now);
            }
        }
        let is_due =
            self.setup.explain_every.is_some_and(|every| now - self.tally.explained_at >= micros(every));
        if is_due || next_epoch != Some(epoch) {
            self.note_streams(next_epoch != Some(epoch));
        }
    }

    fn note_streams(&mut self, is_epoch_over: bool) {
        self.tally.explained_at = self.clock.now;
        let Some(driver) = self.nodes[0].cache.driver() else { return };
        let engine = driver.engine();
        let report = engine.report(self.clock.time());
        for note in report.notes.iter().map(|note| printable(note.as_bytes())) {
            if !self.tally.notes.contains(&note) {
                self.tally.notes.push(note);
            }
        }
        for seen in report.streams {
            let stream = self.tally.streams.entry(seen.id).or_default();
            stream.root = printable(&engine.tree().path(seen.root).unwrap_or_default());
            let sentence = printable(seen.sentence.as_bytes());
            if !words(&sentence).eq(words(&stream.sentence)) || (is_epoch_over && sentence != stream.sentence)
            {
                stream.history.push((self.clock.time().as_secs_f64(), sentence.clone()));
            }
            stream.sentence = sentence;
            if stream.locked_at_seconds.is_none() {
                stream.locked_at_seconds = seen.locked_at.map(|at| at.as_secs_f64());
                stream.locked_after_opens = seen.locked_after_opens;
            }
        }
    }

    pub(super) fn into_run(self) -> Run {
        let nodes = self.job.nodes;
        let share = |part: f64, whole: f64| if whole > 0.0 { (part / whole).min(1.0) } else { 0.0 };
        let mut epochs = self.tally.epochs.iter().map(|counts| {
            let start = counts.start.unwrap_or(counts.end);
            let length = counts.end.saturating_sub(start) as f64;
            Epoch {
                start_seconds: start as f64 / 1e6,
                seconds: length / 1e6,
                busy: share(counts.busy, length),
                opens: counts.opens / u64::from(nodes),
                hit_rate: share(counts.hits as f64, counts.opens as f64),
                late_prefetches: if self.policy.reads_ahead() { counts.late / u64::from(nodes) } else { 0 },
                wasted_prefetches: counts.wasted / u64::from(nodes),
                stalled_seconds: counts.stalled / 1e6 / f64::from(nodes),
                nas_bytes: (counts.nas_bytes / f64::from(nodes)) as u64,
                nas_busy: share(counts.nas_bytes, self.link.nas.bytes_per_micro * length),
                nas_calls: counts.nas_calls / u64::from(nodes),
                shared_bytes: (counts.shared_bytes / f64::from(nodes)) as u64,
                ssd_bytes: (counts.ssd_bytes / f64::from(nodes)) as u64,
                search_seconds: counts.searched / 1e6 / f64::from(nodes),
            }
        });
        Run {
            policy: self.policy,
            cache_bytes: self.setup.settings.disk_bytes,
            nodes: self.job.all_nodes,
            shared_cache_bytes: self.shared.map_or(0, |_| self.setup.shared_cache.bytes),
            frozen: self.is_frozen,
            setup: epochs.next().filter(|setup| setup.opens > 0),
            epochs: epochs.collect(),
            streams: self.tally.streams.into_values().collect(),
            notes: self.tally.notes,
        }
    }
}
