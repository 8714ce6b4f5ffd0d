//! How a copy is known beyond this mount: in the cache's index, and to other nodes.

use std::sync::Arc;

use foreread_fuse_shim::Attr;
use foreread_host::source_identity::SourceIdentity;
use foreread_predictor::FileId;

use crate::metadata::Metadata;
use crate::namespace::Namespace;
use crate::source::Client;
use crate::store::{Content, Row, Store};
use crate::version::Version;

pub struct Rows {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    client: Arc<Client>,
    store: Arc<Store>,
}

impl Rows {
    pub fn new(
        names: Arc<Namespace>,
        metadata: Arc<dyn Metadata>,
        client: Arc<Client>,
        store: Arc<Store>,
    ) -> Rows {
        Rows { names, metadata, client, store }
    }

    /// The store's content of the file with `attr`. That of any other version is let go.
    pub fn current(&self, file: FileId, attr: &Attr) -> Option<Arc<Content>> {
        let content = self.store.get(file)?;
        if content.is_of(attr, |stored| self.metadata.recognises(file, stored, attr)) {
            return Some(content);
        }
        self.store.discard(&content);
        None
    }

    /// The file's path, and its version in the source's own stamps.
    pub fn source_name(&self, content: &Content) -> Option<(Vec<u8>, Version)> {
        let path = self.names.read().path(content.file)?;
        Some((path, self.metadata.source_version(content.file, content.version())))
    }

    fn lasting_version(&self, content: &Content) -> Option<Version> {
        content.lasting_version(|version| {
            self.client.lasting_version(self.metadata.source_version(content.file, version))
        })
    }

    /// The content's row in the index, if a later mount may use it.
    pub fn of(&self, content: &Content) -> Option<Row> {
        let checksums = content.disk.checksums().filter(|_| self.store.holds(content))?;
        let path = self.names.read().path(content.file)?;
        let (version, pinned) = (self.lasting_version(content)?, self.store.is_pinned(content.file));
        Some(Row { key: content.key, path, version, pinned, checksums })
    }

    pub fn save(&self, content: &Content) {
        if let Some(row) = self.of(content) {
            self.store.directory().index().put(row);
        }
    }

    /// Whole copies were saved as they became whole.
    pub fn save_partial_copies(&self) {
        for content in self.store.select(|content| !content.is_small() && !content.disk.is_whole()) {
            self.save(&content);
        }
    }

    /// The source has been mounted anew. Its copies outlive that as they would a new mount of foreread.
    pub fn follow_source(&self, before: &SourceIdentity, now: &SourceIdentity) {
        let is_same_source = before.as_bytes() == now.as_bytes();
        for content in self.store.select(|_| true) {
            match self.lasting_version(&content).filter(|_| is_same_source && content.disk.is_whole()) {
                Some(lasting) => content.carry_over(lasting),
                None => self.store.discard(&content),
            }
        }
        self.store.directory().index().change_source(now.as_bytes());
        if let Some(shared) = self.store.shared() {
            shared.set_source(now.clone());
        }
    }
}
