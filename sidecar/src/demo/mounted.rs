//! The demo's foreread mount, run and watched with the commands that a user would type.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{bail, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::Deserialize;

/// Mounting takes a fraction of a second. This allows for a machine under heavy load.
const START_LIMIT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
pub struct Status {
    pub totals: Totals,
    pub streams: Vec<Stream>,
}

#[derive(Deserialize)]
pub struct Totals {
    pub hits: u64,
}

#[derive(Deserialize)]
pub struct Stream {
    pub sentence: String,
}

/// Dropping it unmounts.
pub struct Mounted {
    supervisor: Child,
    mountpoint: PathBuf,
}

impl Mounted {
    /// Mounts with `budget` bytes each of disk and RAM, keeping the cache and the log in `scratch`.
    pub fn start(source: &Path, mountpoint: &Path, scratch: &Path, budget: u64) -> anyhow::Result<Mounted> {
        let (log, budget) = (scratch.join("log"), budget.to_string());
        let mut command = foreread()?;
        command.arg("mount").args([source, mountpoint]).arg("--cache-dir").arg(scratch.join("cache"));
        command.args(["--cache-size", &budget, "--memory", &budget]);
        command.stdout(Stdio::null()).stderr(File::create(&log)?);
        // SAFETY: the closure makes one system call. It unmounts even if the demo is killed.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let mut mounted = Mounted { supervisor: command.spawn()?, mountpoint: mountpoint.to_owned() };

        let start = Instant::now();
        while let Err(error) = mounted.status() {
            if mounted.supervisor.try_wait()?.is_some() {
                bail!("cannot mount: {}", String::from_utf8_lossy(&fs::read(&log)?).trim());
            }
            ensure!(start.elapsed() < START_LIMIT, "the mount does not answer: {error}");
            thread::sleep(Duration::from_millis(20));
        }
        Ok(mounted)
    }

    pub fn status(&self) -> anyhow::Result<Status> {
        let output = foreread()?.arg("status").arg(&self.mountpoint).arg("--json").output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        if matches!(self.supervisor.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.supervisor), Signal::TERM);
        }
        if !self.supervisor.wait().is_ok_and(|status| status.success()) {
            foreread_slowfs::detach(&self.mountpoint);
        }
    }
}

/// This binary, without the user's settings, and out of reach of Ctrl-C: the job must stop first.
fn foreread() -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FOREREAD_")) {
        command.env_remove(name);
    }
    command.stdin(Stdio::null()).process_group(0);
    Ok(command)
}
