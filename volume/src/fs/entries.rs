//! Decides what the kernel is told of each inode, and for how long it may go without asking again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_fuse_shim::{Attr, Entry, FileType, Ino};
use foreread_predictor::{FileId, Kind};

use crate::handles::Handles;
use crate::namespace::{Namespace, Table, alias_of, is_linked};
use crate::parts::Parts;
use crate::source::{Client, ONE_REQUEST, Posix};
use crate::store::CHUNK;

/// The kernel rounds it up to a tick of its clock, so the answer to a lookup also serves the `stat` that caused it.
const ONE_CALL: Duration = Duration::from_nanos(1);
/// Each name below a directory is asked for by its whole path, so the directory's own name decides nothing.
const DIRECTORY_NAME: Duration = Duration::from_millis(100);
const MAX_HELD_NAMES: u64 = 1 << 14;
/// The kernel counts a TTL in its own ticks.
const EXPIRY_SLACK: Duration = Duration::from_millis(20);

pub struct Entries {
    names: Arc<Namespace>,
    handles: Arc<Handles>,
    client: Arc<Client>,
    posix: Arc<Posix>,
    /// Until when the kernel keeps each trusted name that may serve as a lock.
    held_until: moka::sync::Cache<Ino, Instant>,
}

/// A directory's size and times move with its names, which the plan has not checked.
fn attr_ttl(names: &Table, id: FileId, trusted_for: Duration) -> Duration {
    if names.is_dir(id) && names.rests_on_plan(id) { Duration::ZERO } else { trusted_for }
}

impl Entries {
    pub fn new(parts: &Parts) -> Entries {
        Entries {
            names: parts.names.clone(),
            handles: parts.handles.clone(),
            client: parts.client.clone(),
            posix: parts.posix.clone(),
            held_until: moka::sync::Cache::new(MAX_HELD_NAMES),
        }
    }

    /// An entry that the kernel must ask for again at its next use.
    pub fn expired(&self, ino: Ino, mut attr: Attr) -> Entry {
        if ino == alias_of(ino) && FileType::from_raw_mode(attr.mode).is_fifo() {
            // The mount allows no devices, so the kernel refuses to open it.
            attr.mode = attr.mode & !libc::S_IFMT | libc::S_IFCHR;
        }
        // A program that seeks about in a large file reads a buffer at each place, so it gets the source's own size.
        let block_size = if attr.size > CHUNK { self.posix.block_size() } else { ONE_REQUEST as u32 };
        Entry { attr: Attr { ino, ..attr }, attr_ttl: Duration::ZERO, name_ttl: Duration::ZERO, block_size }
    }

    /// The answer to a `stat`.
    pub fn shown(&self, ino: Ino, attr: Attr, attr_ttl: Duration) -> Entry {
        let mut entry = Entry { attr_ttl, ..self.expired(ino, attr) };
        entry.attr.ino = self.names.shown_number(ino, &attr);
        entry
    }

    /// The answer to a `stat`, if it needs no word from the source.
    pub fn trusted(&self, ino: Ino) -> Option<Entry> {
        let names = self.names.read();
        let id = names.resolve(ino).ok()?;
        let (attr, trusted_for) = names.trusted_attr(id)?;
        let ttl = Some(attr_ttl(&names, id, trusted_for)).filter(|ttl| !ttl.is_zero())?;
        drop(names);
        let is_current = !self.handles.has_writer(attr.ino)
            && self.handles.inode(ino).is_none_or(|inode| inode.reads_version_of(&attr));
        is_current.then(|| self.shown(ino, attr, ttl.min(self.longest_attr_ttl(ino, &attr, true))))
    }

    /// An import looks at the same directories thousands of times, so the kernel may keep the attributes of one at rest for
    /// as long as its name.
    pub fn ttl_during_a_start(&self, ino: Ino) -> Duration {
        let names = self.names.read();
        let is_kept = names.resolve(ino).is_ok_and(|id| names.is_dir(id) && names.is_expected_to_stay(id));
        if is_kept && !self.client.users().acts_as_callers() { DIRECTORY_NAME } else { Duration::ZERO }
    }

    /// The kernel keeps no attributes that could change under an open handle, or under another name unseen.
    fn longest_attr_ttl(&self, ino: Ino, attr: &Attr, is_trusted: bool) -> Duration {
        let suits_handles = self
            .handles
            .inode(ino)
            .is_none_or(|inode| is_trusted && inode.kernel_keeps_attr() && inode.reads_version_of(attr));
        if !suits_handles || self.handles.has_writer(attr.ino) {
            return Duration::ZERO;
        }
        match is_linked(attr) {
            false => Duration::MAX,
            true if self.names.shown_number(ino, attr) == ino => ONE_CALL,
            true => Duration::ZERO,
        }
    }

    /// What the kernel is given for a name whose attributes were `found` just now. `None` if it is no longer that `name`.
    pub fn named(&self, id: FileId, found: Attr, name: Option<(FileId, &[u8])>) -> Option<Entry> {
        let names = self.names.read();
        let kind = names.kind(id)?;
        if name.is_some_and(|(dir, name)| names.parent(id) != Some(dir) || names.name(id) != name) {
            return None;
        }
        let (ino, trusted) = (names.ino(id), names.trusted_attr(id));
        let (attr, mut attr_ttl, name_ttl) = match trusted {
            Some((attr, trusted_for)) => (attr, attr_ttl(&names, id, trusted_for), trusted_for),
            None if kind == Kind::Dir => (
                found,
                Duration::ZERO,
                names.remaining(names.stamp().tick).unwrap_or_default().min(DIRECTORY_NAME),
            ),
            None => (found, ONE_CALL, Duration::ZERO),
        };
        // With several users, the kernel may keep a name only where each of them gets the same answer.
        let public_for =
            || names.parent(id).filter(|_| kind != Kind::Other).and_then(|dir| names.public_for(dir));
        let name_ttl = match self.client.users().acts_as_callers() {
            true => name_ttl.min(public_for().unwrap_or_default()),
            false => name_ttl,
        };
        let may_be_a_lock =
            if names.rests_on_plan(id) { kind == Kind::Dir } else { names.is_young_and_small(id) };
        let is_held_lock = trusted.is_some() && may_be_a_lock;
        let is_unnoted = !names.is_kernel_known(id) || names.parent(id).is_some_and(|dir| names.is_idle(dir));
        drop(names);
        if is_unnoted {
            self.names.write(|names| names.mark_kernel_known(id));
        }
        if is_held_lock {
            self.held_until.insert(ino, Instant::now() + name_ttl);
        }
        // A lookup's answer has no room for another number than the inode's own.
        if self.names.shown_number(ino, &attr) != ino {
            attr_ttl = Duration::ZERO;
        }
        let attr_ttl = attr_ttl.min(self.longest_attr_ttl(ino, &attr, trusted.is_some()));
        Some(Entry { attr_ttl, name_ttl, ..self.expired(ino, attr) })
    }

    /// The kernel looks up a name that it holds only before `mkdir`, `O_EXCL` and their like.
    pub fn is_held_lock(&self, ino: Ino) -> bool {
        self.held_until.get(&ino) > Some(Instant::now() + EXPIRY_SLACK)
    }
}
