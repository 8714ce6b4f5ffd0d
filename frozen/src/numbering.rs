//! Whether a file on the source is the one that was frozen, on a machine that may number files otherwise.

use std::path::Path;

use foreread_fuse_shim::{Attr, Nanos};
use foreread_host::mount_table::MountTable;

use super::{Entry, View};

const SECOND: Nanos = 1_000_000_000;

/// How a source's inode numbers relate to those in a view.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Numbering {
    Same,
    MayDiffer,
}

/// The type of the file system at `source`, if every mount of it gives a file one number. A FUSE client need not.
pub fn numbered_by(source: &Path) -> Option<String> {
    let mounts = MountTable::read().ok()?;
    let mount = mounts.holding(source)?;
    (!mount.invents_inode_numbers() && !mount.fs_type.starts_with("fuse")).then(|| mount.fs_type.clone())
}

impl Numbering {
    pub fn of(view: &View, source: &Path) -> Numbering {
        match &view.header.numbered_by {
            Some(_) if view.header.numbered_by == numbered_by(source) => Numbering::Same,
            _ => Numbering::MayDiffer,
        }
    }

    /// The ctime counts too: a `chmod` cannot be told from an overwrite that put the mtime back.
    pub fn is_unchanged(self, entry: &Entry, now: &Attr) -> bool {
        let frozen = entry.attr();
        (now.size, now.mtime, now.ctime) == (frozen.size, frozen.mtime, frozen.ctime)
            && (now.ino == frozen.ino || self.goes_without_number(entry))
    }

    /// Whether the file is recognised only for as long as a number lasts that may not.
    pub fn needs_fleeting_number(self, entry: &Entry) -> bool {
        self.is_fleeting(entry) && !self.goes_without_number(entry)
    }

    /// Whole seconds are too weak for that: an archive may give all its files one time.
    fn goes_without_number(self, entry: &Entry) -> bool {
        self.is_fleeting(entry) && entry.attr().ctime % SECOND != 0
    }

    fn is_fleeting(self, entry: &Entry) -> bool {
        self == Numbering::MayDiffer || !entry.is_on_root_device
    }
}
