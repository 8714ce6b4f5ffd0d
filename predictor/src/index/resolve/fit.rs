//! Finds how a column's cells become the paths that were opened.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use foreread_text::from_windows_1252;
use hashbrown::HashMap;

use crate::FileId;
use crate::index::names::{is_sample_name, split_extension, trim_zeros};
use crate::index::{Column, samples};
use crate::tree::Tree;

/// How the last part of a cell becomes a file's name. The plainest comes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Naming {
    Whole,
    /// The script adds an extension.
    Stem,
    /// The script changes the extension, as for features that were computed beforehand.
    OtherExtension,
    /// The script formats a number, as in `f"img_{id:06}.jpg"`.
    Number {
        before: Vec<u8>,
        after: Vec<u8>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Base {
    /// Leading parts of a cell that lie outside the mount, or that the script strips.
    pub dropped: usize,
    pub dir: FileId,
}

#[derive(Debug)]
pub struct Fit {
    pub naming: Naming,
    /// `None` where the names fit, but lie in directories that the cells do not give.
    pub base: Option<Base>,
}

/// Splits a path from any system, and applies its `.` and `..`.
pub fn split_path<'a>(cell: &'a [u8], parts: &mut Vec<&'a [u8]>) {
    parts.clear();
    for part in cell.split(|byte| matches!(byte, b'/' | b'\\')) {
        match part {
            b"" | b"." => {}
            b".." if parts.last().is_some_and(|&last| last != b"..") => drop(parts.pop()),
            part => parts.push(part),
        }
    }
}

/// The name around its last run of digits before the extension.
pub fn split_number(name: &[u8]) -> Option<[&[u8]; 3]> {
    let end = split_extension(name).0.iter().rposition(u8::is_ascii_digit)? + 1;
    let start = name[..end].iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |at| at + 1);
    Some([&name[..start], &name[start..end], &name[end..]])
}

/// The name without its extension, or without both of `.nii.gz`.
pub fn stem(name: &[u8]) -> &[u8] {
    match split_extension(name) {
        (stem, b".gz") => split_extension(stem).0,
        (stem, _) => stem,
    }
}

/// The samples, under each text by which a cell could name them.
#[derive(Default)]
struct Wanted<'a> {
    by_text: HashMap<&'a [u8], Vec<(usize, Naming)>>,
    by_number: HashMap<&'a [u8], Vec<(usize, Naming)>>,
}

impl<'a> Wanted<'a> {
    fn new(tree: &'a Tree, samples: &[FileId]) -> Self {
        let mut wanted = Wanted::default();
        for (at, name) in samples.iter().map(|&file| tree.name(file)).enumerate() {
            wanted.by_text.entry(name).or_default().push((at, Naming::Whole));
            wanted.by_text.entry(stem(name)).or_default().push((at, Naming::Stem));
            if let Some([before, digits, after]) = split_number(name) {
                let naming = Naming::Number { before: before.into(), after: after.into() };
                wanted.by_number.entry(trim_zeros(digits)).or_default().push((at, naming));
            }
        }
        wanted
    }

    fn named_by(&self, text: &[u8], mut found: impl FnMut(usize, &Naming)) {
        self.by_text.get(text).into_iter().flatten().for_each(|(at, naming)| found(*at, naming));
        if text.iter().all(u8::is_ascii_digit) {
            self.by_number
                .get(trim_zeros(text))
                .into_iter()
                .flatten()
                .for_each(|(at, naming)| found(*at, naming));
        } else if let Some(samples) = self.by_text.get(stem(text)).filter(|_| is_sample_name(text)) {
            let by_stem = samples.iter().filter(|(_, naming)| *naming == Naming::Stem);
            by_stem.for_each(|(at, _)| found(*at, &Naming::OtherExtension));
        }
    }
}

impl Fit {
    pub fn is_by_number(&self) -> bool {
        matches!(self.naming, Naming::Number { .. })
    }

    pub fn find(tree: &Tree, column: &Column, samples: &[FileId]) -> Option<Fit> {
        let wanted = Wanted::new(tree, samples);
        let dirs: Vec<Vec<FileId>> =
            samples.iter().map(|&file| tree.ancestry(file).skip(1).collect()).collect();
        let mut votes: BTreeMap<Naming, BTreeMap<Option<Base>, BTreeSet<usize>>> = BTreeMap::new();
        for cell in column.rows() {
            let text = from_windows_1252(cell);
            for cell in [Some(cell), text.as_deref().map(str::as_bytes)].into_iter().flatten() {
                let name = cell.rsplit(|byte| matches!(byte, b'/' | b'\\')).next().unwrap_or_default();
                let mut parts = Vec::new();
                wanted.named_by(name, |sample, naming| {
                    if parts.is_empty() {
                        split_path(cell, &mut parts);
                    }
                    let Some((_, above)) = parts.split_last() else { return };
                    let pairs = above.iter().rev().zip(&dirs[sample]);
                    let shared = pairs.take_while(|&(part, &dir)| tree.name(dir) == *part).count();
                    let Some(&dir) = dirs[sample].get(shared) else { return };
                    let bases = votes.entry(naming.clone()).or_default();
                    for base in [Some(Base { dropped: above.len() - shared, dir }), None] {
                        bases.entry(base).or_default().insert(sample);
                    }
                });
            }
        }
        let fits = votes.into_iter().flat_map(|(naming, bases)| {
            bases.into_iter().map(move |(base, voters)| (voters.len(), Fit { naming: naming.clone(), base }))
        });
        fits.filter(|&(voters, _)| samples::is_most(voters, samples.len()))
            .min_by_key(|(voters, fit)| (fit.base.is_none(), Reverse(*voters), fit.naming.clone(), fit.base))
            .map(|(_, fit)| fit)
    }
}
