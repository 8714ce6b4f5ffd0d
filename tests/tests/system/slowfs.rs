//! The slow file system does what the other tests and the demo rely on.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::thread;
use std::time::{Duration, Instant};

use foreread_tests::{Behaviour, MIB, Site, assert_same, bytes, errno, eventually, names};
use rustix::fs::{FlockOperation, SeekFrom};

#[test]
fn round_trips_and_bytes_take_their_time() {
    let round_trip = Duration::from_millis(20);
    let site =
        Site::slow(Behaviour { round_trip, bytes_per_second: Some(10 * MIB as u64), ..Behaviour::default() });
    site.put("file", &bytes(1, MIB));
    let start = Instant::now();
    assert_same(&fs::read(site.source.join("file")).unwrap(), &bytes(1, MIB), "file");
    assert!(start.elapsed() >= 3 * round_trip + Duration::from_millis(100));
    let counters = site.nas().counters();
    assert_eq!((counters.opens, counters.bytes_read), (1, MIB as u64));
}

#[test]
fn an_open_does_not_have_a_read_on_its_way_sent_twice() {
    let round_trip = Duration::from_millis(200);
    let site =
        Site::slow(Behaviour { round_trip, attribute_cache: 100 * round_trip, ..Behaviour::default() });
    site.put("file", &bytes(1, 4096));
    let (path, mut page) = (site.source.join("file"), [0; 4096]);
    let file = File::open(&path).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| File::open(&path).unwrap());
        thread::sleep(round_trip / 2);
        file.read_exact_at(&mut page, 0).unwrap();
    });
    assert_eq!(site.nas().counters().bytes_read, 4096);
}

#[test]
fn a_listing_costs_a_trip_for_each_200_entries() {
    let site = Site::slow(Behaviour { attribute_cache: Duration::from_secs(600), ..Behaviour::default() });
    site.dataset("", 900, 0);
    fs::metadata(&site.source).unwrap();
    let before = site.nas().counters().operations;
    assert_eq!(names(&site.source), names(&site.backing));
    assert_eq!(site.nas().counters().operations - before, 5);
}

#[test]
fn a_hang_holds_hundreds_of_requests_at_once() {
    let site = Site::slow(Behaviour { hang: true, ..Behaviour::default() });
    let files = site.dataset("", 200, 10);
    thread::scope(|scope| {
        for (i, name) in files.iter().enumerate() {
            let path = site.source.join(name);
            scope.spawn(move || assert_eq!(fs::read(path).unwrap(), bytes(i as u64, 10)));
        }
        let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            eventually("all are held", || site.nas().counters().held >= 200);
        }));
        site.nas().heal();
        held.unwrap();
    });
}

#[test]
fn faults_come_and_go() {
    let site = Site::slow(Behaviour::default());
    let path = site.source.join("file");
    let mut file = File::create(&path).unwrap();
    site.nas().set(|nas| nas.fail_writes = Some(libc::EDQUOT));
    assert_eq!(errno(file.write(b"x")), libc::EDQUOT);
    site.nas().set(|nas| nas.fail_all = Some(libc::EIO));
    assert_eq!(errno(fs::read(&path)), libc::EIO);
    site.nas().heal();
    file.write_all(b"x").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"x");
}

#[test]
fn snapshots_hide_and_case_is_ignored() {
    let site = Site::slow(Behaviour { hide_snapshots: true, ignore_case: true, ..Behaviour::default() });
    site.put(".snapshot/daily/file", b"old");
    site.put("File", b"new");
    assert_eq!(names(&site.source), ["File"]);
    assert_eq!(fs::read(site.source.join(".snapshot/daily/file")).unwrap(), b"old");
    assert_eq!(fs::read(site.source.join("fILE")).unwrap(), b"new");
}

fn site_that_keeps_attributes() -> Site {
    Site::slow(Behaviour { attribute_cache: Duration::from_secs(600), ..Behaviour::default() })
}

#[test]
fn an_open_shows_a_change_that_stat_does_not_and_costs_one_trip() {
    let site = site_that_keeps_attributes();
    let path = site.source.join("file");
    site.put("file", b"old");
    assert_eq!(fs::metadata(&path).unwrap().len(), 3);
    site.put("file", b"longer");
    assert_eq!(fs::metadata(&path).unwrap().len(), 3);
    let before = site.nas().counters().operations;
    assert_eq!(File::open(&path).unwrap().metadata().unwrap().len(), 6);
    assert_eq!(site.nas().counters().operations - before, 1);
}

#[test]
fn an_open_follows_a_name_whose_old_file_is_still_open_or_linked() {
    let site = site_that_keeps_attributes();
    let path = site.source.join("last");
    site.put("last", b"old");
    fs::hard_link(site.behind("last"), site.behind("link")).unwrap();
    let _held = [&path, &site.source.join("link")].map(|path| File::open(path).unwrap());
    site.put("next", b"newer");
    fs::rename(site.behind("next"), site.behind("last")).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"newer");
    assert_eq!(fs::read(site.source.join("link")).unwrap(), b"old");
    fs::remove_file(site.behind("last")).unwrap();
    assert_eq!(errno(File::open(&path)), libc::ENOENT);
}

#[test]
fn locks_fail_a_right_is_withdrawn_and_the_ctime_is_missing() {
    for error in [libc::ENOLCK, libc::ENOSYS] {
        let site = Site::slow(Behaviour { fail_locks: Some(error), no_ctime: true, ..Behaviour::default() });
        let path = site.source.join("file");
        let file = File::create(&path).unwrap();
        let exclusive = FlockOperation::NonBlockingLockExclusive;
        assert_eq!(rustix::fs::flock(&file, exclusive).unwrap_err().raw_os_error(), error);
        assert_eq!(rustix::fs::fcntl_lock(&file, exclusive).unwrap_err().raw_os_error(), error);
        file.set_modified(std::time::UNIX_EPOCH + Duration::from_secs(5)).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().ctime(), 5);
        site.nas().set(|nas| nas.denied = vec!["file".into()]);
        assert_eq!(errno(File::open(&path)), libc::EACCES);
    }
}

#[test]
fn the_server_copies_and_finds_holes() {
    let site = Site::slow(Behaviour::default());
    File::create(site.behind("sparse")).unwrap().write_all_at(b"end", MIB as u64).unwrap();
    let sparse = File::open(site.source.join("sparse")).unwrap();
    let data_start = |file: &File| rustix::fs::seek(file, SeekFrom::Data(0)).unwrap();
    assert_eq!(data_start(&sparse), data_start(&File::open(site.behind("sparse")).unwrap()));
    fs::copy(site.source.join("sparse"), site.source.join("copy")).unwrap();
    assert_eq!(fs::read(site.behind("copy")).unwrap()[MIB..], *b"end");
    let counters = site.nas().counters();
    assert_eq!((counters.bytes_copied, counters.reads, counters.bytes_written), (MIB as u64 + 3, 0, 0));
}
