//! What /proc shows of other processes. Nothing here reads their memory, arguments or environment.

use std::ffi::CStr;
use std::fs;
use std::path::PathBuf;

use procfs::process::{FDInfo, FDPermissions, Process};
use procfs::{CurrentSI, KernelStats};

/// A job with more processes, or a process with more descriptors, is looked at in part.
const MAX_LISTED: usize = 4096;

/// The name of the process that a run's job descends from. Its parent is `run`.
pub const SHEPHERD: &CStr = c"shepherd";

fn process(pid: u32) -> Option<Process> {
    Process::new(pid.try_into().ok()?).ok()
}

pub fn all() -> impl Iterator<Item = u32> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    processes.map(|process| process.pid.unsigned_abs())
}

/// It takes a thread too. Unlike `stat`, this file never waits for a thread that is in `execve`.
pub fn name_and_parent(pid: u32) -> Option<(String, u32)> {
    let status = process(pid)?.status().ok()?;
    Some((status.name, status.ppid.unsigned_abs()))
}

/// The ticks that all cores have been idle for, and their ticks in all.
pub fn idle_and_total_ticks() -> Option<(u64, u64)> {
    let time = KernelStats::current().ok()?.total;
    let idle = time.idle + time.iowait.unwrap_or(0);
    let interrupted: u64 = [time.irq, time.softirq, time.steal].into_iter().flatten().sum();
    Some((idle, idle + time.user + time.nice + time.system + interrupted))
}

fn children(pid: u32) -> Vec<u32> {
    let threads = process(pid).and_then(|process| process.tasks().ok()).into_iter().flatten().flatten();
    threads.flat_map(|thread| thread.children().unwrap_or_default()).collect()
}

/// A process and its descendants.
pub fn family(root: u32) -> Vec<u32> {
    let (mut family, mut visited) = (vec![root], 0);
    while let Some(&pid) = family.get(visited).filter(|_| family.len() < MAX_LISTED) {
        family.extend(children(pid));
        visited += 1;
    }
    family
}

/// The paths that a process has open only to read, its standard streams aside. No file system is asked.
pub fn files_being_read(pid: u32) -> impl Iterator<Item = PathBuf> {
    let descriptors = process(pid).and_then(|process| process.fd().ok()).into_iter().flatten().flatten();
    let only_reads = |open: &FDInfo| {
        let mode = open.mode();
        open.fd > 2 && mode.contains(FDPermissions::READ) && !mode.contains(FDPermissions::WRITE)
    };
    // procfs would garble a path that is not UTF-8.
    let path = move |open: FDInfo| fs::read_link(format!("/proc/{pid}/fd/{}", open.fd)).ok();
    descriptors.take(MAX_LISTED).filter(only_reads).filter_map(path).filter(|path| path.is_absolute())
}

/// Whether a process has a shared, writable mapping of a file with this inode number, or cannot be examined.
pub fn may_store_to(pid: u32, ino: u64) -> bool {
    let Ok(maps) = fs::read(format!("/proc/{pid}/maps")) else { return true };
    let ino = ino.to_string();
    String::from_utf8_lossy(&maps).lines().any(|line| {
        let mut fields = line.split_whitespace();
        fields.nth(1) == Some("rw-s") && fields.nth(2) == Some(&ino)
    })
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_child_and_the_files_being_read_are_found() {
        let dir = tempfile::tempdir().unwrap();
        let real = dir.path().canonicalize().unwrap();
        let [read, written] = [&b"read\xff"[..], b"written"].map(|name| real.join(OsStr::from_bytes(name)));
        fs::write(&read, "").unwrap();
        let _open = [fs::File::open(&read).unwrap(), fs::File::create(&written).unwrap()];
        let found: Vec<_> =
            files_being_read(std::process::id()).filter(|path| path.starts_with(&real)).collect();
        assert_eq!(found, [read]);

        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        assert!(family(std::process::id()).contains(&child.id()) && all().any(|pid| pid == child.id()));
        child.wait().unwrap();
    }
}
