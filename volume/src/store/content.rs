//! One version of one file: the ranges of it that RAM and the disk hold, and who may read them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Result};
use foreread_predictor::{FileId, Tier, UserId};
use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;

use super::extents::Extents;
use super::{CHUNK, Directory, DiskCopy};
use crate::clock::Tick;
use crate::version::Version;

const MAX_REMEMBERED_READERS: usize = 32;

/// Its bytes never change.
pub struct Content {
    pub key: u64,
    pub file: FileId,
    pub size: u64,
    pub disk: DiskCopy,
    /// It is never held during I/O.
    state: Mutex<State>,
    placed: Condvar,
    /// When the latest check began that found the source still at this version. It is held during a check.
    confirmed: Mutex<Option<Instant>>,
    is_outdated: AtomicBool,
    is_mapped: AtomicBool,
}

struct State {
    version: Version,
    /// `version` is as an earlier mount of the source left it.
    is_carried_over: bool,
    place: Place,
    /// Pieces that stay in RAM, and those that are *staged* there on their way to a place.
    ram: Extents<Bytes>,
    /// The fetches whose pieces are staged, and have yet to be stored or let pass.
    arrivals: u32,
    /// Its users left during those arrivals, so it stays only if they put something on disk.
    is_abandoned: bool,
    /// Those whom the source let open it, with when. The latest comes first.
    readers: SmallVec<[(UserId, Tick); 1]>,
    /// When the source last saw it read.
    read_on_source: Tick,
}

/// Where fetched bytes go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// The predictor has been asked for room.
    Pending,
    Whole(Tier),
    /// The predictor is asked about each range.
    ByRange,
    /// They only pass through memory.
    Nowhere,
}

impl Content {
    pub(super) fn new(
        directory: Arc<Directory>,
        key: u64,
        file: FileId,
        version: Version,
        place: Place,
    ) -> Content {
        let state = State {
            version,
            is_carried_over: false,
            place,
            ram: Extents::default(),
            arrivals: 0,
            is_abandoned: false,
            readers: SmallVec::new(),
            read_on_source: Tick::NEVER,
        };
        Content {
            key,
            file,
            size: version.size,
            disk: DiskCopy::new(directory, key, version.size),
            state: Mutex::new(state),
            placed: Condvar::new(),
            confirmed: Mutex::default(),
            is_outdated: false.into(),
            is_mapped: false.into(),
        }
    }

    pub fn is_small(&self) -> bool {
        self.size <= CHUNK
    }

    pub fn version(&self) -> Version {
        self.state.lock().version
    }

    /// Whether it is the content of the file with `attr`. A version from an earlier mount counts if it is `recognised`.
    pub fn is_of(&self, attr: &Attr, recognised: impl FnOnce(Version) -> bool) -> bool {
        let state = self.state.lock();
        let (version, is_carried_over) = (state.version, state.is_carried_over);
        drop(state);
        if !is_carried_over {
            return version == Version::of(attr);
        }
        let is_same = recognised(version);
        if is_same {
            let mut state = self.state.lock();
            state.version = Version::of(attr);
            state.is_carried_over = false;
        }
        is_same
    }

    /// The version to store for a later mount, given how this mount's is turned into one.
    pub fn lasting_version(&self, convert: impl FnOnce(Version) -> Option<Version>) -> Option<Version> {
        let state = self.state.lock();
        let (version, is_carried_over) = (state.version, state.is_carried_over);
        drop(state);
        if is_carried_over { Some(version) } else { convert(version) }
    }

    /// It now waits to be recognised by a new mount of the source, which must also let each reader in again.
    pub fn carry_over(&self, lasting: Version) {
        let mut state = self.state.lock();
        state.version = lasting;
        state.is_carried_over = true;
        state.readers.clear();
    }

    /// The mount itself has moved the file's ctime from `before`, and left its bytes alone.
    pub fn accept_new_ctime(&self, before: Version, after: Version) {
        let mut state = self.state.lock();
        if state.version == before {
            state.version = after;
            state.readers.clear();
        }
    }

    /// Whether the source still had this version at some time after `since`. One answer from `ask` serves all who wait.
    pub fn confirm(&self, since: Instant, ask: impl FnOnce() -> Result<Version>) -> Result<bool> {
        let mut confirmed = self.confirmed.lock();
        if *confirmed < Some(since) {
            let (asked, before) = (Instant::now(), self.version());
            let now = ask()?;
            if now != before && now != self.version() {
                return Ok(false);
            }
            *confirmed = Some(asked);
        }
        Ok(true)
    }

    /// The source has moved on, so even those who have the file open must not use it any longer.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    pub(super) fn mark_outdated(&self) {
        self.is_outdated.store(true, Relaxed);
    }

    /// Whether the kernel has read it into its own page cache, as for a mapping.
    pub fn is_mapped(&self) -> bool {
        self.is_mapped.load(Relaxed)
    }

    pub fn mark_mapped(&self) {
        self.is_mapped.store(true, Relaxed);
    }

    /// When the source last let this user open it.
    pub fn admitted(&self, user: UserId) -> Option<Tick> {
        self.state.lock().readers.iter().find(|(reader, _)| *reader == user).map(|&(_, at)| at)
    }

    pub fn admit(&self, user: UserId, at: Tick) {
        let readers = &mut self.state.lock().readers;
        readers.retain(|(reader, _)| *reader != user);
        readers.truncate(MAX_REMEMBERED_READERS - 1);
        readers.insert(0, (user, at));
    }

    pub fn note_read_on_source(&self, at: Tick) {
        self.state.lock().read_on_source = at;
    }

    pub fn read_on_source(&self) -> Tick {
        self.state.lock().read_on_source
    }

    pub fn place(&self) -> Place {
        self.state.lock().place
    }

    pub fn await_place(&self) -> Place {
        let mut state = self.state.lock();
        self.placed.wait_while(&mut state, |state| state.place == Place::Pending);
        state.place
    }

    pub(super) fn set_place(&self, place: Place) {
        self.state.lock().place = place;
        self.placed.notify_all();
    }

    /// The parts of `range` that neither RAM nor the disk has.
    pub fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        // A piece leaves RAM only once it is on disk, so RAM is looked at first.
        let not_in_ram = self.state.lock().ram.gaps(range);
        not_in_ram.into_iter().flat_map(|gap| self.disk.gaps(gap)).collect()
    }

    pub fn held_bytes(&self) -> u64 {
        let in_ram = self.state.lock().ram.bytes();
        self.size.min(in_ram + self.disk.bytes())
    }

    pub fn is_whole(&self) -> bool {
        self.disk.is_whole() || (self.held_bytes() == self.size && self.gaps(0..self.size).is_empty())
    }

    /// Some of the start of `range`, if RAM or the disk has it.
    pub fn read(&self, range: Range<u64>) -> Option<Bytes> {
        let in_ram = self.state.lock().ram.at(range.start).map(|(piece, bytes)| {
            bytes.slice(
                (range.start - piece.start) as usize..(range.end.min(piece.end) - piece.start) as usize,
            )
        });
        in_ram.or_else(|| self.disk.read(range))
    }

    /// Makes fetched bytes readable. Returns the new pieces, each of which must be held or dropped before
    /// `Store::end_arrival`.
    pub fn stage(&self, offset: u64, bytes: &Bytes) -> Vec<(u64, Bytes)> {
        let not_on_disk = self.disk.gaps(offset..offset + bytes.len() as u64);
        let State { ram, arrivals, .. } = &mut *self.state.lock();
        *arrivals += 1;
        let gaps: Vec<Range<u64>> = not_on_disk.into_iter().flat_map(|gap| ram.gaps(gap)).collect();
        let stage = |gap: Range<u64>| {
            let piece = bytes.slice((gap.start - offset) as usize..(gap.end - offset) as usize);
            ram.insert(gap.clone(), piece.clone());
            (gap.start, piece)
        };
        gaps.into_iter().map(stage).collect()
    }

    /// Returns whether it was abandoned, and this was the last arrival.
    pub(super) fn end_arrival(&self) -> bool {
        let mut state = self.state.lock();
        state.arrivals -= 1;
        state.arrivals == 0 && std::mem::take(&mut state.is_abandoned)
    }

    /// Whether it is a sparse copy with nothing on disk. While bytes are arriving it is not, and is asked again after them.
    pub(super) fn abandon_if_empty(&self) -> bool {
        let mut state = self.state.lock();
        let (is_sparse, is_arriving) = (state.place == Place::ByRange, state.arrivals > 0);
        state.is_abandoned = is_sparse && is_arriving;
        drop(state);
        // An arrival is on disk before it ends, so the disk is looked at last.
        is_sparse && !is_arriving && self.disk.bytes() == 0
    }

    /// The plan has a use for it, whatever comes of the arrivals.
    pub fn resume(&self) {
        self.state.lock().is_abandoned = false;
    }

    /// It does nothing if the piece has been dropped meanwhile.
    pub(super) fn replace_piece(&self, offset: u64, bytes: Bytes) {
        let range = offset..offset + bytes.len() as u64;
        let ram = &mut self.state.lock().ram;
        if ram.at(offset).is_some_and(|(piece, _)| piece == range) {
            ram.insert(range, bytes);
        }
    }

    pub(super) fn piece_offsets(&self) -> Vec<u64> {
        self.state.lock().ram.within(0..self.size).map(|(piece, _)| piece.start).collect()
    }

    pub fn drop_piece(&self, offset: u64) {
        self.state.lock().ram.remove(offset);
    }

    /// Drops `range` from RAM. A piece that reaches beyond it keeps the rest.
    pub fn release(&self, range: Range<u64>) {
        let ram = &mut self.state.lock().ram;
        let touched: Vec<Range<u64>> = ram.within(range.clone()).map(|(piece, _)| piece).collect();
        for piece in touched {
            let Some(bytes) = ram.remove(piece.start) else { continue };
            if piece.start < range.start {
                ram.insert(piece.start..range.start, bytes.slice(..(range.start - piece.start) as usize));
            }
            if range.end < piece.end {
                ram.insert(range.end..piece.end, bytes.slice((range.end - piece.start) as usize..));
            }
        }
    }
}
