//! Makes and removes a volume's bind mount. Each call may wait for the NAS, and may be repeated.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, StatVfsMountFlags, fstat, fstatfs, fstatvfs, openat};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount_bind, mount_change, mount_remount, unmount,
};
use tonic::Status;

use crate::volume::Volume;

const DIRECTORY: OFlags =
    OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub fn publish(volume: &Volume) -> Result<(), Status> {
    let (dir, target) = (open_directory(volume)?, &volume.target);
    let failed = |error: io::Error| {
        Status::internal(format!(
            "cannot mount {:?} at {target:?}: {error}; the plugin must be privileged, and needs the \
             kubelet's directory and a writable TMPDIR",
            volume.path
        ))
    };
    let mut wanted = View::of(&dir).map_err(|error| {
        Status::unavailable(format!("cannot look at {:?}: {error}; check it on the NAS", volume.path))
    })?;
    wanted.read_only |= volume.read_only;
    match open_mount(target) {
        Ok(Some(present)) if View::of(&present).map_err(failed)? == wanted => return Ok(()),
        Ok(Some(_)) => {
            return Err(Status::already_exists(format!(
                "{target:?} has another volume; unpublish that first"
            )));
        }
        // It is of a mount that has ended since.
        Err(Errno::NOTCONN | Errno::CONNABORTED) => unpublish(target)?,
        Ok(None) | Err(Errno::NOENT) => {}
        Err(errno) => return Err(failed(errno.into())),
    }
    match fs::create_dir(target) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(failed(error)),
        _ => bind(&dir, target, wanted.read_only).map_err(failed),
    }
}

/// It asks nothing of the mount, which may be dead or hung, and it never removes a file.
pub fn unpublish(target: &Path) -> Result<(), Status> {
    let refusal = loop {
        if let Err(errno) = unmount(target, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            break errno;
        }
    };
    let removal = match refusal {
        // Nothing is mounted there any more.
        Errno::INVAL => rustix::fs::rmdir(target),
        errno => Err(errno),
    };
    match removal {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(errno) => Err(Status::internal(format!(
            "cannot remove {target:?}: {errno}; check that the plugin is privileged, and what lies there"
        ))),
    }
}

/// What tells one bind mount from another.
#[derive(PartialEq)]
struct View {
    device: u64,
    inode: u64,
    read_only: bool,
}

impl View {
    fn of(dir: &OwnedFd) -> io::Result<View> {
        let (stat, flags) = (fstat(dir)?, fstatvfs(dir)?.f_flag);
        Ok(View {
            device: stat.st_dev,
            inode: stat.st_ino,
            read_only: flags.contains(StatVfsMountFlags::RDONLY),
        })
    }
}

/// `None` if it is a bare directory.
fn open_mount(point: &Path) -> rustix::io::Result<Option<OwnedFd>> {
    let dir = openat(CWD, point, DIRECTORY, Mode::empty())?;
    Ok((fstatfs(&dir)?.f_type == libc::FUSE_SUPER_MAGIC).then_some(dir))
}

/// Goes down one name at a time, and follows no symlink. What gets mounted is this descriptor, so a name that
/// is swapped meanwhile leads nowhere else.
fn open_directory(Volume { path, place, .. }: &Volume) -> Result<OwnedFd, Status> {
    let no_mount = |cause: &dyn std::fmt::Display| {
        Status::unavailable(format!(
            "this node has no working mount for {path:?} ({:?}: {cause}); if that lasts, read the log of the \
             source's mount pod",
            place.mount
        ))
    };
    let root = open_mount(&place.mount).map_err(|errno| no_mount(&errno))?;
    let root = root.ok_or_else(|| no_mount(&"nothing is mounted"))?;
    let dir = place.below.iter().try_fold(root, |dir, name| openat(dir, name, DIRECTORY, Mode::empty()));
    dir.map_err(|errno| match errno {
        Errno::NOENT | Errno::NAMETOOLONG => {
            Status::not_found(format!("{path:?} does not exist; check the path"))
        }
        Errno::NOTDIR | Errno::LOOP => Status::invalid_argument(format!(
            "{path:?} leads through a file or a symlink; name a directory by its real path"
        )),
        Errno::ACCESS => Status::permission_denied(format!(
            "the NAS does not let the node's root user reach {path:?}; name the private directory above it"
        )),
        errno => no_mount(&errno),
    })
}

/// A new mount reaches the kubelet's namespace with the flags that it has at that moment, and a later remount
/// does not follow it. So the flags are set on a first bind mount, which the second one copies.
fn bind(dir: &OwnedFd, target: &Path, read_only: bool) -> io::Result<()> {
    // Not a `TempDir`, which would delete all that is in it, the NAS's files included.
    let stage = tempfile::Builder::new().prefix("foreread-csi-").tempdir()?.keep();
    let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, read_only);
    let bound = mount_bind(format!("/proc/self/fd/{}", dir.as_raw_fd()), &stage)
        .and_then(|()| mount_change(&stage, MountPropagationFlags::PRIVATE))
        .and_then(|()| mount_remount(&stage, flags, ""))
        .and_then(|()| mount_bind(&stage, target));
    let _ = unpublish(&stage);
    Ok(bound?)
}
