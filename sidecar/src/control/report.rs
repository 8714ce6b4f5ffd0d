//! A mount's status together with its usage, which covers the whole run where the status speaks of the present.

use foreread_predictor::StreamUsage;
use foreread_proto::control as api;
use foreread_volume::config::Config;
use foreread_volume::steer::Snapshot;
use serde::Serialize;

use super::status::describe;

/// As JSON, it is the status with one more field.
#[derive(Default, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub status: api::Status,
    /// `None` from a server of an older version.
    pub usage: Option<api::Usage>,
}

impl Report {
    pub fn new(config: &Config, snapshot: &Snapshot) -> Report {
        Report { status: describe(config, snapshot), usage: Some(usage(snapshot)) }
    }

    /// `None` if the stream has opened nothing in the time that this report covers.
    pub fn usage_of(&self, stream: &api::Stream) -> Option<&api::StreamUsage> {
        self.usage.as_ref()?.streams.iter().find(|usage| usage.id == stream.id && usage.opens > 0)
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
            subtract!(end, start, counts: opens, hits, late; seconds: stalled_seconds, throttled_seconds);
        }
        if let (Some(end), Some(start)) = (&mut self.status.plan, &start.status.plan) {
            subtract!(end, start, counts: records, record_hits; seconds: );
        }
        if let (Some(end), Some(start)) = (&mut self.status.shared_cache, &start.status.shared_cache) {
            subtract!(end, start, counts: hits, misses, bytes_read, bytes_written, dropped, rejected, errors; seconds: );
        }
        let (Some(end), Some(start)) = (&mut self.usage, &start.usage) else { return };
        subtract!(end, start, counts: reads, hits, late, scout_failures;
            seconds: read_wait_seconds, write_wait_seconds, metadata_wait_seconds,
                order_unknown_seconds, bandwidth_seconds, cache_too_small_seconds);
        let less = |end: Option<f64>, start: Option<f64>| Some((end? - start.unwrap_or(0.0)).max(0.0));
        end.saved_at_least_seconds = less(end.saved_at_least_seconds, start.saved_at_least_seconds);
        end.saved_at_most_seconds = less(end.saved_at_most_seconds, start.saved_at_most_seconds);
        end.scout_trouble
            .take_if(|last| end.scout_failures == 0 && start.scout_trouble.as_ref() == Some(last));
        if let (Some(all), Some(earlier)) = (end.scouted_files, start.scouted_files) {
            let named = all.saturating_sub(earlier);
            end.scouted_files = (named > 0 || end.scout_trouble.is_some()).then_some(named);
        }
        for end in &mut end.streams {
            if let Some(start) = start.streams.iter().find(|start| start.id == end.id) {
                subtract!(end, start, counts: opens, hits, predicted; seconds: stalled_seconds);
            }
        }
    }
}

fn usage(snapshot: &Snapshot) -> api::Usage {
    let (usage, totals) = (&snapshot.usage, &snapshot.totals);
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
        write_wait_seconds: totals.write_wait.as_secs_f64(),
        metadata_wait_seconds: totals.metadata_wait.as_secs_f64(),
        order_unknown_seconds: usage.stalled_order_unknown.as_secs_f64(),
        bandwidth_seconds: usage.stalled_bandwidth.as_secs_f64(),
        cache_too_small_seconds: usage.stalled_cache_too_small.as_secs_f64(),
        saved_at_least_seconds: usage.saved_at_least.map(|time| time.as_secs_f64()),
        saved_at_most_seconds: usage.saved_at_most.map(|time| time.as_secs_f64()),
        scouted_files: usage.scouted_files,
        scout_trouble: usage.scout_trouble.map(Into::into),
        scout_failures: usage.scout_failures,
        streams: usage.streams.iter().map(stream).collect(),
    }
}
