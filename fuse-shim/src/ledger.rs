//! Keeps each unanswered request where the next server finds it, for a kernel that cannot send one again.
//!
//! The ledger is a file in memory, with one request in each slot. A thread's read buffer is such a slot, so a request
//! is there from the moment that it leaves the kernel, at no cost. Only one that goes on to wait elsewhere is copied.
//! Nothing marks an answer, as the kernel knows best which requests still need one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use fuser::Request;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use crate::kernel::INTERRUPT;
use crate::read_buffer::{REQUEST_ROOM, ReadBuffer};

const SLOT_BYTES: u64 = REQUEST_ROOM as u64;
/// A request that finds none is served all the same, but is lost if the server dies.
const SLOTS: u64 = 4096;
/// The others give their memory back after each use.
const WARM_SLOTS: u64 = 48;
/// The part of a request that has its length and its id.
const HEAD_BYTES: usize = 16;
pub(crate) const ID_BYTES: std::ops::Range<usize> = 8..16;

/// The requests that a dead server had read and not answered, by their ids.
pub(crate) type Lost = BTreeMap<u64, Vec<u8>>;

pub(crate) struct Ledger {
    file: File,
    free: Mutex<BTreeSet<u64>>,
}

impl Ledger {
    /// The lost requests keep their slots, since this server may die before it has answered them too.
    pub fn open(file: File, is_unanswered: impl Fn(u64) -> bool) -> io::Result<(Arc<Ledger>, Lost)> {
        file.set_len(SLOTS * SLOT_BYTES)?;
        let (mut free, mut lost) = (BTreeSet::new(), Lost::new());
        for slot in 0..SLOTS {
            let mut head = [0; HEAD_BYTES];
            file.read_exact_at(&mut head, slot * SLOT_BYTES)?;
            let [l0, l1, l2, l3, _, _, _, _, id @ ..] = head;
            let (length, id) = (u32::from_ne_bytes([l0, l1, l2, l3]), u64::from_ne_bytes(id));
            let is_request = (HEAD_BYTES as u64..=SLOT_BYTES).contains(&length.into()) && id & INTERRUPT == 0;
            if is_request && is_unanswered(id) {
                let mut request = vec![0; length as usize];
                file.read_exact_at(&mut request, slot * SLOT_BYTES)?;
                lost.insert(id, request);
            } else {
                free.insert(slot);
            }
        }
        Ok((Arc::new(Ledger { file, free: Mutex::new(free) }), lost))
    }

    /// Makes the kernel write this thread's requests into the ledger. Call it once for each thread.
    pub fn follow_thread(self: &Arc<Self>, request: &Request) {
        let Some((buffer, kept)) = ReadBuffer::of(request).zip(self.keep(request)) else { return };
        // SAFETY: the slot holds the request, and is never freed.
        if unsafe { buffer.move_to(&self.file, kept.slot * SLOT_BYTES, SLOT_BYTES as usize) }.is_ok() {
            std::mem::forget(kept);
        }
    }

    /// Hold the result until the request is answered.
    pub fn keep(self: &Arc<Self>, request: &Request) -> Option<Kept> {
        let request = ReadBuffer::of(request)?.request;
        let (head, rest) = request.split_at_checked(HEAD_BYTES)?;
        if request.len() as u64 > SLOT_BYTES {
            return None;
        }
        let kept = Kept { slot: self.free.lock().pop_first()?, ledger: self.clone() };
        // The id comes last, so half a request is never taken for a lost one.
        self.file.write_all_at(rest, kept.slot * SLOT_BYTES + HEAD_BYTES as u64).ok()?;
        self.file.write_all_at(head, kept.slot * SLOT_BYTES).ok()?;
        Some(kept)
    }
}

pub(crate) struct Kept {
    slot: u64,
    ledger: Arc<Ledger>,
}

impl Drop for Kept {
    fn drop(&mut self) {
        if self.slot >= WARM_SLOTS {
            let empty = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.ledger.file, empty, self.slot * SLOT_BYTES, SLOT_BYTES);
        }
        self.ledger.free.lock().insert(self.slot);
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn only_unanswered_requests_are_lost_and_keep_their_slots() {
        let file = File::from(memfd_create("ledger", MemfdFlags::CLOEXEC).unwrap());
        let message = |id: u64| [&20u32.to_ne_bytes()[..], &[0; 4], &id.to_ne_bytes(), b"body"].concat();
        let (answered, unanswered) = (2, 4);
        for (slot, id) in (0..).zip([answered, unanswered, unanswered | INTERRUPT]) {
            file.write_all_at(&message(id), slot * SLOT_BYTES).unwrap();
        }
        let (ledger, lost) = Ledger::open(file, |id| id & !INTERRUPT == unanswered).unwrap();
        assert_eq!(lost, Lost::from([(unanswered, message(unanswered))]));
        assert_eq!([0, 1, 2].map(|slot| ledger.free.lock().contains(&slot)), [true, false, true]);
    }
}
