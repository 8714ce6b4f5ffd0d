//! What jobs have shown or said about their datasets before opening a sample: listings, manifests and hints.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashSet;

use crate::fetches::Fetches;
use crate::index::{self, Candidates, Manifest, PassedOver};
use crate::tree::Tree;
use crate::{Action, FileId, Time, UserId};

/// Of each kind of thing, only this many of the latest are kept: enough for one from each rank of a node.
const MAX_KEPT: usize = 16;
const MAX_MANIFEST_BYTES: usize = 512 << 20;
/// The ranks of one job read the same manifest within this time. A later read may find it changed.
const MANIFEST_FRESH: Duration = Duration::from_secs(60);
/// Fewer opens than this may be of a logo or a test image, and say nothing against a manifest.
const OPENS_TO_REJECT: usize = 4;

pub struct ManifestFile {
    pub file: FileId,
    pub user: UserId,
    asked_at: Time,
    pub content: Option<Result<Manifest, PassedOver>>,
    /// Whether it has named the files that any stream opened. `None` until it has been tried.
    has_fitted: Cell<Option<bool>>,
}

impl ManifestFile {
    /// The lists in it that hold `opened`.
    pub fn lists(&self, tree: &Tree, opened: &[FileId]) -> Candidates {
        let Some(Ok(manifest)) = &self.content else { return Candidates::default() };
        let found = index::from_manifest(tree, self.file, manifest, opened);
        if !found.lists.is_empty() {
            self.has_fitted.set(Some(true));
        } else if found.unlisted.is_empty()
            && opened.len() >= OPENS_TO_REJECT
            && self.has_fitted.get().is_none()
        {
            self.has_fitted.set(Some(false));
        }
        found
    }

    fn why_passed_over(&self) -> Option<&str> {
        match self.content.as_ref()? {
            Err(PassedOver(why)) => Some(why),
            Ok(_) => (self.has_fitted.get() == Some(false))
                .then_some("none of its columns names the files that the job has opened"),
        }
    }
}

pub struct IndicesHint {
    pub user: UserId,
    pub len: Option<u32>,
    pub indices: Vec<u32>,
    pub highest: u32,
}

impl IndicesHint {
    pub fn fits(&self, user: UserId, len: u32) -> bool {
        self.user == user && self.highest < len && self.len.is_none_or(|hinted| hinted == len)
    }
}

#[derive(Default)]
pub struct Catalog {
    /// Directories that a reader listed.
    pub walked: HashSet<FileId>,
    /// These three have the latest first.
    pub manifests: VecDeque<ManifestFile>,
    pub seeds: VecDeque<(UserId, u64)>,
    pub indices: VecDeque<Arc<IndicesHint>>,
    to_read: VecDeque<Action>,
    /// Opened files whose names do not say whether they are manifests or samples.
    undecided: VecDeque<(FileId, UserId)>,
}

pub fn keep_latest<T>(kept: &mut VecDeque<T>, item: T) {
    kept.push_front(item);
    kept.truncate(MAX_KEPT);
}

impl Catalog {
    /// A job opened a file that may list its dataset.
    pub fn saw_manifest(&mut self, now: Time, file: FileId, user: UserId) {
        let same = |known: &ManifestFile| known.file == file && known.user == user;
        if !self.manifests.iter().any(|known| same(known) && now < known.asked_at + MANIFEST_FRESH) {
            self.manifests.retain(|known| !same(known));
            if self.manifests.len() == MAX_KEPT
                && let Some(useless) =
                    self.manifests.iter().rposition(|known| known.why_passed_over().is_some())
            {
                self.manifests.remove(useless);
            }
            let known =
                ManifestFile { file, user, asked_at: now, content: None, has_fitted: Cell::new(None) };
            keep_latest(&mut self.manifests, known);
            keep_latest(&mut self.to_read, Action::ReadManifest { file, user });
        }
    }

    /// A job opened one of the first few files of some type, so it may be a manifest.
    pub fn saw_rare_file(&mut self, now: Time, tree: &Tree, file: FileId, user: UserId) {
        if Manifest::is_likely_name(tree.name(file)) {
            self.saw_manifest(now, file, user);
        } else if Manifest::is_possible_name(tree.name(file)) && !self.undecided.contains(&(file, user)) {
            keep_latest(&mut self.undecided, (file, user));
        }
    }

    /// Takes the user's files that may be manifests or samples, the oldest first.
    pub fn take_undecided(&mut self, user: UserId) -> Vec<FileId> {
        let files =
            self.undecided.iter().rev().filter(|known| known.1 == user).map(|known| known.0).collect();
        self.undecided.retain(|known| known.1 != user);
        files
    }

    pub fn next_action(&mut self, fetches: &Fetches) -> Option<Action> {
        let oldest = self.to_read.iter().rposition(|&action| !fetches.is_in_flight(action))?;
        self.to_read.remove(oldest)
    }

    pub fn is_reading(&self, user: UserId) -> bool {
        self.manifests.iter().any(|known| known.user == user && known.content.is_none())
    }

    /// A manifest that is still unparsed when its action ends could not be opened.
    pub fn finished(&mut self, file: FileId, user: UserId) {
        for known in self.manifests.iter_mut().filter(|known| known.file == file && known.user == user) {
            known.content.get_or_insert_with(|| Err(PassedOver("it could not be read".into())));
        }
    }

    pub fn parsed(&mut self, file: FileId, content: &Result<Manifest, PassedOver>) {
        let mut bytes = 0;
        self.manifests.retain_mut(|known| {
            if known.file == file {
                known.content = Some(content.clone());
            }
            let columns = known.content.iter().flatten().flat_map(|manifest| &manifest.columns);
            bytes += columns.map(|column| column.cells.len()).sum::<usize>();
            known.file == file || bytes <= MAX_MANIFEST_BYTES
        });
    }

    pub fn removed(&mut self, id: FileId) {
        self.walked.remove(&id);
        self.manifests.retain(|known| known.file != id);
        self.undecided.retain(|known| known.0 != id);
    }

    pub fn notes(&self, tree: &Tree, matters: impl Fn(&ManifestFile) -> bool) -> Vec<String> {
        let note = |known: &ManifestFile| {
            let why = known.why_passed_over()?;
            let name = String::from_utf8_lossy(tree.name(known.file));
            Some(format!("{} was not used as a manifest: {why}", name.escape_debug()))
        };
        self.manifests.iter().filter(|known| matters(known)).filter_map(note).collect()
    }
}
