//! What the control server sees of the volume, and does to it.

mod batch;
mod files;
mod paths;
mod selection;

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foreread_fuse_shim::{Call, Kernel, Result};
use foreread_predictor::{Event, Extent, FileId, Hint, Kind, Usage, UserId};
use foreread_shared_cache::SharedCache;

use crate::clock::Clock;
use crate::config::Config;
use crate::counters::Counters;
use crate::events::Events;
use crate::handles::Handles;
use crate::metadata::{BACKGROUND, Metadata};
use crate::namespace::Namespace;
use crate::parts::Parts;
use crate::prefetch::Prefetcher;
use crate::source::{Actor, Client, Posix};
use crate::steer::{FileOperation, NamedUsage, PathHint, PathRange, Peer, Progress, Snapshot, Steer};
use crate::store::Store;
use batch::Batch;
use files::FileOperations;
use paths::Paths;
use selection::Selection;

const HOTTEST_SHOWN: usize = 10;

pub struct Control {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    posix: Arc<Posix>,
    client: Arc<Client>,
    store: Arc<Store>,
    handles: Arc<Handles>,
    events: Arc<Events>,
    counters: Arc<Counters>,
    kernel: Arc<Kernel>,
    clock: Clock,
    prefetcher: Arc<Prefetcher>,
    paths: Paths,
    operations: FileOperations,
    restarts: u32,
    passes_through: bool,
}

impl Control {
    pub(crate) fn new(
        parts: &Parts,
        prefetcher: Arc<Prefetcher>,
        config: &Config,
        restarts: u32,
        passes_through: bool,
    ) -> Control {
        Control {
            names: parts.names.clone(),
            metadata: parts.metadata.clone(),
            posix: parts.posix.clone(),
            client: parts.client.clone(),
            store: parts.store.clone(),
            handles: parts.handles.clone(),
            events: parts.events.clone(),
            counters: parts.counters.clone(),
            kernel: parts.kernel.clone(),
            clock: parts.clock,
            paths: Paths {
                names: parts.names.clone(),
                metadata: parts.metadata.clone(),
                mountpoint: config.mountpoint.clone(),
            },
            operations: FileOperations::new(parts, prefetcher.clone()),
            prefetcher,
            restarts,
            passes_through,
        }
    }

    fn actor_of(&self, peer: Peer) -> Result<Actor> {
        Ok(self.client.actor(&Call { uid: peer.uid, gid: peer.gid, thread: peer.pid, ..BACKGROUND })?.ahead())
    }

    fn named(&self, counts: Usage) -> NamedUsage {
        let slowest_paths = counts.slowest.iter().map(|&(file, _)| self.names.path_of(file)).collect();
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
        let planner = self.prefetcher.planner();
        let plan = planner.engine().report(planner.now());
        let usage = planner.engine().usage();
        let mut hottest: Vec<_> = planner.open_counts.iter().map(|(&file, &opens)| (file, opens)).collect();
        drop(planner);
        hottest.sort_by_key(|&(_, opens)| std::cmp::Reverse(opens));
        let (vitals, cache_problem) = (self.client.health().vitals(), self.store.directory().problem());
        let (known_files, shared) = (self.names.read().count() as u64, self.store.shared());
        Snapshot {
            uptime: self.clock.now(),
            restarts: self.restarts,
            passthrough: self.passes_through,
            pids_hidden: self.counters.pids_hidden.load(Relaxed),
            cache_size: self.store.directory().size(),
            memory: self.store.memory().limit(),
            cached_files: self.store.count() as u64,
            known_files,
            open_handles: self.handles.count() as u64,
            source_latency: vitals.latency,
            source_bytes_per_second: vitals.bytes_per_second,
            limited: vitals.limited,
            problems: [
                self.posix.problem().or(vitals.problem),
                cache_problem,
                shared.and_then(SharedCache::problem),
            ]
            .into_iter()
            .flatten()
            .collect(),
            shared_cache: shared.map(SharedCache::status),
            totals: self.counters.totals(),
            write_wait: self.counters.write_wait.total_time(),
            metadata_wait: self.counters.metadata_wait_alone(),
            call_wait: self.kernel.call_wait(),
            stream_roots: plan.streams.iter().map(|stream| self.names.path_of(stream.root)).collect(),
            hottest: hottest
                .iter()
                .take(HOTTEST_SHOWN)
                .map(|&(file, opens)| (self.names.path_of(file), opens))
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
                let selection = Selection {
                    names: &self.names,
                    metadata: &*self.metadata,
                    paths: &self.paths,
                    actor: &actor,
                    batch,
                };
                self.operations.apply(&actor, batch, operation, selection.select(operation, paths));
            }
            Err(error) => batch.fail(Path::new(""), error),
        })
    }

    fn hint(&self, peer: Peer, hint: PathHint) -> io::Result<u64> {
        let (actor, mut not_found) = (self.actor_of(peer)?, 0);
        let mut ids = |paths: Vec<PathBuf>| {
            let file = |path: &PathBuf| {
                let id = self.paths.id_at(&actor, path, paths.len()).ok();
                id.filter(|&id| self.names.read().kind(id).is_some_and(|kind| kind != Kind::Dir))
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
            self.events.tell(Event::Hint { user, hint: hint.clone() });
        }
        // The hint is taken before the next can come, so large ones never pile up.
        drop(self.prefetcher.planner());
        Ok(not_found)
    }

    fn reconfigure(&self, config: &Config) {
        self.client.throttle().set_limits(&config.limits);
        self.prefetcher.reconfigure(config);
    }
}
