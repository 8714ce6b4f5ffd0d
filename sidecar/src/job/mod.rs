//! The command of a `foreread run`, which gets each signal and ends just as it would without the prefix.
//!
//! Callers know only the pid of `run`, so `run` must pass on what is sent to that pid alone. But a signal to the
//! process group, or to every process of a cgroup, reaches the job by itself, and trainers take a second one
//! as "quit now". Nothing in a signal tells how it was sent. So two idle processes serve as witnesses:
//!
//! ```text
//! run                  the caller's process group
//! └─ shepherd          a group of its own, so it gets only what is sent to every process
//!    ├─ the job        the caller's group
//!    └─ group witness  the caller's group
//! ```

mod message;
pub mod shepherd;

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::Duration;

use libc::{SIGCHLD, SIGTSTP, SIGTTIN, SIGTTOU};

use self::message::Message;
use crate::children::{await_input, bequeath, message_sockets, this_program};
use crate::signals::{self, Listener, SignalSet};

/// A shell must see `run` stop along with its job.
const NOT_PASSED_ON: [i32; 4] = [SIGCHLD, SIGTSTP, SIGTTIN, SIGTTOU];
/// Slurm and systemd signal one process after another. This lets them reach the witnesses.
const SENDER_LAG: Duration = Duration::from_millis(150);
/// What a shell adds to the number of a fatal signal.
const KILLED_BY_SIGNAL: i32 = 128;

pub struct Job {
    shepherd: Child,
    socket: OwnedFd,
    signals: Listener,
    has_begun: bool,
}

impl Job {
    /// `configure` may set the job's variables. Each of `held` stays open until every process of the job has ended.
    /// This process must have one thread.
    pub fn start(
        words: &[OsString],
        held: &[BorrowedFd],
        configure: impl FnOnce(&mut Command),
    ) -> io::Result<Job> {
        let (socket, theirs) = message_sockets()?;
        for &descriptor in held {
            Message::Hold(descriptor.try_clone_to_owned()?).send(&socket)?;
        }
        // It has the job's words and not foreread's name, so `pkill` finds it just when it finds the job.
        let mut command = this_program("job", "shepherd");
        command.arg(theirs.as_raw_fd().to_string()).arg("--").args(words);
        configure(&mut command);
        bequeath(&mut command, theirs.as_fd());
        let passed_on = SignalSet::all_but(&NOT_PASSED_ON);
        passed_on.block().hand_to(&mut command);
        Ok(Job { signals: passed_on.listen()?, shepherd: command.spawn()?, socket, has_begun: false })
    }

    /// The process that all of the job's descend from.
    pub fn root(&self) -> u32 {
        self.shepherd.id()
    }

    /// Passes signals on until the command has ended. Processes that it started may live on.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        while let [false, _] = await_input([Some(self.socket.as_fd()), Some(self.signals.as_fd())], None) {
            // A write to a closed pipe signals the writer.
            let Some(received) = self.signals.next().filter(|got| got.sender != std::process::id()) else {
                continue;
            };
            await_input([Some(self.socket.as_fd())], Some(SENDER_LAG));
            // Repeats have merged in the witnesses, and so must here.
            signals::take(received);
            let _ = Message::Heard(received).send(&self.socket);
        }
        match Message::receive(&self.socket) {
            Some(Message::Ended(status)) => {
                self.has_begun = true;
                Ok(status)
            }
            _ => self.shepherd.wait(),
        }
    }

    /// After [`Job::wait`], whether the command could be run at all.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub fn has_processes(&mut self) -> bool {
        matches!(self.shepherd.try_wait(), Ok(None))
    }
}

/// Ends this process as the job ended. A shell leaves its loop at Ctrl-C only if the command died of the signal.
pub fn end_like(status: ExitStatus) -> ExitCode {
    status.signal().inspect(|&signal| signals::die_of(signal));
    let code = status.code().or(status.signal().map(|signal| KILLED_BY_SIGNAL + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
