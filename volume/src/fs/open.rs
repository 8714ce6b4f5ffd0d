//! Opens files and closes handles.
//!
//! An inode's handles share the kernel's page cache and its passthrough file, so they must share their content.
//! An open that cannot join them gives the name an inode of the next epoch and answers ESTALE, upon which the
//! kernel looks the path up again and repeats the open.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foreread_fuse_shim::{BackingId, Call, Errno, Error, HandleId, Ino, Result};
use foreread_predictor::{Event, FileId, Kind, Reader, Served};
use foreread_proto::trace::Record;
use parking_lot::Mutex;
use rustix::fs::{Access, OFlags};

use super::locks::FileLocks;
use super::lookup::Lookups;
use super::retries::Attempt;
use super::write::Writes;
use crate::events::Purpose;
use crate::fetch::{Fetched, Fetcher, is_stale, source_flags};
use crate::handles::{Backing, Handle, Opened, TO_EXECUTE};
use crate::namespace::id_of;
use crate::source::{Actor, Freshness};
use crate::version::Version;

/// A larger copy from an earlier run is checked chunk by chunk as it is read, so that its open is quick.
const MAX_CHECKED_AT_OPEN: u64 = 256 << 20;

pub struct Opens {
    pub fetch: Fetcher,
    pub lookups: &'static Lookups,
    pub locks: &'static FileLocks,
    pub writes: Writes,
    pub passes_through: bool,
}

/// What a reader is to get, with its copy on disk if that is whole and known to be sound.
type Readable = (Fetched, Option<File>);

impl Opens {
    pub fn open(&self, call: &Call, ino: Ino, flags: OFlags) -> Result<Option<BackingId>> {
        let (fetch, retries) = (self.fetch, &self.lookups.retries);
        if call.resent {
            self.close(call.id);
        }
        let (handle, attempt) =
            (Handle::new(call.id, fetch.actor(call)?.user, flags), retries.attempt(call, ino));
        let writes = handle.writes();
        let _timer = writes.then(|| fetch.counters.write_wait.time(call));
        let gate = fetch.handles.descriptors.gates.open(id_of(ino), attempt != Attempt::First, call.can_wait);
        let opened = gate.ok_or(Error::WouldWait).and_then(|_gate| {
            let names = fetch.names.read();
            // On the last try, whichever file has the name will do.
            let is_named = names.resolve(ino).is_ok()
                || (attempt == Attempt::Last && names.kind(id_of(ino)) == Some(Kind::File));
            drop(names);
            if is_named {
                fetch.rights.check_path(call, &handle.actor(), id_of(ino))?;
            }
            match is_named {
                true if writes => call
                    .may_wait()
                    .and_then(|()| self.writes.open(ino, handle, attempt != Attempt::First))
                    .map(|()| None),
                true => self.open_to_read(call, ino, handle, attempt != Attempt::First),
                false if attempt == Attempt::LastOfSameInode => {
                    call.may_wait().and_then(|()| self.reopen(ino, handle))
                }
                false => Err(Errno::STALE.into()),
            }
        });
        match &opened {
            Err(error) if is_stale(error) => {
                retries.note_refused(call, ino, writes);
                if fetch.handles.inode(ino).is_some() {
                    fetch.write(|names| names.new_epoch(ino));
                }
            }
            Err(Error::WouldWait) => {}
            _ if attempt != Attempt::First => retries.end(call, ino),
            _ => {}
        }
        opened
    }

    /// Opens once more a file that is open and has no name.
    fn reopen(&self, ino: Ino, handle: Handle) -> Result<Option<BackingId>> {
        let (fetch, actor) = (self.fetch, handle.actor());
        let inode = fetch.handles.inode(ino).ok_or(Errno::STALE)?;
        let source = fetch.open_files.reopen(&actor, &inode, source_flags(handle.flags))?;
        let attr = fetch.stat_file(&actor, &source, Freshness::AsShown)?;
        if handle.writes() {
            return self.writes.attach(ino, &Arc::new(handle), source, attr).map(|()| None);
        }
        inode.origin.stash(Some(&source));
        let mut opened = Opened {
            attr,
            object: inode.reading().map(|reading| reading.object.clone()),
            backing: None,
            is_last_try: true,
        };
        let inode =
            fetch.handles.attach(ino, &Arc::new(handle), &mut opened, || true).map_err(|_| Errno::STALE)?;
        Ok(inode.backing.as_ref().map(|backing| backing.id))
    }

    fn open_to_read(
        &self,
        call: &Call,
        ino: Ino,
        mut handle: Handle,
        is_last_try: bool,
    ) -> Result<Option<BackingId>> {
        let (fetch, actor, file, start) = (self.fetch, handle.actor(), id_of(ino), Instant::now());
        if handle.flags.contains(TO_EXECUTE) && fetch.client.users.acts_as_callers {
            fetch.rights.check(call, &actor, file, Access::EXEC_OK)?;
        }
        // Whoever has just taken a lock expects to see what its last holder wrote, on any machine.
        let must_ask = self.locks.has_just_locked(call.thread);
        let cached = fetch
            .files
            .cached(&actor, file, Purpose::Open)
            .filter(|cached| !must_ask && !fetch.handles.has_writer(cached.attr.ino));
        let reader = Reader { thread: call.thread, user: actor.user.id };
        if let Some(readable) =
            cached.map(|cached| self.check_copy(call, file, cached)).transpose()?.flatten()
        {
            let served = self.served(file);
            handle.reader = Some(reader);
            return self
                .attach(ino, handle, readable, is_last_try)
                .inspect(|_| self.announce_open(file, reader, served));
        }
        call.may_wait()?;
        let source_ino = fetch.names.read().attr(file).map(|attr| attr.ino);
        let has_writer = || source_ino.is_some_and(|source_ino| fetch.handles.has_writer(source_ino));
        if has_writer() {
            fetch.handles.await_release(file, |other| other.writes() && other.is_flushed.load(Relaxed));
        }
        // The predictor hears only of files that can be cached.
        handle.reader = Some(reader)
            .filter(|_| !has_writer())
            .inspect(|&reader| self.announce_open(file, reader, self.served(file)));
        let announced = handle.reader;
        let opened = self.fetch_readable(call, &actor, file, must_ask).and_then(|readable| {
            handle.note_wait(start);
            self.attach(ino, handle, readable, is_last_try)
        });
        if let (Err(_), Some(reader)) = (&opened, announced) {
            fetch.events.tell(Event::Close { file, reader, waited: start.elapsed(), bytes_read: Some(0) });
        }
        opened
    }

    fn served(&self, file: FileId) -> Served {
        match self.fetch.cache.get(file) {
            Some(copy) if copy.is_whole() => Served::Hit,
            Some(copy) if self.fetch.chunks.is_filling(&copy) => Served::Late,
            _ if self.fetch.files.is_in_flight(file) => Served::Late,
            _ => Served::Miss,
        }
    }

    fn announce_open(&self, file: FileId, reader: Reader, served: Served) {
        let (counters, waited) = (&self.fetch.counters, self.lookups.waits.take(&file).unwrap_or_default());
        self.fetch.stat_ahead.end_streaks(reader.thread);
        self.fetch.events.tell(Event::Open { file, reader, served, waited });
        counters.opens.add(1);
        counters.hits.add((served == Served::Hit).into());
        counters.late.add((served == Served::Late).into());
        counters.stalled.add_time(waited);
        counters.open_lookup_wait.add_time(waited);
        counters.pids_hidden.store(reader.thread == 0, Relaxed);
    }

    fn fetch_readable(&self, call: &Call, actor: &Actor, file: FileId, must_ask: bool) -> Result<Readable> {
        let files = self.fetch.files;
        let fetched =
            if must_ask { files.fetch_anew(actor, file) } else { files.fetch(actor, file, Purpose::Open) };
        match self.check_copy(call, file, fetched?)? {
            Some(readable) => Ok(readable),
            None => Ok((files.fetch(actor, file, Purpose::Open)?, None)),
        }
    }

    /// Checks a copy on disk before it is handed out. `None` if it is damaged.
    fn check_copy(&self, call: &Call, file: FileId, fetched: Fetched) -> Result<Option<Readable>> {
        let whole = fetched
            .object
            .as_ref()
            .and_then(|object| Some((object, object.disk_copy().filter(|copy| copy.is_whole())?)));
        let Some((object, copy)) = whole else { return Ok(Some((fetched, None))) };
        self.fetch.reads.may_use_disk(call)?;
        let opened = copy.open();
        if !copy.is_checked() && object.size <= MAX_CHECKED_AT_OPEN {
            call.may_wait()?;
            copy.check();
        }
        if copy.is_lost() {
            self.fetch.cache.discard(file, object);
            return Ok(None);
        }
        let opened = opened.filter(|_| copy.is_checked());
        Ok(Some((fetched, opened)))
    }

    fn attach(
        &self,
        ino: Ino,
        handle: Handle,
        (fetched, copy): Readable,
        is_last_try: bool,
    ) -> Result<Option<BackingId>> {
        let (fetch, file, Fetched { object, attr, stamp, named_ino, source, .. }) =
            (self.fetch, id_of(ino), fetched);
        // O_DIRECT would hold the reader to the cache disk's alignment.
        let may_pass = self.passes_through
            && !handle.flags.contains(OFlags::DIRECT)
            && attr.size > 0
            && Version::of(&attr).is_at_rest()
            && self.lookups.retries.allows_passthrough()
            && fetch.handles.inode(ino).is_none();
        let backing = copy.zip(object.clone()).filter(|_| may_pass).and_then(|(copy, object)| {
            Some(Backing {
                id: fetch.kernel.open_backing(copy).ok()?,
                mirrored: Mutex::new(object.version()),
                object,
            })
        });
        let (actor, is_partial) = (handle.actor(), object.as_ref().is_some_and(|object| !object.is_whole()));
        let mut opened = Opened { attr, object, backing, is_last_try };
        let attached = fetch
            .handles
            .attach(ino, &Arc::new(handle), &mut opened, || fetch.names.still_holds(file, &stamp));
        opened.backing.into_iter().for_each(|unused| fetch.kernel.close_backing(unused.id));
        let inode = attached.map_err(|_| Errno::STALE)?;
        match source {
            Some(source) => inode.origin.keep(source),
            // A frozen file may come from the shared tier alone.
            None if is_partial && fetch.frozen(file).is_none() => {
                fetch.chunks.open_ahead(actor, inode.origin.clone())
            }
            None => {}
        }
        if ino != named_ino || inode.reading().is_none() {
            // The size that the kernel holds may be another version's.
            fetch.forget_attrs(ino);
        }
        fetch.counters.passthrough_opens.add(inode.backing.is_some().into());
        Ok(inode.backing.as_ref().map(|backing| backing.id))
    }

    pub fn close(&self, id: HandleId) {
        let fetch = self.fetch;
        let Some((handle, inode, is_last)) = fetch.handles.detach(id) else { return };
        let file = inode.origin.file;
        inode.backing.iter().filter(|_| is_last).for_each(|backing| fetch.kernel.close_backing(backing.id));
        if let Some(reader) = handle.reader {
            let waited = Duration::from_micros(handle.waited_micros.load(Relaxed));
            let bytes_read = inode.backing.is_none().then(|| handle.bytes_read.load(Relaxed));
            fetch.counters.stalled.add_time(waited);
            fetch.events.tell(Event::Close { file, reader, waited, bytes_read });
            Some(handle.skips.load(Relaxed))
                .filter(|&skips| skips > 0)
                .inspect(|&skips| fetch.events.trace(Record::Skipped { file, skips }));
        }
        if handle.writes() && handle.flags.intersects(OFlags::CREATE | OFlags::TRUNC) {
            let size = inode.state.lock().attr.size;
            fetch.files.read_back(handle.actor().ahead(), file, size);
        }
    }
}
