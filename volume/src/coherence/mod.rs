//! Keeps open files in step with the source: with what the mount does to them, and with what it finds done elsewhere.
//! A handle whose file has moved on goes on with the source, as on NFS.

mod mirrors;
mod pages;
mod renames;
mod sweep;

use std::sync::Arc;

use foreread_fuse_shim::{Attr, Result};
use foreread_predictor::FileId;

pub use mirrors::Mirrors;
pub use pages::Pages;
pub use renames::{Renames, Restamp};
pub use sweep::Sweep;

use crate::handles::{Descriptors, Handles, Inode};
use crate::metadata::{BACKGROUND, Metadata};
use crate::namespace::Namespace;
use crate::notices::Notices;
use crate::source::{Actor, Change, Client, Freshness, SourceFile};
use crate::store::Store;
use crate::version::Version;

pub struct Coherence {
    pub names: Arc<Namespace>,
    pub metadata: Arc<dyn Metadata>,
    pub client: Arc<Client>,
    pub store: Arc<Store>,
    pub handles: Arc<Handles>,
    pub descriptors: Arc<Descriptors>,
    pub notices: Arc<Notices>,
    pub mirrors: Arc<Mirrors>,
    pub pages: Arc<Pages>,
}

impl Coherence {
    /// Whether an earlier check answers for the version that the inode reads.
    pub fn is_trusted(&self, inode: &Inode) -> bool {
        let trusted = self.names.read().trusted_attr(inode.file);
        trusted.is_some_and(|(attr, _)| inode.reads_version_of(&attr))
    }

    /// Asks the source about an open file. One that it no longer answers for keeps its last attributes.
    pub fn revalidate(&self, actor: &Actor, inode: &Arc<Inode>, freshness: Freshness) -> Attr {
        let is_named = self.names.read().resolve(inode.ino).is_ok();
        let shown = match self.descriptors.any_at_hand(inode) {
            Some(source) => self.client.stat(actor, &source, freshness).ok(),
            None if is_named => self.metadata.stat(&BACKGROUND, actor, inode.file).ok(),
            None => None,
        };
        let Some(attr) = shown.filter(|attr| attr.ino == inode.source_ino) else { return inode.attr() };
        self.observe(actor, inode, &attr);
        attr
    }

    /// The source has just shown `attr` for the inode's file.
    pub fn observe(&self, actor: &Actor, inode: &Arc<Inode>, attr: &Attr) {
        if inode.take_attr(attr) {
            self.note_new_bytes(actor, inode, attr);
        }
        // A mirror may be behind even if the attributes are not new.
        self.mirrors.catch_up(attr);
    }

    fn note_new_bytes(&self, actor: &Actor, inode: &Arc<Inode>, attr: &Attr) {
        if let Some(content) = inode.content().filter(|content| content.version() != Version::of(attr)) {
            self.store.outdate(&content);
        }
        let names = self.names.read();
        let row = names.resolve(inode.ino).ok().and_then(|file| names.attr(file));
        drop(names);
        if row.is_some_and(|row| Version::of(&row) != Version::of(attr)) {
            self.names.write(|names| names.outdate(inode.file));
        }
        // A writer's own writes move the version too, and its pages have them.
        if !inode.has_writer() {
            self.pages.drop_soon(inode);
        }
        if let Some(copy) = inode.passed_copy() {
            self.mirrors.begin(inode.source_ino, copy, actor);
        }
    }

    /// Whether anything but the source's own file would have to be shown a write.
    pub fn has_other_views(&self, file: FileId, source_ino: u64) -> bool {
        !self.handles.siblings(source_ino).is_empty()
            || self.mirrors.any_of(source_ino)
            || self.store.get(file).is_some_and(|content| content.disk.is_in_use())
    }

    /// The file with `attr` is about to be written.
    pub fn prepare_write(&self, actor: &Actor, attr: &Attr) {
        self.names.expire_shown_link(attr.ino);
        for sibling in self.handles.siblings(attr.ino) {
            self.observe(actor, &sibling, attr);
            self.notices.forget_attrs(sibling.ino);
            // Cached bytes that are on their way into its pages must not land on top of the write.
            drop(sibling.lock_pages());
        }
    }

    /// The mount has written the file, through the inode `writer` if it had one.
    pub fn note_written(&self, file: FileId, source_ino: u64, writer: Option<&Inode>) {
        self.names.write(|names| {
            names.note_changed(file, Some(source_ino));
            if writer.is_none_or(|writer| writer.ino != names.ino(file)) {
                names.invalidate(file);
            }
        });
    }

    /// Changes a file through `source`, and shows that on each of its inodes but the `writer`'s own.
    pub fn change(
        &self,
        actor: &Actor,
        (file, source_ino): (FileId, u64),
        writer: Option<&Inode>,
        source: &SourceFile,
        change: Change,
    ) -> Result<usize> {
        let result = self.client.change(actor, source, change);
        self.note_written(file, source_ino, writer);
        let Some(changed) = change.range() else { return result };
        if let Some(content) = self.store.get(file).filter(|content| content.version().ino == source_ino) {
            if content.disk.is_in_use() {
                self.mirrors.begin(source_ino, content.clone(), actor);
            }
            self.store.outdate(&content);
        }
        let mut others = self.handles.siblings(source_ino);
        others.retain(|other| writer.is_none_or(|writer| writer.ino != other.ino));
        for other in &others {
            if let Some(copy) = other.passed_copy() {
                self.mirrors.begin(source_ino, copy, actor);
            }
            // Dropping pages waits for the inode's own writes, which may wait for this request.
            match other.has_writer() || matches!(change, Change::Resize(_)) {
                true => self.pages.drop_soon(other),
                false => self.pages.drop_now(other),
            }
        }
        let written = match (change, result) {
            (Change::Write { data, .. }, Ok(len)) => &data[..len],
            _ => &[],
        };
        self.mirrors.follow(source_ino, changed, written);
        result
    }
}
