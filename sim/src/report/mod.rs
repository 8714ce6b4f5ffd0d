//! One self-contained HTML page, with no script: inline SVG charts, and the table.

mod charts;
mod glossary;
mod timeline;

use std::fmt::Write;

use foreread_proto::units::format_size;

use crate::{CacheSize, Policy, Run, Scenario, counted, replay, table};
use timeline::Timeline;

/// The page begins with this, which is how an earlier report is recognised.
pub const START: &str = "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\"><meta name=\"generator\" content=\"foreread sim\">";
/// Where fewer than three sizes were asked for, the curves also pass through these shares of the dataset.
const SHARES: [f64; 5] = [0.02, 0.1, 0.25, 0.5, 1.0];
const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;color:#1c2128;background:#fff;max-width:1100px;margin:24px auto;padding:0 16px}\
h1{font-size:24px;margin:0 0 12px;overflow-wrap:anywhere}h2{font-size:17px;margin:24px 0 2px}p{margin:2px 0;color:#4a535d}\
dl{display:grid;grid-template-columns:max-content 1fr;gap:2px 16px;margin:0}dt{color:#4a535d}dd{margin:0;overflow-wrap:anywhere}\
svg{width:100%;height:auto;display:block}.pair{display:grid;grid-template-columns:repeat(auto-fit,minmax(320px,1fr))}\
.key{margin-right:14px;white-space:nowrap}.key b{font-size:18px}.wide{overflow-x:auto}\
table{border-collapse:collapse;font-variant-numeric:tabular-nums;white-space:nowrap}\
td,th{padding:2px 12px;text-align:right;border-bottom:1px solid #e3e6ea}";

fn escape(text: &str) -> String {
    html_escape::encode_quoted_attribute(text).into_owned()
}

fn key(items: impl IntoIterator<Item = (&'static str, charts::Colour)>) -> String {
    let item = |(name, charts::Colour(r, g, b))| {
        format!(
            "<span class=\"key\"><b style=\"color:rgb({r},{g},{b})\" aria-hidden=\"true\">■</b> {name}</span>"
        )
    };
    format!("<p>{}</p>", items.into_iter().map(item).collect::<Vec<_>>().join(" "))
}

/// The runs of the scenario's own count of nodes and shared cache, and more sizes if those make no curve.
fn curves(scenario: &Scenario, runs: &[Run]) -> Vec<Run> {
    let is_charted = |run: &&Run| {
        run.nodes == scenario.job.all_nodes
            && (run.policy != Policy::Foreread || run.shared_cache_bytes == scenario.setup.shared_cache.bytes)
    };
    let mut curves: Vec<Run> = runs.iter().filter(is_charted).cloned().collect();
    for policy in Policy::ALL {
        let asked: Vec<Run> = curves.iter().filter(|run| run.policy == policy).cloned().collect();
        let sizes = SHARES.map(|share| CacheSize::Share(share).bytes(&scenario.job));
        for size in sizes
            .into_iter()
            .filter(|&size| matches!(asked.len(), 1 | 2) && asked.iter().all(|run| run.cache_bytes != size))
        {
            curves.push(replay(&scenario.job, policy, &scenario.setup.with_cache(size), None));
        }
    }
    curves.sort_by_key(|run| run.cache_bytes);
    curves
}

/// `runs` must not be empty. The timelines are foreread's, with the first run's cache size.
pub fn page(title: &str, scenario: &Scenario, runs: &[Run]) -> anyhow::Result<String> {
    let (job, size) = (&scenario.job, runs[0].cache_bytes);
    let mut timeline = Timeline::new(job);
    let run = replay(
        job,
        Policy::Foreread,
        &scenario.setup.with_cache(size),
        Some(&mut |at, record| timeline.hear(at, record)),
    );
    let mut facts = scenario.describe();
    if run.nodes > 1 {
        facts.push(("Charts", format!("are of {}", counted(run.nodes.into(), "node"))));
    }
    if run.shared_cache_bytes > 0 {
        facts.push(("Charts", format!("show foreread with {} shared", format_size(run.shared_cache_bytes))));
    }
    for stream in &run.streams {
        facts.push(("Stream", format!("/{}: {}; {}", stream.root, stream.sentence, table::lock_on(stream))));
    }
    facts.extend(run.notes.iter().map(|note| ("Note", note.clone())));
    facts.extend(job.warnings.iter().map(|warning| ("Warning", warning.clone())));

    let (title, mut page) = (escape(title), String::from(START));
    write!(
        page,
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\
         <title>foreread sim: {title}</title><style>{STYLE}</style></head><body>\n<h1>foreread sim: {title}</h1>\n<dl>"
    )?;
    facts.iter().try_for_each(|(label, fact)| write!(page, "<dt>{label}</dt><dd>{}</dd>", escape(fact)))?;

    let curves = curves(scenario, runs);
    let policies: Vec<Policy> =
        Policy::ALL.into_iter().filter(|&policy| runs.iter().any(|run| run.policy == policy)).collect();
    page += "</dl>\n<h2>Epoch time against cache size</h2>";
    page += &key(policies.iter().map(|&policy| (policy.name(), charts::colour_of(policy))));
    if curves.iter().any(|run| charts::percent_of_dataset(run, job.dataset_bytes) > charts::MAX_PERCENT) {
        write!(
            page,
            "<p>A cache of more than {}% of the dataset is drawn at the right edge.</p>",
            charts::MAX_PERCENT
        )?;
    }
    page += "<div class=\"pair\">";
    for epoch in [0].into_iter().chain((job.epochs > 1).then(|| job.epochs as usize - 1)) {
        page += &charts::epoch_time(&curves, epoch, job.dataset_bytes)?;
    }
    let size = format_size(size);
    write!(
        page,
        "</div>\n<h2>Stalls over time</h2><p>foreread with {size}. Grey lines are the starts of epochs.</p>"
    )?;
    page += &charts::stalls(&timeline, &run)?;
    write!(
        page,
        "\n<h2>File index against time</h2>{}",
        key(charts::SERVED.map(|(_, name, colour)| (name, colour)))
    )?;
    page += &charts::opens(&timeline, &run)?;

    page += "\n<h2>Each epoch</h2><div class=\"wide\"><table>";
    for (i, row) in table::of_runs(runs).iter().enumerate() {
        let tag = if i == 0 { "th" } else { "td" };
        page += "\n<tr>";
        row.iter().try_for_each(|cell| write!(page, "<{tag}>{}</{tag}>", escape(cell)))?;
        page += "</tr>";
    }
    page += "</table></div>\n<h2>What the words mean</h2><dl>";
    for (word, meaning) in glossary::entries(&policies, runs) {
        write!(page, "<dt>{word}</dt><dd>{}.</dd>", escape(&meaning))?;
    }
    Ok(page + "</dl></body></html>\n")
}
