//! Finds names, and says what is known of them.

use std::time::{Duration, Instant};

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Call, Entry, Errno, Error, Ino, Name, Result};
use foreread_predictor::{FileId, Kind};
use foreread_proto::trace::Record;

use super::POLL;
use crate::volume::Volume;
use crate::volume::namespace::Absence;
use crate::volume::plan::Message;
use crate::volume::requests::is_gone;
use crate::volume::source::{Actor, Traffic};
use crate::volume::state::State;
use crate::volume::sweeps::Chore;
use crate::volume::version::Version;

const NAME_MAX: usize = 255;

impl State {
    /// Makes all hard links of a file show one inode number, as programs that copy trees expect.
    pub(super) fn with_link_ino(&mut self, source_ino: u64, mut entry: Entry) -> Entry {
        if entry.attr.nlink > 1
            && entry.attr_ttl.is_zero()
            && !rustix::fs::FileType::from_raw_mode(entry.attr.mode).is_dir()
        {
            let names = &self.names;
            let is_taken = |ino| {
                names.resolve(ino).ok().and_then(|id| names.attr(id)).is_some_and(|a| a.ino != source_ino)
            };
            let shared = self.memos.link_inos.get(&source_ino).copied().filter(|&ino| !is_taken(ino));
            entry.attr.ino = shared.unwrap_or(entry.attr.ino);
            self.memos.link_inos.put(source_ino, entry.attr.ino);
        }
        entry
    }
}

pub(super) fn uncached(ino: Ino, attr: Attr) -> Entry {
    Entry { attr: Attr { ino, ..attr }, attr_ttl: Duration::ZERO, name_ttl: Duration::ZERO }
}

impl Volume {
    pub(super) fn look_up(&self, call: &Call, Name { dir, name }: &Name) -> Result<Entry> {
        if name.len() > NAME_MAX {
            return Err(Errno::NAMETOOLONG.into());
        }
        let actor = self.actor(call)?;
        let dir = self.state().names.resolve(*dir)?;
        self.check_search(call, &actor, dir)?;
        let start = Instant::now();
        let found = self.find(call, &actor, dir, name)?;
        let mut state = self.state();
        state.names.dir_mut(dir).used = self.clock.tick();
        let Some((id, attr)) = found else {
            self.mailbox.send(Message::Record(Record::Missing { thread: call.thread }));
            self.list_if_misses_add_up(&mut state, &actor, dir);
            return Err(Errno::NOENT.into());
        };
        if state.names.kind(id).ok_or(Errno::STALE)? == Kind::File {
            self.note_step(&mut state, call, &actor, Chore::Stat, id);
            if call.can_wait {
                state.memos.lookup_waits.put(id, start.elapsed());
            }
        }
        Ok(state.latest_entry(id, attr))
    }

    /// `None` if there is no such name.
    pub(in crate::volume) fn find(
        &self,
        call: &Call,
        actor: &Actor,
        dir: FileId,
        name: &[u8],
    ) -> Result<Option<(FileId, Attr)>> {
        let state = self.state();
        let absence = match state.names.child(dir, name).map(|id| (id, state.names.fresh_attr(id))) {
            Some((id, Some((attr, _)))) => return Ok(Some((id, attr))),
            Some((_, None)) => Absence::Unknown,
            None => state.names.absence(dir, name),
        };
        drop(state);
        match absence {
            Absence::Certain => Ok(None),
            _ if !call.can_wait => Err(Error::WouldWait),
            Absence::UnlessFound(probe) if !self.probe_case(actor, dir, &probe)? => Ok(None),
            _ => self.find_on_source(actor, dir, name),
        }
    }

    /// Whether the directory may ignore case.
    fn probe_case(&self, actor: &Actor, dir: FileId, probe: &[u8]) -> Result<bool> {
        let ignores_case =
            match self.on_path(actor, dir, Some(probe), |path| self.source.tree.locate(path))?.0 {
                Ok(_) => true,
                Err(Errno::NOENT) => false,
                Err(_) => return Ok(true),
            };
        self.state().names.dir_mut(dir).ignores_case = Some(ignores_case);
        Ok(ignores_case)
    }

    fn find_on_source(&self, actor: &Actor, dir: FileId, name: &[u8]) -> Result<Option<(FileId, Attr)>> {
        self.watch(actor, dir);
        loop {
            let (answer, asked) =
                self.on_path(actor, dir, Some(name), |path| self.source.tree.stat_path(path))?;
            let mut state = self.state();
            match answer {
                _ if state.names.changes.since(asked.name, asked.moment) => drop(state),
                Ok(attr) => {
                    let id = state.found(dir, name, &attr, &asked)?;
                    self.trim_if_crowded(&mut state);
                    return Ok(Some((id, attr)));
                }
                Err(Errno::NOENT) => {
                    state.names.child(dir, name).into_iter().for_each(|id| state.forget(id));
                    state.names.note_missing(dir, name, asked.tick);
                    return Ok(None);
                }
                Err(errno) if is_gone(errno) => {
                    state.names.doubt_ancestry(dir);
                    return Err(Errno::STALE.into());
                }
                Err(errno) => return Err(errno.into()),
            }
            std::thread::sleep(POLL);
        }
    }

    pub(super) fn attributes(&self, call: &Call, ino: Ino) -> Result<Entry> {
        let mut state = self.state();
        let id = state.names.resolve(ino);
        if let Ok(id) = id
            && let Some((attr, ttl)) = state.names.fresh_attr(id)
        {
            let entry = state.entry(id, attr, ttl);
            return Ok(state.with_link_ino(attr.ino, entry));
        }
        drop(state);
        let named = match id {
            Ok(id) => call.may_wait().and_then(|()| self.stat(&self.actor(call)?, id)).map(|attr| (id, attr)),
            Err(stale) => Err(stale),
        };
        let mut state = self.state();
        let error = match named {
            Ok((id, attr)) if state.names.resolve(ino).is_ok() => {
                let entry = state.latest_entry(id, attr);
                return Ok(state.with_link_ino(attr.ino, entry));
            }
            Ok(_) => Errno::STALE.into(),
            Err(Error::WouldWait) => return Err(Error::WouldWait),
            Err(error) => error,
        };
        // An open file outlives its name.
        let inode = state.handles.inode(ino).ok_or(error)?;
        let (saved, live) =
            (inode.attr, inode.handles.iter().find_map(|handle| handle.source.lock().clone()));
        drop(state);
        let Some(source) = live else { return Ok(uncached(ino, saved)) };
        call.may_wait()?;
        let attr = self
            .source
            .on_file(&self.actor(call)?, &source, Traffic::Operation, |fd| self.source.tree.stat(fd))?;
        Ok(uncached(ino, attr))
    }

    pub(super) fn link_target(&self, call: &Call, ino: Ino) -> Result<Bytes> {
        let mut state = self.state();
        let id = state.names.resolve(ino)?;
        let fresh = state.names.fresh_attr(id).map(|(attr, _)| Version::of(&attr));
        if let Some((_, target)) = state.memos.link_targets.get(&id).filter(|(of, _)| Some(*of) == fresh) {
            return Ok(target.clone());
        }
        drop(state);
        call.may_wait()?;
        let ((attr, target), asked) = self.on_located(&self.actor(call)?, id, |fd| {
            Ok((self.source.tree.stat(fd)?, rustix::fs::readlinkat(fd, "", Vec::new())))
        })?;
        let mut state = self.state();
        state.record(id, &attr, &asked)?;
        let target = Bytes::from(target?.into_bytes());
        if Version::of(&attr).is_settled() {
            state.memos.link_targets.put(id, (Version::of(&attr), target.clone()));
        }
        Ok(target)
    }
}
