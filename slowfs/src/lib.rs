//! A local directory served over FUSE with the costs and faults of a NAS, for the demo and the tests.
//!
//! A lookup, an open, a read, a write and every 200 directory entries each cost one round trip, and all bytes
//! share one link. A waiting request holds no thread, so any number can be in flight. Pages are dropped at
//! each open, as for a dataset larger than memory, unless a read of the file is on its way. As on NFS, the
//! server judges permissions, an open checks the name and the attributes anew (close-to-open), and a file that
//! was replaced in the backing directory gives ESTALE.

mod caller;
mod link;
mod nodes;
mod requests;
mod server;

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use fuser::{Config, MountOption, Session, SessionACL};
use rustix::mount::UnmountFlags;

use crate::link::Link;

/// The user and group that root becomes under [`Behaviour::root_squash`].
pub const NOBODY: u32 = 65534;

/// The default is a healthy NAS that costs nothing. Errors are errno values.
#[derive(Clone, Debug, Default)]
pub struct Behaviour {
    pub round_trip: Duration,
    /// `None`: no limit.
    pub bytes_per_second: Option<u64>,
    /// How long the kernel may keep names and attributes between opens. Zero is NFS's `noac`.
    pub attribute_cache: Duration,
    /// Every request waits until this is cleared.
    pub hang: bool,
    /// Reads that reach past this offset wait until it is cleared.
    pub pause_reads_at: Option<u64>,
    pub fail_all: Option<i32>,
    pub fail_reads: Option<i32>,
    /// Fails what needs room: writes, and new files and directories.
    pub fail_writes: Option<i32>,
    /// Fails `fsync` and the `close` of a file open for writing, where NFS reports a full disk.
    pub fail_syncs: Option<i32>,
    /// Fails `flock` and `fcntl` locks, as NFS does without its lock service. It counts only if it is set at
    /// the mount, which is when the kernel asks whether to keep locks itself.
    pub fail_locks: Option<i32>,
    /// Paths in the backing directory that nobody may open, though their modes and times are as before.
    pub denied: Vec<PathBuf>,
    /// `.snapshot` can be entered, but is not listed.
    pub hide_snapshots: bool,
    /// Names match whatever their ASCII case.
    pub ignore_case: bool,
    /// Times have no fraction of a second, as on an old server.
    pub whole_seconds: bool,
    /// The mtime stands in for the ctime, as on Samba, sshfs and rclone.
    pub no_ctime: bool,
    /// Has an effect only when served by root.
    pub root_squash: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Round trips begun, whether they failed or not.
    pub operations: u64,
    pub lookups: u64,
    pub opens: u64,
    pub reads: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// By `copy_file_range`, on the server. They do not cross the link.
    pub bytes_copied: u64,
    /// Requests that a hang or a pause is holding now.
    pub held: u64,
}

/// A mounted slow file system. Dropping it unmounts.
pub struct Nas {
    mountpoint: PathBuf,
    link: Arc<Link>,
    silly_renames: Arc<AtomicBool>,
}

impl Nas {
    /// Serves `backing` at `mountpoint`, to every user if this process is root.
    pub fn mount(backing: &Path, mountpoint: &Path, behaviour: Behaviour) -> io::Result<Nas> {
        let mountpoint = mountpoint.canonicalize()?;
        let link = Arc::new(Link::new(behaviour));
        let silly_renames = Arc::new(AtomicBool::new(false));
        let file_system = requests::SlowFs::new(backing.canonicalize()?, link.clone(), silly_renames.clone());
        let mut config = Config::default();
        config.mount_options = vec![MountOption::FSName("slowfs".into())];
        config.acl = if rustix::process::geteuid().is_root() { SessionACL::All } else { SessionACL::Owner };

        let (report, mounted) = mpsc::channel();
        let (at, timer) = (mountpoint.clone(), link.clone());
        thread::Builder::new().name("slowfs".into()).spawn(move || {
            isolate_thread();
            let kernel = file_system.kernel();
            match Session::new(file_system, at, &config) {
                Ok(session) => thread::scope(|scope| {
                    kernel.get_or_init(|| session.notifier());
                    scope.spawn(|| timer.deliver());
                    let _ = report.send(Ok(()));
                    let _ = session.run();
                    timer.close();
                }),
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        mounted.recv().map_err(io::Error::other)??;
        Ok(Nas { mountpoint, link, silly_renames })
    }

    /// Changes the behaviour. Held requests go on if it now lets them.
    pub fn set(&self, change: impl FnOnce(&mut Behaviour)) {
        self.link.set(change);
    }

    /// From now on, an open file that is unlinked or replaced keeps a `.nfs` name until its close, as on NFS.
    pub fn use_silly_renames(&self) {
        self.silly_renames.store(true, Relaxed);
    }

    /// Listings wait after their first 200 entries, until [`Nas::heal`].
    pub fn pause_listings(&self) {
        self.link.pause_listings(true);
    }

    /// Clears every hang, pause and failure.
    pub fn heal(&self) {
        self.link.pause_listings(false);
        self.set(|nas| {
            (nas.hang, nas.pause_reads_at) = (false, None);
            (nas.fail_all, nas.fail_reads, nas.fail_writes, nas.fail_syncs) = (None, None, None, None);
        });
    }

    pub fn counters(&self) -> Counters {
        self.link.counters()
    }

    /// False once someone else has unmounted it.
    pub fn is_mounted(&self) -> bool {
        !self.link.is_closed()
    }
}

impl Drop for Nas {
    fn drop(&mut self) {
        self.heal();
        if self.is_mounted() {
            detach(&self.mountpoint);
        }
    }
}

/// Lazily unmounts whatever FUSE file system is at `mountpoint`, if there is one.
pub fn detach(mountpoint: &Path) {
    if rustix::mount::unmount(mountpoint, UnmountFlags::DETACH) == Err(rustix::io::Errno::PERM) {
        let run = |helper| Command::new(helper).arg("-uz").arg(mountpoint).stderr(Stdio::null()).status();
        // FUSE 2 has only the second.
        let _ = run("fusermount3").or_else(|_| run("fusermount"));
    }
}

/// Gives this thread and its children their own descriptor table and umask.
///
/// A killed process cannot end while one of its threads waits on this file system, and that wait ends only
/// when `/dev/fuse` is closed. In a table of its own, it is closed as soon as the serving threads die.
fn isolate_thread() {
    // SAFETY: only this thread's new copy of the table is emptied, and the thread owns no descriptor yet.
    // No descriptor crosses between the serving threads and the others.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE);
        // The kernel has applied the caller's umask already.
        if libc::unshare(libc::CLONE_FS) == 0 {
            libc::umask(0);
        }
    }
}
