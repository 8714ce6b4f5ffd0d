//! The names in a frozen view, and how to tell whether the source still has them.

use std::path::Path;
use std::time::Duration;

use foreread_frozen::{Entry, Numbering, View};
use foreread_fuse_shim::{Attr, Errno, FileType};
use foreread_proto::text::printable;
use rustix::io::Result;

use crate::source::VERSION_LOST;
use crate::version::Version;

/// Keeps frozen inode numbers apart from live ones. The source may give a removed file's number to a new file, and
/// a write to that must not be taken for a write to the frozen one.
const FROZEN_NUMBERS: u64 = 0xf507_e000_0000_0000;
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
const MAX_REPORTED: u64 = 1 << 16;

pub struct FrozenView {
    view: View,
    numbering: Numbering,
    reported: moka::sync::Cache<u32, ()>,
}

/// A name in the view.
#[derive(Clone, Copy)]
pub struct FrozenName<'a> {
    pub entry: Entry<'a>,
    frozen: &'a FrozenView,
}

impl FrozenView {
    pub fn new(view: View, source: &Path) -> FrozenView {
        let reported = moka::sync::Cache::builder().max_capacity(MAX_REPORTED).time_to_live(REPORT_INTERVAL);
        FrozenView { numbering: Numbering::of(&view, source), view, reported: reported.build() }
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

    /// Whether this version on the source is the frozen one.
    pub fn has_version(self, version: Version) -> bool {
        let Version { size, mtime, ctime, ino } = version;
        self.frozen.numbering.is_unchanged(&self.entry, &Attr { size, mtime, ctime, ino, ..Attr::default() })
    }

    /// Fails if the source, which has `now` at `path`, has lost what was frozen there.
    pub fn verify(self, path: &[u8], now: &Attr) -> Result<()> {
        let is_same = FileType::from_raw_mode(now.mode) == self.entry.file_type()
            && (!self.entry.is_file() || self.frozen.numbering.is_unchanged(&self.entry, now));
        if is_same { Ok(()) } else { Err(self.lost(path, "has changed on")) }
    }

    pub fn lost(self, path: &[u8], fate: &str) -> Errno {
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
