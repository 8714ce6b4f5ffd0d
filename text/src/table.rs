//! Lines as rows of cells: which delimiter a table has, and how to split at it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use csv_core::{ReadFieldResult, ReaderBuilder};

use crate::{Lines, trim};

/// As many columns as a spreadsheet has. Further cells are dropped, or each empty one would cost memory.
const MAX_CELLS: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub delimiter: u8,
    /// Whether double quotes protect the delimiters and line breaks between them.
    pub quoting: bool,
}

/// Of those that fit equally well, the first wins. Commas come last, since captions and decimals hold them.
/// Speech corpora part fields with bars or tabs, and leave their transcripts' quotes unescaped.
const DIALECTS: [Dialect; 6] = [
    Dialect { delimiter: b'\t', quoting: true },
    Dialect { delimiter: b'\t', quoting: false },
    Dialect { delimiter: b'|', quoting: false },
    Dialect { delimiter: b'|', quoting: true },
    Dialect { delimiter: b';', quoting: true },
    Dialect::COMMAS,
];

impl Dialect {
    pub const COMMAS: Dialect = Dialect { delimiter: b',', quoting: true };

    /// The dialect of the table that starts with `head`, or `None` if none splits the usual row. `score` says
    /// how much of what the caller looks for is in a row. Between equal scores, the evenest rows win.
    pub fn sniff(head: &[u8], score: impl Fn(&Row) -> usize) -> Option<Dialect> {
        let fit = |dialect: Dialect| {
            let mut widths: BTreeMap<usize, usize> = BTreeMap::new();
            let mut total = 0;
            for row in dialect.rows(head) {
                *widths.entry(row.width()).or_default() += 1;
                total += score(&row);
            }
            let (&width, &rows) = widths.iter().max_by_key(|&(_, rows)| rows)?;
            let odd_rows = widths.values().sum::<usize>() - rows;
            (width > 1).then_some(((total, Reverse(odd_rows), rows), dialect))
        };
        DIALECTS.into_iter().rev().filter_map(fit).max_by_key(|&(fit, _)| fit).map(|(_, dialect)| dialect)
    }

    /// The rows of a text that is in memory.
    pub fn rows(self, text: &[u8]) -> impl Iterator<Item = Row> {
        let (mut lines, mut splitter) = (Lines::new(text, usize::MAX), Splitter::new(self));
        std::iter::from_fn(move || {
            while let Ok(Some(line)) = lines.next_line() {
                if let Some(row) = splitter.feed(line.number, &line.text) {
                    return Some(row.clone());
                }
            }
            splitter.finish().cloned()
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Row {
    /// The number of the line on which it starts.
    pub line: u64,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Row {
    pub fn width(&self) -> usize {
        self.ends.len()
    }

    /// Without the spaces around it. It is empty past the end of the row.
    pub fn cell(&self, column: usize) -> &[u8] {
        let Some(&end) = self.ends.get(column) else { return &[] };
        let cell = &self.bytes[column.checked_sub(1).map_or(0, |before| self.ends[before])..end];
        match trim(cell) {
            // A quote after a space does not quote, for the CSV reader.
            [b'"', inner @ .., b'"'] if cell[0] == b' ' => inner,
            cell => cell,
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.width()).map(|column| self.cell(column))
    }
}

/// Splits lines into cells. A quoted cell may go on over several lines.
pub struct Splitter {
    reader: csv_core::Reader,
    row: Row,
    is_open: bool,
}

impl Splitter {
    pub fn new(dialect: Dialect) -> Splitter {
        let reader = ReaderBuilder::new().delimiter(dialect.delimiter).quoting(dialect.quoting).build();
        Splitter { reader, row: Row::default(), is_open: false }
    }

    /// Takes a line that is not blank, and returns the row that ends on it, if one does.
    pub fn feed(&mut self, number: u64, line: &[u8]) -> Option<&Row> {
        let row = &mut self.row;
        if !std::mem::replace(&mut self.is_open, true) {
            row.line = number;
            row.bytes.clear();
            row.ends.clear();
        }
        let mut part = [0; 256];
        for mut input in [line, b"\n"] {
            while !input.is_empty() {
                let (result, read, written) = self.reader.read_field(input, &mut part);
                input = &input[read..];
                row.bytes.extend_from_slice(&part[..written]);
                if let ReadFieldResult::Field { record_end } = result {
                    if row.ends.len() < MAX_CELLS {
                        row.ends.push(row.bytes.len());
                    }
                    self.is_open = !record_end;
                }
            }
        }
        (!self.is_open).then_some(row)
    }

    /// The latest row, whether or not it has ended.
    pub(crate) fn row(&self) -> &Row {
        &self.row
    }

    /// The line on which a row with a quote that is still open began, and the row's bytes so far.
    pub fn open_row(&self) -> Option<(u64, usize)> {
        self.is_open.then_some((self.row.line, self.row.bytes.len()))
    }

    /// The last row, if its quote was never closed.
    pub fn finish(&mut self) -> Option<&Row> {
        self.open_row().and_then(|(line, _)| self.feed(line, b"\""))
    }
}
