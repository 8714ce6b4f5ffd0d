//! Tells a first attempt at an open from the one repeat that the kernel makes after ESTALE.

use std::time::{Duration, Instant};

use foreread_fuse_shim::{Call, Ino};
use foreread_predictor::{FileId, Kind};

use crate::volume::namespace::id_of;
use crate::volume::state::State;

/// The kernel repeats a refused open at once. This allows for a slow lookup in between.
pub(super) const RETRY_TIME: Duration = Duration::from_secs(2);
/// Keys a thread's last refusal of any file, since a rename may have given the name to another.
const ANY_FILE: FileId = FileId::ROOT;

#[derive(Clone, Copy)]
pub struct Refusal {
    at: Instant,
    call: u64,
    ino: Ino,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attempt {
    First,
    Repeat,
    /// A repeat that may share whatever its inode reads.
    Joining,
}

impl State {
    /// Also says whether the inode stands for a file that can be asked of the source.
    pub(super) fn attempt(&self, call: &Call, ino: Ino) -> (Attempt, bool) {
        let [own, any] = [id_of(ino), ANY_FILE].map(|file| {
            self.memos.refusals.peek(&(call.thread, file)).filter(|refusal| refusal.at.elapsed() < RETRY_TIME)
        });
        let attempt = match own.or(any) {
            None => Attempt::First,
            Some(_) if own.is_some_and(|refusal| self.may_join(call, ino, refusal)) => Attempt::Joining,
            Some(_) => Attempt::Repeat,
        };
        // The name may have had yet another inode since the kernel looked it up again.
        let is_just_looked_up = own.or(any).is_some_and(|refusal| refusal.ino != ino);
        let is_file = self.names.kind(id_of(ino)) == Some(Kind::File);
        (attempt, self.names.resolve(ino).is_ok() || (is_just_looked_up && is_file))
    }

    /// Whether the inode was opened since the first attempt, or has no name to look up again, as with a path
    /// under /proc.
    fn may_join(&self, call: &Call, ino: Ino, refusal: &Refusal) -> bool {
        let is_nameless = ino == refusal.ino && call.thread != 0 && self.names.resolve(ino).is_err();
        self.handles.inode(ino).is_some_and(|inode| inode.first_handle > refusal.call || is_nameless)
    }

    pub(super) fn note_refused(&mut self, call: &Call, ino: Ino) {
        for file in [id_of(ino), ANY_FILE] {
            self.memos.refusals.put((call.thread, file), Refusal { at: Instant::now(), call: call.id, ino });
        }
    }

    pub(super) fn note_opened(&mut self, call: &Call, ino: Ino) {
        self.memos.refusals.pop(&(call.thread, id_of(ino)));
        // With pids hidden, it may be another thread's.
        if call.thread != 0 {
            self.memos.refusals.pop(&(call.thread, ANY_FILE));
        }
    }
}
