//! What the control server sees of the volume, and does to it.

mod files;
mod selection;

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use foreread_fuse_shim::{Call, Errno, Result};
use foreread_predictor::{Event, FileId, Hint, Kind, Time, UserId};

use super::plan::{Message, Planner};
use super::source::{Actor, Job, Lane};
use super::state::State;
use super::{OWN_CALL, Volume};
use crate::config::Config;
use crate::steer::{FileOperation, PathHint, Peer, Progress, Snapshot, Steer};

const HOTTEST_SHOWN: usize = 10;
/// With more paths than this, listing their directories is cheaper than asking for each.
const FEW_PATHS: usize = 32;

impl State {
    fn path_of(&self, id: FileId) -> PathBuf {
        OsString::from_vec(self.names.path(id).unwrap_or_default()).into()
    }
}

impl Volume {
    /// Tells the throttle among whom the source is shared.
    pub(super) fn announce_jobs(&self, planner: &Planner) {
        let (streams, state) = (planner.engine.report(planner.now()).streams, self.state());
        let jobs = streams.iter().filter_map(|stream| {
            Some(Job {
                stream: stream.id,
                uid: self.source.users.by_id(stream.user)?.credentials.uid,
                root: state.path_of(stream.root),
                is_waiting: stream.bottleneck.is_some(),
            })
        });
        self.source.throttle.set_jobs(jobs.collect());
    }

    fn actor_of(&self, peer: Peer) -> Result<Actor> {
        let call = Call { uid: peer.uid, gid: peer.gid, thread: peer.pid, ..OWN_CALL };
        Ok(Actor { lane: Lane::Ahead, ..self.actor(&call)? })
    }

    /// An operator who runs no job on the mount speaks for those who do. Indices come from a job itself.
    fn users_meant(&self, caller: UserId, hint: &Hint) -> Vec<UserId> {
        let planner = self.planner();
        let mut streams = planner.engine.report(planner.now()).streams;
        let holds = |root, file: &FileId| planner.engine.tree().ancestry(*file).any(|above| above == root);
        streams.retain(|stream| match hint {
            Hint::Seed(_) => true,
            Hint::List(files) | Hint::Order(files) => {
                files.first().is_some_and(|file| holds(stream.root, file))
            }
            Hint::Indices { .. } => false,
        });
        let users: HashSet<UserId> = streams.iter().map(|stream| stream.user).collect();
        if users.is_empty() || users.contains(&caller) { vec![caller] } else { users.into_iter().collect() }
    }

    /// Follows no symlink. It trusts a name that the table has, however old: each use of it asks the source.
    fn id_at(&self, actor: &Actor, path: &Path, among: usize) -> Result<FileId> {
        path.components().try_fold(FileId::ROOT, |dir, component| {
            let name = match component {
                Component::Normal(name) => name.as_bytes(),
                Component::CurDir => return Ok(dir),
                _ => return Err(Errno::INVAL.into()),
            };
            let child = || self.state().names.child(dir, name);
            if !self.state().names.is_dir(dir) {
                return Err(Errno::NOTDIR.into());
            }
            if among > FEW_PATHS && child().is_none() {
                let _ = self.listing(&OWN_CALL, actor, dir);
            }
            child().map_or_else(|| Ok(self.find(&OWN_CALL, actor, dir, name)?.ok_or(Errno::NOENT)?.0), Ok)
        })
    }
}

impl Steer for Volume {
    fn snapshot(&self) -> Snapshot {
        let planner = self.planner();
        let plan = planner.engine.report(planner.now());
        let mut hottest: Vec<_> = planner.open_counts.iter().map(|(&file, &opens)| (file, opens)).collect();
        drop(planner);
        hottest.sort_by_key(|&(_, opens)| std::cmp::Reverse(opens));
        let (vitals, cache_problem) = (self.source.vitals(), self.store.problem());
        let state = self.state();
        Snapshot {
            uptime: self.clock.now(),
            restarts: self.restarts,
            passthrough: self.passes_through,
            pids_hidden: self.counters.pids_hidden.load(Relaxed),
            cache_size: self.store.size(),
            memory: self.memory.limit,
            cached_files: state.copies.len() as u64,
            known_files: state.names.count() as u64,
            open_handles: state.handles.count() as u64,
            source_latency: vitals.latency,
            source_bytes_per_second: vitals.bytes_per_second,
            limited: vitals.limited,
            problems: vitals.problem.into_iter().chain(cache_problem).collect(),
            totals: self.counters.totals(),
            stream_roots: plan.streams.iter().map(|stream| state.path_of(stream.root)).collect(),
            hottest: hottest
                .iter()
                .take(HOTTEST_SHOWN)
                .map(|&(file, opens)| (state.path_of(file), opens))
                .collect(),
            plan,
        }
    }

    fn apply(
        &self,
        peer: Peer,
        operation: FileOperation,
        paths: &[&Path],
        report: &mut dyn FnMut(&Progress) -> bool,
    ) -> Progress {
        self.apply_to_files(peer, operation, paths, report)
    }

    fn hint(&self, peer: Peer, hint: PathHint) -> io::Result<u64> {
        let (actor, mut not_found) = (self.actor_of(peer)?, 0);
        let mut ids = |paths: Vec<PathBuf>| {
            let file = |path: &PathBuf| {
                let id = self.id_at(&actor, path, paths.len()).ok();
                id.filter(|&id| self.state().names.kind(id).is_some_and(|kind| kind != Kind::Dir))
            };
            let ids: Vec<FileId> = paths.iter().filter_map(file).collect();
            not_found = (paths.len() - ids.len()) as u64;
            ids
        };
        let hint = match hint {
            PathHint::Seed(seed) => Hint::Seed(seed),
            PathHint::List(paths) => Hint::List(ids(paths)),
            PathHint::Order(paths) => Hint::Order(ids(paths)),
            PathHint::Indices { len, indices } => Hint::Indices { len, indices },
        };
        for user in self.users_meant(actor.user.id, &hint) {
            self.mailbox.tell(Event::Hint { user, hint: hint.clone() });
        }
        // The hint is taken before the next can come, so large ones never pile up.
        drop(self.planner());
        Ok(not_found)
    }

    fn reconfigure(&self, config: &Config) {
        self.source.throttle.set_limits(&config.limits);
        self.store.resize(config.cache_size);
        let mut planner = self.planner();
        (planner.tuning, planner.budgets_due) = (config.tuning.clone(), Time::ZERO);
        self.mailbox.send(Message::Wake);
    }
}
