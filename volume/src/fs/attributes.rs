//! Changes modes, owners, times and sizes, and passes extended attributes through.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Call, Entry, Errno, Error, FileType, Ino, Pool, Result, SetAttr, StatVfs};
use foreread_predictor::FileId;
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::fs::{Access, XattrFlags};

use super::entries::Entries;
use super::write::Writes;
use crate::coherence::Renames;
use crate::gates::Gates;
use crate::handles::{Descriptors, Handles};
use crate::locator::Locator;
use crate::metadata::Metadata;
use crate::namespace::{Namespace, id_of};
use crate::notices::Notices;
use crate::parts::Parts;
use crate::source::{Actor, Change, Client, Freshness, SourceFile};

/// Linux's limit for a value, and for a list of names.
const XATTR_MAX: usize = 64 << 10;

pub struct Attributes {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    locator: Arc<Locator>,
    client: Arc<Client>,
    gates: Arc<Gates>,
    handles: Arc<Handles>,
    descriptors: Arc<Descriptors>,
    renames: Arc<Renames>,
    notices: Arc<Notices>,
    entries: Arc<Entries>,
    writes: Arc<Writes>,
    /// Directories whose rights have changed, and whose names the kernel is yet to forget.
    restricted: Arc<Mutex<HashSet<FileId>>>,
    expirer: Pool,
}

impl Attributes {
    pub fn new(parts: &Parts, entries: Arc<Entries>, writes: Arc<Writes>) -> Attributes {
        Attributes {
            names: parts.names.clone(),
            metadata: parts.metadata.clone(),
            locator: parts.locator.clone(),
            client: parts.client.clone(),
            gates: parts.gates.clone(),
            handles: parts.handles.clone(),
            descriptors: parts.descriptors.clone(),
            renames: parts.renames.clone(),
            notices: parts.notices.clone(),
            entries,
            writes,
            restricted: Arc::default(),
            expirer: Pool::new("expire", 1),
        }
    }

    /// The inode's file: by a handle's descriptor, or by its name.
    pub fn source(&self, actor: &Actor, ino: Ino) -> Result<Arc<SourceFile>> {
        let (named, open) = (self.names.read().resolve(ino), self.handles.inode(ino));
        if let Some(source) = open.as_ref().and_then(|inode| self.descriptors.any_at_hand(inode)) {
            return Ok(source);
        }
        let located = self.locator.locate(actor, named?)?;
        if let Some(inode) = open
            && self.client.stat(actor, &located, Freshness::AsShown)?.ino != inode.source_ino
        {
            return Err(Error::because(
                Errno::STALE,
                "another file has taken the name of the one that is open",
            ));
        }
        Ok(Arc::new(located))
    }

    /// Makes a change that leaves the file's bytes alone, and returns its new attributes. Hold the file's gate.
    fn change(&self, actor: &Actor, ino: Ino, change: Change) -> Result<Attr> {
        let id = id_of(ino);
        self.metadata.check_mutable(id, None)?;
        let file = self.source(actor, ino)?;
        let restamp = self.renames.before_restamp(actor, id, file.clone());
        let attr = self.client.ask(actor, &file, |source| {
            source.change(&file, change)?;
            source.stat(&file, Freshness::AsShown)
        });
        self.names.write(|names| {
            names.note_changed(id, attr.ok().map(|attr| attr.ino));
            names.end_trust_in(id);
            if names.ino(id) != ino {
                names.invalidate(id);
            }
        });
        self.renames.restamp(actor, restamp);
        if let Ok(attr) = &attr {
            self.stash_locked_out_writers(attr);
        }
        if self.client.users().acts_as_callers()
            && attr.is_ok_and(|attr| FileType::from_raw_mode(attr.mode).is_dir())
        {
            self.expire_names_in(id);
        }
        attr
    }

    /// A new server could not open the file again for them.
    fn stash_locked_out_writers(&self, attr: &Attr) {
        for writer in self.handles.siblings(attr.ino).iter().flat_map(|inode| inode.handles()) {
            let is_locked_out = writer.writes()
                && !writer.user.credentials.mode_allows(attr, Access::READ_OK | Access::WRITE_OK);
            if let Some(source) = is_locked_out.then(|| self.descriptors.at_hand(&writer)).flatten() {
                self.descriptors.stash(&writer, &source);
            }
        }
    }

    /// One pass serves all of a `chmod -R`.
    fn expire_names_in(&self, dir: FileId) {
        let mut dirs = self.restricted.lock();
        if !dirs.insert(dir) || dirs.len() > 1 {
            return;
        }
        let (names, restricted) = (self.names.clone(), self.restricted.clone());
        self.expirer.spawn(move || {
            let dirs = std::mem::take(&mut *restricted.lock());
            let held = names.select(|names, id| {
                names.is_kernel_known(id) && names.parent(id).is_some_and(|dir| dirs.contains(&dir))
            });
            held.into_iter().for_each(|id| names.write(|names| names.expire_name(id)));
        });
    }

    pub fn set(&self, call: &Call, ino: Ino, change: &SetAttr) -> Result<Entry> {
        let actor = self.client.actor(call)?;
        let _gate = self.gates.change(id_of(ino));
        match (change.size, change.handle) {
            (Some(size), Some(handle)) => _ = self.writes.change_by_id(handle, Change::Resize(size))?,
            (Some(size), None) => {
                let file = self.names.read().resolve(ino)?;
                self.writes.resize(&actor, file, size)?;
            }
            (None, _) => {}
        }
        let attr = self.change(&actor, ino, Change::Attributes(change))?;
        Ok(self.entries.shown(ino, attr, Duration::ZERO))
    }

    pub fn xattr(&self, call: &Call, ino: Ino, key: Option<&[u8]>) -> Result<Vec<u8>> {
        if !self.metadata.shows_xattr(id_of(ino), key) {
            return key.map_or(Ok(Vec::new()), |_| Err(Errno::NODATA.into()));
        }
        call.may_wait()?;
        let actor = self.client.actor(call)?;
        let value = self.source(&actor, ino).and_then(|file| {
            self.client.ask(&actor, &file, |_| {
                let mut value = Vec::with_capacity(XATTR_MAX);
                match key {
                    Some(key) => rustix::fs::getxattr(file.proc_path(), key, spare_capacity(&mut value))?,
                    None => rustix::fs::listxattr(file.proc_path(), spare_capacity(&mut value))?,
                };
                Ok(value)
            })
        });
        // The kernel asks for this before a write, and would fail the write on an error.
        value.map_err(|error| if key == Some(b"security.capability") { Errno::NODATA.into() } else { error })
    }

    pub fn set_xattr(
        &self,
        call: &Call,
        ino: Ino,
        key: &[u8],
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        let _gate = self.gates.change(id_of(ino));
        let changed = self.change(&self.client.actor(call)?, ino, Change::Xattr { key, value, flags });
        // An ACL changes the mode.
        self.notices.forget_attrs(ino);
        changed.map(drop)
    }

    pub fn of_file_system(&self, call: &Call) -> Result<StatVfs> {
        call.may_wait()?;
        let actor = self.client.actor(call)?;
        let root = self.locator.locate(&actor, FileId::ROOT)?;
        self.client.ask(&actor, &root, |_| rustix::fs::fstatvfs(&root.fd))
    }
}
