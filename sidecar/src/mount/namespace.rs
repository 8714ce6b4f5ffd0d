//! Mount namespaces, with which a job sees the mount at the source's own path while the server sees the source.
//!
//! A job's mount is made outside its namespace, and bound in. One made inside a user namespace could not name
//! the source's other owners, and the kernel would then refuse to write in a directory that a group shares.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, anyhow};
use foreread_host::mount_table::MountTable;
use foreread_host::paths::shown;
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;

/// The settings with which hosts forbid user namespaces, each with the value that does.
const FORBIDDING_SYSCTLS: [(&str, &str); 3] = [
    ("user.max_user_namespaces", "0"),
    ("kernel.unprivileged_userns_clone", "0"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1"),
];

/// A mount over the source that only this process and its later children see.
pub struct Cover(PathBuf);

impl Cover {
    /// Moves this process, which must have one thread, to a new namespace, and binds `mount` over `source` there.
    pub fn enter(mount: &Path, source: &Path) -> anyhow::Result<Cover> {
        let holder = MountTable::read()?.holding(source).map_or("/".into(), |entry| entry.point.clone());
        // The host's mounts still arrive in a downstream mount, and none made here leaves it.
        let bind = || {
            mount_change(&holder, MountPropagationFlags::DOWNSTREAM).and_then(|()| mount_bind(mount, source))
        };
        match unshare(UnshareFlags::NEWNS) {
            Err(Errno::PERM) => {
                // Inside the new namespace, the limits would read as that namespace's own.
                let setting = forbidding_sysctl();
                enter_user_namespace().and_then(|()| Ok(bind()?)).map_err(|error| match setting {
                    Some(setting) => anyhow!("this host forbids user namespaces ({setting})"),
                    None => anyhow!(
                        "this host refuses a user namespace ({error}), as a container or a chroot may"
                    ),
                })
            }
            entered => entered.and_then(|()| bind()).context("cannot make a mount namespace"),
        }?;
        let cover = Cover(source.to_owned());
        enter_again_if_within(source)?;
        Ok(cover)
    }
}

/// A working directory stays in the file system that it was entered in, even once a mount covers it.
pub fn enter_again_if_within(mountpoint: &Path) -> anyhow::Result<()> {
    let Some(dir) = env::current_dir().ok().filter(|dir| dir.starts_with(mountpoint)) else { return Ok(()) };
    env::set_current_dir(&dir).with_context(|| format!("cannot enter {} again", shown(&dir)))
}

impl Drop for Cover {
    /// Processes that outlive the job get the bare source back.
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
}

/// The user keeps their ids and groups. The capabilities that come with the namespace end at the next `exec`.
fn enter_user_namespace() -> io::Result<()> {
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

fn unshare(namespaces: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe, and no caller asks for that.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }
}
