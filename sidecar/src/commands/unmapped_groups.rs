//! Names the cause of what goes wrong with groups in a job's user namespace.
//!
//! An ordinary user can map only their own ids into it. The kernel refuses any other before a request is made, so
//! the mount never hears of it, and the job's own message is "Invalid argument" or nothing.

use std::ffi::OsString;
use std::process::ExitStatus;

use rustix::process::{getegid, getgroups};

/// Programs that give a file a group.
const PROGRAMS: [&str; 8] = ["chgrp", "chown", "cp", "install", "mv", "rsync", "setfacl", "tar"];

/// Call it inside the namespace, when the job has ended.
pub fn explain(command: &[OsString], status: ExitStatus) {
    let has_other_groups = getgroups().is_ok_and(|groups| groups.iter().any(|&group| group != getegid()));
    let has_failed = status.code().is_some_and(|code| code != 0);
    if has_other_groups && (has_failed || command.iter().any(names_a_program)) {
        tracing::warn!(
            "the job ran in a user namespace, where it cannot give a file any group but your first: `chgrp` and \
             `rsync -a` fail with \"Invalid argument\", and `cp -a` drops the group; if it needs to, give `run` a \
             mount point, which takes no namespace"
        );
    }
}

/// The word may be a shell's script.
fn names_a_program(word: &OsString) -> bool {
    let word = word.to_string_lossy();
    let mut parts = word.split(|letter: char| letter.is_whitespace() || ";&|()".contains(letter));
    parts.any(|part| PROGRAMS.contains(&part.rsplit('/').next().unwrap_or(part)))
}
