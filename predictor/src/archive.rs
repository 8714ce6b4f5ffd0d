//! What is kept between runs: each dataset's seeds, its lists that no listing gives, and its epochs where no seed explains them.
//!
//! A key is a letter for the kind, a number, and the path of the dataset's directory. A value is the format's
//! version, then a list in postcard. An epoch names each file by a 32-bit hash of its directory's name and its own:
//! a collision only mispredicts one file.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::{HashMap, HashSet};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::index::{self, Candidates, FileList};
use crate::order::Order;
use crate::track::{HOLE, Sequence};
use crate::tree::Tree;
use crate::{FileId, Learned};

const VERSION: u8 = 1;
const SEEDS: u8 = b's';
const EPOCH: u8 = b'e';
const LIST: u8 = b'l';
/// A directory has this many places for lists. A list's label picks its place, so a new version replaces the old.
const LISTS_KEPT: u32 = 8;
/// A rerun is predicted for this many epochs that differ from one another.
pub const EPOCHS_KEPT: u32 = 4;
/// Two epochs of 12.8 million files. Past it, the largest records are forgotten until the next run.
const MAX_BYTES: usize = 128 << 20;

#[derive(Default)]
pub struct Archive {
    records: BTreeMap<Vec<u8>, Vec<u8>>,
    unsaved: BTreeSet<Vec<u8>>,
    bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct StoredList {
    label: String,
    /// Paths from the mount's root.
    dirs: Vec<Vec<u8>>,
    /// Each file's directory, counted from 1, and its fingerprint. Directory 0 marks a hole.
    files: Vec<(u32, [u8; 4])>,
}

impl StoredList {
    fn holds_most(&self, tree: &Tree, opened: &[FileId]) -> bool {
        let mut missing: HashSet<[u8; 4]> = opened.iter().map(|&file| fingerprint(tree, file)).collect();
        let all = missing.len();
        self.files.iter().for_each(|(_, print)| _ = missing.remove(print));
        missing.len() * 4 <= all
    }

    /// `None` if a file is gone, or if `unlisted` now has directories to list first.
    fn resolve(&self, tree: &Tree, unlisted: &mut Vec<FileId>) -> Option<Vec<FileId>> {
        let mut known = HashMap::new();
        for (number, path) in (1..).zip(&self.dirs) {
            let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
            let reached = names.try_fold(FileId::ROOT, |dir, name| tree.child(dir, name).ok_or(dir));
            let (Ok(dir) | Err(dir)) = reached;
            match tree.listing(dir) {
                None => unlisted.push(dir),
                Some(files) if reached.is_ok() => {
                    known.extend(files.map(|file| ((number, fingerprint(tree, file)), file)))
                }
                Some(_) => return None,
            }
        }
        self.files
            .iter()
            .map(|file| if file.0 == 0 { Some(HOLE) } else { known.get(file).copied() })
            .collect()
    }
}

fn key(kind: u8, number: u32, tree: &Tree, root: FileId) -> Option<Vec<u8>> {
    Some([&[kind, number as u8], &tree.path(root)?[..]].concat())
}

fn fingerprint(tree: &Tree, file: FileId) -> [u8; 4] {
    let dir = tree.parent(file).map_or(0, |dir| xxh3_64(tree.name(dir)));
    (xxh3_64_with_seed(tree.name(file), dir) as u32).to_le_bytes()
}

impl Archive {
    pub fn restore(&mut self, record: &Learned) {
        if record.value.first() == Some(&VERSION) {
            self.insert(record.key.clone(), record.value.clone());
        }
    }

    fn insert(&mut self, key: Vec<u8>, value: Vec<u8>) {
        self.bytes += key.len() + value.len();
        if let Some(old) = self.records.insert(key.clone(), value) {
            self.bytes -= key.len() + old.len();
        }
        while self.bytes > MAX_BYTES
            && let Some((largest, _)) = self.records.iter().max_by_key(|(other, v)| (**other != key, v.len()))
            && let Some((key, value)) = self.records.remove_entry(&largest.clone())
        {
            self.bytes -= key.len() + value.len();
        }
    }

    pub fn take_unsaved(&mut self) -> Vec<Learned> {
        let record = |key: Vec<u8>| Some(Learned { value: self.records.get(&key)?.clone(), key });
        std::mem::take(&mut self.unsaved).into_iter().filter_map(record).collect()
    }

    fn put(&mut self, key: Option<Vec<u8>>, value: &impl Serialize) {
        if let (Some(key), Ok(value)) = (key, postcard::to_extend(value, vec![VERSION]))
            && self.records.get(&key) != Some(&value)
        {
            self.unsaved.insert(key.clone());
            self.insert(key, value);
        }
    }

    /// A stream's root widens as its opens come, so the directories above it are tried too.
    fn get<T: DeserializeOwned>(&self, kind: u8, number: u32, tree: &Tree, root: FileId) -> Option<T> {
        let value = tree.ancestry(root).find_map(|dir| self.records.get(&key(kind, number, tree, dir)?))?;
        postcard::from_bytes(&value[1..]).ok()
    }

    pub fn put_orders(&mut self, tree: &Tree, root: FileId, orders: &[Order]) {
        self.put(key(SEEDS, 0, tree, root), &orders);
    }

    pub fn orders(&self, tree: &Tree, root: FileId) -> Vec<Order> {
        self.get(SEEDS, 0, tree, root).unwrap_or_default()
    }

    pub fn put_epoch(&mut self, tree: &Tree, root: FileId, number: u32, files: &[FileId]) {
        let prints: Vec<[u8; 4]> = files.iter().map(|&file| fingerprint(tree, file)).collect();
        self.put(key(EPOCH, number, tree, root), &prints);
    }

    pub fn put_list(&mut self, tree: &Tree, label: &str, files: &[FileId]) {
        let (mut numbers, mut dirs) = (HashMap::new(), Vec::new());
        let stored = |&file: &FileId| {
            let number = tree.parent(file).map_or(0, |dir| {
                *numbers.entry(dir).or_insert_with(|| {
                    dirs.push(tree.path(dir).unwrap_or_default());
                    dirs.len() as u32
                })
            });
            (number, fingerprint(tree, file))
        };
        let stored = files.iter().map(stored).collect();
        let place = xxh3_64(label.as_bytes()) as u32 % LISTS_KEPT;
        let key = key(LIST, place, tree, index::common_dir(tree, files));
        self.put(key, &StoredList { label: label.into(), dirs, files: stored });
    }

    /// The saved lists that hold the opened files. One that has lost a file is of a dataset that has changed.
    pub fn lists(&self, tree: &Tree, root: FileId, opened: &[FileId]) -> Candidates {
        let mut found = Candidates::default();
        let stored = (0..LISTS_KEPT).filter_map(|place| self.get::<StoredList>(LIST, place, tree, root));
        for list in stored.filter(|list| list.holds_most(tree, opened)) {
            let files = list.resolve(tree, &mut found.unlisted);
            found.lists.extend(files.map(|files| FileList { label: list.label, root, files }));
        }
        found.unlisted.sort_unstable();
        found.unlisted.dedup();
        found
    }

    /// The recorded epochs, as far as their files are among `lists`.
    pub fn epochs(&self, tree: &Tree, root: FileId, lists: &[&Sequence]) -> Vec<Sequence> {
        let recorded: Vec<Vec<[u8; 4]>> =
            (0..EPOCHS_KEPT).filter_map(|number| self.get(EPOCH, number, tree, root)).collect();
        let Some(list) = lists.iter().max_by_key(|list| list.len()).filter(|_| !recorded.is_empty()) else {
            return Vec::new();
        };
        let known: HashMap<[u8; 4], FileId> =
            list.files().iter().map(|&file| (fingerprint(tree, file), file)).collect();
        let resolve = |prints: &Vec<[u8; 4]>| {
            let mut once = HashSet::new();
            let files = prints.iter().filter_map(|print| known.get(print).copied());
            Sequence::new(files.filter(|&file| once.insert(file)).collect())
        };
        recorded.iter().map(resolve).filter(|epoch| epoch.len() > 0).collect()
    }
}
