//! How a whole run went. `run`, `status`, `top` and the summary at unmount all take these lines from here,
//! so they agree.

use foreread_proto::control::{Status, Usage};

use super::wording::{self, counted, percent, seconds};
use crate::control::report::Report;
use crate::control::status::{BANDWIDTH, CACHE_TOO_SMALL, LIMIT, ORDER_UNKNOWN};

/// A wait is worth advice once it is this share of the run, and this many seconds.
const NOTABLE_WAIT: (f64, f64) = (0.1, 0.5);
/// A cause is blamed for the readers' waiting if it accounts for this share of it.
const SHARE_TO_BLAME: f64 = 1.0 / 3.0;

const WRITES_ADVICE: &str =
    "each write waits for the NAS; put logs and checkpoints on a local disk, or flush them less often";
const METADATA_ADVICE: &str = "the job waits to list and stat files; keep a mount up with `foreread mount`, \
    and raise --metadata-ttl if the files seldom change";
const UNPREDICTED_ADVICE: &str = "the job waits for files outside any dataset's order, such as a model's \
    weights; fetch them first with `foreread warm`, or keep them with `foreread pin`";

/// The figures, each with its label.
pub fn figures(report: &Report) -> Vec<(&'static str, String)> {
    let status = &report.status;
    let Some(usage) = &report.usage else { return vec![("Reads", wording::opens(status))] };
    let mut lines = vec![("Reads", reads(status, usage)), ("Waits", waits(status, usage))];
    lines.extend(records(status).map(|text| ("Records", text)));
    lines.extend(bare_time(status, usage).map(|text| ("Bare NAS", text)));
    lines.extend(scout(status, usage).map(|text| ("Scout", text)));
    lines.extend(status.shared_cache.as_ref().map(|shared| ("Shared", wording::shared_cache(shared))));
    lines
}

fn reads(status: &Status, usage: &Usage) -> String {
    let opens = status.totals.unwrap_or_default().opens;
    // The two counts are taken a moment apart, so a few opens more prove nothing.
    let has_repeats = opens > usage.reads + usage.reads / 100;
    let repeats = if has_repeats { format!(" for {}", counted(usage.reads, "read")) } else { String::new() };
    let [hits, late] = [usage.hits, usage.late].map(|count| percent(count, usage.reads));
    format!("{}{repeats}, {hits} hits, {late} late", counted(opens, "open"))
}

fn records(status: &Status) -> Option<String> {
    let plan = status.plan.as_ref().filter(|plan| plan.records > 0)?;
    Some(format!("{}, {} hits", counted(plan.records, "record"), percent(plan.record_hits, plan.records)))
}

/// For reads, writes and metadata. The last two are sums over threads, which may pass the run's length.
fn waited_seconds(status: &Status, usage: &Usage) -> [f64; 3] {
    [usage.read_wait_seconds, usage.write_wait_seconds, usage.metadata_wait_seconds]
        .map(|waited| waited.min(status.uptime_seconds))
}

fn waits(status: &Status, usage: &Usage) -> String {
    let [reads, writes, metadata] = waited_seconds(status, usage).map(seconds);
    format!("{reads} for reads, {writes} for writes, {metadata} for metadata")
}

fn bare_time(status: &Status, usage: &Usage) -> Option<String> {
    let with = |saved: f64| seconds(status.uptime_seconds + saved);
    // The estimate rests on how long fetches took, so a limit that slowed them would be blamed on the NAS.
    let was_limited = status.totals.is_some_and(|totals| totals.throttled_seconds > 0.0);
    // And the NAS would get the credit for what the shared cache gave.
    let was_helped = status.shared_cache.as_ref().is_some_and(|shared| shared.hits > 0);
    let least = usage.saved_at_least_seconds.filter(|_| usage.reads > 0 && !was_limited && !was_helped)?;
    let estimate = match usage.saved_at_most_seconds {
        None => format!("at least {}", with(least)),
        Some(most) if most - least < 0.1 * (status.uptime_seconds + least) => {
            format!("about {}", with(f64::midpoint(least, most)))
        }
        Some(most) => format!("about {} to {}", with(least), with(most)),
    };
    Some(format!("would have taken {estimate}, where this took {}", with(0.0)))
}

fn scout(status: &Status, usage: &Usage) -> Option<String> {
    let Some(files) = usage.scouted_files else {
        return (!status.streams.is_empty())
            .then(|| "none has reported, so the order is inferred from opens".into());
    };
    let noun = if records(status).is_some() { "read" } else { "file" };
    let named = format!("named {} ahead of the job", counted(files, noun));
    Some(match &usage.scout_trouble {
        Some(trouble) => format!("{named}; {trouble}, and inference from opens took over"),
        None => named,
    })
}

/// The one thing to change, if the run waited long enough for it to matter.
pub fn advice(report: &Report) -> Option<&'static str> {
    let (status, usage) = (&report.status, report.usage.as_ref()?);
    let remedies = [advice_on_reads(status, usage), WRITES_ADVICE, METADATA_ADVICE];
    let (waited, advice) = longest(waited_seconds(status, usage).into_iter().zip(remedies))?;
    (waited >= NOTABLE_WAIT.1.max(NOTABLE_WAIT.0 * status.uptime_seconds)).then_some(advice)
}

fn advice_on_reads(status: &Status, usage: &Usage) -> &'static str {
    let totals = status.totals.unwrap_or_default();
    let is_to_blame = |waited: f64| waited > SHARE_TO_BLAME * totals.stalled_seconds;
    // To the predictor, a limit looks like a slow source.
    if is_to_blame(totals.throttled_seconds) {
        return LIMIT.advice;
    }
    let causes = [
        (usage.order_unknown_seconds, ORDER_UNKNOWN),
        (usage.bandwidth_seconds, BANDWIDTH),
        (usage.cache_too_small_seconds, CACHE_TOO_SMALL),
    ];
    let blamed = longest(causes).filter(|&(waited, _)| is_to_blame(waited));
    blamed.map_or(UNPREDICTED_ADVICE, |(_, cause)| cause.advice_for(status))
}

fn longest<T>(waits: impl IntoIterator<Item = (f64, T)>) -> Option<(f64, T)> {
    waits.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))
}

/// What ends a run or a mount: the figures, the busiest jobs, the problems and the advice.
pub fn summary(report: &Report) -> Vec<String> {
    const JOBS_SHOWN: usize = 3;
    let labelled =
        |(label, text): (&str, String)| format!("{}{}: {text}", label[..1].to_lowercase(), &label[1..]);
    let mut lines: Vec<String> = figures(report).into_iter().map(labelled).collect();
    let mut jobs: Vec<_> =
        report.status.streams.iter().filter_map(|stream| Some((stream, report.usage_of(stream)?))).collect();
    jobs.sort_by_key(|(_, usage)| std::cmp::Reverse(usage.opens));
    lines.extend(jobs.into_iter().take(JOBS_SHOWN).map(|(stream, usage)| {
        format!("{}: {}; last: {}", wording::dataset(stream), wording::all_epochs(usage), stream.sentence)
    }));
    lines.extend(report.status.problems.iter().map(|text| format!("problem: {text}")));
    lines.extend(advice(report).map(|text| format!("advice: {text}")));
    lines
}

#[cfg(test)]
mod tests {
    use foreread_proto::control::{Plan, Totals};

    use super::*;

    /// A run of 100 s with a cache of 1,000 bytes.
    fn report(cached_bytes: u64, usage: Usage) -> Report {
        let status = Status {
            uptime_seconds: 100.0,
            cache_size: 1000,
            plan: Some(Plan { disk_bytes: cached_bytes, ..Plan::default() }),
            totals: Some(Totals { stalled_seconds: 4.0 * usage.read_wait_seconds, ..Totals::default() }),
            ..Status::default()
        };
        Report { status, usage: Some(usage) }
    }

    #[test]
    fn the_longest_wait_gets_the_advice() {
        let advice = |read_wait_seconds, write_wait_seconds, metadata_wait_seconds| {
            let usage =
                Usage { read_wait_seconds, write_wait_seconds, metadata_wait_seconds, ..Usage::default() };
            advice(&report(0, usage))
        };
        assert_eq!(advice(5.0, 5.0, 5.0), None);
        assert_eq!(advice(20.0, 30.0, 5.0), Some(WRITES_ADVICE));
        assert_eq!(advice(20.0, 5.0, 30.0), Some(METADATA_ADVICE));
        assert_eq!(advice(30.0, 5.0, 20.0), Some(UNPREDICTED_ADVICE));
    }

    #[test]
    fn a_larger_cache_is_advised_only_once_the_cache_is_full() {
        let waiting = Usage { read_wait_seconds: 50.0, ..Usage::default() };
        for usage in [
            Usage { order_unknown_seconds: 150.0, ..waiting.clone() },
            Usage { bandwidth_seconds: 150.0, ..waiting },
        ] {
            let asks_for_more = |cached_bytes| {
                let advice = advice(&report(cached_bytes, usage.clone())).unwrap();
                advice.contains("grow the cache") || advice.contains("--cache-size")
            };
            assert!(asks_for_more(990) && !asks_for_more(20));
        }
    }

    #[test]
    fn the_estimate_claims_no_more_than_was_measured() {
        let said = |saved_at_least_seconds, saved_at_most_seconds| {
            let usage = Usage { reads: 1, saved_at_least_seconds, saved_at_most_seconds, ..Usage::default() };
            summary(&report(0, usage)).join("\n")
        };
        assert!(said(Some(200.0), Some(300.0)).contains("about 5m 0s to 6m 40s, where this took 100 s"));
        assert!(said(Some(200.0), Some(210.0)).contains("about 5m 5s,"));
        assert!(said(Some(200.0), None).contains("at least 5m 0s"));
        assert!(!said(None, None).contains("bare NAS"));

        let mut limited =
            report(0, Usage { reads: 1, saved_at_least_seconds: Some(200.0), ..Usage::default() });
        limited.status.totals = Some(Totals { throttled_seconds: 50.0, ..Totals::default() });
        assert!(!summary(&limited).join("\n").contains("bare NAS"));
    }
}
