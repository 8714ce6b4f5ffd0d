//! Fetches parts of a file. The server is asked with each part whether the file is still the same version.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use bytes::Bytes;
use foreread_fuse_shim::{Errno, Result};
use rustix::fs::{Advice, OFlags};

use super::Reading;
use crate::volume::Volume;
use crate::volume::cache::{chunk_count, chunk_range};
use crate::volume::requests::is_stale;
use crate::volume::source::{Actor, SourceFile, Traffic, ask_for, drop_pages, read_at};

/// How many chunks may wait for each slot before read-ahead is left out.
const QUEUED_PER_SLOT: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    AfterRead,
    /// For a reader that must not wait a second round trip. The question follows the read's requests, and is
    /// repeated if they are held up.
    WithRead,
}

impl Volume {
    pub(super) fn source_of(&self, actor: &Actor, reading: &Reading) -> Result<Arc<SourceFile>> {
        let descriptors = &self.transfers.descriptors;
        if let Some(source) = reading.kept_source.get().cloned().or_else(|| descriptors.source(reading.key)) {
            return Ok(source);
        }
        let (source, attr, asked) = self.open_source(actor, reading.file, OFlags::RDONLY)?;
        if !reading.is_version(&attr) {
            self.state().record(reading.file, &attr, &asked)?;
            return Err(Errno::STALE.into());
        }
        descriptors.keep_source(reading.key, source.clone());
        Ok(source)
    }

    /// ESTALE if the source no longer has this version.
    pub(super) fn fetch_range(
        &self,
        actor: &Actor,
        reading: &Reading,
        range: Range<u64>,
        check: Check,
    ) -> Result<Bytes> {
        let (source, len) = (self.source_of(actor, reading)?, range.end - range.start);
        let answer = self.source.on_file(actor, &source, Traffic::Read(len), |fd| {
            // The source's own read-ahead would fetch what is fetched here anyway, or is never wanted.
            let _ = rustix::fs::fadvise(fd, 0, None, Advice::Random);
            let start = Instant::now();
            ask_for(fd, range.start, len);
            let was_unchanged = check == Check::WithRead && self.is_unchanged(reading, fd)?;
            let round_trip = start.elapsed();
            let bytes = read_at(fd, range.start, len as usize)?;
            let took = start.elapsed();
            let is_good = ((was_unchanged && took < 2 * round_trip) || self.is_unchanged(reading, fd)?)
                && bytes.len() as u64 == len;
            if check == Check::AfterRead {
                drop_pages(fd, range.start, len);
            }
            Ok(is_good.then_some((bytes, took)))
        });
        let error = match answer {
            Ok(Some((bytes, took))) => {
                self.note_fetched(actor, reading.file, len, took);
                return Ok(bytes.into());
            }
            Ok(None) | Err(Errno::NOENT) => Errno::STALE.into(),
            Err(errno) => errno.into(),
        };
        // The descriptor may belong to a mount that has been replaced.
        self.transfers.descriptors.forget(reading.key);
        if is_stale(&error) {
            let mut state = self.state();
            state.discard_object(reading.file, &reading.object);
            state.doubt(reading.file);
        }
        Err(error)
    }

    /// A range within one chunk, if it is at hand.
    pub(super) fn local(&self, reading: &Reading, index: usize, range: Range<u64>) -> Option<Bytes> {
        let object = &reading.object;
        let start = chunk_range(object.version.size, index).start;
        let cut = |chunk: Bytes| chunk.slice((range.start - start) as usize..(range.end - start) as usize);
        if let Some(copy) = object.disk_copy().filter(|copy| copy.has(index)) {
            let file = self.transfers.descriptors.copy(reading.key, || copy.open());
            match file
                .and_then(|file| copy.read(&file, index, range.start, (range.end - range.start) as usize))
            {
                Some(bytes) => return Some(bytes),
                None if copy.is_lost() => self.state().discard_object(reading.file, object),
                None => {}
            }
        }
        object.in_memory(index).or_else(|| self.memory.passing(object.key, start)).map(cut)
    }

    /// A whole chunk, from a fetch in flight or a new one.
    pub(in crate::volume) fn chunk(&self, actor: &Actor, reading: &Reading, index: usize) -> Result<Bytes> {
        let range = chunk_range(reading.object.version.size, index);
        let lead = match self.transfers.chunks.begin((reading.object.key, index)) {
            Ok(lead) => Some(lead),
            Err(flight) => match flight.wait() {
                Some(bytes) => return Ok(bytes),
                None => None,
            },
        };
        if let Some(bytes) = self.local(reading, index, range.clone()) {
            return Ok(bytes);
        }
        let bytes = self.fetch_range(actor, reading, range, Check::AfterRead)?;
        self.keep_chunk(reading.file, &reading.object, index, &bytes);
        lead.into_iter().for_each(|lead| lead.finish(bytes.clone()));
        Ok(bytes)
    }

    fn lacks(&self, reading: &Reading, index: usize) -> bool {
        let object = &reading.object;
        !object.has(index)
            && self.memory.passing(object.key, chunk_range(object.version.size, index).start).is_none()
    }

    /// Sends for chunks that a reader is about to need. Those not begun by its close are left out.
    pub(super) fn read_ahead(&self, actor: &Actor, reading: &Arc<Reading>, chunks: Range<usize>) {
        let (queued, count) = (&self.transfers.readahead_queued, chunk_count(reading.object.version.size));
        for index in chunks.take_while(|&index| index < count).filter(|&index| self.lacks(reading, index)) {
            if queued.load(Relaxed) >= QUEUED_PER_SLOT * self.transfers.slots {
                return;
            }
            queued.fetch_add(1, Relaxed);
            let (actor, reading) = (actor.clone(), Arc::downgrade(reading));
            self.defer(&self.transfers.readahead, move |volume| {
                volume.transfers.readahead_queued.fetch_sub(1, Relaxed);
                let is_wanted = |reading: &Arc<Reading>| {
                    volume.lacks(reading, index)
                        && !volume.transfers.chunks.contains((reading.object.key, index))
                };
                reading
                    .upgrade()
                    .filter(is_wanted)
                    .inspect(|reading| drop(volume.chunk(&actor, reading, index)));
            });
        }
    }

    /// Fetches what the object lacks, for as long as it is held and `goes_on`. Returns the bytes fetched.
    /// Files share the slots in the order that they ask, so the one that is needed first comes first.
    pub(in crate::volume) fn fill(
        &self,
        actor: &Actor,
        reading: &Arc<Reading>,
        goes_on: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<u64> {
        let _turn = self.transfers.fills.take_turn(reading.object.key);
        let count = chunk_count(reading.object.version.size);
        let shared = Arc::new((AtomicUsize::new(0), AtomicU64::new(0), goes_on));
        let (ended, endings) = std::sync::mpsc::sync_channel(self.transfers.slots);
        for _ in 0..count.min(self.transfers.slots) {
            let (actor, reading, shared, ended) =
                (actor.clone(), reading.clone(), shared.clone(), ended.clone());
            self.defer(&self.transfers.filling, move |volume| {
                let (next, fetched, goes_on) = &*shared;
                let indices =
                    std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < count);
                let lacking = indices.filter(|&index| !reading.object.has(index));
                let mut wanted =
                    lacking.take_while(|_| goes_on() && volume.state().holds(reading.file, &reading.object));
                let result = wanted.try_for_each(|index| {
                    volume
                        .chunk(&actor, &reading, index)
                        .map(|bytes| _ = fetched.fetch_add(bytes.len() as u64, Relaxed))
                });
                let _ = ended.send(result.inspect_err(|_| next.store(count, Relaxed)));
            });
        }
        drop(ended);
        endings.iter().fold(Ok(()), Result::and).map(|()| shared.1.load(Relaxed))
    }
}
