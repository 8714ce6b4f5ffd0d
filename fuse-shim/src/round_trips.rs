//! How long callers sleep in requests, apart from any wait for the source.
//!
//! Most of that time goes on waking the server and then the caller, which no clock in the server shows. So some callers
//! are followed from one request to their next. What the scheduler does not count as running or runnable between the two
//! is one round trip.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use procfs::FromRead;
use procfs::process::Schedstat;

/// One request in so many begins a sample. It is a prime, so that a loop's requests take turns.
const SAMPLE_EVERY: u64 = 31;
/// A longer sample may hold a sleep of the caller's own, or time that a hypervisor took from its work.
const LONGEST_SAMPLE: Duration = Duration::from_millis(20);
/// The mean follows about this many of the latest samples.
const SAMPLES_IN_MEAN: u32 = 16;
/// With fewer, one slow sample would stand for too many requests.
const FEWEST_SAMPLES: u32 = 8;
/// The kernel gives this id to its own requests, and to a thread that the server cannot see.
const NO_THREAD: u32 = 0;

#[derive(Default)]
pub(crate) struct RoundTrips {
    requests: AtomicU64,
    /// The thread of `State::start`, for a look without the lock.
    followed: AtomicU32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    start: Option<Reading>,
    samples: u32,
    mean: Duration,
    /// The time of the first `counted` requests.
    total: Duration,
    counted: u64,
}

/// What the scheduler says of a thread that sleeps in a request.
struct Reading {
    at: Instant,
    running_or_runnable: Duration,
    turns_on_a_core: u64,
}

impl Reading {
    fn of(thread: u32) -> Option<Reading> {
        let times = Schedstat::from_file(format!("/proc/{thread}/schedstat")).ok()?;
        Some(Reading {
            at: Instant::now(),
            running_or_runnable: Duration::from_nanos(times.sum_exec_runtime.saturating_add(times.run_delay)),
            turns_on_a_core: times.pcount,
        })
    }

    /// `None` if the thread may also have slept for another reason.
    fn sleep_until(&self, arrival: Instant, end: &Reading) -> Option<Duration> {
        let elapsed = arrival.saturating_duration_since(self.at);
        let awake = end.running_or_runnable.checked_sub(self.running_or_runnable)?;
        match end.turns_on_a_core.wrapping_sub(self.turns_on_a_core) {
            // It went on, as it does while the kernel reads ahead for it.
            0 => Some(Duration::ZERO),
            1 if elapsed <= LONGEST_SAMPLE => Some(elapsed.saturating_sub(awake)),
            _ => None,
        }
    }
}

impl State {
    fn total_of(&self, requests: u64) -> Option<Duration> {
        let uncounted = requests.saturating_sub(self.counted);
        (self.samples >= FEWEST_SAMPLES).then(|| self.total + self.mean.mul_f64(uncounted as f64))
    }

    fn add_sample(&mut self, sleep: Duration, requests: u64) {
        self.samples = SAMPLES_IN_MEAN.min(self.samples + 1);
        self.mean = (self.mean * (self.samples - 1) + sleep) / self.samples;
        if let Some(total) = self.total_of(requests) {
            self.total = total;
            self.counted = self.counted.max(requests);
        }
    }
}

impl RoundTrips {
    pub fn note_request(&self, thread: u32) {
        if thread == NO_THREAD {
            return;
        }
        let requests = self.requests.fetch_add(1, Relaxed) + 1;
        if self.followed.load(Relaxed) == thread {
            self.end_sample(thread, requests);
        }
        if requests.is_multiple_of(SAMPLE_EVERY) {
            self.begin_sample(thread);
        }
    }

    /// Call it before the answer to a request that waited for the source. That wait is timed elsewhere.
    pub fn leave_out_wait(&self, thread: u32) {
        if self.followed.load(Relaxed) == thread
            && let Some(start) = &mut self.state.lock().start
        {
            start.at = Instant::now();
        }
    }

    /// Summed over callers. `None` while there are too few samples, as where the callers' threads are hidden.
    pub fn total(&self) -> Option<Duration> {
        self.state.lock().total_of(self.requests.load(Relaxed))
    }

    fn begin_sample(&self, thread: u32) {
        // To cut a sample short would favour the quick ones.
        if self.state.lock().start.as_ref().is_some_and(|start| start.at.elapsed() <= LONGEST_SAMPLE) {
            return;
        }
        let start = Reading::of(thread);
        let mut state = self.state.lock();
        state.start = start;
        self.followed.store(thread, Relaxed);
    }

    fn end_sample(&self, thread: u32, requests: u64) {
        let arrival = Instant::now();
        let sleep =
            self.take_start(thread).and_then(|start| start.sleep_until(arrival, &Reading::of(thread)?));
        if let Some(sleep) = sleep {
            self.state.lock().add_sample(sleep, requests);
        }
    }

    fn take_start(&self, thread: u32) -> Option<Reading> {
        let mut state = self.state.lock();
        self.followed.compare_exchange(thread, NO_THREAD, Relaxed, Relaxed).ok()?;
        state.start.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    fn sleep_in(elapsed: u32, awake: u32, turns: u64) -> Option<Duration> {
        let start = Reading { at: Instant::now(), running_or_runnable: 70 * MICROSECOND, turns_on_a_core: 9 };
        let end = Reading {
            at: start.at + elapsed * MICROSECOND,
            running_or_runnable: (70 + awake) * MICROSECOND,
            turns_on_a_core: 9 + turns,
        };
        start.sleep_until(end.at, &end)
    }

    #[test]
    fn a_sample_leaves_out_the_callers_own_work_and_own_sleep() {
        assert_eq!(sleep_in(900, 600, 1), Some(300 * MICROSECOND));
        assert_eq!(sleep_in(900, 0, 0), Some(Duration::ZERO));
        assert_eq!(sleep_in(5000, 600, 2), None);
        assert_eq!(sleep_in(100_000, 600, 1), None);
    }

    #[test]
    fn a_change_of_cost_leaves_the_earlier_requests_as_they_were_counted() {
        let mut state = State::default();
        (1..=1000).for_each(|sample| state.add_sample(50 * MICROSECOND, sample * 10));
        (1001..=1500).for_each(|sample| state.add_sample(400 * MICROSECOND, sample * 10));
        let (total, truth) =
            (state.total_of(15_000).unwrap().as_secs_f64(), 10_000.0 * 50e-6 + 5000.0 * 400e-6);
        assert!((total / truth - 1.0).abs() < 0.05, "{total} s against {truth} s");
    }
}
