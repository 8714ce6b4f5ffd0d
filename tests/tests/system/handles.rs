//! Open files and mappings, while their file is evicted, written, renamed or unlinked.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use foreread_tests::{
    Behaviour, KIB, LARGE, MIB, Mapping, Random, SMALL, Site, assert_same, both_ways, bytes, errno,
    eventually, read_all, succeed,
};
use rustix::fs::{Mode, OFlags};

#[test]
fn files_of_every_awkward_size_read_and_map() {
    let sizes = [0, 1, 4095, 4096, 4097, MIB - 1, MIB, MIB + 1, 2 * MIB, LARGE];
    for site in both_ways(Site::remote) {
        sizes.iter().for_each(|size| site.put(size.to_string(), &bytes(1, *size)));
        let mount = site.mount(&[]);
        for size in sizes.into_iter().chain(sizes) {
            let file = File::open(mount.path(size.to_string())).unwrap();
            assert_eq!(file.read_at(&mut [0; 9], size as u64 + 5).unwrap(), 0);
            if size > 0 {
                assert_same(&Mapping::new(&file, false).unwrap().read().unwrap(), &bytes(1, size), size);
            }
            assert_same(&read_all(&file).unwrap(), &bytes(1, size), size);
        }
    }
}

#[test]
fn an_offset_past_4_gib_reads_right() {
    const FAR: u64 = (5 << 30) + 123;
    for site in both_ways(Site::remote) {
        File::create(site.behind("sparse")).unwrap().write_all_at(b"far away", FAR).unwrap();
        let mount = site.mount(&["--cache-size", "16MiB"]);
        let mut read = [0; 8];
        File::open(mount.path("sparse")).unwrap().read_exact_at(&mut read, FAR).unwrap();
        assert_eq!(&read, b"far away");
    }
}

#[test]
fn passthrough_is_used_only_where_allowed() {
    for site in both_ways(Site::remote) {
        site.put("file", &bytes(1, LARGE));
        let mount = site.mount_warm(&[]);
        mount.check("file", 1, LARGE);
        let available = mount.status()["passthrough"] == true;
        assert!(site.passthrough || !available);
        assert_eq!(mount.total("passthrough_opens") > 0, available);
        if let Ok(expected) = std::env::var("TEST_EXPECT_PASSTHROUGH") {
            assert_eq!(available, site.passthrough && expected == "yes");
        }
    }
}

#[test]
fn handles_and_mappings_outlive_eviction() {
    for site in both_ways(Site::remote) {
        let mount = site.mount(&[]);
        for (name, size) in [("small", SMALL), ("large", LARGE)] {
            fs::write(mount.path(name), bytes(1, size)).unwrap();
            mount.command("warm", name);
            let handle = File::open(mount.path(name)).unwrap();
            let mapping = Mapping::new(&File::open(mount.path(name)).unwrap(), false).unwrap();
            mount.command("evict", name);
            mount.check(name, 1, size);
            assert_same(&read_all(&handle).unwrap(), &bytes(1, size), "the handle");
            assert_same(&mapping.read().unwrap(), &bytes(1, size), "the mapping");
        }
    }
}

#[test]
fn eviction_races_with_readers() {
    for site in both_ways(Site::remote) {
        let size = |i: usize| if i < 4 { MIB + SMALL } else { SMALL };
        (0..40).for_each(|i| site.put(i.to_string(), &bytes(i as u64, size(i))));
        let mount = &site.mount(&["--cache-size", "2MiB", "--memory", "1MiB"]);
        let reader = |seed| {
            let mut random = Random(seed);
            for _ in 0..60 {
                let i = random.below(40);
                let file = File::open(mount.path(i.to_string())).unwrap();
                let read = if random.below(2) == 0 {
                    read_all(&file)
                } else {
                    Mapping::new(&file, false).unwrap().read()
                };
                assert_same(&read.unwrap(), &bytes(i as u64, size(i)), i);
            }
        };
        thread::scope(|scope| {
            let readers: Vec<_> = (0..6).map(|seed| scope.spawn(move || reader(seed))).collect();
            while !readers.iter().all(|reader| reader.is_finished()) {
                mount.command("evict", "");
            }
        });
        assert!(mount.total("evictions") > 0);
    }
}

#[test]
fn a_writer_works_beside_a_reader() {
    for site in both_ways(Site::remote) {
        let files = [("small", SMALL), ("large", LARGE)];
        files.iter().for_each(|(name, size)| site.put(name, &bytes(1, *size)));
        let mount = site.mount(&[]);
        mount.command("warm", "");
        for (name, size) in files {
            let reader = File::open(mount.path(name)).unwrap();
            let writer = File::options().read(true).write(true).open(mount.path(name)).unwrap();
            writer.write_all_at(&bytes(2, size), 0).unwrap();
            assert_same(&read_all(&writer).unwrap(), &bytes(2, size), "the writer");
            mount.check(name, 2, size);
            drop(writer);
            mount.check(name, 2, size);
            assert_same(&fs::read(site.behind(name)).unwrap(), &bytes(2, size), "the source");
            let old = read_all(&reader).unwrap();
            assert!(old == bytes(1, size) || old == bytes(2, size), "versions are mixed");
            drop(reader);
            mount.check(name, 2, size);
        }
    }
}

#[test]
fn an_open_file_outlives_its_name() {
    const SIZE: usize = 12 * MIB;
    for site in both_ways(Site::remote) {
        for name in ["unlinked", "replaced", "renamed", "directory/moved"] {
            site.put(name, &bytes(1, SIZE));
        }
        let mount = site.mount(&["--cache-size", "4MiB", "--memory", "4MiB"]);
        let handles = ["unlinked", "replaced", "renamed", "directory/moved"]
            .map(|name| (name, File::open(mount.path(name)).unwrap()));
        fs::remove_file(mount.path("unlinked")).unwrap();
        fs::write(mount.path("new"), b"new").unwrap();
        fs::rename(mount.path("new"), mount.path("replaced")).unwrap();
        fs::rename(mount.path("renamed"), mount.path("other")).unwrap();
        fs::rename(mount.path("directory"), mount.path("elsewhere")).unwrap();
        assert_eq!(errno(File::open(mount.path("unlinked"))), libc::ENOENT);
        assert_eq!(mount.read("replaced"), b"new");
        for (name, handle) in handles {
            assert_eq!(handle.metadata().unwrap().len(), SIZE as u64, "{name}");
            let read = read_all(&handle).unwrap_or_else(|error| panic!("{name}: {error}"));
            assert_same(&read, &bytes(1, SIZE), name);
        }
    }
}

#[test]
fn an_open_that_races_with_a_replacement_reads_one_version() {
    const SIZE: usize = MIB + SMALL;
    let behaviour = Behaviour { round_trip: Duration::from_millis(3), ..Behaviour::default() };
    for site in both_ways(|| Site::slow(behaviour.clone())) {
        let mount = &site.mount(&[]);
        for round in 0..8 {
            fs::write(mount.path("last.pt"), bytes(1, SIZE)).unwrap();
            fs::write(mount.path("last.tmp"), bytes(2, SIZE + 1)).unwrap();
            // In every other round, the opens find a copy that is begun but not whole.
            if round % 2 == 1 {
                site.outwait(Duration::ZERO);
                File::open(mount.path("last.pt")).unwrap();
            }
            let reader = |delay: u64| {
                thread::sleep(Duration::from_millis(delay));
                let file = File::open(mount.path("last.pt")).unwrap();
                eventually("it is replaced", || !site.behind("last.tmp").exists());
                let read = read_all(&file).unwrap();
                assert!(read == bytes(1, SIZE) || read == bytes(2, SIZE + 1), "versions are mixed");
                assert_eq!(file.metadata().unwrap().len(), read.len() as u64);
            };
            thread::scope(|scope| {
                (0..6).for_each(|i| drop(scope.spawn(move || reader(8 * i + round))));
                fs::rename(mount.path("last.tmp"), mount.path("last.pt")).unwrap();
            });
        }
    }
}

#[test]
fn a_temporary_file_works_after_its_unlink() {
    for site in both_ways(Site::remote) {
        let mount = site.mount(&[]);
        let file = File::create_new(mount.path("temporary")).unwrap();
        fs::remove_file(mount.path("temporary")).unwrap();
        file.write_all_at(b"still here", 0).unwrap();
        file.set_len(5).unwrap();
        file.set_permissions(fs::Permissions::from_mode(0o600)).unwrap();
        file.sync_all().unwrap();
        assert_eq!(read_all(&file).unwrap(), b"still");
        let metadata = file.metadata().unwrap();
        assert_eq!((metadata.len(), metadata.mode() & 0o777), (5, 0o600));
    }
}

#[test]
fn o_direct_reads_and_writes() {
    #[repr(align(4096))]
    struct Block([u8; 64 * KIB]);

    for site in both_ways(Site::remote) {
        site.put("file", &bytes(1, LARGE));
        let mount = site.mount(&[]);
        let direct = |write| {
            File::options().read(true).write(write).custom_flags(libc::O_DIRECT).open(mount.path("file"))
        };
        let (mut block, mut expected) = (Box::new(Block([0; 64 * KIB])), bytes(1, LARGE));
        for _cold_then_warm in 0..2 {
            direct(false).unwrap().read_exact_at(&mut block.0, MIB as u64).unwrap();
            assert_same(&block.0, &expected[MIB..][..64 * KIB], "a direct read");
            mount.command("warm", "file");
        }
        direct(true).unwrap().write_all_at(&block.0, 0).unwrap();
        expected[..64 * KIB].copy_from_slice(&block.0);
        assert_same(&mount.read("file"), &expected, "after a direct write");
    }
}

#[test]
fn a_lock_taken_by_a_reader_excludes_a_writer() {
    for site in both_ways(Site::remote) {
        site.put("database", &bytes(1, LARGE));
        let mount = site.mount(&[]);
        mount.command("warm", "database");
        let reader = File::open(mount.path("database")).unwrap();
        reader.try_lock_shared().unwrap();
        let writer = File::options().write(true).open(mount.path("database")).unwrap();
        assert!(matches!(writer.try_lock(), Err(TryLockError::WouldBlock)));
    }
}

#[test]
fn a_program_runs_from_the_mount() {
    for site in both_ways(Site::remote) {
        fs::copy("/bin/sh", site.behind("sh")).unwrap();
        let mount = site.mount(&[]);
        for _cold_then_warm in 0..2 {
            assert_eq!(succeed(Command::new(mount.path("sh")).args(["-c", "echo hello"])), "hello\n");
        }
    }
}

#[test]
fn a_running_program_is_not_overwritten() {
    for site in both_ways(Site::remote) {
        let size = fs::copy("/bin/cat", site.behind("cat")).unwrap();
        let mount = site.mount(&[]);
        let mut program = Command::new(mount.path("cat")).stdin(Stdio::piped()).spawn().unwrap();
        for flags in [OFlags::WRONLY, OFlags::RDWR | OFlags::TRUNC, OFlags::RDONLY | OFlags::TRUNC] {
            let opened = rustix::fs::open(mount.path("cat"), flags, Mode::empty());
            assert_eq!(opened.err(), Some(rustix::io::Errno::TXTBSY), "{flags:?}");
            assert_eq!(fs::metadata(site.behind("cat")).unwrap().len(), size, "{flags:?}");
        }
        assert!(program.wait().unwrap().success());
    }
}
