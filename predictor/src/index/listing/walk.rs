//! The files below a root, and the orders in which a loader can visit them.
//!
//! No full path is ever built. Each directory is sorted once for each kind of sort, and an arrangement is a
//! sequence of slices of those.

use std::cell::OnceCell;
use std::collections::HashSet;

use hashbrown::HashMap;

use super::filter::Traits;
use crate::index::names::push_natural_key;
use crate::tree::Tree;
use crate::{FileId, Kind};

/// Deeper directories are left out, which bounds the recursion.
const MAX_DEPTH: usize = 64;
/// Names such as `frame.000123` each bring a new extension. Past this many, they count as having none.
const MAX_TRAITS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sort {
    Listed,
    /// For UTF-8 this is Python's order, by code point.
    Bytes,
    Natural,
}

impl Sort {
    fn push_key(self, name: &[u8], key: &mut Vec<u8>) {
        match self {
            Sort::Listed => {}
            Sort::Bytes => key.extend_from_slice(name),
            Sort::Natural => push_natural_key(name, key),
        }
    }

    fn key(self, name: &[u8]) -> Vec<u8> {
        let mut key = Vec::new();
        self.push_key(name, &mut key);
        key
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrangement {
    /// Whole paths compared as text, so `a-b/x` precedes `a/x`.
    Paths(Sort),
    /// A directory's files, then each of its subdirectories, as `os.walk` and `glob` go.
    FilesFirst { dirs: Sort, files: Sort },
    /// torchvision's: classes by name, a class's directories by path, and their files by name.
    Classes,
}

#[derive(Clone, Copy)]
pub struct File {
    pub id: FileId,
    traits: u32,
}

impl File {
    /// An index into [`Walk::traits`].
    pub fn traits(self) -> usize {
        self.traits as usize
    }
}

#[derive(Default)]
struct Dir<'a> {
    name: &'a [u8],
    subdirs: Vec<Dir<'a>>,
    listed: Vec<File>,
    by_bytes: OnceCell<Vec<File>>,
    natural: OnceCell<Vec<File>>,
}

pub struct Walk<'a> {
    tree: &'a Tree,
    root: FileId,
    top: Dir<'a>,
    traits: Vec<Traits<'a>>,
    counts: Vec<usize>,
    trait_ids: HashMap<Traits<'a>, u32>,
    /// What each directory whose files were taken passes on to them.
    inherited: HashMap<FileId, Traits<'a>>,
}

impl<'a> Walk<'a> {
    /// Takes the files of those of `dirs` that are at or below `root`.
    pub fn new(tree: &'a Tree, root: FileId, dirs: &[FileId]) -> Self {
        let mut children: HashMap<FileId, Vec<FileId>> = HashMap::new();
        let mut linked = HashSet::new();
        for &dir in dirs {
            for link in tree.ancestry(dir).take_while(|&link| linked.insert(link)) {
                if let Some(parent) = tree.parent(link) {
                    children.entry(parent).or_default().push(link);
                }
            }
        }
        let mut walk = Walk {
            tree,
            root,
            top: Dir::default(),
            traits: Vec::new(),
            counts: Vec::new(),
            trait_ids: HashMap::new(),
            inherited: HashMap::new(),
        };
        walk.top = walk.gather(root, Traits::default(), &dirs.iter().copied().collect(), &children);
        walk
    }

    fn gather(
        &mut self,
        id: FileId,
        inherited: Traits<'a>,
        taken: &HashSet<FileId>,
        children: &HashMap<FileId, Vec<FileId>>,
    ) -> Dir<'a> {
        let tree = self.tree;
        let mut dir = Dir { name: tree.name(id), ..Dir::default() };
        let mut subdirs = Vec::new();
        if let Some(entries) = tree.listing(id).filter(|_| taken.contains(&id)) {
            self.inherited.insert(id, inherited);
            for entry in entries {
                match tree.kind(entry) {
                    Some(Kind::Dir) if taken.contains(&entry) || children.contains_key(&entry) => {
                        subdirs.push(entry);
                    }
                    Some(Kind::File | Kind::Symlink) => {
                        let traits = self.count(inherited.of_file(tree.name(entry), tree.size(entry)));
                        dir.listed.push(File { id: entry, traits });
                    }
                    _ => {}
                }
            }
            dir.listed.shrink_to_fit();
        } else {
            subdirs = children.get(&id).cloned().unwrap_or_default();
        }
        for subdir in subdirs.into_iter().filter(|_| inherited.depth < MAX_DEPTH) {
            // A listing may name a directory twice, and each level that did would double the work.
            if self.inherited.contains_key(&subdir) {
                continue;
            }
            dir.subdirs.push(self.gather(subdir, inherited.below(tree.name(subdir)), taken, children));
        }
        dir
    }

    fn count(&mut self, mut traits: Traits<'a>) -> u32 {
        if self.traits.len() >= MAX_TRAITS && !self.trait_ids.contains_key(&traits) {
            traits.extension = &[];
        }
        let id = *self.trait_ids.entry(traits).or_insert_with(|| {
            self.traits.push(traits);
            self.counts.push(0);
            self.traits.len() as u32 - 1
        });
        self.counts[id as usize] += 1;
        id
    }

    pub fn traits(&self) -> &[Traits<'a>] {
        &self.traits
    }

    /// How many files have each of the traits.
    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    pub fn len(&self) -> usize {
        self.counts.iter().sum()
    }

    /// `None` for a file outside the walk.
    pub fn traits_of(&self, file: FileId) -> Option<usize> {
        let inherited = self.inherited.get(&self.tree.parent(file)?)?;
        let traits = inherited.of_file(self.tree.name(file), self.tree.size(file));
        let id =
            self.trait_ids.get(&traits).or_else(|| self.trait_ids.get(&Traits { extension: &[], ..traits }));
        id.map(|&id| id as usize)
    }

    /// Whether the samples are all among the first half of the root's own files, as when a scan starts.
    pub fn begins_with(&self, samples: &[FileId]) -> bool {
        let all_early = |sort| {
            let files = self.files(&self.top, sort);
            files[..files.len() / 2].iter().filter(|file| samples.contains(&file.id)).count() == samples.len()
        };
        samples.iter().all(|&file| self.tree.parent(file) == Some(self.root))
            && (all_early(Sort::Bytes) || all_early(Sort::Listed))
    }

    fn files<'d>(&self, dir: &'d Dir, sort: Sort) -> &'d [File] {
        let sorted = match sort {
            Sort::Listed => return &dir.listed,
            Sort::Bytes => &dir.by_bytes,
            Sort::Natural => &dir.natural,
        };
        sorted.get_or_init(|| sort_files(self.tree, &dir.listed, sort))
    }

    pub fn arrange(&self, arrangement: Arrangement) -> Vec<&[File]> {
        let mut runs = Vec::new();
        match arrangement {
            Arrangement::Paths(sort) => self.by_path(&self.top, sort, &mut runs),
            Arrangement::FilesFirst { dirs, files } => self.files_first(&self.top, dirs, files, &mut runs),
            Arrangement::Classes => {
                for (_, class) in sorted_subdirs(&self.top, Sort::Bytes, b"") {
                    let mut dirs = vec![(Vec::new(), class)];
                    let mut next = 0;
                    while let Some((path, dir)) = dirs.get(next).cloned() {
                        dirs.extend(
                            dir.subdirs.iter().map(|sub| ([&path, &b"/"[..], sub.name].concat(), sub)),
                        );
                        next += 1;
                    }
                    dirs.sort_by(|a, b| a.0.cmp(&b.0));
                    runs.extend(dirs.into_iter().map(|(_, dir)| self.files(dir, Sort::Bytes)));
                }
            }
        }
        runs
    }

    fn by_path<'d>(&self, dir: &'d Dir<'a>, sort: Sort, runs: &mut Vec<&'d [File]>) {
        let mut rest = self.files(dir, sort);
        for (key, subdir) in sorted_subdirs(dir, sort, b"/") {
            let before;
            (before, rest) =
                rest.split_at(rest.partition_point(|file| sort.key(self.tree.name(file.id)) < key));
            runs.push(before);
            self.by_path(subdir, sort, runs);
        }
        runs.push(rest);
    }

    fn files_first<'d>(&self, dir: &'d Dir<'a>, dirs: Sort, files: Sort, runs: &mut Vec<&'d [File]>) {
        runs.push(self.files(dir, files));
        for (_, subdir) in sorted_subdirs(dir, dirs, b"") {
            self.files_first(subdir, dirs, files, runs);
        }
    }
}

fn sorted_subdirs<'d, 'a>(dir: &'d Dir<'a>, sort: Sort, ending: &[u8]) -> Vec<(Vec<u8>, &'d Dir<'a>)> {
    let mut keyed: Vec<_> =
        dir.subdirs.iter().map(|sub| (sort.key(&[sub.name, ending].concat()), sub)).collect();
    keyed.sort_by(|a, b| a.0.cmp(&b.0));
    keyed
}

/// Equal keys keep the listing's order, as in Python.
fn sort_files(tree: &Tree, files: &[File], sort: Sort) -> Vec<File> {
    let mut keys = Vec::new();
    let mut ends = vec![0];
    for file in files {
        sort.push_key(tree.name(file.id), &mut keys);
        ends.push(keys.len());
    }
    let key = |at: usize| &keys[ends[at]..ends[at + 1]];
    // Eight bytes past the prefix that all keys share settle most comparisons without a visit to memory.
    let shared = (1..files.len()).fold(ends.get(1).copied().unwrap_or(0), |shared, at| {
        keys[..shared].iter().zip(key(at)).take_while(|(a, b)| a == b).count()
    });
    let head = |at: usize| {
        let mut head = [0; 8];
        head.iter_mut().zip(&key(at)[shared..]).for_each(|(to, from)| *to = *from);
        u64::from_be_bytes(head)
    };
    let mut order: Vec<(u64, usize)> = (0..files.len()).map(|at| (head(at), at)).collect();
    order.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| (key(a.1), a.1).cmp(&(key(b.1), b.1))));
    order.iter().map(|&(_, at)| files[at]).collect()
}
