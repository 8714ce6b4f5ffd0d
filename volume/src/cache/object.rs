//! One version of one file: its bytes, who may read them, and how to recognise them on the source.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;
use foreread_fuse_shim::Attr;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::{CHUNK, DiskCopy, Memory, chunk_count, chunk_range};
use crate::source::User;
use crate::version::Version;

const MAX_REMEMBERED_READERS: usize = 32;
/// 4 GiB of a file that is read in order, in 96 KiB.
const MAX_CHECKSUMS: usize = 4096;

/// Its bytes never change.
pub struct Object {
    pub key: u64,
    pub size: u64,
    /// See [`Version::is_settled`].
    pub is_settled: bool,
    stamps: Mutex<Stamps>,
    place: OnceLock<Place>,
    /// Chunks that stay in RAM, and those on their way to the disk.
    chunks: Mutex<BTreeMap<usize, Bytes>>,
    evidence: Mutex<Option<Box<Evidence>>>,
}

/// The file's stamps, and those whom the source let open it at them. A change of mode or ACL moves them.
struct Stamps {
    version: Version,
    /// The latest first.
    readers: SmallVec<[u64; 1]>,
    /// The readers after this many must ask the source again.
    current: usize,
}

pub enum Place {
    Disk(DiskCopy),
    Memory,
    /// Its pieces only pass through memory.
    Nowhere,
}

/// What tells, once a file's stamps have moved under its readers, whether its bytes have too.
pub struct Evidence {
    /// The latest attributes at which the source is known to have these bytes.
    pub accepted: Attr,
    pub verdict: Verdict,
    /// Of the ranges that were fetched.
    pub checksums: Vec<(Range<u64>, u64)>,
    /// False if a reader may have been given bytes of which there is no checksum.
    pub is_complete: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Unchanged,
    Appended,
    Changed,
}

impl Evidence {
    /// The object itself has checksums of the chunks that it keeps.
    pub fn note(&mut self, range: Range<u64>, bytes: &[u8], is_kept: bool) {
        match self.checksums.len() < MAX_CHECKSUMS {
            true => self.checksums.push((range, xxh3_64(bytes))),
            false => self.is_complete &= is_kept,
        }
    }
}

impl Object {
    pub fn new(key: u64, version: Version, is_settled: bool, reader: u64) -> Object {
        let (stamps, (place, chunks, evidence)) =
            (Mutex::new(Stamps { version, readers: [reader].into(), current: 1 }), Default::default());
        Object { key, size: version.size, is_settled, stamps, place, chunks, evidence }
    }

    pub fn version(&self) -> Version {
        self.stamps.lock().version
    }

    /// The mount itself has moved the file's stamps from `before`, and left its bytes alone.
    pub fn restamp(&self, before: Version, after: &Attr) {
        if let Some(evidence) = self.evidence.lock().as_mut().filter(|e| Version::of(&e.accepted) == before) {
            evidence.accepted = *after;
        }
        let mut stamps = self.stamps.lock();
        if stamps.version == before {
            *stamps = Stamps { version: Version::of(after), readers: SmallVec::new(), current: 0 };
        }
    }

    /// The file goes by this number from now on, and the source must let each reader in again.
    pub fn renumber(&self, ino: u64) {
        let mut stamps = self.stamps.lock();
        (stamps.version.ino, stamps.current) = (ino, 0);
    }

    /// It stays locked while the source is asked about a change, so only a thread that may wait takes it.
    pub fn evidence(&self) -> MappedMutexGuard<'_, Evidence> {
        let new = || {
            let accepted = self.version().shown_in(Attr::default());
            Box::new(Evidence {
                accepted,
                verdict: Verdict::Unchanged,
                checksums: Vec::new(),
                is_complete: true,
            })
        };
        MutexGuard::map(self.evidence.lock(), |evidence| &mut **evidence.get_or_insert_with(new))
    }

    /// Of the chunks that it holds.
    pub fn checksums(&self) -> Vec<(Range<u64>, u64)> {
        let in_memory = self.chunks.lock().clone().into_iter().map(|(index, bytes)| (index, xxh3_64(&bytes)));
        let on_disk = self.disk_copy().map_or(Vec::new(), DiskCopy::checksums);
        in_memory.chain(on_disk).map(|(index, sum)| (chunk_range(self.size, index), sum)).collect()
    }

    pub fn is_small(&self) -> bool {
        self.size <= CHUNK
    }

    pub fn allows(&self, user: &User, version: Version) -> bool {
        let stamps = self.stamps.lock();
        stamps.version == version && stamps.readers[..stamps.current].contains(&user.fingerprint)
    }

    /// Whether the source has let the user read these bytes, however long ago.
    pub fn once_allowed(&self, user: &User) -> bool {
        self.stamps.lock().readers.contains(&user.fingerprint)
    }

    /// False if the user is no new reader.
    pub fn allow(&self, user: &User) -> bool {
        let Stamps { readers, current, .. } = &mut *self.stamps.lock();
        let known = readers.iter().position(|&reader| reader == user.fingerprint);
        if known.is_none_or(|at| at >= *current) {
            known.map(|at| readers.remove(at));
            readers.truncate(MAX_REMEMBERED_READERS - 1);
            readers.insert(0, user.fingerprint);
            *current = readers.len().min(*current + 1);
        }
        known.is_none()
    }

    pub(super) fn latest_reader(&self) -> u64 {
        let stamps = self.stamps.lock();
        stamps.readers[..stamps.current].first().copied().unwrap_or(0)
    }

    /// `None` until the predictor has decided.
    pub fn place(&self) -> Option<&Place> {
        self.place.get()
    }

    pub fn await_place(&self) -> &Place {
        self.place.wait()
    }

    /// Only the first call counts.
    pub fn set_place(&self, place: Place) {
        let _ = self.place.set(place);
    }

    pub fn disk_copy(&self) -> Option<&DiskCopy> {
        if let Some(Place::Disk(copy)) = self.place() { Some(copy) } else { None }
    }

    pub fn in_memory(&self, index: usize) -> Option<Bytes> {
        self.chunks.lock().get(&index).cloned()
    }

    /// Whether chunks that are fetched stay, as far as is known.
    pub fn is_kept(&self) -> bool {
        !matches!(self.place(), Some(Place::Nowhere)) && !self.disk_copy().is_some_and(DiskCopy::is_lost)
    }

    pub fn has(&self, index: usize) -> bool {
        let is_in_memory = self.chunks.lock().contains_key(&index);
        is_in_memory || self.disk_copy().is_some_and(|copy| copy.has(index))
    }

    pub fn is_whole_on_disk(&self) -> bool {
        self.disk_copy().is_some_and(DiskCopy::is_whole)
    }

    pub fn is_whole(&self) -> bool {
        self.is_whole_on_disk() || (0..chunk_count(self.size)).all(|index| self.has(index))
    }

    /// Whether an open can take it as it is. A small file is fetched whole by its open.
    pub fn is_readable(&self) -> bool {
        if self.is_small() { self.is_whole() } else { self.is_kept() }
    }

    /// Makes a fetched chunk readable. It counts as in flight until `store` is called for it.
    pub fn stage(&self, index: usize, bytes: Bytes) {
        self.chunks.lock().insert(index, bytes);
    }

    /// Moves a staged chunk to `place`: the object's own, or nowhere if that cannot be waited for.
    /// False if the chunk did not get there.
    pub fn store(&self, memory: &Memory, index: usize, place: &Place) -> bool {
        let Some(bytes) = self.in_memory(index) else { return true };
        let is_on_disk = matches!(place, Place::Disk(copy) if copy.put(index, &bytes));
        let stays = !is_on_disk && (self.is_small() || matches!(place, Place::Memory));
        if let Some(counted) = stays.then(|| memory.hold(&bytes)).flatten() {
            self.stage(index, counted);
            return matches!(place, Place::Memory);
        }
        if !is_on_disk {
            memory.keep_passing(self.key, index as u64 * CHUNK, &bytes);
        }
        self.chunks.lock().remove(&index);
        is_on_disk
    }

    /// A whole copy on disk has checksums of its own.
    pub fn drop_evidence(&self) {
        if let Some(mut evidence) = self.evidence.try_lock() {
            evidence.take_if(|evidence| Version::of(&evidence.accepted) == self.version());
        }
    }
}
