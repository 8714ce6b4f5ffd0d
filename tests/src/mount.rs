//! A running `foreread mount`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use foreread_slowfs::detach;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde_json::Value;

use crate::wait::{PATIENCE, within};
use crate::{Site, assert_same, bytes, eventually, foreread, run, succeed};

pub struct Mount<'a> {
    site: &'a Site,
    supervisor: Child,
    /// Dropping it calls the watchdog off.
    watchdog: Option<mpsc::Sender<()>>,
}

impl<'a> Mount<'a> {
    /// Starts a command that mounts the site in the foreground, and waits until `status` answers.
    #[track_caller]
    pub fn start(site: &'a Site, mut command: Command) -> Mount<'a> {
        let log = File::options().create(true).append(true).open(site.scratch("log")).unwrap();
        command.stdout(log.try_clone().unwrap()).stderr(log);
        // SAFETY: the closure makes one system call. It unmounts even if the test process is killed.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let supervisor = command.spawn().unwrap();

        let (watchdog, called_off) = mpsc::channel();
        let (pid, limit) = (supervisor.id(), site.time_limit);
        thread::spawn(move || {
            if called_off.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                eprintln!("the mount outlived its limit of {limit:?}, and is killed");
                kill_family(pid);
            }
        });

        let mut mount = Mount { site, supervisor, watchdog: Some(watchdog) };
        eventually("the mount answers", || {
            assert_eq!(mount.supervisor.try_wait().unwrap(), None, "foreread mount ended");
            is_mounted(&site.mountpoint) && mount.try_status().is_some()
        });
        mount
    }

    /// With `$TEST_BARE` set, this leads to the source, to show that a test asks no more than that gives.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        let is_bare = std::env::var_os("TEST_BARE").is_some();
        if is_bare { &self.site.source } else { &self.site.mountpoint }.join(name)
    }

    #[track_caller]
    pub fn read(&self, name: impl AsRef<Path>) -> Vec<u8> {
        match fs::read(self.path(&name)) {
            Ok(bytes) => bytes,
            Err(error) => panic!("cannot read {:?}: {error}", name.as_ref()),
        }
    }

    /// Checks that a file holds [`bytes`] of this seed and length.
    #[track_caller]
    pub fn check(&self, name: impl AsRef<Path>, seed: u64, length: usize) {
        assert_same(&self.read(&name), &bytes(seed, length), name.as_ref());
    }

    /// Reads and checks each file of a [`Site::dataset`], in order.
    #[track_caller]
    pub fn check_dataset(&self, files: &[PathBuf], length: usize) {
        for (seed, name) in files.iter().enumerate() {
            self.check(name, seed as u64, length);
        }
    }

    /// Runs `foreread VERB PATH`, which must succeed, and returns what it prints.
    #[track_caller]
    pub fn command(&self, verb: &str, name: impl AsRef<Path>) -> String {
        succeed(foreread().arg(verb).arg(self.site.mountpoint.join(name)))
    }

    fn try_status(&self) -> Option<Value> {
        let output = run(foreread().arg("status").arg(&self.site.mountpoint).arg("--json"));
        output.status.success().then(|| serde_json::from_slice(&output.stdout).expect("status is not JSON"))
    }

    /// What `status --json` prints.
    #[track_caller]
    pub fn status(&self) -> Value {
        let json = succeed(foreread().arg("status").arg(&self.site.mountpoint).arg("--json"));
        serde_json::from_str(&json).expect("status is not JSON")
    }

    /// One of the status's `totals`.
    #[track_caller]
    pub fn total(&self, name: &str) -> u64 {
        self.status()["totals"][name].as_u64().unwrap_or_else(|| panic!("status has no totals.{name}"))
    }

    /// Waits until the shared cache has all that this mount has read from the source.
    #[track_caller]
    pub fn await_offers(&self) {
        eventually("the offers have arrived", || {
            self.status()["shared_cache"]["bytes_written"] == self.total("source_bytes_read")
        });
    }

    pub fn problems(&self) -> Vec<String> {
        serde_json::from_value(self.status()["problems"].take()).expect("status has no problems")
    }

    /// All that this site's mounts have printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.site.scratch("log")).unwrap_or_default()).into_owned()
    }

    pub fn supervisor_pid(&self) -> u32 {
        self.supervisor.id()
    }

    pub fn server_pid(&self) -> u32 {
        let mut server = None;
        eventually("there is a server", || {
            server = children(self.supervisor.id()).pop();
            server.is_some()
        });
        server.unwrap()
    }

    /// Sends SIGKILL to the server, and does not wait for the next one.
    pub fn kill_server(&self) -> u32 {
        let server = self.server_pid();
        signal(server, Signal::KILL);
        server
    }

    /// Waits until a server other than `killed` answers.
    #[track_caller]
    pub fn await_restart(&self, killed: u32) {
        eventually("the server is back", || self.server_pid() != killed && self.try_status().is_some());
    }

    /// The cached copies, with their metadata.
    pub fn objects(&self) -> Vec<(PathBuf, fs::Metadata)> {
        self.site.objects()
    }

    /// Waits for the command to end by itself.
    #[track_caller]
    pub fn wait(mut self) -> ExitStatus {
        eventually("foreread mount ends", || self.supervisor.try_wait().unwrap().is_some());
        self.supervisor.wait().unwrap()
    }

    /// Sends SIGTERM, and checks that the command unmounts and succeeds.
    #[track_caller]
    pub fn unmount(self) {
        let site = self.site;
        signal(self.supervisor.id(), Signal::TERM);
        eventually("nothing is mounted", || !is_mounted(&site.mountpoint));
        assert!(self.wait().success(), "foreread mount failed");
    }

    /// Kills the supervisor and the server at once, as a power cut would.
    pub fn crash(self) {
        let server = self.server_pid();
        kill_family(self.supervisor.id());
        self.site.heal();
        let has_threads =
            || fs::read_dir(format!("/proc/{server}/task")).is_ok_and(|tasks| tasks.count() > 1);
        eventually("the server is gone", || !has_threads());
    }
}

impl Drop for Mount<'_> {
    fn drop(&mut self) {
        self.watchdog = None;
        self.site.heal();
        if matches!(self.supervisor.try_wait(), Ok(None)) {
            signal(self.supervisor.id(), Signal::TERM);
            if !within(Duration::from_secs(10), || !matches!(self.supervisor.try_wait(), Ok(None))) {
                kill_family(self.supervisor.id());
                within(PATIENCE, || !matches!(self.supervisor.try_wait(), Ok(None)));
            }
        }
        if is_mounted(&self.site.mountpoint) {
            detach(&self.site.mountpoint);
        }
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            println!("the end of the mount's log:\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

/// A process's resident memory in bytes, without mapped files.
pub fn resident_memory(pid: u32) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let kib = |field| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.trim_end_matches("kB").trim().parse::<usize>().ok())
    };
    ["RssAnon:", "RssShmem:"].into_iter().filter_map(kib).sum::<usize>() << 10
}

fn signal(pid: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

fn kill_family(supervisor: u32) {
    let servers = children(supervisor);
    signal(supervisor, Signal::KILL);
    servers.into_iter().for_each(|server| signal(server, Signal::KILL));
}

fn children(parent: u32) -> Vec<u32> {
    let parent_of = |pid: u32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    };
    let pids =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| parent_of(*pid) == Some(parent)).collect()
}

/// Asks the mount table, so that a dead or hung mount counts too.
pub fn is_mounted(path: &Path) -> bool {
    mounts().iter().any(|mountpoint| mountpoint == path)
}

pub(crate) fn mounts() -> Vec<PathBuf> {
    let table = fs::read("/proc/self/mountinfo").unwrap();
    table
        .split(|&byte| byte == b'\n')
        .filter_map(|line| line.split(|&byte| byte == b' ').nth(4))
        .map(unescape)
        .collect()
}

/// The mount table writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        path.push(piece[..3].iter().fold(0, |byte, digit| byte * 8 + (digit - b'0')));
        path.extend(&piece[3..]);
    }
    OsString::from_vec(path).into()
}
