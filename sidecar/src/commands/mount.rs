//! `foreread mount`, and the server process behind it.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use clap::Args;
use foreread_host::paths::shown;
use foreread_proto::units::format_size;
use foreread_volume::steer::Snapshot;
use sd_notify::NotifyState;

use super::{background, verdict, wording};
use crate::control::report::Report;
use crate::settings::{Launch, Options, Place, Scope};
use crate::{control, mount, preflight};

pub const SETTINGS_HELP: &str = "Each option is also a variable (FOREREAD_CACHE_SIZE=50G) and a key of the config \
    file (cache-size = \"50G\"). A flag wins over a variable, and a variable over the file.";

#[derive(Args)]
#[command(after_help = SETTINGS_HELP)]
pub struct MountArgs {
    /// The slow directory, usually on a NAS mount
    source: PathBuf,
    /// An empty or new directory, where jobs will read [default: SOURCE itself, which needs root]
    mountpoint: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Return once the mount is ready, and log to foreread.log in the cache directory
    #[arg(long)]
    daemon: bool,
}

impl MountArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let place = self.mountpoint.as_deref().map_or(Place::OverSource(Scope::Machine), Place::At);
        let launch = Launch::resolve(&self.source, place, self.options)?;
        let lock = preflight::prepare(&launch)?;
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
    let place = match launch.in_place {
        Some(_) => "in place".to_owned(),
        None => format!("at {}", shown(&config.mountpoint)),
    };
    mount::supervise(launch, &server, || {
        tracing::info!(
            "mounted {} {place}, with up to {} of cache in {}",
            shown(&config.source),
            format_size(config.cache_size),
            shown(&config.cache_dir)
        );
        on_ready();
    })
}

pub fn serve() -> anyhow::Result<()> {
    let launch = inherit_launch()?;
    let summarise = |last: Snapshot| {
        if !launch.logs_summary {
            return;
        }
        let report = Report::new(&launch.config, &last);
        let status = &report.status;
        tracing::info!("unmounted {} after {}", status.mountpoint, wording::seconds(status.uptime_seconds));
        tracing::info!("source: {}; cache: {}", wording::traffic(status), wording::cache(status));
        verdict::summary(&report).iter().for_each(|line| tracing::info!("{line}"));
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
