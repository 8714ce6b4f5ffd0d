//! A stream: one user's reading of one dataset.
//!
//! Its recogniser works out from the opens which list is read, and in what order. Its prefetcher turns what is
//! known into fetches. The recogniser knows nothing of the prefetcher.

mod journal;
mod prefetch;
mod recognise;
mod status;

use std::time::Duration;

use self::prefetch::Prefetcher;
pub use self::recognise::Affinity;
use self::recognise::Recogniser;
use self::status::Status;
use crate::catalog::keep_latest;
use crate::store::{Owner, Store};
use crate::world::World;
use crate::{Action, Extent, FileId, Outcome, Served, Task, Time, UserId};

#[derive(Clone, Copy)]
pub struct Open {
    pub file: FileId,
    pub thread: u32,
    pub served: Served,
    pub waited: Duration,
}

pub struct Stream {
    pub id: u64,
    pub owner: Owner,
    pub user: UserId,
    pub last_active: Time,
    /// It is idle, and claims nothing.
    pub parked: bool,
    pub recogniser: Recogniser,
    prefetcher: Prefetcher,
    began: Time,
}

impl Stream {
    pub fn new(id: u64, owner: Owner, user: UserId, file: FileId, world: &mut World) -> Stream {
        world.store.open_account(owner);
        Stream {
            id,
            owner,
            user,
            last_active: world.now,
            parked: false,
            recogniser: Recogniser::new(world, user, file),
            prefetcher: Prefetcher::new(owner, user),
            began: world.now,
        }
    }

    pub fn root(&self) -> FileId {
        self.recogniser.dataset.root
    }

    pub fn samples(&self) -> u64 {
        self.recogniser.journal.tick()
    }

    pub fn in_flight(&self) -> u32 {
        self.prefetcher.in_flight
    }

    pub fn is_young(&self) -> bool {
        self.recogniser.is_young()
    }

    pub fn knows(&self, thread: u32) -> bool {
        self.recogniser.journal.knows(thread)
    }

    pub fn is_alike(&self, world: &World, file: FileId) -> bool {
        self.recogniser.dataset.is_alike(&world.tree, file)
    }

    /// Whether a file from outside the root is one of the dataset's all the same.
    pub fn may_span(&self, world: &World, open: &Open) -> bool {
        (self.is_young() && !self.parked && self.knows(open.thread))
            && self.is_alike(world, open.file)
            && self.recogniser.dataset.is_within_reach(world, open.file)
    }

    /// The room that the whole dataset would take on disk.
    pub fn dataset_cost(&self, world: &World) -> Option<u64> {
        self.prefetcher.dataset_cost(world, &self.recogniser)
    }

    pub fn status<'a>(&'a self, world: &'a World) -> Status<'a> {
        Status::new(self, world)
    }

    pub fn wake(&mut self, now: Time) {
        (self.last_active, self.parked) = (now, false);
    }

    /// Gives the recogniser news of the job, which is thereby active.
    pub fn tell(&mut self, world: &mut World, news: impl FnOnce(&mut Recogniser, &mut World)) {
        self.wake(world.now);
        news(&mut self.recogniser, world);
        self.log_epochs(world);
    }

    /// Takes the open if it is a sample's second, or that of its companion.
    pub fn open_again(&mut self, world: &mut World, open: &Open, affinity: Option<Affinity>) -> bool {
        let (is_expected, is_listed) =
            (affinity == Some(Affinity::Expected), affinity >= Some(Affinity::Listed));
        let (journal, companions) = (&mut self.recogniser.journal, &mut self.prefetcher.companions);
        // In a scan of `a_left.png`, `a_right.png`, `b_left.png`, every file is a sample.
        let mut is_companion =
            |sample| !is_expected && companions.recognise(&world.tree, sample, open.file, is_listed);
        if !journal.in_hand(open.thread).any(|sample| sample == open.file || is_companion(sample)) {
            return false;
        }
        companions.opened(open.file, &mut world.store);
        journal.add_stall(open.waited);
        self.last_active = world.now;
        true
    }

    pub fn open(&mut self, world: &mut World, open: &Open) {
        self.wake(world.now);
        let foreseen = self.recogniser.open(world, open);
        self.prefetcher.opened(world, &self.recogniser, open, foreseen);
        self.log_epochs(world);
    }

    /// Takes the open if an order names ranges in its file, which is then no sample itself.
    pub fn open_for_ranges(&mut self, world: &World, file: FileId) -> bool {
        let scouted = &self.recogniser.scouted;
        let is_ranged = scouted.expects_ranges_of(file, world.now) && !scouted.expects(file);
        if is_ranged {
            self.wake(world.now);
            self.recogniser.scouted.opened_for_ranges(file, world.now);
            self.prefetcher.keep_checked(world, file);
        }
        is_ranged
    }

    /// Follows each open that the stream has taken.
    pub fn opened(&mut self, world: &World, file: FileId) {
        self.prefetcher.large_files.opened(world, file);
        self.vouch_if_shard(world, file);
    }

    /// A shard is kept checked, so that its readers' opens need not ask the source.
    fn vouch_if_shard(&mut self, world: &World, file: FileId) {
        if self.prefetcher.large_files.is_shard(file) {
            self.prefetcher.keep_checked(world, file);
        }
    }

    pub fn close(&mut self, world: &World, file: FileId, waited: Duration, bytes_read: Option<u64>) {
        self.last_active = world.now;
        self.prefetcher.large_files.closed(world, file, bytes_read);
        let is_ranged = self.recogniser.scouted.expects_ranges_of(file, world.now);
        self.recogniser.scouted.records.closed(is_ranged, waited);
        if !is_ranged {
            self.recogniser.close(file, waited);
        }
    }

    pub fn missed(&mut self, world: &mut World, extent: Extent, thread: u32, waited: Duration) {
        self.wake(world.now);
        world.store.assign(extent.file, self.owner);
        let scouted = &mut self.recogniser.scouted;
        if scouted.is_sender(thread) {
            return;
        }
        // The job reads its first records before a scout has named any.
        scouted.records.missed(extent, waited);
        if scouted.expects_ranges_of(extent.file, world.now) && scouted.missed(world, extent) {
            self.log_epochs(world);
        } else {
            self.prefetcher.large_files.missed(world, self.owner, extent, thread, waited);
            self.vouch_if_shard(world, extent.file);
        }
    }

    fn log_epochs(&mut self, world: &mut World) {
        for ended in self.recogniser.take_ended() {
            if let Some(sentence) = self.status(world).describe_ended(&ended) {
                keep_latest(&mut world.finished_epochs, (sentence, ended.report));
            }
        }
    }

    pub fn needs_review(&self, world: &World) -> bool {
        !self.parked
            && (self.recogniser.dataset.is_ready(world, self.user)
                || self.prefetcher.is_outdated(world.now, &self.recogniser))
    }

    /// Sizes the plan. `window` is the stream's share of RAM.
    pub fn review(&mut self, world: &mut World, window: u64) {
        self.recogniser.review(world);
        self.prefetcher.review(world, &mut self.recogniser, window);
        self.log_epochs(world);
    }

    pub fn next_action(&mut self, world: &mut World) -> Option<Action> {
        self.prefetcher.next_action(world, &mut self.recogniser)
    }

    pub fn finished(&mut self, world: &mut World, action: Action, outcome: Outcome) {
        if let Action::List { dir, .. } = action {
            self.recogniser.dataset.listed(dir);
        }
        self.prefetcher.finished(world, &self.recogniser, action, outcome);
    }

    /// Of the streams with a task, the one with the lowest price goes first.
    pub fn next_task_price(&mut self, world: &World) -> Option<Duration> {
        if self.parked {
            return None;
        }
        self.recogniser.refresh_search(world);
        self.recogniser.search.next_price(self.prefetcher.search_limit(world, &self.recogniser))
    }

    pub fn next_task(&mut self, world: &World) -> Option<Task> {
        let limit = self.prefetcher.search_limit(world, &self.recogniser);
        let (search, slice) = self.recogniser.search.next_slice(limit)?;
        Some(Task { stream: self.id, search, slice })
    }

    pub fn park(&mut self, store: &mut Store) {
        self.parked = true;
        self.recogniser.search.cancel();
        self.prefetcher.release_all(&mut self.recogniser, store);
    }
}
