//! Makes a trace from what other tools wrote: strace's output, a CSV of opens, or a list of paths.
//!
//! Each format's reader hands its accesses to one `Builder`, which gives the names their ids and adds the
//! listings, sizes and manifests that the predictor would have been told.

mod builder;
mod lines;
mod list;
mod processes;
mod root;
mod strace;
mod syscall;
mod table;
#[cfg(test)]
mod tests;

use std::io::{Read, Write};
use std::path::Path;

use builder::Builder;
use lines::Lines;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// The output of strace -f
    Strace,
    /// A table with a header that names a path column, and perhaps time, thread, bytes and waited
    Csv,
    /// One path to a line, in the order of the opens
    List,
}

#[derive(Debug)]
pub struct Imported {
    pub format: Format,
    pub opens: u64,
    pub warnings: Vec<String>,
}

/// Writes nothing to `out` unless all of `input` is sound. An error names the line.
pub fn import(
    input: impl Read,
    format: Option<Format>,
    root: Option<&Path>,
    out: impl Write,
) -> anyhow::Result<Imported> {
    let mut builder = Builder::new(root)?;
    let (head, text) = Lines::head(foreread_text::open(input)?)?;
    let format = match format {
        Some(format) => format,
        None if head.iter().any(|line| syscall::is_one(&line.text)) => Format::Strace,
        None if table::is_one(&head) => Format::Csv,
        None => Format::List,
    };
    match format {
        Format::Strace => strace::read(&mut Lines::new(text), &mut builder)?,
        Format::Csv => table::read(&head, &mut Lines::counted(text, 1)?, &mut builder)?,
        Format::List => list::read(&head, &mut Lines::counted(text, 0)?, &mut builder)?,
    }
    builder.write(format, out)
}

/// A user's bytes, short enough for a message.
fn quoted(bytes: &[u8]) -> String {
    const SHOWN: usize = 120;
    let more = if bytes.len() > SHOWN { "..." } else { "" };
    format!("\"{}{more}\"", foreread_proto::text::printable(&bytes[..bytes.len().min(SHOWN)]))
}
