//! Keeps descriptors for the next server, of open files that it could not open again by name.
//!
//! They lie queued in a socket whose ends the supervisor holds. Its buffer bounds them, to a few hundred.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use foreread_fuse_shim::{HandleId, Ino};
use hashbrown::HashSet;
use rustix::cmsg_space;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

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
        let (fds, words) = ([fd.as_fd()], [key.0, key.1].map(u64::to_ne_bytes));
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&fds));
        let message = [IoSlice::new(words.as_flattened())];
        if !self.keys.contains(&key)
            && sendmsg(&self.inlet, &message, &mut ancillary, SendFlags::DONTWAIT).is_ok()
        {
            self.keys.insert(key);
        }
    }

    fn take_oldest(&mut self) -> Option<(Key, OwnedFd)> {
        let mut words = [[0; 8]; 2];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        recvmsg(&self.outlet, &mut [IoSliceMut::new(words.as_flattened_mut())], &mut ancillary, flags)
            .ok()?;
        let key = words.map(u64::from_ne_bytes).into();
        self.keys.remove(&key);
        let RecvAncillaryMessage::ScmRights(mut fds) = ancillary.drain().next()? else { return None };
        Some((key, fds.next()?))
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
