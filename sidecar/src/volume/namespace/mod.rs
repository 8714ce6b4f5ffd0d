//! The names and attributes that the mount knows, in tables indexed by [`FileId`].
//!
//! An inode number is a generation and an id. The kernel's references are not counted: a number that is out
//! of date gets ESTALE, upon which the kernel looks the path up again. Names that the kernel holds are
//! journaled, so that their numbers outlive the server.

mod attrs;
mod changes;
mod dirs;

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Errno, FileType, Ino, Result};
use foreread_predictor::tree::Names;
use foreread_predictor::{Event, FileId, Kind};
use lru::LruCache;
use serde::{Deserialize, Serialize};

pub use changes::{Changes, Moment, Subject};
pub use dirs::Absence;

use super::bounded;
use super::clock::{Clock, Tick};
use super::journal::Journal;
use super::plan::Mailbox;
use attrs::{Classes, Node};
use dirs::Dir;

const MAX_MISSING_NAMES: usize = 1 << 14;
/// An id rests behind this many others before its next use, so that work in flight never meets it anew.
const RESTING_IDS: usize = 1 << 16;
const KINDS: [Kind; 4] = [Kind::File, Kind::Dir, Kind::Symlink, Kind::Other];

/// The kernel may hold this name.
const SHOWN: u8 = 1;
const PINNED: u8 = 2;
/// An earlier server showed it, with attributes that this one does not know.
const INHERITED: u8 = 4;

#[derive(Serialize, Deserialize)]
pub enum NameRecord {
    Shown {
        id: u32,
        generation: u32,
        parent: u32,
        kind: u8,
        name: Box<[u8]>,
    },
    Removed {
        id: u32,
    },
    /// No inode has had a later generation.
    Generation(u32),
}

pub struct Namespace {
    names: Names,
    nodes: Vec<Node>,
    flags: Vec<u8>,
    classes: Classes,
    generation: u32,
    free: VecDeque<FileId>,
    /// Their ids are not free while names below them may be left.
    removed_dirs: Vec<FileId>,
    dirs: HashMap<FileId, Dir>,
    missing: LruCache<(FileId, Box<[u8]>), Tick>,
    pub changes: Changes,
    journal: Journal<NameRecord>,
    clock: Clock,
    mailbox: Arc<Mailbox>,
}

impl std::ops::Deref for Namespace {
    type Target = Names;

    fn deref(&self) -> &Names {
        &self.names
    }
}

pub fn kind_of(file_type: FileType) -> Kind {
    match file_type {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Dir,
        FileType::Symlink => Kind::Symlink,
        _ => Kind::Other,
    }
}

/// The id in an inode number, whatever its generation.
pub fn id_of(ino: Ino) -> FileId {
    FileId((ino as u32).wrapping_sub(1))
}

impl Namespace {
    pub fn new(journal: File, clock: Clock, mailbox: Arc<Mailbox>) -> std::io::Result<Namespace> {
        let (journal, records) = Journal::open(journal)?;
        let mut namespace = Namespace {
            names: Names::default(),
            nodes: vec![Node::new(0)],
            flags: vec![0],
            classes: Classes::default(),
            generation: 0,
            free: VecDeque::new(),
            removed_dirs: Vec::new(),
            dirs: HashMap::new(),
            missing: bounded(MAX_MISSING_NAMES),
            changes: Changes::default(),
            journal,
            clock,
            mailbox,
        };
        if !records.is_empty() {
            namespace.replay(records);
        }
        Ok(namespace)
    }

    fn replay(&mut self, records: Vec<NameRecord>) {
        for record in records {
            match record {
                NameRecord::Shown { id, generation, parent, kind, name } => {
                    let kind = KINDS[usize::from(kind) % KINDS.len()];
                    self.names.insert(FileId(id), FileId(parent), &name, kind);
                    self.set_node(FileId(id), Node::new(generation), SHOWN | INHERITED);
                    self.generation = self.generation.max(generation);
                }
                NameRecord::Removed { id } => self.names.remove(FileId(id)),
                NameRecord::Generation(generation) => self.generation = self.generation.max(generation),
            }
        }
        self.next_generation();
        self.journal.push(&NameRecord::Generation(self.generation));
        // The predictor is told each directory before what is in it.
        let mut by_depth: Vec<_> = self.ids().map(|id| (self.ancestry(id).count(), id)).collect();
        by_depth.sort_unstable();
        for (_, id) in by_depth {
            match self.parent(id).and_then(|parent| self.kind(parent)) {
                Some(_) => self.tell_name(id),
                None => self.names.remove(id),
            }
        }
        let unused = (1..self.nodes.len() as u32).map(FileId).filter(|&id| self.names.kind(id).is_none());
        self.free = unused.collect();
    }

    fn set_node(&mut self, id: FileId, node: Node, flags: u8) {
        if self.nodes.len() <= id.index() {
            self.nodes.resize(id.index() + 1, Node::default());
            self.flags.resize(id.index() + 1, 0);
        }
        (self.nodes[id.index()], self.flags[id.index()]) = (node, flags);
    }

    fn next_generation(&mut self) -> u32 {
        self.generation = self.generation.wrapping_add(1);
        self.generation
    }

    fn node(&self, id: FileId) -> Option<&Node> {
        self.nodes.get(id.index()).filter(|_| self.kind(id).is_some())
    }

    fn has_flag(&self, id: FileId, flag: u8) -> bool {
        self.kind(id).is_some() && self.flags[id.index()] & flag != 0
    }

    /// Every name but the root.
    pub fn ids(&self) -> impl Iterator<Item = FileId> {
        (1..self.id_limit()).map(FileId).filter(|&id| self.kind(id).is_some())
    }

    pub fn ino(&self, id: FileId) -> Ino {
        u64::from(self.node(id).map_or(u32::MAX, |node| node.generation)) << 32 | (u64::from(id.0) + 1)
    }

    pub fn resolve(&self, ino: Ino) -> Result<FileId> {
        let id = id_of(ino);
        if self.node(id).is_some() && self.ino(id) == ino { Ok(id) } else { Err(Errno::STALE.into()) }
    }

    fn insert(&mut self, dir: FileId, name: &[u8], kind: Kind) -> Result<FileId> {
        let rested = if self.free.len() > RESTING_IDS { self.free.pop_front() } else { None };
        let id = rested.unwrap_or(FileId(self.nodes.len() as u32));
        if !self.names.insert(id, dir, name, kind) {
            return Err(Errno::NOMEM.into());
        }
        self.set_node(id, Node::new(self.generation), 0);
        Ok(id)
    }

    /// Adds a name that the table lacks.
    pub fn add(&mut self, dir: FileId, name: &[u8], kind: Kind) -> Result<FileId> {
        let id = self.insert(dir, name, kind)?;
        if !self.missing.is_empty() {
            self.missing.pop(&(dir, name.into()));
        }
        self.tell_name(id);
        Ok(id)
    }

    fn tell_name(&self, id: FileId) {
        if let (Some(parent), Some(kind)) = (self.parent(id), self.kind(id)) {
            self.mailbox.tell(Event::Named { id, parent, name: self.name(id).into(), kind });
        }
    }

    /// Moves `id` to a name that the table lacks.
    pub fn rename(&mut self, id: FileId, dir: FileId, name: &[u8]) {
        let Some(kind) = self.kind(id) else { return };
        self.names.insert(id, dir, name, kind);
        self.missing.pop(&(dir, name.into()));
        self.tell_name(id);
        self.flags[id.index()] &= !SHOWN;
        self.show(id);
    }

    /// What is below a directory stays in the table until the next `reclaim`.
    pub fn remove(&mut self, id: FileId) {
        if id == FileId::ROOT || self.kind(id).is_none() {
            return;
        }
        if self.has_flag(id, SHOWN) {
            self.journal.push(&NameRecord::Removed { id: id.0 });
            self.next_generation();
        }
        match self.is_dir(id) {
            true => self.removed_dirs.push(id),
            false => self.free.push_back(id),
        }
        self.dirs.remove(&id);
        self.names.remove(id);
        self.mailbox.tell(Event::Removed { id });
    }

    pub fn removed_dir_count(&self) -> usize {
        self.removed_dirs.len()
    }

    /// Frees the ids of removed directories. No name may be left below them.
    pub fn reclaim(&mut self) {
        self.missing.clear();
        for id in self.removed_dirs.drain(..) {
            self.dirs.remove(&id);
            self.free.push_back(id);
        }
    }

    pub fn last_use(&self, dir: FileId) -> Tick {
        self.dirs.get(&dir).map_or(Tick::NEVER, |dir| dir.used)
    }

    pub fn drop_listing(&mut self, dir: FileId) {
        self.dirs.remove(&dir);
    }

    /// Gives the name a new inode, so that its open handles keep the old one.
    pub fn renew(&mut self, id: FileId) {
        if self.node(id).is_some() {
            self.nodes[id.index()].generation = self.next_generation();
            self.flags[id.index()] &= !SHOWN;
            self.show(id);
        }
    }

    /// Call it before the kernel is given the name to keep.
    pub fn show(&mut self, id: FileId) {
        let mut id = id;
        while let Some(parent) = self.parent(id).filter(|_| !self.has_flag(id, SHOWN)) {
            self.flags[id.index()] |= SHOWN;
            self.journal.push(&shown(&self.names, &self.nodes, id));
            id = parent;
        }
    }

    pub fn flush_journal(&mut self) {
        self.journal.flush();
        if self.journal.is_bloated() {
            let ids = (1..self.names.id_limit()).map(FileId);
            let ids = ids.filter(|&id| self.names.kind(id).is_some() && self.flags[id.index()] & SHOWN != 0);
            let records = ids.map(|id| shown(&self.names, &self.nodes, id));
            self.journal.rewrite(records.chain([NameRecord::Generation(self.generation)]));
        }
    }

    pub fn is_shown(&self, id: FileId) -> bool {
        self.has_flag(id, SHOWN)
    }

    pub fn is_inherited(&self, id: FileId) -> bool {
        self.has_flag(id, INHERITED)
    }

    pub fn is_pinned(&self, id: FileId) -> bool {
        self.has_flag(id, PINNED)
    }

    pub fn set_pinned(&mut self, id: FileId, pinned: bool) {
        if let Some(flags) = self.flags.get_mut(id.index()) {
            *flags = if pinned { *flags | PINNED } else { *flags & !PINNED };
        }
    }

    /// The latest attributes, however old. Their `ino` is the source's.
    pub fn attr(&self, id: FileId) -> Option<Attr> {
        self.node(id)?.attr(&self.classes)
    }

    /// Attributes that still hold, and for how much longer.
    pub fn fresh_attr(&self, id: FileId) -> Option<(Attr, Duration)> {
        let (checked, attr) = (self.checked(id), self.attr(id)?);
        let remaining = self.clock.remaining(checked)?;
        (!self.changes.under_another_name(&attr, id, checked)).then_some((attr, remaining))
    }

    pub fn checked(&self, id: FileId) -> Tick {
        self.node(id).map_or(Tick::NEVER, |node| node.checked)
    }

    pub fn set_attr(&mut self, id: FileId, attr: &Attr, checked: Tick) {
        let Some(kind) = self.kind(id) else { return };
        if kind == Kind::File && self.attr(id).is_none_or(|before| before.size != attr.size) {
            self.mailbox.tell(Event::Size { file: id, bytes: attr.size });
        }
        self.nodes[id.index()].set_attr(&mut self.classes, attr, checked);
    }

    /// The attributes must be asked for again, and no answer now in flight counts.
    pub fn doubt_attr(&mut self, id: FileId) {
        if self.node(id).is_some() {
            self.nodes[id.index()].checked = Tick::NEVER;
            self.changes.end(Subject::File(id));
        }
    }

    /// The file was changed through the mount, and so under each of its other names too.
    pub fn note_changed(&mut self, id: FileId, source_ino: Option<u64>) {
        self.doubt_attr(id);
        if let Some(source_ino) = source_ino.or(self.attr(id).map(|attr| attr.ino)) {
            self.changes.note_inode(source_ino, self.clock.tick(), Some(id));
        }
    }

    /// The name is about to go, which changes the file's link count under its other names.
    pub fn note_unlinked(&mut self, id: FileId) {
        if let Some(attr) = self.attr(id) {
            self.changes.note_inode(attr.ino, self.clock.tick(), None);
        }
    }

    /// One of the directories on the way to `id` is no longer what it was.
    pub fn doubt_ancestry(&mut self, id: FileId) {
        self.ancestry(id).collect::<Vec<_>>().into_iter().for_each(|id| self.doubt_attr(id));
    }
}

fn shown(names: &Names, nodes: &[Node], id: FileId) -> NameRecord {
    NameRecord::Shown {
        id: id.0,
        generation: nodes[id.index()].generation,
        parent: names.parent(id).unwrap_or(FileId::ROOT).0,
        kind: KINDS.iter().position(|&kind| names.kind(id) == Some(kind)).unwrap_or(0) as u8,
        name: names.name(id).into(),
    }
}
