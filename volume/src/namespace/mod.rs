//! The names and attributes that the mount knows, in packed tables under one read-mostly lock.
//!
//! It asks the source nothing and tells the kernel nothing: a write hands its [`Effects`] to an observer, which
//! acts on them. Long work takes the lock for one slice of names at a time.

mod attrs;
mod changes;
mod dirs;
mod kinds;
mod table;
mod trim;
mod trust;

use std::ffi::OsString;
use std::ops::Deref;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use foreread_fuse_shim::{Attr, Ino};
use foreread_predictor::FileId;
use parking_lot::{Condvar, Mutex, RwLock};

pub use attrs::is_linked;
pub use changes::{RequestStamp, Subject};
pub use dirs::Listing;
pub use kinds::{is_apt_to_change, may_be_output};
pub use table::{Effects, Table, alias_of, id_of, kind_of, without_incarnation};

use crate::events::Events;
use crate::lock_times::timed;

/// About 100 µs of work.
const NAMES_IN_A_SLICE: usize = 512;
const MAX_LINK_NUMBERS: u64 = 1 << 17;

pub struct Namespace {
    limit: usize,
    observer: Box<dyn Fn(Effects) + Send + Sync>,
    /// These two spare most requests a look at the table.
    quiet_sequence: AtomicU64,
    has_links: AtomicBool,
    events: Arc<Events>,
    table: RwLock<Table>,
    change_ended: (Mutex<()>, Condvar),
    /// The inode number that all hard links of a file show, by the source's.
    link_numbers: moka::sync::Cache<u64, Ino>,
}

impl Namespace {
    pub fn new(table: Table, observer: impl Fn(Effects) + Send + Sync + 'static) -> Namespace {
        let link_numbers = moka::sync::Cache::new(MAX_LINK_NUMBERS);
        Namespace {
            limit: table.trim_above,
            observer: Box::new(observer),
            quiet_sequence: table.changes.quiet_sequence().into(),
            has_links: false.into(),
            events: table.events.clone(),
            table: RwLock::new(table),
            change_ended: Default::default(),
            link_numbers,
        }
    }

    pub fn read(&self) -> impl Deref<Target = Table> {
        timed("namespace, shared", self.table.read())
    }

    pub fn write<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = timed("namespace", self.table.write());
        let result = change(&mut table);
        self.expire_changed_links(&mut table);
        let effects = std::mem::take(&mut table.effects);
        self.quiet_sequence.store(table.changes.quiet_sequence(), SeqCst);
        drop(table);
        if effects.has_news {
            self.events.wake_planner();
        }
        effects.first_links.iter().for_each(|&(source_ino, number)| self.note_link(source_ino, number));
        if effects.has_ended_a_change {
            let _waiters = self.change_ended.0.lock();
            self.change_ended.1.notify_all();
        }
        (self.observer)(effects);
        result
    }

    /// Of a file's hard links, the kernel keeps the attributes of only the one whose number they all show.
    fn shown_link(&self, source_ino: u64) -> Option<FileId> {
        self.has_links.load(SeqCst).then(|| self.link_numbers.get(&source_ino))?.map(id_of)
    }

    fn expire_changed_links(&self, table: &mut Table) {
        for (source_ino, through) in std::mem::take(&mut table.effects.changed_inodes) {
            if let Some(shown) = self.shown_link(source_ino).filter(|&id| id != through) {
                table.expire_attr(shown);
            }
        }
    }

    /// For a file that is about to be written, as the mount hears nothing of a write that is passed through.
    pub fn expire_shown_link(&self, source_ino: u64) {
        if let Some(shown) = self.shown_link(source_ino) {
            self.write(|table| table.expire_attr(shown));
        }
    }

    /// Relative to the mount point, and empty if the name has gone.
    pub fn path_of(&self, id: FileId) -> PathBuf {
        OsString::from_vec(self.read().path(id).unwrap_or_default()).into()
    }

    /// A trim keeps the names within this number, and no directory may hold more.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The ids for which `keep` holds.
    pub fn filter(&self, ids: &[FileId], mut keep: impl FnMut(&Table, FileId) -> bool) -> Vec<FileId> {
        let mut kept = Vec::new();
        for slice in ids.chunks(NAMES_IN_A_SLICE) {
            let table = self.read();
            kept.extend(slice.iter().filter(|&&id| keep(&table, id)));
        }
        kept
    }

    /// As `filter`, over every name but the root.
    pub fn select(&self, mut keep: impl FnMut(&Table, FileId) -> bool) -> Vec<FileId> {
        let limit = self.read().id_limit();
        let all: Vec<FileId> = (1..limit).map(FileId).collect();
        self.filter(&all, |table, id| table.kind(id).is_some() && keep(table, id))
    }

    fn is_quiet_since(&self, stamp: &RequestStamp) -> bool {
        self.quiet_sequence.load(SeqCst) == stamp.sequence
    }

    /// See [`Table::still_holds`].
    pub fn still_holds(&self, id: FileId, stamp: &RequestStamp) -> bool {
        self.is_quiet_since(stamp) || self.read().still_holds(id, stamp)
    }

    /// Whether a name on the path to `id`, or to `child` in it, was changed through the mount since a request
    /// for that path went out. If so, it first waits until the change is over.
    pub fn await_path_change(&self, id: FileId, child: Option<&[u8]>, stamp: &RequestStamp) -> bool {
        let is_changed = |stamp: Option<&RequestStamp>| {
            let table = self.read();
            let stamp = stamp.copied().unwrap_or_else(|| table.stamp());
            let above = table.ancestry(id).map(|id| table.subject_of_name(id));
            let mut names = above.chain(child.map(|child| Subject::name(id, child)));
            table.changes.any_since(&stamp) && names.any(|name| table.changes.since(name, &stamp))
        };
        let has_changed = !self.is_quiet_since(stamp) && is_changed(Some(stamp));
        if has_changed {
            self.change_ended.1.wait_while(&mut self.change_ended.0.lock(), |()| is_changed(None));
        }
        has_changed
    }

    /// The number that `stat` shows. It outlasts a new incarnation, and all hard links of a file share it.
    pub fn shown_number(&self, ino: Ino, attr: &Attr) -> Ino {
        let own = without_incarnation(ino);
        match attrs::is_linked(attr) {
            true => self.link_numbers.get_with(attr.ino, || {
                self.has_links.store(true, SeqCst);
                own
            }),
            false if self.has_links.load(SeqCst) && self.read().was_linked(id_of(ino), attr) => {
                self.link_numbers.get(&attr.ino).unwrap_or(own)
            }
            false => own,
        }
    }

    /// A hard link was made through the mount, to a file that showed `number`.
    pub fn note_link(&self, source_ino: u64, number: Ino) {
        self.has_links.store(true, SeqCst);
        self.link_numbers.insert(source_ino, number);
    }
}
