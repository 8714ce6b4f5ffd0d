//! Lets copies and open handles outlast the changes that leave a file's bytes alone: a rename, a link, a new mode or owner,
//! and the loss of its name.

use std::sync::Arc;

use foreread_predictor::FileId;

use super::Mirrors;
use crate::fetch::{KeptOpen, Rows};
use crate::gates::Gates;
use crate::handles::{Descriptors, Handles};
use crate::source::{Actor, Client, Freshness, SourceFile};
use crate::store::Store;
use crate::version::Version;

pub struct Renames {
    pub client: Arc<Client>,
    pub store: Arc<Store>,
    pub rows: Arc<Rows>,
    pub handles: Arc<Handles>,
    pub descriptors: Arc<Descriptors>,
    pub gates: Arc<Gates>,
    pub kept_open: Arc<KeptOpen>,
    pub mirrors: Arc<Mirrors>,
}

/// A file's version before the mount moves its ctime.
pub struct Restamp {
    file: FileId,
    source: Arc<SourceFile>,
    before: Version,
}

impl Renames {
    pub fn has_copies(&self, file: FileId) -> bool {
        self.store.get(file).is_some()
            || self.handles.inodes_of(file).iter().any(|inode| inode.content().is_some())
    }

    /// Hold the file's gate from here until `restamp`.
    pub fn before_restamp(&self, actor: &Actor, file: FileId, source: Arc<SourceFile>) -> Option<Restamp> {
        if !self.has_copies(file) {
            return None;
        }
        let before = self.client.stat(actor, &source, Freshness::FromServer).ok()?;
        Some(Restamp { file, source, before: Version::of(&before) })
    }

    /// Lets the file's copies and readers go on under its new ctime.
    pub fn restamp(&self, actor: &Actor, restamp: Option<Restamp>) {
        let Some(Restamp { file, source, before }) = restamp else { return };
        let Ok(attr) = self.client.stat(actor, &source, Freshness::FromServer) else { return };
        let after = Version::of(&attr);
        if !before.differs_at_most_in_ctime(&after) {
            return;
        }
        for inode in self.handles.siblings(attr.ino) {
            inode.content().inspect(|content| content.accept_new_ctime(before, after));
            if Version::of(&inode.attr()) == before {
                inode.take_attr(&attr);
            }
        }
        self.mirrors.accept_new_ctime(before, after);
        if let Some(content) = self.store.get(file) {
            content.accept_new_ctime(before, after);
            self.rows.save(&content);
        }
    }

    /// The file is about to lose its name. Its open handles keep a descriptor, and nothing else may: NFS keeps a
    /// file that is open under a hidden name, which would block the removal of its directory.
    pub fn prepare_unlink(&self, actor: &Actor, file: FileId) -> Option<Restamp> {
        self.handles.await_release(file, |_| true);
        let mut kept = None;
        for handle in self.handles.inodes_of(file).iter().flat_map(|inode| inode.handles()) {
            if let Ok(source) = self.descriptors.of(&handle) {
                self.descriptors.stash(&handle, &source);
                kept = Some(source);
            }
        }
        // That ends a prefetch.
        self.store.discard_if(file, |content| !content.is_small() && !content.is_whole());
        self.kept_open.close(file);
        if kept.is_none() {
            self.gates.await_descriptors(file);
        }
        self.before_restamp(actor, file, kept?)
    }
}
