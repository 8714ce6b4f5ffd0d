//! What passes between the supervisor and its server, on the socket that is the server's stdout.
//!
//! The supervisor sends the mount's descriptors, and shuts its side down to make the server stop. The server
//! sends one line once it is ready or has failed to start, and closes its side once its work is saved.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::Context;
use foreread_fuse_shim::Connection;
use rustix::cmsg_space;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

use crate::volume::Inheritance;

/// Any other line is the cause of a failed start.
pub const READY: &str = "ready\n";

pub struct Handover {
    pub connection: Connection,
    pub inheritance: Inheritance,
}

impl Handover {
    pub fn new(connection: Connection) -> io::Result<Handover> {
        let journal = |name| memfd_create(name, MemfdFlags::CLOEXEC).map(File::from);
        let locker =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?.into();
        let inheritance = Inheritance {
            name_journal: journal("names")?,
            handle_journal: journal("handles")?,
            locker,
            restarts: 0,
        };
        Ok(Handover { connection, inheritance })
    }

    pub fn send(&self, socket: &UnixStream) -> io::Result<()> {
        let Inheritance { name_journal, handle_journal, locker: [inlet, outlet], restarts } =
            &self.inheritance;
        let descriptors = [
            self.connection.device.as_fd(),
            name_journal.as_fd(),
            handle_journal.as_fd(),
            inlet.as_fd(),
            outlet.as_fd(),
        ];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(5))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
        let (features, restarts) = (self.connection.features.to_ne_bytes(), restarts.to_ne_bytes());
        sendmsg(
            socket,
            &[IoSlice::new(&features), IoSlice::new(&restarts)],
            &mut ancillary,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }

    pub fn receive(socket: &UnixStream) -> anyhow::Result<Handover> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(5))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let (mut features, mut restarts) = ([0; 8], [0; 4]);
        let mut words = [IoSliceMut::new(&mut features), IoSliceMut::new(&mut restarts)];
        let missing = "only the supervisor starts a server; run `foreread mount`";
        recvmsg(socket, &mut words, &mut ancillary, RecvFlags::CMSG_CLOEXEC).context(missing)?;
        let rights =
            |message| if let RecvAncillaryMessage::ScmRights(fds) = message { Some(fds) } else { None };
        let mut descriptors = ancillary.drain().filter_map(rights).flatten();
        let mut next = || descriptors.next().context(missing);
        Ok(Handover {
            connection: Connection { device: next()?, features: u64::from_ne_bytes(features) },
            inheritance: Inheritance {
                name_journal: next()?.into(),
                handle_journal: next()?.into(),
                locker: [next()?, next()?],
                restarts: u32::from_ne_bytes(restarts),
            },
        })
    }
}
