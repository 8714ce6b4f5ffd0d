//! One open of a file.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use foreread_fuse_shim::HandleId;
use foreread_predictor::Reader;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::{Inode, Streams};
use crate::source::{Actor, SourceFile, User};

/// The kernel's mark on the open of a program that is to be run.
pub const TO_EXECUTE: OFlags = OFlags::from_bits_retain(0x20);

/// Who opens a file, and how.
#[derive(Clone)]
pub struct Opener {
    pub id: HandleId,
    pub user: Arc<User>,
    pub flags: OFlags,
    /// Set where the predictor was told of the open, and so must hear of the close.
    pub reader: Option<Reader>,
}

pub struct Handle {
    opener: Opener,
    pub inode: Arc<Inode>,
    pub streams: Mutex<Streams>,
    /// A writer's descriptor is never closed under it. After a restart it has one only once it is used.
    pub(super) writer: Mutex<Option<Arc<SourceFile>>>,
    pub(super) opening: Mutex<()>,
    /// These spare the many opens that use no descriptor a look at the tables.
    pub(super) has_descriptor: AtomicBool,
    pub(super) is_stashed: AtomicBool,
    pub(super) is_closed: AtomicBool,
    /// A descriptor of it has been closed, so its release may be on the way.
    pub(super) is_flushed: AtomicBool,
    usage: Mutex<Usage>,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub waited: Duration,
    pub bytes_read: u64,
    pub has_missed: bool,
    /// Reads that began past all that had been read.
    pub skips: u64,
    /// The end of the furthest read. One that found the end of the file counts as a byte.
    furthest: u64,
}

impl Opener {
    pub fn actor(&self) -> Actor {
        Actor::waiting(self.user.clone())
    }

    pub fn writes(&self) -> bool {
        self.flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC | OFlags::CREATE)
    }
}

impl std::ops::Deref for Handle {
    type Target = Opener;

    fn deref(&self) -> &Opener {
        &self.opener
    }
}

impl Handle {
    pub(super) fn new(opener: Opener, inode: Arc<Inode>) -> Handle {
        Handle {
            opener,
            inode,
            streams: Mutex::default(),
            writer: Mutex::default(),
            opening: Mutex::default(),
            has_descriptor: false.into(),
            is_stashed: false.into(),
            is_closed: false.into(),
            is_flushed: false.into(),
            usage: Mutex::default(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub fn is_flushed(&self) -> bool {
        self.is_flushed.load(Relaxed)
    }

    pub fn note_flush(&self) {
        self.is_flushed.store(true, Relaxed);
    }

    pub fn usage(&self) -> Usage {
        *self.usage.lock()
    }

    /// Whether a read here goes back to where the handle has been, as a program does that polls a file.
    pub fn has_been_at(&self, offset: u64) -> bool {
        offset < self.usage.lock().furthest
    }

    pub fn note_read(&self, read: Range<u64>) {
        let mut usage = self.usage.lock();
        usage.skips += u64::from(!read.is_empty() && read.start > usage.furthest);
        usage.bytes_read += read.end - read.start;
        usage.furthest = usage.furthest.max(read.end).max(read.start.saturating_add(1));
    }

    pub fn note_miss(&self) {
        self.usage.lock().has_missed = true;
    }

    pub fn note_wait(&self, waited: Duration) {
        self.usage.lock().waited += waited;
    }
}
