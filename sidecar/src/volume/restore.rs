//! Takes up the copies of an earlier mount, and the open files of a server that died.

use std::sync::Arc;

use foreread_fuse_shim::{Attr, BackingId, Lock};
use foreread_predictor::{FileId, Kind};
use foreread_proto::trace::Record;
use rustix::fs::OFlags;

use super::Volume;
use super::cache::{Body, Database, DiskCopy, Object, Row, overhead};
use super::handles::{Handle, SavedHandle};
use super::state::State;

/// Rows are taken in batches, so that their events never pile up.
const BATCH_ROWS: usize = 4096;

impl State {
    /// The id of the file at `path`, which is added unchecked if it is new.
    fn name_restored(&mut self, path: &[u8]) -> Option<FileId> {
        let mut names = path.split(|&byte| byte == b'/').peekable();
        let mut id = FileId::ROOT;
        while let Some(name) = names.next() {
            let kind = if names.peek().is_some() { Kind::Dir } else { Kind::File };
            id = match self.names.child(id, name) {
                _ if matches!(name, b"" | b"." | b"..") || name.contains(&0) => return None,
                Some(known) => Some(known).filter(|&known| self.names.kind(known) == Some(kind))?,
                None => self.names.add(id, name, kind).ok()?,
            };
        }
        Some(id)
    }
}

impl Volume {
    pub(super) fn restore_cache(self: &Arc<Self>, mut database: Database) -> anyhow::Result<()> {
        // Nothing is evicted until the free space is known, which it is once all copies are counted.
        self.set_budgets(&mut self.planner(), u64::MAX / 2);
        let (mut keys, mut batch) = (Vec::new(), Vec::new());
        let learned = database.load(|row| {
            keys.push(row.key);
            batch.push(row);
            if batch.len() == BATCH_ROWS {
                self.restore_rows(std::mem::take(&mut batch));
            }
        });
        self.restore_rows(batch);
        let mut planner = self.planner();
        for learned in learned {
            planner.engine.restore_learned(&learned);
            planner.record(Record::Learned(learned));
        }
        self.set_budgets(&mut planner, self.store.room());
        drop(planner);

        let (first_own_key, counters) = (self.store.new_key(), self.counters.clone());
        let room_to_learn = overhead(self.config.cache_size) / 2;
        self.spawn("index", move |_| database.write_changes(room_to_learn, counters))?;
        keys.sort_unstable();
        self.spawn("sweep", move |volume| {
            volume.store.sweep(&keys, || first_own_key..=volume.store.new_key())
        })
    }

    fn restore_rows(&self, rows: Vec<Row>) {
        let mut state = self.state();
        let mut restored = Vec::with_capacity(rows.len());
        for Row { key, path, version, reader, pinned, sums } in rows {
            let Some(copy) = DiskCopy::restored(self.store.clone(), key, version.size, &sums) else {
                self.store.index.delete(key);
                continue;
            };
            if let Some(file) = state.name_restored(&path) {
                state.names.set_pinned(file, pinned);
                state
                    .copies
                    .insert(file, Arc::new(Object::new(key, version, true, reader, Body::Disk(copy))));
                restored.push((file, version.size, pinned));
            }
        }
        drop(state);
        let mut planner = self.planner();
        for (file, bytes, pinned) in restored {
            planner.engine.restore_file(file, bytes, pinned);
            planner.record(Record::Restored { file, bytes, pinned });
        }
    }

    /// Whole copies are in the index already.
    pub(super) fn save_partial_copies(&self) {
        let state = self.state();
        let partial = state.copies.iter().filter(|(_, object)| !object.is_small() && !object.is_whole());
        let partial: Vec<_> = partial.map(|(&file, object)| (file, object.clone())).collect();
        drop(state);
        partial.iter().for_each(|(file, object)| self.save_row(*file, object));
    }

    pub(super) fn restore_handles(&self, open: Vec<SavedHandle>) {
        let mut state = self.state();
        for saved in open {
            let SavedHandle { id, ino, flags, version, mode_uid_gid, backing, is_live, lock, .. } = saved;
            let Ok(user) = self.source.users.intern(saved.credentials) else { continue };
            let handle = Handle::new(id, ino, user, OFlags::from_bits_retain(flags));
            let file = handle.file();
            let reading = (!is_live).then(|| {
                let copy = state.copies.get(&file).filter(|copy| copy.version == version).cloned();
                let passing = || {
                    Object::new(
                        self.store.new_key(),
                        version,
                        saved.is_settled,
                        handle.user.fingerprint,
                        Body::Passing,
                    )
                };
                self.transfers.reading(file, copy.unwrap_or_else(|| Arc::new(passing())), None)
            });
            let [mode, uid, gid] = mode_uid_gid;
            let attr = version.shown_in(Attr { mode, uid, gid, nlink: 1, ..Attr::default() });
            state.handles.add_inode(&handle, attr, reading, backing.map(BackingId));
            state.handles.add(Arc::new(handle));
            if let Some(is_exclusive) = lock {
                let _ = state.handles.lock(id, if is_exclusive { Lock::Exclusive } else { Lock::Shared });
            }
        }
        self.sift_locker(&mut state, true);
    }
}
