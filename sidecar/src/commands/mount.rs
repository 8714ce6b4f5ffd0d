//! `foreread mount`, and the server process behind it.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use clap::Args;
use foreread_proto::units::format_size;
use sd_notify::NotifyState;

use super::{background, wording};
use crate::paths::shown;
use crate::settings::{Launch, Options};
use crate::{control, mount, preflight};

pub const SETTINGS_HELP: &str = "Each option is also a variable (FOREREAD_CACHE_SIZE=50G) and a key of the config \
    file (cache-size = \"50G\"). A flag wins over a variable, and a variable over the file.";

/// What `mount` and `run` share.
#[derive(Args)]
pub struct Target {
    /// The slow directory, usually on a NAS mount
    source: PathBuf,
    /// An empty or new directory, where the job will read
    mountpoint: PathBuf,
    #[command(flatten)]
    options: Options,
}

impl Target {
    /// Returns the checked settings, and the lock on the cache directory.
    pub fn prepare(self) -> anyhow::Result<(Launch, File)> {
        let launch = Launch::resolve(&self.source, &self.mountpoint, self.options)?;
        let lock = preflight::prepare(&launch)?;
        Ok((launch, lock))
    }
}

#[derive(Args)]
#[command(after_help = SETTINGS_HELP)]
pub struct MountArgs {
    #[command(flatten)]
    target: Target,
    /// Return once the mount is ready, and log to foreread.log in the cache directory
    #[arg(long)]
    daemon: bool,
}

impl MountArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let (launch, lock) = self.target.prepare()?;
        if self.daemon {
            return background::start_daemon(&launch, lock);
        }
        supervise(&launch, &lock, || {
            if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
                tracing::warn!("cannot tell systemd that the mount is ready: {error}; check NOTIFY_SOCKET");
            }
        })
    }
}

/// Keeps the mount up until it is unmounted or a signal ends it.
pub fn supervise(launch: &Launch, lock: &File, on_ready: impl FnOnce()) -> anyhow::Result<()> {
    let server = || {
        let mut command = this_program("serve", launch);
        // With a copy of the lock, a server that outlives a killed supervisor keeps the next mount out.
        command.stdin(lock.try_clone().map_or_else(|_| Stdio::null(), Stdio::from));
        command
    };
    let config = &launch.config;
    mount::supervise(config, &server, || {
        tracing::info!(
            "mounted {} at {}, with up to {} of cache in {}",
            shown(&config.source),
            shown(&config.mountpoint),
            format_size(config.cache_size),
            shown(&config.cache_dir)
        );
        on_ready();
    })
}

pub fn serve() -> anyhow::Result<()> {
    let launch = inherit_launch()?;
    let summarise = |last| {
        for line in wording::summary(&control::status::describe(&launch.config, &last)) {
            tracing::info!("{line}");
        }
    };
    mount::serve(&launch.config, |steer| control::start(&launch, steer), summarise)
}

/// Runs the very binary that is running, even after an upgrade has replaced its file.
pub fn this_program(subcommand: &str, launch: &Launch) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("foreread").arg(subcommand).arg(&launch.config.mountpoint);
    launch.hand_to(&mut command);
    command
}

/// The first step of a process that [`this_program`] started.
pub fn inherit_launch() -> anyhow::Result<Launch> {
    // It would show as "exe" otherwise.
    let _ = rustix::thread::set_name(c"foreread");
    Launch::inherited()
}
