//! The source, held to a frozen view. Every request for a frozen path goes through [`Guarded`], so no caller can
//! change that path, or be given bytes or attributes of any other version.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use foreread_frozen::{Entry, Numbering, View};
use foreread_fuse_shim::{Attr, Errno, FileType};
use foreread_proto::text::printable;
use rustix::fs::OFlags;
use rustix::io::Result;

use super::{Change, Freshness, ReadMode, Source};
use crate::version::Version;

/// The source no longer has the frozen version. ESTALE would make the kernel retry, and EIO would count against
/// the source's health.
pub const VERSION_LOST: Errno = Errno::NODATA;
/// Keeps frozen inode numbers apart from live ones. The source may give a removed file's number to a new file, and
/// a write to that must not be taken for a write to the frozen one.
const FROZEN_NUMBERS: u64 = 0xf507_e000_0000_0000;
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
const MAX_REPORTED: u64 = 1 << 16;

pub struct Frozen {
    view: View,
    numbering: Numbering,
    reported: moka::sync::Cache<u32, ()>,
}

/// A name in the view.
#[derive(Clone, Copy)]
pub struct FrozenName<'a> {
    pub entry: Entry<'a>,
    frozen: &'a Frozen,
}

impl Frozen {
    pub fn new(view: View, source: &Path) -> Frozen {
        let reported = moka::sync::Cache::builder().max_capacity(MAX_REPORTED).time_to_live(REPORT_INTERVAL);
        Frozen { numbering: Numbering::of(&view, source), view, reported: reported.build() }
    }

    pub fn at(&self, path: &[u8]) -> Option<FrozenName<'_>> {
        self.view.at(path).map(|entry| FrozenName { entry, frozen: self })
    }
}

impl<'a> FrozenName<'a> {
    pub fn child(self, name: &[u8]) -> Option<FrozenName<'a>> {
        self.entry.child(name).map(|entry| FrozenName { entry, ..self })
    }

    pub fn children(self) -> impl Iterator<Item = FrozenName<'a>> {
        self.entry.children().map(move |entry| FrozenName { entry, ..self })
    }

    /// As the volume knows them.
    pub fn attr(self) -> Attr {
        let attr = self.entry.attr();
        Attr { ino: attr.ino ^ FROZEN_NUMBERS, ..attr }
    }

    /// As a mount without the view would know it.
    pub fn source_version(self) -> Version {
        Version::of(&self.entry.attr())
    }

    /// Whether a copy of this version, made with or without the view, is one of the frozen file.
    pub fn has_version(self, version: Version) -> bool {
        version == Version::of(&self.attr())
            || self.frozen.numbering.is_unchanged(&self.entry, &version.shown_in(Attr::default()))
    }

    /// Fails if the source, which has `now` at `path`, has lost what was frozen there.
    pub fn verify(self, path: &[u8], now: &Attr) -> Result<()> {
        let is_same = FileType::from_raw_mode(now.mode) == self.entry.file_type()
            && (!self.entry.is_file() || self.frozen.numbering.is_unchanged(&self.entry, now));
        if is_same { Ok(()) } else { Err(self.lost(path, "has changed on")) }
    }

    fn lost(self, path: &[u8], fate: &str) -> Errno {
        if self.frozen.reported.entry(self.entry.number).or_insert(()).is_fresh() {
            tracing::warn!(
                "{} {fate} the source since it was frozen, so only a cached copy can be served; \
                 `foreread freeze --check` lists such files, and a new freeze takes them as they are",
                printable(path)
            );
        }
        VERSION_LOST
    }
}

/// The source, for a request about one frozen path.
pub struct Guarded<'a> {
    pub source: &'a dyn Source,
    pub name: FrozenName<'a>,
    pub path: &'a [u8],
}

impl Guarded<'_> {
    fn verify(&self, fd: &OwnedFd, freshness: Freshness) -> Result<()> {
        self.name.verify(self.path, &self.source.stat(fd, freshness)?)
    }

    fn gone(&self) -> Errno {
        self.name.lost(self.path, "has gone from")
    }
}

impl Source for Guarded<'_> {
    fn open(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR) {
            return Err(Errno::ROFS);
        }
        let fd = self.source.open(path, flags).map_err(|errno| match errno {
            Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO => self.gone(),
            errno => errno,
        })?;
        if self.name.entry.is_file() && !flags.contains(OFlags::PATH) {
            self.verify(&fd, Freshness::AsShown)?;
        }
        Ok(fd)
    }

    /// In a request about a directory, the descriptor may be that of a name just made in it.
    fn stat(&self, fd: &OwnedFd, freshness: Freshness) -> Result<Attr> {
        if self.name.entry.is_file() { Ok(self.name.attr()) } else { self.source.stat(fd, freshness) }
    }

    /// The server itself is asked after even the shortest read, as no TTL would end a mistake.
    fn read(&self, fd: &OwnedFd, range: Range<u64>, mode: ReadMode) -> Result<Bytes> {
        let bytes = self.source.read(fd, range, mode);
        match bytes.and_then(|bytes| self.verify(fd, Freshness::FromServer).map(|()| bytes)) {
            // A descriptor outlives neither its file nor its export. The path tells which of them went.
            Err(Errno::STALE | Errno::NOENT) => {
                let now = self.open(self.path, OFlags::PATH)?;
                self.verify(&now, Freshness::FromServer).and(Err(Errno::STALE))
            }
            read => read,
        }
    }

    /// What the directory holds now.
    fn list(&self, dir: &OwnedFd, found: &mut dyn FnMut(&[u8], FileType) -> Result<()>) -> Result<()> {
        self.source.list(dir, found)
    }

    /// Only names that the view lacks are made, removed or moved: `fs::names` sees to that.
    fn change(&self, fd: &OwnedFd, change: Change) -> Result<usize> {
        match change {
            Change::Make { .. } | Change::Remove { .. } | Change::Rename { .. } | Change::Sync { .. } => {
                self.source.change(fd, change)
            }
            _ => Err(Errno::ROFS),
        }
    }

    fn is_local(&self) -> bool {
        self.source.is_local()
    }

    fn follow_mount(&self) -> Option<u64> {
        self.source.follow_mount()
    }

    fn is_mounted(&self) -> bool {
        self.source.is_mounted()
    }

    fn stand_in_ino(&self) -> Option<u64> {
        self.source.stand_in_ino()
    }
}
