//! Fixtures of the machine: other users, descriptor tables and small disks. Most need root.

use std::ffi::CString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io, panic, thread};

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::{is_mounted, run, succeed};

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

/// Runs `action` on a thread with a descriptor table of its own. It must use no descriptor from outside.
///
/// Otherwise a child that another test forks would keep its files open for a moment after their `close`.
pub fn with_own_descriptors<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    let apart = || {
        // SAFETY: only this thread's new copy of the table is emptied, and the thread owns no descriptor yet.
        let result = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        assert_eq!(result, 0);
        action()
    };
    thread::scope(|scope| scope.spawn(apart).join()).unwrap_or_else(|error| panic::resume_unwind(error))
}

/// Makes each system call that is newer than Linux 4.18 fail with `errno`, in the command and all its children.
pub fn fail_newer_calls(command: &mut Command, errno: i32) {
    use libc::{
        BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO,
    };
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        // With any other error, the C library could start no thread in any program.
        step(BPF_JMP | BPF_JEQ, libc::SYS_clone3 as u32, 1),
        step(BPF_RET, SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        // Calls are numbered in the order of their arrival, and this was the first after 4.18.
        step(BPF_JMP | BPF_JGE, libc::SYS_pidfd_send_signal as u32, 1),
        step(BPF_RET, SECCOMP_RET_ERRNO | errno as u32, 0),
        step(BPF_RET, SECCOMP_RET_ALLOW, 0),
    ];
    let install = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the kernel copies the program, which outlives the call.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(install) };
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

/// An ext4 disk of 128 MiB in a file, which a test can freeze.
pub struct LoopDisk(PathBuf);

impl LoopDisk {
    pub fn mount(at: &Path) -> LoopDisk {
        let image = at.with_extension("img");
        fs::create_dir_all(at).unwrap();
        fs::File::create_new(&image).unwrap().set_len(128 << 20).unwrap();
        succeed(Command::new("mkfs.ext4").arg("-q").arg(&image));
        succeed(Command::new("mount").args(["-o", "loop"]).arg(&image).arg(at));
        LoopDisk(at.to_owned())
    }

    /// Every write to the disk waits until [`LoopDisk::thaw`].
    pub fn freeze(&self) {
        assert!(is_mounted(&self.0), "this would freeze the disk that holds {:?}", self.0);
        succeed(Command::new("fsfreeze").arg("--freeze").arg(&self.0));
    }

    pub fn thaw(&self) {
        if is_mounted(&self.0) {
            run(Command::new("fsfreeze").arg("--unfreeze").arg(&self.0));
        }
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        self.thaw();
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}
