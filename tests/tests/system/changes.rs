//! A change made behind the mount shows at the next open, or after a TTL that the user has set.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::thread;
use std::time::Duration;

use foreread_tests::{
    Behaviour, DIRECTORY_NAME, LARGE, MIB, SMALL, Site, assert_same, both_ways, bytes, errno, eventually,
    names, read_all,
};

const TTL: Duration = Duration::from_millis(500);
const WITH_TTL: &[&str] = &["--metadata-ttl", "500ms"];

/// The default settings and a TTL, each with how long a change may stay hidden.
const SETTINGS: [(&[&str], Duration); 2] = [(&[], Duration::ZERO), (WITH_TTL, TTL)];

/// Caches a small and a large file, lets `change` act on each, and expects what the source then holds.
fn shows(change: impl Fn(&Site, &str, usize)) {
    for (flags, delay) in SETTINGS {
        for site in both_ways(Site::remote) {
            let files = [("small", SMALL), ("large", LARGE)];
            files.iter().for_each(|(name, size)| site.put(name, &bytes(1, *size)));
            site.outwait(Duration::ZERO);
            let mount = site.mount(flags);
            assert_eq!(names(mount.path("")).len(), 2);
            files.iter().for_each(|(name, size)| mount.check(name, 1, *size));
            eventually("both are cached", || mount.status()["cached_files"] == 2);
            let _open_meanwhile = files.map(|(name, _)| File::open(mount.path(name)).unwrap());
            files.iter().for_each(|(name, size)| change(&site, name, *size));
            site.outwait(delay);
            for (name, _) in files {
                let expected = fs::read(site.behind(name)).unwrap();
                assert_same(&mount.read(name), &expected, name);
                assert_eq!(fs::metadata(mount.path(name)).unwrap().len(), expected.len() as u64);
            }
        }
    }
}

fn overwrite(site: &Site, name: &str, contents: &[u8]) {
    File::options().write(true).open(site.behind(name)).unwrap().write_all_at(contents, 0).unwrap();
}

#[test]
fn overwritten_with_the_same_size() {
    shows(|site, name, size| overwrite(site, name, &bytes(2, size)));
}

fn overwrite_and_put_the_mtime_back(site: &Site, name: &str, size: usize) {
    let mtime = fs::metadata(site.behind(name)).unwrap().modified().unwrap();
    overwrite(site, name, &bytes(2, size));
    File::open(site.behind(name)).unwrap().set_modified(mtime).unwrap();
}

#[test]
fn overwritten_with_its_mtime_put_back() {
    shows(overwrite_and_put_the_mtime_back);
}

#[test]
fn grown() {
    shows(|site, name, size| overwrite(site, name, &bytes(2, size + MIB)));
}

#[test]
fn shrunk() {
    shows(|site, name, size| site.put(name, &bytes(2, size / 5)));
}

#[test]
fn replaced_by_a_rename_with_the_same_size_and_mtime() {
    shows(|site, name, size| {
        let mtime = fs::metadata(site.behind(name)).unwrap().modified().unwrap();
        site.put("new", &bytes(2, size));
        File::open(site.behind("new")).unwrap().set_modified(mtime).unwrap();
        fs::rename(site.behind("new"), site.behind(name)).unwrap();
    });
}

#[test]
fn names_come_go_and_change_their_kind() {
    for (flags, delay) in SETTINGS {
        let site = Site::remote();
        for name in ["deleted", "becomes-directory", "becomes-file/inner", "moved/inner", "chmod"] {
            site.put(name, b"old");
        }
        symlink("deleted", site.behind("link")).unwrap();
        let mount = site.mount(flags);
        assert_eq!(names(mount.path("")).len(), 6);
        for name in ["deleted", "becomes-directory", "becomes-file/inner", "moved/inner", "chmod", "link"] {
            assert_eq!(mount.read(name), b"old");
        }
        assert_eq!(errno(fs::metadata(mount.path("created"))), libc::ENOENT);

        for name in ["deleted", "becomes-directory", "link"] {
            fs::remove_file(site.behind(name)).unwrap();
        }
        fs::remove_dir_all(site.behind("becomes-file")).unwrap();
        for name in ["created", "becomes-directory/inner", "becomes-file"] {
            site.put(name, b"new");
        }
        symlink("created", site.behind("link")).unwrap();
        fs::rename(site.behind("moved"), site.behind("arrived")).unwrap();
        fs::set_permissions(site.behind("chmod"), fs::Permissions::from_mode(0o600)).unwrap();
        site.outwait(delay.max(DIRECTORY_NAME));

        for name in ["created", "becomes-directory/inner", "becomes-file", "link"] {
            assert_eq!(mount.read(name), b"new", "{name}");
        }
        for name in ["deleted", "moved/inner"] {
            assert_eq!(errno(File::open(mount.path(name))), libc::ENOENT, "{name}");
        }
        assert_eq!(mount.read("arrived/inner"), b"old");
        assert_eq!(fs::metadata(mount.path("chmod")).unwrap().mode() & 0o777, 0o600);
        assert_eq!(names(mount.path("")), names(&site.source));
    }
}

#[test]
fn steady_use_does_not_stretch_the_ttl() {
    for site in both_ways(Site::remote) {
        site.put("directory/file", b"old");
        let mount = site.mount(WITH_TTL);
        let look = || (mount.read("directory/file"), names(mount.path("directory")).len());
        assert_eq!(look(), (b"old".to_vec(), 1));
        overwrite(&site, "directory/file", b"new");
        site.put("directory/other", b"");
        thread::scope(|scope| {
            let ttl = scope.spawn(|| site.outwait(TTL));
            while !ttl.is_finished() {
                look();
                thread::sleep(Duration::from_millis(20));
            }
        });
        assert_eq!(look(), (b"new".to_vec(), 2));
    }
}

#[test]
fn a_zero_ttl_shows_changes_at_once() {
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        let mount = site.mount(&["--metadata-ttl", "0s"]);
        for version in 0..5 {
            site.put("file", &bytes(version, SMALL + version as usize));
            mount.check("file", version, SMALL + version as usize);
        }
    }
}

#[test]
fn a_local_source_shows_changes_before_the_ttl() {
    for site in both_ways(Site::local) {
        site.put("directory/file", b"old");
        let mount = site.mount(&["--metadata-ttl", "1h"]);
        assert_eq!(names(mount.path("directory")), ["file"]);
        assert_eq!(mount.read("directory/file"), b"old");
        assert!(!mount.path("directory/created").exists());
        site.put("directory/file", b"newer");
        site.put("directory/created", b"");
        eventually("the new bytes show", || {
            fs::read(mount.path("directory/file")).is_ok_and(|read| read == b"newer")
        });
        eventually("the new name shows", || mount.path("directory/created").exists());
    }
}

/// The source's client keeps the old size, so it cuts short the read that is under way.
#[test]
fn a_small_file_that_grows_between_its_open_and_its_read_is_not_kept_cut_short() {
    let attribute_cache = Duration::from_secs(60);
    let site = Site::slow(Behaviour { attribute_cache, pause_reads_at: Some(0), ..Behaviour::default() });
    site.put("file", &bytes(1, 100_000));
    site.outwait(Duration::ZERO);
    let mount = site.mount(&[]);
    let path = mount.path("file");
    let reader = thread::spawn(|| fs::read(path));
    eventually("the fetch has begun", || site.nas().counters().held > 0);
    overwrite(&site, "file", &bytes(2, 120_000));
    site.heal();
    let read = reader.join().unwrap().unwrap();
    assert!(read.len() >= 100_000 && bytes(2, 120_000).starts_with(&read), "{} wrong bytes", read.len());
    mount.check("file", 2, 120_000);
    mount.unmount();
    site.mount(&[]).check("file", 2, 120_000);
}

#[test]
fn a_file_overwritten_in_mid_fetch_is_not_kept_mixed() {
    for (size, pause) in [(900_000, 400_000), (LARGE, 400_000), (LARGE, 2 * MIB as u64)] {
        for site in
            both_ways(|| Site::slow(Behaviour { pause_reads_at: Some(pause), ..Behaviour::default() }))
        {
            site.put("file", &bytes(1, size));
            site.outwait(Duration::from_millis(20));
            let mount = site.mount(&[]);
            let path = mount.path("file");
            let reader = thread::spawn(|| fs::read(path));
            eventually("the fetch is half done", || {
                let counters = site.nas().counters();
                counters.held > 0 && counters.bytes_read > 0
            });
            let (old, new) = (bytes(1, size), bytes(2, size));
            overwrite(&site, "file", &new);
            site.nas().heal();
            let read = reader.join().unwrap().unwrap();
            assert_eq!(read.len(), size);
            assert!((0..size).all(|at| read[at] == old[at] || read[at] == new[at]), "bytes of no version");
            mount.check("file", 2, size);
            mount.unmount();
            // Each copy that is left was made of one version.
            for (path, _) in site.objects() {
                let copy = fs::read(&path).unwrap();
                let is_part_of = |version: &[u8]| copy.iter().zip(version).all(|(a, b)| *a == 0 || a == b);
                assert!(is_part_of(&old) || is_part_of(&new), "{path:?} is mixed");
            }
            site.mount(&[]).check("file", 2, size);
        }
    }
}

#[test]
fn a_chmod_through_the_mount_does_not_hide_a_later_change() {
    for site in both_ways(Site::remote) {
        site.put("file", &bytes(1, LARGE));
        site.outwait(Duration::from_millis(20));
        let mount = site.mount(&[]);
        let handle = File::open(mount.path("file")).unwrap();
        assert_same(&read_all(&handle).unwrap(), &bytes(1, LARGE), "before the change");
        fs::set_permissions(mount.path("file"), fs::Permissions::from_mode(0o600)).unwrap();
        site.outwait(Duration::ZERO);
        overwrite_and_put_the_mtime_back(&site, "file", LARGE);
        // The source's own client notices such a change only at an open.
        File::open(site.source.join("file")).unwrap();
        handle.metadata().unwrap();
        assert_same(&read_all(&handle).unwrap(), &bytes(2, LARGE), "the same handle");
        mount.check("file", 2, LARGE);
    }
}

#[test]
fn an_unchanged_file_is_not_fetched_again_after_the_ttl() {
    let site = Site::slow(Behaviour::default());
    site.put("small", &bytes(1, SMALL));
    site.put("large", &bytes(2, LARGE));
    let mount = site.mount(WITH_TTL);
    mount.command("warm", "");
    let fetched = site.nas().counters().bytes_read;
    site.outwait(TTL);
    mount.check("small", 1, SMALL);
    mount.check("large", 2, LARGE);
    assert_eq!(site.nas().counters().bytes_read, fetched);
}
