//! Gets a range of one version of a file from the first tier that has it: RAM, the disk, a fetch in flight, the shared
//! cache, or the source.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use foreread_fuse_shim::{Errno, Error, Result};
use foreread_predictor::Extent;
use foreread_proto::trace::Record;

use super::flights::Flights;
use super::keeper::{Arrival, Destination, Keeper};
use super::rows::Rows;
use crate::clock::Clock;
use crate::events::Events;
use crate::source::{Actor, Client, ONE_REQUEST, PAGE, ReadMode, SourceFile, VERSION_LOST};
use crate::store::{CHUNK, Content, Slot, Store, chunk_range};

pub struct Ranges {
    client: Arc<Client>,
    store: Arc<Store>,
    rows: Arc<Rows>,
    keeper: Arc<Keeper>,
    events: Arc<Events>,
    clock: Clock,
    flights: Flights,
}

/// Who fetches what, and how.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub actor: &'a Actor,
    pub content: &'a Arc<Content>,
    /// It is called only if the source must be read.
    pub source: &'a dyn Fn() -> Result<Arc<SourceFile>>,
    pub mode: ReadMode,
    pub span: Span,
    pub destination: Destination,
}

/// How much is fetched around the bytes that are missing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Span {
    Pages,
    RestOfChunk,
    /// As nodes share it. That is all of a small file.
    Chunk,
}

impl Span {
    fn around(self, wanted: &Range<u64>, size: u64) -> Range<u64> {
        let chunk = chunk_range(size, wanted.start / CHUNK);
        let page_start = wanted.start - wanted.start % PAGE;
        match self {
            Span::Pages => page_start..wanted.end.next_multiple_of(PAGE).min(size),
            Span::RestOfChunk => page_start..chunk.end,
            Span::Chunk => chunk,
        }
    }
}

/// Puts together the bytes of `range`, of whose start `piece` gives some each time.
fn gather<E>(
    range: Range<u64>,
    mut piece: impl FnMut(Range<u64>) -> std::result::Result<Bytes, E>,
) -> std::result::Result<Bytes, E> {
    let len = (range.end - range.start) as usize;
    let first = piece(range.clone())?;
    if first.len() == len {
        return Ok(first);
    }
    let mut bytes = Vec::with_capacity(len);
    bytes.extend_from_slice(&first);
    while bytes.len() < len {
        bytes.extend_from_slice(&piece(range.start + bytes.len() as u64..range.end)?);
    }
    Ok(bytes.into())
}

impl Ranges {
    pub fn new(
        client: Arc<Client>,
        store: Arc<Store>,
        rows: Arc<Rows>,
        keeper: Arc<Keeper>,
        events: Arc<Events>,
        clock: Clock,
    ) -> Ranges {
        Ranges { client, store, rows, keeper, events, clock, flights: Flights::default() }
    }

    pub fn is_fetching(&self, content: &Content) -> bool {
        self.flights.any_of(content.key)
    }

    pub fn abandon_flights(&self) {
        self.flights.abandon();
    }

    fn held(&self, content: &Content, wanted: Range<u64>) -> Option<Bytes> {
        let bytes = content.read(wanted);
        if bytes.is_none() && content.disk.is_lost() {
            self.store.discard(content);
        }
        bytes
    }

    /// The bytes of a range within the file, if RAM and the disk have them all.
    pub fn read_held(&self, content: &Content, range: Range<u64>) -> Option<Bytes> {
        gather(range, |wanted| self.held(content, wanted).ok_or(())).ok()
    }

    /// The bytes of a range within the file. If it turns out to have another length, the content is outdated.
    pub fn read(&self, transfer: Transfer, range: Range<u64>) -> Result<Bytes> {
        gather(range, |wanted| self.piece(transfer, wanted))
    }

    /// Fetches what the content lacks of a range of at most a chunk. Returns how many bytes that was.
    pub fn fill(&self, transfer: Transfer, range: Range<u64>) -> Result<u64> {
        let gaps = transfer.content.gaps(range);
        let (Some(first), Some(last)) = (gaps.first(), gaps.last()) else { return Ok(0) };
        // One read across several gaps costs less than a round trip for each.
        let mut at = first.start;
        while at < last.end {
            at += self.piece(transfer, at..last.end)?.len() as u64;
        }
        Ok(last.end - first.start)
    }

    /// Some of the start of `wanted`.
    fn piece(&self, transfer: Transfer, wanted: Range<u64>) -> Result<Bytes> {
        let content = transfer.content;
        let fetching = loop {
            if let Some(bytes) = self.held(content, wanted.clone()) {
                return Ok(bytes);
            }
            match self.flights.begin(content.key, wanted.start, transfer.span.around(&wanted, content.size)) {
                Ok(fetching) => break fetching,
                Err(flight) => match flight.await_bytes(&wanted) {
                    Some(bytes) => return Ok(bytes),
                    None => continue,
                },
            }
        };
        // A flight may have landed just before this one began.
        if let Some(bytes) = self.held(content, wanted.clone()) {
            return Ok(bytes);
        }
        let arrival = match self.fetch(transfer, fetching.range()) {
            // The shared cache may still have the whole chunk.
            Err(Error::Os(VERSION_LOST)) if transfer.span != Span::Chunk && self.store.shared().is_some() => {
                drop(fetching);
                return self.piece(Transfer { span: Span::Chunk, ..transfer }, wanted);
            }
            arrival => arrival?,
        };
        let bytes = fetching.finish(&arrival.bytes, &wanted);
        self.keeper.keep(arrival);
        Ok(bytes)
    }

    fn fetch(&self, transfer: Transfer, range: Range<u64>) -> Result<Arrival> {
        let Transfer { actor, content, destination, .. } = transfer;
        let slot = self.slot(transfer, range.clone());
        if let Some(bytes) = slot.as_ref().and_then(Slot::get) {
            return Ok(Arrival::stage(actor, content, range.start, bytes, destination));
        }
        let source = (transfer.source)()?;
        let start = Instant::now();
        // One plain read brings all of so short a file, and nothing lies beyond it.
        let is_one_request = transfer.mode == ReadMode::Exact && content.size <= ONE_REQUEST;
        let mode = if is_one_request { ReadMode::Natural } else { transfer.mode };
        let bytes = self.client.read(actor, &source, range.clone(), mode)?;
        if bytes.len() as u64 != range.end - range.start {
            self.keeper.note_moved_on(content);
            return Err(Error::because(Errno::STALE, "the file's length has changed since it was opened"));
        }
        content.note_read_on_source(self.clock.tick());
        self.events.trace(Record::FetchedRange {
            extent: Extent::new(content.file, range.clone()),
            took: start.elapsed(),
        });
        Ok(Arrival::stage(actor, content, range.start, bytes, destination).unconfirmed(source, slot))
    }

    /// Only ranges that another node would cut alike are shared: whole chunks, and the plan's records.
    fn slot(&self, transfer: Transfer, range: Range<u64>) -> Option<Slot> {
        self.store.shared()?;
        let content = transfer.content;
        let is_chunk = range == chunk_range(content.size, range.start / CHUNK);
        if !is_chunk && !matches!(transfer.destination, Destination::Planned { .. }) {
            return None;
        }
        let (path, version) = self.rows.source_name(content)?;
        self.store.slot(path, version, range)
    }
}
