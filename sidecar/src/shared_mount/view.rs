//! A run's own mount namespace: the caller's mounts, with a shared mount over each source.

use std::env;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use foreread_host::mount_table::{MountEntry, MountTable};
use foreread_host::paths::shown;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, mount_bind_recursive, mount_change, mount_move,
    mount_remount, move_mount,
};
use rustix::thread::UnshareFlags;

use super::anchor::{Anchor, can_copy_mounts, path_of};
use super::lease::Lease;
use crate::mount::namespace::{keep_mounts_inside, unshare};

/// The flags that a job's mount takes from the source's.
const RESTRICTIONS: [(&str, MountFlags); 3] =
    [("ro", MountFlags::RDONLY), ("noexec", MountFlags::NOEXEC), ("nosymfollow", MountFlags::NOSYMFOLLOW)];

/// Moves this process, which must have one thread, to a namespace with each in-place mount of `leases`. Tells whether
/// that took a user namespace.
pub fn enter(leases: &mut [Lease]) -> anyhow::Result<bool> {
    let anchored =
        leases.iter_mut().filter_map(|lease| Some((lease.point().to_owned(), lease.take_anchor()?)));
    let anchors: Vec<(PathBuf, Anchor)> = anchored.collect();
    let Some((source, first)) = anchors.first() else { return Ok(false) };
    if can_copy_mounts() {
        enter_with_copies(first, &anchors)
    } else {
        ensure!(
            anchors.len() == 1,
            "--also needs Linux 5.2 or later; name one directory that holds all sources"
        );
        enter_copy_of_anchor(source, first)
    }
    .context("cannot give the job a mount namespace")?;
    Ok(first.has_user_namespace())
}

fn enter_with_copies(first: &Anchor, anchors: &[(PathBuf, Anchor)]) -> anyhow::Result<()> {
    let copies = anchors.iter().map(|(source, anchor)| anchor.copy_mount(source));
    let copies: Vec<OwnedFd> = copies.collect::<anyhow::Result<_>>()?;
    first.enter_user_namespace()?;
    unshare(UnshareFlags::NEWNS)?;
    for ((source, _), copy) in anchors.iter().zip(copies) {
        cover(source, || move_mount(copy, "", CWD, source, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH))?;
    }
    Ok(())
}

/// On a kernel that needs this, runs share a mount only if they began in the same mount namespace.
fn enter_copy_of_anchor(source: &Path, anchor: &Anchor) -> anyhow::Result<()> {
    let working_dir = env::current_dir()?;
    anchor.enter()?;
    unshare(UnshareFlags::NEWNS)?;
    // The mount steps aside, so that the mounts which it hides can be reached.
    let aside = tempfile::tempdir()?;
    keep_mounts_inside(aside.path())?;
    mount_move(source, aside.path())?;
    cover(source, || mount_move(aside.path(), source))?;
    Ok(env::set_current_dir(working_dir)?)
}

/// Calls `attach` to put a mount over `source`, and gives that the flags and the local mounts that were there.
fn cover(source: &Path, attach: impl FnOnce() -> rustix::io::Result<()>) -> anyhow::Result<()> {
    let mounts = MountTable::read()?;
    let wanted = mounts.holding(source).map_or(MountFlags::empty(), restrictions);
    let open = |point: &Path| rustix::fs::open(point, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let kept: Vec<_> = mounts_to_keep(&mounts, source, wanted).map(|point| (point, open(point))).collect();
    keep_mounts_inside(source)?;
    attach()?;
    // Otherwise what one run mounts on its copy would show in the others.
    mount_change(source, MountPropagationFlags::PRIVATE)?;

    let held = MountTable::read()?.at(source).map_or(MountFlags::empty(), restrictions);
    if !held.contains(wanted) {
        mount_remount(source, MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV | held | wanted, "")?;
    }
    for (point, opened) in kept {
        let bind = |root: OwnedFd| {
            // Unmounting a copy that was the host's peer would unmount the host's own mounts inside it.
            mount_change(path_of(&root), MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            mount_bind_recursive(path_of(&root), point)
        };
        if let Err(errno) = opened.and_then(bind) {
            tracing::debug!("{} goes through the mount: {errno}", shown(point));
        }
    }
    Ok(())
}

fn restrictions(entry: &MountEntry) -> MountFlags {
    RESTRICTIONS.into_iter().filter(|(name, _)| entry.has_flag(name)).map(|(_, flag)| flag).collect()
}

/// The outermost mounts below `source` that the cache would only harm. Sockets and devices work only on their own
/// file system, and one mount has only one set of flags.
fn mounts_to_keep<'a>(
    mounts: &'a MountTable,
    source: &Path,
    flags: MountFlags,
) -> impl Iterator<Item = &'a Path> {
    let is_cached = |entry: &MountEntry| {
        let is_remote = entry.is_remote() && !entry.is_foreread();
        entry.fs_type == "autofs" || is_remote && restrictions(entry) == flags
    };
    let below = mounts.visible().filter(|entry| entry.point != source && entry.point.starts_with(source));
    let mut points: Vec<&Path> = below.filter(|entry| !is_cached(entry)).map(|entry| &*entry.point).collect();
    points.sort();
    points.dedup_by(|inner, outer| inner.starts_with(outer));
    points.into_iter()
}

/// A working directory stays in the file system that it was entered in, even once a mount covers it.
pub fn enter_again_if_within(mountpoint: &Path) -> anyhow::Result<()> {
    let Some(dir) = env::current_dir().ok().filter(|dir| dir.starts_with(mountpoint)) else { return Ok(()) };
    env::set_current_dir(&dir).with_context(|| format!("cannot enter {} again", shown(&dir)))
}
