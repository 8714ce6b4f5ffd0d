//! Plumbing for the processes that foreread starts for itself.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::Pid;

/// Runs the very binary that is running, even after an upgrade has replaced its file.
pub fn this_program(name: &str, subcommand: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(name).arg(subcommand);
    command
}

/// Lets `command` inherit a descriptor, which must stay open until it is spawned.
pub fn bequeath(command: &mut Command, descriptor: BorrowedFd) {
    let number = descriptor.as_raw_fd();
    // SAFETY: the closure makes one system call, on a descriptor that the child has a copy of.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(BorrowedFd::borrow_raw(number), FdFlags::empty())?)) };
}

/// Closes what this process inherited beyond its standard streams. A process that may outlive the command which
/// started it would otherwise keep that command's pipes from ending, and its locks held.
pub fn close_inherited() {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for number in open.into_iter().filter(|&number| number > libc::STDERR_FILENO) {
        // SAFETY: all that this program opens is closed on exec, so nothing in it owns one of the others.
        unsafe {
            if fcntl_getfd(BorrowedFd::borrow_raw(number)) == Ok(FdFlags::empty()) {
                libc::close(number);
            }
        }
    }
}

/// Points a standard stream at /dev/null.
pub fn close_stream(stream: RawFd) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    // SAFETY: the stream stays open, and nothing owns it.
    match unsafe { libc::dup2(null.as_raw_fd(), stream) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Runs `work` in a copy of this process, which must have one thread.
pub fn fork(work: impl FnOnce()) -> io::Result<Pid> {
    // SAFETY: no other thread can hold a lock that the copy needs.
    let pid = unsafe { libc::fork() };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    Pid::from_raw(pid).ok_or(()).or_else(|()| {
        let _ = catch_unwind(AssertUnwindSafe(work));
        // SAFETY: the copy ends here, and drops nothing that its parent still uses.
        unsafe { libc::_exit(0) }
    })
}

/// A pair of sockets that keep the bounds of their messages.
pub fn message_sockets() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Waits until one of the descriptors can be read or has ended, and tells which. Absent ones are left out.
pub fn await_input<const N: usize>(
    descriptors: [Option<BorrowedFd>; N],
    limit: Option<Duration>,
) -> [bool; N] {
    let mut watched: Vec<_> = descriptors.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    let _ = rustix::io::retry_on_intr(|| poll(&mut watched, limit.as_ref()));
    let mut results = watched.iter().map(|fd| !fd.revents().is_empty());
    descriptors.map(|descriptor| descriptor.is_some() && results.next() == Some(true))
}
