//! What passes between `run`, its shepherd and the group's witness.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use foreread_host::passing;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::signals::Received;

pub enum Message {
    /// Keep this open while the job has a process.
    Hold(OwnedFd),
    /// The sender of the message got this signal.
    Heard(Received),
    /// The witness did not get the signal that it was asked about.
    Unheard,
    Ended(ExitStatus),
}

impl Message {
    pub fn send(&self, socket: &OwnedFd) -> io::Result<()> {
        Ok(match self {
            Message::Hold(descriptor) => passing::send(socket, [1, 0, 0], &[descriptor.as_fd()]),
            Message::Heard(got) => passing::send(socket, [2, got.signal as u64, got.sender.into()], &[]),
            Message::Unheard => passing::send(socket, [3, 0, 0], &[]),
            Message::Ended(status) => passing::send(socket, [4, status.into_raw() as u64, 0], &[]),
        }?)
    }

    /// Returns `None` once the other end is closed.
    pub fn receive(socket: &OwnedFd) -> Option<Message> {
        let ([kind, number, sender], mut descriptors) = match passing::receive(socket, RecvFlags::empty()) {
            // The other end left a message unread. What it had sent is still there.
            Err(Errno::CONNRESET | Errno::INTR) => return Message::receive(socket),
            received => received.ok()?,
        };
        match kind {
            1 => descriptors.pop().map(Message::Hold),
            2 => Some(Message::Heard(Received { signal: number as i32, sender: sender as u32 })),
            3 => Some(Message::Unheard),
            4 => Some(Message::Ended(ExitStatus::from_raw(number as i32))),
            _ => None,
        }
    }
}
