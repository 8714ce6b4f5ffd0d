//! A supervisor in a process and a session of its own, out of reach of the terminal's signals.
//!
//! It gets the cache directory's lock as its stdin, and writes one byte to its stdout once the mount is ready.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, bail, ensure};
use clap::Args;
use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal, setsid};

use super::mount::{inherit_launch, supervise, this_program};
use crate::cache_dir::LOG_NAME;
use crate::paths::shown;
use crate::settings::Launch;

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
        supervise(&launch, &lock, || drop(io::stdout().write_all(b"\n")))
    }
}

/// A mount that lasts until this is dropped, or this process dies.
pub struct Scoped(Child);

impl Scoped {
    /// Returns `None` if mounting failed. The cause has then been written to `log`.
    pub fn start(launch: &Launch, lock: File, log: Stdio) -> anyhow::Result<Option<Scoped>> {
        let mut command = this_program("supervise", launch);
        command.arg(format!("--parent={}", std::process::id()));
        Ok(start(command, lock, log)?.map(Scoped))
    }
}

impl Drop for Scoped {
    fn drop(&mut self) {
        // The child has not been waited for, so the pid is still its own.
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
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

fn start(mut command: Command, lock: File, log: Stdio) -> anyhow::Result<Option<Child>> {
    // A working directory would keep its own file system busy.
    command.stdin(lock).stdout(Stdio::piped()).stderr(log).current_dir("/");
    let mut child = command.spawn().context("cannot start the supervisor")?;
    if child.stdout.take().is_some_and(|mut ready| ready.read_exact(&mut [0]).is_ok()) {
        return Ok(Some(child));
    }
    child.wait()?;
    Ok(None)
}
