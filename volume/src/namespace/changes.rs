//! What was changed through the mount lately. An answer from the source that was asked for before such a
//! change must not pass for current after it.

use foreread_fuse_shim::Attr;
use foreread_predictor::FileId;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::attrs::is_linked;
use crate::clock::Tick;
use crate::lru::{LruCache, bounded};

/// Far more than can be changed while one request is in flight.
const REMEMBERED: usize = 1 << 15;

/// When a request went out. Its answer is no newer than that.
#[derive(Clone, Copy)]
pub struct RequestStamp {
    pub tick: Tick,
    /// How many changes had ended.
    pub(super) sequence: u64,
}

impl RequestStamp {
    pub fn at(self, tick: Tick) -> RequestStamp {
        RequestStamp { tick, ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    File(FileId),
    Name(u64),
}

impl Subject {
    pub fn name(dir: FileId, name: &[u8]) -> Subject {
        Subject::Name(xxh3_64_with_seed(name, dir.0.into()))
    }
}

pub struct Changes {
    sequence: u64,
    /// One or two for each thread that is changing a name.
    under_way: Vec<Subject>,
    ended: LruCache<Subject, u64>,
    /// By the source's inode number, which hard links share: when, and under which name.
    by_inode: LruCache<u64, (Tick, FileId)>,
    /// The latest change that `by_inode` had no room for.
    forgotten: Tick,
}

impl Default for Changes {
    fn default() -> Self {
        let (ended, by_inode) = (bounded(REMEMBERED), bounded(REMEMBERED));
        Changes { sequence: 0, under_way: Vec::new(), ended, by_inode, forgotten: Tick::NEVER }
    }
}

impl Changes {
    pub fn stamp(&self, tick: Tick) -> RequestStamp {
        RequestStamp { tick, sequence: self.sequence }
    }

    pub fn begin(&mut self, subject: Subject) {
        self.under_way.push(subject);
    }

    pub fn end(&mut self, subject: Subject) {
        self.under_way.iter().position(|&other| other == subject).map(|at| self.under_way.swap_remove(at));
        self.advance();
        self.ended.put(subject, self.sequence);
    }

    pub fn advance(&mut self) {
        self.sequence += 1;
    }

    /// An answer needs no closer look if its stamp has this sequence. None has, while a change is under way.
    pub fn quiet_sequence(&self) -> u64 {
        if self.under_way.is_empty() { self.sequence } else { u64::MAX }
    }

    pub fn any_since(&self, stamp: &RequestStamp) -> bool {
        self.sequence > stamp.sequence || !self.under_way.is_empty()
    }

    /// A change that is still under way counts too.
    pub fn since(&self, subject: Subject, stamp: &RequestStamp) -> bool {
        self.under_way.contains(&subject) || self.ended.peek(&subject).is_some_and(|&at| at > stamp.sequence)
    }

    /// Outdates every other name of the inode, and with no `through` every name.
    pub fn note_inode(&mut self, source_ino: u64, tick: Tick, through: Option<FileId>) {
        let has_other_changer =
            self.by_inode.peek(&source_ino).is_some_and(|&(_, other)| Some(other) != through);
        let through = through.filter(|_| !has_other_changer).unwrap_or(FileId(u32::MAX));
        if let Some((other, (changed, _))) = self.by_inode.push(source_ino, (tick, through))
            && other != source_ino
        {
            self.forgotten = self.forgotten.max(changed);
        }
    }

    /// Whether the file may have been changed under another of its names since it was `checked`.
    pub fn under_another_name(&self, attr: &Attr, file: FileId, checked: Tick) -> bool {
        let is_noted = |&(tick, through): &(Tick, FileId)| through != file && tick >= checked;
        (is_linked(attr) && self.forgotten >= checked)
            || (!self.by_inode.is_empty() && self.by_inode.peek(&attr.ino).is_some_and(is_noted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::Clock;

    #[test]
    fn a_write_through_one_link_outdates_the_others_however_much_follows() {
        let (mut changes, tick) = (Changes::default(), Clock::new(None).tick());
        let linked = Attr { ino: 0, mode: libc::S_IFREG, nlink: 2, ..Attr::default() };
        (0..=REMEMBERED as u64).for_each(|ino| changes.note_inode(ino, tick, Some(FileId(1))));
        assert!(changes.under_another_name(&linked, FileId(2), tick));
        assert!(!changes.under_another_name(&Attr { nlink: 1, ..linked }, FileId(2), tick));
    }
}
