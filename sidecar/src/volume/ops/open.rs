//! Opens files to read them, and closes handles.
//!
//! An inode's handles share the kernel's page cache and its passthrough file, so they must share a version.
//! An open that cannot join them gives the name a new inode and answers ESTALE, upon which the kernel looks
//! the path up again and repeats the open.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foreread_fuse_shim::{BackingId, Call, Errno, Error, HandleId, Ino, Result};
use foreread_predictor::{Event, FileId, Reader, Served};
use foreread_proto::trace::Record;
use rustix::fs::{Access, OFlags};

use super::POLL;
use super::repeats::{Attempt, RETRY_TIME};
use crate::volume::Volume;
use crate::volume::cache::{DiskCopy, Object};
use crate::volume::data::Purpose;
use crate::volume::handles::Handle;
use crate::volume::locker::ALL_READERS;
use crate::volume::namespace::{Moment, Subject};
use crate::volume::plan::Message;
use crate::volume::requests::is_stale;
use crate::volume::source::{Actor, SourceFile};
use crate::volume::state::{Deferred, State};
use crate::volume::version::Version;

/// The kernel's mark on the open of a program that is to be run.
pub(super) const TO_EXECUTE: OFlags = OFlags::from_bits_retain(0x20);
/// A larger copy from an earlier run is checked chunk by chunk as it is read, so that its open is quick.
const MAX_CHECKED_AT_OPEN: u64 = 256 << 20;
/// The kernel sends a release a moment after `close` has returned.
const RELEASE_POLLS: u32 = 5;

/// A version that a handle can read.
struct Readable {
    object: Arc<Object>,
    /// The copy on disk, if it is whole and known to be sound.
    sound_copy: Option<File>,
    source: Option<Arc<SourceFile>>,
}

/// Whether a reader of `new` may join an inode whose handles read `old`.
fn can_share(old: &Object, backing: Option<BackingId>, new: &Object, is_new_checked: bool) -> bool {
    // A copy that an earlier server passed through, and that this one does not know, has been unlinked.
    let is_sound = backing.is_none() || old.disk_copy().is_none() || (old.key == new.key && is_new_checked);
    is_sound && (old.key == new.key || (old.version == new.version && old.is_settled))
}

impl Attempt {
    /// The kernel will not try again, so a repeat takes what a first attempt would not.
    fn settles_for(self, old: &Object, new: &Object) -> bool {
        let is_only_unsettled =
            old.version == new.version && !old.is_settled && !old.disk_copy().is_some_and(DiskCopy::is_lost);
        self == Attempt::Joining || (self == Attempt::Repeat && is_only_unsettled)
    }
}

impl State {
    /// The version that the inode is passed through to, if it is as good as `object`.
    fn passed_through(&self, ino: Ino, version: Version) -> Option<Arc<Object>> {
        let object =
            &self.handles.inode(ino).filter(|inode| inode.backing.is_some())?.reading.as_ref()?.object;
        (object.version == version && object.is_settled && object.is_kept()).then(|| object.clone())
    }
}

impl Volume {
    pub(super) fn open_file(&self, call: &Call, ino: Ino, flags: OFlags) -> Result<Option<BackingId>> {
        if call.resent {
            self.close_handle(call.id);
        }
        let actor = self.actor(call)?;
        let handle = Handle::new(call.id, ino, actor.user.clone(), flags);
        let (attempt, is_known) = self.state().attempt(call, ino);
        let opened = match () {
            () if is_known && handle.writes() => {
                call.may_wait().and_then(|()| self.open_live(&actor, handle)).map(|()| None)
            }
            () if is_known => self.open_to_read(call, &actor, handle, attempt),
            () if attempt == Attempt::Joining => self.reopen(&actor, handle),
            () => Err(Errno::STALE.into()),
        };
        match &opened {
            Err(error) if is_stale(error) => self.state().note_refused(call, ino),
            Ok(_) if attempt != Attempt::First => self.state().note_opened(call, ino),
            _ => {}
        }
        opened
    }

    /// Opens once more what this user has open already.
    fn reopen(&self, actor: &Actor, handle: Handle) -> Result<Option<BackingId>> {
        let mut state = self.state();
        let others = &state.handles.inode(handle.ino).ok_or(Errno::STALE)?.handles;
        let mode = |handle: &Handle| handle.flags & OFlags::ACCMODE;
        let serves = |other: &&Arc<Handle>| {
            other.user.id == actor.user.id && [mode(&handle), OFlags::RDWR].contains(&mode(other))
        };
        let other = others.iter().find(serves).filter(|_| !handle.flags.contains(OFlags::TRUNC));
        *handle.source.lock() = other.ok_or(Errno::STALE)?.source.lock().clone();
        Ok(state.handles.add(Arc::new(handle)))
    }

    fn open_to_read(
        &self,
        call: &Call,
        actor: &Actor,
        mut handle: Handle,
        attempt: Attempt,
    ) -> Result<Option<BackingId>> {
        let (start, ino, file) = (Instant::now(), handle.ino, handle.file());
        if handle.flags.contains(TO_EXECUTE) && self.source.users.acts_as_callers {
            self.check_access(call, actor, file, Access::EXEC_OK)?;
        }
        let is_live = || self.state().handles.inode(ino).is_some_and(|inode| inode.reading.is_none());
        if is_live() {
            call.may_wait()?;
            self.await_release(ino);
            let mut state = self.state();
            match state.handles.inode(ino).filter(|inode| inode.reading.is_none()) {
                // Its writers have gone, so this reader is owed one version.
                Some(inode)
                    if inode.writers == 0
                        && attempt == Attempt::First
                        && state.names.resolve(ino).is_ok() =>
                {
                    state.doubt(file);
                    state.renew(file);
                    return Err(Errno::STALE.into());
                }
                Some(_) => {
                    drop(state);
                    return self.open_live(actor, handle).map(|()| None);
                }
                None => {}
            }
        }

        let state = self.state();
        let (copy, began) = (state.copies.get(&file).cloned(), state.names.changes.now());
        let current =
            copy.clone().filter(|copy| state.is_current(file, copy, &actor.user) && copy.is_readable());
        drop(state);
        let cached = current.map(|object| self.readable(call, &handle, object, None)).transpose()?.flatten();
        if cached.is_none() {
            call.may_wait()?;
        }
        let served = match &copy {
            Some(copy) if copy.is_whole() => Served::Hit,
            Some(copy) if self.transfers.is_filling(copy) => Served::Late,
            _ if self.transfers.fetches.contains(file) => Served::Late,
            _ => Served::Miss,
        };
        let reader = self.announce_open(call, actor, file, served);
        handle.reader = Some(reader);

        let readable = match cached {
            Some(readable) => Ok(Some(readable)),
            None => {
                self.fetch_readable(call, actor, &handle).inspect(|_| handle.waited.add_time(start.elapsed()))
            }
        };
        let opened = readable.and_then(|readable| match readable {
            Some(readable) => self.attach(call, handle, readable, attempt, began),
            // It changes faster than it can be read whole.
            None => self
                .open_live(actor, Handle { reader: None, ..handle })
                .map(|()| self.announce_close(file, reader, start)),
        });
        opened.inspect_err(|_| _ = self.announce_close(file, reader, start))
    }

    fn announce_open(&self, call: &Call, actor: &Actor, file: FileId, served: Served) -> Reader {
        let mut state = self.state();
        let waited = state.memos.lookup_waits.pop(&file).unwrap_or_default();
        state.sweeps.end_streaks(call.thread);
        let reader = Reader { thread: call.thread, user: actor.user.id };
        self.mailbox.tell(Event::Open { file, reader, served, waited });
        drop(state);
        self.counters.opens.add(1);
        self.counters.hits.add((served == Served::Hit).into());
        self.counters.late.add((served == Served::Late).into());
        self.counters.stalled.add_time(waited);
        self.counters.pids_hidden.store(call.thread == 0, Relaxed);
        reader
    }

    /// Ends, for the predictor, an open that will read nothing from the cache.
    fn announce_close(&self, file: FileId, reader: Reader, opened: Instant) -> Option<BackingId> {
        self.mailbox.tell(Event::Close { file, reader, waited: opened.elapsed(), bytes_read: Some(0) });
        None
    }

    fn fetch_readable(&self, call: &Call, actor: &Actor, handle: &Handle) -> Result<Option<Readable>> {
        // The first attempt may find a copy that then fails its check.
        for _ in 0..2 {
            let Some(fetched) = self.fetch(actor, handle.file(), Purpose::Open)? else { break };
            if let Some(readable) = self.readable(call, handle, fetched.object, fetched.source)? {
                return Ok(Some(readable));
            }
        }
        Ok(None)
    }

    /// Checks a copy on disk before it is handed out. `None` if it is damaged.
    fn readable(
        &self,
        call: &Call,
        handle: &Handle,
        object: Arc<Object>,
        source: Option<Arc<SourceFile>>,
    ) -> Result<Option<Readable>> {
        let shared = self.state().passed_through(handle.ino, object.version);
        let object = shared.unwrap_or(object);
        let Some(copy) = object.disk_copy().filter(|copy| copy.is_whole()) else {
            return Ok(Some(Readable { object, sound_copy: None, source }));
        };
        let file = copy.open();
        if !copy.is_checked() && object.version.size <= MAX_CHECKED_AT_OPEN {
            call.may_wait()?;
            copy.check();
        }
        if copy.is_lost() {
            self.state().discard_object(handle.file(), &object);
            return Ok(None);
        }
        let sound_copy = file.filter(|_| copy.is_checked());
        Ok(Some(Readable { object, sound_copy, source }))
    }

    fn attach(
        &self,
        call: &Call,
        handle: Handle,
        readable: Readable,
        attempt: Attempt,
        began: Moment,
    ) -> Result<Option<BackingId>> {
        let Readable { object, sound_copy, source } = readable;
        let (ino, file) = (handle.ino, handle.file());
        // O_DIRECT would hold the reader to the cache disk's alignment.
        let passes = self.passes_through && object.version.size > 0 && !handle.flags.contains(OFlags::DIRECT);
        let reading = self.transfers.reading(file, object.clone(), source.clone());
        let mut state = self.state();
        state.defer(Deferred::Drop(reading.clone()));
        let has_moved = state.names.changes.since(Subject::Moorings(file), began);
        if has_moved && !object.is_whole() {
            let Some(source) = &source else {
                drop(state);
                return self.start_over_once_moved(call, file);
            };
            reading.catch_up_through(source.clone());
        }
        let is_named = state.names.resolve(ino).is_ok();
        match state.handles.inode_mut(ino) {
            Some(inode) => match inode.reading.as_ref().map(|old| old.object.clone()) {
                Some(old)
                    if !attempt.settles_for(&old, &object)
                        && !can_share(&old, inode.backing, &object, sound_copy.is_some()) =>
                {
                    is_named.then(|| state.renew(file));
                    return Err(Errno::STALE.into());
                }
                // The others' copy has been evicted, or never was kept.
                Some(old) if old.key != object.key && old.version == object.version && object.is_kept() => {
                    let replaced = inode.backing.is_none().then(|| inode.reading.replace(reading)).flatten();
                    replaced.into_iter().for_each(|replaced| state.defer(Deferred::Drop(replaced)));
                }
                _ => {}
            },
            None => {
                let latest = state.names.attr(file).unwrap_or_default();
                let is_contested =
                    state.memos.contested.peek(&file).is_some_and(|at| at.elapsed() < RETRY_TIME);
                let copy = sound_copy.as_ref().filter(|_| passes && !is_contested);
                let backing = copy.and_then(|copy| self.kernel.open_backing(copy).ok());
                let attr = object
                    .version
                    .shown_in(foreread_fuse_shim::Attr { mode: latest.mode | libc::S_IFREG, ..latest });
                state.handles.add_inode(&handle, attr, Some(reading), backing);
                if !is_named || !Version::of(&latest).has_same_content(&object.version) {
                    // The size that the kernel holds may be another version's.
                    state.defer(Deferred::ForgetAttrs(ino));
                    is_named.then(|| state.renew(file));
                }
            }
        }
        let backing = state.handles.add(Arc::new(handle));
        if let Some(source) = source.as_ref().filter(|_| has_moved && backing.is_none()) {
            state.bequeath((ino, ALL_READERS), source);
        }
        self.counters.passthrough_opens.add(backing.is_some().into());
        Ok(backing)
    }

    fn start_over_once_moved(&self, call: &Call, file: FileId) -> Result<Option<BackingId>> {
        while call.can_wait && self.state().is_moving(file) {
            std::thread::sleep(POLL);
        }
        Err(Error::WouldWait)
    }

    /// Gives handles that have just been closed the time to be released.
    pub(super) fn await_release(&self, ino: Ino) {
        let polls = (0..RELEASE_POLLS).take_while(|_| self.state().handles.inode(ino).is_some());
        polls.for_each(|_| std::thread::sleep(POLL));
    }

    pub(super) fn close_handle(&self, id: HandleId) {
        let mut state = self.state();
        let Some((handle, closed)) = state.handles.remove(id) else {
            state.handles.listings.remove(&id);
            return;
        };
        let backing = closed.as_ref().or(state.handles.inode(handle.ino)).and_then(|inode| inode.backing);
        if state.locker.has_any_of((handle.ino, id), closed.is_some()) {
            self.sift_locker(&mut state, false);
        }
        if let Some(inode) = closed {
            inode.backing.into_iter().for_each(|id| state.defer(Deferred::CloseBacking(id)));
            inode.reading.into_iter().for_each(|reading| state.defer(Deferred::Drop(reading)));
        }
        drop(state);
        if let Some(reader) = handle.reader {
            let waited = Duration::from_micros(handle.waited.get());
            let bytes_read = backing.is_none().then(|| handle.progress.bytes.get());
            self.counters.stalled.add_time(waited);
            self.mailbox.tell(Event::Close { file: handle.file(), reader, waited, bytes_read });
            let skips = handle.progress.skips.get();
            if skips > 0 && self.config.trace.is_some() {
                self.mailbox.send(Message::Record(Record::Skipped { file: handle.file(), skips }));
            }
        }
        let source = handle.source.lock().take();
        source.into_iter().for_each(|source| self.transfers.descriptors.close(source));
    }
}
