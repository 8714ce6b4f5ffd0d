//! Turns the waits of many threads into time on the clock.
//!
//! A thread's waits are spread evenly from its first open to its last close. At each moment, the job is taken to
//! be held up by the thread that waits most. So workers side by side count once, and one after another add up.

use std::collections::BinaryHeap;
use std::time::Duration;

use hashbrown::HashMap;

use crate::{FileId, Time};

/// Long enough for each of a loader's workers to take several turns.
const PERIOD: Duration = Duration::from_secs(60);
const MAX_THREADS: usize = 4096;
/// A span of no length could hold no share of anything.
const SHORTEST_SPAN: f64 = 1e-6;

/// One thread in the present period. Times are in seconds.
#[derive(Default)]
pub struct Reader {
    start: f64,
    end: f64,
    stalled: f64,
    last_miss: Time,
    /// Its latest open, unless that was a second one.
    pub first_open: Option<FileId>,
}

impl Reader {
    fn span(&self) -> f64 {
        (self.end - self.start).max(SHORTEST_SPAN)
    }

    /// The share of its span in which it waited. Several threads may read through the handle that one opened.
    fn rate(&self) -> f64 {
        (self.stalled / self.span()).min(1.0)
    }
}

#[derive(Default)]
pub struct Readers {
    since: Time,
    by_thread: HashMap<u32, Reader>,
    /// The delay of the periods before, in seconds.
    earlier: f64,
}

impl Readers {
    /// The thread has just waited for this long.
    pub fn active(&mut self, thread: u32, now: Time, waited: Duration) -> &mut Reader {
        if now.saturating_sub(self.since) >= PERIOD || self.by_thread.len() >= MAX_THREADS {
            (self.earlier, self.since) = (self.delay().as_secs_f64(), now);
            self.by_thread.clear();
        }
        let start = now.saturating_sub(waited).as_secs_f64();
        let reader = self.by_thread.entry(thread).or_insert_with(|| Reader { start, ..Reader::default() });
        (reader.start, reader.end) = (reader.start.min(start), now.as_secs_f64());
        reader.stalled += waited.as_secs_f64();
        reader
    }

    /// Workers may read through one handle that their parent opened, so its misses can overlap.
    pub fn missed(&mut self, thread: u32, now: Time, waited: Duration) {
        let last_miss = self.by_thread.get(&thread).map_or(Time::ZERO, |reader| reader.last_miss);
        let reader = self.active(thread, now, waited.min(now.saturating_sub(last_miss)));
        reader.last_miss = now;
    }

    pub fn delay(&self) -> Duration {
        let mut readers: Vec<&Reader> = self.by_thread.values().collect();
        readers.sort_by(|a, b| a.start.total_cmp(&b.start));
        Duration::try_from_secs_f64(self.earlier + on_the_clock(&readers)).unwrap_or_default()
    }
}

/// Sums, over time, the highest rate of any reader that is active. `readers` are sorted by their start.
fn on_the_clock(readers: &[&Reader]) -> f64 {
    let mut moments: Vec<f64> = readers.iter().flat_map(|r| [r.start, r.start + r.span()]).collect();
    moments.sort_by(f64::total_cmp);
    let mut to_come = readers.iter().peekable();
    // Each rate with its end. Positive floats sort as their bits do.
    let mut active: BinaryHeap<(u64, u64)> = BinaryHeap::new();
    let mut total = 0.0;
    for step in moments.windows(2) {
        while let Some(reader) = to_come.next_if(|reader| reader.start <= step[0]) {
            let rate = reader.rate();
            active.extend((rate > 0.0).then(|| (rate.to_bits(), (reader.start + reader.span()).to_bits())));
        }
        while active.peek().is_some_and(|&(_, end)| f64::from_bits(end) <= step[0]) {
            active.pop();
        }
        total += active.peek().map_or(0.0, |&(rate, _)| f64::from_bits(rate) * (step[1] - step[0]));
    }
    total
}
