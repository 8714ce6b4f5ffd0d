//! A copy on the cache disk: one sparse file, with a checksum for each chunk that it holds.
//!
//! A chunk from an earlier run is checked at its first use. After that the file's ctime vouches for it: if
//! anyone else touches the file, every chunk is checked again. Its own writes move the ctime too, so the file has
//! its full length from the start, and a cut shows even during one.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};
use xxhash_rust::xxh3::xxh3_64;

use super::{Store, chunk_count, chunk_range};
use crate::source::read_at;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Chunk {
    Absent,
    Unchecked(u64),
    Good(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    NotCreated,
    Sound,
    /// It is damaged, or has become a mirror. It is never used as a copy again, as the kernel may be reading it.
    Retired,
    /// The disk had no room for it.
    CreateFailed,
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
    /// It is never held while the disk is used.
    content: Mutex<Content>,
    /// Writers take turns, and readers do not wait for them. It holds the length that the store counts.
    writing: Mutex<u64>,
}

fn stamp(meta: &Metadata) -> i64 {
    meta.ctime().wrapping_mul(1_000_000_000).wrapping_add(meta.ctime_nsec()) ^ (meta.len() as i64) << 20
}

impl Content {
    fn new(life: Life, chunks: SmallVec<[Chunk; 1]>) -> Mutex<Content> {
        Mutex::new(Content { life, stamp: 0, is_being_written: false, good: 0, chunks })
    }

    fn recheck_if_touched(&mut self, meta: Option<Metadata>, size: u64) {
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
        DiskCopy {
            store,
            key,
            size,
            content: Content::new(Life::NotCreated, chunks),
            writing: Mutex::new(size),
        }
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
            writing: Mutex::new(size),
        })
    }

    /// The file of a copy that an earlier server passed through, and that the index does not know.
    pub fn orphan(store: Arc<Store>, key: u64, size: u64) -> DiskCopy {
        store.adopt(key, size);
        DiskCopy {
            store,
            key,
            size,
            content: Content::new(Life::Retired, SmallVec::new()),
            writing: size.into(),
        }
    }

    /// The index and the XXH3 of each chunk that was stored.
    pub fn checksums(&self) -> Vec<(usize, u64)> {
        let sum = |(index, chunk): (usize, &Chunk)| match *chunk {
            Chunk::Absent => None,
            Chunk::Unchecked(sum) | Chunk::Good(sum) => Some((index, sum)),
        };
        self.content.lock().chunks.iter().enumerate().filter_map(sum).collect()
    }

    /// Eight bytes for each chunk: its XXH3, or zero if it is absent.
    pub fn sums(&self) -> Option<Vec<u8>> {
        let mut sums = vec![[0; 8]; chunk_count(self.size)];
        self.checksums().into_iter().for_each(|(index, sum)| sums[index] = sum.to_le_bytes());
        (self.content.lock().life == Life::Sound).then(|| sums.into_flattened())
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.content.lock().life, Life::Retired | Life::CreateFailed)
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

    fn mark_corrupt(&self) {
        let mut content = self.content.lock();
        if content.life == Life::Sound {
            content.life = Life::Retired;
            self.store.counters.cache_faults.add(1);
        }
    }

    fn note_stamp(&self, file: &File) {
        let meta = file.metadata().ok();
        self.content.lock().recheck_if_touched(meta, self.size);
    }

    /// Opens the file to read it, and notices if it was touched.
    pub fn open(&self) -> Option<File> {
        let _watched = self.store.begin_read().filter(|_| self.content.lock().life == Life::Sound)?;
        match self.store.open(self.key, false) {
            Ok(file) => return Some(file).inspect(|file| self.note_stamp(file)),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {}
            Err(_) => self.mark_corrupt(),
        }
        None
    }

    /// Checks every chunk that is not known to be good.
    pub fn check(&self) {
        let Some(file) = self.open() else { return };
        if file.metadata().is_ok_and(|meta| meta.len() != self.size) {
            return self.mark_corrupt();
        }
        let is_good =
            |&index: &usize| self.store.begin_read().is_some_and(|_watched| self.check_chunk(&file, index));
        (0..chunk_count(self.size)).take_while(is_good).for_each(drop);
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
            self.mark_corrupt();
            return false;
        }
        let mut content = self.content.lock();
        if content.stamp == stamp {
            content.set_good(index, sum);
        }
        true
    }

    /// Reads a range within one chunk. `None` if the chunk is absent or damaged, or the disk is stuck.
    pub fn read(&self, file: &File, index: usize, offset: u64, len: usize) -> Option<Bytes> {
        let _watched = self.store.begin_read().filter(|_| self.check_chunk(file, index))?;
        let bytes = read_at(file, offset, len).ok().filter(|bytes| bytes.len() == len);
        if bytes.is_none() {
            self.mark_corrupt();
        }
        // After the read, so that a touch at any time before it shows.
        self.note_stamp(file);
        bytes.filter(|_| self.check_chunk(file, index)).map(Bytes::from)
    }

    /// False if the chunk could not be stored.
    pub fn put(&self, index: usize, bytes: &[u8]) -> bool {
        let (sum, Some(_watched)) = (xxh3_64(bytes), self.store.begin_write()) else { return false };
        let _turn = self.writing.lock();
        let life = self.content.lock().life;
        let file = match life {
            Life::Sound if self.has(index) => return true,
            Life::Sound => self.store.open(self.key, true).inspect(|file| self.note_stamp(file)),
            Life::NotCreated => {
                let created = self.store.create(self.key, self.size);
                self.content.lock().life = if created.is_some() { Life::Sound } else { Life::CreateFailed };
                let Some(file) = created else { return false };
                if chunk_count(self.size) > 1 { file.set_len(self.size).map(|()| file) } else { Ok(file) }
            }
            Life::Retired | Life::CreateFailed => return false,
        };
        self.content.lock().is_being_written = true;
        let start = chunk_range(self.size, index).start;
        let written = file.and_then(|file| file.write_all_at(bytes, start).and_then(|()| file.metadata()));
        let written = written.inspect_err(|error| self.store.note_failure(error));
        let mut content = self.content.lock();
        match written {
            Ok(meta) => {
                content.set_good(index, sum);
                content.recheck_if_touched(Some(meta), self.size);
                self.store.counters.cache_bytes_written.add(bytes.len() as u64);
            }
            Err(_) => content.life = Life::Retired,
        }
        content.is_being_written = false;
        content.life == Life::Sound
    }

    /// Retires the copy, and lets `update` rewrite its file: a reader that was passed through to it cannot be
    /// called back, so the file must follow the source. If that fails it is emptied, rather than left wrong.
    pub fn mirror(&self, update: impl FnOnce(&File) -> io::Result<()>) {
        let mut counted = self.writing.lock();
        if std::mem::replace(&mut self.content.lock().life, Life::Retired) == Life::Sound {
            self.store.index.delete(self.key);
        }
        let updated = self.store.open(self.key, true).and_then(|file| {
            update(&file).inspect_err(|_| _ = file.set_len(0)).and_then(|()| file.metadata())
        });
        match updated {
            Ok(meta) => self.store.recount(std::mem::replace(&mut *counted, meta.len()), meta.len()),
            Err(error) => {
                tracing::warn!("cannot show a change to a file's open readers: {error}; reopen the file")
            }
        }
    }
}

impl Drop for DiskCopy {
    fn drop(&mut self) {
        if matches!(self.content.get_mut().life, Life::Sound | Life::Retired) {
            self.store.delete(self.key, *self.writing.get_mut());
        }
    }
}
