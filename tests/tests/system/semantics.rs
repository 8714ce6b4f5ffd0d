//! docs/semantics.md is true: its examples run, and its limits are as stated.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use foreread_tests::{Behaviour, SMALL, Site, binary, both_ways, bytes, errno, read_all, succeed};
use rustix::fs::{SeekFrom, StatVfsMountFlags};

const PAGE: &str = include_str!("../../../docs/semantics.md");

fn slow() -> Site {
    Site::slow(Behaviour::default())
}

#[test]
fn the_examples_print_what_they_show() {
    let examples: Vec<_> = PAGE.split("```console\n").skip(1).filter_map(|s| s.split("```").next()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let mut script = String::from("exec 2>&1\nforeread() { \"$0\" \"$@\"; }\n");
        let mut expected = String::new();
        for line in example.split_inclusive('\n') {
            match line.strip_prefix("$ ") {
                Some(command) => script += command,
                None => expected += line,
            }
        }
        for site in both_ways(slow) {
            let _mount = site.mount(&[]);
            let mut shell = Command::new("sh");
            shell.args(["-c", &script]).arg(binary()).current_dir(site.scratch(""));
            assert_eq!(succeed(&mut shell), expected, "{example}");
        }
    }
}

#[test]
fn a_change_within_one_tick_of_a_coarse_clock_shows() {
    let site = Site::slow(Behaviour { whole_seconds: true, ..Behaviour::default() });
    let mount = site.mount(&["--metadata-ttl", "100ms"]);
    for version in 0..8 {
        site.put("file", &bytes(version, SMALL));
        site.outwait(Duration::from_millis(100));
        mount.check("file", version, SMALL);
    }
}

#[test]
fn a_reader_follows_a_writer_that_came_first() {
    for site in both_ways(slow) {
        let mount = site.mount(&[]);
        let mut log = File::create(mount.path("log")).unwrap();
        log.write_all(b"one ").unwrap();
        let tail = File::open(mount.path("log")).unwrap();
        assert_eq!(read_all(&tail).unwrap(), b"one ");
        log.write_all(b"two").unwrap();
        assert_eq!(read_all(&tail).unwrap(), b"one two");
    }
}

#[test]
fn a_file_overwritten_elsewhere_keeps_its_number_and_its_old_reader_the_old_size() {
    for site in both_ways(slow) {
        site.put("file", b"old");
        let mount = site.mount(&["--metadata-ttl", "100ms"]);
        let old = File::open(mount.path("file")).unwrap();
        site.put("file", b"newer");
        site.outwait(Duration::from_millis(100));
        let new = File::options().write(true).open(mount.path("file")).unwrap();
        let [before, after] = [&old, &new].map(|file| file.metadata().unwrap());
        assert_eq!((before.len(), after.len()), (3, 5));
        assert_eq!(before.ino(), after.ino());
    }
}

#[test]
fn a_lock_outlives_a_restart() {
    let site = slow();
    let mount = site.mount(&[]);
    let holder = File::create(mount.path("lock")).unwrap();
    holder.try_lock().unwrap();
    mount.await_restart(mount.kill_server());
    let other = File::open(mount.path("lock")).unwrap();
    assert!(other.try_lock().is_err());
    holder.unlock().unwrap();
    other.try_lock().unwrap();
}

#[test]
fn a_hit_leaves_the_access_time_alone() {
    let site = slow();
    site.put("file", b"bytes");
    let long_ago = UNIX_EPOCH + Duration::from_secs(86_400);
    let mount = site.mount(&["--metadata-ttl", "1h"]);
    assert_eq!(mount.read("file"), b"bytes");
    File::open(site.behind("file")).unwrap().set_times(fs::FileTimes::new().set_accessed(long_ago)).unwrap();
    assert_eq!(mount.read("file"), b"bytes");
    assert_eq!(fs::metadata(site.behind("file")).unwrap().accessed().unwrap(), long_ago);
}

#[test]
fn some_calls_are_not_offered() {
    let site = Site::local();
    File::create(site.behind("sparse")).unwrap().write_all_at(b"end", 1 << 20).unwrap();
    let mount = site.mount(&[]);
    let flags = rustix::fs::statvfs(mount.path("")).unwrap().f_flag;
    assert!(flags.contains(StatVfsMountFlags::NODEV | StatVfsMountFlags::NOSUID));
    let nameless = File::options().write(true).custom_flags(libc::O_TMPFILE).open(mount.path(""));
    assert_eq!(errno(nameless), libc::EOPNOTSUPP);
    let file = File::open(mount.path("sparse")).unwrap();
    assert_eq!(rustix::fs::seek(&file, SeekFrom::Hole(0)), Ok((1 << 20) + 3));
    assert_eq!(rustix::fs::ioctl_getflags(&file).err(), Some(rustix::io::Errno::NOTTY));
}
