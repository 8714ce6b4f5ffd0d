//! A table of opens, with a header. Only the path column is needed.

use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use csv_core::{ReadFieldResult, ReaderBuilder};
use foreread_proto::units::parse_size;
use hashbrown::HashMap;

use super::builder::{Access, Builder};
use super::lines::{Line, Lines, MAX_LINE_BYTES, trim};
use super::quoted;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// Headers, in lower case and without spaces or signs, the clearest first.
const PATH: &[&str] = &["path", "filepath", "file", "filename", "name"];
const TIME: &[&str] = &["time", "timestamp", "ts", "start", "starttime", "seconds"];
const THREAD: &[&str] = &["thread", "tid", "threadid", "pid", "worker", "workerid"];
const BYTES: &[&str] = &["bytes", "size", "filesize", "sizebytes"];
const WAITED: &[&str] = &["waited", "wait", "duration", "latency"];
/// What may follow the name of a time column, with its length in seconds.
const UNITS: [(&str, f64); 7] =
    [("", 1.0), ("s", 1.0), ("sec", 1.0), ("seconds", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)];

/// Splits lines into cells. A quoted cell may go on over several lines.
struct Splitter {
    reader: csv_core::Reader,
    cells: Vec<Vec<u8>>,
    cell: Vec<u8>,
}

impl Splitter {
    fn new(delimiter: u8) -> Splitter {
        Splitter {
            reader: ReaderBuilder::new().delimiter(delimiter).build(),
            cells: Vec::new(),
            cell: Vec::new(),
        }
    }

    /// The row that ends on this line, if one does.
    fn feed(&mut self, line: &[u8]) -> Option<Vec<Vec<u8>>> {
        let mut part = [0; 256];
        for mut input in [line, b"\n"] {
            while !input.is_empty() {
                let (result, read, written) = self.reader.read_field(input, &mut part);
                input = &input[read..];
                self.cell.extend_from_slice(&part[..written]);
                if let ReadFieldResult::Field { record_end } = result {
                    self.cells.push(match trim(&self.cell) {
                        // A quote after a space does not quote, for the CSV reader.
                        [b'"', inner @ .., b'"'] if self.cell[0] == b' ' => inner.to_vec(),
                        cell => cell.to_vec(),
                    });
                    self.cell.clear();
                    if record_end {
                        return Some(std::mem::take(&mut self.cells));
                    }
                }
            }
        }
        None
    }
}

struct Columns {
    delimiter: u8,
    header: Vec<Vec<u8>>,
    path: usize,
    thread: Option<usize>,
    bytes: Option<usize>,
    /// Each with its unit.
    time: Option<(usize, f64)>,
    waited: Option<(usize, f64)>,
}

fn plain(cell: &[u8]) -> String {
    String::from_utf8_lossy(cell)
        .replace('µ', "u")
        .chars()
        .filter(|c| c.is_alphanumeric())
        .collect::<String>()
        .to_lowercase()
}

pub fn is_path_header(cell: &[u8]) -> bool {
    PATH.contains(&plain(cell).as_str())
}

impl Columns {
    fn in_header(line: &Line, delimiter: u8) -> Option<Columns> {
        let header = Splitter::new(delimiter).feed(&line.text)?;
        let names: Vec<String> = header.iter().map(|cell| plain(cell)).collect();
        let find = |wanted: &str| names.iter().position(|name| name == wanted);
        let any = |wanted: &[&str]| wanted.iter().find_map(|name| find(name));
        let timed = |wanted: &[&str]| {
            let with_unit = |name| {
                UNITS.iter().find_map(|(unit, length)| Some((find(&format!("{name}{unit}"))?, *length)))
            };
            wanted.iter().find_map(with_unit)
        };
        let (thread, bytes, time, waited) = (any(THREAD), any(BYTES), timed(TIME), timed(WAITED));
        Some(Columns { delimiter, path: any(PATH)?, header, thread, bytes, time, waited })
    }

    /// The header's line, and its columns. Of several, it is the one that names the most: a title may say "File".
    fn find(head: &[Line]) -> Option<(u64, Columns)> {
        let headers = head.iter().flat_map(|line| {
            DELIMITERS
                .into_iter()
                .filter_map(|delimiter| Some((line.number, Columns::in_header(line, delimiter)?)))
        });
        headers.rev().max_by_key(|(_, columns)| {
            let Columns { thread, bytes, time, waited, .. } = columns;
            [thread.is_some(), bytes.is_some(), time.is_some(), waited.is_some()]
                .iter()
                .filter(|&&has| has)
                .count()
        })
    }
}

/// Whether there is a header, or nearly every line has the same delimiter within it.
pub fn is_one(head: &[Line]) -> bool {
    let divides = |delimiter: u8| {
        let is_divided = |line: &&Line| {
            line.text.split(|&byte| byte == delimiter).filter(|cell| !trim(cell).is_empty()).count() > 1
        };
        head.iter().filter(is_divided).count() * 4 > head.len() * 3
    };
    Columns::find(head).is_some_and(|(_, columns)| columns.header.len() > 1)
        || DELIMITERS.into_iter().any(divides)
}

pub fn read(head: &[Line], lines: &mut Lines, builder: &mut Builder) -> anyhow::Result<()> {
    let Some((header_line, columns)) = Columns::find(head) else {
        bail!(
            "line {}: no header names a path column; add one such as time,thread,path,bytes, \
             or pass --format list if each line is just a path",
            head.first().map_or(1, |line| line.number)
        );
    };
    let mut splitter = Splitter::new(columns.delimiter);
    let mut threads = HashMap::new();
    // Where a row that is not yet complete began, and its length so far.
    let mut open_row: Option<(u64, usize)> = None;
    while let Some(line) = lines.next()? {
        if line.number <= header_line || (open_row.is_none() && line.text.starts_with(b"# ")) {
            continue;
        }
        let (number, length) = open_row.take().unwrap_or((line.number, 0));
        match splitter.feed(&line.text) {
            Some(row) if row == columns.header || row.iter().all(Vec::is_empty) => {}
            Some(row) => {
                add_row(&row, &columns, &mut threads, builder).with_context(|| format!("line {number}"))?
            }
            None => open_row = Some((number, length + line.text.len())),
        }
        if open_row.is_some_and(|(_, length)| length > MAX_LINE_BYTES) {
            break;
        }
    }
    open_row.map_or(Ok(()), |(number, _)| bail!("line {number}: a quote is never closed"))
}

fn add_row(
    row: &[Vec<u8>],
    columns: &Columns,
    threads: &mut HashMap<Vec<u8>, u32>,
    builder: &mut Builder,
) -> anyhow::Result<()> {
    ensure!(
        row.iter().skip(columns.header.len()).all(Vec::is_empty),
        "it has {} cells, and the header {}; put quotes round a cell that holds the delimiter",
        row.len(),
        columns.header.len()
    );
    let cell = |column: usize| row.get(column).map(|cell| &cell[..]).filter(|cell| !cell.is_empty());
    let needed = |column: usize| {
        cell(column).with_context(|| format!("its {} cell is empty", quoted(&columns.header[column])))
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
    builder.add_listed_open(path, access)
}

/// A number in `unit`, with a decimal point or comma, or else a date and time.
fn seconds(cell: &[u8], unit: f64) -> Option<Duration> {
    let text = str::from_utf8(cell).ok()?;
    let Ok(number) = text.replace(',', ".").parse::<f64>() else {
        let time = humantime::parse_rfc3339_weak(&text.replace(',', ".")).ok()?;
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
