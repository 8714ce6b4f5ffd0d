//! Measures a source as a job meets it: the time to open a file and read its start, and how many readers at
//! once still add speed. No file is read twice, since the second read would come from this machine's RAM.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read};
use std::iter::{from_fn, successors};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use foreread_host::paths::shown;
use foreread_proto::units::{format_count, format_duration, format_rate};
use parking_lot::RwLock;

use super::Finding;
use crate::mount::preflight;

/// Each has a file open, and a process may usually have 1,024.
const MAX_READERS: usize = 512;
const MIN_READERS: usize = 4;
/// Each trial has this many times the readers of the one before.
const GROWTH: usize = 4;
const FILES_FOR_EACH_READER: usize = 3;
/// All trials together read a third more than the last one.
const FILES_FOR_EACH_LAST_READER: usize = FILES_FOR_EACH_READER * GROWTH / (GROWTH - 1);
const LATENCY_SAMPLES: usize = 15;
/// About one photograph.
const BYTES_OF_EACH_FILE: u64 = 128 << 10;

const SEARCH_TIME: Duration = Duration::from_secs(10);
/// After a trial this long that gained nothing, the source is full, and the next would only take longer.
const LONG_TRIAL: Duration = Duration::from_secs(1);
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
    let files = find_files(source, LATENCY_SAMPLES + MAX_READERS * FILES_FOR_EACH_LAST_READER)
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
    let trials = readers_to_try(rest.len());
    let Some(&most) = trials.last() else {
        return Ok(Finding::Good(format!("{facts}; too few files to measure concurrency")));
    };
    let alone = Trial { readers: 1, files: 1, bytes: 0, took: latency };
    let best = best_trial(alone, &trials, |readers| {
        read_together(rest.split_off(..readers * FILES_FOR_EACH_READER).unwrap_or_default(), readers)
    });
    if best.readers == 1 {
        return Ok(Finding::Warning(format!(
            "{facts}, and more readers add no speed, so prefetching cannot either; give the cache room for \
             the whole dataset"
        )));
    }
    facts += &format!(
        "; {} readers at once get {} files/s, {}",
        best.readers,
        format_count(best.files_per_second() as u64),
        format_rate((best.bytes as f64 / best.took.as_secs_f64()) as u64)
    );
    facts += match best.readers {
        MAX_READERS => ", and more may get more",
        readers if readers == most => ", and more may get more, but too few files were found to try that",
        _ => ", and more readers gained little",
    };
    Ok(Finding::Good(facts))
}

/// In rising order. They are counted down from the most that the files allow, as that trial matters most.
fn readers_to_try(files: usize) -> Vec<usize> {
    let most = (files / FILES_FOR_EACH_LAST_READER).min(MAX_READERS);
    let falling = successors(Some(most), |readers| Some(readers / GROWTH));
    let mut trials: Vec<_> = falling.take_while(|&readers| readers >= MIN_READERS).collect();
    trials.reverse();
    trials
}

struct Trial {
    readers: usize,
    files: usize,
    bytes: u64,
    took: Duration,
}

impl Trial {
    fn files_per_second(&self) -> f64 {
        self.files as f64 / self.took.as_secs_f64()
    }
}

/// A short trial that gains nothing may have met a hiccup, so it does not end the search.
fn best_trial(mut best: Trial, trials: &[usize], mut run: impl FnMut(usize) -> Trial) -> Trial {
    for &readers in trials {
        let trial = run(readers);
        if trial.files_per_second() > best.files_per_second() * USEFUL_GAIN {
            best = trial;
        } else if trial.took > LONG_TRIAL {
            break;
        }
    }
    best
}

fn read_together(files: &[PathBuf], readers: usize) -> Trial {
    let (gate, next) = (RwLock::new(()), AtomicUsize::new(0));
    let read = || {
        drop(gate.read());
        from_fn(|| files.get(next.fetch_add(1, Relaxed)))
            .flat_map(|file| read_start(file))
            .collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        // The time to start the threads is not the source's.
        let closed = gate.write();
        let threads: Vec<_> =
            (0..readers).flat_map(|_| thread::Builder::new().spawn_scoped(scope, read)).collect();
        let start = Instant::now();
        drop(closed);
        let sizes: Vec<u64> =
            threads.into_iter().flat_map(|thread| thread.join().unwrap_or_default()).collect();
        Trial { readers, files: sizes.len(), bytes: sizes.iter().sum(), took: start.elapsed() }
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_files_are_spent_on_many_readers() {
        assert_eq!(readers_to_try(256), [4, 16, 64]);
        assert_eq!(readers_to_try(1_000_000), [8, 32, 128, 512]);
        for files in 0..3000 {
            assert!(readers_to_try(files).iter().sum::<usize>() * FILES_FOR_EACH_READER <= files);
        }
    }

    /// The best and the last number of readers, on a source that gives these files a second to 1, 8, 32, 128
    /// and 512.
    fn search(rates: [f64; 5]) -> (usize, usize) {
        let (mut rates, mut last) = (rates.into_iter(), 0);
        let mut run = |readers| {
            let files = readers * FILES_FOR_EACH_READER;
            last = readers;
            Trial {
                readers,
                files,
                bytes: 0,
                took: Duration::from_secs_f64(files as f64 / rates.next().unwrap()),
            }
        };
        (best_trial(run(1), &[8, 32, 128, 512], run).readers, last)
    }

    #[test]
    fn a_full_source_ends_the_search_and_a_hiccup_does_not() {
        assert_eq!(search([60.0, 480.0, 400.0, 7000.0, 7100.0]), (128, 512));
        assert_eq!(search([10.0, 80.0, 80.0, 80.0, 80.0]), (8, 32));
    }
}
