//! Passes descriptors through a Unix socket.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::cmsg_space;
use rustix::io::{Errno, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

const MAX_DESCRIPTORS: usize = 8;

/// It never waits for room.
pub fn send<const N: usize>(socket: impl AsFd, words: [u64; N], descriptors: &[BorrowedFd]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !ancillary.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(Errno::TOOMANYREFS);
    }
    let (bytes, flags) = (words.map(u64::to_ne_bytes), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    sendmsg(socket, &[IoSlice::new(bytes.as_flattened())], &mut ancillary, flags).map(drop)
}

/// Gives fewer descriptors than were sent if the process has no room for them.
pub fn receive<const N: usize>(socket: impl AsFd, flags: RecvFlags) -> Result<([u64; N], Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let (mut ancillary, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [[0; 8]; N]);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    recvmsg(socket, &mut [IoSliceMut::new(bytes.as_flattened_mut())], &mut ancillary, flags)?;
    let rights = |message| if let RecvAncillaryMessage::ScmRights(fds) = message { Some(fds) } else { None };
    Ok((bytes.map(u64::from_ne_bytes), ancillary.drain().filter_map(rights).flatten().collect()))
}
