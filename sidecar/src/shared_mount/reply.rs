//! One answer from another process, on a stream socket: some descriptors, or an error.

use std::fmt;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, anyhow};
use foreread_host::passing;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::process::{WaitOptions, waitpid};

use crate::children;

const GRANTED: u64 = 1;
const FAILED: u64 = 2;
const NO_NAMESPACE: u64 = 3;
const MAX_ERROR_BYTES: u64 = 64 << 10;

/// Why this user can have no mount namespace. It is the one error whose type arrives too.
#[derive(Debug)]
pub struct NoNamespace(pub String);

impl fmt::Display for NoNamespace {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for NoNamespace {}

pub fn grant(socket: &UnixStream, descriptors: &[BorrowedFd]) -> rustix::io::Result<()> {
    passing::send(socket, [GRANTED, descriptors.len() as u64], descriptors)
}

pub fn refuse(mut socket: &UnixStream, error: &anyhow::Error) {
    let kind = if error.is::<NoNamespace>() { NO_NAMESPACE } else { FAILED };
    let _ = passing::send(socket, [kind, 0], &[]);
    let _ = write!(socket, "{error:#}");
    let _ = socket.shutdown(Shutdown::Write);
}

/// Returns `None` if the other end went away without an answer.
pub fn receive(socket: &UnixStream) -> anyhow::Result<Option<Vec<OwnedFd>>> {
    let ([kind, count], descriptors) = match passing::receive(socket, RecvFlags::empty()) {
        Ok(([0, _], _)) | Err(Errno::CONNRESET) => return Ok(None),
        Err(Errno::AGAIN) => anyhow::bail!("it does not answer, as if it were suspended"),
        received => received?,
    };
    if kind == GRANTED {
        anyhow::ensure!(descriptors.len() as u64 == count, "too many open files; raise `ulimit -n`");
        return Ok(Some(descriptors));
    }
    let mut text = String::new();
    socket.take(MAX_ERROR_BYTES).read_to_string(&mut text)?;
    Err(if kind == NO_NAMESPACE { NoNamespace(text).into() } else { anyhow!(text) })
}

/// Gets descriptors from a copy of this process, which may enter namespaces that it can never leave.
/// This process must have one thread.
pub fn from_child(work: impl FnOnce() -> anyhow::Result<Vec<OwnedFd>>) -> anyhow::Result<Vec<OwnedFd>> {
    let (ours, theirs) = UnixStream::pair()?;
    let child = children::fork(move || match work() {
        Ok(made) => _ = grant(&theirs, &made.iter().map(OwnedFd::as_fd).collect::<Vec<_>>()),
        Err(error) => refuse(&theirs, &error),
    });
    let child = child.context("cannot start a process")?;
    let answer = receive(&ours);
    let _ = waitpid(Some(child), WaitOptions::empty());
    answer?.context("a helper process was killed")
}
