//! An ordinary user who can mount. Making one needs root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::process::{Gid, Uid};
use rustix::thread::{UnshareFlags, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::{Site, Tmpfs, User, binary, succeed};

pub struct Account {
    /// The site's scratch directory `home`. It has a copy of the binary, and a FUSE device that is open to all.
    pub home: PathBuf,
    user: User,
    _disk: Tmpfs,
}

impl Account {
    pub fn new(site: &Site, user: User) -> Account {
        let home = site.scratch("home");
        let disk = Tmpfs::mount(&home, "mode=1777");
        mknodat(CWD, home.join("fuse"), FileType::CharacterDevice, Mode::empty(), makedev(10, 229)).unwrap();
        fs::set_permissions(home.join("fuse"), Permissions::from_mode(0o666)).unwrap();
        // A descriptor for writing that another test's fork inherited would make the copy busy.
        succeed(Command::new("cp").arg(binary()).arg(home.join("foreread")));
        Account { home, user, _disk: disk }
    }

    /// foreread as this user, with the arguments of `model`. It gets a mount namespace in which /dev/fuse is open to
    /// all, as on most machines.
    pub fn foreread(&self, model: &Command) -> Command {
        let mut command = Command::new(self.home.join("foreread"));
        command.args(model.get_args()).current_dir(&self.home).stdin(Stdio::null());
        let (node, uid, gid) =
            (self.home.join("fuse"), Uid::from_raw(self.user.id), Gid::from_raw(self.user.id));
        let groups: Vec<_> = self.user.groups.iter().copied().map(Gid::from_raw).collect();
        let become_user = move || {
            // SAFETY: the table of descriptors stays shared.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            mount_bind(&node, "/dev/fuse")?;
            set_thread_groups(&groups)?;
            set_thread_res_gid(gid, gid, gid)?;
            Ok(set_thread_res_uid(uid, uid, uid)?)
        };
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(become_user) };
        command
    }
}
