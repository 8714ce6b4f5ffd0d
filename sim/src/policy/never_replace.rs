//! Keeps the first files that fit, for good. A shuffle then hits the cache's share of the dataset.

use foreread_predictor::{FileId, Placement, Time, disk_cost};

use super::{Cache, on_disk};

pub struct NeverReplace {
    free: u64,
}

impl NeverReplace {
    pub fn new(room: u64) -> NeverReplace {
        NeverReplace { free: room }
    }
}

impl Cache for NeverReplace {
    fn place(&mut self, _: Time, _: FileId, bytes: u64) -> Placement {
        let Some(free) = self.free.checked_sub(disk_cost(bytes)) else { return Placement::default() };
        self.free = free;
        on_disk(Default::default())
    }
}
