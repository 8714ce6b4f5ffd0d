//! The shared cache, as the volume sees it: chunks of versions of files. Whoever takes one from it must have found
//! out first that the source lets the reader in.

use bytes::Bytes;
use foreread_shared_cache::{ChunkId, SharedCache};

use super::Resolver;
use crate::cache::chunk_range;
use crate::source::{Actor, FrozenName, Lane};
use crate::version::Version;

#[derive(Clone, Copy)]
pub struct Shared {
    resolver: &'static Resolver,
    pub cache: Option<&'static SharedCache>,
}

/// A chunk's place in the shared cache.
pub struct Slot<'a>(&'static SharedCache, ChunkId<'a>);

impl Shared {
    pub fn new(resolver: &'static Resolver, cache: Option<&'static SharedCache>) -> Shared {
        Shared { resolver, cache }
    }

    /// `None` if the chunk cannot be shared. Call it before the source is read: a version that has not settled by
    /// then may stand for more than one content.
    pub fn slot(self, path: &[u8], version: Version, index: usize) -> Option<Slot<'_>> {
        let (cache, range) = (self.cache?, chunk_range(version.size, index));
        // A frozen file has the same entries as on a mount without the view.
        let frozen = self.resolver.client.frozen.as_ref().and_then(|frozen| frozen.at(path));
        let version =
            frozen.filter(|name| name.has_version(version)).map_or(version, FrozenName::source_version);
        // Each machine invents its own inode numbers for some sources.
        let Version { size, mtime, ctime, ino } =
            version.for_next_mount(self.resolver.client.source.stand_in_ino().map(|_| 0));
        let chunk =
            ChunkId { path, size, mtime, ctime, ino, offset: range.start, len: range.end - range.start };
        (version.is_settled() && !range.is_empty()).then_some(Slot(cache, chunk))
    }
}

impl Slot<'_> {
    pub fn get(&self) -> Option<Bytes> {
        self.0.get(self.1)
    }

    /// Only for bytes that the source has shown to be of this version.
    pub fn offer(&self, actor: &Actor, bytes: &[u8]) {
        self.0.offer(self.1, bytes, actor.lane == Lane::Ahead);
    }
}
