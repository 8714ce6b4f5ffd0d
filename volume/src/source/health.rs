//! How the source is doing, for `status`.

use std::time::{Duration, Instant};

use foreread_fuse_shim::Errno;
use parking_lot::Mutex;

use crate::lock_times::timed;
use crate::watchdog::{Watchdog, Watched};

/// No healthy NAS is silent for this long while it is asked.
const SILENCE_IS_A_HANG: Duration = Duration::from_secs(3);
const RATE_WINDOW: Duration = Duration::from_secs(2);
/// How long an error or a limit stays news.
const RECENT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Health {
    watchdog: Watchdog,
    record: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    answered: Option<Instant>,
    failure: Option<(Instant, Errno)>,
    limited: Option<Instant>,
    latency: Duration,
    /// When the present window began, and its bytes.
    window: Option<(Instant, u64)>,
    bytes_per_second: u64,
}

pub struct Vitals {
    pub latency: Duration,
    pub bytes_per_second: u64,
    pub limited: bool,
    pub problem: Option<String>,
}

/// Whether an error speaks of the source as a whole, rather than of one request.
pub fn is_failure(errno: Errno) -> bool {
    use Errno as E;
    let network = [E::NOTCONN, E::CONNABORTED, E::CONNREFUSED, E::CONNRESET, E::HOSTDOWN, E::HOSTUNREACH];
    [E::IO, E::STALE, E::TIMEDOUT, E::REMOTEIO, E::NETDOWN, E::NETUNREACH].contains(&errno)
        || network.contains(&errno)
}

impl Health {
    pub(super) fn watch(&self) -> Watched<'_> {
        self.watchdog.watch()
    }

    /// Stops counting the calls now in flight, as they may never end.
    pub fn forget_calls(&self) {
        self.watchdog.reset();
    }

    pub fn hang(&self) -> Option<Duration> {
        Some(self.watchdog.silence()).filter(|&silence| silence > SILENCE_IS_A_HANG)
    }

    pub fn note_answer(&self, asked: Instant, bytes: u64, failure: Option<Errno>) {
        let now = Instant::now();
        let (mut record, took) = (timed("health", self.record.lock()), now - asked);
        record.answered = Some(now);
        match failure {
            Some(errno) => record.failure = Some((now, errno)),
            // An open or a stat may come from the client's own cache, but these bytes crossed the link.
            None if bytes > 0 => record.failure = None,
            None => {}
        }
        record.latency = if record.latency.is_zero() { took } else { (record.latency * 15 + took) / 16 };
        let (start, before) = record.window.unwrap_or((now, 0));
        record.window = Some((start, before + bytes));
        if now - start > RATE_WINDOW {
            record.bytes_per_second = ((before + bytes) as f64 / (now - start).as_secs_f64()) as u64;
            record.window = Some((now, 0));
        }
    }

    pub fn note_limited(&self) {
        self.record.lock().limited = Some(Instant::now());
    }

    pub fn vitals(&self) -> Vitals {
        let record = self.record.lock();
        let failure = record.failure.filter(|(at, _)| at.elapsed() < RECENT);
        let trouble =
            (self.hang().map(|silence| format!("the source has not answered for {} s", silence.as_secs())))
                .or(failure.map(|(_, errno)| format!("the source is failing: {errno}")));
        let advice = "; files that were checked ahead are still served, and the rest resume with it: check the NAS and its mount";
        let is_busy = record.answered.is_some_and(|at| at.elapsed() < RATE_WINDOW);
        Vitals {
            latency: record.latency,
            bytes_per_second: if is_busy { record.bytes_per_second } else { 0 },
            limited: record.limited.is_some_and(|at| at.elapsed() < RECENT),
            problem: trouble.map(|trouble| trouble + advice),
        }
    }
}
