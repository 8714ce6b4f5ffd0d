//! A user's runs share one mount, which outlives any one of them.

use std::fs;
use std::process::Command;
use std::time::Duration;

use foreread_tests::{
    Account, Behaviour, Site, binary, eventually, fail_newer_calls, is_mounted, run, succeed,
};
use serde_json::Value;

use crate::job::{Job, MEMBER, both_forms, device, in_site, is_alive, is_cache_free, run_on, site_with_file};

fn status(site: &Site) -> Value {
    serde_json::from_str(&succeed(in_site(site).arg("status").arg(&site.cache).arg("--json"))).unwrap()
}

#[test]
fn later_runs_read_from_the_first_ones_cache_and_each_gets_a_verdict() {
    let site = Site::remote();
    site.dataset("train", 20, 1000);
    site.rest();
    let first = Job::start(run_on(&site).arg("--cache-dir").arg(&site.cache).args(["--cache-size", "64MiB"]));
    let read = r#"cat "$SOURCE"/train/* | wc -c"#;
    assert_eq!(first.ask(read), "20000");

    let plain = Job::start(&mut run_on(&site));
    let narrower = Job::start(in_site(&site).arg("run").arg(site.source.join("train")));
    let other_cache = Job::start(run_on(&site).arg("--cache-dir").arg(site.scratch("other")));
    for job in [&plain, &narrower, &other_cache] {
        assert_eq!((job.ask(read), device(job)), ("20000".into(), device(&first)));
    }
    assert_eq!(status(&site)["totals"]["source_bytes_read"], 20_000);
    assert!(!site.scratch("other").exists() && !site.scratch("xdg").exists());

    let said = [first, plain, narrower, other_cache].map(Job::finish);
    assert!(said.iter().all(|said| said.contains("the job ran for")), "{said:?}");
    assert!(
        said[1].contains("64 MiB") && said[1].contains("its settings") && !said[1].contains("WARN"),
        "{said:?}"
    );
    assert!(said[3].contains("--cache-dir had no effect"), "{said:?}");
    eventually("the mount ends", || is_cache_free(&site));
}

#[test]
fn the_others_work_on_however_the_one_that_serves_ends() {
    let kill = |job: &mut Job| job.kill_all();
    let end = |job: &mut Job| assert!(job.wait().success());
    // systemd waits until every process of the unit has gone.
    let terminate = |job: &mut Job| {
        let processes = job.processes();
        job.signal_all(libc::SIGTERM);
        job.wait();
        eventually("its processes have gone", || !processes.iter().copied().any(is_alive));
    };
    for (ending, restarts) in [(&kill as &dyn Fn(&mut Job), 1), (&end, 0), (&terminate, 1)] {
        let site = site_with_file();
        for run in both_forms(&site) {
            let [mut first, mut second, mut third] = [(); 3].map(|()| Job::start(&mut run()));
            third.tell(r#"exec 3<"$DATA/train/file" 4>"$DATA/log"; echo before >&4; echo open"#);
            assert_eq!(third.line(), "open");
            ending(&mut first);
            assert_eq!(second.ask(r#"cat "$DATA/train/file""#), "data");
            assert_eq!(status(&site)["restarts"], restarts);

            let fourth = Job::start(&mut run());
            assert_eq!(device(&fourth), device(&third));
            ending(&mut second);
            assert_eq!(third.ask("echo after >&4; cat <&3"), "data");
            ending(&mut third);
            assert_eq!(fourth.ask(r#"cat "$DATA/log" | xargs"#), "before after");
            fourth.finish();
            eventually("the mount ends", || is_cache_free(&site) && !is_mounted(&site.mountpoint));
        }
    }
}

#[test]
fn under_a_batch_system_a_run_answers_the_calls_in_flight_and_hands_over_before_it_returns() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(200), ..Behaviour::default() });
    let [run, _] = both_forms(&site);
    let first = Job::start(run().env("SLURM_JOB_ID", "1"));
    let (second, processes) = (Job::start(&mut run()), first.processes());
    second.tell(r#"exec 3>>"$DATA/log"; echo open; for i in $(seq 20); do echo $i >&3; done; echo written"#);
    assert_eq!(second.line(), "open");
    let said = first.finish();
    assert!(!said.contains("WARN"), "{said}");
    eventually("its processes have gone", || !processes.iter().copied().any(is_alive));
    assert_eq!(second.line(), "written");
    assert_eq!(status(&site)["restarts"], 1);
    assert_eq!(
        fs::read_to_string(site.behind("log")).unwrap(),
        String::from_iter((1..=20).map(|i| format!("{i}\n")))
    );
    second.finish();
}

#[test]
fn runs_that_start_together_agree_on_one_mount() {
    let site = site_with_file();
    let jobs: Vec<_> = (0..12).map(|_| Job::spawn(run_on(&site).args(["--", "sh"]))).collect();
    let devices: Vec<_> = jobs.iter().map(device).collect();
    assert!(devices.iter().all(|each| *each == devices[0]), "{devices:?}");
    jobs.into_iter().for_each(|job| drop(job.finish()));
}

#[test]
fn short_runs_that_come_and_go_never_find_the_cache_in_use() {
    let site = site_with_file();
    for run in both_forms(&site) {
        let trials = || {
            for _ in 0..10 {
                assert_eq!(succeed(run().args(["--", "sh", "-c", r#"cat "$DATA/train/file""#])), "data\n");
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(trials))));
        eventually("the mount ends", || is_cache_free(&site) && !is_mounted(&site.mountpoint));
    }
}

#[test]
fn a_run_never_takes_on_settings_that_would_change_its_results() {
    let site = site_with_file();
    for flag in ["--read-only", "--metadata-ttl=indefinite"] {
        let first = Job::start(run_on(&site).arg(flag));
        let [second, third] = [(); 2].map(|()| Job::start(&mut run_on(&site)));
        assert_ne!(device(&first), device(&second));
        assert_eq!(device(&second), device(&third));
        assert_eq!(second.ask(r#"echo saved >"$SOURCE/new"; cat "$SOURCE/new""#), "saved");
        assert!(second.said().contains(flag.split('=').next().unwrap()), "{}", second.said());
        [first, second, third].into_iter().for_each(|job| drop(job.finish()));
    }
}

#[test]
fn a_run_starts_though_a_mount_that_it_cannot_share_has_its_cache_directory() {
    let (site, other) = (site_with_file(), site_with_file());
    let start =
        |on: &Site, flags: &[&str]| Job::start(run_on(on).arg("--cache-dir").arg(&site.cache).args(flags));
    let jobs = [start(&site, &[]), start(&other, &[]), start(&site, &["--read-only"]), start(&other, &[])];
    assert_eq!(device(&jobs[1]), device(&jobs[3]));
    assert!(jobs.iter().all(|job| job.ask(r#"cat "$SOURCE/train/file""#) == "data"));
    let said = jobs.map(Job::finish);
    assert!(said[1].contains("a cache of its own inside it") && !said[3].contains("WARN"), "{said:?}");
}

#[test]
fn one_runs_limit_on_the_size_of_a_file_is_not_anothers() {
    let site = site_with_file();
    let mut limited = Command::new("prlimit");
    limited.arg("--fsize=100000000").arg(binary()).args(run_on(&site).get_args());
    let first = Job::start(limited.arg("--cache-dir").arg(&site.cache));
    let second = Job::start(&mut run_on(&site));
    assert_eq!(second.ask(r#"truncate -s 200M "$SOURCE/weights" && echo saved"#), "saved");
    [first, second].into_iter().for_each(|job| drop(job.finish()));
}

#[test]
fn a_run_whose_source_holds_an_earlier_ones_is_warned() {
    let site = site_with_file();
    let inner = Job::start(in_site(&site).arg("run").arg(site.source.join("train")));
    assert!(Job::start(&mut run_on(&site)).finish().contains("must not share a mapped file"));
    inner.finish();
}

#[test]
fn runs_share_without_the_calls_after_linux_4_18() {
    let site = site_with_file();
    let start = || {
        let mut command = run_on(&site);
        fail_newer_calls(command.current_dir(site.source.join("train")), libc::ENOSYS);
        Job::start(&mut command)
    };
    let (mut first, second) = (start(), start());
    assert_eq!(device(&first), second.ask("stat -c %d ."));
    first.kill_all();
    assert_eq!(second.ask("cat file"), "data");
    second.finish();
}

#[test]
#[ignore = "needs root"]
fn the_ranks_of_an_ordinary_user_can_read_each_others_memory() {
    let site = site_with_file();
    let account = Account::new(&site, MEMBER);
    // Each begins in a mount namespace of its own, as where Slurm gives each job a private /tmp.
    let start = || {
        Job::start(
            account.foreread(&run_on(&site)).env("XDG_CACHE_HOME", &account.home).env("SOURCE", &site.source),
        )
    };
    let [mut first, second, third] = [(); 3].map(|()| start());
    first.kill_all();
    assert_eq!(device(&second), device(&third));
    // The kernel lets this be read on the same terms as the process's memory.
    let variables = format!("/proc/{}/environ", second.ask("echo $$"));
    assert_eq!(third.ask(&format!("grep -c XDG_CACHE_HOME {variables}")), "1");
    assert_eq!(third.ask(r#"cat "$SOURCE/train/file""#), "data");
    [second, third].into_iter().for_each(|job| drop(job.finish()));
}

#[test]
#[ignore = "needs root"]
fn another_user_or_a_container_gets_no_share() {
    let site = site_with_file();
    let account = Account::new(&site, MEMBER);
    let first = Job::start(&mut run_on(&site));
    let mut contained = Command::new("unshare");
    contained.args(["--pid", "--fork", "--mount-proc"]).arg(binary()).args(run_on(&site).get_args());
    for mut other in [account.foreread(&run_on(&site)), contained] {
        other.arg("--cache-dir").arg(account.home.join("cache"));
        let output = run(other.args(["--", "stat", "-c", "%d"]).arg(&site.source));
        assert!(output.status.success(), "{output:?}");
        assert_ne!(String::from_utf8(output.stdout).unwrap().trim(), device(&first));
        fs::remove_dir_all(account.home.join("cache")).unwrap();
    }
    first.finish();
}
