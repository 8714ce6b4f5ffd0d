//! Answers a request from the ledger.
//!
//! fuser takes requests only from its session's descriptor. So each gets a session of its own on a socket, and its
//! reply is carried from there to the kernel.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use fuser::RequestId;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::dispatch::Dispatch;
use crate::kernel::own_request;
use crate::ledger::ID_BYTES;
use crate::runner::{RESENT, Runner};
use crate::{FileSystem, Kernel};

/// From linux/fuse.h. It ends a session.
const DESTROY: u32 = 38;
/// Interrupts go to the main session, which does not know the request. So the kernel is asked this often.
const LOOK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

pub(crate) fn answer<F: FileSystem>(
    kernel: &Kernel,
    runner: Arc<Runner<F>>,
    id: u64,
    mut request: Vec<u8>,
) -> io::Result<()> {
    let (session, mut socket) = kernel.session(Dispatch::new(runner.clone()), 1)?;
    read_reply(&mut socket)?;
    deliver_whole(session.as_fd(), request.len())?;
    std::thread::Builder::new().spawn(move || session.run())?;
    request[ID_BYTES].copy_from_slice(&(id | RESENT).to_ne_bytes());
    socket.write_all(&request)?;

    let has_reply = || poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&LOOK_INTERVAL)) == Ok(1);
    while !has_reply() {
        if kernel.is_interrupted(id) && runner.interrupt(RequestId(id)) {
            break;
        }
    }
    let mut reply = read_reply(&mut socket)?;
    reply[ID_BYTES].copy_from_slice(&id.to_ne_bytes());
    kernel.write(&reply)?;
    socket.write_all(&own_request(DESTROY, &[]))
}

fn read_reply(socket: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut head = [0; ID_BYTES.end];
    socket.read_exact(&mut head)?;
    let length = u32::from_ne_bytes([head[0], head[1], head[2], head[3]]) as usize;
    let mut reply = head.to_vec();
    reply.resize(length.max(head.len()), 0);
    socket.read_exact(&mut reply[head.len()..])?;
    Ok(reply)
}

/// Makes a read of `socket` wait for `length` bytes. A write's request is longer than a socket holds at once.
fn deliver_whole(socket: BorrowedFd, length: usize) -> io::Result<()> {
    let (length, size) = (length as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
    let (level, option) = (libc::SOL_SOCKET, libc::SO_RCVLOWAT);
    // SAFETY: the call reads one `c_int`.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const length).cast(), size) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
