//! Measures a source as a job meets it: the time to open a file and read its start, and how many readers at
//! once still add speed. No file is read twice, since the second read would come from this machine's RAM.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use foreread_proto::units::{format_count, format_duration, format_rate};

use super::Finding;
use crate::paths::shown;
use crate::preflight;

const READERS: [usize; 4] = [4, 16, 64, 128];
const FILES_FOR_EACH_READER: usize = 6;
const LATENCY_SAMPLES: usize = 15;
/// About one photograph.
const BYTES_OF_EACH_FILE: u64 = 128 << 10;

const SEARCH_TIME: Duration = Duration::from_secs(5);
/// Past this, the source is taken to hang.
const PATIENCE: Duration = Duration::from_secs(60);

/// A local SSD is quicker than this, and no NAS is.
const LOCAL_LATENCY: Duration = Duration::from_micros(200);
/// More readers count as useful if they add this much speed.
const USEFUL_GAIN: f64 = 1.2;

pub fn measure(source: PathBuf) -> Finding {
    let (sender, finding) = mpsc::channel();
    // A thread that hangs on a dead NAS is left behind.
    thread::spawn(move || sender.send(examine(&source).unwrap_or_else(Finding::from)));
    let hung = || Finding::Failure("no answer in a minute; check the NAS and the network".into());
    finding.recv_timeout(PATIENCE).unwrap_or_else(|_| hung())
}

fn examine(source: &Path) -> anyhow::Result<Finding> {
    preflight::check_source(source)?;
    let files =
        find_files(source, LATENCY_SAMPLES + READERS.iter().sum::<usize>() * FILES_FOR_EACH_READER)
            .map_err(|error| anyhow!("cannot list {}: {error}; run this as the job's user", shown(source)))?;
    let (first, mut rest) = files.split_at(LATENCY_SAMPLES.min(files.len()));
    let time_one = |file: &PathBuf| {
        let start = Instant::now();
        read_start(file).ok().map(|_| start.elapsed())
    };
    let mut times: Vec<Duration> = first.iter().filter_map(time_one).collect();
    times.sort();
    let Some(&latency) = times.get(times.len() / 2) else {
        return Ok(Finding::Warning(
            "found no readable file; name a dataset's directory, as the job's user".into(),
        ));
    };
    let mut facts = format!("{} for each file", format_duration(latency));
    if latency < LOCAL_LATENCY {
        let remedy = "if it is a NAS, these files are in RAM: try a directory that was not read lately";
        return Ok(Finding::Warning(format!("{facts}, so a cache has nothing to hide; {remedy}")));
    }
    if rest.len() < READERS[0] * FILES_FOR_EACH_READER {
        return Ok(Finding::Good(format!("{facts}; too few files to measure concurrency")));
    }
    let mut best = Rate { readers: 1, files: 1.0 / latency.as_secs_f64(), bytes: 0.0 };
    let mut tried = 1;
    for readers in READERS {
        let Some((batch, later)) = rest.split_at_checked(readers * FILES_FOR_EACH_READER) else { break };
        let rate = read_together(batch, readers);
        (rest, tried) = (later, readers);
        // On a full link, each further trial would only take four times as long.
        if rate.files <= best.files * USEFUL_GAIN {
            break;
        }
        best = rate;
    }
    if best.readers == 1 {
        let remedy = "for NFS, mount it with nconnect=8; else give the cache room for the whole dataset";
        return Ok(Finding::Warning(format!("{facts}, and more readers add no speed; {remedy}")));
    }
    facts += &format!(
        "; {} readers at once (of up to {tried} tried) get {} files/s, {}",
        best.readers,
        format_count(best.files as u64),
        format_rate(best.bytes as u64)
    );
    Ok(Finding::Good(facts))
}

/// For each second.
struct Rate {
    readers: usize,
    files: f64,
    bytes: f64,
}

fn read_together(files: &[PathBuf], readers: usize) -> Rate {
    let start = Instant::now();
    let sizes: Vec<u64> = thread::scope(|scope| {
        let read_share =
            |share: &[PathBuf]| share.iter().flat_map(|file| read_start(file)).collect::<Vec<_>>();
        let threads: Vec<_> = (files.chunks(FILES_FOR_EACH_READER))
            .flat_map(|share| thread::Builder::new().spawn_scoped(scope, move || read_share(share)))
            .collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap_or_default()).collect()
    });
    let seconds = start.elapsed().as_secs_f64();
    Rate { readers, files: sizes.len() as f64 / seconds, bytes: sizes.iter().sum::<u64>() as f64 / seconds }
}

fn read_start(file: &Path) -> io::Result<u64> {
    io::copy(&mut File::open(file)?.take(BYTES_OF_EACH_FILE), &mut io::sink())
}

fn find_files(source: &Path, wanted: usize) -> io::Result<Vec<PathBuf>> {
    let deadline = Instant::now() + SEARCH_TIME;
    let mut files = Vec::new();
    let mut directories = VecDeque::new();
    let mut listing = Some(fs::read_dir(source)?);
    while files.len() < wanted && Instant::now() < deadline {
        match listing.as_mut().and_then(|entries| entries.next()?.ok()) {
            Some(entry) => match entry.file_type() {
                Ok(kind) if kind.is_file() => files.push(entry.path()),
                Ok(kind) if kind.is_dir() && directories.len() < wanted => {
                    directories.push_back(entry.path())
                }
                _ => {}
            },
            None => {
                let Some(next) = directories.pop_front() else { break };
                listing = fs::read_dir(next).ok();
            }
        }
    }
    Ok(files)
}
