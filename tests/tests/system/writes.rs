//! Writes go through to the source, with its errors, and every later open sees them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use foreread_tests::{Behaviour, LARGE, Mapping, SMALL, Site, assert_same, both_ways, bytes, errno, names};

const FOR_EVER: &[&str] = &["--metadata-ttl", "indefinite"];

#[test]
fn write_close_read() {
    for site in both_ways(Site::remote) {
        let mount = site.mount(FOR_EVER);
        assert!(!mount.path("file").exists());
        for (version, size) in (0..).zip([SMALL, SMALL, LARGE, LARGE, 10, 10, 10, 0, SMALL]) {
            fs::write(mount.path("file"), bytes(version, size)).unwrap();
            assert_eq!(fs::metadata(mount.path("file")).unwrap().len(), size as u64);
            mount.check("file", version, size);
            mount.check("file", version, size);
            assert_same(&fs::read(site.behind("file")).unwrap(), &bytes(version, size), "the source");
        }
    }
}

#[test]
fn a_checkpoint_is_on_the_source_once_fsync_returns() {
    for site in both_ways(Site::remote) {
        let mount = site.mount(FOR_EVER);
        let mut checkpoint = File::create(mount.path("last.pt")).unwrap();
        checkpoint.write_all(&bytes(1, LARGE)).unwrap();
        checkpoint.sync_all().unwrap();
        assert_same(&fs::read(site.behind("last.pt")).unwrap(), &bytes(1, LARGE), "the source");
        File::open(mount.path("")).unwrap().sync_all().unwrap();
    }
}

#[test]
fn the_sources_errors_reach_the_writer() {
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        let mount = site.mount(FOR_EVER);
        for code in [libc::ENOSPC, libc::EDQUOT, libc::EIO] {
            let mut file = File::create(mount.path("file")).unwrap();
            file.write_all(b"kept").unwrap();
            site.nas().set(|nas| nas.fail_writes = Some(code));
            assert_eq!(errno(file.write_all(b"lost")), code);
            assert_eq!(errno(File::create(mount.path("new"))), code);
            assert_eq!(errno(fs::create_dir(mount.path("new"))), code);
            site.nas().set(|nas| nas.fail_syncs = Some(code));
            assert_eq!(errno(file.sync_all()), code);
            // SAFETY: the descriptor was the file's, which is gone.
            assert_eq!(unsafe { libc::close(file.into_raw_fd()) }, -1, "close hid the error");
            assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(code));
            site.nas().heal();
            assert_eq!(mount.read("file"), b"kept");
            assert_eq!(names(mount.path("")), ["file"]);
        }
    }
}

#[test]
fn appends_lose_nothing() {
    for site in both_ways(Site::remote) {
        site.put("log", b"");
        let mount = site.mount(FOR_EVER);
        assert_eq!(mount.read("log"), b"");
        thread::scope(|scope| {
            for letter in *b"abcd" {
                let mut log = File::options().append(true).open(mount.path("log")).unwrap();
                scope.spawn(move || (0..50).for_each(|_| log.write_all(&[letter; 10]).unwrap()));
            }
        });
        let log = mount.read("log");
        assert_eq!(log.len(), 2000);
        assert!(log.chunks(10).all(|line| line == [line[0]; 10]));
        assert_eq!(log, fs::read(site.behind("log")).unwrap());
    }
}

#[test]
fn an_append_does_not_overwrite_one_made_elsewhere() {
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        site.put("log", b"one ");
        let mount = site.mount(FOR_EVER);
        assert_eq!(mount.read("log"), b"one ");
        site.put("log", b"one two ");
        File::options().append(true).open(mount.path("log")).unwrap().write_all(b"three").unwrap();
        assert_eq!(fs::read(site.behind("log")).unwrap(), b"one two three");
        assert_eq!(mount.read("log"), b"one two three");
    }
}

#[test]
fn creating_a_name_that_appeared_elsewhere_respects_it() {
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        let mount = site.mount(FOR_EVER);
        assert!(names(mount.path("")).is_empty());
        site.put("lock", b"theirs");
        assert_eq!(errno(File::create_new(mount.path("lock"))), libc::EEXIST);
        assert_eq!(fs::read(site.behind("lock")).unwrap(), b"theirs");
        // `makedirs(exist_ok=True)` on two hosts at once: the loser checks that it is a directory.
        fs::create_dir(site.behind("run")).unwrap();
        assert_eq!(errno(fs::create_dir(mount.path("run"))), libc::EEXIST);
        assert!(mount.path("run").is_dir());
    }
}

#[test]
fn a_store_to_a_shared_mapping_reaches_the_source() {
    for site in both_ways(Site::local) {
        site.put("file", &bytes(1, LARGE));
        let mount = site.mount(FOR_EVER);
        mount.check("file", 1, LARGE);
        let file = File::options().read(true).write(true).open(mount.path("file")).unwrap();
        let mapping = Mapping::new(&file, true).unwrap();
        drop(file);
        mapping.write(5000, b"stored").unwrap();
        let mut expected = bytes(1, LARGE);
        expected[5000..5006].copy_from_slice(b"stored");
        assert_same(&fs::read(site.behind("file")).unwrap(), &expected, "the source");
        drop(mapping);
        assert_same(&mount.read("file"), &expected, "the mount");
    }
}

#[test]
fn hard_links_are_one_file() {
    for site in both_ways(Site::remote) {
        site.put("a/first", b"old");
        fs::hard_link(site.behind("a/first"), site.behind("second")).unwrap();
        let mount = site.mount(FOR_EVER);
        fs::hard_link(mount.path("second"), mount.path("third")).unwrap();
        let links = ["a/first", "second", "third"];
        links.iter().for_each(|name| assert_eq!(mount.read(name), b"old"));
        let identities =
            links.map(|name| fs::metadata(mount.path(name)).map(|m| (m.ino(), m.nlink())).unwrap());
        assert_eq!(identities, [(identities[0].0, 3); 3]);

        File::options().write(true).open(mount.path("second")).unwrap().write_all_at(b"newer", 0).unwrap();
        links.iter().for_each(|name| assert_eq!(mount.read(name), b"newer", "{name}"));
        fs::remove_file(mount.path("second")).unwrap();
        assert_eq!(mount.read("third"), b"newer");
    }
}

#[test]
fn a_name_that_the_kernel_holds_shows_at_once_what_is_written_under_another_link() {
    let site = Site::local();
    site.put("a", b"");
    fs::hard_link(site.behind("a"), site.behind("b")).unwrap();
    let mount = site.mount(&["--metadata-ttl", "60s"]);
    for length in 1..50 {
        fs::metadata(mount.path("a")).unwrap();
        let writer = File::options().read(true).write(true).open(mount.path("b")).unwrap();
        writer.write_all_at(b"x", length - 1).unwrap();
        assert_eq!(fs::metadata(mount.path("a")).unwrap().len(), length);
    }
}

#[test]
fn a_handle_shows_at_once_what_is_done_under_another_link() {
    type Change = fn(&Path) -> io::Result<()>;
    let changes: [Change; 3] = [
        |path| fs::write(path, b"longer"),
        |path| fs::set_permissions(path, fs::Permissions::from_mode(0o600)),
        |path| fs::remove_file(path),
    ];
    let shown = |metadata: fs::Metadata| (metadata.len(), metadata.mode(), metadata.nlink());
    for site in both_ways(Site::local) {
        let mount = site.mount(&[]);
        for (round, change) in changes.iter().cycle().take(30).enumerate() {
            let [first, second] = ["first", "second"].map(|name| format!("{name}{round}"));
            site.put(&first, b"old");
            fs::hard_link(site.behind(&first), site.behind(&second)).unwrap();
            // It is not open to the server, so the kernel may still have the attributes from the lookup.
            let held =
                File::options().read(true).custom_flags(libc::O_PATH).open(mount.path(&first)).unwrap();
            change(&mount.path(&second)).unwrap();
            assert_eq!(shown(held.metadata().unwrap()), shown(fs::metadata(site.behind(&first)).unwrap()));
        }
    }
}

#[test]
fn a_renamed_directory_takes_its_files_along() {
    for site in both_ways(Site::remote) {
        site.put("a/inner/cached", b"cached");
        site.put("a/inner/unseen", b"unseen");
        let mount = site.mount(FOR_EVER);
        assert_eq!(mount.read("a/inner/cached"), b"cached");
        let held = File::open(mount.path("a/inner")).unwrap();
        fs::rename(mount.path("a"), mount.path("b")).unwrap();
        fs::create_dir_all(mount.path("a/inner")).unwrap();
        fs::write(mount.path("a/inner/cached"), b"other!").unwrap();
        assert_eq!(mount.read("b/inner/cached"), b"cached");
        assert_eq!(mount.read("b/inner/unseen"), b"unseen");
        assert_eq!(mount.read("a/inner/cached"), b"other!");
        rustix::fs::mkdirat(&held, "made", rustix::fs::Mode::RWXU).unwrap();
        assert!(site.behind("b/inner/made").is_dir());
    }
}

#[test]
fn modes_times_and_sizes_are_set_on_the_source() {
    let site = Site::remote();
    site.put("file", &bytes(1, SMALL));
    let mount = site.mount(FOR_EVER);
    mount.check("file", 1, SMALL);
    let time = UNIX_EPOCH + Duration::new(1_234_567_890, 123_456_789);
    File::options().write(true).open(mount.path("file")).unwrap().set_len(77).unwrap();
    fs::set_permissions(mount.path("file"), fs::Permissions::from_mode(0o640)).unwrap();
    File::open(mount.path("file")).unwrap().set_modified(time).unwrap();
    for path in [site.behind("file"), mount.path("file")] {
        let metadata = fs::metadata(path).unwrap();
        assert_eq!(
            (metadata.len(), metadata.mode() & 0o7777, metadata.modified().unwrap()),
            (77, 0o640, time)
        );
    }
    mount.check("file", 1, 77);
}

#[test]
fn a_read_only_mount_changes_nothing() {
    let site = Site::remote();
    site.put("file", b"kept");
    let mount = site.mount(&["--read-only"]);
    assert_eq!(errno(fs::write(mount.path("file"), b"")), libc::EROFS);
    assert_eq!(errno(fs::remove_file(mount.path("file"))), libc::EROFS);
    assert_eq!(errno(fs::create_dir(mount.path("new"))), libc::EROFS);
    assert_eq!(mount.read("file"), b"kept");
}
