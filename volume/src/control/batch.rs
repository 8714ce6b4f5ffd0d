//! Work on many files at once, whose progress is reported and which its caller can cancel.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use foreread_fuse_shim::Error;
use parking_lot::Mutex;

use crate::source::{VERSION_LOST, descriptor_share};
use crate::steer::Progress;

const MAX_WORKERS: usize = 64;
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
const MAX_ERRORS: usize = 10;

#[derive(Default)]
pub struct Batch {
    pub progress: Mutex<Progress>,
    pub is_cancelled: Arc<AtomicBool>,
}

impl Batch {
    /// Runs `work` on another thread, and cancels it once `report` returns false.
    pub fn run(report: &mut dyn FnMut(&Progress) -> bool, work: impl FnOnce(&Batch) + Send) -> Progress {
        let (batch, (running, ended)) = (Batch::default(), sync_channel::<()>(0));
        std::thread::scope(|scope| {
            if let Err(error) =
                std::thread::Builder::new().spawn_scoped(scope, || drop((work(&batch), running)))
            {
                batch.explain(Path::new(""), error.to_string());
            }
            while ended.recv_timeout(REPORT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let progress = batch.progress.lock().clone();
                batch.is_cancelled.fetch_or(!report(&progress), Relaxed);
            }
        });
        batch.progress.into_inner()
    }

    pub fn in_parallel<T: Sync>(&self, items: &[T], each: impl Fn(&T) + Sync) {
        let next = AtomicUsize::new(0);
        let work = || {
            let mine = std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed)));
            mine.take_while(|_| !self.is_cancelled.load(Relaxed)).for_each(&each);
        };
        std::thread::scope(|scope| {
            for _ in 1..items.len().min(MAX_WORKERS).min(descriptor_share() / 2) {
                let _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }

    pub fn fail(&self, path: &Path, error: Error) {
        let cause = match error {
            Error::Os(VERSION_LOST) => "it has changed or gone since it was frozen".into(),
            error => std::io::Error::from(error).to_string(),
        };
        self.explain(path, cause);
    }

    pub fn explain(&self, path: &Path, cause: String) {
        let mut progress = self.progress.lock();
        progress.failures += 1;
        if progress.errors.len() < MAX_ERRORS {
            progress.errors.push((path.into(), cause));
        }
    }
}
