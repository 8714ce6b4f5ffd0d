//! Fixtures that need root: other users, and small disks.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::{fs, panic, thread};

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// A user who, like one from LDAP, is in no file under /etc. The group has the user's number.
#[derive(Clone, Copy)]
pub struct User {
    pub id: u32,
    pub groups: &'static [u32],
}

impl User {
    /// Runs `action` on a thread that has this user's credentials.
    pub fn act<T: Send>(self, action: impl FnOnce() -> T + Send) -> T {
        let as_user = || {
            let (uid, gid) = (Uid::from_raw(self.id), Gid::from_raw(self.id));
            let groups: Vec<_> = self.groups.iter().copied().map(Gid::from_raw).collect();
            set_thread_groups(&groups).expect("this test needs root");
            set_thread_res_gid(gid, gid, gid).unwrap();
            set_thread_res_uid(uid, uid, uid).unwrap();
            action()
        };
        thread::scope(|scope| scope.spawn(as_user).join()).unwrap_or_else(|error| panic::resume_unwind(error))
    }
}

/// A disk of its own, which a test can fill and measure.
pub struct Tmpfs(PathBuf);

impl Tmpfs {
    /// `options` are tmpfs's, such as `size=8m,nr_inodes=64`.
    pub fn mount(at: &Path, options: &str) -> Tmpfs {
        fs::create_dir_all(at).unwrap();
        let options = CString::new(options).unwrap();
        mount("tmpfs", at, "tmpfs", MountFlags::empty(), options.as_c_str()).expect("this test needs root");
        Tmpfs(at.to_owned())
    }

    pub fn change(&self, options: &str) {
        mount_remount(&self.0, MountFlags::empty(), options).unwrap();
    }

    /// Bytes in use, those of unlinked files included.
    pub fn used(&self) -> usize {
        let disk = rustix::fs::statvfs(&self.0).unwrap();
        ((disk.f_blocks - disk.f_bfree) * disk.f_frsize) as usize
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}
