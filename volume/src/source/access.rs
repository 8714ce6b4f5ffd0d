//! Asks the source whether this thread's user may use a file.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foreread_fuse_shim::Attr;
use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::{Credentials, SourceFile, open_regular};

/// The thread must be acting as `user`.
pub fn check_access(file: &SourceFile, wanted: Access, user: &Credentials) -> Result<()> {
    if user.uid == rustix::process::getuid().as_raw() && user.gid == rustix::process::getgid().as_raw() {
        return rustix::fs::accessat(CWD, file.proc_path(), wanted, AtFlags::empty());
    }
    match rustix::fs::accessat(CWD, file.proc_path(), wanted, AtFlags::EACCESS) {
        // Linux before 5.8, or an older seccomp profile. The older call checks the real uid, and a thread that took
        // the user's would let that user kill the server.
        Err(Errno::NOSYS | Errno::PERM) => wanted.iter().try_for_each(|right| try_out(file, right, user)),
        result => result,
    }
}

/// Uses a right where that has no effect, and otherwise goes by the mode.
fn try_out(file: &SourceFile, right: Access, user: &Credentials) -> Result<()> {
    let stat = rustix::fs::fstat(&file.fd)?;
    let open = |flags| rustix::fs::open(file.proc_path(), flags | OFlags::CLOEXEC, Mode::empty());
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory if right == Access::EXEC_OK => try_search(file),
        FileType::Directory | FileType::RegularFile if right == Access::READ_OK => {
            open_regular(open, OFlags::RDONLY).map(drop)
        }
        _ => {
            let attr = Attr { mode: stat.st_mode, uid: stat.st_uid, gid: stat.st_gid, ..Attr::default() };
            if user.mode_allows(&attr, right) { Ok(()) } else { Err(Errno::ACCESS) }
        }
    }
}

/// Looks up a name that no cache can know. For one that it knows, such as `.`, a FUSE source would not be asked.
fn try_search(dir: &SourceFile) -> Result<()> {
    static SEARCHES: AtomicU64 = AtomicU64::new(0);
    let name = format!(".foreread-{}-{}", std::process::id(), SEARCHES.fetch_add(1, Relaxed));
    match rustix::fs::statat(&dir.fd, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(_) | Err(Errno::NOENT) => Ok(()),
        Err(errno) => Err(errno),
    }
}
