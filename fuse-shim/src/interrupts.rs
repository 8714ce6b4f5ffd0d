//! Lets a caller that waits for a hung source be killed.
//!
//! The kernel reports only a caller's first signal, and then waits for our answer whatever comes. As on a
//! hard NFS mount, a handled signal must not fail a read, so an interrupted request is watched, and is
//! answered early only once its caller is dying. A wait for a lock is the exception: the signal is passed on to
//! the thread that waits, whose own result then says whether the lock was granted.

use std::collections::HashMap;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Errno;

const WATCH_INTERVAL: Duration = Duration::from_millis(50);
/// A thread that waits for a lock answers a signal sooner than this, unless the source hangs.
const WORKER_GRACE: Duration = Duration::from_secs(2);
/// Nothing else here uses this signal, and a stray one does no harm.
const WAKE_SIGNAL: i32 = libc::SIGURG;

/// What a caller waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    Answer,
    /// It may still happen after an early answer, so the caller must not be led to repeat it.
    Change,
    /// Any signal ends this wait.
    Lock,
}

impl Wait {
    /// A caller in another pid namespace cannot be examined, so any signal ends its wait after this long.
    fn hidden_caller_grace(self) -> Duration {
        Duration::from_secs(if self == Wait::Change { 120 } else { 3 })
    }

    pub fn early_answer(self) -> Errno {
        if self == Wait::Change { Errno::IO } else { Errno::INTR }
    }
}

struct Waiting {
    thread: u32,
    wait: Wait,
    interrupted: Option<Instant>,
    /// The thread that has taken up a wait for a lock. It outlives this entry.
    worker: Option<libc::pthread_t>,
    abort: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
pub(crate) struct Interrupts {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    waiting: HashMap<u64, Waiting>,
    watching: bool,
}

impl Waiting {
    fn wake_worker(&self) {
        static HANDLER: Once = Once::new();
        extern "C" fn do_nothing(_: i32) {}
        let Some(worker) = self.worker else { return };
        // SAFETY: the handler does nothing, and all zeroes is a valid `sigaction`, with no `SA_RESTART`. The worker
        // is alive, as it takes this entry out of the table, under the lock that is held here, before it goes on.
        unsafe {
            HANDLER.call_once(|| {
                let action =
                    libc::sigaction { sa_sigaction: do_nothing as *const () as usize, ..std::mem::zeroed() };
                libc::sigaction(WAKE_SIGNAL, &action, std::ptr::null_mut());
            });
            libc::pthread_kill(worker, WAKE_SIGNAL);
        }
    }
}

impl Interrupts {
    pub fn begin(&self, id: u64, thread: u32, wait: Wait, abort: Box<dyn FnOnce() + Send>) {
        let waiting = Waiting { thread, wait, interrupted: None, worker: None, abort };
        self.state.lock().waiting.insert(id, waiting);
    }

    pub fn end(&self, id: u64) {
        self.state.lock().waiting.remove(&id);
    }

    /// Whether the calling thread is to work on the request, now or once more.
    pub fn goes_on(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        let Some(waiting) = state.waiting.get_mut(&id) else { return false };
        waiting.worker = (waiting.wait == Wait::Lock).then(wakeable_thread);
        waiting.worker.is_none() || waiting.interrupted.is_none()
    }

    /// False if the request is not known yet.
    pub fn interrupt(self: &Arc<Self>, id: u64) -> bool {
        let mut state = self.state.lock();
        let Some(waiting) = state.waiting.get_mut(&id) else { return false };
        waiting.interrupted.get_or_insert_with(Instant::now);
        waiting.wake_worker();
        if !state.watching {
            let this = self.clone();
            state.watching = std::thread::Builder::new().spawn(move || this.watch()).is_ok();
        }
        true
    }

    fn watch(&self) {
        loop {
            let mut state = self.state.lock();
            // The first signal may have come just before the thread began to wait.
            state
                .waiting
                .values()
                .filter(|waiting| waiting.interrupted.is_some())
                .for_each(Waiting::wake_worker);
            let suspects: Vec<_> = (state.waiting.iter())
                .filter_map(|(&id, w)| Some((id, w.thread, w.wait, w.interrupted?, w.worker.is_some())))
                .collect();
            if suspects.is_empty() {
                state.watching = false;
                return;
            }
            drop(state);
            for (id, thread, wait, since, has_worker) in suspects {
                let must_go = || is_dying(thread).unwrap_or(since.elapsed() > wait.hidden_caller_grace());
                let is_aborted = match wait {
                    Wait::Lock => !has_worker || (since.elapsed() > WORKER_GRACE && must_go()),
                    _ => must_go(),
                };
                if is_aborted {
                    let waiting = self.state.lock().waiting.remove(&id);
                    waiting.into_iter().for_each(|waiting| (waiting.abort)());
                }
            }
            std::thread::sleep(WATCH_INTERVAL);
        }
    }
}

/// The calling thread. A run's server starts with every signal blocked.
fn wakeable_thread() -> libc::pthread_t {
    // SAFETY: all zeroes is the empty set, and each pointer is to a local or null.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigaddset(&mut signals, WAKE_SIGNAL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, std::ptr::null_mut());
        libc::pthread_self()
    }
}

/// The kernel turns every fatal signal into a pending SIGKILL.
fn is_dying(thread: u32) -> Option<bool> {
    let status = std::fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let masks = status.lines().filter_map(|l| l.strip_prefix("SigPnd:").or(l.strip_prefix("ShdPnd:")));
    let mut masks = masks.filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    Some(masks.any(|mask| mask & (1 << (libc::SIGKILL - 1)) != 0))
}
