//! What was changed through the mount lately. An answer from the source that was asked for before such a
//! change must not pass for current after it.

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
}

impl Default for Changes {
    fn default() -> Self {
        Changes { now: Moment::default(), latest: bounded(REMEMBERED), by_inode: bounded(REMEMBERED) }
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
        self.by_inode.put(source_ino, (tick, through));
    }

    pub fn under_another_name(&self, source_ino: u64, file: FileId, checked: Tick) -> bool {
        !self.by_inode.is_empty()
            && self
                .by_inode
                .peek(&source_ino)
                .is_some_and(|&(tick, through)| through != file && tick >= checked)
    }
}
