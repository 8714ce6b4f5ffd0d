//! The process that holds a run's share of a mount, for as long as that run's job has a process.
//!
//! No signal but SIGKILL ends it before then, so a job that is told to stop can still write its last checkpoint.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use foreread_volume::config::Config;

use super::anchor::Anchor;
use super::leader::Candidacy;
use super::rendezvous::{self, Outcome};
use super::reply;
use super::roster::{Role, Roster};
use super::share::Share;
use super::suspension;
use crate::children::await_input;
use crate::mount::{guard, unmount_if_ours};
use crate::settings::Launch;
use crate::signals::{Listener, SignalSet};

/// How long `run` waits for a mount that something outside its job keeps in use.
const LAST_USERS: Duration = Duration::from_secs(1);
/// How often a member whose job has ended looks whether it is still needed.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// How often a member looks whether the server was suspended with its run.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// Slurm freezes a job two seconds after it has sent SIGTSTP to every process.
const SUSPENSION_NOTICE: Duration = Duration::from_secs(4);
/// A batch system that sets one of these kills what is left of a job as soon as its command has ended.
const BATCH_VARIABLES: [&str; 5] =
    ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_O_WORKDIR", "_CONDOR_JOB_AD"];

/// `run` gets the answer, shuts its side down or closes it when the job is over, and then waits for ours to close.
/// This process must have one thread.
pub fn attend(wanted: Launch, run: UnixStream) {
    SignalSet::all_but(&[]).block();
    let mut member = match Member::new(wanted) {
        Ok(member) => member,
        Err(error) => return reply::refuse(&run, &error),
    };
    if let Err(error) = member.answer(&run) {
        reply::refuse(&run, &error);
    }
    match member.await_end_of_job(&run) {
        Event::ServingEnded => member.outlive_mount(&run),
        _ => member.depart(&run),
    }
    release(&run);
}

/// Lets `run` return.
fn release(run: &UnixStream) {
    let _ = run.shutdown(Shutdown::Write);
}

#[derive(PartialEq, Eq)]
enum Event {
    JobEnded,
    /// The mount is gone, or this member has stopped its server or cannot start one.
    ServingEnded,
    TimePassed,
}

struct Member {
    share: Share,
    candidacy: Candidacy,
    signals: Listener,
    /// It got SIGTERM.
    is_terminating: bool,
    /// It got SIGTSTP, and has not acted on that.
    is_suspending: bool,
    /// It is in the roster, and so may admit others.
    is_enrolled: bool,
}

impl Member {
    fn new(wanted: Launch) -> anyhow::Result<Member> {
        let signals = SignalSet::of([libc::SIGTERM, libc::SIGTSTP]).listen()?;
        let (candidacy, share) = match rendezvous::meet(&wanted)? {
            Outcome::Joined(share) => {
                share.launch.announce_to(&wanted);
                (Candidacy::stand_by(&share)?, *share)
            }
            Outcome::First(listener) => {
                let share = Share::create(wanted, listener)?;
                share.launch.announce();
                (Candidacy::lead(&share).inspect_err(|_| clear_mount_point(&share.launch))?, share)
            }
        };
        Ok(Member {
            share,
            candidacy,
            signals,
            is_terminating: false,
            is_suspending: false,
            is_enrolled: true,
        })
    }

    fn answer(&self, run: &UnixStream) -> anyhow::Result<()> {
        let roster = Roster::open(&self.share.roster)?;
        let mut descriptors = vec![roster.as_fd()];
        descriptors.extend(self.share.anchor.iter().flat_map(Anchor::descriptors));
        Ok(reply::grant(run, &descriptors)?)
    }

    fn await_end_of_job(&mut self, run: &UnixStream) -> Event {
        let mut has_warned = false;
        loop {
            let event = self.await_event(Some(run), Some(WATCH_INTERVAL));
            if event != Event::TimePassed {
                return event;
            }
            if std::mem::take(&mut self.is_suspending) && self.share.roster.has_other(Role::Member) {
                self.step_aside(run);
            }
            if !has_warned && self.share.roster.server().is_some_and(suspension::is_frozen) {
                tracing::warn!(
                    "the run that serves the mount is frozen, so reads wait until it resumes or is killed"
                );
                has_warned = true;
            }
        }
    }

    /// Leaves the lead to others until this run has been frozen.
    fn step_aside(&mut self, run: &UnixStream) {
        if !self.candidacy.withdraw() {
            self.hand_over();
        }
        await_input([Some(run.as_fd())], Some(SUSPENSION_NOTICE));
        match Candidacy::stand_by(&self.share) {
            Ok(candidacy) => self.candidacy = candidacy,
            Err(error) => tracing::error!("{error:#}"),
        }
    }

    fn hand_over(&mut self) {
        self.candidacy.hand_over();
        while self.await_event(None, None) != Event::ServingEnded {}
    }

    /// Meanwhile it admits other runs, and notes signals.
    fn await_event(&mut self, run: Option<&UnixStream>, limit: Option<Duration>) -> Event {
        loop {
            self.share.roster.server().into_iter().for_each(suspension::wake);
            self.share.listener.iter().for_each(rendezvous::sign);
            let listener = self.share.listener.as_ref().filter(|_| self.is_enrolled).map(UnixListener::as_fd);
            let (signals, leader) = (Some(self.signals.as_fd()), Some(self.candidacy.ended()));
            match await_input([signals, leader, run.map(UnixStream::as_fd), listener], limit) {
                [true, ..] => {
                    let signal = self.signals.next().map(|received| received.signal);
                    self.is_terminating |= signal == Some(libc::SIGTERM);
                    self.is_suspending |= signal == Some(libc::SIGTSTP);
                }
                [_, true, ..] => return Event::ServingEnded,
                [_, _, _, true] => rendezvous::admit(&self.share),
                [_, _, true, _] => return Event::JobEnded,
                _ => return Event::TimePassed,
            }
        }
    }

    /// With no server to come, readers get errors only once the FUSE descriptor is closed. The mount point stays
    /// guarded until the job has ended.
    fn outlive_mount(self, run: &UnixStream) {
        let Share { launch, roster, .. } = { self }.share;
        await_input([Some(run.as_fd())], None);
        roster.resign(Role::Member);
        if !roster.has_other(Role::Member) {
            clear_mount_point(&launch);
        }
    }

    fn depart(mut self, run: &UnixStream) {
        self.stay_while_point_is_busy(run);
        self.is_enrolled = false;
        let is_leader = !self.candidacy.withdraw();
        // A leader needs a path to the mount, to restart its server or to hand it over.
        let anchor = self.share.anchor.take().filter(|_| is_leader);
        self.share.roster.resign(Role::Member);
        // Only members admit others. So once there is none, there never will be again.
        if self.share.roster.has_other(Role::Member) {
            self.share.listener = None;
            if !is_leader || !self.serve_the_others(run) {
                return;
            }
        }
        drop(anchor);
        self.end_mount(run);
    }

    /// Any of the user's processes can use a mount point. The last member serves them, and admits new runs.
    fn stay_while_point_is_busy(&mut self, run: &UnixStream) {
        let Config { mountpoint, cache_dir, .. } = self.share.launch.config.clone();
        let began = Instant::now();
        while self.share.anchor.is_none()
            && !self.share.roster.has_other(Role::Member)
            && unmount_if_ours(&mountpoint, &cache_dir, false).is_err()
            && !self.is_terminating
            && self.await_event(None, Some(LOOK_INTERVAL)) == Event::TimePassed
        {
            if began.elapsed() > LAST_USERS {
                release(run);
            }
        }
    }

    /// A new server would have to learn the jobs' orders again, so a leader stays on unless it is about to be
    /// killed. Returns whether the last member has left meanwhile.
    fn serve_the_others(&mut self, run: &UnixStream) -> bool {
        let is_batch_job = BATCH_VARIABLES.iter().any(|name| std::env::var_os(name).is_some());
        while self.share.roster.has_other(Role::Member) {
            if is_batch_job || self.is_terminating || self.is_suspending {
                self.hand_over();
                break;
            }
            release(run);
            if self.await_event(None, Some(LOOK_INTERVAL)) == Event::ServingEnded {
                break;
            }
        }
        !self.share.roster.has_other(Role::Member)
    }

    /// The kernel ends an in-place mount by itself, when its last copy and its last open file have gone.
    fn end_mount(mut self, run: &UnixStream) {
        if self.share.launch.in_place.is_none() {
            clear_mount_point(&self.share.launch);
            self.candidacy.stop();
        }
        self.is_terminating = false;
        while self.await_event(None, Some(LAST_USERS)) != Event::ServingEnded {
            if self.is_terminating {
                self.candidacy.stop();
            }
            if self.share.launch.in_place.is_some() && !self.share.handover.is_unmounted() {
                self.share.listener = None;
                release(run);
            }
        }
        // Members that are still on their way out share this lock. The next run needs it as soon as the listener
        // is closed.
        let _ = self.share.cache_lock.unlock();
    }
}

pub fn clear_mount_point(launch: &Launch) {
    if launch.in_place.is_some() {
        return;
    }
    let config = &launch.config;
    if let Err(error) = unmount_if_ours(&config.mountpoint, &config.cache_dir, true) {
        tracing::warn!("{error:#}");
    }
    guard::lift(&config.mountpoint);
}
