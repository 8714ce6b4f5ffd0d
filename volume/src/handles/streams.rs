//! Tells reads in order from random ones, for each of the places where a handle is reading.

use std::ops::Range;

use smallvec::SmallVec;

use crate::store::CHUNK;

/// Loaders map a model and copy its tensors from as many threads.
const MAX_STREAMS: usize = 32;
/// Formats such as HDF5 and Parquet take a record in a few adjacent reads, and then jump.
const READS_TO_BE_SURE: u32 = 4;
/// Below this, the source's own read-ahead does as well.
const BYTES_TO_BE_SURE: u64 = CHUNK / 4;
/// A reader that begins at the start is likely to go on to the end, so its window opens this much faster.
const TRUST_FROM_THE_START: u64 = 8;
/// Where reading ahead has not paid, the window is this much smaller than what the reader has taken in order.
const DISTRUST: u64 = 4;

/// What has been fetched beyond what a reader had asked for, and how much of that it came to use.
#[derive(Clone, Copy, Default, Debug, PartialEq, Eq)]
pub struct Payoff {
    pub fetched: u64,
    pub used: u64,
}

/// How boldly to read ahead.
#[derive(Clone, Copy)]
pub struct Terms {
    pub size: u64,
    /// In chunks.
    pub max_window: u64,
    pub has_paid: bool,
    /// The whole first chunk is fetched for a read at the start.
    pub takes_first_chunk: bool,
}

#[derive(Clone)]
struct Stream {
    start: u64,
    end: u64,
    reads: u32,
    /// What has been sent for ahead of the reader.
    ahead: Option<Range<u64>>,
}

/// The latest to be used comes last.
#[derive(Default)]
pub struct Streams {
    streams: SmallVec<[Stream; 1]>,
    /// Of the streams that have ended.
    ended: Payoff,
}

impl Payoff {
    pub fn add(&mut self, other: Payoff) {
        self.fetched += other.fetched;
        self.used += other.used;
    }
}

impl Stream {
    /// How many chunks to have in hand beyond the one that is being read. `None` if not even the rest of that.
    fn window(&self, terms: Terms) -> Option<u64> {
        let taken = self.end - self.start;
        let is_sure = taken >= BYTES_TO_BE_SURE && (self.start == 0 || self.reads >= READS_TO_BE_SURE);
        let chunks = match terms.has_paid {
            _ if !is_sure => 0,
            true if self.start == 0 => taken.saturating_mul(TRUST_FROM_THE_START) / CHUNK,
            true => taken.div_ceil(CHUNK),
            false => taken / DISTRUST / CHUNK,
        };
        let speculates = chunks > 0 || (self.start == 0 && terms.takes_first_chunk);
        speculates.then_some(chunks.min(terms.max_window))
    }

    fn payoff(&self) -> Payoff {
        let Some(ahead) = &self.ahead else { return Payoff::default() };
        Payoff {
            fetched: ahead.end - ahead.start,
            used: self.end.clamp(ahead.start, ahead.end) - ahead.start,
        }
    }
}

impl Streams {
    /// Takes a read within the file, and returns the chunks to send for now.
    pub fn note(&mut self, read: Range<u64>, terms: Terms) -> Range<u64> {
        // The kernel's own read-ahead arrives a little out of order.
        let slack = read.end - read.start;
        let follows = |stream: &Stream| read.start.abs_diff(stream.end) <= slack && read.end > stream.start;
        let mut stream = match self.streams.iter().rposition(follows) {
            Some(position) => self.streams.remove(position),
            None => Stream { start: read.start, end: read.end, reads: 0, ahead: None },
        };
        stream.end = stream.end.max(read.end);
        stream.reads = stream.reads.saturating_add(1);
        let mut wanted = 0..0;
        if stream.window(terms).is_some() {
            stream.ahead.get_or_insert(stream.end..stream.end);
            self.absorb_those_reached(&mut stream, slack);
        }
        if let Some(window) = stream.window(terms)
            && let Some(ahead) = &mut stream.ahead
        {
            let until = terms.size.min((stream.end.div_ceil(CHUNK) + window) * CHUNK);
            let sent = if ahead.is_empty() { 0 } else { ahead.end.div_ceil(CHUNK) };
            wanted = sent.max(read.start / CHUNK + 1)..until.div_ceil(CHUNK);
            ahead.end = ahead.end.max(until);
        }
        if self.streams.len() == MAX_STREAMS {
            self.ended.add(self.streams.remove(0).payoff());
        }
        self.streams.push(stream);
        wanted
    }

    /// Threads that take a file's parts in turn read it in order between them.
    fn absorb_those_reached(&mut self, stream: &mut Stream, slack: u64) {
        let is_reached = |by: &Stream, next: &Stream| {
            next.ahead.is_some() && next.end > by.end && (by.start + 1..=by.end + slack).contains(&next.start)
        };
        while let Some(position) = self.streams.iter().position(|next| is_reached(stream, next)) {
            let next = self.streams.remove(position);
            stream.end = next.end;
            if let Some((ahead, theirs)) = stream.ahead.as_mut().zip(next.ahead) {
                ahead.end = ahead.end.max(theirs.end);
            }
        }
    }

    /// Whether a read that was noted belongs to a reader for whom more is fetched than it asks.
    pub fn is_read_ahead(&self, offset: u64) -> bool {
        self.streams
            .iter()
            .any(|stream| stream.ahead.is_some() && (stream.start..stream.end).contains(&offset))
    }

    /// Of the streams that have ended since the last call. With `closing`, they all have.
    pub fn take_payoff(&mut self, closing: bool) -> Payoff {
        if closing {
            self.streams.drain(..).for_each(|stream| self.ended.add(stream.payoff()));
        }
        std::mem::take(&mut self.ended)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 128 << 10;
    const BOLD: Terms = Terms { size: 2000 * CHUNK, max_window: 8, has_paid: true, takes_first_chunk: false };

    #[test]
    fn interleaved_readers_each_get_every_chunk_ahead_of_them_once() {
        let (mut streams, mut asked) = (Streams::default(), Vec::new());
        for step in 0..160 {
            for start in [100 * CHUNK, 300 * CHUNK] {
                asked.extend(streams.note(start + step * STEP..start + (step + 1) * STEP, BOLD));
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
                let read = start + step * STEP..start + (step + 1) * STEP;
                furthest = furthest.max(streams.note(read, Terms { max_window: 6, ..BOLD }).end);
            }
        }
        assert_eq!(furthest, 108 + 6);
    }

    #[test]
    fn random_reads_and_a_header_ask_for_nothing() {
        let mut streams = Streams::default();
        for offset in (0..1000).map(|step| step * 7919 % 1009 * CHUNK) {
            assert!(streams.note(offset..offset + 4096, BOLD).is_empty());
            assert!(streams.note(offset + 4096..offset + 8192, BOLD).is_empty());
            assert!(!streams.is_read_ahead(offset));
        }
        assert_eq!(streams.take_payoff(true), Payoff::default());
    }

    #[test]
    fn where_reading_ahead_has_not_paid_a_reader_that_stops_wastes_at_most_half_of_what_it_took() {
        for steps in 1..200 {
            let mut streams = Streams::default();
            for step in 0..steps {
                streams
                    .note(step * STEP..(step + 1) * STEP, Terms { has_paid: false, max_window: 128, ..BOLD });
            }
            let Payoff { fetched, used } = streams.take_payoff(true);
            assert!(
                fetched - used <= steps * STEP / 2,
                "{fetched} fetched and {used} used after {steps} reads"
            );
        }
    }
}
