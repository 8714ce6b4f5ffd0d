//! Text, line by line, however it was saved: UTF-8 or UTF-16 with a byte order mark, and any line ending.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// Far past two paths of `PATH_MAX` with every byte escaped.
pub const MAX_LINE_BYTES: usize = 1 << 20;
/// The format is told from this many lines that are not blank.
const HEAD_LINES: usize = 50;

#[derive(Clone, Debug)]
pub struct Line {
    /// Counted from 1.
    pub number: u64,
    pub text: Vec<u8>,
    /// False for a last line with no line ending.
    pub is_ended: bool,
}

pub struct Lines<'a> {
    input: Box<dyn BufRead + 'a>,
    peeked: VecDeque<Line>,
    number: u64,
    is_after_return: bool,
}

impl<'a> Lines<'a> {
    pub fn new(input: impl Read + 'a) -> Lines<'a> {
        // All but UTF-16 passes as it is, since paths are bytes.
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        Lines {
            input: Box::new(BufReader::new(text)),
            peeked: VecDeque::new(),
            number: 0,
            is_after_return: false,
        }
    }

    /// The first lines, which `next` will give again.
    pub fn peek(&mut self) -> anyhow::Result<Vec<Line>> {
        while self.peeked.len() < HEAD_LINES
            && let Some(line) = self.read_filled()?
        {
            self.peeked.push_back(line);
        }
        Ok(self.peeked.iter().cloned().collect())
    }

    /// The next line that is not blank.
    pub fn next(&mut self) -> anyhow::Result<Option<Line>> {
        self.peeked.pop_front().map_or_else(|| self.read_filled(), |line| Ok(Some(line)))
    }

    fn read_filled(&mut self) -> anyhow::Result<Option<Line>> {
        loop {
            self.number += 1;
            match self.read().with_context(|| format!("line {}", self.number))? {
                // Files that were joined keep the byte order mark of each.
                Some(mut line) => {
                    if line.text.starts_with("\u{feff}".as_bytes()) {
                        line.text.drain(..3);
                    }
                    if !line.text.trim_ascii().is_empty() {
                        return Ok(Some(line));
                    }
                }
                None => return Ok(None),
            }
        }
    }

    fn read(&mut self) -> anyhow::Result<Option<Line>> {
        if std::mem::take(&mut self.is_after_return) && self.input.fill_buf()?.first() == Some(&b'\n') {
            self.input.consume(1);
        }
        let mut line = Line { number: self.number, text: Vec::new(), is_ended: false };
        while !line.is_ended {
            let buffer = self.input.fill_buf()?;
            if buffer.is_empty() {
                return Ok((!line.text.is_empty()).then_some(line));
            }
            let end = memchr::memchr3(b'\n', b'\r', 0, buffer);
            let ending = end.map(|end| buffer[end]);
            ensure!(
                ending != Some(0),
                "this is not text; unpack the file, or save it as CSV or plain text in UTF-8"
            );
            let length = end.unwrap_or(buffer.len());
            line.text.extend_from_slice(&buffer[..length]);
            ensure!(
                line.text.len() <= MAX_LINE_BYTES,
                "it is longer than the limit of 1 MiB; put each open on its own line"
            );
            (line.is_ended, self.is_after_return) = (end.is_some(), ending == Some(b'\r'));
            self.input.consume(length + usize::from(line.is_ended));
        }
        Ok(Some(line))
    }
}

/// Without the spaces around it, no-break ones included.
pub fn trim(mut text: &[u8]) -> &[u8] {
    const NO_BREAK_SPACE: &[u8] = "\u{a0}".as_bytes();
    loop {
        text = text.trim_ascii();
        match text.strip_prefix(NO_BREAK_SPACE).or(text.strip_suffix(NO_BREAK_SPACE)) {
            Some(shorter) => text = shorter,
            None => return text,
        }
    }
}
