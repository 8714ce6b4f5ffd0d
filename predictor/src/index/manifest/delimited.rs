//! Tables with a delimiter, and plain lists with or without labels.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Read};

use csv::{ByteRecord, ReaderBuilder};

use super::table::{MAX_FIELDS, Table};
use super::{Budget, Column};
use crate::index::names::is_sample_name;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Dialect {
    delimiter: u8,
    quoting: bool,
}

/// Each line is one field, but for a stray NUL.
const LINES: Dialect = Dialect { delimiter: 0, quoting: false };
const COMMAS: Dialect = Dialect { delimiter: b',', quoting: true };
/// Of those that fit equally well, the first wins. Commas come last, since captions and decimals hold them.
/// Speech corpora part fields with bars or tabs, and leave their transcripts' quotes unescaped.
const DIALECTS: [Dialect; 6] = [
    Dialect { delimiter: b'\t', quoting: true },
    Dialect { delimiter: b'\t', quoting: false },
    Dialect { delimiter: b'|', quoting: false },
    Dialect { delimiter: b'|', quoting: true },
    Dialect { delimiter: b';', quoting: true },
    COMMAS,
];

impl Dialect {
    fn reader<R: Read>(self, content: R) -> csv::Reader<R> {
        let mut builder = ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(self.delimiter).quoting(self.quoting);
        builder.from_reader(content)
    }

    fn records(self, head: &[u8]) -> impl Iterator<Item = ByteRecord> {
        self.reader(head).into_byte_records().map_while(Result::ok)
    }

    /// Rows with a field that is just a sample's name, then rows of an odd width, then the other rows.
    fn fit(self, head: &[u8]) -> Option<(usize, Reverse<usize>, usize)> {
        let mut widths: BTreeMap<usize, usize> = BTreeMap::new();
        let mut named = 0;
        for record in self.records(head) {
            *widths.entry(record.len()).or_default() += 1;
            named += usize::from(record.iter().any(|field| is_sample_name(field.trim_ascii())));
        }
        let (&width, &rows) = widths.iter().max_by_key(|&(_, rows)| rows)?;
        (width > 1).then(|| (named, Reverse(widths.values().sum::<usize>() - rows), rows))
    }
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

fn sniff(head: &[u8], is_table: bool) -> Dialect {
    let (mut lines, mut labelled) = (0, 0);
    for record in LINES.records(head) {
        let line = record.as_slice().trim_ascii();
        let first = line.split(|&byte| byte == b' ').next().unwrap_or_default();
        let is_plain = !first.iter().any(|byte| b",;|\t\"".contains(byte));
        lines += 1;
        labelled += usize::from(is_plain && first.len() < line.len() && is_sample_name(first));
    }
    if labelled * 2 > lines {
        return LINES;
    }
    let fits = DIALECTS.into_iter().rev().filter_map(|dialect| Some((dialect.fit(head)?, dialect)));
    let best = fits.max_by_key(|&(fit, _)| fit).map(|(_, dialect)| dialect);
    best.unwrap_or(if is_table { COMMAS } else { LINES })
}

/// A line may be a name with spaces in it, or a name with labels before or after it. Each reading is a
/// column, and the opens tell which is right.
fn readings(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let line = line.trim_ascii();
    let word_ends = (1..line.len()).filter(|&at| line[at].is_ascii_whitespace());
    let name = word_ends.map(|end| &line[..end]).find(|start| is_sample_name(start)).unwrap_or(line);
    let after_label = name.iter().position(u8::is_ascii_whitespace).map_or(name, |at| &name[at..]);
    [name, after_label].into_iter().chain(words(line).take(3)).map(unquote)
}

fn unquote(cell: &[u8]) -> &[u8] {
    match cell.trim_ascii() {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner,
        cell => cell,
    }
}

pub fn read(head: &[u8], is_table: bool, content: impl Read, budget: &Budget) -> io::Result<Vec<Column>> {
    let dialect = sniff(head, is_table);
    let mut table = if dialect == LINES { Table::overlapping() } else { Table::default() };
    let mut reader = dialect.reader(content);
    let mut record = ByteRecord::new();
    while !table.is_useless() && reader.read_byte_record(&mut record).map_err(cause)? {
        let set = |(at, cell): (usize, &[u8])| table.set(&[at as u8], cell, budget);
        if dialect == LINES {
            readings(record.as_slice()).enumerate().for_each(set);
        } else {
            record.iter().take(MAX_FIELDS).map(unquote).enumerate().for_each(set);
        }
        table.end_row(budget);
    }
    Ok(table.finish("row order").into_iter().map(|field| field.column).collect())
}

fn cause(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        _ => super::refusal("it is not a table".into()),
    }
}
