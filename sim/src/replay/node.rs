//! A sidecar in motion: it serves opens, and carries out its cache's plan as the daemon does.

use std::thread::JoinHandle;
use std::time::Duration;

use fixedbitset::FixedBitSet;
use foreread_predictor::{Action, Answer, Event, FileId, Outcome, PLAN_INTERVAL, Served, Tier, preload};
use foreread_proto::trace::Record;
use hashbrown::HashMap;
use slab::Slab;

use super::link::{READ_SIZE, Request};
use super::{Replay, Timer};
use crate::job::Job;
use crate::nas::TRIPS_FOR_A_FILE;
use crate::policy::Cache;
use crate::{Micros, Policy, micros};

/// About what one NFS READDIR returns.
const ENTRIES_IN_A_TRIP: usize = 200;
/// A timer that is already due is put off this long, so that time always moves on.
const SOONEST_WAKE: Micros = 100;
const PRELOAD_OPENS: usize = 2;

#[derive(Clone, Copy, Default)]
struct FileState {
    is_in_flight: bool,
    is_size_told: bool,
    /// One more than the second in which it was last checked against the source, or 0.
    checked: u32,
}

pub struct Node<'a> {
    pub cache: Box<dyn Cache + 'a>,
    files: Vec<FileState>,
    /// Apart and dense, since an eviction cannot be foreseen and preloaded.
    held: FixedBitSet,
    unread_prefetches: FixedBitSet,
    fetches: HashMap<FileId, u32>,
    /// Searches run on real threads, but each is answered at its virtual time.
    searches: Slab<JoinHandle<Answer>>,
    /// A timer is set for the end of the plan's rest.
    has_news: bool,
    rests_until: Micros,
    wake_at: Option<Micros>,
    is_started: bool,
}

impl<'a> Node<'a> {
    pub fn new(job: &Job, cache: Box<dyn Cache + 'a>) -> Node<'a> {
        let files = vec![FileState::default(); job.sizes.len()];
        Node {
            cache,
            held: FixedBitSet::with_capacity(files.len()),
            unread_prefetches: FixedBitSet::with_capacity(files.len()),
            files,
            fetches: HashMap::new(),
            searches: Slab::new(),
            has_news: false,
            rests_until: 0,
            wake_at: None,
            is_started: false,
        }
    }
}

impl Replay<'_> {
    fn file(&mut self, node: u32, file: FileId) -> &mut FileState {
        &mut self.nodes[node as usize].files[file.index()]
    }

    fn holds(&self, node: u32, file: FileId) -> bool {
        self.nodes[node as usize].held.contains(file.index())
    }

    fn set_held(&mut self, node: u32, file: FileId, is_held: bool, is_unread_prefetch: bool) {
        let node = &mut self.nodes[node as usize];
        node.held.set(file.index(), is_held);
        node.unread_prefetches.set(file.index(), is_unread_prefetch);
    }

    fn preload(&self, node: u32, file: FileId) {
        preload(&self.job.sizes, file.index());
        preload(&self.nodes[node as usize].files, file.index());
    }

    fn record(&mut self, node: u32, record: impl FnOnce() -> Record) {
        if let Some(tap) = self.tap.as_mut().filter(|_| node == 0) {
            tap(self.clock.time(), &record());
        }
    }

    pub(super) fn tell(&mut self, node: u32, event: &Event) {
        self.nodes[node as usize].cache.observe(self.clock.time(), event);
        self.record(node, || Record::Event(event.clone()));
    }

    pub(super) fn tell_scripted(&mut self, node: u32, event: &Event) {
        self.tell(node, event);
        if let Event::Removed { id } = *event
            && id.index() < self.job.sizes.len()
            && let Some(engine) = self.nodes[node as usize].cache.engine()
        {
            engine.dropped(id);
            self.set_held(node, id, false, false);
            let state = self.file(node, id);
            *state = FileState { is_in_flight: state.is_in_flight, ..FileState::default() };
        }
        self.note_news(node);
    }

    /// Gives the node what the recorded mount started with. It waits for the first open, by when the files
    /// have their names.
    fn warm_up(&mut self, node: u32) {
        if std::mem::replace(&mut self.nodes[node as usize].is_started, true) || self.setup.cold {
            return;
        }
        let (job, now) = (self.job, self.clock.time());
        if let Some(engine) = self.nodes[node as usize].cache.engine() {
            job.warm_start.learned.iter().for_each(|learned| engine.restore_learned(learned));
        }
        for &(file, _, pinned) in
            job.warm_start.files.iter().filter(|(file, ..)| file.index() < job.sizes.len())
        {
            if self.holds(node, file) {
                continue;
            }
            let cache = &mut self.nodes[node as usize].cache;
            if let Some(engine) = cache.engine() {
                engine.restore_file(file, job.size(file), pinned);
                self.set_held(node, file, true, false);
            } else {
                let placement = cache.place(now, file, job.size(file));
                self.evict(node, placement.evict);
                self.set_held(node, file, placement.tier.is_some(), false);
            }
        }
        self.note_news(node);
    }

    fn second(&self) -> u32 {
        u32::try_from(self.clock.now / 1_000_000 + 1).unwrap_or(u32::MAX)
    }

    /// Baselines never check a file again, which flatters them.
    fn is_stale(&self, state: FileState) -> bool {
        let is_old =
            |ttl: Duration| u64::from(self.second() - state.checked) > ttl.as_secs() || ttl.is_zero();
        self.policy == Policy::Foreread
            && (state.checked == 0 || self.setup.settings.metadata_ttl.is_some_and(is_old))
    }

    /// Begins the open at `position`. `file_arrived` follows, at once or when the NAS has answered.
    pub(super) fn open(&mut self, node: u32, worker: u32, position: u32) -> Served {
        self.warm_up(node);
        self.job.opens.get(position as usize + PRELOAD_OPENS).inspect(|soon| self.preload(node, soon.file));
        let open = self.job.opens[position as usize];
        let file = open.file;
        let state = *self.file(node, file);
        self.nodes[node as usize].unread_prefetches.remove(file.index());
        let served = match state {
            FileState { is_in_flight: true, .. } => Served::Late,
            _ if self.holds(node, file) => Served::Hit,
            _ => Served::Miss,
        };
        self.nodes[node as usize].cache.opened(position, file);
        self.tell(node, &Event::Open { file, reader: open.reader, served, waited: Duration::ZERO });
        let request = match served {
            Served::Late => self.nodes[node as usize].fetches.get(&file).copied(),
            Served::Hit => self.is_stale(state).then(|| self.request(node, file, None, 1, None)),
            Served::Miss => Some(self.fetch(node, file, None)),
        };
        match request {
            Some(request) => self.link.requests[request as usize].waiting.push(worker),
            None => self.file_arrived(worker),
        }
        self.note_news(node);
        served
    }

    /// `bytes` is `None` for a request that moves no file data.
    fn request(
        &mut self,
        node: u32,
        file: FileId,
        action: Option<Action>,
        trips: u64,
        bytes: Option<u64>,
    ) -> u32 {
        let is_fetch = bytes.is_some() && !matches!(action, Some(Action::ReadManifest { .. }));
        let bytes = bytes.unwrap_or(0);
        let request = Request {
            node,
            file,
            action,
            is_fetch,
            trips,
            bytes,
            waiting: Vec::new(),
            started: 0,
            unsent: bytes,
        };
        self.link.submit(&mut self.clock, request)
    }

    fn fetch(&mut self, node: u32, file: FileId, action: Option<Action>) -> u32 {
        let bytes = self.job.size(file);
        let mut trips = TRIPS_FOR_A_FILE - 1;
        if !self.policy.reads_ahead() {
            trips += bytes.saturating_sub(1) / READ_SIZE;
        }
        if self.policy == Policy::None {
            trips += self.job.extra_trips.get(&file).map_or(0, |&count| u64::from(count));
        }
        let request = self.request(node, file, action, trips, Some(bytes));
        self.file(node, file).is_in_flight = true;
        self.nodes[node as usize].fetches.insert(file, request);
        request
    }

    fn evict(&mut self, node: u32, files: Vec<FileId>) {
        for file in files {
            let was_wasted = self.nodes[node as usize].unread_prefetches.contains(file.index());
            self.set_held(node, file, false, false);
            self.tally.now().wasted += u64::from(was_wasted);
        }
    }

    pub(super) fn request_opened(&mut self, id: u32) {
        let Request { node, file, is_fetch, bytes, ref waiting, .. } = self.link.requests[id as usize];
        if !is_fetch {
            return if bytes == 0 {
                self.request_done(id)
            } else {
                self.link.send_chunk(&mut self.clock, id)
            };
        }
        let is_awaited = !waiting.is_empty();
        if !std::mem::replace(&mut self.file(node, file).is_size_told, true) {
            self.tell(node, &Event::Size { file, bytes });
        }
        let placement = self.nodes[node as usize].cache.place(self.clock.time(), file, bytes);
        self.evict(node, placement.evict);
        let is_held = placement.tier.is_some();
        self.set_held(node, file, is_held, is_held && !is_awaited);
        self.file(node, file).checked = self.second();
        if placement.tier == Some(Tier::Disk) {
            self.tally.now().ssd_bytes += bytes as f64;
        }
        if is_held || is_awaited {
            self.link.send_chunk(&mut self.clock, id);
        } else {
            self.request_done(id);
        }
    }

    pub(super) fn request_done(&mut self, id: u32) {
        let Request { node, file, action, is_fetch, bytes, unsent, waiting, started, .. } =
            self.link.finish(&mut self.clock, id);
        let (job, took) = (self.job, Duration::from_micros(self.clock.now - started));
        self.tally.now().nas_bytes += (bytes - unsent) as f64;
        if is_fetch {
            self.file(node, file).is_in_flight = false;
            self.nodes[node as usize].fetches.remove(&file);
        }
        if is_fetch && unsent == 0 {
            self.record(node, || Record::Fetched { file, bytes, took, demand: action.is_none() });
        }
        match action {
            Some(Action::List { dir, .. }) => self.tell(node, &job.script[job.listings[&dir]].event),
            Some(Action::ReadManifest { .. }) => self.tell(node, &job.manifests[&file]),
            _ if !is_fetch => self.file(node, file).checked = self.second(),
            _ => {}
        }
        if let Some(action) = action {
            let outcome = if unsent == 0 { Outcome::Done { bytes, took } } else { Outcome::Skipped };
            self.nodes[node as usize].cache.finished(self.clock.time(), action, outcome);
        }
        waiting.into_iter().for_each(|worker| self.file_arrived(worker));
        self.note_news(node);
    }

    /// Starts the action, or says why nothing came of it.
    fn start(&mut self, node: u32, action: Action) -> Result<u32, Outcome> {
        let (job, asked) = (self.job, Some(action));
        match action {
            Action::Fetch { file, .. } | Action::Revalidate { file, .. }
                if file.index() >= job.sizes.len() =>
            {
                Err(Outcome::Refused)
            }
            Action::Fetch { file, .. } if self.holds(node, file) || self.file(node, file).is_in_flight => {
                Err(Outcome::Skipped)
            }
            Action::Fetch { file, .. } => Ok(self.fetch(node, file, asked)),
            Action::Revalidate { file, .. } => Ok(self.request(node, file, asked, 1, None)),
            Action::List { dir, .. } => match job.listings.get(&dir).map(|&at| &job.script[at].event) {
                Some(Event::Listing { entries, .. }) => {
                    Ok(self.request(node, dir, asked, 1 + (entries.len() / ENTRIES_IN_A_TRIP) as u64, None))
                }
                _ => Err(Outcome::Refused),
            },
            Action::ReadManifest { file, .. } if job.manifests.contains_key(&file) => {
                let is_held = self.holds(node, file);
                let (trips, bytes) =
                    if is_held { (0, None) } else { (TRIPS_FOR_A_FILE - 1, Some(job.size(file))) };
                Ok(self.request(node, file, asked, trips, bytes))
            }
            Action::ReadManifest { .. } => Err(Outcome::Refused),
        }
    }

    /// Has the plan drawn up: at once, or as the daemon does, once it has rested since the last time.
    fn note_news(&mut self, node: u32) {
        let Node { has_news, rests_until, .. } = &mut self.nodes[node as usize];
        match rests_until.saturating_sub(self.clock.now) {
            _ if *has_news => {}
            0 => self.plan(node),
            rest => {
                *has_news = true;
                self.clock.after(rest, Timer::Rested { node });
            }
        }
    }

    pub(super) fn rested(&mut self, node: u32) {
        self.nodes[node as usize].has_news = false;
        self.plan(node);
    }

    /// Carries out whatever the cache wants now.
    fn plan(&mut self, node: u32) {
        let now = self.clock.time();
        let mut is_planning = true;
        while std::mem::take(&mut is_planning) {
            let mut actions = Vec::new();
            while let Some(action) = self.nodes[node as usize].cache.next_action(now) {
                if let Action::Fetch { file, .. } = action {
                    self.preload(node, file);
                }
                actions.push(action);
            }
            let evictions = self.nodes[node as usize].cache.take_evictions();
            self.evict(node, evictions);
            for action in actions {
                if let Err(outcome) = self.start(node, action) {
                    self.nodes[node as usize].cache.finished(now, action, outcome);
                    is_planning = true;
                }
            }
        }
        let Node { cache, searches, wake_at, rests_until, .. } = &mut self.nodes[node as usize];
        let Some(engine) = cache.engine() else { return };
        *rests_until = self.clock.now.saturating_add(micros(PLAN_INTERVAL));
        while searches.len() < self.setup.search_cores as usize
            && let Some(task) = engine.next_task(now)
        {
            let cost = micros(task.cost()).max(1);
            self.tally.now().searched += cost as f64;
            let task = searches.insert(std::thread::spawn(|| task.run())) as u32;
            self.clock.after(cost, Timer::Searched { node, task });
        }
        if let Some(due) =
            engine.next_wake().map(|due| micros(due).max(self.clock.now.saturating_add(SOONEST_WAKE)))
            && wake_at.is_none_or(|set| due < set)
        {
            *wake_at = Some(due);
            self.clock.after(due - self.clock.now, Timer::Wake { node });
        }
    }

    pub(super) fn searched(&mut self, node: u32, task: u32) {
        let Node { cache, searches, .. } = &mut self.nodes[node as usize];
        let answer =
            searches.remove(task as usize).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if let Some(engine) = cache.engine() {
            engine.answer(self.clock.time(), answer);
        }
        self.plan(node);
    }

    pub(super) fn wake(&mut self, node: u32) {
        // A timer that an earlier one replaced is ignored.
        if self.nodes[node as usize].wake_at.take_if(|due| *due <= self.clock.now).is_some() {
            self.note_news(node);
        }
    }
}
