//! What each member holds of a mount. Any one member's share is enough to keep the mount alive.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use foreread_host::mount_table::MountTable;
use foreread_volume::config::Config;

use super::anchor::Anchor;
use super::reply;
use super::roster::{Role, Roster};
use crate::mount::{self, Handover, guard, preflight};
use crate::settings::Launch;

pub struct Share {
    /// The settings of the run that made the mount.
    pub launch: Launch,
    pub handover: Arc<Handover>,
    pub roster: Roster,
    pub cache_lock: Arc<File>,
    /// Absent where the mount has a mount point of its own.
    pub anchor: Option<Anchor>,
    /// Where later runs ask for a share. Absent if they cannot.
    pub listener: Option<UnixListener>,
}

impl Share {
    /// Mounts, with no server yet. This process must have one thread.
    pub fn create(mut launch: Launch, listener: Option<UnixListener>) -> anyhow::Result<Share> {
        let cache_lock = Arc::new(preflight::prepare(&mut launch, true)?);
        let roster = Roster::create(&launch)?;
        roster.assume(Role::Member)?;
        let config = &launch.config;
        let (handover, anchor) = match launch.in_place {
            Some(_) => attach_to_anchor(config).map(|(handover, anchor)| (handover, Some(anchor)))?,
            None => (guard::beneath(&config.mountpoint, || mount::attach(config, &config.mountpoint))?, None),
        };
        Ok(Share { launch, handover: Arc::new(handover), roster, cache_lock, anchor, listener })
    }

    pub fn send(&self, socket: &UnixStream) -> anyhow::Result<()> {
        let (listener, roster) =
            (self.listener.as_ref().context("it is ending")?, Roster::open(&self.roster)?);
        let mut descriptors = vec![listener.as_fd(), roster.as_fd(), self.cache_lock.as_fd()];
        descriptors.extend(self.anchor.iter().flat_map(Anchor::descriptors));
        reply::grant(socket, &descriptors)?;
        Ok(self.handover.send(socket, 0)?)
    }

    /// Returns `None` if the sender has gone.
    pub fn receive(socket: &UnixStream) -> anyhow::Result<Option<Share>> {
        let Some(descriptors) = reply::receive(socket)? else { return Ok(None) };
        let Ok(handover) = Handover::receive(socket) else { return Ok(None) };
        let mut descriptors = descriptors.into_iter();
        let mut next = || descriptors.next().context("its answer is cut short");
        let (listener, roster, cache_lock) = (next()?, Roster::open(next()?)?, next()?);
        Ok(Some(Share {
            launch: roster.launch()?,
            handover: Arc::new(handover),
            roster,
            cache_lock: Arc::new(cache_lock.into()),
            anchor: Anchor::from_descriptors(descriptors),
            listener: Some(listener.into()),
        }))
    }

    /// Whether a run can use this mount in place of the one that it asked for. An error says why not.
    pub fn check_suits(&self, wanted: &Launch) -> anyhow::Result<()> {
        let config = &self.launch.config;
        self.launch.check_serves(wanted)?;
        let is_shown = |mounts: MountTable| {
            mounts.at(&config.mountpoint).is_some_and(|entry| entry.cache_dir() == config.cache_dir)
        };
        ensure!(self.anchor.is_some() || is_shown(MountTable::read()?), "it is not mounted here");
        // Slurm may give each job a /tmp of its own. This member's server would then be in another directory.
        let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
        let seen = config.cache_dir.metadata().map(identity).ok();
        ensure!(seen == Some(identity(self.cache_lock.metadata()?)), "its cache directory is out of reach");
        Ok(())
    }

    /// A path that leads to the mount from this process.
    pub fn root(&self) -> PathBuf {
        let point = &self.launch.config.mountpoint;
        self.anchor.as_ref().map_or_else(|| point.clone(), |anchor| anchor.path_to(point))
    }
}

/// The mount has a path in this namespace only for a moment.
fn attach_to_anchor(config: &Config) -> anyhow::Result<(Handover, Anchor)> {
    // On Ubuntu 25.04, AppArmor lets fusermount3 mount under /tmp, but not on most other disks.
    let create_in = |parent: &Path| tempfile::Builder::new().prefix("foreread-mount-").tempdir_in(parent);
    let staging = create_in(Path::new("/tmp")).or_else(|_| create_in(&config.cache_dir))?;
    // A recursive removal would descend into the source if the unmount failed.
    let staging = staging.keep();
    let attached = mount::attach(config, &staging).and_then(|handover| {
        let anchor = Anchor::new(&staging, &config.source);
        mount::detach(&staging, true)?;
        Ok((handover, anchor?))
    });
    // This also ends the copies of the mount that other namespaces took meanwhile.
    let _ = std::fs::remove_dir(&staging);
    attached
}
