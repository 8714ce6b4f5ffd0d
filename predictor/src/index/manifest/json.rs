//! JSON and JSON Lines, read without building the document.
//!
//! Rows are the file's top-level values, the items of a top-level array, the items of each array in a
//! top-level object (COCO's `images`, or one array for each split), and the keys of that object.

use std::collections::HashSet;
use std::fmt;
use std::io::{self, BufReader, Read};

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::table::{Field, Table};
use super::{Budget, Column, refusal};
use crate::index::names::is_sample_name;

/// Arrays of a top-level object past this many are ignored, except for COCO's.
const MAX_ARRAYS: usize = 8;
/// Down to this depth, as in `{"audio": {"path": ...}}`, each of a row's fields is a column.
const FIELD_NESTING: usize = 2;
/// Deeper down, as in a chat's messages, a path has no fixed place. There the row's first sample name goes in
/// one column, its second in the next, and all else is ignored.
const NESTED_NAMES: [&[u8]; 4] = [b"\0a", b"\0b", b"\0c", b"\0d"];
const MAX_NESTING: usize = 12;
/// Of an array that is a row's field, only the first items can be its paths and label.
const FIELD_ITEMS: u8 = 4;
const NESTED_ITEMS: u8 = 16;

pub fn is_json(head: &[u8], named_so: bool) -> bool {
    let mut marks = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    match (marks.next(), marks.next()) {
        (Some(b'{' | b'['), Some(b'"' | b'{' | b'[')) => true,
        (Some(b'{' | b'[' | b'"'), _) => named_so,
        _ => false,
    }
}

#[derive(Default)]
struct Tables {
    rows: Table,
    keys: Table,
    arrays: Vec<(String, Table)>,
    values: usize,
}

pub fn read(content: impl Read, budget: &Budget) -> io::Result<Vec<Column>> {
    let content = BufReader::new(FiniteNumbers { inner: content, state: State::Outside });
    let mut parser = serde_json::Deserializer::from_reader(content);
    let mut tables = Tables::default();
    while !(tables.rows.is_useless() && tables.arrays.iter().all(|(_, table)| table.is_useless())) {
        match parser.end() {
            Ok(()) => break,
            Err(error) if error.is_io() => return Err(error.into()),
            Err(_) => {}
        }
        let top = Value { tables: &mut tables, budget, place: Place::Top, key: &mut Vec::new() };
        top.deserialize(&mut parser).map_err(|error| match error.is_io() {
            true => error.into(),
            false => {
                refusal(format!("its JSON is broken at line {}, column {}", error.line(), error.column()))
            }
        })?;
        tables.rows.end_row(budget);
        tables.values += 1;
    }
    budget.check()?;

    let finish = |(name, table): (String, Table)| {
        let fields = table.finish(&format!("{} in order", name.escape_debug().take(40).collect::<String>()));
        (name, fields)
    };
    let arrays: Vec<(String, Vec<Field>)> = tables.arrays.into_iter().map(finish).collect();
    if let Some(columns) = coco(&arrays) {
        return Ok(columns);
    }
    let keys = if tables.values == 1 { tables.keys.finish("key order") } else { Vec::new() };
    let fields = tables.rows.finish("row order").into_iter().chain(arrays.into_iter().flat_map(|(_, f)| f));
    Ok(fields.chain(keys).map(|field| field.column).collect())
}

/// The orders in which loaders take COCO's images.
fn coco(arrays: &[(String, Vec<Field>)]) -> Option<Vec<Column>> {
    let column = |array: &str, key: &str| {
        let (_, fields) = arrays.iter().find(|(name, _)| name == array)?;
        fields.iter().find(|field| *field.key == *key.as_bytes()).map(|field| &field.column)
    };
    let names = column("images", "file_name").or_else(|| column("images", "coco_url"))?;
    let listed: Vec<(&[u8], &[u8])> = column("images", "id")?.rows().zip(names.rows()).collect();
    let annotated: HashSet<&[u8]> =
        column("annotations", "image_id").into_iter().flat_map(Column::rows).collect();
    let mut by_id = listed.clone();
    let numeric = by_id.iter().all(|(id, _)| id.iter().all(u8::is_ascii_digit));
    by_id.sort_by_key(|&(id, _)| (if numeric { id.len() } else { 0 }, id));

    let mut columns: Vec<Column> = Vec::new();
    for (label, images, all) in [
        ("images by id", &by_id, true),
        ("images in order", &listed, true),
        ("annotated images by id", &by_id, false),
        ("annotated images in order", &listed, false),
    ] {
        let mut column = Column { label: label.into(), cells: Vec::new() };
        images.iter().filter(|(id, _)| all || annotated.contains(id)).for_each(|(_, name)| column.push(name));
        if !column.cells.is_empty() && columns.iter().all(|other| other.cells != column.cells) {
            columns.push(column);
        }
    }
    Some(columns)
}

#[derive(Clone, Copy)]
enum Place {
    Top,
    /// The value of one of a top-level object's keys.
    Member,
    /// Inside a row of one of `Tables::arrays`, or else of `Tables::rows`.
    Row {
        array: Option<usize>,
        nesting: usize,
    },
}

/// Visits one value, and files its scalars under `key`.
struct Value<'a> {
    tables: &'a mut Tables,
    budget: &'a Budget,
    place: Place,
    key: &'a mut Vec<u8>,
}

impl Value<'_> {
    fn at(&mut self, place: Place) -> Value<'_> {
        Value { tables: self.tables, budget: self.budget, place, key: self.key }
    }

    fn table(&mut self, array: Option<usize>) -> &mut Table {
        array.map_or(&mut self.tables.rows, |at| &mut self.tables.arrays[at].1)
    }

    fn scalar<E>(self, text: &[u8]) -> Result<(), E> {
        let table = match self.place {
            Place::Row { array: Some(at), .. } => &mut self.tables.arrays[at].1,
            _ => &mut self.tables.rows,
        };
        if !matches!(self.place, Place::Row { nesting, .. } if nesting > FIELD_NESTING) {
            table.set(self.key, text, self.budget);
        } else if is_sample_name(text)
            && let Some(key) = NESTED_NAMES.into_iter().find(|key| !table.is_set(key))
        {
            table.set(key, text, self.budget);
        }
        Ok(())
    }

    /// The table for the array under the current key.
    fn named_array(&mut self) -> Option<usize> {
        let name = String::from_utf8_lossy(self.key);
        let arrays = &mut self.tables.arrays;
        arrays.iter().position(|(known, _)| *known == name).or_else(|| {
            (arrays.len() < MAX_ARRAYS || name == "images" || name == "annotations").then(|| {
                arrays.push((name.into_owned(), Table::default()));
                arrays.len() - 1
            })
        })
    }

    fn rows<'de, A: SeqAccess<'de>>(mut self, array: Option<usize>, mut items: A) -> Result<(), A::Error> {
        let budget = self.budget;
        self.key.clear();
        while items.next_element_seed(self.at(Place::Row { array, nesting: 0 }))?.is_some() {
            self.table(array).end_row(budget);
        }
        Ok(())
    }

    fn skip_items<'de, A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element::<IgnoredAny>()?.is_some() {
            self.budget.end_row();
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Value<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        match self.place {
            Place::Row { nesting, .. } if nesting > MAX_NESTING => {
                parser.deserialize_ignored_any(IgnoredAny).map(drop)
            }
            _ => parser.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Value<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    /// pandas writes ids as `7.0` once a column has had a gap.
    fn visit_f64<E>(self, value: f64) -> Result<(), E> {
        if value.fract() == 0.0 { self.scalar((value as i64).to_string().as_bytes()) } else { Ok(()) }
    }

    fn visit_bool<E>(self, value: bool) -> Result<(), E> {
        self.scalar(if value { b"true" } else { b"false" })
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.scalar(value.to_string().as_bytes())
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.scalar(value.to_string().as_bytes())
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        self.scalar(value.as_bytes())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        match self.place {
            Place::Top => self.rows(None, items),
            Place::Member => match self.named_array() {
                Some(array) => self.rows(Some(array), items),
                None => self.skip_items(items),
            },
            Place::Row { array, nesting } => {
                for at in 0..if nesting > FIELD_NESTING { NESTED_ITEMS } else { FIELD_ITEMS } {
                    self.key.extend([b'.', b'0' + at]);
                    let item =
                        items.next_element_seed(self.at(Place::Row { array, nesting: nesting + 1 }))?;
                    self.key.truncate(self.key.len() - 2);
                    if item.is_none() {
                        return Ok(());
                    }
                }
                self.skip_items(items)
            }
        }
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        let inner = match self.place {
            Place::Top => Place::Member,
            Place::Member => Place::Row { array: None, nesting: FIELD_NESTING },
            Place::Row { array, nesting } => Place::Row { array, nesting: nesting + 1 },
        };
        let outer = self.key.len();
        while let Some(name) = members.next_key::<String>()? {
            if matches!(self.place, Place::Top) && self.tables.values == 0 {
                self.tables.keys.set(b"", name.as_bytes(), self.budget);
                self.tables.keys.end_row(self.budget);
            }
            self.budget.end_row();
            self.key.extend((outer > 0).then_some(b'.'));
            self.key.extend_from_slice(name.as_bytes());
            members.next_value_seed(self.at(inner))?;
            self.key.truncate(outer);
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum State {
    Outside,
    InString,
    Escaped,
    InConstant,
}

/// Python writes `NaN` and `Infinity`, which JSON forbids. This turns their letters into digits.
struct FiniteNumbers<R> {
    inner: R,
    state: State,
}

impl<R: Read> Read for FiniteNumbers<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        for byte in &mut buffer[..count] {
            self.state = match (self.state, *byte) {
                (State::InString, b'"') => State::Outside,
                (State::InString, b'\\') => State::Escaped,
                (State::InString | State::Escaped, _) | (_, b'"') => State::InString,
                (State::Outside, b'N' | b'I') | (State::InConstant, b'a'..=b'z' | b'N') => {
                    *byte = b'1';
                    State::InConstant
                }
                _ => State::Outside,
            };
        }
        Ok(count)
    }
}
