//! What was written through the mount is a hit, and its copy holds only what the source has.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use foreread_tests::{Behaviour, LARGE, MIB, SMALL, Site, assert_same, both_ways, bytes};

fn site() -> Site {
    Site::slow(Behaviour::default())
}

fn are_hits(write: impl Fn(&Path, &[u8])) {
    for site in both_ways(site) {
        let sizes = [1, 4096, SMALL, MIB, LARGE];
        let mount = site.mount(&["--metadata-ttl", "500ms"]);
        sizes.iter().for_each(|size| write(&mount.path(size.to_string()), &bytes(1, *size)));
        site.rest();
        let before = site.nas().counters().bytes_read;
        sizes.iter().for_each(|size| mount.check(size.to_string(), 1, *size));
        assert_eq!(site.nas().counters().bytes_read - before, 0, "bytes came from the source");
    }
}

#[test]
fn a_new_file_is_a_hit() {
    are_hits(|path, contents| fs::write(path, contents).unwrap());
}

#[test]
fn a_file_written_in_pieces_and_renamed_into_place_is_a_hit() {
    are_hits(|path, contents| {
        let mut file = File::create(path.with_extension("tmp")).unwrap();
        contents.chunks(70_001).for_each(|piece| file.write_all(piece).unwrap());
        file.sync_all().unwrap();
        drop(file);
        fs::rename(path.with_extension("tmp"), path).unwrap();
    });
}

#[test]
fn holes_patches_and_cuts_read_back_as_the_source_has_them() {
    type Edit = fn(&File) -> std::io::Result<()>;
    let edits: [Edit; 4] = [
        |file| file.write_all_at(b"a header, filled in last", 10),
        |file| file.write_all_at(b"after a hole", 2 * LARGE as u64),
        |file| file.set_len(5000),
        |file| file.set_len(5000).and_then(|()| file.set_len(LARGE as u64)),
    ];
    for site in both_ways(site) {
        let mount = site.mount(&[]);
        let mut names = Vec::new();
        for size in [SMALL, LARGE] {
            for (number, edit) in edits.iter().enumerate() {
                let name = format!("edit {number} of {size} bytes");
                let mut file = File::create(mount.path(&name)).unwrap();
                file.write_all(&bytes(1, size)).and_then(|()| edit(&file)).unwrap();
                names.push(name);
            }
        }
        for name in names {
            assert_same(&mount.read(&name), &fs::read(site.behind(&name)).unwrap(), &name);
        }
    }
}

#[test]
fn a_write_that_the_source_refused_is_not_served() {
    for site in both_ways(site) {
        let mount = site.mount(&[]);
        let mut file = File::create(mount.path("file")).unwrap();
        file.write_all(b"kept").unwrap();
        site.nas().set(|nas| nas.fail_writes = Some(libc::ENOSPC));
        assert!(file.write_all_at(b"refused", 0).and_then(|()| file.sync_all()).is_err());
        site.heal();
        drop(file);
        assert_eq!(mount.read("file"), b"kept");
    }
}

/// As when each rank writes its own part of one checkpoint.
#[test]
fn what_another_node_wrote_into_the_file_meanwhile_is_not_hidden() {
    for site in both_ways(site) {
        let mount = site.mount(&["--metadata-ttl", "100ms"]);
        let ours = File::create(mount.path("file")).unwrap();
        ours.write_all_at(b"ours", 0).unwrap();
        File::options().write(true).open(site.behind("file")).unwrap().write_all_at(b"them", 4).unwrap();
        ours.write_all_at(b"ours", 8).unwrap();
        drop(ours);
        site.outwait(Duration::from_millis(100));
        assert_eq!(mount.read("file"), b"oursthemours");
    }
}

#[test]
fn an_overwrite_elsewhere_straight_after_the_close_shows() {
    for site in both_ways(|| Site::slow(Behaviour { whole_seconds: true, ..Behaviour::default() })) {
        let mount = site.mount(&["--metadata-ttl", "100ms"]);
        fs::write(mount.path("file"), bytes(1, SMALL)).unwrap();
        site.put("file", &bytes(2, SMALL));
        site.outwait(Duration::from_millis(100));
        mount.check("file", 2, SMALL);
    }
}
