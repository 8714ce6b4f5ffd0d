//! A cache that nodes share, on Valkey, between the local cache and the source.
//!
//! It stores chunks under names that include the source and the file's version, so nothing in it ever needs
//! invalidating. It never decides who may read, and each of its failures is only a miss.

mod capacity;
mod connection;
mod counters;
mod entry;
mod in_flight;
mod monitor;
mod room;
mod settings;
mod store;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use foreread_host::source_identity::SourceIdentity;
use foreread_proto::control as api;
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use capacity::Capacity;
use connection::PATIENCE;
pub use counters::SharedCounters;
pub use entry::ChunkId;
use entry::{Entries, Entry};
use monitor::State;
pub use settings::{KEY_REMEDY, Secret, Settings, Url};
use store::Store;

/// The offers that may be queued.
const MAX_BACKLOG: u32 = 32 << 20;
/// Counts an offer's bookkeeping, and so bounds the number of tiny ones.
const MIN_BACKLOG_COST: u32 = 2 << 10;

/// Dropping it ends its thread and its connections.
pub struct SharedCache {
    settings: Settings,
    entries: RwLock<Entries>,
    store: Arc<Store>,
    runtime: Handle,
    /// Each permit is a byte.
    backlog: Arc<Semaphore>,
    _stop: oneshot::Sender<()>,
}

impl SharedCache {
    /// It connects in the background, so a Valkey that is down does not hold up the mount.
    pub fn start(
        settings: &Settings,
        source: SourceIdentity,
        counters: Arc<SharedCounters>,
    ) -> anyhow::Result<SharedCache> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (stop, stopped) = oneshot::channel();
        let shared = SharedCache {
            settings: settings.clone(),
            entries: RwLock::new(Entries::new(settings, source)),
            store: Arc::new(Store::new(settings.url.to_string(), counters)),
            runtime: runtime.handle().clone(),
            backlog: Arc::new(Semaphore::new(MAX_BACKLOG as usize)),
            _stop: stop,
        };
        let (store, settings) = (shared.store.clone(), settings.clone());
        runtime.spawn(async move { store.monitor.run(&settings, &store.in_flight).await });
        std::thread::Builder::new()
            .name("shared-cache".into())
            .spawn(move || runtime.block_on(stopped))
            .context("cannot start a thread; raise the limit on processes")?;
        Ok(shared)
    }

    /// For when another mount has taken the source's place.
    pub fn set_source(&self, source: SourceIdentity) {
        *self.entries.write() = Entries::new(&self.settings, source);
    }

    /// The chunk, if Valkey has it intact. It waits, so only a thread that may wait calls it.
    pub fn get(&self, chunk: ChunkId) -> Option<Bytes> {
        let counters = &self.store.counters;
        let entries = self.entries.read().of(chunk);
        let Some(bytes) = entries.and_then(|entries| self.runtime.block_on(self.store.read(&entries))) else {
            counters.misses.add(1);
            return None;
        };
        counters.hits.add(1);
        counters.bytes_read.add(chunk.len);
        Some(bytes.into())
    }

    /// Stores the chunk in the background, if there is room. If too many offers are queued, it is dropped, or with
    /// `may_wait` it waits briefly for its turn.
    pub fn offer(&self, chunk: ChunkId, bytes: &[u8], may_wait: bool) {
        if !matches!(self.store.monitor.state(), State::Up(..)) || self.store.room.was_just_full() {
            return;
        }
        let Some(entries) = self.entries.read().of(chunk) else { return };
        let cost = chunk.len.clamp(MIN_BACKLOG_COST.into(), MAX_BACKLOG.into()) as u32;
        let patience = if may_wait { PATIENCE } else { Duration::ZERO };
        let turn = self.backlog.clone().acquire_many_owned(cost);
        let Ok(queued) = self.runtime.block_on(async { timeout(patience, turn).await }) else {
            return self.store.counters.dropped.add(1);
        };
        let Some(values) = Entry::seal_each(&entries, bytes) else { return };
        let (store, len) = (self.store.clone(), chunk.len);
        self.runtime.spawn(async move {
            store.write(values, len).await;
            drop(queued);
        });
    }

    /// An entry that is read once in this time is still in use.
    pub fn set_epoch_time(&self, time: Duration) {
        self.store.room.set_epoch_time(time);
    }

    /// Waits briefly for the offers that are on their way.
    pub fn flush(&self) {
        let all_done = self.backlog.acquire_many(MAX_BACKLOG);
        let _ = self.runtime.block_on(async { timeout(PATIENCE, all_done).await });
    }

    pub fn problem(&self) -> Option<String> {
        self.store.monitor.problem()
    }

    pub fn status(&self) -> api::SharedCache {
        let (state, capacity) = match self.store.monitor.state() {
            State::Connecting => ("connecting", Capacity::default()),
            State::Up(_, capacity) => (if capacity.is_nearly_full() { "full" } else { "up" }, capacity),
            State::Down(_) => ("down", Capacity::default()),
        };
        let counters = &self.store.counters;
        api::SharedCache {
            address: self.store.monitor.address().into(),
            state: state.into(),
            has_key: self.settings.secret.as_ref().is_some_and(Secret::is_private),
            used_bytes: capacity.used_bytes,
            max_bytes: capacity.max_bytes,
            hits: counters.hits.get(),
            misses: counters.misses.get(),
            bytes_read: counters.bytes_read.get(),
            bytes_written: counters.bytes_written.get(),
            rejected: counters.rejected.get(),
            dropped: counters.dropped.get(),
            errors: counters.errors.get(),
        }
    }
}
