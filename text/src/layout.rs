//! Which parts of a text's rows could be a file's name. The manifests of jobs and the lists of `warm` are both cut
//! into columns here. Only the evidence for the right column differs: a job's opens, or lookups.

use std::io::BufRead;

use crate::cells::line_readings;
use crate::{Dialect, Line, LineError, Lines, Splitter, unquote};

/// The layout is told from this much of a text.
pub const HEAD_BYTES: usize = 64 << 10;
/// A reader holds one row whole. A quote that is never closed would otherwise take in the whole file.
pub const MAX_ROW_BYTES: usize = 16 << 20;

/// Whether a text looks like a file's name.
pub type IsName = fn(&[u8]) -> bool;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// A name to a line, with or without labels. Its columns are the parts of a line that may be the name.
    List,
    Table(Dialect),
}

impl Layout {
    /// `is_table` says that the file's name promises a table, which may then have a single column.
    pub fn sniff(head: &[u8], is_table: bool, is_name: IsName) -> Layout {
        // As in `a.jpg 1,2,3,4`, where the commas are the label's.
        let is_labelled = |line: &Line| {
            let line = line.text.trim_ascii();
            let first = line.split(|&byte| byte == b' ').next().unwrap_or_default();
            let is_plain = !first.iter().any(|byte| b",;|\t\"".contains(byte));
            is_plain && first.len() < line.len() && is_name(first)
        };
        if Lines::of(head).filter(is_labelled).count() * 2 > Lines::of(head).count() {
            return Layout::List;
        }
        let dialect = Dialect::sniff(head, |row| row.cells().any(is_name).into());
        dialect.or(is_table.then_some(Dialect::COMMAS)).map_or(Layout::List, Layout::Table)
    }

    pub fn rows<R: BufRead>(self, input: R, is_name: IsName) -> Rows<R> {
        let splitter = match self {
            Layout::List => None,
            Layout::Table(dialect) => Some(Splitter::new(dialect)),
        };
        Rows { lines: Lines::new(input, usize::MAX), splitter, is_name }
    }
}

/// Reads one row at a time. Its input must bound the length of a row.
pub struct Rows<R> {
    lines: Lines<R>,
    splitter: Option<Splitter>,
    is_name: IsName,
}

impl<R: BufRead> Rows<R> {
    /// Moves to the next row. False at the end.
    pub fn advance(&mut self) -> Result<bool, LineError> {
        let Some(splitter) = &mut self.splitter else { return Ok(self.lines.next_line()?.is_some()) };
        while let Some(line) = self.lines.next_line()? {
            if splitter.feed(line.number, &line.text).is_some() {
                return Ok(true);
            }
        }
        Ok(splitter.finish().is_some())
    }

    /// The number of the line on which the row starts.
    pub fn line_number(&self) -> u64 {
        self.splitter.as_ref().map_or(self.lines.current().number, |splitter| splitter.row().line)
    }

    /// The row as it was written, if it takes just one line.
    pub fn line(&self) -> Option<&[u8]> {
        let line = self.lines.current();
        (line.number == self.line_number()).then_some(&line.text)
    }

    /// Without the spaces and quotes around them.
    pub fn cells(&self) -> impl Iterator<Item = &[u8]> {
        let of_table = self.splitter.as_ref().map(|splitter| splitter.row().cells().map(unquote));
        let of_list = of_table.is_none().then(|| line_readings(&self.lines.current().text, self.is_name));
        of_table.into_iter().flatten().chain(of_list.into_iter().flatten())
    }
}
