//! What /proc shows of other processes. Nothing here reads their memory, arguments or environment.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// A job with more processes, or a process with more descriptors, is looked at in part.
const MAX_LISTED: usize = 4096;

/// The entries of a directory whose names are numbers.
fn numbers_in(dir: impl AsRef<Path>) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn all() -> impl Iterator<Item = u32> {
    numbers_in("/proc")
}

/// A process and its descendants.
pub fn family(root: u32) -> Vec<u32> {
    let (mut family, mut visited) = (vec![root], 0);
    while let Some(&pid) = family.get(visited).filter(|_| family.len() < MAX_LISTED) {
        for thread in numbers_in(format!("/proc/{pid}/task")) {
            let children =
                fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
            family.extend(children.split_whitespace().filter_map(|child| child.parse::<u32>().ok()));
        }
        visited += 1;
    }
    family
}

/// The paths that a process has open only to read, its standard streams aside. No file system is asked.
pub fn files_being_read(pid: u32) -> impl Iterator<Item = PathBuf> {
    numbers_in(format!("/proc/{pid}/fd")).filter(|&fd| fd > 2).take(MAX_LISTED).filter_map(move |fd| {
        let link = format!("/proc/{pid}/fd/{fd}");
        let path = fs::read_link(&link).ok().filter(|path| path.is_absolute())?;
        // The link's own mode tells how the descriptor was opened.
        let mode = fs::symlink_metadata(&link).ok()?.permissions().mode();
        (mode & (libc::S_IRUSR | libc::S_IWUSR) == libc::S_IRUSR).then_some(path)
    })
}
