//! A mount's state in words, shared by `status`, `top` and the summary at unmount.

use std::time::Duration;

use foreread_proto::control::{SharedCache, Status, Stream, StreamUsage};
use foreread_proto::units::{format_count, format_duration, format_rate, format_size};

use crate::control::report::Report;
use crate::control::status::{CAUSES, LIMIT};

pub fn seconds(seconds: f64) -> String {
    format_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// Rounded down, so that 100% means all.
pub fn percent(part: u64, whole: u64) -> String {
    match (u128::from(part) * 1000).checked_div(whole.into()) {
        Some(1000) => "100%".into(),
        Some(tenths) => format!("{}.{}%", tenths / 10, tenths % 10),
        None => "0%".into(),
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", format_count(count), if count == 1 { "" } else { "s" })
}

pub fn heading(status: &Status) -> String {
    let place = if status.mountpoint == status.source {
        "in place".into()
    } else {
        format!("from {}", status.source)
    };
    let mut text = format!("{} {place}, up {}", status.mountpoint, seconds(status.uptime_seconds));
    if status.restarts > 0 {
        text += &format!(", {}", counted(status.restarts.into(), "restart"));
    }
    text
}

pub fn source(status: &Status) -> String {
    let in_flight = status.plan.as_ref().map_or(0, |plan| plan.fetches_in_flight);
    format!(
        "{} latency, {}, {in_flight} in flight, {}",
        seconds(status.source_latency_seconds),
        format_rate(status.source_bytes_per_second),
        traffic(status)
    )
}

pub fn traffic(status: &Status) -> String {
    let totals = status.totals.unwrap_or_default();
    let mut text = format!("{} read", format_size(totals.source_bytes_read));
    if totals.source_bytes_written > 0 {
        text += &format!(", {} written", format_size(totals.source_bytes_written));
    }
    if totals.source_errors > 0 {
        text += &format!(", {}", counted(totals.source_errors, "error"));
    }
    text
}

pub fn cache(status: &Status) -> String {
    let (used, pinned) = status.plan.as_ref().map_or((0, 0), |plan| (plan.disk_bytes, plan.pinned_bytes));
    let files = counted(status.cached_files, "file");
    let pinned = if pinned > 0 { format!(", {} pinned", format_size(pinned)) } else { String::new() };
    format!("{} of {}, {files}{pinned}", format_size(used), format_size(status.cache_size))
}

pub fn memory(status: &Status) -> String {
    let used = status.plan.as_ref().map_or(0, |plan| plan.memory_bytes);
    format!("{} of {}", format_size(used), format_size(status.memory))
}

pub fn shared_cache(shared: &SharedCache) -> String {
    let [read, written] = [shared.bytes_read, shared.bytes_written].map(format_size);
    let memory = match (&*shared.state, shared.max_bytes) {
        ("up" | "full", Some(max)) => format!("{} of {}", format_size(shared.used_bytes), format_size(max)),
        ("up", None) => format!("{} with no limit", format_size(shared.used_bytes)),
        (state, _) => state.into(),
    };
    let hits = percent(shared.hits, shared.hits + shared.misses);
    let mut text = format!("{hits} hits, {read} read, {written} stored; {memory} at {}", shared.address);
    for (count, noun) in
        [(shared.dropped, "dropped offer"), (shared.rejected, "bad value"), (shared.errors, "error")]
    {
        if count > 0 {
            text += &format!(", {}", counted(count, noun));
        }
    }
    text
}

pub fn dataset(stream: &Stream) -> String {
    format!(
        "{} ({})",
        stream.root,
        counted(stream.files, if stream.reads_records { "record" } else { "file" })
    )
}

pub fn epoch(stream: &Stream) -> String {
    let epoch = stream.epoch.unwrap_or_default();
    let progress = stream.progress.map(|share| format!(" at {:.0}%", share * 100.0)).unwrap_or_default();
    let span = if epoch.number == 0 { "lately".into() } else { format!("epoch {}{progress}", epoch.number) };
    format!(
        "{span}: {} hits, stalled {}, lookahead {}",
        percent(epoch.hits, epoch.opens),
        seconds(epoch.stalled_seconds),
        format_count(stream.lookahead.into())
    )
}

pub fn all_epochs(usage: &StreamUsage) -> String {
    let [hits, predicted] = [usage.hits, usage.predicted].map(|count| percent(count, usage.opens));
    format!("{hits} hits, {predicted} predicted, stalled {}", seconds(usage.stalled_seconds))
}

/// The line that keeps a good last epoch, such as a validation pass, from speaking for the run.
pub fn earlier_epochs(report: &Report, stream: &Stream) -> Option<String> {
    let usage =
        report.usage_of(stream).filter(|usage| usage.opens > stream.epoch.unwrap_or_default().opens)?;
    Some(format!("all epochs: {}", all_epochs(usage)))
}

pub fn why_slow(stream: &Stream) -> Option<&'static str> {
    CAUSES.iter().find(|cause| cause.name == stream.bottleneck()).map(|cause| cause.text)
}

/// What needs attention in the mount as a whole, each with a label.
pub fn remarks(status: &Status) -> Vec<(&'static str, &str)> {
    let mut remarks: Vec<_> = status.problems.iter().map(|text| ("Problem", text.as_str())).collect();
    if status.limited && !status.streams.iter().any(|stream| stream.bottleneck() == LIMIT.name) {
        remarks.push(("Slow", LIMIT.text));
    }
    if status.pids_hidden {
        remarks.push(("Note", "readers' pids are hidden; share the pid namespace to tell jobs apart"));
    }
    remarks.extend(status.plan.iter().flat_map(|plan| &plan.notes).map(|text| ("Note", text.as_str())));
    remarks
}
