//! Takes up the copies of an earlier mount, and the open files of a server that died.

use std::sync::Arc;

use foreread_fuse_shim::{Attr, BackingId, HandleId, LockOwner};
use foreread_predictor::{FileId, Kind};
use rustix::fs::OFlags;

use crate::handles::{Backing, Key, LockFile, Offer, Opener, SavedHandle};
use crate::namespace::{Table, id_of};
use crate::parts::Parts;
use crate::prefetch::Prefetcher;
use crate::store::{Content, Database};
use crate::version::Version;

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
pub fn restore_cache(parts: &Parts, prefetcher: &Prefetcher, database: &mut Database) -> Vec<u64> {
    let mut keys = Vec::new();
    let learned = database.load(|row| match parts.names.write(|names| add_path(names, &row.path)) {
        Some(file) => {
            keys.push(row.key);
            let content = parts.store.restore(file, &row);
            prefetcher.planner().restore(&content, &row);
        }
        None => parts.store.directory().index().delete(row.key),
    });
    for learned in learned.into_iter().filter(|learned| !parts.start_up.restore(learned)) {
        prefetcher.planner().restore_learned(learned);
    }
    keys
}

/// Returns the keys of the copies that the kernel is reading by itself.
pub fn restore_handles(parts: &Parts) -> Vec<u64> {
    let mut open = parts.handles.saved();
    let keys = open.iter().filter_map(|(_, saved)| saved.backing_id.and(saved.content_key)).collect();
    // A writer would take their content from the inodes that are attached after it.
    open.sort_by_key(|(_, saved)| saved.content_key.is_none());
    for (id, saved) in open {
        restore_handle(parts, id, saved);
    }
    let is_open = |key: Key| parts.handles.get(key.handle()).is_ok();
    for (key, fd) in parts.fd_store.inherit(is_open) {
        let Ok(handle) = parts.handles.get(key.handle()) else { continue };
        let owner = match key {
            Key::RecordLock(_, owner) => LockOwner::Record(owner),
            _ => LockOwner::Flock(handle.id),
        };
        let file = parts.descriptors.track(handle.inode.file, fd, b"");
        parts.locks.inherit(&handle.inode, LockFile { owner, handle: handle.id, pid: 0, file });
    }
    for handle in parts.handles.all_inodes().iter().flat_map(|inode| inode.handles()) {
        parts.descriptors.inherit(&handle);
    }
    parts.sweep.start();
    keys
}

fn restore_handle(parts: &Parts, id: HandleId, saved: SavedHandle) -> Option<()> {
    let SavedHandle {
        ino,
        version: Version { size, mtime, ctime, ino: source_ino },
        mode_uid_gid: [mode, uid, gid],
        ..
    } = saved;
    let attr = Attr { ino: source_ino, size, mtime, ctime, mode, uid, gid, nlink: 1, ..Attr::default() };
    let offer = match parts.handles.inode(ino) {
        Some(inode) => Offer { content: inode.passed_copy(), backing: None },
        None => Offer {
            content: content_of(parts, &saved, &attr),
            backing: saved.backing_id.map(|id| Backing::inherit(&parts.kernel, BackingId(id))),
        },
    };
    let user = parts.client.users().intern(saved.credentials).ok()?;
    let opener = Opener { id, user, flags: OFlags::from_bits_retain(saved.flags), reader: None };
    let handle = parts.handles.attach(ino, opener, attr, offer, true, || true).ok()?;
    handle.inode.note_pages();
    handle.inode.mark_unshown();
    Some(())
}

fn content_of(parts: &Parts, saved: &SavedHandle, attr: &Attr) -> Option<Arc<Content>> {
    let (file, key) = (id_of(saved.ino), saved.content_key?);
    let is_same = |content: &Arc<Content>| content.key == key || saved.backing_id.is_none();
    let is_of_file =
        |content: &Arc<Content>| content.is_of(attr, |stored| parts.metadata.recognises(file, stored, attr));
    match parts.store.get(file).filter(is_same) {
        Some(content) if is_of_file(&content) || saved.backing_id.is_some() => Some(content),
        _ if saved.backing_id.is_none() => None,
        _ => Some(parts.store.detached(key, file, saved.version))
            .inspect(|content| content.disk.adopt_orphan()),
    }
}
