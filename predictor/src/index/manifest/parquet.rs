//! Parquet tables.

use std::io::{self, Read};

use foreread_text::parquet::{self, Sink};

use super::table::Table;
use super::{Budget, Column, refusal};

/// A Parquet file is read from its end, so it is held whole.
const MAX_BYTES: u64 = 128 << 20;

struct Rows<'a> {
    table: Table,
    budget: &'a Budget,
}

impl Sink for Rows<'_> {
    fn wants(&self, column: &str) -> bool {
        self.table.wants(column.as_bytes())
    }

    fn cell(&mut self, column: &str, cell: &[u8]) {
        self.table.set(column.as_bytes(), cell, self.budget);
    }

    fn end_row(&mut self) -> io::Result<()> {
        self.table.end_row(self.budget);
        self.budget.check()
    }
}

pub fn read(bytes: u64, content: impl Read, budget: &Budget) -> io::Result<Vec<Column>> {
    if bytes > MAX_BYTES {
        return Err(refusal(format!("it is a Parquet file larger than {} MiB", MAX_BYTES >> 20)));
    }
    let mut file = Vec::with_capacity(bytes as usize);
    content.take(MAX_BYTES).read_to_end(&mut file)?;
    let mut rows = Rows { table: Table::default(), budget };
    parquet::read(file, &mut rows)?;
    Ok(rows.table.finish("row order").into_iter().map(|field| field.column).collect())
}
