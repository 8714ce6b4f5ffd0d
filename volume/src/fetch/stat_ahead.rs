//! Runs ahead of a program that walks a tree or stats file after file, and opens none of them.
//!
//! Each step that the program takes pays for a few more, among the siblings of what it touched. So the work
//! stays in proportion to its own, and ends soon after it does.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foreread_fuse_shim::{Call, Error};
use foreread_predictor::{FileId, Kind};
use parking_lot::Mutex;

use super::dirs::CONFIRMATION_LIFE;
use super::{BACKGROUND, Dirs, Resolver};
use crate::lru::{LruCache, bounded};
use crate::source::{Actor, is_failure};

const MAX_WORKERS: usize = 64;
/// Threads share these by their number, which at worst ends a streak early.
const STREAK_SLOTS: usize = 1024;
/// Each holds its directory's ids.
const MAX_SWEEPS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    Stat,
    List,
}

impl Step {
    /// How many steps in a row start a sweep, and how many each step then pays for.
    fn terms(self) -> (usize, usize) {
        match self {
            Step::Stat => (12, 64),
            Step::List => (2, 8),
        }
    }

    fn kind(self) -> Kind {
        if self == Step::Stat { Kind::File } else { Kind::Dir }
    }
}

#[derive(Clone, Copy, Default)]
struct Streak {
    /// Since the first.
    steps: usize,
    last: Option<FileId>,
    /// How many of the latest steps went to a later name.
    ascents: usize,
}

struct Sweep {
    step: Step,
    dir: FileId,
    /// Where the program was, and whether it goes by name rather than in the listing's order.
    from: (FileId, bool),
    ids: OnceLock<Vec<FileId>>,
    paid: AtomicUsize,
    taken: AtomicUsize,
    workers: AtomicUsize,
}

pub struct StatAhead {
    resolver: &'static Resolver,
    dirs: &'static Dirs,
    /// One for each kind of step.
    streaks: Vec<Mutex<[Streak; 2]>>,
    sweeps: Mutex<LruCache<(FileId, Step), Arc<Sweep>>>,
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

impl StatAhead {
    pub fn new(resolver: &'static Resolver, dirs: &'static Dirs) -> StatAhead {
        let streaks = std::iter::repeat_with(Mutex::default).take(STREAK_SLOTS).collect();
        StatAhead { resolver, dirs, streaks, sweeps: Mutex::new(bounded(MAX_SWEEPS)) }
    }

    fn streaks(&self, thread: u32) -> &Mutex<[Streak; 2]> {
        &self.streaks[thread as usize % STREAK_SLOTS]
    }

    /// A thread that opens files is the predictor's to follow.
    pub fn end_streaks(&self, thread: u32) {
        *self.streaks(thread).lock() = Default::default();
    }

    /// How old the server's word may be on the directory that this thread lists. A walker's was asked ahead.
    pub fn listing_life(&self, thread: u32, dir: FileId) -> Duration {
        let last = self.streaks(thread).lock()[Step::List as usize].last;
        let is_walking = last.is_some_and(|last| last != dir) && {
            let parent = self.resolver.names.read().parent(dir);
            parent.is_some_and(|parent| self.sweeps.lock().contains(&(parent, Step::List)))
        };
        if is_walking { CONFIRMATION_LIFE } else { Duration::ZERO }
    }

    /// The caller has looked up the file `id`, or listed the directory `id`.
    pub fn note_step(&'static self, call: &Call, actor: &Actor, step: Step, id: FileId) {
        let mut streaks = self.streaks(call.thread).lock();
        let (streak, (steps_to_start, pay)) = (&mut streaks[step as usize], step.terms());
        let Some(last) = streak.last.replace(id).filter(|&last| last != id) else { return };
        let names = self.resolver.names.read();
        let Some(dir) = names.parent(id).filter(|_| self.resolver.clock.ttl != Some(Duration::ZERO)) else {
            return;
        };
        if names.parent(last) == Some(dir) {
            streak.ascents = if names.name(last) < names.name(id) { streak.ascents + 1 } else { 0 };
        }
        streak.steps += 1;
        let Streak { steps, ascents, .. } = *streak;
        // A walker has listed the parent. Without that, the directories are not siblings to it.
        if steps + 1 < steps_to_start || (step == Step::List && names.latest_listing(dir).is_none()) {
            return;
        }
        drop((names, streaks));
        let mut sweeps = self.sweeps.lock();
        // A step that had to wait shows that what an earlier sweep found has lapsed.
        let sweep = match sweeps.get(&(dir, step)) {
            Some(sweep) if !(sweep.is_over() && call.can_wait) => sweep.clone(),
            _ if !call.can_wait => return,
            _ => {
                let (paid, (ids, taken, workers)) =
                    ((pay * steps.min(STREAK_SLOTS)).into(), Default::default());
                let sweep = Arc::new(Sweep {
                    step,
                    dir,
                    from: (id, ascents + 1 >= steps_to_start),
                    ids,
                    paid,
                    taken,
                    workers,
                });
                sweeps.put((dir, step), sweep.clone());
                sweep
            }
        };
        drop(sweeps);
        sweep.paid.fetch_add(pay, Relaxed);
        self.add_workers(&actor.ahead(), &sweep);
    }

    fn add_workers(&'static self, actor: &Actor, sweep: &Arc<Sweep>) {
        let wanted = sweep.limit().saturating_sub(sweep.taken.load(Relaxed)).min(MAX_WORKERS);
        while sweep
            .workers
            .fetch_update(Relaxed, Relaxed, |workers| (workers < wanted).then_some(workers + 1))
            .is_ok()
        {
            let (actor, sweep) = (actor.clone(), sweep.clone());
            self.resolver.background.spawn(move || {
                self.work_on(&actor, &sweep);
                sweep.workers.fetch_sub(1, Relaxed);
            });
        }
    }

    fn work_on(&'static self, actor: &Actor, sweep: &Arc<Sweep>) {
        if sweep.ids.get().is_none() {
            sweep.ids.get_or_init(|| self.order_of(actor, sweep));
            self.add_workers(actor, sweep);
        }
        while let Some(id) = sweep.take() {
            let is_known = self.resolver.names.read().fresh_attr(id).is_some();
            let done = match sweep.step {
                Step::Stat if is_known => Ok(()),
                Step::Stat => self.resolver.stat(actor, id).map(drop),
                Step::List => {
                    self.dirs.confirmed_listing(&BACKGROUND, actor, id, CONFIRMATION_LIFE / 2).map(drop)
                }
            };
            if matches!(done, Err(Error::Os(errno)) if is_failure(errno)) {
                return;
            }
        }
    }

    /// The siblings that the program has yet to reach, and then those before it.
    fn order_of(&self, actor: &Actor, sweep: &Sweep) -> Vec<FileId> {
        let known = self.resolver.names.read().latest_listing(sweep.dir);
        let Ok(listing) = known.map_or_else(|| self.dirs.listing(&BACKGROUND, actor, sweep.dir), Ok) else {
            return Vec::new();
        };
        let ((from, is_by_name), mut named) = (sweep.from, Vec::<(Box<[u8]>, FileId)>::new());
        let mut ids = self.resolver.names.filter(&listing.ids, |names, id| {
            let is_sibling = names.kind(id) == Some(sweep.step.kind());
            named.extend((is_sibling && is_by_name).then(|| (names.name(id).into(), id)));
            is_sibling
        });
        if is_by_name {
            named.sort_unstable();
            ids = named.into_iter().map(|(_, id)| id).collect();
        }
        let reached = ids.iter().position(|&id| id == from).map_or(0, |position| position + 1);
        ids.rotate_left(reached);
        ids
    }
}
