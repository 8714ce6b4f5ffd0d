//! Limits, measured at the NAS.
//!
//! The rates are far below what a busy machine can serve. Load can only lower a rate, so a ceiling must hold
//! over the whole test, and a floor in the best of several windows.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use foreread_tests::{Behaviour, KIB, Mount, Random, Site, eventually, foreread, succeed};

const RATE: f64 = 1e6;
const FILE_BYTES: usize = 40 * KIB;
const WINDOW: Duration = Duration::from_secs(3);
const WINDOWS: usize = 15;
/// Enough to outlast every window.
const FILES: usize = 1200;
/// Too small to matter, so that what a job reads is what the NAS sent for it.
const SMALL_CACHE: [&str; 4] = ["--cache-size", "2MiB", "--memory", "2MiB"];

/// These tests take turns, so that none lowers another's rates.
fn site(bytes_per_second: Option<u64>) -> (MutexGuard<'static, ()>, Site) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let round_trip = Duration::from_millis(2);
    (turn, Site::slow(Behaviour { round_trip, bytes_per_second, ..Behaviour::default() }))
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
    fn of(site: &Site, directory: &str, count: usize, size: usize) -> Job {
        let files = site.dataset(directory, count, 0);
        let grow = |file| File::create(site.behind(file))?.set_len(size as u64);
        files.iter().try_for_each(grow).unwrap();
        Job { files, readers: 1, next: 0.into(), bytes_read: 0.into() }
    }

    /// A scan, which is prefetched flat out.
    fn scanning(site: &Site, directory: &str, size: usize) -> Job {
        Job::of(site, directory, FILES, size)
    }

    /// An order that cannot be predicted, so its reads are demand reads.
    fn unpredictable(site: &Site, directory: &str) -> Job {
        let mut job = Job { readers: 4, ..Job::scanning(site, directory, FILE_BYTES) };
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

/// Waits for a window in which each counter rises by `floor` a second. Returns their rates since the start.
#[track_caller]
fn assert_all_reach<const N: usize>(what: &str, floor: f64, counters: [impl Fn() -> u64; N]) -> [f64; N] {
    let sample = || (Instant::now(), counters.each_ref().map(|counter| counter()));
    let rates = |from: (Instant, [u64; N]), to: (Instant, [u64; N])| -> [f64; N] {
        std::array::from_fn(|i| (to.1[i] - from.1[i]) as f64 / (to.0 - from.0).as_secs_f64())
    };
    let first = sample();
    let mut start = first;
    for _ in 0..WINDOWS {
        thread::sleep(WINDOW);
        let end = sample();
        println!("{what}: {:.0?} a second", rates(start, end));
        if rates(start, end).iter().all(|&rate| rate >= floor) {
            return rates(first, end);
        }
        start = end;
    }
    panic!("{what} never reached {floor} a second");
}

#[track_caller]
fn assert_within_a_tenth(what: &str, limit: f64, counter: impl Fn() -> u64) {
    let [overall] = assert_all_reach(what, 0.9 * limit, [counter]);
    assert!(overall <= 1.1 * limit, "{what}: {overall} a second, with a limit of {limit}");
}

#[test]
fn a_bandwidth_limit_holds_is_named_and_reloads() {
    let (_alone, site) = site(None);
    let job = Job::scanning(&site, "train", FILE_BYTES);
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
    let (_alone, site) = site(None);
    let job = Job::unpredictable(&site, "train");
    let mount = mount_with(&site, "max-operations = 40");
    let opens_before = site.nas().counters().opens;
    while_reading(&mount, &[&job], || {
        assert_within_a_tenth("operations", 40.0, || mount.total("source_operations"));
    });
    assert!(site.nas().counters().opens - opens_before <= mount.total("source_operations"));
}

#[test]
fn a_rule_limits_its_own_directory_and_user_only() {
    let (_alone, site) = site(None);
    let (limited, free) =
        (Job::scanning(&site, "limited", FILE_BYTES), Job::scanning(&site, "free", FILE_BYTES));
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
        assert_all_reach("bytes beside a rule", 0.75 * RATE, [|| free.bytes_read.load(Relaxed)]);
    });
}

#[test]
fn a_write_limit_holds() {
    let (_alone, site) = site(None);
    let mount = mount_with(&site, "[[limit]]\nwrite = \"1MB/s\"");
    let checkpoint = File::create(mount.path("checkpoint")).unwrap();
    during(&[&|| (&checkpoint).write_all(&[1; 64 * KIB]).unwrap()], || {
        assert_within_a_tenth("bytes written", RATE, || site.nas().counters().bytes_written);
    });
}

/// The link or the limit carries [`RATE`], and each of two jobs wants all of it.
fn assert_both_keep_their_share(site: &Site, config: &str, second: &Job) {
    let prefetching = Job::scanning(site, "first", FILE_BYTES);
    let mount = mount_with(site, config);
    while_reading(&mount, &[&prefetching, second], || {
        let counters = [&prefetching, second].map(|job| move || job.bytes_read.load(Relaxed));
        assert_all_reach("the two jobs", 0.9 * RATE / 2.0, counters);
    });
}

#[test]
fn under_a_limit_a_job_keeps_its_share_beside_one_that_prefetches() {
    let (_alone, site) = site(None);
    assert_both_keep_their_share(&site, "max-bandwidth = \"1MB/s\"", &Job::unpredictable(&site, "second"));
}

#[test]
fn under_a_limit_shares_are_of_bytes_and_not_of_files() {
    let (_alone, site) = site(None);
    let small_files = Job::scanning(&site, "second", FILE_BYTES / 2);
    assert_both_keep_their_share(&site, "max-bandwidth = \"1MB/s\"", &small_files);
}

#[test]
fn on_a_full_link_a_job_keeps_its_share_beside_one_that_prefetches() {
    let (_alone, site) = site(Some(RATE as u64));
    assert_both_keep_their_share(&site, "", &Job::unpredictable(&site, "second"));
}

#[test]
fn a_lifted_limit_frees_the_readers_that_wait() {
    let (_alone, site) = site(None);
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
    let (_alone, site) = site(None);
    let (small, large) = (Job::of(&site, "small", 10, FILE_BYTES), Job::of(&site, "large", 200, FILE_BYTES));
    let mount = mount_with(&site, "");
    let read_all = |job: &Job| job.files.iter().for_each(|file| drop(mount.read(file)));
    read_all(&small);
    read_all(&large);
    assert!(mount.command("status", "").contains("large (200 files)"));
    succeed(foreread().args(["warm", "--check"]).arg(mount.path("small")));
}
