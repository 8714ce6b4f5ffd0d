//! `warm`, `pin`, `unpin`, `evict` and `refresh`: one operation on each of some files.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foreread_fuse_shim::Result;
use foreread_predictor::FileId;

use super::batch::Batch;
use crate::events::{Events, Message, Purpose};
use crate::fetch::{Keeper, Prefetch, Rows};
use crate::locator::is_stale;
use crate::metadata::{BACKGROUND, Metadata};
use crate::namespace::Namespace;
use crate::notices::Notices;
use crate::parts::Parts;
use crate::prefetch::Prefetcher;
use crate::source::Actor;
use crate::steer::FileOperation;
use crate::store::Store;

pub struct FileOperations {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    store: Arc<Store>,
    rows: Arc<Rows>,
    keeper: Arc<Keeper>,
    prefetch: Arc<Prefetch>,
    notices: Arc<Notices>,
    events: Arc<Events>,
    prefetcher: Arc<Prefetcher>,
}

impl FileOperations {
    pub fn new(parts: &Parts, prefetcher: Arc<Prefetcher>) -> FileOperations {
        FileOperations {
            names: parts.names.clone(),
            metadata: parts.metadata.clone(),
            store: parts.store.clone(),
            rows: parts.rows.clone(),
            keeper: parts.keeper.clone(),
            prefetch: parts.prefetch.clone(),
            notices: parts.notices.clone(),
            events: parts.events.clone(),
            prefetcher,
        }
    }

    pub fn apply(&self, actor: &Actor, batch: &Batch, operation: FileOperation, mut files: Vec<FileId>) {
        self.keeper.flush();
        match operation {
            FileOperation::Unpin => files.retain(|&file| self.store.is_pinned(file)),
            FileOperation::Evict => files.retain(|&file| self.store.get(file).is_some()),
            _ => {}
        }
        batch.progress.lock().files_total = files.len() as u64;
        batch.in_parallel(&files, |&file| self.visit(actor, batch, operation, file));
        self.events.send(Message::Wake);
        self.notices.await_names();
        self.store.directory().await_deletions();
    }

    fn visit(&self, actor: &Actor, batch: &Batch, operation: FileOperation, file: FileId) {
        let path = self.names.path_of(file);
        let is_trusted = self.names.read().trusted_attr(file).is_some();
        let done = match operation {
            FileOperation::Warm => self.keep(actor, batch, file, false),
            FileOperation::Pin => self.keep(actor, batch, file, true),
            FileOperation::Check if is_trusted => Ok(()),
            FileOperation::Check => self.check(actor, file),
            FileOperation::Unpin | FileOperation::Evict => {
                self.set_pinned(file, false);
                self.store.discard_if(file, |_| operation == FileOperation::Evict);
                Ok(())
            }
            FileOperation::Refresh => self.refresh(actor, file),
        };
        let names = self.names.read();
        let (is_gone, size) = (names.path(file).is_none(), names.attr(file).map_or(0, |attr| attr.size));
        drop(names);
        match done {
            Err(_) if is_gone && operation == FileOperation::Refresh => {}
            Err(error) if is_gone && is_stale(&error) => batch.explain(&path, "it is no longer there".into()),
            Err(error) => batch.fail(&path, error),
            Ok(()) => {}
        }
        let cached = u64::from(self.store.get(file).is_some_and(|content| content.disk.is_whole()));
        let mut progress = batch.progress.lock();
        progress.files_done += 1;
        progress.bytes_done += size;
        progress.files_cached += cached;
        progress.bytes_cached += cached * size;
    }

    fn keep(&self, actor: &Actor, batch: &Batch, file: FileId, pin: bool) -> Result<()> {
        // A copy that is there already must not be evicted while the rest of it is fetched.
        if pin {
            self.set_pinned(file, true);
        }
        let is_cancelled = batch.is_cancelled.clone();
        self.prefetch.whole(actor, file, Purpose::Keep { pin }, true, move || !is_cancelled.load(Relaxed))?;
        if pin {
            self.set_pinned(file, true);
        }
        Ok(())
    }

    fn set_pinned(&self, file: FileId, pinned: bool) {
        let has_changed = self.prefetcher.planner().set_pinned(file, pinned);
        let content = self.store.get(file).filter(|_| has_changed);
        // A pin is the user's word, so it waits for room in the queue.
        if let Some(row) = content.and_then(|content| self.rows.of(&content)) {
            self.store.directory().index().put_surely(row);
        }
    }

    /// Lets go of a copy that the source has moved on from.
    fn check(&self, actor: &Actor, file: FileId) -> Result<()> {
        let attr = self.metadata.stat(&BACKGROUND, actor, file)?;
        self.rows.current(file, &attr);
        Ok(())
    }

    fn refresh(&self, actor: &Actor, file: FileId) -> Result<()> {
        let was_known = self.names.write(|names| {
            names.invalidate(file);
            names.attr(file).is_some()
        });
        if was_known || self.store.get(file).is_some() { self.check(actor, file) } else { Ok(()) }
    }
}
