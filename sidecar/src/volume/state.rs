//! All that the mount knows, under one lock, and what each answer from the source does to it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, BackingId, Entry, Errno, FileType, Ino, Result};
use foreread_predictor::FileId;
use hashbrown::HashMap;
use parking_lot::MutexGuard;

use super::Volume;
use super::cache::Object;
use super::handles::Handles;
use super::locker::Locker;
use super::namespace::{Namespace, Subject, kind_of};
use super::ops::Memos;
use super::plan::{Mailbox, Message};
use super::requests::Asked;
use super::source::User;
use super::sweeps::Sweeps;
use super::version::Version;

pub struct State {
    pub names: Namespace,
    /// The predictor holds the same files in its ledger.
    pub copies: HashMap<FileId, Arc<Object>>,
    pub handles: Handles,
    pub locker: Locker,
    pub memos: Memos,
    pub sweeps: Sweeps,
    pub is_trimming: bool,
    /// How many names the last trim left. Those in use may be more than the limit.
    pub trimmed_to: usize,
    mailbox: Arc<Mailbox>,
    deferred: Vec<Deferred>,
}

/// What is too slow to do under the lock.
pub enum Deferred {
    Drop(#[expect(dead_code, reason = "it is held only to be dropped later")] Arc<dyn Send + Sync>),
    CloseBacking(BackingId),
    ForgetAttrs(Ino),
    ForgetName(Ino, Box<[u8]>),
}

/// Its fields drop in order, so the lock is free before the deferred work is done.
pub struct Locked<'a> {
    state: MutexGuard<'a, State>,
    afterwards: Afterwards<'a>,
}

struct Afterwards<'a>(&'a Volume, Vec<Deferred>);

impl Volume {
    pub(super) fn state(&self) -> Locked<'_> {
        Locked { state: self.state.lock(), afterwards: Afterwards(self, Vec::new()) }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.state.names.flush_journal();
        self.state.handles.flush_journal();
        self.afterwards.1 = std::mem::take(&mut self.state.deferred);
    }
}

impl Drop for Afterwards<'_> {
    fn drop(&mut self) {
        let volume = self.0;
        for work in self.1.drain(..) {
            match work {
                Deferred::Drop(_) => {}
                Deferred::CloseBacking(id) => volume.kernel.close_backing(id),
                Deferred::ForgetAttrs(ino) => volume.kernel.forget_attrs(ino),
                Deferred::ForgetName(dir, name) => {
                    volume.defer(&volume.notices, move |volume| volume.kernel.forget_name(dir, &name));
                }
            }
        }
    }
}

impl State {
    pub fn new(names: Namespace, handles: Handles, locker: Locker, mailbox: Arc<Mailbox>) -> State {
        State {
            names,
            copies: HashMap::new(),
            handles,
            locker,
            memos: Memos::default(),
            sweeps: Sweeps::default(),
            is_trimming: false,
            trimmed_to: 0,
            mailbox,
            deferred: Vec::new(),
        }
    }

    pub fn defer(&mut self, work: Deferred) {
        self.deferred.push(work);
    }

    /// Whether nothing was changed through the mount that an answer about `id` could have missed.
    pub fn still_holds(&self, id: FileId, asked: &Asked) -> bool {
        let changed = |subject| self.names.changes.since(subject, asked.moment);
        self.names.kind(id).is_some() && !changed(Subject::File(id)) && !changed(asked.name)
    }

    /// Takes the attributes that the source gave for `id`. ESTALE if it is now of another kind.
    pub fn record(&mut self, id: FileId, attr: &Attr, asked: &Asked) -> Result<()> {
        if self.names.kind(id) != Some(kind_of(FileType::from_raw_mode(attr.mode))) {
            self.doubt_name(id);
            self.forget(id);
            return Err(Errno::STALE.into());
        }
        if !self.still_holds(id, asked) || asked.tick < self.names.checked(id) {
            return Ok(());
        }
        let (version, ino) = (Version::of(attr), self.names.ino(id));
        if self.copies.get(&id).is_some_and(|copy| copy.version != version || !copy.is_settled) {
            self.discard(id);
        }
        match self.handles.inode_mut(ino) {
            Some(inode) if inode.can_show(attr) => inode.attr = *attr,
            Some(_) => self.renew(id),
            None => {}
        }
        if self.names.attr(id).map_or(self.names.is_inherited(id), |before| Version::of(&before) != version) {
            self.defer(Deferred::ForgetAttrs(ino));
        }
        self.names.set_attr(id, attr, asked.tick);
        Ok(())
    }

    /// As `record`, for a name that the table may lack.
    pub fn found(&mut self, dir: FileId, name: &[u8], attr: &Attr, asked: &Asked) -> Result<FileId> {
        let kind = kind_of(FileType::from_raw_mode(attr.mode));
        let id = match self.names.child(dir, name) {
            Some(id) if self.names.kind(id) == Some(kind) => id,
            _ if !self.names.is_dir(dir) => return Err(Errno::STALE.into()),
            other_kind => {
                other_kind.into_iter().for_each(|id| self.forget(id));
                self.names.add(dir, name, kind)?
            }
        };
        self.record(id, attr, asked).map(|()| id)
    }

    /// The name is gone. Its open handles live on.
    pub fn forget(&mut self, id: FileId) {
        self.discard(id);
        self.names.remove(id);
    }

    /// The directory may have this name whatever the table says.
    pub fn doubt_name(&mut self, id: FileId) {
        if let Some(dir) = self.names.parent(id) {
            let name = self.names.name(id).to_vec();
            self.names.doubt_names(dir, Some(&name));
        }
    }

    /// Makes the kernel look the name up again, soon.
    pub fn expire_name(&mut self, id: FileId) {
        if let Some(dir) = self.names.parent(id).filter(|_| self.names.is_shown(id)) {
            self.defer(Deferred::ForgetName(self.names.ino(dir), self.names.name(id).into()));
        }
    }

    /// Neither the mount nor the kernel may rely on what it knows of `id`.
    pub fn doubt(&mut self, id: FileId) {
        self.names.doubt_attr(id);
        if id == FileId::ROOT || self.names.is_shown(id) {
            self.defer(Deferred::ForgetAttrs(self.names.ino(id)));
        }
    }

    /// Leaves the present inode to its open handles.
    pub fn renew(&mut self, file: FileId) {
        self.expire_name(file);
        self.names.renew(file);
    }

    /// Lets go of a copy that the predictor no longer counts.
    pub fn evict(&mut self, file: FileId) -> bool {
        self.copies.remove(&file).map(|copy| self.defer(Deferred::Drop(copy))).is_some()
    }

    /// Lets go of a copy, and tells the predictor.
    pub fn discard(&mut self, file: FileId) {
        if self.evict(file) {
            self.mailbox.send(Message::Dropped(file));
        }
    }

    pub fn holds(&self, file: FileId, object: &Arc<Object>) -> bool {
        self.copies.get(&file).is_some_and(|copy| Arc::ptr_eq(copy, object))
    }

    pub fn discard_object(&mut self, file: FileId, object: &Arc<Object>) {
        if self.holds(file, object) {
            self.discard(file);
        }
    }

    /// Whether `user` may be given `object` as the file, with no word from the source.
    pub fn is_current(&self, file: FileId, object: &Object, user: &User) -> bool {
        let fresh = self.names.fresh_attr(file);
        fresh.is_some_and(|(attr, _)| Version::of(&attr) == object.version) && object.allows(user)
    }

    /// What the kernel is told of `id`, to keep for `ttl`.
    pub fn entry(&mut self, id: FileId, attr: Attr, ttl: Duration) -> Entry {
        self.names.show(id);
        // Each hard link is an inode of its own to the kernel, and a write through one changes them all.
        let ttl = if attr.nlink > 1 && !self.names.is_dir(id) { Duration::ZERO } else { ttl };
        Entry { attr: Attr { ino: self.names.ino(id), ..attr }, attr_ttl: ttl, name_ttl: ttl }
    }

    /// As `entry`, with the table's attributes where they hold, and otherwise those just given by the source.
    pub fn latest_entry(&mut self, id: FileId, given: Attr) -> Entry {
        let (attr, ttl) = self.names.fresh_attr(id).unwrap_or((given, Duration::ZERO));
        self.entry(id, attr, ttl)
    }
}
