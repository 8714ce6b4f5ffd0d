//! A cache that nodes share, on Valkey, between the local cache and the source.
//!
//! It stores chunks under names that include the file's version, so nothing in it ever needs invalidating. It never
//! decides who may read, and each of its failures is only a miss.

mod capacity;
mod connection;
mod counters;
mod entry;
mod in_flight;
mod monitor;
mod settings;

use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use foreread_proto::control as api;
use redis::{Cmd, FromRedisValue, cmd};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use capacity::Capacity;
use connection::PATIENCE;
pub use counters::SharedCounters;
pub use entry::ChunkId;
use entry::{Entries, OVERHEAD};
use foreread_host::mount_table::MountTable;
use in_flight::{Direction, InFlight};
use monitor::{Monitor, State};
pub use settings::{Settings, Url};

/// The offers that may be queued.
const MAX_BACKLOG: u32 = 32 << 20;
/// Counts an offer's bookkeeping, and so bounds the number of tiny ones.
const MIN_BACKLOG_COST: usize = 2 << 10;
/// It lets a `volatile-` policy evict entries, and clears a Valkey that evicts nothing.
const EXPIRY: Duration = Duration::from_secs(30 * 24 * 3600);

pub struct SharedCache {
    address: String,
    has_key: bool,
    entries: Entries,
    monitor: Monitor,
    runtime: Handle,
    in_flight: InFlight,
    /// Each permit is a byte.
    backlog: Semaphore,
    counters: Arc<SharedCounters>,
}

/// The share that holds `source`, and its path in that, as in `nas:/export/coco`.
fn mounted_name(source: &Path) -> anyhow::Result<Vec<u8>> {
    let mounts = MountTable::read()?;
    let name = mounts.holding(source).and_then(|mount| Some(mount.source.join(mount.inner_path(source)?)));
    Ok(name.unwrap_or_else(|| source.into()).into_os_string().into_vec())
}

impl SharedCache {
    /// It connects in the background, so a Valkey that is down does not hold up the mount.
    pub fn start(
        settings: &Settings,
        source: &Path,
        counters: Arc<SharedCounters>,
    ) -> anyhow::Result<&'static SharedCache> {
        let source_name =
            settings.name.clone().map_or_else(|| mounted_name(source), |name| Ok(name.into()))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let shared: &'static SharedCache = Box::leak(Box::new(SharedCache {
            address: settings.url.to_string(),
            has_key: settings.secret.is_private(),
            entries: Entries::new(&settings.secret, &source_name),
            monitor: Monitor::new(settings.url.to_string()),
            runtime: runtime.handle().clone(),
            in_flight: InFlight::default(),
            backlog: Semaphore::new(MAX_BACKLOG as usize),
            counters,
        }));
        let settings = settings.clone();
        std::thread::Builder::new()
            .name("shared-cache".into())
            .spawn(move || runtime.block_on(shared.monitor.run(&settings, &shared.in_flight)))
            .context("cannot start a thread; raise the limit on processes")?;
        Ok(shared)
    }

    /// The chunk, if Valkey has it intact. It waits, so only a thread that may wait calls it.
    pub fn get(&self, chunk: ChunkId) -> Option<Bytes> {
        let [first, rest] = chunk.parts().map(|part| async move {
            if let Some(part) = part { self.read(part).await } else { Some(Vec::new()) }
        });
        let (Some(mut bytes), Some(rest)) = self.runtime.block_on(async { tokio::join!(first, rest) }) else {
            self.counters.misses.add(1);
            return None;
        };
        bytes.reserve_exact(rest.len());
        bytes.extend(rest);
        self.counters.hits.add(1);
        self.counters.bytes_read.add(chunk.len);
        Some(bytes.into())
    }

    async fn read(&self, part: ChunkId<'_>) -> Option<Vec<u8>> {
        let entry = self.entries.of(part)?;
        let len = entry.len + OVERHEAD;
        // Unlike GET, this bounds the answer. A value that is too long shows by one byte more.
        let value = self.ask(Direction::Read, len, cmd("GETRANGE").arg(&entry.name).arg(0).arg(len)).await;
        let bytes = entry.open(value.filter(|value: &Vec<u8>| !value.is_empty())?);
        if bytes.is_none() {
            self.counters.rejected.add(1);
            // A full Valkey would get no offer to replace it.
            self.ask::<()>(Direction::Write, 0, cmd("UNLINK").arg(&entry.name)).await;
        }
        bytes
    }

    /// Stores the chunk in the background, if there is room. If too many offers are queued, it is dropped, or with
    /// `may_wait` it waits briefly for its turn.
    pub fn offer(&'static self, chunk: ChunkId, bytes: &[u8], may_wait: bool) {
        if !matches!(self.monitor.state(), State::Up(..)) || !self.monitor.take_room(chunk.len) {
            return;
        }
        let (cost, patience) =
            (bytes.len().max(MIN_BACKLOG_COST) as u32, if may_wait { PATIENCE } else { Duration::ZERO });
        let Ok(queued) =
            self.runtime.block_on(async { timeout(patience, self.backlog.acquire_many(cost)).await })
        else {
            return self.counters.dropped.add(1);
        };
        let set = |part: ChunkId| {
            let entry = self.entries.of(part)?;
            let value = entry.seal(bytes.get((part.offset - chunk.offset) as usize..)?.get(..entry.len)?)?;
            let mut set = cmd("SET");
            set.arg(&entry.name).arg(value).arg("EX").arg(EXPIRY.as_secs());
            Some((entry.len, set))
        };
        let [first, rest] = chunk.parts().map(|part| part.and_then(set)).map(|set| async move {
            if let Some((len, set)) = set {
                self.ask::<()>(Direction::Write, len, &set).await
            } else {
                Some(())
            }
        });
        let len = chunk.len;
        self.runtime.spawn(async move {
            match tokio::join!(first, rest) {
                (Some(()), Some(())) => self.counters.bytes_written.add(len),
                _ => self.counters.dropped.add(1),
            }
            drop(queued);
        });
    }

    /// `None` if Valkey is down, is too far behind, or fails.
    async fn ask<T: FromRedisValue>(&self, direction: Direction, bytes: usize, command: &Cmd) -> Option<T> {
        let _in_flight = timeout(PATIENCE, self.in_flight.admit(direction, bytes)).await.ok()?;
        let answer = self.monitor.connection().await?.ask(command).await;
        // Other nodes may have taken the last of the room.
        if let Some(error) = answer.as_ref().err().filter(|error| error.code() != Some("OOM")) {
            self.counters.errors.add(1);
            self.monitor.note_failure(error);
        }
        answer.ok()
    }

    /// An entry that is read once in this time is still in use.
    pub fn set_epoch_time(&self, time: Duration) {
        self.monitor.set_epoch_time(time);
    }

    /// Waits briefly for the offers that are on their way.
    pub fn flush(&self) {
        self.runtime
            .block_on(async { drop(timeout(PATIENCE, self.backlog.acquire_many(MAX_BACKLOG)).await) });
    }

    pub fn problem(&self) -> Option<String> {
        if let State::Down(problem) = self.monitor.state() { Some(problem) } else { None }
    }

    pub fn status(&self) -> api::SharedCache {
        let (state, capacity) = match self.monitor.state() {
            State::Connecting => ("connecting", Capacity::default()),
            State::Up(_, capacity) => (if capacity.is_nearly_full() { "full" } else { "up" }, capacity),
            State::Down(_) => ("down", Capacity::default()),
        };
        let counters = &self.counters;
        api::SharedCache {
            address: self.address.clone(),
            state: state.into(),
            has_key: self.has_key,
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
