//! A file keeps its inode number, its copy and its pin, whatever it is called.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{DirEntryExt, MetadataExt, PermissionsExt};
use std::path::Path;

use foreread_tests::{Behaviour, LARGE, Mount, SMALL, Site, both_ways, bytes, foreread, succeed};

fn number(path: impl AsRef<Path>) -> u64 {
    fs::metadata(path).unwrap().ino()
}

/// Git checks this. Each round's file may get the source's inode number of the one before.
#[test]
fn a_link_has_the_number_of_its_file() {
    for site in [Site::local(), Site::remote()] {
        let mount = site.mount(&[]);
        for round in 0..10 {
            let [first, second] = ["tmp", "link"].map(|suffix| mount.path(format!("{round}.{suffix}")));
            fs::write(&first, b"a").unwrap();
            let before = number(&first);
            fs::hard_link(&first, &second).unwrap();
            assert_eq!([number(&first), number(&second)], [before; 2], "round {round}");
            assert_eq!(fs::metadata(&first).unwrap().nlink(), 2);
            fs::remove_file(&first).unwrap();
            let left = fs::metadata(&second).unwrap();
            assert_eq!((left.ino(), left.nlink()), (before, 1), "round {round}");
            fs::remove_file(&second).unwrap();
            site.outwait(std::time::Duration::ZERO);
        }
    }
}

#[test]
fn an_open_file_keeps_its_number_through_every_change_here() {
    for site in both_ways(Site::remote) {
        site.put("a/file", &bytes(1, SMALL));
        let mount = site.mount_warm(&[]);
        let handle = File::open(mount.path("a/file")).unwrap();
        let (file, directory) = (handle.metadata().unwrap().ino(), number(mount.path("a")));
        let check = |name: &str, after: &str| {
            let opened = File::open(mount.path(name)).unwrap().metadata().unwrap().ino();
            let numbers = [number(mount.path(name)), opened, handle.metadata().unwrap().ino()];
            assert_eq!(numbers, [file; 3], "after {after}");
        };
        fs::set_permissions(mount.path("a/file"), Permissions::from_mode(0o600)).unwrap();
        check("a/file", "chmod");
        fs::write(mount.path("a/file"), b"new").unwrap();
        check("a/file", "a write");
        fs::rename(mount.path("a/file"), mount.path("a/renamed")).unwrap();
        check("a/renamed", "rename");
        fs::rename(mount.path("a"), mount.path("b")).unwrap();
        check("b/renamed", "the rename of its directory");
        mount.await_restart(mount.kill_server());
        check("b/renamed", "a restart");
        assert_eq!(number(mount.path("b")), directory);
        fs::hard_link(mount.path("b/renamed"), mount.path("link")).unwrap();
        check("link", "link");
        fs::remove_file(mount.path("b/renamed")).unwrap();
        check("link", "the unlink of its first name");
    }
}

#[test]
fn listings_and_stat_agree_and_only_links_share_a_number() {
    let site = Site::remote();
    site.dataset("data", 20, 10);
    fs::hard_link(site.behind("data/000000.jpg"), site.behind("data/old link")).unwrap();
    let mount = site.mount(&[]);
    fs::hard_link(mount.path("data/000001.jpg"), mount.path("data/new link")).unwrap();
    let mut numbers = HashSet::new();
    for entry in fs::read_dir(mount.path("data")).unwrap().map(Result::unwrap) {
        let shown = fs::metadata(entry.path()).unwrap();
        assert!(entry.ino() == shown.ino() || shown.nlink() > 1, "{entry:?}");
        numbers.insert(shown.ino());
    }
    assert_eq!(numbers.len(), 20);
}

fn pinned_bytes(mount: &Mount) -> u64 {
    mount.status()["plan"]["pinned_bytes"].as_u64().unwrap()
}

/// Pins a tree, renames with `rename`, and mounts again. The tree must then be at `b/deep`.
fn pins_and_copies_follow(from: [&str; 2], rename: impl Fn(&Mount)) {
    let site = Site::slow(Behaviour::default());
    site.put(from[0], &bytes(1, SMALL));
    site.put(from[1], &bytes(2, LARGE));
    let mount = site.mount_warm(&[]);
    mount.command("pin", "");
    let pinned = pinned_bytes(&mount);
    assert!(pinned >= (SMALL + LARGE) as u64);
    rename(&mount);
    site.rest();
    mount.unmount();

    let fetched = site.nas().counters().bytes_read;
    let mount = site.mount(&[]);
    succeed(foreread().args(["warm", "--check"]).arg(site.mountpoint.join("b")));
    mount.check("b/deep/small", 1, SMALL);
    mount.check("b/deep/large", 2, LARGE);
    assert_eq!(site.nas().counters().bytes_read, fetched, "the copies were lost");
    assert_eq!(pinned_bytes(&mount), pinned);
    mount.command("unpin", "b");
    assert_eq!(pinned_bytes(&mount), 0);
}

#[test]
fn pins_and_copies_follow_a_renamed_directory_across_a_remount() {
    pins_and_copies_follow(["a/inner/small", "a/inner/large"], |mount| {
        fs::rename(mount.path("a/inner"), mount.path("a/deep")).unwrap();
        fs::rename(mount.path("a"), mount.path("b")).unwrap();
    });
}

#[test]
fn pins_and_copies_follow_renamed_files_across_a_remount() {
    pins_and_copies_follow(["small", "large"], |mount| {
        fs::create_dir_all(mount.path("b/deep")).unwrap();
        for name in ["small", "large"] {
            fs::rename(mount.path(name), mount.path("b/deep").join(name)).unwrap();
        }
    });
}
