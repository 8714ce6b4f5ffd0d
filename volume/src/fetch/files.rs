//! Gets the present version of a file. One of a chunk or less is fetched whole when it is opened, and a larger
//! one chunk by chunk, as it is read or ahead of that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Errno, Ino, Pool, Result};
use foreread_predictor::FileId;
use foreread_proto::trace::Record;
use rustix::fs::{Access, OFlags};

use super::leases::{Claim, Leases};
use super::{Chunks, Resolver, Shared, WriteBehind};
use crate::cache::{CHUNK, Object, Place};
use crate::events::Purpose;
use crate::handles::{Reading, SourceFile, descriptor_share};
use crate::namespace::RequestStamp;
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Freshness, Lane, ONE_REQUEST, ReadMode, Traffic};
use crate::version::Version;

/// A file that changes under this many fetches in a row is not cached.
const ATTEMPTS: u32 = 3;
/// A read that a limit holds back for longer than this may find the file rewritten since its open.
const PROMPT: Duration = Duration::from_millis(50);
/// A larger file that was written is more likely a checkpoint than a sample.
const MAX_READ_BACK: u64 = 64 << 20;
/// Lets the writer rename or remove its file first.
const READ_BACK_DELAY: Duration = Duration::from_millis(100);
const READ_BACK_THREADS: usize = 16;

pub struct Files {
    resolver: &'static Resolver,
    leases: &'static Leases,
    shared: Shared,
    chunks: &'static Chunks,
    write_behind: &'static WriteBehind,
    flights: SingleFlight<FileId, Arc<Object>>,
    read_backs: Pool,
    are_cores_saturated: AtomicBool,
}

pub struct Fetched {
    /// `None` if the file has a writer or keeps changing, or if no reader waits and there is no room for it.
    pub object: Option<Arc<Object>>,
    pub attr: Attr,
    pub stamp: RequestStamp,
    /// For an open, the name's present inode. Only that one's attributes are kept up to date in the kernel.
    pub named_ino: Ino,
    /// Of a file that is yet to be read.
    pub source: Option<Arc<SourceFile>>,
    /// What came from the source or the shared cache. `None` if neither was even asked.
    pub bytes: Option<u64>,
}

fn meets(object: &Object, purpose: Purpose) -> bool {
    object.is_readable()
        && (!matches!(purpose, Purpose::Keep { .. }) || matches!(object.await_place(), Place::Disk(_)))
}

impl Files {
    pub fn new(
        resolver: &'static Resolver,
        leases: &'static Leases,
        shared: Shared,
        chunks: &'static Chunks,
        write_behind: &'static WriteBehind,
    ) -> Files {
        let read_backs = Pool::new("read-back", READ_BACK_THREADS.min(descriptor_share() / 4));
        Files {
            resolver,
            leases,
            shared,
            chunks,
            write_behind,
            flights: SingleFlight::default(),
            read_backs,
            are_cores_saturated: false.into(),
        }
    }

    pub fn set_cores_saturated(&self, saturated: bool) {
        self.are_cores_saturated.store(saturated, Relaxed);
    }

    pub fn abandon_flights(&self) {
        self.flights.abandon();
    }

    pub fn is_in_flight(&self, file: FileId) -> bool {
        self.flights.contains(file)
    }

    /// The cached version, if the source need not be asked.
    pub fn cached(&self, actor: &Actor, file: FileId, purpose: Purpose) -> Option<Fetched> {
        self.if_current(actor, file, self.resolver.cache.get(file).filter(|object| meets(object, purpose))?)
    }

    fn if_current(&self, actor: &Actor, file: FileId, object: Arc<Object>) -> Option<Fetched> {
        let names = self.resolver.names.read();
        let ((attr, _), stamp, named_ino) = (names.fresh_attr(file)?, names.stamp(), names.ino(file));
        drop(names);
        let is_allowed = object.allows(&actor.user, Version::of(&attr));
        is_allowed.then_some(Fetched {
            object: Some(object),
            attr,
            stamp,
            named_ino,
            source: None,
            bytes: None,
        })
    }

    pub fn fetch(&self, actor: &Actor, file: FileId, purpose: Purpose) -> Result<Fetched> {
        let (leader, shared) = match self.flights.begin(file) {
            Ok(leader) => (Some(leader), None),
            Err(flight) => {
                let shared = flight.wait();
                (self.flights.begin(file).ok(), shared)
            }
        };
        // The cache may have had no room for what the flight brought.
        let shared = shared
            .filter(|object| meets(object, purpose))
            .and_then(|object| self.if_current(actor, file, object));
        let mut fetched = self
            .cached(actor, file, purpose)
            .or(shared)
            .map_or_else(|| self.ask(actor, file, purpose), Ok)?;
        if let Some((leader, object)) = leader.zip(fetched.object.clone()) {
            leader.finish(object);
        }
        self.finish(actor, file, &mut fetched);
        Ok(fetched)
    }

    /// As `fetch`, but it asks the source whatever the TTL says.
    pub fn fetch_anew(&self, actor: &Actor, file: FileId) -> Result<Fetched> {
        let mut fetched = self.ask(actor, file, Purpose::Open)?;
        self.finish(actor, file, &mut fetched);
        Ok(fetched)
    }

    fn finish(&self, actor: &Actor, file: FileId, fetched: &mut Fetched) {
        let Some(object) = fetched.object.as_ref().filter(|object| object.is_small() || object.is_whole())
        else {
            return;
        };
        let source = fetched.source.take();
        match actor.lane {
            Lane::Demand => self.resolver.handles.descriptors.close(source),
            Lane::Ahead => drop(source),
        }
        if object.is_small() && fetched.bytes == Some(object.size) {
            self.write_behind.keep(actor, file, object, 0);
        }
    }

    /// Learns the file's version, and that the actor may read it. Only for a frozen file does that need no open.
    fn open(&self, actor: &Actor, file: FileId) -> Result<(Option<Arc<SourceFile>>, Attr, RequestStamp)> {
        let resolver = self.resolver;
        let open = || resolver.open_source(actor, file, OFlags::RDONLY);
        let Some(name) = resolver.frozen(file) else {
            return open().map(|(source, attr, stamp)| (Some(source), attr, stamp));
        };
        std::thread::sleep(name.source_version().time_to_settle());
        let attr = resolver.record_frozen(file, name)?;
        let opened = self.leases.obtain(Claim { actor, id: file, name, wanted: Access::READ_OK }, open)?;
        let may_have_copy = attr.size == 0
            || self.shared.cache.is_some()
            || resolver.cache.get(file).is_some_and(|copy| copy.is_whole());
        let opened = if opened.is_some() || may_have_copy { opened } else { Some(open()?) };
        Ok((opened.map(|(source, ..)| source), attr, resolver.names.read().stamp()))
    }

    fn ask(&self, actor: &Actor, file: FileId, purpose: Purpose) -> Result<Fetched> {
        let (resolver, mut attempt) = (self.resolver, 0);
        loop {
            let start = Instant::now();
            let (mut source, attr, stamp) = self.open(actor, file)?;
            let (version, named_ino) = (
                Version::of(&attr),
                if purpose == Purpose::Open { resolver.names.read().ino(file) } else { 0 },
            );
            let fetched =
                |object, bytes, source| Ok(Fetched { object, attr, stamp, named_ino, source, bytes });
            attempt += 1;
            if resolver.handles.has_writer(attr.ino) || attempt > ATTEMPTS {
                return fetched(None, None, source);
            }
            let is_same =
                |copy: &Arc<Object>| copy.version() == version && copy.is_settled && meets(copy, purpose);
            if let Some(copy) = resolver.cache.get(file).filter(is_same) {
                if copy.allow(&actor.user) {
                    self.write_behind.save_row(file, &copy);
                }
                return fetched(Some(copy), source.is_some().then_some(0), source);
            }
            let is_settled = version.is_settled();
            // Only its stamps can tell whether a later chunk belongs with the first, so they must be able to move.
            if !is_settled && version.size > CHUNK {
                if attempt > 1 {
                    return fetched(None, None, source);
                }
                std::thread::sleep(version.time_to_settle());
                continue;
            }
            let object = Arc::new(Object::new(
                resolver.cache.store.new_key(),
                version,
                is_settled,
                actor.user.fingerprint,
            ));
            resolver.cache.admit(file, &object, purpose);
            // The answer to a small file's request for room comes while it is read.
            let must_know_place = !object.is_small() || matches!(purpose, Purpose::Keep { .. });
            if must_know_place && matches!(object.await_place(), Place::Nowhere) && purpose != Purpose::Open {
                return fetched(None, None, source);
            }
            let is_read = if object.is_small() {
                self.fill_small(actor, file, &mut source, &object, start)
            } else {
                Ok(true)
            };
            if is_read == Ok(true) && resolver.names.still_holds(file, &stamp) {
                let bytes = if object.is_small() { object.size } else { 0 };
                return fetched(Some(object), Some(bytes), source);
            }
            resolver.cache.discard(file, &object);
            is_read?;
        }
    }

    /// Takes a small file from the shared cache, or else from the source, which it opens if need be. False if it
    /// changed meanwhile.
    fn fill_small(
        &self,
        actor: &Actor,
        file: FileId,
        source: &mut Option<Arc<SourceFile>>,
        object: &Object,
        start: Instant,
    ) -> Result<bool> {
        let path = match source {
            // An empty frozen file is in no shared cache, and need not be.
            None if object.size == 0 => {
                object.stage(0, Bytes::new());
                return Ok(true);
            }
            Some(source) => source.path.clone(),
            None => self.resolver.names.read().path(file).ok_or(Errno::STALE)?,
        };
        let (slot, opened) =
            (self.shared.slot(&path, object.version(), 0).filter(|_| object.is_settled), Instant::now());
        if let Some(bytes) = slot.as_ref().and_then(|slot| slot.get()) {
            object.stage(0, bytes);
            return Ok(true);
        }
        let source = match source {
            Some(source) => source,
            None => source.insert(self.resolver.open_source(actor, file, OFlags::RDONLY)?.0),
        };
        let Some(bytes) = self.read_whole(actor, source, object, opened)? else { return Ok(false) };
        slot.inspect(|slot| slot.offer(actor, &bytes));
        object.stage(0, bytes);
        let (took, demand) = (start.elapsed(), actor.lane == Lane::Demand);
        self.resolver.events.trace(Record::Fetched { file, bytes: object.size, took, demand });
        Ok(true)
    }

    /// `None` if the file has changed since it was `opened`.
    fn read_whole(
        &self,
        actor: &Actor,
        file: &SourceFile,
        object: &Object,
        opened: Instant,
    ) -> Result<Option<Bytes>> {
        let (resolver, version) = (self.resolver, object.version());
        let is_at_rest = version.is_at_rest();
        // The source's pages of a file that only passes through RAM may yet save the next epoch a transfer, but
        // filling them is a fifth of a fetch's CPU time.
        let is_for_disk = object.place().map_or_else(
            || resolver.cache.store.has_room_for(version.size),
            |place| matches!(place, Place::Disk(_)),
        );
        // Some sources take a direct read one piece at a time, which a waiting reader would feel.
        let is_direct = actor.lane == Lane::Ahead
            && is_at_rest
            && !resolver.client.source.is_local()
            && (is_for_disk || self.are_cores_saturated.load(Relaxed));
        let mode = if is_direct { ReadMode::Direct } else { ReadMode::Whole };
        let (bytes, after) = resolver.on_file(actor, file, Traffic::Read(version.size), |source, fd| {
            let is_prompt = opened.elapsed() < PROMPT;
            let bytes = source.read(fd, 0..version.size, mode)?;
            // No write can come between the parts of one request, so its bytes are of one version.
            let is_atomic =
                version.size <= ONE_REQUEST && is_at_rest && is_prompt && bytes.len() as u64 == version.size;
            Ok((
                bytes,
                source.stat(fd, if is_atomic { Freshness::AfterRead } else { Freshness::FromServer })?,
            ))
        })?;
        let is_whole = bytes.len() as u64 == version.size && Version::of(&after) == version;
        Ok(is_whole.then_some(bytes))
    }

    /// Fetches all of a file, for as long as it `goes_on`. Returns the bytes, or `None` if none could be kept.
    pub fn fetch_whole(
        &self,
        actor: &Actor,
        file: FileId,
        purpose: Purpose,
        goes_on: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Option<u64>> {
        let fetched = self.fetch(actor, file, purpose)?;
        let bytes = fetched.bytes;
        match self.reading(file, fetched) {
            Some(reading) if !reading.object.is_kept() => Ok(None),
            Some(reading) if reading.object.is_small() || reading.object.is_whole() => Ok(bytes),
            Some(reading) => self.chunks.fill(actor, &reading, goes_on).map(Some),
            None => Ok(None),
        }
    }

    /// For a reader that is no handle.
    pub fn reading(&self, file: FileId, fetched: Fetched) -> Option<Arc<Reading>> {
        let origin = self.resolver.handles.descriptors.origin(file, 0, fetched.attr.ino);
        fetched.source.into_iter().for_each(|source| origin.keep(source));
        Some(Reading::new(fetched.object?, origin))
    }

    /// Caches a file that was just written, where that evicts nothing. It is read back rather than kept from the
    /// writes, as only the source knows what became of those.
    pub fn read_back(&'static self, actor: Actor, file: FileId, size: u64) {
        let (resolver, due) = (self.resolver, Instant::now() + READ_BACK_DELAY);
        let fits = move |size| (1..=MAX_READ_BACK).contains(&size) && resolver.cache.store.has_room_for(size);
        if !fits(size) {
            return;
        }
        self.read_backs.spawn(move || {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            if let Ok(attr) = resolver.stat(&actor, file)
                && fits(attr.size)
                && !resolver.handles.has_writer(attr.ino)
            {
                std::thread::sleep(Version::of(&attr).time_to_settle());
                let _ = self.fetch_whole(&actor, file, Purpose::Keep { pin: false }, || true);
            }
        });
    }
}
