//! Opens files and closes handles.
//!
//! An open that cannot share the mode of its inode's other handles gives the name an inode of the next incarnation, and
//! answers ESTALE. The kernel then looks the path up again, and repeats the open.

use std::sync::Arc;

use foreread_fuse_shim::{Call, Errno, Error, HandleId, Ino, Opened, Result};
use foreread_predictor::Kind;
use rustix::fs::OFlags;

use super::readers::Readers;
use super::retries::{Attempt, Retries};
use super::routes::Routes;
use super::writers::Writers;
use crate::counters::Counters;
use crate::gates::Gates;
use crate::handles::{Descriptors, Handle, Handles, Offer, Opener, source_flags};
use crate::locator::is_stale;
use crate::namespace::{Namespace, id_of};
use crate::source::{Client, Freshness};

pub struct Opens {
    pub names: Arc<Namespace>,
    pub client: Arc<Client>,
    pub gates: Arc<Gates>,
    pub handles: Arc<Handles>,
    pub descriptors: Arc<Descriptors>,
    pub counters: Arc<Counters>,
    pub retries: Arc<Retries>,
    pub routes: Arc<Routes>,
    pub writers: Arc<Writers>,
    pub readers: Readers,
}

impl Opens {
    pub fn open(&self, call: &Call, ino: Ino, flags: OFlags) -> Result<Opened> {
        if call.resent {
            self.close(call.id);
        }
        let opener = Opener { id: call.id, user: self.client.users().of(call)?, flags, reader: None };
        let (attempt, writes) = (self.retries.attempt(call, ino), opener.writes());
        let _timer = writes.then(|| self.counters.write_wait.time(call));
        let mut opened = self.open_behind_gate(call, ino, opener, attempt);
        if attempt == Attempt::Last
            && !writes
            && opened.as_ref().is_err_and(is_stale)
            && self.names.read().kind(id_of(ino)).is_none()
        {
            opened = Err(Error::because(Errno::NOENT, "the name has gone again since it was looked up"));
        }
        match &opened {
            Err(error) if is_stale(error) => self.retries.note_refused(call, ino, writes),
            Err(Error::WouldWait) => {}
            _ if attempt != Attempt::First => self.retries.end(call, ino),
            _ => {}
        }
        opened.map(|handle| self.routes.opened(&handle))
    }

    fn open_behind_gate(
        &self,
        call: &Call,
        ino: Ino,
        opener: Opener,
        attempt: Attempt,
    ) -> Result<Arc<Handle>> {
        let is_last_try = attempt != Attempt::First;
        let _gate = self.gates.open(id_of(ino), is_last_try, call.can_wait).ok_or(Error::WouldWait)?;
        let names = self.names.read();
        // On the last try, whichever file has the name will do.
        let has_successor = attempt == Attempt::Last && names.kind(id_of(ino)) == Some(Kind::File);
        let named = names.resolve(ino);
        drop(names);
        match named {
            Err(_) if attempt == Attempt::LastOfSameInode => {
                call.may_wait().and_then(|()| self.reopen(ino, opener))
            }
            Err(error) if !has_successor => Err(error),
            _ if opener.writes() => {
                call.may_wait().and_then(|()| self.writers.open(ino, opener, is_last_try))
            }
            _ => self.readers.open(call, ino, opener, is_last_try),
        }
    }

    /// Opens once more a file that is open and has no name.
    fn reopen(&self, ino: Ino, opener: Opener) -> Result<Arc<Handle>> {
        let inode =
            self.handles.inode(ino).ok_or_else(|| Error::because(Errno::STALE, "the file has gone"))?;
        let source = self.descriptors.reopen(&opener.actor(), &inode, source_flags(opener.flags))?;
        let attr = self.client.stat(&opener.actor(), &source, Freshness::AsShown)?;
        let handle = match opener.writes() {
            true => self.writers.attach(ino, opener, source.clone(), attr)?,
            false => self.handles.attach(ino, opener, attr, Offer::default(), true, || true)?,
        };
        self.descriptors.keep(&handle, source.clone());
        self.descriptors.stash(&handle, &source);
        Ok(handle)
    }

    /// It never waits for the source.
    pub fn close(&self, id: HandleId) {
        let Ok(handle) = self.handles.get(id) else { return };
        match handle.writes() {
            true => self.writers.note_unseen_writes(&handle),
            false => self.readers.prepare_close(&handle),
        }
        let Some((handle, is_last)) = self.handles.detach(id) else { return };
        self.descriptors.close(&handle);
        match handle.writes() {
            true => self.writers.note_close(&handle),
            false => self.readers.note_close(&handle, is_last),
        }
    }
}
