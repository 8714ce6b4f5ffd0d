//! A cache directory of each format opens warm, with its pins.
//!
//! `cache-format-1/` is what version 0.1.0 left after `warm` of the three files below and `pin` of `pinned`.
//! `cache-format-2/` was made alike, and also has one range of `partial`. The large copies were emptied, to keep the
//! samples small.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use foreread_tests::{
    Behaviour, KIB, MIB, Mount, Site, assert_same, both_ways, foreread, read_range, succeed,
};
use rusqlite::{Connection, params};
use rustix::process::{getegid, geteuid, getgroups};

const FILES: [(&str, usize); 3] =
    [("pinned/small", 500), ("pinned/large", 2 * MIB + 500), ("loose/small", 700)];
const PARTIAL: (&str, usize) = ("partial", 8 * MIB);
const CACHED_RANGE: Range<usize> = 3 * MIB..3 * MIB + 16 * KIB;

fn contents(name: &str, size: usize) -> Vec<u8> {
    name.bytes().chain([b'\n']).cycle().take(size).collect()
}

/// How format 1 names the user whom the source let read a copy.
fn own_fingerprint() -> i64 {
    let groups = getgroups().unwrap().into_iter().map(|group| group.as_raw());
    let ids = [geteuid().as_raw(), getegid().as_raw()].into_iter().chain(groups);
    xxhash_rust::xxh3::xxh3_64(&ids.flat_map(u32::to_le_bytes).collect::<Vec<_>>()).cast_signed()
}

/// Makes the source files and the cache. No test can choose a ctime, an inode number or its source's identity, so the
/// rows get those of the new files, and the cache adopts the source.
fn install_sample(site: &Site, format: u32, files: &[(&str, usize)]) {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/system/cache-format-{format}"));
    succeed(Command::new("cp").arg("-r").arg(sample).arg(&site.cache));
    let index = Connection::open(site.cache.join("state.sqlite")).unwrap();
    assert_eq!(index.pragma_query_value(None, "user_version", |row| row.get(0)), Ok(format));
    match format {
        1 => index.execute("UPDATE copies SET reader = ?", [own_fingerprint()]),
        _ => index.execute("DELETE FROM source", []),
    }
    .unwrap();
    for &(name, size) in files {
        site.put(name, &contents(name, size));
        let file = fs::metadata(site.behind(name)).unwrap();
        let mtime = file.mtime() * 1_000_000_000 + file.mtime_nsec();
        let ctime = file.ctime() * 1_000_000_000 + file.ctime_nsec();
        let update = "UPDATE copies SET mtime = ?, ctime = ?, ino = ? WHERE path = ? RETURNING key";
        let values = params![mtime, ctime, file.ino().cast_signed(), name.as_bytes()];
        let key: i64 = index.query_row(update, values, |row| row.get(0)).unwrap();
        if size > MIB {
            fs::write(site.cache.join(format!("objects/{:x}/{key:x}", key % 16)), contents(name, size))
                .unwrap();
        }
    }
}

/// Gives `check` each of two mounts. The second opens what the first has made of the sample.
fn opens_warm_with_its_pins(format: u32, files: &[(&str, usize)], check: impl Fn(&Mount)) {
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        install_sample(&site, format, files);
        site.outwait(Duration::from_millis(50));
        for is_last in [false, true] {
            let mount = site.mount(&[]);
            let pinned_bytes = || mount.status()["plan"]["pinned_bytes"].as_u64().unwrap();
            assert_eq!(mount.status()["cached_files"], files.len());
            for (name, size) in FILES {
                succeed(foreread().args(["warm", "--check"]).arg(site.mountpoint.join(name)));
                assert_same(&mount.read(name), &contents(name, size), name);
            }
            check(&mount);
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

#[test]
fn a_cache_of_format_1_opens_warm_with_its_pins() {
    opens_warm_with_its_pins(1, &FILES, |_| ());
}

#[test]
fn a_cache_of_format_2_opens_warm_with_its_pins_and_ranges() {
    opens_warm_with_its_pins(2, &[&FILES[..], &[PARTIAL]].concat(), |mount| {
        let file = File::open(mount.path(PARTIAL.0)).unwrap();
        let read = read_range(&file, CACHED_RANGE.start, CACHED_RANGE.len()).unwrap();
        assert_same(&read, &contents(PARTIAL.0, CACHED_RANGE.end)[CACHED_RANGE], "the range");
    });
}
