//! The source's descriptors of the large files that the plan is fetching. Each further range then costs one round trip,
//! and a reader of a planned file needs no open of its own.

use std::sync::Arc;

use foreread_fuse_shim::Result;
use foreread_predictor::{FileId, UserId};
use parking_lot::Mutex;

use super::Checked;
use crate::lru::{LruCache, bounded};
use crate::single_flight::SingleFlight;
use crate::source::{Actor, SourceFile, descriptor_share};
use crate::store::{Content, Store};

pub struct KeptOpen {
    store: Arc<Store>,
    descriptors: Mutex<LruCache<FileId, Kept>>,
    opens: SingleFlight<FileId>,
}

struct Kept {
    user: UserId,
    content_key: u64,
    source: Arc<SourceFile>,
}

impl KeptOpen {
    pub fn new(store: Arc<Store>) -> KeptOpen {
        KeptOpen {
            store,
            descriptors: Mutex::new(bounded(descriptor_share() / 2)),
            opens: SingleFlight::default(),
        }
    }

    /// Gives a partial copy the descriptor that the rest is read from. `None` if there is no copy, or no such descriptor.
    pub fn with_descriptor(&self, actor: &Actor, mut checked: Checked) -> Option<Checked> {
        let content = checked.content.as_ref()?;
        if !content.is_whole() {
            checked.source = Some(self.get(actor, content)?);
        }
        Some(checked)
    }

    fn get(&self, actor: &Actor, content: &Content) -> Option<Arc<SourceFile>> {
        let mut descriptors = self.descriptors.lock();
        let kept = descriptors.get(&content.file)?;
        (kept.user == actor.user.id && kept.content_key == content.key).then(|| kept.source.clone())
    }

    /// Threads share one open. On a source that is itself FUSE, each further one drops the pages that are on their way.
    pub fn get_or_open(
        &self,
        actor: &Actor,
        content: &Content,
        open: impl FnOnce() -> Result<Arc<SourceFile>>,
    ) -> Result<Arc<SourceFile>> {
        let _turn = self.opens.take_turn(content.file);
        if let Some(source) = self.get(actor, content) {
            return Ok(source);
        }
        open().inspect(|source| self.put(actor, content, source.clone()))
    }

    pub fn keep(&self, actor: &Actor, checked: &Checked) {
        if let Some((content, source)) = checked.content.as_ref().zip(checked.source.clone()) {
            self.put(actor, content, source);
        }
    }

    fn put(&self, actor: &Actor, content: &Content, source: Arc<SourceFile>) {
        content.resume();
        let kept = Kept { user: actor.user.id, content_key: content.key, source };
        let displaced = self.descriptors.lock().push(content.file, kept);
        if let Some((file, _)) = displaced {
            self.drop_unused_content(file);
        }
    }

    pub fn close(&self, file: FileId) {
        let _closed_unlocked = self.descriptors.lock().pop(&file);
        self.drop_unused_content(file);
    }

    pub fn close_all(&self) {
        self.opens.abandon();
        let files: Vec<FileId> = self.descriptors.lock().iter().map(|(&file, _)| file).collect();
        files.into_iter().for_each(|file| self.close(file));
    }

    /// The predictor counts nothing for content that has no room on disk, and so would never evict it.
    pub fn drop_unused_content(&self, file: FileId) {
        if !self.descriptors.lock().contains(&file) {
            self.store.drop_if_empty(file);
        }
    }
}
