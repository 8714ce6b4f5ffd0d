//! Keeps an open file readable, in this server and the next, when the mount itself moves its name or its ctime.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foreread_fuse_shim::Attr;
use foreread_predictor::FileId;

use super::Reading;
use crate::volume::Volume;
use crate::volume::locker::{ALL_READERS, Key};
use crate::volume::namespace::Subject;
use crate::volume::source::{Actor, Freshness, SourceFile, Traffic};
use crate::volume::state::State;
use crate::volume::version::Version;

/// Lasts while the mount moves a file's name or ctime. Dropping it takes the state's lock, and may ask the source.
#[must_use]
pub struct Moving<'a> {
    volume: &'a Volume,
    file: FileId,
    held: Option<(Actor, Arc<Reading>)>,
}

impl Drop for Moving<'_> {
    fn drop(&mut self) {
        if let Some((reader, reading)) = &self.held {
            let after = reading.kept_source.get().and_then(|source| self.volume.stat_now(reader, source));
            if let Some(attr) = after.filter(|attr| reading.is_version(attr)) {
                reading.moved_ctime.fetch_max(attr.ctime, SeqCst);
            }
            reading.moves.fetch_sub(1, SeqCst);
        }
        self.volume.state().names.changes.end(Subject::Moorings(self.file));
    }
}

impl Reading {
    /// From now on it reads through this descriptor, and takes any ctime until the move is over.
    fn hold_on_to(&self, source: Arc<SourceFile>) {
        let _ = self.kept_source.set(source);
        self.moves.fetch_add(1, SeqCst);
    }

    /// As `hold_on_to`, for a move that began without it. The first ctime that it sees afterwards stands.
    pub fn catch_up_through(&self, source: Arc<SourceFile>) {
        let _ = self.kept_source.set(source);
        self.has_missed_a_move.store(true, SeqCst);
    }

    pub(super) fn is_version(&self, attr: &Attr) -> bool {
        let (theirs, ours) = (Version::of(attr), self.object.version);
        theirs.has_same_content(&ours)
            && (self.moves.load(SeqCst) > 0
                || self.has_missed_a_move.load(SeqCst)
                || (ours.ctime..=self.moved_ctime.load(SeqCst)).contains(&theirs.ctime))
    }
}

impl State {
    pub(in crate::volume) fn is_moving(&self, file: FileId) -> bool {
        self.names.changes.since(Subject::Moorings(file), self.names.changes.now())
    }

    pub(in crate::volume) fn bequeath(&mut self, key: Key, source: &SourceFile) {
        if self.handles.is_open(key) {
            self.locker.put(key, &source.fd);
        }
    }
}

impl Volume {
    /// Call it before the mount moves a file's name or its ctime, so that its open handles can read on.
    /// An open that comes too late for this sees the move, and looks after itself.
    pub(in crate::volume) fn keep_readable(&self, actor: &Actor, file: FileId) -> Moving<'_> {
        self.state().names.changes.begin(Subject::Moorings(file));
        Moving { volume: self, file, held: self.keep_sources(actor, file) }
    }

    fn keep_sources(&self, actor: &Actor, file: FileId) -> Option<(Actor, Arc<Reading>)> {
        let state = self.state();
        let ino = state.names.ino(file);
        let inode = state.handles.inode(ino).filter(|inode| inode.backing.is_none())?;
        let (reading, handles) = (inode.reading.clone(), inode.handles.clone());
        drop(state);
        let Some(reading) = reading else {
            for handle in handles {
                let _ =
                    self.live_source(&handle).map(|source| self.state().bequeath((ino, handle.id), &source));
            }
            return None;
        };
        let user = handles.first().map_or(&actor.user, |first| &first.user).clone();
        let reader = Actor { user, lane: actor.lane };
        let source = self.source_of(&reader, &reading).ok()?;
        self.stat_now(&reader, &source).filter(|attr| reading.is_version(attr))?;
        self.state().bequeath((ino, ALL_READERS), &source);
        (!reading.object.is_whole()).then(|| reading.hold_on_to(source))?;
        Some((reader, reading))
    }

    /// Lets go of what was kept for handles that are closed. After a restart, it gives the others theirs.
    pub(in crate::volume) fn sift_locker(&self, state: &mut State, is_restart: bool) {
        let State { locker, handles, .. } = state;
        let take = |(ino, id), fd| {
            let source = Arc::new(SourceFile { fd, path: Vec::new() });
            match (handles.inode(ino).and_then(|inode| inode.reading.as_ref()), handles.get(id)) {
                (Some(reading), _) if is_restart => reading.catch_up_through(source),
                (None, Ok((handle, _))) if is_restart => *handle.source.lock() = Some(source),
                _ => self.transfers.descriptors.close(source),
            }
        };
        locker.sift(|key| handles.is_open(key), take);
    }

    /// Asks the server whether the file is still the reading's version.
    pub(super) fn is_unchanged(&self, reading: &Reading, fd: &OwnedFd) -> rustix::io::Result<bool> {
        let catches_up = reading.has_missed_a_move.load(SeqCst) && !self.state().is_moving(reading.file);
        let attr = self.source.tree.stat_after_read(fd, Freshness::FromServer)?;
        let is_unchanged = reading.is_version(&attr);
        if is_unchanged && catches_up {
            reading.moved_ctime.fetch_max(attr.ctime, SeqCst);
            reading.has_missed_a_move.store(false, SeqCst);
        }
        Ok(is_unchanged)
    }

    fn stat_now(&self, actor: &Actor, source: &SourceFile) -> Option<Attr> {
        let tree = &self.source.tree;
        self.source
            .on_file(actor, source, Traffic::Operation, |fd| tree.stat_after_read(fd, Freshness::FromServer))
            .ok()
    }
}
