//! Races a shuffled epoch and a large read over real NFS. `bench/nfs` runs it in a guest, with the versions to race.
//!
//! The guest's emulated core is slow, so time is stretched 25 times: a round trip of 125 ms and 40 files a second
//! stand for 5 ms and 1,000.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use foreread_predictor::order::Order;
use foreread_tests::{KIB, MIB, Site, assert_same, bytes, names, succeed};

const FILES: usize = 2000;
const SIZE: usize = 16 * KIB;
/// A target that is not expected to keep up is timed on the start of the epoch.
const SAMPLE: usize = 160;
const BATCH: usize = 4;
const WORKERS: usize = 4;
const STEP: Duration = Duration::from_millis(100);
const ONE_WAY: &str = "62.5ms";
const A_TENTH: [&str; 4] = ["--cache-size", "3200KiB", "--memory", "2MiB"];
/// Leaves NFS's own cache as much room as those two budgets together.
const FSC_DISK_KIB: usize = 6000;
const LARGE_SIZE: usize = 96 * MIB;
const LINK_BYTES_PER_SECOND: usize = 3_000_000;

fn shell(command: &str) {
    succeed(Command::new("sh").args(["-ec", command]));
}

/// A new NFS mount, with nothing in its caches. The link is fast until [`Nfs::race`].
struct Nfs;

impl Nfs {
    fn mount(version: &str, options: &str) -> Nfs {
        let (path, locks) = if version == "3" { ("/export", ",nolock") } else { ("/", "") };
        shell(&format!("mount.nfs 127.0.0.1:{path} /nfs -o vers={version}{locks}{options}"));
        Nfs
    }

    /// The calls made so far, by name.
    fn calls(&self) -> BTreeMap<String, f64> {
        let stats = fs::read_to_string("/proc/self/mountstats").unwrap();
        let parse = |line: &str| {
            let (name, figures) = line.trim().split_once(": ")?;
            Some((name.to_owned(), figures.split(' ').next()?.parse().ok()?))
        };
        stats.split_once("per-op statistics").unwrap().1.lines().filter_map(parse).collect()
    }

    /// Runs `job` on a slow link, and prints the share that it returns with its calls for each of `units`.
    fn race(&self, label: &str, link: &str, units: usize, job: impl FnOnce() -> f64) {
        let before = self.calls();
        shell(&format!("/opt/tc qdisc add dev lo root netem delay {ONE_WAY} limit 100000 {link}"));
        let share = job();
        let (mut total, mut frequent) = (0.0, String::new());
        for (name, count) in self.calls() {
            let each = (count - before[&name]) / units as f64;
            total += each;
            if each >= 0.02 {
                frequent += &format!(" {name} {each:.2}");
            }
        }
        shell("/opt/tc qdisc del dev lo root");
        println!("{label:<28} {share:.2}; {total:.2} calls:{frequent}");
    }
}

impl Drop for Nfs {
    fn drop(&mut self) {
        shell("umount -l /nfs");
    }
}

/// Reads as a DataLoader does, with each worker two batches ahead. Returns files a second.
fn epoch(root: &Path, files: &[PathBuf], seed: u64, count: usize) -> f64 {
    assert_eq!(names(root.join("train")).len(), FILES);
    let (order, content) = (&Order::torch(seed, 0).indices(FILES as u32)[..count], &bytes(0, SIZE));
    let start = Instant::now();
    thread::scope(|scope| {
        let start_worker = |worker| {
            let (done, batches) = sync_channel(1);
            scope.spawn(move || {
                for batch in order.chunks(BATCH).skip(worker).step_by(WORKERS) {
                    for path in batch.iter().map(|&i| root.join(&files[i as usize])) {
                        assert_same(&read(&path), content, &path);
                    }
                    done.send(()).unwrap();
                }
            });
            batches
        };
        let workers: Vec<_> = (0..WORKERS).map(start_worker).collect();
        for batches in workers.iter().cycle().take(count / BATCH) {
            batches.recv().unwrap();
            thread::sleep(STEP);
        }
    });
    count as f64 / start.elapsed().as_secs_f64()
}

/// With no `stat`, which would cost bare NFS a call.
fn read(path: &Path) -> Vec<u8> {
    let mut content = vec![0; SIZE];
    io::Read::read_exact(&mut File::open(path).unwrap(), &mut content).unwrap();
    content
}

/// Returns the share of the link that it used.
fn large_read(root: &Path) -> f64 {
    let start = Instant::now();
    shell(&format!("dd if={}/large of=/dev/null bs=1M", root.display()));
    LARGE_SIZE as f64 / start.elapsed().as_secs_f64() / LINK_BYTES_PER_SECOND as f64
}

fn start_cachefilesd() {
    shell(&format!(
        "mkfs.ext4 -q -b 4096 -m 0 -N 1024 -O ^has_journal /dev/ram0 {FSC_DISK_KIB}k
        mkdir /fsc
        mount /dev/ram0 /fsc
        echo 'dir /fsc' >/etc/cachefilesd.conf
        cachefilesd"
    ));
}

fn main() {
    let mut site = Site::local();
    (site.backing, site.source) = ("/export".into(), "/nfs".into());
    let files: Vec<PathBuf> = (0..FILES).map(|i| format!("train/{i:06}.jpg").into()).collect();
    let content = bytes(0, SIZE);
    files.iter().for_each(|name| site.put(name, &content));
    File::create(site.behind("large")).unwrap().set_len(LARGE_SIZE as u64).unwrap();
    let local = epoch(&site.backing, &files, 0, SAMPLE);
    println!(
        "local disk: {local:.1} files a second. Below: shares of that or of the link, and calls a file or MiB"
    );
    start_cachefilesd();
    let link = format!("rate {LINK_BYTES_PER_SECOND}bps");
    for version in env::args().skip(1) {
        let race_epoch = |nfs: &Nfs, target: &str, root: &Path, seed, count| {
            nfs.race(&format!("v{version} {target}"), "", count, || epoch(root, &files, seed, count) / local);
        };
        let race_large = |nfs: &Nfs, target: &str, root: &Path| {
            nfs.race(&format!("v{version} {target}, large"), &link, LARGE_SIZE / MIB, || large_read(root));
        };
        let nfs = Nfs::mount(&version, "");
        race_epoch(&nfs, "bare", &site.source, 0, SAMPLE);
        race_large(&nfs, "bare", &site.source);
        drop(nfs);

        // A cold epoch could gain nothing, so this cache gets a whole one first, on a fast link.
        let nfs = Nfs::mount(&version, ",fsc");
        files.iter().for_each(|name| drop(read(&site.source.join(name))));
        drop(nfs);
        race_epoch(&Nfs::mount(&version, ",fsc"), "fsc, second epoch", &site.source, 1, SAMPLE);

        let nfs = Nfs::mount(&version, "");
        site.cache = site.scratch(&format!("cache-{version}"));
        let mount = site.mount(&A_TENTH);
        race_epoch(&nfs, "foreread", &site.mountpoint, 0, if version == "4.0" { SAMPLE } else { FILES });
        mount.unmount();
        site.cache = site.scratch(&format!("roomy-cache-{version}"));
        let mount = site.mount(&["--cache-size", "256MiB"]);
        race_large(&nfs, "foreread", &site.mountpoint);
        mount.unmount();
    }
}
