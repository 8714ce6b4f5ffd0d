//! All streams: which one an open belongs to, whose turn it is, and when one is given up.

use std::cmp::Reverse;
use std::time::Duration;

use crate::catalog::ManifestFile;
use crate::store::{NOBODY, Owner};
use crate::stream::{Affinity, Open, Stream};
use crate::world::World;
use crate::{Action, Arrival, Bottleneck, Extent, FileId, Forecast, Reader, StreamUsage, Task, Time, UserId};

const MAX_STREAMS: usize = 64;
/// A training and a validation loader on each rank of a large node, with room for those that have ended.
const MAX_FEEDS_OF_A_USER: usize = 64;
/// A stream is busy for this long after an open, and then has this many times an idle one's share of RAM.
const BUSY_FOR: Duration = Duration::from_secs(2);
const BUSY_WEIGHT: u64 = 4;
/// A stream with no open or close for this long stops planning.
const PARK_AFTER: Duration = Duration::from_secs(30);
/// Validation and checkpoints take minutes, so a parked stream keeps its share of the disk for this long...
const DISOWN_AFTER: Duration = Duration::from_secs(600);
/// ...and its tables for this long.
const FORGET_AFTER: Duration = Duration::from_secs(3600);
/// Past this many opens, files that could be manifests are a dataset themselves.
const MANIFEST_OPENS: u64 = 8;

/// The oldest first.
#[derive(Default)]
pub struct Streams {
    pub all: Vec<Stream>,
    last_id: u64,
    /// The records of streams that are gone.
    former_records: StreamUsage,
}

impl Streams {
    pub fn by_id(&mut self, id: u64) -> Option<&mut Stream> {
        self.all.iter_mut().find(|stream| stream.id == id)
    }

    pub fn of_user(&mut self, user: UserId) -> impl Iterator<Item = &mut Stream> {
        self.all.iter_mut().filter(move |stream| stream.user == user)
    }

    /// Why a reader of the stream with this account has just waited, if it has.
    pub fn cause_of(&self, world: &World, owner: Owner, waited: Duration) -> Option<Bottleneck> {
        if waited.is_zero() {
            return None;
        }
        self.all.iter().find(|stream| stream.owner == owner)?.status(world).bottleneck()
    }

    /// Whether a job could have gained from this file as its manifest. One caption among many is none.
    pub fn might_need(&self, world: &World, known: &ManifestFile) -> bool {
        let jobs = || {
            self.all.iter().filter(|stream| stream.user == known.user && stream.samples() > MANIFEST_OPENS)
        };
        let is_sample = |stream: &Stream| {
            stream.is_alike(world, known.file) && world.is_within(known.file, stream.root())
        };
        jobs().any(|stream| stream.status(world).needs_an_order()) && !jobs().any(is_sample)
    }

    /// Where the lists of two streams hold the file, a thread stays with the stream that it has been reading.
    fn surest(&self, world: &World, user: UserId, file: FileId, thread: u32) -> Option<(Affinity, usize)> {
        let own = self.all.iter().enumerate().filter(|(_, stream)| stream.user == user);
        let claims = own.filter_map(|(i, stream)| Some((stream.recogniser.affinity(world, file)?, i)));
        claims.max_by_key(|&(affinity, i)| {
            (
                self.all.len() > 1 && affinity > Affinity::Nearby && self.all[i].knows(thread),
                affinity,
                Reverse(i),
            )
        })
    }

    /// The stream that `file` belongs to, which is a new one if need be.
    pub fn for_file(&mut self, world: &mut World, user: UserId, file: FileId) -> &mut Stream {
        let i = self.surest(world, user, file, 0).map_or_else(|| self.start(world, user, file), |(_, i)| i);
        &mut self.all[i]
    }

    /// An order stays with the stream of its first file.
    pub fn forecast(&mut self, world: &mut World, user: UserId, forecast: &Forecast) {
        let (id, now) = (forecast.id, world.now);
        if let Some(stream) = self.of_user(user).find(|stream| stream.recogniser.scouted.has(id)) {
            return stream.tell(world, |known, world| known.forecast(world, forecast, now));
        }
        let since = world.scouts.remove(user, id).unwrap_or(now);
        let Some(first) = forecast.files().find(|&file| world.tree.parent(file).is_some()) else {
            let trouble = forecast.end.and_then(|end| end.trouble());
            if forecast.end.is_none() || trouble.is_some() {
                world.scouts.add(user, id, if trouble.is_some() { now } else { since }, trouble);
            }
            return;
        };
        let feeds: Vec<_> =
            self.of_user(user).flat_map(|stream| stream.recogniser.scouted.activity()).collect();
        if let Some(&(idlest, _)) = feeds.iter().min_by_key(|(_, last_active)| last_active)
            && feeds.len() >= MAX_FEEDS_OF_A_USER
        {
            self.of_user(user).for_each(|stream| stream.recogniser.scouted.remove(idlest, &mut world.store));
        }
        let keeper = self.for_file(world, user, first);
        keeper.recogniser.widen(world, forecast.files());
        let keeper = keeper.id;
        if let Some(i) = self.all.iter().position(|stream| stream.id == keeper) {
            self.merge_into(world, i, first);
        }
        if let Some(stream) = self.by_id(keeper) {
            stream.tell(world, |known, world| known.forecast(world, forecast, since));
        }
    }

    pub fn arrival(&self, world: &World, user: UserId, id: u64) -> Arrival {
        let mut own = self.all.iter().filter(|stream| stream.user == user);
        own.find_map(|stream| stream.recogniser.scouted.arrival(id, &world.store)).unwrap_or(Arrival::Arrived)
    }

    /// A miss goes to the stream whose order names ranges in its file, or else to the one that opened it.
    pub fn missed(&mut self, world: &mut World, extent: Extent, reader: Reader, waited: Duration) {
        let file = extent.file;
        if world.tree.parent(file).is_none() {
            return;
        }
        let own = || self.all.iter().enumerate().filter(|(_, stream)| stream.user == reader.user);
        let by_order = own().find(|(_, stream)| stream.recogniser.scouted.expects_ranges_of(file, world.now));
        let known = by_order.or_else(|| own().find(|(_, stream)| stream.owner == world.store.owner(file)));
        let stream = match known.map(|(i, _)| i) {
            Some(i) => &mut self.all[i],
            None => self.for_file(world, reader.user, file),
        };
        stream.missed(world, extent, reader.thread, waited);
    }

    pub fn records(&self) -> StreamUsage {
        let mut all = self.former_records.clone();
        self.all.iter().for_each(|stream| all.add_up(&stream.recogniser.scouted.records.usage()));
        all
    }

    pub fn by_owner(&mut self, owner: Owner) -> Option<&mut Stream> {
        self.all.iter_mut().find(|stream| stream.owner == owner)
    }

    /// Gives the open to its stream, and returns that stream's account.
    pub fn open(&mut self, world: &mut World, user: UserId, open: &Open) -> Owner {
        for stream in self.of_user(user) {
            if stream.open_for_ranges(world, open.file) {
                return stream.owner;
            }
        }
        let surest = self.surest(world, user, open.file, open.thread);
        for stream in self.of_user(user).filter(|stream| !stream.parked) {
            if stream.open_again(world, open, surest.map(|(affinity, _)| affinity)) {
                return stream.owner;
            }
        }
        let spans = |stream: &Stream| stream.user == user && stream.may_span(world, open);
        let i = match surest.map(|(_, i)| i).or_else(|| self.all.iter().rposition(spans)) {
            Some(i) => i,
            None => self.start(world, user, open.file),
        };
        let stream = &mut self.all[i];
        let (owner, root) = (stream.owner, stream.root());
        stream.open(world, open);
        if stream.samples() <= MANIFEST_OPENS {
            world.catalog.saw_rare_file(world.now, &world.tree, open.file, user);
        } else {
            // The job's samples are of this stream's type, so a file of another type may list them.
            for file in world.catalog.take_undecided(user) {
                if !stream.is_alike(world, file) {
                    world.catalog.saw_manifest(world.now, file, user);
                }
            }
        }
        if stream.root() != root {
            self.merge_into(world, i, open.file);
        }
        owner
    }

    /// Workers that began in different directories of one dataset each began a stream.
    fn merge_into(&mut self, world: &mut World, mut keeper: usize, file: FileId) {
        let (id, user, root) = (self.all[keeper].id, self.all[keeper].user, self.all[keeper].root());
        let is_part = |stream: &Stream, world: &World| {
            (stream.id != id && stream.user == user && stream.is_young() && !stream.parked)
                && stream.is_alike(world, file)
                && world.is_within(stream.root(), root)
        };
        while let Some(i) = self.all.iter().position(|stream| is_part(stream, world)) {
            let part = self.remove(world, i);
            keeper -= usize::from(i < keeper);
            if self.all[keeper].is_young() {
                self.all[keeper].recogniser.absorb(&part.recogniser);
            }
        }
    }

    fn start(&mut self, world: &mut World, user: UserId, file: FileId) -> usize {
        if self.all.len() >= MAX_STREAMS {
            let value = |stream: &Stream| (!stream.is_young(), stream.last_active);
            let least = (0..self.all.len()).min_by_key(|&i| value(&self.all[i])).unwrap_or(0);
            self.remove(world, least);
        }
        let owner = (1..=Owner::MAX).find(|&owner| self.all.iter().all(|stream| stream.owner != owner));
        self.last_id += 1;
        self.all.push(Stream::new(self.last_id, owner.unwrap_or(NOBODY), user, file, world));
        self.all.len() - 1
    }

    fn remove(&mut self, world: &mut World, i: usize) -> Stream {
        let mut stream = self.all.remove(i);
        stream.park(&mut world.store);
        world.store.disown(stream.owner);
        self.former_records.add_up(&stream.recogniser.scouted.records.usage());
        stream
    }

    /// Parks idle streams, and shares out the room among the others.
    pub fn review(&mut self, world: &mut World) {
        let now = world.now;
        let is_due = |stream: &Stream| !stream.parked && now >= stream.last_active + PARK_AFTER;
        if !self.all.iter().any(|stream| stream.needs_review(world) || is_due(stream)) {
            return;
        }
        let idle = |stream: &Stream| now.saturating_sub(stream.last_active);
        while let Some(i) = self.all.iter().position(|stream| stream.parked && idle(stream) >= FORGET_AFTER) {
            self.remove(world, i);
        }
        self.all
            .iter_mut()
            .filter(|s| !s.parked && idle(s) >= PARK_AFTER)
            .for_each(|stream| stream.park(&mut world.store));
        let would_fit = |stream: &Stream| {
            let room = world.store.disk_share(stream.owner)..=world.settings.disk_bytes;
            !stream.parked && stream.dataset_cost(world).is_some_and(|cost| room.contains(&cost))
        };
        let is_crowded = self.all.iter().any(|stream| stream.parked) && self.all.iter().any(would_fit);
        for stream in self.all.iter().filter(|stream| stream.parked) {
            if is_crowded || stream.is_young() || idle(stream) >= DISOWN_AFTER {
                world.store.disown(stream.owner);
            }
        }
        // Training and validation take turns, and the one that waits needs only its first few files.
        let weight = |stream: &Stream| if idle(stream) < BUSY_FOR { BUSY_WEIGHT } else { 1 };
        let planning = self.all.iter().filter(|stream| stream.recogniser.follows_order() && !stream.parked);
        let total: u64 = planning.map(weight).sum();
        for stream in &mut self.all {
            if !stream.needs_review(world) {
                continue;
            }
            let total = total + if stream.recogniser.follows_order() { 0 } else { weight(stream) };
            stream.review(world, world.settings.memory_bytes / total * weight(stream));
        }
    }

    /// Asks the stream with the least in flight first, so that each gets an equal part of the fetches.
    pub fn next_action(&mut self, world: &mut World) -> Option<(Action, u64)> {
        let mut asked = 0u64;
        loop {
            let waiting = self.all.iter_mut().enumerate().filter(|(i, s)| asked & 1 << i == 0 && !s.parked);
            let (i, stream) = waiting.min_by_key(|(_, stream)| stream.in_flight())?;
            asked |= 1 << i;
            if let Some(action) = stream.next_action(world) {
                return Some((action, stream.id));
            }
        }
    }

    pub fn next_task(&mut self, world: &World) -> Option<Task> {
        loop {
            let costs =
                self.all.iter_mut().filter_map(|stream| Some((stream.next_task_price(world)?, stream)));
            if let Some(task) = costs.min_by_key(|(cost, _)| *cost)?.1.next_task(world) {
                return Some(task);
            }
        }
    }

    pub fn next_wake(&self, world: &World) -> Option<Time> {
        let active = self.all.iter().filter(|stream| !stream.parked);
        let times =
            active.flat_map(|stream| [Some(stream.last_active + PARK_AFTER), world.fetches.paused_until()]);
        times.flatten().filter(|&at| at > world.now).min()
    }
}
