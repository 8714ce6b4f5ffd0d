//! Answers the reads that the kernel does not pass through.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use foreread_fuse_shim::{Call, HandleId, Result};

use super::Reading;
use super::chunks::Check;
use crate::volume::Volume;
use crate::volume::cache::{CHUNK, chunk_range};
use crate::volume::handles::Handle;
use crate::volume::requests::is_stale;
use crate::volume::source::{Actor, Lane, Traffic, ask_for, read_at};

/// A read this large costs little more as a whole chunk, where that can be kept.
const WORTH_A_CHUNK: u64 = CHUNK / 16;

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

impl Volume {
    pub(in crate::volume) fn read_handle(
        &self,
        call: &Call,
        id: HandleId,
        offset: u64,
        len: u64,
    ) -> Result<Bytes> {
        let (handle, reading) =
            self.state().handles.get(id).map(|(handle, inode)| (handle.clone(), inode.reading.clone()))?;
        let (actor, start) = (Actor { user: handle.user.clone(), lane: Lane::Demand }, Instant::now());
        let has_writer = || {
            self.state().handles.get(id).is_ok_and(|(_, inode)| inode.writers > 0 || inode.reading.is_none())
        };
        let bytes = match reading.map(|reading| self.read_version(call, &actor, &reading, offset, len)) {
            // The change came through this inode, so the handle is to see it.
            Some(Err(error)) if is_stale(&error) && has_writer() => {
                self.read_live(call, &actor, &handle, offset, len)
            }
            Some(read) => read,
            None => self.read_live(call, &actor, &handle, offset, len),
        }?;
        handle.progress.note(offset, bytes.len() as u64);
        if call.can_wait {
            handle.waited.add_time(start.elapsed());
        }
        Ok(bytes)
    }

    fn read_live(&self, call: &Call, actor: &Actor, handle: &Handle, offset: u64, len: u64) -> Result<Bytes> {
        call.may_wait()?;
        let source = self.live_source(handle)?;
        // Only what the file holds counts against a limit.
        let size = self.state().handles.get(handle.id)?.1.attr.size;
        let bytes = self.source.on_file(
            actor,
            &source,
            Traffic::Read(len.min(size.saturating_sub(offset))),
            |fd| {
                ask_for(fd, offset, len);
                read_at(fd, offset, len as usize)
            },
        )?;
        Ok(bytes.into())
    }

    fn read_version(
        &self,
        call: &Call,
        actor: &Actor,
        reading: &Arc<Reading>,
        offset: u64,
        len: u64,
    ) -> Result<Bytes> {
        let object = &reading.object;
        let range = offset..offset.saturating_add(len).min(object.version.size);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        if !call.can_wait && !object.is_small() {
            let room =
                if object.is_kept() { usize::MAX } else { (self.memory.limit / 2 / CHUNK).max(1) as usize };
            let ahead = reading.streams.lock().note(range.clone(), self.transfers.slots.min(room));
            self.read_ahead(actor, reading, ahead);
        }
        let local: Option<Vec<Bytes>> =
            pieces(range.clone()).map(|(index, piece)| self.local(reading, index, piece)).collect();
        let bytes = match local {
            Some(pieces) => joined(pieces),
            None => call.may_wait().and_then(|()| self.read_from_source(actor, reading, range.clone()))?,
        };
        if !object.is_kept() {
            let passed = range.start / CHUNK..range.end / CHUNK;
            passed.for_each(|index| self.memory.mark_read(object.key, index * CHUNK));
        }
        Ok(bytes)
    }

    fn read_from_source(&self, actor: &Actor, reading: &Arc<Reading>, range: Range<u64>) -> Result<Bytes> {
        let (object, first) = (&reading.object, (range.start / CHUNK) as usize);
        let touched = first..range.end.div_ceil(CHUNK) as usize;
        let is_held = self.state().holds(reading.file, object);
        let wants_chunks = object.is_small()
            || (is_held && range.end - range.start >= WORTH_A_CHUNK)
            || self.transfers.chunks.contains((object.key, first))
            || reading.streams.lock().is_sequential(range.start);
        if !wants_chunks {
            let bytes = self.fetch_range(actor, reading, range, Check::WithRead)?;
            if is_held && self.transfers.readahead_queued.load(Relaxed) == 0 {
                self.read_ahead(&Actor { lane: Lane::Ahead, ..actor.clone() }, reading, touched);
            }
            return Ok(bytes);
        }
        self.read_ahead(actor, reading, first + 1..touched.end);
        let piece = |(index, piece): (usize, Range<u64>)| {
            let start = chunk_range(object.version.size, index).start;
            let cut = (piece.start - start) as usize..(piece.end - start) as usize;
            self.local(reading, index, piece)
                .map_or_else(|| Ok(self.chunk(actor, reading, index)?.slice(cut)), Ok)
        };
        pieces(range).map(piece).collect::<Result<_>>().map(joined)
    }
}
