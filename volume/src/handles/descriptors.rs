//! Each handle's descriptor on the source. A reader's may be closed at any time and is then opened again, so the number
//! of open files is not bound by `ulimit -n`.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foreread_fuse_shim::{Errno, Error, HandleId, Pool, Result};
use foreread_predictor::FileId;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use super::fd_store::{FdStore, Key};
use super::{Handle, Inode};
use crate::gates::Gates;
use crate::locator::{Locator, is_stale};
use crate::lru::{LruCache, bounded};
use crate::namespace::Namespace;
use crate::source::{Actor, Client, SourceFile, descriptor_share};

const MAX_CLOSERS: usize = 64;
/// O_APPEND is given with each write instead, and O_DIRECT would need aligned buffers.
const FLAGS_FOR_SOURCE: OFlags =
    OFlags::ACCMODE.union(OFlags::SYNC).union(OFlags::DSYNC).union(OFlags::NOATIME);

pub struct Descriptors {
    names: Arc<Namespace>,
    locator: Arc<Locator>,
    client: Arc<Client>,
    gates: Arc<Gates>,
    store: Arc<FdStore>,
    of_readers: Mutex<LruCache<HandleId, Arc<SourceFile>>>,
    /// Closing a file on NFS 4 costs a round trip.
    closer: Pool,
}

pub fn only_truncates(flags: OFlags) -> bool {
    flags & (OFlags::ACCMODE | OFlags::TRUNC) == OFlags::TRUNC
}

/// The flags with which a handle's file is opened on the source. It is emptied only once its readers know.
pub fn source_flags(flags: OFlags) -> OFlags {
    flags & FLAGS_FOR_SOURCE | if only_truncates(flags) { OFlags::RDWR } else { OFlags::empty() }
}

impl Descriptors {
    pub fn new(
        names: Arc<Namespace>,
        locator: Arc<Locator>,
        client: Arc<Client>,
        gates: Arc<Gates>,
        store: Arc<FdStore>,
    ) -> Descriptors {
        let of_readers = Mutex::new(bounded(descriptor_share()));
        Descriptors {
            names,
            locator,
            client,
            gates,
            store,
            of_readers,
            closer: Pool::new("close", MAX_CLOSERS),
        }
    }

    /// Makes an unlink of `file` wait until this descriptor is closed.
    pub fn track(&self, file: FileId, fd: OwnedFd, path: &[u8]) -> Arc<SourceFile> {
        SourceFile::new(fd, path).holding(self.gates.descriptor(file))
    }

    pub fn keep(&self, handle: &Handle, source: Arc<SourceFile>) {
        if handle.writes() {
            *handle.writer.lock() = Some(source);
        } else {
            handle.has_descriptor.store(true, SeqCst);
            let displaced = self.of_readers.lock().push(handle.id, source);
            self.close_soon(displaced.map(|(_, source)| source));
        }
        if handle.is_closed() {
            self.close(handle);
        }
    }

    fn close_soon(&self, source: Option<Arc<SourceFile>>) {
        if let Some(source) = source {
            self.closer.spawn(move || drop(source));
        }
    }

    /// It never waits.
    pub fn close(&self, handle: &Handle) {
        self.close_soon(handle.writer.lock().take());
        if handle.has_descriptor.swap(false, SeqCst) {
            let source = self.of_readers.lock().pop(&handle.id);
            self.close_soon(source);
        }
        if handle.is_stashed.swap(false, SeqCst) {
            let (store, key, pass) =
                (self.store.clone(), Key::Handle(handle.id), self.gates.descriptor(handle.inode.file));
            self.closer.spawn(move || store.remove(key, pass));
        }
    }

    /// Keeps the descriptor where it outlasts the server and a shortage, as the file could not be opened again.
    pub fn stash(&self, handle: &Handle, source: &SourceFile) {
        self.store.stash(Key::Handle(handle.id), &source.fd);
        handle.is_stashed.store(true, SeqCst);
        if handle.is_closed() {
            self.close(handle);
        }
    }

    /// The handle has outlived a server, which may have stashed its descriptor.
    pub fn inherit(&self, handle: &Handle) {
        handle.is_stashed.store(self.store.contains(Key::Handle(handle.id)), SeqCst);
    }

    /// The handle's descriptor, if the file need not be opened by name. This may wait.
    pub fn at_hand(&self, handle: &Handle) -> Option<Arc<SourceFile>> {
        let kept = match handle.writes() {
            true => handle.writer.lock().clone(),
            false => self.of_readers.lock().get(&handle.id).cloned(),
        };
        if kept.is_some() || !handle.is_stashed.load(SeqCst) {
            return kept;
        }
        let source = self.track(handle.inode.file, self.store.get(Key::Handle(handle.id))?, b"");
        self.keep(handle, source.clone());
        Some(source)
    }

    /// The descriptor that this handle's reads and writes go to.
    pub fn of(&self, handle: &Handle) -> Result<Arc<SourceFile>> {
        // Threads that find none share one open.
        let _turn = handle.opening.lock();
        if let Some(source) = self.at_hand(handle) {
            return Ok(source);
        }
        if handle.is_closed() {
            return Err(Errno::BADF.into());
        }
        match self.open_named(&handle.actor(), &handle.inode, source_flags(handle.flags)) {
            Ok(source) => {
                self.keep(handle, source.clone());
                Ok(source)
            }
            // The mount may have removed the name just now, and has then kept a descriptor.
            Err(error) => self.at_hand(handle).ok_or(error),
        }
    }

    /// A descriptor that one of the inode's handles has.
    pub fn any_at_hand(&self, inode: &Inode) -> Option<Arc<SourceFile>> {
        inode.handles().iter().find_map(|handle| self.at_hand(handle))
    }

    pub fn any_of(&self, inode: &Inode) -> Result<Arc<SourceFile>> {
        match (self.any_at_hand(inode), inode.handles().first()) {
            (Some(source), _) => Ok(source),
            (None, Some(handle)) => self.of(handle),
            (None, None) => Err(Error::because(Errno::STALE, "the file has just been closed")),
        }
    }

    fn open_named(&self, actor: &Actor, inode: &Inode, flags: OFlags) -> Result<Arc<SourceFile>> {
        let opened = self.locator.open(actor, inode.file, flags)?;
        match opened.attr.ino == inode.source_ino {
            true => Ok(opened.file),
            false => {
                Err(Error::because(Errno::STALE, "another file has taken the name of the one that is open"))
            }
        }
    }

    /// A further descriptor of an open file, with or without a name. The source checks the actor's rights.
    pub fn reopen(&self, actor: &Actor, inode: &Inode, flags: OFlags) -> Result<Arc<SourceFile>> {
        if self.names.read().resolve(inode.ino).is_ok() {
            match self.open_named(actor, inode, flags) {
                Err(error) if is_stale(&error) => {}
                opened => return opened,
            }
        }
        let open = self.any_of(inode)?;
        let fd = self.client.ask(actor, &open, |_| {
            rustix::fs::open(open.proc_path(), flags | OFlags::CLOEXEC, Mode::empty())
        })?;
        Ok(self.track(inode.file, fd, &open.path))
    }
}
