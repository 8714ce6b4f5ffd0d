//! The one thing to change. There is advice only where the figures show that it can be followed, and would help.

use foreread_predictor::{budget, disk_cost};
use foreread_proto::control::Status;

use crate::control::report::Report;
use crate::control::status::{BANDWIDTH, CACHE_TOO_SMALL, Cause, LIMIT, ORDER_UNKNOWN};

/// A wait is worth a word once it is this share of the run, and this many seconds.
const NOTABLE_WAIT: (f64, f64) = (0.1, 0.5);
/// A cause is blamed for the readers' waiting if it accounts for this share of it.
const SHARE_TO_BLAME: f64 = 1.0 / 3.0;
const MIB: u64 = 1 << 20;

const WRITE_LESS: &str = "writes wait for the NAS; put logs and frequent output on a local disk";
const RAISE_LIMIT: &str = "raise max-bandwidth, max-operations or the [[limit]] that holds reads back";

pub fn is_notable(status: &Status, waited: f64) -> bool {
    waited >= NOTABLE_WAIT.1.max(NOTABLE_WAIT.0 * status.uptime_seconds)
}

pub fn advice(report: &Report) -> Option<String> {
    let Report { status, usage } = report;
    let on_reads = is_notable(status, usage.read_wait_seconds).then(|| advice_on_reads(report)).flatten();
    let on_writes = is_notable(status, usage.write_wait_seconds).then(|| WRITE_LESS.to_owned());
    if usage.write_wait_seconds > usage.read_wait_seconds {
        on_writes.or(on_reads)
    } else {
        on_reads.or(on_writes)
    }
}

/// Why the readers waited, if they waited long.
pub fn main_cause(Report { status, usage }: &Report) -> Option<Cause> {
    let is_to_blame = |waited: f64| {
        is_notable(status, usage.read_wait_seconds) && waited > SHARE_TO_BLAME * usage.stalled_seconds
    };
    // To the predictor, a limit looks like a slow source.
    if is_to_blame(status.totals.unwrap_or_default().throttled_seconds) {
        return Some(LIMIT);
    }
    let causes = [
        (usage.order_unknown_seconds, ORDER_UNKNOWN),
        (usage.bandwidth_seconds, BANDWIDTH),
        (usage.cache_too_small_seconds, CACHE_TOO_SMALL),
    ];
    let (waited, cause) = causes.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    is_to_blame(waited).then_some(cause)
}

fn advice_on_reads(report: &Report) -> Option<String> {
    if main_cause(report).is_some_and(|cause| cause.name == LIMIT.name) {
        return Some(RAISE_LIMIT.into());
    }
    let disk = rustix::fs::statvfs(&report.status.cache_dir).ok()?;
    larger_cache(report, disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Whatever the order, a cache that holds all that the job reads spares it every second fetch.
fn larger_cache(Report { status, usage }: &Report, free_bytes: u64) -> Option<String> {
    let fetched_again =
        status.totals.unwrap_or_default().source_bytes_read.saturating_sub(usage.distinct_bytes);
    // At worst, each file takes a block more than its bytes.
    let copies = usage.distinct_bytes.saturating_add(usage.distinct_files.saturating_mul(disk_cost(1)));
    let needed =
        copies.saturating_add(copies / 16).saturating_add(budget::overhead(copies.saturating_mul(2)));
    let room = free_bytes.saturating_add(status.plan.as_ref().map_or(0, |plan| plan.disk_bytes));
    let is_too_small = usage.distinct_bytes > budget::copies_limit(status.cache_size);
    (is_too_small && fetched_again > usage.distinct_bytes / 3 && needed < room - room / 16).then(|| {
        let size = match needed.div_ceil(MIB) {
            mebibytes @ ..10_000 => format!("{mebibytes}MiB"),
            mebibytes => format!("{}GiB", mebibytes.div_ceil(1024)),
        };
        format!("files were fetched more than once; --cache-size {size} would keep them all")
    })
}

#[cfg(test)]
mod tests {
    use foreread_proto::control::{Totals, Usage};

    use super::*;

    /// For a dataset of 1 GiB.
    fn advice_after(epochs: u64, cache_size: u64, free_bytes: u64) -> Option<String> {
        let totals = Some(Totals { source_bytes_read: epochs << 30, ..Totals::default() });
        let usage = Usage { distinct_bytes: 1 << 30, distinct_files: 1000, ..Usage::default() };
        larger_cache(
            &Report { status: Status { cache_size, totals, ..Status::default() }, usage },
            free_bytes,
        )
    }

    #[test]
    fn a_larger_cache_is_advised_only_if_it_would_help_and_the_disk_has_room() {
        assert!(advice_after(3, 100 * MIB, 10 << 30).unwrap().contains("--cache-size 1109MiB"));
        assert_eq!(advice_after(1, 100 * MIB, 10 << 30), None);
        assert_eq!(advice_after(3, 2 << 30, 10 << 30), None);
        assert_eq!(advice_after(3, 100 * MIB, 1 << 30), None);
    }
}
