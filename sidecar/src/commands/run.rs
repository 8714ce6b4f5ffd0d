//! `foreread run`: a mount for the length of one command.
//!
//! Signals go to the command, never to the mount, so a job can write its last checkpoint on the way out.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};

use anyhow::Context;
use clap::Args;
use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::background::Scoped;
use super::mount::{SETTINGS_HELP, Target};
use crate::paths::shown;

/// Slurm warns of a time limit with a user signal.
const FORWARDED: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

// The statuses that a shell gives.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const KILLED_BY_SIGNAL: i32 = 128;

#[derive(Args)]
#[command(after_help = SETTINGS_HELP)]
pub struct RunArgs {
    #[command(flatten)]
    target: Target,
    /// The command and its arguments. Its exit status becomes this one's
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl RunArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (program, arguments) = self.command.split_first().context("give a command after `--`")?;
        let (launch, lock) = self.target.prepare()?;
        let Some(_mount) = Scoped::start(&launch, lock, Stdio::inherit())? else {
            return Ok(ExitCode::FAILURE);
        };
        let heard = FORWARDED.into_iter().filter(|&signal| !is_ignored(signal)).chain([SIGCHLD]);
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(heard)?;
        let child = match Command::new(program).args(arguments).spawn() {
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
        let status = wait_forwarding(child, &mut signals)?;
        let code = status.code().or(status.signal().map(|signal| KILLED_BY_SIGNAL + signal));
        Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
    }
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
