//! A mount's status together with its usage, which covers the whole run where the status speaks of the present.

use std::path::PathBuf;
use std::time::Duration;

use foreread_host::paths::shown;
use foreread_predictor::StreamUsage;
use foreread_proto::control as api;
use foreread_volume::config::Config;
use foreread_volume::steer::{NamedUsage, Snapshot};
use serde::Serialize;

use super::status::describe;

/// As JSON, it is the status with one more field.
#[derive(Default, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub status: api::Status,
    pub usage: api::Usage,
}

impl Report {
    pub fn new(config: &Config, snapshot: &Snapshot) -> Report {
        let usage = api::Usage {
            write_wait_seconds: snapshot.write_wait.as_secs_f64(),
            metadata_wait_seconds: snapshot.metadata_wait.as_secs_f64(),
            call_wait_seconds: snapshot.call_wait.as_ref().map(Duration::as_secs_f64),
            ..usage(&snapshot.usage)
        };
        Report { status: describe(config, snapshot), usage }
    }

    /// `None` if the stream has opened nothing in the time that this report covers.
    pub fn usage_of(&self, stream: &api::Stream) -> Option<&api::StreamUsage> {
        self.usage.streams.iter().find(|usage| usage.id == stream.id && usage.opens > 0)
    }

    /// Leaves what has happened since `start`, an earlier report from the same server.
    pub fn subtract(&mut self, start: &Report) {
        macro_rules! subtract {
            ($end:expr, $start:expr, counts: $($count:ident),*; seconds: $($time:ident),*) => {{
                $($end.$count = $end.$count.saturating_sub($start.$count);)*
                $($end.$time = ($end.$time - $start.$time).max(0.0);)*
            }};
        }
        subtract!(self.status, start.status, counts: ; seconds: uptime_seconds);
        if let (Some(end), Some(start)) = (&mut self.status.totals, start.status.totals) {
            subtract!(end, start, counts: opens, hits, late, source_bytes_read, source_bytes_fetched;
                seconds: stalled_seconds, throttled_seconds);
        }
        if let (Some(end), Some(start)) = (&mut self.status.plan, &start.status.plan) {
            subtract!(end, start, counts: records, record_hits; seconds: );
        }
        if let (Some(end), Some(start)) = (&mut self.status.shared_cache, &start.status.shared_cache) {
            subtract!(end, start, counts: hits, misses, bytes_read, bytes_written, dropped, rejected, errors; seconds: );
        }
        let (end, start) = (&mut self.usage, &start.usage);
        subtract!(end, start, counts: opens, reads, hits, late, bytes_read, bytes_passed_through, scout_failures;
            seconds: stalled_seconds, read_wait_seconds, write_wait_seconds, metadata_wait_seconds,
                order_unknown_seconds, bandwidth_seconds, cache_too_small_seconds);
        if let (Some(all), Some(earlier)) = (&mut end.call_wait_seconds, start.call_wait_seconds) {
            *all = (*all - earlier).max(0.0);
        }
        end.slowest.retain(|file| start.slowest.iter().all(|earlier| earlier.path != file.path));
        end.scout_trouble
            .take_if(|last| end.scout_failures == 0 && start.scout_trouble.as_ref() == Some(last));
        if let (Some(all), Some(earlier)) = (end.scouted_files, start.scouted_files) {
            let named = all.saturating_sub(earlier);
            end.scouted_files = (named > 0 || end.scout_trouble.is_some()).then_some(named);
        }
    }
}

/// The waits for writes, metadata and calls are not among these counts.
pub fn usage(NamedUsage { counts: usage, slowest_paths }: &NamedUsage) -> api::Usage {
    let slow_file = |(path, (_, waited)): (&PathBuf, &(_, Duration))| api::SlowFile {
        path: shown(path),
        waited_seconds: waited.as_secs_f64(),
    };
    let stream = |stream: &StreamUsage| api::StreamUsage {
        id: stream.id,
        opens: stream.opens,
        hits: stream.hits,
        predicted: stream.predicted,
        stalled_seconds: stream.stalled.as_secs_f64(),
    };
    api::Usage {
        reads: usage.reads,
        hits: usage.hits,
        late: usage.late,
        read_wait_seconds: usage.read_delay.as_secs_f64(),
        order_unknown_seconds: usage.stalled_order_unknown.as_secs_f64(),
        bandwidth_seconds: usage.stalled_bandwidth.as_secs_f64(),
        cache_too_small_seconds: usage.stalled_cache_too_small.as_secs_f64(),
        scouted_files: usage.scouted_files,
        scout_trouble: usage.scout_trouble.map(Into::into),
        scout_failures: usage.scout_failures,
        streams: usage.streams.iter().map(stream).collect(),
        opens: usage.opens,
        stalled_seconds: usage.stalled.as_secs_f64(),
        bytes_read: usage.bytes_read,
        bytes_passed_through: usage.bytes_passed_through,
        distinct_files: usage.distinct_files,
        distinct_bytes: usage.distinct_bytes,
        slowest: slowest_paths.iter().zip(&usage.slowest).map(slow_file).collect(),
        ..api::Usage::default()
    }
}
