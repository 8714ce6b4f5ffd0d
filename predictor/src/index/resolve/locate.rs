//! Looks each row of a column up in the tree.

use std::collections::BTreeSet;

use foreread_text::from_windows_1252;
use hashbrown::HashMap;

use super::fit::{Base, Fit, Naming, split_number, split_path, stem};
use crate::index::names::{self, trim_zeros};
use crate::index::{Column, samples};
use crate::tree::Tree;
use crate::{FileId, Kind};

/// Bare names are searched for this far below the samples' common directory, as in `a/b/c/abcdef.jpg`.
const MAX_SEARCH_DEPTH: usize = 3;

/// Spells out the names that a cell may stand for.
struct Speller<'a> {
    naming: &'a Naming,
    /// With their dots: those of the samples, then the rest of their family.
    extensions: Vec<Vec<u8>>,
    digits: usize,
}

impl<'a> Speller<'a> {
    fn new(tree: &Tree, naming: &'a Naming, samples: &[FileId]) -> Self {
        let names = || samples.iter().map(|&file| tree.name(file));
        let seen = names().map(|name| name[stem(name).len()..].to_vec());
        let family = names().find_map(|name| names::family(names::extension(name)));
        let kin =
            family.into_iter().flat_map(|family| family.0.split(' ')).map(|e| format!(".{e}").into_bytes());
        let mut extensions: Vec<Vec<u8>> = Vec::new();
        for extension in seen.chain(kin) {
            if !extensions.contains(&extension) {
                extensions.push(extension);
            }
        }
        let digits = names().filter_map(split_number).map(|[_, digits, _]| digits.len()).min().unwrap_or(1);
        Speller { naming, extensions, digits }
    }

    fn find(&self, text: &[u8], lookup: impl Fn(&[u8]) -> Option<FileId>) -> Option<FileId> {
        let with_extension = |stem: &[u8]| self.extensions.iter().find_map(|e| lookup(&[stem, e].concat()));
        match self.naming {
            Naming::Whole => lookup(text),
            Naming::Stem => with_extension(text),
            Naming::OtherExtension => with_extension(stem(text)),
            Naming::Number { before, after } => {
                let digits = trim_zeros(text);
                let padded = |width: usize| {
                    let zeros = vec![b'0'; width.saturating_sub(digits.len())];
                    lookup(&[before, &zeros[..], digits, after].concat())
                };
                padded(self.digits).or_else(|| padded(1))
            }
        }
    }
}

/// The file of each row, or else the directories that must be listed to tell.
pub fn rows(
    tree: &Tree,
    column: &Column,
    fit: &Fit,
    samples: &[FileId],
) -> Result<Vec<Option<FileId>>, Vec<FileId>> {
    let speller = Speller::new(tree, &fit.naming, samples);
    let Some(base) = fit.base else { return search(tree, column, &speller, samples) };
    let mut unlisted = BTreeSet::new();
    let mut parts = Vec::new();
    let mut rows = Vec::new();
    for cell in column.rows() {
        split_path(cell, &mut parts);
        let file = descend(tree, base, &parts, &speller).or_else(|dir| {
            let text = from_windows_1252(cell).ok_or(dir)?;
            let mut parts = Vec::new();
            split_path(text.as_bytes(), &mut parts);
            descend(tree, base, &parts, &speller)
        });
        unlisted.extend(file.err().flatten().filter(|&dir| tree.listing(dir).is_none()));
        rows.push(file.ok());
    }
    if unlisted.is_empty() { Ok(rows) } else { Err(unlisted.into_iter().collect()) }
}

/// The file, or else the directory in which a name was not found.
fn descend(tree: &Tree, base: Base, parts: &[&[u8]], speller: &Speller) -> Result<FileId, Option<FileId>> {
    let (name, dirs) = parts.get(base.dropped..).and_then(<[_]>::split_last).ok_or(None)?;
    let is_dir = |id: &FileId| tree.kind(*id) == Some(Kind::Dir);
    let mut dir = base.dir;
    for name in dirs {
        dir = Some(tree.child(dir, name).ok_or(dir)?).filter(is_dir).ok_or(None)?;
    }
    speller.find(name, |name| tree.child(dir, name).filter(|id| !is_dir(id))).ok_or(Some(dir))
}

/// Finds each name wherever it lies, if no two files share it.
fn search(
    tree: &Tree,
    column: &Column,
    speller: &Speller,
    samples: &[FileId],
) -> Result<Vec<Option<FileId>>, Vec<FileId>> {
    let Some(&(home, _)) = samples::homes(tree, samples).first() else { return Ok(Vec::new()) };
    let depth = samples.iter().filter_map(|&file| samples::depth_below(tree, home, file)).max();
    let Some(depth) = depth.filter(|&depth| depth <= MAX_SEARCH_DEPTH) else { return Ok(Vec::new()) };
    let dirs = samples::dirs_below(tree, home, depth)?;
    let mut by_name: HashMap<&[u8], Option<FileId>> = HashMap::new();
    for file in dirs.into_iter().filter_map(|dir| tree.listing(dir)).flatten() {
        if tree.kind(file) != Some(Kind::Dir) {
            by_name.entry(tree.name(file)).and_modify(|shared| *shared = None).or_insert(Some(file));
        }
    }
    let lookup = |name: &[u8]| by_name.get(name).copied().flatten();
    if !samples::is_most(samples.iter().filter_map(|&file| lookup(tree.name(file))).count(), samples.len()) {
        return Ok(Vec::new());
    }
    let mut parts = Vec::new();
    let find = |cell| {
        split_path(cell, &mut parts);
        speller.find(parts.last()?, lookup)
    };
    Ok(column.rows().map(find).collect())
}
