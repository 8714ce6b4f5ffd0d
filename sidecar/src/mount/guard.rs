//! Keeps a job's mount point from taking writes if someone unmounts it. They would land on the local disk, with no
//! error.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use foreread_host::mount_table::{MountEntry, MountTable};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

/// What the mount table shows as the device of root's guard.
const DEVICE: &str = "foreread-guard";

/// Calls `attach` to mount at `point`, with a guard beneath it.
pub fn beneath<T>(point: &Path, attach: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    // Modes do not hold root back, so it gets an empty file system that is read-only.
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    let is_guarded = mount(DEVICE, point, "tmpfs", flags, c"mode=555").is_ok();
    let directory = File::open(point).ok().filter(|_| !is_guarded);
    let attached = attach().inspect_err(|_| lift(point))?;
    // This comes last, as fusermount3 mounts only on a directory that the user may write to.
    if let Some(directory) = directory {
        let _ = directory.metadata().and_then(|now| directory.set_permissions(with_owner_write(&now, false)));
    }
    Ok(attached)
}

pub fn is_guard(entry: &MountEntry) -> bool {
    entry.fs_type == "tmpfs" && entry.source == Path::new(DEVICE)
}

/// Removes a guard that no mount lies on.
pub fn lift(point: &Path) {
    let Ok(mounts) = MountTable::read() else { return };
    let _: io::Result<()> = match mounts.at(point) {
        Some(entry) if is_guard(entry) => {
            unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).map_err(Into::into)
        }
        Some(_) => Ok(()),
        None => restore_mode(point),
    };
}

fn restore_mode(point: &Path) -> io::Result<()> {
    let metadata = fs::metadata(point)?;
    if metadata.permissions().mode() & libc::S_IWUSR == 0 && fs::read_dir(point)?.next().is_none() {
        fs::set_permissions(point, with_owner_write(&metadata, true))?;
    }
    Ok(())
}

fn with_owner_write(metadata: &fs::Metadata, is_allowed: bool) -> Permissions {
    let others = metadata.permissions().mode() & !libc::S_IWUSR;
    Permissions::from_mode(if is_allowed { others | libc::S_IWUSR } else { others })
}
