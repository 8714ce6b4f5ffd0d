//! Serves the Prometheus metrics. A scrape takes them from the mount's status, so nothing is counted twice.

use std::sync::Arc;
use std::time::Duration;

use foreread_proto::control::Status;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use metrics::{counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::observer::Observer;
use super::socket::ACCEPT_PAUSE;
use super::status::CAUSES;

/// Scrapers must not use up the descriptors that reads need.
const CONNECTIONS_AT_ONCE: usize = 8;

/// Prometheus itself gives up on a scrape after this long.
const SCRAPE_TIME: Duration = Duration::from_secs(10);

pub async fn serve(listener: TcpListener, observer: Arc<Observer>) {
    let turns = Arc::new(Semaphore::new(CONNECTIONS_AT_ONCE));
    while let Ok(turn) = turns.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let observer = observer.clone();
        let service = hyper::service::service_fn(move |request| answer(request, observer.clone()));
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let _ = timeout(SCRAPE_TIME, connection).await;
            drop(turn);
        });
    }
}

async fn answer(request: Request<Incoming>, observer: Arc<Observer>) -> anyhow::Result<Response<String>> {
    let (code, body) = match request.uri().path() {
        "/metrics" => (StatusCode::OK, render(&observer.status().await?)),
        _ => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into()),
    };
    Ok(Response::builder()
        .status(code)
        .header(header::CONTENT_TYPE, "text/plain; version=0.0.4")
        .body(body)?)
}

fn render(status: &Status) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        record_counters(status);
        record_gauges(status);
    });
    recorder.handle().render() + &foreread_fuse_shim::latency_metrics()
}

#[rustfmt::skip]
fn record_counters(status: &Status) {
    let (totals, plan) = (status.totals.unwrap_or_default(), status.plan.clone().unwrap_or_default());
    let shared = status.shared_cache.clone().unwrap_or_default();
    let microseconds = |seconds: f64| (seconds * 1e6).round() as u64;
    for (name, value, help) in [
        ("opens", totals.opens, "Files opened for reading."),
        ("hits", totals.hits, "Opens that found the file in the cache."),
        ("late_opens", totals.late, "Opens that joined a fetch in flight."),
        ("passthrough_opens", totals.passthrough_opens, "Opens whose reads the kernel served."),
        ("stalled_microseconds", microseconds(totals.stalled_seconds), "Time that readers waited for the source."),
        ("throttled_microseconds", microseconds(totals.throttled_seconds), "Time that traffic waited for a limit."),
        ("source_operations", totals.source_operations, "Operations on the source."),
        ("source_errors", totals.source_errors, "Operations on the source that failed."),
        ("source_read_bytes", totals.source_bytes_read, "Bytes read from the source."),
        ("source_written_bytes", totals.source_bytes_written, "Bytes written to the source."),
        ("cache_written_bytes", totals.cache_bytes_written, "Bytes written to the cache disk."),
        ("evictions", totals.evictions, "Files evicted."),
        ("cache_faults", totals.cache_faults, "Cached copies found damaged or missing, and failed fills."),
        ("trace_dropped_events", totals.trace_events_dropped, "Events missing from the trace."),
        ("prefetched_files", plan.prefetched, "Files fetched ahead of their readers."),
        ("wasted_files", plan.wasted, "Files prefetched, and evicted unread."),
        ("records", plan.records, "Samples that were read as ranges inside files."),
        ("record_hits", plan.record_hits, "Records that no read waited for."),
        ("restarts", status.restarts.into(), "Times that the supervisor restarted the server."),
        ("shared_cache_hits", shared.hits, "Chunks that came from the shared cache."),
        ("shared_cache_misses", shared.misses, "Chunks that the shared cache did not give."),
        ("shared_cache_read_bytes", shared.bytes_read, "Bytes read from the shared cache."),
        ("shared_cache_written_bytes", shared.bytes_written, "Bytes stored in the shared cache."),
        ("shared_cache_dropped", shared.dropped, "Chunks that there was room for, but were not stored."),
        ("shared_cache_rejected", shared.rejected, "Values that failed their check."),
        ("shared_cache_errors", shared.errors, "Commands to the shared cache that failed."),
    ] {
        let name = format!("foreread_{name}_total");
        describe_counter!(name.clone(), help);
        counter!(name).absolute(value);
    }
}

#[rustfmt::skip]
fn record_gauges(status: &Status) {
    let plan = status.plan.clone().unwrap_or_default();
    let shared = status.shared_cache.clone().unwrap_or_default();
    let streams = || status.streams.iter();
    let recognised = streams().filter(|stream| stream.locked_at_seconds.is_some()).count();
    for (name, value, help) in [
        ("uptime_seconds", status.uptime_seconds, "Time since the server started."),
        ("cache_used_bytes", plan.disk_bytes as f64, "Room taken on the cache disk."),
        ("cache_limit_bytes", status.cache_size as f64, "The cache size in force."),
        ("cache_pinned_bytes", plan.pinned_bytes as f64, "Room taken by pinned files."),
        ("memory_used_bytes", plan.memory_bytes as f64, "File data in the RAM window."),
        ("memory_limit_bytes", status.memory as f64, "The size of the RAM window."),
        ("cached_files", status.cached_files as f64, "Files in the cache."),
        ("known_files", status.known_files as f64, "Names in the mount's tables."),
        ("open_handles", status.open_handles as f64, "Handles open on the mount."),
        ("fetches_in_flight", plan.fetches_in_flight.into(), "Prefetches under way."),
        ("source_latency_seconds", status.source_latency_seconds, "A recent average for one operation."),
        ("streams", streams().count() as f64, "Datasets being read."),
        ("recognised_streams", recognised as f64, "Streams whose order is known."),
        ("lookahead_files", streams().map(|s| f64::from(s.lookahead)).sum(), "Files ready or in flight."),
        ("passthrough", status.passthrough.into(), "1 if kernel passthrough is in use."),
        ("limited", status.limited.into(), "1 if a limit delayed traffic in the last few seconds."),
        ("shared_cache_up", matches!(&*shared.state, "up" | "full").into(), "1 if the shared cache is in use."),
        ("shared_cache_used_bytes", shared.used_bytes as f64, "The memory that Valkey uses."),
        ("shared_cache_limit_bytes", shared.max_bytes() as f64, "Valkey's maxmemory, or 0."),
        ("problems", status.problems.len() as f64, "Problems that `foreread status` names."),
    ] {
        let name = format!("foreread_{name}");
        describe_gauge!(name.clone(), help);
        gauge!(name).set(value);
    }
    describe_gauge!("foreread_slow_streams", "Streams whose job still waits, by cause.");
    for cause in CAUSES {
        let slow = streams().filter(|stream| stream.bottleneck() == cause.name).count();
        gauge!("foreread_slow_streams", "cause" => cause.name).set(slow as f64);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn scrape() -> String {
        render(&Status::default())
    }

    fn names_in(text: &str) -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("foreread_")).map(String::from).collect()
    }

    #[test]
    fn the_dashboard_queries_only_metrics_that_exist_and_rates_only_counters() {
        let exported = scrape();
        let dashboard: serde_json::Value =
            serde_json::from_str(include_str!("../../../deploy/grafana-dashboard.json")).unwrap();
        let panels = dashboard["panels"].as_array().unwrap();
        assert!(!panels.is_empty());
        for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
            let query = target["expr"].as_str().unwrap();
            assert!(!names_in(query).is_empty(), "{query}");
            for name in names_in(query) {
                let kind = if query.contains(&format!("rate({name}")) { "counter" } else { "gauge" };
                assert!(exported.contains(&format!("# TYPE {name} {kind}\n")), "{query}: no {kind} {name}");
            }
        }
    }

    #[test]
    fn the_manual_lists_every_metric() {
        assert_eq!(names_in(include_str!("../../../docs/metrics.md")), names_in(&scrape()));
    }
}
