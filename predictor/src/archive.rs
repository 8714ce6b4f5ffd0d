//! What is kept between runs: each dataset's seeds, and its epochs where no seed explains them.
//!
//! A key is a letter for the kind, a number, and the path of the dataset's directory. A value is the format's
//! version, then a list in postcard. An epoch names each file by a 32-bit hash of its directory's name and its own:
//! a collision only mispredicts one file.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::order::Order;
use crate::track::Sequence;
use crate::tree::Tree;
use crate::{FileId, Learned};

const VERSION: u8 = 1;
const SEEDS: u8 = b's';
const EPOCH: u8 = b'e';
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
            let mut once = hashbrown::HashSet::new();
            let files = prints.iter().filter_map(|print| known.get(print).copied());
            Sequence::new(files.filter(|&file| once.insert(file)).collect())
        };
        recorded.iter().map(resolve).filter(|epoch| epoch.len() > 0).collect()
    }
}
