//! The owners that a mount inside a user namespace can show.
//!
//! There, the source shows a file whose owner the namespace cannot name with the overflow id, usually 65534. If that
//! id has no mapping either, the kernel refuses every write to such a file or directory of the mount. So it shows
//! as the server's own. That grants nothing, as the source still judges each call.

use std::fs;
use std::sync::LazyLock;

use rustix::process::{getegid, geteuid};

static USERS: LazyLock<Ids> = LazyLock::new(|| Ids::read("/proc/self/uid_map", geteuid().as_raw()));
static GROUPS: LazyLock<Ids> = LazyLock::new(|| Ids::read("/proc/self/gid_map", getegid().as_raw()));

pub(crate) fn user(id: u32) -> u32 {
    USERS.nameable(id)
}

pub(crate) fn group(id: u32) -> u32 {
    GROUPS.nameable(id)
}

struct Ids {
    /// The first id and the length of each mapped range. It is empty where the kernel has no user namespaces.
    ranges: Vec<(u32, u32)>,
    own: u32,
}

impl Ids {
    fn read(map: &str, own: u32) -> Ids {
        let range = |line: &str| {
            let mut numbers = line.split_whitespace().map(|word| word.parse().ok());
            Some((numbers.next()??, numbers.nth(1)??))
        };
        Ids { ranges: fs::read_to_string(map).unwrap_or_default().lines().filter_map(range).collect(), own }
    }

    fn nameable(&self, id: u32) -> u32 {
        let is_mapped = self.ranges.iter().any(|&(first, length)| id.wrapping_sub(first) < length);
        if is_mapped || self.ranges.is_empty() { id } else { self.own }
    }
}
