//! A stand-in for a training job. It reads as `ImageFolder` and `DataLoader` do, and sleeps where a GPU works.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, ensure};
use foreread_predictor::order::Order;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// With the step below, an epoch takes about 4 s on a local disk, so that the demo ends within a minute.
pub const FILES: usize = 3840;
pub const FILE_BYTES: usize = 64 << 10;
pub const BATCH: usize = 16;
pub const STEP: Duration = Duration::from_millis(16);
pub const WORKERS: usize = 4;
const CLASSES: usize = 8;
/// `DistributedSampler` shuffles with this plus the epoch.
const SEED: u64 = 0;

pub fn write_dataset(root: &Path) -> io::Result<()> {
    for index in 0..FILES {
        let class = root.join(format!("train/class{}", index / (FILES / CLASSES)));
        fs::create_dir_all(&class)?;
        fs::write(class.join(format!("{index:05}.jpg")), contents(index))?;
    }
    Ok(())
}

fn contents(index: usize) -> Vec<u8> {
    (index as u64).to_le_bytes().repeat(FILE_BYTES / size_of::<u64>())
}

fn sorted(directory: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = paths.with_context(|| format!("cannot list {directory:?}"))?;
    paths.sort();
    Ok(paths)
}

pub struct Job<'a> {
    files: Vec<PathBuf>,
    interrupted: &'a AtomicBool,
}

impl<'a> Job<'a> {
    pub fn list(root: &Path, interrupted: &'a AtomicBool) -> anyhow::Result<Job<'a>> {
        let mut files = Vec::new();
        for class in sorted(&root.join("train"))? {
            files.extend(sorted(&class)?);
        }
        ensure!(files.len() == FILES, "{root:?} lists {} files of {FILES}", files.len());
        Ok(Job { files, interrupted })
    }

    pub fn epoch(&self, epoch: u64, label: &str) -> anyhow::Result<Duration> {
        let order = Order::torch(SEED + epoch, 0).indices(FILES as u32);
        let bar = ProgressBar::new(FILES as u64)
            .with_style(ProgressStyle::with_template("{msg:26}{bar:32.cyan/blue} {pos:>4}/{len}")?)
            .with_message(label.to_owned())
            .with_finish(ProgressFinish::AndClear);
        let start = Instant::now();
        thread::scope(|scope| {
            let workers: Vec<_> = (0..WORKERS)
                .map(|worker| {
                    // One batch in the channel and one in hand: DataLoader's prefetch factor of 2.
                    let (send, loaded) = sync_channel(1);
                    let mut batches = order.chunks(BATCH).skip(worker).step_by(WORKERS);
                    scope.spawn(move || batches.try_for_each(|batch| send.send(self.load(batch))));
                    loaded
                })
                .collect();
            for worker in workers.iter().cycle().take(FILES.div_ceil(BATCH)) {
                worker.recv()??;
                thread::sleep(STEP);
                bar.inc(BATCH as u64);
            }
            Ok(start.elapsed())
        })
    }

    fn load(&self, batch: &[u32]) -> anyhow::Result<()> {
        ensure!(!self.interrupted.load(Ordering::Relaxed), "the demo was interrupted");
        for &index in batch {
            let path = &self.files[index as usize];
            let bytes = fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
            ensure!(bytes == contents(index as usize), "{path:?} has the wrong bytes");
        }
        Ok(())
    }
}
