//! Keeps open files in step with what the mount itself does to them on the source.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foreread_fuse_shim::{Attr, Errno, Result};
use foreread_predictor::FileId;
use rustix::fs::{Mode, OFlags};

use super::Resolver;
use super::verify::verify;
use crate::cache::{CHUNK, Object, Verdict};
use crate::handles::{Handle, Inode, Origin, Reading, SourceFile, Use};
use crate::source::{Actor, Change, Freshness, ReadMode, Source, Traffic, path_to};
use crate::version::Version;

/// O_APPEND is given with each write instead, and O_DIRECT would need aligned buffers.
const FLAGS_FOR_SOURCE: OFlags =
    OFlags::ACCMODE.union(OFlags::SYNC).union(OFlags::DSYNC).union(OFlags::NOATIME);

#[derive(Clone, Copy)]
pub struct OpenFiles(pub(super) &'static Resolver);

/// A file's version before the mount moves its ctime and leaves its bytes alone.
pub struct Restamp {
    file: FileId,
    source: Arc<SourceFile>,
    before: Version,
}

pub fn only_truncates(flags: OFlags) -> bool {
    flags & (OFlags::ACCMODE | OFlags::TRUNC) == OFlags::TRUNC
}

/// The flags with which a writer's file is opened on the source. It is emptied only once its readers know.
pub fn source_flags(flags: OFlags) -> OFlags {
    flags & FLAGS_FOR_SOURCE | if only_truncates(flags) { OFlags::RDWR } else { OFlags::empty() }
}

impl OpenFiles {
    /// Opens by name the file that `origin` leads to. ESTALE if the name has gone to another.
    fn open_named(self, actor: &Actor, origin: &Origin, flags: OFlags) -> Result<Arc<SourceFile>> {
        let (source, attr, _) = self.0.open_source(actor, origin.file, flags)?;
        if attr.ino == origin.source_ino { Ok(source) } else { Err(Errno::STALE.into()) }
    }

    /// A descriptor to read the file through.
    pub fn reader_source(self, actor: &Actor, origin: &Origin) -> Result<Arc<SourceFile>> {
        match origin.source() {
            Some(source) => Ok(source),
            None => match self.open_named(actor, origin, OFlags::RDONLY) {
                Ok(source) => Ok(source).inspect(|source| origin.keep(source.clone())),
                // The mount may have removed the name just now, and has then kept a descriptor.
                Err(error) => origin.source().ok_or(error),
            },
        }
    }

    /// The descriptor that this handle's reads and writes go to.
    pub fn handle_source(self, handle: &Handle, inode: &Inode) -> Result<Arc<SourceFile>> {
        if !handle.writes() {
            return self.reader_source(&handle.actor(), &inode.origin);
        }
        if let Some(source) = handle.source.lock().clone() {
            return Ok(source);
        }
        // The handle has outlived a server.
        let descriptors = &self.0.handles.descriptors;
        let source = match descriptors.store.get([handle.id, Use::Writer as u64, 0]) {
            Some(fd) => descriptors.track(inode.origin.file, fd, Vec::new()),
            None => self.open_named(&handle.actor(), &inode.origin, source_flags(handle.flags))?,
        };
        Ok(handle.source.lock().get_or_insert_with(|| source.clone()).clone())
    }

    /// Any descriptor of the inode's file. A writer's costs no open.
    pub fn inode_source(self, inode: &Inode) -> Result<Arc<SourceFile>> {
        let handles = inode.handles();
        self.handle_source(handles.iter().max_by_key(|handle| handle.writes()).ok_or(Errno::STALE)?, inode)
    }

    /// A further descriptor of an open file, with or without a name. The source checks the actor's rights.
    pub fn reopen(self, actor: &Actor, inode: &Inode, flags: OFlags) -> Result<Arc<SourceFile>> {
        if self.0.names.read().resolve(inode.ino).is_ok() {
            match self.open_named(actor, &inode.origin, flags) {
                Err(error) if super::is_stale(&error) => {}
                opened => return opened,
            }
        }
        let open = self.inode_source(inode)?;
        self.0.on_file(actor, &open, Traffic::Operation, |_, fd| {
            let reopen = || rustix::fs::open(path_to(fd), flags | OFlags::CLOEXEC, Mode::empty());
            self.0.handles.descriptors.open(inode.origin.file, &open.path, reopen)
        })
    }

    /// The file, which has `attr`, is about to be written. Its readers read the source from now on, unless they
    /// keep a version that was overwritten elsewhere.
    pub fn uncache_readers(self, actor: &Actor, attr: &Attr) {
        let is_intact = |inode: &Inode, reading: Arc<Reading>| {
            let verdict =
                self.inode_source(inode).and_then(|source| verify(self.0, actor, &reading, &source));
            matches!(verdict, Ok(Verdict::Unchanged | Verdict::Appended))
        };
        for inode in self.0.handles.siblings(attr.ino) {
            if inode.can_show(attr) || inode.reading().is_none_or(|reading| is_intact(&inode, reading)) {
                self.uncache(actor, &inode, attr, false);
            }
        }
    }

    /// Makes the inode's handles read what the source holds, which is the file with `attr`.
    pub fn uncache(self, actor: &Actor, inode: &Inode, attr: &Attr, is_volatile: bool) {
        self.0.handles.uncache(inode, is_volatile);
        self.mirror_if_outdated(actor, inode, attr);
        self.0.forget_attrs(inode.ino);
    }

    pub fn mirror_if_outdated(self, actor: &Actor, inode: &Inode, attr: &Attr) {
        if inode.backing.as_ref().is_some_and(|backing| *backing.mirrored.lock() != Version::of(attr)) {
            self.mirror(actor, inode, 0..u64::MAX, &[]);
        }
    }

    /// Copies a range of the source's file to the one that the kernel reads by itself. If the range is as long as
    /// what was `written`, it need not be read back.
    pub fn mirror(self, actor: &Actor, inode: &Inode, changed: Range<u64>, written: &[u8]) {
        let Some((backing, copy)) =
            inode.backing.as_ref().and_then(|backing| Some((backing, backing.object.disk_copy()?)))
        else {
            return;
        };
        self.0.cache.discard(inode.origin.file, &backing.object);
        let mut mirrored = backing.mirrored.lock();
        copy.mirror(|file| {
            let source = self.inode_source(inode)?;
            let version = Version::of(&self.0.stat_file(actor, &source, Freshness::AsShown)?);
            // An append lands at the source's end, wherever the kernel took that to be.
            let start =
                if changed.end == u64::MAX { changed.start.min(mirrored.size) } else { changed.start };
            let end = changed.end.min(version.size);
            let is_at_hand = end.checked_sub(start) == Some(written.len() as u64);
            file.write_all_at(if is_at_hand { written } else { &[] }, start)?;
            for offset in (start..end).step_by(CHUNK as usize).filter(|_| !is_at_hand) {
                let range = offset..end.min(offset + CHUNK);
                let read = |source: &dyn Source, fd: &_| source.read(fd, range.clone(), ReadMode::Uncached);
                file.write_all_at(
                    &self.0.on_file(actor, &source, Traffic::Read(range.end - offset), read)?,
                    offset,
                )?;
            }
            *mirrored = version;
            file.set_len(version.size)
        });
    }

    /// Changes a file's content through `source`, and shows that on each of its inodes but the `writer`'s own.
    pub fn change(
        self,
        actor: &Actor,
        (file, source_ino): (FileId, u64),
        writer: Option<&Inode>,
        source: &SourceFile,
        change: Change,
    ) -> Result<usize> {
        let resolver = self.0;
        let traffic = if let Change::Write { data, .. } = change {
            Traffic::Write(data.len() as u64)
        } else {
            Traffic::Operation
        };
        let result = resolver.on_file(actor, source, traffic, |source, fd| source.change(fd, change));
        resolver.write(|names| {
            names.note_changed(file, Some(source_ino));
            if writer.is_none_or(|writer| writer.ino != names.ino(file)) {
                names.invalidate(file);
            }
        });
        let Some(changed) = change.range() else { return result };
        resolver.cache.discard_if(file, |copy| copy.version().ino == source_ino);
        let is_uncached_reader = |other: &&Arc<Inode>| {
            writer.is_none_or(|writer| writer.ino != other.ino) && other.reading().is_none()
        };
        let written =
            if let (Change::Write { data, .. }, Ok(len)) = (change, result) { &data[..len] } else { &[] };
        for other in resolver.handles.siblings(source_ino).iter().filter(is_uncached_reader) {
            self.mirror(actor, other, changed.clone(), written);
            // Dropping pages waits for the inode's writes and reads. The former may wait for this request, and the
            // latter for the gate, which a resize holds.
            if !matches!(change, Change::Resize(_)) && !other.handles().iter().any(|handle| handle.writes()) {
                resolver.kernel.forget_pages(other.ino);
            } else if !other.has_stale_pages.swap(true, Relaxed) {
                let other = other.clone();
                resolver.background.spawn(move || self.forget_stale_pages(&other, None));
            }
        }
        result
    }

    /// Drops the kernel's pages if a sibling's write has outdated them, or if the file has moved to the version `now`.
    /// Afterwards no earlier notice is still on its way.
    pub fn forget_stale_pages(self, inode: &Inode, now: Option<Version>) {
        let mut dropped_at = inode.pages_dropped_at.lock();
        if inode.has_stale_pages.swap(false, Relaxed) || now.is_some_and(|now| *dropped_at != Some(now)) {
            self.0.kernel.forget_pages(inode.ino);
            *dropped_at = now.filter(Version::is_settled);
        }
    }

    /// Keeps a writer's descriptor for the next server, which could not open the file again.
    pub fn stash_writer(self, handle: &Handle, source: &SourceFile) {
        self.0.handles.descriptors.store.stash([handle.id, Use::Writer as u64, 0], &source.fd);
        handle.is_stashed.store(true, Relaxed);
    }

    /// The file is about to lose its name. Its open handles keep a descriptor, and nothing else may: NFS keeps a
    /// file that is open under a hidden name, which would block the removal of its directory.
    pub fn let_go(self, actor: &Actor, file: FileId) -> Option<Restamp> {
        let handles = &self.0.handles;
        handles.await_release(file, |_| true);
        let mut kept = None;
        for inode in handles.inodes_of(file) {
            for handle in inode.handles() {
                let Ok(source) = self.handle_source(&handle, &inode) else { continue };
                if handle.writes() {
                    self.stash_writer(&handle, &source);
                } else {
                    inode.origin.stash(Some(&source));
                }
                kept = Some(source);
            }
        }
        if kept.is_none() {
            // That ends a prefetch.
            self.0.cache.discard_if(file, |copy| !copy.is_small() && !copy.is_whole());
            handles.descriptors.gates.await_descriptors(file);
        }
        self.before_restamp(actor, file, kept?)
    }

    pub fn has_copies(self, file: FileId) -> bool {
        self.0.cache.get(file).is_some()
            || self.0.handles.inodes_of(file).iter().any(|inode| inode.reading().is_some())
    }

    /// Hold the file's gate from here until `restamp`.
    pub fn before_restamp(self, actor: &Actor, file: FileId, source: Arc<SourceFile>) -> Option<Restamp> {
        let before =
            self.has_copies(file).then(|| self.0.stat_file(actor, &source, Freshness::FromServer).ok())??;
        Some(Restamp { file, source, before: Version::of(&before) })
    }

    /// Lets the file's copies and readers go on under its new ctime. Returns the cached copy.
    pub fn restamp(self, actor: &Actor, Restamp { file, source, before }: Restamp) -> Option<Arc<Object>> {
        let after = self.0.stat_file(actor, &source, Freshness::FromServer).ok()?;
        if !before.has_same_content(&Version::of(&after)) {
            return None;
        }
        for inode in self.0.handles.siblings(after.ino) {
            inode.reading().inspect(|reading| reading.object.restamp(before, &after));
            if let Some(backing) = &inode.backing {
                let mut mirrored = backing.mirrored.lock();
                *mirrored = if *mirrored == before { Version::of(&after) } else { *mirrored };
            }
            if inode.can_show(&after) {
                inode.state.lock().attr = after;
            }
            self.0.handles.save(&inode);
        }
        self.0.cache.get(file).inspect(|copy| copy.restamp(before, &after))
    }
}
