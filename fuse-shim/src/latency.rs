//! Histograms of how long requests take. The `metrics` crate's own keep each sample until a scrape, which may never come.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use strum::{EnumCount, VariantArray};

use crate::operation::Operation;

const NAME: &str = "foreread_request_seconds";
/// The buckets' upper bounds, in microseconds. A last bucket takes the rest.
const BOUNDS: [u64; 11] =
    [30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 10_000_000];

struct Histogram {
    buckets: [AtomicU64; BOUNDS.len() + 1],
    total_micros: AtomicU64,
}

static HISTOGRAMS: [Histogram; Operation::COUNT] = [const {
    Histogram { buckets: [const { AtomicU64::new(0) }; BOUNDS.len() + 1], total_micros: AtomicU64::new(0) }
}; Operation::COUNT];

pub(crate) fn record(operation: Operation, took: Duration) {
    let (histogram, micros) = (&HISTOGRAMS[operation as usize], took.as_micros() as u64);
    histogram.buckets[BOUNDS.partition_point(|&bound| bound < micros)].fetch_add(1, Relaxed);
    histogram.total_micros.fetch_add(micros, Relaxed);
}

/// In Prometheus's text format.
pub fn latency_metrics() -> String {
    let mut text =
        format!("# HELP {NAME} Time from a request's arrival to its reply.\n# TYPE {NAME} histogram\n");
    for (operation, histogram) in Operation::VARIANTS.iter().zip(&HISTOGRAMS) {
        let label = format!("operation=\"{}\"", operation.name());
        let bounds = BOUNDS.iter().map(|&micros| (micros as f64 / 1e6).to_string()).chain(["+Inf".into()]);
        let mut count = 0;
        for (bound, bucket) in bounds.zip(&histogram.buckets) {
            count += bucket.load(Relaxed);
            let _ = writeln!(text, "{NAME}_bucket{{{label},le=\"{bound}\"}} {count}");
        }
        let seconds = histogram.total_micros.load(Relaxed) as f64 / 1e6;
        let _ = writeln!(text, "{NAME}_sum{{{label}}} {seconds}\n{NAME}_count{{{label}}} {count}");
    }
    text
}
