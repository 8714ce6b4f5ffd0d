//! Hears of changes that come from outside: a new mount at the source's path, and writes to a source on a local
//! disk. The latter only shortens the wait, as the TTL is the guarantee.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use foreread_fuse_shim::Errno;
use foreread_predictor::FileId;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};

use super::Resolver;
use crate::lru::{LruCache, bounded};
use crate::namespace::Table;
use crate::source::{Actor, path_to};

/// The kernel's limit for a user is as low as 8,192, and other programs need their part of it.
const MAX_WATCHES: usize = 4096;
const NAME_CHANGES: ReadFlags =
    ReadFlags::CREATE.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM).union(ReadFlags::MOVED_TO);

pub struct Watcher {
    resolver: &'static Resolver,
    inotify: Option<OwnedFd>,
    watches: Mutex<(LruCache<FileId, i32>, HashMap<i32, FileId>)>,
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
    pub fn new(resolver: &'static Resolver) -> Watcher {
        let inotify =
            resolver.client.source.is_local().then(|| inotify::init(CreateFlags::CLOEXEC).ok()).flatten();
        Watcher { resolver, inotify, watches: Mutex::new((bounded(MAX_WATCHES), HashMap::new())) }
    }

    /// Call it before the source is asked about a directory's content.
    pub fn watch(&self, actor: &Actor, dir: FileId) {
        let Some(inotify) = self.inotify.as_ref().filter(|_| self.watches.lock().0.get(&dir).is_none())
        else {
            return;
        };
        let events =
            WatchFlags::from_bits_retain(NAME_CHANGES.bits()) | WatchFlags::MODIFY | WatchFlags::ATTRIB;
        let _ = self.resolver.on_path(actor, (dir, None), |source, path| {
            let watch = inotify::add_watch(
                inotify,
                path_to(&source.open(path, OFlags::PATH)?),
                events | WatchFlags::ONLYDIR,
            )?;
            let (by_dir, dirs) = &mut *self.watches.lock();
            if let Some((_, oldest)) = by_dir.push(dir, watch).filter(|&(_, old)| old != watch) {
                dirs.remove(&oldest);
                let _ = inotify::remove_watch(inotify, oldest);
            }
            dirs.insert(watch, dir);
            Ok(())
        });
    }

    /// Runs for ever, if the source is local.
    pub fn watch_files(&self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = Reader::new(inotify, &mut buffer);
        loop {
            let event = match events.next() {
                Ok(event) => event,
                Err(Errno::INTR) => continue,
                Err(_) => return,
            };
            let mut watches = self.watches.lock();
            let Some(&dir) = watches.1.get(&event.wd()) else { continue };
            if event.events().contains(ReadFlags::IGNORED) {
                watches.1.remove(&event.wd());
                watches.0.pop(&dir);
            }
            drop(watches);
            self.resolver.write(|names| {
                note_change(names, dir, event.file_name().map(|name| name.to_bytes()), event.events())
            });
        }
    }

    pub(super) fn watch_mounts(&self, on_new_mount: impl Fn()) {
        let Ok(mounts) = std::fs::File::open("/proc/self/mountinfo") else { return };
        let client = &self.resolver.client;
        let mut mount = client.source.follow_mount();
        let mut stand_in_ino = client.source.stand_in_ino();
        while matches!(poll(&mut [PollFd::new(&mounts, PollFlags::PRI)], None), Ok(_) | Err(Errno::INTR)) {
            let before = std::mem::replace(&mut mount, client.source.follow_mount());
            if mount == before {
                continue;
            }
            if let Some(old) = std::mem::replace(&mut stand_in_ino, client.source.stand_in_ino()) {
                self.resolver.carry_over_copies(old);
            }
            match mount {
                None => tracing::warn!(
                    "the source was unmounted; only cached files are served until it is mounted again"
                ),
                Some(_) => {
                    tracing::info!("the source was mounted anew, and the new mount is used from now on");
                    self.watches.lock().0.clear();
                    self.resolver.write(Table::invalidate_all);
                    client.health.watchdog.reset();
                    on_new_mount();
                }
            }
        }
    }
}
