//! What is done for a dataset whose order is unknown.
//!
//! An epoch reads each file once, so any file that it has not read yet will be. Holding those in place of the
//! ones it has read hits c·(1 + ln(1/c)) of opens with a share c of the dataset, for no extra bytes. The work is
//! paid for by opens, so it stops when the job does.

use std::sync::Arc;

use fixedbitset::FixedBitSet;

use crate::FileId;
use crate::store::{Owner, Store};
use crate::stream::journal::{Epoch, Tick};
use crate::track::Sequence;
use crate::world::World;

/// A file is checked again when this share of its time is up. The sweep comes round twice in the rest.
const CHECK_AT: f64 = 0.75;
pub const SWEEPS_IN_A_TTL: f64 = 8.0;

pub struct Warm {
    list: Arc<Sequence>,
    /// Nothing outside it is touched.
    root: FileId,
    /// The start of the epoch that it serves.
    epoch: Tick,
    owner: Owner,
    claimed: FixedBitSet,
    pub claims: u32,
    cursor: u32,
    /// Files that may be fetched before the next open.
    credit: u32,
    check_cursor: u32,
    check_credit: f64,
    /// The sweep has been through the whole list.
    pub has_swept: bool,
}

impl Warm {
    pub fn new(list: Arc<Sequence>, root: FileId, epoch: Tick, owner: Owner) -> Warm {
        let claimed = FixedBitSet::with_capacity(list.len() as usize);
        Warm {
            list,
            root,
            epoch,
            owner,
            claimed,
            claims: 0,
            cursor: 0,
            credit: 0,
            check_cursor: 0,
            check_credit: 0.0,
            has_swept: false,
        }
    }

    pub fn is_of(&self, list: &Arc<Sequence>, root: FileId, epoch: Tick) -> bool {
        Arc::ptr_eq(&self.list, list) && (self.root, self.epoch) == (root, epoch)
    }

    pub fn earn(&mut self, fetches: u32, checks: f64) {
        self.credit = self.credit.saturating_add(fetches);
        self.check_credit = (self.check_credit + checks).min(self.list.len().into());
    }

    pub fn opened(&mut self, file: FileId, store: &mut Store) {
        if let Some(position) = self.list.position(file).filter(|&p| self.claimed[p as usize]) {
            self.claimed.remove(position as usize);
            self.claims -= 1;
            store.release(file);
        }
    }

    fn claim(&mut self, file: FileId, store: &mut Store) -> bool {
        let is_new = self.list.position(file).is_some_and(|position| !self.claimed.put(position as usize));
        if is_new {
            self.claims += 1;
            store.claim(file, self.owner);
        }
        is_new
    }

    /// Shields what is held already and still unread, up to `capacity` files.
    pub fn keep_unread(&mut self, epoch: &Epoch, capacity: u32, store: &mut Store) {
        for file in store.unclaimed(self.owner).into_iter().filter(|&file| !epoch.has_read(file)) {
            if self.claims < capacity {
                self.claim(file, store);
            }
        }
    }

    /// Files that it has yet to consider.
    pub fn left(&self) -> u32 {
        self.list.len() - self.cursor
    }

    pub fn next_fetch(&mut self, world: &mut World, epoch: &Epoch, capacity: u32) -> Option<FileId> {
        while self.credit > 0 && self.claims < capacity {
            let &file = self.list.files().get(self.cursor as usize)?;
            self.cursor += 1;
            if world.store.holds_whole(file) {
                world.store.adopt(file, self.owner);
            } else if !epoch.has_read(file)
                && world.needs_fetch(file)
                && world.is_within(file, self.root)
                && self.claim(file, &mut world.store)
            {
                self.credit -= 1;
                return Some(file);
            }
        }
        None
    }

    pub fn next_check(&mut self, world: &World, vouches_for: impl Fn(FileId) -> bool) -> Option<FileId> {
        while self.check_credit >= 1.0 {
            self.check_credit -= 1.0;
            self.check_cursor = (self.check_cursor + 1) % self.list.len().max(1);
            self.has_swept |= self.check_cursor == 0;
            let &file = self.list.files().get(self.check_cursor as usize)?;
            if world.needs_check(file, CHECK_AT, vouches_for(file)) {
                return Some(file);
            }
        }
        None
    }

    pub fn release_all(self, store: &mut Store) {
        self.claimed.ones().for_each(|position| store.release(self.list.files()[position]));
    }
}
