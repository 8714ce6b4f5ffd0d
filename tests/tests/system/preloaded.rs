//! The kernel gets a small planned file at its open. That saves requests, and changes nothing that a reader sees.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use foreread_fuse_shim::is_linux_before;
use foreread_tests::{
    Behaviour, KIB, Mapping, Mount, Random, Site, assert_same, bytes, eventually, read_all, unfinished,
};
use rustix::process::{Pid, Signal, kill_process};

const FILES: usize = 8;
/// It ends within a page.
const SIZE: usize = 10 * KIB + 7;

fn site() -> (Site, Vec<PathBuf>) {
    let site = Site::slow(Behaviour::default());
    let samples = site.dataset("train", FILES, SIZE);
    site.outwait(Duration::ZERO);
    (site, samples)
}

/// Every file stays trusted, whatever happens to its neighbours. None fits on disk, so none is passed through.
fn mount<'a>(site: &'a Site, samples: &[PathBuf]) -> Mount<'a> {
    let mount = site.mount(&["--metadata-ttl", "60s", "--cache-size", "1KiB"]);
    read_into_memory(&mount, samples);
    mount
}

fn read_into_memory(mount: &Mount, samples: &[PathBuf]) {
    eventually("all are hits", || {
        let fetched = mount.total("source_bytes_read");
        samples.iter().for_each(|name| drop(mount.read(name)));
        mount.total("source_bytes_read") == fetched
    });
    // Only an inode's first open preloads it, and a release comes some time after its close.
    eventually("all are released", || mount.status()["open_handles"] == 0);
}

fn signal_server(mount: &Mount) -> impl Fn(Signal) {
    let server = Pid::from_raw(mount.server_pid() as i32).unwrap();
    move |signal| kill_process(server, signal).unwrap()
}

#[test]
fn its_reads_need_no_server_even_after_a_second_open() {
    let (site, samples) = site();
    let mount = mount(&site, &samples);
    let expected = fs::read(site.behind(&samples[0])).unwrap();
    let file = File::open(mount.path(&samples[0])).unwrap();
    let _second = File::open(mount.path(&samples[0])).unwrap();
    if is_linux_before([6, 11]) {
        // Nothing is preloaded there, as the kernel would leave its own old memory in the file's last page.
        return assert_same(&read_all(&file).unwrap(), &expected, "the sample");
    }
    // The kernel forgot the attributes when it dropped an earlier reader's pages.
    file.metadata().unwrap();
    let signal = signal_server(&mount);
    signal(Signal::STOP);
    let read = || assert_same(&read_all(&file).unwrap(), &expected, "the sample");
    assert_eq!(unfinished(&[("read", &read)], || signal(Signal::CONT)), [""; 0]);
}

#[test]
fn an_open_reader_sees_each_change_through_the_mount_at_once() {
    fn for_writing(path: &Path) -> File {
        File::options().write(true).open(path).unwrap()
    }
    let changes: [fn(&Path); 6] = [
        |path| fs::write(path, bytes(9, SIZE)).unwrap(),
        |path| fs::write(path, bytes(9, SIZE - 5000)).unwrap(),
        |path| for_writing(path).write_all_at(b"past the end", SIZE as u64 + 100).unwrap(),
        |path| for_writing(path).set_len(100).unwrap(),
        |path| File::options().read(true).write(true).open(path).unwrap().write_all_at(b"new", 5000).unwrap(),
        |path| {
            fs::hard_link(path, path.with_extension("link")).unwrap();
            for_writing(&path.with_extension("link")).write_all_at(b"new", 5000).unwrap();
        },
    ];
    let (site, samples) = site();
    let mount = mount(&site, &samples);
    for (name, change) in samples.iter().zip(changes) {
        let file = File::open(mount.path(name)).unwrap();
        change(&mount.path(name));
        assert_same(&read_all(&file).unwrap(), &fs::read(site.behind(name)).unwrap(), name);
    }
}

#[test]
fn a_lock_shows_a_rewrite_that_kept_the_length_and_the_mtime() {
    let (site, samples) = site();
    let mount = mount(&site, &samples);
    let file = File::open(mount.path(&samples[0])).unwrap();
    let behind = File::options().write(true).open(site.behind(&samples[0])).unwrap();
    let mtime = behind.metadata().unwrap().modified().unwrap();
    behind.write_all_at(&bytes(9, SIZE), 0).unwrap();
    behind.set_modified(mtime).unwrap();
    file.lock_shared().unwrap();
    assert_same(&read_all(&file).unwrap(), &bytes(9, SIZE), "the sample");
}

#[test]
fn a_new_version_has_nothing_of_the_pages_that_a_mapping_left() {
    let (site, samples) = site();
    let mount = mount(&site, &samples);
    let sizes = [SIZE - 5000, SIZE - 1, SIZE, SIZE + 5000];
    for (name, size) in samples.iter().zip(sizes) {
        // A handle that may write is not preloaded, so its pages outlast it.
        let handle = File::options().read(true).write(true).open(mount.path(name)).unwrap();
        Mapping::new(&handle, false).unwrap().read().unwrap();
        drop(handle);
        fs::write(site.behind(name), bytes(9, size)).unwrap();
    }
    site.rest();
    mount.command("refresh", "");
    read_into_memory(&mount, &samples);
    samples.iter().zip(sizes).for_each(|(name, size)| mount.check(name, 9, size));
}

/// A notice about an inode's pages waits for their reads in flight, and must never keep those from being answered.
#[test]
fn readers_that_open_and_map_the_same_files_at_once_all_finish_though_the_server_is_killed() {
    const ROUNDS: usize = 400;
    let (site, samples) = site();
    let mount = mount(&site, &samples);
    let expected: Vec<_> = samples.iter().map(|name| fs::read(site.behind(name)).unwrap()).collect();
    let paths: Vec<_> = samples.iter().map(|name| mount.path(name)).collect();
    let has_restarted = AtomicBool::new(false);
    let read_at_random = |seed: u64| {
        let mut random = Random(seed);
        for round in (0..).take_while(|&round| round < ROUNDS || !has_restarted.load(SeqCst)) {
            let index = random.below(FILES);
            let file = File::open(&paths[index]).unwrap();
            let read =
                if round % 8 > 0 { read_all(&file) } else { Mapping::new(&file, false).unwrap().read() };
            assert_same(&read.unwrap(), &expected[index], &paths[index]);
        }
    };
    thread::scope(|scope| {
        (0..8).for_each(|seed| drop(scope.spawn(move || read_at_random(seed))));
        let restart = scope.spawn(|| {
            eventually("the readers are under way", || mount.total("opens") > ROUNDS as u64);
            mount.await_restart(mount.kill_server());
        });
        let restarted = restart.join();
        has_restarted.store(true, SeqCst);
        restarted.unwrap();
    });
}
