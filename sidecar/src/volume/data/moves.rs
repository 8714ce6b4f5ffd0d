//! Keeps a half-fetched file readable while the mount itself moves its name or its ctime.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foreread_fuse_shim::Attr;
use foreread_predictor::FileId;

use super::Reading;
use crate::volume::Volume;
use crate::volume::namespace::Subject;
use crate::volume::source::{Actor, Freshness, SourceFile, Traffic};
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
    pub fn hold_on_to(&self, source: Arc<SourceFile>) {
        let _ = self.kept_source.set(source);
        self.moves.fetch_add(1, SeqCst);
    }

    pub(super) fn is_version(&self, attr: &Attr) -> bool {
        let (theirs, ours) = (Version::of(attr), self.object.version);
        theirs.has_same_content(&ours)
            && (self.moves.load(SeqCst) > 0
                || (ours.ctime..=self.moved_ctime.load(SeqCst)).contains(&theirs.ctime))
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
        let inode = state.handles.inode(state.names.ino(file))?;
        let (reading, handles) = (inode.reading.clone(), inode.handles.clone());
        drop(state);
        let Some(reading) = reading else {
            handles.iter().for_each(|handle| drop(self.live_source(handle)));
            return None;
        };
        if reading.object.is_whole() {
            return None;
        }
        let user = handles.first().map_or(&actor.user, |first| &first.user).clone();
        let reader = Actor { user, lane: actor.lane };
        let source = self.source_of(&reader, &reading).ok()?;
        self.stat_now(&reader, &source).filter(|attr| reading.is_version(attr))?;
        reading.hold_on_to(source);
        Some((reader, reading))
    }

    fn stat_now(&self, actor: &Actor, source: &SourceFile) -> Option<Attr> {
        let tree = &self.source.tree;
        self.source
            .on_file(actor, source, Traffic::Operation, |fd| tree.stat_after_read(fd, Freshness::FromServer))
            .ok()
    }
}
