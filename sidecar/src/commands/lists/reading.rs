//! The ways to take items from a list's text. Which one is right shows only when the items are looked up.

use foreread_predictor::index::{Column, Manifest, PassedOver};
use foreread_text::{
    Dialect, Lines, has_extension, is_comment, leading_name, line_readings, parquet, unquote,
};

/// A table's delimiter is told from this much of it.
const HEAD_BYTES: usize = 64 << 10;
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
    /// One of the [`line_readings`] of each line, such as the path in `path label`.
    PartOfLine(usize),
    /// Each line without its last word, for paths that have spaces and no extension.
    BeforeLabel,
    Cell(Dialect, usize),
    /// A column of a JSON or Parquet file.
    Column(Column),
}

impl Reading {
    /// The reading of a list that holds nothing but its items.
    pub fn plain(text: &[u8]) -> Reading {
        if text.contains(&0) { Reading::Literal } else { Reading::Lines }
    }

    /// The other readings, the likeliest first, or why a file that starts as JSON or Parquet has none.
    pub fn others(text: &[u8]) -> Result<Vec<Reading>, PassedOver> {
        let start = text.trim_ascii_start();
        let is_json = matches!(start, [b'{' | b'[', b'"' | b'{' | b'[' | b' ' | b'\t' | b'\r' | b'\n', ..]);
        if is_json || start.starts_with(parquet::MAGIC) {
            let manifest = Manifest::parse(b"list.manifest", text.len() as u64, text)?;
            return Ok(manifest.columns.into_iter().map(Reading::Column).collect());
        }
        let head = &text[..text.len().min(HEAD_BYTES)];
        // A table of one column has no delimiter, but may have quotes.
        let dialect =
            Dialect::sniff(head, |row| row.cells().any(has_extension).into()).unwrap_or(Dialect::COMMAS);
        let width = dialect.rows(head).map(|row| row.width()).max().unwrap_or(0);
        let cells = (0..width.min(MAX_COLUMNS)).map(|column| Reading::Cell(dialect, column));
        let parts = (0..line_readings(b"a b c", has_extension).count()).map(Reading::PartOfLine);
        let mut readings: Vec<Reading> = cells.chain(parts).collect();
        // In a table, a cell is surer than a part of its line. In a list, a stray comma must not cut a name.
        if dialect.rows(head).filter(|row| row.width() > 1).count() * 2 <= dialect.rows(head).count() {
            readings.rotate_left(width.min(MAX_COLUMNS));
        }
        readings.push(Reading::BeforeLabel);
        Ok(readings)
    }

    /// What [`Item::number`] counts.
    pub fn unit(&self) -> &'static str {
        if matches!(self, Reading::Column(_)) { "row" } else { "line" }
    }

    pub fn items<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Item> {
        let numbered = |(number, text): (u64, &[u8])| Item { number, text: text.into() };
        let items: Box<dyn Iterator<Item = Item>> =
            match *self {
                Reading::Literal => Box::new((1..).zip(text.split(|&byte| byte == 0)).map(numbered)),
                Reading::Column(ref column) => Box::new((1..).zip(column.rows()).map(numbered)),
                Reading::Lines => Box::new(of_lines(text, unquote)),
                Reading::PartOfLine(part) => Box::new(of_lines(text, move |line| {
                    line_readings(line, has_extension).nth(part).unwrap_or(line)
                })),
                Reading::BeforeLabel => Box::new(of_lines(text, |line| {
                    let line = line.trim_ascii();
                    unquote(&line[..line.iter().rposition(u8::is_ascii_whitespace).unwrap_or(line.len())])
                })),
                Reading::Cell(dialect, column) => {
                    let rows = dialect.rows(text).filter(|row| !is_comment(row.cell(0)));
                    Box::new(rows.map(move |row| {
                        numbered((row.line, without_caption_number(unquote(row.cell(column)))))
                    }))
                }
            };
        items.filter(|item| !item.text.is_empty())
    }
}

fn of_lines(text: &[u8], part: impl Fn(&[u8]) -> &[u8]) -> impl Iterator<Item = Item> {
    let mut lines = Lines::new(text, usize::MAX);
    std::iter::from_fn(move || {
        let line = lines.next_line().ok()??;
        let text = if is_comment(&line.text) { &[] } else { part(&line.text) };
        Some(Item { number: line.number, text: text.into() })
    })
}

/// `a.jpg` for `a.jpg#0`.
fn without_caption_number(cell: &[u8]) -> &[u8] {
    let name = leading_name(cell, has_extension);
    if cell.get(name.len()) == Some(&b'#') && !has_extension(cell) { name } else { cell }
}
