//! The names that the predictor has been told, packed: a few words and the name's bytes for each.

use hashbrown::HashTable;
use std::collections::HashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::preload::preload;
use crate::{Event, FileId, Kind};

/// Ids past this are ignored, so that a damaged trace cannot ask for a huge table.
pub const MAX_IDS: u32 = 1 << 26;
/// No path is deeper than `PATH_MAX` allows. It also ends a walk round a cycle.
const MAX_DEPTH: usize = 2048;

#[derive(Clone, Copy, Default)]
struct Node {
    parent: u32,
    name_start: u32,
    name_len: u16,
    /// `None` for an id that is not in use.
    kind: Option<Kind>,
}

/// A table from ids to names and back.
pub struct Names {
    nodes: Vec<Node>,
    bytes: Vec<u8>,
    dead_bytes: usize,
    by_name: HashTable<u32>,
}

impl Default for Names {
    fn default() -> Self {
        let root = Node { kind: Some(Kind::Dir), ..Node::default() };
        Names { nodes: vec![root], bytes: Vec::new(), dead_bytes: 0, by_name: HashTable::new() }
    }
}

fn hash(parent: u32, name: &[u8]) -> u64 {
    xxh3_64_with_seed(name, parent.into())
}

impl Node {
    fn name<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.name_start as usize..][..self.name_len.into()]
    }
}

impl Names {
    fn node(&self, id: FileId) -> Option<&Node> {
        self.nodes.get(id.index()).filter(|node| node.kind.is_some())
    }

    /// One more than the highest id ever used.
    pub fn id_limit(&self) -> u32 {
        self.nodes.len() as u32
    }

    /// How many names are in use, the root aside.
    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    pub fn kind(&self, id: FileId) -> Option<Kind> {
        self.node(id)?.kind
    }

    /// `None` for the root, and for an id that is not in use.
    pub fn parent(&self, id: FileId) -> Option<FileId> {
        self.node(id).filter(|_| id != FileId::ROOT).map(|node| FileId(node.parent))
    }

    /// Empty for the root, and for an id that is not in use.
    pub fn name(&self, id: FileId) -> &[u8] {
        self.node(id).map_or(&[], |node| node.name(&self.bytes))
    }

    pub fn child(&self, parent: FileId, name: &[u8]) -> Option<FileId> {
        let is_it = |&id: &u32| {
            let node = &self.nodes[id as usize];
            node.parent == parent.0 && node.name(&self.bytes) == name
        };
        self.by_name.find(hash(parent.0, name), is_it).map(|&id| FileId(id))
    }

    /// `id`, then each directory above it.
    pub fn ancestry(&self, id: FileId) -> impl Iterator<Item = FileId> {
        std::iter::successors(Some(id), |&id| self.parent(id)).take(MAX_DEPTH)
    }

    /// The path below the root, with no leading slash. `None` if `id` or a directory above it is gone.
    pub fn path(&self, id: FileId) -> Option<Vec<u8>> {
        self.ancestry(id).last().filter(|&top| top == FileId::ROOT)?;
        let names = || self.ancestry(id).take_while(|&id| id != FileId::ROOT).map(|id| self.name(id));
        let mut path = vec![b'/'; names().map(|name| name.len() + 1).sum::<usize>().saturating_sub(1)];
        let mut end = path.len();
        for name in names() {
            path[end - name.len()..end].copy_from_slice(name);
            end = end.saturating_sub(name.len() + 1);
        }
        Some(path)
    }

    /// Gives `id` this name, in place of its old one and of any other id that had the name.
    /// False if the table is full.
    pub fn insert(&mut self, id: FileId, parent: FileId, name: &[u8], kind: Kind) -> bool {
        match self.child(parent, name) {
            Some(holder) if holder == id => {
                self.nodes[id.index()].kind = Some(kind);
                return true;
            }
            Some(holder) => self.remove(holder),
            None => {}
        }
        self.remove(id);
        let (Ok(name_start), Ok(name_len)) = (u32::try_from(self.bytes.len()), u16::try_from(name.len()))
        else {
            return false;
        };
        if id == FileId::ROOT || id.0 >= MAX_IDS {
            return false;
        }
        if self.nodes.len() <= id.index() {
            self.nodes.resize(id.index() + 1, Node::default());
        }
        if self.by_name.len() == self.by_name.capacity() {
            self.index_again();
        }
        self.bytes.extend_from_slice(name);
        self.nodes[id.index()] = Node { parent: parent.0, name_start, name_len, kind: Some(kind) };
        self.index(id.0);
        true
    }

    fn index(&mut self, id: u32) {
        let hash_of = |&id: &u32| {
            let node = &self.nodes[id as usize];
            hash(node.parent, node.name(&self.bytes))
        };
        self.by_name.insert_unique(hash_of(&id), id, hash_of);
    }

    /// Makes room in the order of the ids. The table's own way would read the names at random.
    fn index_again(&mut self) {
        self.by_name = HashTable::with_capacity((self.count() * 3 / 2).max(self.nodes.len() / 4) + 1);
        for id in 1..self.id_limit() {
            if self.nodes[id as usize].kind.is_some() {
                self.index(id);
            }
        }
    }

    pub fn remove(&mut self, id: FileId) {
        let Some(&node) = self.node(id).filter(|_| id != FileId::ROOT) else { return };
        if let Ok(entry) = self.by_name.find_entry(hash(node.parent, node.name(&self.bytes)), |&i| i == id.0)
        {
            entry.remove();
        }
        self.nodes[id.index()] = Node::default();
        self.dead_bytes += usize::from(node.name_len);
        if self.dead_bytes > (self.bytes.len() / 2).max(1 << 20) {
            self.pack();
        }
    }

    fn pack(&mut self) {
        let mut bytes = Vec::with_capacity(self.bytes.len() - self.dead_bytes);
        for node in &mut self.nodes {
            let start = bytes.len() as u32;
            bytes.extend_from_slice(node.name(&self.bytes));
            node.name_start = start;
        }
        (self.bytes, self.dead_bytes) = (bytes, 0);
    }
}

/// Names, listings and sizes, as the events have told them.
#[derive(Default)]
pub struct Tree {
    names: Names,
    listings: HashMap<FileId, Box<[FileId]>>,
    /// One more than the size, so that 0 is unknown. `u32::MAX` refers to `huge_sizes`.
    sizes: Vec<u32>,
    huge_sizes: HashMap<FileId, u64>,
}

impl std::ops::Deref for Tree {
    type Target = Names;

    fn deref(&self) -> &Names {
        &self.names
    }
}

impl Tree {
    /// A name that would put a directory within itself is ignored.
    pub fn apply(&mut self, event: &Event) {
        match event {
            Event::Named { id, parent, name, kind } if !self.ancestry(*parent).any(|above| above == *id) => {
                self.names.insert(*id, *parent, name, *kind);
            }
            Event::Listing { dir, entries } => {
                let above: Vec<FileId> = self.ancestry(*dir).collect();
                let below = entries.iter().filter(|entry| !above.contains(&entry.id));
                let kept = below.filter(|e| self.names.insert(e.id, *dir, &e.name, e.kind));
                self.listings.insert(*dir, kept.map(|entry| entry.id).collect());
            }
            Event::Removed { id } => {
                self.names.remove(*id);
                self.listings.remove(id);
                self.huge_sizes.remove(id);
                if let Some(size) = self.sizes.get_mut(id.index()) {
                    *size = 0;
                }
            }
            Event::Size { file, bytes } if self.names.kind(*file).is_some() => self.set_size(*file, *bytes),
            _ => {}
        }
    }

    fn set_size(&mut self, file: FileId, bytes: u64) {
        if self.sizes.len() <= file.index() {
            self.sizes.resize(file.index() + 1, 0);
        }
        let packed = u32::try_from(bytes.saturating_add(1)).unwrap_or(u32::MAX);
        self.sizes[file.index()] = packed;
        if packed == u32::MAX {
            self.huge_sizes.insert(file, bytes);
        }
    }

    pub(crate) fn preload(&self, file: FileId) {
        preload(&self.names.nodes, file.index());
    }

    pub fn size(&self, file: FileId) -> Option<u64> {
        match *self.sizes.get(file.index())? {
            0 => None,
            u32::MAX => self.huge_sizes.get(&file).copied(),
            packed => Some(u64::from(packed) - 1),
        }
    }

    /// What is left of the directory's latest listing, in the source's order. `None` if it was never listed.
    pub fn listing(&self, dir: FileId) -> Option<impl Iterator<Item = FileId>> {
        Some(self.listings.get(&dir)?.iter().copied().filter(move |&id| self.parent(id) == Some(dir)))
    }
}
