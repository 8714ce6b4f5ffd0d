//! `foreread run`: a mount for the length of one command.
//!
//! Signals go to the command, never to the mount, so a job can write its last checkpoint on the way out.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::FalseyValueParser;
use foreread_host::mount_table::{MountEntry, MountTable};
use foreread_host::paths::{resolve, shown};
use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::background::Scoped;
use super::job_monitor::JobMonitor;
use super::mount::SETTINGS_HELP;
use super::{USAGE, suggest};
use crate::control::client::Client;
use crate::mount::namespace::{Cover, enter_again_if_within};
use crate::settings::{self, Launch, Options, Place, Scope};
use crate::{preflight, scout};

/// Slurm warns of a time limit with a user signal.
const FORWARDED: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

pub const NO_SEPARATOR: &str =
    "`run` found no command; put `--` before it, as in `foreread run /mnt/nas -- python train.py`";

// The statuses that a shell gives.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const KILLED_BY_SIGNAL: i32 = 128;

#[derive(Args)]
#[command(after_help = SETTINGS_HELP)]
pub struct RunArgs {
    /// The slow directory, usually on a NAS mount. Without it, the network mounts are listed
    source: Option<PathBuf>,
    /// An empty or new directory, where the job will read [default: SOURCE itself, for this command alone]
    mountpoint: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Keep the scout out of the job. The order is then inferred from the opens alone
    #[arg(long, env = "FOREREAD_NO_SCOUT", value_parser = FalseyValueParser::new())]
    no_scout: bool,
    /// The command and its arguments. Its exit status becomes this one's
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// A running mount keeps its own settings. Only a view changes what the job sees, so only that must agree.
fn check_view(mount: &MountEntry, flags: Options) -> anyhow::Result<()> {
    let Some(view) = settings::frozen_view(flags)? else { return Ok(()) };
    let served = Client::connect(mount)
        .and_then(|mut client| client.report())
        .ok()
        .and_then(|report| report.status.frozen);
    ensure!(
        served == Some(shown(&view)),
        "{} is a foreread mount already, so --frozen would have no effect; mount it with {}, or leave the setting out",
        shown(&mount.point),
        shown(&view)
    );
    Ok(())
}

impl RunArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Some(source) = &self.source else {
            return suggest::sources().map(|()| USAGE.into());
        };
        if self.mountpoint.is_none()
            && let Some(mount) = existing_mount(source)?
        {
            check_view(&mount, self.options.clone())?;
            enter_again_if_within(&mount.point)?;
            return self.run_job(&resolve(source)?, JobMonitor::new(mount, true));
        }
        let place = self.mountpoint.as_deref().map_or(Place::OverSource(Scope::Job), Place::At);
        let mut launch = Launch::resolve(source, place, self.options.clone())?;
        launch.logs_summary = false;
        let lock = preflight::prepare(&launch)?;
        let Some(mut mount) = Scoped::start(&launch, lock, Stdio::inherit())? else {
            return Ok(ExitCode::FAILURE);
        };
        let cover = launch.in_place.map(|_| Cover::enter(&launch.first_mountpoint(), &launch.config.source));
        let _cover = cover.transpose().map_err(|cause| suggest::two_paths(&launch.config.source, &cause))?;
        mount.release_staging();
        let point = &launch.config.mountpoint;
        let entry = MountTable::read()?.at(point).cloned().context("the mount ended before the job began")?;
        self.run_job(point, JobMonitor::new(entry, false))
    }

    /// `data` is the directory of the mount that the job was given.
    fn run_job(&self, data: &Path, mut monitor: JobMonitor) -> anyhow::Result<ExitCode> {
        let (program, arguments) = self.command.split_first().context("give a command after `--`")?;
        let heard = FORWARDED.into_iter().filter(|&signal| !is_ignored(signal)).chain([SIGCHLD]);
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(heard)?;
        let mut command = Command::new(program);
        let _scout_files = (!self.no_scout)
            .then(|| scout::prepare(&mut command, &[data]).inspect_err(|error| tracing::warn!("{error:#}")));
        let child = match command.args(arguments).spawn() {
            Ok(child) => child,
            Err(error) => {
                let name = shown(program.as_ref());
                let _ = writeln!(
                    io::stderr(),
                    "foreread: cannot run {name}: {error}; check the command after `--`"
                );
                return Ok(
                    if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }.into()
                );
            }
        };
        monitor.watch(child.id());
        let status = wait_forwarding(child, &mut signals)?;
        monitor.print_verdict();
        let code = status.code().or(status.signal().map(|signal| KILLED_BY_SIGNAL + signal));
        Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
    }
}

/// Without `--`, clap takes the command's words for paths and flags, and complains of those.
pub fn lacks_separator(words: impl Iterator<Item = OsString>) -> bool {
    let mut words = words.skip(1);
    words.next().is_some_and(|verb| verb == "run") && words.all(|word| word != "--")
}

/// The foreread mount that `source` is in already.
fn existing_mount(source: &Path) -> anyhow::Result<Option<MountEntry>> {
    let (mounts, Ok(source)) = (MountTable::read()?, resolve(source)) else { return Ok(None) };
    let Some(entry) = mounts.holding(&source).filter(|entry| entry.is_foreread()) else { return Ok(None) };
    let point = shown(&entry.point);
    ensure!(
        !preflight::is_dead(&entry.point),
        "the mount at {point} has no server; mount it again, or run `foreread unmount` on it"
    );
    preflight::check_source(&source)?;
    tracing::info!("{point} is a foreread mount already, and keeps its own settings");
    Ok(Some(entry.clone()))
}

/// `nohup` protects a job by ignoring SIGHUP. The command inherits that only if no handler replaces it.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}

fn wait_forwarding(mut child: Child, signals: &mut SignalsInfo<WithRawSiginfo>) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        for info in signals.wait() {
            // The terminal has sent its Ctrl-C to the command too, and a second one would cut its clean-up short.
            let from_keyboard = info.si_code == libc::SI_KERNEL && matches!(info.si_signo, SIGINT | SIGQUIT);
            let signal = Signal::from_named_raw(info.si_signo);
            if let Some(signal) = signal.filter(|&signal| signal != Signal::CHILD && !from_keyboard) {
                let _ = kill_process(Pid::from_child(&child), signal);
            }
        }
    }
}
