//! Lists that users give in a file or on stdin: one item to a line.
//!
//! Lines may end as on any system, and blank ones, `#` comments, and spaces or quotes around an item are
//! dropped. A list that holds NUL bytes, as from `find -print0`, is split at those and taken literally.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use foreread_proto::control::{MAX_ITEMS, MAX_PATH_BYTES};
use foreread_proto::text::printable;

use crate::mount_table::{MountEntry, MountTable};
use crate::paths::{exists, normalize, resolve, shown};
use crate::typed_text;

/// How many relative paths are tried to find the directory that a list starts from. Each costs a lookup.
const BASE_PROBES: usize = 16;

/// How much of a bad item an error quotes.
const QUOTED_BYTES: usize = 200;

pub struct List {
    name: String,
    /// The directory that the list's file is in.
    home: Option<PathBuf>,
    text: Vec<u8>,
}

impl List {
    /// `-` is stdin.
    pub fn read(path: &Path) -> anyhow::Result<List> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "stdin".to_owned() } else { shown(path) };
        let too_long = || format!("{name} is over 1 GiB or {MAX_ITEMS} lines; split it");
        let unreadable = |error| anyhow!("cannot read {name}: {error}; name a list's file, or - for stdin");
        let input: Box<dyn Read> = match is_stdin {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(path).map_err(unreadable)?),
        };
        let size = if is_stdin { 0 } else { rustix::fs::stat(path).map_or(0, |stat| stat.st_size as u64) };
        ensure!(size <= MAX_PATH_BYTES as u64, too_long());
        let mut text = Vec::new();
        input.take(MAX_PATH_BYTES as u64 + 1).read_to_end(&mut text).map_err(unreadable)?;
        ensure!(text.len() <= MAX_PATH_BYTES, too_long());
        let home = resolve(path).ok().filter(|_| !is_stdin).and_then(|path| Some(path.parent()?.to_owned()));
        let list = List { name: name.clone(), home, text: typed_text::decode(text) };
        let items = list.items().count();
        ensure!(items <= MAX_ITEMS, too_long());
        ensure!(items > 0, "{name} is empty; write one item to a line");
        Ok(list)
    }

    /// Each item with the number of its line.
    fn items(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let separator = [0, b'\n'].into_iter().find(|byte| self.text.contains(byte)).unwrap_or(b'\r');
        let lines = self.text.split(move |&byte| byte == separator);
        let items = lines.map(move |line| if separator == 0 { line } else { tidy(line) });
        (1..).zip(items).filter(|(_, item)| !item.is_empty())
    }

    fn bad_item(&self, line: usize, item: &[u8], cause: &str) -> anyhow::Error {
        anyhow!("{}, line {line}: '{}' {cause}", self.name, printable(&item[..item.len().min(QUOTED_BYTES)]))
    }

    pub fn indices(&self) -> anyhow::Result<Vec<u32>> {
        let index = |(line, item)| {
            let number = std::str::from_utf8(item).ok().and_then(|text| text.parse().ok());
            number
                .ok_or_else(|| self.bad_item(line, item, "is not an index; write one whole number to a line"))
        };
        self.items().map(index).collect()
    }

    /// The directory that relative paths start from: the first, of `given`, the current one and the list's
    /// own, in which the list's first files exist.
    fn base(&self, given: Option<&Path>) -> anyhow::Result<PathBuf> {
        let current = std::env::current_dir().ok();
        let candidates: Vec<&Path> =
            [given, current.as_deref(), self.home.as_deref()].into_iter().flatten().collect();
        let paths = self.items().map(|(_, item)| as_path(item));
        let mut probes = paths.filter(|path| path.is_relative()).take(BASE_PROBES);
        let found = probes.find_map(|path| candidates.iter().find(|base| exists(&base.join(path))));
        Ok(found.or(candidates.first()).context("the current directory is gone; change to another")?.into())
    }

    /// The mount that holds the list's first path.
    pub fn mount(&self, mounts: &MountTable) -> anyhow::Result<MountEntry> {
        let first = self.items().next().map(|(_, item)| as_path(item)).unwrap_or(Path::new(""));
        Ok(mounts.find(&self.base(None)?.join(first))?.0)
    }

    /// The paths, relative to the root of the mount, whose files they may also name by their place in
    /// `source`. No file is looked up, since each lookup could be a round trip.
    pub fn paths(
        &self,
        mount: &MountEntry,
        source: &Path,
        given: Option<&Path>,
    ) -> anyhow::Result<Vec<PathBuf>> {
        let base = self.base(given)?;
        let inside =
            |path: &Path| mount.inner_path(path).or_else(|| Some(path.strip_prefix(source).ok()?.into()));
        let mut resolved_parents = HashMap::new();
        let mut through_links = |path: &Path| {
            let parent = path.parent()?;
            let parent = resolved_parents.entry(parent.to_owned()).or_insert_with(|| resolve(parent).ok());
            inside(&parent.as_ref()?.join(path.file_name()?)).or_else(|| inside(&resolve(path).ok()?))
        };
        let outside = format!("is not in the mount at {}; list only its files", shown(&mount.point));
        let relative = |(line, item)| {
            let path = base.join(as_path(item));
            if path.as_os_str().len() >= libc::PATH_MAX as usize {
                return Err(self.bad_item(line, item, "is too long for a path; write one path to a line"));
            }
            inside(&normalize(&path))
                .or_else(|| through_links(&path))
                .ok_or_else(|| self.bad_item(line, item, &outside))
        };
        self.items().map(relative).collect()
    }
}

fn as_path(item: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(item))
}

fn tidy(line: &[u8]) -> &[u8] {
    match line.trim_ascii() {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner,
        // A name may begin with `#`, but hardly with a space after it.
        [b'#'] | [b'#', b' ', ..] => &[],
        item => item,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(text: &[u8]) -> List {
        List { name: "list".into(), home: None, text: typed_text::decode(text.to_vec()) }
    }

    fn paths(text: &[u8]) -> anyhow::Result<Vec<PathBuf>> {
        let mount = MountEntry {
            point: "/no/mount".into(),
            subtree: PathBuf::new(),
            fs_type: "fuse.foreread".into(),
            source: "/no/cache".into(),
        };
        list(text).paths(&mount, Path::new("/no/nas"), Some(Path::new("/no/mount/train")))
    }

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let utf16: Vec<u8> = "\u{feff}a b\r\n#c\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for text in [
            &b"a b\n#c"[..],
            b"\xef\xbb\xbfa b\r\n\r\n#c\r\n",
            b"a b\r#c\r",
            b"# My files\n  \"a b\" \n./#c\t\n",
            b"a b\0#c\0",
            b"/no/mount/train/a b\n/no/nas/val/../train/#c\n",
            &utf16,
        ] {
            assert_eq!(paths(text).unwrap(), [Path::new("train/a b"), Path::new("train/#c")], "{text:?}");
        }
    }

    #[test]
    fn nul_separated_names_are_literal() {
        assert_eq!(paths(b" a\n\xff\0").unwrap(), [as_path(b"train/ a\n\xff")]);
    }

    #[test]
    fn a_bad_item_names_its_line() {
        assert!(paths(b"a\n\n../../b\n").unwrap_err().to_string().contains("line 3: '../../b' is not in"));
        assert_eq!(list(b"3\r\n 1\r\n").indices().unwrap(), [3, 1]);
        assert!(list(b"3\n-1\n").indices().unwrap_err().to_string().contains("line 2: '-1'"));
    }
}
