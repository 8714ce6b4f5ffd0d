//! What tells one version of a file from another.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use foreread_fuse_shim::{Attr, Nanos};
use serde::{Deserialize, Serialize};

const SECOND: Nanos = 1_000_000_000;
/// Fine timestamps still move only with the kernel's tick, which is 10 ms at most.
const FINE_STAMP_STEP: Duration = Duration::from_millis(20);
/// FAT's stamps, the coarsest in use, move every two seconds.
const COARSE_STAMP_STEP: Duration = Duration::from_millis(2020);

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

    /// This version as the next mount of its source will know it, given `Source::stand_in_ino`.
    ///
    /// Whole seconds are too weak to go without the number: an archive may give all its files one time, and
    /// such a source may report that as the ctime too.
    pub fn for_next_mount(self, stand_in_ino: Option<u64>) -> Version {
        Version { ino: stand_in_ino.filter(|_| self.ctime % SECOND != 0).unwrap_or(self.ino), ..self }
    }

    /// The longest time in which two writes can get the same stamps.
    pub fn stamp_step(&self) -> Duration {
        if self.ctime % SECOND == 0 { COARSE_STAMP_STEP } else { FINE_STAMP_STEP }
    }

    /// False while a further write could still get the same stamps. Bytes read at such a time are good for
    /// one TTL, but no later check can vouch for them.
    pub fn is_settled(&self) -> bool {
        self.age() > self.stamp_step()
    }

    pub fn time_to_settle(&self) -> Duration {
        (self.stamp_step() + Duration::from_millis(1)).saturating_sub(self.age())
    }

    /// Whether the file has been left alone for so long that no writer is likely to be at work on it.
    pub fn is_at_rest(&self) -> bool {
        self.age() > COARSE_STAMP_STEP
    }

    /// The time since the last change, by our clock.
    pub fn age(&self) -> Duration {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |now| now.as_nanos() as Nanos);
        Duration::from_nanos(now.abs_diff(self.ctime))
    }
}
