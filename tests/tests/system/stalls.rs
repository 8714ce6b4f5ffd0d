//! When one thing is stuck or used up, only the calls that need it wait.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::thread;

use foreread_tests::{
    Behaviour, LARGE, LoopDisk, MIB, Mount, SMALL, Site, both_ways, bytes, eventually, names, read_range,
    unfinished,
};
use rustix::process::{Resource, Rlimit, setrlimit};

#[test]
#[ignore = "needs root"]
fn a_frozen_cache_disk_holds_up_nothing() {
    for mut site in both_ways(|| Site::slow(Behaviour::default())) {
        ["hit", "removed"].iter().for_each(|name| site.put(name, &bytes(1, SMALL)));
        site.put("large", &bytes(2, LARGE));
        // More than the mount has threads to lose.
        let cold = site.dataset("cold", 300, 5000);
        let disk = LoopDisk::mount(&site.scratch("disk"));
        site.cache = site.scratch("disk/cache");
        site.rest();
        let mount = site.mount(&["--cache-size", "32MiB", "--min-free", "0"]);
        mount.command("warm", "hit");
        mount.command("warm", "removed");

        disk.freeze();
        let after_a_miss = |job: &dyn Fn()| {
            mount.check(&cold[0], 0, 5000);
            job();
        };
        let stuck = unfinished(
            &[
                ("misses, twice", &|| (0..2).for_each(|_| mount.check_dataset(&cold, 5000))),
                ("a large miss", &|| mount.check("large", 2, LARGE)),
                ("a hit", &|| after_a_miss(&|| mount.check("hit", 1, SMALL))),
                ("ls", &|| after_a_miss(&|| assert_eq!(names(mount.path("cold")).len(), cold.len()))),
                ("status", &|| after_a_miss(&|| drop(mount.status()))),
                ("a write", &|| fs::write(mount.path("written"), bytes(3, LARGE)).unwrap()),
                ("an unlink", &|| fs::remove_file(mount.path("removed")).unwrap()),
            ],
            || disk.thaw(),
        );
        assert!(stuck.is_empty(), "these waited for the disk: {stuck:?}");
        mount.check("written", 3, LARGE);
        mount.check_dataset(&cold, 5000);
    }
}

/// While `stalled` waits on the source, a directory is renamed, and other files are read and written.
fn others_go_on_beside(stall: impl Fn(&Site), stalled: impl Fn(&Mount) + Sync) {
    let site = Site::slow(Behaviour::default());
    site.dataset("big", 300, 0);
    site.put("large", &bytes(1, LARGE));
    site.put("step.tmp/model.pt", b"weights");
    let cold = site.dataset("cold", 5, SMALL);
    let mount = site.mount(&[]);
    stall(&site);
    thread::scope(|scope| {
        scope.spawn(|| stalled(&mount));
        eventually("the source holds a call", || site.nas().counters().held > 0);
        let after_the_rename = |job: &dyn Fn()| {
            // The rename gets a head start, but they do not wait for it to end.
            thread::sleep(std::time::Duration::from_millis(300));
            job();
        };
        let stuck = unfinished(
            &[
                ("the rename", &|| fs::rename(mount.path("step.tmp"), mount.path("step")).unwrap()),
                ("misses", &|| after_the_rename(&|| mount.check_dataset(&cold, SMALL))),
                ("a write", &|| after_the_rename(&|| fs::write(mount.path("cold/new"), b"new").unwrap())),
                ("status", &|| after_the_rename(&|| drop(mount.status()))),
            ],
            || site.heal(),
        );
        assert!(stuck.is_empty(), "these waited: {stuck:?}");
    });
    assert_eq!(mount.read("step/model.pt"), b"weights");
}

#[test]
fn a_long_listing_holds_up_neither_a_directory_rename_nor_misses() {
    others_go_on_beside(
        |site| site.nas().pause_listings(),
        |mount| assert_eq!(names(mount.path("big")).len(), 300),
    );
}

#[test]
fn a_stuck_read_holds_up_neither_a_directory_rename_nor_misses() {
    others_go_on_beside(
        |site| site.nas().set(|nas| nas.pause_reads_at = Some(2 * MIB as u64)),
        |mount| mount.check("large", 1, LARGE),
    );
}

#[test]
fn hundreds_of_unlinked_open_files_do_not_use_up_256_descriptors() {
    const FILES: usize = 400;
    const FAR: usize = 40 * MIB;
    let site = Site::local();
    site.put("data/other", b"other");
    for i in 0..FILES {
        File::create(site.behind(format!("data/{i}")))
            .unwrap()
            .write_all_at(&bytes(i as u64, 9), FAR as u64)
            .unwrap();
    }
    let mut command = site.mount_command(&["--cache-size", "4MiB", "--memory", "4MiB"]);
    let limit = Rlimit { current: Some(256), maximum: Some(256) };
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
    let mount = Mount::start(&site, command);

    let open: Vec<_> = (0..FILES).map(|i| File::open(mount.path(format!("data/{i}"))).unwrap()).collect();
    for i in 0..FILES {
        fs::remove_file(mount.path(format!("data/{i}")))
            .unwrap_or_else(|error| panic!("unlink {i}: {error}"));
    }
    assert_eq!(mount.read("data/other"), b"other");
    assert_eq!(names(mount.path("data")), ["other"]);
    fs::write(mount.path("data/new"), b"new").unwrap();
    mount.status();
    // The server cannot keep more files than it has descriptors. One that it let go is stale, as on NFS.
    let mut readable = 0;
    for (i, file) in open.iter().enumerate() {
        match read_range(file, FAR, 9) {
            Ok(read) => {
                assert_eq!(read, bytes(i as u64, 9), "file {i}");
                readable += 1;
            }
            Err(error) => assert_eq!(error.raw_os_error(), Some(libc::ESTALE), "file {i}"),
        }
    }
    assert!(readable >= 64, "only {readable} files can still be read");
}
