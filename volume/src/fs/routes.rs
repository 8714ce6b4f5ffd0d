//! Chooses the way that each handle's bytes take through the kernel.

use std::sync::Arc;

use foreread_fuse_shim::{Kernel, LockOwner, Opened, Route};
use rustix::fs::OFlags;

use crate::coherence::Sweep;
use crate::handles::{Handle, Locks};
use crate::parts::Parts;

pub struct Routes {
    kernel: Arc<Kernel>,
    locks: Arc<Locks>,
    sweep: Arc<Sweep>,
}

impl Routes {
    pub fn new(parts: &Parts) -> Routes {
        Routes { kernel: parts.kernel.clone(), locks: parts.locks.clone(), sweep: parts.sweep.clone() }
    }

    /// The answer to the handle's open.
    pub fn opened(&self, handle: &Handle) -> Opened {
        self.sweep.start();
        handle.inode.await_end_of_sole_use();
        let has_record_locks =
            self.locks.any(&handle.inode, |file| matches!(file.owner, LockOwner::Record(_)));
        Opened { route: self.route(handle), reports_closes: handle.writes() || has_record_locks }
    }

    /// Direct I/O is faster than reads that fill the page cache, and holds no second copy. But a mapping of a direct
    /// handle begins by dropping the pages of all other mappings, and before Linux 6.6 cannot be shared. It also cuts a
    /// large write where the caller's buffer crosses a page, and a source that writes through then takes two round trips
    /// for each piece.
    fn route(&self, handle: &Handle) -> Route {
        if let Some(id) = handle.inode.backing_id() {
            return Route::Passthrough(id);
        }
        let keeps_pages = handle.inode.has_pages_to_keep();
        let only_writes = handle.flags & (OFlags::ACCMODE | OFlags::APPEND) == OFlags::WRONLY;
        // Some kernels drop pages only before a direct write, and a reader may fill them again before it lands.
        let shares_pages = keeps_pages || handle.inode.was_preloaded();
        if self.kernel.maps_direct_handles() && !shares_pages && !only_writes {
            return Route::Direct;
        }
        handle.inode.note_pages();
        Route::PageCache { keeps_pages }
    }
}
