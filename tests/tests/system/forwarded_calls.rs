//! Calls that a source may serve better than reads and writes would reach it.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::time::Duration;

use foreread_tests::{
    Behaviour, LARGE, MIB, Mapping, SMALL, Site, assert_same, both_ways, bytes, errno, names, read_all,
};
use rustix::fs::{AtFlags, CWD, SeekFrom, copy_file_range, linkat, seek};

fn slow() -> Site {
    Site::slow(Behaviour::default())
}

#[test]
fn a_copy_is_made_on_the_server_and_shows_to_a_reader_of_its_target() {
    for site in both_ways(slow) {
        site.put("from", &bytes(1, LARGE));
        site.put("old", &bytes(2, LARGE));
        site.outwait(Duration::from_millis(20));
        let mount = site.mount(&[]);
        mount.command("warm", "old");
        let (reader, before) = (File::open(mount.path("old")).unwrap(), site.nas().counters());
        let from = File::open(mount.path("from")).unwrap();
        let new = File::create(mount.path("new")).unwrap();
        let mut offset = 0;
        while copy_file_range(&from, Some(&mut offset), &new, None, 1 << 30).unwrap() > 0 {}
        let after = site.nas().counters();
        assert_eq!(after.bytes_copied, LARGE as u64);
        assert_eq!((after.bytes_read, after.bytes_written), (before.bytes_read, 0));
        assert_eq!(new.metadata().unwrap().len(), LARGE as u64);
        mount.check("new", 1, LARGE);

        let old = File::options().write(true).open(mount.path("old")).unwrap();
        assert_eq!(copy_file_range(&from, Some(&mut 0), &old, Some(&mut 5), SMALL), Ok(SMALL));
        let mut expected = bytes(2, LARGE);
        expected[5..5 + SMALL].copy_from_slice(&bytes(1, SMALL));
        assert_same(&read_all(&reader).unwrap(), &expected, "the reader");
        assert_same(&fs::read(site.behind("old")).unwrap(), &expected, "the source");
    }
}

#[test]
fn a_nameless_file_outlives_a_restart_and_can_be_given_a_name() {
    for site in both_ways(Site::local) {
        let mount = site.mount(&[]);
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_TMPFILE).mode(0o640);
        let [mut kept, mut dropped] = [0, 1].map(|_| options.open(mount.path("")).unwrap());
        kept.write_all(b"before ").unwrap();
        dropped.write_all(b"other").unwrap();
        assert!(names(mount.path("")).is_empty() && names(&site.backing).is_empty());
        mount.await_restart(mount.kill_server());
        kept.write_all(b"after").unwrap();
        assert_eq!(read_all(&dropped).unwrap(), b"other");

        let link = format!("/proc/self/fd/{}", kept.as_raw_fd());
        linkat(CWD, link, CWD, mount.path("named"), AtFlags::SYMLINK_FOLLOW).unwrap();
        drop((kept, dropped));
        assert_eq!(names(&site.backing), ["named"]);
        assert_eq!(mount.read("named"), b"before after");
        assert_eq!(fs::metadata(site.behind("named")).unwrap().mode() & 0o777, 0o640);
    }
}

#[test]
fn a_source_without_nameless_files_says_so() {
    let site = slow();
    let mount = site.mount(&[]);
    let refusal =
        |directory| errno(File::options().write(true).custom_flags(libc::O_TMPFILE).open(directory));
    assert_eq!([site.source.clone(), mount.path("")].map(refusal), [libc::EOPNOTSUPP; 2]);
}

#[test]
fn holes_are_where_the_source_has_them_even_in_a_cached_file() {
    const SIZE: u64 = 5 * MIB as u64;
    for site in both_ways(slow) {
        let sparse = File::create(site.behind("sparse")).unwrap();
        sparse.set_len(SIZE).unwrap();
        [0, 3 * MIB].iter().for_each(|&at| sparse.write_all_at(&bytes(1, SMALL), at as u64).unwrap());
        let layout = |file: &File| {
            let places = [0, MIB as u64, 3 * MIB as u64, 4 * MIB as u64, SIZE];
            places.map(|at| (seek(file, SeekFrom::Hole(at)), seek(file, SeekFrom::Data(at))))
        };
        assert!(layout(&sparse)[0].0.unwrap() < SIZE, "this disk has no holes");
        site.outwait(Duration::from_millis(30));
        let mount = site.mount(&[]);
        for _cold_then_warm in 0..2 {
            assert_eq!(layout(&File::open(mount.path("sparse")).unwrap()), layout(&sparse));
            mount.command("warm", "sparse");
        }
    }
}

/// SQLite's index and shared counters rely on it. Without passthrough, a store shows only after `msync` and a check.
#[test]
fn a_shared_mapping_that_is_passed_through_is_the_same_memory_as_one_on_the_source() {
    let site = Site::local();
    site.put("index", &[0; 32_768]);
    let mount = site.mount(&[]);
    let [mounted, bare] = [mount.path("index"), site.source.join("index")]
        .map(|path| Mapping::new(&File::options().read(true).write(true).open(path).unwrap(), true).unwrap());
    let is_passed_through = mount.status()["passthrough"] == true;
    for turn in 1..=20 {
        mounted.write(100, &[turn]).unwrap();
        assert_eq!(bare.read_range(100, 1).unwrap(), [turn]);
        if is_passed_through {
            bare.write(101, &[turn]).unwrap();
            assert_eq!(mounted.read_range(100, 2).unwrap(), [turn, turn]);
        }
    }
    assert_eq!(bare.read_range(101, 1).unwrap(), [if is_passed_through { 20 } else { 0 }]);
}
