//! Evicts the least recently used file, as most caches do.

use foreread_predictor::{FileId, Placement, Time, Victims, disk_cost};
use lru::LruCache;

use super::{Cache, on_disk};

pub struct Lru {
    room: u64,
    used: u64,
    costs: LruCache<FileId, u64>,
}

impl Lru {
    pub fn new(room: u64) -> Lru {
        Lru { room, used: 0, costs: LruCache::unbounded() }
    }
}

impl Cache for Lru {
    fn opened(&mut self, _: u32, file: FileId) {
        self.costs.promote(&file);
    }

    fn place(&mut self, _: Time, file: FileId, bytes: u64) -> Placement {
        let cost = disk_cost(bytes);
        if cost > self.room {
            return Placement::default();
        }
        let mut evict = Victims::new();
        while self.used + cost > self.room
            && let Some((oldest, freed)) = self.costs.pop_lru()
        {
            self.used -= freed;
            evict.push(oldest);
        }
        self.used += cost;
        self.costs.put(file, cost);
        on_disk(evict)
    }
}
