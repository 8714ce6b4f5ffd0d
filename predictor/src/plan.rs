//! What the predictor asks its caller to do, and what the caller reports back.

use std::time::Duration;

use crate::{Extent, FileId, UserId};

/// The plan is drawn up at most this often, so that a request does not also pay for waking a thread. Only the
/// answer of a search does not wait.
pub const PLAN_INTERVAL: Duration = Duration::from_millis(1);

/// Work on the source. Each action is answered by exactly one [`crate::Engine::finished`].
///
/// `vouched` says that the plan knows the file as a dataset's sample or a sample's companion, so this action's look
/// at the source may stand in for that of the next open. Any other file may be a checkpoint that is about to change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Open the file as `user`, ask [`crate::Engine::place`] where it goes, and read it there.
    Fetch { file: FileId, user: UserId, vouched: bool },
    /// Bring whole pages, within one [`crate::PIECE`], from the file's sparse copy or else from the source. With
    /// [`Tier::Disk`], that copy has room for them. With `ahead`, a reader is about to want them, so they also stay in
    /// RAM until [`crate::Step::released`] names them.
    FetchRange { extent: Extent, user: UserId, tier: Tier, ahead: bool },
    /// Check that a file has not changed, so that its next open need not.
    Revalidate { file: FileId, user: UserId, vouched: bool },
    /// List the directory, and tell [`crate::Event::Listing`].
    List { dir: FileId, user: UserId },
    /// Parse the file with [`crate::index::Manifest::parse`], and tell [`crate::Event::Manifest`].
    ReadManifest { file: FileId, user: UserId },
}

impl Action {
    /// The file or directory that it is about, and as whom.
    pub fn target(&self) -> (FileId, UserId) {
        match *self {
            Action::Fetch { file, user, .. }
            | Action::FetchRange { extent: Extent { file, .. }, user, .. }
            | Action::Revalidate { file, user, .. }
            | Action::List { dir: file, user }
            | Action::ReadManifest { file, user } => (file, user),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// `bytes` came from the source, and the whole action took `took`.
    Done { bytes: u64, took: Duration },
    /// Nothing was asked of the source: the work was done already, or had no room.
    Skipped,
    /// This file is missing or forbidden. The source is well.
    Refused,
    /// The source failed, so prefetch backs off.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Memory,
    Disk,
}

/// Where a file's bytes go. The room is the file's from now on, until it is evicted or dropped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// `None`: serve whoever is waiting, and keep nothing.
    pub tier: Option<Tier>,
    /// Files to evict first. The predictor has forgotten that they were held.
    pub evict: Victims,
}

/// There is seldom more than one.
pub type Victims = smallvec::SmallVec<[FileId; 4]>;

/// What a file takes on the cache disk: whole blocks, its directory entry and its row in the index.
pub const fn disk_cost(bytes: u64) -> u64 {
    bytes.div_ceil(4096).saturating_mul(4096).saturating_add(256)
}
