//! A table of opens, with a header. Only the path column is needed.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use foreread_proto::units::parse_size;
use foreread_text::{Dialect, Line, PATH_HEADERS, Row, Splitter, header_key};
use hashbrown::HashMap;

use super::builder::{Access, Builder};
use super::lines::{Lines, MAX_LINE_BYTES};
use super::quoted;

/// Headers, in lower case and without spaces or signs, the clearest first.
const TIME: &[&str] = &["time", "timestamp", "ts", "start", "starttime", "seconds"];
const THREAD: &[&str] = &["thread", "tid", "threadid", "pid", "worker", "workerid"];
const BYTES: &[&str] = &["bytes", "size", "filesize", "sizebytes"];
const WAITED: &[&str] = &["waited", "wait", "duration", "latency"];
/// What may follow the name of a time column, with its length in seconds.
const UNITS: [(&str, f64); 8] = [
    ("", 1.0),
    ("s", 1.0),
    ("sec", 1.0),
    ("seconds", 1.0),
    ("ms", 1e-3),
    ("us", 1e-6),
    ("ns", 1e-9),
    ("days", DAY),
];
const DAY: f64 = 86_400.0;
/// A spreadsheet counts days from 1900. These are the years 2000 to 2099.
const SERIAL_DATES: Range<f64> = 36_526.0..73_051.0;
/// No job opens files from a NAS this many seconds apart, on average.
const IMPLAUSIBLE_GAP: f64 = 20e-6;

struct Columns {
    header: Row,
    path: usize,
    thread: Option<usize>,
    bytes: Option<usize>,
    /// Each with its unit.
    time: Option<(usize, f64)>,
    waited: Option<(usize, f64)>,
}

impl Columns {
    fn in_header(header: &Row) -> Option<Columns> {
        let names: Vec<String> = header.cells().map(header_key).collect();
        let find = |wanted: &str| names.iter().position(|name| name == wanted);
        let any = |wanted: &[&str]| wanted.iter().find_map(|name| find(name));
        let timed = |wanted: &[&str]| {
            let with_unit = |name| {
                UNITS.iter().find_map(|(unit, length)| Some((find(&format!("{name}{unit}"))?, *length)))
            };
            wanted.iter().find_map(with_unit)
        };
        let (thread, bytes, time, waited) = (any(THREAD), any(BYTES), timed(TIME), timed(WAITED));
        Some(Columns { path: any(PATH_HEADERS)?, header: header.clone(), thread, bytes, time, waited })
    }

    fn count(&self) -> usize {
        let others =
            [self.thread.is_some(), self.bytes.is_some(), self.time.is_some(), self.waited.is_some()];
        1 + others.iter().filter(|&&has| has).count()
    }

    /// The header's line, dialect and columns. Of several, it is the one that names the most: a title may say "File".
    fn find(head: &[Line]) -> Option<(u64, Dialect, Columns)> {
        let as_header = |line: &Line| {
            let named = |row: &Row| Columns::in_header(row).map_or(0, |columns| columns.count());
            let sniffed = Dialect::sniff(&line.text, named).unwrap_or(Dialect::COMMAS);
            let dialect = Dialect { quoting: true, ..sniffed };
            Some((
                line.number,
                dialect,
                Columns::in_header(Splitter::new(dialect).feed(line.number, &line.text)?)?,
            ))
        };
        head.iter().filter_map(as_header).rev().max_by_key(|(.., columns)| columns.count())
    }
}

/// Whether there is a header, or nearly every line has the same delimiter within it.
pub fn is_one(head: &[Line]) -> bool {
    let text = head.iter().map(|line| &line.text[..]).collect::<Vec<_>>().join(&b'\n');
    let is_divided = |row: &Row| row.cells().filter(|cell| !cell.is_empty()).count() > 1;
    let divides = |dialect: Dialect| dialect.rows(&text).filter(is_divided).count() * 4 > head.len() * 3;
    Columns::find(head).is_some_and(|(.., columns)| columns.header.width() > 1)
        || Dialect::sniff(&text, |row| is_divided(row).into()).is_some_and(divides)
}

pub fn read(head: &[Line], lines: &mut Lines, builder: &mut Builder) -> anyhow::Result<()> {
    let Some((header_line, dialect, columns)) = Columns::find(head) else {
        bail!(
            "line {}: no header names a path column; add one such as time,thread,path,bytes, \
             or pass --format list if each line is just a path",
            head.first().map_or(1, |line| line.number)
        );
    };
    let mut splitter = Splitter::new(dialect);
    let (mut threads, mut times) = (HashMap::new(), Times::default());
    while splitter.open_row().is_none_or(|(_, bytes)| bytes <= MAX_LINE_BYTES)
        && let Some(line) = lines.next()?
    {
        if line.number <= header_line || (splitter.open_row().is_none() && line.text.starts_with(b"# ")) {
            continue;
        }
        if let Some(row) = splitter.feed(line.number, &line.text)
            && !row.cells().eq(columns.header.cells())
            && !row.cells().all(<[u8]>::is_empty)
        {
            if row.cell(columns.path).is_empty() && row.cells().any(|cell| header_key(cell) == "total") {
                continue;
            }
            let at = add_row(row, &columns, &mut threads, builder)
                .with_context(|| format!("line {}", row.line))?;
            times.add(row.line, at);
        }
    }
    if let Some((number, _)) = splitter.open_row() {
        bail!("line {number}: a quote is never closed");
    }
    let header = columns.time.map(|(column, _)| header_key(columns.header.cell(column)));
    let has_no_unit = header.is_some_and(|header| header != "seconds" && TIME.contains(&header.as_str()));
    if has_no_unit { times.check_for_serial_dates(builder) } else { Ok(()) }
}

/// The extent of a table's times, in seconds.
#[derive(Default)]
struct Times {
    count: u64,
    first_line: u64,
    least: f64,
    most: f64,
}

impl Times {
    fn add(&mut self, line: u64, at: Option<Duration>) {
        let Some(at) = at.map(|at| at.as_secs_f64()) else { return };
        if self.count == 0 {
            (self.first_line, self.least) = (line, at);
        }
        (self.count, self.least, self.most) = (self.count + 1, self.least.min(at), self.most.max(at));
    }

    /// `46053.5` may be a spreadsheet's date, or seconds since midnight or boot. It is refused where seconds
    /// would make the job absurdly quick, and else gets a warning.
    fn check_for_serial_dates(&self, builder: &mut Builder) -> anyhow::Result<()> {
        if self.count < 2 || !SERIAL_DATES.contains(&self.least) || !SERIAL_DATES.contains(&self.most) {
            return Ok(());
        }
        let message = format!(
            "line {}: times such as {} may be a spreadsheet's dates, which count days; \
             name the column time_days if they are, or time_s if they are seconds",
            self.first_line, self.least
        );
        ensure!(self.most - self.least >= (self.count as f64 * IMPLAUSIBLE_GAP).max(1.0), message);
        builder.warn(format!("{message}. They are taken as seconds"));
        Ok(())
    }
}

/// Returns the row's time.
fn add_row(
    row: &Row,
    columns: &Columns,
    threads: &mut HashMap<Vec<u8>, u32>,
    builder: &mut Builder,
) -> anyhow::Result<Option<Duration>> {
    ensure!(
        row.cells().skip(columns.header.width()).all(<[u8]>::is_empty),
        "it has {} cells, and the header {}; put quotes round a cell that holds the delimiter",
        row.width(),
        columns.header.width()
    );
    let cell = |column: usize| Some(row.cell(column)).filter(|cell| !cell.is_empty());
    let needed = |column: usize| {
        cell(column).with_context(|| format!("its {} cell is empty", quoted(columns.header.cell(column))))
    };
    let time = |cell: &[u8], unit: f64| {
        seconds(cell, unit).with_context(|| {
            format!("{} is not a time; write seconds, like 12.5, or 2026-01-31 08:00:00.5", quoted(cell))
        })
    };
    let size = |cell| {
        bytes(cell).with_context(|| format!("{} is not a size; write it like 110000 or 110kB", quoted(cell)))
    };
    let path = needed(columns.path)?;
    let thread = columns.thread.map(needed).transpose()?.map_or(0, |name| {
        // Above any pid, so that a name such as "w0" never meets a number.
        let fresh = (1 << 30) + threads.len() as u32;
        let number = whole_number(name).and_then(|number| u32::try_from(number).ok());
        number.unwrap_or_else(|| *threads.entry_ref(name).or_insert(fresh))
    });
    let access = Access {
        thread,
        at: columns.time.map(|(column, unit)| time(needed(column)?, unit)).transpose()?,
        waited: columns
            .waited
            .and_then(|(column, unit)| Some(time(cell(column)?, unit)))
            .transpose()?
            .unwrap_or_default(),
        bytes: columns.bytes.and_then(cell).map(size).transpose()?,
    };
    builder.add_listed_open(path, access).map(|()| access.at)
}

/// A number in `unit`, with a decimal point or comma, or else a date and time.
fn seconds(cell: &[u8], unit: f64) -> Option<Duration> {
    let text = str::from_utf8(cell).ok()?;
    let Ok(number) = text.replace(',', ".").parse::<f64>() else {
        let time = humantime::parse_rfc3339_weak(&text.replace(',', ".").replace('/', "-")).ok()?;
        return time.duration_since(SystemTime::UNIX_EPOCH).ok();
    };
    (number >= 0.0 && number.is_finite()).then(|| Duration::from_micros((number * unit * 1e6).round() as u64))
}

/// `110000`, `110,000`, `110.000`, `110 000` or `110000.0`.
fn whole_number(cell: &[u8]) -> Option<u64> {
    let text = str::from_utf8(cell).ok()?;
    let text = [".0", ".00", ",0", ",00"].iter().find_map(|zero| text.strip_suffix(zero)).unwrap_or(text);
    let groups: Vec<&str> = text.split([',', '.', ' ', '\'', '’', '\u{a0}', '\u{202f}']).collect();
    groups[1..].iter().all(|group| group.len() == 3).then(|| groups.concat().parse().ok())?
}

fn bytes(cell: &[u8]) -> Option<u64> {
    let with_unit =
        || parse_size(str::from_utf8(cell).ok()?).ok().filter(|_| cell.iter().any(u8::is_ascii_alphabetic));
    whole_number(cell).or_else(with_unit)
}
