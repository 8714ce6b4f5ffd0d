//! Unmounts.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use foreread_host::mount_table::MountTable;
use foreread_host::paths::shown;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

/// After a lazy unmount, the place may be another mount's.
pub fn unmount_if_ours(point: &Path, cache_dir: &Path, lazy: bool) -> anyhow::Result<()> {
    let is_ours = || {
        let table = MountTable::read()?;
        anyhow::Ok(table.at(point).is_some_and(|entry| entry.is_foreread() && entry.cache_dir() == cache_dir))
    };
    if !is_ours()? {
        return Ok(());
    }
    detach(point, lazy).or_else(|error| if is_ours()? { Err(error) } else { Ok(()) })
}

/// Unmounts directly where the process may, and otherwise through FUSE's set-user-id helper.
pub fn detach(point: &Path, lazy: bool) -> anyhow::Result<()> {
    let name = shown(point);
    let busy = format!("{name} is in use; stop the programs that use it, or give --lazy");
    let flags = if lazy { UnmountFlags::DETACH } else { UnmountFlags::empty() };
    match rustix::mount::unmount(point, flags | UnmountFlags::NOFOLLOW) {
        Ok(()) => return Ok(()),
        Err(Errno::PERM) => {}
        Err(Errno::BUSY) => bail!(busy),
        Err(errno) => bail!("cannot unmount {name}: {errno}; check that it is mounted"),
    }
    let run = |helper| {
        let mut command = Command::new(helper);
        command.arg(if lazy { "-uz" } else { "-u" }).arg("--").arg(point);
        command.env("LC_ALL", "C").stdin(Stdio::null()).output().ok()
    };
    let output = helpers().find_map(run).with_context(|| {
        format!("cannot unmount {name} without fusermount3; install fuse3, or run as root")
    })?;
    let complaint = foreread_proto::text::printable(output.stderr.trim_ascii());
    ensure!(!complaint.contains("busy"), busy);
    ensure!(output.status.success(), "cannot unmount {name}: {complaint}; run as the user who mounted it");
    Ok(())
}

/// Wherever `fuser` looks for a helper to mount with, so that all that is mounted can be unmounted.
fn helpers() -> impl Iterator<Item = OsString> {
    let in_directory = |directory| ["fusermount3", "fusermount"].map(|name| Path::new(directory).join(name));
    let usual = ["", "/sbin", "/bin"].into_iter().flat_map(in_directory);
    std::env::var_os("FUSERMOUNT_PATH").into_iter().chain(usual.map(OsString::from))
}
