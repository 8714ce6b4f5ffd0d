//! Speeds up a start that repeats an earlier one, such as an import from an environment on the NAS.
//!
//! Its lookups, listings and opens are made side by side, just ahead of the thread. Each answer serves that thread alone, so
//! it was got after the program began, and no edit before that is missed. Lookups of what is no part of a program still go
//! to the source, whose client has the answers by then.

mod sequences;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Call, Errno, Pool, Result};
use foreread_predictor::{FileId, Kind, Learned, UserId};
use parking_lot::Mutex;

use crate::clock::{Clock, Tick};
use crate::fetch::{Checked, Files, KeptOpen};
use crate::metadata::{BACKGROUND, Metadata, Recency};
use crate::namespace::{Namespace, RequestStamp, Subject};
use crate::recent::Recent;
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Freshness, descriptor_share, join};
use crate::store::Store;
use crate::version::Version;
use sequences::{Ask, Sequences, Step};

const MAX_WORKERS: usize = 64;
/// How long an answer waits for its thread.
const ANSWER_LIFE: Duration = Duration::from_secs(2);

/// A thread, its user, and a name.
type Key = (u32, UserId, Subject);

pub struct StartUp {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    store: Arc<Store>,
    files: Arc<Files>,
    kept_open: Arc<KeptOpen>,
    clock: Clock,
    sequences: Mutex<Sequences>,
    workers: Pool,
    asking: SingleFlight<Key>,
    opened: Recent<Key, Checked>,
    listed: Recent<Key, ()>,
    absent: Recent<Key, RequestStamp>,
    link_targets: Recent<Key, (Version, Bytes)>,
    /// When each thread was found to repeat a start.
    repeating: Recent<u32, Tick>,
}

impl StartUp {
    pub fn new(
        names: Arc<Namespace>,
        metadata: Arc<dyn Metadata>,
        store: Arc<Store>,
        files: Arc<Files>,
        kept_open: Arc<KeptOpen>,
        clock: Clock,
    ) -> StartUp {
        StartUp {
            names,
            metadata,
            store,
            files,
            kept_open,
            clock,
            sequences: Mutex::default(),
            workers: Pool::new("start-up", MAX_WORKERS.min(descriptor_share() / 2)),
            asking: SingleFlight::default(),
            opened: Recent::new(ANSWER_LIFE),
            listed: Recent::new(ANSWER_LIFE),
            absent: Recent::new(ANSWER_LIFE),
            link_targets: Recent::new(ANSWER_LIFE),
            repeating: Recent::new(ANSWER_LIFE),
        }
    }

    /// False if it is not a start-up's.
    pub fn restore(&self, learned: &Learned) -> bool {
        self.sequences.lock().restore(learned)
    }

    pub fn save(&self) {
        let mut sequences = self.sequences.lock();
        sequences.keep_recordings();
        self.store_new(&mut sequences);
    }

    fn store_new(&self, sequences: &mut Sequences) {
        for learned in sequences.take_unsaved() {
            self.store.directory().index().learn(learned);
        }
    }

    /// Only what is expected to stay as it is may be learned. The source's client remembers what it is asked ahead, and
    /// would otherwise hide from the thread what another machine does meanwhile.
    pub fn note_lookup(
        self: &Arc<Self>,
        call: &Call,
        actor: &Actor,
        name: (FileId, &[u8]),
        found: Option<FileId>,
    ) {
        if !self.is_followed(call) {
            return;
        }
        let (dir, name) = name;
        let names = self.names.read();
        let ask = match found {
            Some(id) if names.is_expected_to_stay(id) => Ask::Stat,
            None if names.is_expected_to_lack(dir, name) => Ask::Probe,
            _ => return,
        };
        drop(names);
        self.note(call, actor, ask, (dir, Some(name)));
    }

    pub fn note_open(self: &Arc<Self>, call: &Call, actor: &Actor, file: FileId) {
        if self.is_followed(call) && self.names.read().is_expected_to_stay(file) {
            self.note(call, actor, Ask::Open, (file, None));
        }
    }

    pub fn note_listing(self: &Arc<Self>, call: &Call, actor: &Actor, dir: FileId) {
        self.note(call, actor, Ask::List, (dir, None));
    }

    /// A call that needs no word from the source is worth no step, unless it is the start's own doing that it needs none.
    fn is_followed(&self, call: &Call) -> bool {
        // Threads whose pids are hidden all look alike.
        call.thread != 0 && (call.can_wait || self.is_repeating(call.thread))
    }

    /// The step is about `id`, or about `child` in it.
    fn note(self: &Arc<Self>, call: &Call, actor: &Actor, ask: Ask, (id, child): (FileId, Option<&[u8]>)) {
        if !self.is_followed(call) {
            return;
        }
        let Some(path) = self.names.read().path(id) else { return };
        let path = child.map(|child| join(&path, child)).unwrap_or(path).into();
        let mut sequences = self.sequences.lock();
        let next = sequences.note(self.clock.now(), call.thread, Step { ask, path });
        if !next.is_empty() {
            let began = self.began(call.thread).unwrap_or_else(|| self.clock.tick());
            self.repeating.put(call.thread, began);
        }
        self.store_new(&mut sequences);
        drop(sequences);
        for step in next {
            let (start_up, actor, thread) = (self.clone(), actor.ahead(), call.thread);
            self.workers.spawn(move || _ = start_up.ask_ahead(thread, &actor, &step));
        }
    }

    fn ask_ahead(&self, thread: u32, actor: &Actor, step: &Step) -> Result<()> {
        let is_plain = |name: &&[u8]| !matches!(*name, b"" | b"." | b"..");
        let path: Vec<&[u8]> = step.path.split(|&byte| byte == b'/').filter(is_plain).collect();
        let key_of = |subject| (thread, actor.user.id, subject);
        match (step.ask, path.split_last()) {
            (Ask::Stat, Some((name, above))) => {
                let found = self.find(actor, self.follow(actor, above)?, name)?;
                let link = found.filter(|&id| self.names.read().kind(id) == Some(Kind::Symlink));
                link.map_or(Ok(()), |link| self.read_link_ahead(key_of(Subject::File(link)), actor, link))
            }
            (Ask::Probe, Some((name, above))) => {
                let dir = self.follow(actor, above)?;
                self.probe_ahead(key_of(Subject::name(dir, name)), actor, dir, name)
            }
            (Ask::Open, _) => {
                let file = self.follow(actor, &path)?;
                self.open_ahead(key_of(Subject::File(file)), actor, file)
            }
            (Ask::List, _) => {
                let dir = self.follow(actor, &path)?;
                self.list_ahead(key_of(Subject::File(dir)), actor, dir)
            }
            (Ask::Stat | Ask::Probe, None) => Ok(()),
        }
    }

    fn probe_ahead(&self, key: Key, actor: &Actor, dir: FileId, name: &[u8]) -> Result<()> {
        let Some(_turn) = self.asking.try_turn(key) else { return Ok(()) };
        let stamp = self.names.read().stamp();
        if self.find(actor, dir, name)?.is_none() {
            self.absent.put(key, stamp);
        }
        Ok(())
    }

    fn open_ahead(&self, key: Key, actor: &Actor, file: FileId) -> Result<()> {
        let Some(_turn) = self.asking.try_turn(key) else { return Ok(()) };
        if self.store.get(file).is_none() {
            return Ok(());
        }
        let checked = self.files.check(actor, file, None)?;
        // This must follow the check, since a new mount has no attributes of the file before it.
        if !self.names.read().is_expected_to_stay(file) {
            return Ok(());
        }
        match &checked.content {
            Some(content) if !content.is_whole() => self.kept_open.keep(actor, &checked),
            Some(content) if content.disk.is_due_for_check_at_open() => content.disk.check(),
            _ => {}
        }
        self.opened.put(key, Checked { source: None, ..checked });
        Ok(())
    }

    fn read_link_ahead(&self, key: Key, actor: &Actor, link: FileId) -> Result<()> {
        let Some(version) = self.shown_version(link) else { return Ok(()) };
        let target = self.metadata.link_target(&BACKGROUND, actor, link)?;
        self.link_targets.put(key, (version, target));
        Ok(())
    }

    fn shown_version(&self, id: FileId) -> Option<Version> {
        self.names.read().attr(id).map(|attr| Version::of(&attr))
    }

    fn list_ahead(&self, key: Key, actor: &Actor, dir: FileId) -> Result<()> {
        let Some(_turn) = self.asking.try_turn(key) else { return Ok(()) };
        self.metadata.list(&BACKGROUND, actor, dir, Recency::Now)?;
        self.listed.put(key, ());
        Ok(())
    }

    fn find(&self, actor: &Actor, dir: FileId, name: &[u8]) -> Result<Option<FileId>> {
        let found = self.metadata.find(&BACKGROUND, actor, dir, name, Freshness::AsShown)?;
        Ok(found.map(|(id, _)| id))
    }

    /// The source is asked only about the names that the table lacks.
    fn follow(&self, actor: &Actor, path: &[&[u8]]) -> Result<FileId> {
        let mut id = FileId::ROOT;
        for name in path {
            let known = self.names.read().child(id, name);
            id = match known {
                Some(known) => known,
                None => self.find(actor, id, name)?.ok_or(Errno::NOENT)?,
            };
        }
        Ok(id)
    }

    /// Whether the thread is in the middle of a start that is known.
    pub fn is_repeating(&self, thread: u32) -> bool {
        self.began(thread).is_some()
    }

    fn began(&self, thread: u32) -> Option<Tick> {
        self.repeating.with(&thread, |began| *began)
    }

    /// The attributes of a part of a program, if the source has given them during this thread's start.
    pub fn attr(&self, call: &Call, id: FileId) -> Option<Attr> {
        let began = self.began(call.thread)?;
        self.names.read().program_attr_since(id, began)
    }

    /// As `attr`, by name.
    pub fn child(&self, call: &Call, dir: FileId, name: &[u8]) -> Option<(FileId, Attr)> {
        let began = self.began(call.thread)?;
        let names = self.names.read();
        let id = names.child(dir, name)?;
        Some((id, names.program_attr_since(id, began)?))
    }

    /// Whether the name has just been found absent for this thread, and nothing has shown a change since. A call that can
    /// wait does so for a probe in flight.
    pub fn lacks(&self, call: &Call, actor: &Actor, dir: FileId, name: &[u8]) -> bool {
        if !self.is_repeating(call.thread) {
            return false;
        }
        let subject = Subject::name(dir, name);
        let key = (call.thread, actor.user.id, subject);
        if call.can_wait {
            self.asking.await_turn(key);
        }
        let Some(stamp) = self.absent.with(&key, |stamp| *stamp) else { return false };
        let names = self.names.read();
        names.child(dir, name).is_none()
            && !names.has_changed(subject, &stamp)
            && names.is_expected_to_lack(dir, name)
    }

    /// The open that was made for this thread, if nothing has shown a change since. A call that can wait does so for one
    /// in flight.
    pub fn opened_ahead(&self, call: &Call, actor: &Actor, file: FileId) -> Option<Checked> {
        let key = (call.thread, actor.user.id, Subject::File(file));
        if call.can_wait {
            self.asking.await_turn(key);
        }
        let opened = self.opened.with(&key, |checked| checked.clone())?;
        let checked = self.kept_open.with_descriptor(actor, opened)?;
        let is_current = checked.content.as_ref().is_some_and(|content| !content.is_outdated());
        let is_shown = self.shown_version(file) == Some(Version::of(&checked.attr));
        let is_unchanged = is_current && is_shown && self.names.still_holds(file, &checked.stamp);
        (is_unchanged && self.names.read().is_expected_to_stay(file)).then_some(checked)
    }

    /// What was read for this thread of a link that is at rest, and still the same.
    pub fn link_target(&self, call: &Call, actor: &Actor, link: FileId) -> Option<Bytes> {
        let key = (call.thread, actor.user.id, Subject::File(link));
        let (version, target) = self.link_targets.with(&key, |read| read.clone())?;
        let is_unchanged = self.shown_version(link) == Some(version);
        (is_unchanged && self.names.read().is_expected_to_stay(link)).then_some(target)
    }

    /// An open that was made ahead serves once.
    pub fn forget_open(&self, call: &Call, actor: &Actor, file: FileId) {
        self.opened.take(&(call.thread, actor.user.id, Subject::File(file)));
    }

    /// Whether the directory has just been listed for this thread. It waits for a listing in flight.
    pub fn take_listing(&self, call: &Call, actor: &Actor, dir: FileId) -> bool {
        let key = (call.thread, actor.user.id, Subject::File(dir));
        self.asking.await_turn(key);
        self.listed.take(&key).is_some()
    }

    /// Stops waiting for what the source was asked, as it has been mounted anew.
    pub fn abandon_flights(&self) {
        self.asking.abandon();
    }
}
