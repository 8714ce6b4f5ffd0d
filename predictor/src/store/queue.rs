//! Held files in a slab, threaded on doubly linked queues, so that each step of the policy takes constant time.

use crate::{FileId, Tier, disk_cost};

pub const NIL: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Entry {
    pub file: FileId,
    pub bytes: u64,
    /// When it was last checked against the source, as a [`super::stamp`]. 0: never.
    pub checked: u32,
    /// That check was made by an action that vouched for it.
    pub vouched: bool,
    pub tier: Tier,
    pub pinned: bool,
    /// Prefetched, and not opened since.
    pub unread: bool,
    pub queued: bool,
    newer: u32,
    older: u32,
}

impl Entry {
    pub fn new(file: FileId, bytes: u64, tier: Tier, checked: u32) -> Entry {
        let (vouched, pinned, unread, queued) = (false, false, false, false);
        Entry { file, bytes, checked, vouched, tier, pinned, unread, queued, newer: NIL, older: NIL }
    }

    pub fn cost(&self) -> u64 {
        match self.tier {
            Tier::Disk => disk_cost(self.bytes),
            Tier::Memory => memory_cost(self.bytes),
        }
    }
}

/// Even an empty file takes some room, which bounds the window's tables.
pub fn memory_cost(bytes: u64) -> u64 {
    bytes.max(256)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Newest,
    Oldest,
}

#[derive(Clone, Copy)]
pub struct Queue {
    newest: u32,
    oldest: u32,
    pub len: u32,
    pub cost: u64,
}

impl Default for Queue {
    fn default() -> Self {
        Queue { newest: NIL, oldest: NIL, len: 0, cost: 0 }
    }
}

impl Queue {
    pub fn push(&mut self, slab: &mut [Entry], slot: u32, end: End) {
        let (newer, older) = if end == End::Newest { (NIL, self.newest) } else { (self.oldest, NIL) };
        self.join(slab, newer, slot);
        self.join(slab, slot, older);
        slab[slot as usize].queued = true;
        self.len += 1;
        self.cost += slab[slot as usize].cost();
    }

    pub fn remove(&mut self, slab: &mut [Entry], slot: u32) {
        let entry = slab[slot as usize];
        self.join(slab, entry.newer, entry.older);
        slab[slot as usize].queued = false;
        self.len -= 1;
        self.cost -= entry.cost();
    }

    fn join(&mut self, slab: &mut [Entry], newer: u32, older: u32) {
        *slab.get_mut(newer as usize).map_or(&mut self.newest, |entry| &mut entry.older) = older;
        *slab.get_mut(older as usize).map_or(&mut self.oldest, |entry| &mut entry.newer) = newer;
    }

    pub fn iter(self, slab: &[Entry], from: End) -> impl Iterator<Item = u32> {
        let some = |slot: u32| Some(slot).filter(|&slot| slot != NIL);
        let first = if from == End::Newest { self.newest } else { self.oldest };
        std::iter::successors(some(first), move |&slot| {
            let entry = &slab[slot as usize];
            some(if from == End::Newest { entry.older } else { entry.newer })
        })
    }
}
