//! Runs as text for a terminal.

use std::io::{self, Write};
use std::time::Duration;

use foreread_proto::units::{format_count, format_duration, format_size};

use crate::{Epoch, Policy, Run, Stream};

pub const COLUMNS: [&str; 16] = [
    "nodes",
    "cache",
    "shared",
    "policy",
    "epoch",
    "time",
    "busy",
    "hits",
    "late",
    "wasted",
    "NAS read",
    "link",
    "SSD written",
    "shared read",
    "NAS total",
    "NAS calls",
];

pub fn seconds(seconds: f64) -> String {
    format_duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// One row for each epoch, under [`COLUMNS`].
pub fn rows(run: &Run) -> Vec<Vec<String>> {
    let row = |name: String, epoch: &Epoch| {
        vec![
            format_count(run.nodes.into()),
            if run.policy == Policy::None { "-".into() } else { format_size(run.cache_bytes) },
            if run.shared_cache_bytes == 0 { "-".into() } else { format_size(run.shared_cache_bytes) },
            run.policy.name().into(),
            name,
            seconds(epoch.seconds),
            percent(epoch.busy),
            percent(epoch.hit_rate),
            format_count(epoch.late_prefetches),
            format_count(epoch.wasted_prefetches),
            format_size(epoch.nas_bytes),
            percent(epoch.nas_busy),
            format_size(epoch.ssd_bytes),
            format_size(epoch.shared_bytes),
            format_size(epoch.nas_bytes.saturating_mul(run.nodes.into())),
            format_count(epoch.nas_calls.saturating_mul(run.nodes.into())),
        ]
    };
    let epochs = run.epochs.iter().zip(1..).map(|(epoch, number): (_, u32)| row(number.to_string(), epoch));
    run.setup.iter().map(|setup| row("set-up".into(), setup)).chain(epochs).collect()
}

/// Whether the column says anything of these runs.
pub fn shows(column: &str, runs: &[Run]) -> bool {
    runs.iter().any(|run| match column {
        "nodes" | "NAS total" => run.nodes > 1,
        "shared" | "shared read" => run.shared_cache_bytes > 0,
        "NAS calls" => run.nodes > 1 || run.shared_cache_bytes > 0 || run.frozen,
        _ => true,
    })
}

/// The header and the rows of all runs.
pub fn of_runs(runs: &[Run]) -> Vec<Vec<String>> {
    let shown = COLUMNS.map(|column| shows(column, runs));
    let cells = |row: Vec<String>| {
        row.into_iter().zip(shown).filter_map(|(cell, is_shown)| is_shown.then_some(cell)).collect()
    };
    let header = COLUMNS.map(String::from).to_vec();
    [header].into_iter().chain(runs.iter().flat_map(rows)).map(cells).collect()
}

pub fn lock_on(stream: &Stream) -> String {
    match stream.locked_at_seconds.zip(stream.locked_after_opens) {
        Some((at, opens)) => format!("locked on at {}, after {}", seconds(at), crate::counted(opens, "open")),
        None => "never locked on".into(),
    }
}

pub fn write_facts(out: &mut dyn Write, facts: &[(&str, String)]) -> io::Result<()> {
    facts.iter().try_for_each(|(label, text)| writeln!(out, "{label:8} {text}"))
}

pub fn write_rows(out: &mut dyn Write, rows: &[Vec<String>]) -> io::Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    for row in rows {
        let cells: Vec<String> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:>width$}")).collect();
        writeln!(out, "{}", cells.join("  "))?;
    }
    Ok(())
}

/// What the predictor made of the job in this run.
pub fn write_streams(out: &mut dyn Write, run: &Run, with_history: bool) -> io::Result<()> {
    let nodes = if run.nodes > 1 {
        format!(" on each of {} nodes", format_count(run.nodes.into()))
    } else {
        String::new()
    };
    let shared = match run.shared_cache_bytes {
        0 => String::new(),
        bytes => format!(", and {} shared", format_size(bytes)),
    };
    writeln!(out, "\nforeread with {}{nodes}{shared}:", format_size(run.cache_bytes))?;
    if run.streams.is_empty() {
        writeln!(out, "  saw no dataset being read")?;
    }
    for stream in &run.streams {
        writeln!(out, "  /{}: {}", stream.root, lock_on(stream))?;
        if with_history {
            stream.history.iter().try_for_each(|(at, sentence)| writeln!(out, "  {at:9.2} s  {sentence}"))?;
        } else {
            writeln!(out, "    {}", stream.sentence)?;
        }
    }
    run.notes.iter().try_for_each(|note| writeln!(out, "  {note}"))
}
