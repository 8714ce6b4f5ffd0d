//! The ways to take items from a list's text. Which one is right shows only when the items are looked up.

use foreread_predictor::index::{Column, Manifest, PassedOver};
use foreread_text::{
    Dialect, HEAD_BYTES, Layout, Lines, has_extension, is_comment, parquet, unquote, without_fragment,
};

/// Each column that is tried costs lookups.
const MAX_COLUMNS: usize = 32;

#[derive(Clone)]
pub struct Item {
    /// Of its line or row, counted from 1.
    pub number: u64,
    pub text: Vec<u8>,
}

pub enum Reading {
    /// Each whole line, without the spaces or quotes around it.
    Lines,
    /// Names that NUL bytes part, as from `find -print0`, taken literally.
    Literal,
    /// Each line without its last word, for paths that have spaces and no extension.
    BeforeLabel,
    /// A column of a table, or a part of each line, such as the path in `path label`.
    Cell(Layout, usize),
    /// A column of a JSON or Parquet file.
    Column(Column),
    /// Items that the list's own parser has taken from it.
    Taken(Vec<Item>),
}

impl Reading {
    /// The reading of a list that holds nothing but its items.
    pub fn plain(text: &[u8]) -> Reading {
        if text.contains(&0) { Reading::Literal } else { Reading::Lines }
    }

    /// The other readings, the likeliest first, or why a file that starts as JSON or Parquet has none.
    /// `opening` is the text past its first comments.
    pub fn others(text: &[u8], opening: &[u8]) -> Result<Vec<Reading>, PassedOver> {
        if is_structured(text) {
            let manifest = Manifest::parse(b"list.manifest", text.len() as u64, text)?;
            return Ok(manifest.columns.into_iter().map(Reading::Column).collect());
        }
        let head = &opening[..opening.len().min(HEAD_BYTES)];
        let layouts = match Layout::sniff(head, false, has_extension) {
            // A table of one column has no delimiter, but may have quotes.
            Layout::List => [Layout::List, Layout::Table(Dialect::COMMAS)],
            table => [table, Layout::List],
        };
        let columns = |layout| (0..width(layout, head)).map(move |column| Reading::Cell(layout, column));
        let mut readings: Vec<Reading> = layouts.into_iter().flat_map(columns).collect();
        readings.push(Reading::BeforeLabel);
        Ok(readings)
    }

    /// What [`Item::number`] counts.
    pub fn unit(&self) -> &'static str {
        if matches!(self, Reading::Column(_)) { "row" } else { "line" }
    }

    pub fn items<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Item> {
        let numbered = |(number, text): (u64, &[u8])| Item { number, text: text.into() };
        let items: Box<dyn Iterator<Item = Item>> = match *self {
            Reading::Literal => Box::new((1..).zip(text.split(|&byte| byte == 0)).map(numbered)),
            Reading::Column(ref column) => Box::new((1..).zip(column.rows()).map(numbered)),
            Reading::Taken(ref items) => Box::new(items.iter().cloned()),
            Reading::Lines => Box::new(of_lines(text, unquote)),
            Reading::BeforeLabel => Box::new(of_lines(text, |line| {
                let line = line.trim_ascii();
                unquote(&line[..line.iter().rposition(u8::is_ascii_whitespace).unwrap_or(line.len())])
            })),
            Reading::Cell(layout, column) => Box::new(of_column(text, layout, column)),
        };
        items.filter(|item| !item.text.is_empty())
    }
}

/// Whether the text starts as JSON or Parquet does.
pub fn is_structured(text: &[u8]) -> bool {
    let start = text.trim_ascii_start();
    let is_json = matches!(start, [b'{' | b'[', b'"' | b'{' | b'[' | b' ' | b'\t' | b'\r' | b'\n', ..]);
    is_json || start.starts_with(parquet::MAGIC)
}

fn width(layout: Layout, head: &[u8]) -> usize {
    let (mut rows, mut width) = (layout.rows(head, has_extension), 0);
    while let Ok(true) = rows.advance() {
        width = rows.cells().take(MAX_COLUMNS).count().max(width);
    }
    width
}

fn of_lines(text: &[u8], part: impl Fn(&[u8]) -> &[u8]) -> impl Iterator<Item = Item> {
    let lines = Lines::of(text).filter(|line| !is_comment(&line.text));
    lines.map(move |line| Item { number: line.number, text: part(&line.text).into() })
}

fn of_column(text: &[u8], layout: Layout, column: usize) -> impl Iterator<Item = Item> {
    let mut rows = layout.rows(text, has_extension);
    std::iter::from_fn(move || {
        if !rows.advance().ok()? {
            return None;
        }
        let is_left_out = rows.cells().next().is_some_and(is_comment);
        let cell = match layout {
            _ if is_left_out => None,
            // A line that lacks its label is all name.
            Layout::List => rows.cells().nth(column).or(rows.line()),
            Layout::Table(_) => rows.cells().nth(column).map(|cell| without_fragment(cell, has_extension)),
        };
        Some(Item { number: rows.line_number(), text: cell.unwrap_or_default().into() })
    })
}
