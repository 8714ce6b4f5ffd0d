//! A run's hold on a mount, through a member process of its own.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Context;
use foreread_host::mount_table::MountTable;
use rustix::mount::{UnmountFlags, unmount};
use rustix::pipe::{PipeFlags, pipe_with};

use super::anchor::Anchor;
use super::member::clear_mount_point;
use super::reply;
use super::roster::{Role, Roster};
use crate::children::await_input;
use crate::mount::preflight::is_dead;
use crate::settings::Launch;

/// Dropping it ends the hold. If that was the last, it waits until the mount has saved its work.
pub struct Lease {
    /// The settings that hold, which may be an earlier run's.
    launch: Launch,
    roster: Roster,
    anchor: Option<Anchor>,
    /// This process's namespace has the mount over the source.
    is_covering: bool,
    is_left_to_job: bool,
    socket: UnixStream,
    log: Log,
}

impl Lease {
    /// Joins a mount that suits `wanted`, or makes one. What that logs goes to `output`.
    pub fn take(wanted: &Launch, output: &mut dyn Write) -> anyhow::Result<Lease> {
        let (socket, theirs) = UnixStream::pair()?;
        let (log, stderr) = Log::new()?;
        let mut command = wanted.command("attend");
        // A working directory would keep its own file system busy.
        command.stdin(Stdio::null()).stdout(OwnedFd::from(theirs)).stderr(stderr).current_dir("/");
        command.spawn().context("cannot start the supervisor")?;
        drop(command);
        let answer = reply::receive(&socket);
        show(&log.pipe, output);
        let mut descriptors = answer?.into_iter().flatten();
        let roster = Roster::open(
            descriptors.next().context("the supervisor was killed before the mount was ready")?,
        )?;
        let (launch, anchor) = (roster.launch()?, Anchor::from_descriptors(descriptors));
        Ok(Lease { launch, roster, anchor, is_covering: false, is_left_to_job: false, socket, log })
    }

    /// Where the job sees the mount.
    pub fn point(&self) -> &Path {
        &self.launch.config.mountpoint
    }

    pub fn was_shared(&self) -> bool {
        self.roster.was_shared()
    }

    /// The caller must put the mount over the source.
    pub(super) fn take_anchor(&mut self) -> Option<Anchor> {
        self.is_covering = self.anchor.is_some();
        self.anchor.take()
    }

    /// While any process has this open, the hold outlasts this process.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Shows the server's log from now on, with a thread.
    pub fn follow_log(&mut self) -> io::Result<()> {
        let (pipe, (stopped, stop)) = (self.log.pipe.clone(), io::pipe()?);
        let follow = move || {
            while await_input([Some(stopped.as_fd()), Some(pipe.as_fd())], None) == [false, true]
                && show(&pipe, &mut io::stderr())
            {}
        };
        self.log.follower = Some((stop, thread::Builder::new().name("log".into()).spawn(follow)?));
        Ok(())
    }

    /// Gives the job's remaining processes the bare source back, unless one of them is using the mount.
    pub fn try_uncover(&mut self) -> bool {
        if self.is_covering && unmount(self.point(), UnmountFlags::NOFOLLOW).is_ok() {
            self.is_covering = false;
        }
        self.launch.in_place.is_some() && !self.is_covering
    }

    /// The hold lasts until the last copy of [`Lease::descriptor`] is closed.
    pub fn leave_to_job(mut self) {
        self.is_left_to_job = true;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.is_left_to_job {
            return;
        }
        self.anchor = None;
        if self.is_covering && is_foreread_mount(self.point()) {
            let _ = unmount(self.point(), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
        let _ = self.socket.shutdown(Shutdown::Write);
        await_input([Some(self.socket.as_fd())], None);
        // Every member was killed, and none was left to unmount.
        if self.launch.in_place.is_none() && !self.roster.has_other(Role::Member) && is_dead(self.point()) {
            clear_mount_point(&self.launch);
        }
    }
}

/// After a failure to make the namespace, what is at `point` is the source itself.
fn is_foreread_mount(point: &Path) -> bool {
    let mounts = MountTable::read();
    mounts.is_ok_and(|mounts| mounts.at(point).is_some_and(|entry| entry.is_foreread()))
}

/// The member's standard error, and so its server's. They may outlive `run`, and must not hold its own open.
struct Log {
    pipe: Arc<File>,
    /// Closing the pipe ends the thread.
    follower: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Log {
    fn new() -> io::Result<(Log, OwnedFd)> {
        // Other runs depend on the server, so it drops lines rather than wait for a `run` that is stopped.
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        Ok((Log { pipe: Arc::new(reader.into()), follower: None }, writer))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.follower.take() {
            drop(stop);
            let _ = thread.join();
            show(&self.pipe, &mut io::stderr());
        }
    }
}

/// Copies what the pipe holds. Returns whether more may come.
fn show(mut pipe: &File, output: &mut dyn Write) -> bool {
    let mut text = Vec::new();
    let is_open = pipe.read_to_end(&mut text).is_err();
    let _ = output.write_all(&text);
    is_open
}
