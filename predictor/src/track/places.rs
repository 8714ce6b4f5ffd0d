//! Where each of a loader's threads is in a feed.
//!
//! A job also opens files that the feed names for a later sample, as when it draws some at random. Each such open would
//! carry the frontier further off. So an open far ahead counts as progress only once its thread has gone on from there.

use std::collections::VecDeque;

use hashbrown::HashMap;

const MAX_THREADS: usize = 1024;
/// Threads whose pids are hidden all look like thread 0, so this many of its samples are kept.
const HIDDEN_PLACES: usize = 128;
/// So many opens far ahead in a row are no chance, as when the job has skipped some samples.
const LEAPS_TO_BELIEVE: u32 = 8;

#[derive(Default)]
pub struct Places {
    /// Each thread's latest sample.
    latest: HashMap<u32, VecDeque<u64>>,
    leaps_in_a_row: u32,
}

impl Places {
    pub fn is_at(&self, thread: u32, sample: u64) -> bool {
        self.latest.get(&thread).is_some_and(|places| places.contains(&sample))
    }

    pub fn is_next(&self, thread: u32, sample: u64) -> bool {
        sample.checked_sub(1).is_some_and(|before| self.is_at(thread, before))
    }

    /// Takes an open of a sample's file. Returns whether it shows that the job has come that far.
    pub fn arrive(&mut self, thread: u32, sample: u64, is_far_ahead: bool) -> bool {
        let is_leap = is_far_ahead && !self.is_next(thread, sample);
        self.leaps_in_a_row = if is_leap { self.leaps_in_a_row.saturating_add(1) } else { 0 };
        if self.latest.len() >= MAX_THREADS {
            self.latest.clear();
        }
        let places = self.latest.entry(thread).or_default();
        places.push_front(sample);
        places.truncate(if thread == 0 { HIDDEN_PLACES } else { 1 });
        !is_leap || self.leaps_in_a_row >= LEAPS_TO_BELIEVE
    }
}
