//! The NAS hangs or fails.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use foreread_tests::{
    Behaviour, LARGE, SMALL, Site, assert_same, both_ways, bytes, errno, eventually, names, read_all, succeed,
};

fn site() -> Site {
    let site = Site::slow(Behaviour::default());
    for directory in ["cached", "cold"] {
        site.put(format!("{directory}/small"), &bytes(1, SMALL));
        site.put(format!("{directory}/large"), &bytes(2, LARGE));
    }
    site
}

#[test]
fn hits_are_served_while_hundreds_wait_on_a_hung_source() {
    for site in both_ways(site) {
        let waiting = site.dataset("waiting", 200, 100);
        let mount = site.mount(&["--metadata-ttl", "1h"]);
        mount.command("warm", "cached");
        let hits = || {
            mount.check("cached/small", 1, SMALL);
            mount.check("cached/large", 2, LARGE);
            assert_eq!(names(mount.path("cached")).len(), 2);
        };
        hits();
        assert_eq!(names(mount.path("waiting")).len(), 200);
        site.nas().set(|nas| nas.hang = true);
        let readers =
            waiting.iter().map(|name| mount.path(name)).map(|path| thread::spawn(|| fs::read(path)));
        let readers: Vec<_> = readers.collect();
        eventually("status names the trouble", || !mount.problems().is_empty());
        hits();
        site.nas().heal();
        for (seed, reader) in (0..).zip(readers) {
            assert_eq!(reader.join().unwrap().unwrap(), bytes(seed, 100));
        }
        eventually("status is clear again", || mount.problems().is_empty());
    }
}

#[test]
fn a_reader_blocked_on_the_source_can_be_killed() {
    type Block = fn(&mut Behaviour);
    let in_lookup: Block = |nas| nas.hang = true;
    let in_read: Block = |nas| nas.pause_reads_at = Some(0);
    for (name, size, seed, block) in [
        ("cold/small", SMALL, 1, in_lookup),
        ("cold/small", SMALL, 1, in_read),
        ("cold/large", LARGE, 2, in_read),
    ] {
        for site in both_ways(site) {
            let mount = site.mount(&[]);
            site.nas().set(block);
            let mut reader = Command::new("cat").arg(mount.path(name)).stdout(Stdio::null()).spawn().unwrap();
            eventually("the reader waits", || site.nas().counters().held > 0);
            reader.kill().unwrap();
            eventually("the reader is gone", || reader.try_wait().unwrap().is_some());
            site.nas().heal();
            mount.check(name, seed, size);
        }
    }
}

/// A writer that is passed through waits in the source itself, as it would without the mount.
#[test]
fn writers_on_a_hung_source_hold_up_neither_hits_nor_their_own_deaths_nor_an_unmount() {
    // More than there are threads that read requests.
    const WRITERS: u64 = 20;
    let site = site();
    let mount = site.mount(&["--metadata-ttl", "1h", "--no-passthrough"]);
    mount.command("warm", "cached");
    mount.check("cached/small", 1, SMALL);
    let start = |i| {
        let output = File::create(mount.path(format!("cold/{i}"))).unwrap();
        let mut writer = Command::new("cat").stdin(Stdio::piped()).stdout(output).spawn().unwrap();
        writer.stdin.as_mut().unwrap().write_all(b"first").unwrap();
        eventually("it has written", || fs::read(site.behind(format!("cold/{i}"))).unwrap() == b"first");
        writer
    };
    let mut writers: Vec<_> = (0..WRITERS).map(start).collect();
    site.nas().set(|nas| nas.hang = true);
    writers.iter_mut().for_each(|writer| writer.stdin.as_mut().unwrap().write_all(b"second").unwrap());
    eventually("the writers wait", || site.nas().counters().held >= WRITERS);
    mount.check("cached/small", 1, SMALL);
    writers.iter_mut().for_each(|writer| writer.kill().unwrap());
    for mut writer in writers {
        eventually("the writer is gone", || writer.try_wait().unwrap().is_some());
    }
    succeed(Command::new("fusermount3").arg("-uz").arg(&site.mountpoint));
    assert!(mount.wait().success());
    site.nas().heal();
}

#[test]
fn writers_that_may_be_passed_through_hold_up_no_hits_and_go_on_after_a_hang() {
    const WRITERS: u64 = 20;
    let site = site();
    let mount = site.mount(&["--metadata-ttl", "1h"]);
    mount.command("warm", "cached");
    mount.check("cached/small", 1, SMALL);
    let files: Vec<_> =
        (0..WRITERS).map(|i| File::create(mount.path(format!("cold/{i}"))).unwrap()).collect();
    site.nas().set(|nas| nas.hang = true);
    let write = |mut file: File| thread::spawn(move || file.write_all(b"late"));
    let writers: Vec<_> = files.into_iter().map(write).collect();
    eventually("the writers wait", || site.nas().counters().held >= WRITERS);
    mount.check("cached/small", 1, SMALL);
    site.nas().heal();
    for (i, writer) in writers.into_iter().enumerate() {
        writer.join().unwrap().unwrap();
        assert_eq!(fs::read(site.behind(format!("cold/{i}"))).unwrap(), b"late");
    }
}

#[test]
fn errors_reach_the_reader_and_are_not_remembered() {
    for code in [libc::EIO, libc::ESTALE] {
        for site in both_ways(site) {
            site.put("other/file", b"");
            let mount = site.mount(&["--metadata-ttl", "1h"]);
            mount.command("warm", "cached");
            mount.check("cached/small", 1, SMALL);
            site.nas().set(|nas| nas.fail_all = Some(code));
            for _ in 0..10 {
                assert_eq!(errno(fs::read(mount.path("cold/small"))), code);
            }
            assert_eq!(
                errno(fs::read_dir(mount.path("other")).and_then(Iterator::collect::<Result<Vec<_>, _>>)),
                code
            );
            if code == libc::EIO {
                mount.check("cached/small", 1, SMALL);
                assert!(mount.total("source_errors") > 0);
                eventually("status names the trouble", || !mount.problems().is_empty());
            }
            site.nas().heal();
            mount.check("cold/small", 1, SMALL);
            mount.check("cached/small", 1, SMALL);
            assert_eq!(names(mount.path("other")), ["file"]);
            eventually("status is clear again", || mount.problems().is_empty());
        }
    }
}

#[test]
fn a_failed_read_leaves_no_hole_and_the_handle_recovers() {
    for site in both_ways(site) {
        let mount = site.mount(&[]);
        site.nas().set(|nas| nas.fail_reads = Some(libc::EIO));
        assert_eq!(errno(fs::read(mount.path("cold/small"))), libc::EIO);
        let large = File::open(mount.path("cold/large")).unwrap();
        assert_eq!(errno(read_all(&large)), libc::EIO);
        site.nas().heal();
        assert_same(&read_all(&large).unwrap(), &bytes(2, LARGE), "the same handle");
        mount.check("cold/small", 1, SMALL);
        mount.check("cold/large", 2, LARGE);
    }
}

#[test]
fn prefetch_backs_off_from_a_failing_source_and_resumes() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    let files = site.dataset("data", 3000, 100);
    let mount = site.mount(&["--metadata-ttl", "1h"]);
    assert_eq!(names(mount.path("data")).len(), 3000);
    mount.check_dataset(&files[..40], 100);
    site.nas().set(|nas| nas.fail_reads = Some(libc::EIO));
    let before = site.nas().counters().opens;
    thread::sleep(Duration::from_secs(2));
    let attempts = site.nas().counters().opens - before;
    assert!(attempts < 600, "{attempts} fetches were tried on a failing source");
    site.nas().heal();
    mount.check_dataset(&files, 100);
    assert!(mount.total("hits") > 1000, "prefetch did not resume: {}", mount.status());
}

#[test]
fn the_mount_ends_on_request_while_the_source_hangs() {
    let site = site();
    let mount = site.mount(&[]);
    site.nas().set(|nas| nas.hang = true);
    let path = mount.path("cold/small");
    let reader = thread::spawn(|| fs::read(path));
    eventually("the reader waits", || site.nas().counters().held > 0);
    let supervisor = rustix::process::Pid::from_raw(mount.supervisor_pid() as i32).unwrap();
    rustix::process::kill_process(supervisor, rustix::process::Signal::TERM).unwrap();
    eventually("nothing is mounted", || !foreread_tests::is_mounted(&site.mountpoint));
    site.nas().heal();
    if let Ok(read) = reader.join().unwrap() {
        assert_same(&read, &bytes(1, SMALL), "the last read");
    }
    assert!(mount.wait().success());
}
