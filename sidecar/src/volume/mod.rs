//! The mounted file system: the source's tree, served from tables in memory and from the cache.
//!
//! Locks are taken in this order: `renames`, the planner, the state, the mailbox. Only `renames` is ever held
//! while the source is asked.

mod cache;
mod clock;
mod counters;
mod data;
mod flights;
mod handles;
mod journal;
mod locker;
mod namespace;
mod ops;
mod plan;
mod requests;
mod restore;
mod source;
mod state;
mod steering;
mod sweeps;
mod trim;
mod version;
mod watch;

use std::fs::File;
use std::hash::Hash;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use anyhow::Context;
use foreread_fuse_shim::{Call, Kernel, Pool, Result};
use foreread_predictor::FileId;
use lru::LruCache;
use parking_lot::{Mutex, RwLock};

use crate::config::Config;
use crate::paths::shown;
use cache::{Index, Memory, Store};
use clock::Clock;
use counters::Counters;
use data::Transfers;
use flights::Flights;
use locker::Locker;
use namespace::Namespace;
use plan::{Mailbox, Planner};
use source::{Actor, Lane, Source};
use state::State;
use watch::Watcher;

/// For work that no request waits for. Only its leave to wait is ever looked at.
const OWN_CALL: Call = Call { id: 0, uid: 0, gid: 0, thread: 0, resent: false, can_wait: true };

/// What a server takes over from the one before it.
pub struct Inheritance {
    pub name_journal: File,
    pub handle_journal: File,
    /// The ends of a socket that keeps the bounds of its messages.
    pub locker: [OwnedFd; 2],
    pub restarts: u32,
}

pub struct Volume {
    me: Weak<Volume>,
    /// As at the start. What may be reloaded lives where it is used.
    config: Config,
    restarts: u32,
    kernel: Arc<Kernel>,
    passes_through: bool,
    clock: Clock,
    counters: Arc<Counters>,
    source: Source,
    store: Arc<Store>,
    memory: Memory,
    transfers: Transfers,
    state: Mutex<State>,
    planner: Mutex<Planner>,
    mailbox: Arc<Mailbox>,
    /// Held to write while a directory is renamed, as that changes the path of all below it.
    renames: RwLock<()>,
    listings: Flights<FileId, ()>,
    /// Directories whose attributes are being refreshed ahead of need.
    refreshes: Flights<FileId, ()>,
    watcher: Option<Watcher>,
    /// Lists and stats ahead of a walker, and does the housekeeping.
    chores: Pool,
    /// One thread tells the kernel of stale names, as that may wait for any operation in their directory.
    notices: Pool,
}

fn bounded<K: Hash + Eq, V>(capacity: usize) -> LruCache<K, V> {
    LruCache::sparse(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN))
}

/// Whether the kernel lets this process hand it files of the cache disk.
fn may_pass_through(kernel: &Kernel, config: &Config) -> bool {
    let is_accepted = |file| kernel.open_backing(file).map(|id| kernel.close_backing(id)).is_ok();
    kernel.offers_passthrough() && tempfile::tempfile_in(&config.cache_dir).map_or(true, is_accepted)
}

impl Volume {
    pub fn start(
        config: &Config,
        kernel: Arc<Kernel>,
        inherited: Inheritance,
    ) -> anyhow::Result<Arc<Volume>> {
        let (clock, counters) = (Clock::new(config.metadata_ttl), Arc::new(Counters::default()));
        let source = Source::new(config, counters.clone()).with_context(|| {
            format!("cannot reach the source {}; check that you can list it", shown(&config.source))
        })?;
        let (index, database) = Index::open(&config.cache_dir)?;
        let store =
            Store::new(&config.cache_dir, config.cache_size, config.min_free, index, counters.clone());
        let mailbox = Arc::new(Mailbox::new(clock));
        let names = Namespace::new(inherited.name_journal, clock, mailbox.clone())?;
        let (handles, open_files) = handles::Handles::new(inherited.handle_journal)?;
        let planner = Planner::new(config, inherited.restarts, counters.clone())?;
        let volume = Arc::new_cyclic(|me| Volume {
            me: me.clone(),
            config: config.clone(),
            restarts: inherited.restarts,
            passes_through: may_pass_through(&kernel, config),
            kernel,
            clock,
            counters,
            watcher: source.tree.is_local().then(Watcher::new).flatten(),
            source,
            store: Arc::new(store),
            memory: Memory::new(config.memory),
            transfers: Transfers::new(config.memory),
            state: Mutex::new(State::new(names, handles, Locker::new(inherited.locker), mailbox.clone())),
            planner: Mutex::new(planner),
            mailbox,
            renames: RwLock::new(()),
            listings: Flights::default(),
            refreshes: Flights::default(),
            chores: Pool::new("chore", sweeps::MAX_WORKERS.min(data::descriptor_share() / 2)),
            notices: Pool::new("notice", 1),
        });
        volume.restore_cache(database)?;
        volume.restore_handles(open_files);
        volume.spawn("planner", Volume::drive)?;
        if volume.watcher.is_some() {
            volume.spawn("watcher", Volume::watch_source)?;
        }
        Ok(volume)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Volume) + Send + 'static,
    ) -> anyhow::Result<()> {
        let volume = self.clone();
        let spawned = std::thread::Builder::new().name(name.into()).spawn(move || work(&volume));
        spawned.map(drop).context("cannot start a thread; raise the limit on processes")
    }

    /// Runs `work` on `pool`. False if its queue is full.
    fn defer(&self, pool: &Pool, work: impl FnOnce(&Volume) + Send + 'static) -> bool {
        self.me.upgrade().is_some_and(|volume| pool.spawn(move || work(&volume)))
    }

    fn actor(&self, call: &Call) -> Result<Actor> {
        Ok(Actor { user: self.source.users.of(call)?, lane: Lane::Demand })
    }

    /// Saves what the next mount can use.
    pub fn close(&self) {
        self.close_plan();
        self.save_partial_copies();
        self.store.close();
    }
}
