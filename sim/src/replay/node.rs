//! A sidecar in motion: it serves opens, and fetches what its cache's plan asks for.

use std::time::Duration;

use fixedbitset::FixedBitSet;
use foreread_predictor::{Action, Driver, Event, FileId, Outcome, Served, Tier, preload};
use foreread_proto::trace::Record;

use super::Replay;
use super::link::{READ_SIZE, Request};
use super::planner::Planner;
use super::ranges::Ranges;
use crate::Policy;
use crate::job::Job;
use crate::nas::TRIPS_FOR_A_FILE;
use crate::policy::Cache;

/// About what one NFS READDIR returns.
const ENTRIES_IN_A_TRIP: usize = 200;
const PRELOAD_OPENS: usize = 2;
const NO_FETCH: u32 = u32::MAX;

/// All in one row, since each look at another table is a miss in the processor's cache.
#[derive(Clone, Copy)]
struct FileState {
    size: u64,
    /// The request that is bringing it in.
    fetch: u32,
    /// One more than the second in which it was last checked against the source, or 0.
    checked: u32,
}

pub struct Node<'a> {
    pub cache: Box<dyn Cache + 'a>,
    files: Vec<FileState>,
    /// Apart and dense, since an eviction cannot be foreseen and preloaded.
    held: FixedBitSet,
    unread_prefetches: FixedBitSet,
    /// The files whose last check vouched for them.
    vouched: FixedBitSet,
    pub ranges: Ranges,
    pub planner: Planner,
    is_started: bool,
}

impl<'a> Node<'a> {
    pub fn new(job: &Job, cache: Box<dyn Cache + 'a>) -> Node<'a> {
        let files: Vec<_> =
            job.sizes.iter().map(|&size| FileState { size, fetch: NO_FETCH, checked: 0 }).collect();
        Node {
            cache,
            held: FixedBitSet::with_capacity(files.len()),
            unread_prefetches: FixedBitSet::with_capacity(files.len()),
            vouched: FixedBitSet::with_capacity(files.len()),
            files,
            ranges: Ranges::default(),
            planner: Planner::default(),
            is_started: false,
        }
    }
}

impl Replay<'_> {
    fn file(&mut self, node: u32, file: FileId) -> &mut FileState {
        &mut self.nodes[node as usize].files[file.index()]
    }

    pub(super) fn size(&self, node: u32, file: FileId) -> u64 {
        self.nodes[node as usize].files[file.index()].size
    }

    pub(super) fn holds(&self, node: u32, file: FileId) -> bool {
        self.nodes[node as usize].held.contains(file.index())
    }

    fn set_held(&mut self, node: u32, file: FileId, is_held: bool, is_unread_prefetch: bool) {
        let node = &mut self.nodes[node as usize];
        node.held.set(file.index(), is_held);
        node.unread_prefetches.set(file.index(), is_unread_prefetch);
    }

    pub(super) fn preload(&self, node: u32, file: FileId) {
        preload(&self.nodes[node as usize].files, file.index());
    }

    pub(super) fn record(&mut self, node: u32, record: impl FnOnce() -> Record) {
        if let Some(tap) = self.tap.as_mut().filter(|_| node == 0) {
            tap(self.clock.time(), &record());
        }
    }

    pub(super) fn tell(&mut self, node: u32, event: &Event) {
        if let Some(driver) = self.nodes[node as usize].cache.driver() {
            driver.engine_mut().observe(self.clock.time(), event);
        }
        self.record(node, || Record::Event(event.clone()));
    }

    pub(super) fn tell_scripted(&mut self, node: u32, event: &Event) {
        self.tell(node, event);
        if let Event::Listing { entries, .. } = event {
            self.tally.now().nas_calls += self.trips_to_list(entries.len());
        }
        if let Event::Removed { id } = *event
            && id.index() < self.job.sizes.len()
            && let Some(engine) = self.nodes[node as usize].cache.driver().map(Driver::engine_mut)
        {
            engine.dropped(id);
            self.set_held(node, id, false, false);
            self.file(node, id).checked = 0;
        }
        self.note_news(node);
    }

    fn trips_to_list(&self, entries: usize) -> u64 {
        if self.is_frozen { 0 } else { 1 + (entries / ENTRIES_IN_A_TRIP) as u64 }
    }

    /// Gives the node what the recorded mount started with. It waits for the first open, by when the files
    /// have their names.
    pub(super) fn warm_up(&mut self, node: u32) {
        if std::mem::replace(&mut self.nodes[node as usize].is_started, true) || self.setup.cold {
            return;
        }
        let (job, now) = (self.job, self.clock.time());
        if let Some(engine) = self.nodes[node as usize].cache.driver().map(Driver::engine_mut) {
            job.warm_start.learned.iter().for_each(|learned| engine.restore_learned(learned));
        }
        for (file, ranges) in job.warm_start.ranges.iter().filter(|(file, _)| file.index() < job.sizes.len())
        {
            self.restore_ranges(node, *file, ranges);
        }
        for &(file, _, pinned) in
            job.warm_start.files.iter().filter(|(file, ..)| file.index() < job.sizes.len())
        {
            if self.holds(node, file) {
                continue;
            }
            let cache = &mut self.nodes[node as usize].cache;
            if let Some(engine) = cache.driver().map(Driver::engine_mut) {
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

    fn note_checked(&mut self, node: u32, file: FileId, action: Option<Action>) {
        self.file(node, file).checked = self.second();
        let is_vouched = matches!(
            action,
            Some(Action::Fetch { vouched: true, .. } | Action::Revalidate { vouched: true, .. })
        );
        self.nodes[node as usize].vouched.set(file.index(), is_vouched);
    }

    /// Baselines never check a file again, which flatters them.
    fn is_stale(&self, node: u32, file: FileId) -> bool {
        let Node { files, vouched, .. } = &self.nodes[node as usize];
        let state = files[file.index()];
        let is_covered = self.setup.ttl_covers_all_files || vouched.contains(file.index());
        let is_old =
            |ttl: Duration| u64::from(self.second() - state.checked) > ttl.as_secs() || ttl.is_zero();
        self.policy == Policy::Foreread
            && !self.is_frozen
            && (state.checked == 0 || !is_covered || self.setup.settings.metadata_ttl.is_some_and(is_old))
    }

    /// Begins the open at `position`. `file_arrived` follows, at once or when the NAS has answered.
    pub(super) fn open(&mut self, node: u32, worker: u32, position: u32) -> Served {
        self.warm_up(node);
        preload(&self.job.opens, position as usize + 8 * PRELOAD_OPENS);
        self.job.opens.get(position as usize + PRELOAD_OPENS).inspect(|soon| self.preload(node, soon.file));
        let open = self.job.opens[position as usize];
        let file = open.file;
        let state = *self.file(node, file);
        self.nodes[node as usize].unread_prefetches.remove(file.index());
        let served = match state.fetch {
            NO_FETCH if self.holds(node, file) => Served::Hit,
            NO_FETCH => Served::Miss,
            _ => Served::Late,
        };
        self.nodes[node as usize].cache.opened(position, file);
        self.tell(node, &Event::Open { file, reader: open.reader, served, waited: Duration::ZERO });
        let request = match served {
            Served::Late => Some(state.fetch),
            Served::Hit => self.is_stale(node, file).then(|| self.request(node, file, None, 1, None)),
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
    pub(super) fn request(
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
            extent: None,
            action,
            is_fetch,
            trips,
            bytes,
            waiting: Vec::new(),
            started: self.clock.now,
            unsent: bytes,
            is_shared: false,
        };
        self.link.submit(&mut self.clock, request)
    }

    fn fetch(&mut self, node: u32, file: FileId, action: Option<Action>) -> u32 {
        let bytes = self.size(node, file);
        let is_record = self.job.record(file).is_some();
        let mut trips = if is_record || self.opens_late() { 0 } else { TRIPS_FOR_A_FILE - 1 };
        if !self.policy.reads_ahead() {
            trips += bytes.saturating_sub(1) / READ_SIZE;
        }
        if self.policy == Policy::None {
            trips += self.job.extra_trips.get(&file).map_or(0, |&count| u64::from(count));
        }
        let request = self.request(node, file, action, trips, Some(bytes));
        self.file(node, file).fetch = request;
        request
    }

    pub(super) fn evict(&mut self, node: u32, files: impl IntoIterator<Item = FileId>) {
        for file in files {
            let was_wasted = self.nodes[node as usize].unread_prefetches.contains(file.index());
            self.nodes[node as usize].ranges.evict(file);
            if file.index() >= self.job.sizes.len() {
                continue;
            }
            self.set_held(node, file, false, false);
            self.tally.now().wasted += u64::from(was_wasted);
        }
    }

    pub(super) fn request_opened(&mut self, id: u32) {
        let Request { node, file, extent, action, is_fetch, bytes, ref waiting, .. } =
            self.link.requests[id as usize];
        if !is_fetch || extent.is_some() {
            return if bytes == 0 {
                self.request_done(id)
            } else {
                self.link.send_chunk(&mut self.clock, id)
            };
        }
        let is_awaited = !waiting.is_empty();
        if self.file(node, file).checked == 0 {
            self.tell(node, &Event::Size { file, bytes });
        }
        let placement = self.nodes[node as usize].cache.place(self.clock.time(), file, bytes);
        self.evict(node, placement.evict);
        let is_held = placement.tier.is_some();
        self.set_held(node, file, is_held, is_held && !is_awaited);
        self.note_checked(node, file, action);
        if placement.tier == Some(Tier::Disk) {
            self.tally.now().ssd_bytes += bytes as f64;
        }
        if is_held || is_awaited {
            self.transfer(id);
        } else {
            self.request_done(id);
        }
    }

    fn count_traffic(&mut self, request: &Request) {
        let (counts, sent) = (self.tally.now(), request.bytes - request.unsent);
        counts.nas_calls += request.trips;
        if request.is_shared {
            counts.shared_bytes += sent as f64;
        } else {
            counts.nas_bytes += sent as f64;
            // With no read-ahead, all reads but the last are among the trips.
            counts.nas_calls +=
                if self.policy.reads_ahead() { sent.div_ceil(READ_SIZE) } else { sent.min(1) };
        }
    }

    pub(super) fn request_done(&mut self, id: u32) {
        let request = self.link.finish(&mut self.clock, id);
        self.count_traffic(&request);
        if let Some(extent) = request.extent {
            return self.range_arrived(id, extent, request);
        }
        let Request { node, file, action, is_fetch, bytes, unsent, waiting, started, is_shared, .. } =
            request;
        let (job, took) = (self.job, Duration::from_micros(self.clock.now - started));
        if is_fetch {
            self.file(node, file).fetch = NO_FETCH;
        }
        if is_fetch && unsent == 0 {
            self.record(node, || Record::Fetched { file, bytes, took, demand: action.is_none() });
            if let Some(shared) = self.shared.as_mut().filter(|_| !is_shared) {
                shared.offer(job, file);
            }
        }
        match action {
            Some(Action::List { dir, .. }) => self.tell(node, &job.script[job.listings[&dir]].event),
            Some(Action::ReadManifest { .. }) => self.tell(node, &job.manifests[&file]),
            _ if !is_fetch => self.note_checked(node, file, action),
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
    pub(super) fn start(&mut self, node: u32, action: Action) -> Result<u32, Outcome> {
        let (job, asked) = (self.job, Some(action));
        match action {
            _ if action.target().0.index() >= job.sizes.len() => Err(Outcome::Refused),
            Action::FetchRange { extent, .. } => self.fetch_range(node, extent, action),
            Action::Fetch { file, .. }
                if self.holds(node, file) || self.file(node, file).fetch != NO_FETCH =>
            {
                Err(Outcome::Skipped)
            }
            Action::Fetch { file, .. } => Ok(self.fetch(node, file, asked)),
            Action::Revalidate { file, .. } => Ok(self.request(node, file, asked, 1, None)),
            Action::List { dir, .. } => match job.listings.get(&dir).map(|&at| &job.script[at].event) {
                Some(Event::Listing { entries, .. }) => {
                    Ok(self.request(node, dir, asked, self.trips_to_list(entries.len()), None))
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
}
