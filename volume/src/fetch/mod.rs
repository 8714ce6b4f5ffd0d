//! Brings names, attributes and bytes from the source into the namespace and the cache. Requests, prefetches
//! and commands all go through it, so they share each fetch.

mod access;
mod additions;
mod chunks;
mod dirs;
mod files;
mod leases;
mod open_files;
mod read;
mod resolver;
mod shared;
mod stat_ahead;
mod verify;
mod watch;
mod write_behind;

use foreread_fuse_shim::Call;
use foreread_shared_cache::SharedCache;

pub use dirs::CONFIRMATION_LIFE;
pub use files::Fetched;
pub use open_files::{Restamp, only_truncates, source_flags};
pub use resolver::{Resolver, is_gone, is_stale};
pub use stat_ahead::Step;

use access::Rights;
use chunks::Chunks;
use dirs::Dirs;
use files::Files;
use open_files::OpenFiles;
use read::Reads;
use shared::Shared;
use stat_ahead::StatAhead;
use watch::Watcher;
use write_behind::WriteBehind;

/// For work that no request waits for, and that may therefore wait itself.
pub const BACKGROUND: Call = Call { id: 0, uid: 0, gid: 0, thread: 0, resent: false, can_wait: true };

/// The module's parts. Each owns its state, and knows only those that were made before it.
#[derive(Clone, Copy)]
pub struct Fetcher {
    resolver: &'static Resolver,
    pub watcher: &'static Watcher,
    pub rights: &'static Rights,
    pub dirs: &'static Dirs,
    pub stat_ahead: &'static StatAhead,
    pub write_behind: &'static WriteBehind,
    pub open_files: OpenFiles,
    pub shared: Shared,
    pub chunks: &'static Chunks,
    pub files: &'static Files,
    pub reads: Reads,
}

/// The parts of a volume last as long as the process, which lets any thread borrow them.
pub fn leak<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

impl Fetcher {
    pub fn new(resolver: &'static Resolver, shared: Option<&'static SharedCache>) -> Fetcher {
        let (watcher, write_behind) = (leak(Watcher::new(resolver)), leak(WriteBehind::new(resolver)));
        let (dirs, open_files) = (leak(Dirs::new(resolver, watcher)), OpenFiles(resolver));
        let shared = Shared::new(resolver, shared);
        let chunks = leak(Chunks::new(open_files, shared, write_behind));
        let rights = leak(Rights::new(resolver));
        Fetcher {
            resolver,
            watcher,
            rights,
            dirs,
            stat_ahead: leak(StatAhead::new(resolver, dirs)),
            write_behind,
            open_files,
            shared,
            chunks,
            files: leak(Files::new(resolver, &rights.leases, shared, chunks, write_behind)),
            reads: Reads::new(open_files, chunks),
        }
    }

    /// Runs for ever. When the NAS is mounted anew, nothing waits any longer for what the old mount was asked.
    pub fn follow_mounts(self) {
        self.watcher.watch_mounts(|| {
            self.rights.leases.abandon_flights();
            self.dirs.abandon_flights();
            self.chunks.abandon_flights();
            self.files.abandon_flights();
        });
    }

    pub fn resolver(&self) -> &'static Resolver {
        self.resolver
    }
}

impl std::ops::Deref for Fetcher {
    type Target = Resolver;

    fn deref(&self) -> &Resolver {
        self.resolver
    }
}
