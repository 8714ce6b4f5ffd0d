//! The cache outlives the mount.

use std::fs::{self, File};

use foreread_tests::{Behaviour, LARGE, SMALL, Site, both_ways, bytes, errno, eventually};

#[test]
fn the_cache_is_warm_after_a_remount() {
    for site in both_ways(Site::remote) {
        let files = site.dataset("a/b", 20, SMALL);
        site.put("large", &bytes(7, LARGE));
        for first in [true, false, false] {
            let mount = site.mount(&[]);
            mount.check_dataset(&files, SMALL);
            mount.check("large", 7, LARGE);
            if first {
                eventually("all is cached", || mount.status()["cached_files"] == 21);
            } else {
                assert_eq!(mount.total("source_bytes_read"), 0);
            }
            mount.unmount();
        }
    }
}

#[test]
fn changes_made_while_unmounted_show_at_once() {
    for site in both_ways(Site::remote) {
        let files = [("small", SMALL), ("large", LARGE)];
        files.iter().for_each(|(name, size)| site.put(name, &bytes(1, *size)));
        site.put("deleted", b"gone");
        let mount = site.mount(&["--metadata-ttl", "1h"]);
        mount.command("warm", "");
        mount.unmount();
        for (name, size) in files {
            let mtime = fs::metadata(site.behind(name)).unwrap().modified().unwrap();
            site.put(name, &bytes(2, size));
            File::open(site.behind(name)).unwrap().set_modified(mtime).unwrap();
        }
        fs::remove_file(site.behind("deleted")).unwrap();
        site.outwait(std::time::Duration::ZERO);
        let mount = site.mount(&["--metadata-ttl", "1h"]);
        files.iter().for_each(|(name, size)| mount.check(name, 2, *size));
        assert_eq!(errno(File::open(mount.path("deleted"))), libc::ENOENT);
    }
}

#[test]
fn a_cache_does_not_answer_for_another_source() {
    let (first, mut second) = (Site::local(), Site::local());
    first.put("file", &bytes(1, SMALL));
    second.put("file", &bytes(2, SMALL));
    let mount = first.mount(&[]);
    mount.command("warm", "file");
    mount.unmount();
    second.cache = first.cache.clone();
    second.mount(&[]).check("file", 2, SMALL);
}

#[test]
fn a_smaller_cache_size_is_kept_to_after_a_remount() {
    let site = Site::slow(Behaviour::default());
    let files = site.dataset("data", 60, SMALL);
    let mount = site.mount(&[]);
    mount.command("warm", "data");
    mount.unmount();
    let mount = site.mount(&["--cache-size", "2MiB"]);
    eventually("the cache has shrunk", || {
        mount.objects().iter().map(|(_, m)| m.len()).sum::<u64>() <= 2 << 20
    });
    mount.check_dataset(&files, SMALL);
}
