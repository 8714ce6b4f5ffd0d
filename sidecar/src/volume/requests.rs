//! Asks the source about a name in the table, and copes with its having moved or gone.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_fuse_shim::{Attr, Errno, Error, FileType, Result};
use foreread_predictor::FileId;
use rustix::fs::{Mode, OFlags};

use super::Volume;
use super::clock::Tick;
use super::namespace::{Moment, Subject};
use super::source::{Actor, SourceFile, Traffic, is_failure, join};

/// How often a request looks whether the rename or removal that got in its way has ended.
const CHANGE_POLL: Duration = Duration::from_millis(1);

/// When a request went out. Its answer is no newer than that.
#[derive(Clone, Copy)]
pub struct Asked {
    pub tick: Tick,
    pub moment: Moment,
    /// The name that led to the file.
    pub name: Subject,
    /// Without the wait for any limit.
    pub took: Duration,
}

/// What the source says where a path no longer leads to what it did.
pub fn is_gone(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// Keeps the errors of work on an open descriptor from being taken for those of its path.
pub fn apart<T>(result: rustix::io::Result<T>) -> rustix::io::Result<rustix::io::Result<T>> {
    match result {
        Err(errno) if is_failure(errno) => Err(errno),
        result => Ok(result),
    }
}

/// Opens without waiting for a peer, should a FIFO have taken the file's place.
pub fn open_regular(
    open: impl Fn(OFlags) -> rustix::io::Result<OwnedFd>,
    flags: OFlags,
) -> rustix::io::Result<OwnedFd> {
    match open(flags | OFlags::NONBLOCK | OFlags::NOCTTY) {
        // Someone holds a lease on it, so it is a regular file.
        Err(Errno::WOULDBLOCK) => open(flags),
        result => result,
    }
}

impl Volume {
    /// Runs `request` on the path of `id`, or of `child` in it.
    pub(super) fn on_path<T>(
        &self,
        actor: &Actor,
        id: FileId,
        child: Option<&[u8]>,
        mut request: impl FnMut(&[u8]) -> rustix::io::Result<T>,
    ) -> Result<(rustix::io::Result<T>, Asked)> {
        if self.source.throttle.is_limited() {
            let path = self.state().names.path(id).unwrap_or_default();
            self.source.admit(actor, &path, Traffic::Operation);
        }
        let _no_rename = self.renames.read();
        let state = self.state();
        let path = state.names.path(id).ok_or(Errno::STALE)?;
        let (path, name) = match child {
            Some(child) => (join(&path, child), Subject::name(id, child)),
            None => (path, state.names.subject_of_name(id)),
        };
        let (tick, moment, start) = (self.clock.tick(), state.names.changes.now(), Instant::now());
        drop(state);
        let result = self.source.run(actor, Traffic::Operation, || request(&path));
        Ok((result, Asked { tick, moment, name, took: start.elapsed() }))
    }

    /// Runs `request` on the path of `id`. If that is gone, so is `id`, and ESTALE makes the kernel walk
    /// the path again.
    pub(super) fn on_node<T>(
        &self,
        actor: &Actor,
        id: FileId,
        mut request: impl FnMut(&[u8]) -> rustix::io::Result<T>,
    ) -> Result<(T, Asked)> {
        loop {
            let (errno, asked) = match self.on_path(actor, id, None, &mut request)? {
                (Ok(answer), asked) => return Ok((answer, asked)),
                (Err(errno), asked) if is_gone(errno) && id != FileId::ROOT => (errno, asked),
                (Err(errno), _) => return Err(errno.into()),
            };
            let mut state = self.state();
            if !state.names.changes.since(asked.name, asked.moment) {
                if errno != Errno::NOENT {
                    state.doubt_name(id);
                    state.names.doubt_ancestry(id);
                }
                state.expire_name(id);
                state.forget(id);
                return Err(Errno::STALE.into());
            }
            drop(state);
            std::thread::sleep(CHANGE_POLL);
        }
    }

    /// Runs `request` on a descriptor that names `id` and has not opened it.
    pub(super) fn on_located<T>(
        &self,
        actor: &Actor,
        id: FileId,
        mut request: impl FnMut(&OwnedFd) -> rustix::io::Result<T>,
    ) -> Result<(T, Asked)> {
        let (answer, asked) =
            self.on_node(actor, id, |path| apart(request(&self.source.tree.locate(path)?)))?;
        Ok((answer?, asked))
    }

    /// Asks for the attributes, and records them.
    pub(super) fn stat(&self, actor: &Actor, id: FileId) -> Result<Attr> {
        let (attr, asked) = self.on_node(actor, id, |path| self.source.tree.stat_path(path))?;
        self.state().record(id, &attr, &asked).map(|()| attr)
    }

    /// Opens a regular file. The caller records its attributes.
    pub(super) fn open_source(
        &self,
        actor: &Actor,
        file: FileId,
        flags: OFlags,
    ) -> Result<(Arc<SourceFile>, Attr, Asked)> {
        let tree = &self.source.tree;
        let ((source, attr), asked) = self.on_node(actor, file, |path| {
            let fd = match open_regular(|flags| tree.open(path, flags, Mode::empty()), flags) {
                Err(Errno::ISDIR | Errno::NXIO) => Err(Errno::LOOP),
                opened => opened,
            }?;
            let attr = tree.stat(&fd)?;
            match FileType::from_raw_mode(attr.mode) {
                FileType::RegularFile => Ok((SourceFile { fd, path: path.into() }, attr)),
                // As for a symlink in its place.
                _ => Err(Errno::LOOP),
            }
        })?;
        Ok((Arc::new(source), attr, asked))
    }
}

pub fn is_stale(error: &Error) -> bool {
    *error == Error::Os(Errno::STALE)
}
