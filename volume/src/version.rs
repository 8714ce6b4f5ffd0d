//! What tells one version of a file from another.

use std::time::Duration;

use foreread_fuse_shim::{Attr, Nanos};
use serde::{Deserialize, Serialize};

use crate::clock::wall_time;

const SECOND: Nanos = 1_000_000_000;
/// Fine timestamps still move only with the kernel's tick, which is 10 ms at most.
const FINE_STAMP_STEP: Duration = Duration::from_millis(20);
/// FAT's stamps, the coarsest in use, move every two seconds.
const COARSE_STAMP_STEP: Duration = Duration::from_millis(2020);
/// One write sets the stamps first, and then copies its bytes, at this rate or better.
const WRITTEN_BYTES_PER_MICROSECOND: u64 = 200;
const LONGEST_WRITE: Duration = Duration::from_millis(500);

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

    pub fn differs_at_most_in_ctime(&self, other: &Version) -> bool {
        (self.size, self.mtime, self.ino) == (other.size, other.mtime, other.ino)
    }

    /// False while a further write could still get the same stamps, or one that has set them could still be under
    /// way. Bytes that are read at such a time are not kept, as no later check could vouch for them.
    pub fn is_settled(&self) -> bool {
        self.was_settled(Duration::ZERO)
    }

    pub fn was_settled(&self, ago: Duration) -> bool {
        self.age() >= self.settling_time().saturating_add(ago)
    }

    pub fn time_to_settle(&self) -> Duration {
        self.settling_time().saturating_sub(self.age())
    }

    fn settling_time(&self) -> Duration {
        let stamp_step = if self.ctime % SECOND == 0 { COARSE_STAMP_STEP } else { FINE_STAMP_STEP };
        stamp_step + Duration::from_micros(self.size / WRITTEN_BYTES_PER_MICROSECOND).min(LONGEST_WRITE)
    }

    /// The time since the last change, by our clock.
    pub fn age(&self) -> Duration {
        Duration::from_nanos(wall_time().abs_diff(self.ctime))
    }
}

/// Whether a file's bytes are the same under both attributes. A new mode, owner or link count explains a new ctime.
pub fn has_same_bytes(before: &Attr, after: &Attr) -> bool {
    let rest = |attr: &Attr| (attr.mode, attr.uid, attr.gid, attr.nlink);
    let is_ctime_explained = before.ctime == after.ctime || rest(before) != rest(after);
    is_ctime_explained && Version::of(before).differs_at_most_in_ctime(&Version::of(after))
}
