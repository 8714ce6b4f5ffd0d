//! Makes a mount that no server answers yet.

use std::io;
use std::path::Path;

use anyhow::anyhow;
use foreread_fuse_shim::MountOptions;
use foreread_host::mount_table::{MountTable, device_name};
use foreread_host::paths::shown;
use foreread_proto::text::printable;
use foreread_volume::config::Config;

use super::handover::Handover;
use super::namespace::is_in_user_namespace;
use super::preflight;

/// A file that the kernel reads by itself must be on a file system stacked less deep than the mount.
const OVERLAYFS: u32 = 0x794c_7630;

pub fn attach(config: &Config, point: &Path) -> anyhow::Result<Handover> {
    let frozen = preflight::load_frozen(config)?;
    if let Some(warning) = preflight::serial_opens(&config.source) {
        tracing::warn!("{warning}");
    }
    let kernel_checks_modes = config.allow_other && !rustix::process::geteuid().is_root();
    let is_stacked = rustix::fs::statfs(&config.cache_dir).is_ok_and(|disk| disk.f_type as u32 == OVERLAYFS);
    let options = MountOptions {
        subtype: "foreread",
        device_name: device_name(&config.cache_dir),
        read_only: config.read_only,
        no_exec: MountTable::read()?.holding(&config.source).is_some_and(|entry| entry.has_flag("noexec")),
        allow_other: config.allow_other,
        kernel_checks_modes,
        backing_depth: u32::from(config.passthrough) * (1 + u32::from(is_stacked)),
    };
    let connection = foreread_fuse_shim::mount(point, &options).map_err(|error| {
        let cause = printable(error.to_string().trim().as_bytes());
        anyhow!("cannot mount at {}: {cause}; {}", shown(&config.mountpoint), remedy(&error))
    })?;
    if kernel_checks_modes {
        tracing::warn!(
            "without root, other users are held to modes but not to ACLs, and write as you; mount as root to change that"
        );
    }
    Handover::new(connection, frozen).map_err(|error| {
        let _ = super::detach(point, true);
        error.into()
    })
}

fn remedy(error: &io::Error) -> &'static str {
    let cause = error.to_string();
    if cause.contains("allow_other") {
        "add user_allow_other to /etc/fuse.conf, or run as root"
    } else if is_in_user_namespace() {
        "fusermount3 has no rights inside a user namespace: be the container's root, as with `enroot start --root`, \
         or start foreread outside it. One `foreread run` takes further sources with --also"
    } else if cause.contains("mount failed: Permission denied") {
        "AppArmor may confine fusermount3, as on Ubuntu 25.04: choose a mount point below /tmp, /mnt or your home"
    } else {
        "install fuse3 or run as root, and give a container `--cap-add SYS_ADMIN`"
    }
}
