//! What tells one version of a file from another.

use std::time::{SystemTime, UNIX_EPOCH};

use foreread_fuse_shim::{Attr, Nanos};
use serde::{Deserialize, Serialize};

const SECOND: Nanos = 1_000_000_000;
/// Fine timestamps still move only with the kernel's tick, which is 10 ms at most.
const FINE_STAMP_STEP: Nanos = SECOND / 50;
/// FAT's stamps, the coarsest in use, move every two seconds.
const COARSE_STAMP_STEP: Nanos = 2 * SECOND + FINE_STAMP_STEP;

/// The ctime is what catches a writer who puts the mtime back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub size: u64,
    pub mtime: Nanos,
    pub ctime: Nanos,
    pub ino: u64,
}

impl Version {
    pub fn of(attr: &Attr) -> Version {
        Version { size: attr.size, mtime: attr.mtime, ctime: attr.ctime, ino: attr.ino }
    }

    /// As far as can be told without the ctime, which a rename or a chmod moves too.
    pub fn has_same_content(&self, other: &Version) -> bool {
        (self.size, self.mtime, self.ino) == (other.size, other.mtime, other.ino)
    }

    /// `attr`, as it was at this version.
    pub fn shown_in(&self, attr: Attr) -> Attr {
        Attr { size: self.size, mtime: self.mtime, ctime: self.ctime, ino: self.ino, ..attr }
    }

    /// False while a further write could still get the same stamps. Bytes read at such a time are good for
    /// one TTL, but no later check can vouch for them.
    pub fn is_settled(&self) -> bool {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |now| now.as_nanos() as Nanos);
        let step = if self.ctime % SECOND == 0 { COARSE_STAMP_STEP } else { FINE_STAMP_STEP };
        now.abs_diff(self.ctime) > step.unsigned_abs()
    }
}
