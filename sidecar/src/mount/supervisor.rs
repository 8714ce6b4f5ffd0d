//! Mounts, and keeps a server running until the mount ends.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use foreread_fuse_shim::{Connection, MountOptions};
use foreread_host::mount_table::{MountTable, device_name};
use foreread_host::paths::shown;
use foreread_volume::config::Config;
use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Signal, getpid, kill_process};
use signal_hook::iterator::Signals;

use super::handover::{Handover, READY};
use crate::settings::{Launch, Scope};

const STOP_SIGNALS: [i32; 4] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT];
/// Slurm warns a job of its time limit with these.
const HARMLESS_SIGNALS: [i32; 3] = [SIGCHLD, SIGUSR1, SIGUSR2];
/// After this many servers in a row that never got ready, readers are better off with an error.
const MAX_FAILED_STARTS: u32 = 8;
/// A server that lived less long is followed only after a pause, which doubles up to its limit.
const STEADY_LIFE: Duration = Duration::from_secs(2);
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));
/// How long a server may take to save its index and its trace, and then to exit.
const SAVE_PATIENCE: Duration = Duration::from_secs(20);
const EXIT_PATIENCE: Duration = Duration::from_secs(1);
const WATCH_INTERVAL: Duration = Duration::from_millis(5);
/// A file that the kernel reads by itself must be on a file system stacked less deep than the mount.
const OVERLAYFS: u32 = 0x794c_7630;

struct Server {
    process: Child,
    socket: UnixStream,
    started: Instant,
}

/// Mounts, calls `on_ready` once the mount answers, and returns when it is unmounted. For a job's own mount,
/// `on_ready` must wait until the job's namespace has it, as it is then taken out of this one.
pub fn supervise(
    launch: &Launch,
    command: &dyn Fn() -> Command,
    on_ready: impl FnOnce(),
) -> anyhow::Result<()> {
    let (config, point) = (&launch.config, launch.first_mountpoint());
    let mut signals = Signals::new(STOP_SIGNALS.iter().chain(&HARMLESS_SIGNALS))?;
    let unmount = || {
        unmount_if_ours(&point, &config.cache_dir)?;
        if launch.in_place == Some(Scope::Job) {
            // That also ends the copies of the mount that other namespaces took meanwhile.
            let _ = std::fs::remove_dir(&point);
        }
        Ok(())
    };
    let command = || {
        let mut command = command();
        if launch.in_place == Some(Scope::Machine) {
            super::namespace::uncover_source(&mut command, &config.source);
        }
        command
    };
    let frozen = crate::preflight::load_frozen(config)?;
    let supervised =
        Handover::new(mount(config, &point)?, frozen).map_err(Into::into).and_then(|mut handover| {
            let server = Server::start(command(), &handover)?;
            // A descriptor would keep any other mount busy, but a job's has no path here for long.
            let root = (launch.in_place == Some(Scope::Job))
                .then(|| rustix::fs::open(&point, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()))
                .transpose()?;
            on_ready();
            let path = match &root {
                Some(root) => {
                    unmount().map(|()| PathBuf::from(format!("/proc/self/fd/{}", root.as_raw_fd())))?
                }
                None => point.clone(),
            };
            keep_running(&path, &command, &unmount, server, &mut handover, &mut signals)
        });
    supervised.and(unmount())
}

fn mount(config: &Config, point: &Path) -> anyhow::Result<Connection> {
    if let Some(warning) = crate::preflight::serial_opens(&config.source) {
        tracing::warn!("{warning}");
    }
    let kernel_checks_modes = config.allow_other && !rustix::process::geteuid().is_root();
    let is_stacked = rustix::fs::statfs(&config.cache_dir).is_ok_and(|disk| disk.f_type as u32 == OVERLAYFS);
    let options = MountOptions {
        subtype: "foreread",
        device_name: device_name(&config.cache_dir),
        read_only: config.read_only,
        allow_other: config.allow_other,
        kernel_checks_modes,
        backing_depth: u32::from(config.passthrough) * (1 + u32::from(is_stacked)),
    };
    let connection = foreread_fuse_shim::mount_with_record_locks(point, &options).map_err(|error| {
        let remedy = match error.to_string().contains("allow_other") {
            true => "add user_allow_other to /etc/fuse.conf, or run as root",
            false => "install fuse3 or run as root, and give a container `--cap-add SYS_ADMIN`",
        };
        let cause = foreread_proto::text::printable(error.to_string().trim().as_bytes());
        anyhow!("cannot mount at {}: {cause}; {remedy}", shown(&config.mountpoint))
    })?;
    if kernel_checks_modes {
        tracing::warn!(
            "without root, other users are held to modes but not to ACLs, and write as you; mount as root to change that"
        );
    }
    Ok(connection)
}

/// After a lazy unmount, the place may be another mount's.
fn unmount_if_ours(point: &Path, cache_dir: &Path) -> anyhow::Result<()> {
    let is_ours = || {
        let table = MountTable::read()?;
        anyhow::Ok(table.at(point).is_some_and(|entry| entry.is_foreread() && entry.cache_dir() == cache_dir))
    };
    if is_ours()? {
        super::detach(point, true).or_else(|error| if is_ours()? { Err(error) } else { Ok(()) })
    } else {
        Ok(())
    }
}

fn is_unmounted(connection: &Connection) -> bool {
    shows(&connection.device, PollFlags::ERR)
}

fn shows(descriptor: &impl AsFd, event: PollFlags) -> bool {
    let mut watched = [PollFd::new(descriptor, event)];
    poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().contains(event)
}

/// A dead server sends no SIGCHLD while one of its notices waits for a request that only the next server can answer.
/// Its socket closes all the same.
fn signal_at_hangup(socket: &UnixStream) -> io::Result<()> {
    let socket = socket.try_clone()?;
    let watch = move || {
        while poll(&mut [PollFd::new(&socket, PollFlags::empty())], None) == Err(Errno::INTR) {}
        kill_process(getpid(), Signal::CHILD)
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}

fn keep_running(
    point: &Path,
    command: &dyn Fn() -> Command,
    unmount: &dyn Fn() -> anyhow::Result<()>,
    mut server: Server,
    handover: &mut Handover,
    signals: &mut Signals,
) -> anyhow::Result<()> {
    let mut pause = Duration::ZERO;
    loop {
        // A server that is killed while a thread of it hangs on the source keeps its socket open, and is replaced
        // only once the source answers. Till then that thread could still write.
        if server.await_end(signals, &handover.connection)? == Wait::Signalled {
            let unmounted = unmount();
            server.stop();
            return unmounted;
        }
        let lived = server.started.elapsed();
        let status = server.stop();
        if is_unmounted(&handover.connection) {
            return Ok(());
        }
        tracing::warn!("the server ended ({status}); starting another, while readers wait");
        pause = if lived > STEADY_LIFE { Duration::ZERO } else { (pause * 2).clamp(PAUSES.0, PAUSES.1) };
        server = restart(command, handover, pause)?;
        // Before Linux 6.9, the requests that the old server had read are ended at the next new one.
        let point = point.to_owned();
        let _ = std::thread::Builder::new().spawn(move || rustix::fs::statfs(point).is_ok());
    }
}

fn restart(
    command: &dyn Fn() -> Command,
    handover: &mut Handover,
    mut pause: Duration,
) -> anyhow::Result<Server> {
    handover.inheritance.restarts += 1;
    for _ in 1..MAX_FAILED_STARTS {
        std::thread::sleep(pause);
        match Server::start(command(), handover) {
            Ok(server) => return Ok(server),
            Err(error) => tracing::warn!("{error:#}"),
        }
        pause = (pause * 4).clamp(PAUSES.0, PAUSES.1);
    }
    Server::start(command(), handover).context("cannot restart the server, so the mount ends")
}

#[derive(PartialEq, Eq)]
enum Wait {
    Ended,
    Signalled,
}

impl Server {
    /// Returns once it is ready.
    fn start(mut command: Command, handover: &Handover) -> anyhow::Result<Server> {
        let (socket, theirs) = UnixStream::pair()?;
        handover.send(&socket)?;
        let process = command.stdout(OwnedFd::from(theirs)).spawn().context("cannot start the server")?;
        drop(command);
        let (server, mut line) = (Server { process, socket, started: Instant::now() }, String::new());
        let _ = BufReader::new(&server.socket).read_line(&mut line);
        if line == READY {
            signal_at_hangup(&server.socket)?;
            return Ok(server);
        }
        match (server.stop(), line.trim_end()) {
            (status, "") => bail!("the server ended as it started ({status}); see the lines above"),
            (_, cause) => bail!("{cause}"),
        }
    }

    fn await_end(&mut self, signals: &mut Signals, connection: &Connection) -> io::Result<Wait> {
        while self.process.try_wait()?.is_none()
            && !shows(&self.socket, PollFlags::HUP)
            && !(self.has_finished() && is_unmounted(connection))
        {
            if signals.wait().any(|signal| STOP_SIGNALS.contains(&signal)) {
                return Ok(Wait::Signalled);
            }
        }
        Ok(Wait::Ended)
    }

    fn has_finished(&self) -> bool {
        shows(&self.socket, PollFlags::RDHUP)
    }

    /// Returns how it ended, in words.
    fn stop(mut self) -> String {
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
