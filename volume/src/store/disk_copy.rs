//! A copy on the cache disk: one sparse file, with a checksum for each range that it holds.
//!
//! A range from an earlier run is checked at its first use. After that the file's ctime vouches for it: if
//! anyone else touches the file, every range is checked again. Its own writes move the ctime too, so the file has
//! its full length from the start, and a cut shows even during one.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use bytes::Bytes;
use foreread_predictor::disk_cost;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::Directory;
use super::directory::Room;
use super::extents::Extents;
use super::index::Checksum;
use crate::source::read_at;

/// A larger copy from an earlier run is checked range by range as it is read, so that its open is quick.
const MAX_CHECKED_AT_OPEN: u64 = 256 << 20;

#[derive(Clone, Copy)]
struct Stored {
    sum: u64,
    /// The round in which it was last found good.
    checked_in: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    NotCreated,
    Sound,
    /// It is damaged, or has become a mirror. It is never used as a copy again, as the kernel may be reading it.
    Retired,
}

struct State {
    life: Life,
    stamp: i64,
    /// Its own write is moving the file's stamp.
    is_being_written: bool,
    extents: Extents<Stored>,
    /// Each touch by someone else begins a new round of checks.
    round: u32,
    /// How many extents are good in this round.
    good: usize,
}

pub struct DiskCopy {
    directory: Arc<Directory>,
    key: u64,
    size: u64,
    /// It is never held while the disk is used.
    state: Mutex<State>,
    /// Writers take turns, and readers do not wait for them. It holds what the directory counts for the copy.
    writing: Mutex<Room>,
}

fn stamp(meta: &Metadata) -> i64 {
    meta.ctime().wrapping_mul(1_000_000_000).wrapping_add(meta.ctime_nsec()) ^ (meta.len() as i64) << 20
}

impl State {
    fn recheck_if_touched(&mut self, meta: &Metadata, size: u64) {
        let is_own_doing = self.is_being_written && meta.len() == size;
        if stamp(meta) != self.stamp && !is_own_doing {
            self.round += 1;
            self.good = 0;
        }
        self.stamp = stamp(meta);
    }

    fn set_good(&mut self, range: Range<u64>, sum: u64) {
        let was_good =
            self.extents.at(range.start).is_some_and(|(_, stored)| stored.checked_in == self.round);
        self.good += usize::from(!was_good);
        self.extents.insert(range, Stored { sum, checked_in: self.round });
    }
}

impl DiskCopy {
    /// Its file is made by the first `put`.
    pub fn new(directory: Arc<Directory>, key: u64, size: u64) -> DiskCopy {
        let extents = Extents::default();
        let state =
            State { life: Life::NotCreated, stamp: 0, is_being_written: false, extents, round: 1, good: 0 };
        DiskCopy { directory, key, size, state: Mutex::new(state), writing: Mutex::default() }
    }

    /// Takes up the file that an earlier run left. Checksums that overlap or pass its end are left out.
    pub fn restore(&self, checksums: &[Checksum]) {
        let mut room = self.writing.lock();
        let mut state = self.state.lock();
        state.life = Life::Sound;
        *room = Room::FILE;
        for &Checksum { start, end, sum } in checksums {
            if end <= self.size && state.extents.gaps(start..end).first() == Some(&(start..end)) {
                state.extents.insert(start..end, Stored { sum, checked_in: 0 });
                *room += Room::extent(start..end);
            }
        }
        self.directory.adopt(self.key, *room);
    }

    /// Takes up a file that an earlier server passed through, and that the index does not know.
    pub fn adopt_orphan(&self) {
        let mut room = self.writing.lock();
        self.state.lock().life = Life::Retired;
        room.bytes = disk_cost(self.size);
        self.directory.adopt(self.key, *room);
    }

    /// `None` unless it has a sound file.
    pub fn checksums(&self) -> Option<Vec<Checksum>> {
        let state = self.state.lock();
        let extents = state.extents.within(0..self.size);
        let checksums =
            extents.map(|(range, stored)| Checksum { start: range.start, end: range.end, sum: stored.sum });
        (state.life == Life::Sound).then(|| checksums.collect())
    }

    pub fn is_lost(&self) -> bool {
        self.state.lock().life == Life::Retired
    }

    pub fn bytes(&self) -> u64 {
        let state = self.state.lock();
        if state.life == Life::Sound { state.extents.bytes() } else { 0 }
    }

    pub fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let state = self.state.lock();
        if state.life == Life::Retired { vec![range] } else { state.extents.gaps(range) }
    }

    pub fn is_whole(&self) -> bool {
        self.bytes() == self.size
    }

    /// Whether all that it holds is known to be good.
    pub fn is_checked(&self) -> bool {
        let state = self.state.lock();
        state.life == Life::Sound && state.good == state.extents.count()
    }

    fn mark_corrupt(&self) {
        let mut state = self.state.lock();
        if state.life == Life::Sound {
            state.life = Life::Retired;
            self.directory.note_fault();
        }
    }

    fn note_stamp(&self, file: &File) {
        match file.metadata() {
            Ok(meta) if meta.nlink() > 0 && meta.len() == self.size => {
                self.state.lock().recheck_if_touched(&meta, self.size)
            }
            _ => self.mark_corrupt(),
        }
    }

    fn file(&self) -> Option<Arc<File>> {
        match self.directory.open(self.key) {
            Ok(file) => return Some(file),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {}
            Err(_) => self.mark_corrupt(),
        }
        None
    }

    /// Opens the file to read it, and notices if it was touched.
    pub fn open(&self) -> Option<Arc<File>> {
        let _watched = self.directory.begin_read().filter(|_| self.bytes() > 0)?;
        let file = self.file()?;
        self.note_stamp(&file);
        Some(file)
    }

    pub fn is_due_for_check_at_open(&self) -> bool {
        !self.is_checked() && self.size <= MAX_CHECKED_AT_OPEN
    }

    /// Checks every range that is not known to be good.
    pub fn check(&self) {
        if let Some(file) = self.open() {
            self.check_range(&file, 0..self.size);
        }
    }

    fn check_range(&self, file: &File, range: Range<u64>) -> bool {
        let state = self.state.lock();
        let (round, is_sound) = (state.round, state.life == Life::Sound);
        let unchecked = state.extents.within(range).filter(|(_, stored)| stored.checked_in != round);
        let unchecked: Vec<(Range<u64>, u64)> =
            unchecked.map(|(extent, stored)| (extent, stored.sum)).collect();
        drop(state);
        for (extent, sum) in unchecked.into_iter().filter(|_| is_sound) {
            let Some(_watched) = self.directory.begin_read() else { return false };
            let bytes = read_at(file, extent.start, (extent.end - extent.start) as usize);
            if !bytes.is_ok_and(|bytes| xxh3_64(&bytes) == sum) {
                self.mark_corrupt();
                return false;
            }
            let mut state = self.state.lock();
            if state.round == round {
                state.set_good(extent, sum);
            }
        }
        is_sound
    }

    /// Reads as much of the start of `range` as it holds. `None` if that is nothing, or it is damaged, or the disk
    /// is stuck.
    pub fn read(&self, range: Range<u64>) -> Option<Bytes> {
        let held = range.start..self.gaps(range.clone()).first().map_or(range.end, |gap| gap.start);
        let len = Some((held.end - held.start) as usize).filter(|&len| len > 0)?;
        let watched = self.directory.begin_read()?;
        let file = self.file()?;
        let bytes = read_at(&file, held.start, len).ok().filter(|bytes| bytes.len() == len);
        // After the read, so that a touch at any time before it shows.
        self.note_stamp(&file);
        drop(watched);
        if bytes.is_none() {
            self.mark_corrupt();
        }
        bytes.filter(|_| self.check_range(&file, held)).map(Bytes::from)
    }

    /// Stores the parts of these bytes that it lacks. False if it could not.
    pub fn put(&self, offset: u64, bytes: &[u8]) -> bool {
        let Some(_watched) = self.directory.begin_write() else { return false };
        let mut room = self.writing.lock();
        self.gaps(offset..offset + bytes.len() as u64).into_iter().all(|gap| {
            let part = &bytes[(gap.start - offset) as usize..(gap.end - offset) as usize];
            self.put_extent(&mut room, gap, part)
        })
    }

    fn put_extent(&self, room: &mut Room, range: Range<u64>, bytes: &[u8]) -> bool {
        let life = self.state.lock().life;
        let mut needed = Room::extent(range.clone());
        if life == Life::NotCreated {
            needed += Room::FILE;
        }
        if life == Life::Retired || !self.directory.reserve(needed) {
            return false;
        }
        *room += needed;
        let file = match life {
            Life::NotCreated => self.create(bytes.len() as u64),
            _ => self.directory.open(self.key).inspect(|file| self.note_stamp(file)),
        };
        self.state.lock().is_being_written = true;
        let written = file.and_then(|file| {
            file.write_all_at(bytes, range.start)?;
            file.metadata()
        });
        self.directory.note_write(written.as_ref().map(|_| bytes.len()));
        let sum = xxh3_64(bytes);
        let mut state = self.state.lock();
        match written {
            Ok(meta) if state.life != Life::Retired => {
                state.life = Life::Sound;
                state.set_good(range, sum);
                state.recheck_if_touched(&meta, self.size);
            }
            _ => state.life = Life::Retired,
        }
        state.is_being_written = false;
        state.life == Life::Sound
    }

    fn create(&self, first_write: u64) -> io::Result<Arc<File>> {
        let file = self.directory.create(self.key)?;
        if first_write < self.size {
            file.set_len(self.size)?;
        }
        Ok(file)
    }

    /// Whether the kernel still has the file open. A mapping that was passed through outlives its handle.
    pub fn is_in_use(&self) -> bool {
        let has_file = self.state.lock().life != Life::NotCreated;
        has_file && self.directory.is_open_elsewhere(self.key)
    }

    /// Retires the copy, and lets `update` rewrite its file: a reader that was passed through to it cannot be
    /// called back, so the file must follow the source.
    pub fn mirror(&self, update: impl FnOnce(&File) -> io::Result<()>) {
        let mut room = self.writing.lock();
        if std::mem::replace(&mut self.state.lock().life, Life::Retired) == Life::Sound {
            self.directory.index().delete(self.key);
        }
        let updated = self.directory.open(self.key).and_then(|file| {
            update(&file)?;
            file.metadata()
        });
        match updated {
            Ok(meta) => self.directory.recount(&mut room, disk_cost(meta.len())),
            Err(error) => {
                tracing::warn!("cannot show a change to a file's open readers: {error}; reopen the file")
            }
        }
    }
}

impl Drop for DiskCopy {
    fn drop(&mut self) {
        if self.state.get_mut().life != Life::NotCreated {
            self.directory.delete(self.key, *self.writing.get_mut());
        }
    }
}
