//! A trace as a summary, as a CSV of its opens, or as JSON Lines of all its records.

use std::io::{self, Read, Write};
use std::time::{Duration, SystemTime};

use foreread_predictor::tree::Tree;
use foreread_predictor::{Event, Extent, FileId, Hint, Served, Time};
use foreread_proto::text::printable;
use foreread_proto::trace::{Reader, Record};
use foreread_proto::units::{format_count, format_duration, format_size};
use hashbrown::HashSet;
use serde_json::{Value, json};

use crate::job::epochs;
use crate::recording::Recording;
use crate::{counted, shown, table};

fn served_name(served: Served) -> &'static str {
    match served {
        Served::Hit => "hit",
        Served::Late => "late",
        Served::Miss => "miss",
    }
}

fn path(tree: &Tree, id: FileId) -> String {
    tree.path(id).map_or_else(|| format!("(unnamed {})", id.0), |path| printable(&path))
}

fn extent_as_json(tree: &Tree, extent: &Extent) -> Value {
    json!({"path": path(tree, extent.file), "offset": extent.offset, "length": extent.len})
}

pub fn write_summary(out: &mut dyn Write, recording: &Recording) -> io::Result<()> {
    let Recording { header, opens, .. } = recording;
    let origin = if recording.imported {
        format!("imported{}", if recording.timed { "" } else { ", without times" })
    } else {
        let started = humantime::format_rfc3339_seconds(
            SystemTime::UNIX_EPOCH + Duration::from_nanos(header.started_unix_ns),
        );
        format!(
            "a mount at {started}, with {} of cache and {} of RAM",
            format_size(header.cache_bytes),
            format_size(header.memory_bytes)
        )
    };
    let files: HashSet<FileId> = opens.iter().map(|open| open.file).collect();
    let threads: HashSet<u32> = opens.iter().map(|open| open.reader.thread).collect();
    let bytes = files.iter().filter_map(|&file| recording.tree.size(file)).fold(0, u64::saturating_add);
    let fetched = recording.fetches.iter().map(|fetch| fetch.bytes).fold(0, u64::saturating_add);
    let count = |count: usize, noun| counted(count as u64, noun);
    let mut facts = vec![
        ("Source", shown(&header.source)),
        ("From", origin),
        ("Length", format_duration(Duration::from_micros(recording.length))),
        ("Names", format_count(recording.tree.count() as u64)),
        (
            "Opens",
            format!(
                "{}, of {} ({}), by {}",
                format_count(opens.len() as u64),
                count(files.len(), "file"),
                format_size(bytes),
                count(threads.len(), "thread")
            ),
        ),
    ];
    facts.retain(|(_, fact)| !fact.is_empty());
    if !recording.imported {
        facts.push((
            "Fetched",
            format!("{} ({})", count(recording.fetches.len(), "read"), format_size(fetched)),
        ));
    }
    table::write_facts(out, &facts)?;
    let mut rows =
        vec![["epoch", "start", "time", "opens", "hits", "late", "waited"].map(String::from).to_vec()];
    for (epoch, number) in epochs::find(recording).into_iter().zip(1u32..) {
        let opens = &opens[epoch];
        let share = |served| {
            table::percent(
                opens.iter().filter(|open| open.served == served).count() as f64 / opens.len() as f64,
            )
        };
        let time = |micros| format_duration(Duration::from_micros(micros));
        rows.push(vec![
            number.to_string(),
            time(opens[0].at),
            time(opens[opens.len() - 1].done().saturating_sub(opens[0].at)),
            format_count(opens.len() as u64),
            share(Served::Hit),
            share(Served::Late),
            time(opens.iter().map(|open| u64::from(open.waited)).sum()),
        ]);
    }
    writeln!(out)?;
    table::write_rows(out, &rows)
}

/// One row for each open, in the form that `trace import` reads.
pub fn write_csv(out: &mut dyn Write, recording: &Recording) -> io::Result<()> {
    let mut csv = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(out);
    // The crate's own conversion would hide a closed pipe.
    let cause = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        _ => io::ErrorKind::InvalidData.into(),
    };
    let skip = usize::from(!recording.timed);
    csv.write_record(&["time", "thread", "path", "bytes", "served", "waited"][skip..]).map_err(cause)?;
    let seconds = |micros: u64| format!("{}.{:06}", micros / 1_000_000, micros % 1_000_000);
    for open in &recording.opens {
        let row = [
            seconds(open.at),
            open.reader.thread.to_string(),
            // So begun, no name is a formula, a number or a date to a spreadsheet.
            format!("./{}", path(&recording.tree, open.file)),
            recording.tree.size(open.file).map(|bytes| bytes.to_string()).unwrap_or_default(),
            served_name(open.served).into(),
            seconds(open.waited.into()),
        ];
        csv.write_record(&row[skip..]).map_err(cause)?;
    }
    csv.flush()
}

/// Streams, so it also shows a damaged trace up to the damage.
pub fn write_json_lines(out: &mut dyn Write, reader: &mut Reader<impl Read>) -> io::Result<()> {
    let header = reader.header();
    let first = json!({
        "record": "header",
        "source": shown(&header.source),
        "started_unix_ns": header.started_unix_ns,
        "cache_bytes": header.cache_bytes,
        "memory_bytes": header.memory_bytes,
        "metadata_ttl_seconds": header.metadata_ttl.map(|ttl| ttl.as_secs_f64()),
        "ttl_covers_all_files": header.ttl_covers_all_files,
    });
    writeln!(out, "{first}")?;
    let mut tree = Tree::default();
    for record in reader {
        let (at, record) = record.map_err(io::Error::other)?;
        writeln!(out, "{}", record_as_json(&mut tree, at, &record))?;
    }
    Ok(())
}

fn record_as_json(tree: &mut Tree, at: Time, record: &Record) -> Value {
    let mut value = match record {
        Record::Event(event @ Event::Named { .. }) => {
            tree.apply(event);
            event_as_json(tree, event)
        }
        Record::Event(event) => {
            let value = event_as_json(tree, event);
            tree.apply(event);
            value
        }
        &Record::Fetched { file, bytes, took, demand } => {
            json!({"record": "fetched", "path": path(tree, file), "bytes": bytes, "seconds": took.as_secs_f64(), "demand": demand})
        }
        &Record::Restored { file, bytes, pinned } => {
            json!({"record": "restored", "path": path(tree, file), "bytes": bytes, "pinned": pinned})
        }
        Record::FetchedRange { extent, took } => {
            json!({"record": "fetched range", "range": extent_as_json(tree, extent), "seconds": took.as_secs_f64()})
        }
        Record::RestoredRanges { file, ranges } => {
            let ranges = ranges.iter().map(|range| extent_as_json(tree, &Extent::new(*file, range.clone())));
            json!({"record": "restored ranges", "ranges": ranges.collect::<Vec<_>>()})
        }
        Record::Learned(learned) => json!({"record": "learned", "bytes": learned.value.len()}),
        Record::Missing { thread } => json!({"record": "missing", "thread": thread}),
        Record::Skipped { file, skips } => {
            json!({"record": "skipped", "path": path(tree, *file), "skips": skips})
        }
        Record::Dropped(count) => json!({"record": "dropped", "count": count}),
        Record::Imported { timed } => json!({"record": "imported", "timed": timed}),
    };
    value["time"] = at.as_secs_f64().into();
    value
}

fn event_as_json(tree: &Tree, event: &Event) -> Value {
    let path = |id: &FileId| path(tree, *id);
    match event {
        Event::Named { id, .. } => json!({"record": "named", "path": path(id)}),
        Event::Listing { dir, entries } => {
            let names: Vec<String> = entries.iter().map(|entry| printable(&entry.name)).collect();
            json!({"record": "listing", "path": path(dir), "names": names})
        }
        Event::Removed { id } => json!({"record": "removed", "path": path(id)}),
        Event::Size { file, bytes } => json!({"record": "size", "path": path(file), "bytes": bytes}),
        Event::Listed { dir, reader } => {
            json!({"record": "listed", "path": path(dir), "thread": reader.thread})
        }
        Event::Open { file, reader, served, waited } => json!({
            "record": "open", "path": path(file), "thread": reader.thread, "user": reader.user.0,
            "served": served_name(*served), "waited_seconds": waited.as_secs_f64(),
        }),
        Event::Close { file, reader, waited, bytes_read } => json!({
            "record": "close", "path": path(file), "thread": reader.thread,
            "waited_seconds": waited.as_secs_f64(), "bytes_read": bytes_read,
        }),
        Event::Manifest { file, content: Ok(manifest) } => {
            let columns = manifest.columns.iter().map(|column| {
                json!({"label": printable(column.label.as_bytes()), "cells": column.rows().map(printable).collect::<Vec<_>>()})
            });
            json!({"record": "manifest", "path": path(file), "columns": columns.collect::<Vec<_>>()})
        }
        Event::Manifest { file, content: Err(why) } => {
            json!({"record": "manifest", "path": path(file), "passed_over": printable(why.0.as_bytes())})
        }
        Event::Missed { extent, reader, waited } => json!({
            "record": "missed", "range": extent_as_json(tree, extent), "thread": reader.thread,
            "waited_seconds": waited.as_secs_f64(),
        }),
        Event::Forecast { forecast, .. } => {
            let reads = forecast.reads.iter().map(|read| {
                json!({"sample": read.sample, "range": extent_as_json(tree, &read.extent), "urgent": read.is_urgent})
            });
            json!({
                "record": "forecast", "order": forecast.id, "spread": forecast.spread, "length": forecast.length,
                "done": forecast.done, "resumed": forecast.is_resumed, "end": forecast.end.map(|end| end.code()),
                "reads": reads.collect::<Vec<_>>(),
            })
        }
        Event::Hint { hint, .. } => match hint {
            Hint::Ranges(ranges) => {
                let ranges = ranges.iter().map(|range| extent_as_json(tree, range));
                json!({"record": "hint", "ranges": ranges.collect::<Vec<_>>()})
            }
            Hint::Seed(seed) => json!({"record": "hint", "seed": seed}),
            Hint::List(files) => {
                json!({"record": "hint", "list": files.iter().map(path).collect::<Vec<_>>()})
            }
            Hint::Order(files) => {
                json!({"record": "hint", "order": files.iter().map(path).collect::<Vec<_>>()})
            }
            Hint::Indices { len, indices } => json!({"record": "hint", "len": len, "indices": indices}),
        },
    }
}
