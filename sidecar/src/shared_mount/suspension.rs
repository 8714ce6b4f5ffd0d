//! Keeps a suspended run from stalling the others on its mount.
//!
//! A member has a session of its own, so only what suspends every process of a run reaches it and its server.

use std::fs;
use std::path::Path;

use crate::signals;

/// Where the controllers of cgroup v2 and v1 are mounted, with the file and the line that tell of a frozen group.
const FREEZERS: [(&str, &str, &str, &str); 3] = [
    ("", "/sys/fs/cgroup", "cgroup.events", "frozen 1"),
    ("", "/sys/fs/cgroup/unified", "cgroup.events", "frozen 1"),
    ("freezer", "/sys/fs/cgroup/freezer", "freezer.state", "FROZEN"),
];

/// Lets a member and its server go on, if a signal has stopped `process`, which is one of them. Their job stays stopped.
pub fn wake(process: i32) {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    if field("Name:") == Some("foreread") && field("State:") == Some("T") {
        let group = signals::group_of(process);
        if group > 1 {
            signals::send(-group, libc::SIGCONT);
        }
    }
}

/// No signal wakes a process whose cgroup is frozen.
pub fn is_frozen(process: i32) -> bool {
    let memberships = fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default();
    let mut groups = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    groups.any(|(controller, group)| {
        FREEZERS.iter().filter(|freezer| freezer.0 == controller).any(|&(_, root, file, sign)| {
            let state = fs::read_to_string(Path::new(root).join(group).join(file));
            state.is_ok_and(|state| state.lines().any(|line| line == sign))
        })
    })
}
