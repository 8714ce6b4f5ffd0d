//! The predictor's face: the caller tells it events, and pulls the plan.
//!
//! After any call that takes `&mut self`, and at [`Engine::next_wake`], the caller drains `next_action`,
//! `next_task` (while it has an idle core) and `take_evictions`.
#![allow(unused_variables)]

use crate::store::{NOBODY, Store};
use crate::tree::Tree;
use crate::{
    Action, Answer, EpochReport, Event, FileId, Learned, Outcome, Placement, PlanReport, Settings, Task, Time,
};

pub struct Engine {
    tree: Tree,
    store: Store,
}

impl Engine {
    pub fn new(settings: Settings) -> Engine {
        Engine { tree: Tree::default(), store: Store::new(&settings) }
    }

    /// Takes new budgets. What no longer fits appears in [`Engine::take_evictions`].
    pub fn configure(&mut self, settings: Settings) {
        self.store.configure(&settings);
    }

    pub fn observe(&mut self, now: Time, event: &Event) {
        self.tree.apply(event);
        match *event {
            Event::Open { file, .. } => self.store.opened(file, NOBODY),
            Event::Close { file, .. } => self.store.closed(file),
            Event::Removed { id } => self.store.forget(id),
            _ => {}
        }
    }

    /// The most urgent work on the source, or `None` while the lookahead, the concurrency or the room is
    /// used up. A file that an open missed is the caller's to fetch, and is never asked for here.
    pub fn next_action(&mut self, now: Time) -> Option<Action> {
        None
    }

    pub fn finished(&mut self, now: Time, action: Action, outcome: Outcome) {}

    /// Finds room for a file that was just opened on the source, by a fetch or for a reader that missed.
    /// It counts as checked against the source now. Placing a held file again replaces its room.
    pub fn place(&mut self, now: Time, file: FileId, bytes: u64) -> Placement {
        self.store.place(now, file, bytes, false)
    }

    /// As `place`, for a file that a user asked for: on disk or nowhere. A pinned file is never evicted.
    pub fn place_on_disk(&mut self, now: Time, file: FileId, bytes: u64, pin: bool) -> Placement {
        self.store.place_on_disk(now, file, bytes, pin)
    }

    /// Pins or unpins a file that is on disk.
    pub fn set_pinned(&mut self, file: FileId, pinned: bool) {
        self.store.set_pinned(file, pinned);
    }

    /// A file is on disk from an earlier run, unchecked.
    pub fn restore_file(&mut self, file: FileId, bytes: u64, pinned: bool) {
        self.store.restore(file, bytes, pinned);
    }

    /// The caller no longer holds the file: it changed, was damaged, or could not be stored.
    pub fn dropped(&mut self, file: FileId) {
        self.store.forget(file);
    }

    /// Files to evict now, such as those of the RAM window that have been read.
    pub fn take_evictions(&mut self) -> Vec<FileId> {
        self.store.take_evictions()
    }

    pub fn next_task(&mut self, now: Time) -> Option<Task> {
        None
    }

    pub fn answer(&mut self, now: Time, answer: Answer) {}

    /// When to drain the plan again if nothing happens. `None` once every job is idle.
    pub fn next_wake(&self) -> Option<Time> {
        None
    }

    pub fn report(&self, now: Time) -> PlanReport {
        let Store { disk_bytes, memory_bytes, pinned_bytes, .. } = self.store;
        PlanReport { disk_bytes, memory_bytes, pinned_bytes, ..PlanReport::default() }
    }

    /// Epochs that ended since the last call, each with its stream's sentence.
    pub fn take_finished_epochs(&mut self) -> Vec<(String, EpochReport)> {
        Vec::new()
    }

    /// What was learned since the last call. With `closing`, that includes epochs still under way.
    pub fn take_learned(&mut self, closing: bool) -> Vec<Learned> {
        Vec::new()
    }

    /// Takes a record from an earlier run. One that is damaged or too new is ignored.
    pub fn restore_learned(&mut self, record: &Learned) {}

    pub fn tree(&self) -> &Tree {
        &self.tree
    }
}
