//! Tables with a delimiter, and plain lists with or without labels.

use std::io::{self, BufReader, Read};

use foreread_text::{Dialect, Line, LineError, Lines, Row, Splitter, leading_name, line_readings, unquote};

use super::table::{MAX_FIELDS, Table};
use super::{Budget, Column, refusal};
use crate::index::names::is_sample_name;

/// The key of the name that spans several of a row's cells.
const SPANNING_NAME: &[u8] = b"line";

pub fn read(head: &[u8], is_table: bool, content: impl Read, budget: &Budget) -> io::Result<Vec<Column>> {
    // The budget bounds a line.
    let mut lines = Lines::new(BufReader::new(content), usize::MAX);
    let table = match dialect(head, is_table) {
        Some(dialect) => {
            read_table(&mut lines, dialect, has_delimiter_in_names(head, dialect, is_table), budget)
        }
        None => read_list(&mut lines, budget),
    };
    let table = table.map_err(|error| match error {
        LineError::Io(error) => error,
        other => refusal(other.to_string()),
    })?;
    Ok(table.finish("row order").into_iter().map(|field| field.column).collect())
}

fn head_lines(head: &[u8]) -> impl Iterator<Item = Line> {
    let mut lines = Lines::new(head, usize::MAX);
    std::iter::from_fn(move || lines.next_line().ok()?.cloned())
}

/// `None` for a plain list.
fn dialect(head: &[u8], is_table: bool) -> Option<Dialect> {
    // As in `a.jpg 1,2,3,4`, where the commas are the label's.
    let is_labelled = |line: &Line| {
        let line = line.text.trim_ascii();
        let first = line.split(|&byte| byte == b' ').next().unwrap_or_default();
        let is_plain = !first.iter().any(|byte| b",;|\t\"".contains(byte));
        is_plain && first.len() < line.len() && is_sample_name(first)
    };
    if head_lines(head).filter(is_labelled).count() * 2 > head_lines(head).count() {
        return None;
    }
    Dialect::sniff(head, |row| row.cells().any(is_sample_name).into()).or(is_table.then_some(Dialect::COMMAS))
}

/// Whether a line such as `Group 3, take 5.jpg` may be one name. In a file that calls itself a table, it takes
/// the space after the comma to suggest that, or every `0,a.jpg` would be kept twice.
fn has_delimiter_in_names(head: &[u8], dialect: Dialect, is_table: bool) -> bool {
    let spans = |line: Line| {
        let name = leading_name(line.text.trim_ascii(), is_sample_name);
        let is_delimiter = |pair: &[u8]| pair[0] == dialect.delimiter && (!is_table || pair[1] == b' ');
        is_sample_name(name) && !name.contains(&b'"') && name.windows(2).any(is_delimiter)
    };
    b",;".contains(&dialect.delimiter) && head_lines(head).any(spans)
}

/// Each reading of a line is a column, and the opens tell which is right.
fn read_list(lines: &mut Lines<impl io::BufRead>, budget: &Budget) -> Result<Table, LineError> {
    let mut table = Table::overlapping();
    while !table.is_useless()
        && let Some(line) = lines.next_line()?
    {
        for (at, cell) in line_readings(&line.text, is_sample_name).enumerate() {
            table.set(&[at as u8], cell, budget);
        }
        table.end_row(budget);
    }
    Ok(table)
}

fn read_table(
    lines: &mut Lines<impl io::BufRead>,
    dialect: Dialect,
    names_may_span: bool,
    budget: &Budget,
) -> Result<Table, LineError> {
    let add = |table: &mut Table, row: &Row| {
        for (at, cell) in row.cells().take(MAX_FIELDS).enumerate() {
            table.set(&[at as u8], unquote(cell), budget);
        }
        table.end_row(budget);
    };
    let (mut table, mut splitter) = (Table::default(), Splitter::new(dialect));
    while !table.is_useless()
        && let Some(line) = lines.next_line()?
    {
        if names_may_span {
            table.set(SPANNING_NAME, leading_name(unquote(&line.text), is_sample_name), budget);
        }
        if let Some(row) = splitter.feed(line.number, &line.text) {
            add(&mut table, row);
        }
    }
    if let Some(row) = splitter.finish() {
        add(&mut table, row);
    }
    Ok(table)
}
