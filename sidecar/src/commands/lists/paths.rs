//! A list of paths. A few lookups tell which part of each line is the path, and where the paths start from.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use foreread_host::mount_table::{MountEntry, MountTable};
use foreread_host::paths::{exists, normalize, resolve, shown};
use foreread_predictor::index::PassedOver;
use foreread_text::{Layout, from_windows_1252, has_extension, is_path_header};
use rustix::fs::FileType;

use super::existence::Existence;
use super::list::{List, MAX_TITLE_LINES};
use super::reading::{Item, Reading};

/// How many of a reading's first items are looked up. Each lookup could be a round trip.
const PROBES: usize = 24;

pub struct PathList {
    list: List,
    reading: Reading,
    /// The directory that relative paths start from.
    base: PathBuf,
    /// They are left out wherever they stand, since files that were joined repeat them.
    headings: Vec<Item>,
    /// Whether the list's names are as Windows spells them.
    is_from_windows: bool,
}

/// What looking up a reading's first items found.
struct Trial {
    base: PathBuf,
    items: Vec<(Item, Option<FileType>)>,
}

impl Trial {
    /// Relative paths start from the first of `bases` in which the first of them exists.
    fn new(items: impl Iterator<Item = Item>, bases: &[PathBuf]) -> Trial {
        // There may be any number of comments at the top.
        let items: Vec<Item> = items.filter(|item| !item.text.starts_with(b"#")).take(PROBES).collect();
        let kind = |base: &Path, item: &Item| {
            let stat = |text: &[u8]| rustix::fs::stat(base.join(as_path(text))).ok();
            let stat = stat(&item.text).or_else(|| stat(&from_windows(&item.text)?))?;
            Some(FileType::from_raw_mode(stat.st_mode))
        };
        let mut relative = items.iter().filter(|item| as_path(&item.text).is_relative());
        let found = relative.find_map(|item| bases.iter().find(|base| kind(base, item).is_some()));
        let base = found.unwrap_or(&bases[0]).clone();
        let kinds: Vec<_> = items.iter().map(|item| kind(&base, item)).collect();
        Trial { base, items: items.into_iter().zip(kinds).collect() }
    }

    fn found(&self) -> impl Iterator<Item = &Item> {
        self.items.iter().filter(|(_, kind)| kind.is_some()).map(|(item, _)| item)
    }

    fn files(&self) -> usize {
        self.items.iter().filter(|(_, kind)| *kind == Some(FileType::RegularFile)).count()
    }

    fn finds_most(&self) -> bool {
        self.found().count() * 2 > self.items.len()
    }

    /// Whether the text is a heading or the like. If it looks like the paths, it is a file that is missing.
    fn is_unlike_paths(&self, text: &[u8]) -> bool {
        let lacks = |mark: fn(&[u8]) -> bool| !mark(text) && self.found().all(|item| mark(&item.text));
        let is_odd = lacks(has_extension) || (!has_extension(text) && lacks(|text| text.contains(&b'/')));
        self.found().next().is_some() && (is_odd || is_path_header(text))
    }

    /// The titles and headers before the first path, and a table's row of totals.
    fn headings(&self, reading: &Reading, text: &[u8]) -> Vec<Item> {
        let leading = self.items.iter().take_while(|(_, kind)| kind.is_none()).map(|(item, _)| item.clone());
        let last = matches!(reading, Reading::Cell(Layout::Table(_), _))
            .then(|| reading.items(text).last())
            .flatten();
        let total = last.filter(|item| !exists(&self.base.join(as_path(&item.text))));
        leading.take(MAX_TITLE_LINES).chain(total).filter(|item| self.is_unlike_paths(&item.text)).collect()
    }
}

impl PathList {
    /// Relative paths start from `given`, the current directory or the list's own.
    pub fn read(file: &Path, given: Option<&Path>) -> anyhow::Result<PathList> {
        let paths = PathList::new(List::read(file)?, given)?;
        for heading in paths.headings.iter().filter(|heading| !is_path_header(&heading.text)) {
            let quoted = paths.list.quote(&paths.reading, heading);
            let _ = writeln!(io::stderr(), "foreread: {quoted} is taken as a heading");
        }
        Ok(paths)
    }

    pub(super) fn new(list: List, given: Option<&Path>) -> anyhow::Result<PathList> {
        let bases = bases(&list, given)?;
        ensure!(list.text.iter().any(|byte| *byte != 0 && !byte.is_ascii_whitespace()), list.empty());
        let (reading, trial) = choose(&list, &bases)?;
        let headings = trial.headings(&reading, &list.text);
        let is_from_windows = is_from_windows(&reading, &list.text, &trial.base);
        Ok(PathList { list, reading, base: trial.base, headings, is_from_windows })
    }

    /// For paths that have been taken from the list already. None of them is left out.
    pub(super) fn of_items(list: List, items: Vec<Item>, given: &Path) -> anyhow::Result<PathList> {
        let reading = Reading::Taken(items);
        let base = Trial::new(reading.items(&list.text), &bases(&list, Some(given))?).base;
        let is_from_windows = is_from_windows(&reading, &list.text, &base);
        Ok(PathList { list, reading, base, headings: Vec::new(), is_from_windows })
    }

    /// Each item with its absolute path.
    fn items(&self) -> impl Iterator<Item = (Item, PathBuf)> {
        let is_heading = |item: &Item| self.headings.iter().any(|heading| heading.text == item.text);
        let items = self.reading.items(&self.list.text).filter(move |item| !is_heading(item));
        let located = items.map(|item| {
            let respelled = self.is_from_windows.then(|| from_windows(&item.text)).flatten();
            let path = self.base.join(as_path(respelled.as_ref().unwrap_or(&item.text)));
            (item, path)
        });
        // A line such as `#old.jpg` is a comment, unless a file has that name.
        let has_comments = !matches!(self.reading, Reading::Literal | Reading::Column(_) | Reading::Taken(_));
        let mut existence = Existence::default();
        located
            .filter(move |(item, path)| !(has_comments && item.text.starts_with(b"#")) || existence.of(path))
    }

    /// The mount that holds the list's first path.
    pub fn mount(&self, mounts: &MountTable) -> anyhow::Result<MountEntry> {
        let (_, first) = self.items().next().with_context(|| self.list.empty())?;
        Ok(mounts.find(&first)?.0)
    }

    /// The paths, relative to the root of the mount, whose files they may also name by their place in `source`.
    pub fn paths(&self, mount: &MountEntry, source: &Path) -> anyhow::Result<Vec<PathBuf>> {
        let paths: Vec<_> =
            self.inner_paths(mount, source).map(|found| Ok(found?.1)).collect::<anyhow::Result<_>>()?;
        ensure!(!paths.is_empty(), self.list.empty());
        Ok(paths)
    }

    /// Says which line is the first that names nothing in the mount.
    pub fn first_missing(&self, mount: &MountEntry, source: &Path) -> Option<String> {
        let (item, path) = self.missing(mount, source).next()?;
        let quoted = self.list.quote(&self.reading, &item);
        Some(format!("{quoted} is the first path that is missing, at {}", shown(&path)))
    }

    pub fn count_missing(&self, mount: &MountEntry, source: &Path) -> u64 {
        self.missing(mount, source).count() as u64
    }

    fn missing(&self, mount: &MountEntry, source: &Path) -> impl Iterator<Item = (Item, PathBuf)> {
        let mut existence = Existence::default();
        self.inner_paths(mount, source).flatten().filter_map(move |(item, inner)| {
            let path = mount.point.join(inner.strip_prefix(&mount.subtree).ok()?);
            (!existence.of(&path)).then_some((item, path))
        })
    }

    /// It looks no file up, since each lookup could be a round trip.
    fn inner_paths(
        &self,
        mount: &MountEntry,
        source: &Path,
    ) -> impl Iterator<Item = anyhow::Result<(Item, PathBuf)>> {
        let inside = move |path: &Path| {
            mount.inner_path(path).or_else(|| Some(path.strip_prefix(source).ok()?.into()))
        };
        let mut resolved_parents = HashMap::new();
        let mut through_links = move |path: &Path| {
            let parent = path.parent()?;
            let parent = resolved_parents.entry(parent.to_owned()).or_insert_with(|| resolve(parent).ok());
            inside(&parent.as_ref()?.join(path.file_name()?)).or_else(|| inside(&resolve(path).ok()?))
        };
        self.items().map(move |(item, path)| {
            let quoted = || self.list.quote(&self.reading, &item);
            if path.as_os_str().len() >= libc::PATH_MAX as usize {
                bail!("{} is too long for a path; write one path to a line", quoted());
            }
            let outside = || {
                anyhow!("{} is not in the mount at {}; list only its files", quoted(), shown(&mount.point))
            };
            let inner = inside(&normalize(&path)).or_else(|| through_links(&path)).ok_or_else(outside)?;
            Ok((item, inner))
        })
    }
}

/// Where relative paths may start from, the likeliest first.
fn bases(list: &List, given: Option<&Path>) -> anyhow::Result<Vec<PathBuf>> {
    let bases = [given.map(Path::to_owned), std::env::current_dir().ok(), list.home.clone()];
    let bases: Vec<PathBuf> = bases.into_iter().flatten().collect();
    ensure!(!bases.is_empty(), "the current directory is gone; change to another");
    Ok(bases)
}

/// The plain reading if most of its first items exist, or else the one that finds the most files.
fn choose(list: &List, bases: &[PathBuf]) -> anyhow::Result<(Reading, Trial)> {
    let (opening, skipped) = list.opening();
    let with_trial = |reading: Reading| {
        let renumbered = |item: Item| Item { number: item.number + skipped, ..item };
        let trial = Trial::new(reading.items(opening).map(renumbered), bases);
        (reading, trial)
    };
    let mut best = with_trial(Reading::plain(&list.text));
    if best.1.finds_most() {
        return Ok(best);
    }
    let others = match Reading::others(&list.text, opening) {
        Ok(others) => others,
        Err(_) if best.1.found().next().is_some() => return Ok(best),
        Err(PassedOver(why)) => bail!("cannot use {}: {why}; write one path to a line", list.name),
    };
    let score = |trial: &Trial| (trial.files(), trial.found().count());
    for (at, other) in others.into_iter().map(with_trial).enumerate() {
        // A label or a word may be a directory's name by chance.
        let is_credible = other.1.files() > 0 || other.1.finds_most();
        // Where nothing is found, an error should quote a cell and not a line of JSON.
        let is_first_column = at == 0 && matches!(other.0, Reading::Column(_)) && score(&best.1) == (0, 0);
        if is_first_column || (is_credible && score(&other.1) > score(&best.1)) {
            best = other;
        }
    }
    Ok(best)
}

/// Whether some name is found only once it is respelled.
fn is_from_windows(reading: &Reading, text: &[u8], base: &Path) -> bool {
    if !text.contains(&b'\\') && str::from_utf8(text).is_ok() {
        return false;
    }
    let is_there = |name: &[u8]| exists(&base.join(as_path(name)));
    let respelled = reading.items(text).filter_map(|item| Some((from_windows(&item.text)?, item.text)));
    respelled.take(PROBES).any(|(respelled, raw)| !is_there(&raw) && is_there(&respelled))
}

/// The name with slashes and in UTF-8, if it has backslashes or another encoding.
fn from_windows(name: &[u8]) -> Option<Vec<u8>> {
    let recoded = from_windows_1252(name);
    let bytes = recoded.as_deref().map_or(name, str::as_bytes);
    (recoded.is_some() || name.contains(&b'\\'))
        .then(|| bytes.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect())
}

fn as_path(item: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(item))
}
