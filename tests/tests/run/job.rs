//! A shell under `foreread run`, which a test talks to.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};

use foreread_tests::{PATIENCE, Site, User, binary, eventually, foreread};
use tempfile::NamedTempFile;

pub const TEAM: u32 = 2000;
pub const MEMBER: User = User { id: 1000, groups: &[TEAM] };

pub fn site_with_file() -> Site {
    let site = Site::remote();
    site.put("train/file", b"data\n");
    site
}

/// `foreread run SOURCE` with default caches of the site's own. The job has `$SOURCE`, `$POINT` and `$FOREREAD`.
pub fn run_on(site: &Site) -> Command {
    let mut command = in_site(site);
    command.arg("run").arg(&site.source);
    command
}

/// What follows `label` in the line of the verdict that starts with it.
#[track_caller]
pub fn line<'a>(said: &'a str, label: &str) -> &'a str {
    let found = said.lines().find_map(|line| line.strip_prefix("foreread: ")?.strip_prefix(label));
    found.unwrap_or_else(|| panic!("no {label} in\n{said}")).trim()
}

/// The binary with the site's variables.
pub fn in_site(site: &Site) -> Command {
    let mut command = foreread();
    command.env("XDG_CACHE_HOME", site.scratch("xdg")).env("FOREREAD", binary());
    command.env("SOURCE", &site.source).env("POINT", &site.mountpoint);
    command
}

/// In place, and at the site's mount point. The job finds the mount at `$DATA`.
pub fn both_forms(site: &Site) -> [impl Fn() -> Command; 2] {
    [None, Some(&site.mountpoint)].map(|point| {
        move || {
            let mut command = run_on(site);
            command
                .args(point)
                .arg("--cache-dir")
                .arg(&site.cache)
                .env("DATA", point.unwrap_or(&site.source));
            command
        }
    })
}

/// Two jobs share pages, and so shared mappings, just if their files are on one device.
pub fn device(job: &Job) -> String {
    job.ask(r#"stat -c %d "${DATA:-$SOURCE}/train""#)
}

pub fn is_cache_free(site: &Site) -> bool {
    File::open(&site.cache).unwrap().try_lock().is_ok()
}

pub fn send(target: i32, signal: i32) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::kill(target, signal) };
}

/// A process and its descendants.
fn family(pid: i32) -> Vec<i32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String = tasks.flat_map(|task| fs::read_to_string(task.path().join("children"))).collect();
    let descendants = children.split_whitespace().flat_map(|child| family(child.parse().unwrap()));
    [pid].into_iter().chain(descendants).collect()
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| !status.contains("(zombie)"))
}

pub struct Job {
    run: Child,
    lines: Receiver<String>,
    log: NamedTempFile,
}

impl Job {
    /// Returns once the shell answers. `run` leads a process group, as under an interactive shell.
    pub fn start(command: &mut Command) -> Job {
        let job = Job::spawn(command.args(["--", "sh"]));
        assert_eq!(job.ask("echo up"), "up");
        job
    }

    pub fn spawn(command: &mut Command) -> Job {
        let log = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.reopen().unwrap()).process_group(0);
        let mut run = command.spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(run.stdout.take().unwrap()), channel());
        std::thread::spawn(move || output.lines().try_for_each(|line| sender.send(line.unwrap()).ok()));
        Job { run, lines, log }
    }

    pub fn pid(&self) -> i32 {
        self.run.id() as i32
    }

    pub fn tell(&self, script: &str) {
        writeln!(self.run.stdin.as_ref().unwrap(), "{script}").unwrap();
    }

    #[track_caller]
    pub fn line(&self) -> String {
        let line = self.lines.recv_timeout(PATIENCE);
        line.unwrap_or_else(|error| panic!("the job said nothing ({error}):\n{}", self.said()))
    }

    /// The script must print one line.
    #[track_caller]
    pub fn ask(&self, script: &str) -> String {
        self.tell(&format!(r#"echo "$({{ {script}; }} 2>&1)""#));
        self.line()
    }

    /// What foreread and the job have written to the standard error.
    pub fn said(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    pub fn processes(&self) -> Vec<i32> {
        family(self.pid())
    }

    /// As Slurm and systemd signal a cgroup.
    pub fn signal_all(&self, signal: i32) {
        self.processes().into_iter().for_each(|pid| send(pid, signal));
    }

    /// Kills every process at once, before any can act on the death of another.
    pub fn kill_all(&mut self) {
        self.signal_all(libc::SIGSTOP);
        self.signal_all(libc::SIGKILL);
        self.wait();
    }

    /// Ends the shell's input, and waits for `run`.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.run.stdin = None;
        eventually("run ends", || self.run.try_wait().unwrap().is_some());
        self.run.wait().unwrap()
    }

    /// Returns what was said.
    #[track_caller]
    pub fn finish(mut self) -> String {
        assert!(self.wait().success(), "{}", self.said());
        self.said()
    }

    /// Waits until no process has the job's standard output any more.
    #[track_caller]
    pub fn await_end_of_output(&self) {
        assert_eq!(self.lines.recv_timeout(PATIENCE), Err(std::sync::mpsc::RecvTimeoutError::Disconnected));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if matches!(self.run.try_wait(), Ok(None)) {
            self.signal_all(libc::SIGKILL);
            let _ = self.run.wait();
        }
    }
}
