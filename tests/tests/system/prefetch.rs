//! Reading ahead, end to end. The tests count hits, never time: a reader waits for the fetcher between
//! batches, as one with a slow accelerator would, so a busy machine changes nothing.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use foreread_predictor::order::Order;
use foreread_tests::{Behaviour, KIB, Mount, Random, Site, eventually, names};

const FILES: usize = 1280;
const SIZE: usize = 16 * KIB;
const BATCH: usize = 8;
const WORKERS: usize = 4;
/// A tenth of the dataset each.
const SMALL_CACHE: [&str; 4] = ["--cache-size", "2MiB", "--memory", "2MiB"];

fn site() -> (Site, Vec<PathBuf>) {
    let (round_trip, attribute_cache) = (Duration::from_millis(2), Duration::from_secs(3));
    let site = Site::slow(Behaviour { round_trip, attribute_cache, ..Behaviour::default() });
    let files = site.dataset("train", FILES, SIZE);
    (site, files)
}

/// Reads as a DataLoader's workers do, and returns the share of opens that found their fetch done or begun.
fn epoch(site: &Site, mount: &Mount, files: &[PathBuf], order: &[u32]) -> f64 {
    let foreseen = || mount.total("hits") + mount.total("late");
    let before = foreseen();
    let round = std::sync::Barrier::new(WORKERS);
    let worker = |first: usize| {
        let mut wrong = 0;
        for batch in order.chunks(BATCH).skip(first).step_by(WORKERS) {
            for &i in batch {
                let read = std::fs::read(mount.path(&files[i as usize]));
                wrong += usize::from(!read.is_ok_and(|read| read == foreread_tests::bytes(i.into(), SIZE)));
            }
            if round.wait().is_leader() {
                await_quiet(site);
            }
            round.wait();
        }
        assert_eq!(wrong, 0);
    };
    thread::scope(|scope| (0..WORKERS).for_each(|first| drop(scope.spawn(move || worker(first)))));
    (foreseen() - before) as f64 / order.len() as f64
}

fn await_quiet(site: &Site) {
    for _ in 0..50 {
        let before = site.nas().counters().operations;
        thread::sleep(Duration::from_millis(20));
        if site.nas().counters().operations == before {
            break;
        }
    }
}

fn shuffled(seed: u64) -> Vec<u32> {
    let mut order: Vec<_> = (0..FILES as u32).collect();
    Random(seed).shuffle(&mut order);
    order
}

fn torch(seed: u64) -> Vec<u32> {
    Order::torch(seed, 0).indices(FILES as u32)
}

#[track_caller]
fn assert_share(mount: &Mount, share: f64, at_least: f64) {
    assert!(share >= at_least, "{share:.2} of opens were foreseen: {:#}", mount.status());
}

#[test]
fn a_torch_shuffle_is_read_ahead_from_its_first_epoch() {
    let (site, files) = site();
    let mount = site.mount(&SMALL_CACHE);
    assert_eq!(names(mount.path("train")).len(), FILES);
    assert_share(&mount, epoch(&site, &mount, &files, &torch(0)), 0.6);
    assert_share(&mount, epoch(&site, &mount, &files, &torch(1)), 0.9);
    assert!(mount.status()["streams"][0]["sentence"].as_str().unwrap().contains("torch"));
    let fetched = site.nas().counters().bytes_read as f64 / (FILES * SIZE) as f64;
    assert!(fetched < 2.5, "two epochs fetched the dataset {fetched:.2} times");
}

#[test]
fn a_scan_is_read_ahead() {
    let (site, files) = site();
    let mount = site.mount(&SMALL_CACHE);
    assert_eq!(names(mount.path("train")).len(), FILES);
    let order: Vec<_> = (0..FILES as u32).collect();
    assert_share(&mount, epoch(&site, &mount, &files, &order), 0.8);
}

#[test]
fn an_unknown_order_that_repeats_is_read_ahead_and_remembered() {
    let (site, files) = site();
    let mount = site.mount(&SMALL_CACHE);
    assert_eq!(names(mount.path("train")).len(), FILES);
    epoch(&site, &mount, &files, &shuffled(5));
    assert_share(&mount, epoch(&site, &mount, &files, &shuffled(5)), 0.8);
    mount.unmount();
    let mount = site.mount(&SMALL_CACHE);
    assert_eq!(names(mount.path("train")).len(), FILES);
    assert_share(&mount, epoch(&site, &mount, &files, &shuffled(5)), 0.8);
}

#[test]
fn a_dataset_that_fits_is_warmed_and_nothing_beside_it() {
    let (site, files) = site();
    site.dataset("unrelated", 100, SIZE);
    let mount = site.mount(&[]);
    assert_eq!(names(mount.path("")).len(), 2);
    assert_eq!(names(mount.path("train")).len(), FILES);
    assert_share(&mount, epoch(&site, &mount, &files, &shuffled(5)), 0.7);
    eventually("the dataset is cached", || mount.status()["cached_files"] == FILES);
    assert_eq!(site.nas().counters().bytes_read, (FILES * SIZE) as u64);
}

#[test]
fn checks_against_the_source_run_ahead_of_the_reader() {
    let (site, files) = site();
    let mount = site.mount(&["--metadata-ttl", "5s"]);
    assert_eq!(names(mount.path("train")).len(), FILES);
    epoch(&site, &mount, &files, &torch(0));
    site.outwait(Duration::from_secs(5));
    assert_share(&mount, epoch(&site, &mount, &files, &torch(1)), 0.8);
    assert_eq!(site.nas().counters().bytes_read, (FILES * SIZE) as u64);
}

#[test]
fn readers_of_one_file_share_one_fetch() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(20), ..Behaviour::default() });
    for (name, size) in [("small", foreread_tests::SMALL), ("large", foreread_tests::LARGE)] {
        site.put(name, &foreread_tests::bytes(1, size));
        site.outwait(Duration::from_millis(50));
        let mount = site.mount(&[]);
        thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(|| mount.check(name, 1, size)))));
        // The NAS's own count is no guide here: an open between two of its reads makes slowfs drop the file's pages.
        assert_eq!(mount.total("source_bytes_read"), size as u64);
        mount.unmount();
    }
}

#[test]
fn an_idle_mount_leaves_the_source_alone() {
    let site = Site::slow(Behaviour::default());
    let files = site.dataset("train", 100, SIZE);
    let mount = site.mount(&["--metadata-ttl", "200ms"]);
    assert_eq!(names(mount.path("train")).len(), 100);
    mount.check_dataset(&files, SIZE);
    eventually("the source is left alone for many TTLs", || {
        let before = site.nas().counters().operations;
        thread::sleep(Duration::from_secs(2));
        site.nas().counters().operations == before
    });
}
