//! Speeds up a start that repeats an earlier one, such as an import from an environment on the NAS.
//!
//! Its lookups, listings and opens are made side by side, just ahead of the thread. The thread's own lookups still go to the
//! source, whose client has the answers by then. An open that was made for it serves that thread alone, so it was made after
//! the program began, and no edit before that is missed.

mod sequences;

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Call, Errno, Pool, Result};
use foreread_predictor::{FileId, Learned, UserId};
use parking_lot::Mutex;

pub use sequences::Ask;

use crate::clock::Clock;
use crate::fetch::{Checked, Files};
use crate::metadata::{BACKGROUND, Metadata, Recency};
use crate::namespace::Namespace;
use crate::recent::Recent;
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Freshness, descriptor_share, join};
use crate::store::Store;
use crate::version::Version;
use sequences::{Sequences, Step};

const MAX_WORKERS: usize = 64;
/// How long an answer waits for its thread.
const ANSWER_LIFE: Duration = Duration::from_secs(2);

/// A thread, its user, and a name.
type Key = (u32, UserId, FileId);

pub struct StartUp {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    store: Arc<Store>,
    files: Arc<Files>,
    clock: Clock,
    sequences: Mutex<Sequences>,
    workers: Pool,
    asking: SingleFlight<Key>,
    opened: Recent<Key, Checked>,
    listed: Recent<Key, ()>,
}

impl StartUp {
    pub fn new(
        names: Arc<Namespace>,
        metadata: Arc<dyn Metadata>,
        store: Arc<Store>,
        files: Arc<Files>,
        clock: Clock,
    ) -> StartUp {
        StartUp {
            names,
            metadata,
            store,
            files,
            clock,
            sequences: Mutex::default(),
            workers: Pool::new("start-up", MAX_WORKERS.min(descriptor_share() / 2)),
            asking: SingleFlight::default(),
            opened: Recent::new(ANSWER_LIFE),
            listed: Recent::new(ANSWER_LIFE),
        }
    }

    /// False if it is not a start-up's.
    pub fn restore(&self, learned: &Learned) -> bool {
        self.sequences.lock().restore(learned)
    }

    pub fn save(&self) {
        let mut sequences = self.sequences.lock();
        sequences.keep_recordings();
        sequences
            .take_unsaved()
            .into_iter()
            .for_each(|learned| self.store.directory().index().learn(learned));
    }

    /// The caller is about to ask the source about `id`, or about `child` in it. Threads whose pids are hidden all look alike.
    pub fn note(
        self: &Arc<Self>,
        call: &Call,
        actor: &Actor,
        ask: Ask,
        (id, child): (FileId, Option<&[u8]>),
    ) {
        let Some(path) = (call.can_wait && call.thread != 0).then(|| self.names.read().path(id)).flatten()
        else {
            return;
        };
        let path = child.map(|child| join(&path, child)).unwrap_or(path).into();
        let mut sequences = self.sequences.lock();
        let next = sequences.note(self.clock.now(), call.thread, Step { ask, path });
        sequences
            .take_unsaved()
            .into_iter()
            .for_each(|learned| self.store.directory().index().learn(learned));
        drop(sequences);
        for step in next {
            let (start_up, actor, thread) = (self.clone(), actor.ahead(), call.thread);
            self.workers.spawn(move || _ = start_up.ask_ahead(thread, &actor, &step));
        }
    }

    /// Only an open that a later start may be spared is learned.
    pub fn note_open(self: &Arc<Self>, call: &Call, actor: &Actor, file: FileId) {
        if self.names.read().is_expected_to_stay(file) {
            self.note(call, actor, Ask::Open, (file, None));
        }
    }

    fn ask_ahead(&self, thread: u32, actor: &Actor, step: &Step) -> Result<()> {
        let id = self.find(actor, step)?;
        let key = (thread, actor.user.id, id);
        let Some(_turn) = (step.ask != Ask::Stat).then(|| self.asking.try_turn(key)).flatten() else {
            return Ok(());
        };
        if step.ask == Ask::List {
            self.metadata.list(&BACKGROUND, actor, id, Recency::Now)?;
            self.listed.put(key, ());
        } else if self.store.get(id).is_some_and(|content| content.is_whole()) {
            let checked = self.files.check(actor, id, None)?;
            self.opened.put(key, Checked { source: None, ..checked });
        }
        Ok(())
    }

    /// The source is asked about the names that the table lacks, and about the last if that is the step.
    fn find(&self, actor: &Actor, step: &Step) -> Result<FileId> {
        let mut parts = step
            .path
            .split(|&byte| byte == b'/')
            .filter(|name| !matches!(*name, b"" | b"." | b".."))
            .peekable();
        let mut id = FileId::ROOT;
        while let Some(name) = parts.next() {
            let known =
                self.names.read().child(id, name).filter(|_| step.ask != Ask::Stat || parts.peek().is_some());
            id = match known {
                Some(known) => known,
                None => {
                    self.metadata
                        .find(&BACKGROUND, actor, id, name, Freshness::AsShown)?
                        .ok_or(Errno::NOENT)?
                        .0
                }
            };
        }
        Ok(id)
    }

    /// The open that was made for this thread, if nothing has shown a change since. It waits for one in flight.
    pub fn take_open(&self, call: &Call, actor: &Actor, file: FileId) -> Option<Checked> {
        let key = (call.thread, actor.user.id, file);
        self.asking.await_turn(key);
        let checked = self.opened.take(&key)?;
        let is_shown =
            self.names.read().attr(file).is_some_and(|attr| Version::of(&attr) == Version::of(&checked.attr));
        let is_whole =
            checked.content.as_ref().is_some_and(|content| content.is_whole() && !content.is_outdated());
        let is_unchanged = is_shown && self.names.still_holds(file, &checked.stamp);
        (is_whole && is_unchanged && self.names.read().is_expected_to_stay(file)).then_some(checked)
    }

    /// Whether the directory has just been listed for this thread. It waits for a listing in flight.
    pub fn take_listing(&self, call: &Call, actor: &Actor, dir: FileId) -> bool {
        let key = (call.thread, actor.user.id, dir);
        self.asking.await_turn(key);
        self.listed.take(&key).is_some()
    }

    /// Stops waiting for what the source was asked, as it has been mounted anew.
    pub fn abandon_flights(&self) {
        self.asking.abandon();
    }
}
