//! Signals that are blocked and then read, so that no handler replaces what a child should inherit.

use std::io;
use std::mem::{size_of, zeroed};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{SIG_DFL, SIG_IGN, SIGCHLD, SIGPIPE};

static STARTED_IGNORING_SIGPIPE: AtomicBool = AtomicBool::new(false);

/// Rust ignores SIGPIPE before `main`, so what the parent chose is read before that.
#[used]
// SAFETY: the loader calls each function in this section once, and this one needs nothing of the runtime.
#[unsafe(link_section = ".init_array")]
static READ_SIGPIPE: extern "C" fn() = {
    extern "C" fn read() {
        STARTED_IGNORING_SIGPIPE.store(set_action(SIGPIPE, SIG_IGN) == SIG_IGN, Relaxed);
    }
    read
};

/// Takes `SIG_DFL` or `SIG_IGN`, and returns the action that it replaced.
fn set_action(signal: i32, action: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: neither action runs any code of ours.
    unsafe { libc::signal(signal, action) }
}

#[derive(Clone, Copy)]
pub struct SignalSet(libc::sigset_t);

impl SignalSet {
    pub fn of(signals: impl IntoIterator<Item = i32>) -> SignalSet {
        // SAFETY: all zeroes is the empty set.
        let mut set = unsafe { zeroed() };
        for signal in signals {
            // SAFETY: the set is valid, and a bad number is refused.
            unsafe { libc::sigaddset(&mut set, signal) };
        }
        SignalSet(set)
    }

    pub fn all_but(left_out: &[i32]) -> SignalSet {
        SignalSet::of((1..=libc::SIGRTMAX()).filter(|signal| !left_out.contains(signal)))
    }

    /// Changes the mask of this thread, and so of the threads and processes that it starts. Returns the old one.
    fn apply(&self, how: i32) -> SignalSet {
        let mut before = SignalSet::of([]);
        // SAFETY: both sets are valid.
        unsafe { libc::pthread_sigmask(how, &self.0, &mut before.0) };
        before
    }

    /// Blocks these signals, and makes children waitable. Call it before the process has a second thread.
    pub fn block(&self) -> Original {
        Original {
            mask: self.apply(libc::SIG_BLOCK),
            on_child: set_action(SIGCHLD, SIG_DFL),
            on_pipe: if STARTED_IGNORING_SIGPIPE.load(Relaxed) { SIG_IGN } else { SIG_DFL },
        }
    }

    /// The signals must be blocked.
    pub fn listen(&self) -> io::Result<Listener> {
        // SAFETY: the set is valid.
        match unsafe { libc::signalfd(-1, &self.0, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and has no other owner.
            descriptor => Ok(Listener(unsafe { OwnedFd::from_raw_fd(descriptor) })),
        }
    }
}

/// How this process's parent had set its signals.
#[derive(Clone, Copy)]
pub struct Original {
    mask: SignalSet,
    on_child: libc::sighandler_t,
    on_pipe: libc::sighandler_t,
}

impl Original {
    pub fn hand_to(self, command: &mut Command) {
        let restore = move || {
            set_action(SIGCHLD, self.on_child);
            set_action(SIGPIPE, self.on_pipe);
            self.mask.apply(libc::SIG_SETMASK);
            Ok(())
        };
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(restore) };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    pub signal: i32,
    /// A pid, or 0 for the kernel.
    pub sender: u32,
}

/// It polls as readable while one of its signals is pending.
pub struct Listener(OwnedFd);

impl Listener {
    /// It never waits.
    pub fn next(&self) -> Option<Received> {
        // SAFETY: all zeroes is a valid record, and the call writes no more than its size.
        let (length, record) = unsafe {
            let mut record: libc::signalfd_siginfo = zeroed();
            let size = size_of::<libc::signalfd_siginfo>();
            (libc::read(self.0.as_raw_fd(), (&raw mut record).cast(), size), record)
        };
        (length > 0).then_some(Received { signal: record.ssi_signo as i32, sender: record.ssi_pid })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Takes every pending instance of a blocked signal, and tells whether `wanted` was among them.
pub fn take(wanted: Received) -> bool {
    let Ok(listener) = SignalSet::of([wanted.signal]).listen() else { return false };
    std::iter::from_fn(|| listener.next()).filter(|&received| received == wanted).count() > 0
}

/// As kill(2): a negative `target` is a process group. Unlike rustix, it takes real-time signals.
pub fn send(target: i32, signal: i32) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::kill(target, signal) };
}

/// It is 0 for a group that is led from outside this pid namespace, which rustix cannot express.
pub fn group_of(process: i32) -> i32 {
    // SAFETY: the call takes no pointers.
    unsafe { libc::getpgid(process) }
}

/// Ends this process by `signal`, without a core dump. It returns in a container's first process, which the
/// kernel shields from its own signals.
pub fn die_of(signal: i32) {
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    set_action(signal, SIG_DFL);
    SignalSet::of([signal]).apply(libc::SIG_UNBLOCK);
    // SAFETY: the call takes no pointers.
    unsafe { libc::raise(signal) };
}
