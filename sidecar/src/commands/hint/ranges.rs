//! The list that `hint --ranges` reads: a path, an offset and a length to a line, as a table or as plain words.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use foreread_host::mount_table::MountEntry;
use foreread_host::paths::{resolve, shown};
use foreread_proto::control::{MAX_ITEMS, MAX_PATH_BYTES};
use foreread_proto::text::printable;
use foreread_text::{
    Dialect, Lines, header_key, is_comment, is_path_header, trim, unquote, without_zero_fraction,
};
use foreread_volume::steer::{PathHint, PathRange};

/// A table's delimiter is told from this much of it.
const HEAD_BYTES: usize = 64 << 10;
/// How much of a bad line an error quotes.
const QUOTED_BYTES: usize = 200;
/// More lines than this before the first range are no title.
const MAX_TITLE_LINES: usize = 8;
const OFFSET_HEADERS: [&str; 5] = ["offset", "start", "begin", "position", "pos"];
const LENGTH_HEADERS: [&str; 5] = ["length", "len", "size", "bytes", "nbytes"];
const END_HEADERS: [&str; 2] = ["end", "stop"];

#[derive(Default)]
pub struct RangeList {
    name: String,
    /// The directory that the list's file is in.
    home: Option<PathBuf>,
    /// Each path once, as written, with the first line that has it.
    paths: Vec<(Vec<u8>, u64)>,
    ranges: Vec<PathRange>,
}

/// Where a row has its parts.
#[derive(Clone, Copy)]
struct Columns {
    path: usize,
    offset: usize,
    length: usize,
    /// The column has each range's end in place of its length.
    is_end: bool,
}

impl Columns {
    fn from_header(cells: &[Vec<u8>]) -> Option<Columns> {
        let find = |names: &[&str]| cells.iter().position(|cell| names.contains(&header_key(cell).as_str()));
        let (offset, length) = (find(&OFFSET_HEADERS)?, find(&LENGTH_HEADERS));
        let path = cells.iter().position(|cell| is_path_header(cell)).or(offset.checked_sub(1))?;
        Some(Columns { path, offset, length: length.or(find(&END_HEADERS))?, is_end: length.is_none() })
    }

    /// With no header: a path, and the two numbers after it.
    fn from_row(cells: &[Vec<u8>]) -> Option<Columns> {
        let fits = |three: &[Vec<u8>]| three[1..].iter().all(|cell| number(cell).is_some());
        let path = cells.windows(3).position(fits)?;
        Some(Columns { path, offset: path + 1, length: path + 2, is_end: false })
    }

    fn range(self, cells: &[Vec<u8>]) -> Option<(&[u8], u64, u64)> {
        let path = cells.get(self.path).filter(|path| !path.is_empty())?;
        let (offset, last) = (number(cells.get(self.offset)?)?, number(cells.get(self.length)?)?);
        Some((path, offset, if self.is_end { last.checked_sub(offset)? } else { last }))
    }
}

fn number(cell: &[u8]) -> Option<u64> {
    str::from_utf8(without_zero_fraction(cell)).ok()?.parse().ok()
}

/// The last two words, and before them a path that may have spaces.
fn words(line: &[u8]) -> Vec<Vec<u8>> {
    let (mut rest, mut cells) = (trim(line), Vec::new());
    while cells.len() < 2
        && let Some(space) = rest.iter().rposition(u8::is_ascii_whitespace)
    {
        cells.insert(0, rest[space + 1..].to_vec());
        rest = trim(&rest[..space]);
    }
    cells.insert(0, unquote(rest).to_vec());
    cells
}

/// Each row's line number and cells.
fn rows(text: &[u8]) -> Box<dyn Iterator<Item = (u64, Vec<Vec<u8>>)> + '_> {
    let head = &text[..text.len().min(HEAD_BYTES)];
    let has_numbers = |row: &foreread_text::Row| row.cells().filter_map(number).count() >= 2;
    let dialect = Dialect::sniff(head, |row| has_numbers(row).into());
    if let Some(dialect) = dialect.filter(|dialect| dialect.rows(head).any(|row| has_numbers(&row))) {
        return Box::new(dialect.rows(text).map(|row| (row.line, row.cells().map(Vec::from).collect())));
    }
    let mut lines = Lines::new(text, usize::MAX);
    Box::new(std::iter::from_fn(move || lines.next_line().ok()?.map(|line| (line.number, words(&line.text)))))
}

impl RangeList {
    /// `-` is stdin.
    pub fn read(file: &Path) -> anyhow::Result<RangeList> {
        let is_stdin = file == Path::new("-");
        let name = if is_stdin { "stdin".to_owned() } else { shown(file) };
        let unreadable = || format!("cannot read {name}; name a list's file, or - for stdin");
        let input: Box<dyn Read> = if is_stdin {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(file).with_context(unreadable)?)
        };
        let mut text = Vec::new();
        let input = foreread_text::open(input).with_context(unreadable)?;
        input.take(MAX_PATH_BYTES as u64 + 1).read_to_end(&mut text).with_context(unreadable)?;
        ensure!(text.len() <= MAX_PATH_BYTES, "{name} is over 1 GiB; split it");
        let home = resolve(file).ok().filter(|_| !is_stdin).and_then(|path| Some(path.parent()?.to_owned()));
        Ok(RangeList { home, ..RangeList::parse(name, &text)? })
    }

    fn parse(name: String, text: &[u8]) -> anyhow::Result<RangeList> {
        let mut list = RangeList { name, ..RangeList::default() };
        let mut indices: HashMap<Vec<u8>, u32> = HashMap::new();
        let (mut columns, mut titles) = (None, 0);
        let is_blank = |cells: &[Vec<u8>]| is_comment(&cells.join(&b' ')) || cells.iter().all(Vec::is_empty);
        for (line, cells) in rows(text).filter(|(_, cells)| !is_blank(cells)) {
            // Files that were joined repeat their header.
            if let Some(header) = Columns::from_header(&cells) {
                columns = Some(header);
                continue;
            }
            columns = columns.or_else(|| Columns::from_row(&cells));
            if columns.is_none() && titles < MAX_TITLE_LINES {
                titles += 1;
                continue;
            }
            let Some((path, offset, length)) = columns.and_then(|columns| columns.range(&cells)) else {
                let text = cells.join(&b' ');
                let text = printable(&text[..text.len().min(QUOTED_BYTES)]);
                bail!(
                    "{}, line {line}: '{text}' is not a range; write a path, an offset and a length",
                    list.name
                );
            };
            ensure!(list.ranges.len() < MAX_ITEMS, "{} has over {MAX_ITEMS} ranges; split it", list.name);
            let path = *indices.entry(path.to_vec()).or_insert_with(|| {
                list.paths.push((path.to_vec(), line));
                list.paths.len() as u32 - 1
            });
            // The mount would take a length of 0 for the whole file.
            if length > 0 {
                list.ranges.push(PathRange { path, offset, length });
            }
        }
        ensure!(
            !list.ranges.is_empty(),
            "{} has no ranges; write a path, an offset and a length to a line",
            list.name
        );
        Ok(list)
    }

    /// Relative paths start from `given`, the current directory or the list's own. A path may also name a file by its
    /// place in `source`.
    pub fn into_hint(self, given: &Path, mount: &MountEntry, source: &Path) -> anyhow::Result<PathHint> {
        let given = if given.is_file() { given.parent().unwrap_or(given) } else { given };
        let current = std::env::current_dir().ok();
        let bases: Vec<&Path> =
            [Some(given), current.as_deref(), self.home.as_deref()].into_iter().flatten().collect();
        let (mut paths, mut missing) = (Vec::new(), Vec::new());
        for (text, line) in &self.paths {
            let written = Path::new(OsStr::from_bytes(text));
            let found = bases.iter().map(|base| base.join(written)).find(|path| path.is_file());
            let quoted = || format!("{}, line {line}: '{}'", self.name, shown(written));
            if found.is_none() {
                missing.push(quoted());
            }
            let path = resolve(&found.unwrap_or_else(|| given.join(written))).with_context(quoted)?;
            let inner = mount.inner_path(&path).or_else(|| Some(path.strip_prefix(source).ok()?.into()));
            paths.push(inner.with_context(|| {
                format!("{} is not in the mount at {}; list only its files", quoted(), shown(&mount.point))
            })?);
        }
        if let Some(first) = missing.first() {
            ensure!(
                missing.len() < paths.len(),
                "{first} is not a file, nor is any other; check where the list starts from"
            );
            let _ = writeln!(
                io::stderr(),
                "foreread: {} of {} files not found; the first is {first}",
                missing.len(),
                paths.len()
            );
        }
        Ok(PathHint::Ranges { paths, ranges: self.ranges })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_may_be_written_in_many_ways() {
        for text in [
            "a b.bin 0 10\nc.bin  4096\t20\na b.bin 30 5",
            "# the first epoch\r\n\"a b.bin\",0,10\r\n\r\nc.bin, 4096, 20\r\nempty,1,0\r\na b.bin,30.0,5\r\n,,\r\n",
            "Epoch 1\npath\toffset\tlength\na b.bin\t0\t10\nc.bin\t4096\t20\npath\toffset\tlength\na b.bin\t30\t5\n",
            ",Size,File,Offset\n0,10,a b.bin,0\n1,20,c.bin,4096\n2,5,a b.bin,30\n",
            "shard;start;end;label\na b.bin;0;10;1\nc.bin;4096;4116;2\na b.bin;30;35;3\n",
        ] {
            let list = RangeList::parse("list".into(), text.as_bytes()).unwrap();
            let named =
                |range: &PathRange| (&list.paths[range.path as usize].0[..], range.offset, range.length);
            let ranges: Vec<_> = list.ranges.iter().map(named).collect();
            assert_eq!(
                ranges,
                [(&b"a b.bin"[..], 0, 10), (b"c.bin", 4096, 20), (b"a b.bin", 30, 5)],
                "{text}"
            );
        }
    }

    #[test]
    fn a_bad_line_is_refused_by_its_number() {
        let refusal =
            |text: &str| RangeList::parse("list".into(), text.as_bytes()).err().unwrap().to_string();
        assert!(refusal("a 0 10\nb -4 10\n").contains("line 2: 'b -4 10' is not a range"));
        assert!(refusal("path,start,end\na,0,10\na,10,5\n").contains("line 3"));
        assert!(refusal("a.bin\nb.bin\n").contains("has no ranges"));
    }
}
