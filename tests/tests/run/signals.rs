//! Signals and the exit status are as without the prefix.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use foreread_tests::{binary, eventually, run, succeed};
use libc::{SIGALRM, SIGCONT, SIGINT, SIGKILL, SIGSEGV, SIGSTOP, SIGTERM, SIGUSR1, SIGWINCH};

use crate::job::{Job, is_alive, run_on, send, site_with_file};

/// How often a job that was started through `wrapper` hears what `deliver` sends.
fn times_heard(wrapper: &[&str], signal: i32, deliver: impl Fn(&Job)) -> usize {
    let site = site_with_file();
    let script = format!(
        "trap 'echo heard' {signal}; trap 'echo last; exit' WINCH; echo up
         i=0; while [ $((i += 1)) -lt 1200 ]; do sleep 0.05 & wait $!; done"
    );
    let mut job = Job::spawn(run_on(&site).arg("--").args(wrapper).args(["sh", "-c", &script]));
    assert_eq!(job.line(), "up");
    eventually("the witness is there", || {
        let name = |pid| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        job.processes().into_iter().any(|pid| name(pid) == "witness\n")
    });
    deliver(&job);
    assert_eq!(job.line(), "heard");
    // `run` passes signals on in turn, so a repeat would come before this one.
    send(job.pid(), SIGCONT);
    send(job.pid(), SIGWINCH);
    let repeats = std::iter::repeat_with(|| job.line()).take_while(|line| line != "last").count();
    job.wait();
    1 + repeats
}

#[test]
fn a_signal_to_run_alone_is_passed_on() {
    for signal in [SIGTERM, SIGINT, SIGUSR1, SIGALRM, libc::SIGRTMIN() + 1] {
        assert_eq!(times_heard(&[], signal, |job| send(job.pid(), signal)), 1);
    }
}

#[test]
fn a_signal_to_the_group_arrives_once() {
    for signal in [SIGTERM, SIGINT, SIGUSR1] {
        assert_eq!(times_heard(&[], signal, |job| send(-job.pid(), signal)), 1);
    }
}

#[test]
fn even_if_run_hears_of_it_much_later() {
    let deliver = |job: &Job| {
        send(job.pid(), SIGSTOP);
        send(-job.pid(), SIGTERM);
    };
    assert_eq!(times_heard(&[], SIGTERM, deliver), 1);
}

#[test]
fn a_signal_to_every_process_arrives_once() {
    // However slowly the test sends them, `run` hears last.
    let deliver = |job: &Job| job.processes().into_iter().rev().for_each(|pid| send(pid, SIGTERM));
    assert_eq!(times_heard(&[], SIGTERM, deliver), 1);
    assert_eq!(times_heard(&["setsid"], SIGTERM, deliver), 1);
}

#[test]
fn a_job_that_makes_a_group_of_its_own_still_hears_the_callers() {
    assert_eq!(times_heard(&["setsid"], SIGINT, |job| send(-job.pid(), SIGINT)), 1);
}

#[test]
fn run_dies_of_the_signal_that_the_job_died_of() {
    let site = site_with_file();
    for signal in [SIGINT, SIGTERM, SIGSEGV, SIGKILL] {
        let output = run(run_on(&site).args(["--", "sh", "-c", &format!("ulimit -c 0; kill -{signal} $$")]));
        assert_eq!((output.status.signal(), output.status.core_dumped()), (Some(signal), false));
        assert!(String::from_utf8_lossy(&output.stderr).contains("the job ran for"));
    }
}

#[test]
fn a_signal_ends_a_wait_for_a_lock() {
    let site = site_with_file();
    let job = Job::start(&mut run_on(&site));
    let script = r#"f="$SOURCE/train/file"; flock "$f" flock --timeout 0.2 "$f" true || echo timed out"#;
    assert_eq!(job.ask(script), "timed out");
    job.finish();
}

#[test]
fn killing_run_kills_the_job() {
    let site = site_with_file();
    let job = Job::start(&mut run_on(&site));
    let shell = job.ask("echo $$").parse().unwrap();
    send(job.pid(), SIGKILL);
    eventually("the job is gone", || !is_alive(shell));
}

#[test]
fn the_job_inherits_what_the_caller_ignores_blocks_and_has_open() {
    let site = site_with_file();
    let probe = ["sh", "-c", "ls /proc/self/fd"];
    let status = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"];
    for setting in ["--default-signal", "--ignore-signal=HUP,PIPE,CHLD", "--block-signal=USR1,TERM"] {
        for words in [&probe[..], &status] {
            let caller = || {
                let mut command = Command::new("sh");
                command.args(["-c", r#"exec env "$@" 7</dev/null"#, "sh", setting]);
                command
            };
            let mut prefixed = caller();
            prefixed.arg(binary()).arg("run").arg(&site.source).arg("--cache-dir").arg(&site.cache).arg("--");
            assert_eq!(succeed(prefixed.args(words)), succeed(caller().args(words)), "{setting}");
        }
    }
}
