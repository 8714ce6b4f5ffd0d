//! Keeps descriptors that could not be opened again: those of unlinked files, and those that hold locks.
//!
//! They lie queued in a socket whose ends the supervisor holds, so they outlive the server and do not count
//! towards its `ulimit -n`. The socket's buffer bounds them: to 500 or so, and to 10,000 for root. To take one out, the
//! whole queue must go round, so removals are gathered and one round serves them all.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{HandleId, Pool};
use foreread_host::passing;
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::net::{RecvFlags, sockopt};

use crate::gates::Pass;

const BUFFER_BYTES: usize = 4 << 20;
/// Removals are gathered for this long for each descriptor in the queue, which is ten times what its turn takes.
const GATHERING_TIME: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    Handle(HandleId),
    Flock(HandleId),
    /// With the lock's owner.
    RecordLock(HandleId, u64),
}

/// A key's three words, and a serial number, as a key can be used again before its last descriptor has left.
type Label = [u64; 4];

pub struct FdStore {
    inlet: OwnedFd,
    outlet: OwnedFd,
    queue: Mutex<Queue>,
    sweeper: Pool,
}

#[derive(Default)]
struct Queue {
    /// The serial number of each descriptor that stays.
    live: HashMap<Key, u64>,
    len: usize,
    next_serial: u64,
    /// One for each removal that has yet to take effect.
    removals: Vec<Pass>,
    #[cfg(test)]
    turns: u64,
}

impl Key {
    pub fn handle(self) -> HandleId {
        let (Key::Handle(handle) | Key::Flock(handle) | Key::RecordLock(handle, _)) = self;
        handle
    }

    fn label(self, serial: u64) -> Label {
        match self {
            Key::Handle(handle) => [0, handle, 0, serial],
            Key::Flock(handle) => [1, handle, 0, serial],
            Key::RecordLock(handle, owner) => [2, handle, owner, serial],
        }
    }

    fn of([kind, handle, owner, _]: Label) -> Key {
        match kind {
            0 => Key::Handle(handle),
            1 => Key::Flock(handle),
            _ => Key::RecordLock(handle, owner),
        }
    }
}

impl FdStore {
    pub fn new([inlet, outlet]: [OwnedFd; 2]) -> FdStore {
        let _ = sockopt::set_socket_send_buffer_size_force(&inlet, BUFFER_BYTES)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&inlet, BUFFER_BYTES));
        let len = rustix::io::ioctl_fionread(&outlet).unwrap_or(0) as usize / size_of::<Label>();
        let queue = Mutex::new(Queue { len, ..Queue::default() });
        FdStore { inlet, outlet, queue, sweeper: Pool::new("fd-store", 1) }
    }

    /// Goes through what an earlier server left, and keeps those that are `wanted`. Returns the descriptors of locks,
    /// the oldest first.
    pub fn inherit(&self, wanted: impl Fn(Key) -> bool) -> Vec<(Key, OwnedFd)> {
        let mut queue = self.queue.lock();
        let mut locks = Vec::new();
        for _ in 0..queue.len {
            let Some((label, fd)) = self.turn(&mut queue, |_, label| wanted(Key::of(label))) else {
                continue;
            };
            let (key, serial) = (Key::of(label), label[3]);
            let latest = queue.live.entry(key).or_insert(serial);
            *latest = serial.max(*latest);
            queue.next_serial = queue.next_serial.max(serial + 1);
            if !matches!(key, Key::Handle(_)) {
                locks.push((serial, key, fd));
            }
        }
        locks.sort_unstable_by_key(|&(serial, ..)| serial);
        locks.into_iter().map(|(_, key, fd)| (key, fd)).collect()
    }

    pub fn contains(&self, key: Key) -> bool {
        self.queue.lock().live.contains_key(&key)
    }

    /// Where there is no room, the descriptor lasts only as long as its holder keeps it.
    pub fn stash(&self, key: Key, fd: &OwnedFd) {
        let mut queue = self.queue.lock();
        if queue.live.contains_key(&key) {
            return;
        }
        let serial = queue.next_serial;
        let send = || passing::send(&self.inlet, key.label(serial), &[fd.as_fd()]);
        let mut sent = send();
        if sent.is_err() && queue.len > queue.live.len() {
            self.sweep(&mut queue);
            sent = send();
        }
        if sent.is_ok() {
            queue.live.insert(key, serial);
            queue.len += 1;
            queue.next_serial += 1;
        }
    }

    /// Moves the oldest descriptor to the back and returns it, or drops it unless it `stays`.
    fn turn(&self, queue: &mut Queue, stays: impl Fn(&Queue, Label) -> bool) -> Option<(Label, OwnedFd)> {
        // A peek first, as a process that is out of descriptors would lose the one that it receives.
        let (label, mut fds) = passing::receive(&self.outlet, RecvFlags::DONTWAIT | RecvFlags::PEEK).ok()?;
        let fd = fds.pop()?;
        #[cfg(test)]
        {
            queue.turns += 1;
        }
        let _ = rustix::net::recv(&self.outlet, &mut [0; size_of::<Label>()], RecvFlags::DONTWAIT);
        if stays(queue, label) && passing::send(&self.inlet, label, &[fd.as_fd()]).is_ok() {
            return Some((label, fd));
        }
        queue.len -= 1;
        None
    }

    fn turn_live(&self, queue: &mut Queue) -> Option<(Label, OwnedFd)> {
        self.turn(queue, |queue, label| queue.live.get(&Key::of(label)) == Some(&label[3]))
    }

    fn sweep(&self, queue: &mut Queue) {
        for _ in 0..queue.len {
            if queue.len > queue.live.len() {
                self.turn_live(queue);
            }
        }
    }

    /// It closes duplicates of other descriptors on its way, which may wait for the source.
    pub fn get(&self, key: Key) -> Option<OwnedFd> {
        let mut queue = self.queue.lock();
        let turns = if queue.live.contains_key(&key) { queue.len } else { 0 };
        let (_, fd) = (0..turns)
            .filter_map(|_| self.turn_live(&mut queue))
            .find(|&(label, _)| Key::of(label) == key)?;
        Some(fd)
    }

    /// Closes the descriptor soon, on another thread, and only then gives up the `pass`. It may wait, as `get` does.
    pub fn remove(self: &Arc<Self>, key: Key, pass: Pass) {
        let mut queue = self.queue.lock();
        if queue.live.remove(&key).is_none() {
            return;
        }
        queue.removals.push(pass);
        if queue.removals.len() == 1 {
            let (store, delay) = (self.clone(), GATHERING_TIME * queue.len as u32);
            self.sweeper.spawn(move || {
                std::thread::sleep(delay);
                let mut queue = store.queue.lock();
                store.sweep(&mut queue);
                queue.removals.clear();
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use foreread_predictor::FileId;
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

    use super::*;
    use crate::gates::Gates;

    /// A round for each would make it 20,000 turns.
    #[test]
    fn removing_all_from_the_back_takes_a_few_rounds() {
        const COUNT: u64 = 200;
        let ends =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
        let (store, gates) = (Arc::new(FdStore::new(ends.into())), Gates::default());
        let fd = File::open("/dev/null").unwrap().into();
        (0..COUNT).for_each(|handle| store.stash(Key::Flock(handle), &fd));
        assert_eq!(store.queue.lock().len as u64, COUNT);
        (0..COUNT).rev().for_each(|handle| store.remove(Key::Flock(handle), gates.descriptor(FileId::ROOT)));
        while store.queue.lock().len > 0 {
            std::thread::sleep(Duration::from_millis(5));
        }
        let turns = store.queue.lock().turns;
        assert!(turns <= 20 * COUNT, "{turns} turns");
    }
}
