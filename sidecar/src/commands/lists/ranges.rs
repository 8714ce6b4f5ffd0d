//! The list that `hint --ranges` reads: a path, an offset and a length to a line, as a table or as plain words.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{bail, ensure};
use foreread_text::{
    Dialect, HEAD_BYTES, Lines, Row, has_extension, header_key, is_comment, is_path_header, trim, unquote,
    without_zero_fraction,
};
use foreread_volume::steer::PathRange;

use super::list::{List, MAX_TITLE_LINES};
use super::paths::PathList;
use super::reading::{Item, Reading};

/// In each list of headers, the clearest comes first. A `size` beside a `length` is the file's.
const OFFSET_HEADERS: [&str; 5] = ["offset", "start", "begin", "position", "pos"];
const LENGTH_HEADERS: [&str; 5] = ["length", "len", "nbytes", "bytes", "size"];
const END_HEADERS: [&str; 2] = ["end", "stop"];

pub struct RangeList {
    /// Each path once.
    pub paths: PathList,
    pub ranges: Vec<PathRange>,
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
        let keys: Vec<String> = cells.iter().map(|cell| header_key(cell)).collect();
        let find = |names: &[&str]| names.iter().find_map(|name| keys.iter().position(|key| key == name));
        let (offset, end) = (find(&OFFSET_HEADERS)?, find(&END_HEADERS));
        let path = cells.iter().position(|cell| is_path_header(cell)).or(offset.checked_sub(1))?;
        Some(Columns { path, offset, length: end.or_else(|| find(&LENGTH_HEADERS))?, is_end: end.is_some() })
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
    let cells = |row: &Row| row.cells().map(Vec::from).collect::<Vec<_>>();
    let fits = |row: &Row| {
        row.cells().filter_map(number).count() >= 2 || Columns::from_header(&cells(row)).is_some()
    };
    let dialect = Dialect::sniff(head, |row| fits(row).into());
    if let Some(dialect) = dialect.filter(|dialect| dialect.rows(head).any(|row| fits(&row))) {
        return Box::new(dialect.rows(text).map(move |row| (row.line, cells(&row))));
    }
    let mut lines = Lines::new(text, usize::MAX);
    Box::new(std::iter::from_fn(move || lines.next_line().ok()?.map(|line| (line.number, words(&line.text)))))
}

impl RangeList {
    /// `-` is stdin. Relative paths start from `given`, the current directory or the list's own.
    pub fn read(file: &Path, given: &Path) -> anyhow::Result<RangeList> {
        let list = List::read(file)?;
        let (paths, ranges) = parse(&list)?;
        Ok(RangeList { paths: PathList::of_items(list, paths, given)?, ranges })
    }
}

/// Each path once, with the first line that has it, and the ranges.
fn parse(list: &List) -> anyhow::Result<(Vec<Item>, Vec<PathRange>)> {
    let (mut paths, mut ranges) = (Vec::new(), Vec::new());
    let mut indices: HashMap<Vec<u8>, u32> = HashMap::new();
    let (mut columns, mut titles) = (None, 0);
    let is_blank = |cells: &[Vec<u8>]| is_comment(&cells.join(&b' ')) || cells.iter().all(Vec::is_empty);
    for (number, cells) in rows(&list.text).filter(|(_, cells)| !is_blank(cells)) {
        // Files that were joined repeat their header.
        if let Some(header) = Columns::from_header(&cells) {
            columns = Some(header);
            continue;
        }
        columns = columns.or_else(|| Columns::from_row(&cells));
        // A line that begins with a file's name is a range with a bad number, and no title.
        if columns.is_none() && titles < MAX_TITLE_LINES && !has_extension(&cells[0]) {
            titles += 1;
            continue;
        }
        let Some((path, offset, length)) = columns.and_then(|columns| columns.range(&cells)) else {
            let quoted = list.quote(&Reading::Lines, &Item { number, text: cells.join(&b' ') });
            bail!("{quoted} is not a range; write a path, an offset and a length, in plain digits");
        };
        let path = *indices.entry(path.to_vec()).or_insert_with(|| {
            paths.push(Item { number, text: path.to_vec() });
            paths.len() as u32 - 1
        });
        // The mount would take a length of 0 for the whole file.
        if length > 0 {
            ranges.push(PathRange { path, offset, length });
        }
    }
    ensure!(
        !ranges.is_empty(),
        "{} has no ranges; write a path, an offset and a length to a line",
        list.name
    );
    Ok((paths, ranges))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> anyhow::Result<(Vec<Item>, Vec<PathRange>)> {
        parse(&List { name: "list".into(), home: None, text: text.into() })
    }

    #[test]
    fn a_list_may_be_written_in_many_ways() {
        for text in [
            "a b.bin 0 10\nc.bin  4096\t20\na b.bin 30 5",
            "# the first epoch\r\n\"a b.bin\",0,10\r\n\r\nc.bin, 4096, 20\r\nempty,1,0\r\na b.bin,30.0,5\r\n,,\r\n",
            "Epoch 1\npath\toffset\tlength\na b.bin\t0\t10\nc.bin\t4096\t20\npath\toffset\tlength\na b.bin\t30\t5\n",
            ",Size,File,Offset\n0,10,a b.bin,0\n1,20,c.bin,4096\n2,5,a b.bin,30\n",
            "shard;start;end;label\na b.bin;0;10;1\nc.bin;4096;4116;2\na b.bin;30;35;3\n",
            "file,size,offset,length\na b.bin,99,0,10\nc.bin,9999,4096,20\na b.bin,99,30,5\n",
            "file,size,start,end\na b.bin,99,0,10\nc.bin,9999,4096,4116\na b.bin,99,30,35\n",
        ] {
            let (paths, ranges) = parsed(text).unwrap();
            let named =
                |range: &PathRange| (&paths[range.path as usize].text[..], range.offset, range.length);
            let ranges: Vec<_> = ranges.iter().map(named).collect();
            assert_eq!(
                ranges,
                [(&b"a b.bin"[..], 0, 10), (b"c.bin", 4096, 20), (b"a b.bin", 30, 5)],
                "{text}"
            );
        }
    }

    #[test]
    fn a_bad_line_is_refused_by_its_number() {
        let refusal = |text: &str| parsed(text).err().unwrap().to_string();
        assert!(refusal("a 0 10\nb -4 10\n").contains("line 2: 'b -4 10' is not a range"));
        assert!(refusal("path,start,end\na,0,10\na,10,5\n").contains("line 3"));
        assert!(refusal("a.bin\nb.bin\n").contains("line 1: 'a.bin' is not a range"));
        assert!(refusal("a.bin 1,024 10\na.bin 0 10\n").contains("line 1"));
        assert!(refusal("path,offset,length\na.bin,1.23E+06,\"4,096\"\n").contains("line 2"));
        assert!(refusal("path,offset,length\n").contains("has no ranges"));
    }
}
