//! Threads for work that waits. The pool grows with the work, since a NAS is fast only when asked for much
//! at once, and shrinks to nothing when idle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const IDLE_LIFE: Duration = Duration::from_secs(10);
/// Callers bound their own work far below this.
const MAX_QUEUED: usize = 1 << 16;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    /// The latest to fall idle is woken first: its memory is warm, and the others can expire.
    idle: Vec<Arc<Condvar>>,
}

impl Pool {
    pub fn new(name: &'static str, max_threads: usize) -> Pool {
        Pool(Arc::new(Shared { name, max_threads, state: Mutex::default() }))
    }

    /// False if the job was dropped because the queue is full.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) -> bool {
        let mut state = self.0.state.lock();
        if state.jobs.len() >= MAX_QUEUED {
            return false;
        }
        state.jobs.push_back(Box::new(job));
        if let Some(sleeper) = state.idle.pop() {
            drop(state);
            sleeper.notify_one();
        } else if state.threads < self.0.max_threads {
            state.threads += 1;
            drop(state);
            let shared = self.0.clone();
            // Without a new thread the job waits for an old one, or for the next attempt.
            if std::thread::Builder::new().name(self.0.name.into()).spawn(move || shared.work()).is_err() {
                self.0.state.lock().threads -= 1;
            }
        }
        true
    }
}

impl Shared {
    fn work(&self) {
        let alarm = Arc::new(Condvar::new());
        let mut state = self.state.lock();
        loop {
            while let Some(job) = state.jobs.pop_front() {
                parking_lot::MutexGuard::unlocked(&mut state, job);
            }
            state.idle.push(alarm.clone());
            if alarm.wait_for(&mut state, IDLE_LIFE).timed_out() {
                state.idle.retain(|other| !Arc::ptr_eq(other, &alarm));
                if state.jobs.is_empty() {
                    state.threads -= 1;
                    return;
                }
            }
        }
    }
}
