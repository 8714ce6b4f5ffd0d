//! The rows of names and attributes, indexed by [`FileId`], and what each answer from the source does to them.
//!
//! An inode number is a generation and an id. The kernel's references are not counted: a number that is out
//! of date gets ESTALE, upon which the kernel looks the path up again. The generation's low byte is an *incarnation*,
//! which gives the same file a second inode in the kernel and which `stat` does not show. Names that the kernel
//! holds are journaled, so that their numbers outlive the server. Each server starts a new generation, so a name
//! that the journal has lost can never pass its number on to another.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::sync::Arc;

use foreread_fuse_shim::{Attr, Errno, Error, FileType, Ino, Result};
use foreread_predictor::tree::Names;
use foreread_predictor::{Event, FileId, Kind};
use foreread_proto::trace::Record;
use serde::{Deserialize, Serialize};

use super::attrs::{Classes, Node, is_linked};
use super::changes::{Changes, RequestStamp, Subject};
use super::dirs::Dir;
use super::trust::Trust;
use crate::clock::{Clock, Tick};
use crate::config::Config;
use crate::events::{Events, Message};
use crate::journal::Journal;
use crate::version::Version;

/// An id rests behind this many others before its next use, so that work in flight never meets it anew.
const RESTING_IDS: usize = 1 << 16;
const KINDS: [Kind; 4] = [Kind::File, Kind::Dir, Kind::Symlink, Kind::Other];
const INCARNATION: u32 = 0xff;

/// The kernel may hold this name.
const KERNEL_KNOWN: u8 = 1;
/// An earlier server gave it to the kernel, with attributes that this one does not know.
const INHERITED: u8 = 2;
/// The file has had other hard links, and may show the inode number of one of them.
const WAS_LINKED: u8 = 4;
/// The row's time is that of a check which the plan made ahead.
pub(super) const PLANNED: u8 = 8;
/// Its attributes never change.
pub(super) const FIXED: u8 = 16;

#[derive(Serialize, Deserialize)]
struct KnownName {
    generation: u32,
    parent: u32,
    kind: u8,
    name: Box<[u8]>,
}

/// What a write leaves to be done once the lock is free.
#[derive(Default)]
#[must_use]
pub struct Effects {
    pub removed: Vec<FileId>,
    /// What the kernel must stop relying on.
    pub stale_attrs: Vec<Ino>,
    pub stale_names: Vec<(Ino, Box<[u8]>)>,
    pub wants_trim: bool,
    pub(super) first_links: Vec<(u64, Ino)>,
    /// The source's inodes that were changed, each with the name that it went through.
    pub(super) changed_inodes: Vec<(u64, FileId)>,
    pub(super) has_news: bool,
    pub(super) has_ended_a_change: bool,
}

pub struct Table {
    names: Names,
    nodes: Vec<Node>,
    flags: Vec<u8>,
    classes: Classes,
    pub(super) free: VecDeque<FileId>,
    /// Their ids are not free while names below them may be left.
    pub(super) removed_dirs: Vec<FileId>,
    /// A trim is due when the table holds more names than this.
    pub(super) trim_above: usize,
    pub(super) dirs: HashMap<FileId, Dir>,
    pub(super) changes: Changes,
    pub(super) trust: Trust,
    /// Its counter gives the generation of the next new name.
    journal: Journal<KnownName>,
    pub(super) clock: Clock,
    pub(super) events: Arc<Events>,
    pub(super) effects: Effects,
}

impl std::ops::Deref for Table {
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

fn ino_of(id: FileId, generation: u32) -> Ino {
    u64::from(generation) << 32 | (u64::from(id.0) + 1)
}

/// The id in an inode number, whatever its generation.
pub fn id_of(ino: Ino) -> FileId {
    FileId((ino as u32).wrapping_sub(1))
}

pub fn without_incarnation(ino: Ino) -> Ino {
    ino & !(u64::from(INCARNATION) << 32)
}

/// A second inode for a name that never has more than one incarnation itself.
pub fn alias_of(ino: Ino) -> Ino {
    ino | u64::from(INCARNATION) << 32
}

impl Table {
    pub fn new(journal: File, config: &Config, clock: Clock, events: Arc<Events>) -> std::io::Result<Table> {
        let mut table = Table {
            names: Names::default(),
            nodes: vec![Node::new(0)],
            flags: vec![0],
            classes: Classes::default(),
            free: VecDeque::new(),
            removed_dirs: Vec::new(),
            trim_above: config.max_files as usize,
            dirs: HashMap::new(),
            changes: Changes::default(),
            trust: Trust::new(config.ttl_covers_all_files),
            journal: Journal::open(journal)?,
            clock,
            events,
            effects: Effects::default(),
        };
        table.next_generation();
        table.inherit_names();
        Ok(table)
    }

    fn inherit_names(&mut self) {
        let mut ids = Vec::new();
        for (key, KnownName { generation, parent, kind, name }) in self.journal.records() {
            let id = FileId(key as u32);
            self.names.insert(id, FileId(parent), &name, KINDS[usize::from(kind) % KINDS.len()]);
            self.set_node(id, Node::new(generation), KERNEL_KNOWN | INHERITED);
            ids.push(id);
        }
        // The predictor is told each directory before what is in it.
        ids.sort_by_cached_key(|&id| self.ancestry(id).count());
        for id in ids {
            if self.parent(id).is_some_and(|parent| self.is_dir(parent)) {
                self.tell_name(id);
            } else {
                self.names.remove(id);
                self.journal.remove(id.0.into());
            }
        }
        let unused = (1..self.nodes.len() as u32).map(FileId).filter(|&id| self.kind(id).is_none());
        self.free = unused.collect();
    }

    fn set_node(&mut self, id: FileId, node: Node, flags: u8) {
        if self.nodes.len() <= id.index() {
            self.nodes.resize(id.index() + 1, Node::default());
            self.flags.resize(id.index() + 1, 0);
        }
        (self.nodes[id.index()], self.flags[id.index()]) = (node, flags);
    }

    /// That of the next new name.
    fn generation(&self) -> u32 {
        (self.journal.counter() as u32).wrapping_mul(INCARNATION + 1)
    }

    /// A generation that no inode has had.
    fn next_generation(&mut self) -> u32 {
        self.journal.advance_counter();
        self.generation()
    }

    /// An inode number for a file that has no name.
    pub fn unnamed_ino(&mut self) -> Ino {
        let id = self.unused_id();
        let ino = ino_of(id, self.generation());
        self.set_node(id, Node::default(), 0);
        self.free.push_back(id);
        self.next_generation();
        ino
    }

    fn unused_id(&mut self) -> FileId {
        let rested = if self.free.len() > RESTING_IDS { self.free.pop_front() } else { None };
        rested.unwrap_or(FileId(self.nodes.len() as u32))
    }

    fn node(&self, id: FileId) -> Option<&Node> {
        self.nodes.get(id.index()).filter(|_| self.kind(id).is_some())
    }

    pub(super) fn has_flag(&self, id: FileId, flag: u8) -> bool {
        self.kind(id).is_some() && self.flags[id.index()] & flag != 0
    }

    pub fn is_dir(&self, id: FileId) -> bool {
        self.kind(id) == Some(Kind::Dir)
    }

    pub fn ino(&self, id: FileId) -> Ino {
        ino_of(id, self.node(id).map_or(u32::MAX, |node| node.generation))
    }

    /// The name that the inode, of whichever incarnation, still has.
    pub fn resolve(&self, ino: Ino) -> Result<FileId> {
        let id = id_of(ino);
        if self.node(id).is_some() && without_incarnation(self.ino(id)) == without_incarnation(ino) {
            Ok(id)
        } else {
            Err(Error::because(Errno::STALE, "the inode no longer has its name"))
        }
    }

    pub(super) fn insert(&mut self, dir: FileId, name: &[u8], kind: Kind) -> Result<FileId> {
        let id = self.unused_id();
        if !self.names.insert(id, dir, name, kind) {
            return Err(Error::because(Errno::NOMEM, "the table of names is full"));
        }
        self.set_node(id, Node::new(self.generation()), 0);
        self.effects.wants_trim |= self.count() > self.trim_above;
        Ok(id)
    }

    /// The id of a name of this kind, which is added if the table lacks it.
    pub fn add(&mut self, dir: FileId, name: &[u8], kind: Kind) -> Result<FileId> {
        match self.child(dir, name) {
            Some(id) if self.kind(id) == Some(kind) => Ok(id),
            _ if !self.is_dir(dir) => Err(Error::because(Errno::STALE, "the directory has gone")),
            other_kind => {
                other_kind.into_iter().for_each(|id| self.remove(id));
                self.insert(dir, name, kind).inspect(|&id| self.tell_name(id))
            }
        }
    }

    /// Under the table's lock, so that the predictor hears of changes in their order.
    pub(super) fn tell(&mut self, event: Event) {
        self.events.push(Message::Record(Record::Event(event)));
        self.effects.has_news = true;
    }

    fn tell_name(&mut self, id: FileId) {
        if let (Some(parent), Some(kind)) = (self.parent(id), self.kind(id)) {
            self.tell(Event::Named { id, parent, name: self.name(id).into(), kind });
        }
    }

    /// Moves `id` to a name that the table lacks.
    fn rename(&mut self, id: FileId, dir: FileId, name: &[u8]) {
        let Some(kind) = self.kind(id) else { return };
        self.names.insert(id, dir, name, kind);
        self.tell_name(id);
        self.mark_kernel_known(dir);
        self.journal_name(id);
    }

    /// Follows a rename on the source, which may be one that an earlier server made. Returns the file that it replaced.
    pub fn move_name(
        &mut self,
        from: (FileId, &[u8]),
        to: (FileId, &[u8]),
        exchanges: bool,
        was_resent: bool,
    ) -> Option<FileId> {
        match (self.child(from.0, from.1), self.child(to.0, to.1)) {
            (Some(source), Some(target)) if exchanges => {
                // No file can have this name, so it is free for the moment in between.
                self.rename(target, to.0, b"/");
                self.rename(source, to.0, to.1);
                self.rename(target, from.0, from.1);
            }
            (Some(source), target) if !exchanges => {
                let target = target.filter(|&target| target != source).inspect(|&target| self.unlink(target));
                self.rename(source, to.0, to.1);
                return target;
            }
            (None, Some(_)) if was_resent => {}
            (source, target) => source.into_iter().chain(target).for_each(|id| self.remove(id)),
        }
        None
    }

    /// The name is gone, though its open handles live on. What is below a directory goes at the next trim.
    pub fn remove(&mut self, id: FileId) {
        if id == FileId::ROOT || self.kind(id).is_none() {
            return;
        }
        if self.is_kernel_known(id) {
            self.journal.remove(id.0.into());
            self.next_generation();
        }
        match self.is_dir(id) {
            true => self.removed_dirs.push(id),
            false => self.free.push_back(id),
        }
        self.effects.wants_trim |= self.removed_dirs.len() > super::trim::MAX_REMOVED_DIRS;
        self.dirs.remove(&id);
        self.names.remove(id);
        self.changes.advance();
        self.effects.removed.push(id);
        self.tell(Event::Removed { id });
    }

    /// As `remove`, for a name that went without the mount, and so without the kernel, knowing.
    pub fn remove_external(&mut self, id: FileId) {
        self.effects.wants_trim |= self.is_dir(id);
        self.note_change_seen(id);
        self.expire_name(id);
        self.remove(id);
    }

    /// If `ino` is the name's inode, leaves it to its open handles and gives the name one of the next incarnation.
    /// False if the name has gone.
    pub fn new_incarnation(&mut self, ino: Ino) -> bool {
        let id = id_of(ino);
        if self.node(id).is_some() && self.ino(id) == ino {
            let generation = self.nodes[id.index()].generation;
            self.set_generation(id, generation & !INCARNATION | generation.wrapping_add(1) & INCARNATION);
        }
        self.node(id).is_some()
    }

    fn set_generation(&mut self, id: FileId, generation: u32) {
        self.expire_name(id);
        self.nodes[id.index()].generation = generation;
        if self.is_kernel_known(id) {
            self.journal_name(id);
        }
    }

    /// Call it before the kernel is given the name to keep.
    pub fn mark_kernel_known(&mut self, mut id: FileId) {
        if let Some(dir) = self.parent(id) {
            self.note_use(dir);
        }
        while let Some(parent) = self.parent(id).filter(|_| !self.is_kernel_known(id)) {
            self.journal_name(id);
            id = parent;
        }
    }

    fn journal_name(&mut self, id: FileId) {
        let record = KnownName {
            generation: self.nodes[id.index()].generation,
            parent: self.parent(id).unwrap_or(FileId::ROOT).0,
            kind: KINDS.iter().position(|&kind| self.kind(id) == Some(kind)).unwrap_or(0) as u8,
            name: self.name(id).into(),
        };
        self.journal.put(id.0.into(), &record);
        self.flags[id.index()] |= KERNEL_KNOWN;
    }

    pub fn is_kernel_known(&self, id: FileId) -> bool {
        id == FileId::ROOT || self.has_flag(id, KERNEL_KNOWN)
    }

    pub fn was_linked(&self, id: FileId, attr: &Attr) -> bool {
        self.has_flag(id, WAS_LINKED) && self.attr(id).is_some_and(|known| known.ino == attr.ino)
    }

    /// The latest attributes, however old. Their `ino` is the source's.
    pub fn attr(&self, id: FileId) -> Option<Attr> {
        self.node(id)?.attr(&self.classes)
    }

    /// When the attributes were last known to hold.
    pub fn checked(&self, id: FileId) -> Tick {
        self.node(id).map_or(Tick::NEVER, |node| node.checked)
    }

    pub(super) fn set_checked(&mut self, id: FileId, checked: Tick, flag: u8) {
        self.nodes[id.index()].checked = checked;
        self.flags[id.index()] |= flag;
    }

    pub fn stamp(&self) -> RequestStamp {
        self.changes.stamp(self.clock.tick())
    }

    pub fn subject_of_name(&self, id: FileId) -> Subject {
        Subject::name(self.parent(id).unwrap_or(id), self.name(id))
    }

    pub fn has_changed(&self, subject: Subject, stamp: &RequestStamp) -> bool {
        self.changes.any_since(stamp) && self.changes.since(subject, stamp)
    }

    /// Whether nothing was changed through the mount that an answer about `id` could have missed.
    pub fn still_holds(&self, id: FileId, stamp: &RequestStamp) -> bool {
        let has_changed = |subject| self.changes.since(subject, stamp);
        self.kind(id).is_some()
            && !(self.changes.any_since(stamp)
                && (has_changed(Subject::File(id)) || has_changed(self.subject_of_name(id))))
    }

    /// Takes the attributes that the source gave for `id`. ESTALE if it is now of another kind.
    pub fn record(&mut self, id: FileId, attr: &Attr, stamp: &RequestStamp) -> Result<()> {
        let kind = kind_of(FileType::from_raw_mode(attr.mode));
        if self.kind(id) != Some(kind) {
            self.parent(id).into_iter().for_each(|dir| self.invalidate_listing(dir));
            self.remove_external(id);
            return Err(Error::because(Errno::STALE, "another kind of file has taken the name"));
        }
        if self.has_flag(id, FIXED) || !self.still_holds(id, stamp) || stamp.tick < self.checked(id) {
            return Ok(());
        }
        let before = self.attr(id);
        match before {
            Some(before) if Version::of(&before) != Version::of(attr) => self.outdate(id),
            None if self.has_flag(id, INHERITED) => self.expire_attr(id),
            _ => {}
        }
        match before {
            // Another file has taken the name. A directory keeps its number, as it may be someone's cwd.
            Some(before) if before.ino != attr.ino && kind != Kind::Dir => {
                let generation = self.next_generation();
                self.set_generation(id, generation);
                self.flags[id.index()] &= !WAS_LINKED;
            }
            Some(_) if is_linked(attr) && !self.has_flag(id, WAS_LINKED) => {
                self.effects.first_links.push((attr.ino, without_incarnation(self.ino(id))));
            }
            _ => {}
        }
        if is_linked(attr) {
            self.flags[id.index()] |= WAS_LINKED;
        }
        if kind == Kind::File && before.is_none_or(|before| before.size != attr.size) {
            self.tell(Event::Size { file: id, bytes: attr.size });
        }
        // Only the plan renews a planned file's check. Otherwise its readers would keep it planned for ever.
        let checked = if self.has_flag(id, PLANNED) { self.checked(id) } else { stamp.tick };
        self.nodes[id.index()].set_attr(&mut self.classes, attr, checked);
        Ok(())
    }

    /// The source shows another version than the row has.
    pub fn outdate(&mut self, id: FileId) {
        if self.node(id).is_none() || self.has_flag(id, FIXED) {
            return;
        }
        self.note_change_seen(id);
        self.flags[id.index()] &= !PLANNED;
        self.nodes[id.index()].checked = Tick::NEVER;
        self.expire_attr(id);
        self.invalidate_listing(id);
    }

    /// The attributes must be asked for again, and no answer now in flight counts.
    pub fn invalidate_attr(&mut self, id: FileId) {
        if self.node(id).is_some() {
            self.nodes[id.index()].checked = Tick::NEVER;
            self.flags[id.index()] &= !PLANNED;
            self.changes.end(Subject::File(id));
        }
    }

    /// As `invalidate_attr`, for a change that the kernel does not know of either.
    pub fn invalidate(&mut self, id: FileId) {
        self.invalidate_attr(id);
        self.expire_attr(id);
    }

    /// One of the directories on the way to `id` is no longer what it was.
    pub fn invalidate_ancestry(&mut self, id: FileId) {
        self.ancestry(id).collect::<Vec<_>>().into_iter().for_each(|id| self.invalidate_attr(id));
    }

    /// The source has been mounted anew.
    pub fn invalidate_all(&mut self) {
        self.trust.void_all_checks(self.clock.tick());
        self.expire_attr(FileId::ROOT);
    }

    pub(super) fn expire_attr(&mut self, id: FileId) {
        if self.is_kernel_known(id) {
            self.effects.stale_attrs.push(self.ino(id));
        }
    }

    /// Makes the kernel look the name up again, soon.
    pub fn expire_name(&mut self, id: FileId) {
        if let Some(dir) = self.parent(id).filter(|_| self.is_kernel_known(id)) {
            self.effects.stale_names.push((self.ino(dir), self.name(id).into()));
        }
    }

    /// The file was changed through the mount, and so under each of its other names too.
    pub fn note_changed(&mut self, id: FileId, source_ino: Option<u64>) {
        self.invalidate_attr(id);
        self.parent(id).into_iter().for_each(|dir| self.end_trust_in(dir));
        if let Some(source_ino) = source_ino.or(self.attr(id).map(|attr| attr.ino)) {
            self.changes.note_inode(source_ino, self.clock.tick(), Some(id));
            self.effects.changed_inodes.push((source_ino, id));
        }
    }

    /// The name was removed through the mount, which changes the file's link count under its other names.
    pub fn unlink(&mut self, id: FileId) {
        if let Some(attr) = self.attr(id) {
            self.changes.note_inode(attr.ino, self.clock.tick(), None);
            self.effects.changed_inodes.push((attr.ino, id));
        }
        self.remove(id);
    }

    /// The mount is about to make, remove or move this name. Requests for it wait for `end_change`.
    pub fn begin_change(&mut self, dir: FileId, name: &[u8]) {
        self.changes.begin(Subject::name(dir, name));
    }

    pub fn end_change(&mut self, dir: FileId, name: &[u8]) {
        self.changes.end(Subject::name(dir, name));
        self.effects.has_ended_a_change = true;
        self.invalidate_attr(dir);
        self.invalidate_listing(dir);
        self.end_trust_in(dir);
        self.child(dir, name).into_iter().for_each(|id| self.note_changed(id, None));
    }
}
