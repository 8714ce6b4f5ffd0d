//! Handles that only read. Their open is the source's own, unless the plan has checked the file ahead.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use foreread_fuse_shim::{Call, Errno, Error, Ino, Kernel, Result};
use foreread_predictor::{Event, FileId, Reader, Served};
use foreread_proto::trace::Record;
use rustix::fs::{Access, OFlags};

use super::lookup::Lookups;
use super::retries::Retries;
use crate::coherence::Coherence;
use crate::counters::Counters;
use crate::events::Events;
use crate::fetch::{AccessTimes, Checked, Files, KeptOpen, Prefetch, Ranges, ReadAhead};
use crate::handles::{Backing, Descriptors, Handle, Handles, Offer, Opener, TO_EXECUTE};
use crate::metadata::{Metadata, StatAhead};
use crate::namespace::{Namespace, id_of};
use crate::source::{Actor, Client};
use crate::start_up::StartUp;
use crate::store::{Content, Store};

/// For a larger file, the extra copy through the page cache costs more than the two requests that it saves.
const MAX_PRELOADED: u64 = 128 << 10;

pub struct Readers {
    pub names: Arc<Namespace>,
    pub metadata: Arc<dyn Metadata>,
    pub client: Arc<Client>,
    pub store: Arc<Store>,
    pub files: Arc<Files>,
    pub ranges: Arc<Ranges>,
    pub prefetch: Arc<Prefetch>,
    pub kept_open: Arc<KeptOpen>,
    pub read_ahead: Arc<ReadAhead>,
    pub access_times: Arc<AccessTimes>,
    pub handles: Arc<Handles>,
    pub descriptors: Arc<Descriptors>,
    pub coherence: Arc<Coherence>,
    pub events: Arc<Events>,
    pub counters: Arc<Counters>,
    pub lookups: Arc<Lookups>,
    pub retries: Arc<Retries>,
    pub stat_ahead: Arc<StatAhead>,
    pub start_up: Arc<StartUp>,
    /// `None` where the kernel does not read copies by itself.
    pub passthrough: Option<Arc<Kernel>>,
    /// It needs no privilege, but `--no-passthrough` asks that the server see every read.
    pub may_preload: bool,
}

/// How the kernel can answer a reader with no request. It has one part at most.
#[derive(Default)]
struct Shortcut {
    /// The copy that it reads by itself.
    backing: Option<Backing>,
    /// All the bytes, for its page cache.
    preload: Option<Bytes>,
}

impl Readers {
    pub fn open(&self, call: &Call, ino: Ino, mut opener: Opener, is_last_try: bool) -> Result<Arc<Handle>> {
        let (actor, file, start) = (opener.actor(), id_of(ino), Instant::now());
        if opener.flags.contains(TO_EXECUTE) && self.client.users().acts_as_callers() {
            self.metadata.check_access(call, &actor, file, Access::EXEC_OK)?;
        }
        let reader = Reader { thread: call.thread, user: actor.user.id };
        if let Some(checked) =
            self.checked_ahead(&actor, file).or_else(|| self.take_step_of_start(call, &actor, file))
        {
            let served = self.served(file);
            let handle =
                self.attach(call, ino, Opener { reader: Some(reader), ..opener }, checked, is_last_try)?;
            if call.can_wait {
                handle.note_wait(start.elapsed());
            }
            self.start_up.forget_open(call, &actor, file);
            self.announce(file, reader, served);
            return Ok(handle);
        }
        call.may_wait()?;
        // The predictor hears only of files that can be cached.
        opener.reader = Some(reader).filter(|_| !self.is_being_written(file));
        let announced = opener.reader.inspect(|&reader| self.announce(file, reader, self.served(file)));
        let opened = self
            .check(&opener, ino, is_last_try)
            .and_then(|checked| self.attach(call, ino, opener, checked, is_last_try));
        match (&opened, announced) {
            (Ok(handle), _) => handle.note_wait(start.elapsed()),
            (Err(_), Some(reader)) => {
                self.events.tell(Event::Close { file, reader, waited: start.elapsed(), bytes_read: Some(0) })
            }
            (Err(_), None) => {}
        }
        opened
    }

    fn is_being_written(&self, file: FileId) -> bool {
        let source_ino = self.names.read().attr(file).map(|attr| attr.ino);
        source_ino.is_some_and(|source_ino| self.handles.has_writer(source_ino))
    }

    /// An earlier check, if it still answers for the source, and if no read will have to open the file by its name.
    fn checked_ahead(&self, actor: &Actor, file: FileId) -> Option<Checked> {
        let checked = self.files.trusted_for_reader(actor, file)?;
        let content = checked.content.as_ref()?;
        let is_on_its_way = content.is_small() && !content.is_whole() && self.ranges.is_fetching(content);
        if is_on_its_way { Some(checked) } else { self.kept_open.with_descriptor(actor, checked) }
    }

    /// Notes the open as a step of a start, which may have made it ahead.
    fn take_step_of_start(&self, call: &Call, actor: &Actor, file: FileId) -> Option<Checked> {
        self.start_up.note_open(call, actor, file);
        self.start_up.opened_ahead(call, actor, file)
    }

    fn check(&self, opener: &Opener, ino: Ino, is_last_try: bool) -> Result<Checked> {
        let (actor, file) = (opener.actor(), id_of(ino));
        self.prefetch.await_check(file);
        if let Some(checked) = self.checked_ahead(&actor, file) {
            return Ok(checked);
        }
        let looked_up = self.names.read().attr(file);
        let checked = self.files.check_for_reader(&actor, file)?;
        if is_last_try {
            return Ok(checked);
        }
        // If another file has taken the name, the handle belongs on that one's inode.
        self.names.read().resolve(ino)?;
        if opener.flags.contains(TO_EXECUTE) && looked_up.is_none_or(|attr| attr.size != checked.attr.size) {
            return Err(Error::because(Errno::STALE, "the kernel would map the program at its old length"));
        }
        Ok(checked)
    }

    fn attach(
        &self,
        call: &Call,
        ino: Ino,
        opener: Opener,
        checked: Checked,
        is_last_try: bool,
    ) -> Result<Arc<Handle>> {
        let Checked { attr, stamp, content, source } = checked;
        let (actor, open) = (opener.actor(), self.handles.inode(ino));
        let Shortcut { backing, preload } = match (&content, &open) {
            (Some(content), None) => self.shortcut(call, &opener, content)?,
            _ => Shortcut::default(),
        };
        let is_unchanged = || self.names.still_holds(id_of(ino), &stamp);
        let offer = Offer { content: content.clone(), backing };
        let handle = self.handles.attach(ino, opener, attr, offer, is_last_try, is_unchanged)?;
        let inode = &handle.inode;
        if let Some(source) = source {
            self.descriptors.keep(&handle, source);
        }
        if inode.backing_id().is_none() && inode.handles().len() > 1 {
            self.coherence.observe(&actor, inode, &attr);
            self.handles.set_content(inode, content.clone(), is_unchanged);
        }
        if !inode.reads_version_of(&attr) || self.names.read().ino(inode.file) != ino {
            self.coherence.notices.forget_attrs(ino);
        }
        if let Some((content, bytes)) = content.as_ref().zip(preload) {
            self.coherence.pages.preload(inode, content, &bytes);
        }
        if let Some(content) = &content {
            self.access_times.note_use(&actor, content, &attr);
        }
        self.counters.passthrough_opens.add(inode.backing_id().is_some().into());
        Ok(handle)
    }

    /// A reader who takes one cannot be called back, so it is only for files which are not expected to change.
    fn shortcut(&self, call: &Call, opener: &Opener, content: &Content) -> Result<Shortcut> {
        let kernel = self.passthrough.as_ref().filter(|_| content.disk.is_whole());
        let suits_preload =
            self.may_preload && content.size <= MAX_PRELOADED && content.is_whole() && !content.is_mapped();
        // O_DIRECT passes the page cache by, and would hold the reader to the cache disk's alignment.
        if (kernel.is_none() && !suits_preload) || content.size == 0 || opener.flags.contains(OFlags::DIRECT)
        {
            return Ok(Shortcut::default());
        }
        let is_trusted = self.names.read().trusted_attr(content.file).is_some();
        let may_be_polled =
            content.is_small() && !is_trusted && self.start_up.attr(call, content.file).is_none();
        if may_be_polled || !self.names.read().is_expected_to_stay(content.file) {
            return Ok(Shortcut::default());
        }
        let backing = match kernel {
            Some(kernel) => self.pass_through(call, kernel, content)?,
            None => None,
        };
        // Of a file that is not trusted, the kernel asks for the attributes at each read, so nothing would be saved.
        let preload = match backing {
            None if suits_preload && is_trusted => self.read_whole(call, content)?,
            _ => None,
        };
        Ok(Shortcut { backing, preload })
    }

    fn pass_through(&self, call: &Call, kernel: &Arc<Kernel>, content: &Content) -> Result<Option<Backing>> {
        if !self.retries.allows_passthrough() {
            return Ok(None);
        }
        self.store.directory().may_read(call)?;
        let copy = content.disk.open();
        if content.disk.is_due_for_check_at_open() {
            call.may_wait()?;
            content.disk.check();
        }
        Ok(copy.filter(|_| content.disk.is_checked()).and_then(|copy| Backing::open(kernel, copy)))
    }

    fn read_whole(&self, call: &Call, content: &Content) -> Result<Option<Bytes>> {
        if content.disk.bytes() > 0 {
            self.store.directory().may_read(call)?;
        }
        Ok(self.ranges.read_held(content, 0..content.size))
    }

    fn served(&self, file: FileId) -> Served {
        match self.store.get(file) {
            Some(content) if content.is_whole() => Served::Hit,
            _ if self.prefetch.is_in_flight(file) => Served::Late,
            _ => Served::Miss,
        }
    }

    fn announce(&self, file: FileId, reader: Reader, served: Served) {
        let (counters, waited) = (&self.counters, self.lookups.take_wait(file));
        self.stat_ahead.end_streaks(reader.thread);
        self.events.tell(Event::Open { file, reader, served, waited });
        counters.opens.add(1);
        counters.hits.add((served == Served::Hit).into());
        counters.late.add((served == Served::Late).into());
        counters.stalled.add_time(waited);
        counters.open_lookup_wait.add_time(waited);
        counters.pids_hidden.store(reader.thread == 0, Relaxed);
    }

    /// Call it while the handle is still one of its inode's.
    pub fn prepare_close(&self, handle: &Handle) {
        self.coherence.pages.unload(&handle.inode);
    }

    pub fn note_close(&self, handle: &Handle, is_last: bool) {
        let (inode, file, usage) = (&handle.inode, handle.inode.file, handle.usage());
        self.read_ahead.settle(file, &handle.streams, true);
        if let Some(reader) = handle.reader {
            let are_reads_seen = inode.backing_id().is_none() && !inode.was_preloaded();
            let bytes_read = are_reads_seen.then_some(usage.bytes_read);
            self.counters.stalled.add_time(usage.waited);
            self.events.tell(Event::Close { file, reader, waited: usage.waited, bytes_read });
            if usage.skips > 0 {
                self.events.trace(Record::Skipped { file, skips: usage.skips });
            }
        }
        let is_left_alone = is_last && !self.prefetch.is_in_flight(file);
        let Some(content) = inode.content().filter(|content| is_left_alone && !content.disk.is_whole())
        else {
            return;
        };
        if !content.is_small() {
            self.store.memory().drop_passing(&content);
            self.kept_open.drop_unused_content(file);
        } else if !content.is_whole() {
            // The predictor counts a small file as all there or not at all.
            self.store.discard(&content);
        }
    }
}
