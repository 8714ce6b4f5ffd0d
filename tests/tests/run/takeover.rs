//! A run's calls in flight are answered when the run that serves it is killed, also where the kernel cannot resend them.

use std::fs;
use std::process::Command;

use foreread_tests::{Behaviour, Family, Locker, MIB, Site, assert_same, bytes, eventually};

use crate::job::{Job, both_forms};

/// Runs at the site's mount point, with the kernel's own way to recover, and with that before Linux 6.9.
fn both_recoveries(site: &Site) -> [impl Fn() -> Command; 2] {
    [None, Some(("_FOREREAD_NO_RESEND", "1"))].map(|variable| {
        move || {
            let mut command = both_forms(site)[1]();
            command.arg("--no-passthrough").envs(variable);
            command
        }
    })
}

#[test]
fn calls_that_wait_for_the_source_outlive_two_servers() {
    let site = Site::slow(Behaviour::default());
    let (large, written) = (bytes(1, 3 * MIB), site.scratch("written"));
    fs::write(&written, &large).unwrap();
    for (round, run) in both_recoveries(&site).into_iter().enumerate() {
        site.put(format!("{round}/large"), &large);
        let [mut first, mut second, job] = [(); 3].map(|()| Job::start(run().env("WRITTEN", &written)));
        job.tell(&format!(r#"cd "$DATA/{round}"; exec 3<large 4>a 5>b 6>>log; echo open"#));
        assert_eq!(job.line(), "open");

        site.nas().set(|nas| nas.hang = true);
        job.tell(
            r#"dd bs=1M status=none <&3 | cmp - "$WRITTEN" && echo done &
               dd bs=1M status=none <"$WRITTEN" >&4 && echo done &
               dd bs=1M status=none <"$WRITTEN" >&5 && echo done &
               echo line >&6 && echo done &"#,
        );
        eventually("the calls are in flight", || site.nas().counters().held >= 4);
        first.kill_all();
        second.kill_all();
        site.nas().heal();
        assert_eq!([(); 4].map(|()| job.line()), ["done"; 4]);
        job.finish();
        for name in ["a", "b"] {
            assert_same(&fs::read(site.behind(format!("{round}/{name}"))).unwrap(), &large, name);
        }
        assert_eq!(fs::read(site.behind(format!("{round}/log"))).unwrap(), b"line\n");
    }
}

#[test]
fn a_busy_job_sees_no_error_and_each_of_its_lines_lands_once() {
    let site = Site::remote();
    site.dataset("train", 20, 1000);
    for run in both_recoveries(&site) {
        let _ = fs::remove_file(site.scratch("go"));
        site.put("log", b"");
        let mut hosts = Vec::from([(); 8].map(|()| Job::start(&mut run())));
        let job = Job::start(run().env("GO", site.scratch("go")));
        job.tell(
            r#"exec 3>>"$DATA/log"; sum() { cat "$DATA"/train/* | md5sum; }; expected=$(sum)
               until [ -e "$GO" ]; do [ "$(sum)" = "$expected" ] || echo misread; done &
               i=0; until [ -e "$GO" ]; do echo $((i += 1)) >&3 || echo refused; done; wait; echo $i"#,
        );
        let logged = || fs::metadata(site.behind("log")).unwrap().len();
        while !hosts.is_empty() {
            let before = logged();
            eventually("the job is at work", || logged() > before + 500);
            let serves = |host: &Job| host.said().contains("takes over");
            hosts.remove(hosts.iter().position(serves).unwrap_or(0)).kill_all();
        }
        fs::write(site.scratch("go"), "").unwrap();
        let said = job.line();
        let lines: u32 = said.parse().unwrap_or_else(|_| panic!("{said}: {}", job.said()));
        job.finish();
        let expected = String::from_iter((1..=lines).map(|line| format!("{line}\n")));
        assert_same(&fs::read(site.behind("log")).unwrap(), expected.as_bytes(), "log");
    }
}

#[test]
fn a_wait_for_a_lock_goes_on_and_can_still_be_interrupted() {
    let site = Site::local();
    site.put("lock", b"");
    let (lock, holder) = (Family::Posix.exclusive(), Locker::open(site.behind("lock")));
    for run in both_recoveries(&site) {
        let [mut first, second] = [(); 2].map(|()| Job::start(&mut run()));
        let [patient, impatient] = [(); 2].map(|()| Locker::open(site.mountpoint.join("lock")));
        holder.lock(lock);
        [&patient, &impatient].into_iter().for_each(|waiter| waiter.queue_for(lock));
        first.kill_all();
        assert_eq!(second.ask(r#"ls "$DATA""#), "lock");

        impatient.interrupt();
        assert_eq!(impatient.outcome().unwrap_err().raw_os_error(), Some(libc::EINTR));
        assert!(!patient.has_outcome());
        holder.unlock(lock);
        patient.outcome().unwrap();
        drop((patient, impatient));
        second.finish();
    }
}
