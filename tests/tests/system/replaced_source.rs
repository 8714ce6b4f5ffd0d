//! The source is unmounted, and mounted again at its path, under a running mount.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use foreread_slowfs::detach;
use foreread_tests::{Behaviour, Nas, SMALL, Site, bytes, eventually, unfinished};

const TTL: [&str; 2] = ["--metadata-ttl", "200ms"];

#[test]
fn reads_and_writes_go_to_the_nas_that_took_its_place() {
    let (site, other) = (Site::slow(Behaviour::default()), Site::local());
    site.put("run/config", b"old");
    other.put("run/config", b"new");
    let mount = site.mount(&TTL);
    assert_eq!(mount.read("run/config"), b"old");
    detach(&site.source);
    let _nas = Nas::mount(&other.backing, &site.source, Behaviour::default()).unwrap();

    eventually("the new NAS is read", || fs::read(mount.path("run/config")).is_ok_and(|read| read == b"new"));
    for name in ["checkpoint", "run/checkpoint"] {
        fs::write(mount.path(name), b"weights").unwrap();
        assert!(other.behind(name).exists() && !site.behind(name).exists(), "{name} went to the old NAS");
    }
}

#[test]
fn a_hung_nas_is_left_for_its_new_mount() {
    let site = Site::slow(Behaviour::default());
    let files = site.dataset("", 200, 100);
    site.put("cached", &bytes(1, SMALL));
    let mount = site.mount(&TTL);
    mount.check("cached", 1, SMALL);
    site.nas().set(|nas| nas.hang = true);
    detach(&site.source);
    let _nas = Nas::mount(&site.backing, &site.source, Behaviour::default()).unwrap();

    // A read that comes before the mount has noticed may hang with the old NAS, so each has a thread.
    let one_was_read = AtomicBool::new(false);
    thread::scope(|scope| {
        let try_files = || {
            for name in files.iter().take_while(|_| !one_was_read.load(Relaxed)) {
                scope.spawn(|| one_was_read.fetch_or(fs::read(mount.path(name.as_path())).is_ok(), Relaxed));
                thread::sleep(std::time::Duration::from_millis(200));
            }
            mount.check("cached", 1, SMALL);
        };
        assert_eq!(unfinished(&[("reads", &try_files)], || site.heal()), [""; 0]);
    });
}

#[test]
fn while_nothing_is_mounted_there_status_says_so_and_no_write_goes_astray() {
    let site = Site::slow(Behaviour::default());
    site.put("config", b"bytes");
    let mount = site.mount(&TTL);
    assert_eq!(mount.read("config"), b"bytes");
    detach(&site.source);
    eventually("status names the trouble", || !mount.problems().is_empty());
    let _may_fail = fs::write(mount.path("checkpoint"), b"weights");
    assert!(!site.source.join("checkpoint").exists(), "it went to the disk under the NAS's mount point");

    let _nas = Nas::mount(&site.backing, &site.source, Behaviour::default()).unwrap();
    eventually("writes work again", || fs::write(mount.path("checkpoint"), b"weights").is_ok());
    assert_eq!(fs::read(site.source.join("checkpoint")).unwrap(), b"weights");
    assert_eq!(mount.read("config"), b"bytes");
    eventually("the trouble is over", || mount.problems().is_empty());
}
