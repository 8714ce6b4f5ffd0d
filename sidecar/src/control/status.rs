//! A mount's state as the API gives it. `status`, `top`, the metrics and the summary all read this form.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_host::paths::shown;
use foreread_predictor::{Bottleneck, StreamReport};
use foreread_proto::control as api;
use foreread_proto::text::printable;
use foreread_volume::config::Config;
use foreread_volume::steer::{Snapshot, Steer, Totals};
use parking_lot::Mutex;
use tokio::task::JoinError;

use super::report::Report;
use crate::settings::reload::Complaint;

/// `run` repeats its note of a bypass more often than this, so the problem goes away with the job.
pub const BYPASS_SHOWN_FOR: Duration = Duration::from_secs(15);
/// Below this share in use, a larger cache would not have helped.
const NEARLY_FULL: f64 = 0.7;

/// Why a job still waits.
pub struct Cause {
    /// In the API, and as a metric's label.
    pub name: &'static str,
    pub advice: &'static str,
    /// The advice while the cache has room, when a larger one would change nothing.
    advice_with_room: Option<&'static str>,
}

pub const ORDER_UNKNOWN: Cause = Cause {
    name: "order_unknown",
    advice: "the order is unknown; tell it with `foreread hint`, or grow the cache",
    advice_with_room: Some(
        "the order is unknown, so first reads wait; fetch the files first with `foreread warm`",
    ),
};
pub const BANDWIDTH: Cause = Cause {
    name: "bandwidth",
    advice: "NAS bandwidth is the limit; a larger --cache-size re-reads less",
    advice_with_room: Some(
        "NAS bandwidth is the limit on first reads; files that are cached will not wait again",
    ),
};
pub const CACHE_TOO_SMALL: Cause = Cause {
    name: "cache_too_small",
    advice: "the cache is too small; raise --cache-size or --memory",
    advice_with_room: None,
};
pub const LIMIT: Cause = Cause {
    name: "limit",
    advice: "a limit holds traffic back; raise max-bandwidth, max-operations or a [[limit]]",
    advice_with_room: None,
};
pub const CAUSES: [Cause; 4] = [ORDER_UNKNOWN, BANDWIDTH, CACHE_TOO_SMALL, LIMIT];

impl Cause {
    pub fn advice_for(&self, status: &api::Status) -> &'static str {
        let used = status.plan.as_ref().map_or(0, |plan| plan.disk_bytes);
        let has_room = (used as f64) < NEARLY_FULL * status.cache_size as f64;
        self.advice_with_room.filter(|_| has_room).unwrap_or(self.advice)
    }
}

pub struct Observer {
    pub config: Config,
    pub steer: Arc<dyn Steer>,
    pub complaint: Complaint,
    /// A file that a job reads past the mount, and when `run` last said so.
    pub bypass: Mutex<Option<(PathBuf, Instant)>>,
}

impl Observer {
    pub async fn status(self: Arc<Self>) -> Result<api::Status, JoinError> {
        Ok(self.report().await?.status)
    }

    pub async fn report(self: Arc<Self>) -> Result<Report, JoinError> {
        // A snapshot takes the mount's locks, which must not hold up a health check.
        tokio::task::spawn_blocking(move || {
            let Config { source, mountpoint, .. } = &self.config;
            let mut report = Report::new(&self.config, &self.steer.snapshot());
            let bypass = self.bypass.lock().clone().filter(|(_, noted)| noted.elapsed() < BYPASS_SHOWN_FOR);
            report.status.problems.extend(self.complaint.lock().clone());
            report.status.problems.extend(bypass.map(|(file, _)| bypass_problem(&file, source, mountpoint)));
            report
        })
        .await
    }
}

pub fn bypass_problem(file: &Path, source: &Path, mountpoint: &Path) -> String {
    let remedy = match file.starts_with(source) {
        true => format!("use {} in its paths, or give no mount point, to mount in place", shown(mountpoint)),
        false => "give `foreread run` a source that holds it, with --also".to_owned(),
    };
    format!("a job reads {} past the mount, straight from the NAS; {remedy}", shown(file))
}

pub fn describe(config: &Config, snapshot: &Snapshot) -> api::Status {
    let plan = &snapshot.plan;
    let texts = |texts: &[String]| texts.iter().map(|text| terminal_safe(text)).collect();
    let streams = plan.streams.iter().zip(&snapshot.stream_roots);
    let hottest = snapshot.hottest.iter();
    api::Status {
        version: env!("CARGO_PKG_VERSION").into(),
        source: shown(&config.source),
        mountpoint: shown(&config.mountpoint),
        cache_dir: shown(&config.cache_dir),
        uptime_seconds: snapshot.uptime.as_secs_f64(),
        restarts: snapshot.restarts,
        passthrough: snapshot.passthrough,
        pids_hidden: snapshot.pids_hidden,
        cache_size: snapshot.cache_size,
        memory: snapshot.memory,
        cached_files: snapshot.cached_files,
        known_files: snapshot.known_files,
        open_handles: snapshot.open_handles,
        source_latency_seconds: snapshot.source_latency.as_secs_f64(),
        source_bytes_per_second: snapshot.source_bytes_per_second,
        limited: snapshot.limited,
        problems: texts(&snapshot.problems),
        frozen: config.frozen.as_deref().map(shown),
        shared_cache: snapshot.shared_cache.clone(),
        totals: Some(totals(&snapshot.totals)),
        plan: Some(api::Plan {
            notes: texts(&plan.notes),
            disk_bytes: plan.disk_bytes,
            memory_bytes: plan.memory_bytes,
            pinned_bytes: plan.pinned_bytes,
            fetches_in_flight: plan.fetches_in_flight,
            prefetched: plan.prefetched,
            wasted: plan.wasted,
            records: plan.records,
            record_hits: plan.record_hits,
        }),
        streams: streams.map(|(report, root)| stream(report, root, snapshot.limited)).collect(),
        hottest: hottest.map(|(path, opens)| api::HotFile { path: shown(path), opens: *opens }).collect(),
    }
}

/// A sentence may quote a file's name.
pub fn terminal_safe(text: &str) -> String {
    printable(text.as_bytes())
}

fn totals(totals: &Totals) -> api::Totals {
    api::Totals {
        opens: totals.opens,
        hits: totals.hits,
        late: totals.late,
        passthrough_opens: totals.passthrough_opens,
        stalled_seconds: totals.stalled.as_secs_f64(),
        throttled_seconds: totals.throttled.as_secs_f64(),
        source_operations: totals.source_operations,
        source_errors: totals.source_errors,
        source_bytes_read: totals.source_bytes_read,
        source_bytes_written: totals.source_bytes_written,
        cache_bytes_written: totals.cache_bytes_written,
        evictions: totals.evictions,
        cache_faults: totals.cache_faults,
        trace_events_dropped: totals.trace_events_dropped,
    }
}

fn stream(report: &StreamReport, root: &Path, limited: bool) -> api::Stream {
    let cause = report.bottleneck.map(|bottleneck| match bottleneck {
        // To the predictor, a limit looks like a slow source.
        _ if limited => LIMIT,
        Bottleneck::OrderUnknown => ORDER_UNKNOWN,
        Bottleneck::Bandwidth => BANDWIDTH,
        Bottleneck::CacheTooSmall => CACHE_TOO_SMALL,
    });
    let epoch = &report.epoch;
    api::Stream {
        id: report.id,
        root: if root.as_os_str().is_empty() { ".".into() } else { shown(root) },
        sentence: terminal_safe(&report.sentence),
        locked_at_seconds: report.locked_at.map(|time| time.as_secs_f64()),
        locked_after_opens: report.locked_after_opens,
        files: report.files,
        epoch: Some(api::Epoch {
            number: epoch.number,
            elapsed_seconds: epoch.elapsed.as_secs_f64(),
            opens: epoch.opens,
            hits: epoch.hits,
            predicted: epoch.predicted,
            stalled_seconds: epoch.stalled.as_secs_f64(),
        }),
        progress: report.progress,
        lookahead: report.lookahead,
        reads_records: report.reads_records,
        bottleneck: cause.map(|cause| cause.name.into()),
    }
}
