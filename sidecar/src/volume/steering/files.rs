//! `warm`, `pin`, `unpin`, `evict` and `refresh`: one operation on each file at and below some paths.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use foreread_fuse_shim::Error;
use foreread_predictor::FileId;
use parking_lot::Mutex;

use crate::steer::{FileOperation, Peer, Progress};
use crate::volume::Volume;
use crate::volume::cache::Object;
use crate::volume::data::{Purpose, descriptor_share};
use crate::volume::plan::Message;
use crate::volume::requests::is_stale;
use crate::volume::source::Actor;

const MAX_WORKERS: usize = 64;
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
const MAX_ERRORS: usize = 10;

pub(super) struct Batch<'a> {
    pub volume: &'a Volume,
    pub actor: Actor,
    pub operation: FileOperation,
    pub progress: Mutex<Progress>,
    is_cancelled: Arc<AtomicBool>,
}

fn note_failure(progress: &mut Progress, path: &Path, cause: String) {
    progress.failures += 1;
    if progress.errors.len() < MAX_ERRORS {
        progress.errors.push((path.into(), cause));
    }
}

impl Volume {
    pub(super) fn apply_to_files(
        &self,
        peer: Peer,
        operation: FileOperation,
        paths: &[&Path],
        report: &mut dyn FnMut(&Progress) -> bool,
    ) -> Progress {
        let actor = match self.actor_of(peer) {
            Ok(actor) => actor,
            Err(error) => {
                let mut progress = Progress::default();
                note_failure(&mut progress, Path::new(""), std::io::Error::from(error).to_string());
                return progress;
            }
        };
        let batch = Batch {
            volume: self,
            actor,
            operation,
            progress: Mutex::default(),
            is_cancelled: Arc::default(),
        };
        let (running, ended) = sync_channel::<()>(0);
        std::thread::scope(|scope| {
            let work = || {
                batch.run(paths);
                drop(running);
            };
            if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, work) {
                note_failure(&mut batch.progress.lock(), Path::new(""), error.to_string());
            }
            while ended.recv_timeout(REPORT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let progress = batch.progress.lock().clone();
                batch.is_cancelled.fetch_or(!report(&progress), Relaxed);
            }
        });
        batch.progress.into_inner()
    }
}

impl Batch<'_> {
    fn run(&self, paths: &[&Path]) {
        let mut files = self.select(paths);
        match self.operation {
            FileOperation::Unpin => files.retain(|&file| self.volume.state().names.is_pinned(file)),
            FileOperation::Evict => files.retain(|&file| self.volume.state().copies.contains_key(&file)),
            _ => {}
        }
        self.progress.lock().files_total = files.len() as u64;
        self.in_parallel(&files, |&file| self.visit(file));
        self.volume.mailbox.send(Message::Wake);
    }

    pub fn in_parallel<T: Sync>(&self, items: &[T], each: impl Fn(&T) + Sync) {
        let next = AtomicUsize::new(0);
        let work = || {
            let mine = std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed)));
            mine.take_while(|_| !self.is_cancelled.load(Relaxed)).for_each(&each);
        };
        std::thread::scope(|scope| {
            for _ in 1..items.len().min(MAX_WORKERS).min(descriptor_share() / 2) {
                let _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }

    pub fn fail(&self, path: &Path, error: Error) {
        note_failure(&mut self.progress.lock(), path, std::io::Error::from(error).to_string());
    }

    fn visit(&self, file: FileId) {
        let (volume, path) = (self.volume, self.volume.state().path_of(file));
        let done = match self.operation {
            FileOperation::Warm => self.keep(file, false),
            FileOperation::Pin => self.keep(file, true),
            FileOperation::Check if volume.state().names.fresh_attr(file).is_some() => Ok(()),
            FileOperation::Check => volume.stat(&self.actor, file).map(drop),
            FileOperation::Unpin | FileOperation::Evict => {
                self.set_pinned(file, false);
                if self.operation == FileOperation::Evict {
                    volume.state().discard(file);
                }
                Ok(())
            }
            FileOperation::Refresh => self.refresh(file),
        };
        let state = volume.state();
        let (copy, is_gone) = (state.copies.get(&file).cloned(), state.names.path(file).is_none());
        let size = state.names.attr(file).map_or(0, |attr| attr.size);
        drop(state);
        let is_cached = copy.is_some_and(|copy| copy.disk_copy().is_some() && copy.is_whole());
        let explain = |cause: &str| note_failure(&mut self.progress.lock(), &path, cause.into());
        match done {
            Err(_) if is_gone && self.operation == FileOperation::Refresh => {}
            Err(error) if is_gone && is_stale(&error) => explain("it is no longer there"),
            Err(error) => self.fail(&path, error),
            Ok(()) => {}
        }
        let mut progress = self.progress.lock();
        (progress.files_done, progress.bytes_done) = (progress.files_done + 1, progress.bytes_done + size);
        if is_cached {
            (progress.files_cached, progress.bytes_cached) =
                (progress.files_cached + 1, progress.bytes_cached + size);
        }
    }

    fn keep(&self, file: FileId, pin: bool) -> foreread_fuse_shim::Result<()> {
        let volume = self.volume;
        let Some(fetched) = volume.fetch(&self.actor, file, Purpose::Keep { pin })? else { return Ok(()) };
        if pin {
            self.set_pinned(file, true);
        }
        if !fetched.object.is_whole() && !fetched.object.is_small() {
            let (reading, is_cancelled) =
                (volume.transfers.reading(file, fetched.object, fetched.source), self.is_cancelled.clone());
            volume.fill(&self.actor, &reading, move || !is_cancelled.load(Relaxed))?;
        }
        Ok(())
    }

    fn set_pinned(&self, file: FileId, pinned: bool) {
        let mut planner = self.volume.planner();
        let mut state = self.volume.state();
        let copy: Option<Arc<Object>> =
            state.copies.get(&file).filter(|copy| copy.disk_copy().is_some()).cloned();
        if state.names.is_pinned(file) == pinned || (pinned && copy.is_none()) {
            return;
        }
        state.names.set_pinned(file, pinned);
        planner.engine.set_pinned(file, pinned);
        drop((planner, state));
        // A pin is the user's word, so it waits for room in the queue.
        copy.and_then(|copy| self.volume.row_of(file, &copy))
            .into_iter()
            .for_each(|row| self.volume.store.index.put_surely(row));
    }

    fn refresh(&self, file: FileId) -> foreread_fuse_shim::Result<()> {
        let mut state = self.volume.state();
        let was_known = state.names.attr(file).is_some() || state.copies.contains_key(&file);
        state.doubt(file);
        drop(state);
        if was_known { self.volume.stat(&self.actor, file).map(drop) } else { Ok(()) }
    }
}
