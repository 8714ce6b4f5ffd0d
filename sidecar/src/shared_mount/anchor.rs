//! What holds an in-place mount for runs to copy: as a rule, a mount namespace with no process in it.
//!
//! The mount is made outside it, and bound in. One made inside a user namespace could not name the source's other
//! owners.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, mount_bind, open_tree};
use rustix::process::{chroot, fchdir, getegid, geteuid};
use rustix::thread::{CapabilitySet, UnshareFlags, capabilities, move_into_link_name_space};

use super::reply::{self, NoNamespace};
use crate::mount::namespace::{keep_mounts_inside, unshare};

/// The settings with which hosts forbid user namespaces, each with the value that does.
const FORBIDDING_SYSCTLS: [(&str, &str); 3] = [
    ("user.max_user_namespaces", "0"),
    ("kernel.unprivileged_userns_clone", "0"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1"),
];

pub enum Anchor {
    Namespace {
        mounts: OwnedFd,
        /// The root directory in that namespace.
        root: OwnedFd,
        /// Absent for root. All runs enter the same one, as only then may their ranks read each other's memory.
        users: Option<OwnedFd>,
    },
    /// A copy of the mount for one run alone, where no namespace can be entered.
    Copy(OwnedFd),
}

/// A container's root may have the right to make namespaces, but not the one to enter them.
pub fn can_enter_namespaces() -> bool {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |held| held.effective);
    held.contains(CapabilitySet::SYS_CHROOT) || !held.contains(CapabilitySet::SYS_ADMIN)
}

fn copy_of(mount: &Path) -> rustix::io::Result<OwnedFd> {
    open_tree(CWD, mount, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
}

/// Whether a mount can be copied from one namespace to another, as from Linux 5.2.
pub fn can_copy_mounts() -> bool {
    open_tree(CWD, "/", OpenTreeFlags::OPEN_TREE_CLOEXEC).is_ok()
}

impl Anchor {
    /// Shows the mount at `staging` over `source`. This process must have one thread.
    pub fn new(staging: &Path, source: &Path) -> anyhow::Result<Anchor> {
        if !can_enter_namespaces() {
            let refusal = |errno| {
                NoNamespace(format!("cannot copy the mount ({errno}), and CAP_SYS_CHROOT is not held"))
            };
            return Ok(Anchor::Copy(copy_of(staging).map_err(refusal)?));
        }
        let bind = || {
            keep_mounts_inside(source)?;
            Ok(mount_bind(staging, source)?)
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

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Anchor::Namespace { mounts, root, users } => {
                [mounts, root].into_iter().chain(users).map(OwnedFd::as_fd).collect()
            }
            Anchor::Copy(copy) => vec![copy.as_fd()],
        }
    }

    pub fn from_descriptors(descriptors: impl IntoIterator<Item = OwnedFd>) -> Option<Anchor> {
        let mut descriptors = descriptors.into_iter();
        Some(match (descriptors.next()?, descriptors.next()) {
            (mounts, Some(root)) => Anchor::Namespace { mounts, root, users: descriptors.next() },
            (copy, None) => Anchor::Copy(copy),
        })
    }

    pub fn has_user_namespace(&self) -> bool {
        matches!(self, Anchor::Namespace { users: Some(_), .. })
    }

    /// A path that leads to the mount from this process, while the anchor lives.
    pub fn path_to(&self, source: &Path) -> PathBuf {
        match self {
            Anchor::Namespace { root, .. } => path_of(root).join(source.strip_prefix("/").unwrap_or(source)),
            Anchor::Copy(copy) => path_of(copy),
        }
    }

    /// The user keeps their ids and groups. The capabilities that come with the namespace end at the next `exec`.
    pub fn enter_user_namespace(&self) -> rustix::io::Result<()> {
        let Anchor::Namespace { users: Some(users), .. } = self else { return Ok(()) };
        move_into_link_name_space(users.as_fd(), None)
    }

    /// It leaves the working directory at the root.
    pub fn enter(&self) -> rustix::io::Result<()> {
        let Anchor::Namespace { mounts, root, .. } = self else { return Err(Errno::PERM) };
        self.enter_user_namespace()?;
        move_into_link_name_space(mounts.as_fd(), None)?;
        // Entering a namespace undoes a chroot.
        fchdir(root)?;
        chroot(".")
    }

    /// A copy of the mount that is in no namespace yet. This process must have one thread.
    pub fn copy_mount(&self, source: &Path) -> anyhow::Result<OwnedFd> {
        if let Anchor::Copy(copy) = self {
            return Ok(copy.try_clone()?);
        }
        let copy = || {
            self.enter()?;
            Ok(vec![copy_of(source)?])
        };
        reply::from_child(copy)?.pop().context("cannot copy the mount")
    }
}

pub fn path_of(descriptor: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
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
