//! Turns the waits of many threads into time on the clock.
//!
//! A thread's waits are spread evenly from its first open to its last close. At each moment, the job is taken to
//! be held up by the thread that waits most. So workers side by side count once, and one after another add up.

use std::collections::BinaryHeap;
use std::ops::AddAssign;
use std::time::Duration;

use hashbrown::HashMap;

use super::cost::TRIPS_FOR_A_FILE;
use crate::{FileId, Time};

/// Long enough for each of a loader's workers to take several turns.
const PERIOD: Duration = Duration::from_secs(60);
const MAX_THREADS: usize = 4096;
/// A span of no length could hold no share of anything.
const SHORTEST_SPAN: f64 = 1e-6;

/// In seconds on the clock.
#[derive(Clone, Copy, Default)]
pub struct Delays {
    pub waited: f64,
    pub saved_at_least: f64,
    pub saved_at_most: f64,
}

impl AddAssign for Delays {
    fn add_assign(&mut self, more: Delays) {
        self.waited += more.waited;
        self.saved_at_least += more.saved_at_least;
        self.saved_at_most += more.saved_at_most;
    }
}

/// One thread in the present period. Times are in seconds.
#[derive(Default)]
pub struct Reader {
    start: f64,
    end: f64,
    stalled: f64,
    pub stalled_on_small: f64,
    new_files: f64,
    repeated_files: f64,
    /// Its latest open, unless that was a second one.
    pub first_open: Option<FileId>,
    /// The file that it is waiting for, and how long the lookup took.
    pub missed: Option<(FileId, Duration)>,
}

impl Reader {
    pub fn add_small_file(&mut self, was_read: bool, waited: Duration) {
        *(if was_read { &mut self.repeated_files } else { &mut self.new_files }) += 1.0;
        self.stalled_on_small += waited.as_secs_f64();
    }

    fn span(&self) -> f64 {
        (self.end - self.start).max(SHORTEST_SPAN)
    }

    /// The kernel had kept the pages of each file that came again, and the waiting overlapped all other work.
    fn saved_at_least(&self, cost: f64) -> f64 {
        (self.new_files + self.repeated_files / TRIPS_FOR_A_FILE) * cost - self.span()
    }

    /// Each file had crossed the link, and the waiting overlapped nothing.
    fn saved_at_most(&self, cost: f64) -> f64 {
        (self.new_files + self.repeated_files) * cost - self.stalled_on_small.min(self.span())
    }
}

#[derive(Default)]
pub struct Readers {
    since: Time,
    by_thread: HashMap<u32, Reader>,
}

impl Readers {
    pub fn is_due(&self, now: Time) -> bool {
        now.saturating_sub(self.since) >= PERIOD || self.by_thread.len() >= MAX_THREADS
    }

    pub fn begin_period(&mut self, now: Time) {
        self.since = now;
        self.by_thread.clear();
    }

    /// The thread has just waited for this long.
    pub fn active(&mut self, thread: u32, now: Time, waited: Duration) -> &mut Reader {
        let start = now.saturating_sub(waited).as_secs_f64();
        let reader = self.by_thread.entry(thread).or_insert_with(|| Reader { start, ..Reader::default() });
        (reader.start, reader.end) = (reader.start.min(start), now.as_secs_f64());
        reader.stalled += waited.as_secs_f64();
        reader
    }

    /// `cost` is what a small file takes on the bare source.
    pub fn delays(&self, cost: f64) -> Delays {
        let mut readers: Vec<&Reader> = self.by_thread.values().collect();
        readers.sort_by(|a, b| a.start.total_cmp(&b.start));
        Delays {
            // Several threads may read through the handle that one opened.
            waited: on_the_clock(&readers, |reader| reader.stalled.min(reader.span())),
            saved_at_least: on_the_clock(&readers, |reader| reader.saved_at_least(cost)),
            saved_at_most: on_the_clock(&readers, |reader| reader.saved_at_most(cost)),
        }
    }
}

/// Sums, over time, the highest rate of any reader that is active. `readers` are sorted by their start.
fn on_the_clock(readers: &[&Reader], seconds: impl Fn(&Reader) -> f64) -> f64 {
    let mut moments: Vec<f64> = readers.iter().flat_map(|r| [r.start, r.start + r.span()]).collect();
    moments.sort_by(f64::total_cmp);
    let mut to_come = readers.iter().peekable();
    // Each rate with its end. Positive floats sort as their bits do.
    let mut active: BinaryHeap<(u64, u64)> = BinaryHeap::new();
    let mut total = 0.0;
    for step in moments.windows(2) {
        while let Some(reader) = to_come.next_if(|reader| reader.start <= step[0]) {
            let rate = seconds(reader) / reader.span();
            active.extend((rate > 0.0).then(|| (rate.to_bits(), (reader.start + reader.span()).to_bits())));
        }
        while active.peek().is_some_and(|&(_, end)| f64::from_bits(end) <= step[0]) {
            active.pop();
        }
        total += active.peek().map_or(0.0, |&(rate, _)| f64::from_bits(rate) * (step[1] - step[0]));
    }
    total
}
