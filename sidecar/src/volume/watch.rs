//! Hears at once of changes to a source on a local disk. It only shortens the wait: the TTL is the guarantee.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use foreread_fuse_shim::Errno;
use foreread_predictor::FileId;
use lru::LruCache;
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};

use super::source::{Actor, path_to};
use super::state::State;
use super::{Volume, bounded};

/// The kernel's limit for a user is as low as 8,192, and other programs need their part of it.
const MAX_WATCHES: usize = 4096;
const NAME_CHANGES: ReadFlags =
    ReadFlags::CREATE.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM).union(ReadFlags::MOVED_TO);

pub struct Watcher {
    inotify: OwnedFd,
    watches: Mutex<Watches>,
}

struct Watches {
    by_dir: LruCache<FileId, i32>,
    dirs: std::collections::HashMap<i32, FileId>,
}

impl Watcher {
    pub fn new() -> Option<Watcher> {
        let watches = Watches { by_dir: bounded(MAX_WATCHES), dirs: Default::default() };
        Some(Watcher { inotify: inotify::init(CreateFlags::CLOEXEC).ok()?, watches: Mutex::new(watches) })
    }
}

impl State {
    fn note_change_elsewhere(&mut self, dir: FileId, name: Option<&[u8]>, events: ReadFlags) {
        if name.is_none() || events.intersects(NAME_CHANGES) {
            self.doubt(dir);
        }
        let Some(name) = name else { return };
        if events.intersects(NAME_CHANGES) {
            self.names.doubt_names(dir, Some(name));
        }
        if let Some(id) = self.names.child(dir, name) {
            self.doubt(id);
            if events.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) || !self.names.is_dir(id) {
                self.expire_name(id);
            }
        }
    }
}

impl Volume {
    /// Call it before the source is asked about a directory's content.
    pub(super) fn watch(&self, actor: &Actor, dir: FileId) {
        let Some(watcher) = self.watcher.as_ref().filter(|w| w.watches.lock().by_dir.get(&dir).is_none())
        else {
            return;
        };
        let events =
            WatchFlags::from_bits_retain(NAME_CHANGES.bits()) | WatchFlags::MODIFY | WatchFlags::ATTRIB;
        let _ = self.on_path(actor, dir, None, |path| {
            let (located, mut watches) = (self.source.tree.locate(path)?, watcher.watches.lock());
            let watch =
                inotify::add_watch(&watcher.inotify, path_to(&located), events | WatchFlags::ONLYDIR)?;
            if let Some((_, oldest)) = watches.by_dir.push(dir, watch).filter(|&(_, old)| old != watch) {
                watches.dirs.remove(&oldest);
                let _ = inotify::remove_watch(&watcher.inotify, oldest);
            }
            watches.dirs.insert(watch, dir);
            Ok(())
        });
    }

    pub(super) fn watch_source(&self) {
        let Some(watcher) = &self.watcher else { return };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = Reader::new(&watcher.inotify, &mut buffer);
        loop {
            let event = match events.next() {
                Ok(event) => event,
                Err(Errno::INTR) => continue,
                Err(_) => return,
            };
            let mut watches = watcher.watches.lock();
            let Some(&dir) = watches.dirs.get(&event.wd()) else { continue };
            if event.events().contains(ReadFlags::IGNORED) {
                watches.dirs.remove(&event.wd());
                watches.by_dir.pop(&dir);
            }
            drop(watches);
            let name = event.file_name().map(|name| name.to_bytes());
            self.state().note_change_elsewhere(dir, name, event.events());
        }
    }
}
