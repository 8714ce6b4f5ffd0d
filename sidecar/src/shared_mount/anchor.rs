//! A mount namespace with no process in it, which holds an in-place mount for runs to copy.
//!
//! The mount is made outside it, and bound in. One made inside a user namespace could not name the source's other
//! owners.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, OpenTreeFlags, mount_bind, mount_change, open_tree};
use rustix::process::{chroot, fchdir, getegid, geteuid};
use rustix::thread::{UnshareFlags, move_into_link_name_space};

use super::reply::{self, NoNamespace};
use crate::mount::namespace::{keep_mounts_inside, unshare};

/// The settings with which hosts forbid user namespaces, each with the value that does.
const FORBIDDING_SYSCTLS: [(&str, &str); 3] = [
    ("user.max_user_namespaces", "0"),
    ("kernel.unprivileged_userns_clone", "0"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1"),
];

pub struct Anchor {
    mounts: OwnedFd,
    /// The root directory in that namespace.
    root: OwnedFd,
    /// Absent for root. All runs enter the same one, as only then may their ranks read each other's memory.
    users: Option<OwnedFd>,
}

/// Whether a mount can be copied from one namespace to another, as from Linux 5.2.
pub fn can_copy_mounts() -> bool {
    open_tree(CWD, "/", OpenTreeFlags::OPEN_TREE_CLOEXEC).is_ok()
}

impl Anchor {
    /// Shows the mount at `staging` over `source`. This process must have one thread.
    pub fn new(staging: &Path, source: &Path) -> anyhow::Result<Anchor> {
        let bind = || {
            keep_mounts_inside(source)?;
            mount_bind(staging, source)?;
            // Otherwise what one run mounts on its copy would show in the others.
            anyhow::Ok(mount_change(source, MountPropagationFlags::PRIVATE)?)
        };
        let made = reply::from_child(|| {
            let has_own_users = enter_new_namespace(bind)?;
            let open = |path, flags| rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty());
            let mut made = vec![open("/proc/self/ns/mnt", OFlags::RDONLY)?, open("/", OFlags::PATH)?];
            if has_own_users {
                made.push(open("/proc/self/ns/user", OFlags::RDONLY)?);
            }
            Ok(made)
        })?;
        Anchor::from_descriptors(made).context("cannot make a mount namespace")
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.mounts, &self.root].into_iter().chain(&self.users).map(OwnedFd::as_fd)
    }

    pub fn from_descriptors(descriptors: impl IntoIterator<Item = OwnedFd>) -> Option<Anchor> {
        let mut descriptors = descriptors.into_iter();
        Some(Anchor { mounts: descriptors.next()?, root: descriptors.next()?, users: descriptors.next() })
    }

    pub fn has_user_namespace(&self) -> bool {
        self.users.is_some()
    }

    /// A path that leads to the mount from this process, while the anchor lives.
    pub fn path_to(&self, source: &Path) -> PathBuf {
        let root = PathBuf::from(format!("/proc/self/fd/{}", self.root.as_raw_fd()));
        root.join(source.strip_prefix("/").unwrap_or(source))
    }

    /// The user keeps their ids and groups. The capabilities that come with the namespace end at the next `exec`.
    pub fn enter_user_namespace(&self) -> rustix::io::Result<()> {
        self.users.iter().try_for_each(|users| move_into_link_name_space(users.as_fd(), None))
    }

    /// It leaves the working directory at the root.
    pub fn enter(&self) -> rustix::io::Result<()> {
        self.enter_user_namespace()?;
        move_into_link_name_space(self.mounts.as_fd(), None)?;
        // Entering a namespace undoes a chroot.
        fchdir(&self.root)?;
        chroot(".")
    }

    /// A copy of the mount that is in no namespace yet. This process must have one thread.
    pub fn copy_mount(&self, source: &Path) -> anyhow::Result<OwnedFd> {
        let copy = || {
            self.enter()?;
            Ok(vec![open_tree(
                CWD,
                source,
                OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
            )?])
        };
        reply::from_child(copy)?.pop().context("cannot copy the mount")
    }
}

/// Calls `bind` in a new mount namespace, and tells whether that took a user namespace.
fn enter_new_namespace(bind: impl FnOnce() -> anyhow::Result<()>) -> Result<bool, NoNamespace> {
    let entered = unshare(UnshareFlags::NEWNS);
    if entered != Err(Errno::PERM) {
        let bound = entered.map_err(Into::into).and_then(|()| bind());
        return bound
            .map(|()| false)
            .map_err(|error| NoNamespace(format!("cannot make a mount namespace: {error}")));
    }
    // Inside the new namespace, the limits would read as that namespace's own.
    let setting = forbidding_sysctl();
    let bound = enter_new_user_namespace().map_err(Into::into).and_then(|()| bind());
    bound.map(|()| true).map_err(|error| match setting {
        Some(setting) => NoNamespace(format!("this host forbids user namespaces ({setting})")),
        None => NoNamespace(format!(
            "this host refuses a user namespace ({error}), as a container or a chroot may"
        )),
    })
}

fn enter_new_user_namespace() -> io::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}

fn forbidding_sysctl() -> Option<String> {
    FORBIDDING_SYSCTLS.iter().find_map(|(name, forbidding)| {
        let value = fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/"))).ok()?;
        (value.trim() == *forbidding).then(|| format!("{name} is {forbidding}"))
    })
}
