//! The kernel's page cache of open inodes, which their mappings read, and the readers of preloaded files.

use std::sync::Arc;

use foreread_fuse_shim::{Kernel, Pool};

use crate::handles::{Handles, Inode};
use crate::store::Content;
use crate::version::Version;

const MAX_DROPPERS: usize = 16;

pub struct Pages {
    kernel: Arc<Kernel>,
    handles: Arc<Handles>,
    droppers: Pool,
}

impl Pages {
    pub fn new(kernel: Arc<Kernel>, handles: Arc<Handles>) -> Pages {
        Pages { kernel, handles, droppers: Pool::new("pages", MAX_DROPPERS) }
    }

    /// It waits for the inode's reads in flight, so none of them may call it.
    pub fn drop_now(&self, inode: &Inode) {
        self.drop_unless_of(inode, None);
    }

    pub fn drop_soon(self: &Arc<Self>, inode: &Arc<Inode>) {
        if inode.has_pages() {
            let (pages, inode) = (self.clone(), inode.clone());
            self.droppers.spawn(move || pages.drop_now(&inode));
        }
    }

    /// As `drop_now`, unless that was last done while the file had this version.
    pub fn drop_unless_of(&self, inode: &Inode, version: Option<Version>) {
        let mut dropped_at = inode.lock_pages();
        if version.is_some() && *dropped_at == version {
            return;
        }
        if inode.take_pages() {
            self.kernel.forget_pages(inode.ino);
        }
        *dropped_at = version.filter(Version::is_settled);
    }

    /// Gives whole pages of the content to the inodes that read it. A fault on one then reads nothing around it either.
    pub fn store(&self, content: &Content, offset: u64, bytes: &[u8]) {
        for inode in self.handles.inodes_of(content.file) {
            store_if_read(&inode, content, || self.kernel.store_pages(inode.ino, offset, bytes));
        }
    }

    /// Gives the kernel all the `bytes` of a file whose open has yet to be answered, so that its reads are no requests.
    pub fn preload(&self, inode: &Inode, content: &Content, bytes: &[u8]) {
        let preload = || {
            if self.kernel.preload(inode.ino, bytes) {
                inode.mark_preloaded(content);
            }
        };
        inode.with_one_handle(|| store_if_read(inode, content, preload));
    }

    /// Call it before a released reader is detached. The last one drops what was preloaded, as that is a second copy.
    pub fn unload(&self, inode: &Inode) {
        if inode.was_preloaded() {
            inode.with_one_handle(|| self.kernel.unload(inode.ino));
        }
    }
}

/// Calls `store` if the inode reads this content through the mount.
fn store_if_read(inode: &Inode, content: &Content, store: impl FnOnce()) {
    let _turn = inode.lock_pages_to_store();
    if inode.backing_id().is_some() {
        return;
    }
    // Before the look at the content, so that whoever outdates that afterwards also drops the pages.
    inode.note_pages();
    if inode.content().is_some_and(|read| read.key == content.key) {
        store();
    }
}
