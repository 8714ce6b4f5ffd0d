//! Names, attributes, listings and rights: from the source as it is, or from a frozen view of it.

mod absences;
mod frozen;
mod live;
mod rights;
mod stat_ahead;
mod watch;

use std::sync::Arc;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Call, Result};
use foreread_predictor::FileId;
use rustix::fs::Access;

pub use frozen::{Frozen, FrozenSource, FrozenView};
pub use live::Live;
pub use stat_ahead::{StatAhead, Step};
pub use watch::Watcher;

use crate::namespace::{Listing, RequestStamp};
use crate::source::{Actor, Freshness, SourceFile};
use crate::version::Version;

/// For work that no request waits for, and that may therefore wait itself.
pub const BACKGROUND: Call = Call { id: 0, uid: 0, gid: 0, thread: 0, resent: false, can_wait: true };

/// Each method answers from memory where the namespace trusts a row. Otherwise it needs `call.may_wait()`.
pub trait Metadata: Send + Sync {
    /// `None` if there is no such name. `FromServer` goes past memory too.
    fn find(
        &self,
        call: &Call,
        actor: &Actor,
        dir: FileId,
        name: &[u8],
        freshness: Freshness,
    ) -> Result<Option<(FileId, Attr)>>;
    /// The attributes as they are now, whatever is trusted.
    fn stat(&self, call: &Call, actor: &Actor, id: FileId) -> Result<Attr>;
    fn list(&self, call: &Call, actor: &Actor, dir: FileId, recency: Recency) -> Result<Listing>;
    fn link_target(&self, call: &Call, actor: &Actor, link: FileId) -> Result<Bytes>;
    fn check_access(&self, call: &Call, actor: &Actor, id: FileId, wanted: Access) -> Result<()>;
    /// The part of `opendir` that can fail.
    fn check_listable(&self, call: &Call, actor: &Actor, dir: FileId) -> Result<()>;
    /// Learns a file's version, and that the actor may read it. It waits.
    fn admit_reader(&self, actor: &Actor, file: FileId, copy: CopyAtHand) -> Result<Admission>;
    /// Fails if `id`, or the name `child` in it, may not be changed.
    fn check_mutable(&self, id: FileId, child: Option<&[u8]>) -> Result<()>;
    /// Whether the source is to be asked for this extended attribute, or with no key for their list.
    fn shows_xattr(&self, id: FileId, key: Option<&[u8]>) -> bool;
    /// The stamps that the source itself gives a file which the volume knows by `version`.
    fn source_version(&self, file: FileId, version: Version) -> Version;
    /// Whether a copy from an earlier mount, which was `stored` under that version, is of the file with `attr`.
    fn recognises(&self, file: FileId, stored: Version, attr: &Attr) -> bool;
    /// Stops waiting for what the source was asked, as it has been mounted anew.
    fn abandon_flights(&self);
}

/// How recent a listing must be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recency {
    /// The source's own answer.
    Now,
    /// A walk of a tree takes one that was just made for it, if the directory is at rest and shows no change.
    Walk,
    /// Any within the TTL will do, as no program sees it.
    Known,
}

/// What the caches may have of a file that is being opened.
#[derive(Clone, Copy, Default)]
pub struct CopyAtHand {
    pub may_be_whole: bool,
    /// The source has let this user read it, however long ago.
    pub was_read: bool,
}

/// The source's word that a user may read one version of a file.
pub struct Admission {
    pub attr: Attr,
    pub stamp: RequestStamp,
    /// `None` if the file did not have to be opened for that.
    pub source: Option<Arc<SourceFile>>,
}
