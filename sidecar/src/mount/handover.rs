//! What passes between the supervisor and its server, on the socket that is the server's stdout.
//!
//! The supervisor sends the mount's descriptors, and shuts its side down to make the server stop. If it
//! sends a byte first, the server answers the requests that it has read, as the mount lives on. The server
//! sends one line once it is ready or has failed to start, and closes its side once its work is saved.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::Context;
use foreread_fuse_shim::Connection;
use foreread_host::passing;
use foreread_volume::Inheritance;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, socketpair};

/// Any other line is the cause of a failed start.
pub const READY: &str = "ready\n";

pub struct Handover {
    pub connection: Connection,
    /// Where a server keeps the requests that it has yet to answer.
    pub ledger: File,
    pub inheritance: Inheritance,
}

impl Handover {
    pub fn new(connection: Connection, frozen: Option<File>) -> io::Result<Handover> {
        let journal = |name| memfd_create(name, MemfdFlags::CLOEXEC).map(File::from);
        let fd_store =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?.into();
        let inheritance = Inheritance {
            name_journal: journal("names")?,
            handle_journal: journal("handles")?,
            fd_store,
            frozen,
            restarts: 0,
        };
        Ok(Handover { connection, ledger: journal("requests")?, inheritance })
    }

    pub fn is_unmounted(&self) -> bool {
        let mut watched = [PollFd::new(&self.connection.device, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())).is_ok()
            && watched[0].revents().contains(PollFlags::ERR)
    }

    /// `restarts` is how many servers the mount has had.
    pub fn send(&self, socket: &UnixStream, restarts: u32) -> io::Result<()> {
        let Inheritance { name_journal, handle_journal, fd_store: [inlet, outlet], frozen, .. } =
            &self.inheritance;
        let mut descriptors = vec![
            self.connection.device.as_fd(),
            self.ledger.as_fd(),
            name_journal.as_fd(),
            handle_journal.as_fd(),
            inlet.as_fd(),
            outlet.as_fd(),
        ];
        descriptors.extend(frozen.as_ref().map(File::as_fd));
        Ok(passing::send(socket, [self.connection.features, restarts.into()], &descriptors)?)
    }

    pub fn receive(socket: &UnixStream) -> anyhow::Result<Handover> {
        let missing = "only the supervisor starts a server; run `foreread mount`";
        let ([features, restarts], descriptors) =
            passing::receive(socket, RecvFlags::empty()).context(missing)?;
        let mut descriptors = descriptors.into_iter();
        let mut next = || descriptors.next().context(missing);
        Ok(Handover {
            connection: Connection { device: next()?, features },
            ledger: next()?.into(),
            inheritance: Inheritance {
                name_journal: next()?.into(),
                handle_journal: next()?.into(),
                fd_store: [next()?, next()?],
                frozen: next().ok().map(File::from),
                restarts: restarts as u32,
            },
        })
    }
}
