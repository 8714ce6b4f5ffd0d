//! What another machine makes is found at once, whatever the TTL. Only a sample's absent companions cost no call.

use std::fs;
use std::io::Write;
use std::time::Duration;

use foreread_tests::{Behaviour, Mount, Site, errno, eventually, names};

const LONG_TTL: [&str; 2] = ["--metadata-ttl", "1h"];

fn assert_absent(mount: &Mount, name: &str) {
    assert_eq!(errno(fs::metadata(mount.path(name))), libc::ENOENT, "{name}");
}

fn assert_found(mount: &Mount, name: &str) {
    // A real NFS client remembers for a moment that a name was absent.
    if std::env::var_os("TEST_NFS_MOUNT").is_some() {
        eventually(&format!("{name} is found"), || mount.path(name).exists());
    }
    assert_eq!(mount.read(name), b"index");
}

#[test]
fn a_file_made_on_another_node_after_a_listing_is_found() {
    let site = Site::remote();
    site.dataset("data", 10, 100);
    let neighbour = site.neighbour();
    let (here, there) = (site.mount(&LONG_TTL), neighbour.mount(&LONG_TTL));
    assert_eq!(names(here.path("data")), names(there.path("data")));
    fs::write(there.path("data/index.npy"), b"index").unwrap();
    assert_found(&here, "data/index.npy");
    assert_eq!(names(here.path("data")).len(), 11, "a listing lacks a file that was just read");
}

#[test]
fn a_file_made_elsewhere_after_a_failed_lookup_is_found() {
    let site = Site::remote();
    site.dataset("data", 10, 100);
    let mount = site.mount(&LONG_TTL);
    // The later ones are made within one tick of the directory's last change.
    for name in ["data/first", "data/second", "data/third"] {
        assert_absent(&mount, name);
        site.put(name, b"index");
        assert_found(&mount, name);
    }
}

#[test]
fn directories_links_and_renamed_files_from_elsewhere_are_found() {
    let site = Site::remote();
    site.put("index.tmp", b"index");
    let mount = site.mount(&LONG_TTL);
    assert_eq!(names(mount.path("")), ["index.tmp"]);
    let made = ["run/step/index", "renamed", "hard link", "symlink"];
    made.iter().for_each(|name| assert_absent(&mount, name));
    site.put("run/step/index", b"index");
    fs::rename(site.behind("index.tmp"), site.behind("renamed")).unwrap();
    fs::hard_link(site.behind("renamed"), site.behind("hard link")).unwrap();
    std::os::unix::fs::symlink("renamed", site.behind("symlink")).unwrap();
    made.iter().for_each(|name| assert_found(&mount, name));
}

#[test]
fn a_change_through_the_mount_does_not_hide_one_made_elsewhere() {
    let site = Site::remote();
    let mount = site.mount(&LONG_TTL);
    fs::create_dir(mount.path("run")).unwrap();
    fs::write(mount.path("run/done"), b"").unwrap();
    fs::remove_file(mount.path("run/done")).unwrap();
    site.rest();
    assert!(names(mount.path("run")).is_empty());
    assert_absent(&mount, "run/theirs");
    site.put("run/theirs", b"index");
    site.put("run/done", b"index");
    fs::write(mount.path("run/ours"), b"").unwrap();
    assert_found(&mount, "run/theirs");
    assert_found(&mount, "run/done");
}

#[test]
fn a_file_made_within_one_tick_of_a_coarse_clock_is_found() {
    let site = Site::slow(Behaviour { whole_seconds: true, ..Behaviour::default() });
    fs::create_dir(site.behind("data")).unwrap();
    let mount = site.mount(&LONG_TTL);
    site.put("data/first", b"");
    assert_eq!(names(mount.path("data")), ["first"]);
    assert_absent(&mount, "data/second");
    site.put("data/second", b"index");
    assert_found(&mount, "data/second");
}

#[test]
fn only_probes_for_the_companions_of_planned_samples_are_answered_from_memory() {
    const FILES: u64 = 300;
    let site = Site::slow(Behaviour::default());
    for directory in ["planned", "unplanned"] {
        site.dataset(directory, FILES as usize, 100);
    }
    site.put("planned/000007.npy", b"index");
    site.outwait(Duration::from_millis(50));
    let mount = site.mount(&[]);
    mount.command("warm", "planned");
    let lookups = |name: fn(u64) -> String| {
        let before = site.nas().counters().lookups;
        (10..FILES).for_each(|i| assert_absent(&mount, &name(i)));
        site.nas().counters().lookups - before
    };
    eventually("companions cost few calls", || lookups(|i| format!("planned/{i:06}.npy")) < FILES / 10);
    assert_found(&mount, "planned/000007.npy");
    assert!(lookups(|i| format!("planned/rank{i}.npy")) >= FILES - 10);
    assert!(lookups(|i| format!("unplanned/{i:06}.npy")) >= FILES - 10);

    for name in ["planned/rank11.npy", "unplanned/000011.npy"] {
        site.put(name, b"index");
        assert_found(&mount, name);
    }
    fs::write(mount.path("planned/000012.npy"), b"index").unwrap();
    assert_found(&mount, "planned/000012.npy");
    site.put("planned/000013.npy", b"index");
    assert!(names(mount.path("planned")).contains(&"000013.npy".into()));
    assert_found(&mount, "planned/000013.npy");
}

#[test]
fn a_lock_file_or_directory_removed_elsewhere_can_be_made_again() {
    let site = Site::remote();
    let mount = site.mount(&LONG_TTL);
    for _ in 0..2 {
        fs::create_dir(mount.path("directory")).unwrap();
        for name in ["file", "directory/owner"] {
            fs::File::create_new(mount.path(name)).unwrap().write_all(b"1234").unwrap();
        }
        assert!(mount.path("directory").is_dir() && mount.path("file").is_file());
        fs::remove_dir_all(site.behind("directory")).unwrap();
        fs::remove_file(site.behind("file")).unwrap();
    }
}
