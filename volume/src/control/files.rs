//! `warm`, `pin`, `unpin`, `evict` and `refresh`: one operation on each of some files.

use std::sync::atomic::Ordering::Relaxed;

use foreread_fuse_shim::Result;
use foreread_predictor::FileId;

use super::batch::Batch;
use crate::events::{Message, Purpose};
use crate::fetch::{Fetcher, is_stale};
use crate::prefetch::Prefetcher;
use crate::source::Actor;
use crate::steer::FileOperation;

pub struct Operation<'a> {
    pub fetch: Fetcher,
    pub prefetcher: &'a Prefetcher,
    pub actor: &'a Actor,
    pub batch: &'a Batch,
    pub kind: FileOperation,
}

impl Operation<'_> {
    pub fn apply(&self, mut files: Vec<FileId>) {
        let fetch = self.fetch;
        fetch.write_behind.flush();
        match self.kind {
            FileOperation::Unpin => files.retain(|&file| fetch.cache.is_pinned(file)),
            FileOperation::Evict => files.retain(|&file| fetch.cache.get(file).is_some()),
            _ => {}
        }
        self.batch.progress.lock().files_total = files.len() as u64;
        self.batch.in_parallel(&files, |&file| self.visit(file));
        fetch.events.send(Message::Wake);
        fetch.await_notices();
        fetch.cache.store.await_deletions();
    }

    fn visit(&self, file: FileId) {
        let (fetch, path) = (self.fetch, self.fetch.names.path_of(file));
        let is_fresh = fetch.names.read().fresh_attr(file).is_some();
        let done = match self.kind {
            FileOperation::Warm => self.keep(file, false),
            FileOperation::Pin => self.keep(file, true),
            FileOperation::Check if is_fresh => Ok(()),
            FileOperation::Check => fetch.stat(self.actor, file).map(drop),
            FileOperation::Unpin | FileOperation::Evict => {
                self.set_pinned(file, false);
                fetch.cache.discard_if(file, |_| self.kind == FileOperation::Evict);
                Ok(())
            }
            FileOperation::Refresh => self.refresh(file),
        };
        let names = fetch.names.read();
        let (is_gone, size) = (names.path(file).is_none(), names.attr(file).map_or(0, |attr| attr.size));
        drop(names);
        match done {
            Err(_) if is_gone && self.kind == FileOperation::Refresh => {}
            Err(error) if is_gone && is_stale(&error) => {
                self.batch.explain(&path, "it is no longer there".into())
            }
            Err(error) => self.batch.fail(&path, error),
            Ok(()) => {}
        }
        let cached = u64::from(fetch.cache.get(file).is_some_and(|copy| copy.is_whole_on_disk()));
        let mut progress = self.batch.progress.lock();
        (progress.files_done, progress.bytes_done) = (progress.files_done + 1, progress.bytes_done + size);
        (progress.files_cached, progress.bytes_cached) =
            (progress.files_cached + cached, progress.bytes_cached + cached * size);
    }

    fn keep(&self, file: FileId, pin: bool) -> Result<()> {
        let is_cancelled = self.batch.is_cancelled.clone();
        // A copy that is there already must not be evicted while the rest of it is fetched.
        pin.then(|| self.set_pinned(file, true));
        self.fetch
            .files
            .fetch_whole(self.actor, file, Purpose::Keep { pin }, move || !is_cancelled.load(Relaxed))?;
        pin.then(|| self.set_pinned(file, true));
        Ok(())
    }

    fn set_pinned(&self, file: FileId, pinned: bool) {
        let has_changed = self.prefetcher.planner().set_pinned(file, pinned);
        let copy = self.fetch.cache.get(file).filter(|_| has_changed);
        // A pin is the user's word, so it waits for room in the queue.
        if let Some(row) = copy.and_then(|copy| self.fetch.write_behind.row(file, &copy)) {
            self.fetch.cache.store.index.put_surely(row);
        }
    }

    fn refresh(&self, file: FileId) -> Result<()> {
        let (fetch, is_open) = (self.fetch, !self.fetch.handles.inodes_of(file).is_empty());
        let was_known = fetch.write(|names| {
            names.invalidate(file);
            // Its readers may keep a version that the name no longer has.
            is_open.then(|| names.expire_name(file));
            names.attr(file).is_some()
        });
        if was_known || fetch.cache.get(file).is_some() {
            fetch.stat(self.actor, file).map(drop)
        } else {
            Ok(())
        }
    }
}
