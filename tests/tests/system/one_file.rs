//! All handles and mappings of a file on one mount see one size and one content.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::thread;

use foreread_tests::{
    LARGE, MIB, Mapping, Mount, SMALL, Site, assert_same, both_ways, bytes, eventually, read_all, read_range,
    succeed,
};

/// Calls `test` with the name and contents of a small and a large file, each cached and not.
fn with_each_file(make: fn() -> Site, test: impl Fn(&Site, &Mount, &str, Vec<u8>)) {
    let files =
        [("cached small", SMALL), ("cached large", LARGE), ("cold small", SMALL), ("cold large", LARGE)];
    for site in both_ways(make) {
        let put = |&(name, size): &(&str, usize)| {
            site.put(name, &bytes(1, size));
            fs::hard_link(site.behind(name), site.behind(format!("{name} link"))).unwrap();
        };
        files.iter().for_each(put);
        let mount = site.mount_warm(&["--metadata-ttl", "1h"]);
        for (name, size) in files {
            println!("{name}");
            if name.starts_with("cold") {
                mount.command("evict", name);
                mount.command("evict", format!("{name} link"));
            }
            test(&site, &mount, name, bytes(1, size));
        }
    }
}

#[track_caller]
fn assert_shows(mut handle: &File, expected: &[u8], when: &str) {
    assert_same(&read_all(handle).unwrap(), expected, when);
    assert_eq!(handle.metadata().unwrap().len(), expected.len() as u64, "{when}");
    assert_eq!(handle.seek(SeekFrom::End(0)).unwrap(), expected.len() as u64, "{when}");
}

fn open_to_write(mount: &Mount, name: &str) -> File {
    File::options().read(true).write(true).open(mount.path(name)).unwrap()
}

#[test]
fn a_reader_follows_a_log_that_is_reopened_for_each_line() {
    with_each_file(Site::remote, |_, mount, name, mut expected| {
        let reader = File::open(mount.path(name)).unwrap();
        assert_shows(&reader, &expected, "at first");
        for _ in 0..3 {
            File::options().append(true).open(mount.path(name)).unwrap().write_all(b"1,0.5\n").unwrap();
            expected.extend(b"1,0.5\n");
            assert_shows(&reader, &expected, "after an append");
        }
    });
}

#[test]
fn a_reader_follows_a_log_that_another_machine_writes() {
    with_each_file(Site::remote, |site, mount, name, mut expected| {
        let reader = File::open(mount.path(name)).unwrap();
        assert_shows(&reader, &expected, "at first");
        for line in [b"one\n", b"two\n"] {
            File::options().append(true).open(site.behind(name)).unwrap().write_all(line).unwrap();
            expected.extend(line);
            eventually("the new end shows", || {
                mount.command("refresh", name);
                reader.metadata().unwrap().len() == expected.len() as u64
            });
            assert_shows(&reader, &expected, "after an append");
        }
    });
}

#[test]
fn readers_see_each_write_of_a_writer_that_joins_them() {
    with_each_file(Site::remote, |site, mount, name, mut expected| {
        let early = File::open(mount.path(name)).unwrap();
        assert_eq!(read_range(&early, 0, 100).unwrap(), expected[..100]);
        let writer = open_to_write(mount, name);
        let late = File::open(mount.path(name)).unwrap();
        for offset in [10, expected.len() / 2, expected.len() - 5000] {
            writer.write_all_at(&bytes(2, 5000), offset as u64).unwrap();
            expected[offset..][..5000].copy_from_slice(&bytes(2, 5000));
            [&early, &late, &writer]
                .iter()
                .for_each(|handle| assert_shows(handle, &expected, "after a write"));
        }
        drop(writer);
        for handle in [early, late, File::open(mount.path(name)).unwrap()] {
            assert_shows(&handle, &expected, "after the writer left");
        }
        assert_same(&fs::read(site.behind(name)).unwrap(), &expected, "the source");
    });
}

#[test]
fn a_mapping_sees_a_later_write() {
    with_each_file(Site::remote, |_, mount, name, mut expected| {
        let reader = File::open(mount.path(name)).unwrap();
        let mapping = Mapping::new(&reader, false).unwrap();
        assert_same(&mapping.read().unwrap(), &expected, "at first");
        open_to_write(mount, name).write_all_at(&bytes(2, 9000), 5000).unwrap();
        expected[5000..][..9000].copy_from_slice(&bytes(2, 9000));
        assert_same(&mapping.read().unwrap(), &expected, "after the write");
    });
}

#[test]
fn a_store_to_a_mapping_beside_a_reader_reaches_it_and_the_source() {
    with_each_file(Site::local, |site, mount, name, mut expected| {
        let reader = File::open(mount.path(name)).unwrap();
        assert_shows(&reader, &expected, "at first");
        let writer = open_to_write(mount, name);
        let mapping = Mapping::new(&writer, true).unwrap();
        mapping.write(5000, &bytes(2, 9000)).unwrap();
        expected[5000..][..9000].copy_from_slice(&bytes(2, 9000));
        assert_same(&fs::read(site.behind(name)).unwrap(), &expected, "the source after msync");
        assert_shows(&reader, &expected, "after msync");
    });
}

#[test]
fn a_reader_sees_its_file_cut_extended_and_rewritten() {
    with_each_file(Site::remote, |_, mount, name, mut expected| {
        let reader = File::open(mount.path(name)).unwrap();
        assert_shows(&reader, &expected, "at first");
        for size in [5000, MIB + 5000] {
            open_to_write(mount, name).set_len(size as u64).unwrap();
            expected.resize(size, 0);
            assert_shows(&reader, &expected, "after ftruncate");
        }
        fs::write(mount.path(name), b"short").unwrap();
        assert_shows(&reader, b"short", "after O_TRUNC");
    });
}

#[test]
fn a_reader_sees_its_file_cut_by_name() {
    with_each_file(Site::remote, |_, mount, name, expected| {
        let reader = File::open(mount.path(name)).unwrap();
        assert_shows(&reader, &expected, "at first");
        let path = std::ffi::CString::new(mount.path(name).as_os_str().as_encoded_bytes()).unwrap();
        // SAFETY: the call reads `path`, which outlives it.
        assert_eq!(unsafe { libc::truncate(path.as_ptr(), 5000) }, 0);
        assert_shows(&reader, &expected[..5000], "after truncate");
    });
}

#[test]
fn a_reader_sees_writes_through_another_name() {
    with_each_file(Site::remote, |_, mount, name, mut expected| {
        let reader = File::open(mount.path(name)).unwrap();
        assert_shows(&reader, &expected, "at first");
        let (link, renamed) = (format!("{name} link"), format!("{name} renamed"));
        fs::rename(mount.path(name), mount.path(&renamed)).unwrap();
        for (written, other) in [(&link, &renamed), (&renamed, &link)] {
            open_to_write(mount, written).write_all_at(written.as_bytes(), expected.len() as u64).unwrap();
            expected.extend(written.as_bytes());
            assert_shows(&reader, &expected, written);
            assert_eq!(fs::metadata(mount.path(other)).unwrap().len(), expected.len() as u64, "{other}");
            assert_same(&mount.read(other), &expected, other);
        }
    });
}

#[test]
fn a_reader_sees_writes_to_a_file_that_has_lost_its_names() {
    with_each_file(Site::remote, |_, mount, name, mut expected| {
        let reader = File::open(mount.path(name)).unwrap();
        let writer = open_to_write(mount, name);
        fs::remove_file(mount.path(name)).unwrap();
        fs::remove_file(mount.path(format!("{name} link"))).unwrap();
        writer.write_all_at(b"more", expected.len() as u64).unwrap();
        drop(writer);
        expected.extend(b"more");
        assert_shows(&reader, &expected, "after the write");
    });
}

#[test]
fn appends_from_many_processes_all_land_and_a_reader_sees_them() {
    const SCRIPT: &str = r#"for rank in 0 1 2 3 4 5; do
        (for step in $(seq 30); do echo "$rank $step" >> "$0"; done) &
    done; wait"#;
    for site in both_ways(Site::remote) {
        site.put("log", b"header\n");
        let mount = site.mount_warm(&[]);
        let reader = File::open(mount.path("log")).unwrap();
        succeed(Command::new("sh").args(["-c", SCRIPT]).arg(mount.path("log")));
        let log = fs::read_to_string(site.behind("log")).unwrap();
        for rank in 0..6 {
            let steps =
                log.lines().filter_map(|line| line.strip_prefix(&format!("{rank} "))?.parse::<u32>().ok());
            assert!(steps.eq(1..=30), "rank {rank} lost a line:\n{log}");
        }
        assert_shows(&reader, log.as_bytes(), "the reader");
    }
}

/// As `torch.distributed.FileStore` does: each rank opens the file anew to add a key, and to look for the others'.
#[test]
fn ranks_that_meet_in_a_file_lose_no_key() {
    const RANKS: usize = 6;
    const STEPS: usize = 25;
    for site in both_ways(Site::remote) {
        let mount = site.mount(&[]);
        let (path, key) = (mount.path("store"), |rank, step| format!("<{rank}/{step}>"));
        let add = |key: &str| {
            let mut options = File::options();
            let mut file = options.read(true).write(true).create(true).truncate(false).open(&path).unwrap();
            file.lock().unwrap();
            file.seek(SeekFrom::End(0)).unwrap();
            file.write_all(key.as_bytes()).unwrap();
            file.unlock().unwrap();
        };
        let keys = || {
            let file = File::open(&path).unwrap();
            file.lock_shared().unwrap();
            let keys = String::from_utf8(read_all(&file).unwrap()).unwrap();
            file.unlock().unwrap();
            keys
        };
        let meet = |rank| {
            for step in 0..STEPS {
                add(&key(rank, step));
                eventually("every rank's key is there", || {
                    let keys = keys();
                    (0..RANKS).all(|rank| keys.contains(&key(rank, step)))
                });
            }
        };
        thread::scope(|scope| (0..RANKS).for_each(|rank| drop(scope.spawn(move || meet(rank)))));
        assert_eq!(fs::read_to_string(site.behind("store")).unwrap().matches('>').count(), RANKS * STEPS);
    }
}

#[test]
fn writers_that_open_between_readers_and_by_other_names_agree_on_the_end() {
    with_each_file(Site::remote, |site, mount, name, mut expected| {
        let _early_reader = File::open(mount.path(name)).unwrap();
        let first = open_to_write(mount, name);
        let _late_reader = File::open(mount.path(name)).unwrap();
        let second = open_to_write(mount, name);
        let third = open_to_write(mount, &format!("{name} link"));
        for (key, mut writer) in [&first, &second, &third].repeat(2).into_iter().enumerate() {
            writer.lock().unwrap();
            assert_eq!(writer.seek(SeekFrom::End(0)).unwrap(), expected.len() as u64, "key {key}");
            writer.write_all(&[key as u8]).unwrap();
            writer.unlock().unwrap();
            expected.push(key as u8);
        }
        assert_same(&fs::read(site.behind(name)).unwrap(), &expected, "the source");
    });
}

#[test]
fn a_reader_sees_writes_after_a_touch_elsewhere() {
    with_each_file(Site::remote, |site, mount, name, mut expected| {
        let reader = File::open(mount.path(name)).unwrap();
        assert_shows(&reader, &expected, "at first");
        File::open(site.behind(name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        site.outwait(std::time::Duration::ZERO);
        File::options().write(true).open(mount.path(name)).unwrap().write_all(b"new").unwrap();
        expected[..3].copy_from_slice(b"new");
        assert_shows(&reader, &expected, "after the write");
    });
}
