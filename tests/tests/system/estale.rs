//! An open file never gives the bytes of two versions, and gives ESTALE only if its bytes changed elsewhere.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, chown};
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, SystemTime};

use foreread_tests::{
    Behaviour, KIB, MIB, Mapping, Mount, Random, SMALL, Site, both_ways, bytes, eventually, read_range,
};

const TTL: Duration = Duration::from_millis(100);
/// A test file has this many bytes at each end, and a hole between.
const END: usize = 40 * KIB;

/// What is done to a file, given its path.
type Change = (&'static str, fn(&Path) -> io::Result<()>);

const HARMLESS: [Change; 5] = [
    ("chmod", |path| fs::set_permissions(path, Permissions::from_mode(0o604))),
    ("link", |path| fs::hard_link(path, path.with_extension("new"))),
    ("unlink of its other name", |path| fs::remove_file(path.with_extension("link"))),
    ("rename", |path| fs::rename(path, path.with_extension("new"))),
    ("rename of its directory", |path| {
        let directory = path.parent().unwrap();
        fs::rename(directory, directory.with_extension("new"))
    }),
];
const TOUCH: Change = ("touch", |path| {
    let now = rustix::fs::Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
    let times = rustix::fs::Timestamps { last_access: now, last_modification: now };
    Ok(rustix::fs::utimensat(rustix::fs::CWD, path, &times, rustix::fs::AtFlags::empty())?)
});
const CHOWN: Change = ("chown", |path| chown(path, Some(4321), Some(4321)));

const REWRITES: [Change; 5] = [
    ("overwrite", |path| rewrite(path, |size| size).map(drop)),
    ("overwrite with the mtime put back", |path| {
        let mtime: SystemTime = fs::metadata(path)?.modified()?;
        rewrite(path, |size| size)?.set_modified(mtime)
    }),
    ("overwrite and chmod", |path| {
        rewrite(path, |size| size)?.set_permissions(Permissions::from_mode(0o604))
    }),
    ("overwrite with more", |path| rewrite(path, |size| size + 5000).map(drop)),
    ("overwrite with less", |path| rewrite(path, |size| size - 5000).map(drop)),
];

fn fill(file: &File, seed: u64, size: usize) -> io::Result<()> {
    file.set_len(size as u64)?;
    [0, size - END].iter().try_for_each(|&at| file.write_all_at(&bytes(seed, END), at as u64))
}

fn rewrite(path: &Path, resize: fn(usize) -> usize) -> io::Result<File> {
    let file = File::options().write(true).open(path)?;
    fill(&file, 2, resize(file.metadata()?.len() as usize)).map(|()| file)
}

#[derive(Clone, Copy, PartialEq)]
enum Fetched {
    Wholly,
    /// The files are far larger than the cache.
    Partly,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Here,
    Elsewhere,
}

/// A file that is read through a handle or a mapping. Each has a directory of its own.
struct Reader {
    name: String,
    size: usize,
    handle: File,
    mapping: Option<Mapping>,
}

impl Reader {
    fn read_end(&self, offset: usize) -> io::Result<Vec<u8>> {
        match &self.mapping {
            Some(mapping) => mapping.read_range(offset, END),
            None => read_range(&self.handle, offset, END),
        }
    }
}

/// Reads the start of some files, changes them, and lets the mount notice. Returns each one that then fails
/// to give its end, with the errno. Wrong bytes fail the test.
fn errors_after(changes: &[Change], place: Place, fetched: Fetched) -> Vec<(String, i32)> {
    let (sizes, cache) = match fetched {
        Fetched::Wholly => (&[SMALL, MIB + SMALL][..], "256MiB"),
        Fetched::Partly => (&[256 * MIB][..], "4MiB"),
    };
    let mut files = Vec::new();
    for &(what, change) in changes {
        for &size in sizes {
            for (how, is_mapped) in [("handle", false), ("mapping", true)] {
                files.push((format!("{what}, {how}, {size} bytes/file"), size, is_mapped, change));
            }
        }
    }
    let mut errors = Vec::new();
    for site in both_ways(Site::remote) {
        for (name, size, ..) in &files {
            site.put(name, b"");
            fill(&File::create(site.behind(name)).unwrap(), 1, *size).unwrap();
            if name.starts_with("unlink") {
                fs::hard_link(site.behind(name), site.behind(name).with_extension("link")).unwrap();
            }
        }
        let flags = ["--metadata-ttl", "100ms", "--cache-size", cache, "--memory", "4MiB"];
        site.outwait(Duration::ZERO);
        let mount = if fetched == Fetched::Wholly { site.mount_warm(&flags) } else { site.mount(&flags) };
        let mut readers = Vec::new();
        for (name, size, is_mapped, change) in &files {
            let handle = File::open(mount.path(name)).unwrap();
            let mapping = is_mapped.then(|| Mapping::new(&handle, false).unwrap());
            let reader = Reader { name: name.clone(), size: *size, handle, mapping };
            assert!(reader.read_end(0).unwrap() == bytes(1, END), "{name} begins wrong");
            change(&if place == Place::Here { mount.path(name) } else { site.behind(name) }).unwrap();
            readers.push(reader);
        }
        site.outwait(TTL);
        for reader in readers {
            open_anew(&site, &mount, &reader.name);
            for offset in [reader.size - END, 0] {
                match reader.read_end(offset) {
                    Ok(read) => assert!(read == bytes(1, END), "{}: versions are mixed", reader.name),
                    Err(error) => {
                        errors.push((reader.name, error.raw_os_error().unwrap()));
                        break;
                    }
                }
            }
        }
    }
    errors
}

/// A new open must show what the source has, while the old handle is still there.
fn open_anew(site: &Site, mount: &Mount, name: &str) {
    let ends = |path| {
        let file = File::open(path)?;
        let size = file.metadata()?.len() as usize;
        io::Result::Ok((size, read_range(&file, 0, END)?, read_range(&file, size - END, END)?))
    };
    let [got, expected] = [mount.path(name), site.behind(name)].map(|path| ends(path).map_err(|e| e.kind()));
    assert!(got == expected, "{name}: a new open differs from the source: {:?}", got.map(|(size, ..)| size));
}

#[test]
fn changes_of_names_and_attributes_here_leave_readers_alone() {
    for fetched in [Fetched::Partly, Fetched::Wholly] {
        assert_eq!(errors_after(&[&HARMLESS[..], &[TOUCH]].concat(), Place::Here, fetched), []);
    }
}

#[test]
fn changes_of_names_and_attributes_elsewhere_leave_readers_of_cached_files_alone() {
    assert_eq!(errors_after(&[&HARMLESS[..], &[TOUCH]].concat(), Place::Elsewhere, Fetched::Wholly), []);
}

/// A touch is left out, as it cannot be told from an overwrite.
#[test]
fn changes_of_names_and_modes_elsewhere_leave_readers_of_half_fetched_files_alone() {
    assert_eq!(errors_after(&HARMLESS, Place::Elsewhere, Fetched::Partly), []);
}

#[test]
#[ignore = "needs root"]
fn a_new_owner_leaves_readers_alone() {
    for place in [Place::Here, Place::Elsewhere] {
        assert_eq!(errors_after(&[CHOWN], place, Fetched::Partly), []);
    }
}

#[test]
fn after_an_overwrite_elsewhere_a_reader_gets_its_own_version_or_estale() {
    for fetched in [Fetched::Partly, Fetched::Wholly] {
        for (name, errno) in errors_after(&REWRITES, Place::Elsewhere, fetched) {
            assert_eq!(errno, if name.contains("mapping") { libc::EFAULT } else { libc::ESTALE }, "{name}");
        }
    }
}

/// The source answers a check that went out with the read, the file changes, and the read is answered soon after.
#[test]
fn an_overwrite_between_a_check_and_its_read_is_not_mixed_in() {
    const SIZE: usize = 256 * MIB;
    let site = Site::slow(Behaviour::default());
    fill(&File::create(site.behind("file")).unwrap(), 1, SIZE).unwrap();
    site.outwait(Duration::ZERO);
    let mount = site.mount(&["--cache-size", "4MiB", "--memory", "4MiB"]);
    let file = File::open(mount.path("file")).unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random).unwrap();
    assert!(read_range(&file, 0, 100).unwrap() == bytes(1, 100));
    site.nas().set(|nas| (nas.round_trip, nas.pause_reads_at) = (5 * TTL, Some(SIZE as u64 / 2)));
    let read = thread::scope(|scope| {
        let reader = scope.spawn(|| read_range(&file, SIZE - END, 100));
        eventually("the read has reached the source", || site.nas().counters().held > 0);
        thread::sleep(TTL / 2);
        rewrite(&site.behind("file"), |size| size).unwrap();
        site.heal();
        reader.join().unwrap()
    });
    match read {
        Ok(read) => assert!(read == bytes(1, 100), "versions are mixed"),
        Err(error) => assert_eq!(error.raw_os_error(), Some(libc::ESTALE)),
    }
}

#[test]
fn an_overwrite_during_random_reads_is_never_mixed_in() {
    const SIZE: usize = 12 * MIB;
    const READERS: u64 = 6;
    let site = Site::remote();
    site.put("file", &vec![0; SIZE]);
    let mount = site.mount(&["--metadata-ttl", "0s", "--cache-size", "2MiB", "--memory", "2MiB"]);
    let writer = File::options().write(true).open(site.behind("file")).unwrap();
    let rounds = if std::env::var_os("TEST_NFS_MOUNT").is_some() { 4 } else { 15 };
    for round in 0..rounds {
        site.outwait(Duration::ZERO);
        let (begun, next) = (Barrier::new(READERS as usize + 1), vec![round + 1; SIZE]);
        let read_until_stale = |seed: u64| {
            let first = File::open(mount.path("file")).and_then(|file| Ok((read_range(&file, 0, 1)?, file)));
            begun.wait();
            let ((first, file), mut random) = (first.unwrap(), Random(seed));
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random).unwrap();
            let mut seen = BTreeSet::from_iter(first);
            for _ in 0..100 {
                match read_range(&file, random.below(SIZE - 512), 512) {
                    Ok(read) => seen.extend(read),
                    Err(error) if error.raw_os_error() == Some(libc::ESTALE) => break,
                    Err(error) => panic!("round {round}: {error}"),
                }
            }
            assert_eq!(seen, BTreeSet::from([round]), "the versions that one handle gave");
        };
        thread::scope(|scope| {
            for reader in 0..READERS {
                scope.spawn(move || read_until_stale(u64::from(round) * READERS + reader));
            }
            begun.wait();
            thread::sleep(Duration::from_micros(600) * round.into());
            writer.write_all_at(&next, 0).unwrap();
        });
    }
}

#[test]
fn opens_beside_atomic_replacements_neither_fail_nor_mix() {
    const NAMES: [&str; 3] = ["a", "b", "c"];
    let contents = |writer: usize| bytes(writer as u64, 5000 + writer);
    for site in both_ways(Site::nfs_or_local) {
        NAMES.iter().for_each(|name| site.put(name, &contents(0)));
        let mount = &site.mount(&[]);
        let replace = |writer: usize| {
            let (mut random, temporary) = (Random(writer as u64), mount.path(format!("{writer}.tmp")));
            for _ in 0..if std::env::var_os("TEST_NFS_MOUNT").is_some() { 30 } else { 200 } {
                fs::write(&temporary, contents(writer)).unwrap();
                fs::rename(&temporary, mount.path(random.pick(&NAMES))).unwrap();
            }
        };
        thread::scope(|scope| {
            let writers: Vec<_> = (0..3).map(|writer| scope.spawn(move || replace(writer))).collect();
            let read = |seed| {
                let mut random = Random(seed);
                while !writers.iter().all(|writer| writer.is_finished()) {
                    let read = mount.read(random.pick(&NAMES));
                    assert!((0..3).any(|writer| read == contents(writer)), "no writer wrote these bytes");
                }
            };
            thread::scope(|scope| (0..5).for_each(|seed| drop(scope.spawn(move || read(seed)))));
        });
    }
}
