//! Sends the notices that the kernel may hold up until another request has been answered.
//!
//! No signal ends that wait. If the server dies, such a thread lives on until the next server answers the request,
//! and it keeps its descriptor table alive. So these threads have a table of their own: the dead server's files and
//! locks are released without them, which tells its supervisor that the next server can start.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::Pool;
use crate::runner::MAX_WAITING_THREADS;

// From linux/fuse.h.
const CLONE: Opcode = opcode::read::<u32>(229, 0);

/// A message, and a channel that is closed once the kernel has taken it.
type Notice = (Vec<u8>, SyncSender<()>);

pub(crate) struct Notices(SyncSender<Notice>);

impl Notices {
    /// Call it before any file of the source is open, as it closes its copy of each descriptor.
    pub fn start(device: &OwnedFd) -> io::Result<Notices> {
        let (device, (sender, notices), (report, started)) =
            (device.as_raw_fd(), sync_channel(0), sync_channel(0));
        std::thread::Builder::new().name("notices".into()).spawn(move || match isolate(device) {
            Ok(device) => {
                let _ = report.send(Ok(()));
                deliver(notices, Arc::new(device));
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        started.recv().map_err(io::Error::other)?.map(|()| Notices(sender))
    }

    /// Returns once the kernel has acted on it.
    pub fn send(&self, message: Vec<u8>) {
        let (sent, is_sent) = sync_channel(0);
        let _ = self.0.send((message, sent));
        let _ = is_sent.recv();
    }
}

/// The pool's threads inherit this thread's table.
fn deliver(notices: Receiver<Notice>, device: Arc<File>) {
    let pool = Pool::new("notices", MAX_WAITING_THREADS);
    for (message, sent) in notices {
        let device = device.clone();
        pool.spawn(move || drop((rustix::io::write(&device, &message), sent)));
    }
}

/// Gives this thread a table with only the standard error and a clone of `device`, which it returns.
///
/// When the last copy of `device` itself is closed, the kernel fails the requests that were read from it. A clone
/// does not put that off, so a notice also ends if no next server comes.
fn isolate(device: RawFd) -> io::Result<File> {
    // SAFETY: this thread and its children use no descriptor from outside, and hand none out.
    unsafe { unshare_unsafe(UnshareFlags::FILES) }?;
    let clone = File::options().read(true).write(true).open("/dev/fuse")?;
    // SAFETY: this ioctl reads one `u32`.
    unsafe { ioctl(&clone, Setter::<CLONE, u32>::new(device as u32)) }?;
    let entries = fs::read_dir("/proc/thread-self/fd")?.flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd != libc::STDERR_FILENO && fd != clone.as_raw_fd()) {
        // SAFETY: nothing owns this table's copies.
        unsafe { libc::close(fd) };
    }
    Ok(clone)
}
