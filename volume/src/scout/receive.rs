//! Turns a message's paths into files, and hands them to the predictor.
//!
//! The sender waits meanwhile, so nothing queues. It is told nothing of what was found.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use foreread_fuse_shim::{Errno, Error, Result};
use foreread_predictor::{Arrival, FileId, Forecast, Kind, Read};
use parking_lot::Mutex;

use super::message::{self, Message};

/// The predictor hears of this many files at a time, so the first are fetched while the rest are looked up.
const PATHS_AT_ONCE: usize = 64;
/// Messages and lookups in progress. Each takes a thread.
const MAX_THREADS_OF_A_USER: usize = 192;
const MAX_THREADS: usize = 768;
/// As in the kernel.
const MAX_LINK_HOPS: u32 = 40;

/// The mount, as the sender of a message may see it. Without `can_wait`, a call that needs the source fails
/// with [`Error::WouldWait`].
pub trait Mount: Sync {
    fn mountpoint(&self) -> &Path;
    fn child(&self, dir: FileId, name: &[u8], can_wait: bool) -> Result<(FileId, Kind)>;
    fn link_target(&self, link: FileId, can_wait: bool) -> Result<Bytes>;
    fn tell(&self, forecast: &Forecast);
    /// Waits a bounded time for the urgent ranges of an order that was told.
    fn await_arrival(&self, order: u64) -> Arrival;
}

/// Takes a message from a thread of the user `uid`, whose paths start at `dir`.
pub fn receive(mount: &impl Mount, uid: u32, thread: u32, dir: FileId, bytes: &[u8]) -> Result<()> {
    let Message { mut forecast, paths, reads, waits } = message::decode(bytes).ok_or(Errno::INVAL)?;
    let _thread = Permit::take(uid).ok_or(Errno::AGAIN)?;
    forecast.sender = thread;
    let end = forecast.end.take();
    for (first, paths) in (0..).step_by(PATHS_AT_ONCE).zip(paths.chunks(PATHS_AT_ONCE)) {
        let files = files_at(mount, uid, dir, paths);
        let with_file = |&(path, mut read): &(usize, Read)| {
            read.extent.file = (*files.get(path.checked_sub(first)?)?)?;
            Some(read)
        };
        forecast.reads = reads.iter().filter_map(with_file).collect();
        mount.tell(&forecast);
    }
    if paths.is_empty() || end.is_some() {
        (forecast.reads, forecast.end) = (Vec::new(), end);
        mount.tell(&forecast);
    }
    if waits && mount.await_arrival(forecast.id) == Arrival::NoRoom {
        return Err(Errno::NOSPC.into());
    }
    Ok(())
}

/// `None` for what is missing or forbidden. Names that only the source knows are asked for side by side.
fn files_at(mount: &impl Mount, uid: u32, dir: FileId, paths: &[&[u8]]) -> Vec<Option<FileId>> {
    let find = |path: &[u8], can_wait| {
        let mut walk = Walk { mount, can_wait, trail: vec![dir], hops: 0 };
        match walk.follow(path) {
            Err(Error::WouldWait) if !can_wait => None,
            kind => Some(walk.trail.pop().filter(|_| kind == Ok(Kind::File))),
        }
    };
    let files: Vec<OnceLock<Option<FileId>>> =
        paths.iter().map(|path| find(path, false).map_or_else(OnceLock::new, OnceLock::from)).collect();
    let unknown: Vec<usize> = (0..paths.len()).filter(|&i| files[i].get().is_none()).collect();
    let next = AtomicUsize::new(0);
    let look_up = || {
        while let Some(&i) = unknown.get(next.fetch_add(1, Relaxed)) {
            files[i].get_or_init(|| find(paths[i], true).flatten());
        }
    };
    std::thread::scope(|scope| {
        let is_left = |_: &usize| next.load(Relaxed) < unknown.len();
        for permit in (1..unknown.len()).take_while(is_left).map_while(|_| Permit::take(uid)) {
            // Without another thread, those that there are do its part.
            let _ = std::thread::Builder::new().name("hint".into()).spawn_scoped(scope, || {
                look_up();
                drop(permit);
            });
        }
        look_up();
    });
    files.into_iter().map(|file| file.into_inner().flatten()).collect()
}

struct Walk<'a, M> {
    mount: &'a M,
    can_wait: bool,
    /// The way from where the walk began to where it is.
    trail: Vec<FileId>,
    hops: u32,
}

impl<M: Mount> Walk<'_, M> {
    /// Follows links for as long as they stay in the mount, and returns the kind of what it arrives at.
    fn follow(&mut self, path: &[u8]) -> Result<Kind> {
        let mut path = Path::new(OsStr::from_bytes(path));
        if path.is_absolute() {
            path = path.strip_prefix(self.mount.mountpoint()).map_err(|_| Errno::XDEV)?;
            self.trail = vec![FileId::ROOT];
        }
        path.components().try_fold(Kind::Dir, |kind, component| match component {
            _ if kind != Kind::Dir => Err(Errno::NOTDIR.into()),
            Component::Normal(name) => self.enter(name.as_bytes()),
            Component::ParentDir => Ok(self.trail.pop().map(|_| Kind::Dir).ok_or(Errno::XDEV)?),
            _ => Ok(Kind::Dir),
        })
    }

    fn enter(&mut self, name: &[u8]) -> Result<Kind> {
        let (id, kind) = self.mount.child(*self.trail.last().ok_or(Errno::XDEV)?, name, self.can_wait)?;
        if kind != Kind::Symlink {
            self.trail.push(id);
            return Ok(kind);
        }
        self.hops += 1;
        if self.hops > MAX_LINK_HOPS {
            return Err(Errno::LOOP.into());
        }
        self.follow(&self.mount.link_target(id, self.can_wait)?)
    }
}

/// Threads in use, by uid. A server serves one mount.
static THREADS: Mutex<BTreeMap<u32, usize>> = Mutex::new(BTreeMap::new());

/// Leave to use one thread for a user's hints.
struct Permit(u32);

impl Permit {
    fn take(uid: u32) -> Option<Permit> {
        let mut threads = THREADS.lock();
        let has_room = threads.get(&uid).is_none_or(|&own| own < MAX_THREADS_OF_A_USER)
            && threads.values().sum::<usize>() < MAX_THREADS;
        has_room.then(|| {
            *threads.entry(uid).or_default() += 1;
            Permit(uid)
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        THREADS.lock().retain(|&uid, count| {
            *count -= usize::from(uid == self.0);
            *count > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_user_cannot_take_every_thread() {
        let greedy: Vec<Permit> = std::iter::from_fn(|| Permit::take(1)).collect();
        assert_eq!(greedy.len(), MAX_THREADS_OF_A_USER);
        assert!(Permit::take(2).is_some());
        drop(greedy);
        assert!(Permit::take(1).is_some());
    }
}
