//! The mount lasts as long as the job needs it, and no longer.

use std::fs::{self, File};
use std::io::Read;

use foreread_tests::{Account, eventually, foreread, is_mounted, names, succeed};
use libc::{SIGHUP, SIGTERM, SIGXCPU};

use crate::job::{Job, MEMBER, both_forms, is_cache_free, run_on, send, site_with_file};

/// Shell words that wait until the test makes the file `$GO`.
const AWAIT_GO: &str = r#"for i in $(seq 600); do [ -e "$GO" ] && break; sleep 0.1; done"#;

#[test]
fn a_checkpoint_is_saved_after_a_signal_to_every_process() {
    let site = site_with_file();
    for run in both_forms(&site) {
        for signal in [SIGTERM, SIGHUP, SIGXCPU, libc::SIGRTMIN()] {
            let mut job = Job::start(&mut run());
            let save = r#"sleep 0.3; mkdir -p "$DATA/run"; echo weights >"$DATA/run/last"; exit 3"#;
            job.tell(&format!("trap '{save}' {signal}; echo set; read never"));
            assert_eq!(job.line(), "set");
            job.signal_all(signal);
            assert_eq!(job.wait().code(), Some(3), "{}", job.said());
            assert_eq!(fs::read(site.behind("run/last")).unwrap(), b"weights\n");
            assert!(is_cache_free(&site) && names(&site.mountpoint).is_empty());
            fs::remove_dir_all(site.behind("run")).unwrap();
            site.outwait(Default::default());
        }
    }
}

#[test]
fn a_log_that_is_written_after_the_command_has_ended_is_whole() {
    for form in 0..2 {
        let site = site_with_file();
        let job = Job::start(both_forms(&site)[form]().env("GO", site.scratch("go")));
        job.tell(&format!(
            r#"exec 3>"$DATA/log"; echo first >&3; ({AWAIT_GO}; seq 100000 >&3; echo END >&3) &"#
        ));
        job.finish();
        assert!(!is_cache_free(&site));
        fs::write(site.scratch("go"), "").unwrap();
        eventually("the mount ends", || is_cache_free(&site) && !is_mounted(&site.mountpoint));
        let log = fs::read_to_string(site.behind("log")).unwrap();
        assert!(log.starts_with("first\n1\n") && log.ends_with("100000\nEND\n"));
    }
}

#[test]
fn a_process_that_left_the_session_and_has_nothing_open_still_finds_the_files() {
    for form in 0..2 {
        let site = site_with_file();
        let job = Job::start(both_forms(&site)[form]().env("GO", site.scratch("go")));
        job.tell(&format!(r#"(setsid sh -c '{AWAIT_GO}; cp "$DATA/train/file" "$DATA/copy"' &)"#));
        job.finish();
        fs::write(site.scratch("go"), "").unwrap();
        eventually("it has copied", || fs::read(site.behind("copy")).is_ok_and(|copy| copy == b"data\n"));
        eventually("the mount ends", || is_cache_free(&site) && !is_mounted(&site.mountpoint));
    }
}

#[test]
fn a_mount_that_outlives_run_holds_none_of_its_pipes_and_takes_new_runs() {
    let site = site_with_file();
    let [run, _] = both_forms(&site);
    let mut job = Job::start(run().env("GO", site.scratch("go")));
    job.tell(&format!(r#"cd "$DATA"; ({AWAIT_GO}) >/dev/null &"#));
    assert!(job.wait().success());
    job.await_end_of_output();
    assert!(Job::start(&mut run()).finish().contains("this run shares it"));
    fs::write(site.scratch("go"), "").unwrap();
    eventually("the mount ends", || is_cache_free(&site));
}

#[test]
fn a_mount_point_is_served_while_a_process_outside_the_job_uses_it() {
    let site = site_with_file();
    let [_, run] = both_forms(&site);
    let job = Job::start(&mut run());
    let mut outsider = File::open(site.mountpoint.join("train/file")).unwrap();
    job.finish();
    Job::start(&mut run()).finish();
    let mut text = String::new();
    outsider.read_to_string(&mut text).unwrap();
    assert_eq!(text, "data\n");
    drop(outsider);
    eventually("the mount ends", || is_cache_free(&site) && !is_mounted(&site.mountpoint));
}

#[test]
fn a_mount_point_that_has_lost_its_mount_takes_no_writes() {
    let site = site_with_file();
    let [_, run] = both_forms(&site);
    let job = Job::start(&mut run());
    succeed(foreread().args(["unmount", "--lazy"]).arg(&site.mountpoint));
    assert_eq!(job.ask(r#"mkdir "$DATA/run" 2>/dev/null || echo refused"#), "refused");
    job.finish();
    fs::write(site.mountpoint.join("ours again"), "").unwrap();
}

#[test]
#[ignore = "needs root"]
fn nor_does_that_of_an_ordinary_user() {
    let site = site_with_file();
    let account = Account::new(&site, MEMBER);
    let run = || account.foreread(run_on(&site).args(["point", "--cache-dir", "cache"]));
    let mut job = Job::start(&mut run());
    assert_eq!(job.ask("fusermount3 -u point; mkdir point/run 2>/dev/null || echo refused"), "refused");
    job.kill_all();
    assert_eq!(succeed(run().args(["--", "cat", "point/train/file"])), "data\n");
    MEMBER.act(|| fs::write(account.home.join("point/ours again"), "").unwrap());
}

#[test]
fn a_mount_point_whose_supervisor_was_killed_takes_no_writes_and_is_cleared() {
    let site = site_with_file();
    let [_, run] = both_forms(&site);
    let job = Job::start(&mut run());
    let name = |pid: &i32| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    let own = job.processes().into_iter().skip(1).filter(|pid| name(pid) == "foreread\n");
    own.for_each(|pid| send(pid, libc::SIGKILL));
    eventually("the mount is dead", || is_cache_free(&site));
    assert_eq!(job.ask(r#"mkdir "$DATA/run" 2>/dev/null || echo refused"#), "refused");
    job.finish();
    assert!(!is_mounted(&site.mountpoint) && names(&site.mountpoint).is_empty());
}

#[test]
fn a_run_that_was_killed_whole_does_not_hold_up_the_next() {
    let site = site_with_file();
    for run in both_forms(&site) {
        Job::start(&mut run()).kill_all();
        eventually("the server is gone", || is_cache_free(&site));
        assert_eq!(succeed(run().args(["--", "sh", "-c", r#"cat "$DATA/train/file""#])), "data\n");
        assert!(is_cache_free(&site) && !is_mounted(&site.mountpoint));
    }
}
