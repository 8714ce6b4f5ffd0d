//! Parquet files, as rows of text cells.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use parquet::basic::Compression;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};

pub const MAGIC: &[u8] = b"PAR1";
const BATCH_ROWS: usize = 200;
/// Each column that is being read holds a page and a dictionary, of about 1 MiB each.
const MAX_COLUMNS: usize = 64;
/// A column with more for each row holds the samples themselves, or their embeddings.
const MAX_BYTES_A_ROW: i64 = 2048;
/// Millions of empty rows take only a few bytes.
const MAX_ROWS: usize = 1 << 25;

/// Takes the rows of a file.
pub trait Sink {
    /// Whether the column is still of use. Once none is, the rest of the file is not read.
    fn wants(&self, column: &str) -> bool;
    fn cell(&mut self, column: &str, cell: &[u8]);
    fn end_row(&mut self) -> io::Result<()>;
}

thread_local! {
    static IS_DECODING: Cell<bool> = const { Cell::new(false) };
}

/// For a panic hook: whether a panic on this thread will be caught and reported as a damaged file. The Parquet
/// library panics on some damage.
pub fn is_decoding() -> bool {
    IS_DECODING.get()
}

/// Gives `sink` the strings and whole numbers of each row, and of a list its first item. A fault of the file is
/// an error of kind `InvalidData`, whose text is a clause.
pub fn read(file: Vec<u8>, sink: &mut dyn Sink) -> io::Result<()> {
    IS_DECODING.set(true);
    let result = catch_unwind(AssertUnwindSafe(|| read_rows(file.into(), sink)));
    IS_DECODING.set(false);
    result.unwrap_or_else(|panic| Err(damaged(panic)))
}

fn refusal(clause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, clause)
}

fn damaged<E>(_: E) -> io::Error {
    refusal("it is a damaged or encrypted Parquet file")
}

fn read_rows(file: Bytes, sink: &mut dyn Sink) -> io::Result<()> {
    let file = SerializedFileReader::new(file).map_err(damaged)?;
    let mut rows = 0;
    for group in 0..file.num_row_groups() {
        let group = file.get_row_group(group).map_err(damaged)?;
        let mut columns = Vec::new();
        for (at, chunk) in group.metadata().columns().iter().enumerate() {
            let name = chunk.column_path().string();
            let is_small = chunk.uncompressed_size() / group.metadata().num_rows().max(1) <= MAX_BYTES_A_ROW;
            if is_small && columns.len() < MAX_COLUMNS && sink.wants(&name) {
                use Compression::{GZIP, SNAPPY, UNCOMPRESSED, ZSTD};
                if !matches!(chunk.compression(), UNCOMPRESSED | SNAPPY | GZIP(_) | ZSTD(_)) {
                    return Err(refusal("its Parquet compression is not Snappy, gzip or Zstandard"));
                }
                let reader = group.get_column_reader(at).map_err(damaged)?;
                let full_level = chunk.column_descr().max_def_level();
                columns.push(Column { name, reader, full_level, batch: Vec::new() });
            }
        }
        loop {
            columns.retain(|column| sink.wants(&column.name));
            columns.iter_mut().try_for_each(Column::read_batch).map_err(damaged)?;
            let Some(count @ 1..) = columns.iter().map(|column| column.batch.len()).max() else { break };
            rows += count;
            if rows > MAX_ROWS {
                return Err(refusal("it has more than 33,554,432 rows"));
            }
            for row in 0..count {
                for column in &columns {
                    sink.cell(&column.name, column.batch.get(row).map_or(&[], |cell| &cell[..]));
                }
                sink.end_row()?;
            }
        }
    }
    Ok(())
}

struct Column {
    name: String,
    reader: ColumnReader,
    /// The definition level of a value that is not null.
    full_level: i16,
    batch: Vec<Bytes>,
}

impl Column {
    fn read_batch(&mut self) -> Result<(), ParquetError> {
        let text = |value: &dyn ToString| Bytes::from(value.to_string());
        let whole = |value: f64| if value.fract() == 0.0 { text(&(value as i64)) } else { Bytes::new() };
        let level = self.full_level;
        self.batch = match &mut self.reader {
            ColumnReader::ByteArrayColumnReader(reader) => {
                batch(reader, level, |v| Bytes::from_owner(v.clone()))
            }
            ColumnReader::BoolColumnReader(reader) => batch(reader, level, |v| text(v)),
            ColumnReader::Int32ColumnReader(reader) => batch(reader, level, |v| text(v)),
            ColumnReader::Int64ColumnReader(reader) => batch(reader, level, |v| text(v)),
            ColumnReader::FloatColumnReader(reader) => batch(reader, level, |&v| whole(v.into())),
            ColumnReader::DoubleColumnReader(reader) => batch(reader, level, |&v| whole(v)),
            _ => Ok(Vec::new()),
        }?;
        Ok(())
    }
}

/// The first value of each of the next rows. Parquet stores only the values that are not null, beside two
/// levels for each place: a repetition level of 0 starts a row, and a full definition level takes a value.
fn batch<T: DataType>(
    reader: &mut ColumnReaderImpl<T>,
    full_level: i16,
    text: impl Fn(&T::T) -> Bytes,
) -> Result<Vec<Bytes>, ParquetError> {
    let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
    let (.., places) =
        reader.read_records(BATCH_ROWS, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
    let (mut values, mut cells) = (values.iter(), Vec::new());
    for place in 0..places {
        let is_present = definitions.get(place).is_none_or(|&level| level == full_level);
        let value = if is_present { values.next() } else { None };
        if repetitions.get(place).is_none_or(|&level| level == 0) {
            cells.push(value.map(&text).unwrap_or_default());
        }
    }
    Ok(cells)
}
