//! Running totals, each recorded where it happens, for `status` and for Prometheus alike.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foreread_fuse_shim::Call;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

pub static RECORDER: LazyLock<PrometheusRecorder> =
    LazyLock::new(|| PrometheusBuilder::new().build_recorder());

/// A `metrics` counter cannot be read back, so the total is kept beside it.
pub struct Counter(AtomicU64, metrics::Counter);

/// The counter that Prometheus knows as `foreread_NAME_total`.
pub fn exported(name: &str, help: &'static str) -> metrics::Counter {
    let name = format!("foreread_{name}_total");
    metrics::with_local_recorder(&*RECORDER, || {
        metrics::describe_counter!(name.clone(), help);
        metrics::counter!(name)
    })
}

impl Counter {
    pub fn exported(name: &str, help: &'static str) -> Counter {
        Counter(0.into(), exported(name, help))
    }

    /// One that Prometheus does not see.
    pub fn for_status() -> Counter {
        Counter(0.into(), metrics::Counter::noop())
    }

    pub fn add(&self, amount: u64) {
        if amount > 0 {
            self.0.fetch_add(amount, Relaxed);
            self.1.increment(amount);
        }
    }

    pub fn add_time(&self, time: Duration) {
        self.add(time.as_micros() as u64);
    }

    /// Adds the time until the result is dropped. A call that may not wait is answered from memory.
    pub fn time(&self, call: &Call) -> Option<Timer<'_>> {
        call.can_wait.then(|| Timer(self, Instant::now()))
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub struct Timer<'a>(&'a Counter, Instant);

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.0.add_time(self.1.elapsed());
    }
}
