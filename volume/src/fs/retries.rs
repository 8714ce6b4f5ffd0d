//! Sees to it that an open which was answered ESTALE succeeds when the kernel repeats it, as it does only once.
//!
//! The repeat begins with a lookup. That holds back changes to the file until the open has come, and gives a
//! writer an inode that is not passed through.

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Call, Ino, Result};
use foreread_predictor::FileId;

use crate::gates::{Gates, Pass};
use crate::handles::Handles;
use crate::locator::Locator;
use crate::namespace::{Namespace, id_of};
use crate::parts::Parts;
use crate::recent::Recent;

/// The kernel repeats an open at once. This allows for a slow lookup in between.
const RETRY_TIME: Duration = Duration::from_secs(2);

pub struct Retries {
    names: Arc<Namespace>,
    handles: Arc<Handles>,
    gates: Arc<Gates>,
    locator: Arc<Locator>,
    refusals: Recent<(u32, FileId), Refusal>,
    /// While a writer is on its way back, no file is newly passed through.
    refused_writer: Recent<(), ()>,
}

struct Refusal {
    ino: Ino,
    writes: bool,
    reservation: Option<Pass>,
    /// The name that a writer found absent.
    vanished: Option<(FileId, Box<[u8]>)>,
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

impl Retries {
    pub fn new(parts: &Parts) -> Retries {
        Retries {
            names: parts.names.clone(),
            handles: parts.handles.clone(),
            gates: parts.gates.clone(),
            locator: parts.locator.clone(),
            refusals: Recent::new(RETRY_TIME),
            refused_writer: Recent::new(RETRY_TIME),
        }
    }

    pub fn note_refused(&self, call: &Call, ino: Ino, writes: bool) {
        if writes {
            self.refused_writer.put((), ());
        }
        let vanished = self.locator.take_vanished(id_of(ino)).filter(|_| writes);
        self.refusals.put(key(call, id_of(ino)), Refusal { ino, writes, reservation: None, vanished });
        if self.handles.inode(ino).is_some() {
            self.names.write(|names| names.new_incarnation(ino));
        }
    }

    pub fn allows_passthrough(&self) -> bool {
        self.refused_writer.with(&(), |()| ()).is_none()
    }

    /// Whether the first try of this open found the name absent. That answer then stands, so that an open with `O_CREAT`
    /// comes as one request, which no further change elsewhere can fail.
    pub fn found_absent(&self, call: &Call, dir: FileId, name: &[u8]) -> bool {
        let is_name = |refusal: &mut Refusal| {
            refusal.vanished.as_ref().is_some_and(|gone| (gone.0, &*gone.1) == (dir, name))
        };
        self.refusals.with(&key(call, FileId::ROOT), is_name) == Some(true)
    }

    /// Call it when a lookup has found `file`.
    pub fn prepare_repeat(&self, call: &Call, file: FileId) -> Result<()> {
        let Some(writes) = self.refusals.with(&key(call, file), |refusal| refusal.writes) else {
            return Ok(());
        };
        call.may_wait()?;
        self.hold(call, file, None);
        self.hold(call, file, self.gates.reserve(file));
        let ino = self.names.read().ino(file);
        if writes && self.handles.inode(ino).is_some_and(|inode| inode.passed_copy().is_some()) {
            self.names.write(|names| names.new_incarnation(ino));
        }
        Ok(())
    }

    fn hold(&self, call: &Call, file: FileId, reservation: Option<Pass>) {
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
