//! A run that is suspended holds up no other.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use foreread_tests::eventually;
use libc::{SIGCONT, SIGSTOP, SIGTSTP};

use crate::job::{Job, both_forms, device, send, site_with_file};

const READ: &str = r#"cat "$DATA/train/file""#;

fn is_stopped(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("(stopped)")
}

#[test]
fn the_others_read_on_and_new_runs_join_however_the_one_that_serves_is_stopped() {
    let stop_group = |job: &Job| send(-job.pid(), SIGSTOP);
    let press_ctrl_z = |job: &Job| send(-job.pid(), SIGTSTP);
    let stop_all = |job: &Job| job.signal_all(SIGSTOP);
    for stop in [&stop_group as &dyn Fn(&Job), &press_ctrl_z, &stop_all] {
        let site = site_with_file();
        for run in both_forms(&site) {
            let first = Job::start(&mut run());
            let (shell, shared) = (first.ask("echo $$"), device(&first));
            let suspend = || {
                stop(&first);
                eventually("the first job is stopped", || is_stopped(&shell));
            };
            suspend();
            let second = Job::start(&mut run());
            assert_eq!(device(&second), shared);
            suspend();
            assert_eq!(second.ask(READ), "data");
            second.finish();

            assert!(is_stopped(&shell));
            first.signal_all(SIGCONT);
            assert_eq!(first.ask(READ), "data");
            first.finish();
        }
    }
}

/// A cgroup of version 2, below the test's own.
struct Freezer(PathBuf);

impl Freezer {
    fn new(name: &str) -> Freezer {
        let mut roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new).into_iter();
        let root = roots.find(|root| root.join("cgroup.procs").exists()).expect("there is no cgroup v2");
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap();
        let dir = root.join(own).join(format!("foreread-test-{}-{name}", std::process::id()));
        fs::create_dir(&dir).unwrap();
        Freezer(dir)
    }

    fn start(&self, run: &mut Command) -> Job {
        let job = Job::start(run);
        for pid in job.processes() {
            // One that the shell started may have ended.
            let _ = fs::write(self.0.join("cgroup.procs"), pid.to_string());
        }
        job
    }

    fn set(&self, is_frozen: bool) {
        let state = u8::from(is_frozen);
        fs::write(self.0.join("cgroup.freeze"), state.to_string()).unwrap();
        let events = || fs::read_to_string(self.0.join("cgroup.events")).unwrap();
        eventually("the group has that state", || events().contains(&format!("frozen {state}")));
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
        eventually("the group is empty", || fs::remove_dir(&self.0).is_ok());
    }
}

#[test]
#[ignore = "needs root"]
fn a_run_that_slurm_is_about_to_freeze_leaves_the_server_to_another() {
    let (site, freezer) = (site_with_file(), Freezer::new("warned"));
    let [run, _] = both_forms(&site);
    let first = freezer.start(&mut run());
    let second = Job::start(&mut run());
    first.signal_all(SIGTSTP);
    eventually("the second takes over", || second.said().contains("takes over"));
    freezer.set(true);
    assert_eq!(second.ask(READ), "data");

    freezer.set(false);
    first.signal_all(SIGCONT);
    let mut second = second;
    second.kill_all();
    assert_eq!(first.ask(READ), "data");
    first.finish();
}

#[test]
#[ignore = "needs root"]
fn a_run_that_finds_every_other_frozen_gets_its_own_mount() {
    let (site, freezer) = (site_with_file(), Freezer::new("alone"));
    let [run, _] = both_forms(&site);
    let first = freezer.start(&mut run());
    freezer.set(true);
    let second = Job::start(&mut run());
    assert_eq!(second.ask(READ), "data");
    assert!(second.finish().contains("it is suspended"));
    freezer.set(false);
    assert_eq!(first.ask(READ), "data");
    first.finish();
}
