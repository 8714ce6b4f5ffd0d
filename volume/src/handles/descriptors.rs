//! Descriptors of files that are being read. Any may be closed at any time and is then opened again, so the
//! number of open files is not bound by `ulimit -n`.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use foreread_fuse_shim::{Ino, Pool};
use foreread_predictor::FileId;
use parking_lot::Mutex;
use rustix::io::Result;
use rustix::process::{Resource, getrlimit};

use super::fd_store::{FdStore, Key};
use super::gates::{Gates, Pass};
use crate::lock_times::timed;
use crate::lru::{LruCache, bounded};

const MAX_SHARE: u64 = 4096;
const MAX_CLOSERS: usize = 64;

/// What a descriptor in the [`FdStore`] is for.
#[derive(Clone, Copy)]
pub enum Use {
    Readers,
    Writer,
    Flock,
    RecordLock,
}

impl Use {
    pub fn from_key(word: u64) -> Use {
        [Use::Readers, Use::Writer, Use::Flock, Use::RecordLock][word as usize % 4]
    }
}

/// What one use may take of the process's descriptors.
pub fn descriptor_share() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 5).clamp(4, MAX_SHARE) as usize
}

/// A file that is open on the source.
pub struct SourceFile {
    pub fd: OwnedFd,
    /// Where it was opened, for the limits on directories.
    pub path: Vec<u8>,
    _pass: Option<Pass>,
}

pub struct Descriptors {
    pub gates: Gates,
    pub store: FdStore,
    next_key: AtomicU64,
    sources: Mutex<LruCache<u64, Arc<SourceFile>>>,
    copies: Mutex<LruCache<(u64, u64), Arc<File>>>,
    /// Closing a file on NFS 4 costs a round trip.
    closer: Pool,
}

/// The way to one file on the source, for all who read it through one inode or one prefetch.
pub struct Origin {
    pub file: FileId,
    pub source_ino: u64,
    pub key: u64,
    stash_key: Key,
    descriptors: Arc<Descriptors>,
    /// These spare the many opens that use no descriptor a look at the tables.
    has_source: AtomicBool,
    is_stashed: AtomicBool,
    copy_key: AtomicU64,
    is_closed: AtomicBool,
}

impl SourceFile {
    /// For a descriptor that is closed at once, or that has not opened its file.
    pub fn untracked(fd: OwnedFd, path: &[u8]) -> SourceFile {
        SourceFile { fd, path: path.into(), _pass: None }
    }
}

impl Descriptors {
    pub fn new(store: FdStore) -> Descriptors {
        Descriptors {
            gates: Gates::default(),
            store,
            next_key: 0.into(),
            sources: Mutex::new(bounded(descriptor_share())),
            copies: Mutex::new(bounded(descriptor_share() / 2)),
            closer: Pool::new("close", MAX_CLOSERS),
        }
    }

    pub fn track(&self, file: FileId, fd: OwnedFd, path: Vec<u8>) -> Arc<SourceFile> {
        Arc::new(SourceFile { fd, path, _pass: self.gates.descriptor(file) })
    }

    /// As `track`, from before the file is opened.
    pub fn open(
        &self,
        file: FileId,
        path: &[u8],
        open: impl FnOnce() -> Result<OwnedFd>,
    ) -> Result<Arc<SourceFile>> {
        let _pass = self.gates.descriptor(file);
        Ok(Arc::new(SourceFile { fd: open()?, path: path.into(), _pass }))
    }

    /// Lets go of the file on another thread.
    pub fn close(&self, source: Option<Arc<SourceFile>>) {
        source.map(|source| self.closer.spawn(move || drop(source)));
    }

    /// Takes a descriptor out of the store on another thread.
    pub fn unstash(self: &Arc<Self>, file: FileId, key: Key) {
        let (descriptors, pass) = (self.clone(), self.gates.descriptor(file));
        self.closer.spawn(move || drop((descriptors.store.remove(key), pass)));
    }

    /// `ino` is 0 for a prefetch.
    pub fn origin(self: &Arc<Self>, file: FileId, ino: Ino, source_ino: u64) -> Arc<Origin> {
        let (key, stash_key) = (self.next_key.fetch_add(1, SeqCst), [ino, Use::Readers as u64, source_ino]);
        let (has_source, is_stashed, copy_key, is_closed) = Default::default();
        let descriptors = self.clone();
        Arc::new(Origin {
            file,
            source_ino,
            key,
            stash_key,
            descriptors,
            has_source,
            is_stashed,
            copy_key,
            is_closed,
        })
    }
}

impl Origin {
    /// The file's descriptor, if it need not be opened by name. This may wait.
    pub fn source(&self) -> Option<Arc<SourceFile>> {
        let kept = self.descriptors.sources.lock().get(&self.key).cloned();
        kept.or_else(|| {
            let fd = self.is_stashed.load(SeqCst).then(|| self.descriptors.store.get(self.stash_key))??;
            Some(self.descriptors.track(self.file, fd, Vec::new()))
                .inspect(|source| self.keep(source.clone()))
        })
    }

    pub fn keep(&self, source: Arc<SourceFile>) {
        self.has_source.store(true, SeqCst);
        let displaced = self.descriptors.sources.lock().push(self.key, source);
        self.descriptors.close(displaced.map(|(_, source)| source));
        if self.is_closed() {
            self.drop_source();
        }
    }

    pub fn drop_source(&self) {
        let source = self.has_source.load(SeqCst).then(|| self.descriptors.sources.lock().pop(&self.key));
        self.descriptors.close(source.flatten());
    }

    /// The file is about to lose its name, so its descriptor must last. With none, an earlier server stashed it.
    pub fn stash(&self, source: Option<&SourceFile>) {
        source.inspect(|source| self.descriptors.store.stash(self.stash_key, &source.fd));
        self.is_stashed.store(true, SeqCst);
        if self.is_closed() {
            self.close();
        }
    }

    /// The descriptor of the copy on the cache disk that has this key.
    pub fn copy(&self, key: u64, open: impl FnOnce() -> Option<File>) -> Option<Arc<File>> {
        let copies = || timed("descriptors", self.descriptors.copies.lock());
        let kept = copies().get(&(self.key, key)).cloned();
        kept.or_else(|| {
            let file = Arc::new(open()?);
            self.drop_copy(key);
            let _displaced = copies().push((self.key, key), file.clone());
            Some(file)
        })
    }

    fn drop_copy(&self, next_key: u64) {
        let key = self.copy_key.swap(next_key, SeqCst);
        let _copy =
            (key != 0).then(|| timed("descriptors", self.descriptors.copies.lock()).pop(&(self.key, key)));
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Lets go of the source now. Read-ahead that has not begun is left out.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.drop_source();
        self.drop_copy(0);
        if self.is_stashed.swap(false, SeqCst) {
            self.descriptors.unstash(self.file, self.stash_key);
        }
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.close();
    }
}
