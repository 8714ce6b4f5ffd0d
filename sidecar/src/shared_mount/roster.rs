//! Who shares a mount, and with which settings. It is a file in memory that each member has open.
//!
//! A member holds locks on its bytes, which the kernel drops when the member dies.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::children::bequeath;
use crate::settings::Launch;

/// Where the file keeps how many servers were started, whether a second run ever joined, the last server's pid, and
/// the settings.
const STARTS_AT: u64 = 0;
const SHARED_AT: u64 = 4;
const SERVER_AT: u64 = 8;
const LAUNCH_AT: u64 = 12;

/// Each is the byte that it locks.
#[derive(Clone, Copy)]
pub enum Role {
    /// Its job still has a process.
    Member,
    /// It runs the server. There is one at most.
    Leader,
}

/// One opening of the file. Its roles last until every copy of its descriptor is closed.
pub struct Roster(File);

impl Roster {
    pub fn create(launch: &Launch) -> anyhow::Result<Roster> {
        let file = File::from(memfd_create("roster", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&serde_json::to_vec(launch)?, LAUNCH_AT)?;
        Ok(Roster(file))
    }

    /// Opens the file anew, with no roles.
    pub fn open(roster: impl AsFd) -> io::Result<Roster> {
        let path = format!("/proc/self/fd/{}", roster.as_fd().as_raw_fd());
        File::options().read(true).write(true).open(path).map(Roster)
    }

    pub fn launch(&self) -> anyhow::Result<Launch> {
        let mut file = &self.0;
        file.seek(SeekFrom::Start(LAUNCH_AT))?;
        Ok(serde_json::from_reader(BufReader::new(file))?)
    }

    /// For the leader alone. Returns how many servers came before.
    pub fn count_start(&self) -> u32 {
        let before = self.number_at(STARTS_AT);
        let _ = self.0.write_all_at(&before.saturating_add(1).to_ne_bytes(), STARTS_AT);
        before
    }

    /// Makes `server` inherit this opening, with its roles, and record its pid.
    pub fn enrol_server(&self, server: &mut Command) {
        bequeath(server, self.as_fd());
        let roster = self.0.as_raw_fd();
        let record = move || {
            // SAFETY: the child has a copy of the descriptor.
            let roster = unsafe { BorrowedFd::borrow_raw(roster) };
            let _ = rustix::io::pwrite(roster, &std::process::id().to_ne_bytes(), SERVER_AT);
            Ok(())
        };
        // SAFETY: the closure only makes system calls.
        unsafe { server.pre_exec(record) };
    }

    /// The pid of the present server.
    pub fn server(&self) -> Option<i32> {
        self.has_other(Role::Leader).then(|| self.number_at(SERVER_AT) as i32)
    }

    pub fn mark_shared(&self) -> io::Result<()> {
        self.0.write_all_at(&1u32.to_ne_bytes(), SHARED_AT)
    }

    pub fn was_shared(&self) -> bool {
        self.number_at(SHARED_AT) != 0
    }

    fn number_at(&self, offset: u64) -> u32 {
        let mut bytes = [0; 4];
        let _ = self.0.read_exact_at(&mut bytes, offset);
        u32::from_ne_bytes(bytes)
    }

    /// For [`Role::Leader`], it waits until the last one has gone.
    pub fn assume(&self, role: Role) -> io::Result<()> {
        let kind = if matches!(role, Role::Leader) { libc::F_WRLCK } else { libc::F_RDLCK };
        self.lock(libc::F_OFD_SETLKW, kind, role).map(drop)
    }

    pub fn resign(&self, role: Role) {
        let _ = self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, role);
    }

    pub fn has_other(&self, role: Role) -> bool {
        self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, role).is_ok_and(|found| found != libc::F_UNLCK)
    }

    /// Returns the kind of lock that the call leaves in its record.
    fn lock(&self, command: i32, kind: i32, role: Role) -> io::Result<i32> {
        let mut record =
            libc::flock { l_type: kind as i16, l_whence: 0, l_start: role as i64, l_len: 1, l_pid: 0 };
        // SAFETY: these commands read and write one `flock` record.
        match unsafe { libc::fcntl(self.0.as_raw_fd(), command, &mut record) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(record.l_type.into()),
        }
    }
}

impl AsFd for Roster {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
