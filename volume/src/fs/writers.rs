//! Opens and closes the handles that write. While a file has one, all who read it read the source.

use std::sync::Arc;

use foreread_fuse_shim::{Attr, Errno, Error, Ino, Kernel, Result};
use foreread_predictor::FileId;
use rustix::fs::OFlags;
use xxhash_rust::xxh3::xxh3_64;

use super::write::Writes;
use crate::coherence::Coherence;
use crate::counters::Counters;
use crate::fetch::Prefetch;
use crate::handles::{
    Backing, Descriptors, Handle, Handles, Offer, Opener, TO_EXECUTE, only_truncates, source_flags,
};
use crate::locator::Locator;
use crate::namespace::{Namespace, id_of};
use crate::parts::Parts;
use crate::source::{Change, Client, Freshness, Posix, SourceFile};
use crate::store::CHUNK;

const MAX_EXTENSIONS: u64 = 1024;

pub struct Writers {
    names: Arc<Namespace>,
    locator: Arc<Locator>,
    client: Arc<Client>,
    posix: Arc<Posix>,
    handles: Arc<Handles>,
    descriptors: Arc<Descriptors>,
    coherence: Arc<Coherence>,
    prefetch: Arc<Prefetch>,
    counters: Arc<Counters>,
    writes: Arc<Writes>,
    /// `None` where the kernel does not write the source by itself.
    passthrough: Option<Arc<Kernel>>,
    /// Hashes of the extensions whose latest file was small.
    small_kinds: moka::sync::Cache<u64, ()>,
}

impl Writers {
    pub fn new(parts: &Parts, writes: Arc<Writes>, passthrough: Option<Arc<Kernel>>) -> Writers {
        Writers {
            names: parts.names.clone(),
            locator: parts.locator.clone(),
            client: parts.client.clone(),
            posix: parts.posix.clone(),
            handles: parts.handles.clone(),
            descriptors: parts.descriptors.clone(),
            coherence: parts.coherence.clone(),
            prefetch: parts.prefetch.clone(),
            counters: parts.counters.clone(),
            writes,
            passthrough,
            small_kinds: moka::sync::Cache::new(MAX_EXTENSIONS),
        }
    }

    pub fn open(&self, ino: Ino, opener: Opener, is_last_try: bool) -> Result<Arc<Handle>> {
        let is_running = || {
            self.handles
                .inode(ino)
                .is_some_and(|inode| inode.handles().iter().any(|other| other.flags.contains(TO_EXECUTE)))
        };
        // The kernel refuses a program's writers itself, but this kind only once the file has been emptied.
        let would_spoil_program = || only_truncates(opener.flags) && is_running();
        if would_spoil_program() || self.handles.inode(ino).is_some_and(|inode| inode.passed_copy().is_some())
        {
            self.handles.await_release(id_of(ino), |_| true);
        }
        if would_spoil_program() {
            return Err(Error::because(Errno::TXTBSY, "the file is a program that is running"));
        }
        let opened = self.locator.open(&opener.actor(), id_of(ino), source_flags(opener.flags))?;
        if !is_last_try {
            // If another file has taken the name, the handle belongs on that one's inode.
            self.names.read().resolve(ino)?;
        }
        self.attach(ino, opener, opened.file, opened.attr)
    }

    /// ESTALE if the handle cannot join the inode's others.
    pub fn attach(
        &self,
        ino: Ino,
        opener: Opener,
        source: Arc<SourceFile>,
        attr: Attr,
    ) -> Result<Arc<Handle>> {
        let offer = Offer { content: None, backing: self.pass_through(id_of(ino), &opener, &source, &attr) };
        let handle = self.handles.attach(ino, opener, attr, offer, false, || false)?;
        self.descriptors.keep(&handle, source.clone());
        if attr.mode & 0o600 != 0o600 || attr.nlink == 0 {
            self.descriptors.stash(&handle, &source);
        }
        self.coherence.prepare_write(&handle.actor(), &attr);
        // A file that was just made may be one that its maker may not truncate.
        let needs_emptying =
            handle.flags.contains(OFlags::TRUNC) && (attr.size > 0 || !handle.flags.contains(OFlags::CREATE));
        if needs_emptying && let Err(error) = self.writes.change(&handle, Change::Resize(0)) {
            self.handles.detach(handle.id);
            self.descriptors.close(&handle);
            return Err(error);
        }
        Ok(handle)
    }

    /// Lets the kernel write the source's file by itself. A large file is then written at the source's own speed, and a
    /// shared mapping is the same memory as any that a process makes without the mount. It costs a second open, which the
    /// kernel makes as the mount's owner.
    fn pass_through(
        &self,
        file: FileId,
        opener: &Opener,
        source: &SourceFile,
        attr: &Attr,
    ) -> Option<Backing> {
        let kernel = self.passthrough.as_ref()?;
        let gains = opener.flags.contains(OFlags::RDWR)
            || (!opener.flags.contains(OFlags::APPEND)
                && !self.small_kinds.contains_key(&self.kind_of(file)));
        let can_be_reopened =
            self.client.users().is_own(&opener.user) && attr.mode & 0o600 == 0o600 && attr.nlink > 0;
        let needs_server = self.client.throttle().is_limited() || opener.flags.contains(OFlags::DIRECT);
        if !gains || !can_be_reopened || needs_server {
            return None;
        }
        if !self.flushes_by_file(file, opener) || self.coherence.has_other_views(file, attr.ino) {
            return None;
        }
        Backing::open(kernel, &source.fd)
    }

    fn flushes_by_file(&self, file: FileId, opener: &Opener) -> bool {
        if self.posix.flushes_by_file() {
            return true;
        }
        let dir = self.names.read().parent(file);
        if let Some(dir) = dir {
            // A new file's stamps are all the same on any source. Those of its directory tell more.
            let _ = self.locator.stat(&opener.actor(), dir, Freshness::AsShown);
        }
        self.posix.flushes_by_file()
    }

    fn kind_of(&self, file: FileId) -> u64 {
        xxh3_64(self.names.read().name(file).rsplit(|&byte| byte == b'.').next().unwrap_or_default())
    }

    /// Call it while the handle still counts as a writer.
    pub fn note_unseen_writes(&self, handle: &Handle) {
        let inode = &handle.inode;
        if inode.is_passed_to_source() {
            self.coherence.note_written(inode.file, inode.source_ino, None);
        }
    }

    pub fn note_close(&self, handle: &Handle) {
        let (file, size) = (handle.inode.file, handle.inode.attr().size);
        self.counters.source_bytes_written.add(handle.inode.take_unseen_growth());
        if !handle.flags.intersects(OFlags::CREATE | OFlags::TRUNC)
            || self.names.read().resolve(handle.inode.ino).is_err()
        {
            return;
        }
        match size > CHUNK {
            true => self.small_kinds.invalidate(&self.kind_of(file)),
            false => self.small_kinds.insert(self.kind_of(file), ()),
        }
        self.prefetch.read_back(handle.actor().ahead(), file, size);
    }
}
