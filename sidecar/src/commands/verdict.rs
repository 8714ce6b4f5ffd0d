//! How a whole run went. `run`, `status`, `top` and the summary at unmount all take these lines from here,
//! so they agree. Each figure was measured, and only the time of calls is scaled from samples.

use foreread_proto::control::{Status, Usage};
use foreread_proto::units::format_size;

use super::advice::{advice, is_notable, main_cause};
use super::wording::{self, counted, percent, seconds};
use crate::control::report::Report;

/// A file is named if it cost this share of the readers' waiting.
const SHARE_TO_NAME: f64 = 0.1;

type Figure = (&'static str, String);

/// The figures, each with its label.
pub fn figures(report: &Report) -> Vec<Figure> {
    let Report { status, usage } = report;
    let cause = main_cause(report).map(|cause| format!(" ({})", cause.text)).unwrap_or_default();
    let waits =
        format!("{} for reads{cause}, {}", waited(status, usage.read_wait_seconds), other_waits(report));
    let mut lines = vec![("Reads", reads(status, usage))];
    lines.push(("Bytes", format!("{}; {}", fetched(status), used(status, usage))));
    lines.push(("Waits", waits));
    lines.extend(calls(usage));
    lines.extend(slowest(status, usage));
    lines.extend(helpers(report));
    lines
}

/// For one of a mount's several jobs: first what was its `own`, and then what cannot be told apart.
fn figures_of_job(report: &Report, own: &Usage) -> Vec<Figure> {
    let status = &report.status;
    let mut lines = vec![("Reads", reads(status, own)), ("Bytes", used(status, own))];
    lines.push(("Waits", format!("{} for reads", waited(status, own.read_wait_seconds))));
    lines.extend(slowest(status, own));
    let mut common = vec![("Bytes", fetched(status)), ("Waits", other_waits(report))];
    common.extend(calls(&report.usage));
    common.extend(helpers(report));
    lines.extend(common.into_iter().map(|figure| ("All jobs", labelled(figure))));
    lines
}

fn reads_records(status: &Status, usage: &Usage) -> bool {
    status.plan.as_ref().is_some_and(|plan| 2 * plan.records > usage.reads)
}

fn reads(status: &Status, usage: &Usage) -> String {
    // The open of a file of records is a miss, however well its records are fetched ahead.
    if reads_records(status, usage) {
        return counted(usage.opens, "open");
    }
    let repeats = match usage.opens > usage.reads + usage.reads / 100 {
        true => format!(" for {}", counted(usage.reads, "read")),
        false => String::new(),
    };
    let [hits, late] = [usage.hits, usage.late].map(|count| percent(count, usage.reads));
    format!("{}{repeats}, {hits} hits, {late} late", counted(usage.opens, "open"))
}

fn fetched(status: &Status) -> String {
    format!("{} fetched from the source", format_size(status.totals.unwrap_or_default().source_bytes_fetched))
}

/// The mount does not see how much is read of a file that is passed through or preloaded.
fn used(status: &Status, usage: &Usage) -> String {
    // Nor does it see the reads of records that it has put in the kernel's page cache.
    if reads_records(status, usage) {
        return "reads of records are not all seen".into();
    }
    let [read, passed] = [usage.bytes_read, usage.bytes_passed_through].map(format_size);
    match (usage.bytes_read, usage.bytes_passed_through) {
        (_, 0) => format!("{read} read"),
        (0, _) => format!("{passed} opened from the cache"),
        _ => format!("{read} read, and {passed} more opened from the cache"),
    }
}

/// A sum over threads may pass the run's length.
fn waited(status: &Status, sum: f64) -> String {
    seconds(sum.min(status.uptime_seconds))
}

fn other_waits(Report { status, usage }: &Report) -> String {
    let [writes, metadata] =
        [usage.write_wait_seconds, usage.metadata_wait_seconds].map(|sum| waited(status, sum));
    format!("{writes} for writes, {metadata} for metadata")
}

fn calls(usage: &Usage) -> Option<Figure> {
    let sum = seconds(usage.call_wait_seconds?);
    Some(("Calls", format!("about {sum} in the mount itself, summed over threads")))
}

fn slowest(status: &Status, usage: &Usage) -> Option<Figure> {
    let costly =
        usage.slowest.iter().filter(|file| file.waited_seconds >= SHARE_TO_NAME * usage.stalled_seconds);
    // Its seconds are a sum over threads, and could pass the time that the job waited.
    let share = |waited: f64| (100.0 * waited / usage.stalled_seconds).min(100.0);
    let named: Vec<_> = costly
        .map(|file| format!("{} ({:.0}% of the waiting)", file.path, share(file.waited_seconds)))
        .collect();
    (is_notable(status, usage.read_wait_seconds) && !named.is_empty()).then(|| ("Slowest", named.join(", ")))
}

/// The records, the scout and the shared cache.
fn helpers(Report { status, usage }: &Report) -> impl Iterator<Item = Figure> {
    let plan = status.plan.as_ref().filter(|plan| plan.records > 0);
    let records = plan.map(|plan| {
        format!(
            "{}, at least {} hits",
            counted(plan.records, "record"),
            percent(plan.record_hits, plan.records)
        )
    });
    let scout = match (usage.scouted_files, &usage.scout_trouble) {
        (Some(reads), trouble) => {
            let trouble = trouble.as_ref().map(|trouble| format!("; {trouble}")).unwrap_or_default();
            Some(format!("named {} ahead of the job{trouble}", counted(reads, "read")))
        }
        (None, _) => is_notable(status, usage.read_wait_seconds).then(|| "none has reported".into()),
    };
    let shared = status.shared_cache.as_ref().map(wording::shared_cache);
    [("Records", records), ("Scout", scout), ("Shared", shared)]
        .into_iter()
        .filter_map(|(label, text)| Some((label, text?)))
}

fn labelled((label, text): Figure) -> String {
    format!("{}: {text}", label.to_lowercase())
}

/// What ends a run or a mount: the figures, the problems and the advice. `own` is for a job that shared the mount,
/// which gets no advice, as the waits and the settings may be another's.
pub fn summary(report: &Report, own: Option<&Usage>) -> Vec<String> {
    let figures = own.map_or_else(|| figures(report), |own| figures_of_job(report, own));
    let problems = report.status.problems.iter().map(|text| ("Problem", text.clone()));
    let advice = advice(report).filter(|_| own.is_none()).map(|text| ("Advice", text));
    figures.into_iter().chain(problems).chain(advice).map(labelled).collect()
}
