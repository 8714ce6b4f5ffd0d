//! Waits that were counted while their file was still open.
//!
//! A large file may be open for all of a job, so its misses count at once. Its close then tells of them again.

use std::time::Duration;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::FileId;

const MAX_OPEN: usize = 4096;

/// By file, and by the thread that opened it.
#[derive(Default)]
pub struct OpenWaits(HashMap<(FileId, u32), Duration>);

impl OpenWaits {
    /// False if there is no room, and the wait has to be counted at the close.
    pub fn add(&mut self, file: FileId, thread: u32, waited: Duration) -> bool {
        if self.0.len() >= MAX_OPEN && !self.0.contains_key(&(file, thread)) {
            return false;
        }
        let counted = self.0.entry((file, thread)).or_default();
        *counted = counted.saturating_add(waited);
        true
    }

    /// Takes all that a closed handle has waited, and returns the part that has yet to be counted.
    pub fn settle(&mut self, file: FileId, thread: u32, waited: Duration) -> Duration {
        let Entry::Occupied(mut entry) = self.0.entry((file, thread)) else { return waited };
        let counted = *entry.get();
        if counted > waited {
            // The thread has another handle on the file.
            entry.insert(counted - waited);
        } else {
            entry.remove();
        }
        waited.saturating_sub(counted)
    }
}
