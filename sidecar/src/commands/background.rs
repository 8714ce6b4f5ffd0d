//! A supervisor in a process and a session of its own, out of reach of the terminal's signals.
//!
//! It gets the cache directory's lock as its stdin, and writes one byte to its stdout once the mount is ready.
//! That is a socket, which the parent closes once it no longer needs the mount where it was made.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, bail, ensure};
use clap::Args;
use foreread_host::paths::shown;
use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal, setsid};

use super::mount::{inherit_launch, supervise, this_program};
use crate::cache_dir::LOG_NAME;
use crate::settings::{Launch, Scope};

#[derive(Args)]
pub struct SuperviseArgs {
    /// Only tells supervisors apart in `ps`
    mountpoint: PathBuf,
    /// Unmount when this process, the parent, ends
    #[arg(long, value_name = "PID")]
    parent: Option<i32>,
}

impl SuperviseArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let launch = inherit_launch()?;
        setsid().context("cannot leave the terminal's session")?;
        if let Some(parent) = self.parent {
            set_parent_process_death_signal(Some(Signal::TERM))?;
            ensure!(getppid() == Pid::from_raw(parent), "the command that wanted the mount has ended");
        }
        let lock = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut parent = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
        supervise(&launch, &lock, || drop(parent.write_all(b"\n").and_then(|()| parent.read_exact(&mut [0]))))
    }
}

/// A mount that lasts until this is dropped, or this process dies.
pub struct Scoped {
    supervisor: Child,
    /// While it is open, the mount stays at [`Launch::first_mountpoint`].
    hold: Option<UnixStream>,
}

impl Scoped {
    /// Returns `None` if mounting failed. The cause has then been written to `log`.
    pub fn start(launch: &Launch, lock: File, log: Stdio) -> anyhow::Result<Option<Scoped>> {
        let mut command = this_program("supervise", launch);
        command.arg(format!("--parent={}", std::process::id()));
        let started = start(command, lock, log)?;
        let is_staged = launch.in_place == Some(Scope::Job);
        Ok(started.map(|(supervisor, hold)| Scoped { supervisor, hold: is_staged.then_some(hold) }))
    }

    /// Lets the supervisor take a job's own mount out of its namespace.
    pub fn release_staging(&mut self) {
        self.hold = None;
    }
}

impl Drop for Scoped {
    fn drop(&mut self) {
        self.release_staging();
        // The child has not been waited for, so the pid is still its own.
        let _ = kill_process(Pid::from_child(&self.supervisor), Signal::TERM);
        let _ = self.supervisor.wait();
    }
}

pub fn start_daemon(launch: &Launch, lock: File) -> anyhow::Result<()> {
    let path = launch.config.cache_dir.join(LOG_NAME);
    let log = File::options().create(true).append(true).mode(0o600).open(&path);
    let log = log.and_then(|log| log.set_len(0).map(|()| log));
    let log = log.with_context(|| format!("cannot write the log {}", shown(&path)))?;
    if start(this_program("supervise", launch), lock, log.into())?.is_none() {
        bail!("{}", first_error(&fs::read_to_string(&path).unwrap_or_default()));
    }
    Ok(())
}

/// The cause of a failed start, from the supervisor's log.
pub fn first_error(log: &str) -> &str {
    let reported = log.lines().find_map(|line| line.strip_prefix("foreread: "));
    reported.or(log.lines().last()).unwrap_or("the supervisor was killed before the mount was ready")
}

fn start(mut command: Command, lock: File, log: Stdio) -> anyhow::Result<Option<(Child, UnixStream)>> {
    let (mut socket, theirs) = UnixStream::pair()?;
    // A working directory would keep its own file system busy.
    command.stdin(lock).stdout(OwnedFd::from(theirs)).stderr(log).current_dir("/");
    let mut child = command.spawn().context("cannot start the supervisor")?;
    drop(command);
    if socket.read_exact(&mut [0]).is_ok() {
        return Ok(Some((child, socket)));
    }
    child.wait()?;
    Ok(None)
}
