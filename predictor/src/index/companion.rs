//! Companions: the label, caption or mask that a loader opens with each sample.
//!
//! A rule is one edit to the sample's directories, one to the words of its stem, and an extension. It names
//! nothing that is peculiar to one sample, so every pair of a dataset yields the same rule, and the caller
//! can count how often a rule holds before it trusts it.

use super::names::split_extension;
use crate::FileId;
use crate::tree::Tree;

/// How to get from a sample to a file that is opened with it: a label, a caption, a mask.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CompanionRule {
    dirs: Edit,
    stem: Edit,
    /// The companion's name goes on from the sample's whole name, as in `a.jpg.json`.
    keeps_extension: bool,
    /// With its dot.
    extension: Box<[u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Companion {
    File(FileId),
    /// This directory must be listed first.
    Unlisted(FileId),
    Missing,
}

/// One change to a sequence of words.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Edit {
    Keep,
    Prepend(Vec<Box<[u8]>>),
    Insert {
        words: Vec<Box<[u8]>>,
        before_last: usize,
    },
    /// Applies to the last place where `from` occurs.
    Replace {
        from: Vec<Box<[u8]>>,
        to: Vec<Box<[u8]>>,
    },
}

impl Edit {
    fn between(old: &[&[u8]], new: &[&[u8]]) -> Edit {
        let head = old.iter().zip(new).take_while(|(a, b)| a == b).count();
        let tail = old[head..].iter().rev().zip(new[head..].iter().rev()).take_while(|(a, b)| a == b).count();
        let middle = |words: &[&[u8]]| -> Vec<Box<[u8]>> {
            words[head..words.len() - tail].iter().map(|&word| word.into()).collect()
        };
        match (middle(old), middle(new)) {
            (from, to) if !from.is_empty() => Edit::Replace { from, to },
            (_, to) if to.is_empty() => Edit::Keep,
            (_, to) if head == 0 => Edit::Prepend(to),
            (_, words) => Edit::Insert { words, before_last: tail },
        }
    }

    fn apply<'a>(&'a self, mut words: Vec<&'a [u8]>) -> Option<Vec<&'a [u8]>> {
        let (at, removed, added) = match self {
            Edit::Keep => return Some(words),
            Edit::Prepend(added) => (0, 0, added),
            Edit::Insert { words: added, before_last } => (words.len().checked_sub(*before_last)?, 0, added),
            Edit::Replace { from, to } => {
                let is_from = |run: &[&[u8]]| run.iter().zip(from).all(|(a, b)| **a == **b);
                (words.windows(from.len()).rposition(is_from)?, from.len(), to)
            }
        };
        words.splice(at..at + removed, added.iter().map(|word| &**word));
        Some(words)
    }
}

fn words(stem: &[u8]) -> Vec<&[u8]> {
    let is_separator = |byte: &u8| b"_-. ".contains(byte);
    stem.chunk_by(|a, b| !is_separator(a) && !is_separator(b)).collect()
}

fn dir_names(tree: &Tree, file: FileId) -> Option<Vec<&[u8]>> {
    let mut dirs: Vec<FileId> = tree.ancestry(file).skip(1).collect();
    dirs.pop().filter(|&top| top == FileId::ROOT)?;
    Some(dirs.iter().rev().map(|&dir| tree.name(dir)).collect())
}

impl CompanionRule {
    /// The rule that leads from `sample` to `other`, if their paths are alike.
    pub fn between(tree: &Tree, sample: FileId, other: FileId) -> Option<CompanionRule> {
        let (other_stem, extension) = split_extension(tree.name(other));
        let keeps_extension = other_stem == tree.name(sample);
        let stem = if keeps_extension { other_stem } else { split_extension(tree.name(sample)).0 };
        let edit = Edit::between(&words(stem), &words(other_stem));
        if let Edit::Replace { from, to } = &edit {
            let (from, to) = (from.concat(), to.concat());
            let is_text = |byte: &&u8| !byte.is_ascii_digit();
            let is_next_sample = from.iter().filter(is_text).eq(to.iter().filter(is_text));
            // Stems with nothing in common are alike only as fixed names in one sample's own directory.
            let are_fixed_names =
                tree.parent(sample) == tree.parent(other) && !from.iter().any(u8::is_ascii_digit);
            if is_next_sample || (from == stem && !are_fixed_names) {
                return None;
            }
        }
        let dirs = Edit::between(&dir_names(tree, sample)?, &dir_names(tree, other)?);
        (sample != other).then(|| CompanionRule {
            dirs,
            stem: edit,
            keeps_extension,
            extension: extension.into(),
        })
    }

    pub fn apply(&self, tree: &Tree, sample: FileId) -> Companion {
        self.follow(tree, sample).unwrap_or(Companion::Missing)
    }

    fn follow(&self, tree: &Tree, sample: FileId) -> Option<Companion> {
        let (stem, own_extension) = split_extension(tree.name(sample));
        let stem = if self.keeps_extension { tree.name(sample) } else { stem };
        let stem = self.stem.apply(words(stem))?.concat();
        let unlisted = |dir| tree.listing(dir).is_none().then_some(Companion::Unlisted(dir));
        let mut dir = FileId::ROOT;
        for name in self.dirs.apply(dir_names(tree, sample)?)? {
            match tree.child(dir, name) {
                Some(child) => dir = child,
                None => return unlisted(dir),
            }
        }
        // Where samples mix extensions, their masks often follow suit.
        let named = |extension: &[u8]| tree.child(dir, &[&stem, extension].concat()).filter(|&f| f != sample);
        named(&self.extension).or_else(|| named(own_extension)).map(Companion::File).or_else(|| unlisted(dir))
    }
}
