//! A long run: 32 readers check every byte beside a writer, while the server is killed at random.
//!
//! usage: `cargo run --release -p foreread-tests --example soak -- SECONDS [mount's flags]`
//!
//! The kills stop after 60% of the time, so that one server lives long enough for a leak to show.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use foreread_predictor::order::Order;
use foreread_tests::{
    Behaviour, KIB, LARGE, MIB, Mapping, Mount, Random, Site, bytes, names, resident_memory,
};

const READERS: usize = 32;
const FILES: usize = 2048;
/// Between one reader's files. It keeps the run light enough to share a machine.
const PACE: Duration = Duration::from_millis(250);
const SAMPLES: u32 = 40;
const CACHE: [&str; 6] = ["--cache-size", "32MiB", "--memory", "16MiB", "--metadata-ttl", "15s"];

fn size(file: usize) -> usize {
    if file.is_multiple_of(256) { LARGE } else { 4 * KIB + file * 37 }
}

/// A checkpoint begins with its number, from which the rest follows.
fn checkpoint(number: u64) -> Vec<u8> {
    [&number.to_le_bytes()[..], &bytes(number, if number.is_multiple_of(4) { 2 * MIB } else { 200 * KIB })]
        .concat()
}

struct Soak<'a> {
    site: &'a Site,
    mount: Mount<'a>,
    files: Vec<PathBuf>,
    start: Instant,
    length: Duration,
    reads: AtomicU64,
    wrong: AtomicU64,
    read_errors: AtomicU64,
    saved: AtomicU64,
    write_errors: AtomicU64,
    kills: AtomicU64,
}

impl Soak<'_> {
    fn is_running(&self) -> bool {
        self.start.elapsed() < self.length
    }

    fn judge(&self, what: &str, is_right: io::Result<bool>) {
        let (count, complaint) = match is_right {
            Ok(true) => {
                self.reads.fetch_add(1, Relaxed);
                return;
            }
            Ok(false) => (&self.wrong, "wrong bytes".to_owned()),
            Err(error) => (&self.read_errors, error.to_string()),
        };
        if count.fetch_add(1, Relaxed) < 20 {
            println!("at {:.0?}, {what}: {complaint}", self.start.elapsed());
        }
    }

    fn read(&self, reader: usize) {
        let mut random = Random(reader as u64);
        let epochs = (0..).flat_map(|epoch| Order::torch(epoch, 0).indices(FILES as u32));
        for file in epochs.skip(reader).step_by(READERS).take_while(|_| self.is_running()) {
            let (path, expected) =
                (self.mount.path(&self.files[file as usize]), bytes(file.into(), size(file as usize)));
            let read = match random.below(8) {
                0 => File::open(&path).and_then(|file| Mapping::new(&file, false)?.read()),
                _ => fs::read(&path),
            };
            self.judge(&path.to_string_lossy(), read.map(|read| read == expected));
            if random.below(100) == 0 {
                let saved = self.saved.load(Relaxed);
                let is_right = |read: Vec<u8>| {
                    let number = read.first_chunk().map_or(0, |head| u64::from_le_bytes(*head));
                    number >= saved && read == checkpoint(number)
                };
                self.judge("the checkpoint", fs::read(self.mount.path("run/last.pt")).map(is_right));
            }
            sleep(PACE);
        }
    }

    fn write(&self) {
        for number in (1..).take_while(|_| self.is_running()) {
            let save = || {
                let mut file = File::create(self.mount.path("run/last.tmp"))?;
                file.write_all(&checkpoint(number))?;
                file.sync_all()?;
                drop(file);
                fs::rename(self.mount.path("run/last.tmp"), self.mount.path("run/last.pt"))
            };
            match save() {
                Ok(()) => {
                    self.saved.store(number, Relaxed);
                    let on_source = fs::read(self.site.behind("run/last.pt"));
                    self.judge(
                        "the checkpoint on the source",
                        on_source.map(|read| read == checkpoint(number)),
                    );
                }
                // A write that a kill interrupts may fail.
                Err(error) => {
                    println!("at {:.0?}, the writer: {error}", self.start.elapsed());
                    self.write_errors.fetch_add(1, Relaxed);
                }
            }
            sleep(4 * PACE);
        }
    }

    fn kill(&self) {
        let mut random = Random(self.length.as_secs());
        loop {
            sleep(Duration::from_secs(1) + (self.length / 40).mul_f64(random.below(1000) as f64 / 1000.0));
            if self.start.elapsed() > self.length.mul_f64(0.6) {
                return;
            }
            self.kills.fetch_add(1, Relaxed);
            self.mount.await_restart(self.mount.kill_server());
        }
    }

    /// The KiB of memory and the descriptors of the server, and then of the supervisor.
    fn sample(&self) -> [usize; 4] {
        let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
        let (server, supervisor) = (self.mount.server_pid(), self.mount.supervisor_pid());
        [
            resident_memory(server) / KIB,
            descriptors(server),
            resident_memory(supervisor) / KIB,
            descriptors(supervisor),
        ]
    }
}

/// Compares the peaks of the two halves of the last server's life.
fn is_flat(samples: &[[usize; 4]]) -> bool {
    let last_server = &samples[samples.len() * 13 / 20..];
    let (early, late) = last_server.split_at(last_server.len() / 2);
    let peak = |samples: &[[usize; 4]], column: usize| {
        samples.iter().map(|sample| sample[column]).max().unwrap_or(0)
    };
    // Some room for what happens to be in flight at a sample.
    let slack = [8 * KIB, 2 * READERS, KIB, 4];
    (0..4).all(|column| peak(late, column) <= peak(early, column) * 11 / 10 + slack[column])
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let Some(length) = arguments.first().and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs)
    else {
        eprintln!("usage: soak SECONDS [mount's flags]");
        return ExitCode::from(2);
    };
    let (round_trip, attribute_cache) = (Duration::from_millis(5), Duration::from_secs(3));
    let mut site = Site::slow(Behaviour { round_trip, attribute_cache, ..Behaviour::default() });
    site.time_limit += length;
    let files: Vec<_> = (0..FILES).map(|file| PathBuf::from(format!("train/{file:05}.jpg"))).collect();
    (0..FILES).for_each(|file| site.put(&files[file], &bytes(file as u64, size(file))));
    site.put("run/last.pt", &checkpoint(0));
    let flags: Vec<_> = CACHE.into_iter().chain(arguments[1..].iter().map(String::as_str)).collect();
    let mount = site.mount(&flags);
    assert_eq!(names(mount.path("train")).len(), FILES);

    let [reads, wrong, read_errors, saved, write_errors, kills] = [0; 6].map(AtomicU64::new);
    let start = Instant::now();
    let soak = &Soak {
        site: &site,
        mount,
        files,
        start,
        length,
        reads,
        wrong,
        read_errors,
        saved,
        write_errors,
        kills,
    };
    let mut samples = Vec::new();
    thread::scope(|scope| {
        (0..READERS).for_each(|reader| drop(scope.spawn(move || soak.read(reader))));
        scope.spawn(|| soak.write());
        scope.spawn(|| soak.kill());
        println!("seconds     reads  kills  server KiB  descriptors  supervisor KiB  descriptors");
        for sample in 1..=SAMPLES {
            sleep((length * sample / SAMPLES).saturating_sub(start.elapsed()));
            let sample @ [a, b, c, d] = soak.sample();
            let (seconds, reads, kills) =
                (start.elapsed().as_secs(), soak.reads.load(Relaxed), soak.kills.load(Relaxed));
            println!("{seconds:7} {reads:9} {kills:6} {a:11} {b:12} {c:15} {d:12}");
            samples.push(sample);
        }
    });

    let [reads, wrong, read_errors, saved, write_errors, kills] =
        [&soak.reads, &soak.wrong, &soak.read_errors, &soak.saved, &soak.write_errors, &soak.kills]
            .map(|n| n.load(Relaxed));
    let flat = is_flat(&samples);
    println!("{reads} right reads, {wrong} wrong, {read_errors} reader errors");
    println!(
        "{saved} checkpoints, {write_errors} writer errors, {kills} kills; memory and descriptors flat: {flat}"
    );
    if wrong + read_errors == 0 && write_errors <= kills && kills > 0 && flat {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
