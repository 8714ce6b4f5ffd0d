//! Keeps descriptors for the next server, of open files that it could not open again by name.
//!
//! They lie queued in a socket whose ends the supervisor holds. Its buffer bounds them, to a few hundred.

use std::os::fd::{AsFd, OwnedFd};

use foreread_fuse_shim::{HandleId, Ino};
use hashbrown::HashSet;
use rustix::net::RecvFlags;

use crate::passing;

/// An inode and one of its live handles, or [`ALL_READERS`].
pub type Key = (Ino, HandleId);
pub const ALL_READERS: HandleId = 0;
const KEY_BYTES: u64 = 16;

pub struct Locker {
    inlet: OwnedFd,
    outlet: OwnedFd,
    keys: HashSet<Key>,
}

impl Locker {
    pub fn new([inlet, outlet]: [OwnedFd; 2]) -> Locker {
        Locker { inlet, outlet, keys: HashSet::new() }
    }

    /// Where there is no room, the file's handles get ESTALE after a restart.
    pub fn put(&mut self, key: Key, fd: &OwnedFd) {
        if !self.keys.contains(&key) && passing::send(&self.inlet, key.into(), &[fd.as_fd()]).is_ok() {
            self.keys.insert(key);
        }
    }

    fn take_oldest(&mut self) -> Option<(Key, OwnedFd)> {
        let (words, mut descriptors) = passing::receive(&self.outlet, RecvFlags::DONTWAIT).ok()?;
        self.keys.remove(&Key::from(words));
        Some((words.into(), descriptors.pop()?))
    }

    pub fn has_any_of(&self, (ino, handle): Key, is_last_handle: bool) -> bool {
        self.keys.contains(&(ino, handle)) || (is_last_handle && self.keys.contains(&(ino, ALL_READERS)))
    }

    /// Keeps those that are `wanted`, and gives `take` a descriptor of each, wanted or not.
    pub fn sift(&mut self, wanted: impl Fn(Key) -> bool, mut take: impl FnMut(Key, OwnedFd)) {
        for _ in 0..rustix::io::ioctl_fionread(&self.outlet).unwrap_or(0) / KEY_BYTES {
            let Some((key, fd)) = self.take_oldest() else { continue };
            if wanted(key) {
                self.put(key, &fd);
            }
            take(key, fd);
        }
    }
}
