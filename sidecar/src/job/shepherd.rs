//! The job's parent. It adopts the job's orphans, so it lives exactly as long as the job has a process.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use foreread_host::paths::shown;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, getppid, kill_process, set_child_subreaper,
    set_parent_process_death_signal, setpgid, wait,
};

use super::message::Message;
use crate::children::{self, await_input, message_sockets};
use crate::signals::{self, Received, SignalSet, group_of};

// The statuses that a shell gives.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// The witness answers at once, unless it was stopped.
const WITNESS_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct ShepherdArgs {
    /// The descriptor that leads to `run`
    socket: RawFd,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl ShepherdArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let _ = rustix::thread::set_name(foreread_host::processes::SHEPHERD);
        // SAFETY: `run` left this descriptor open for this process alone.
        let socket = unsafe { OwnedFd::from_raw_fd(self.socket) };
        fcntl_setfd(&socket, FdFlags::CLOEXEC).context("this command is internal; use `foreread run`")?;
        set_child_subreaper(Some(getpid()))?;
        let (program, arguments) = self.command.split_first().context("give a command after `--`")?;
        let mut command = Command::new(program);
        // SAFETY: the closure makes one system call. With no shepherd, the job would lose its mount.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        SignalSet::all_but(&[]).block().hand_to(&mut command);
        let job = match command.args(arguments).spawn() {
            Ok(job) => Pid::from_child(&job),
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
        keep_nothing_busy();
        let held = Shepherd::new(job).follow(&socket)?;
        while wait(WaitOptions::empty()).err() != Some(Errno::CHILD) {}
        drop(held);
        Ok(ExitCode::SUCCESS)
    }
}

fn keep_nothing_busy() {
    children::close_inherited();
    (0..=2).for_each(|stream| drop(children::close_stream(stream)));
    let _ = std::env::set_current_dir("/");
}

struct Shepherd {
    job: Pid,
    /// The process group that the caller gave to `run`.
    group: i32,
    /// Without the prefix, the job would lead that group.
    is_group_leader: bool,
    witness: Option<Witness>,
}

impl Shepherd {
    fn new(job: Pid) -> Shepherd {
        let (group, witness) = (group_of(getpid().as_raw_pid()), Witness::start().ok());
        if witness.is_some() {
            let _ = setpgid(None, None);
        }
        Shepherd { job, group, is_group_leader: getppid().map(Pid::as_raw_pid) == Some(group), witness }
    }

    /// Serves `run` until the command has ended, and returns what it was told to hold.
    fn follow(self, run: &OwnedFd) -> io::Result<Vec<OwnedFd>> {
        let deaths = SignalSet::of([libc::SIGCHLD]).listen()?;
        let (mut held, mut socket) = (Vec::new(), Some(run.as_fd()));
        loop {
            if let [true, _] = await_input([socket, Some(deaths.as_fd())], None) {
                match Message::receive(run) {
                    Some(Message::Hold(descriptor)) => held.push(descriptor),
                    Some(Message::Heard(received)) => self.pass_on(received),
                    // `run` was killed, and whoever did that meant the job.
                    _ => {
                        socket = None;
                        let _ = kill_process(self.job, Signal::KILL);
                    }
                }
                continue;
            }
            deaths.next();
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                if pid == self.job {
                    let _ = Message::Ended(ExitStatus::from_raw(status.as_raw())).send(run);
                    return Ok(held);
                }
            }
        }
    }

    fn pass_on(&self, received: Received) {
        let reached_all = signals::take(received);
        let reached_group = self.witness.as_ref().is_some_and(|witness| witness.has_heard(received));
        if reached_all {
            return;
        }
        if !reached_group {
            return signals::send(self.job.as_raw_pid(), received.signal);
        }
        // A job such as `timeout` makes a group of its own, which for a group's leader would be the same group.
        if self.is_group_leader && group_of(self.job.as_raw_pid()) != self.group {
            signals::send(-self.job.as_raw_pid(), received.signal);
        }
    }
}

/// A process that stays in the job's group with all signals blocked. It ends when its socket is closed.
struct Witness(OwnedFd);

impl Witness {
    fn start() -> io::Result<Witness> {
        let (ours, theirs) = message_sockets()?;
        let mut ours = Some(ours);
        children::fork(|| {
            ours = None;
            let _ = rustix::thread::set_name(c"witness");
            while let Some(Message::Heard(received)) = Message::receive(&theirs) {
                let answer =
                    if signals::take(received) { Message::Heard(received) } else { Message::Unheard };
                let _ = answer.send(&theirs);
            }
        })?;
        ours.map(Witness).ok_or(ErrorKind::NotConnected.into())
    }

    fn has_heard(&self, received: Received) -> bool {
        let answer = |limit| {
            let [is_ready] = await_input([Some(self.0.as_fd())], Some(limit));
            if is_ready { Message::receive(&self.0) } else { None }
        };
        // Answers that came too late for an earlier question.
        while answer(Duration::ZERO).is_some() {}
        let _ = Message::Heard(received).send(&self.0);
        matches!(answer(WITNESS_PATIENCE), Some(Message::Heard(_)))
    }
}
