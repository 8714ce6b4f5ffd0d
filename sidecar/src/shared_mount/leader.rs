//! The thread in which a member waits to become the leader, and then keeps a server running.

use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use super::roster::{Role, Roster};
use super::share::Share;
use crate::cache_dir;
use crate::mount::keeper::{Keeper, Stopper, server_command};
use crate::settings::Launch;

#[derive(Default)]
struct State {
    /// The first of election and withdrawal settles it.
    is_leader: OnceLock<bool>,
    has_successor: AtomicBool,
}

pub struct Candidacy {
    stopper: Stopper,
    state: Arc<State>,
    /// It is closed once the thread has ended.
    ended: PipeReader,
}

impl Candidacy {
    /// For the member that made the mount. It returns once the first server is ready.
    pub fn lead(share: &Share) -> anyhow::Result<Candidacy> {
        let (sender, started) = sync_channel(1);
        let candidacy = Candidacy::start(share, share.launch.clone(), Some(sender))?;
        started.recv()?.map(|()| candidacy)
    }

    pub fn stand_by(share: &Share) -> anyhow::Result<Candidacy> {
        let mut launch = share.launch.clone();
        // The trace was the first run's, and its directory may end with that job.
        launch.config.trace = None;
        Candidacy::start(share, launch, None)
    }

    fn start(share: &Share, launch: Launch, first_start: Option<FirstStart>) -> anyhow::Result<Candidacy> {
        let ((keeper, stopper), (ended, running)) = (Keeper::new(share.handover.clone()), io::pipe()?);
        let state = Arc::new(State::default());
        let leader = Leader {
            keeper,
            launch,
            cache_lock: share.cache_lock.clone(),
            root: share.root(),
            state: state.clone(),
            roster: Roster::open(&share.roster)?,
        };
        thread::Builder::new().name("leader".into()).spawn(move || {
            if let Err(error) = leader.run(first_start) {
                tracing::error!("{error:#}");
            }
            drop(running);
        })?;
        Ok(Candidacy { stopper, state, ended })
    }

    /// Makes sure that this member never becomes the leader. Returns false if it is that already.
    pub fn withdraw(&self) -> bool {
        !self.state.is_leader.get_or_init(|| false)
    }

    /// The thread ends once it has been the leader, and has stopped its server.
    pub fn stop(&self) {
        self.stopper.stop();
    }

    /// As [`Candidacy::stop`], while other members still need the mount.
    pub fn hand_over(&self) {
        self.state.has_successor.store(true, Relaxed);
        self.stop();
    }

    /// It polls as readable once the thread has ended.
    pub fn ended(&self) -> BorrowedFd<'_> {
        self.ended.as_fd()
    }
}

type FirstStart = SyncSender<anyhow::Result<()>>;

struct Leader {
    keeper: Keeper,
    launch: Launch,
    cache_lock: Arc<File>,
    root: PathBuf,
    state: Arc<State>,
    roster: Roster,
}

impl Leader {
    fn run(self, first_start: Option<FirstStart>) -> anyhow::Result<()> {
        self.roster.assume(Role::Leader)?;
        if !self.state.is_leader.get_or_init(|| true) {
            return Ok(());
        }
        let mut next = || {
            let mut command = server_command(&self.launch, &self.cache_lock);
            // A server that outlives its leader must keep the next one waiting.
            self.roster.enrol_server(&mut command);
            (command, self.roster.count_start())
        };
        let server = match first_start {
            Some(started) => match self.keeper.start(&mut next) {
                Ok(server) => started.send(Ok(())).map(|()| server)?,
                Err(error) => return Ok(started.send(Err(error))?),
            },
            None if self.keeper.is_needless() => return Ok(()),
            None => {
                tracing::info!("the run that served the mount has ended, so this one takes over");
                // The directory may have been removed with that run's other scratch files.
                let _ = cache_dir::mark(&self.launch.config.cache_dir);
                self.keeper.restart(&mut next, &self.root, Duration::ZERO)?
            }
        };
        match self.keeper.keep_running(&mut next, &self.root, server)? {
            Some(server) if self.state.has_successor.load(Relaxed) => server.hand_over(&self.root),
            Some(server) => drop(server.stop()),
            None => {}
        }
        // A server with a thread that hangs may live on, and keep its copy of the lock.
        self.roster.resign(Role::Leader);
        Ok(())
    }
}
