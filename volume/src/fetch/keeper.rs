//! Gives fetched bytes their place. Before any are kept or shared, the server is asked whether the file is still the
//! same version. A reader has its bytes before all that, so neither that question nor a stuck disk holds it up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foreread_fuse_shim::Pool;
use foreread_predictor::{Extent, Tier};
use parking_lot::{Condvar, Mutex};

use super::rows::Rows;
use crate::events::Events;
use crate::namespace::Namespace;
use crate::source::{Actor, Client, Freshness, Lane, SourceFile, descriptor_share};
use crate::store::{Content, Place, STALL, Slot, Store};
use crate::version::Version;

const MAX_BACKLOG: u64 = 8 << 20;
/// Each holds a descriptor and a thread.
const MAX_ARRIVALS: usize = 128;
const LONGEST_FLUSH: Duration = Duration::from_secs(3);

pub struct Keeper {
    names: Arc<Namespace>,
    client: Arc<Client>,
    store: Arc<Store>,
    rows: Arc<Rows>,
    events: Arc<Events>,
    workers: Pool,
    /// What an arrival counts for at least, which bounds their number.
    min_cost: u64,
    backlog: Mutex<u64>,
    kept: Condvar,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    /// The content's place, on another thread, as a reader waits.
    AfterReply,
    /// The content's place, on this thread.
    AsPlaced,
    /// The plan has found room for this range: on disk, or else in RAM until it is released.
    Planned { on_disk: bool },
}

/// Bytes that have just been fetched, and are staged in their content.
pub struct Arrival {
    pub bytes: Bytes,
    actor: Actor,
    content: Arc<Content>,
    offset: u64,
    pieces: Vec<(u64, Bytes)>,
    destination: Destination,
    /// The descriptor that they came through and when, unless they are known to be of the content's version.
    read_from: Option<(Arc<SourceFile>, Instant)>,
    /// Where other nodes are to find them.
    slot: Option<Slot>,
}

impl Arrival {
    pub fn stage(
        actor: &Actor,
        content: &Arc<Content>,
        offset: u64,
        bytes: Bytes,
        destination: Destination,
    ) -> Arrival {
        let pieces = content.stage(offset, &bytes);
        Arrival {
            bytes,
            actor: actor.clone(),
            content: content.clone(),
            offset,
            pieces,
            destination,
            read_from: None,
            slot: None,
        }
    }

    pub fn unconfirmed(self, source: Arc<SourceFile>, slot: Option<Slot>) -> Arrival {
        Arrival { read_from: Some((source, Instant::now())), slot, ..self }
    }
}

impl Keeper {
    pub fn new(
        names: Arc<Namespace>,
        client: Arc<Client>,
        store: Arc<Store>,
        rows: Arc<Rows>,
        events: Arc<Events>,
    ) -> Keeper {
        let most = MAX_ARRIVALS.min(descriptor_share() / 2);
        let workers = Pool::new("keep", most);
        Keeper {
            names,
            client,
            store,
            rows,
            events,
            workers,
            min_cost: MAX_BACKLOG / most as u64,
            backlog: Mutex::new(0),
            kept: Condvar::new(),
        }
    }

    pub fn keep(self: &Arc<Self>, arrival: Arrival) {
        if arrival.destination != Destination::AfterReply {
            return self.settle(arrival);
        }
        let cost = self.min_cost.max(arrival.bytes.len() as u64);
        if !self.join_backlog(cost) {
            self.let_pass(&arrival);
            return self.store.end_arrival(&arrival.content);
        }
        let keeper = self.clone();
        self.workers.spawn(move || {
            keeper.settle(arrival);
            *keeper.backlog.lock() -= cost;
            keeper.kept.notify_all();
        });
    }

    /// Holds back a reader that is faster than the disk. False if the disk is stuck.
    fn join_backlog(&self, cost: u64) -> bool {
        let mut backlog = self.backlog.lock();
        while *backlog >= MAX_BACKLOG {
            if self.store.directory().is_stuck() || self.kept.wait_for(&mut backlog, STALL).timed_out() {
                return false;
            }
        }
        *backlog += cost;
        true
    }

    /// Waits until what was read so far is stored, unless the disk is stuck or readers keep adding more.
    pub fn flush(&self) {
        let (mut backlog, start) = (self.backlog.lock(), Instant::now());
        while *backlog > 0 && start.elapsed() < LONGEST_FLUSH {
            if self.kept.wait_for(&mut backlog, STALL).timed_out() {
                return;
            }
        }
    }

    /// The source no longer has this version of the file.
    pub fn note_moved_on(&self, content: &Content) {
        self.store.outdate(content);
        self.names.write(|names| names.outdate(content.file));
    }

    fn settle(&self, arrival: Arrival) {
        self.place(&arrival);
        self.store.end_arrival(&arrival.content);
    }

    fn place(&self, arrival: &Arrival) {
        let content = &arrival.content;
        let tier = self.tier_for(arrival);
        // The plan's ranges in RAM are only on their way to a reader, as those of read-ahead are.
        let is_kept = tier == Some(Tier::Disk) || content.place() == Place::Whole(Tier::Memory);
        if (is_kept || arrival.slot.is_some()) && !self.is_confirmed(arrival) {
            self.store.discard(content);
            return arrival.pieces.iter().for_each(|&(offset, _)| content.drop_piece(offset));
        }
        if let Some(slot) = &arrival.slot {
            slot.offer(&arrival.bytes, arrival.actor.lane == Lane::Ahead);
        }
        let Some(tier) = tier else { return self.let_pass(arrival) };
        let is_stored = arrival.pieces.iter().fold(true, |all, piece| all & self.put(content, tier, piece));
        if !is_stored && (content.place() != Place::ByRange || content.disk.is_lost()) {
            self.store.discard(content);
        } else if tier == Tier::Disk && content.disk.is_whole() {
            self.rows.save(content);
        }
    }

    fn tier_for(&self, arrival: &Arrival) -> Option<Tier> {
        let extent =
            Extent { file: arrival.content.file, offset: arrival.offset, len: arrival.bytes.len() as u64 };
        match (arrival.content.await_place(), arrival.destination) {
            (Place::Whole(tier), _) => Some(tier),
            (Place::ByRange, Destination::Planned { on_disk: true }) => Some(Tier::Disk),
            (Place::ByRange, Destination::Planned { on_disk: false }) => Some(Tier::Memory),
            (Place::ByRange, _) => self.events.ask_room(extent).then_some(Tier::Disk),
            (Place::Nowhere | Place::Pending, _) => None,
        }
    }

    fn is_confirmed(&self, Arrival { actor, content, read_from, .. }: &Arrival) -> bool {
        let Some((source, read_at)) = read_from else { return true };
        let ask = || Ok(Version::of(&self.client.stat(&actor.ahead(), source, Freshness::FromServer)?));
        let confirmed = content.confirm(*read_at, ask);
        if confirmed == Ok(false) {
            self.note_moved_on(content);
        }
        confirmed == Ok(true)
    }

    fn put(&self, content: &Arc<Content>, tier: Tier, (offset, bytes): &(u64, Bytes)) -> bool {
        if tier == Tier::Memory {
            return self.store.memory().hold(content, *offset, bytes.clone());
        }
        let is_stored = content.disk.put(*offset, bytes);
        match is_stored {
            true => content.drop_piece(*offset),
            false => self.store.memory().hold_in_passing(content, *offset, bytes.clone()),
        }
        is_stored
    }

    /// Bytes with no place stay in RAM for a while, for the reader that they were fetched ahead of.
    fn let_pass(&self, Arrival { content, pieces, .. }: &Arrival) {
        if content.place() != Place::ByRange {
            self.store.discard(content);
        }
        for (offset, bytes) in pieces {
            self.store.memory().hold_in_passing(content, *offset, bytes.clone());
        }
    }
}
