//! Names the cause of what goes wrong with groups in a job's user namespace.
//!
//! An ordinary user can map only their own ids into it. The kernel refuses any other before a request is made, so
//! the mount never hears of it, and the job's own message is "Invalid argument" or nothing.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::ExitStatus;

use rustix::process::{getegid, getgroups};

/// Programs that give a file a group. `install` is left out, as it is mostly an argument of `pip`.
const PROGRAMS: [&str; 7] = ["chgrp", "chown", "cp", "mv", "rsync", "setfacl", "tar"];
/// The words that may name the job's script: `./job`, `bash job.sh`, `timeout 1h bash job.sh`.
const LEADING_WORDS: usize = 8;
const MAX_SCRIPT_BYTES: u64 = 64 << 10;

pub struct GroupWarning {
    has_other_groups: bool,
    may_set_groups: bool,
}

impl GroupWarning {
    /// Call it in the job's working directory, and outside its namespace.
    pub fn for_command(command: &[OsString]) -> GroupWarning {
        let has_other_groups = getgroups().is_ok_and(|groups| groups.iter().any(|&group| group != getegid()));
        let words = command.iter().map(|word| word.to_string_lossy().into_owned());
        let scripts = command.iter().take(LEADING_WORDS).filter_map(|word| shell_script(word.as_ref()));
        let may_set_groups = has_other_groups && words.chain(scripts).any(|text| names_a_program(&text));
        GroupWarning { has_other_groups, may_set_groups }
    }

    pub fn give(&self, status: ExitStatus) {
        let has_failed = status.code().is_some_and(|code| code != 0);
        if self.may_set_groups || self.has_other_groups && has_failed {
            tracing::warn!(
                "the job ran in a user namespace, where it cannot give a file any group but your first: `chgrp` and \
                 `rsync -a` fail with \"Invalid argument\", and `cp -a` drops the group; if it needs to, give `run` a \
                 mount point, which takes no namespace"
            );
        }
    }
}

fn shell_script(path: &Path) -> Option<String> {
    // Reading a pipe would take its bytes from the job.
    path.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_SCRIPT_BYTES)?;
    let mut text = String::new();
    File::open(path).ok()?.take(MAX_SCRIPT_BYTES).read_to_string(&mut text).ok()?;
    let interpreter = text.lines().next()?.strip_prefix("#!").unwrap_or_default();
    let is_shell = interpreter.split_whitespace().any(|word| word.ends_with("sh"));
    (is_shell || path.extension().is_some_and(|extension| extension == "sh")).then_some(text)
}

fn names_a_program(script: &str) -> bool {
    let mut parts = script.split(|letter: char| letter.is_whitespace() || ";&|()".contains(letter));
    parts.any(|part| PROGRAMS.contains(&part.rsplit('/').next().unwrap_or(part)))
}
