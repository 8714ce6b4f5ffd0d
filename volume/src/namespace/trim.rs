//! Keeps the tables within `--max-files`, by dropping the content of the directories used longest ago.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use foreread_predictor::FileId;

use super::{NAMES_IN_A_SLICE, Namespace, Table};

/// Past this many removed directories, what was left below them is cleared out.
pub const MAX_REMOVED_DIRS: usize = 4096;

impl Namespace {
    /// Drops idle names until the table is a tenth below its limit, and whatever is left below removed
    /// directories. A file that `is_in_use` stays.
    pub fn trim(&self, is_in_use: impl Fn(FileId) -> bool) {
        let limit = self.limit();
        // The kernel may hold a directory as someone's working directory, and cannot look that up again.
        // A reader in the middle of a listing must miss none of it.
        let is_idle = |table: &Table, id: FileId| {
            let dir = table.parent(id).and_then(|dir| table.dir(dir));
            let is_being_listed = dir.is_some_and(|dir| Arc::strong_count(&dir.readers) > 1);
            !is_being_listed && if table.is_dir(id) { !table.is_kernel_known(id) } else { !is_in_use(id) }
        };
        let count = self.read().count();
        let mut excess = if count > limit { count - limit + limit / 10 } else { 0 };
        let idle = if excess > 0 { self.idle_by_age(is_idle) } else { Vec::new() };
        for (dir, ids) in idle {
            for slice in ids.chunks(NAMES_IN_A_SLICE).filter(|_| excess > 0) {
                self.write(|table| {
                    let idle: Vec<FileId> = slice.iter().copied().filter(|&id| is_idle(table, id)).collect();
                    if !idle.is_empty() {
                        table.dirs.remove(&dir);
                    }
                    idle.into_iter().for_each(|id| table.remove(id));
                });
            }
            excess = excess.saturating_sub(ids.len());
        }

        let removed_dirs = self.write(|table| std::mem::take(&mut table.removed_dirs));
        let orphans = self.select(|table, id| table.ancestry(id).last() != Some(FileId::ROOT));
        for slice in orphans.chunks(NAMES_IN_A_SLICE) {
            self.write(|table| slice.iter().for_each(|&id| table.remove(id)));
        }
        self.write(|table| {
            removed_dirs.iter().for_each(|dir| drop(table.dirs.remove(dir)));
            table.free.extend(&removed_dirs);
            // Those in use may be more than the limit.
            table.trim_above = limit.max(table.count() + limit / 20);
        });
    }

    /// Each directory with the idle leaves in it, the one used longest ago first.
    fn idle_by_age(&self, is_idle: impl Fn(&Table, FileId) -> bool) -> Vec<(FileId, Vec<FileId>)> {
        let (mut parents, mut idle) = (HashSet::new(), HashMap::<FileId, Vec<FileId>>::new());
        self.select(|table, id| {
            parents.extend(table.parent(id));
            table
                .parent(id)
                .filter(|_| is_idle(table, id))
                .inspect(|&dir| idle.entry(dir).or_default().push(id));
            false
        });
        idle.values_mut().for_each(|ids| ids.retain(|id| !parents.contains(id)));
        let mut by_age: Vec<_> = idle.into_iter().collect();
        by_age.sort_by_cached_key(|&(dir, _)| (self.read().dir(dir).map(|dir| dir.used), dir));
        by_age
    }
}
