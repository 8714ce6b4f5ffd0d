//! A child process that holds one file open, and locks it on request.
//!
//! POSIX locks belong to a process, and only a process can be killed while it holds a lock or waits for one.

use std::ffi::{CStr, CString};
use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::ptr::null_mut;

use crate::{PATIENCE, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Flock,
    Posix,
    OpenFileDescription,
}

impl Family {
    pub const ALL: [Family; 3] = [Family::Flock, Family::Posix, Family::OpenFileDescription];
    /// Those that lock ranges of bytes.
    pub const RECORDS: [Family; 2] = [Family::Posix, Family::OpenFileDescription];

    pub fn exclusive(self) -> Lock {
        Lock { family: self, kind: libc::F_WRLCK, start: 0, length: 0 }
    }

    pub fn shared(self) -> Lock {
        Lock { kind: libc::F_RDLCK, ..self.exclusive() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lock {
    family: Family,
    kind: i32,
    start: i64,
    /// Zero reaches to the end of the file, however that grows.
    length: i64,
}

impl Lock {
    pub fn range(self, start: i64, length: i64) -> Lock {
        Lock { start, length, ..self }
    }
}

/// A request is a verb and four arguments. An answer is an errno, and the kind, start and length of a lock.
type Message = [i64; 5];
const FLOCK: i64 = 0;
const FCNTL: i64 = 1;
const OPEN: i64 = 2;
const CLOSE: i64 = 3;
const OPEN_AND_CLOSE_ANOTHER: i64 = 4;

/// Dropping it kills the process.
pub struct Locker {
    socket: UnixStream,
    child: libc::pid_t,
}

impl Locker {
    /// Opens for reading and writing, as NFS demands for locks of both kinds.
    #[track_caller]
    pub fn open(path: impl AsRef<Path>) -> Locker {
        Locker::start(path.as_ref(), libc::O_RDWR)
    }

    #[track_caller]
    pub fn open_read_only(path: impl AsRef<Path>) -> Locker {
        Locker::start(path.as_ref(), libc::O_RDONLY)
    }

    #[track_caller]
    fn start(path: &Path, flags: i32) -> Locker {
        let path = CString::new(path.as_os_str().as_bytes()).unwrap();
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        // SAFETY: the child makes only system calls, and never returns.
        let child = unsafe {
            match libc::fork() {
                -1 => panic!("cannot fork: {}", io::Error::last_os_error()),
                0 => {
                    serve(theirs.as_raw_fd(), &path, flags);
                    libc::_exit(0)
                }
                child => child,
            }
        };
        let locker = Locker { socket, child };
        locker.reopen();
        locker
    }

    /// False if another's lock is in the way.
    #[track_caller]
    pub fn try_lock(&self, lock: Lock) -> bool {
        self.ask_for(lock, false);
        match self.answer() {
            Ok(_) => true,
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => false,
            Err(error) => panic!("{lock:?}: {error}"),
        }
    }

    /// Takes a lock that must be free.
    #[track_caller]
    pub fn lock(&self, lock: Lock) {
        assert!(self.try_lock(lock), "{lock:?} was refused");
    }

    #[track_caller]
    pub fn unlock(&self, lock: Lock) {
        self.lock(Lock { kind: libc::F_UNLCK, ..lock });
    }

    /// Returns once the process sleeps in a call for the lock. [`Locker::outcome`] tells how that ends.
    #[track_caller]
    pub fn queue_for(&self, lock: Lock) {
        self.ask_for(lock, true);
        eventually("the process waits for the lock", || {
            assert!(!self.has_outcome(), "{lock:?} did not wait: {:?}", self.outcome());
            let call = fs::read_to_string(format!("/proc/{}/syscall", self.child)).unwrap();
            let number = call.split(' ').next().and_then(|number| number.parse().ok());
            matches!(number, Some(libc::SYS_flock | libc::SYS_fcntl))
        });
    }

    pub fn has_outcome(&self) -> bool {
        rustix::io::ioctl_fionread(&self.socket).unwrap() > 0
    }

    #[track_caller]
    pub fn outcome(&self) -> io::Result<()> {
        self.answer().map(drop)
    }

    /// Sends a signal that the process handles, so that its call ends with EINTR.
    pub fn interrupt(&self) {
        // SAFETY: the child is ours, and has not been waited for.
        unsafe { libc::kill(self.child, libc::SIGUSR1) };
    }

    /// What `F_GETLK` finds in the way of a record lock.
    #[track_caller]
    pub fn obstacle(&self, lock: Lock) -> Option<Lock> {
        let command = if lock.family == Family::Posix { libc::F_GETLK } else { libc::F_OFD_GETLK };
        self.ask([FCNTL, command.into(), lock.kind.into(), lock.start, lock.length]);
        let [_, kind, start, length, _] = self.answer().unwrap();
        Some(Lock { kind: kind as i32, start, length, ..lock }).filter(|found| found.kind != libc::F_UNLCK)
    }

    #[track_caller]
    pub fn close(&self) {
        self.call(CLOSE);
    }

    /// Opens the file after [`Locker::close`].
    #[track_caller]
    pub fn reopen(&self) {
        self.call(OPEN);
    }

    #[track_caller]
    pub fn open_and_close_another_descriptor(&self) {
        self.call(OPEN_AND_CLOSE_ANOTHER);
    }

    #[track_caller]
    fn call(&self, verb: i64) {
        self.ask([verb, 0, 0, 0, 0]);
        self.answer().unwrap();
    }

    fn ask_for(&self, lock: Lock, waits: bool) {
        let operation = match lock.kind {
            libc::F_RDLCK => libc::LOCK_SH,
            libc::F_WRLCK => libc::LOCK_EX,
            _ => libc::LOCK_UN,
        };
        let (verb, command) = match (lock.family, waits) {
            (Family::Flock, true) => (FLOCK, operation),
            (Family::Flock, false) => (FLOCK, operation | libc::LOCK_NB),
            (Family::Posix, true) => (FCNTL, libc::F_SETLKW),
            (Family::Posix, false) => (FCNTL, libc::F_SETLK),
            (Family::OpenFileDescription, true) => (FCNTL, libc::F_OFD_SETLKW),
            (Family::OpenFileDescription, false) => (FCNTL, libc::F_OFD_SETLK),
        };
        self.ask([verb, command.into(), lock.kind.into(), lock.start, lock.length]);
    }

    fn ask(&self, request: Message) {
        (&self.socket).write_all(request.map(i64::to_ne_bytes).as_flattened()).unwrap();
    }

    #[track_caller]
    fn answer(&self) -> io::Result<Message> {
        let mut words = [[0; 8]; 5];
        (&self.socket).read_exact(words.as_flattened_mut()).expect("the process's call did not end");
        match words.map(i64::from_ne_bytes) {
            answer @ [0, ..] => Ok(answer),
            [errno, ..] => Err(io::Error::from_raw_os_error(errno as i32)),
        }
    }
}

impl Drop for Locker {
    fn drop(&mut self) {
        // SAFETY: the child is ours, and no one else waits for it.
        unsafe {
            libc::kill(self.child, libc::SIGKILL);
            libc::waitpid(self.child, null_mut(), 0);
        }
    }
}

/// The child's life. It ends with the socket.
fn serve(socket: RawFd, path: &CStr, flags: i32) {
    const SOCKET: RawFd = 0;
    const LENGTH: usize = size_of::<Message>();
    extern "C" fn do_nothing(_: i32) {}

    // SAFETY: this process uses no other descriptor again, each pointer is to a local or to `path`, and
    // zeroes are a valid `sigaction`.
    unsafe {
        libc::dup2(socket, SOCKET);
        libc::syscall(libc::SYS_close_range, SOCKET + 1, u32::MAX, 0);
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = do_nothing as extern "C" fn(i32) as usize;
        libc::sigaction(libc::SIGUSR1, &action, null_mut());

        let (mut file, mut request) = (-1, Message::default());
        while libc::read(SOCKET, request.as_mut_ptr().cast(), LENGTH) == LENGTH as isize {
            let [verb, command, kind, l_start, l_len] = request;
            let mut lock = libc::flock { l_type: kind as _, l_whence: 0, l_start, l_len, l_pid: 0 };
            let result = match verb {
                FLOCK => libc::flock(file, command as i32),
                FCNTL => libc::fcntl(file, command as i32, &mut lock),
                OPEN => {
                    file = libc::open(path.as_ptr(), flags);
                    file
                }
                CLOSE => libc::close(file),
                _ => libc::close(libc::open(path.as_ptr(), libc::O_RDONLY)),
            };
            let errno = if result < 0 { *libc::__errno_location() } else { 0 };
            let answer: Message = [errno.into(), lock.l_type.into(), lock.l_start, lock.l_len, 0];
            libc::write(SOCKET, answer.as_ptr().cast(), LENGTH);
        }
    }
}
