//! Keeps a server running on a mount.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::handover::{Handover, READY};
use crate::settings::Launch;

/// After this many servers in a row that never got ready, readers are better off with an error.
const MAX_FAILED_STARTS: u32 = 8;
/// A server that lived less long is followed only after a pause, which doubles up to its limit.
const STEADY_LIFE: Duration = Duration::from_secs(2);
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));
/// How long a server may take to save its index and its trace, and then to exit.
const SAVE_PATIENCE: Duration = Duration::from_secs(20);
const EXIT_PATIENCE: Duration = Duration::from_secs(1);
const WATCH_INTERVAL: Duration = Duration::from_millis(5);

pub fn server_command(launch: &Launch, cache_lock: &File) -> Command {
    let mut command = launch.command("serve");
    // With a copy of the lock, a server that outlives a killed supervisor keeps the next mount out.
    command.stdin(cache_lock.try_clone().map_or_else(|_| Stdio::null(), Stdio::from));
    command
}

/// Gives the command for the next server, and how many servers the mount has had before it.
pub type NextServer<'a> = &'a mut dyn FnMut() -> (Command, u32);

enum Event {
    ServerEnded,
    Stop,
}

/// Makes [`Keeper::keep_running`] return, from any thread.
pub struct Stopper(Sender<Event>);

impl Stopper {
    pub fn stop(&self) {
        let _ = self.0.send(Event::Stop);
    }
}

pub struct Keeper {
    handover: Arc<Handover>,
    sender: Sender<Event>,
    events: Receiver<Event>,
}

impl Keeper {
    pub fn new(handover: Arc<Handover>) -> (Keeper, Stopper) {
        let (sender, events) = channel();
        (Keeper { handover, sender: sender.clone(), events }, Stopper(sender))
    }

    /// Call it only before the first server is started.
    pub fn is_needless(&self) -> bool {
        self.handover.is_unmounted() || self.events.try_recv().is_ok()
    }

    /// Returns once the server is ready.
    pub fn start(&self, next: NextServer) -> anyhow::Result<Server> {
        let (mut command, restarts) = next();
        let (socket, theirs) = UnixStream::pair()?;
        self.handover.send(&socket, restarts)?;
        let process = command.stdout(OwnedFd::from(theirs)).spawn().context("cannot start the server")?;
        drop(command);
        let (server, mut line) = (Server { process, socket, started: Instant::now() }, String::new());
        let _ = BufReader::new(&server.socket).read_line(&mut line);
        if line == READY {
            self.watch(&server)?;
            return Ok(server);
        }
        match (server.stop(), line.trim_end()) {
            (status, "") => bail!("the server ended as it started ({status}); see the lines above"),
            (_, cause) => bail!("{cause}"),
        }
    }

    /// Starts a server in place of one that died. `root` is a path to the mount.
    pub fn restart(&self, next: NextServer, root: &Path, mut pause: Duration) -> anyhow::Result<Server> {
        let mut failures = 0;
        let server = loop {
            std::thread::sleep(pause);
            failures += 1;
            match self.start(next) {
                Err(error) if failures < MAX_FAILED_STARTS => tracing::warn!("{error:#}"),
                started => break started.context("cannot restart the server, so the mount ends")?,
            }
            pause = (pause * 4).clamp(PAUSES.0, PAUSES.1);
        };
        // Before Linux 6.9, the requests that the old server had read are ended at the next new one.
        let root = root.to_owned();
        let _ = std::thread::Builder::new().spawn(move || rustix::fs::statfs(root).is_ok());
        Ok(server)
    }

    /// Returns the running server when it is told to stop, and `None` once the mount is gone.
    pub fn keep_running(
        &self,
        next: NextServer,
        root: &Path,
        mut server: Server,
    ) -> anyhow::Result<Option<Server>> {
        let mut pause = Duration::ZERO;
        while let Event::ServerEnded = self.events.recv()? {
            let lived = server.started.elapsed();
            let status = server.stop();
            if self.handover.is_unmounted() {
                return Ok(None);
            }
            tracing::warn!("the server ended ({status}); starting another, while readers wait");
            pause = if lived > STEADY_LIFE { Duration::ZERO } else { (pause * 2).clamp(PAUSES.0, PAUSES.1) };
            server = self.restart(next, root, pause)?;
        }
        Ok(Some(server))
    }

    /// A server's exit is no sign to wait for, as one of its threads may wait in the kernel for the next server.
    /// Its socket closes all the same. But a thread that hangs on the source keeps the socket open, and rightly
    /// so, since it could still write.
    fn watch(&self, server: &Server) -> io::Result<()> {
        let (socket, handover, sender) =
            (server.socket.try_clone()?, self.handover.clone(), self.sender.clone());
        let watch = move || {
            let await_event = |event| retry_on_intr(|| poll(&mut [PollFd::new(&socket, event)], None));
            let _ = await_event(PollFlags::RDHUP);
            if !handover.is_unmounted() {
                let _ = await_event(PollFlags::HUP);
            }
            let _ = sender.send(Event::ServerEnded);
        };
        std::thread::Builder::new().spawn(watch).map(drop)
    }
}

pub struct Server {
    process: Child,
    socket: UnixStream,
    started: Instant,
}

impl Server {
    /// Stops it between requests, for a mount that another server is to go on with. `root` is a path to the mount.
    pub fn hand_over(mut self, root: &Path) {
        let _ = self.socket.write_all(b"\n");
        let (root, (stopped, heard)) = (root.to_owned(), channel::<()>());
        // The last of these requests is left to the next server.
        let make_requests = move || {
            while heard.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) {
                let _ = rustix::fs::statfs(&root);
            }
        };
        let _ = std::thread::Builder::new().spawn(make_requests);
        self.stop();
        drop(stopped);
    }

    /// Returns how it ended, in words.
    pub fn stop(mut self) -> String {
        let _ = self.socket.shutdown(Shutdown::Write);
        let _ = self.socket.set_read_timeout(Some(SAVE_PATIENCE));
        while self.socket.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::Interrupted) {}
        let deadline = Instant::now() + EXIT_PATIENCE;
        while Instant::now() < deadline {
            match self.process.try_wait() {
                Ok(Some(status)) => return status.to_string(),
                _ => std::thread::sleep(WATCH_INTERVAL),
            }
        }
        let _ = self.process.kill();
        let _ = std::thread::Builder::new().spawn(move || self.process.wait());
        "one of its threads still waits in the kernel".into()
    }
}
