//! Live handles: those that write, and those that read beside them. Everything goes straight to the source.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use foreread_fuse_shim::{Call, Entry, Errno, HandleId, Ino, Name, NewMode, Result};
use foreread_predictor::FileId;
use rustix::fs::{Mode, OFlags};
use rustix::io::ReadWriteFlags;

use super::open::TO_EXECUTE;
use crate::volume::Volume;
use crate::volume::handles::Handle;
use crate::volume::requests::open_regular;
use crate::volume::source::{Actor, Lane, SourceFile, Traffic, creation_mode, join};
use crate::volume::state::{Deferred, State};
use crate::volume::version::Version;

/// O_APPEND is given with each write instead, and O_DIRECT would need aligned buffers.
const FLAGS_FOR_SOURCE: OFlags =
    OFlags::ACCMODE.union(OFlags::SYNC).union(OFlags::DSYNC).union(OFlags::NOATIME);

impl State {
    /// Call it after each change to a file through the mount, whether or not that succeeded.
    pub(super) fn note_changed(&mut self, id: FileId, source_ino: Option<u64>) {
        self.discard(id);
        self.names.note_changed(id, source_ino);
    }
}

impl Volume {
    pub(super) fn open_live(&self, actor: &Actor, handle: Handle) -> Result<()> {
        let (ino, file, handle) = (handle.ino, handle.file(), Arc::new(handle));
        let is_passed_through =
            |state: &State| state.handles.inode(ino).is_some_and(|inode| inode.backing.is_some());
        // The kernel refuses a program's writers itself, but this kind only once the file has been emptied.
        let only_truncates = handle.flags & (OFlags::ACCMODE | OFlags::TRUNC) == OFlags::TRUNC;
        let empties_a_program = |state: &State| {
            let mut others = state.handles.inode(ino).into_iter().flat_map(|inode| &inode.handles);
            only_truncates && others.any(|other| other.flags.contains(TO_EXECUTE))
        };
        let is_in_the_way = |state: &State| is_passed_through(state) || empties_a_program(state);
        if is_in_the_way(&self.state()) {
            self.await_release(ino);
        }
        let mut state = self.state();
        if empties_a_program(&state) {
            return Err(Errno::TXTBSY.into());
        }
        if is_passed_through(&state) {
            state.memos.contested.put(file, Instant::now());
            state.renew(file);
            return Err(Errno::STALE.into());
        }
        // From here on, no reader of this inode is passed through.
        let known = state.names.attr(file).unwrap_or_default();
        state.handles.add_inode(&handle, known, None, None);
        state.handles.add(handle.clone());
        drop(state);
        self.connect(actor, &handle).inspect_err(|_| self.close_handle(handle.id))
    }

    fn connect(&self, actor: &Actor, handle: &Handle) -> Result<()> {
        let (file, truncates) = (handle.file(), handle.flags.contains(OFlags::TRUNC));
        let (source, attr, asked) =
            self.open_source(actor, file, handle.flags & (FLAGS_FOR_SOURCE | OFlags::TRUNC))?;
        *handle.source.lock() = Some(source);
        let mut state = self.state();
        if truncates {
            state.note_changed(file, Some(attr.ino));
        }
        let inode = state.handles.inode_mut(handle.ino).ok_or(Errno::STALE)?;
        let is_what_others_read = match &inode.reading {
            Some(reading) if !truncates => reading.object.version.has_same_content(&Version::of(&attr)),
            _ => inode.attr.ino == attr.ino,
        };
        if inode.handles.len() > 1 && !is_what_others_read {
            state.renew(file);
            state.names.doubt_attr(file);
            return Err(Errno::STALE.into());
        }
        inode.attr = attr;
        inode.reading.take().into_iter().for_each(|reading| state.defer(Deferred::Drop(reading)));
        state.handles.save(handle.id);
        state.record(file, &attr, &asked)
    }

    pub(super) fn create_file(
        &self,
        call: &Call,
        name: &Name,
        flags: OFlags,
        mode: NewMode,
    ) -> Result<Entry> {
        self.close_handle(call.id);
        let actor = self.actor(call)?;
        let exclusive = if call.resent { OFlags::empty() } else { flags & OFlags::EXCL };
        let wanted = flags & (FLAGS_FOR_SOURCE | OFlags::TRUNC) | exclusive;
        let wanted = wanted | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let created = self.add_name(&actor, name, |dir, dir_path| {
            let mode = creation_mode(mode);
            let fd = open_regular(|flags| rustix::fs::openat(dir, &*name.name, flags, mode), wanted)?;
            Ok((self.source.tree.stat(&fd)?, SourceFile { fd, path: join(dir_path, &name.name) }))
        });
        // Something else has taken the name since it was looked up, and the kernel must see what.
        let (file, attr, source) = created.map_err(|error| match error {
            foreread_fuse_shim::Error::Os(Errno::LOOP | Errno::NXIO) => Errno::STALE.into(),
            error => error,
        })?;
        let mut state = self.state();
        if state.names.kind(file) != Some(foreread_predictor::Kind::File) {
            return Err(Errno::STALE.into());
        }
        if state.handles.inode(state.names.ino(file)).is_some_and(|inode| inode.reading.is_some()) {
            state.renew(file);
        }
        let handle = Handle::new(call.id, state.names.ino(file), actor.user, flags);
        *handle.source.lock() = Some(Arc::new(source));
        state.handles.add_inode(&handle, attr, None, None);
        state.handles.add(Arc::new(handle));
        Ok(state.latest_entry(file, attr))
    }

    /// The handle's file on the source. It is opened now if the handle has only just become live, or has
    /// outlived a server.
    pub(in crate::volume) fn live_source(&self, handle: &Handle) -> Result<Arc<SourceFile>> {
        if let Some(source) = handle.source.lock().clone() {
            return Ok(source);
        }
        let actor = Actor { user: handle.user.clone(), lane: Lane::Demand };
        let (source, attr, _) = self.open_source(&actor, handle.file(), handle.flags & FLAGS_FOR_SOURCE)?;
        if self.state().handles.get(handle.id)?.1.attr.ino != attr.ino {
            return Err(Errno::STALE.into());
        }
        let spare = handle.source.lock().replace(source.clone());
        drop(spare);
        Ok(source)
    }

    /// Runs a request that changes the file of a handle, and sends `bytes` to the source.
    pub(super) fn change_content<T>(
        &self,
        id: HandleId,
        bytes: u64,
        request: impl FnMut(&OwnedFd) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let (handle, source_ino) =
            self.state().handles.get(id).map(|(handle, inode)| (handle.clone(), inode.attr.ino))?;
        let (source, actor) =
            (self.live_source(&handle)?, Actor { user: handle.user.clone(), lane: Lane::Demand });
        let traffic = if bytes > 0 { Traffic::Write(bytes) } else { Traffic::Operation };
        let result = self.source.on_file(&actor, &source, traffic, request);
        self.state().note_changed(handle.file(), Some(source_ino));
        Ok(result?)
    }

    pub(super) fn write_at(
        &self,
        call: &Call,
        id: HandleId,
        offset: u64,
        data: &[u8],
        append: bool,
    ) -> Result<u32> {
        let written = self.change_content(id, data.len() as u64, |fd| match append {
            // The server that died may have appended it already. Only an unchanged size proves that it did not.
            true if call.resent && self.source.tree.stat(fd)?.size != offset => Err(Errno::IO),
            true => rustix::io::pwritev2(fd, &[IoSlice::new(data)], offset, ReadWriteFlags::APPEND),
            false => rustix::io::pwrite(fd, data, offset),
        })?;
        // A listing gives the kernel this size, and must not cut a mapping short with it.
        let mut state = self.state();
        let ino = state.handles.get(id)?.0.ino;
        if let Some(inode) = state.handles.inode_mut(ino) {
            inode.attr.size = inode.attr.size.max(offset + written as u64);
        }
        Ok(written as u32)
    }

    /// NFS sends what it has buffered at each close, and reports its errors there.
    pub(super) fn flush_handle(&self, call: &Call, id: HandleId) -> Result<()> {
        let writes =
            self.state().handles.get(id).map(|(handle, _)| handle.writes() && handle.source.lock().is_some());
        if writes != Ok(true) {
            return Ok(());
        }
        call.may_wait()?;
        self.change_content(id, 0, |fd| {
            let copy = rustix::io::fcntl_dupfd_cloexec(fd, 0)?;
            nix::unistd::close(copy).map_err(|errno| Errno::from_raw_os_error(errno as i32))
        })
    }

    pub(super) fn sync_to_source(&self, call: &Call, ino: Ino, id: HandleId, data_only: bool) -> Result<()> {
        let sync = |fd: &OwnedFd| if data_only { rustix::fs::fdatasync(fd) } else { rustix::fs::fsync(fd) };
        if self.state().handles.get(id).is_ok_and(|(_, inode)| inode.reading.is_none()) {
            return self.change_content(id, 0, sync);
        }
        // A directory, or a file that was written through a handle that is closed by now.
        let Ok(node) = self.state().names.resolve(ino) else { return Ok(()) };
        let open = |path: &[u8], flags| self.source.tree.open(path, flags, Mode::empty());
        let request = |path: &[u8]| sync(&open_regular(|flags| open(path, flags), OFlags::RDONLY)?);
        self.on_node(&self.actor(call)?, node, request).map(drop)
    }
}
