//! Mount namespaces, with which a job sees the mount at the source's own path while the server sees the source.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use foreread_host::mount_table::MountTable;
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::thread::UnshareFlags;

/// Keeps what is mounted at `path` from leaving this namespace. The host's mounts still arrive.
pub fn keep_mounts_inside(path: &Path) -> anyhow::Result<()> {
    let holder = MountTable::read()?.holding(path).map_or("/".into(), |entry| entry.point.clone());
    Ok(mount_change(&holder, MountPropagationFlags::DOWNSTREAM)?)
}

pub fn is_in_user_namespace() -> bool {
    let maps_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    !std::fs::read_to_string("/proc/self/uid_map").map_or(true, maps_all)
}

/// Makes `server` start in a namespace without the mount that lies over `source`.
///
/// That is done before `exec`, since the loader may look for libraries in the source, where no server answers yet.
pub fn uncover_source(server: &mut Command, source: &Path) {
    let c_path = |path: &Path| CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
    // Where unmounts do not propagate, a copy in this namespace would keep a foreread mount from ever ending.
    let mounts = MountTable::read().ok();
    let others = mounts.iter().flat_map(MountTable::foreread_mounts).map(|entry| &entry.point);
    let others: Vec<_> =
        others.filter(|point| !point.starts_with(source)).map(|point| c_path(point)).collect();
    let is_covered = mounts.is_none_or(|mounts| mounts.at(source).is_some_and(|entry| entry.is_foreread()));
    let source = c_path(source);
    let uncover = move || {
        let lazily = UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
        unshare(UnshareFlags::NEWNS)?;
        mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        // After a lazy unmount, what is there is the source itself.
        if is_covered {
            unmount(source.as_c_str(), lazily)?;
        }
        for point in &others {
            let _ = unmount(point.as_c_str(), lazily);
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, on strings that were allocated before the fork.
    unsafe { server.pre_exec(uncover) };
}

pub fn unshare(namespaces: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe, and no caller asks for that.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }
}
