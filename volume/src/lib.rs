//! The mounted file system. It asks the source, unless the plan has asked ahead, and takes bytes from the cache where the
//! source shows their version.
//!
//! Imports run one way: `fs`, `prefetch` and `control` use `coherence`, which uses `fetch`; that uses `handles`,
//! `metadata` and `store`, and those use `namespace` and `source`. Each owns its state, and none asks the source or the
//! cache disk under a lock that another file needs.

mod clock;
mod coherence;
pub mod config;
mod control;
pub mod counters;
mod events;
mod fetch;
mod fs;
mod gates;
mod handles;
mod journal;
mod locator;
pub mod lock_times;
mod lru;
mod metadata;
mod namespace;
mod notices;
mod parts;
mod prefetch;
mod recent;
mod restore;
mod runs;
mod scout;
mod single_flight;
mod source;
mod start_up;
pub mod steer;
mod store;
#[cfg(test)]
mod tests;
mod version;
mod watchdog;

use std::fs::File;
use std::io::{PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anyhow::Context;
use foreread_fuse_shim::Kernel;
use foreread_host::paths::shown;
use foreread_predictor::budget;

use crate::config::Config;
use control::Control;
use fs::Fs;
use parts::Parts;
use prefetch::Prefetcher;
use source::{Posix, Source};
use store::Index;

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
    parts: Parts,
    prefetcher: Arc<Prefetcher>,
    /// Closing it ends the watcher's thread.
    _watching: PipeWriter,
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

fn keep_trimming(parts: &Parts, due: Receiver<()>) -> impl FnOnce() + use<> {
    let (names, store, handles) = (Arc::downgrade(&parts.names), parts.store.clone(), parts.handles.clone());
    move || {
        for names in due.iter().map_while(|()| names.upgrade()) {
            names.trim(|file| store.get(file).is_some() || handles.may_be_open(file));
        }
    }
}

fn keep_watching(parts: &Parts, stop: PipeReader) -> impl FnOnce() + use<> {
    let (watcher, posix, client) = (parts.watcher.clone(), parts.posix.clone(), parts.client.clone());
    let (metadata, prefetch, rows) = (parts.metadata.clone(), parts.prefetch.clone(), parts.rows.clone());
    let start_up = parts.start_up.clone();
    let mut identity = posix.identity();
    move || {
        watcher.run(stop, || {
            client.health().forget_calls();
            metadata.abandon_flights();
            prefetch.abandon_flights();
            start_up.abandon_flights();
            let before = std::mem::replace(&mut identity, posix.identity());
            rows.follow_source(&before, &identity);
        });
    }
}

impl Volume {
    pub fn start(config: &Config, kernel: Arc<Kernel>, inherited: Inheritance) -> anyhow::Result<Volume> {
        let posix = Posix::new(&config.source).map(Arc::new).with_context(|| {
            format!("cannot reach the source {}; check that you can list it", shown(&config.source))
        })?;
        Volume::start_on((posix.clone(), posix), config, kernel, inherited)
    }

    fn start_on(
        source: (Arc<Posix>, Arc<dyn Source>),
        config: &Config,
        kernel: Arc<Kernel>,
        inherited: Inheritance,
    ) -> anyhow::Result<Volume> {
        let (restarts, passes_through) = (inherited.restarts, may_pass_through(&kernel, config));
        let (index, mut database) = Index::open(&config.cache_dir, source.0.identity().as_bytes())?;
        let (parts, due_trims) = Parts::new(config, kernel, source, index, inherited)?;
        let prefetcher = Arc::new(Prefetcher::new(&parts, config, restarts)?);

        let mut keys = restore::restore_cache(&parts, &prefetcher, &mut database);
        keys.extend(restore::restore_handles(&parts));
        keys.sort_unstable();

        let (directory, counters) = (parts.store.directory().clone(), parts.counters.clone());
        let (first_own_key, room_to_learn) = (directory.new_key(), budget::overhead(config.cache_size) / 2);
        let (planning, (stop, _watching)) = (prefetcher.clone(), std::io::pipe()?);
        spawn("index", move || database.write_changes(room_to_learn, counters))?;
        spawn("strays", move || directory.sweep(&keys, || first_own_key..=directory.new_key()))?;
        spawn("planner", move || planning.run())?;
        spawn("trim", keep_trimming(&parts, due_trims))?;
        spawn("watcher", keep_watching(&parts, stop))?;

        let fs = Arc::new(Fs::new(&parts, config, passes_through));
        let control = Arc::new(Control::new(&parts, prefetcher.clone(), config, restarts, passes_through));
        Ok(Volume { fs, control, parts, prefetcher, _watching })
    }

    /// Saves what the next mount can use.
    pub fn close(&self) {
        self.parts.keeper.flush();
        self.prefetcher.close();
        self.parts.start_up.save();
        self.parts.rows.save_partial_copies();
        self.parts.store.directory().close();
        self.parts.store.shared().inspect(|shared| shared.flush());
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.prefetcher.close();
    }
}
