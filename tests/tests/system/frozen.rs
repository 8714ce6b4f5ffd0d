//! A frozen dataset keeps its names, attributes and bytes, whatever becomes of the source.

mod command;
mod rights;
mod sharing;
mod writing;

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use foreread_tests::{
    Behaviour, LARGE, MIB, Mount, SMALL, Site, assert_same, both_ways, bytes, errno, eventually, foreread,
    names, read_all, read_range, succeed,
};

const NO_TTL: [&str; 2] = ["--metadata-ttl", "0s"];

/// Returns the view's path.
fn freeze(site: &Site) -> PathBuf {
    let view = site.scratch("view");
    site.outwait(Duration::ZERO);
    succeed(foreread().arg("freeze").arg(&site.source).arg("--output").arg(&view));
    view
}

fn mount_frozen<'a>(site: &'a Site, view: &Path, flags: &[&str]) -> Mount<'a> {
    site.mount(&[&["--frozen", view.to_str().unwrap()], flags].concat())
}

/// Every name below `root` in listing order, with its attributes and its target.
fn inventory(root: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for name in names(root) {
        let (path, stat) = (root.join(&name), fs::symlink_metadata(root.join(&name)).unwrap());
        let times = [stat.mtime(), stat.mtime_nsec(), stat.ctime(), stat.ctime_nsec()];
        let rest =
            (stat.size(), stat.mode(), stat.uid(), stat.gid(), stat.nlink(), fs::read_link(&path).ok());
        lines.push(format!("{name:?} {times:?} {rest:?}"));
        lines.extend(if stat.is_dir() { inventory(&path) } else { Vec::new() });
    }
    lines
}

fn overwrite_keeping_mtime(path: &Path, contents: &[u8]) {
    let file = File::options().write(true).open(path).unwrap();
    let mtime = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(contents, 0).and_then(|()| file.set_modified(mtime)).unwrap();
}

/// A way to lose the frozen version of a file of the given size, and its name.
type Fate = (&'static str, fn(&Path, usize));

const FATES: [Fate; 5] = [
    ("overwritten", |path, size| overwrite_keeping_mtime(path, &bytes(2, size))),
    ("grown", |path, size| fs::write(path, bytes(2, size + 1)).unwrap()),
    ("removed", |path, _| fs::remove_file(path).unwrap()),
    ("replaced", |path, _| fs::remove_file(path).and_then(|()| fs::create_dir(path)).unwrap()),
    ("orphaned", |path, _| fs::remove_dir_all(path.parent().unwrap()).unwrap()),
];

/// Makes a small and a large file for each fate. Returns their names and sizes, and what seals their fates.
fn doomed_files(site: &Site) -> (Vec<(String, usize)>, impl Fn()) {
    let each = |(fate, seal)| [SMALL, LARGE].map(|size| (format!("{fate}-{size}/file"), size, seal));
    let files: Vec<_> = FATES.into_iter().flat_map(each).collect();
    files.iter().for_each(|(name, size, _)| site.put(name, &bytes(1, *size)));
    let listed = files.iter().map(|(name, size, _)| (name.clone(), *size)).collect();
    (listed, move || {
        files.iter().for_each(|(name, size, seal)| seal(&site.behind(name), *size));
        site.outwait(Duration::ZERO);
    })
}

#[test]
fn every_node_sees_the_frozen_names_and_attributes_whatever_the_source_holds_now() {
    let site = Site::remote();
    let files = site.dataset("train/cats", 300, 10);
    site.put(OsStr::from_bytes(b"odd \xff\n/name"), b"odd");
    fs::create_dir(site.behind("empty")).unwrap();
    symlink("train/cats", site.behind("link")).unwrap();
    fs::hard_link(site.behind(&files[0]), site.behind("twin")).unwrap();
    let view = freeze(&site);
    let frozen = inventory(&site.source);

    site.put("train/cats/new.jpg", b"new");
    site.put(&files[1], b"longer than it was");
    fs::remove_file(site.behind(&files[2])).unwrap();
    fs::remove_dir(site.behind("empty")).unwrap();
    fs::remove_file(site.behind("link")).unwrap();
    let neighbour = site.neighbour();
    for (site, flags) in [(&site, &[][..]), (&neighbour, &NO_TTL)] {
        let mount = mount_frozen(site, &view, flags);
        assert_eq!(inventory(&mount.path("")), frozen);
        mount.command("refresh", "");
        assert_eq!(inventory(&mount.path("")), frozen);
        mount.check("link/000003.jpg", 3, 10);
        let [first, twin] = [&*files[0], "twin".as_ref()].map(|name| fs::metadata(mount.path(name)).unwrap());
        assert_eq!(first.ino(), twin.ino());
    }
}

#[test]
fn listing_and_stat_cost_the_source_nothing() {
    let site = Site::slow(Behaviour::default());
    for class in 0..20 {
        site.dataset(&format!("class{class}"), 50, 1);
        fs::set_permissions(site.behind(format!("class{class}")), Permissions::from_mode(0o750)).unwrap();
    }
    symlink("class0", site.behind("link")).unwrap();
    let view = freeze(&site);
    for flags in [&[][..], &NO_TTL, &["--max-files", "1000"]] {
        let mount = mount_frozen(&site, &view, flags);
        let before = site.nas().counters().operations;
        assert_eq!(fs::metadata(mount.path("class7/000007.jpg")).unwrap().len(), 1);
        assert_eq!(inventory(&mount.path("")).len(), 1021);
        succeed(std::process::Command::new("ls").arg("-lR").arg(mount.path("")));
        assert_eq!(site.nas().counters().operations - before, 0, "{flags:?}");
        mount.unmount();
    }
}

#[test]
fn a_lost_version_with_no_copy_fails_and_the_log_names_it() {
    let site = Site::remote();
    site.put("intact", b"intact");
    let (files, lose) = doomed_files(&site);
    let mount = mount_frozen(&site, &freeze(&site), &[]);
    lose();
    for (name, size) in files {
        assert_eq!(errno(File::open(mount.path(&name))), libc::ENODATA, "{name}");
        assert!(mount.log().contains(&name), "{name}");
        assert_eq!(fs::metadata(mount.path(&name)).unwrap().len(), size as u64);
    }
    assert_eq!(mount.read("intact"), b"intact");
    assert_eq!(mount.problems(), [""; 0], "the source itself is well");
}

#[test]
fn a_lost_version_is_served_from_its_copy_in_this_mount_and_the_next() {
    for site in both_ways(Site::remote) {
        let (files, lose) = doomed_files(&site);
        let view = freeze(&site);
        let mount = mount_frozen(&site, &view, &NO_TTL);
        mount.command("warm", "");
        lose();
        mount.command("refresh", "");
        files.iter().for_each(|(name, size)| mount.check(name, 1, *size));
        mount.unmount();
        let mount = mount_frozen(&site, &view, &[]);
        files.iter().for_each(|(name, size)| mount.check(name, 1, *size));
    }
}

#[test]
fn mounts_with_and_without_the_view_use_each_others_copies_of_the_same_version_only() {
    let site = Site::remote();
    ["kept", "changed", "gone"].iter().for_each(|name| site.put(name, &bytes(1, SMALL)));
    let view = freeze(&site);
    site.put("changed", &bytes(2, SMALL));
    site.mount_warm(&[]).unmount();
    fs::remove_file(site.behind("gone")).unwrap();

    let mount = mount_frozen(&site, &view, &[]);
    mount.check("gone", 1, SMALL);
    assert_eq!(errno(fs::read(mount.path("changed"))), libc::ENODATA);
    mount.command("evict", "kept");
    mount.command("warm", "kept");
    mount.unmount();

    let mount = site.mount(&[]);
    mount.check("kept", 1, SMALL);
    assert_eq!(mount.total("source_bytes_read"), 0);
}

#[test]
fn a_large_file_that_changes_under_its_reader_gives_none_of_its_new_bytes() {
    for cache_size in ["64MiB", "2MiB"] {
        let (site, size) = (Site::slow(Behaviour::default()), 8 * MIB);
        site.put("shard", &bytes(1, size));
        let mount = mount_frozen(&site, &freeze(&site), &["--cache-size", cache_size]);
        site.nas().set(|nas| nas.pause_reads_at = Some(2 * MIB as u64));
        let file = File::open(mount.path("shard")).unwrap();
        assert_same(&read_range(&file, 0, 4096).unwrap(), &bytes(1, size)[..4096], "the start");
        // Only the end differs, so what the reader has had so far proves nothing.
        overwrite_keeping_mtime(&site.behind("shard"), &[bytes(1, size - MIB), bytes(2, MIB)].concat());
        site.nas().heal();
        assert_eq!(errno(read_range(&file, size - 4096, 4096)), libc::ENODATA);
        assert_eq!(errno(read_all(&file)), libc::ENODATA);
        assert!(mount.log().contains("shard has changed"));
    }
}

#[test]
fn a_small_file_that_changes_between_its_open_and_its_read_is_not_served() {
    let site = Site::slow(Behaviour { attribute_cache: Duration::from_secs(60), ..Behaviour::default() });
    site.put("label", b"cat");
    site.rest();
    let mount = mount_frozen(&site, &freeze(&site), &[]);
    site.nas().set(|nas| nas.pause_reads_at = Some(0));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| fs::read(site.mountpoint.join("label")));
        eventually("the read is held", || site.nas().counters().held > 0);
        overwrite_keeping_mtime(&site.behind("label"), b"dog");
        site.nas().heal();
        // The source may have taken the bytes before it held its answer.
        match reader.join().unwrap() {
            Ok(read) => assert_eq!(read, b"cat"),
            failed => assert_eq!(errno(failed), libc::ENODATA),
        }
    });
    assert!(mount.log().contains("label has changed"));
}

#[test]
fn a_moved_ctime_or_a_swapped_directory_counts_as_a_change() {
    let site = Site::local();
    ["chmod", "ln", "a/0.txt", "b/0.txt"].iter().for_each(|name| site.put(name, &name.as_bytes()[..1]));
    let mount = mount_frozen(&site, &freeze(&site), &[]);
    fs::set_permissions(site.behind("chmod"), Permissions::from_mode(0o755)).unwrap();
    fs::hard_link(site.behind("ln"), site.behind("ln2")).unwrap();
    for (from, to) in [("a", "c"), ("b", "a"), ("c", "b")] {
        fs::rename(site.behind(from), site.behind(to)).unwrap();
    }
    for name in ["chmod", "ln", "a/0.txt", "b/0.txt"] {
        assert_eq!(errno(fs::read(mount.path(name))), libc::ENODATA, "{name}");
    }
}

#[test]
fn a_name_in_another_case_is_the_frozen_one_only_where_the_source_ignores_case() {
    let site = Site::slow(Behaviour { ignore_case: true, ..Behaviour::default() });
    ["Dir/kept.jpg", "Dir/Changed.jpg"].iter().for_each(|name| site.put(name, b"frozen"));
    let mount = mount_frozen(&site, &freeze(&site), &[]);
    site.put("Dir/Changed.jpg", b"changed");
    assert_eq!(mount.read("dir/KEPT.JPG"), b"frozen");
    assert_eq!(errno(fs::read(mount.path("dir/changed.jpg"))), libc::ENODATA);
    assert_eq!(errno(fs::write(mount.path("DIR/Kept.jpg"), b"new")), libc::EROFS);

    let site = Site::local();
    ["a", "A", "b"].iter().for_each(|name| site.put(name, name.as_bytes()));
    let mount = mount_frozen(&site, &freeze(&site), &[]);
    assert_eq!([mount.read("a"), mount.read("A")], [b"a", b"A"]);
    assert!(!mount.path("B").exists());
}

#[test]
fn a_view_made_on_the_server_holds_on_a_client() {
    let (site, mut server) = (Site::remote(), Site::local());
    let files = site.dataset("train", 5, SMALL);
    server.source = site.backing.clone();
    mount_frozen(&site, &freeze(&server), &[]).check_dataset(&files, SMALL);
}

#[test]
fn a_restarted_server_keeps_the_view_and_open_copies_though_the_file_was_replaced() {
    for site in both_ways(Site::remote) {
        site.put("gone", &bytes(1, LARGE));
        site.put("unseen/old", b"old");
        let view = freeze(&site);
        let mount = mount_frozen(&site, &view, &[]);
        mount.command("warm", "gone");
        mount.unmount();
        let mount = mount_frozen(&site, &view, &[]);
        let file = File::open(mount.path("gone")).unwrap();
        fs::remove_file(site.behind("gone")).unwrap();
        site.put("unseen/new", b"new");
        fs::write(&view, b"").unwrap();
        freeze(&site);
        mount.await_restart(mount.kill_server());
        assert_eq!(names(mount.path("unseen")), ["old"]);
        assert_same(&read_all(&file).unwrap(), &bytes(1, LARGE), "the open file");
    }
}

#[test]
fn a_scan_is_prefetched_past_files_that_have_gone() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    let files = site.dataset("train", 300, 1000);
    let view = freeze(&site);
    files.iter().skip(5).step_by(10).for_each(|name| fs::remove_file(site.behind(name)).unwrap());
    let mount = mount_frozen(&site, &view, &[]);
    assert_eq!(names(mount.path("train")).len(), 300);
    for (seed, name) in files.iter().enumerate() {
        match seed % 10 {
            5 => assert_eq!(errno(fs::read(mount.path(name))), libc::ENODATA),
            _ => mount.check(name, seed as u64, 1000),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(mount.total("hits") + mount.total("late") > 150, "{}", mount.status());
}
