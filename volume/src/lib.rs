//! The mounted file system: the source's tree, served from tables in memory and from the cache.
//!
//! Imports run one way: `fs`, `prefetch` and `control` use `fetch`, which uses `namespace`, `handles`, `cache`
//! and `source`. Each owns its state, and none asks the source or the cache disk under a lock that another
//! file needs. This module only puts them together.

mod cache;
mod clock;
pub mod config;
mod control;
pub mod counters;
mod events;
mod fetch;
mod fs;
mod handles;
mod journal;
pub mod lock_times;
mod lru;
mod namespace;
mod prefetch;
mod restore;
mod runs;
mod scout;
mod single_flight;
mod source;
pub mod steer;
#[cfg(test)]
mod tests;
mod version;
mod watchdog;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Context;
use foreread_fuse_shim::Kernel;
use foreread_host::mount_table::MountTable;
use foreread_host::paths::shown;
use foreread_host::source_identity::SourceIdentity;
use foreread_predictor::budget;
use foreread_shared_cache::SharedCache;

use crate::config::Config;
use crate::counters::Counters;
use cache::{Cache, Index, Store};
use clock::Clock;
use control::Control;
use events::Events;
use fetch::{Fetcher, Resolver, leak};
use fs::Fs;
use handles::Handles;
use namespace::{Namespace, Table};
use prefetch::Prefetcher;
use source::{Client, Frozen, Posix, Source};

/// What a server takes over from the one before it.
pub struct Inheritance {
    pub name_journal: File,
    pub handle_journal: File,
    /// The ends of a socket that keeps the bounds of its messages.
    pub fd_store: [OwnedFd; 2],
    /// The frozen view, in sealed memory. Its file may have changed since the mount began.
    pub frozen: Option<File>,
    pub restarts: u32,
}

pub struct Volume {
    pub fs: Arc<Fs>,
    pub control: Arc<Control>,
    fetch: Fetcher,
    prefetcher: &'static Prefetcher,
}

/// Whether the kernel lets this process hand it files of the cache disk.
fn may_pass_through(kernel: &Kernel, config: &Config) -> bool {
    let is_accepted = |file| kernel.open_backing(file).map(|id| kernel.close_backing(id)).is_ok();
    kernel.offers_passthrough() && tempfile::tempfile_in(&config.cache_dir).map_or(true, is_accepted)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
    spawned.map(drop).context("cannot start a thread; raise the limit on processes")
}

impl Volume {
    pub fn start(config: &Config, kernel: Arc<Kernel>, inherited: Inheritance) -> anyhow::Result<Volume> {
        let source = Posix::new(&config.source).with_context(|| {
            format!("cannot reach the source {}; check that you can list it", shown(&config.source))
        })?;
        Volume::start_on(Arc::new(source), config, kernel, inherited)
    }

    fn start_on(
        source: Arc<dyn Source>,
        config: &Config,
        kernel: Arc<Kernel>,
        inherited: Inheritance,
    ) -> anyhow::Result<Volume> {
        let (clock, counters) = (Clock::new(config.metadata_ttl), Arc::new(Counters::default()));
        let (events, passes_through) =
            (Arc::new(Events::new(clock, config.trace.is_some())), may_pass_through(&kernel, config));
        let (index, mut database) = Index::open(&config.cache_dir)?;
        let store =
            Store::new(&config.cache_dir, config.cache_size, config.min_free, index, counters.clone());
        let names = Namespace::new(Table::new(
            inherited.name_journal,
            config.max_files as usize,
            clock,
            events.clone(),
        )?);
        let (handles, open_handles) = Handles::new(inherited.handle_journal, inherited.fd_store)?;
        let frozen = match (&config.frozen, &inherited.frozen) {
            (None, _) => None,
            (_, Some(memory)) => Some(Frozen::new(foreread_frozen::map(memory)?, &config.source)),
            (_, None) => {
                anyhow::bail!("the server was not handed the frozen view; raise the limit on open files")
            }
        };
        let (cache, client) = (
            Cache::new(store.clone(), config.memory, events.clone()),
            Client::new(source, frozen, config, counters.clone()),
        );
        let identity = SourceIdentity::of(&config.source, &MountTable::read()?);
        let start_shared = |settings| SharedCache::start(settings, identity, counters.shared.clone());
        let shared = config.shared_cache.as_ref().map(start_shared).transpose()?.map(leak);
        let fetch =
            Fetcher::new(leak(Resolver::new(names, handles, cache, client, kernel, events, clock)), shared);
        let prefetcher = leak(Prefetcher::new(fetch, config, inherited.restarts)?);

        let mut keys = restore::restore_cache(fetch, prefetcher, &mut database);
        keys.extend(open_handles.iter().filter_map(|(_, saved)| Some(saved.backing?.1)));
        keys.sort_unstable();
        restore::restore_handles(fetch, open_handles);
        let (first_own_key, room_to_learn) = (store.new_key(), budget::overhead(config.cache_size) / 2);
        spawn("index", move || database.write_changes(room_to_learn, counters))?;
        spawn("sweep", move || store.sweep(&keys, || first_own_key..=store.new_key()))?;
        spawn("planner", || prefetcher.run())?;
        spawn("watcher", move || fetch.watcher.watch_files())?;
        spawn("mounts", move || fetch.follow_mounts())?;

        let fs = Arc::new(Fs::new(fetch, &config.mountpoint, passes_through));
        let control = Control {
            fetch,
            prefetcher,
            mountpoint: config.mountpoint.clone(),
            restarts: inherited.restarts,
            passes_through,
        };
        Ok(Volume { fs, control: Arc::new(control), fetch, prefetcher })
    }

    /// Saves what the next mount can use. Whole copies are in the index already.
    pub fn close(&self) {
        self.fetch.write_behind.flush();
        self.prefetcher.planner().close();
        for (file, object) in
            self.fetch.cache.select(|object| !object.is_small() && !object.is_whole_on_disk())
        {
            self.fetch.write_behind.save_row(file, &object);
        }
        self.fetch.cache.store.close();
        self.fetch.shared.cache.inspect(|shared| shared.flush());
    }
}
