//! Notes the bytes of a mount that one call of the dataset touches, and decides which it may have.
//!
//! Bytes are cold until the scout is told that they have arrived. A call goes without them, so it never waits.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::files::FileId;
use crate::recent::Recent;
use crate::spin::Spin;

/// The unit in which bytes arrive.
const BLOCK_BYTES: u64 = 4096;
/// The table of arrived blocks has a word for this many.
const BLOCKS_IN_A_WORD: u64 = u64::BITS as u64;
const ARRIVED_WORDS: usize = 1 << 15;
/// A call's later touches are dropped.
const MAX_TOUCHES: usize = 4096;

/// A run of bytes that a call read one after another: one of the places that it reads.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Touch {
    pub file: FileId,
    /// How many of its reads or faults went without their bytes.
    pub cold_reads: u32,
    pub start: u64,
    pub end: u64,
    /// Where the first of those began.
    pub cold_start: u64,
}

struct Log {
    /// `None` between calls, when all bytes are waited for.
    patience: Option<u32>,
    touches: Vec<Touch>,
    arrived: Recent<(FileId, u64), u64>,
    is_cut: bool,
    listener: Option<Listener>,
}

pub struct Listener {
    pub interrupt: extern "C" fn(),
    pub cold_place: &'static AtomicU32,
}

static LOG: Spin<Log> = Spin::new(Log::new());

pub fn set_listener(listener: Listener) {
    LOG.with(|log| log.listener = Some(listener));
}

pub fn cut_call() {
    LOG.with(|log| log.is_cut = true);
}

pub fn begin_call(patience: u32) {
    LOG.with(|log| {
        log.patience = Some(patience);
        log.touches.clear();
        log.is_cut = false;
    });
}

pub fn end_call(out: &mut [Touch]) -> usize {
    let touches = LOG.with(|log| {
        log.patience = None;
        if let Some(listener) = &log.listener {
            listener.cold_place.store(0, Relaxed);
        }
        log.touches.clone()
    });
    let count = touches.len().min(out.len());
    out[..count].copy_from_slice(&touches[..count]);
    count
}

pub fn mark_arrived(file: FileId, range: Range<u64>) {
    LOG.with(|log| log.mark_arrived(file, &range));
}

/// How many bytes the call has just read up to `offset`.
pub fn run_before(file: FileId, offset: u64) -> u64 {
    let last = LOG.with(|log| log.touches.last().copied());
    last.filter(|last| last.file == file && last.end == offset).map_or(0, |last| last.end - last.start)
}

/// Returns whether the call may have these bytes.
pub fn note(file: FileId, range: Range<u64>) -> bool {
    LOG.with(|log| log.note(file, range))
}

impl Log {
    const fn new() -> Log {
        Log {
            patience: None,
            touches: Vec::new(),
            arrived: Recent::new(ARRIVED_WORDS),
            is_cut: false,
            listener: None,
        }
    }

    fn note(&mut self, file: FileId, range: Range<u64>) -> bool {
        let Some(patience) = self.patience else { return true };
        let place = if self.is_cut { MAX_TOUCHES } else { self.extend(file, &range) };
        if place < patience as usize && !self.is_cut {
            self.mark_arrived(file, &range);
        }
        if self.has_arrived(file, &range) {
            return true;
        }
        if let Some(listener) = &self.listener {
            let _ = listener.cold_place.compare_exchange(0, place as u32 + 1, Relaxed, Relaxed);
            (listener.interrupt)();
        }
        if let Some(touch) = self.touches.get_mut(place) {
            if touch.cold_reads == 0 {
                touch.cold_start = range.start;
            }
            touch.cold_reads += 1;
        }
        false
    }

    /// Adds `range` to the touch that it meets, or else begins one. Returns that touch's index.
    fn extend(&mut self, file: FileId, range: &Range<u64>) -> usize {
        let meets =
            |touch: &Touch| touch.file == file && range.start <= touch.end && touch.start <= range.end;
        // A copy may read both of its ends first, so the touch before the last is tried too.
        let recent = self.touches.len().saturating_sub(2)..self.touches.len();
        let Some(place) = recent.into_iter().find(|&place| meets(&self.touches[place])) else {
            let place = self.touches.len();
            if place < MAX_TOUCHES {
                self.touches.push(Touch {
                    file,
                    cold_reads: 0,
                    start: range.start,
                    end: range.end,
                    cold_start: 0,
                });
            }
            return place;
        };
        let touch = &mut self.touches[place];
        touch.start = touch.start.min(range.start);
        touch.end = touch.end.max(range.end);
        place
    }

    fn mark_arrived(&mut self, file: FileId, range: &Range<u64>) {
        for (word, bits) in words(range) {
            let before = self.arrived.get(&(file, word)).copied().unwrap_or(0);
            self.arrived.insert((file, word), before | bits);
        }
    }

    fn has_arrived(&mut self, file: FileId, range: &Range<u64>) -> bool {
        words(range)
            .all(|(word, bits)| self.arrived.get(&(file, word)).is_some_and(|held| held & bits == bits))
    }
}

/// The words of the table that cover `range`, and its bits in each.
fn words(range: &Range<u64>) -> impl Iterator<Item = (u64, u64)> {
    let first = range.start / BLOCK_BYTES;
    let last = range.end.saturating_sub(1) / BLOCK_BYTES;
    (first / BLOCKS_IN_A_WORD..=last / BLOCKS_IN_A_WORD).map(move |word| {
        let base = word * BLOCKS_IN_A_WORD;
        let from_first = u64::MAX << first.saturating_sub(base);
        let to_last = u64::MAX >> (base + BLOCKS_IN_A_WORD - 1).saturating_sub(last);
        (word, from_first & to_last)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log(patience: u32) -> Log {
        Log { patience: Some(patience), ..Log::new() }
    }

    #[test]
    fn only_blocks_that_have_arrived_are_given() {
        let mut log = log(0);
        log.mark_arrived(1, &(63 * BLOCK_BYTES + 1..65 * BLOCK_BYTES));
        assert!(log.note(1, 63 * BLOCK_BYTES..65 * BLOCK_BYTES));
        assert!(!log.note(1, 63 * BLOCK_BYTES - 1..63 * BLOCK_BYTES + 1));
        assert!(!log.note(1, 65 * BLOCK_BYTES..65 * BLOCK_BYTES + 1));
        assert!(!log.note(2, 64 * BLOCK_BYTES..65 * BLOCK_BYTES));
    }

    #[test]
    fn a_patient_call_waits_in_its_first_places_only() {
        let mut log = log(1);
        assert!(log.note(1, 0..100) && log.note(1, 100..9000));
        assert!(!log.note(1, 1 << 40..(1 << 40) + 10));
        let places: Vec<_> =
            log.touches.iter().map(|touch| (touch.start, touch.end, touch.cold_reads)).collect();
        assert_eq!(places, [(0, 9000, 0), (1 << 40, (1 << 40) + 10, 1)]);
    }
}
