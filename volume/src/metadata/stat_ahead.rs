//! Runs ahead of a program that walks a tree or stats file after file, and opens none of them.
//!
//! The program's own `stat` still goes to the source, whose client has the answer by then. Clients keep one for only
//! a few seconds, so the work goes in short rounds. Each starts where the program is, and is paid for by its steps.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foreread_fuse_shim::{Error, Pool};
use foreread_predictor::{FileId, Kind};
use parking_lot::Mutex;

use super::{BACKGROUND, Metadata, Recency};
use crate::lru::{LruCache, bounded};
use crate::namespace::Namespace;
use crate::source::{Actor, descriptor_share, is_failure};

const MAX_WORKERS: usize = 64;
/// Threads share these by their number, which at worst ends a streak early.
const STREAK_SLOTS: usize = 1024;
/// Each holds its directory's ids.
const MAX_ROUNDS: usize = 64;
const ROUND_TIME: Duration = Duration::from_millis(1500);
/// How far a round may get ahead of a program whose pace is not known yet.
const FIRST_LEAD: usize = 2048;
/// A listing's own order seldom ascends this many times in a row.
const TELLING_ASCENTS: usize = 11;
/// A step that takes longer than this has waited for the server.
const SLOW_STEP: Duration = Duration::from_millis(1);
/// After a round in which most steps still waited, the directory is left alone for this long.
const REST_TIME: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    Stat,
    List,
}

impl Step {
    /// How many steps in a row start a round, and how many each step then pays for.
    fn terms(self) -> (usize, usize) {
        match self {
            Step::Stat => (12, 64),
            Step::List => (2, 8),
        }
    }

    /// Listings are large, and one that waits too long for its walker must be made again.
    fn max_lead(self) -> usize {
        if self == Step::Stat { usize::MAX } else { MAX_WORKERS }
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
    /// The step before `last`, if that was in the same directory.
    last_sibling: Option<FileId>,
    /// How many of the latest steps went to a later name.
    ascents: usize,
}

struct Round {
    step: Step,
    dir: FileId,
    began: Instant,
    from: FileId,
    before_from: Option<FileId>,
    /// The program has shown that it goes by name, rather than in the listing's order.
    is_by_name: bool,
    max_lead: usize,
    /// The directory's names in the program's order, which one round hands to the next.
    order: OnceLock<Arc<[FileId]>>,
    start: OnceLock<usize>,
    paid: AtomicUsize,
    steps: AtomicUsize,
    slow_steps: AtomicUsize,
    taken: AtomicUsize,
    workers: AtomicUsize,
}

pub struct StatAhead {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    workers: Pool,
    /// One for each kind of step.
    streaks: Vec<Mutex<[Streak; 2]>>,
    rounds: Mutex<LruCache<(FileId, Step), Arc<Round>>>,
}

impl Round {
    /// How many names may have been taken by now.
    fn limit(&self) -> usize {
        let paid = self.paid.load(Relaxed).min(self.steps.load(Relaxed) + self.max_lead);
        paid.min(self.order.get().map_or(1, |order| order.len()))
    }

    fn take(&self) -> Option<FileId> {
        let next = |taken| (taken < self.limit() && self.began.elapsed() < ROUND_TIME).then_some(taken + 1);
        let order = self.order.get()?;
        let start =
            self.start.get_or_init(|| order.iter().position(|&id| id == self.from).map_or(0, |at| at + 1));
        let taken = self.taken.fetch_update(Relaxed, Relaxed, next).ok()?;
        Some(order[(start + taken) % order.len()])
    }

    /// Whether a program that goes in this order would have made the step that began the round.
    fn fits(&self, order: &[FileId]) -> bool {
        match self.before_from {
            Some(before) => order.windows(2).any(|pair| pair == [before, self.from]),
            None => order.first() == Some(&self.from),
        }
    }

    fn is_over(&self) -> bool {
        let (steps, slow_steps) = (self.steps.load(Relaxed), self.slow_steps.load(Relaxed));
        // A walker that keeps up with its listings waits for each, and still gains.
        let has_failed =
            self.step == Step::Stat && slow_steps > self.step.terms().0 && 4 * slow_steps > 3 * steps;
        self.began.elapsed() > if has_failed { REST_TIME } else { ROUND_TIME }
    }
}

impl StatAhead {
    pub fn new(names: Arc<Namespace>, metadata: Arc<dyn Metadata>) -> StatAhead {
        StatAhead {
            names,
            metadata,
            workers: Pool::new("stat-ahead", MAX_WORKERS.min(descriptor_share() / 2)),
            streaks: std::iter::repeat_with(Mutex::default).take(STREAK_SLOTS).collect(),
            rounds: Mutex::new(bounded(MAX_ROUNDS)),
        }
    }

    fn streaks(&self, thread: u32) -> &Mutex<[Streak; 2]> {
        &self.streaks[thread as usize % STREAK_SLOTS]
    }

    /// A thread that opens files is the predictor's to follow.
    pub fn end_streaks(&self, thread: u32) {
        *self.streaks(thread).lock() = Default::default();
    }

    /// What will do for a thread that lists `dir`.
    pub fn recency_for(&self, thread: u32, dir: FileId) -> Recency {
        let last = self.streaks(thread).lock()[Step::List as usize].last;
        let parent = self.names.read().parent(dir);
        let is_walking = last.is_some_and(|last| last != dir)
            && parent.is_some_and(|parent| self.rounds.lock().contains(&(parent, Step::List)));
        if is_walking { Recency::Walk } else { Recency::Now }
    }

    /// The thread has waited this long to look up the file `id`, or is about to list the directory `id`.
    pub fn note_step(self: &Arc<Self>, thread: u32, actor: &Actor, step: Step, id: FileId, waited: Duration) {
        let Some((dir, streak)) = self.extend_streak(thread, step, id) else { return };
        let (_, pay) = step.terms();
        let mut rounds = self.rounds.lock();
        let last = rounds.get(&(dir, step)).cloned();
        let round = match last {
            Some(last) if !last.is_over() => last,
            // Steps that do not wait need no help, unless they owe that to the round before.
            None if step == Step::Stat && waited < SLOW_STEP => return,
            last => {
                let is_by_name = streak.ascents >= TELLING_ASCENTS;
                let before = last
                    .filter(|last| last.began.elapsed() < 2 * ROUND_TIME && last.is_by_name == is_by_name);
                let order = before.as_ref().map(|before| before.order.clone()).unwrap_or_default();
                let round = Arc::new(Round {
                    step,
                    dir,
                    began: Instant::now(),
                    from: id,
                    before_from: streak.last_sibling,
                    is_by_name,
                    max_lead: before
                        .map_or(FIRST_LEAD, |before| before.steps.load(Relaxed) + pay)
                        .min(step.max_lead()),
                    order,
                    start: OnceLock::new(),
                    paid: (pay * streak.steps.min(FIRST_LEAD)).into(),
                    steps: 0.into(),
                    slow_steps: 0.into(),
                    taken: 0.into(),
                    workers: 0.into(),
                });
                rounds.put((dir, step), round.clone());
                round
            }
        };
        drop(rounds);
        round.paid.fetch_add(pay, Relaxed);
        round.steps.fetch_add(1, Relaxed);
        round.slow_steps.fetch_add((waited >= SLOW_STEP).into(), Relaxed);
        self.add_workers(&actor.ahead(), &round);
    }

    /// Returns the step's directory and the thread's streak, once that is long enough for a round.
    fn extend_streak(&self, thread: u32, step: Step, id: FileId) -> Option<(FileId, Streak)> {
        let mut streaks = self.streaks(thread).lock();
        let streak = &mut streaks[step as usize];
        let last = streak.last.replace(id).filter(|&last| last != id)?;
        let names = self.names.read();
        let dir = names.parent(id).filter(|&dir| !names.is_fixed(dir))?;
        streak.last_sibling = Some(last).filter(|&last| names.parent(last) == Some(dir));
        if streak.last_sibling.is_some() {
            streak.ascents = if names.name(last) < names.name(id) { streak.ascents + 1 } else { 0 };
        }
        streak.steps += 1;
        // A walker has listed the parent. Without that, the directories are not siblings to it.
        let has_siblings = step == Step::Stat || names.latest_listing(dir).is_some();
        (streak.steps + 1 >= step.terms().0 && has_siblings).then_some((dir, *streak))
    }

    fn add_workers(self: &Arc<Self>, actor: &Actor, round: &Arc<Round>) {
        let left = round.limit().saturating_sub(round.taken.load(Relaxed));
        let wanted = if round.began.elapsed() < ROUND_TIME { left.min(MAX_WORKERS) } else { 0 };
        for _ in round.workers.fetch_max(wanted, Relaxed)..wanted {
            let (ahead, actor, round) = (self.clone(), actor.clone(), round.clone());
            self.workers.spawn(move || {
                ahead.work_on(&actor, &round);
                round.workers.fetch_sub(1, Relaxed);
            });
        }
    }

    fn work_on(self: &Arc<Self>, actor: &Actor, round: &Arc<Round>) {
        if round.order.get().is_none() {
            round.order.get_or_init(|| self.order_of(actor, round));
            self.add_workers(actor, round);
        }
        while let Some(id) = round.take() {
            let names = self.names.read();
            let is_known = match round.step {
                Step::Stat => names.trusted_attr(id).is_some(),
                Step::List => names.unchanged_listing(id).is_some_and(|(_, age)| age < ROUND_TIME / 2),
            };
            drop(names);
            let done = match round.step {
                _ if is_known => Ok(()),
                Step::Stat => self.metadata.stat(&BACKGROUND, actor, id).map(drop),
                Step::List => self.metadata.list(&BACKGROUND, actor, id, Recency::Now).map(drop),
            };
            if matches!(done, Err(Error::Os(errno)) if is_failure(errno)) {
                return;
            }
        }
    }

    fn order_of(&self, actor: &Actor, round: &Round) -> Arc<[FileId]> {
        let known = self.names.read().latest_listing(round.dir);
        let listing =
            known.or_else(|| self.metadata.list(&BACKGROUND, actor, round.dir, Recency::Known).ok());
        let Some(listing) = listing else { return Arc::default() };
        let siblings = self.names.filter(&listing.ids, |names, id| names.kind(id) == Some(round.step.kind()));
        // A round of listings begins too soon for ascents to tell, so its one step must.
        let may_be_by_name = round.is_by_name || (round.step == Step::List && !round.fits(&siblings));
        if !may_be_by_name {
            return siblings.into();
        }
        let mut by_name = siblings.clone();
        by_name.sort_by_cached_key(|&id| self.names.read().name(id).to_vec());
        if round.is_by_name || round.fits(&by_name) { by_name.into() } else { siblings.into() }
    }
}
