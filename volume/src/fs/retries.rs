//! Sees to it that an open which was answered ESTALE succeeds when the kernel repeats it, as it does only once.
//!
//! The repeat begins with a lookup. That holds back changes to the file until the open has come, and gives a
//! writer an inode that is not passed through.

use std::time::Duration;

use foreread_fuse_shim::{Call, Ino};
use foreread_predictor::FileId;

use super::recent::Recent;
use crate::handles::Pass;
use crate::namespace::id_of;

/// The kernel repeats an open at once. This allows for a slow lookup in between.
const RETRY_TIME: Duration = Duration::from_secs(2);

pub struct Retries {
    refusals: Recent<(u32, FileId), Refusal>,
    /// While a writer is on its way back, no file is newly passed through.
    refused_writer: Recent<(), ()>,
}

struct Refusal {
    ino: Ino,
    writes: bool,
    reservation: Option<Pass>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    First,
    /// The name was looked up again.
    Last,
    /// There was no name to look up, as with a path under /proc.
    LastOfSameInode,
}

/// By thread, as the name may lead to another file by now. Threads whose pids are hidden all look alike.
fn key(call: &Call, file: FileId) -> (u32, FileId) {
    (call.thread, if call.thread == 0 { file } else { FileId::ROOT })
}

impl Default for Retries {
    fn default() -> Self {
        Retries { refusals: Recent::new(RETRY_TIME), refused_writer: Recent::new(RETRY_TIME) }
    }
}

impl Retries {
    pub fn note_refused(&self, call: &Call, ino: Ino, writes: bool) {
        writes.then(|| self.refused_writer.put((), ()));
        self.refusals.put(key(call, id_of(ino)), Refusal { ino, writes, reservation: None });
    }

    pub fn allows_passthrough(&self) -> bool {
        self.refused_writer.with(&(), |()| ()).is_none()
    }

    /// If this lookup is part of a repeat, whether the open is to write.
    pub fn pending(&self, call: &Call, file: FileId) -> Option<bool> {
        self.refusals.with(&key(call, file), |refusal| refusal.writes)
    }

    pub fn hold(&self, call: &Call, file: FileId, reservation: Option<Pass>) {
        self.refusals.with(&key(call, file), |refusal| refusal.reservation = reservation);
    }

    pub fn attempt(&self, call: &Call, ino: Ino) -> Attempt {
        match self.refusals.with(&key(call, id_of(ino)), |refusal| refusal.ino) {
            Some(refused) if refused != ino => Attempt::Last,
            Some(_) if call.thread != 0 => Attempt::LastOfSameInode,
            _ => Attempt::First,
        }
    }

    pub fn end(&self, call: &Call, ino: Ino) {
        match call.thread {
            // Other threads may be repeating an open of the same file.
            0 => self.hold(call, id_of(ino), None),
            _ => drop(self.refusals.take(&key(call, id_of(ino)))),
        }
    }
}
