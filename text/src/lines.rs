//! Text, line by line, with the line endings of any system.

use std::io::{self, BufRead, Read, Seek, Write};

use tempfile::SpooledTempFile;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// [`spool`] keeps this much in memory, and longer text in a temporary file.
const SPOOL_MEMORY_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, Default)]
pub struct Line {
    /// Counted from 1.
    pub number: u64,
    pub text: Vec<u8>,
    /// False for a last line with no line ending.
    pub is_ended: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("it is longer than the limit of {} MiB", .0 >> 20)]
    TooLong(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Lines<R> {
    input: R,
    max_line_bytes: usize,
    line: Line,
    is_after_return: bool,
}

impl Lines<&[u8]> {
    /// The lines of a text that is in memory, but for the blank ones.
    pub fn of(text: &[u8]) -> impl Iterator<Item = Line> {
        let mut lines = Lines::new(text, usize::MAX);
        std::iter::from_fn(move || lines.next_line().ok()?.cloned())
    }
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R, max_line_bytes: usize) -> Lines<R> {
        Lines { input, max_line_bytes, line: Line::default(), is_after_return: false }
    }

    /// The next line that is not blank.
    pub fn next_line(&mut self) -> Result<Option<&Line>, LineError> {
        loop {
            self.read()?;
            // Files that were joined keep the byte order mark of each.
            if self.line.text.starts_with(BYTE_ORDER_MARK) {
                self.line.text.drain(..BYTE_ORDER_MARK.len());
            }
            if !self.line.text.trim_ascii().is_empty() {
                return Ok(Some(&self.line));
            } else if !self.line.is_ended {
                return Ok(None);
            }
        }
    }

    /// The latest line, or as much of it as was read before an error.
    pub fn current(&self) -> &Line {
        &self.line
    }

    fn read(&mut self) -> Result<(), LineError> {
        let line = &mut self.line;
        line.text.clear();
        (line.number, line.is_ended) = (line.number + 1, false);
        if std::mem::take(&mut self.is_after_return) && self.input.fill_buf()?.first() == Some(&b'\n') {
            self.input.consume(1);
        }
        while !line.is_ended {
            let buffer = self.input.fill_buf()?;
            if buffer.is_empty() {
                break;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            line.text.extend_from_slice(&buffer[..length]);
            if line.text.len() > self.max_line_bytes {
                return Err(LineError::TooLong(self.max_line_bytes));
            }
            (line.is_ended, self.is_after_return) = (end.is_some(), buffer.get(length) == Some(&b'\r'));
            self.input.consume(length + usize::from(line.is_ended));
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SpoolError {
    #[error("it is past the limit")]
    TooLarge,
    #[error(transparent)]
    Read(io::Error),
    #[error("cannot keep a temporary copy: {0}; set TMPDIR to a directory with room")]
    Write(#[from] io::Error),
}

#[derive(Clone, Copy)]
pub struct SpoolLimits {
    pub lines: u64,
    pub bytes: u64,
    /// The copy ends soon after a line passes this length. [`Lines`] can then refuse that line by its number.
    pub line_bytes: usize,
}

/// Copies the input aside, so that one which is too large is refused before any work is spent on its lines.
/// Empty lines do not count, and a NUL ends a line too, as in the output of `find -print0`.
pub fn spool(mut input: impl Read, limits: SpoolLimits) -> Result<SpooledTempFile, SpoolError> {
    let is_ending = |byte: u8| (byte == b'\n') | (byte == b'\r') | (byte == 0);
    let mut copy = SpooledTempFile::new(SPOOL_MEMORY_BYTES);
    // The first byte is the last one of the previous read.
    let mut buffer = vec![b'\n'; 1 + (256 << 10)];
    let (mut lines, mut bytes, mut line_bytes) = (0, 0, 0);
    loop {
        let count = input.read(&mut buffer[1..]).map_err(SpoolError::Read)?;
        if count == 0 || line_bytes > limits.line_bytes {
            copy.rewind()?;
            return Ok(copy);
        }
        let read = &buffer[1..=count];
        let starts = buffer.iter().zip(read).map(|(&before, &byte)| is_ending(before) & !is_ending(byte));
        lines += u64::from(starts.map(u32::from).fold(0, u32::wrapping_add));
        bytes += count as u64;
        if lines > limits.lines || bytes > limits.bytes {
            return Err(SpoolError::TooLarge);
        }
        copy.write_all(read)?;
        line_bytes = memchr::memrchr2(b'\n', b'\r', read).map_or(line_bytes + count, |end| count - end - 1);
        buffer[0] = buffer[count];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_keep_their_numbers_whatever_ends_them_and_however_they_arrive() {
        for capacity in 1..8 {
            let text = "a\r\n\r\nb\rc\n \n\u{feff}d".as_bytes();
            let mut lines = Lines::new(io::BufReader::with_capacity(capacity, text), 8);
            let mut seen = Vec::new();
            while let Some(line) = lines.next_line().unwrap() {
                seen.push(format!("{}{}", line.number, line.text.escape_ascii()));
            }
            assert_eq!(seen, ["1a", "3b", "4c", "6d"]);
        }
    }

    #[test]
    fn spooling_stops_at_each_limit() {
        let text = &b"a\r\n\r\nb\0c"[..];
        let limits = SpoolLimits { lines: 3, bytes: 1 << 20, line_bytes: usize::MAX };
        assert_eq!(io::read_to_string(spool(text, limits).unwrap()).unwrap().as_bytes(), text);
        assert!(matches!(spool(text, SpoolLimits { lines: 2, ..limits }), Err(SpoolError::TooLarge)));
        assert!(matches!(spool(io::repeat(b'a'), limits), Err(SpoolError::TooLarge)));

        let cut = spool(io::repeat(b'a'), SpoolLimits { line_bytes: 300_000, ..limits }).unwrap();
        assert!(matches!(
            Lines::new(io::BufReader::new(cut), 300_000).next_line(),
            Err(LineError::TooLong(_))
        ));
    }
}
