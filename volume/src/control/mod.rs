//! What the control server sees of the volume, and does to it.

mod batch;
mod files;
mod paths;
mod selection;

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use foreread_fuse_shim::{Call, Result};
use foreread_predictor::{Event, Extent, FileId, Hint, Kind, Usage, UserId};
use foreread_shared_cache::SharedCache;

use super::fetch::{BACKGROUND, Fetcher};
use super::prefetch::Prefetcher;
use super::source::Actor;
use crate::config::Config;
use crate::steer::{FileOperation, NamedUsage, PathHint, PathRange, Peer, Progress, Snapshot, Steer};
use batch::Batch;
use paths::id_at;

const HOTTEST_SHOWN: usize = 10;

pub struct Control {
    pub(super) fetch: Fetcher,
    pub(super) prefetcher: &'static Prefetcher,
    pub(super) mountpoint: PathBuf,
    pub(super) restarts: u32,
    pub(super) passes_through: bool,
}

impl Control {
    fn actor_of(&self, peer: Peer) -> Result<Actor> {
        Ok(self.fetch.actor(&Call { uid: peer.uid, gid: peer.gid, thread: peer.pid, ..BACKGROUND })?.ahead())
    }

    fn named(&self, counts: Usage) -> NamedUsage {
        let slowest_paths = counts.slowest.iter().map(|&(file, _)| self.fetch.names.path_of(file)).collect();
        NamedUsage { counts, slowest_paths }
    }

    /// An operator who runs no job on the mount speaks for those who do. Indices come from a job itself.
    fn users_meant(&self, caller: UserId, hint: &Hint) -> Vec<UserId> {
        let planner = self.prefetcher.planner();
        let mut streams = planner.engine().report(planner.now()).streams;
        let holds = |root, file: &FileId| planner.engine().tree().ancestry(*file).any(|above| above == root);
        streams.retain(|stream| match hint {
            Hint::Seed(_) => true,
            Hint::List(files) | Hint::Order(files) => {
                files.first().is_some_and(|file| holds(stream.root, file))
            }
            Hint::Ranges(ranges) => ranges.first().is_some_and(|range| holds(stream.root, &range.file)),
            Hint::Indices { .. } => false,
        });
        let users: HashSet<UserId> = streams.iter().map(|stream| stream.user).collect();
        if users.is_empty() || users.contains(&caller) { vec![caller] } else { users.into_iter().collect() }
    }
}

impl Steer for Control {
    fn snapshot(&self) -> Snapshot {
        let fetch = self.fetch;
        let planner = self.prefetcher.planner();
        let plan = planner.engine().report(planner.now());
        let usage = planner.engine().usage();
        let mut hottest: Vec<_> = planner.open_counts.iter().map(|(&file, &opens)| (file, opens)).collect();
        drop(planner);
        hottest.sort_by_key(|&(_, opens)| std::cmp::Reverse(opens));
        let (vitals, cache_problem) = (fetch.client.vitals(), fetch.cache.store.problem());
        let (known_files, shared) = (fetch.names.read().count() as u64, fetch.shared.cache);
        Snapshot {
            uptime: fetch.clock.now(),
            restarts: self.restarts,
            passthrough: self.passes_through,
            pids_hidden: fetch.counters.pids_hidden.load(Relaxed),
            cache_size: fetch.cache.store.size(),
            memory: fetch.cache.memory.limit,
            cached_files: fetch.cache.count() as u64,
            known_files,
            open_handles: fetch.handles.count() as u64,
            source_latency: vitals.latency,
            source_bytes_per_second: vitals.bytes_per_second,
            limited: vitals.limited,
            problems: [vitals.problem, cache_problem, shared.and_then(SharedCache::problem)]
                .into_iter()
                .flatten()
                .collect(),
            shared_cache: shared.map(SharedCache::status),
            totals: fetch.counters.totals(),
            stream_roots: plan.streams.iter().map(|stream| fetch.names.path_of(stream.root)).collect(),
            hottest: hottest
                .iter()
                .take(HOTTEST_SHOWN)
                .map(|&(file, opens)| (fetch.names.path_of(file), opens))
                .collect(),
            plan,
            usage: self.named(usage),
        }
    }

    fn end_run(&self, run: u32) -> NamedUsage {
        let usage = self.prefetcher.planner().runs.end(run);
        self.named(usage)
    }

    fn apply(
        &self,
        peer: Peer,
        operation: FileOperation,
        paths: &[&Path],
        report: &mut dyn FnMut(&Progress) -> bool,
    ) -> Progress {
        Batch::run(report, |batch| match self.actor_of(peer) {
            Ok(actor) => {
                let files = selection::Selection {
                    fetch: self.fetch,
                    actor: &actor,
                    batch,
                    mountpoint: &self.mountpoint,
                }
                .select(operation, paths);
                files::Operation {
                    fetch: self.fetch,
                    prefetcher: self.prefetcher,
                    actor: &actor,
                    batch,
                    kind: operation,
                }
                .apply(files);
            }
            Err(error) => batch.fail(Path::new(""), error),
        })
    }

    fn hint(&self, peer: Peer, hint: PathHint) -> io::Result<u64> {
        let (actor, mut not_found) = (self.actor_of(peer)?, 0);
        let mut ids = |paths: Vec<PathBuf>| {
            let file = |path: &PathBuf| {
                let id = id_at(self.fetch, &actor, path, paths.len()).ok();
                id.filter(|&id| self.fetch.names.read().kind(id).is_some_and(|kind| kind != Kind::Dir))
            };
            let ids: Vec<Option<FileId>> = paths.iter().map(file).collect();
            not_found = ids.iter().filter(|id| id.is_none()).count() as u64;
            ids
        };
        let hint = match hint {
            PathHint::Seed(seed) => Hint::Seed(seed),
            PathHint::List(paths) => Hint::List(ids(paths).into_iter().flatten().collect()),
            PathHint::Order(paths) => Hint::Order(ids(paths).into_iter().flatten().collect()),
            PathHint::Ranges { paths, ranges } => {
                let files = ids(paths);
                let extent = |PathRange { path, offset, length }| {
                    Some(Extent { file: (*files.get(path as usize)?)?, offset, len: length })
                };
                Hint::Ranges(ranges.into_iter().filter_map(extent).collect())
            }
            PathHint::Indices { len, indices } => Hint::Indices { len, indices },
        };
        for user in self.users_meant(actor.user.id, &hint) {
            self.fetch.events.tell(Event::Hint { user, hint: hint.clone() });
        }
        // The hint is taken before the next can come, so large ones never pile up.
        drop(self.prefetcher.planner());
        Ok(not_found)
    }

    fn reconfigure(&self, config: &Config) {
        self.fetch.client.throttle.set_limits(&config.limits);
        self.prefetcher.reconfigure(config);
    }
}
