//! Hears of changes that come from outside: a new mount at the source's path, and writes to a source on a local
//! disk. The latter only shortens the wait, as the TTL is the guarantee.

use std::collections::HashMap;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use foreread_fuse_shim::Errno;
use foreread_predictor::FileId;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};

use crate::locator::Locator;
use crate::lru::{LruCache, bounded};
use crate::namespace::{Namespace, Table};
use crate::source::{Actor, Posix};

/// The kernel's limit for a user is as low as 8,192, and other programs need their part of it.
const MAX_WATCHES: usize = 4096;
const NAME_CHANGES: ReadFlags =
    ReadFlags::CREATE.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM).union(ReadFlags::MOVED_TO);

pub struct Watcher {
    names: Arc<Namespace>,
    locator: Arc<Locator>,
    source: Arc<Posix>,
    inotify: Option<OwnedFd>,
    watches: Mutex<Watches>,
}

struct Watches {
    by_dir: LruCache<FileId, i32>,
    dirs: HashMap<i32, FileId>,
}

fn note_change(names: &mut Table, dir: FileId, name: Option<&[u8]>, events: ReadFlags) {
    if name.is_none() || events.intersects(NAME_CHANGES) {
        names.invalidate(dir);
        names.invalidate_listing(dir);
    }
    if let Some(id) = name.and_then(|name| names.child(dir, name)) {
        names.invalidate(id);
        if events.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) || !names.is_dir(id) {
            names.expire_name(id);
        }
    }
}

impl Watcher {
    pub fn new(names: Arc<Namespace>, locator: Arc<Locator>, source: Arc<Posix>) -> Watcher {
        let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
        let inotify = if source.is_local() { inotify::init(flags).ok() } else { None };
        let watches = Mutex::new(Watches { by_dir: bounded(MAX_WATCHES), dirs: HashMap::new() });
        Watcher { names, locator, source, inotify, watches }
    }

    /// Call it before the source is asked about a directory's content.
    pub(super) fn watch(&self, actor: &Actor, dir: FileId) {
        let Some(inotify) = &self.inotify else { return };
        if self.watches.lock().by_dir.get(&dir).is_some() {
            return;
        }
        let events =
            WatchFlags::from_bits_retain(NAME_CHANGES.bits()) | WatchFlags::MODIFY | WatchFlags::ATTRIB;
        let _ = self.locator.on_path(actor, (dir, None), |source, path| {
            let located = source.open(path, OFlags::PATH)?;
            let watch = inotify::add_watch(inotify, located.proc_path(), events | WatchFlags::ONLYDIR)?;
            let mut watches = self.watches.lock();
            if let Some((_, oldest)) = watches.by_dir.push(dir, watch).filter(|&(_, old)| old != watch) {
                watches.dirs.remove(&oldest);
                let _ = inotify::remove_watch(inotify, oldest);
            }
            watches.dirs.insert(watch, dir);
            Ok(())
        });
    }

    /// Runs until the other end of `stop` is closed. It calls `on_new_mount` once the source has been mounted anew.
    pub fn run(&self, stop: impl AsFd, mut on_new_mount: impl FnMut()) {
        let Ok(mounts) = File::open("/proc/self/mountinfo") else { return };
        let mut watched = vec![PollFd::new(&stop, PollFlags::IN), PollFd::new(&mounts, PollFlags::PRI)];
        watched.extend(self.inotify.as_ref().map(|inotify| PollFd::new(inotify, PollFlags::IN)));
        let mut mount = self.source.follow_mount();
        while matches!(poll(&mut watched, None), Ok(_) | Err(Errno::INTR)) && watched[0].revents().is_empty()
        {
            self.take_notices();
            if watched[1].revents().is_empty() {
                continue;
            }
            let before = std::mem::replace(&mut mount, self.source.follow_mount());
            match mount {
                _ if mount == before => {}
                None => tracing::warn!(
                    "the source was unmounted; its files cannot be opened until it is mounted again"
                ),
                Some(_) => {
                    tracing::info!("the source was mounted anew, and the new mount is used from now on");
                    self.watches.lock().by_dir.clear();
                    self.names.write(Table::invalidate_all);
                    on_new_mount();
                }
            }
        }
    }

    fn take_notices(&self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let mut watches = self.watches.lock();
            let Some(&dir) = watches.dirs.get(&event.wd()) else { continue };
            if event.events().contains(ReadFlags::IGNORED) {
                watches.dirs.remove(&event.wd());
                watches.by_dir.pop(&dir);
            }
            drop(watches);
            let name = event.file_name().map(|name| name.to_bytes());
            self.names.write(|names| note_change(names, dir, name, event.events()));
        }
    }
}
