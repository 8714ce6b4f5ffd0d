//! A cache directory that version 0.1.0 made opens warm, with its pins.
//!
//! `cache-format-1/` is what that version left after `warm` of the three files below and `pin` of `pinned`.
//! Only the large file's copy was emptied, to keep the sample small.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use foreread_tests::{Behaviour, MIB, Site, assert_same, both_ways, foreread, succeed};
use rusqlite::{Connection, params};
use rustix::process::{getegid, geteuid, getgroups};

const FILES: [(&str, usize); 3] =
    [("pinned/small", 500), ("pinned/large", 2 * MIB + 500), ("loose/small", 700)];

fn contents(name: &str, size: usize) -> Vec<u8> {
    name.bytes().chain([b'\n']).cycle().take(size).collect()
}

/// How format 1 names the user whom the source let read a copy.
fn own_fingerprint() -> i64 {
    let groups = getgroups().unwrap().into_iter().map(|group| group.as_raw());
    let ids = [geteuid().as_raw(), getegid().as_raw()].into_iter().chain(groups);
    xxhash_rust::xxh3::xxh3_64(&ids.flat_map(u32::to_le_bytes).collect::<Vec<_>>()).cast_signed()
}

/// Makes the source files and the cache. No test can choose a ctime or an inode number, so the rows get those
/// of the new files.
fn install_sample(site: &Site) {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/system/cache-format-1");
    succeed(Command::new("cp").arg("-r").arg(sample).arg(&site.cache));
    let index = Connection::open(site.cache.join("state.sqlite")).unwrap();
    for (name, size) in FILES {
        site.put(name, &contents(name, size));
        let file = fs::metadata(site.behind(name)).unwrap();
        let mtime = file.mtime() * 1_000_000_000 + file.mtime_nsec();
        let ctime = file.ctime() * 1_000_000_000 + file.ctime_nsec();
        let update =
            "UPDATE copies SET mtime = ?, ctime = ?, ino = ?, reader = ? WHERE path = ? RETURNING key";
        let values = params![mtime, ctime, file.ino().cast_signed(), own_fingerprint(), name.as_bytes()];
        let key: i64 = index.query_row(update, values, |row| row.get(0)).unwrap();
        if size > MIB {
            fs::write(site.cache.join(format!("objects/{:x}/{key:x}", key % 16)), contents(name, size))
                .unwrap();
        }
    }
}

#[test]
fn a_cache_of_format_1_opens_warm_with_its_pins() {
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        install_sample(&site);
        site.outwait(Duration::ZERO);
        // The second mount opens what the first has made of the sample.
        for is_last in [false, true] {
            let mount = site.mount(&[]);
            let pinned_bytes = || mount.status()["plan"]["pinned_bytes"].as_u64().unwrap();
            assert_eq!(mount.status()["cached_files"], FILES.len());
            succeed(foreread().args(["warm", "--check"]).arg(&site.mountpoint));
            for (name, size) in FILES {
                assert_same(&mount.read(name), &contents(name, size), name);
            }
            assert_eq!(site.nas().counters().bytes_read, 0);
            assert!(pinned_bytes() >= (FILES[0].1 + FILES[1].1) as u64);
            if is_last {
                mount.command("unpin", "pinned");
                assert_eq!(pinned_bytes(), 0);
            }
            mount.unmount();
        }
    }
}
