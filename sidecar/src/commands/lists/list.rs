//! A list's text, read within limits.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail, ensure};
use foreread_host::paths::{resolve, shown};
use foreread_proto::control::{MAX_ITEMS, MAX_PATH_BYTES};
use foreread_proto::text::printable;
use foreread_proto::units::format_count;
use foreread_text::{HEAD_BYTES, Lines, MAX_ROW_BYTES, SpoolError, SpoolLimits, without_zero_fraction};

use super::reading::{Item, Reading, is_structured};

const LIMITS: SpoolLimits =
    SpoolLimits { lines: MAX_ITEMS as u64, bytes: MAX_PATH_BYTES as u64, line_bytes: MAX_ROW_BYTES };
/// Each way to read a list is tried on this much of it, so that trying many costs no more for a long list.
pub const TRIAL_BYTES: usize = 1 << 20;
/// More lines than this before the first path are no title.
pub const MAX_TITLE_LINES: usize = 8;
/// How much of a bad item an error quotes.
const QUOTED_BYTES: usize = 200;

pub struct List {
    pub name: String,
    /// The directory that the list's file is in.
    pub home: Option<PathBuf>,
    pub text: Vec<u8>,
}

impl List {
    /// `-` is stdin.
    pub fn read(path: &Path) -> anyhow::Result<List> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "stdin".to_owned() } else { shown(path) };
        let too_long = || format!("{name} is over 1 GiB or {} lines; split it", format_count(LIMITS.lines));
        let unreadable = |error| anyhow!("cannot read {name}: {error}; name a list's file, or - for stdin");
        let file = if is_stdin {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(path)
        };
        let file = file.map_err(unreadable)?;
        ensure!(rustix::fs::fstat(&file).map_or(0, |stat| stat.st_size as u64) <= LIMITS.bytes, too_long());
        let input = foreread_text::open(file).map_err(unreadable)?;
        let (head, input) = foreread_text::peek(input, HEAD_BYTES as u64).map_err(unreadable)?;
        // JSON, or names that NUL bytes part, may be all one line.
        let has_lines = !is_structured(&head) && !head.contains(&0);
        let limits = if has_lines { LIMITS } else { SpoolLimits { line_bytes: usize::MAX, ..LIMITS } };
        let mut text = Vec::new();
        match foreread_text::spool(input, limits) {
            Ok(mut copy) => copy.read_to_end(&mut text).map_err(unreadable)?,
            Err(SpoolError::TooLarge) => bail!(too_long()),
            Err(SpoolError::Read(error)) => return Err(unreadable(error)),
            Err(error) => bail!("{name}: {error}"),
        };
        let home = resolve(path).ok().filter(|_| !is_stdin).and_then(|path| Some(path.parent()?.to_owned()));
        let list = List { name, home, text };
        if has_lines {
            list.check_lines()?;
        }
        Ok(list)
    }

    /// Spooling stops at a line that is too long, so this also refuses a text that it has cut short.
    fn check_lines(&self) -> anyhow::Result<()> {
        let mut lines = Lines::new(&self.text[..], LIMITS.line_bytes);
        loop {
            match lines.next_line() {
                Ok(Some(_)) => {}
                Ok(None) => return Ok(()),
                Err(error) => {
                    bail!("{}, line {}: {error}; write one item to a line", self.name, lines.current().number)
                }
            }
        }
    }

    /// The start of the text, past any number of comments, and how many lines come before it.
    pub fn opening(&self) -> (&[u8], u64) {
        let (mut rest, mut skipped) = (&self.text[..], 0);
        let is_ending = |byte: &u8| b"\n\r\0".contains(byte);
        while rest.first().is_some_and(|byte| *byte == b'#' || is_ending(byte)) {
            let end = rest.iter().position(is_ending).unwrap_or(rest.len() - 1);
            let ending_bytes = if rest[end..].starts_with(b"\r\n") { 2 } else { 1 };
            rest = &rest[end + ending_bytes..];
            skipped += 1;
        }
        (&rest[..rest.len().min(TRIAL_BYTES)], skipped)
    }

    pub fn empty(&self) -> String {
        format!("{} is empty; write one item to a line", self.name)
    }

    /// Starts a message about an item.
    pub fn quote(&self, reading: &Reading, item: &Item) -> String {
        let text = printable(&item.text[..item.text.len().min(QUOTED_BYTES)]);
        format!("{}, {} {}: '{text}'", self.name, reading.unit(), item.number)
    }

    pub fn indices(&self) -> anyhow::Result<Vec<u32>> {
        let reading = Reading::plain(&self.text);
        let mut indices = Vec::new();
        for (at, item) in reading.items(&self.text).filter(|item| !item.text.starts_with(b"#")).enumerate() {
            match str::from_utf8(without_zero_fraction(&item.text)).ok().and_then(|text| text.parse().ok()) {
                Some(index) => indices.push(index),
                None if at == 0 && !item.text.iter().any(u8::is_ascii_digit) => {} // A header.
                None => {
                    bail!("{} is not an index; write one whole number to a line", self.quote(&reading, &item))
                }
            }
        }
        ensure!(!indices.is_empty(), "{} has no indices; write one whole number to a line", self.name);
        Ok(indices)
    }
}

pub fn read_indices(path: &Path) -> anyhow::Result<Vec<u32>> {
    List::read(path)?.indices()
}
