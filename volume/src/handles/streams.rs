//! Tells reads in order from random ones, for each of the places where a file is being read.

use std::ops::Range;

use smallvec::SmallVec;

use crate::cache::CHUNK;

/// Loaders map a model and copy its tensors from as many threads.
const MAX_STREAMS: usize = 32;
/// Formats such as HDF5 and Parquet take a record in a few adjacent reads, and then jump.
const READS_TO_BE_SURE: u32 = 4;
/// A reader that begins at the start is likely to go on to the end, so its window opens this much faster.
const TRUST_FROM_THE_START: u64 = 8;

#[derive(Clone, Copy)]
struct Stream {
    start: u64,
    end: u64,
    reads: u32,
    /// Chunks below this have been sent for.
    asked: usize,
}

/// The latest to be used comes last.
#[derive(Default)]
pub struct Streams(SmallVec<[Stream; 1]>);

impl Stream {
    fn is_sequential(&self) -> bool {
        self.reads >= READS_TO_BE_SURE || (self.start == 0 && self.reads > 1 && self.end >= CHUNK / 16)
    }
}

impl Streams {
    /// Takes a read, and returns the chunks to send for now, at most `window` ahead of it.
    pub fn note(&mut self, read: Range<u64>, window: usize) -> Range<usize> {
        // The kernel's own read-ahead arrives a little out of order.
        let slack = read.end - read.start;
        let follows = |stream: &Stream| read.start.abs_diff(stream.end) <= slack && read.end > stream.start;
        let mut stream = match self.0.iter().rposition(follows) {
            Some(position) => self.0.remove(position),
            None => Stream { start: read.start, end: read.end, reads: 0, asked: 0 },
        };
        (stream.end, stream.reads) = (stream.end.max(read.end), stream.reads.saturating_add(1));
        let mut wanted = 0..0;
        if stream.is_sequential() {
            self.absorb_those_reached(&mut stream, slack);
            let trust = if stream.start == 0 { TRUST_FROM_THE_START } else { 1 };
            let ahead = ((stream.end - stream.start).saturating_mul(trust) / CHUNK).clamp(1, window as u64);
            let next = stream.end.div_ceil(CHUNK) as usize;
            wanted = stream.asked.max(next)..next + ahead as usize;
            stream.asked = stream.asked.max(wanted.end);
        }
        if self.0.len() == MAX_STREAMS {
            self.0.remove(0);
        }
        self.0.push(stream);
        wanted
    }

    /// Threads that take a file's parts in turn read it in order between them.
    fn absorb_those_reached(&mut self, stream: &mut Stream, slack: u64) {
        let is_reached = |by: &Stream, next: &Stream| {
            next.is_sequential() && next.end > by.end && (by.start + 1..=by.end + slack).contains(&next.start)
        };
        while let Some(position) = self.0.iter().position(|next| is_reached(stream, next)) {
            let next = self.0.remove(position);
            (stream.end, stream.asked) = (next.end, stream.asked.max(next.asked));
        }
    }

    /// Whether a read that was noted belongs to a reader who goes through the file in order.
    pub fn is_sequential(&self, offset: u64) -> bool {
        self.0.iter().any(|stream| stream.is_sequential() && (stream.start..stream.end).contains(&offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 128 << 10;

    #[test]
    fn interleaved_readers_each_get_every_chunk_ahead_of_them_once() {
        let (mut streams, mut asked) = (Streams::default(), Vec::new());
        for step in 0..160 {
            for start in [100 * CHUNK, 300 * CHUNK] {
                asked.extend(streams.note(start + step * STEP..start + (step + 1) * STEP, 8));
            }
        }
        asked.sort_unstable();
        assert_eq!(asked, (101..128).chain(301..328).collect::<Vec<_>>());
    }

    #[test]
    fn threads_that_take_parts_in_turn_earn_the_whole_window() {
        let (mut streams, mut furthest) = (Streams::default(), 0);
        for step in 0..CHUNK / STEP {
            for start in (0..8).map(|thread| (100 + thread) * CHUNK) {
                furthest = furthest.max(streams.note(start + step * STEP..start + (step + 1) * STEP, 6).end);
            }
        }
        assert_eq!(furthest, 108 + 6);
    }

    #[test]
    fn random_reads_and_a_header_ask_for_nothing() {
        let mut streams = Streams::default();
        for offset in (0..1000).map(|step| step * 7919 % 1009 * CHUNK) {
            assert!(streams.note(offset..offset + 4096, 8).is_empty());
            assert!(streams.note(offset + 4096..offset + 8192, 8).is_empty());
            assert!(!streams.is_sequential(offset));
        }
    }
}
