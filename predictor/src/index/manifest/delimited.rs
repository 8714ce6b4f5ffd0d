//! Tables with a delimiter, and plain lists with or without labels.

use std::io::{self, BufReader, Read};

use foreread_text::{Dialect, Layout, Line, LineError, Lines, leading_name, unquote};

use super::table::{MAX_FIELDS, Table};
use super::{Budget, Column, refusal};
use crate::index::names::is_sample_name;

/// The key of the name that spans several of a row's cells.
const SPANNING_NAME: &[u8] = b"line";

pub fn read(head: &[u8], is_table: bool, content: impl Read, budget: &Budget) -> io::Result<Vec<Column>> {
    let layout = Layout::sniff(head, is_table, is_sample_name);
    let (mut table, names_may_span) = match layout {
        Layout::List => (Table::overlapping(), false),
        Layout::Table(dialect) => (Table::default(), has_delimiter_in_names(head, dialect, is_table)),
    };
    let failure = |error| match error {
        LineError::Io(error) => error,
        other => refusal(other.to_string()),
    };
    // The budget bounds a row.
    let mut rows = layout.rows(BufReader::new(content), is_sample_name);
    while !table.is_useless() && rows.advance().map_err(failure)? {
        if names_may_span && let Some(line) = rows.line() {
            table.set(SPANNING_NAME, leading_name(unquote(line), is_sample_name), budget);
        }
        for (at, cell) in rows.cells().take(MAX_FIELDS).enumerate() {
            table.set(&[at as u8], cell, budget);
        }
        table.end_row(budget);
    }
    Ok(table.finish("row order").into_iter().map(|field| field.column).collect())
}

/// Whether a line such as `Group 3, take 5.jpg` may be one name. In a file that calls itself a table, it takes
/// the space after the comma to suggest that, or every `0,a.jpg` would be kept twice.
fn has_delimiter_in_names(head: &[u8], dialect: Dialect, is_table: bool) -> bool {
    let spans = |line: Line| {
        let name = leading_name(line.text.trim_ascii(), is_sample_name);
        let is_delimiter = |pair: &[u8]| pair[0] == dialect.delimiter && (!is_table || pair[1] == b' ');
        is_sample_name(name) && !name.contains(&b'"') && name.windows(2).any(is_delimiter)
    };
    b",;".contains(&dialect.delimiter) && Lines::of(head).any(spans)
}
