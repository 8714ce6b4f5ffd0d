//! Answers the reads that the kernel does not pass through.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foreread_fuse_shim::{Call, Errno, HandleId, ReadRequest, Result, SeekFrom};
use foreread_predictor::{Event, Extent};

use crate::coherence::Coherence;
use crate::events::{Events, Purpose};
use crate::fetch::{Destination, Ranges, ReadAhead, Span, Transfer};
use crate::handles::{Descriptors, Handle, Handles};
use crate::locator::is_stale;
use crate::namespace::Namespace;
use crate::parts::Parts;
use crate::source::{Client, Freshness, ReadMode};
use crate::store::{Content, Store};

/// A reader who goes through a cached file has its version checked this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Reads {
    names: Arc<Namespace>,
    client: Arc<Client>,
    store: Arc<Store>,
    ranges: Arc<Ranges>,
    read_ahead: Arc<ReadAhead>,
    handles: Arc<Handles>,
    descriptors: Arc<Descriptors>,
    coherence: Arc<Coherence>,
    events: Arc<Events>,
}

impl Reads {
    pub fn new(parts: &Parts, read_ahead: Arc<ReadAhead>) -> Reads {
        Reads {
            names: parts.names.clone(),
            client: parts.client.clone(),
            store: parts.store.clone(),
            ranges: parts.ranges.clone(),
            read_ahead,
            handles: parts.handles.clone(),
            descriptors: parts.descriptors.clone(),
            coherence: parts.coherence.clone(),
            events: parts.events.clone(),
        }
    }

    pub fn read(&self, call: &Call, request: &ReadRequest) -> Result<Bytes> {
        let (handle, start) = (self.handles.get(request.handle)?, Instant::now());
        if request.fills_pages {
            handle.inode.mark_mapped();
        }
        let cached = match handle.inode.content() {
            Some(content) => self.read_content(call, &handle, content, request)?,
            None => None,
        };
        let bytes = cached.map_or_else(|| self.read_source(call, &handle, request.range.clone()), Ok)?;
        handle.note_read(request.range.start..request.range.start + bytes.len() as u64);
        if call.can_wait {
            handle.note_wait(start.elapsed());
        }
        Ok(bytes)
    }

    fn read_source(&self, call: &Call, handle: &Handle, range: Range<u64>) -> Result<Bytes> {
        call.may_wait()?;
        let file = self.descriptors.of(handle)?;
        self.client.read_of_size(&handle.actor(), &file, handle.inode.attr().size, range, ReadMode::Natural)
    }

    /// `None` if the source has moved on from the content's version.
    fn read_content(
        &self,
        call: &Call,
        handle: &Arc<Handle>,
        content: Arc<Content>,
        request: &ReadRequest,
    ) -> Result<Option<Bytes>> {
        let range = request.range.start..request.range.end.min(content.size).max(request.range.start);
        if request.fills_pages {
            content.mark_mapped();
        }
        // A request that has to wait comes here twice, and is counted the first time.
        if !call.can_wait && !range.is_empty() {
            let (descriptors, reader) = (self.descriptors.clone(), handle.clone());
            self.read_ahead.note_read(&handle.actor(), &content, &handle.streams, range.clone(), move || {
                descriptors.of(&reader)
            });
        }
        if self.is_check_due(handle, &content, &range) {
            call.may_wait()?;
            self.coherence.revalidate(&handle.actor(), &handle.inode, Freshness::AsShown);
        }
        if content.is_outdated() {
            return Ok(None);
        }
        if range.is_empty() {
            return Ok(Some(Bytes::new()));
        }
        if content.disk.bytes() > 0 {
            self.store.directory().may_read(call)?;
        }
        if let Some(bytes) = self.ranges.read_held(&content, range.clone()) {
            return Ok(Some(bytes));
        }
        call.may_wait()?;
        let content = self.renewed(handle, content);
        match self.read_missing(handle, &content, range, request.fills_pages) {
            Err(error) if is_stale(&error) && content.is_outdated() => Ok(None),
            read => read.map(Some),
        }
    }

    /// Whether the source must be asked before the content answers. A miss is a question to the source already.
    fn is_check_due(&self, handle: &Handle, content: &Content, range: &Range<u64>) -> bool {
        let is_polling = || {
            handle.has_been_at(range.start)
                && (content.is_small() || range.is_empty() || !self.is_at_rest(content))
        };
        let is_miss = || !range.is_empty() && content.gaps(range.clone()).first() == Some(range);
        // What a miss has brought may be the start of a longer version.
        let is_end_in_doubt = || range.is_empty() && handle.usage().has_missed;
        (handle.inode.shown_ago() > CHECK_INTERVAL || is_polling() || is_end_in_doubt())
            && !self.coherence.is_trusted(&handle.inode)
            && !is_miss()
    }

    fn is_at_rest(&self, content: &Content) -> bool {
        let (version, names) = (content.version(), self.names.read());
        names.parent(content.file).is_some_and(|dir| names.is_at_rest(dir, version))
    }

    /// A large file may be open for all of a job, so after an eviction it gets new content, which can grow again.
    fn renewed(&self, handle: &Handle, content: Arc<Content>) -> Arc<Content> {
        let inode = &handle.inode;
        if content.is_small() || self.store.holds(&content) || self.names.read().resolve(inode.ino).is_err() {
            return content;
        }
        let Some(new) = self.store.obtain(inode.file, content.version(), Purpose::Read) else {
            return content;
        };
        if content.is_mapped() {
            new.mark_mapped();
        }
        self.handles.set_content(inode, Some(new.clone()), || !content.is_outdated());
        new
    }

    fn read_missing(
        &self,
        handle: &Handle,
        content: &Arc<Content>,
        range: Range<u64>,
        fills_pages: bool,
    ) -> Result<Bytes> {
        let (span, start) = (self.read_ahead.span_for(content, &handle.streams, range.start), Instant::now());
        // Where the read is already wider than the program's own, the source's read-ahead must not widen it again.
        let mode = if span == Span::Pages && !fills_pages { ReadMode::Natural } else { ReadMode::Exact };
        let source = || self.descriptors.of(handle);
        let transfer = Transfer {
            actor: &handle.actor(),
            content,
            source: &source,
            mode,
            span,
            destination: Destination::AfterReply,
        };
        handle.note_miss();
        let bytes = self.ranges.read(transfer, range.clone())?;
        if let Some(reader) = handle.reader.filter(|_| !content.is_small()) {
            self.events.tell(Event::Missed {
                extent: Extent::new(content.file, range),
                reader,
                waited: start.elapsed(),
            });
        }
        Ok(bytes)
    }

    pub fn seek(&self, call: &Call, id: HandleId, to: SeekFrom) -> Result<u64> {
        let handle = self.handles.get(id)?;
        let is_frozen = self.names.read().is_fixed(handle.inode.file);
        let size = handle.inode.attr().size;
        match to {
            // The source may no longer have a frozen file, and a file may always be said to have no holes.
            SeekFrom::Data(offset) if is_frozen && offset < size => Ok(offset),
            SeekFrom::Hole(offset) if is_frozen && offset < size => Ok(size),
            _ if is_frozen => Err(Errno::NXIO.into()),
            _ => {
                call.may_wait()?;
                let file = self.descriptors.of(&handle)?;
                self.client.ask(&handle.actor(), &file, |_| rustix::fs::seek(&file.fd, to))
            }
        }
    }
}
