//! docs/semantics.md is true: its examples run, and its limits are as stated.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

use foreread_tests::{Behaviour, SMALL, Site, binary, both_ways, bytes, read_all, succeed};
use rustix::fs::StatVfsMountFlags;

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
    let mount = site.mount(&[]);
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
fn a_file_overwritten_elsewhere_keeps_its_number() {
    for site in both_ways(slow) {
        site.put("file", b"old");
        let mount = site.mount(&[]);
        let old = File::open(mount.path("file")).unwrap();
        let number = old.metadata().unwrap().ino();
        site.put("file", b"newer");
        let new = File::options().write(true).open(mount.path("file")).unwrap();
        for metadata in [&old, &new].map(|file| file.metadata().unwrap()) {
            assert_eq!((metadata.ino(), metadata.len()), (number, 5));
        }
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
fn devices_set_user_ids_and_ioctls_are_not_offered() {
    let site = Site::local();
    site.put("file", b"bytes");
    let mount = site.mount(&[]);
    let flags = rustix::fs::statvfs(mount.path("")).unwrap().f_flag;
    assert!(flags.contains(StatVfsMountFlags::NODEV | StatVfsMountFlags::NOSUID));
    let file = File::open(mount.path("file")).unwrap();
    assert_eq!(rustix::fs::ioctl_getflags(&file).err(), Some(rustix::io::Errno::NOTTY));
}
