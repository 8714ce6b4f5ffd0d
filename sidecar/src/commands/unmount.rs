//! `foreread unmount`.

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Args;
use foreread_host::mount_table::MountTable;
use foreread_host::paths::shown;

use crate::{cache_dir, mount};

/// The server's last work is to save the cache's index and the trace.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct UnmountArgs {
    mountpoint: PathBuf,
    /// Detach it even while it is in use, and do not wait. Open files keep working until they are closed
    #[arg(long)]
    lazy: bool,
}

impl UnmountArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let mounts = MountTable::read()?;
        let (entry, path) = mounts.find(&self.mountpoint)?;
        let point = shown(&entry.point);
        ensure!(
            mounts.at(&entry.point) == Some(&entry),
            "the mount at {point} is in a job's own namespace; stop the job, and the mount ends with it"
        );
        ensure!(path == entry.point, "{} is inside a mount; name its mount point, {point}", shown(&path));
        mount::detach(&entry.point, self.lazy)?;
        let deadline = Instant::now() + PATIENCE;
        while !self.lazy && cache_dir::is_locked(entry.cache_dir()) {
            // The lock is rightly held if the mount is bound elsewhere too, or a new mount has taken it.
            if MountTable::read()?.with_cache(entry.cache_dir()).is_some() {
                break;
            }
            ensure!(
                Instant::now() < deadline,
                "{point} is unmounted, but its server still holds {}; stop any container or `foreread run` that has the mount, \
                 or if the source hangs, wait until it answers",
                shown(entry.cache_dir())
            );
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}
