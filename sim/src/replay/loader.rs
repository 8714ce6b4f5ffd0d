//! The job in motion: a worker's next open waits for its last, and the accelerator waits for batches.

use std::collections::VecDeque;
use std::time::Duration;

use foreread_predictor::{Event, Extent, Reader, Served};

use super::ranges::Wait;
use super::{Replay, Timer};
use crate::{Micros, Policy};

/// A file this large is read, and worked on, while the rest of it still streams in.
const STREAMED_BYTES: u64 = 8 << 20;

#[derive(Default)]
struct Worker {
    /// Batches that it may start.
    queue: VecDeque<usize>,
    batch: Option<usize>,
    position: u32,
    opened_at: Micros,
    /// How many of its record's ranges it has begun, and when it began the last.
    ranges_begun: usize,
    read_at: Micros,
}

#[derive(Default)]
pub struct Loader {
    pub phase: usize,
    phase_starts: Micros,
    workers: Vec<Worker>,
    /// Batches that any worker may start, and workers that wait for one.
    shared: VecDeque<usize>,
    idle: VecDeque<u32>,
    /// For each batch that was handed out and not yet taken, whether it is read.
    is_ready: VecDeque<bool>,
    /// The next batch that the accelerator takes.
    pub next: usize,
    is_stepping: bool,
    /// How much of the script the nodes have heard.
    told: usize,
    /// How much of it may come by itself: what the recorded job had told before its next batch.
    may_tell: usize,
}

impl<'a> Replay<'a> {
    pub(super) fn enter_phase(&mut self) {
        let Some(phase) = self.job.phases.get(self.loader.phase) else { return };
        self.loader.phase_starts = self.clock.now.saturating_add(phase.gap);
        self.before_phase();
    }

    /// Tells what happened between the phases, each thing at its time, and then starts the workers.
    pub(super) fn before_phase(&mut self) {
        let phase = &self.job.phases[self.loader.phase];
        let left = self.loader.phase_starts.saturating_sub(self.clock.now);
        let limit = self.job.batches[phase.batches.start].told as usize;
        while let Some(next) = self.job.script[..limit].get(self.loader.told) {
            if next.before_phase && next.lead < left {
                return self.clock.after(left - next.lead, Timer::BeforePhase);
            } else if !next.before_phase && left > 0 {
                break;
            }
            self.tell_until(self.loader.told + 1);
        }
        if left > 0 {
            return self.clock.after(left, Timer::BeforePhase);
        }
        self.tally.phase_starts(self.clock.now, phase.gap, self.job.batches[phase.batches.start].epoch);
        self.loader.workers = (0..phase.workers).map(|_| Worker::default()).collect();
        self.loader.idle = (0..phase.workers).collect();
        self.hand_out();
    }

    fn tell_until(&mut self, end: usize) {
        while self.loader.told < end {
            let event = &self.job.script[self.loader.told].event;
            self.loader.told += 1;
            (0..self.job.nodes).for_each(|node| self.tell_scripted(node, event));
        }
    }

    /// A scout of records keeps pace with the batches that are handed out. So the script goes on from this batch's
    /// place in it, at its recorded pace, up to that of the next.
    fn tell_on(&mut self, batch: usize) {
        if self.job.script.get(self.loader.told).is_none_or(|next| next.delay.is_none()) {
            return;
        }
        let phase = &self.job.phases[self.loader.phase];
        let own = self.job.batches[batch].told;
        self.tell_until(own as usize);
        let mut later = self.job.batches[batch..].iter().take(2 * phase.ahead + 1).map(|batch| batch.told);
        let limit = later.find(|&told| told > own).unwrap_or(own) as usize;
        self.loader.may_tell = self.loader.may_tell.max(limit);
        self.await_scripted();
    }

    fn await_scripted(&mut self) {
        let event = self.loader.told;
        if let Some(delay) = self.job.script[..self.loader.may_tell].get(event).and_then(|next| next.delay) {
            self.clock.after(delay, Timer::Scripted { event: event as u32 });
        }
    }

    pub(super) fn scripted_is_due(&mut self, event: u32) {
        if self.loader.told == event as usize {
            self.tell_until(self.loader.told + 1);
            self.await_scripted();
        }
    }

    fn hand_out(&mut self) {
        let phase = &self.job.phases[self.loader.phase];
        for batch in self.loader.next + self.loader.is_ready.len()
            ..phase.batches.end.min(self.loader.next + phase.ahead)
        {
            self.loader.is_ready.push_back(false);
            self.tell_on(batch);
            let worker = match self.job.batches[batch].worker {
                Some(worker) => {
                    self.loader.workers[worker as usize].queue.push_back(batch);
                    Some(worker)
                }
                None => {
                    self.loader.shared.push_back(batch);
                    self.loader.idle.pop_front()
                }
            };
            if let Some(worker) = worker {
                self.start_batch(worker);
            }
        }
    }

    /// False if the worker is busy or has nothing to start.
    fn start_batch(&mut self, id: u32) -> bool {
        let worker = &mut self.loader.workers[id as usize];
        if worker.batch.is_some() {
            return false;
        }
        let Some(batch) = worker.queue.pop_front().or_else(|| self.loader.shared.pop_front()) else {
            return false;
        };
        (worker.batch, worker.position) = (Some(batch), self.job.batches[batch].opens.start);
        self.tell_until(self.job.batches[batch].told as usize);
        self.open_next(id);
        true
    }

    fn open_next(&mut self, id: u32) {
        let worker = &mut self.loader.workers[id as usize];
        worker.opened_at = self.clock.now;
        let position = worker.position;
        let epoch = worker.batch.map_or(0, |batch| self.job.batches[batch].epoch);
        worker.ranges_begun = 0;
        let served = if self.ranges_of(id).is_some() {
            self.open_record(id)
        } else {
            self.open(id % self.job.nodes, id, position)
        };
        let counts = self.tally.of(epoch);
        counts.opens += 1;
        counts.hits += u64::from(served == Served::Hit);
        counts.late += u64::from(served == Served::Late);
    }

    /// The ranges that the worker is to read one by one. Only a mount knows that a record is not a file.
    fn ranges_of(&self, id: u32) -> Option<&'a [Extent]> {
        let file = self.job.opens[self.loader.workers[id as usize].position as usize].file;
        self.job.record(file).filter(|_| self.policy == Policy::Foreread)
    }

    fn open_record(&mut self, id: u32) -> Served {
        self.warm_up(id % self.job.nodes);
        match self.read_on(id) {
            Some(Wait::Late) => Served::Late,
            Some(Wait::Miss) => Served::Miss,
            None => {
                self.file_arrived(id);
                Served::Hit
            }
        }
    }

    /// Goes on with the worker's record, up to a range that it has to wait for.
    fn read_on(&mut self, id: u32) -> Option<Wait> {
        let ranges = self.ranges_of(id)?;
        loop {
            let worker = &mut self.loader.workers[id as usize];
            let &range = ranges.get(worker.ranges_begun)?;
            worker.ranges_begun += 1;
            worker.read_at = self.clock.now;
            if let Some(wait) = self.read_range(id % self.job.nodes, id, range) {
                return Some(wait);
            }
        }
    }

    /// Who the worker is, and how long it has waited for its range.
    pub(super) fn wait_of(&self, id: u32) -> (Reader, Duration) {
        let worker = &self.loader.workers[id as usize];
        (
            self.job.opens[worker.position as usize].reader,
            Duration::from_micros(self.clock.now - worker.read_at),
        )
    }

    /// The worker has its bytes, and goes to work on them.
    pub(super) fn file_arrived(&mut self, id: u32) {
        if self.read_on(id).is_some() {
            return;
        }
        let worker = &self.loader.workers[id as usize];
        let open = self.job.opens[worker.position as usize];
        let mut work = Micros::from(open.work);
        if self.policy.reads_ahead() && self.size(id % self.job.nodes, open.file) >= STREAMED_BYTES {
            let first_byte = self.link.nas.round_trip.saturating_mul(crate::nas::TRIPS_FOR_A_FILE);
            work = work.saturating_sub((self.clock.now - worker.opened_at).saturating_sub(first_byte));
        }
        self.clock.after(work, Timer::FileUsed { worker: id });
    }

    pub(super) fn file_used(&mut self, id: u32) {
        let worker = &mut self.loader.workers[id as usize];
        let Some(batch) = worker.batch.map(|batch| &self.job.batches[batch]) else { return };
        let open = self.job.opens[worker.position as usize];
        let waited = (self.clock.now - worker.opened_at).saturating_sub(open.work.into());
        worker.position += 1;
        let is_last = worker.position == batch.opens.end;
        self.tally.of(batch.epoch).stalled += waited as f64;
        let (node, waited) = (id % self.job.nodes, Duration::from_micros(waited));
        if self.job.record(open.file).is_none() {
            self.tell(node, &Event::Close { file: open.file, reader: open.reader, waited, bytes_read: None });
        }
        if !is_last {
            self.open_next(id);
        } else if self.job.phases[self.loader.phase].own_steps.is_some() {
            self.clock.after(batch.step, Timer::OwnStepDone { worker: id });
        } else {
            self.batch_ready(id);
        }
    }

    pub(super) fn batch_ready(&mut self, id: u32) {
        let Some(batch) = self.loader.workers[id as usize].batch.take() else { return };
        self.loader.is_ready[batch - self.loader.next] = true;
        if !self.start_batch(id) && self.job.batches[batch].worker.is_none() {
            self.loader.idle.push_back(id);
        }
        self.take_batch();
    }

    fn take_batch(&mut self) {
        if self.loader.is_stepping || self.loader.is_ready.front() != Some(&true) {
            return;
        }
        let (phase, batch) = (&self.job.phases[self.loader.phase], &self.job.batches[self.loader.next]);
        self.loader.is_ready.pop_front();
        self.loader.next += 1;
        self.loader.is_stepping = true;
        self.tally.of(batch.epoch).busy += batch.step as f64 / f64::from(phase.own_steps.unwrap_or(1));
        self.clock.after(if phase.own_steps.is_some() { 0 } else { batch.step }, Timer::StepDone);
        self.hand_out();
    }

    pub(super) fn step_done(&mut self) {
        self.loader.is_stepping = false;
        self.batch_finished(self.loader.next - 1);
        if self.loader.next == self.job.phases[self.loader.phase].batches.end {
            self.loader.phase += 1;
            self.enter_phase();
        } else {
            self.take_batch();
        }
    }
}
