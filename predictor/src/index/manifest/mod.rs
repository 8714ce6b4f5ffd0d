//! Reads a file that may list a dataset, as people save such files.
//!
//! The content is streamed, and only the few columns that could name or select files are kept. Titles and
//! headers stay in as rows: they name no file, so they fall away when the rows are matched with the tree.

mod delimited;
mod json;
mod label_cache;
mod parquet;
mod table;

use std::cell::Cell;
use std::io::{self, Read};

use foreread_text::{HEAD_BYTES, MAX_ROW_BYTES};

use super::names::{Extensions, extension, family, split_extension};

const TEXT: Extensions = Extensions("txt lst list flist scp");
const TABLES: Extensions = Extensions("csv tsv tab psv");
const JSON: Extensions = Extensions("json jsonl ndjson manifest odgt");
/// Code, settings and weights. What a job reads of these needs no explanation.
const NEVER: Extensions = Extensions(
    "py pyc pyi so sh ipynb md log lock yaml yml toml cfg ini conf pt pth ckpt bin safetensors onnx gguf model",
);
/// Files that come with models and code, and that a job reads just before its first samples.
const NEVER_MANIFESTS: [&str; 6] =
    ["config.json", "tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "requirements.txt"];
/// A caption may hold a NUL by accident. More than this in the head marks a binary file.
const MAX_STRAY_NULS: usize = 4;
/// Room for the paths of three million files. With this, memory is bounded whatever the file holds.
const MAX_KEPT_BYTES: usize = 256 << 20;
/// Bounds the time that a small gzip file can take.
const MAX_UNPACKED_BYTES: u64 = 1 << 30;

/// The text columns of a file that may list a dataset, with the rows in the order that a loader uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub columns: Vec<Column>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Column {
    /// For `status`, after the file's name: "row order", "images by id".
    pub label: String,
    /// One cell for each row, each ended by a NUL.
    pub cells: Vec<u8>,
}

impl Column {
    pub fn rows(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        memchr::memchr_iter(0, &self.cells)
            .map(move |end| &self.cells[std::mem::replace(&mut start, end + 1)..end])
    }

    pub(super) fn push(&mut self, cell: &[u8]) {
        self.cells.extend_from_slice(cell);
        self.cells.push(0);
    }
}

/// Why a file was not taken as a manifest, as a clause for `status`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PassedOver(pub String);

impl Manifest {
    /// Larger files are passed over unread.
    pub const MAX_BYTES: u64 = 512 << 20;

    /// Whether a file with this name is worth parsing as soon as a job opens it.
    pub fn is_likely_name(name: &[u8]) -> bool {
        let is_listed = [TEXT, TABLES, JSON, Extensions("cache")].iter().any(|e| e.contains(format(name)));
        is_listed && Self::is_possible_name(name)
    }

    /// Whether a file with this name is worth parsing once it is clear that the job's samples are other files.
    pub fn is_possible_name(name: &[u8]) -> bool {
        let is_never =
            name.starts_with(b"._") || NEVER_MANIFESTS.iter().any(|never| never.as_bytes() == name);
        !is_never && !NEVER.contains(format(name)) && family(format(name)).is_none()
    }

    pub fn parse(name: &[u8], bytes: u64, content: impl Read) -> Result<Manifest, PassedOver> {
        if bytes > Self::MAX_BYTES {
            return Err(PassedOver(format!("it is larger than {} MiB", Self::MAX_BYTES >> 20)));
        }
        match read_columns(format(name), bytes, &mut content.take(Self::MAX_BYTES)) {
            Ok(columns) if columns.is_empty() => Err(PassedOver("it lists no files".into())),
            Ok(columns) => Ok(Manifest { columns }),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(PassedOver(error.to_string())),
            Err(error) => Err(PassedOver(format!("it could not be read: {error}"))),
        }
    }
}

/// The extension, or the one before `.gz`.
fn format(name: &[u8]) -> &[u8] {
    let (stem, last) = split_extension(name);
    extension(if last.eq_ignore_ascii_case(b".gz") { stem } else { name })
}

fn read_columns(format: &[u8], bytes: u64, content: &mut dyn Read) -> io::Result<Vec<Column>> {
    let (head, mut text) = foreread_text::peek(foreread_text::open(content)?, HEAD_BYTES as u64)?;
    let budget = Budget::default();
    if head.starts_with(foreread_text::parquet::MAGIC) && head.contains(&0) {
        return parquet::read(bytes, text, &budget);
    }
    let whole = Metered { inner: &mut text, budget: &budget };
    if head.starts_with(label_cache::MAGIC) {
        label_cache::read(whole, &budget)
    } else if memchr::memchr_iter(0, &head).count() > MAX_STRAY_NULS {
        Err(refusal("it is not text".into()))
    } else if json::is_json(&head, JSON.contains(format)) {
        json::read(whole, &budget)
    } else if Extensions("json jsonl ndjson").contains(format) {
        Err(refusal("it does not start as JSON does".into()))
    } else {
        delimited::read(&head, TABLES.contains(format), whole, &budget)
    }
}

fn refusal(clause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, clause)
}

/// What a parse has used of its limits.
#[derive(Default)]
struct Budget {
    row: Cell<usize>,
    kept: Cell<usize>,
    /// After unpacking.
    read: Cell<u64>,
}

impl Budget {
    fn end_row(&self) {
        self.row.set(0);
    }

    fn keep(&self, bytes: usize) {
        self.kept.set(self.kept.get() + bytes);
    }

    fn check(&self) -> io::Result<()> {
        if self.row.get() > MAX_ROW_BYTES {
            Err(refusal(format!("it has a row longer than {} MiB", MAX_ROW_BYTES >> 20)))
        } else if self.kept.get() > MAX_KEPT_BYTES {
            Err(refusal(format!("its names take more than {} MiB", MAX_KEPT_BYTES >> 20)))
        } else if self.read.get() > MAX_UNPACKED_BYTES {
            Err(refusal(format!("it unpacks to more than {} MiB", MAX_UNPACKED_BYTES >> 20)))
        } else {
            Ok(())
        }
    }
}

/// Fails once the budget is spent, which stops any parser that reads from it.
struct Metered<'a> {
    inner: &'a mut dyn Read,
    budget: &'a Budget,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.budget.check()?;
        let count = self.inner.read(buffer)?;
        self.budget.row.set(self.budget.row.get() + count);
        self.budget.read.set(self.budget.read.get() + count as u64);
        Ok(count)
    }
}
