//! Changes modes, owners, times and sizes, and passes extended attributes through.

use std::os::fd::OwnedFd;

use foreread_fuse_shim::{Call, Entry, Errno, Ino, Result, SetAttr, SetTime};
use rustix::buffer::spare_capacity;
use rustix::fs::{
    AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, Uid, XattrFlags,
};

use super::lookup::uncached;
use crate::volume::Volume;
use crate::volume::handles::Handle;
use crate::volume::namespace::id_of;
use crate::volume::source::{Actor, Traffic, path_to};

/// Linux's limit for a value, and for a list of names.
const XATTR_MAX: usize = 64 << 10;

fn timespec(time: Option<SetTime>) -> Timespec {
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(SetTime::Now) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(SetTime::At { seconds, nanos }) => Timespec { tv_sec: seconds, tv_nsec: nanos.into() },
    }
}

fn apply(fd: &OwnedFd, change: &SetAttr) -> rustix::io::Result<()> {
    if change.uid.is_some() || change.gid.is_some() {
        let (uid, gid) = (change.uid.map(Uid::from_raw_unchecked), change.gid.map(Gid::from_raw_unchecked));
        rustix::fs::chownat(fd, "", uid, gid, AtFlags::EMPTY_PATH)?;
    }
    if let Some(mode) = change.mode {
        rustix::fs::chmod(path_to(fd), Mode::from_raw_mode(mode))?;
    }
    // A truncation has set the mtime already, for which it needed no ownership.
    let mtime = change.mtime.filter(|&time| time != SetTime::Now || change.size.is_none());
    if change.atime.is_some() || mtime.is_some() {
        let times = Timestamps { last_access: timespec(change.atime), last_modification: timespec(mtime) };
        rustix::fs::utimensat(CWD, path_to(fd), &times, AtFlags::empty())?;
    }
    Ok(())
}

impl Volume {
    /// Runs `request` on the inode's file: by its name, or through a live handle once that is gone.
    fn on_inode<T>(
        &self,
        actor: &Actor,
        ino: Ino,
        request: impl FnMut(&OwnedFd) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let state = self.state();
        let named = state.names.resolve(ino);
        let open = state
            .handles
            .inode(ino)
            .and_then(|inode| inode.handles.iter().find_map(|h| h.source.lock().clone()));
        drop(state);
        match open {
            Some(source) => Ok(self.source.on_file(actor, &source, Traffic::Operation, request)?),
            None => Ok(self.on_located(actor, named?, request)?.0),
        }
    }

    /// As `on_inode`, for a request that changes the file.
    fn change_inode<T>(
        &self,
        actor: &Actor,
        ino: Ino,
        request: impl FnMut(&OwnedFd) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let _moving = self.keep_readable(actor, id_of(ino));
        let result = self.on_inode(actor, ino, request);
        let mut state = self.state();
        if let Ok(id) = state.names.resolve(ino) {
            state.note_changed(id, None);
        }
        result
    }

    pub(super) fn change_attributes(&self, call: &Call, ino: Ino, change: &SetAttr) -> Result<Entry> {
        let actor = self.actor(call)?;
        if let Some(size) = change.size {
            if change.handle.is_none() {
                self.close_handle(call.id);
                self.state().names.resolve(ino)?;
                self.open_live(&actor, Handle::new(call.id, ino, actor.user.clone(), OFlags::WRONLY))?;
            }
            let cut = self
                .change_content(change.handle.unwrap_or(call.id), 0, |fd| rustix::fs::ftruncate(fd, size));
            self.close_handle(call.id);
            cut?;
        }
        let attr =
            self.change_inode(&actor, ino, |fd| apply(fd, change).and_then(|()| self.source.tree.stat(fd)))?;
        let mut state = self.state();
        if let Some(inode) = state.handles.inode_mut(ino) {
            inode.attr = foreread_fuse_shim::Attr {
                size: if inode.can_show(&attr) { attr.size } else { inode.attr.size },
                ..attr
            };
        }
        Ok(state.with_link_ino(attr.ino, uncached(ino, attr)))
    }

    pub(super) fn extended_attribute(&self, call: &Call, ino: Ino, name: Option<&[u8]>) -> Result<Vec<u8>> {
        let value = self.on_inode(&self.actor(call)?, ino, |fd| {
            let mut value = Vec::with_capacity(XATTR_MAX);
            match name {
                Some(name) => rustix::fs::getxattr(path_to(fd), name, spare_capacity(&mut value))?,
                None => rustix::fs::listxattr(path_to(fd), spare_capacity(&mut value))?,
            };
            Ok(value)
        });
        // The kernel asks for this before a write, and would fail the write on an error.
        value.map_err(|error| if name == Some(b"security.capability") { Errno::NODATA.into() } else { error })
    }

    pub(super) fn change_extended_attribute(
        &self,
        call: &Call,
        ino: Ino,
        name: &[u8],
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        let changed = self.change_inode(&self.actor(call)?, ino, |fd| match value {
            Some(value) => rustix::fs::setxattr(path_to(fd), name, value, flags),
            None => rustix::fs::removexattr(path_to(fd), name),
        });
        // An ACL changes the mode.
        self.kernel.forget_attrs(ino);
        changed
    }
}
