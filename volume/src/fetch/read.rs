//! Answers the reads that the kernel does not pass through.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Call, Error, HandleId, Kernel, Result};

use super::verify::verify_after_changes;
use super::{Chunks, OpenFiles, Resolver, is_stale};
use crate::cache::{CHUNK, Verdict};
use crate::handles::{Handle, Inode, Reading};
use crate::source::{Actor, Freshness, ReadMode, Traffic, VERSION_LOST};

/// A read this large costs little more as a whole chunk, where that can be kept.
const WORTH_A_CHUNK: u64 = CHUNK / 16;

#[derive(Clone, Copy)]
pub struct Reads {
    resolver: &'static Resolver,
    open_files: OpenFiles,
    chunks: &'static Chunks,
    max_disk_reads: usize,
}

/// Each chunk that `range` touches, with its part of the range.
fn pieces(range: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
    let indices = range.start / CHUNK..range.end.div_ceil(CHUNK);
    indices.map(move |index| {
        (index as usize, range.start.max(index * CHUNK)..range.end.min((index + 1) * CHUNK))
    })
}

fn joined(mut pieces: Vec<Bytes>) -> Bytes {
    if pieces.len() > 1 { pieces.concat().into() } else { pieces.pop().unwrap_or_default() }
}

impl Reads {
    pub fn new(open_files: OpenFiles, chunks: &'static Chunks) -> Reads {
        Reads { resolver: open_files.0, open_files, chunks, max_disk_reads: Kernel::readers() }
    }

    /// The cache disk may hang, so it never gets all the threads that take requests.
    pub fn may_use_disk(self, call: &Call) -> Result<()> {
        if (self.resolver.cache.store.reads_in_flight() as usize) < self.max_disk_reads {
            Ok(())
        } else {
            call.may_wait()
        }
    }

    pub fn read(self, call: &Call, id: HandleId, range: Range<u64>) -> Result<Bytes> {
        let ((handle, inode), start) = (self.resolver.handles.get(id)?, Instant::now());
        let bytes = match inode
            .reading()
            .map(|reading| self.read_version(call, &handle.actor(), &reading, range.clone()))
        {
            Some(Err(error))
                if is_stale(&error) && self.follow_appends(&handle.actor(), &inode).is_some() =>
            {
                None
            }
            Some(read) => Some(read?),
            None => None,
        };
        let bytes = bytes.map_or_else(|| self.read_uncached(call, &handle, &inode, range.clone()), Ok)?;
        handle.note_read(range.start, bytes.len() as u64);
        call.can_wait.then(|| handle.note_wait(start));
        Ok(bytes)
    }

    /// Moves the inode's readers to the source if the file has only grown, as a log does. Returns its attributes if
    /// they read the source now.
    pub fn follow_appends(self, actor: &Actor, inode: &Inode) -> Option<Attr> {
        let source = self.open_files.inode_source(inode).ok()?;
        let verdict =
            inode.reading().map(|reading| verify_after_changes(self.resolver, actor, &reading, &source));
        if verdict != Some(Ok(Verdict::Appended)) && inode.reading().is_some() {
            return None;
        }
        let attr = self.resolver.stat_file(actor, &source, Freshness::AsShown).ok()?;
        if let Some(reading) = inode.reading() {
            self.resolver.handles.uncache(inode, true);
            self.open_files.mirror(actor, inode, reading.object.size..u64::MAX, &[]);
        }
        Some(attr)
    }

    fn read_uncached(self, call: &Call, handle: &Handle, inode: &Inode, range: Range<u64>) -> Result<Bytes> {
        call.may_wait()?;
        let file = self.open_files.handle_source(handle, inode)?;
        // Only what the file holds counts against a limit.
        let held = inode.state.lock().attr.size.clamp(range.start, range.end) - range.start;
        self.resolver.on_file(&handle.actor(), &file, Traffic::Read(held), |source, fd| {
            source.read(fd, range.clone(), ReadMode::Whole)
        })
    }

    fn read_version(
        self,
        call: &Call,
        actor: &Actor,
        reading: &Arc<Reading>,
        range: Range<u64>,
    ) -> Result<Bytes> {
        let (object, memory) = (&reading.object, &self.resolver.cache.memory);
        let range = range.start..range.end.min(object.size);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        if !call.can_wait && !object.is_small() {
            let room = if object.is_kept() { usize::MAX } else { (memory.limit / 2 / CHUNK).max(1) as usize };
            let ahead = reading.streams.lock().note(range.clone(), self.chunks.slots.min(room));
            self.chunks.read_ahead(actor, reading, ahead);
        }
        if object.disk_copy().is_some() {
            self.may_use_disk(call)?;
        }
        let local = pieces(range.clone()).map(|(index, piece)| self.chunks.local(reading, index, piece));
        let bytes = match local.collect() {
            Some(pieces) => joined(pieces),
            None => call.may_wait().and_then(|()| self.read_from_source(actor, reading, range.clone()))?,
        };
        if !object.is_kept() {
            (range.start / CHUNK..range.end / CHUNK)
                .for_each(|index| memory.mark_read(object.key, index * CHUNK));
        }
        Ok(bytes)
    }

    fn read_from_source(self, actor: &Actor, reading: &Arc<Reading>, range: Range<u64>) -> Result<Bytes> {
        let (chunks, object) = (self.chunks, &reading.object);
        let touched = (range.start / CHUNK) as usize..range.end.div_ceil(CHUNK) as usize;
        let is_held = self.resolver.cache.holds(reading.origin.file, object);
        let wants_chunks = object.is_small()
            || (is_held && range.end - range.start >= WORTH_A_CHUNK)
            // Only whole chunks are shared, and a reader that starts at the beginning usually goes on.
            || (range.start == 0 && chunks.shared.cache.is_some())
            || chunks.is_in_flight(object, touched.start)
            || reading.streams.lock().is_sequential(range.start);
        if !wants_chunks {
            match chunks.fetch_range(actor, reading, range.clone(), None) {
                // The shared cache may still have the whole chunks.
                Err(Error::Os(VERSION_LOST)) => {}
                Ok(bytes) if is_held && chunks.is_idle() => {
                    chunks.read_ahead(&actor.ahead(), reading, touched);
                    return Ok(bytes);
                }
                fetched => return fetched,
            }
        }
        chunks.read_ahead(actor, reading, touched.start + 1..touched.end);
        let piece = |(index, piece): (usize, Range<u64>)| {
            let start = index as u64 * CHUNK;
            let cut = (piece.start - start) as usize..(piece.end - start) as usize;
            chunks
                .local(reading, index, piece)
                .map_or_else(|| Ok(chunks.chunk(actor, reading, index)?.slice(cut)), Ok)
        };
        pieces(range).map(piece).collect::<Result<_>>().map(joined)
    }
}
