//! The input's lines, with errors that name the line and the remedy.

use std::io::{BufReader, Read};

use anyhow::{Context, bail, ensure};
use foreread_proto::units::format_count;
use foreread_text::{Line, LineError, SpoolError, SpoolLimits};

use crate::recording::MAX_OPENS;

/// Far past two paths of `PATH_MAX` with every byte escaped.
pub const MAX_LINE_BYTES: usize = 1 << 20;
/// The format is told from this many lines that are not blank.
const HEAD_LINES: usize = 50;

pub struct Lines<'a>(foreread_text::Lines<BufReader<Box<dyn Read + 'a>>>);

impl<'a> Lines<'a> {
    pub fn new(text: impl Read + 'a) -> Lines<'a> {
        Lines(foreread_text::Lines::new(BufReader::new(Box::new(text)), MAX_LINE_BYTES))
    }

    /// For text with an open on each line but its headers. It refuses too many before it gives the first.
    pub fn counted(text: impl Read, headers: u64) -> anyhow::Result<Lines<'a>> {
        let limits =
            SpoolLimits { lines: MAX_OPENS as u64 + headers, bytes: u64::MAX, line_bytes: MAX_LINE_BYTES };
        match foreread_text::spool(text, limits) {
            Err(SpoolError::TooLarge) => {
                bail!(
                    "it has more lines than the limit of {}; import fewer epochs",
                    format_count(MAX_OPENS as u64)
                )
            }
            copy => Ok(Lines::new(copy?)),
        }
    }

    /// The first lines, and a reader that still gives all of the text.
    pub fn head(text: impl Read) -> anyhow::Result<(Vec<Line>, impl Read)> {
        let (start, text) = foreread_text::peek(text, MAX_LINE_BYTES as u64)?;
        let (mut lines, mut head) = (Lines::new(&start[..]), Vec::new());
        while head.len() < HEAD_LINES
            && let Some(line) = lines.next()?
        {
            head.push(line.clone());
        }
        Ok((head, text))
    }

    /// The next line that is not blank.
    pub fn next(&mut self) -> anyhow::Result<Option<&Line>> {
        let is_read = self.0.next_line().map(|line| line.is_some());
        let line = self.0.current();
        ensure!(
            !line.text.contains(&0),
            "line {}: this is not text; unpack the file, or save it as CSV or plain text in UTF-8",
            line.number
        );
        if let Err(error @ LineError::TooLong(_)) = is_read {
            bail!("line {}: {error}; put each open on its own line", line.number);
        }
        Ok(is_read.with_context(|| format!("line {}", line.number))?.then_some(line))
    }
}
