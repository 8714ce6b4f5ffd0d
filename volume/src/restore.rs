//! Takes up the copies of an earlier mount, and the open files of a server that died.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foreread_fuse_shim::{Attr, BackingId, HandleId, LockOwner};
use foreread_predictor::{FileId, Kind};
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::cache::{Database, DiskCopy, Object, Place, Row};
use super::fetch::Fetcher;
use super::handles::{Backing, Handle, LockFile, Opened, SavedHandle, Use};
use super::namespace::{Table, id_of};
use super::prefetch::Prefetcher;

/// The id of the file at `path`, which is added unchecked if it is new.
fn add_path(names: &mut Table, path: &[u8]) -> Option<FileId> {
    let mut parts = path.split(|&byte| byte == b'/').peekable();
    let mut id = FileId::ROOT;
    while let Some(name) = parts.next() {
        let kind = if parts.peek().is_some() { Kind::Dir } else { Kind::File };
        id = match names.child(id, name) {
            _ if matches!(name, b"" | b"." | b"..") || name.contains(&0) => return None,
            Some(known) => Some(known).filter(|&known| names.kind(known) == Some(kind))?,
            None => names.add(id, name, kind).ok()?,
        };
    }
    Some(id)
}

/// Returns the keys of the copies that the index lists.
pub fn restore_cache(fetch: Fetcher, prefetcher: &Prefetcher, database: &mut Database) -> Vec<u64> {
    let (store, mut keys) = (&fetch.cache.store, Vec::new());
    let learned = database.load(|Row { key, path, version, reader, pinned, sums }| {
        keys.push(key);
        let Some(copy) = DiskCopy::restored(store.clone(), key, version.size, &sums) else {
            return store.index.delete(key);
        };
        let Some(file) = fetch.write(|names| add_path(names, &path)) else { return };
        let object = Object::new(key, version, true, reader);
        object.set_place(Place::Disk(copy));
        fetch.cache.restore(file, object, pinned);
        prefetcher.planner().restore_file(file, version.size, pinned);
    });
    learned.into_iter().for_each(|learned| prefetcher.planner().restore_learned(learned));
    keys
}

pub fn restore_handles(fetch: Fetcher, mut open: Vec<(HandleId, SavedHandle)>) {
    // A writer would make every handle that is attached after it uncached.
    open.sort_by_key(|(_, saved)| saved.is_settled.is_none() && saved.backing.is_none());
    for (id, saved) in open {
        restore_handle(fetch, id, saved);
    }
    let (handles, descriptors) = (&fetch.handles, &fetch.handles.descriptors);
    for key @ [holder, purpose, owner] in descriptors.store.keys() {
        let restored = match Use::from_key(purpose) {
            Use::Readers => handles.inode(holder).map(|inode| inode.origin.stash(None)),
            Use::Writer => handles.get(holder).ok().map(|(handle, _)| handle.is_stashed.store(true, Relaxed)),
            lock => handles.get(holder).ok().zip(descriptors.store.get(key)).map(|((_, inode), fd)| {
                let owner =
                    if let Use::Flock = lock { LockOwner::Flock(holder) } else { LockOwner::Record(owner) };
                let file = descriptors.track(inode.origin.file, fd, Vec::new());
                handles
                    .locks
                    .register(inode.origin.source_ino, LockFile { owner, handle: holder, pid: 0, file });
            }),
        };
        restored.unwrap_or_else(|| descriptors.store.remove(key));
    }
}

fn restore_handle(fetch: Fetcher, id: HandleId, saved: SavedHandle) -> Option<()> {
    let SavedHandle { ino, version, mode_uid_gid: [mode, uid, gid], is_settled, .. } = saved;
    let (store, user) = (&fetch.cache.store, fetch.client.users.intern(saved.credentials).ok()?);
    let attr = version.shown_in(Attr { mode, uid, gid, nlink: 1, ..Attr::default() });
    // That gives a frozen file's copy the version under which it was opened.
    let _ = fetch.renew_frozen(id_of(ino));
    let first_object = || {
        let is_same =
            |copy: &Arc<Object>| saved.backing.map_or(copy.version() == version, |(_, key)| copy.key == key);
        let object =
            fetch.cache.get(id_of(ino)).filter(is_same).unwrap_or_else(|| {
                let key = saved.backing.map_or_else(|| store.new_key(), |(_, key)| key);
                let object = Object::new(key, version, is_settled == Some(true), user.fingerprint);
                object.set_place(saved.backing.map_or(Place::Nowhere, |_| {
                    Place::Disk(DiskCopy::orphan(store.clone(), key, version.size))
                }));
                Arc::new(object)
            });
        // Nothing says which bytes its readers were given.
        object.evidence().is_complete = false;
        object
    };
    let (object, backing) = match fetch.handles.inode(ino) {
        Some(inode) => (inode.reading().map(|reading| reading.object.clone()), None),
        None => {
            let object = (is_settled.is_some() || saved.backing.is_some()).then(first_object);
            let backing =
                |((id, _), object)| Backing { id: BackingId(id), object, mirrored: Mutex::new(version) };
            (object.clone(), saved.backing.zip(object).map(backing))
        }
    };
    let handle = Arc::new(Handle::new(id, user, OFlags::from_bits_retain(saved.flags)));
    let inode = fetch
        .handles
        .attach(ino, &handle, &mut Opened { attr, object, backing, is_last_try: true }, || true)
        .ok()?;
    is_settled.is_none().then(|| _ = fetch.handles.uncache(&inode, false))
}
