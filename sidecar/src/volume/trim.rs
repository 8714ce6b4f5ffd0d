//! Keeps the tables within `--max-files`, by dropping the content of the directories used longest ago.

use std::collections::{HashMap, HashSet};

use foreread_predictor::FileId;

use super::Volume;
use super::state::State;

/// Past this many removed directories, what was left below them is cleared out.
const MAX_REMOVED_DIRS: usize = 4096;

impl State {
    fn is_in_use(&self, id: FileId) -> bool {
        // The kernel may hold a directory as someone's working directory, and cannot look that up again.
        match self.names.is_dir(id) {
            true => self.names.is_shown(id),
            false => self.copies.contains_key(&id) || self.handles.inode(self.names.ino(id)).is_some(),
        }
    }

    fn clear_orphans(&mut self) {
        let is_orphan = |&id: &FileId| self.names.ancestry(id).last() != Some(FileId::ROOT);
        self.names.ids().filter(is_orphan).collect::<Vec<_>>().into_iter().for_each(|id| self.forget(id));
        self.names.reclaim();
    }

    fn drop_idle_names(&mut self, excess: usize) {
        let parents: HashSet<FileId> = self.names.ids().filter_map(|id| self.names.parent(id)).collect();
        let mut idle: HashMap<FileId, Vec<FileId>> = HashMap::new();
        for id in self.names.ids().filter(|id| !self.is_in_use(*id) && !parents.contains(id)) {
            self.names.parent(id).into_iter().for_each(|dir| idle.entry(dir).or_default().push(id));
        }
        let mut by_age: Vec<_> =
            idle.into_iter().map(|(dir, ids)| (self.names.last_use(dir), dir, ids)).collect();
        by_age.sort_unstable_by_key(|&(used, dir, _)| (used, dir));
        let mut dropped = 0;
        for (_, dir, ids) in by_age {
            if dropped >= excess {
                break;
            }
            // A reader in the middle of a listing must miss none of it.
            if !self.handles.listings.values().any(|&(read, _)| read == dir) {
                dropped += ids.len();
                self.names.drop_listing(dir);
                ids.into_iter().for_each(|id| self.forget(id));
            }
        }
    }
}

impl Volume {
    pub(super) fn trim_if_crowded(&self, state: &mut State) {
        let limit = self.config.max_files as usize;
        let is_crowded = state.names.count() > limit.max(state.trimmed_to + limit / 20);
        if (is_crowded || state.names.removed_dir_count() > MAX_REMOVED_DIRS) && !state.is_trimming {
            state.is_trimming = self.defer(&self.chores, move |volume| {
                let mut state = volume.state();
                if let Some(excess) = state.names.count().checked_sub(limit) {
                    state.drop_idle_names(excess + limit / 10);
                }
                state.clear_orphans();
                (state.is_trimming, state.trimmed_to) = (false, state.names.count());
            });
        }
    }
}
