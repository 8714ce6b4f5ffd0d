//! `warm`, `pin`, `unpin`, `evict` and `refresh`: one operation on each file at and below some paths.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use foreread_predictor::{FileId, Kind};
use parking_lot::Mutex;

use crate::steer::{FileOperation, Peer, Progress};
use crate::volume::cache::Object;
use crate::volume::data::{Purpose, descriptor_share};
use crate::volume::plan::Message;
use crate::volume::requests::is_stale;
use crate::volume::source::Actor;
use crate::volume::{OWN_CALL, Volume};

const MAX_WORKERS: usize = 64;
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
const MAX_ERRORS: usize = 10;

struct Job<'a> {
    volume: &'a Volume,
    actor: Actor,
    operation: FileOperation,
    progress: Mutex<Progress>,
    is_cancelled: Arc<AtomicBool>,
}

fn fail(progress: &mut Progress, path: PathBuf, cause: String) {
    progress.failures += 1;
    if progress.errors.len() < MAX_ERRORS {
        progress.errors.push((path, cause));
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
                fail(&mut progress, PathBuf::new(), std::io::Error::from(error).to_string());
                return progress;
            }
        };
        let job =
            Job { volume: self, actor, operation, progress: Mutex::default(), is_cancelled: Arc::default() };
        let (running, ended) = sync_channel::<()>(0);
        std::thread::scope(|scope| {
            let work = || {
                job.run(paths);
                drop(running);
            };
            if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, work) {
                fail(&mut job.progress.lock(), PathBuf::new(), error.to_string());
            }
            while ended.recv_timeout(REPORT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let progress = job.progress.lock().clone();
                job.is_cancelled.fetch_or(!report(&progress), Relaxed);
            }
        });
        job.progress.into_inner()
    }
}

impl Job<'_> {
    fn run(&self, paths: &[&Path]) {
        let found = Mutex::new(Vec::new());
        self.in_parallel(paths, |path| {
            if self.operation == FileOperation::Refresh {
                self.doubt_path(path);
            }
            match self.volume.id_at(&self.actor, path, paths.len()) {
                Ok(id) => found.lock().push(id),
                Err(error) => {
                    fail(&mut self.progress.lock(), path.into(), std::io::Error::from(error).to_string())
                }
            }
        });
        let (mut level, mut seen, mut files) = (found.into_inner(), HashSet::new(), Vec::new());
        while !level.is_empty() {
            level.retain(|&id| seen.insert(id));
            let state = self.volume.state();
            let of_kind = |kind| {
                level.iter().copied().filter(|&id| state.names.kind(id) == Some(kind)).collect::<Vec<_>>()
            };
            let dirs = of_kind(Kind::Dir);
            files.extend(of_kind(Kind::File));
            drop(state);
            let below = Mutex::new(Vec::new());
            self.in_parallel(&dirs, |&dir| {
                let ids = self.content_of(dir);
                below.lock().extend_from_slice(&ids);
            });
            level = below.into_inner();
            self.progress.lock().files_total = files.len() as u64;
        }
        self.in_parallel(&files, |&file| self.visit(file));
        self.volume.mailbox.send(Message::Wake);
    }

    fn in_parallel<T: Sync>(&self, items: &[T], each: impl Fn(&T) + Sync) {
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

    /// The path may have been made since the table found it missing.
    fn doubt_path(&self, path: &Path) {
        let mut state = self.volume.state();
        path.iter().try_fold(FileId::ROOT, |dir, name| {
            let child = state.names.child(dir, name.as_encoded_bytes());
            child.or_else(|| {
                state.names.doubt_names(dir, Some(name.as_encoded_bytes()));
                None
            })
        });
    }

    fn note_failure(&self, path: PathBuf, cause: String) {
        fail(&mut self.progress.lock(), path, cause);
    }

    fn content_of(&self, dir: FileId) -> Arc<[FileId]> {
        let mut state = self.volume.state();
        let path = state.path_of(dir);
        if self.operation == FileOperation::Refresh {
            state.names.doubt_names(dir, None);
            state.doubt(dir);
        }
        drop(state);
        let listed = self.volume.listing(&OWN_CALL, &self.actor, dir);
        listed
            .inspect_err(|&error| self.note_failure(path, std::io::Error::from(error).to_string()))
            .unwrap_or_default()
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
        let (copy, is_gone) = (state.copies.get(&file).cloned(), state.names.kind(file).is_none());
        let size = state.names.attr(file).map_or(0, |attr| attr.size);
        drop(state);
        let is_cached = copy.is_some_and(|copy| copy.disk_copy().is_some() && copy.is_whole());
        match done {
            Err(_) if is_gone && self.operation == FileOperation::Refresh => {}
            Err(error) if is_gone && is_stale(&error) => {
                self.note_failure(path, "it is no longer there".into())
            }
            Err(error) => self.note_failure(path, std::io::Error::from(error).to_string()),
            Ok(())
                if self.operation == FileOperation::Pin && !is_cached && !self.is_cancelled.load(Relaxed) =>
            {
                self.note_failure(
                    path,
                    "the cache has no room for it: raise --cache-size, or unpin other files".into(),
                );
            }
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
