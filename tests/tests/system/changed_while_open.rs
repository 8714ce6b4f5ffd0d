//! A change under an open file fails no read. If its bytes have changed, the handle goes on with the source, as on NFS.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, chown};
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, SystemTime};

use foreread_tests::{
    Behaviour, KIB, LARGE, MIB, Mapping, Mount, Random, SMALL, Site, assert_same, both_ways, bytes,
    eventually, read_all, read_range,
};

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

const HIDDEN_REWRITE: Change = ("overwrite with the mtime put back", |path| {
    let mtime: SystemTime = fs::metadata(path)?.modified()?;
    rewrite(path, |size| size)?.set_modified(mtime)
});
const REWRITES: [Change; 4] = [
    ("overwrite", |path| rewrite(path, |size| size).map(drop)),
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
    /// A reader has left them in the cache.
    Wholly,
    /// The files are far larger than the cache.
    Partly,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Here,
    /// On this machine, past the mount.
    OnSource,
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

    /// Checks both ends against the source's file, whatever its name has become.
    fn expect(&self, source: &File) {
        let size = source.metadata().unwrap().len() as usize;
        assert_eq!(self.handle.metadata().unwrap().len(), size as u64, "{}", self.name);
        // A mapping keeps its length.
        let end = if self.mapping.is_some() { size.min(self.size) } else { size };
        for offset in [end - END, 0] {
            let expected = read_range(source, offset, END).unwrap();
            let is_right = || self.read_end(offset).expect(&self.name) == expected;
            match self.mapping {
                // Its pages are dropped in the background.
                Some(_) => eventually(&format!("{} follows the source", self.name), is_right),
                None => assert!(is_right(), "{} differs from the source at {offset}", self.name),
            }
        }
    }
}

/// Reads the start of some files and changes them. After an `fstat`, each reader must get what the source has.
fn readers_follow(changes: &[Change], place: Place, fetched: Fetched) {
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
    for site in both_ways(Site::remote) {
        for (name, size, ..) in &files {
            site.put(name, b"");
            fill(&File::create(site.behind(name)).unwrap(), 1, *size).unwrap();
            if name.starts_with("unlink") {
                fs::hard_link(site.behind(name), site.behind(name).with_extension("link")).unwrap();
            }
        }
        site.outwait(Duration::from_millis(500));
        let mount = site.mount(&["--cache-size", cache, "--memory", "4MiB"]);
        if fetched == Fetched::Wholly {
            eventually("all are cached", || {
                let fetched = mount.total("source_bytes_read");
                files.iter().for_each(|(name, ..)| drop(mount.read(name)));
                mount.total("source_bytes_read") == fetched
            });
        }
        let mut readers = Vec::new();
        for (name, size, is_mapped, change) in &files {
            let [handle, source] =
                [mount.path(name), site.behind(name)].map(|path| File::open(path).unwrap());
            let mapping = is_mapped.then(|| Mapping::new(&handle, false).unwrap());
            let reader = Reader { name: name.clone(), size: *size, handle, mapping };
            assert!(reader.read_end(0).unwrap() == bytes(1, END), "{name} begins wrong");
            let path = match place {
                Place::Here => mount.path(name),
                Place::OnSource => site.source.join(name),
                Place::Elsewhere => site.behind(name),
            };
            change(&path).unwrap();
            readers.push((reader, source));
        }
        site.outwait(Duration::ZERO);
        for (reader, source) in readers {
            reader.expect(&source);
            open_anew(&site, &mount, &reader.name);
            reader.expect(&source);
        }
    }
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
        readers_follow(&[&HARMLESS[..], &[TOUCH]].concat(), Place::Here, fetched);
    }
}

#[test]
fn changes_of_names_and_attributes_elsewhere_leave_readers_of_cached_files_alone() {
    readers_follow(&[&HARMLESS[..], &[TOUCH]].concat(), Place::Elsewhere, Fetched::Wholly);
}

#[test]
fn changes_of_names_and_attributes_elsewhere_leave_readers_of_half_fetched_files_alone() {
    readers_follow(&[&HARMLESS[..], &[TOUCH]].concat(), Place::Elsewhere, Fetched::Partly);
}

#[test]
#[ignore = "needs root"]
fn a_new_owner_leaves_readers_alone() {
    for place in [Place::Here, Place::Elsewhere] {
        readers_follow(&[CHOWN], place, Fetched::Partly);
    }
}

#[test]
fn after_an_overwrite_elsewhere_a_reader_gets_the_new_bytes() {
    for fetched in [Fetched::Partly, Fetched::Wholly] {
        readers_follow(&REWRITES, Place::Elsewhere, fetched);
        // Made elsewhere, this one escapes the source's own page cache.
        readers_follow(&[HIDDEN_REWRITE], Place::OnSource, fetched);
    }
}

#[test]
fn a_reader_that_makes_no_other_call_follows_too() {
    for site in both_ways(Site::remote) {
        let names = ["read", "mapped"];
        names.iter().for_each(|name| site.put(name, &bytes(1, LARGE)));
        site.outwait(Duration::from_millis(20));
        let mount = site.mount(&[]);
        names.iter().for_each(|name| mount.check(name, 1, LARGE));
        eventually("both are cached", || mount.status()["cached_files"] == 2);
        let [handle, mapped] = names.map(|name| File::open(mount.path(name)).unwrap());
        let mapping = Mapping::new(&mapped, false).unwrap();
        let (old, new) = (bytes(1, LARGE), bytes(2, LARGE));
        assert!(read_all(&handle).unwrap() == old && mapping.read().unwrap() == old);
        for name in names {
            File::options().write(true).open(site.behind(name)).unwrap().write_all_at(&new, 0).unwrap();
        }
        eventually("the handle follows", || read_all(&handle).unwrap() == new);
        eventually("the mapping follows", || mapping.read().unwrap() == new);
    }
}

/// Each round fills the file with its own number.
#[test]
fn overwrites_during_random_reads_fail_none_and_leave_no_old_bytes_for_the_next_open() {
    const SIZE: usize = 6 * MIB;
    const READERS: u64 = 4;
    let site = Site::remote();
    site.put("file", &vec![0; SIZE]);
    let mount = site.mount(&[]);
    let writer = File::options().write(true).open(site.behind("file")).unwrap();
    let rounds = if std::env::var_os("TEST_NFS_MOUNT").is_some() { 4 } else { 12 };
    for round in 0..rounds {
        // Only a version that has settled is cached.
        site.outwait(Duration::from_millis(30));
        let (begun, next) = (Barrier::new(READERS as usize + 1), vec![round + 1; SIZE]);
        let read_at_random = |seed: u64| {
            let first = File::open(mount.path("file")).and_then(|file| Ok((read_range(&file, 0, 1)?, file)));
            begun.wait();
            let ((first, file), mut random) = (first.unwrap(), Random(seed));
            assert_eq!(first, [round]);
            for _ in 0..60 {
                let read = read_range(&file, random.below(SIZE - 512), 512).unwrap();
                assert!(read.len() == 512 && read.iter().all(|byte| [round, round + 1].contains(byte)));
            }
        };
        thread::scope(|scope| {
            for reader in 0..READERS {
                scope.spawn(move || read_at_random(u64::from(round) * READERS + reader));
            }
            begun.wait();
            thread::sleep(Duration::from_micros(600) * round.into());
            writer.write_all_at(&next, 0).unwrap();
            assert_same(&mount.read("file"), &next, "an open beside the earlier ones");
        });
        assert_same(&mount.read("file"), &next, "an open after them");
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

/// Opens a file that the kernel reads from its copy, where it can.
fn open_cached(mount: &Mount, name: &str) -> File {
    mount.check(name, 1, LARGE);
    eventually("it is cached", || mount.status()["cached_files"] == 1);
    mount.command("warm", name);
    File::open(mount.path(name)).unwrap()
}

#[test]
fn a_lock_shows_each_of_the_overwrites_within_one_tick_of_a_coarse_clock() {
    let site = Site::slow(Behaviour { whole_seconds: true, ..Behaviour::default() });
    site.put("state.ckpt", &bytes(1, LARGE));
    site.rest();
    let mount = site.mount(&[]);
    let reader = open_cached(&mount, "state.ckpt");
    let writer = File::options().write(true).open(site.source.join("state.ckpt")).unwrap();
    for version in 2..8 {
        writer.write_all_at(&bytes(version, END), 0).unwrap();
        reader.lock_shared().unwrap();
        assert_same(&read_range(&reader, 0, END).unwrap(), &bytes(version, END), version);
        reader.unlock().unwrap();
    }
}

#[test]
fn a_reader_catches_up_after_the_source_failed_to_give_the_new_bytes() {
    let site = Site::slow(Behaviour::default());
    site.put("state.ckpt", &bytes(1, LARGE));
    site.outwait(Duration::from_millis(20));
    let mount = site.mount(&[]);
    let reader = open_cached(&mount, "state.ckpt");
    site.put("state.ckpt", &bytes(2, LARGE));
    site.outwait(Duration::from_millis(20));
    site.nas().set(|nas| nas.fail_reads = Some(libc::EIO));
    reader.metadata().unwrap();
    site.heal();
    reader.metadata().unwrap();
    assert_same(&read_all(&reader).unwrap(), &bytes(2, LARGE), "after the fault");
}
