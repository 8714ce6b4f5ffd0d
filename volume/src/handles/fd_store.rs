//! Keeps descriptors that could not be opened again: those of unlinked files, and those that hold locks.
//!
//! They lie queued in a socket whose ends the supervisor holds, so they outlive the server and do not count
//! towards its `ulimit -n`. The socket's buffer bounds them: to 500 or so, and to 10,000 for root.

use std::os::fd::{AsFd, OwnedFd};

use foreread_host::passing;
use hashbrown::HashSet;
use parking_lot::Mutex;
use rustix::net::{RecvFlags, sockopt};

const BUFFER_BYTES: usize = 4 << 20;

/// A handle or an inode, what the descriptor is for, and the owner of a lock.
pub type Key = [u64; 3];

pub struct FdStore {
    inlet: OwnedFd,
    outlet: OwnedFd,
    keys: Mutex<HashSet<Key>>,
}

impl FdStore {
    pub fn new([inlet, outlet]: [OwnedFd; 2]) -> FdStore {
        let _ = sockopt::set_socket_send_buffer_size_force(&inlet, BUFFER_BYTES)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&inlet, BUFFER_BYTES));
        let queued = rustix::io::ioctl_fionread(&outlet).unwrap_or(0) as usize / size_of::<Key>();
        let store = FdStore { inlet, outlet, keys: Mutex::default() };
        let keys = (0..queued).filter_map(|_| store.rotate(None)).map(|(key, _)| key).collect();
        FdStore { keys: Mutex::new(keys), ..store }
    }

    pub fn keys(&self) -> Vec<Key> {
        self.keys.lock().iter().copied().collect()
    }

    /// Where there is no room, the descriptor lasts only as long as its holder keeps it.
    pub fn stash(&self, key: Key, fd: &OwnedFd) {
        let mut keys = self.keys.lock();
        if !keys.contains(&key) && passing::send(&self.inlet, key, &[fd.as_fd()]).is_ok() {
            keys.insert(key);
        }
    }

    /// Returns the oldest descriptor, and queues it again unless it has the key `taken`.
    fn rotate(&self, taken: Option<Key>) -> Option<(Key, OwnedFd)> {
        // A peek first, as a process that is out of descriptors would lose the one that it receives.
        let (key, mut fds) = passing::receive(&self.outlet, RecvFlags::DONTWAIT | RecvFlags::PEEK).ok()?;
        let fd = fds.pop()?;
        let _ = rustix::net::recv(&self.outlet, &mut [0; size_of::<Key>()], RecvFlags::DONTWAIT);
        if Some(key) != taken {
            let _ = passing::send(&self.inlet, key, &[fd.as_fd()]);
        }
        Some((key, fd))
    }

    fn find(&self, key: Key, removes: bool) -> Option<OwnedFd> {
        let mut keys = self.keys.lock();
        let turns = if keys.contains(&key) { keys.len() } else { 0 };
        let mut oldest_first = (0..turns).map_while(|_| self.rotate(removes.then_some(key)));
        let (_, fd) = oldest_first.find(|(found, _)| *found == key)?;
        removes.then(|| keys.remove(&key));
        Some(fd)
    }

    /// It closes duplicates of other descriptors on its way, which may wait for the source.
    pub fn get(&self, key: Key) -> Option<OwnedFd> {
        self.find(key, false)
    }

    /// It may wait, as `get` does.
    pub fn remove(&self, key: Key) {
        self.find(key, true);
    }
}
