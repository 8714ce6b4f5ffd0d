//! Does what the predictor asks of the source.

use std::io::{self, Read};
use std::time::Instant;

use bytes::{Buf, Bytes};
use foreread_fuse_shim::{Error, Result};
use foreread_predictor::index::Manifest;
use foreread_predictor::{Action, Event, FileId, Kind, Outcome};
use rustix::fs::Access;

use crate::volume::Volume;
use crate::volume::cache::chunk_count;
use crate::volume::data::Purpose;
use crate::volume::source::{Actor, Lane, is_failure};

/// A file's chunks, one after another.
struct Chunks<I> {
    rest: I,
    present: Bytes,
}

impl<I: Iterator<Item = Result<Bytes>>> Read for Chunks<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.present.is_empty() {
            self.present = self.rest.next().transpose()?.unwrap_or_default();
        }
        (&mut self.present).reader().read(buffer)
    }
}

impl Volume {
    pub(super) fn act(&self, action: Action) -> Outcome {
        let (Action::Fetch { file: id, user }
        | Action::Revalidate { file: id, user }
        | Action::List { dir: id, user }
        | Action::ReadManifest { file: id, user }) = action;
        let Some(user) = self.source.users.by_id(user) else { return Outcome::Refused };
        let kind = if matches!(action, Action::List { .. }) { Kind::Dir } else { Kind::File };
        if self.state().names.kind(id) != Some(kind) {
            return Outcome::Refused;
        }
        let (actor, start) = (Actor { user, lane: Lane::Ahead }, Instant::now());
        let fetched = match action {
            Action::Fetch { .. } => self.prefetch(&actor, id),
            Action::Revalidate { .. } => self.revalidate(&actor, id),
            Action::List { .. } => self.list(&actor, id).map(|_| Some(0)),
            Action::ReadManifest { .. } => self.read_manifest(&actor, id),
        };
        let took = start.elapsed();
        self.refresh_ancestors(&actor, id);
        match fetched {
            Ok(Some(bytes)) => Outcome::Done { bytes, took },
            Ok(None) => Outcome::Skipped,
            // A name that is gone gives ESTALE too.
            Err(Error::Os(errno)) if is_failure(errno) && self.state().names.kind(id).is_some() => {
                Outcome::Failed
            }
            Err(_) => Outcome::Refused,
        }
    }

    /// Each of these returns the bytes that came from the source, or `None` if it was not asked.
    fn prefetch(&self, actor: &Actor, file: FileId) -> Result<Option<u64>> {
        let Some(fetched) = self.fetch(actor, file, Purpose::Prefetch)? else { return Ok(None) };
        if fetched.object.is_whole() || fetched.object.is_small() {
            return Ok(fetched.bytes);
        }
        self.fill(actor, &self.transfers.reading(file, fetched.object, fetched.source), || true).map(Some)
    }

    fn revalidate(&self, actor: &Actor, file: FileId) -> Result<Option<u64>> {
        let is_held = || {
            let copy = self.state().copies.get(&file).cloned();
            copy.filter(|copy| copy.allows(&actor.user) && copy.is_whole())
        };
        let mut asked = None;
        if is_held().is_some() && self.clock.is_ageing(self.state().names.checked(file)) {
            asked = self.stat(actor, file).map(|_| Some(0))?;
        }
        let Some(object) = is_held() else { return self.prefetch(actor, file) };
        // A copy from an earlier run is read now, so that its open need not.
        if let Some(copy) = object.disk_copy().filter(|copy| !copy.is_checked()) {
            copy.check();
        }
        Ok(asked)
    }

    fn read_manifest(&self, actor: &Actor, file: FileId) -> Result<Option<u64>> {
        let Some(fetched) = self.fetch(actor, file, Purpose::Open)? else { return Ok(None) };
        let (name, size) = (self.state().names.name(file).to_vec(), fetched.object.version.size);
        let reading = self.transfers.reading(file, fetched.object, fetched.source);
        let rest = (0..chunk_count(size)).map(|index| self.chunk(actor, &reading, index));
        let content = Manifest::parse(&name, size, Chunks { rest, present: Bytes::new() });
        self.mailbox.tell(Event::Manifest { file, content });
        Ok(None)
    }

    /// The kernel checks each directory on the way to a file, so those must be fresh as well.
    fn refresh_ancestors(&self, actor: &Actor, id: FileId) {
        let state = self.state();
        let is_ageing = |&dir: &FileId| self.clock.is_ageing(state.names.checked(dir));
        let ageing: Vec<FileId> = state.names.ancestry(id).skip(1).filter(is_ageing).collect();
        drop(state);
        for dir in ageing {
            if let Ok(_turn) = self.refreshes.begin(dir)
                && self.stat(actor, dir).is_ok()
                && self.source.users.acts_as_callers
            {
                let _ = self.check_access(&crate::volume::OWN_CALL, actor, dir, Access::EXEC_OK);
            }
        }
    }
}
