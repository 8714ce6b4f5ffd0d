//! A copy on the cache disk: one sparse file, with a checksum for each chunk that it holds.
//!
//! A chunk from an earlier run is checked at its first use. After that the file's ctime vouches for it: if
//! anyone else touches the file, every chunk is checked again. Its own writes move the ctime too, so the file has
//! its full length from the start, and a cut shows even during one.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use smallvec::{SmallVec, smallvec};
use xxhash_rust::xxh3::xxh3_64;

use super::{Store, chunk_count, chunk_range};
use crate::volume::source::read_at;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Chunk {
    Absent,
    Unchecked(u64),
    Good(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Unborn,
    Sound,
    /// It is neither read nor written again, as a reader may have been passed through to it.
    Damaged,
    /// The disk had no room for it.
    Stillborn,
}

struct Content {
    life: Life,
    stamp: i64,
    /// Its own write is moving the file's stamp.
    is_being_written: bool,
    good: u32,
    chunks: SmallVec<[Chunk; 1]>,
}

pub struct DiskCopy {
    store: Arc<Store>,
    key: u64,
    size: u64,
    content: Mutex<Content>,
    /// Writers take turns, and readers do not wait for them.
    writing: Mutex<()>,
}

fn stamp(meta: &Metadata) -> i64 {
    meta.ctime().wrapping_mul(1_000_000_000).wrapping_add(meta.ctime_nsec()) ^ (meta.len() as i64) << 20
}

impl Content {
    fn new(life: Life, chunks: SmallVec<[Chunk; 1]>) -> Mutex<Content> {
        Mutex::new(Content { life, stamp: 0, is_being_written: false, good: 0, chunks })
    }

    fn doubt_if_touched(&mut self, file: &File, size: u64) {
        let meta = file.metadata().ok();
        let stamp = meta.as_ref().map_or(!self.stamp, stamp);
        let is_own_doing = self.is_being_written && meta.is_some_and(|meta| meta.len() == size);
        if stamp != self.stamp && !is_own_doing {
            for chunk in &mut self.chunks {
                if let Chunk::Good(sum) = *chunk {
                    *chunk = Chunk::Unchecked(sum);
                }
            }
            self.good = 0;
        }
        self.stamp = stamp;
    }

    fn set_good(&mut self, index: usize, sum: u64) {
        self.good += u32::from(!matches!(self.chunks[index], Chunk::Good(_)));
        self.chunks[index] = Chunk::Good(sum);
    }
}

impl DiskCopy {
    pub fn new(store: Arc<Store>, key: u64, size: u64) -> DiskCopy {
        let chunks = smallvec![Chunk::Absent; chunk_count(size)];
        DiskCopy { store, key, size, content: Content::new(Life::Unborn, chunks), writing: Mutex::new(()) }
    }

    /// `sums` is as [`DiskCopy::sums`] gave it.
    pub fn restored(store: Arc<Store>, key: u64, size: u64, sums: &[u8]) -> Option<DiskCopy> {
        let (sums, []) = sums.as_chunks::<8>() else { return None };
        if sums.len() != chunk_count(size) {
            return None;
        }
        let chunk = |sum: &[u8; 8]| Some(u64::from_le_bytes(*sum)).filter(|&sum| sum != 0);
        let chunks = sums.iter().map(|sum| chunk(sum).map_or(Chunk::Absent, Chunk::Unchecked)).collect();
        store.adopt(key, size);
        Some(DiskCopy {
            store,
            key,
            size,
            content: Content::new(Life::Sound, chunks),
            writing: Mutex::new(()),
        })
    }

    /// Eight bytes for each chunk: its XXH3, or zero if it is absent.
    pub fn sums(&self) -> Option<Vec<u8>> {
        let sum = |chunk: &Chunk| match *chunk {
            Chunk::Absent => 0,
            Chunk::Unchecked(sum) | Chunk::Good(sum) => sum,
        };
        let content = self.content.lock();
        (content.life == Life::Sound)
            .then(|| content.chunks.iter().map(sum).flat_map(u64::to_le_bytes).collect())
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.content.lock().life, Life::Damaged | Life::Stillborn)
    }

    pub fn has(&self, index: usize) -> bool {
        let content = self.content.lock();
        content.life == Life::Sound && content.chunks.get(index).is_some_and(|&chunk| chunk != Chunk::Absent)
    }

    pub fn is_whole(&self) -> bool {
        let content = self.content.lock();
        content.life == Life::Sound
            && (content.good as usize == content.chunks.len() || !content.chunks.contains(&Chunk::Absent))
    }

    pub fn is_checked(&self) -> bool {
        let content = self.content.lock();
        content.life == Life::Sound && content.good as usize == content.chunks.len()
    }

    fn condemn(&self) {
        let mut content = self.content.lock();
        if content.life == Life::Sound {
            content.life = Life::Damaged;
            self.store.counters.cache_faults.add(1);
        }
    }

    /// Opens the file to read it, and notices if it was touched.
    pub fn open(&self) -> Option<File> {
        if self.content.lock().life != Life::Sound {
            return None;
        }
        match self.store.open(self.key, false) {
            Ok(file) => {
                self.content.lock().doubt_if_touched(&file, self.size);
                return Some(file);
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {}
            Err(_) => self.condemn(),
        }
        None
    }

    /// Checks every chunk that is not known to be good.
    pub fn check(&self) {
        let Some(file) = self.open() else { return };
        if file.metadata().is_ok_and(|meta| meta.len() != self.size) {
            return self.condemn();
        }
        (0..chunk_count(self.size)).take_while(|&index| self.check_chunk(&file, index)).for_each(drop);
    }

    fn check_chunk(&self, file: &File, index: usize) -> bool {
        let (chunk, stamp) = {
            let content = self.content.lock();
            (content.chunks.get(index).copied().filter(|_| content.life == Life::Sound), content.stamp)
        };
        let Some(Chunk::Unchecked(sum)) = chunk else { return matches!(chunk, Some(Chunk::Good(_))) };
        let range = chunk_range(self.size, index);
        let bytes = read_at(file, range.start, (range.end - range.start) as usize);
        let is_too_long = file.metadata().is_ok_and(|meta| meta.len() > self.size);
        if is_too_long || !bytes.is_ok_and(|bytes| xxh3_64(&bytes) == sum) {
            self.condemn();
            return false;
        }
        let mut content = self.content.lock();
        if content.stamp == stamp {
            content.set_good(index, sum);
        }
        true
    }

    /// Reads a range within one chunk. `None` if the chunk is absent or damaged.
    pub fn read(&self, file: &File, index: usize, offset: u64, len: usize) -> Option<Bytes> {
        if !self.check_chunk(file, index) {
            return None;
        }
        let bytes = read_at(file, offset, len).ok().filter(|bytes| bytes.len() == len);
        if bytes.is_none() {
            self.condemn();
        }
        // After the read, so that a touch at any time before it shows.
        self.content.lock().doubt_if_touched(file, self.size);
        bytes.filter(|_| self.check_chunk(file, index)).map(Bytes::from)
    }

    /// False if the chunk could not be stored.
    pub fn put(&self, index: usize, bytes: &[u8]) -> bool {
        let sum = xxh3_64(bytes);
        let _turn = self.writing.lock();
        let mut content = self.content.lock();
        let file = match content.life {
            Life::Sound if content.chunks[index] != Chunk::Absent => return true,
            Life::Sound => {
                self.store.open(self.key, true).inspect(|file| content.doubt_if_touched(file, self.size))
            }
            Life::Unborn => {
                let created = self.store.create(self.key, self.size);
                content.life = if created.is_some() { Life::Sound } else { Life::Stillborn };
                let Some(file) = created else { return false };
                if content.chunks.len() > 1 { file.set_len(self.size).map(|()| file) } else { Ok(file) }
            }
            Life::Damaged | Life::Stillborn => return false,
        };
        let start = chunk_range(self.size, index).start;
        let write = || file.and_then(|file| file.write_all_at(bytes, start).map(|()| file));
        content.is_being_written = true;
        let written = MutexGuard::unlocked(&mut content, write);
        let is_stored = match written {
            Ok(file) => {
                content.set_good(index, sum);
                content.doubt_if_touched(&file, self.size);
                self.store.counters.cache_bytes_written.add(bytes.len() as u64);
                content.life == Life::Sound
            }
            Err(error) => {
                content.life = Life::Damaged;
                self.store.note_failure(&error);
                false
            }
        };
        content.is_being_written = false;
        is_stored
    }
}

impl Drop for DiskCopy {
    fn drop(&mut self) {
        if matches!(self.content.get_mut().life, Life::Sound | Life::Damaged) {
            self.store.delete(self.key, self.size);
        }
    }
}
