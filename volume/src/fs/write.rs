//! Handles that write. Everything goes straight to the source, and all who read the file read that too.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foreread_fuse_shim::{Attr, Call, Errno, HandleId, Ino, Result};
use foreread_predictor::FileId;
use rustix::fs::OFlags;

use crate::fetch::{Fetcher, only_truncates, source_flags};
use crate::handles::{Handle, Opened, SourceFile, TO_EXECUTE};
use crate::namespace::id_of;
use crate::source::{Actor, Change, Freshness, Traffic, open_regular};

#[derive(Clone, Copy)]
pub struct Writes(pub Fetcher);

impl Writes {
    pub fn open(self, ino: Ino, handle: Handle, is_last_try: bool) -> Result<()> {
        let (fetch, file) = (self.0, id_of(ino));
        // The kernel refuses a program's writers itself, but this kind only once the file has been emptied.
        let only_truncates = only_truncates(handle.flags);
        let is_running = || {
            fetch
                .handles
                .inode(ino)
                .is_some_and(|inode| inode.handles().iter().any(|other| other.flags.contains(TO_EXECUTE)))
        };
        let is_passed_through = || fetch.handles.inode(ino).is_some_and(|inode| inode.backing.is_some());
        if is_passed_through() || (only_truncates && is_running()) {
            fetch.handles.await_release(file, |_| true);
        }
        if only_truncates && is_running() {
            return Err(Errno::TXTBSY.into());
        }
        let (source, attr, _) = fetch.open_source(&handle.actor(), file, source_flags(handle.flags))?;
        if !is_last_try {
            // If another file has taken the name, the handle belongs on that one's inode.
            fetch.names.read().resolve(ino)?;
        }
        self.attach(ino, &Arc::new(handle), source, attr)
    }

    /// ESTALE if the handle cannot join the inode's others.
    pub fn attach(self, ino: Ino, handle: &Arc<Handle>, source: Arc<SourceFile>, attr: Attr) -> Result<()> {
        let fetch = self.0;
        *handle.source.lock() = Some(source.clone());
        let mut opened = Opened { attr, object: None, backing: None, is_last_try: false };
        fetch.handles.attach(ino, handle, &mut opened, || false).map_err(|_| Errno::STALE)?;
        if attr.mode & 0o600 != 0o600 {
            fetch.open_files.stash_writer(handle, &source);
        }
        fetch.open_files.uncache_readers(&handle.actor(), &attr);
        // A file that was just made may be one that its maker may not truncate.
        if handle.flags.contains(OFlags::TRUNC) && (attr.size > 0 || !handle.flags.contains(OFlags::CREATE)) {
            self.change(handle.id, Change::Resize(0))
                .inspect_err(|_| drop(fetch.handles.detach(handle.id)))?;
        }
        Ok(())
    }

    pub fn change(self, id: HandleId, change: Change) -> Result<usize> {
        let (fetch, (handle, inode)) = (self.0, self.0.handles.get(id)?);
        let (source, origin) = (fetch.open_files.handle_source(&handle, &inode)?, &inode.origin);
        let written = fetch.open_files.change(
            &handle.actor(),
            (origin.file, origin.source_ino),
            Some(&inode),
            &source,
            change,
        )?;
        // A listing gives the kernel this size, and must not cut a mapping short with it.
        let size = &mut inode.state.lock().attr.size;
        *size = match change {
            Change::Write { offset, .. } => (*size).max(offset + written as u64),
            Change::Resize(size) => size,
            _ => *size,
        };
        Ok(written)
    }

    /// `truncate`, which comes with no handle. Hold the file's gate.
    pub fn resize(self, actor: &Actor, file: FileId, size: u64) -> Result<()> {
        let (source, attr, _) = self.0.open_source(actor, file, OFlags::WRONLY)?;
        self.0.open_files.uncache_readers(actor, &attr);
        self.0.open_files.change(actor, (file, attr.ino), None, &source, Change::Resize(size)).map(drop)
    }

    pub fn write(self, call: &Call, id: HandleId, offset: u64, data: &[u8], append: bool) -> Result<u32> {
        if append && call.resent {
            // The server that died may have appended it already. Only an unchanged size proves that it did not.
            let (handle, inode) = self.0.handles.get(id)?;
            let source = self.0.open_files.handle_source(&handle, &inode)?;
            if self.0.stat_file(&handle.actor(), &source, Freshness::AsShown)?.size != offset {
                return Err(Errno::IO.into());
            }
        }
        Ok(self.change(id, Change::Write { offset, data, append })? as u32)
    }

    pub fn flush(self, call: &Call, id: HandleId) -> Result<()> {
        let Ok((handle, _)) = self.0.handles.get(id) else { return Ok(()) };
        handle.is_flushed.store(true, Relaxed);
        if handle.source.lock().is_none() {
            return Ok(());
        }
        call.may_wait()?;
        self.change(id, Change::Flush).map(drop)
    }

    pub fn sync(self, call: &Call, ino: Ino, id: HandleId, data_only: bool) -> Result<()> {
        let (fetch, sync) = (self.0, Change::Sync { data_only });
        if fetch.handles.get(id).is_ok_and(|(_, inode)| inode.reading().is_none()) {
            return self.change(id, sync).map(drop);
        }
        // A directory, or a file that was written through a handle that is closed by now.
        let Ok(node) = fetch.names.read().resolve(ino) else { return Ok(()) };
        let actor = fetch.actor(call)?;
        let (file, _) = fetch.on_node(&actor, node, |source, path| {
            Ok(SourceFile::untracked(open_regular(|flags| source.open(path, flags), OFlags::RDONLY)?, path))
        })?;
        fetch.on_file(&actor, &file, Traffic::Operation, |source, fd| source.change(fd, sync)).map(drop)
    }
}
