//! Supervisors in a process and a session of their own, out of reach of the terminal's signals.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, bail};
use foreread_host::paths::shown;
use rustix::process::setsid;

use crate::cache_dir::LOG_NAME;
use crate::settings::Launch;
use crate::{children, mount, shared_mount};

fn detach_from_caller() -> anyhow::Result<Launch> {
    let launch = Launch::inherited()?;
    setsid().context("cannot leave the terminal's session")?;
    children::close_inherited();
    Ok(launch)
}

/// The member that `run` starts. Its stdout is a socket to `run`.
pub fn attend() -> anyhow::Result<()> {
    let launch = detach_from_caller()?;
    let run = io::stdout().as_fd().try_clone_to_owned()?;
    children::close_stream(libc::STDOUT_FILENO)?;
    shared_mount::attend(launch, run.into());
    Ok(())
}

/// The supervisor that `mount --daemon` starts. Its stdin is the cache directory's lock, and it writes one byte to
/// its stdout once the mount is ready.
pub fn supervise() -> anyhow::Result<()> {
    let launch = detach_from_caller()?;
    let lock = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    mount::supervise(&launch, &lock, || drop(io::stdout().write_all(b"\n")))
}

pub fn start_daemon(launch: &Launch, lock: File) -> anyhow::Result<()> {
    let path = launch.config.cache_dir.join(LOG_NAME);
    let log = File::options().create(true).append(true).mode(0o600).open(&path);
    let log = log.and_then(|log| log.set_len(0).map(|()| log));
    let log = log.with_context(|| format!("cannot write the log {}", shown(&path)))?;
    let ((mut ready, stdout), mut command) = (io::pipe()?, launch.command("supervise"));
    // A working directory would keep its own file system busy.
    command.stdin(lock).stdout(stdout).stderr(log).current_dir("/");
    let mut supervisor = command.spawn().context("cannot start the supervisor")?;
    drop(command);
    if ready.read_exact(&mut [0]).is_err() {
        supervisor.wait()?;
        bail!("{}", first_error(&fs::read_to_string(&path).unwrap_or_default()));
    }
    Ok(())
}

/// The cause of a failed start, from the supervisor's log.
fn first_error(log: &str) -> &str {
    let reported = log.lines().find_map(|line| line.strip_prefix("foreread: "));
    reported.or(log.lines().last()).unwrap_or("the supervisor was killed before the mount was ready")
}
