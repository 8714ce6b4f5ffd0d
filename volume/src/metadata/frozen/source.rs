//! The source, held to a frozen view. No caller can write a frozen file, or be given bytes or attributes of any other
//! version of it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Errno, FileType};
use rustix::fs::OFlags;
use rustix::io::Result;

use super::view::{FrozenName, FrozenView};
use crate::source::{Change, Freshness, ReadMode, Source, SourceFile, is_gone, parent_of};
use crate::version::Version;

pub struct FrozenSource {
    source: Arc<dyn Source>,
    view: Arc<FrozenView>,
}

impl FrozenSource {
    pub fn new(source: Arc<dyn Source>, view: Arc<FrozenView>) -> FrozenSource {
        FrozenSource { source, view }
    }

    fn frozen_file(&self, file: &SourceFile) -> Option<FrozenName<'_>> {
        self.view.at(&file.path).filter(|name| name.entry.is_file())
    }

    fn verify(&self, name: FrozenName, file: &SourceFile, freshness: Freshness) -> Result<()> {
        name.verify(&file.path, &self.source.stat(file, freshness)?)
    }

    /// A frozen directory stays, even where the source has something else in its place. It then holds nothing more.
    fn open_unfrozen(&self, path: &[u8], flags: OFlags) -> Result<SourceFile> {
        let dir = parent_of(path);
        match self.source.open(path, flags) {
            Err(errno) if is_gone(errno) && flags == OFlags::PATH && self.view.at(dir).is_some() => {
                Err(Errno::NOENT)
            }
            opened => opened,
        }
    }
}

impl Source for FrozenSource {
    fn open(&self, path: &[u8], flags: OFlags) -> Result<SourceFile> {
        let Some(name) = self.view.at(path) else { return self.open_unfrozen(path, flags) };
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR) {
            return Err(Errno::ROFS);
        }
        let file = match self.source.open(path, flags) {
            Err(errno) if is_gone(errno) || errno == Errno::NXIO => Err(name.lost(path, "has gone from")),
            opened => opened,
        }?;
        if name.entry.is_file() && !flags.contains(OFlags::PATH) {
            self.verify(name, &file, Freshness::AsShown)?;
        }
        Ok(file)
    }

    fn stat(&self, file: &SourceFile, freshness: Freshness) -> Result<Attr> {
        match self.frozen_file(file) {
            Some(name) => Ok(name.attr()),
            None => self.source.stat(file, freshness),
        }
    }

    /// The server itself is asked after even the shortest read, as no TTL would end a mistake.
    fn read(&self, file: &SourceFile, range: Range<u64>, mode: ReadMode) -> Result<Bytes> {
        let bytes = self.source.read(file, range, mode);
        let Some(name) = self.frozen_file(file) else { return bytes };
        match bytes.and_then(|bytes| self.verify(name, file, Freshness::FromServer).map(|()| bytes)) {
            // A descriptor outlives neither its file nor its export. The path tells which of them went.
            Err(Errno::STALE | Errno::NOENT) => {
                let now = self.open(&file.path, OFlags::PATH)?;
                self.verify(name, &now, Freshness::FromServer).and(Err(Errno::STALE))
            }
            read => read,
        }
    }

    /// What the directory holds now.
    fn list(&self, dir: &SourceFile, found: &mut dyn FnMut(&[u8], FileType) -> Result<()>) -> Result<()> {
        self.source.list(dir, found)
    }

    /// Bytes change only through a descriptor that writes. For the rest, callers ask `Metadata::check_mutable` first.
    fn change(&self, file: &SourceFile, change: Change) -> Result<usize> {
        self.source.change(file, change)
    }

    fn lasting_version(&self, version: Version) -> Option<Version> {
        self.source.lasting_version(version)
    }
}
