//! A reader that the kernel passed through to a copy cannot be called back. So when its file changes, that copy leaves the
//! cache and becomes a *mirror*, which follows the source for as long as the kernel has it open.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use dashmap::DashMap;
use foreread_fuse_shim::{Attr, Errno, Error, Result};
use parking_lot::Mutex;
use rustix::fs::OFlags;

use crate::handles::{Descriptors, Handles};
use crate::locator::Locator;
use crate::source::{Actor, Client, Freshness, ReadMode, SourceFile};
use crate::store::{CHUNK, Content, Store};
use crate::version::Version;

pub struct Mirrors {
    client: Arc<Client>,
    locator: Arc<Locator>,
    store: Arc<Store>,
    handles: Arc<Handles>,
    descriptors: Arc<Descriptors>,
    /// By the source's inode number. Each counts against the cache's size, which bounds them.
    mirrors: DashMap<u64, Vec<Arc<Mirror>>>,
}

struct Mirror {
    copy: Arc<Content>,
    source_ino: u64,
    /// Who reads the source for it, if no handle does.
    actor: Actor,
    /// It is held during an update.
    shown: Mutex<Shown>,
}

struct Shown {
    /// `None` once an update has failed.
    version: Option<Version>,
    /// False if the same stamps may stand for a change that it lacks.
    is_settled: bool,
}

impl Mirrors {
    pub fn new(
        client: Arc<Client>,
        locator: Arc<Locator>,
        store: Arc<Store>,
        handles: Arc<Handles>,
        descriptors: Arc<Descriptors>,
    ) -> Mirrors {
        Mirrors { client, locator, store, handles, descriptors, mirrors: DashMap::new() }
    }

    pub fn any_of(&self, source_ino: u64) -> bool {
        self.mirrors.contains_key(&source_ino)
    }

    pub fn is_empty(&self) -> bool {
        self.mirrors.is_empty()
    }

    fn of(&self, source_ino: u64) -> Vec<Arc<Mirror>> {
        self.mirrors.get(&source_ino).map(|mirrors| mirrors.clone()).unwrap_or_default()
    }

    pub fn begin(&self, source_ino: u64, copy: Arc<Content>, actor: &Actor) {
        self.store.outdate(&copy);
        let mut mirrors = self.mirrors.entry(source_ino).or_default();
        if mirrors.iter().all(|mirror| mirror.copy.key != copy.key) {
            let shown = Mutex::new(Shown { version: Some(copy.version()), is_settled: true });
            mirrors.push(Arc::new(Mirror { copy, source_ino, actor: actor.clone(), shown }));
        }
    }

    /// The mount has changed this range. If that is as long as what was `written`, it need not be read back.
    pub fn follow(&self, source_ino: u64, changed: Range<u64>, written: &[u8]) {
        for mirror in self.of(source_ino) {
            let mut shown = mirror.shown.lock();
            shown.is_settled = false;
            match shown.version {
                Some(_) => self.update(&mirror, &mut shown, changed.clone(), written),
                None => self.update(&mirror, &mut shown, 0..u64::MAX, &[]),
            }
        }
    }

    /// The source has shown `attr`, after changes that may have been anywhere in the file.
    pub fn catch_up(&self, attr: &Attr) {
        for mirror in self.of(attr.ino) {
            let mut shown = mirror.shown.lock();
            if shown.version != Some(Version::of(attr)) || !shown.is_settled {
                shown.is_settled = Version::of(attr).is_settled();
                self.update(&mirror, &mut shown, 0..u64::MAX, &[]);
            }
        }
    }

    pub fn accept_new_ctime(&self, before: Version, after: Version) {
        for mirror in self.of(after.ino) {
            let mut shown = mirror.shown.lock();
            if shown.version == Some(before) {
                shown.version = Some(after);
            }
        }
    }

    fn update(&self, mirror: &Mirror, shown: &mut Shown, changed: Range<u64>, written: &[u8]) {
        // A file that has gone leaves its readers what they had.
        let Ok((actor, source)) = self.source_of(mirror) else { return };
        let Ok(attr) = self.client.stat(&actor, &source, Freshness::AsShown) else { return };
        let old_size = shown.version.take().map_or(0, |version| version.size);
        // An append lands at the source's end, wherever the kernel took that to be.
        let start = if changed.end == u64::MAX { changed.start.min(old_size) } else { changed.start };
        let end = changed.end.min(attr.size);
        mirror.copy.disk.mirror(|file| {
            match end.checked_sub(start) == Some(written.len() as u64) {
                true => file.write_all_at(written, start)?,
                false => self.copy(&actor, &source, start..end, file)?,
            }
            file.set_len(attr.size)?;
            shown.version = Some(Version::of(&attr));
            Ok(())
        });
    }

    fn copy(&self, actor: &Actor, source: &SourceFile, range: Range<u64>, to: &File) -> io::Result<()> {
        for offset in range.clone().step_by(CHUNK as usize) {
            let bytes = self.client.read(
                actor,
                source,
                offset..range.end.min(offset + CHUNK),
                ReadMode::Transient,
            )?;
            to.write_all_at(&bytes, offset)?;
        }
        Ok(())
    }

    fn source_of(&self, mirror: &Mirror) -> Result<(Actor, Arc<SourceFile>)> {
        let siblings = self.handles.siblings(mirror.source_ino);
        if let Some(reader) =
            siblings.iter().flat_map(|inode| inode.handles()).find(|handle| !handle.writes())
        {
            return Ok((reader.actor(), self.descriptors.of(&reader)?));
        }
        let opened = self.locator.open(&mirror.actor, mirror.copy.file, OFlags::RDONLY)?;
        match opened.attr.ino == mirror.source_ino {
            true => Ok((mirror.actor.clone(), opened.file)),
            false => Err(Error::because(Errno::STALE, "another file has taken the name of a mapped one")),
        }
    }

    /// Lets go of the file's mirrors that the kernel no longer reads, or with `None` of all such.
    pub fn prune(&self, source_ino: Option<u64>) {
        let all = || self.mirrors.iter().flat_map(|mirrors| mirrors.clone()).collect();
        for mirror in source_ino.map_or_else(all, |source_ino| self.of(source_ino)) {
            let siblings = self.handles.siblings(mirror.source_ino);
            let is_open = siblings
                .iter()
                .filter_map(|inode| inode.passed_copy())
                .any(|copy| copy.key == mirror.copy.key);
            if !is_open && !mirror.copy.disk.is_in_use() {
                self.mirrors.remove_if_mut(&mirror.source_ino, |_, mirrors| {
                    mirrors.retain(|other| !Arc::ptr_eq(other, &mirror));
                    mirrors.is_empty()
                });
            }
        }
    }
}
