//! Limits, measured at the NAS.
//!
//! The rates are far below what a busy machine can serve. Load can only lower a rate, so a ceiling must hold
//! over the whole test, and a floor in the best of several windows.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use foreread_tests::{Behaviour, KIB, Mount, Random, Site, eventually};

const RATE: f64 = 1e6;
const FILE_BYTES: usize = 20 * KIB;
const WINDOW: Duration = Duration::from_secs(3);
const WINDOWS: usize = 6;
/// Enough to outlast every window.
const FILES: usize = 1500;
/// Too small to matter, so that what a job reads is what the NAS sent for it.
const SMALL_CACHE: [&str; 4] = ["--cache-size", "2MiB", "--memory", "2MiB"];

fn site(bytes_per_second: Option<u64>) -> Site {
    Site::slow(Behaviour { round_trip: Duration::from_millis(2), bytes_per_second, ..Behaviour::default() })
}

fn mount_with<'a>(site: &'a Site, config: &str) -> Mount<'a> {
    let path = site.scratch("foreread.toml");
    fs::write(&path, config).unwrap();
    site.mount(&[&SMALL_CACHE[..], &["--config", path.to_str().unwrap()]].concat())
}

/// Readers that take the next file as fast as they can.
struct Job {
    files: Vec<PathBuf>,
    readers: usize,
    next: AtomicUsize,
    bytes_read: AtomicU64,
}

impl Job {
    /// A scan, which is prefetched flat out.
    fn scanning(site: &Site, directory: &str) -> Job {
        let files = site.dataset(directory, FILES, FILE_BYTES);
        Job { files, readers: 1, next: 0.into(), bytes_read: 0.into() }
    }

    /// An order that cannot be predicted, so its reads are demand reads.
    fn unpredictable(site: &Site, directory: &str) -> Job {
        let mut job = Job { readers: 4, ..Job::scanning(site, directory) };
        Random(7).shuffle(&mut job.files);
        job
    }

    fn step(&self, mount: &Mount) {
        let file = &self.files[self.next.fetch_add(1, Relaxed) % FILES];
        self.bytes_read.fetch_add(mount.read(file).len() as u64, Relaxed);
    }
}

/// Repeats each step on a thread of its own while `measure` runs.
fn during(steps: &[&(dyn Fn() + Sync)], measure: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(stopped);
        for step in steps {
            scope.spawn(move || {
                while !stopped.load(Relaxed) {
                    step();
                }
            });
        }
        // The first burst, and the time to recognise an order, are not the steady rate.
        thread::sleep(Duration::from_secs(2));
        measure();
    });
}

fn while_reading(mount: &Mount, jobs: &[&Job], measure: impl FnOnce()) {
    let steps: Vec<_> =
        jobs.iter().flat_map(|job| (0..job.readers).map(move |_| move || job.step(mount))).collect();
    during(&steps.iter().map(|step| step as _).collect::<Vec<_>>(), measure);
}

/// Returns the rate over all the windows that it took for one to reach `floor`.
#[track_caller]
fn assert_reaches(what: &str, floor: f64, counter: impl Fn() -> u64) -> f64 {
    let sample = || (Instant::now(), counter());
    let rate =
        |from: (Instant, u64), to: (Instant, u64)| (to.1 - from.1) as f64 / (to.0 - from.0).as_secs_f64();
    let first = sample();
    let mut start = first;
    for _ in 0..WINDOWS {
        thread::sleep(WINDOW);
        let end = sample();
        println!("{what}: {:.0} a second", rate(start, end));
        if rate(start, end) >= floor {
            return rate(first, end);
        }
        start = end;
    }
    panic!("{what} never reached {floor} a second");
}

#[track_caller]
fn assert_within_a_tenth(what: &str, limit: f64, counter: impl Fn() -> u64) {
    let overall = assert_reaches(what, 0.9 * limit, counter);
    assert!(overall <= 1.1 * limit, "{what}: {overall} a second, with a limit of {limit}");
}

#[test]
fn a_bandwidth_limit_holds_is_named_and_reloads() {
    let site = site(None);
    let job = Job::scanning(&site, "train");
    let mount = mount_with(&site, "max-bandwidth = \"1MB/s\"");
    let bytes_read = || site.nas().counters().bytes_read;
    while_reading(&mount, &[&job], || {
        assert_within_a_tenth("bytes at 1 MB/s", RATE, bytes_read);
        eventually("status blames the limit", || mount.command("status", "").contains("a limit holds"));
        fs::write(site.scratch("foreread.toml"), "max-bandwidth = \"500kB/s\"").unwrap();
        eventually("the file is reloaded", || mount.log().contains("reloaded"));
        thread::sleep(WINDOW);
        assert_within_a_tenth("bytes at 500 kB/s", RATE / 2.0, bytes_read);
    });
}

#[test]
fn an_operations_limit_holds() {
    let site = site(None);
    let job = Job::unpredictable(&site, "train");
    let mount = mount_with(&site, "max-operations = 100");
    let opens_before = site.nas().counters().opens;
    while_reading(&mount, &[&job], || {
        assert_within_a_tenth("operations", 100.0, || mount.total("source_operations"));
    });
    assert!(site.nas().counters().opens - opens_before <= mount.total("source_operations"));
}

#[test]
fn a_rule_limits_its_own_directory_and_user_only() {
    let site = site(None);
    let (limited, free) = (Job::scanning(&site, "limited"), Job::scanning(&site, "free"));
    let user = rustix::process::geteuid().as_raw();
    let rules = format!(
        "[[limit]]\nuser = {user}\ndirectory = \"limited\"\nread = \"500kB/s\"\n\
         [[limit]]\nuser = {}\nread = \"1kB/s\"",
        user + 1
    );
    let mount = mount_with(&site, &rules);
    while_reading(&mount, &[&limited], || {
        assert_within_a_tenth("bytes under a rule", RATE / 2.0, || site.nas().counters().bytes_read);
    });
    while_reading(&mount, &[&limited, &free], || {
        assert_reaches("bytes beside a rule", RATE, || free.bytes_read.load(Relaxed));
    });
}

#[test]
fn a_write_limit_holds() {
    let site = site(None);
    let mount = mount_with(&site, "[[limit]]\nwrite = \"1MB/s\"");
    let checkpoint = File::create(mount.path("checkpoint")).unwrap();
    during(&[&|| (&checkpoint).write_all(&[1; 64 * KIB]).unwrap()], || {
        assert_within_a_tenth("bytes written", RATE, || site.nas().counters().bytes_written);
    });
}

fn assert_both_keep_their_share(site: &Site, config: &str) {
    let (prefetching, second) = (Job::scanning(site, "first"), Job::unpredictable(site, "second"));
    let mount = mount_with(site, config);
    let fair_share = RATE / 2.0;
    while_reading(&mount, &[&prefetching, &second], || {
        assert_reaches("the second job", 0.9 * fair_share, || second.bytes_read.load(Relaxed));
        assert_reaches("the prefetching job", 0.9 * fair_share, || prefetching.bytes_read.load(Relaxed));
    });
}

#[test]
fn under_a_limit_a_job_keeps_its_share_beside_one_that_prefetches() {
    assert_both_keep_their_share(&site(None), "max-bandwidth = \"1MB/s\"");
}

#[test]
fn on_a_full_link_a_job_keeps_its_share_beside_one_that_prefetches() {
    assert_both_keep_their_share(&site(Some(RATE as u64)), "");
}
