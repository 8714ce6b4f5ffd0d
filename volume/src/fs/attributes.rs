//! Changes modes, owners, times and sizes, and passes extended attributes through.

use std::sync::Arc;

use foreread_fuse_shim::{Attr, Call, Entry, Errno, FileType, Ino, Result, SetAttr};
use rustix::buffer::spare_capacity;
use rustix::fs::XattrFlags;

use super::lookup::Lookups;
use super::write::Writes;
use crate::fetch::Fetcher;
use crate::handles::SourceFile;
use crate::namespace::id_of;
use crate::source::{Actor, Change, Freshness, Traffic, path_to};

/// Linux's limit for a value, and for a list of names.
const XATTR_MAX: usize = 64 << 10;

pub struct Attributes {
    pub fetch: Fetcher,
    pub lookups: &'static Lookups,
    pub writes: Writes,
}

impl Attributes {
    /// The inode's file: by a writer's descriptor, by its name, or by a reader's descriptor once that is gone.
    fn source(&self, actor: &Actor, ino: Ino) -> Result<Arc<SourceFile>> {
        let (fetch, open) = (self.fetch, self.fetch.handles.inode(ino));
        let named = fetch.names.read().resolve(ino);
        match (open, named) {
            (Some(inode), named) if named.is_err() || inode.reading().is_none() => {
                fetch.open_files.inode_source(&inode)
            }
            (_, named) => Ok(Arc::new(fetch.locate(actor, named?)?.0)),
        }
    }

    /// Makes a change that leaves the file's bytes alone, and returns its new attributes. Hold the file's gate.
    fn change(&self, actor: &Actor, ino: Ino, change: Change) -> Result<Attr> {
        self.fetch.refuse_if_frozen(id_of(ino))?;
        let (fetch, id, file) = (self.fetch, id_of(ino), self.source(actor, ino)?);
        let restamp = fetch.open_files.before_restamp(actor, id, file.clone());
        let attr = fetch.on_file(actor, &file, Traffic::Operation, |source, fd| {
            source.change(fd, change).and_then(|_| source.stat(fd, Freshness::AsShown))
        });
        fetch.write(|names| {
            names.note_changed(id, attr.ok().map(|attr| attr.ino));
            (names.ino(id) != ino).then(|| names.invalidate(id));
        });
        restamp
            .and_then(|restamp| fetch.open_files.restamp(actor, restamp))
            .inspect(|copy| fetch.write_behind.save_row(id, copy));
        if attr.is_ok_and(|attr| FileType::from_raw_mode(attr.mode).is_dir())
            && fetch.client.users.acts_as_callers
        {
            fetch.rights.expire_names_in(id);
        }
        attr
    }

    pub fn set(&self, call: &Call, ino: Ino, change: &SetAttr) -> Result<Entry> {
        let (fetch, actor) = (self.fetch, self.fetch.actor(call)?);
        let _gate = fetch.handles.descriptors.gates.change(id_of(ino));
        match (change.size, change.handle) {
            (Some(size), Some(handle)) => _ = self.writes.change(handle, Change::Resize(size))?,
            (Some(size), None) => {
                let file = fetch.names.read().resolve(ino)?;
                self.writes.resize(&actor, file, size)?;
            }
            (None, _) => {}
        }
        let mut attr = self.change(&actor, ino, Change::Attributes(change))?;
        if let Some(inode) = fetch.handles.inode(ino) {
            // Readers who keep an older version keep its size.
            attr.size = inode.reading().map_or(attr.size, |reading| reading.object.size);
            inode.state.lock().attr = attr;
        }
        Ok(self.lookups.shown(ino, attr, std::time::Duration::ZERO))
    }

    pub fn xattr(&self, call: &Call, ino: Ino, name: Option<&[u8]>) -> Result<Vec<u8>> {
        // `ls -l` asks these of every file, and the view does not hold them.
        if !name.is_some_and(|name| name.starts_with(b"user.")) && self.fetch.frozen(id_of(ino)).is_some() {
            return name.map_or(Ok(Vec::new()), |_| Err(Errno::NODATA.into()));
        }
        let actor = self.fetch.actor(call)?;
        let value = self.source(&actor, ino).and_then(|file| {
            self.fetch.on_file(&actor, &file, Traffic::Operation, |_, fd| {
                let mut value = Vec::with_capacity(XATTR_MAX);
                match name {
                    Some(name) => rustix::fs::getxattr(path_to(fd), name, spare_capacity(&mut value))?,
                    None => rustix::fs::listxattr(path_to(fd), spare_capacity(&mut value))?,
                };
                Ok(value)
            })
        });
        // The kernel asks for this before a write, and would fail the write on an error.
        value.map_err(|error| if name == Some(b"security.capability") { Errno::NODATA.into() } else { error })
    }

    pub fn set_xattr(
        &self,
        call: &Call,
        ino: Ino,
        key: &[u8],
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        let _gate = self.fetch.handles.descriptors.gates.change(id_of(ino));
        let changed = self.change(&self.fetch.actor(call)?, ino, Change::Xattr { key, value, flags });
        // An ACL changes the mode.
        self.fetch.forget_attrs(ino);
        changed.map(drop)
    }
}
