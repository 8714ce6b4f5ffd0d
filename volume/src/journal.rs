//! What a server must know to take over from one that died: a map from keys to records, kept as a log in a
//! memory file that the supervisor holds. The file is mapped, so that a change costs no system call.
//!
//! The file begins with the offsets of the log's start and end, and a counter. Each entry is a key, a length and a
//! record's postcard encoding; an empty one removes the key. Only the same build ever reads it, so it has no version.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use memmap2::MmapMut;
use serde::Serialize;
use serde::de::DeserializeOwned;

const OFFSETS: Range<usize> = 0..8;
const COUNTER: Range<usize> = 8..16;
const HEADER: usize = COUNTER.end;
const INITIAL_BYTES: u64 = 1 << 16;
/// The log is compacted once it has doubled, and grown by this much too.
const MIN_GROWTH: usize = 64 << 10;

pub struct Journal<R> {
    file: File,
    map: MmapMut,
    log: Range<usize>,
    compacted_len: usize,
    records: PhantomData<R>,
}

fn map(file: &File, at_least: u64) -> io::Result<MmapMut> {
    file.set_len(file.metadata()?.len().max(at_least))?;
    // SAFETY: only one server runs at a time, and the supervisor never touches the file.
    unsafe { MmapMut::map_mut(file) }
}

fn entry(key: u64, body: &[u8]) -> Vec<u8> {
    [&key.to_ne_bytes()[..], &(body.len() as u32).to_ne_bytes(), body].concat()
}

impl<R: Serialize + DeserializeOwned> Journal<R> {
    pub fn open(file: File) -> io::Result<Journal<R>> {
        let map = map(&file, INITIAL_BYTES)?;
        let mut journal = Journal { file, map, log: 0..0, compacted_len: 0, records: PhantomData };
        let offsets = journal.word(OFFSETS);
        journal.log = (offsets as u32 as usize).max(HEADER)..((offsets >> 32) as usize).max(HEADER);
        journal.compact();
        Ok(journal)
    }

    pub fn records(&self) -> Vec<(u64, R)> {
        let decode = |(key, body)| Some((key, postcard::from_bytes(body).ok()?));
        self.latest().into_iter().filter_map(decode).collect()
    }

    fn word(&self, place: Range<usize>) -> u64 {
        self.map[place].try_into().map_or(0, u64::from_ne_bytes)
    }

    /// A number that lies outside the log, so that nothing which happens to the records can set it back.
    pub fn counter(&self) -> u64 {
        self.word(COUNTER)
    }

    pub fn advance_counter(&mut self) {
        let next = self.counter() + 1;
        self.map[COUNTER].copy_from_slice(&next.to_ne_bytes());
    }

    /// Call it before the kernel learns what the record says. A failure costs only a later restart.
    pub fn put(&mut self, key: u64, record: &R) {
        self.append(&entry(key, &postcard::to_stdvec(record).unwrap_or_default()));
    }

    pub fn remove(&mut self, key: u64) {
        self.append(&entry(key, &[]));
    }

    fn append(&mut self, entry: &[u8]) {
        self.commit(self.log.start, self.log.end, entry);
        if self.log.len() > 2 * self.compacted_len + MIN_GROWTH {
            self.compact();
        }
    }

    fn latest(&self) -> BTreeMap<u64, &[u8]> {
        let (mut records, mut rest) = (BTreeMap::new(), self.map.get(self.log.clone()).unwrap_or_default());
        while let Some((key, after_key)) = rest.split_first_chunk()
            && let Some((len, after_len)) = after_key.split_first_chunk()
            && let Some((body, after)) = after_len.split_at_checked(u32::from_ne_bytes(*len) as usize)
        {
            let key = u64::from_ne_bytes(*key);
            _ = if body.is_empty() { records.remove(&key) } else { records.insert(key, body) };
            rest = after;
        }
        records
    }

    /// The new log goes before or after the old one, never over it, so that a crash loses nothing.
    fn compact(&mut self) {
        let bytes: Vec<u8> = self.latest().into_iter().flat_map(|(key, body)| entry(key, body)).collect();
        let start = if HEADER + bytes.len() <= self.log.start { HEADER } else { self.log.end };
        self.commit(start, start, &bytes);
        self.compacted_len = self.log.len();
    }

    /// Writes `bytes` at `at`, and then makes the log reach from `start` to their end, in one store.
    fn commit(&mut self, start: usize, at: usize, bytes: &[u8]) {
        let end = at + bytes.len();
        if end > self.map.len() {
            let grown = u32::try_from(end).ok().and_then(|end| map(&self.file, 2 * u64::from(end)).ok());
            let Some(grown) = grown else { return };
            self.map = grown;
        }
        self.map[at..end].copy_from_slice(bytes);
        compiler_fence(SeqCst);
        self.map[OFFSETS].copy_from_slice(&((end as u64) << 32 | start as u64).to_ne_bytes());
        self.log = start..end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_server_finds_the_latest_records_whatever_was_removed_and_the_file_stays_small() {
        let file = tempfile::tempfile().unwrap();
        let reopen = || Journal::<String>::open(file.try_clone().unwrap()).unwrap();
        let mut journal = reopen();
        journal.put(1, &"old".into());
        journal.put(1, &"kept".into());
        journal.advance_counter();
        for key in 2..100_000 {
            journal.remove(key);
            journal.put(key, &"brief".into());
            journal.remove(key);
        }
        assert_eq!((reopen().records(), reopen().counter()), (vec![(1, "kept".into())], 1));
        assert!(file.metadata().unwrap().len() < 1 << 20);
    }
}
