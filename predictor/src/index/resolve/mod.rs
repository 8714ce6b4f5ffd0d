//! Lists made from a manifest.
//!
//! The script joins one column's cells with a directory that only it knows. The opens give both away: the
//! column is the one that holds their names, and the directory is what their paths have beyond the cells.

mod fit;
mod locate;

use hashbrown::{HashMap, HashSet};

use self::fit::Fit;
use super::{Candidates, Column, Manifest, samples};
use crate::FileId;
use crate::tree::Tree;

/// A fit is checked against every row for each sample of the same name, so few samples are used.
const MAX_SAMPLES: usize = 32;
/// Fewer samples than this can share a class by chance, and so say nothing of a split.
const MIN_SAMPLES_FOR_SPLIT: usize = 4;

/// The lists in the manifest `file`, with the path column and base directory that fit `opened`.
pub fn from_manifest(tree: &Tree, file: FileId, manifest: &Manifest, opened: &[FileId]) -> Candidates {
    let mut samples = samples::pick(tree, opened);
    samples.retain(|&sample| sample != file);
    let samples = &samples[samples.len().saturating_sub(MAX_SAMPLES)..];
    let mut found = Candidates::default();
    let fits = manifest.columns.iter().filter_map(|column| Some((column, Fit::find(tree, column, samples)?)));
    let mut fits: Vec<(&Column, Fit)> = fits.collect();
    // A column of row numbers can fit numbered files too, so it counts only where no column has the names.
    if fits.iter().any(|(_, fit)| !fit.is_by_number()) {
        fits.retain(|(_, fit)| !fit.is_by_number());
    }

    let mut variants: Vec<(usize, String, Vec<FileId>)> = Vec::new();
    for (column, fit) in fits {
        let row_count = column.rows().count();
        let is_beside = |other: &&Column| !std::ptr::eq(*other, column) && other.rows().count() == row_count;
        let beside: Vec<&Column> = manifest.columns.iter().filter(is_beside).collect();
        let joined = fit.base.is_none().then(|| with_directories(tree, column, &beside, samples)).flatten();
        let (paths, fit) = joined.as_ref().map_or((column, &fit), |(paths, fit)| (paths, fit));
        match locate::rows(tree, paths, fit, samples) {
            Err(unlisted) => found.ask_for(unlisted),
            Ok(rows) => {
                let label =
                    format!("{} {}", String::from_utf8_lossy(tree.name(file)).escape_debug(), column.label);
                let lists = readings(tree, &rows, &beside, samples).into_iter();
                variants.extend(lists.map(|(rank, how, files)| (rank, format!("{label}{how}"), files)));
            }
        }
    }
    variants.sort_by_key(|&(rank, ..)| rank);
    for (_, label, files) in variants {
        found.offer(tree, label, files);
    }
    found
}

/// The column with another one before it as its directory, as in `root/label/name`.
fn with_directories(
    tree: &Tree,
    names: &Column,
    beside: &[&Column],
    samples: &[FileId],
) -> Option<(Column, Fit)> {
    beside.iter().find_map(|dirs| {
        let mut paths = Column::default();
        for (dir, name) in dirs.rows().zip(names.rows()) {
            paths.cells.extend_from_slice(dir);
            paths.cells.push(b'/');
            paths.push(name);
        }
        let fit = Fit::find(tree, &paths, samples).filter(|fit| fit.base.is_some())?;
        Some((paths, fit))
    })
}

/// What scripts make of the rows, each with its rank and an ending for its label. `None` names no file.
fn readings(
    tree: &Tree,
    rows: &[Option<FileId>],
    beside: &[&Column],
    samples: &[FileId],
) -> Vec<(usize, &'static str, Vec<FileId>)> {
    let present: Vec<FileId> = rows.iter().flatten().copied().collect();
    let mut lists = Vec::new();
    for column in beside {
        let part = split(rows, column, samples).filter(|files| files.len() < present.len());
        lists.extend(part.map(|files| (0, ", one split", files)));
    }

    let mut seen = vec![false; tree.id_limit() as usize];
    let distinct: Vec<FileId> =
        present.iter().copied().filter(|file| !std::mem::replace(&mut seen[file.index()], true)).collect();
    let sorted = sorted_by_path(tree, &distinct);
    lists.extend([(1, "", present), (2, ", without repeats", distinct), (3, ", sorted", sorted)]);

    // A script that meets a missing file in mid-epoch commonly takes the next row in its place.
    let mut padded = Vec::with_capacity(rows.len());
    for (at, row) in rows.iter().skip_while(|row| row.is_none()).enumerate() {
        if let Some(file) = *row {
            padded.resize(at + 1, file);
        }
    }
    lists.push((4, ", with its missing files", padded));

    // Identical readings are the rule, and each would hold its memory until all columns are done.
    let mut distinct_lists: Vec<(usize, &str, Vec<FileId>)> = Vec::new();
    for list in lists {
        if distinct_lists.iter().all(|other| other.2 != list.2) {
            distinct_lists.push(list);
        }
    }
    distinct_lists
}

/// The rows that have the one value which all the samples have in `column`, as in `df[df.split == "train"]`.
fn split(rows: &[Option<FileId>], column: &Column, samples: &[FileId]) -> Option<Vec<FileId>> {
    let cells = || rows.iter().zip(column.rows()).filter_map(|(file, cell)| Some(((*file)?, cell)));
    let sampled: HashSet<FileId> = samples.iter().copied().collect();
    let values: Vec<&[u8]> =
        cells().filter(|(file, _)| sampled.contains(file)).map(|(_, cell)| cell).collect();
    let &value = values.first()?;
    (values.len() >= MIN_SAMPLES_FOR_SPLIT && values.iter().all(|&other| other == value))
        .then(|| cells().filter(|&(_, cell)| cell == value).map(|(file, _)| file).collect())
}

/// Ultralytics sorts the paths of a text list.
fn sorted_by_path(tree: &Tree, files: &[FileId]) -> Vec<FileId> {
    let mut dirs: HashMap<Option<FileId>, Vec<u8>> = HashMap::new();
    for parent in files.iter().map(|&file| tree.parent(file)) {
        dirs.entry(parent).or_insert_with(|| match parent.and_then(|dir| tree.path(dir)) {
            Some(path) if !path.is_empty() => [&path, &b"/"[..]].concat(),
            _ => Vec::new(),
        });
    }
    let mut keyed: Vec<(&[u8], &[u8], FileId)> =
        files.iter().map(|&file| (&*dirs[&tree.parent(file)], tree.name(file), file)).collect();
    keyed.sort_unstable_by(|&(a_dir, a, _), &(b_dir, b, _)| {
        if std::ptr::eq(a_dir, b_dir) {
            return a.cmp(b);
        }
        let shared = a_dir.len().min(b_dir.len());
        let order = a_dir[..shared].cmp(&b_dir[..shared]);
        order.then_with(|| a_dir[shared..].iter().chain(a).cmp(b_dir[shared..].iter().chain(b)))
    });
    keyed.into_iter().map(|(.., file)| file).collect()
}
