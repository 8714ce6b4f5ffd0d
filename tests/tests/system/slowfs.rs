//! The slow file system does what the other tests and the demo rely on.

use std::fs::{self, File};
use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use foreread_tests::{Behaviour, MIB, Site, assert_same, bytes, errno, eventually, names};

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
