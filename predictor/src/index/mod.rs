//! Index: which list of files a job is reading.
#![allow(unused_variables)]

use crate::FileId;
use crate::tree::Tree;

/// The text columns of a file that may list a dataset, with the rows in the order that a loader uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub columns: Vec<Column>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Column {
    /// For `status`: "column filename", "images by id".
    pub label: String,
    /// One cell for each row, each ended by a NUL.
    pub cells: Vec<u8>,
}

/// Why a file was not taken as a manifest, as a clause for `status`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PassedOver(pub String);

impl Manifest {
    /// Larger files are passed over unread.
    pub const MAX_BYTES: u64 = 512 << 20;

    /// Whether a file with this name is worth parsing.
    pub fn is_likely_name(name: &[u8]) -> bool {
        false
    }

    pub fn parse(name: &[u8], bytes: u64, content: impl std::io::Read) -> Result<Manifest, PassedOver> {
        Err(PassedOver("it lists no files".into()))
    }
}

/// A candidate for the job's list: position `i` is the dataset's item `i`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileList {
    /// For `status`: "ImageFolder order", "metadata.csv row order".
    pub label: String,
    /// The deepest directory that holds every file.
    pub root: FileId,
    pub files: Vec<FileId>,
}

#[derive(Debug, Default)]
pub struct Candidates {
    /// Distinct lists that hold the opened files, the likeliest first.
    pub lists: Vec<FileList>,
    /// Directories whose listings would yield more. Ask again once they are known.
    pub unlisted: Vec<FileId>,
}

/// The lists that known loaders would make from the directories that a reader listed (`walked`).
pub fn from_listings(tree: &Tree, walked: &dyn Fn(FileId) -> bool, opened: &[FileId]) -> Candidates {
    Candidates::default()
}

/// The lists in the manifest `file`, with the path column and base directory that fit `opened`.
pub fn from_manifest(tree: &Tree, file: FileId, manifest: &Manifest, opened: &[FileId]) -> Candidates {
    Candidates::default()
}

/// How to get from a sample to a file that is opened with it: a label, a caption, a mask.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CompanionRule {}

pub enum Companion {
    File(FileId),
    /// This directory must be listed first.
    Unlisted(FileId),
    Missing,
}

impl CompanionRule {
    /// The rule that leads from `sample` to `other`, if their paths are alike.
    pub fn between(tree: &Tree, sample: FileId, other: FileId) -> Option<CompanionRule> {
        None
    }

    pub fn apply(&self, tree: &Tree, sample: FileId) -> Companion {
        Companion::Missing
    }
}
