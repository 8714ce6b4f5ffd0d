//! The supervisor that holds the FUSE descriptor, and the server that it starts.
//!
//! The mount lives as long as the descriptor does. So while the supervisor starts a new server in place of
//! one that died, readers only wait.

mod handover;
mod server;
mod supervisor;

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

pub use server::serve;
pub use supervisor::supervise;

use crate::paths::shown;

/// Unmounts directly where the process may, and otherwise through `fusermount3`.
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
    let mut helper = Command::new("fusermount3");
    helper.arg(if lazy { "-uz" } else { "-u" }).arg("--").arg(point).env("LC_ALL", "C").stdin(Stdio::null());
    let output =
        helper.output().with_context(|| format!("cannot unmount {name}; install fuse3, or run as root"))?;
    let complaint = foreread_proto::text::printable(output.stderr.trim_ascii());
    ensure!(!complaint.contains("busy"), busy);
    ensure!(output.status.success(), "cannot unmount {name}: {complaint}; run as the user who mounted it");
    Ok(())
}
