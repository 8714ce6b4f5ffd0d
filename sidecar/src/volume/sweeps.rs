//! Runs ahead of a program that walks a tree or stats file after file, and opens none of them.
//!
//! Each step that the program takes pays for a few more, among the siblings of what it touched. So the work
//! stays in proportion to its own, and ends soon after it does.

use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foreread_fuse_shim::Call;
use foreread_predictor::{FileId, Kind};
use lru::LruCache;

use super::source::{Actor, Lane, is_failure};
use super::state::State;
use super::{OWN_CALL, Volume, bounded};

pub const MAX_WORKERS: usize = 64;
const MAX_STREAKS: usize = 1024;
/// Each holds its directory's ids.
const MAX_SWEEPS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Chore {
    Stat,
    List,
}

impl Chore {
    /// How many steps in a row start a sweep, and how many each step then pays for.
    fn terms(self) -> (usize, usize) {
        match self {
            Chore::Stat => (12, 64),
            Chore::List => (2, 8),
        }
    }

    fn kind(self) -> Kind {
        if self == Chore::Stat { Kind::File } else { Kind::Dir }
    }
}

#[derive(Clone, Copy)]
struct Streak {
    steps: usize,
    last: FileId,
    /// How many of the latest steps went to a later name.
    ascents: usize,
}

struct Sweep {
    chore: Chore,
    dir: FileId,
    /// Where the program was, and whether it goes by name rather than in the listing's order.
    from: (FileId, bool),
    ids: OnceLock<Vec<FileId>>,
    paid: AtomicUsize,
    taken: AtomicUsize,
    workers: AtomicUsize,
}

pub struct Sweeps {
    streaks: LruCache<(u32, Chore), Streak>,
    active: LruCache<(FileId, Chore), Arc<Sweep>>,
}

impl Default for Sweeps {
    fn default() -> Self {
        Sweeps { streaks: bounded(MAX_STREAKS), active: bounded(MAX_SWEEPS) }
    }
}

impl Sweeps {
    /// A thread that opens files is the predictor's to follow.
    pub fn end_streaks(&mut self, thread: u32) {
        self.streaks.pop(&(thread, Chore::Stat));
        self.streaks.pop(&(thread, Chore::List));
    }
}

impl Sweep {
    fn limit(&self) -> usize {
        self.paid.load(Relaxed).min(self.ids.get().map_or(1, Vec::len))
    }

    fn take(&self) -> Option<FileId> {
        let next = |taken| Some(taken + 1).filter(|&taken| taken <= self.limit());
        self.ids.get()?.get(self.taken.fetch_update(Relaxed, Relaxed, next).ok()?).copied()
    }

    fn is_over(&self) -> bool {
        self.workers.load(Relaxed) == 0
            && self.ids.get().is_some_and(|ids| self.taken.load(Relaxed) >= ids.len())
    }
}

impl Volume {
    /// The caller has looked up the file `id`, or listed the directory `id`.
    pub(super) fn note_step(&self, state: &mut State, call: &Call, actor: &Actor, chore: Chore, id: FileId) {
        let Some(dir) = state.names.parent(id).filter(|_| self.clock.ttl != Some(Duration::ZERO)) else {
            return;
        };
        let streak = state.sweeps.streaks.get_or_insert_mut((call.thread, chore), || Streak {
            steps: 0,
            last: dir,
            ascents: 0,
        });
        if streak.last == id {
            return;
        }
        if state.names.parent(streak.last) == Some(dir) {
            streak.ascents =
                if state.names.name(streak.last) < state.names.name(id) { streak.ascents + 1 } else { 0 };
        }
        (streak.steps, streak.last) = (streak.steps + 1, id);
        let (Streak { steps, ascents, .. }, (steps_to_start, pay)) = (*streak, chore.terms());
        // A walker has listed the parent. Without that, the directories are not siblings to it.
        if steps < steps_to_start || (chore == Chore::List && state.names.latest_listing(dir).is_none()) {
            return;
        }
        // A step that had to wait shows that what an earlier sweep found has lapsed.
        let sweep = match state.sweeps.active.get(&(dir, chore)) {
            Some(sweep) if !(sweep.is_over() && call.can_wait) => sweep.clone(),
            _ if !call.can_wait => return,
            _ => {
                let (paid, taken, workers) = ((pay * (steps - 1)).into(), 0.into(), 0.into());
                let from = (id, ascents + 1 >= steps_to_start);
                let sweep = Arc::new(Sweep { chore, dir, from, ids: OnceLock::new(), paid, taken, workers });
                state.sweeps.active.put((dir, chore), sweep.clone());
                sweep
            }
        };
        sweep.paid.fetch_add(pay, Relaxed);
        self.staff(&Actor { lane: Lane::Ahead, ..actor.clone() }, &sweep);
    }

    fn staff(&self, actor: &Actor, sweep: &Arc<Sweep>) {
        let wanted = sweep.limit().saturating_sub(sweep.taken.load(Relaxed)).min(MAX_WORKERS);
        while sweep
            .workers
            .fetch_update(Relaxed, Relaxed, |workers| (workers < wanted).then_some(workers + 1))
            .is_ok()
        {
            let (actor, sweep) = (actor.clone(), sweep.clone());
            self.defer(&self.chores, move |volume| {
                volume.work_on(&actor, &sweep);
                sweep.workers.fetch_sub(1, Relaxed);
            });
        }
    }

    fn work_on(&self, actor: &Actor, sweep: &Arc<Sweep>) {
        if sweep.ids.get().is_none() {
            sweep.ids.get_or_init(|| self.order_of(actor, sweep));
            self.staff(actor, sweep);
        }
        while let Some(id) = sweep.take() {
            let state = self.state();
            let is_known = match sweep.chore {
                Chore::Stat => state.names.fresh_attr(id).is_some(),
                Chore::List => state.names.fresh_listing(id).is_some(),
            };
            drop(state);
            let done = match sweep.chore {
                _ if is_known => Ok(()),
                Chore::Stat => self.stat(actor, id).map(drop),
                Chore::List => self.list(actor, id).map(drop),
            };
            if matches!(done, Err(foreread_fuse_shim::Error::Os(errno)) if is_failure(errno)) {
                return;
            }
        }
    }

    /// The siblings that the program has yet to reach, and then those before it.
    fn order_of(&self, actor: &Actor, sweep: &Sweep) -> Vec<FileId> {
        let known = self.state().names.latest_listing(sweep.dir);
        let Ok(listing) = known.map_or_else(|| self.listing(&OWN_CALL, actor, sweep.dir), Ok) else {
            return Vec::new();
        };
        let ((from, is_by_name), state) = (sweep.from, self.state());
        let siblings = listing.iter().copied().filter(|&id| state.names.kind(id) == Some(sweep.chore.kind()));
        let mut ids: Vec<FileId> = siblings.collect();
        if is_by_name {
            let mut named: Vec<(Box<[u8]>, FileId)> =
                ids.iter().map(|&id| (state.names.name(id).into(), id)).collect();
            drop(state);
            named.sort_unstable();
            ids = named.into_iter().map(|(_, id)| id).collect();
        }
        let reached = ids.iter().position(|&id| id == from).map_or(0, |position| position + 1);
        ids.rotate_left(reached);
        ids
    }
}
