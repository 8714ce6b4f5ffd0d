//! An inode that is open in the kernel, and its handles.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use foreread_fuse_shim::{Attr, BackingId, HandleId, Ino};
use foreread_predictor::Reader;
use parking_lot::Mutex;
use rustix::fs::OFlags;
use smallvec::SmallVec;

use super::descriptors::{Origin, SourceFile};
use super::streams::Streams;
use crate::cache::{DiskCopy, Object};
use crate::source::{Actor, User};
use crate::version::Version;

/// The kernel's mark on the open of a program that is to be run.
pub const TO_EXECUTE: OFlags = OFlags::from_bits_retain(0x20);

pub struct Inode {
    pub ino: Ino,
    pub origin: Arc<Origin>,
    /// The copy that the kernel reads by itself, for as long as any handle is open.
    pub backing: Option<Backing>,
    /// A write through a sibling has outdated the kernel's pages.
    pub has_stale_pages: AtomicBool,
    /// The version at which a lock last had the pages dropped. It is held while they are dropped.
    pub pages_dropped_at: Mutex<Option<Version>>,
    /// It is never held during I/O.
    pub state: Mutex<InodeState>,
}

pub struct InodeState {
    /// What `fstat` shows once the name has gone to another version.
    pub attr: Attr,
    /// The version that every handle reads. With none, the inode is *uncached*: they read what the source holds.
    pub reading: Option<Arc<Reading>>,
    /// Another machine is changing the file, so it stays uncached until it is closed.
    pub is_volatile: bool,
    /// The kernel has been told to forget the attributes, and is given none to keep while the inode is uncached.
    pub has_expired: bool,
    pub handles: SmallVec<[Arc<Handle>; 1]>,
}

pub struct Backing {
    pub id: BackingId,
    pub object: Arc<Object>,
    /// The version that the copy's file holds, which moves once the inode is uncached.
    pub mirrored: Mutex<Version>,
}

/// One version of a file, while someone reads it.
pub struct Reading {
    pub object: Arc<Object>,
    pub origin: Arc<Origin>,
    pub streams: Mutex<Streams>,
}

pub struct Handle {
    pub id: HandleId,
    pub user: Arc<User>,
    pub flags: OFlags,
    /// Set where the predictor was told of the open, and so must hear of the close.
    pub reader: Option<Reader>,
    /// A writer has a descriptor of its own; after a restart, only once it is used.
    pub source: Mutex<Option<Arc<SourceFile>>>,
    pub is_stashed: AtomicBool,
    /// A descriptor of it has been closed, so its release may be on the way.
    pub is_flushed: AtomicBool,
    pub waited_micros: AtomicU64,
    pub bytes_read: AtomicU64,
    /// Reads that began past all that had been read.
    pub skips: AtomicU64,
    furthest: AtomicU64,
}

impl Reading {
    pub fn new(object: Arc<Object>, origin: Arc<Origin>) -> Arc<Reading> {
        Arc::new(Reading { object, origin, streams: Mutex::default() })
    }
}

impl Inode {
    pub fn reading(&self) -> Option<Arc<Reading>> {
        self.state.lock().reading.clone()
    }

    pub fn handles(&self) -> SmallVec<[Arc<Handle>; 1]> {
        self.state.lock().handles.clone()
    }

    /// Whether these attributes describe the bytes that the handles read.
    pub fn can_show(&self, attr: &Attr) -> bool {
        let state = self.state.lock();
        let shows =
            |version: Version| state.reading.is_none() || version.has_same_content(&Version::of(attr));
        self.origin.source_ino == attr.ino && shows(Version::of(&state.attr))
    }

    /// Whether a user who may read the file with `attr` may also read what the handles do.
    pub(super) fn may_show(&self, user: &User, attr: &Attr) -> bool {
        self.can_show(attr) || self.reading().is_none_or(|old| old.object.allows(user, old.object.version()))
    }

    /// Whether a new handle of the same file can join. It found `attr`, and wants `object`, or else the source.
    pub(super) fn admit(&self, attr: Attr, object: Option<&Arc<Object>>) -> bool {
        let mut state = self.state.lock();
        let read = |object: &Arc<Object>| Some(Reading::new(object.clone(), self.origin.clone()));
        let reading = match (&state.reading, object, &self.backing) {
            // A writer's shared mapping would store to the copy alone, and nothing would reach the source.
            (_, None, Some(_)) | (None, _, Some(_)) => return false,
            (Some(_), None, None) if Version::of(&state.attr).has_same_content(&Version::of(&attr)) => None,
            (Some(_), None, None) => return false,
            (None, Some(new), None) if !state.is_volatile => read(new),
            (None, _, None) => None,
            (Some(old), Some(new), backing) => {
                let is_same = old.object.is_settled && old.object.version() == new.version();
                match backing {
                    _ if old.object.key != new.key && !is_same => return false,
                    Some(backing) if backing.object.disk_copy().is_none_or(DiskCopy::is_lost) => {
                        return false;
                    }
                    // The others' copy has been evicted, or never was kept.
                    None if old.object.key != new.key && new.is_kept() => read(new),
                    _ => Some(old.clone()),
                }
            }
        };
        state.has_expired &= reading.is_none();
        (state.attr, state.reading) = (attr, reading);
        true
    }
}

impl Handle {
    pub fn new(id: HandleId, user: Arc<User>, flags: OFlags) -> Handle {
        let (source, is_stashed, is_flushed, waited_micros, bytes_read, skips, furthest) = Default::default();
        Handle {
            id,
            user,
            flags,
            reader: None,
            source,
            is_stashed,
            is_flushed,
            waited_micros,
            bytes_read,
            skips,
            furthest,
        }
    }

    pub fn actor(&self) -> Actor {
        Actor::waiting(self.user.clone())
    }

    pub fn writes(&self) -> bool {
        self.flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC | OFlags::CREATE)
    }

    pub fn note_read(&self, offset: u64, bytes: u64) {
        let before = self.furthest.fetch_max(offset.saturating_add(bytes), Relaxed);
        self.bytes_read.fetch_add(bytes, Relaxed);
        self.skips.fetch_add((bytes > 0 && offset > before).into(), Relaxed);
    }

    pub fn note_wait(&self, since: Instant) {
        self.waited_micros.fetch_add(since.elapsed().as_micros() as u64, Relaxed);
    }
}
