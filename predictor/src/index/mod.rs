//! Index: which list of files a job is reading.
//!
//! A loader makes its list from directory listings or from a manifest. Both passed through the mount, so
//! the list can be made again. The opens alone seldom tell which rule the loader used, so this module
//! offers each distinct list that holds them, and the search for an order picks the one that predicts.

mod companion;
mod listing;
mod manifest;
pub(crate) mod names;
mod resolve;
mod samples;
#[cfg(test)]
mod tests;

pub use companion::{Companion, CompanionRule};
pub use listing::from_listings;
pub use manifest::{Column, Manifest, PassedOver};
pub use resolve::from_manifest;
pub(crate) use samples::common_dir;

use crate::FileId;

/// Each list multiplies the cost of a seed search.
const MAX_LISTS: usize = 16;
/// Positions in all the lists of one answer, which makes 32 MiB. The likeliest two lists are exempt.
const MAX_POSITIONS: usize = 8 << 20;
/// Directories asked for in one answer.
const MAX_UNLISTED: usize = 4096;

/// A candidate for the job's list: position `i` is the dataset's item `i`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileList {
    /// For `status`: "ImageFolder order", "metadata.csv row order".
    pub label: String,
    /// The deepest directory that holds every file.
    pub root: FileId,
    /// A manifest may name a file more than once.
    pub files: Vec<FileId>,
}

impl FileList {
    /// The list of a loader that dropped files, given what it opened in an epoch. `None` if that was all, or none.
    pub(crate) fn only_read(&self, was_opened: impl Fn(FileId) -> bool) -> Option<FileList> {
        let files: Vec<FileId> = self.files.iter().copied().filter(|&file| was_opened(file)).collect();
        let dropped = self.files.len() - files.len();
        (1..self.files.len()).contains(&dropped).then(|| FileList {
            label: format!("{}, less {dropped} unread", self.label),
            root: self.root,
            files,
        })
    }
}

#[derive(Debug, Default)]
pub struct Candidates {
    /// Distinct lists that hold the opened files, strays and companions aside, the likeliest first.
    pub lists: Vec<FileList>,
    /// Directories whose listings would yield more. Ask again once they are known.
    pub unlisted: Vec<FileId>,
    /// Manifests that would yield more, though the job may only have written them.
    pub unread: Vec<FileId>,
}

impl Candidates {
    fn has_room_for(&self, files: usize) -> bool {
        let positions: usize = self.lists.iter().map(|list| list.files.len()).sum();
        self.lists.len() < 2 || (self.lists.len() < MAX_LISTS && positions + files <= MAX_POSITIONS)
    }

    fn offer(&mut self, tree: &crate::tree::Tree, label: String, files: Vec<FileId>) {
        let is_new = self.lists.iter().all(|list| list.files != files);
        if files.len() > 1 && is_new && self.has_room_for(files.len()) {
            self.lists.push(FileList { label, root: samples::common_dir(tree, &files), files });
        }
    }

    fn ask_for(&mut self, dirs: impl IntoIterator<Item = FileId>) {
        self.unlisted.extend(dirs);
        self.unlisted.sort_unstable();
        self.unlisted.dedup();
        self.unlisted.truncate(MAX_UNLISTED);
    }
}
