//! Changes made behind the mount show after the TTL, and versions are never mixed.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::thread;
use std::time::Duration;

use foreread_tests::{
    Behaviour, LARGE, MIB, Mapping, SMALL, Site, assert_same, both_ways, bytes, errno, eventually, names,
    read_all,
};

const TTL: Duration = Duration::from_millis(500);
const WITH_TTL: &[&str] = &["--metadata-ttl", "500ms"];

/// Caches a small and a large file, lets `change` act on each, and expects what the source then holds.
fn shows_after_the_ttl(change: impl Fn(&Site, &str, usize)) {
    for site in both_ways(Site::remote) {
        let files = [("small", SMALL), ("large", LARGE)];
        files.iter().for_each(|(name, size)| site.put(name, &bytes(1, *size)));
        let mount = site.mount(WITH_TTL);
        assert_eq!(names(mount.path("")).len(), 2);
        let mut old_handles = Vec::new();
        for (name, size) in files {
            mount.check(name, 1, size);
            old_handles.push(File::open(mount.path(name)).unwrap());
            change(&site, name, size);
        }
        site.outwait(TTL);
        for (name, _) in files {
            let expected = fs::read(site.behind(name)).unwrap();
            assert_same(&mount.read(name), &expected, name);
            assert_eq!(fs::metadata(mount.path(name)).unwrap().len(), expected.len() as u64);
        }
        for (handle, (name, size)) in old_handles.iter().zip(files) {
            match read_all(handle) {
                Ok(read) => assert_same(&read, &bytes(1, size), name),
                Err(error) => assert_eq!(error.raw_os_error(), Some(libc::ESTALE)),
            }
        }
    }
}

fn overwrite(site: &Site, name: &str, contents: &[u8]) {
    File::options().write(true).open(site.behind(name)).unwrap().write_all_at(contents, 0).unwrap();
}

#[test]
fn overwritten_with_the_same_size() {
    shows_after_the_ttl(|site, name, size| overwrite(site, name, &bytes(2, size)));
}

fn overwrite_and_put_the_mtime_back(site: &Site, name: &str, size: usize) {
    let mtime = fs::metadata(site.behind(name)).unwrap().modified().unwrap();
    overwrite(site, name, &bytes(2, size));
    File::open(site.behind(name)).unwrap().set_modified(mtime).unwrap();
}

#[test]
fn overwritten_with_its_mtime_put_back() {
    shows_after_the_ttl(overwrite_and_put_the_mtime_back);
}

#[test]
fn grown() {
    shows_after_the_ttl(|site, name, size| overwrite(site, name, &bytes(2, size + MIB)));
}

#[test]
fn shrunk() {
    shows_after_the_ttl(|site, name, size| site.put(name, &bytes(2, size / 5)));
}

#[test]
fn replaced_by_a_rename_with_the_same_size_and_mtime() {
    shows_after_the_ttl(|site, name, size| {
        let mtime = fs::metadata(site.behind(name)).unwrap().modified().unwrap();
        site.put("new", &bytes(2, size));
        File::open(site.behind("new")).unwrap().set_modified(mtime).unwrap();
        fs::rename(site.behind("new"), site.behind(name)).unwrap();
    });
}

#[test]
fn names_come_go_and_change_their_kind() {
    for site in both_ways(Site::remote) {
        for name in ["deleted", "becomes-directory", "becomes-file/inner", "moved/inner", "chmod"] {
            site.put(name, b"old");
        }
        symlink("deleted", site.behind("link")).unwrap();
        let mount = site.mount(WITH_TTL);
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
        site.outwait(TTL);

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

#[test]
fn a_small_file_that_grows_while_its_fetch_waits_for_a_limit_is_not_cut() {
    let site = Site::slow(Behaviour { attribute_cache: Duration::from_secs(60), ..Behaviour::default() });
    site.put("first", &bytes(0, 100_000));
    site.put("file", &bytes(1, 100_000));
    let mount = site.mount(&["--max-bandwidth", "50KB/s"]);
    mount.check("first", 0, 100_000);
    let (path, opens) = (mount.path("file"), site.nas().counters().opens);
    let reader = thread::spawn(|| fs::read(path));
    eventually("the fetch has begun", || site.nas().counters().opens > opens);
    overwrite(&site, "file", &bytes(2, 120_000));
    let read = reader.join().unwrap().unwrap();
    assert!(
        read == bytes(1, 100_000) || read == bytes(2, 120_000),
        "{} bytes of neither version",
        read.len()
    );
}

#[test]
fn a_file_overwritten_in_mid_fetch_is_not_mixed() {
    for (size, pause) in [(900_000, 400_000), (LARGE, 400_000), (LARGE, 2 * MIB as u64)] {
        for site in
            both_ways(|| Site::slow(Behaviour { pause_reads_at: Some(pause), ..Behaviour::default() }))
        {
            site.put("file", &bytes(1, size));
            let mount = site.mount(WITH_TTL);
            let path = mount.path("file");
            let reader = thread::spawn(|| fs::read(path));
            eventually("the fetch is half done", || {
                let counters = site.nas().counters();
                counters.held > 0 && counters.bytes_read > 0
            });
            overwrite(&site, "file", &bytes(2, size));
            site.nas().heal();
            match reader.join().unwrap() {
                Ok(read) => assert!(read == bytes(1, size) || read == bytes(2, size), "versions are mixed"),
                Err(error) => assert_eq!(error.raw_os_error(), Some(libc::ESTALE)),
            }
            site.outwait(TTL);
            mount.check("file", 2, size);
        }
    }
}

#[test]
fn a_chmod_through_the_mount_does_not_blind_a_handle_to_later_changes() {
    const SIZE: usize = 24 * MIB;
    let site = Site::remote();
    site.put("file", &bytes(1, SIZE));
    let mount = site.mount(&["--cache-size", "4MiB", "--memory", "4MiB"]);
    let (handle, mut page) = (File::open(mount.path("file")).unwrap(), [0; 4096]);
    fs::set_permissions(mount.path("file"), fs::Permissions::from_mode(0o600)).unwrap();
    handle.read_exact_at(&mut page, 10 * MIB as u64).unwrap();
    site.outwait(Duration::ZERO);
    overwrite_and_put_the_mtime_back(&site, "file", SIZE);
    assert_eq!(errno(handle.read_exact_at(&mut page, 20 * MIB as u64)), libc::ESTALE);
}

#[test]
fn a_reader_that_comes_after_the_last_writer_keeps_its_version() {
    for site in both_ways(Site::remote) {
        site.put("file", &bytes(1, SMALL));
        let mount = site.mount(&[]);
        let writer = File::options().write(true).open(mount.path("file")).unwrap();
        let _beside_the_writer = File::open(mount.path("file")).unwrap();
        drop(writer);
        site.outwait(TTL);
        let reader = File::open(mount.path("file")).unwrap();
        overwrite(&site, "file", &bytes(2, SMALL));
        assert_same(&read_all(&reader).unwrap(), &bytes(1, SMALL), "file");
    }
}

#[test]
fn a_half_fetched_handle_gets_estale_and_a_new_one_the_new_bytes() {
    const SIZE: usize = 24 * MIB;
    for site in both_ways(Site::remote) {
        site.put("file", &bytes(1, SIZE));
        // Too small a cache for the file, so that no read-ahead can have fetched it all.
        let mount = site.mount(&["--metadata-ttl", "500ms", "--cache-size", "4MiB", "--memory", "4MiB"]);
        let handle = File::open(mount.path("file")).unwrap();
        let mut page = [0; 4096];
        handle.read_exact_at(&mut page, 0).unwrap();
        assert_same(&page, &bytes(1, 4096), "the first page");
        overwrite(&site, "file", &bytes(2, SIZE));
        site.outwait(TTL);
        assert_eq!(errno(handle.read_exact_at(&mut page, 20 * MIB as u64)), libc::ESTALE);
        mount.check("file", 2, SIZE);
        assert_eq!(errno(handle.read_exact_at(&mut page, 22 * MIB as u64)), libc::ESTALE);
    }
}

#[test]
fn a_mapping_keeps_its_version_beside_a_newer_one() {
    for site in both_ways(Site::remote) {
        site.put("file", &bytes(1, LARGE));
        let mount = site.mount(WITH_TTL);
        mount.command("warm", "file");
        let old = Mapping::new(&File::open(mount.path("file")).unwrap(), false).unwrap();
        assert_same(&old.read().unwrap(), &bytes(1, LARGE), "before the change");
        overwrite(&site, "file", &bytes(2, LARGE));
        site.outwait(TTL);
        let new = Mapping::new(&File::open(mount.path("file")).unwrap(), false).unwrap();
        assert_same(&new.read().unwrap(), &bytes(2, LARGE), "the new mapping");
        assert_same(&old.read().unwrap(), &bytes(1, LARGE), "the old mapping");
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
