//! Limits on a real mount.
//!
//! Load can only slow a test down, so these check ceilings. That a limit is also reached, and shared fairly, is
//! tested in virtual time beside the throttle, and measured by `bench/limits shares`.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use foreread_tests::{Behaviour, KIB, Mount, Site, eventually, foreread, succeed};

const FILE_BYTES: usize = 40 * KIB;
/// Too small to matter, so that what a job reads is what the NAS sent for it.
const SMALL_CACHE: [&str; 4] = ["--cache-size", "2MiB", "--memory", "2MiB"];

fn site() -> Site {
    Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() })
}

fn mount_with<'a>(site: &'a Site, config: &str) -> Mount<'a> {
    let path = site.scratch("foreread.toml");
    fs::write(&path, config).unwrap();
    site.mount(&[&SMALL_CACHE[..], &["--config", path.to_str().unwrap()]].concat())
}

fn read_all(mount: &Mount, files: &[PathBuf]) {
    files.iter().for_each(|file| drop(mount.read(file)));
}

/// `work` must raise the counter by two seconds' worth or more, so that the first burst counts for little.
#[track_caller]
fn assert_held_to(limit: f64, counter: impl Fn() -> u64, work: impl FnOnce()) {
    let (start, before) = (Instant::now(), counter());
    work();
    let done = (counter() - before) as f64;
    assert!(done >= 2.0 * limit, "only {done} was counted");
    let rate = done / start.elapsed().as_secs_f64();
    assert!(rate <= 1.1 * limit, "{rate} a second, with a limit of {limit}");
}

#[test]
fn a_bandwidth_limit_holds_is_named_and_reloads() {
    let site = site();
    let (first, second) = (site.dataset("first", 60, FILE_BYTES), site.dataset("second", 30, FILE_BYTES));
    let endless = site.dataset("endless", 1000, FILE_BYTES);
    let mount = mount_with(&site, "max-bandwidth = \"1MB/s\"");
    let bytes_read = || site.nas().counters().bytes_read;
    assert_held_to(1e6, bytes_read, || read_all(&mount, &first));

    fs::write(site.scratch("foreread.toml"), "max-bandwidth = \"500kB/s\"").unwrap();
    eventually("the file is reloaded", || mount.log().contains("reloaded"));
    assert_held_to(5e5, bytes_read, || read_all(&mount, &second));

    let is_blamed = |files: &[PathBuf]| {
        read_all(&mount, files);
        mount.command("status", "").contains("a limit holds")
    };
    assert!(endless.chunks(10).any(is_blamed), "status never blamed the limit");
}

#[test]
fn an_operations_limit_holds() {
    let site = site();
    let files = site.dataset("train", 50, KIB);
    let mount = mount_with(&site, "max-operations = 40");
    let opens_before = site.nas().counters().opens;
    assert_held_to(40.0, || mount.total("source_operations"), || read_all(&mount, &files));
    assert!(site.nas().counters().opens - opens_before <= mount.total("source_operations"));
}

#[test]
fn a_rule_limits_its_own_directory_and_user_only() {
    let site = site();
    let [limited, free] = ["limited", "free"].map(|name| site.dataset(name, 30, FILE_BYTES));
    let user = rustix::process::geteuid().as_raw();
    // If either of the last two rules applied, the reads would outlast the mount's time limit.
    let rules = format!(
        "[[limit]]\nuser = {user}\ndirectory = \"limited\"\nread = \"500kB/s\"\n\
         [[limit]]\nuser = {user}\ndirectory = \"fre\"\nread = \"1kB/s\"\n\
         [[limit]]\nuser = {}\nread = \"1kB/s\"",
        user + 1
    );
    let mount = mount_with(&site, &rules);
    read_all(&mount, &free);
    assert_held_to(5e5, || site.nas().counters().bytes_read, || read_all(&mount, &limited));
}

#[test]
fn a_write_limit_holds() {
    let site = site();
    let mount = mount_with(&site, "[[limit]]\nwrite = \"1MB/s\"");
    let mut checkpoint = File::create(mount.path("checkpoint")).unwrap();
    let write = || (0..40).for_each(|_| checkpoint.write_all(&[1; 64 * KIB]).unwrap());
    assert_held_to(1e6, || site.nas().counters().bytes_written, write);
}

#[test]
fn a_lifted_limit_frees_the_readers_that_wait() {
    let site = site();
    let files = site.dataset("train", 2, 500 * KIB);
    let mount = mount_with(&site, "max-bandwidth = \"1kB/s\"");
    // The first read passes, and takes up the next eight minutes.
    mount.read(&files[0]);
    thread::scope(|scope| {
        let reader = scope.spawn(|| mount.read(&files[1]));
        eventually("the second file is opened", || site.nas().counters().opens >= 2);
        thread::sleep(Duration::from_millis(200));
        assert!(!reader.is_finished());
        fs::write(site.scratch("foreread.toml"), "").unwrap();
        eventually("the reader goes on", || reader.is_finished());
    });
}

#[test]
fn a_scan_does_not_flush_another_jobs_share_of_the_cache() {
    let site = site();
    let (small, large) = (site.dataset("small", 10, FILE_BYTES), site.dataset("large", 200, FILE_BYTES));
    let mount = mount_with(&site, "");
    read_all(&mount, &small);
    read_all(&mount, &large);
    assert!(mount.command("status", "").contains("large (200 files)"));
    succeed(foreread().args(["warm", "--check"]).arg(mount.path("small")));
}
