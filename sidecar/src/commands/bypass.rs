//! Notices a job that reads a NAS past the mount, which the mount itself never hears of.
//!
//! It samples the names of the job's open files. The more of its time a job spends waiting for such files, the
//! sooner a sample finds one.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use foreread_host::mount_table::MountTable;
use foreread_host::processes;

use crate::control::observer::BYPASS_SHOWN_FOR;

/// The pause between samples grows with the job's age, from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));
const AGE_TO_PAUSE: u32 = 200;
/// It keeps sampling to about 1% of a core, however many files are open.
const PAUSE_TO_WORK: u32 = 100;
/// A few files on another network mount are settings or weights. This many are a dataset.
const FILES_ELSEWHERE: usize = 8;

/// The files of a job that go past its mount.
pub struct Watch {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Option<PathBuf>>,
}

impl Watch {
    /// Calls `on_found` with the first such file, and again every few seconds. `source` is given where the job can see it bare.
    pub fn start(
        job: u32,
        source: Option<PathBuf>,
        mut on_found: impl FnMut(&Path) + Send + 'static,
    ) -> std::io::Result<Watch> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let (began, mut sampler) = (Instant::now(), Sampler { source, elsewhere: HashSet::new() });
            let mut pause = PAUSES.0;
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let before = cpu_time();
                if let Some(path) = sampler.sample(job) {
                    on_found(&path);
                    while stopped.recv_timeout(BYPASS_SHOWN_FOR / 3) == Err(RecvTimeoutError::Timeout) {
                        on_found(&path);
                    }
                    return Some(path);
                }
                pause = (began.elapsed() / AGE_TO_PAUSE).clamp(PAUSES.0, PAUSES.1);
                pause = pause.max(cpu_time().saturating_sub(before) * PAUSE_TO_WORK);
            }
            None
        };
        Ok(Watch { stop, thread: thread::Builder::new().name("bypass".into()).spawn(watch)? })
    }

    pub fn finish(self) -> Option<PathBuf> {
        drop(self.stop);
        self.thread.join().ok()?
    }
}

struct Sampler {
    source: Option<PathBuf>,
    elsewhere: HashSet<PathBuf>,
}

impl Sampler {
    fn sample(&mut self, job: u32) -> Option<PathBuf> {
        let mounts = MountTable::read().ok()?;
        let mut open = processes::family(job).into_iter().flat_map(processes::files_being_read);
        open.find(|path| {
            if let Some(inner) = self.source.as_ref().and_then(|source| path.strip_prefix(source).ok()) {
                return !is_code(inner);
            }
            let remote = mounts.holding(path).filter(|entry| entry.is_remote() && !entry.is_foreread());
            remote.and_then(|entry| entry.inner_path(path)).is_some_and(|inner| !is_code(&inner))
                && self.elsewhere.insert(path.clone())
                && self.elsewhere.len() >= FILES_ELSEWHERE
        })
    }
}

/// A home directory on a NAS holds the job's program, which is read once. `path` is relative to its mount.
fn is_code(path: &Path) -> bool {
    const TYPES: [&[u8]; 4] = [b"py", b"pyc", b"so", b"sh"];
    const DIRECTORIES: [&[u8]; 4] = [b"site-packages", b"dist-packages", b"lib", b".git"];
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.split(|&byte| byte == b'.').skip(1).any(|part| TYPES.contains(&part))
        || path.iter().any(|dir| DIRECTORIES.contains(&dir.as_bytes()))
}

fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
