//! What was changed through the mount lately. An answer from the source that was asked for before such a
//! change must not pass for current after it.

use foreread_fuse_shim::{Attr, FileType};
use foreread_predictor::FileId;
use lru::LruCache;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::volume::bounded;
use crate::volume::clock::Tick;

/// Far more than can be changed while one request is in flight.
const REMEMBERED: usize = 1 << 15;

/// Orders requests and changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

const UNDER_WAY: Moment = Moment(u64::MAX);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    File(FileId),
    Name(u64),
    /// A file's name or ctime, which its readers rely on to find their version.
    Moorings(FileId),
}

impl Subject {
    pub fn name(dir: FileId, name: &[u8]) -> Subject {
        Subject::Name(xxh3_64_with_seed(name, dir.0.into()))
    }
}

pub struct Changes {
    now: Moment,
    latest: LruCache<Subject, Moment>,
    /// By the source's inode number, which hard links share: when, and under which name.
    by_inode: LruCache<u64, (Tick, FileId)>,
    /// The latest change that `by_inode` had no room for.
    forgotten: Tick,
}

impl Default for Changes {
    fn default() -> Self {
        Changes {
            now: Moment::default(),
            latest: bounded(REMEMBERED),
            by_inode: bounded(REMEMBERED),
            forgotten: Tick::NEVER,
        }
    }
}

impl Changes {
    pub fn now(&self) -> Moment {
        self.now
    }

    pub fn begin(&mut self, subject: Subject) {
        self.latest.put(subject, UNDER_WAY);
    }

    pub fn end(&mut self, subject: Subject) {
        self.now.0 += 1;
        self.latest.put(subject, self.now);
    }

    pub fn since(&self, subject: Subject, moment: Moment) -> bool {
        self.latest.peek(&subject).is_some_and(|&changed| changed > moment)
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
        let is_linked = attr.nlink > 1 && !FileType::from_raw_mode(attr.mode).is_dir();
        let is_noted = |&(tick, through): &(Tick, FileId)| through != file && tick >= checked;
        (is_linked && self.forgotten >= checked)
            || (!self.by_inode.is_empty() && self.by_inode.peek(&attr.ino).is_some_and(is_noted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volume::clock::Clock;

    #[test]
    fn a_write_through_one_link_outdates_the_others_however_much_follows() {
        let (mut changes, tick) = (Changes::default(), Clock::new(None).tick());
        let linked = Attr { ino: 0, mode: libc::S_IFREG, nlink: 2, ..Attr::default() };
        (0..=REMEMBERED as u64).for_each(|ino| changes.note_inode(ino, tick, Some(FileId(1))));
        assert!(changes.under_another_name(&linked, FileId(2), tick));
        assert!(!changes.under_another_name(&Attr { nlink: 1, ..linked }, FileId(2), tick));
    }
}
