//! Fetches parts of a file. After each, the server is asked whether the file is still the same version.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use bytes::Bytes;
use foreread_fuse_shim::{Errno, Error, Pool, Result};
use foreread_proto::trace::Record;

use super::verify::verify_after_changes;
use super::{OpenFiles, Resolver, Shared, WriteBehind};
use crate::cache::{CHUNK, Object, Verdict, chunk_count, chunk_range};
use crate::handles::{Inode, Origin, Reading, SourceFile, descriptor_share};
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Freshness, Lane, ReadMode, Traffic};
use crate::version::Version;

/// Chunks in flight ahead of readers. 32 fill a 10 Gb/s link that is 12 ms away.
const READAHEAD_SLOTS: (u64, u64) = (32, 128);
/// How many chunks may wait for each slot before read-ahead is left out.
const QUEUED_PER_SLOT: usize = 4;
/// A file whose stamps move under this many reads in a row counts as changed.
const ATTEMPTS: usize = 8;

pub struct Chunks {
    resolver: &'static Resolver,
    open_files: OpenFiles,
    pub(super) shared: Shared,
    write_behind: &'static WriteBehind,
    /// By the object's key and the chunk's index.
    flights: SingleFlight<(u64, usize), Bytes>,
    /// Objects that are being fetched whole, by key.
    fills: SingleFlight<u64, ()>,
    /// Files that are being opened on the source, by the origin's key.
    opens: SingleFlight<u64, ()>,
    pub slots: usize,
    /// Chunks that an open file's reader is about to need never queue behind those of a prefetch.
    readahead: Pool,
    queued: AtomicUsize,
    filling: Pool,
}

impl Chunks {
    pub fn new(open_files: OpenFiles, shared: Shared, write_behind: &'static WriteBehind) -> Chunks {
        let resolver = open_files.0;
        let slots =
            (resolver.cache.memory.limit / 2 / CHUNK).clamp(READAHEAD_SLOTS.0, READAHEAD_SLOTS.1) as usize;
        let slots = slots.min(descriptor_share() / 2);
        let (readahead, filling, (flights, fills, opens, queued)) =
            (Pool::new("readahead", slots), Pool::new("fill", slots), Default::default());
        Chunks {
            resolver,
            open_files,
            shared,
            write_behind,
            flights,
            fills,
            opens,
            slots,
            readahead,
            queued,
            filling,
        }
    }

    pub fn abandon_flights(&self) {
        self.flights.abandon();
        self.fills.abandon();
        self.opens.abandon();
    }

    pub fn is_filling(&self, object: &Object) -> bool {
        self.fills.contains(object.key)
    }

    pub fn is_in_flight(&self, object: &Object, index: usize) -> bool {
        self.flights.contains((object.key, index))
    }

    pub fn is_idle(&self) -> bool {
        self.queued.load(Relaxed) == 0
    }

    /// Readers share one open. On a source that is itself FUSE, each further one drops the pages that are on their
    /// way, and they cross the link again.
    fn open_once(&self, actor: &Actor, origin: &Origin) -> Result<Arc<SourceFile>> {
        let _turn = self.opens.take_turn(origin.key);
        self.open_files.reader_source(actor, origin)
    }

    /// Opens the source ahead of a reader's first miss, by when another machine may have renamed the file.
    pub fn open_ahead(&'static self, actor: Actor, origin: Arc<Origin>) {
        let open = move || _ = (!origin.is_closed()).then(|| self.open_once(&actor, &origin));
        self.resolver.background.spawn(open);
    }

    /// ESTALE if the source no longer has this version. A whole `chunk` is staged in the object.
    pub fn fetch_range(
        &self,
        actor: &Actor,
        reading: &Reading,
        range: Range<u64>,
        chunk: Option<usize>,
    ) -> Result<Bytes> {
        let (resolver, object, origin) = (self.resolver, &reading.object, &reading.origin);
        let (file, len) = (self.open_once(actor, origin)?, range.end - range.start);
        for attempt in 0..ATTEMPTS {
            let evidence = object.evidence();
            let Some(before) =
                (evidence.verdict == Verdict::Unchanged).then_some(Version::of(&evidence.accepted))
            else {
                break;
            };
            drop(evidence);
            // An attempt that failed may have left pages of the older version.
            let mode = if chunk.is_some() || attempt > 0 { ReadMode::Uncached } else { ReadMode::Exact };
            let slot = chunk.and_then(|index| self.shared.slot(&file.path, before, index));
            let answer = resolver.on_file(actor, &file, Traffic::Read(len), |source, fd| {
                let start = Instant::now();
                Ok((
                    source.read(fd, range.clone(), mode)?,
                    start.elapsed(),
                    source.stat(fd, Freshness::FromServer)?,
                ))
            });
            // The descriptor may belong to a mount that has been replaced.
            let (bytes, took, after) = match answer.inspect_err(|_| origin.drop_source()) {
                Err(Error::Os(Errno::NOENT)) => break,
                answer => answer?,
            };
            let mut evidence = object.evidence();
            if [&after, &evidence.accepted].map(Version::of) == [before; 2] && bytes.len() as u64 == len {
                evidence.accepted = after;
                evidence.note(range, &bytes, chunk.is_some() && object.is_kept());
                chunk.inspect(|&index| object.stage(index, bytes.clone()));
                drop(evidence);
                slot.inspect(|slot| slot.offer(actor, &bytes));
                resolver.events.trace(Record::Fetched {
                    file: origin.file,
                    bytes: len,
                    took,
                    demand: actor.lane == Lane::Demand,
                });
                return Ok(bytes);
            }
            let was_accepted_meanwhile = Version::of(&evidence.accepted) != before;
            drop(evidence);
            let reads_it =
                |inode: &Arc<Inode>| inode.reading().is_some_and(|now| now.object.key == object.key);
            match resolver.handles.siblings(origin.source_ino).iter().any(reads_it) {
                true => _ = verify_after_changes(resolver, actor, reading, &file)?,
                false if origin.is_closed() => return Err(Errno::STALE.into()),
                false if was_accepted_meanwhile => {}
                // This is a prefetch, or a writer has moved the readers to the source.
                false => break,
            }
        }
        resolver.cache.discard(origin.file, object);
        resolver.write(|names| names.invalidate(origin.file));
        Err(Errno::STALE.into())
    }

    /// A range within one chunk, if it is at hand.
    pub fn local(&self, reading: &Reading, index: usize, range: Range<u64>) -> Option<Bytes> {
        let (object, start) = (&reading.object, index as u64 * CHUNK);
        let cut = |chunk: Bytes| chunk.slice((range.start - start) as usize..(range.end - start) as usize);
        // A chunk leaves memory only once it is on disk, so memory is looked at first.
        let on_disk = || {
            let copy = object.disk_copy().filter(|copy| copy.has(index))?;
            let file = reading.origin.copy(object.key, || copy.open());
            let bytes = file
                .and_then(|file| copy.read(&file, index, range.start, (range.end - range.start) as usize));
            copy.is_lost().then(|| self.resolver.cache.discard(reading.origin.file, object));
            bytes
        };
        object
            .in_memory(index)
            .map(cut)
            .or_else(on_disk)
            .or_else(|| self.resolver.cache.memory.passing(object.key, start).map(cut))
    }

    /// A whole chunk, from a fetch in flight or a new one.
    pub fn chunk(&self, actor: &Actor, reading: &Reading, index: usize) -> Result<Bytes> {
        let range = chunk_range(reading.object.size, index);
        let leader = match self.flights.begin((reading.object.key, index)).map_err(|flight| flight.wait()) {
            Err(Some(bytes)) => return Ok(bytes),
            leader => leader.ok(),
        };
        if let Some(bytes) = self.local(reading, index, range.clone()) {
            return Ok(bytes);
        }
        let bytes = match self.take_shared(reading, index) {
            Some(bytes) => bytes,
            None => self.fetch_range(actor, reading, range, Some(index))?,
        };
        leader.into_iter().for_each(|leader| leader.finish(bytes.clone()));
        self.write_behind.keep(actor, reading.origin.file, &reading.object, index);
        Ok(bytes)
    }

    /// Stages a chunk from the shared cache, if that has it for the version that the readers are on.
    fn take_shared(&self, reading: &Reading, index: usize) -> Option<Bytes> {
        self.shared.cache?;
        let object = &reading.object;
        let path = self.resolver.names.read().path(reading.origin.file)?;
        let version = Version::of(&object.evidence().accepted);
        let bytes = self.shared.slot(&path, version, index).filter(|_| object.is_settled)?.get()?;
        let mut evidence = object.evidence();
        (evidence.verdict == Verdict::Unchanged && Version::of(&evidence.accepted) == version).then(|| {
            evidence.note(chunk_range(object.size, index), &bytes, object.is_kept());
            object.stage(index, bytes.clone());
            bytes
        })
    }

    fn lacks(&self, object: &Object, index: usize) -> bool {
        !object.has(index) && self.resolver.cache.memory.passing(object.key, index as u64 * CHUNK).is_none()
    }

    /// Sends for chunks that a reader is about to need. Those not begun by its close are left out.
    pub fn read_ahead(&'static self, actor: &Actor, reading: &Arc<Reading>, chunks: Range<usize>) {
        let chunks = chunks.start..chunks.end.min(chunk_count(reading.object.size));
        let has_room = |_: &usize| self.queued.load(Relaxed) < QUEUED_PER_SLOT * self.slots;
        for index in chunks.filter(|&index| self.lacks(&reading.object, index)).take_while(has_room) {
            self.queued.fetch_add(1, Relaxed);
            let (actor, reading) = (actor.clone(), Arc::downgrade(reading));
            self.readahead.spawn(move || {
                self.queued.fetch_sub(1, Relaxed);
                if let Some(reading) = reading.upgrade().filter(|reading| !reading.origin.is_closed())
                    && self.lacks(&reading.object, index)
                    && !self.is_in_flight(&reading.object, index)
                {
                    let _ = self.chunk(&actor, &reading, index);
                }
            });
        }
    }

    /// Fetches what the object lacks, for as long as it is held and `goes_on`. Returns the bytes fetched.
    /// Files share the slots in the order that they ask, so the one that is needed first comes first.
    pub fn fill(
        &'static self,
        actor: &Actor,
        reading: &Arc<Reading>,
        goes_on: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<u64> {
        let (_turn, count) = (self.fills.take_turn(reading.object.key), chunk_count(reading.object.size));
        let shared = Arc::new((AtomicUsize::new(0), AtomicU64::new(0), goes_on));
        let (ended, endings) = std::sync::mpsc::sync_channel(self.slots);
        for _ in 0..count.min(self.slots) {
            let (actor, reading, shared, ended) =
                (actor.clone(), reading.clone(), shared.clone(), ended.clone());
            self.filling.spawn(move || {
                let (next, fetched, goes_on) = &*shared;
                let indices =
                    std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < count);
                let is_wanted =
                    |_: &usize| goes_on() && self.resolver.cache.holds(reading.origin.file, &reading.object);
                let result = indices
                    .filter(|&index| !reading.object.has(index))
                    .take_while(is_wanted)
                    .try_for_each(|index| {
                        self.chunk(&actor, &reading, index)
                            .map(|bytes| _ = fetched.fetch_add(bytes.len() as u64, Relaxed))
                    });
                let _ = ended.send(result.inspect_err(|_| next.store(count, Relaxed)));
            });
        }
        drop(ended);
        endings.iter().fold(Ok(()), Result::and).map(|()| shared.1.load(Relaxed))
    }
}
