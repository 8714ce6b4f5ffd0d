//! Descriptors, disk and memory stay within their limits.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::thread;
use std::time::Duration;

use foreread_tests::{
    Behaviour, KIB, MIB, Mount, Random, SMALL, Site, Tmpfs, assert_same, both_ways, bytes, eventually, names,
    read_all, resident_memory,
};
use rustix::process::{Resource, Rlimit, setrlimit};

/// A copy is unlinked a moment after its room is given to the next one.
const IN_TRANSIT: usize = 2 * MIB;

/// The largest value that `measure` gave while `work` ran.
fn peak(measure: impl Fn() -> usize, work: impl FnOnce() + Send) -> usize {
    thread::scope(|scope| {
        let (worker, mut peak) = (scope.spawn(work), 0);
        while !worker.is_finished() {
            peak = peak.max(measure());
            thread::sleep(Duration::from_millis(20));
        }
        peak.max(measure())
    })
}

fn on_disk(mount: &Mount) -> usize {
    // A copy that is gone by the end of the walk may have made room for one that was counted too.
    let objects = mount.objects().into_iter().filter(|(path, _)| path.exists());
    objects.map(|(_, metadata)| metadata.blocks() as usize * 512).sum()
}

#[test]
fn it_works_with_256_descriptors() {
    for site in
        both_ways(|| Site::slow(Behaviour { round_trip: Duration::from_millis(1), ..Behaviour::default() }))
    {
        let files = site.dataset("data", 400, 5000);
        let scattered: Vec<_> = (0..300).map(|i| site.dataset(&format!("directories/{i}"), 1, 10)).collect();
        (0..300).for_each(|i| {
            File::create(site.behind(format!("large{i}"))).unwrap().set_len(2 * MIB as u64).unwrap()
        });
        let mut command = site.mount_command(&["--cache-size", "16MiB"]);
        let limit = Rlimit { current: Some(256), maximum: Some(256) };
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
        let mount = Mount::start(&site, command);

        assert_eq!(names(mount.path("data")).len(), 400);
        mount.command("warm", "data");
        let open: Vec<_> = files.iter().map(|name| File::open(mount.path(name)).unwrap()).collect();
        scattered.iter().for_each(|files| mount.check_dataset(files, 10));
        for (seed, file) in (0..).zip(open) {
            assert_same(&read_all(&file).unwrap(), &bytes(seed, 5000), seed);
        }
        let large: Vec<_> = (0..300).map(|i| File::open(mount.path(format!("large{i}"))).unwrap()).collect();
        large.iter().step_by(10).for_each(|file| file.read_exact_at(&mut [0; 10], 1_500_000).unwrap());
        assert_eq!(mount.total("source_errors") + mount.total("cache_faults"), 0);
    }
}

#[test]
fn tiny_files_are_charged_what_they_take() {
    let site = Site::remote();
    let files = site.dataset("tiny", 1500, 10);
    let mount = site.mount(&["--cache-size", "1MiB"]);
    let peak = peak(|| on_disk(&mount), || mount.check_dataset(&files, 10));
    assert!((1..=MIB + IN_TRANSIT).contains(&peak), "{peak} bytes on disk");
    eventually("the cache is within its size", || on_disk(&mount) <= MIB);
}

#[test]
fn a_file_larger_than_the_cache_is_read_within_it() {
    for site in both_ways(Site::remote) {
        site.put("huge", &bytes(1, 40 * MIB));
        let mount = site.mount(&["--cache-size", "8MiB", "--memory", "4MiB"]);
        let peak = peak(|| on_disk(&mount), || (0..2).for_each(|_| mount.check("huge", 1, 40 * MIB)));
        assert!(peak <= 8 * MIB, "{peak} bytes on disk");
    }
}

#[test]
#[ignore = "needs root"]
fn evicted_files_that_are_still_open_count() {
    const SIZE: usize = 900 * KIB;
    for mut site in both_ways(Site::remote) {
        let files = site.dataset("data", 60, SIZE);
        let disk = Tmpfs::mount(&site.scratch("disk"), "size=256m");
        site.cache = site.scratch("disk/cache");
        let mount = site.mount(&["--cache-size", "8MiB", "--memory", "2MiB", "--min-free", "0"]);
        let mut open = Vec::new();
        for (seed, name) in (0..).zip(&files) {
            mount.check(name, seed, SIZE);
            open.push(File::open(mount.path(name)).unwrap());
            if seed % 10 == 9 {
                mount.command("evict", "data");
            }
            let index: u64 = names(&site.cache)
                .iter()
                .map(|name| site.cache.join(name).metadata().map_or(0, |m| m.len()))
                .sum();
            assert!(disk.used() - index as usize <= 8 * MIB + IN_TRANSIT, "{} bytes on disk", disk.used());
        }
        for (seed, file) in (0..).zip(open) {
            assert_same(&read_all(&file).unwrap(), &bytes(seed, SIZE), seed);
        }
    }
}

#[test]
fn memory_holds_with_1000_large_files_read_at_random() {
    const MEMORY: usize = 16 * MIB;
    /// Thread stacks, buffers in flight and what the allocator keeps.
    const OVERHEAD: usize = 48 * MIB;
    let site = Site::slow(Behaviour::default());
    let place = |i: usize| (Random(i as u64).below(1000) * MIB) as u64;
    for i in 0..1000 {
        let file = File::create(site.behind(i.to_string())).unwrap();
        file.set_len(1 << 30).unwrap();
        file.write_all_at(&bytes(i as u64, 4096), place(i)).unwrap();
    }
    let mount = &site.mount(&["--cache-size", "32MiB", "--memory", "16MiB"]);
    let server = mount.server_pid();
    let idle = resident_memory(server);
    let reader = |first: usize| {
        // Each reader keeps its last files open, as an HDF5 loader does.
        let mut open = std::collections::VecDeque::new();
        for i in (first..1000).step_by(8) {
            let (file, mut page) = (File::open(mount.path(i.to_string())).unwrap(), [0; 4096]);
            file.read_exact_at(&mut page, place(i)).unwrap();
            assert_same(&page, &bytes(i as u64, 4096), i);
            open.push_front(file);
            open.truncate(40);
        }
    };
    let readers = || thread::scope(|scope| (0..8).for_each(|first| drop(scope.spawn(move || reader(first)))));
    let grown = peak(|| resident_memory(server), readers).saturating_sub(idle);
    assert!(grown <= MEMORY + OVERHEAD, "the server grew by {} MiB", grown / MIB);
}

#[test]
fn closed_files_leave_no_handles() {
    for site in both_ways(Site::remote) {
        let files = site.dataset("data", 50, SMALL);
        let mount = site.mount(&[]);
        mount.check_dataset(&files, SMALL);
        mount.check_dataset(&files, SMALL);
        std::fs::write(mount.path("written"), b"bytes").unwrap();
        eventually("no handle is open", || mount.status()["open_handles"] == 0);
    }
}
