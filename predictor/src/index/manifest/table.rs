//! Collects rows, and keeps the columns that could name files or select rows.

use std::collections::HashSet;

use foreread_text::{without_fragment, without_zero_fraction};

use super::{Budget, Column};
use crate::index::names::is_sample_name;

/// Columns are judged by this many rows. A file with no use is read no further.
const PROBE_ROWS: usize = 200;
/// Fields of a row past this many are ignored.
pub const MAX_FIELDS: usize = 256;
const MAX_COLUMNS: usize = 8;
/// No dataset's paths are longer.
const MAX_CELL_BYTES: usize = 1024;
/// The fields that tie COCO's annotations to its images.
const ID_FIELDS: [&[u8]; 2] = [b"id", b"image_id"];

#[derive(Default)]
pub struct Table {
    fields: Vec<Field>,
    rows: usize,
    /// Whether the fields are readings of one line, of which the first that agree is enough.
    overlapping: bool,
}

pub struct Field {
    pub key: Box<[u8]>,
    pub column: Column,
    rows: usize,
    /// Some cell was written as `42.0`.
    is_decimal: bool,
}

/// What a column may be good for, the best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    Paths,
    Ids,
    /// Stems, or numbers that are part of a name.
    Stems,
    /// A split, or a class that is also a directory.
    Groups,
    NumberedGroups,
}

impl Table {
    pub fn overlapping() -> Table {
        Table { overlapping: true, ..Table::default() }
    }

    /// Sets a cell of the current row, unless it is set.
    pub fn set(&mut self, key: &[u8], cell: &[u8], budget: &Budget) {
        let at = match self.fields.iter().position(|field| *field.key == *key) {
            Some(at) => at,
            None if self.rows < PROBE_ROWS
                && self.fields.len() < MAX_FIELDS
                && key.len() <= MAX_CELL_BYTES =>
            {
                let column = Column { label: String::new(), cells: vec![0; self.rows] };
                self.fields.push(Field { key: key.into(), column, rows: self.rows, is_decimal: false });
                self.fields.len() - 1
            }
            None => return,
        };
        let field = &mut self.fields[at];
        let cell = cell.trim_ascii();
        if field.rows == self.rows && !cell.is_empty() && cell.len() <= MAX_CELL_BYTES && !cell.contains(&0) {
            let number = without_zero_fraction(cell);
            field.is_decimal |= number.len() < cell.len();
            let cell = without_fragment(number, is_sample_name);
            field.column.push(cell);
            field.rows += 1;
            budget.keep(cell.len());
        }
    }

    pub fn is_set(&self, key: &[u8]) -> bool {
        self.fields.iter().any(|field| *field.key == *key && field.rows > self.rows)
    }

    /// Whether a cell under this key would be kept.
    pub fn wants(&self, key: &[u8]) -> bool {
        self.rows < PROBE_ROWS || self.fields.iter().any(|field| *field.key == *key)
    }

    /// A row with no cells does not count.
    pub fn end_row(&mut self, budget: &Budget) {
        budget.end_row();
        if self.fields.iter().all(|field| field.rows == self.rows) {
            return;
        }
        self.rows += 1;
        budget.keep(self.fields.len());
        for field in self.fields.iter_mut().filter(|field| field.rows < self.rows) {
            field.column.push(b"");
            field.rows += 1;
        }
        if self.rows == PROBE_ROWS {
            self.choose();
        }
    }

    pub fn is_useless(&self) -> bool {
        self.rows >= PROBE_ROWS && self.fields.is_empty()
    }

    fn choose(&mut self) {
        let mut judged: Vec<(Use, Field)> = Vec::new();
        for field in self.fields.drain(..) {
            let is_copy = self.overlapping && judged.iter().any(|(_, other)| other.column == field.column);
            judged.extend(judge(&field).filter(|_| !is_copy).map(|purpose| (purpose, field)));
        }
        // Beside paths, decimals are a box's corners or the like, and must not crowd out the split.
        let has_paths = judged.iter().any(|(purpose, _)| *purpose == Use::Paths);
        judged.sort_by_key(|(purpose, field)| {
            (has_paths && field.is_decimal && *purpose == Use::Stems, *purpose)
        });
        if judged.first().is_some_and(|(best, _)| *best <= Use::Stems) {
            self.fields.extend(judged.into_iter().take(MAX_COLUMNS).map(|(_, field)| field));
        }
    }

    pub fn finish(mut self, label: &str) -> Vec<Field> {
        if self.rows < PROBE_ROWS {
            self.choose();
        }
        for field in &mut self.fields {
            field.column.label = label.into();
            field.column.cells.shrink_to_fit();
        }
        self.fields
    }
}

fn judge(field: &Field) -> Option<Use> {
    let cells: Vec<&[u8]> = field.column.rows().filter(|cell| !cell.is_empty()).collect();
    let half_are =
        |test: fn(&[u8]) -> bool| cells.iter().filter(|cell| test(cell)).count() * 2 >= cells.len();
    if cells.len() < 2 {
        None
    } else if half_are(is_sample_name) {
        Some(Use::Paths)
    } else if ID_FIELDS.contains(&&*field.key) {
        Some(Use::Ids)
    } else if half_are(is_prose) || half_are(is_measurement) {
        None
    } else if cells.iter().collect::<HashSet<_>>().len() * 8 > cells.len().max(8) {
        Some(Use::Stems)
    } else if half_are(|cell| cell.iter().all(u8::is_ascii_digit)) {
        Some(Use::NumberedGroups)
    } else {
        Some(Use::Groups)
    }
}

fn is_prose(cell: &[u8]) -> bool {
    cell.iter().filter(|byte| byte.is_ascii_whitespace()).count() > 2 && !cell.contains(&b'/')
}

fn is_measurement(cell: &[u8]) -> bool {
    let points = cell.iter().filter(|byte| b".,".contains(byte)).count();
    points == 1 && cell.iter().all(|byte| byte.is_ascii_digit() || b".,-+eE".contains(byte))
}
