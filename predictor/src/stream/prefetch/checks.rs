//! Keeps files that are read in parts checked against the source, as a job may open one again for each record.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;

use crate::world::World;
use crate::{Action, FileId, Time, UserId};

const MAX_FILES: usize = 1 << 16;
/// A check that holds for less would have to be made all the time.
const SHORTEST_TTL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Checks {
    asked_at: HashMap<FileId, Time>,
    due: VecDeque<FileId>,
}

impl Checks {
    /// The file is a dataset's, and is in use.
    pub fn keep_checked(&mut self, file: FileId, now: Time, ttl: Option<Duration>) {
        let ttl = ttl.unwrap_or(Duration::MAX);
        let is_fresh = self.asked_at.get(&file).is_some_and(|&at| now - at < ttl / 2);
        if is_fresh || ttl < SHORTEST_TTL || self.due.len() >= MAX_FILES {
            return;
        }
        if self.asked_at.len() >= MAX_FILES {
            self.asked_at.clear();
        }
        self.asked_at.insert(file, now);
        self.due.push_back(file);
    }

    pub fn next_action(&mut self, world: &World, user: UserId) -> Option<Action> {
        while let Some(file) = self.due.pop_front() {
            if !world.fetches.is_fetching(file) {
                return Some(Action::Revalidate { file, user, vouched: true });
            }
            // The action in flight may not vouch for it, so its next use asks again.
            self.asked_at.remove(&file);
        }
        None
    }
}
