//! A shared mapping of a whole file, held by a child process.
//!
//! `mmap` and page faults can wait for the mount while they hold the lock on their address space. The slow
//! file system runs in the test's process and needs that lock to answer, so a mapping there can deadlock.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;

/// The child's only descriptors.
const SOCKET: RawFd = 0;
const FILE: RawFd = 1;
/// What the child is asked to do with a range.
const READ: usize = 0;
const STORE: usize = 1;

/// The kernel does the copying, so a bad page is an error, not a SIGBUS.
pub struct Mapping {
    socket: UnixStream,
    child: libc::pid_t,
    length: usize,
}

impl Mapping {
    pub fn new(file: &File, writable: bool) -> io::Result<Mapping> {
        let length = file.metadata()?.len() as usize;
        let access = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        let (socket, theirs) = UnixStream::pair()?;
        // SAFETY: the child makes only system calls, and never returns.
        let child = unsafe {
            match libc::fork() {
                -1 => return Err(io::Error::last_os_error()),
                0 => {
                    hold(theirs.as_raw_fd(), file.as_raw_fd(), length, access);
                    libc::_exit(0)
                }
                child => child,
            }
        };
        drop(theirs);
        let mapping = Mapping { socket, child, length };
        mapping.outcome().map(|()| mapping)
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        self.read_range(0, self.length)
    }

    pub fn read_range(&self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.ask(READ, offset, length)?;
        (&self.socket).read_exact(&mut bytes).map_err(|_| io::Error::from_raw_os_error(libc::EFAULT))?;
        Ok(bytes)
    }

    /// Stores `data` through a writable mapping, and waits for `msync`.
    pub fn write(&self, offset: usize, data: &[u8]) -> io::Result<()> {
        self.ask(STORE, offset, data.len())?;
        (&self.socket).write_all(data)?;
        self.outcome()
    }

    fn ask(&self, verb: usize, offset: usize, length: usize) -> io::Result<()> {
        assert!(offset + length <= self.length);
        (&self.socket).write_all([verb, offset, length].map(usize::to_ne_bytes).as_flattened())
    }

    fn outcome(&self) -> io::Result<()> {
        let mut errno = [0];
        (&self.socket).read_exact(&mut errno)?;
        if errno == [0] { Ok(()) } else { Err(io::Error::from_raw_os_error(errno[0].into())) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        // SAFETY: the child is ours, and no one else waits for it.
        unsafe { libc::waitpid(self.child, null_mut(), 0) };
    }
}

/// The child's life. It ends with the socket, or at a bad page.
fn hold(socket: RawFd, file: RawFd, length: usize, access: i32) -> Option<()> {
    // SAFETY: this process uses no other descriptor again, and each range lies in the mapping or a local.
    unsafe {
        let send =
            |from: *const u8, length| whole(length, |at, n| libc::write(SOCKET, from.add(at).cast(), n));
        let take = |to: *mut u8, length| whole(length, |at, n| libc::read(SOCKET, to.add(at).cast(), n));
        let report = |failed: bool| send(&if failed { *libc::__errno_location() as u8 } else { 0 }, 1);

        libc::dup2(socket, SOCKET);
        libc::dup2(file, FILE);
        libc::syscall(libc::SYS_close_range, FILE + 1, u32::MAX, 0);
        let address = libc::mmap(null_mut(), length, access, libc::MAP_SHARED, FILE, 0);
        libc::close(FILE);
        report(address == libc::MAP_FAILED)?;
        loop {
            let mut request = [0usize; 3];
            take(request.as_mut_ptr().cast(), size_of_val(&request))?;
            match request {
                [READ, offset, wanted] => send(address.cast::<u8>().add(offset), wanted)?,
                [_, offset, stored] => {
                    take(address.cast::<u8>().add(offset), stored)?;
                    report(libc::msync(address, length, libc::MS_SYNC) != 0)?;
                }
            }
        }
    }
}

/// Repeats a transfer, given how much is done and how much is left, until nothing is left.
fn whole(length: usize, transfer: impl Fn(usize, usize) -> isize) -> Option<()> {
    let mut done = 0;
    while done < length {
        done += usize::try_from(transfer(done, length - done)).ok().filter(|&moved| moved > 0)?;
    }
    Some(())
}
