//! A mount's state as the API gives it. `status`, `top`, the metrics and the summary all read this form.

use std::path::Path;

use foreread_host::paths::shown;
use foreread_predictor::{Bottleneck, StreamReport};
use foreread_proto::control as api;
use foreread_proto::text::printable;
use foreread_volume::config::Config;
use foreread_volume::steer::Snapshot;

/// Why a job still waits.
pub struct Cause {
    /// In the API, and as a metric's label.
    pub name: &'static str,
    pub text: &'static str,
}

pub const ORDER_UNKNOWN: Cause = Cause { name: "order_unknown", text: "the order is unknown" };
pub const BANDWIDTH: Cause =
    Cause { name: "bandwidth", text: "fetches come late, as the link or the cores are full" };
pub const CACHE_TOO_SMALL: Cause =
    Cause { name: "cache_too_small", text: "the cache is too small to fetch far ahead" };
pub const LIMIT: Cause = Cause { name: "limit", text: "a limit holds traffic back" };
pub const CAUSES: [Cause; 4] = [ORDER_UNKNOWN, BANDWIDTH, CACHE_TOO_SMALL, LIMIT];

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
        totals: Some(snapshot.totals),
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
